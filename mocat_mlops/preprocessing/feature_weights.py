"""Feature weights that do not use the outcome, and so cannot overfit it."""

import numpy as np
import torch
from torch import Tensor

MAX_SAMPLED_ROWS = 500


def compute_medians_and_deviations(view: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and its mean absolute deviation from that median."""
    rows = _sample_rows(view)
    columns = np.sort(rows.numpy().T.copy())  # faster than np.median's partition
    medians = torch.from_numpy((columns[:, (len(rows) - 1) // 2] + columns[:, len(rows) // 2]) / 2)
    return medians, (rows - medians).abs().mean(0)


def compute_robust_weights(view: Tensor) -> Tensor:
    """Return a weight for each standardised column of `view`, with a mean square of 1.

    A column's weight is its mean absolute deviation, which is low for a rare or heavy-tailed
    feature, divided by the square root of its summed squared correlations with all columns. A
    large block of correlated features, such as a batch effect, then cannot dominate the view.
    """
    rows = _sample_rows(view)
    _, deviations = compute_medians_and_deviations(rows)
    redundancies = ((rows @ rows.T @ rows) * rows).sum(0) / len(rows) ** 2
    weights = deviations * redundancies.clamp(min=1).rsqrt()
    return weights / weights.square().mean().sqrt().clamp(min=1e-12)


def _sample_rows(view: Tensor) -> Tensor:
    """Return evenly spaced rows of the patients who have `view`. The others' rows are all 0."""
    (row_indices,) = torch.linalg.vector_norm(view, dim=1).nonzero(as_tuple=True)
    step = -(-len(row_indices) // MAX_SAMPLED_ROWS)  # ceiling division
    return view[row_indices[::step]] if step else view[:1]
