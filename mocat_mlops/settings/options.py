"""The options of training and of the studies, other than the cohort and the search space."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mocat_mlops.errors import MocatError
from mocat_mlops.settings import defaults
from mocat_mlops.settings.base import Settings, define_setting

MODEL_NAME_PATTERN = re.compile(r"\w[\w.-]*")
MAX_MODEL_NAME_LENGTH = 100


def check_model_name(name: str, max_length: int = MAX_MODEL_NAME_LENGTH) -> None:
    """Raise MocatError unless `name` is valid for a registered model."""
    if not MODEL_NAME_PATTERN.fullmatch(name) or len(name) > max_length:
        requirement = f"use up to {max_length} letters, digits, _, - and dots"
        raise MocatError(f"The name '{name}': {requirement}.")


@dataclass
class TrainingOptions(Settings):
    """The options that `mocat train` and the studies share. Construction validates them."""

    # The name to register. None selects the default, or a derived name if the default is in use.
    name: str | None = None
    trials: int = define_setting(defaults.TRIAL_COUNT, "Trials for each model", legal=(1, math.inf))
    seed: int = define_setting(defaults.SEED, "The random seed", legal=(0, 2**31))
    device: str = define_setting("auto", "The device that fits networks", legal=defaults.DEVICES)
    jobs: int = define_setting(0, "Worker threads; 0 for every core")
    positive: str | None = None  # the positive class of a binary outcome
    scheduler: str | None = None  # a Dask scheduler's address, in place of `jobs`
    panel: int = define_setting(0, "The maximum size of a panel; 0 for none", legal=(0, 1000))
    sensitivity: float = define_setting(
        0.0, "The target sensitivity; 0 for none", legal=(0, 0.9999)
    )
    predictions: Path | None = None  # the output file for per-patient predictions
    horizons: Sequence[float] = ()  # the times of a survival model's metrics; empty for defaults

    def __post_init__(self) -> None:
        if self.name is not None:
            check_model_name(self.name)
        self.validate_settings()
