"""Detection of a file whose patients vary less, or more, than those of the training cohort.

A row's distance is its root mean square z-score. Multiplying every deviation from the feature
means by c multiplies the distance by c, and leaves the means and the level unchanged.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.drift.scale_shift import find_unexplained_level, summarise_levels
from mocat_mlops.limits import MIN_SHIFT_ROWS

MIN_FACTOR = 1.4
MIN_DISTANCE = 1e-3

Array = NDArray[np.floating]


def fit_dispersion(
    distances: Array, strata: NDArray[np.str_], groups: NDArray[np.str_]
) -> list[list[float]]:
    """Summarise the log distances of the training rows in each stratum."""
    return summarise_levels(np.log(distances.clip(MIN_DISTANCE)), strata, groups)


def find_dispersion_factor(
    distances: Array, summaries: Sequence[Sequence[float]], patients_per_row: float
) -> float | None:
    """Return the ratio of `distances` to the training cohort's, if no mix of strata explains it."""
    # Rows with equal distances are treated as duplicates of one patient.
    unique_distances = np.array(sorted(set(distances[np.isfinite(distances)].round(6).tolist())))
    patient_count = len(unique_distances) * patients_per_row
    if not summaries or patient_count < MIN_SHIFT_ROWS:
        return None
    level = find_unexplained_level(np.log(unique_distances.clip(MIN_DISTANCE)), summaries)
    if level is None:
        return None
    means, _, patient_counts = np.transpose(summaries)
    if abs(means - level).min() < math.log(MIN_FACTOR):
        return None
    return math.exp(level - float(np.average(means, weights=patient_counts)))
