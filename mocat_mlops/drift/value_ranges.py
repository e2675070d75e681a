"""The training range of each feature, and the check of new clinical values against it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.stored_format import decode_record
from mocat_mlops.text import NUMERIC_CODE

# Bounds are multiples of a round step, of which at least this many span the training values.
MIN_STEP_COUNT = 10
# A value spelled like a missing-value code is one if it is this many times the range's magnitude.
# A code of one or two digits, such as 9 or 99, is more often a real value.
MIN_CODE_RATIO = 4
MIN_SHORT_CODE_RATIO = 10
# An assay feature's range omits this fraction of its values at each end, and at least this many.
TAIL_FRACTION = 0.025
MIN_TAIL_COUNT = 2
MIN_RANGE_VALUES = 20

type FeatureRange = Sequence[float] | None  # low and high


class ValueRange(NamedTuple):
    """A variable's rounded training range, and the wider range of plausible values."""

    low: float
    high: float
    min_plausible: float
    max_plausible: float


def fit_value_range(values: NDArray[np.float32], groups: NDArray[np.str_]) -> ValueRange | None:
    """Return bounds that disclose no patient's value, or None if `values` has too few patients."""
    is_observed = ~np.isnan(values)
    values = values[is_observed]
    groups = groups[is_observed]
    if len(set(groups)) < MIN_PATIENTS_PER_LEVEL or values.min() == values.max():
        return None
    step = _compute_step(float(values.max() - values.min()))
    low = -_compute_upper_bound(-values, groups, step) + 0.0
    high = _compute_upper_bound(values, groups, step)
    median = round(float(np.median(values)) / step) * step
    min_margin = (high - low) / 2
    min_plausible = low - max(median - low, min_margin)
    max_plausible = high + max(high - median, min_margin)
    if (minimum := float(values.min())) >= 0:
        # Negative values are placeholders for missing ones. So is 0, if it is far below the range.
        min_plausible = max(min_plausible, low / 4, 0.0)
        if low <= 0:
            low = 10.0 ** math.floor(math.log10(0.99 * minimum)) if minimum else 0.0
    bounds = (low, high, min_plausible, max_plausible)
    return ValueRange(*(float(f"{bound:.9g}") for bound in bounds))


def fit_feature_ranges(rows: NDArray[np.float32]) -> list[FeatureRange]:
    """Return the range of each column of `rows` without its tails, rounded outwards.

    It is None if the column has too few values, or if the range would be a single value.
    """
    sorted_columns = np.sort(rows.T)  # NaN sorts last.
    counts = (~np.isnan(rows)).sum(0)
    tail_counts = np.maximum((TAIL_FRACTION * counts).astype(int), MIN_TAIL_COUNT)
    indices = np.stack([tail_counts, counts - 1 - tail_counts], 1).clip(0, len(rows) - 1)
    bounds = np.take_along_axis(sorted_columns, indices, 1).tolist()
    return [
        _round_outwards(low, high) if count >= MIN_RANGE_VALUES and low < high else None
        for (low, high), count in zip(bounds, counts.tolist(), strict=True)
    ]


def _round_outwards(low: float, high: float) -> list[float]:
    step = _compute_step(high - low)
    step_counts = math.floor(low / step + 1e-3), math.ceil(high / step - 1e-3)
    return [float(f"{step_count * step:.9g}") for step_count in step_counts]


def _compute_step(width: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that gives `MIN_STEP_COUNT` steps."""
    max_step = width / MIN_STEP_COUNT
    magnitude = 10.0 ** math.floor(math.log10(max_step))
    return (
        max((factor for factor in (2, 5) if factor * magnitude <= max_step), default=1) * magnitude
    )


def _compute_upper_bound(
    values: NDArray[np.float32], groups: NDArray[np.str_], step: float
) -> float:
    """Return the maximum if several patients share it, or else the next multiple of `step`."""
    maximum = values.max()
    if len(set(groups[values == maximum])) >= MIN_PATIENTS_PER_LEVEL:
        return float(str(maximum))
    return (math.floor(float(maximum) / step + 1e-3) + 1) * step


class RangeCheck(NamedTuple):
    values: NDArray[np.float32]  # the input, with NaN for each placeholder
    imputed_rows: NDArray[np.bool_]  # the rows that had a placeholder
    warnings: list[tuple[int, str, str]]  # row index, view and message


def check_value_ranges(
    values: NDArray[np.float32],
    schema: Schema,
    ranges_by_view: Mapping[str, Mapping[str, Sequence[float]]],
) -> RangeCheck:
    """Report each value outside its training range, and replace the placeholders with NaN."""
    checked_values = values
    imputed_rows = np.zeros(len(values), bool)
    warnings = []
    for view, ranges in ranges_by_view.items():
        for column_index, name in enumerate(schema.views[view], schema.slices[view].start):
            if name not in ranges:
                continue
            bounds = decode_record(ValueRange, ranges[name])
            column = values[:, column_index]
            is_outside = (column < bounds.low) | (column > bounds.high)
            is_placeholder = _mark_placeholders(column, bounds)
            for row_index in np.flatnonzero(is_outside).tolist():
                message = (
                    f"{view}:{name} is {column[row_index]:g}, outside the training range of"
                    f" {bounds.low:g} to {bounds.high:g}"
                )
                if is_placeholder[row_index]:
                    message += ", so it is treated as missing"
                warnings.append((row_index, view, message))
            if is_placeholder.any():
                if checked_values is values:
                    checked_values = values.copy()
                checked_values[is_placeholder, column_index] = np.nan
                imputed_rows |= is_placeholder
    return RangeCheck(checked_values, imputed_rows, warnings)


def _mark_placeholders(values: NDArray[np.float32], bounds: ValueRange) -> NDArray[np.bool_]:
    """Mark the values that encode a missing value. Any other value is real, however extreme."""
    is_implausible = (values < bounds.min_plausible) | (values > bounds.max_plausible)
    is_placeholder = is_implausible & (values <= 0) & (bounds.low >= 0)
    magnitude = max(abs(bounds.low), abs(bounds.high))
    for index in np.flatnonzero(is_implausible & ~is_placeholder).tolist():
        value = float(values[index])
        min_ratio = MIN_SHORT_CODE_RATIO if abs(value) < 100 else MIN_CODE_RATIO
        is_code = bool(NUMERIC_CODE.fullmatch(f"{value:.7g}"))
        is_placeholder[index] = is_code and abs(value) >= min_ratio * magnitude
    return is_placeholder
