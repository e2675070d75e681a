"""Block PLS-DA and its sparse form, DIABLO (Singh et al. 2019)."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd

from mocat_mlops.models.comparators.base import Candidates, Comparator, Matrix, Problem, build_grid

MAX_COMPONENTS = 8
TOLERANCE = 1e-6
MAX_ITERATIONS = 100
# A deflated view with less than this fraction of its initial norm is only float32 rounding error.
RANK_TOLERANCE = 1e-4
# Loadings within this fraction of the largest are tied with it, as those of equal features are.
TIE_TOLERANCE = 1e-2
# The predictions range from about 0 to 1. Multiplied by this, they approximate logits.
LOGIT_SCALE = 4


def _normalise_vector(vector: Matrix) -> Matrix:
    return vector / (np.linalg.norm(vector) or 1)


def _apply_soft_threshold(loading: Matrix, keep_count: int) -> Matrix:
    """Shrink `loading` so that about `keep_count` entries are nonzero. A count of 0 keeps all."""
    if not 0 < keep_count < len(loading):
        return loading
    threshold = np.partition(np.abs(loading), -keep_count - 1)[-keep_count - 1]
    threshold = min(threshold, (1 - TIE_TOLERANCE) * np.abs(loading).max())
    return np.sign(loading) * (np.abs(loading) - threshold).clip(0)


def _fit_component(blocks: Sequence[Matrix], design: Matrix, keep_count: int) -> list[Matrix]:
    """Return the loadings that maximise the sum of covariances, weighted by `design`.

    The last of `blocks` holds the class indicators.
    """
    *views, outcome = blocks
    decompositions = [randomized_svd(view.T @ outcome, 1, random_state=0) for view in views]
    _, _, right_vectors = decompositions[0]
    loadings = [*(left_vectors[:, 0] for left_vectors, _, _ in decompositions), right_vectors[0]]
    variates = np.stack(_compute_variates(blocks, loadings), 1)
    for _ in range(MAX_ITERATIONS):
        max_change = 0.0
        for index, block in enumerate(blocks):
            loading = block.T @ (variates @ design[index])
            if index < len(views):
                loading = _apply_soft_threshold(loading, keep_count)
            loading = _normalise_vector(loading)
            max_change = max(max_change, np.square(loading - loadings[index]).sum())
            loadings[index] = loading
            variates[:, index] = block @ loading
        if max_change < TOLERANCE:
            break
    return loadings


def _compute_variates(blocks: Sequence[Matrix], loadings: Sequence[Matrix]) -> list[Matrix]:
    return [block @ loading for block, loading in zip(blocks, loadings, strict=True)]


def _compute_slopes(block: Matrix, variate: Matrix) -> Matrix:
    """Return the regression slope of each column of `block` on `variate`."""
    return variate @ block / max(float(variate @ variate), 1e-12)


def _remove_variate(block: Matrix, variate: Matrix) -> Matrix:
    """Deflate `block`: return its residuals after regression on `variate`."""
    return block - np.outer(variate, _compute_slopes(block, variate))


def fit_block_plsda(
    views: Sequence[Matrix],
    labels: NDArray[np.integer],
    test_views: Sequence[Matrix],
    link: float,
    keep: int,
) -> Iterator[Matrix]:
    """Yield the predicted class indicators of `test_views` after each further component.

    The views must be centred. `link` is the design matrix's weight between two views, and `keep` is
    the number of features per view in a component, or 0 for all. Each view's predictions are
    weighted by its correlation with the class. A view contributes no more components than its rank,
    because a further one would fit rounding error.
    """
    indicators = np.eye(labels.max() + 1, dtype=views[0].dtype)[labels]
    mean = indicators.mean(0)
    scale = indicators.std(0, ddof=1)
    outcome = (indicators - mean) / scale
    blocks = [*views, outcome]
    test_blocks = list(test_views)
    design = np.full((len(blocks), len(blocks)), link, outcome.dtype)
    design[-1] = design[:, -1] = 1
    np.fill_diagonal(design, 0)
    min_norms = [RANK_TOLERANCE * np.linalg.norm(view) for view in views]
    predictions = np.zeros((len(views), len(test_blocks[0]), len(mean)))
    view_weights = np.zeros(len(views))
    while True:
        loadings = _fit_component(blocks, design, keep)
        *view_variates, outcome_variate = _compute_variates(blocks, loadings)
        blocks[-1] = np.mean([_remove_variate(blocks[-1], variate) for variate in view_variates], 0)
        for index, variate in enumerate(view_variates):
            test_variate = test_blocks[index] @ loadings[index]
            slopes = _compute_slopes(blocks[index], variate)
            test_blocks[index] = test_blocks[index] - np.outer(test_variate, slopes)
            blocks[index] = _remove_variate(blocks[index], variate)
            if np.linalg.norm(blocks[index]) < min_norms[index]:
                blocks[index] = np.zeros_like(blocks[index])
            predictions[index] += np.outer(test_variate, _compute_slopes(outcome, variate))
            correlation = _normalise_vector(variate) @ _normalise_vector(outcome_variate)
            view_weights[index] += abs(correlation)
        yield mean + scale * np.average(predictions, 0, view_weights + 1e-12)


def _run_plsda(problem: Problem, link: float, keep: int = 0) -> Candidates:
    views = [view.numpy() for view in problem.train.views]
    pairs = zip(problem.test.views, views, strict=True)
    centred_test = [test.numpy() - train.mean(0) for test, train in pairs]
    centred_train = [view - view.mean(0) for view in views]
    path = fit_block_plsda(centred_train, problem.labels, centred_test, link, keep)
    for component_count, predictions in zip(range(1, MAX_COMPONENTS + 1), path, strict=False):
        yield {"components": component_count}, LOGIT_SCALE * predictions


PLSDA = {
    "plsda": Comparator(
        title="Block PLS-DA", method=_run_plsda, grid=build_grid(link=(0.1, 0.0, 1.0))
    ),
    "splsda": Comparator(
        title="Sparse block PLS-DA",
        method=_run_plsda,
        grid=build_grid(link=(0.1, 0.0), keep=(50, 10, 200)),
    ),
}
