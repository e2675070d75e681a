"""Group-regularised ridge regression (van de Wiel et al. 2016), with the views as its groups."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.models.comparators.base import Candidates, Comparator, Problem, build_grid
from mocat_mlops.models.linear import C_GRID, fit_ridge_path
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.projection import compute_principal_axes
from mocat_mlops.preprocessing.transformer import Dataset

# The lower bound on a view's prior variance, as a fraction of the common variance.
MIN_RELATIVE_VARIANCE = 1e-3


def _compute_moment_equations(dataset: Dataset, c: float) -> tuple[Tensor, Tensor]:
    """Return `a` and `b` of the paper's equations `a @ variances = b`, from a binary ridge fit."""
    (head,) = fit_ridge_path(dataset, Classification(["rest", "class"]).objective, [c])
    rows = torch.cat(dataset.views, 1)
    probabilities = head(dataset.views, dataset.present)[0][:, 1]
    weighted = rows * (probabilities * (1 - probabilities)).sqrt()[:, None]
    axes = compute_principal_axes(weighted, min(weighted.shape))
    spectrum = (weighted @ axes).square().sum(0)
    variance = (axes.square() @ (spectrum / (spectrum + 1 / c) ** 2)).clamp(min=1e-30)
    # The standardised estimates have the mean `shrunk_axes @ axes.T @ true_coefficients`.
    shrunk_axes = axes * (spectrum / (spectrum + 1 / c)) / variance.sqrt()[:, None]
    excess = torch.where(variance > 1e-20, head.weights[:, 1].square() / variance - 1, 0)
    widths = [view.shape[1] for view in dataset.views]

    def stack_gram_matrices(matrix: Tensor) -> Tensor:
        return torch.stack([(block.T @ block).flatten() for block in matrix.split(widths)])

    coefficients = stack_gram_matrices(shrunk_axes) @ stack_gram_matrices(axes).T
    return coefficients, torch.stack([block.sum() for block in excess.split(widths)])


def estimate_view_variances(dataset: Dataset, class_count: int, c: float) -> Tensor:
    """Estimate each view's prior variance by empirical Bayes, with a mean of 1 over features."""
    class_codes = [1] if class_count == 2 else range(class_count)
    one_vs_rest_equations = [
        _compute_moment_equations(dataset._replace(y=(dataset.y == code).long()), c)
        for code in class_codes
    ]
    a, b = (torch.stack(terms).sum(0) for terms in zip(*one_vs_rest_equations, strict=True))
    common_variance = b.sum() / a.sum()
    if not common_variance > 0:  # The estimates vary no more than noise would.
        return torch.ones(len(b))
    variances = (b - common_variance * (a.sum(1) - a.diag())) / a.diag().clamp(min=1e-30)
    ratios = (variances / common_variance).clamp(min=MIN_RELATIVE_VARIANCE)
    widths = torch.tensor([view.shape[1] for view in dataset.views])
    return ratios * widths.sum() / (ratios * widths).sum()


def _run_grridge(problem: Problem, first_c: float) -> Candidates:
    scales = estimate_view_variances(problem.train, problem.class_count, first_c).sqrt()

    def scale_views(views: Sequence[Tensor]) -> list[Tensor]:
        return [view * scale for view, scale in zip(views, scales, strict=True)]

    scaled_train = problem.train._replace(views=scale_views(problem.train.views))
    heads = fit_ridge_path(scaled_train, problem.objective, C_GRID)
    for c, head in zip(C_GRID, heads, strict=True):
        probabilities = head(scale_views(problem.test.views), problem.test.present)[0]
        yield {"C": c}, np.log(probabilities.numpy().clip(1e-30))


GRRIDGE = {
    "grridge": Comparator(
        title="GRridge", method=_run_grridge, grid=build_grid(first_c=(0.003, 0.03, 0.0003))
    )
}
