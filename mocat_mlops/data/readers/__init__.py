"""Readers that each load one view from one file format."""
