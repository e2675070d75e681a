"""Nearest-neighbour imputation, and helpers for the models that store training patients."""

import torch
from torch import Tensor, nn

UNLINKED_DISTANCE = 1e30  # the squared distance between patients with no observed feature in common
IMPUTER_SOFT_MARGIN = 1e-3  # in mean squared z-scores


def compute_soft_membership(distances: Tensor, radius: Tensor, margin: Tensor | float) -> Tensor:
    """Return 1 for `distances` up to `radius`, falling smoothly to 0 at `radius + margin`.

    With a hard threshold, rounding would decide the neighbours and make scores discontinuous.
    """
    excess = ((distances - radius) / margin).clamp(0, 1).float()
    return (1 - excess * excess).square()


def hash_rows(rows: Tensor) -> Tensor:
    """Return a float64 hash of each row, which in practice only equal rows share."""
    weights = torch.arange(rows.shape[1]).double().cos()
    return torch.cat([(chunk.nan_to_num() * weights).sum(1) for chunk in rows.split(64)])


def compute_anonymous_order(*views: Tensor) -> Tensor:
    """Return an order of the rows by hash, so that positions cannot be matched to sample IDs."""
    return hash_rows(torch.stack(list(map(hash_rows, views)), 1)).argsort()


class NeighbourImputer(nn.Module):
    """Imputes a missing z-score with the mean over the nearest training patients that have it.

    Distance is the mean squared difference over the features observed in both. All ties count.
    """

    scores: Tensor  # [patients, features], 0 where missing
    observed: Tensor

    def __init__(self, scores: Tensor, neighbours: int) -> None:
        super().__init__()
        scores = scores[compute_anonymous_order(scores)]
        self.neighbours = min(neighbours, len(scores))
        self.register_buffer("scores", scores.nan_to_num())
        self.register_buffer("observed", (~scores.isnan()).float())

    def forward(self, scores: Tensor, missing_mask: Tensor) -> Tensor:
        """Impute `scores`, whose missing entries hold medians as the fallback without a donor."""
        # In float64, so that every device finds the same neighbours.
        row_observed = (~missing_mask).double()
        stored_observed = self.observed.double().T
        rows = scores.double() * row_observed
        stored = self.scores.double().T
        overlap = row_observed @ stored_observed
        squared_sums = (
            (rows * rows) @ stored_observed + row_observed @ (stored * stored) - 2 * (rows @ stored)
        )
        distances = torch.where(overlap > 0, squared_sums / overlap.clamp(min=1), UNLINKED_DISTANCE)
        nearest = distances.topk(self.neighbours, largest=False, sorted=False).values
        radius = nearest.amax(1, keepdim=True)
        weights = (
            compute_soft_membership(distances, radius, IMPUTER_SOFT_MARGIN) * (overlap > 0).float()
        )
        donor_counts = weights @ self.observed
        score_sums = weights @ self.scores + (1 - donor_counts).clamp(min=0) * scores
        return torch.where(missing_mask, score_sums / donor_counts.clamp(min=1), scores)
