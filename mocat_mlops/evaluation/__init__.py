"""Confidence intervals, paired comparisons and the decisions based on them, for any outcome."""
