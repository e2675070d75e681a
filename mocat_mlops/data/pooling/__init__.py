"""Pooling of the cohorts that a manifest lists under `cohorts`."""
