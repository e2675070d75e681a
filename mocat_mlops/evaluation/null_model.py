"""A model against the null model, which predicts the cohort's own outcome for every patient.

The null model is the cohort's class frequencies, its mean, or its Kaplan-Meier curve.
"""

from typing import NamedTuple

from mocat_mlops.evaluation.intervals import Estimate, compute_mean_interval
from mocat_mlops.outcomes.base import Array, Groups, Outcome, Targets


class NullComparison(NamedTuple):
    metric: str  # a key of the outcome's `metrics`, in which lower is better
    null_score: float
    gain: Estimate  # positive where the model is better


def compute_gain_over_null_model(
    outcome: Outcome, y: Targets, predictions: Array, groups: Groups, level: float = 0.975
) -> Estimate:
    """Return the reduction in loss, with one-sided bounds at `level`. It needs two `groups`."""
    return compute_mean_interval(outcome.compute_gains(y, predictions), groups, level)


def compare_with_null_model(
    outcome: Outcome, y: Targets, predictions: Array, groups: Groups, level: float = 0.975
) -> NullComparison | None:
    """Compare one component's absolute predictions. Return None if the rows define no score."""
    gains = outcome.compute_null_gains(y, predictions)
    if gains is None:
        return None
    gain = compute_mean_interval(gains.row_gains, groups, level)
    return NullComparison(gains.metric, gains.null_score, gain)
