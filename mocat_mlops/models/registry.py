"""The list of models that a training tunes, all of which are members of the ensemble."""

from mocat_mlops.models.base import Estimator
from mocat_mlops.models.best_linear import BestLinear
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.forest import Forest
from mocat_mlops.models.linear import ClinicalModel, Ridge
from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.panel import Panel
from mocat_mlops.models.ranks import RankLinear
from mocat_mlops.models.sparse import SparseLinear
from mocat_mlops.models.view_weighted import ViewWeightedRidge

MODELS: list[type[Estimator]] = [
    MocatClassifier,
    MmnClassifier,
    ViewWeightedRidge,
    Ridge,
    SparseLinear,
    RankLinear,
    Forest,
    ClinicalModel,
]
# The candidates for `BestLinear`, each of which can be exported as a formula.
LINEAR_MODELS = (ViewWeightedRidge, Ridge, SparseLinear)


def list_ensemble_members(has_clinical: bool) -> list[type[Estimator]]:
    """Return the ensemble's members, which include `ClinicalModel` only if `has_clinical`."""
    return [model for model in MODELS if has_clinical or model is not ClinicalModel]


def list_default_models(has_clinical: bool = True) -> list[type[Estimator]]:
    """Return the models in display order: the two networks, the ensemble, then the others."""
    models = list_ensemble_members(has_clinical)
    return [*models[:2], Ensemble, *sorted(models[2:], key=lambda model: not model.is_registered())]


def list_all_models() -> list[type[Estimator]]:
    """Return the default models, `BestLinear` and `Panel`, with the registered models first."""
    default_models = list_default_models()
    models: list[type[Estimator]] = [*default_models[:3], BestLinear, *default_models[3:], Panel]
    return sorted(models, key=lambda model: not model.is_registered())
