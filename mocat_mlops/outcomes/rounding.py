"""Rounding of stored statistics, so that a bundle has no exact value of one patient."""

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array, round_significant

# A stored time or quantile is the value of no patient, or of at least this many.
MIN_PATIENTS = 5


def compute_rounding_step(values: Array) -> Array:
    """Return the unit of the second significant digit of each of `values`."""
    return np.asarray(10 ** np.floor(np.log10(np.abs(values).clip(1e-300)) - 1 + 1e-12))


def round_down(values: Array) -> Array:
    """Round `values` towards minus infinity, to two significant digits."""
    steps = compute_rounding_step(values)
    levels, indices = np.unique(np.floor((values / steps).round(9)) * steps, return_inverse=True)
    return np.array(round_significant(levels), float)[indices]


def is_rare_value(candidates: Array, values: Array) -> NDArray[np.bool_]:
    """Mark the `candidates` that occur in `values` at least once and under `MIN_PATIENTS` times."""
    sorted_values = np.sort(values)
    starts = np.searchsorted(sorted_values, candidates)
    counts = np.searchsorted(sorted_values, candidates, "right") - starts
    return np.asarray((counts > 0) & (counts < MIN_PATIENTS))


def round_quantile(values: Array, fraction: float) -> float:
    """Return the `fraction` quantile of `values`, rounded to a number that is not rare in them.

    The precision is two significant digits of the quantile or, if finer, of the deviation.
    """
    quantile = np.quantile(values, fraction)
    magnitudes = np.abs([quantile, values.std()])
    if not magnitudes.all():
        magnitudes = np.array([magnitudes.max() or 1])
    step = compute_rounding_step(magnitudes).min()
    offsets = np.array([0, 0.5, -0.5, 0.25, -0.25])
    candidates = np.array(
        round_significant((np.round(quantile / step) + offsets) * step, 10), float
    )
    return float(candidates[is_rare_value(candidates, values).argmin()])


def format_quantile(values: Array, fraction: float, deidentify: bool) -> str:
    """Format a quantile of `values`. With `deidentify`, it is not any one patient's value."""
    if deidentify:
        return f"{round_quantile(values, fraction):.10g}"
    return f"{np.quantile(values, fraction):.4g}"
