"""Inference of file layouts for `mocat data init`. The entry point is in `manifest_draft.py`."""
