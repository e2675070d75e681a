"""Opening files and matching their names."""
