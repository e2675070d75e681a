"""Two linear models with fixed penalties, which guide MOCAT and the fused network.

No setting of theirs is selected, so the cross-validation of a guided model stays unbiased.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mocat_mlops.models.folds import Folds
from mocat_mlops.models.ridge_solver import LinearHead, fit_ridge_path
from mocat_mlops.models.sparse_solver import fit_sparse_path
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.feature_weights import compute_robust_weights
from mocat_mlops.preprocessing.transformer import Dataset

# Logistic regression's C, for omics that are scaled to a total variance of 1.
RIDGE_C = 30.0
# The sparse model is the mean of the elastic nets at these penalties, each of which is in standard
# errors of a correlation.
SPARSE_PENALTIES = (1.8, 1.3, 0.9, 0.6, 0.4)
SPARSE_L1_RATIO = 0.25


class Teacher(NamedTuple):
    """The coefficients of a ridge model and of a sparse model, before the link function."""

    weights: list[Tensor]  # per view [2, columns, outputs]: the ridge's, then the sparse model's
    bias: Tensor  # [2, 1, outputs]

    def compute_outputs(self, views: Sequence[Tensor]) -> Tensor:
        """Return both models' outputs [2, rows, outputs]."""
        products = (view @ weights for view, weights in zip(views, self.weights, strict=True))
        return sum(products, self.bias)

    def compute_axes(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Return both models' weights as axes [columns, 2 × outputs] of each view.

        They are scaled so that each model's outputs for `views` have a total variance of 1.
        """
        variances = self.compute_outputs(views).var(1, correction=0).sum(1)
        scales = variances.clamp(min=1e-8).rsqrt()[:, None, None]
        return [torch.cat(list(weights * scales), 1) for weights in self.weights]


def count_teacher_axes(outcome: Outcome) -> int:
    """Return the number of axes per view that `Teacher.compute_axes` returns."""
    return 2 * outcome.output_count


def fit_teacher(dataset: Dataset, objective: Objective, clinical_mask: Sequence[bool]) -> Teacher:
    """Fit both models to each component of the outcome."""
    view_mask = clinical_mask or [False] * len(dataset.views)
    weights = []
    biases = []
    for component in objective.outcome.components:
        labelled = dataset.select_component(component)
        heads = [
            fit_head(labelled, component.outcome.objective, view_mask)
            for fit_head in (_fit_ridge_head, _fit_sparse_head)
        ]
        weights.append(torch.stack([head.weights for head in heads]))
        biases.append(torch.stack([head.bias for head in heads]))
    widths = [view.shape[1] for view in dataset.views]
    return Teacher(list(torch.cat(weights, 2).split(widths, 1)), torch.cat(biases, 1)[:, None])


def fit_fold_teachers(
    folds: Folds, objective: Objective, clinical_mask: Sequence[bool]
) -> list[Teacher]:
    """Return the teacher of each fold's training rows, which all models share."""
    return folds.get_source().map_folds_cached(
        ("teacher",), lambda train, _: fit_teacher(train, objective, clinical_mask)
    )


def _fit_ridge_head(
    dataset: Dataset, objective: Objective, clinical_mask: Sequence[bool]
) -> LinearHead:
    masked_views = zip(dataset.views, clinical_mask, strict=True)
    weights = torch.cat(
        [compute_robust_weights(view) for view, is_clinical in masked_views if not is_clinical]
    )
    c = RIDGE_C * objective.c_scale
    (head,) = fit_ridge_path(dataset, objective, [c], clinical_mask, weights / len(weights) ** 0.5)
    return head


def _fit_sparse_head(
    dataset: Dataset, objective: Objective, clinical_mask: Sequence[bool]
) -> LinearHead:
    penalties = [penalty / len(dataset.y) ** 0.5 for penalty in SPARSE_PENALTIES]
    heads = list(fit_sparse_path(dataset, objective, penalties, clinical_mask, SPARSE_L1_RATIO))
    weights = torch.stack([head.weights for head in heads]).mean(0)
    bias = torch.stack([head.bias for head in heads]).mean(0)
    return LinearHead(weights, bias, objective.build_link())
