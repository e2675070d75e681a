"""Detection of a file whose values are a constant multiple of the training cohort's.

One row at half the training scale may be an atypical patient, but twenty such rows indicate
another unit or another base of logarithm. A row's level is the mean of its log absolute values,
minus the training mean. Multiplying the row by c adds log(c) to its level, whatever the assay.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL

MIN_SCALE_ROWS = 20
MAX_SCALE_FEATURES = 256
STANDARD_ERRORS = 3.0
MIN_SCALE_FACTOR = 1.3
# Proportions have no unit, so only the factor between fractions and percentages counts.
MIN_PROPORTION_FACTOR = 20.0
PROPORTION_TRANSFORMS = ("log_ratio", "m_value")
MAX_LEVEL_DEVIATION = 1.0  # Levels are clipped to within this distance of their median.

Array = NDArray[np.floating]


@dataclass(frozen=True)
class ScaleReference:
    """The training magnitudes of a subset of one view's features."""

    features: Sequence[int]  # column indices within the view
    mean_log_magnitudes: Sequence[float]  # one for each of `features`
    strata: Sequence[Sequence[float]]  # from `summarise_levels`

    def compute_levels(self, raw_values: Array) -> Array:
        """Return the level of each row, or NaN for a row with only zeros and missing values."""
        log_magnitudes = _compute_log_magnitudes(raw_values[:, self.features])
        return _compute_nanmean(log_magnitudes - np.array(self.mean_log_magnitudes, np.float32), 1)

    def find_scale_factor(
        self, levels: Array, min_factor: float = MIN_SCALE_FACTOR
    ) -> float | None:
        """Return the ratio of the rows' scale to the training scale.

        Return None if the case mix explains `levels`, or the ratio is within `min_factor` of 1.
        """
        observed_levels = levels[~np.isnan(levels)]
        if len(levels) < MIN_SCALE_ROWS or not len(observed_levels):
            return None
        level = find_unexplained_level(observed_levels, self.strata)
        return None if level is None or abs(level) < math.log(min_factor) else math.exp(level)


def find_unexplained_level(levels: Array, strata: Sequence[Sequence[float]]) -> float | None:
    """Return the mean of `levels` if no mix of the training `strata` could give it."""
    level = float(_clip_around_median(levels).mean())
    means, deviations, patient_counts = np.transpose(strata)
    margins = STANDARD_ERRORS * deviations * np.sqrt(1 / len(levels) + 1 / patient_counts)
    return None if (means - margins).min() <= level <= (means + margins).max() else level


def fit_scale(
    raw_values: Array,
    numeric_columns: NDArray[np.intp],
    strata: NDArray[np.str_],
    groups: NDArray[np.str_],
) -> ScaleReference | None:
    """Fit a reference to the `numeric_columns` of `raw_values`, or return None if too sparse."""
    nonzero_counts = (abs(raw_values) > 0).sum(0)[numeric_columns]
    # Several rows must have a value, so that no stored mean discloses one patient's value.
    min_count = max(MIN_PATIENTS_PER_LEVEL, nonzero_counts.max(initial=0) // 4)
    eligible_columns = numeric_columns[nonzero_counts >= min_count]
    if not len(eligible_columns):
        return None
    stride = math.ceil(len(eligible_columns) / MAX_SCALE_FEATURES)
    features = eligible_columns[::stride]
    log_magnitudes = _compute_log_magnitudes(raw_values[:, features])
    mean_logs = _compute_nanmean(log_magnitudes, 0).astype(float).round(3)
    levels = ScaleReference(features.tolist(), mean_logs.tolist(), ()).compute_levels(raw_values)
    summaries = summarise_levels(levels, strata, groups)
    return ScaleReference(features.tolist(), mean_logs.tolist(), summaries)


def summarise_levels(
    levels: Array, strata: NDArray[np.str_], groups: NDArray[np.str_]
) -> list[list[float]]:
    """Return the mean, the standard deviation and the patient count of each stratum."""
    masks = [(strata == stratum) & ~np.isnan(levels) for stratum in np.unique(strata)]
    masks = [mask for mask in masks if mask.any()]
    levels_by_stratum = [_clip_around_median(levels[mask]) for mask in masks]
    square_sums = [len(clipped) * float(clipped.var()) for clipped in levels_by_stratum]
    degrees_of_freedom = sum(len(clipped) - 1 for clipped in levels_by_stratum)
    pooled_variance = sum(square_sums) / max(degrees_of_freedom, 1)
    summaries: list[list[float]] = []
    for mask, clipped, square_sum in zip(masks, levels_by_stratum, square_sums, strict=True):
        # A small stratum's variance is shrunk towards the pooled variance.
        deviation = math.sqrt((square_sum + 5 * pooled_variance) / (len(clipped) + 4))
        patient_count = len(set(groups[mask]))
        summaries.append([round(float(clipped.mean()), 2), round(deviation, 3), patient_count])
    return summaries


def _compute_log_magnitudes(values: Array) -> Array:
    """Return the log of the absolute values, with NaN for zeros."""
    return np.log(np.where(values == 0, np.nan, abs(values)))


def _compute_nanmean(values: Array, axis: int) -> Array:
    """Return `np.nanmean` along `axis`, without its warning for all-NaN slices."""
    observed_counts = (values == values).sum(axis)
    return np.nansum(values, axis) / np.where(observed_counts, observed_counts, np.nan)


def _clip_around_median(levels: Array) -> Array:
    # np.median is avoided because its imports take longer than scoring a small file.
    median = np.sort(levels)[len(levels) // 2]
    return levels.clip(median - MAX_LEVEL_DEVIATION, median + MAX_LEVEL_DEVIATION)
