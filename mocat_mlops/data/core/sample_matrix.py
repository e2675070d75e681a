"""A matrix of values with a sample id for each row."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits


class SampleMatrix(NamedTuple):
    """Feature values, with the sample id of each row."""

    samples: list[str]
    values: NDArray[np.float32]  # [samples, columns], NaN where missing

    def has_values(self) -> list[bool]:
        """Return whether each row has at least one value that is not NaN."""
        return np.asarray(~np.isnan(self.values).all(axis=1)).tolist()


def concatenate_blocks(blocks: Iterable[SampleMatrix], source: object) -> SampleMatrix:
    """Concatenate the rows of `blocks`. Raise, naming `source`, if they exceed the size limit."""
    samples: list[str] = []
    arrays = []
    for block in blocks:
        samples += block.samples
        limits.check_shape(source, len(samples), block.values.shape[1])
        arrays.append(block.values)
    return SampleMatrix(samples, np.concatenate(arrays) if len(arrays) > 1 else arrays[0])


def merge_columns(
    values: NDArray[np.float32], groups: Sequence[Sequence[int]], aggregation: str
) -> NDArray[np.float32]:
    """Aggregate each of the `groups` of column indices into one column, ignoring NaN.

    `aggregation` is "sum" or "mean". The result has shape (n_samples, n_groups), and is NaN where a
    sample has no value in a group.
    """
    order = np.fromiter(chain.from_iterable(groups), np.intp)
    if len(order) == len(groups):
        return values.take(order, axis=1)
    starts = np.cumsum([0, *map(len, groups[:-1])])
    merged_values = np.empty((len(values), len(groups)), np.float32)
    for row, merged_row in zip(values, merged_values, strict=True):
        ordered_row = row[order]
        is_observed = ~np.isnan(ordered_row)
        sums = np.add.reduceat(np.where(is_observed, ordered_row, 0), starts, dtype=np.float64)
        counts = np.add.reduceat(is_observed, starts, dtype=np.intp)
        divisor = counts.clip(1) if aggregation == "mean" else 1
        merged_row[:] = np.where(counts, sums / divisor, np.nan)
    return merged_values


def join_by_sample(blocks: Sequence[SampleMatrix], samples: Sequence[str]) -> NDArray[np.float32]:
    """Concatenate the columns of `blocks`, with a row for each id in `samples`.

    The result has shape (n_samples, total column count), and is NaN where a block lacks a sample.
    """
    column_count = sum(block.values.shape[1] for block in blocks)
    limits.check_shape("The views together", len(samples), column_count)
    joined = np.full((len(samples), column_count), np.nan, np.float32)
    row_index_by_sample = {sample: index for index, sample in enumerate(samples)}
    start = 0
    for ids, values in blocks:
        for sample, row in zip(ids, values, strict=True):
            if sample in row_index_by_sample:
                joined[row_index_by_sample[sample], start : start + len(row)] = row
        start += values.shape[1]
    return joined
