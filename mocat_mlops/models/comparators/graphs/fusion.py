"""Fusion of the views' graphs, each a dense weight matrix over the same patients."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse

from mocat_mlops.models.comparators.base import Matrix, Problem
from mocat_mlops.models.mmn.network import StoredPatients, StoredView
from mocat_mlops.preprocessing.neighbours import UNLINKED_DISTANCE
from mocat_mlops.settings.models import PAPER_P_VALUE

SNF_ITERATIONS = 20
# Relative. Equal distances differ by float64 rounding, which depends on the processor.
TIE_TOLERANCE = 1e-9


def compute_affinities(problem: Problem, sigma2: float) -> list[Matrix]:
    """Return exp(−d²/σ²) between all rows, for each view that has a selected feature.

    The training rows come first, and feature selection uses only them. `sigma2` is a multiple of
    the view's median squared distance.
    """
    train = problem.train
    feature_masks = StoredPatients(train, problem.objective, PAPER_P_VALUE).feature_masks
    present = torch.cat([train.present, problem.test.present]).T.bool()
    matrices = []
    for train_view, test_view, has_view, feature_mask in zip(
        train.views, problem.test.views, present, feature_masks, strict=True
    ):
        if feature_mask.any():
            view = torch.cat([train_view, test_view])
            distances = StoredView(view, has_view, feature_mask)(view, has_view)
            median = (
                distances[(distances > 1e-9) & (distances < UNLINKED_DISTANCE)]
                .median()
                .nan_to_num(1)
            )
            matrices.append((-distances / (sigma2 * median)).exp().fill_diagonal_(1).numpy())
    return matrices


def _keep_top_k(weights: Matrix, k: int) -> Matrix:
    """Return `weights` with all but each row's `k` largest, and their ties, set to 0."""
    k = min(k, len(weights))
    threshold = np.partition(weights, -k)[:, -k, None] * (1 - TIE_TOLERANCE)
    return np.where(weights >= threshold, weights, 0)


def build_knn_graph(weights: Matrix, k: int) -> Matrix:
    """Keep the edge between two patients if either has the other among its `k` nearest."""
    directed = _keep_top_k(weights - np.diag(weights.diagonal()), k)
    return np.maximum(directed, directed.T)


def fuse_by_mean(views: Sequence[Matrix], k: int) -> Matrix:
    """Return the mean of the views' k-nearest-neighbour graphs."""
    return np.asarray(np.mean([build_knn_graph(view, k) for view in views], 0))


def _normalise_rows(weights: Matrix) -> Matrix:
    return weights / weights.sum(1, keepdims=True)


def _make_symmetric(weights: Matrix) -> Matrix:
    return (weights + weights.T) / 2


def run_snf(views: Sequence[Matrix], k: int) -> Matrix:
    """Return the similarity network fusion of `views` (Wang et al. 2014).

    Each iteration diffuses the other views' similarities along each view's `k` nearest neighbours.
    """
    states = [_make_symmetric(_normalise_rows(view)) for view in views]
    identity = np.eye(len(views[0]))
    kernels = [sparse.csr_array(_normalise_rows(_keep_top_k(state, k))) for state in states]
    for _ in range(SNF_ITERATIONS if len(views) > 1 else 0):
        total = np.sum(states, 0)
        states = [
            _make_symmetric(kernel @ (kernel @ (total - state)).T) / (len(views) - 1) + identity
            for kernel, state in zip(kernels, states, strict=True)
        ]
    return _make_symmetric(_normalise_rows(np.mean(states, 0))) + identity / 2


def fuse_by_snf(views: Sequence[Matrix], k: int) -> Matrix:
    """Return the k-nearest-neighbour graph of SNF's result, which is fully connected."""
    return build_knn_graph(run_snf(views, k), k)
