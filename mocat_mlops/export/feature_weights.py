"""Each input feature's fraction of the variance of a model's predictions."""

import math
from typing import Any

import torch
from torch import Tensor

from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.preprocessing.modules import PreprocessingModule
from mocat_mlops.scoring.missing_weight import (
    TRAINING_MISSING_KEY,
    WEIGHTS_KEY,
    compute_missing_weights,
)

# Scoring accepts as much missing weight as this quantile of the training rows has.
MISSING_WEIGHT_QUANTILE = 0.95


@torch.no_grad()
def fit_feature_weights(
    preprocessing: PreprocessingModule, outcome: Outcome, rows: Tensor, slopes: Tensor
) -> dict[str, Any]:
    """Return the weights' metadata. `slopes` has the mean gradients, [outputs, scores].

    A weight is Pratt's measure on the linearised model: a feature's slope times its covariance
    with the prediction. So the weights of some features add up to the fraction by which the
    prediction shrinks when they are imputed, even if the features are correlated.
    """
    views, present, _ = preprocessing(rows)
    scores = torch.cat(views, 1)
    scores = scores - scores.mean(0)
    contributions = slopes * ((scores @ slopes.T).T @ scores)
    input_indices, _ = preprocessing.get_sources_and_medians()
    weights = torch.zeros(len(outcome.components), rows.shape[1])
    for component_weights, component in zip(weights, outcome.components, strict=True):
        component_weights.index_add_(0, input_indices, contributions[component.column_slice].sum(0))
    weights = weights.clamp(min=0)
    weights /= weights.sum(1, keepdim=True).clamp(min=1e-30)
    has_view = present.repeat_interleave(torch.tensor(preprocessing.input_sizes), dim=1) > 0
    row_weights = compute_missing_weights(weights.numpy(), (rows.isnan() & has_view).numpy())
    missing_weight = float(torch.from_numpy(row_weights).quantile(MISSING_WEIGHT_QUANTILE))
    return {
        WEIGHTS_KEY: [[float(f"{weight:.3g}") for weight in row] for row in weights.tolist()],
        TRAINING_MISSING_KEY: math.ceil(missing_weight * 20) / 20,
    }
