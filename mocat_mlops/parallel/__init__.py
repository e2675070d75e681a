"""Executors for a job's tasks: local threads, or the workers of a Dask cluster."""
