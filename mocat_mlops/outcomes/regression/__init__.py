"""The regression outcome. Its entry point is `outcome.py`."""
