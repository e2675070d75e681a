"""Whole jobs, which join the maths to the store. The commands call these."""
