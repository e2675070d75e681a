"""Ridge fits for any single outcome, with a fixed weak penalty on the clinical variables."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.models.heads import ConcatHead, Head, HeadOutput, TrainableLayer
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.projection import MAX_EXACT_SIZE
from mocat_mlops.preprocessing.transformer import Dataset

# The maximum sum of C over the clinical columns. Up to this many columns each have a C of 1.
CLINICAL_C_BUDGET = 5


class LinearHead(Head):
    """`link(x @ weights + bias)`, where `weights` is [columns of all views, outputs]."""

    weights: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, bias: Tensor, link: nn.Module) -> None:
        super().__init__()
        self.link = link
        self.register_buffer("weights", weights.contiguous())
        self.register_buffer("bias", bias)

    def get_trainable_layers(self) -> list[TrainableLayer]:
        is_used = self.weights.any(1, keepdim=True)  # A panel's unselected features stay at 0.
        deviations = is_used / is_used.sum().clamp(min=1).sqrt()
        return [TrainableLayer(self, self, "weights", deviations.expand_as(self.weights))]

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        weights_by_view = self.weights.split([view.shape[1] for view in views])
        products = (view @ weights for view, weights in zip(views, weights_by_view, strict=True))
        return self.link(sum(products, self.bias)), None


def build_column_mask(dataset: Dataset, view_mask: Sequence[bool]) -> Tensor:
    """Expand `view_mask` [views] to a mask over the columns of all the views."""
    widths = [view.shape[1] for view in dataset.views]
    return torch.tensor(view_mask).repeat_interleave(torch.tensor(widths))


def compute_clinical_c(column_count: int) -> np.ndarray:
    """Return the C of each of `column_count` clinical columns."""
    return np.full(column_count, CLINICAL_C_BUDGET / max(column_count, CLINICAL_C_BUDGET))


def _rotate_to_row_space(rows: Tensor) -> Tensor:
    """Return a lower triangular matrix [rows, rows] with the same Gram matrix as `rows`."""
    gram = rows @ rows.T
    # Centred or duplicate rows make the Gram matrix singular, so add jitter.
    gram.diagonal().add_(1e-10 * float(gram.trace()) + 1e-30)
    return torch.linalg.cholesky(gram)


def fit_ridge_path(
    dataset: Dataset,
    objective: Objective,
    c_values: Sequence[float],
    clinical_mask: Sequence[bool] = (),
    omics_scales: Tensor | None = None,
) -> Iterator[LinearHead]:
    """Yield the model for each of the ascending `c_values`.

    The views in `clinical_mask` have the fixed C of `compute_clinical_c` instead. The other
    views' columns are penalised as if they were multiplied by any `omics_scales`.
    """
    view_mask = clinical_mask or [False] * len(dataset.views)
    is_clinical = build_column_mask(dataset, view_mask)
    clinical_count = int(is_clinical.sum())
    masked_views = list(zip(dataset.views, view_mask, strict=True))
    design = torch.cat([view for view, is_masked in masked_views if not is_masked], 1)
    if omics_scales is not None:
        design *= omics_scales
    # An L2 solution lies in the row space, so rotating into it changes only the cost.
    should_rotate = len(design) < min(design.shape[1], MAX_EXACT_SIZE)
    if should_rotate:
        omics = design.double()
        rotated = _rotate_to_row_space(omics)
        design = rotated
    c_path = [np.r_[compute_clinical_c(clinical_count), [c] * design.shape[1]] for c in c_values]
    if clinical_count:
        clinical_views = [view for view, is_masked in masked_views if is_masked]
        design = torch.cat([*clinical_views, design], 1)
    for coefficients, bias in objective.fit_ridge_path(design.numpy(), dataset.y.numpy(), c_path):
        weights = torch.empty(len(is_clinical), len(bias))
        weights[is_clinical] = coefficients[:clinical_count]
        omics_weights = coefficients[clinical_count:]
        if should_rotate:
            dual = torch.linalg.solve_triangular(rotated.T, omics_weights.double(), upper=True)
            omics_weights = omics.T @ dual
        if omics_scales is not None:
            omics_weights = omics_weights * omics_scales[:, None]
        weights[~is_clinical] = omics_weights.float()
        yield LinearHead(weights, bias, objective.build_link())


def fit_clinical_head(
    dataset: Dataset, objective: Objective, clinical_mask: Sequence[bool]
) -> Head:
    """Fit a linear model of each outcome component to the views in `clinical_mask` alone."""
    is_clinical = build_column_mask(dataset, clinical_mask)
    heads = []
    for component in objective.outcome.components:
        labelled = dataset.select_component(component)
        masked_views = zip(labelled.views, clinical_mask, strict=True)
        design = torch.cat([view for view, is_masked in masked_views if is_masked], 1)
        c_path = [compute_clinical_c(design.shape[1])]
        component_objective = component.outcome.objective
        fits = component_objective.fit_ridge_path(
            design.double().numpy(), labelled.y.numpy(), c_path
        )
        coefficients, bias = next(fits)
        weights = torch.zeros(len(is_clinical), len(bias)).index_put((is_clinical,), coefficients)
        head = LinearHead(weights, bias, component_objective.build_link())
        head.feature_masks = is_clinical.split([view.shape[1] for view in dataset.views])
        heads.append(head)
    return ConcatHead.from_heads(heads)
