"""MOCAT's predictions for a batch of occluded column sets.

Occluding a column is a rank-one update of its view's first layer. Among thousands of columns most
updates are so small that the later layers respond linearly, so their effect is computed from the
network's gradient. The other columns get a forward pass.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.models.mocat.head import MocatHead
from mocat_mlops.models.mocat.layers import BatchNorm, Linear
from mocat_mlops.preprocessing.projection import project_back

# A layer's activations for one chunk of column sets. This many fit in the CPU cache.
MAX_CHUNK_ELEMENTS = 1 << 18
# The largest root-mean-square change of a normalised first layer that is treated as linear.
MAX_LINEAR_CHANGE = 0.25
# A gradient costs several forward passes for each output, so fewer sets are computed exactly.
MIN_LINEAR_SETS_PER_OUTPUT = 3


class _OccludedEncoder:
    """One view's encoder. `start` is the index of its first column among those of all views."""

    def __init__(
        self, head: MocatHead, view_index: int, z_scores: Tensor, inputs: Tensor, start: int
    ) -> None:
        layers = head.network.views[view_index].encode
        first_layer = cast(Linear, layers[0])
        self.z_scores = z_scores.T.contiguous()  # [columns, rows]
        self.start = start
        self.later_layers = layers[1:]
        self.preactivations = first_layer(inputs)  # [members, hidden, rows]
        self.code = self.later_layers(self.preactivations)
        projections = [
            head.projections[index].get_buffer(f"view{view_index}") for index in head.route.tolist()
        ]
        member_weights = map(project_back, first_layer.weight, projections, strict=True)
        self.weights = torch.stack(list(member_weights))  # [members, hidden, columns]

    def compute_max_changes(self) -> Tensor:
        """Return each column's largest effect on the normalised first layer, in any row."""
        norm = cast(BatchNorm, self.later_layers[0]).norm
        assert norm.running_var is not None
        scales = (norm.weight / (norm.running_var + norm.eps).sqrt()).view(len(self.weights), -1, 1)
        changes_per_unit = (self.weights * scales).square().mean(1).sqrt().amax(0)
        return changes_per_unit * self.z_scores.abs().amax(1)

    def _find_columns(self, column_sets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the set index and the column index of each entry that is in this view."""
        columns = column_sets.numpy() - self.start  # NumPy has less overhead for small arrays.
        set_indices, positions = np.nonzero((columns >= 0) & (columns < self.z_scores.shape[0]))
        return torch.from_numpy(set_indices), torch.from_numpy(columns[set_indices, positions])

    def compute_preactivations(self, column_sets: Tensor) -> Tensor:
        """Return the first layer [members, hidden, sets × rows] with each set occluded."""
        occluded = self.preactivations[:, :, None].repeat(1, 1, len(column_sets), 1)
        set_indices, columns = self._find_columns(column_sets)
        changes = self.weights[:, :, columns, None] * self.z_scores[columns]
        return occluded.index_add_(2, set_indices, changes, alpha=-1).flatten(2)

    def compute_codes(self, column_sets: Tensor) -> Tensor:
        """Return the codes [members, code, sets × rows] with each set occluded."""
        _, columns = self._find_columns(column_sets)
        if not columns.numel():
            return self.code.repeat(1, 1, len(column_sets))
        return cast(Tensor, self.later_layers(self.compute_preactivations(column_sets)))

    def subtract_linear_effects(
        self, outputs: Tensor, gradients: Tensor, column_sets: Tensor
    ) -> None:
        """Subtract each set's first-order effect from `outputs` [members, outputs, sets, rows].

        `gradients` [members, outputs, hidden, rows] is with respect to the first layer's outputs.
        """
        set_indices, columns = self._find_columns(column_sets)
        if columns.numel():
            slopes = self.weights[:, None, :, columns].mT @ gradients
            outputs.index_add_(2, set_indices, slopes.mul_(self.z_scores[columns]), alpha=-1)


class OccludedNetwork:
    """Maps column sets [sets, size], padded with -1, to predictions [sets, rows, outputs]."""

    def __init__(self, head: MocatHead, views: Sequence[Tensor]) -> None:
        self.head = head
        self.row_count = len(views[0])
        self.encoders = []
        start = 0
        for index, (view, inputs) in enumerate(zip(views, head.build_inputs(views), strict=True)):
            self.encoders.append(_OccludedEncoder(head, index, view, inputs, start))
            start += view.shape[1]
        self.outputs = head.network.fuse_codes([encoder.code for encoder in self.encoders]).outputs
        max_changes = torch.cat([encoder.compute_max_changes() for encoder in self.encoders])
        self.is_linear = max_changes <= MAX_LINEAR_CHANGE

    def __call__(self, column_sets: Tensor) -> Tensor:
        """Group the sets by their nonlinear columns, and linearise around each large group's."""
        member_count, output_count, _ = self.outputs.shape
        outputs = torch.empty(member_count, output_count, len(column_sets), self.row_count)
        is_linear = self.is_linear[column_sets]
        linear_columns = column_sets.where(is_linear, -1)
        nonlinear_columns = column_sets.where(~is_linear, -1).sort(1).values
        group_columns, group_indices, group_sizes = nonlinear_columns.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        is_large_group = group_sizes >= MIN_LINEAR_SETS_PER_OUTPUT * output_count

        (exact_indices,) = torch.where(~is_large_group[group_indices])
        chunk_size = max(MAX_CHUNK_ELEMENTS // self.encoders[0].preactivations.numel(), 1)
        for start in range(0, len(exact_indices), chunk_size):
            set_indices = exact_indices[start : start + chunk_size]
            codes = [encoder.compute_codes(column_sets[set_indices]) for encoder in self.encoders]
            outputs[:, :, set_indices] = self._fuse_codes(codes)

        (large_groups,) = torch.where(is_large_group)
        for start in range(0, len(large_groups), chunk_size):
            chunk_groups = large_groups[start : start + chunk_size]
            group_outputs, gradients = self._compute_gradients(group_columns[chunk_groups])
            for position, group_index in enumerate(chunk_groups):
                (set_indices,) = torch.where(group_indices == group_index)
                linearised = group_outputs[:, :, position, None].repeat(1, 1, len(set_indices), 1)
                group_sets = linear_columns[set_indices]
                for encoder, view_gradients in zip(self.encoders, gradients, strict=True):
                    encoder.subtract_linear_effects(
                        linearised, view_gradients[:, :, :, position], group_sets
                    )
                outputs[:, :, set_indices] = linearised
        predictions = self.head.link(outputs.flatten(2)).mean(0).T
        return cast(Tensor, predictions.unflatten(0, (len(column_sets), self.row_count)))

    def _fuse_codes(self, codes: list[Tensor]) -> Tensor:
        """Return the network's outputs [members, outputs, sets, rows]."""
        return self.head.network.fuse_codes(codes).outputs.unflatten(2, (-1, self.row_count))

    @torch.enable_grad()
    def _compute_gradients(self, column_sets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs with each set occluded, and their gradient at each view's first layer.

        Each gradient is [members, outputs, hidden, sets, rows].
        """
        preactivations = [
            encoder.compute_preactivations(column_sets).requires_grad_()
            for encoder in self.encoders
        ]
        pairs = zip(self.encoders, preactivations, strict=True)
        outputs = self._fuse_codes([encoder.later_layers(x) for encoder, x in pairs])
        gradients_by_output = [
            torch.autograd.grad(output.sum(), preactivations, retain_graph=True)
            for output in outputs.unbind(1)
        ]
        gradients = [
            torch.stack(view_gradients, 1).unflatten(3, (-1, self.row_count))
            for view_gradients in zip(*gradients_by_output, strict=True)
        ]
        return outputs.detach(), gradients
