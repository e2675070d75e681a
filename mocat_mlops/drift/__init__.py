"""Detection of input that differs from the training cohort. Nothing here imports torch."""
