"""Disease classifiers on multi-omics data: train, tune, track, register and score."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mocat_mlops.errors import MocatError

if TYPE_CHECKING:
    from mocat_mlops.api import Adaptation, Evaluation, Model, Training, adapt, evaluate, train

__all__ = [
    "Adaptation",
    "Evaluation",
    "MocatError",
    "Model",
    "Training",
    "adapt",
    "evaluate",
    "train",
]

__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    """Import the Python API on first use, as it needs pandas and the commands do not."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")

    from mocat_mlops.environment import TELEMETRY_OPT_OUT, override_environment

    with override_environment(TELEMETRY_OPT_OUT):
        return getattr(import_module("mocat_mlops.api"), name)
