"""The classification outcome. Its entry point is `outcome.py`."""
