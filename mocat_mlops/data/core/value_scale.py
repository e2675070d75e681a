"""Inference of the scale of a view's values, and of the transform that suits it."""

import math

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.settings.preprocessing import PreprocessingSettings

# With fewer features, a sample's sequencing depth cannot be separated from the signal.
MIN_COUNTED_FEATURES = 100
# The size of the subsample from which the scale is inferred.
MAX_SAMPLED_FEATURES = 2000
MAX_SAMPLED_ROWS = 500
MAX_DISCRETE_VALUES = 10  # distinct values of a discrete view, such as genotypes or copy numbers
MIN_SKEWNESS = 0.4
# Estimated counts are integers where every read maps to one feature. Values rounded to one decimal
# are integers a tenth of the time.
MIN_INTEGER_FRACTION = 0.2
MAX_LOG_SCALE_VALUE = 100  # No assay has larger values on a log scale.
MAX_RANK_COUNT = 9  # of a taxonomic profile, from kingdom to strain

Matrix = NDArray[np.float32]


def choose_transform(settings: PreprocessingSettings, rows: Matrix, categorical: bool) -> str:
    """Return `settings.transform`, inferring it from `rows` if it is "auto".

    `categorical` means that the view has categorical features, and so is not an assay.
    """
    if settings.transform != "auto":
        return settings.transform
    return "none" if categorical else infer_transform(rows)


def subsample_columns(rows: Matrix) -> Matrix:
    """Return at most `MAX_SAMPLED_FEATURES` evenly spaced columns of `rows`."""
    step = -(-rows.shape[1] // MAX_SAMPLED_FEATURES)  # ceiling division
    return rows[:, ::step]


def _subsample_matrix(rows: Matrix) -> NDArray[np.float64]:
    """Return evenly spaced columns and non-empty rows of `rows`, as float64."""
    columns = subsample_columns(rows)
    row_indices = np.flatnonzero(~np.isnan(columns).all(1))
    step = len(row_indices) // MAX_SAMPLED_ROWS + 1
    return columns[row_indices[::step]].astype(float)


def is_discrete(rows: Matrix) -> bool:
    """Return whether `rows` are genotypes, or have few distinct values, as mutations do."""
    subsample = _subsample_matrix(rows)
    distinct_values = np.unique(subsample[~np.isnan(subsample)])
    return len(distinct_values) <= MAX_DISCRETE_VALUES or is_genotypes(rows)


def infer_transform(rows: Matrix) -> str:
    """Return the name of the transform that suits `rows`, judged by the values alone."""
    subsample = _subsample_matrix(rows)
    values = subsample[~np.isnan(subsample)]
    if is_discrete(rows) or np.nanmin(rows) < 0:
        return "none"
    if _has_proportions(rows) or _has_nested_proportions(rows):
        return "log_ratio"
    low_quartile, high_quartile = _select_abundance_quartiles(subsample)
    if np.nanmax(rows) <= 1 and _has_beta_values(low_quartile, high_quartile):
        return "m_value"
    # Logged values stay far below 100. Below 100, only raw data has skewed abundant features.
    is_long_tailed = values.max() > MAX_LOG_SCALE_VALUE and values.mean() > 1.2 * np.median(values)
    if not (is_long_tailed or _compute_median_skewness(high_quartile) > MIN_SKEWNESS):
        return "none"
    min_positive = np.percentile(values[values > 0], 1)
    is_integer = np.mean(values == values.round()) > 0.99
    # Counts have small values such as 1 and 2. Without those, 0 means below the detection limit.
    if min_positive > (10 if np.mean(values == 0) > 0.005 else 1000):
        return "intensity"
    if is_integer or _has_estimated_counts(values):
        return "counts" if rows.shape[1] >= MIN_COUNTED_FEATURES else "log"
    return "intensity" if np.mean(high_quartile == 0) > 0.01 else "log"


def has_plausible_counts(rows: Matrix) -> bool:
    """Return whether `rows` can be estimated read counts, although few values are integers."""
    if rows.shape[1] < MIN_COUNTED_FEATURES or infer_transform(rows) not in ("intensity", "log"):
        return False
    values = _subsample_matrix(rows)
    return bool(np.percentile(values[values > 0], 1) <= 10 and np.nanmax(values) > 100)


def _has_proportions(rows: Matrix) -> bool:
    """Return whether each row sums to about 1 or 100. Rare features may have been filtered out."""
    totals = np.array([np.nansum(row) for row in rows[:: len(rows) // MAX_SAMPLED_ROWS + 1]])
    low, high = np.percentile(totals[totals > 0], [10, 100]) if totals.any() else (0, 0)
    return rows.shape[1] > 2 and any(
        0.9 * unit_total <= low and high <= 1.02 * unit_total for unit_total in (1, 100)
    )


def _has_nested_proportions(rows: Matrix) -> bool:
    """Return whether each row has proportions at several ranks, which each add up to 1 or 100."""
    sampled_rows = np.nan_to_num(rows[:: len(rows) // MAX_SAMPLED_ROWS + 1])
    sampled_rows = sampled_rows[sampled_rows.any(1)]
    if not len(sampled_rows) or np.mean(sampled_rows == 0) < 0.05:
        return False
    unit_total = 1 if sampled_rows.max() <= 1.001 else 100
    root_proportion = np.median(sampled_rows, axis=0).max() / unit_total
    low, high = np.percentile(sampled_rows.sum(1) / unit_total, [10, 100])
    has_root = root_proportion >= 0.9 and sampled_rows.max() <= 1.001 * unit_total
    return bool(has_root and low >= 0.85 * high and high <= 1.02 * MAX_RANK_COUNT)


def _has_estimated_counts(values: NDArray[np.float64]) -> bool:
    """Return whether these are fractional counts, as from Salmon, kallisto or RSEM."""
    # Larger values are integers merely by being written with few significant digits.
    small_values = values[(values > 0) & (values < 100)]
    is_integer = small_values == small_values.round()
    is_finely_rounded = abs(small_values * 4 - (small_values * 4).round()) > 0.01
    return bool(is_finely_rounded.any() and is_integer.mean() > MIN_INTEGER_FRACTION)


def _select_abundance_quartiles(
    subsample: NDArray[np.float64],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the lowest and highest quartiles of the columns, by their mean positive value."""
    positive_counts = (subsample > 0).sum(0)
    (eligible_indices,) = (positive_counts >= min(5, positive_counts.max())).nonzero()
    means = np.nansum(subsample[:, eligible_indices], 0) / positive_counts[eligible_indices]
    order = eligible_indices[np.argsort(means)]
    quartile_size = max(len(order) // 4, min(len(order), 5))
    return subsample[:, order[:quartile_size]], subsample[:, order[-quartile_size:]]


def _compute_median_skewness(subsample: NDArray[np.float64]) -> float:
    """Return the median over the columns of the skewness of their positive values."""
    positive = np.where(subsample > 0, subsample, np.nan)
    centred = positive - np.nanmean(positive, 0)
    cubed_deviation = np.nanmean(centred**2, 0) ** 1.5
    return float(np.median(np.nanmean(centred**3, 0) / cubed_deviation.clip(1e-300)))


def _has_beta_values(low_quartile: NDArray[np.float64], high_quartile: NDArray[np.float64]) -> bool:
    """Return whether the features are methylation beta values.

    Those concentrate near both 0 and 1, unlike values that were merely rescaled to that range.
    """
    is_bimodal = np.nanmedian(low_quartile) < 0.25 and np.nanmedian(high_quartile) > 0.75
    boundary_fraction = np.mean(low_quartile == 0) + np.mean(high_quartile == 1)
    return bool(
        is_bimodal
        and boundary_fraction < 0.005
        and _compute_median_skewness(low_quartile) > 0 > _compute_median_skewness(high_quartile)
    )


def compute_log_offset(rows: Matrix) -> float:
    """Return the pseudocount for a log transform: 1, or a power of ten below most values."""
    subsample = _subsample_matrix(rows)
    if not (subsample > 0).any():
        return 1.0
    lower_decile = np.percentile(subsample[subsample > 0], 10)
    return min(10.0 ** math.floor(math.log10(lower_decile)), 1.0)


def is_genotypes(rows: Matrix) -> bool:
    """Return whether `rows` are genotype calls or dosages, from 0 to 2."""
    values = subsample_columns(rows)
    if (values < 0).any() or (values > 2).any() or not (values > 1.8).any():
        return False
    counts = [np.count_nonzero(abs(values - alleles) <= 0.1) for alleles in (0, 1, 2)]
    if not all(counts):
        return False
    # Most dosages are near an integer, even among those that are not near 0.
    return bool(counts[1] + counts[2] > 0.6 * np.count_nonzero(values > 0.1))


def mark_outside_domain(rows: Matrix, transform: str) -> NDArray[np.bool_] | None:
    """Return a mask of the values outside the domain of `transform`, or None if there are none."""
    if transform in ("auto", "none"):
        return None
    invalid_mask = (rows < 0) | (rows > 1) if transform == "m_value" else rows < 0
    return invalid_mask if invalid_mask.any() else None
