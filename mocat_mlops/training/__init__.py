"""Tuning, fitting and assessment of models on a cohort. Start with `trainer.py`."""
