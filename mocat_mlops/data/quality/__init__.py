"""Checks of a loaded cohort."""
