"""Conversion between fitted torch models and bundles."""
