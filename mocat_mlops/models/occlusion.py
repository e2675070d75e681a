"""Predictions with sets of standardised columns occluded: set to 0, their training mean.

Most models start with a sum over the columns, so occluding a column is a rank-one update of that
sum, and nothing as wide as the input is recomputed.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch

import torch
from torch import Tensor, nn

from mocat_mlops.models.forest_head import ForestHead
from mocat_mlops.models.forest_occlusion import OccludedForest
from mocat_mlops.models.heads import CompositeHead
from mocat_mlops.models.mmn.network import MmnHead
from mocat_mlops.models.mmn.occlusion import OccludedVote
from mocat_mlops.models.mocat.head import MocatHead
from mocat_mlops.models.mocat.occlusion import OccludedNetwork
from mocat_mlops.models.ranks import RankHead
from mocat_mlops.models.ridge_solver import LinearHead

# Maps column sets [sets, size], padded with -1, to predictions [sets, rows, outputs].
Occluder = Callable[[Tensor], Tensor]


@singledispatch
def build_occluder(head: nn.Module, views: Sequence[Tensor], present: Tensor) -> Occluder:
    """Return the `Occluder` of `head`. This fallback runs a full forward pass per column set."""
    rows = torch.cat(list(views), 1)
    widths = [view.shape[1] for view in views]

    def predict_occluded(column_sets: Tensor) -> Tensor:
        predictions = []
        for columns in column_sets:
            occluded_views = rows.index_fill(1, columns[columns >= 0], 0).split(widths, 1)
            predictions.append(head(occluded_views, present)[0])
        return torch.stack(predictions)

    return predict_occluded


def _apply_to_sets(function: Callable[[Tensor], Tensor], outputs: Tensor) -> Tensor:
    """Apply the row-wise `function` to `outputs` [sets, rows, outputs]."""
    return function(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])


@build_occluder.register
def _build_composite_occluder(
    head: CompositeHead, views: Sequence[Tensor], present: Tensor
) -> Occluder:
    child_occluders = [build_occluder(child, views, present) for child in head.heads]

    def predict_occluded(column_sets: Tensor) -> Tensor:
        outputs = [(predict(column_sets).flatten(0, 1), None) for predict in child_occluders]
        predictions, _ = head.combine_outputs(outputs)
        return predictions.unflatten(0, (len(column_sets), -1))

    return predict_occluded


@build_occluder.register
def _build_linear_occluder(head: LinearHead, views: Sequence[Tensor], present: Tensor) -> Occluder:
    rows = torch.cat(list(views), 1)
    outputs = rows @ head.weights + head.bias

    def predict_occluded(column_sets: Tensor) -> Tensor:
        z_scores = rows[:, column_sets] * (column_sets >= 0)  # [rows, sets, size]
        occluded_outputs = outputs - z_scores.transpose(0, 1) @ head.weights[column_sets]
        return _apply_to_sets(head.link, occluded_outputs)

    return predict_occluded


@build_occluder.register
def _build_rank_occluder(head: RankHead, views: Sequence[Tensor], present: Tensor) -> Occluder:
    rows = torch.cat(list(views), 1)
    # The outputs are linear in each rank's difference from the rank of an occluded value.
    occluded_ranks = head.compute_ranks(torch.zeros_like(rows[:1]))
    differences = torch.zeros_like(rows)
    differences[:, head.columns] = head.compute_ranks(rows) - occluded_ranks
    weights = torch.zeros(rows.shape[1], len(head.bias)).index_put((head.columns,), head.weights)
    bias = head.bias + occluded_ranks[0] @ head.weights
    return _build_linear_occluder(LinearHead(weights, bias, head.link), [differences], present)


@build_occluder.register
def _build_mocat_occluder(head: MocatHead, views: Sequence[Tensor], present: Tensor) -> Occluder:
    return OccludedNetwork(head, views)


@build_occluder.register
def _build_mmn_occluder(head: MmnHead, views: Sequence[Tensor], present: Tensor) -> Occluder:
    return OccludedVote(head, views, present)


@build_occluder.register
def _build_forest_occluder(head: ForestHead, views: Sequence[Tensor], present: Tensor) -> Occluder:
    return OccludedForest(head, torch.cat(list(views), 1))
