"""The fused network's vote for a batch of occluded column sets.

The vote is a sum over the views, so each view is evaluated once per distinct set of its columns,
and only for the patients that any of those sets could link to a row.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mocat_mlops.models.mmn.network import MmnHead
from mocat_mlops.preprocessing.neighbours import UNLINKED_DISTANCE

MAX_CHUNK_DISTANCES = 1 << 19


class _VoteSums(NamedTuple):
    """One view's contribution to the vote. Each field is [sets, rows, edge types, ...]."""

    max_log_weight: Tensor  # to which `sums` are relative
    sums: Tensor  # of the weighted votes, and in the last column of the weights
    max_strength: Tensor  # of the edges


class _OccludedView:
    """One view of the rows and of the stored patients, with their squared `distances`."""

    def __init__(
        self, head: MmnHead, view_index: int, views: Sequence[Tensor], distances: Tensor
    ) -> None:
        stored = head.stored.views[view_index]
        widths = [view.shape[1] for view in views]
        # Maps a column of any view to its index among this view's selected columns. Other columns
        # map to -1, which is padding that holds zeros.
        self.local_indices = np.full(sum(widths) + 1, -1)
        selected_columns = sum(widths[:view_index]) + stored.selected.numpy()
        self.local_indices[selected_columns] = range(len(stored.selected))
        self.rows = pad(views[view_index][:, stored.selected], (0, 1))
        self.patients = stored.patients.double()
        self.coordinates = stored.embed_rows(views[view_index])
        # The change in the coordinates for a unit change in each selected column.
        self.axes = (
            pad(stored.axes[stored.selected], (0, 0, 0, 1)) if hasattr(stored, "axes") else None
        )
        self.distances = distances
        self.votes = pad(head.vote.votes, (0, 1), value=1)
        vote = deepcopy(head.vote)
        vote.sigma2 = vote.sigma2[view_index]
        vote.log_weights = vote.log_weights[view_index]
        vote.soft_margin = vote.soft_margin[view_index]
        vote.radius = vote.radius[view_index]
        self.vote = vote
        # Rows are chunked by their number of edges, because a central row has far more than most.
        self.order = (distances < vote.radius).sum(1).argsort()

    def sum_votes(self, column_sets: Tensor) -> _VoteSums:
        """Return this view's contribution with each of `column_sets` occluded."""
        indices = np.sort(self.local_indices[column_sets.numpy()], 1)
        indices = indices[:, (indices >= 0).any(0)]
        unique_sets, set_indices = np.unique(indices, axis=0, return_inverse=True)
        chunk_size = max(MAX_CHUNK_DISTANCES // (len(unique_sets) * len(self.votes)), 1)
        chunks = []
        for rows in self.order.split(chunk_size):
            chunks.append(self._sum_chunk(self._compute_distances(rows, torch.tensor(unique_sets))))
        inverse_order = self.order.argsort()
        fields = [
            torch.cat(field_chunks)[inverse_order].transpose(0, 1)[set_indices]
            for field_chunks in zip(*chunks, strict=True)
        ]
        return _VoteSums(*fields)

    def _compute_distances(self, rows: Tensor, column_sets: Tensor) -> Tensor:
        """Return the squared distances [rows, sets, patients] with each set occluded."""
        distances = self.distances[rows, None]
        z_scores = self.rows[rows][:, column_sets].double()  # [rows, sets, size]
        if self.axes is None:  # Each column's term changes from (z - p)² to p².
            patients = self.patients[column_sets]  # Padding has a z-score of 0.
            products = torch.einsum("rsc,scp->rsp", z_scores, patients)
            return distances - z_scores.square().sum(2, keepdim=True) + 2 * products
        changes = torch.einsum("rsc,sca->rsa", z_scores, self.axes[column_sets].double())
        norm_changes = (changes * (changes - 2 * self.coordinates[rows, None])).sum(2, keepdim=True)
        return distances + norm_changes + 2 * changes @ self.patients

    def _sum_chunk(self, distances: Tensor) -> _VoteSums:
        """Return the sums for `distances` [rows, sets, patients], also with the rows first."""
        vote = self.vote
        min_distances = distances.amin(1)
        kth_distance = distances.amax(1).kthvalue(vote.k, keepdim=True).values
        max_edge_distance = kth_distance.maximum(vote.radius) + vote.soft_margin
        is_candidate = (min_distances <= max_edge_distance) & (
            min_distances < UNLINKED_DISTANCE / 2
        )
        candidate_count = max(int(is_candidate.sum(1).max()), vote.k)
        candidates = is_candidate.byte().topk(candidate_count, sorted=False).indices
        distances = distances.gather(2, candidates[:, None].expand(-1, distances.shape[1], -1))
        outgoing, incoming = vote.find_neighbours(distances, vote.radius[candidates][:, None])
        if vote.mutual:
            strengths_by_type = [outgoing.minimum(incoming), outgoing]
        else:
            strengths_by_type = [outgoing.maximum(incoming)]
        strengths = torch.stack(strengths_by_type, 2)
        log_weights = (vote.log_weights - distances / vote.sigma2)[:, :, None]
        log_weights = torch.where(strengths > 0, log_weights, -UNLINKED_DISTANCE)
        max_log_weight = log_weights.amax(3, keepdim=True)
        weights = _apply_log_weights(strengths, log_weights - max_log_weight)
        sums = weights.flatten(1, 2) @ self.votes[candidates]
        return _VoteSums(
            max_log_weight, sums.unflatten(1, strengths.shape[1:3]), strengths.amax(3, keepdim=True)
        )


class OccludedVote:
    """Maps column sets [sets, size], padded with -1, to predictions [sets, rows, outputs]."""

    def __init__(self, head: MmnHead, views: Sequence[Tensor], present: Tensor) -> None:
        self.vote = head.vote
        distances = head.stored(views, present)
        self.views = [
            _OccludedView(head, index, views, distances[:, index]) for index in range(len(views))
        ]

    def __call__(self, column_sets: Tensor) -> Tensor:
        sums_by_view = [view.sum_votes(column_sets) for view in self.views]
        max_log_weight, sums, max_strength = (
            torch.stack(field, 1).transpose(1, 2) for field in zip(*sums_by_view, strict=True)
        )
        type_weights = (max_strength > 0).float()
        if self.vote.mutual:  # Outgoing edges count only to the extent that no edge is mutual.
            type_weights[:, :, :, 1] *= 1 - max_strength[:, :, :, 0].amax(2, keepdim=True)
        max_log_weight = torch.where(type_weights > 0, max_log_weight, -UNLINKED_DISTANCE)
        relative = max_log_weight - max_log_weight.amax((2, 3), keepdim=True)
        sums = (_apply_log_weights(type_weights, relative) * sums).sum((2, 3))
        votes, total = sums.flatten(0, 1).tensor_split([-1], 1)
        return self.vote.decode_votes(votes / total, total > 0).unflatten(0, sums.shape[:2])


def _apply_log_weights(strengths: Tensor, log_weights: Tensor) -> Tensor:
    # Smaller weights are negligible, and arithmetic on subnormal numbers is slow.
    return strengths * log_weights.float().clamp(min=-60).exp()
