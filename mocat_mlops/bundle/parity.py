"""Parity checks: whether two runtimes or devices give the same outputs for one model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.outcomes.base import Array

DEVICE_TOLERANCE = 1e-4
DIAGNOSTIC_TOLERANCE = 1e-2  # for the outputs that only warnings and explanations use


def build_parity_rows(
    rows: NDArray[np.float32], schema: Schema, row_count: int
) -> NDArray[np.float32]:
    """Return test inputs of shape (n, features) that also exercise missing values.

    They are `row_count` random members of `rows`, then copies of the first 8 of those: one with
    10% of the values set to NaN, and one for each view with that whole view set to NaN.
    """
    random_state = np.random.RandomState(0)
    sampled_rows = rows[random_state.permutation(len(rows))[:row_count]]
    base_rows = sampled_rows[:8]
    missing_mask = random_state.rand(*base_rows.shape) < 0.1
    variants = [np.where(missing_mask, np.nan, base_rows)]
    for column_slice in schema.slices.values():
        rows_without_view = base_rows.copy()
        rows_without_view[:, column_slice] = np.nan
        variants.append(rows_without_view)
    return np.concatenate([sampled_rows, *variants])


def find_output_mismatch(
    names: Sequence[str],
    prediction_scales: Array,
    actual_outputs: Sequence[Array],
    expected_outputs: Sequence[Array],
    tolerance: float = DEVICE_TOLERANCE,
) -> tuple[str, float] | None:
    """Return the name and maximum relative error of the first mismatched output, or None.

    `names` starts with the predictions and the confidence, to which `tolerance` applies. The other
    outputs use `DIAGNOSTIC_TOLERANCE`. An error is relative to the expected magnitude, floored at
    `prediction_scales` for the predictions and at 1 for the others. A NaN is a mismatch.
    """
    for name, actual, expected in zip(names, actual_outputs, expected_outputs, strict=True):
        scale = np.maximum(np.abs(expected), prediction_scales if name == names[0] else 1)
        max_error = np.max(np.abs(actual - expected) / scale, initial=0)
        output_tolerance = tolerance if name in names[:2] else DIAGNOSTIC_TOLERANCE
        if not max_error <= output_tolerance:
            return name, float(max_error)
    return None
