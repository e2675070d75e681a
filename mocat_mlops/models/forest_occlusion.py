"""Occlusion for the tree ensemble, which follows only the paths that read an occluded column."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mocat_mlops.models.forest_head import ForestHead


class OccludedForest:
    """Maps column sets [sets, size], padded with -1, to predictions [sets, rows, outputs].

    A path is one row's route through one tree, and is numbered `row * tree_count + tree`.
    """

    def __init__(self, head: ForestHead, scores: Tensor) -> None:
        self.head = head
        self.scores = scores
        row_count, column_count = scores.shape
        self.path_roots = head.roots.repeat(row_count)
        self.path_rows = torch.arange(row_count).repeat_interleave(len(head.roots))
        columns_by_level = []

        def read_and_record_scores(columns: Tensor) -> Tensor:
            columns_by_level.append(columns.numpy())
            return scores[self.path_rows, columns]

        self.path_changes = head.traverse_paths(self.path_roots, read_and_record_scores).T
        self.row_changes = self.path_changes.unflatten(0, (row_count, -1)).sum(1)
        path_count = len(self.path_rows)
        paths = np.tile(np.arange(path_count), head.depth)
        self.paths_by_column = sparse.csr_array(
            (np.ones(len(paths), bool), (np.concatenate(columns_by_level), paths)),
            (column_count, path_count),
        )

    def __call__(self, column_sets: Tensor) -> Tensor:
        row_count, column_count = self.scores.shape
        set_count = len(column_sets)
        is_column = column_sets.numpy() >= 0
        coordinates = (is_column.nonzero()[0], column_sets.numpy()[is_column])
        columns_by_set = sparse.csr_array(
            (np.ones(is_column.sum(), bool), coordinates), (set_count, column_count)
        )
        affected = columns_by_set @ self.paths_by_column
        sets, paths = (torch.from_numpy(indices).long() for indices in affected.nonzero())
        rows = self.path_rows[paths]
        occluded_columns = column_sets[sets]

        def read_occluded_scores(columns: Tensor) -> Tensor:
            is_occluded = (occluded_columns == columns[:, None]).any(1)
            return self.scores[rows, columns].masked_fill(is_occluded, 0)

        occluded_changes = self.head.traverse_paths(self.path_roots[paths], read_occluded_scores).T
        row_changes = self.row_changes.repeat(set_count, 1)
        row_changes.index_add_(
            0, sets * row_count + rows, occluded_changes - self.path_changes[paths]
        )
        return self.head.decode_changes(row_changes).unflatten(0, (set_count, row_count))
