"""Defaults that the commands, MLproject and the library share."""

MODEL_NAME = "mocat"
MODEL_URI = f"registry:/{MODEL_NAME}/prod"
TRIAL_COUNT = 16
ABLATION_TRIAL_COUNT = 4
RUN_COUNT = 5
TOP_MARKER_COUNT = 30
SEED = 0
HOLDOUT_FRACTION = 0.3
COVERAGE = 0.9
PRESET = "small"
DEVICES = ("auto", "cpu", "cuda")
