"""The methods that the two papers compare theirs with. They are benchmarked, never registered."""
