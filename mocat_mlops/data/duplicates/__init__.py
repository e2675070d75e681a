"""Recognising samples of one patient by their values."""
