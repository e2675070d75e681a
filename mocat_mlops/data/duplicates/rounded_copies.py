"""Detection of rows that are equal up to rounding in all views together, however narrow."""

import math

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import Matrix, select_ranked_features
from mocat_mlops.data.duplicates.replicates import RowIndices, is_identifying
from mocat_mlops.data.duplicates.row_distances import RowDistances

# Root mean square differences, in units of each feature's scale.
COPY_DISTANCE = 0.025
ISOLATION_DISTANCE = 0.075
MAX_RELATIVE_DIFFERENCE = 0.015  # the median over features
MAX_SCORE = 5  # A missing value has twice this score, so copies have the same missing values.
MIN_RARE_VALUES = 5
MAX_RARE_FREQUENCY = 0.25
MAX_FALSE_SETS = 1e-3  # expected by chance in one cohort
MAX_SAMPLED_ROWS = 2000


def find_rounded_copies(values: Matrix, candidate_mask: NDArray[np.bool_]) -> list[RowIndices]:
    """Return the sets of copies among the rows of `candidate_mask`."""
    if np.count_nonzero(candidate_mask) < 2:
        return []
    values = values[:, select_ranked_features(values)]
    if values.shape[1] < MIN_RARE_VALUES:
        return []
    scores = _compute_scores(values)
    rows = np.flatnonzero(candidate_mask)
    distances = RowDistances(np.nan_to_num(scores[rows], nan=2 * MAX_SCORE))
    originals = np.arange(len(values))
    originals[rows] = rows[distances.find_first_copies(COPY_DISTANCE**2, ISOLATION_DISTANCE**2)]
    copy_sets = group_by_original(originals)
    if not copy_sets:
        return []
    model = _CoincidenceModel(scores[np.unique(originals)])
    return [
        members
        for members in copy_sets
        if _has_small_relative_difference(values[list(members)])
        and model.is_improbable(scores[list(members)], is_identifying(values[members[0]]))
    ]


def group_by_original(originals: NDArray[np.intp]) -> list[RowIndices]:
    """Return the sets of two or more rows that have one original. Rows with -1 are ignored."""
    members: dict[int, list[int]] = {}
    for row, original in enumerate(originals.tolist()):
        if original >= 0:
            members.setdefault(original, []).append(row)
    return [tuple(rows) for rows in members.values() if len(rows) > 1]


def _compute_scores(values: Matrix) -> Matrix:
    """Scale each feature by a high quantile of its differences, which copies do not reduce."""
    sampled = values[:: len(values) // MAX_SAMPLED_ROWS + 1]
    centres = np.nanmean(values, axis=0)
    filled = np.where(np.isnan(sampled), centres, sampled)
    first, second = np.random.default_rng(0).integers(len(filled), size=(2, MAX_SAMPLED_ROWS))
    scales = np.quantile(abs(filled[first] - filled[second]), 0.9, axis=0)
    scales = np.where(scales > 0, scales, np.nanmax(values, axis=0) - np.nanmin(values, axis=0))
    # Among few patients, some features vary only by the rounding error.
    magnitudes = np.nanmean(abs(values), axis=0)
    scales = np.maximum(scales, 0.25 * np.median(scales / magnitudes) * magnitudes)
    return np.asarray(((values - centres) / scales).clip(-MAX_SCORE, MAX_SCORE), np.float32)


def _has_small_relative_difference(members: Matrix) -> bool:
    """Return False for rows that are close only because other rows have far larger values."""
    magnitudes = np.fmax.reduce(abs(members))
    is_nonzero = magnitudes > 0
    differences = np.fmax.reduce(abs(members - members[0]))[is_nonzero] / magnitudes[is_nonzero]
    return bool(len(differences) and np.median(differences) <= MAX_RELATIVE_DIFFERENCE)


class _CoincidenceModel:
    """The probability that different patients agree, from the scores of the distinct rows."""

    def __init__(self, scores: Matrix) -> None:
        self._scores = scores[:: len(scores) // MAX_SAMPLED_ROWS + 1]
        self._minima = np.fmin.reduce(scores)
        self._max_log_probability = math.log(MAX_FALSE_SETS / len(scores) ** 2)
        centred = np.nan_to_num(self._scores).astype(float)
        centred -= centred.mean(axis=0)
        covariance = centred.T @ centred
        # The participation ratio, which is 1 if a single factor drives every feature.
        self._dimension = np.trace(covariance) ** 2 / max((covariance**2).sum(), 1e-30)

    def is_improbable(self, members: Matrix, has_many_values: bool) -> bool:
        radius = float(np.sqrt(np.nanmean((members[1:] - members[0]) ** 2)))
        exponent = self._dimension * min(len(members) - 1, 3)
        if exponent * math.log(max(radius, 1e-30)) > self._max_log_probability:
            return False
        return has_many_values or self._has_rare_values(members[0], 2 * radius)

    def _has_rare_values(self, row: Matrix, tolerance: float) -> bool:
        """Return False for a row of discrete values, or of values at the detection limit."""
        counts = np.count_nonzero(abs(self._scores - row) <= tolerance, axis=0).clip(1)
        frequencies = counts / len(self._scores)
        is_censored = (row <= self._minima) & (counts > 1)
        is_rare = (frequencies <= MAX_RARE_FREQUENCY) & ~is_censored & ~np.isnan(row)
        log_probability = np.log(frequencies[is_rare]).sum()
        return bool(
            is_rare.sum() >= MIN_RARE_VALUES and log_probability < self._max_log_probability
        )
