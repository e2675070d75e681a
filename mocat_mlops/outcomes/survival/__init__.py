"""The right-censored survival outcome. Its entry point is `outcome.py`."""
