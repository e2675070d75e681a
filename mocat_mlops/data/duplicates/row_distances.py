"""Grouping of rows by Euclidean distance, in batches."""

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import Matrix

BATCH_SIZE = 256
MIN_SHARED_FEATURES = 20


class RowDistances:
    """Mean squared differences between rows, over the features that both have."""

    def __init__(self, values: Matrix) -> None:
        is_observed = ~np.isnan(values)
        filled = np.nan_to_num(values)
        squares = filled * filled
        self._weights = None if is_observed.all() else is_observed.astype(np.float32)
        # Each distance is one inner product, as |a - b|^2 = |a|^2 + |b|^2 - 2 a.b.
        if self._weights is None:
            norms = squares.sum(axis=1, keepdims=True)
            ones = np.ones_like(filled[:, :1])
            self._left = np.hstack([norms, ones, -2 * filled]) / np.float32(values.shape[1])
            self._right = np.hstack([ones, norms, filled])
        else:
            self._left = np.hstack([squares, self._weights, -2 * filled])
            self._right = np.hstack([self._weights, squares, filled])

    def compute_batch(self, rows: NDArray[np.intp]) -> Matrix:
        """Return the distances from `rows` to all rows; NaN where too few features are shared."""
        distances = np.asarray(self._left[rows] @ self._right.T, np.float32)
        if self._weights is not None:
            shared_counts = self._weights[rows] @ self._weights.T
            shared_counts[shared_counts < MIN_SHARED_FEATURES] = np.nan
            distances /= shared_counts
        distances[np.arange(len(rows)), rows] = 0
        return distances

    def find_first_copies(self, max_distance: float, isolation: float) -> NDArray[np.intp]:
        """Return the index of the first row within `max_distance` of each row.

        A row keeps its own index if another lies between `max_distance` and `isolation` from it.
        """
        row_count = len(self._left)
        first_copies = np.arange(row_count)
        for batch in np.array_split(np.arange(row_count), row_count // BATCH_SIZE + 1):
            distances = self.compute_batch(batch).ravel()
            cells = np.flatnonzero(distances < np.float32(isolation))
            offsets, neighbours = np.divmod(cells, row_count)
            is_isolated = np.ones(len(batch), bool)
            is_isolated[offsets[distances[cells] >= max_distance]] = False
            first_neighbours = neighbours[np.searchsorted(offsets, np.arange(len(batch)))]
            first_copies[batch] = np.where(is_isolated, first_neighbours, batch)
        return first_copies
