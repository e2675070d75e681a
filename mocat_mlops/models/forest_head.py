"""The fitted tree ensemble, which traverses all its trees one level at a time with gathers.

A hard split would turn a rounding error in a z-score into another leaf, so a prediction could
differ between runtimes and batch sizes. Here a tree's output is its root's value plus each edge's
change in value along the path, and a split scales the changes below it by a linear ramp that is 0
at its threshold. Both branches then agree at the threshold: the output is continuous, and only one
path is followed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mocat_mlops.models.heads import Head, HeadOutput


class Tree(NamedTuple):
    """The nodes of one tree, with the root first."""

    columns: NDArray[np.intp]  # [nodes]
    thresholds: NDArray[np.float64]  # [nodes]
    children: NDArray[np.intp]  # [nodes, 2], left then right; -1 for a leaf
    values: NDArray[np.float64]  # [nodes, votes]


class ForestHead(Head):
    """`decoder` applied to the trees' mean votes.

    The buffers list the splits of all trees. Split `i` has the edges `2i` and `2i + 1`. Every leaf
    is represented by split 0, whose edges change nothing and lead back to it.
    """

    roots: Tensor  # [trees]
    columns: Tensor  # [splits]
    thresholds: Tensor  # [splits]
    edge_targets: Tensor  # [edges], the split to which each leads
    changes: Tensor  # [votes, edges]
    root_votes: Tensor  # [votes], the mean over the trees

    def __init__(self, trees: Sequence[Tree], ramp_width: float, decoder: nn.Module) -> None:
        super().__init__()
        self.ramp_width = ramp_width
        self.decoder = decoder
        columns, thresholds, children, values = map(np.concatenate, zip(*trees, strict=True))
        node_counts = np.array([len(tree.columns) for tree in trees])
        root_nodes = node_counts.cumsum() - node_counts
        is_split = children[:, 0] >= 0
        split_by_node = is_split.cumsum() * is_split
        child_nodes = (children + root_nodes.repeat(node_counts)[:, None])[is_split].ravel()
        changes = values[child_nodes] - values[is_split].repeat(2, 0)
        buffers = {
            "roots": split_by_node[root_nodes],
            "columns": np.r_[0, columns[is_split]],
            "thresholds": np.r_[0, thresholds[is_split]],
            "edge_targets": np.r_[0, 0, split_by_node[child_nodes]],
            "changes": np.pad(changes.T, [(0, 0), (2, 0)]),
            "root_votes": values[root_nodes].mean(0),
        }
        for name, array in buffers.items():
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int32
            self.register_buffer(name, torch.tensor(array, dtype=dtype).contiguous())
        self.depth = self._measure_depth()

    def _measure_depth(self) -> int:
        """Return the number of splits on the longest path, and at least 1."""
        depth = 0
        splits = self.roots
        while len(splits):
            splits = self.edge_targets.view(-1, 2)[splits].flatten()
            splits = splits[splits > 0]
            depth += 1
        return depth

    def traverse_paths(self, splits: Tensor, read_scores: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the summed changes [votes, paths] of the paths that start at `splits` [paths].

        `read_scores` maps one column index per path to that path's z-score in that column.
        """
        vote_count = len(self.root_votes)
        scale: Tensor | float = 1.0
        level_changes = []
        for _ in range(self.depth):
            # onnxruntime's GatherElements, which `gather` traces to, is faster than its Gather.
            margins = read_scores(self.columns.gather(0, splits)) - self.thresholds.gather(
                0, splits
            )
            scale = scale * (margins.abs() / self.ramp_width).clamp(max=1)
            edges = splits + splits + (margins > 0).int()
            level_changes.append(self.changes.gather(1, edges.expand(vote_count, -1)) * scale)
            splits = self.edge_targets.gather(0, edges)
        return sum(level_changes[1:], level_changes[0])

    def decode_changes(self, summed_changes: Tensor) -> Tensor:
        """Return the predictions, given the changes summed over the trees, [rows, votes]."""
        return self.decoder(self.root_votes + summed_changes / len(self.roots))

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        scores = torch.cat(list(views), 1)
        tree_count = len(self.roots)

        def read_scores(columns: Tensor) -> Tensor:
            return scores.gather(1, columns.reshape(-1, tree_count)).reshape(-1)

        changes = self.traverse_paths(self.roots.repeat(scores.shape[0]), read_scores)
        summed_changes = changes.reshape(len(self.root_votes), -1, tree_count).sum(2)
        return self.decode_changes(summed_changes.T), None
