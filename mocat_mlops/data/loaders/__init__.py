"""Loaders of whole inputs: cohorts and scoring rows."""
