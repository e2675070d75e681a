"""The axes on which the fused network measures the distance between two patients."""

import torch
from torch import Tensor

from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.projection import fit_view_projection

WEIGHTING_POWER = 0.5  # of the F statistics that weight the features of the principal axes
TEACHER_VARIANCE_FRACTION = 0.75  # The principal axes have the rest of the variance.


def fit_distance_axes(
    view: Tensor, y: Tensor, objective: Objective, teacher_axes: Tensor, axis_count: int
) -> Tensor:
    """Return `teacher_axes` and up to `axis_count` principal axes, as [columns, coordinates].

    The coordinates have the total variance of `view`, so an absolute σ² keeps its scale.
    """
    principal_axes = fit_view_projection(view, y, objective, WEIGHTING_POWER, axis_count)
    sum_of_squares = torch.linalg.vector_norm(view, dim=1).square().sum()
    fractions = (TEACHER_VARIANCE_FRACTION, 1 - TEACHER_VARIANCE_FRACTION)
    blocks = []
    for axes, fraction in zip((teacher_axes, principal_axes), fractions, strict=True):
        projected_squares = (view @ axes).square().sum().clamp(min=1e-12)
        blocks.append(axes * (fraction * sum_of_squares / projected_squares).sqrt())
    return torch.cat(blocks, 1)
