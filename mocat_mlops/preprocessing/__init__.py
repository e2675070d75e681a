"""The `Preprocessor` transformer, whose torch modules serve both training and the ONNX graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mocat_mlops.preprocessing.transformer import Preprocessor

__all__ = ["Preprocessor"]


def __getattr__(name: str) -> Any:
    """Import `Preprocessor` on first use, so that importing the package loads no torch."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.transformer"), name)
