"""The in-memory types of a cohort."""
