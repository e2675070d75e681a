"""The reports of each job, their plots, and the model card."""
