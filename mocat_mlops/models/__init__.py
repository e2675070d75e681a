"""The scikit-learn estimators. `base.py` defines their protocol. This package does no file I/O."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mocat_mlops.models.ensemble import Ensemble
    from mocat_mlops.models.forest import Forest
    from mocat_mlops.models.linear import ClinicalModel, Ridge
    from mocat_mlops.models.mmn import MmnClassifier
    from mocat_mlops.models.mocat.classifier import MocatClassifier
    from mocat_mlops.models.panel import Panel
    from mocat_mlops.models.ranks import RankLinear
    from mocat_mlops.models.sparse import SparseLinear
    from mocat_mlops.models.view_weighted import ViewWeightedRidge

__all__ = [
    "ClinicalModel",
    "Ensemble",
    "Forest",
    "MmnClassifier",
    "MocatClassifier",
    "Panel",
    "RankLinear",
    "Ridge",
    "SparseLinear",
    "ViewWeightedRidge",
]

_MODULE_BY_CLASS_NAME = {
    "ClinicalModel": "linear",
    "Ensemble": "ensemble",
    "Forest": "forest",
    "MmnClassifier": "mmn",
    "MocatClassifier": "mocat.classifier",
    "Panel": "panel",
    "RankLinear": "ranks",
    "Ridge": "linear",
    "SparseLinear": "sparse",
    "ViewWeightedRidge": "view_weighted",
}


def __getattr__(name: str) -> Any:
    """Import the estimator `name` on first use, so that importing the package loads no torch."""
    if name not in _MODULE_BY_CLASS_NAME:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    module = import_module(f"{__name__}.{_MODULE_BY_CLASS_NAME[name]}")
    return getattr(module, name)
