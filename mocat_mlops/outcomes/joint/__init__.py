"""The joint outcome, which combines several outcomes. Its entry point is `outcome.py`."""
