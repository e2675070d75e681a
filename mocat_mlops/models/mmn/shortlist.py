"""The sparse distances that a search of the fused network caches for each fold."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.models.mmn.network import NeighbourVote, StoredPatients, StoredView
from mocat_mlops.preprocessing.neighbours import UNLINKED_DISTANCE, hash_rows

MAX_CHUNK_ELEMENTS = 1 << 18


class Shortlist:
    """The squared distances from each row to only the patients that could vote for it.

    `widest` is the vote with the largest k that will be evaluated.
    """

    def __init__(
        self,
        stored: StoredPatients,
        views: Sequence[Tensor],
        present: Tensor,
        widest: NeighbourVote,
    ) -> None:
        self._multiplicities = torch.stack(
            [_compute_multiplicities(view, widest.votes, widest.k) for view in stored.views]
        )
        chunks_by_view = [
            self._iter_candidates(stored_view, view, present[:, index] > 0, widest, index)
            for index, (stored_view, view) in enumerate(zip(stored.views, views, strict=True))
        ]
        # Each group has distances and patient indices, both [rows, views, width].
        self._groups: list[tuple[Tensor, Tensor]] = []
        pairs_by_view = [
            list(map(torch.cat, zip(*chunks, strict=True))) for chunks in chunks_by_view
        ]
        counts = torch.stack([row_counts for row_counts, _, _ in pairs_by_view], 1)
        starts = counts.cumsum(0) - counts
        # A central row has thousands of neighbours, so rows are bucketed by powers of 2.
        widths = (2 ** counts.amax(1).clamp(min=widest.k).log2().ceil()).long()
        for width in widths.unique().tolist():
            chunk_size = max(MAX_CHUNK_ELEMENTS // (width * len(views)), 1)
            for rows in (widths == width).nonzero()[:, 0].split(chunk_size):
                is_filled = torch.arange(width) < counts[rows, :, None]
                positions = starts[rows, :, None] + torch.arange(width)
                distances = torch.full(is_filled.shape, UNLINKED_DISTANCE, dtype=torch.float64)
                patients = torch.zeros(is_filled.shape, dtype=torch.int32)
                for index, (_, pair_distances, pair_patients) in enumerate(pairs_by_view):
                    mask = is_filled[:, index]
                    view_positions = positions[:, index][mask]
                    distances[:, index][mask] = pair_distances[view_positions]
                    patients[:, index][mask] = pair_patients[view_positions]
                self._groups.append((distances, patients))
        self._inverse_order = widths.argsort(stable=True).argsort()

    def _iter_candidates(
        self, stored: StoredView, view: Tensor, present: Tensor, widest: NeighbourVote, index: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the pairs that `widest` links in the view at `index`, for each chunk of rows.

        A chunk has each row's number of pairs, and each pair's squared distance and patient.
        """
        margin = float(widest.soft_margin[index])
        limits = (widest.radius[index].numpy() + margin).clip(max=UNLINKED_DISTANCE / 2)
        is_representative = self._multiplicities[index].numpy() > 0
        for _, distances in stored.iter_distance_chunks(view, present):
            kth_distances = np.partition(distances, widest.k - 1)[:, widest.k - 1, None]
            row_limits = (kth_distances + margin).clip(max=UNLINKED_DISTANCE / 2)
            is_candidate = ((distances < row_limits) | (distances < limits)) & is_representative
            pair_indices = np.flatnonzero(is_candidate)
            rows, patients = np.divmod(pair_indices, distances.shape[1])
            yield (
                torch.from_numpy(np.bincount(rows, minlength=len(distances))),
                torch.from_numpy(distances.take(pair_indices).clip(0)),
                torch.from_numpy(patients).int(),
            )

    def predict_outputs(self, vote: NeighbourVote) -> Tensor:
        """Return the predictions [rows, outputs] of `vote`."""
        view_count, patient_count = self._multiplicities.shape
        view_offsets = patient_count * torch.arange(view_count, dtype=torch.int32).unsqueeze(1)
        all_log_weights = (vote.log_weights + self._multiplicities.log()).flatten()
        all_radii = vote.radius.flatten()
        chunks = []
        for distances, patients in self._groups:
            indices = (patients + view_offsets).flatten()
            log_weights = all_log_weights.index_select(0, indices).view_as(distances)
            radius = all_radii.index_select(0, indices).view_as(distances)
            weights, is_linked = vote.compute_edge_weights(distances, radius, log_weights)
            votes = torch.from_numpy(vote.votes.numpy().take(patients.flatten(1).numpy(), 0))
            mean_votes = (weights.flatten(1).unsqueeze(1) @ votes)[:, 0]
            chunks.append(vote.decode_votes(mean_votes, is_linked))
        return torch.cat(chunks)[self._inverse_order]


def _compute_multiplicities(view: StoredView, votes: Tensor, k: int) -> Tensor:
    """Return the number of patients that each patient represents, which may be 0.

    In a view such as sex, half the cohort ties. Of the patients with identical features and votes,
    the first `k` represent all.
    """
    keys = np.stack([hash_rows(view.patients.T), hash_rows(votes), view.linkable], 1)
    _, groups, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    rank_in_group = groups.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[groups]
    return torch.from_numpy(np.where(rank_in_group < k, (sizes / sizes.clip(max=k))[groups], 0))
