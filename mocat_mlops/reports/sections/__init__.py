"""Sections and sentences that reports are assembled from."""
