"""Cohort generators and command runners that tests share."""
