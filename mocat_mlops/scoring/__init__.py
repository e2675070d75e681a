"""Prediction with a bundle. Nothing here imports torch, pandas or scikit-learn."""
