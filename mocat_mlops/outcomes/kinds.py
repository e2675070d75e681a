"""The classes that implement each kind of outcome."""

from typing import NamedTuple


class OutcomeKind(NamedTuple):
    """Import paths for `pkgutil.resolve_name`.

    They are resolved on first use, because objectives import torch and scoring must not.
    """

    outcome_class: str
    objective_class: str


# Keyed by `Outcome.kind`, which bundles store.
OUTCOME_KINDS = {
    "classification": OutcomeKind(
        "mocat_mlops.outcomes.classification.outcome:Classification",
        "mocat_mlops.outcomes.classification.objective:CrossEntropy",
    ),
    "regression": OutcomeKind(
        "mocat_mlops.outcomes.regression.outcome:Regression",
        "mocat_mlops.outcomes.regression.objective:SquaredError",
    ),
    "survival": OutcomeKind(
        "mocat_mlops.outcomes.survival.outcome:Survival",
        "mocat_mlops.outcomes.survival.objective:CoxLoss",
    ),
    "joint": OutcomeKind(
        "mocat_mlops.outcomes.joint.outcome:Joint",
        "mocat_mlops.outcomes.joint.objective:JointObjective",
    ),
}
