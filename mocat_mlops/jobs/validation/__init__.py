"""The steps of the `evaluate` job on one cohort."""
