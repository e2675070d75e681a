"""The manifest, cohort.yaml."""
