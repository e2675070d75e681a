"""The registry of benchmark methods, and the parser of `--methods`."""

from dataclasses import replace

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.models import registry
from mocat_mlops.models.base import Estimator
from mocat_mlops.models.comparators.classic import CLASSIC
from mocat_mlops.models.comparators.elastic_net import ELASTIC_NET
from mocat_mlops.models.comparators.forest import FOREST
from mocat_mlops.models.comparators.graphs.label_propagation import NETWORKS
from mocat_mlops.models.comparators.grridge import GRRIDGE
from mocat_mlops.models.comparators.mogonet import MOGONET
from mocat_mlops.models.comparators.neural import NEURAL
from mocat_mlops.models.comparators.plsda import PLSDA
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.linear import ClinicalModel, Ridge
from mocat_mlops.outcomes.classification.outcome import Classification

ENSEMBLE = Ensemble.name
_MOCAT_PAPER_COMPARATORS = CLASSIC | FOREST | GRRIDGE | PLSDA | NEURAL | MOGONET
COMPARATORS = {
    name: replace(comparator, name=name)
    for name, comparator in (_MOCAT_PAPER_COMPARATORS | ELASTIC_NET | NETWORKS).items()
}
ALIASES = {"ridge": Ridge.name}
# The report's conclusion notes when one of these performs as well as the first method.
SIMPLE_METHODS = (
    "baseline",
    "clinical",
    "sparse",
    "trees",
    "elastic_net",
    "lasso",
    "svm",
    "knn",
    "forest",
)


def list_ensemble_members(cohort: Cohort) -> list[str]:
    """Return the names of the ensemble's members for `cohort`."""
    return [model.name for model in registry.list_ensemble_members(bool(cohort.clinical_views))]


def estimators(cohort: Cohort) -> dict[str, Estimator]:
    """Return an unfitted estimator for each method name, with this package's models first."""
    model_classes = registry.list_default_models(bool(cohort.clinical_views))
    return {**{model.name: model(outcome=cohort.outcome) for model in model_classes}, **COMPARATORS}


def is_transductive(method: str) -> bool:
    """Return whether `method` uses the features of the test rows while it is fitted."""
    return method in COMPARATORS and COMPARATORS[method].sees_test_rows


def choose_methods(methods_option: str, cohort: Cohort) -> list[str]:
    """Return the methods in `methods_option`, a comma-separated list of methods and groups.

    The ensemble implies its members. Raises if a method cannot run on `cohort`.
    """
    all_methods = list(estimators(cohort))
    has_classes = isinstance(cohort.outcome, Classification)
    builtin_methods = [name for name in all_methods if name not in COMPARATORS]
    any_outcome_methods = [name for name, method in COMPARATORS.items() if method.any_outcome]
    usable_methods = all_methods if has_classes else [*builtin_methods, *any_outcome_methods]
    quick_comparators = ["knn", "svm", *PLSDA] if has_classes else list(ELASTIC_NET)
    methods_by_group = {
        "quick": [*builtin_methods, *quick_comparators],
        "comparators": list(_MOCAT_PAPER_COMPARATORS),
        "networks": list(NETWORKS),
        "all": all_methods,
    }
    valid_tokens = [*methods_by_group, *all_methods, *ALIASES]
    selected_methods = []
    for raw_token in methods_option.split(","):
        token = raw_token.strip().lower()
        if token == ClinicalModel.name and not cohort.clinical_views:
            raise MocatError(
                f"The method clinical needs a clinical view beside the others, and {cohort.name}"
                " has none. Name that view `clinical`, or give it `role: clinical` in a manifest."
            )
        if token not in valid_tokens:
            raise MocatError(f"Unknown method '{token}'. {format_suggestion(token, valid_tokens)}")
        requested_methods = methods_by_group.get(token, [ALIASES.get(token, token)])
        methods = [name for name in requested_methods if name in usable_methods]
        if not methods:
            raise MocatError(
                f"'{token}' is only for one outcome of classes, and {cohort.name} has the"
                f" {cohort.outcome}. Choose from: {', '.join(usable_methods)}."
            )
        selected_methods += methods
    if ENSEMBLE in selected_methods:
        selected_methods += list_ensemble_members(cohort)
    selected_methods = list(dict.fromkeys(selected_methods))
    for name in selected_methods:
        if name in COMPARATORS and (check_size := COMPARATORS[name].limit):
            check_size(len(cohort.samples), len(cohort.schema.views), cohort.outcome.output_count)
    return selected_methods
