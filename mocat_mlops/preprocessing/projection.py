"""Feature weighting, and the projection of a view onto its principal axes."""

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.selection import compute_feature_scores

# An exact decomposition takes cubic time, so larger ones are approximated.
MAX_EXACT_SIZE = 1000
# Up to this size, forming the Gram matrix is cheaper than iterating on the view.
MAX_GRAM_SIZE = 4000


def compute_principal_axes(view: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    """Return the first `count` axes [features, count] of the centred `view`; 0 past its rank.

    Its columns are first multiplied by any `weights`.
    """
    row_count, feature_count = view.shape
    axes = torch.zeros(feature_count, count)
    if not row_count:
        return axes
    matrix = view.numpy()  # NumPy's Gram product exploits symmetry, and torch's does not.
    scales = np.ones(feature_count, matrix.dtype) if weights is None else weights.numpy()
    size = min(row_count, feature_count)
    if size > max(MAX_GRAM_SIZE, 2 * count):
        _, singular_values, vectors = randomized_svd(
            matrix * scales, count, n_iter=4, random_state=0
        )
        is_nonzero = singular_values > 1e-3 * max(singular_values[0], 1e-3)
        return torch.from_numpy(vectors.T * is_nonzero).contiguous()
    # Decompose the smaller of the two Gram matrices.
    is_wide = row_count < feature_count
    if is_wide:
        matrix = matrix * scales
    gram = matrix @ matrix.T if is_wide else matrix.T @ matrix * np.outer(scales, scales)
    if size > max(MAX_EXACT_SIZE, 2 * count):
        vectors, eigenvalues, _ = randomized_svd(gram, count, n_iter=2, random_state=0)
    else:
        eigenvalues, vectors = (np.flip(array, -1) for array in np.linalg.eigh(gram.astype(float)))
    rank = min(count, int((eigenvalues > 1e-6 * max(eigenvalues[0], 1e-6)).sum()))
    vectors = vectors[:, :rank]
    if is_wide:
        vectors = matrix.T @ (vectors / np.sqrt(eigenvalues[:rank])).astype(matrix.dtype)
    axes.numpy()[:, :rank] = vectors
    return axes


def compute_binary_scales(view: Tensor) -> Tensor:
    """Return scales that undo standardisation's inflation of rare 0/1 features; 1 for others."""
    is_maximum = view == view.amax(0)
    is_absent = view == 0  # A patient who lacks the view has zeros.
    is_binary = (is_maximum | is_absent | (view == view.amin(0))).all(0)
    frequency = is_maximum.sum(0) / (~is_absent).sum(0).clamp(min=1)
    return torch.where(is_binary & (frequency < 1), 2 * (frequency * (1 - frequency)).sqrt(), 1)


def fit_view_projection(
    view: Tensor,
    y: Tensor,
    objective: Objective,
    power: float,
    components: int,
    scales: Tensor | float = 1,
) -> Tensor:
    """Return a matrix [features, axes] that weights by F ** `power` × `scales`, then projects.

    If `components` is 0, return only the weights [features]. They have a mean square of 1, so the
    weighted view is still in standardised units.
    """
    f_statistics = (
        compute_feature_scores(view, y, objective)[0] if power else torch.ones(view.shape[1])
    )
    raw_weights = f_statistics.double().clamp(min=1e-3) ** power * scales
    weights = (raw_weights / raw_weights.square().mean().sqrt().clamp(min=1e-30)).float()
    if not components:
        return weights
    return weights[:, None] * compute_principal_axes(view, min(components, view.shape[1]), weights)


def project_view(view: Tensor, projection: Tensor) -> Tensor:
    """Apply a `projection` from `fit_view_projection` to `view`."""
    return view @ projection if projection.dim() == 2 else view * projection


def project_back(weights: Tensor, projection: Tensor) -> Tensor:
    """Convert `weights` [units, axes] on a projected view to weights [units, features]."""
    return weights @ projection.T if projection.dim() == 2 else weights * projection
