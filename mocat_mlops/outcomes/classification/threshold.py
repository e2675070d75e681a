"""The probability at which a patient is predicted to be positive."""

import math

import numpy as np

from mocat_mlops.outcomes.base import Array


def compute_conformal_rank(score_count: int, coverage: float) -> int:
    """Return the rank that a new score reaches with a probability of at least `coverage`.

    Ranks ascend from 1 to `score_count`. The result is 0 if the scores are too few for `coverage`.
    """
    return math.floor((score_count + 1) * (1 - coverage) + 1e-9)


def compute_sensitivity_threshold(positive_probabilities: Array, sensitivity: float) -> float:
    """Return the highest threshold that achieves `sensitivity` on new positive patients.

    `positive_probabilities` are the out-of-fold probabilities of the positive training patients.
    """
    rank = max(compute_conformal_rank(len(positive_probabilities), sensitivity), 1)
    threshold = np.sort(positive_probabilities)[rank - 1]
    return math.floor(float(threshold) * 1e6) / 1e6
