"""MLflow runs and the model registry. No other package imports MLflow."""
