"""Checks for views in which a missing row means 0, so that a mismatch would read as wild type."""
