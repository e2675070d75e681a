"""An exact search for each row's nearest rows, which computes each pair's distance once."""

from itertools import combinations, pairwise

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import Matrix

BLOCK_SIZE = 1500  # Half of it must exceed the neighbour count.


class _NearestRows:
    """The nearest rows so far of each row in one block, and their distances, nearest first."""

    def __init__(self, distances: Matrix, first_index: int, neighbour_count: int) -> None:
        """Start from the `distances` within the block, whose first row is `first_index`."""
        np.fill_diagonal(distances, np.inf)
        columns = distances.argpartition(neighbour_count - 1, 1)[:, :neighbour_count]
        self._keep_nearest(
            first_index + columns, np.take_along_axis(distances, columns, 1), neighbour_count
        )

    def _keep_nearest(self, indices: NDArray[np.intp], distances: Matrix, count: int) -> None:
        order = distances.argsort(1)[:, :count]
        self.indices: NDArray[np.intp] = np.take_along_axis(indices, order, 1)
        self.distances: Matrix = np.take_along_axis(distances, order, 1)

    def add_candidates(self, distances: Matrix, first_index: int) -> None:
        """Merge `distances`, of shape [rows, candidates], to the rows from `first_index` on."""
        row_count, neighbour_count = self.indices.shape
        cells = np.flatnonzero(distances < self.distances[:, -1:])
        rows, columns = np.divmod(cells, distances.shape[1])
        # Few candidates are nearer than the current neighbours, so they are packed to the left.
        slots = neighbour_count + np.arange(len(rows)) - rows.searchsorted(range(row_count))[rows]
        padding = (0, 0), (0, slots.max(initial=neighbour_count) + 1 - neighbour_count)
        merged_indices = np.pad(self.indices, padding)
        merged_distances = np.pad(self.distances, padding, constant_values=np.inf)
        merged_indices[rows, slots] = first_index + columns
        merged_distances[rows, slots] = distances[rows, columns]
        self._keep_nearest(merged_indices, merged_distances, neighbour_count)


def find_nearest_rows(scores: Matrix, count: int) -> tuple[NDArray[np.intp], Matrix]:
    """Return the indices and squared distances of each row's `count` neighbours, nearest first."""
    squared_norms = np.vecdot(scores, scores)
    bounds = np.linspace(0, len(scores), len(scores) // BLOCK_SIZE + 2, dtype=int).tolist()
    blocks = [slice(start, stop) for start, stop in pairwise(bounds)]

    def compute_distances(left: slice, right: slice) -> Matrix:
        distances: Matrix = scores[left] @ scores[right].T
        distances *= -2
        distances += squared_norms[left, None]
        distances += squared_norms[right]
        return distances

    nearest = {
        block: _NearestRows(compute_distances(block, block), block.start, count) for block in blocks
    }
    for left, right in combinations(blocks, 2):
        distances = compute_distances(left, right)
        nearest[left].add_candidates(distances, right.start)
        nearest[right].add_candidates(distances.T, left.start)
    indices = np.concatenate([block.indices for block in nearest.values()])
    squared_distances = np.concatenate([block.distances for block in nearest.values()])
    return indices, squared_distances.clip(1e-3 * squared_norms.mean())
