"""Prediction sets, by cross-conformal prediction."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.classification import threshold
from mocat_mlops.outcomes.rounding import round_down


def round_scores(probabilities: NDArray[np.floating]) -> NDArray[np.floating]:
    """Round down, to two significant digits of the distance from 0 or 1, whichever is nearer.

    The stored scores are then a histogram, and the coverage cannot decrease.
    """
    scores = probabilities.astype(float).round(7)
    nearest_bounds = scores >= 0.5
    return np.asarray((nearest_bounds + round_down((scores - nearest_bounds).round(7))).round(7))


def compute_set_thresholds(
    conformal: Sequence[Sequence[float]], coverage: float
) -> NDArray[np.float64]:
    """Return the minimum probability that puts each class in a prediction set, [classes].

    `conformal` has, for each class, its patients' out-of-fold probabilities of that class in
    ascending order. Classes with too few patients for their own threshold share a pooled one.
    """

    def compute_rank(score_count: int) -> int:
        return threshold.compute_conformal_rank(score_count, coverage)

    if not compute_rank(sum(map(len, conformal))):
        return np.zeros(len(conformal))
    small_classes = [scores for scores in conformal if not compute_rank(len(scores))]
    pooled_scores = sorted(score for scores in small_classes for score in scores)
    pools = (scores if compute_rank(len(scores)) else pooled_scores for scores in conformal)
    # A pool that is still too small uses its minimum, which reduces coverage by about one patient.
    return np.array([pool[max(compute_rank(len(pool)), 1) - 1] for pool in pools])


def build_prediction_sets(
    probabilities: NDArray[np.floating],
    predicted_codes: NDArray[np.intp],
    set_thresholds: NDArray[np.float64],
) -> NDArray[np.bool_]:
    """Return the membership mask [rows, classes]. Every set includes the predicted class."""
    is_predicted = predicted_codes[:, None] == np.arange(len(set_thresholds))
    return (probabilities >= set_thresholds - 1e-6) | is_predicted
