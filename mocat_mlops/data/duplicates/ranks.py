"""Rank transforms, which are invariant to monotone renormalisation."""

import numpy as np
from numpy.typing import NDArray

type Matrix = NDArray[np.float32]

MAX_RANKED_FEATURES = 255
BATCH_CELL_COUNT = 1 << 16


def compute_percentiles(values: Matrix, reference: Matrix) -> Matrix:
    """Return each value's mid-rank in the same row of `reference`, from 0 to 1. NaN stays NaN."""
    percentiles = np.empty(values.shape, np.float32)
    observed_counts = np.count_nonzero(~np.isnan(reference), axis=1)
    for index, sorted_row in enumerate(np.sort(reference, axis=1)):
        observed = sorted_row[: observed_counts[index]]
        order = values[index].argsort()  # Sorted queries are searched three times as fast.
        queries = values[index, order]
        rank_sums = observed.searchsorted(queries, "left") + observed.searchsorted(queries, "right")
        percentiles[index, order] = rank_sums / (2 * len(observed)) if len(observed) else np.nan
    percentiles[np.isnan(values)] = np.nan
    return percentiles


def _find_tie_runs(sorted_rows: Matrix) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the first column and the length of each run of equal values, row after row."""
    is_start = np.ones(sorted_rows.shape, bool)
    is_start[:, 1:] = sorted_rows[:, 1:] != sorted_rows[:, :-1]
    starts = np.flatnonzero(is_start)
    return starts % sorted_rows.shape[1], np.diff(starts, append=is_start.size)


def rank_within_samples(values: Matrix) -> Matrix:
    """Return `compute_percentiles(values, values)`, which needs no search."""
    percentiles = np.empty(values.shape, np.float32)
    batch_count = min(values.size // BATCH_CELL_COUNT, len(values)) + 1
    for batch, batch_percentiles in zip(
        np.array_split(values, batch_count), np.array_split(percentiles, batch_count), strict=True
    ):
        is_missing = np.isnan(batch)
        order = batch.argsort(1)
        start_columns, lengths = _find_tie_runs(np.take_along_axis(batch, order, 1))
        rank_sums = np.repeat(2 * start_columns + lengths, lengths).reshape(batch.shape)
        observed_counts = (~is_missing).sum(1, keepdims=True).clip(1)
        np.put_along_axis(batch_percentiles, order, rank_sums / (2 * observed_counts), 1)
        batch_percentiles[is_missing] = np.nan
    return percentiles


def rank_within_features(values: Matrix, reference: Matrix | None = None) -> Matrix:
    """Rank each column of `values` in that column of `reference`, by default `values` itself."""
    if reference is None:
        return rank_within_samples(values.T).T
    return compute_percentiles(values.T, reference.T).T


def select_ranked_features(values: Matrix) -> NDArray[np.intp]:
    """Return the sorted indices of up to MAX_RANKED_FEATURES non-constant columns.

    Columns with many missing values, or many ties at their minimum, are taken last.
    """
    sampled = values[:: len(values) // 500 + 1]
    above_minimum = (sampled > np.fmin.reduce(sampled, axis=0)).mean(axis=0)
    # Adjacent features are often correlated, so ties are broken in a fixed random order.
    candidates = np.random.RandomState(0).permutation(np.flatnonzero(above_minimum))
    order = np.argsort(-above_minimum[candidates].round(1), kind="stable")
    return np.sort(candidates[order[:MAX_RANKED_FEATURES]])


def count_non_modal_values(values: Matrix) -> NDArray[np.intp]:
    """Return, per row, the number of observed values that differ from the row's mode."""
    if not values.size:
        return np.zeros(len(values), np.intp)
    start_columns, lengths = _find_tie_runs(np.sort(values, axis=1))
    mode_counts = np.maximum.reduceat(lengths, np.flatnonzero(start_columns == 0))
    return np.asarray((~np.isnan(values)).sum(1) - mode_counts).clip(0)
