"""Adapting a trained model to a new site."""
