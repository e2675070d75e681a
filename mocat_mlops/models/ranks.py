"""A sparse linear model of each feature's approximate rank among the training patients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.models.heads import Head, HeadOutput
from mocat_mlops.models.sparse import SparseLinear
from mocat_mlops.preprocessing.feature_weights import compute_medians_and_deviations
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE
from mocat_mlops.preprocessing.transformer import Dataset

MIN_DEVIATION = 0.05  # in z-scores; it bounds the slope of a nearly constant feature's rank
CLINICAL_DEVIATION = 50.0  # So large a deviation leaves a clinical variable almost linear.


def compute_smooth_ranks(z_scores: Tensor, medians: Tensor, inverse_deviations: Tensor) -> Tensor:
    """Return a smooth estimate of each value's rank, from -1 to 1, that stores no patient."""
    distances = (z_scores - medians) * inverse_deviations
    return distances / (1 + distances.abs())


class RankHead(Head):
    """`link(ranks @ weights + bias)`, on the smooth ranks of `columns` of the joined views."""

    columns: Tensor
    medians: Tensor
    inverse_deviations: Tensor
    weights: Tensor  # [columns, outputs]
    bias: Tensor

    def __init__(
        self,
        columns: Tensor,
        medians: Tensor,
        inverse_deviations: Tensor,
        weights: Tensor,
        bias: Tensor,
        link: nn.Module,
    ) -> None:
        super().__init__()
        self.link = link
        self.register_buffer("columns", columns)
        self.register_buffer("medians", medians)
        self.register_buffer("inverse_deviations", inverse_deviations)
        self.register_buffer("weights", weights)
        self.register_buffer("bias", bias)

    def compute_ranks(self, z_scores: Tensor) -> Tensor:
        """Return the ranks [rows, columns] of `z_scores`, which has the columns of all views."""
        selected = z_scores.index_select(1, self.columns)
        return compute_smooth_ranks(selected, self.medians, self.inverse_deviations)

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        ranks = self.compute_ranks(views[0] if len(views) == 1 else torch.cat(list(views), 1))
        return self.link(ranks @ self.weights + self.bias), None


@dataclass(eq=False, repr=False, kw_only=True)
class RankLinear(SparseLinear):
    """An elastic net on smooth ranks, which depends little on the transform or on outliers.

    Each z-score's distance from its median, in mean absolute deviations, is compressed to the
    range -1 to 1 and standardised. A clinical view stays linear, and is almost unpenalised.

    Parameters
    ----------
    penalty : float, default=0.1
        The L1 penalty, as the correlation with the outcome that a feature needs to enter the
        model. It must be above 0. Lowering it has no effect once the model is saturated.
    l1_ratio : float, default=0.5
        The L1 penalty's fraction of the L1 and L2 penalties. It must be above 0; 1 is the lasso.
    by_outcome : sequence of mapping, default=()
        For a joint outcome, the settings to override in the model of each of its outcomes.
    view_sizes : sequence of int or ViewConfig, optional
        Each view's number of columns in `X`, or a `ViewConfig` with its name and preprocessing
        settings too. By default `X` is a single view.
    outcome : Outcome, optional
        The outcome that `y` encodes, such as `Cohort.outcome`. By default `y` holds class labels.
    calibration : mapping of str to float, optional
        The calibration to apply to predictions, such as `{"temperature": 1.5}`. `fit` does not
        estimate it.
    clinical_weight : sequence of float, default=()
        For each outcome, the weight of the clinical model in a blend with this model.
    random_state : int, RandomState or None, default=0
        The seed of any random numbers that fitting uses.
    device : str, default="cpu"
        Ignored: this model is fitted on the CPU.

    Attributes
    ----------
    head_ : torch.nn.Module
        The fitted model, before calibration.
    outcome_ : Outcome
        The outcome, fitted to `y`.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for classification.
    preprocessor_ : Preprocessor
        The fitted preprocessing. Only if `fit` was given raw values.

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import RankLinear
    >>> y = np.arange(60) % 2
    >>> X = np.exp(np.random.default_rng(0).normal(size=(60, 30)) + y[:, None])
    >>> RankLinear().fit(X, y).predict(X[:4])
    array([0, 1, 0, 1])
    """

    name = "ranks"
    title = "Rank regression"

    l1_ratio: float = 0.5

    def _fit_path(self, dataset: Dataset, penalties: Sequence[float]) -> Iterator[Head]:
        medians_by_view = []
        inverse_deviations_by_view = []
        scores = []
        means = []
        scales = []
        for index, view in enumerate(dataset.views):
            view_medians, deviations = compute_medians_and_deviations(view)
            if self.clinical_mask and self.clinical_mask[index]:
                deviations.fill_(CLINICAL_DEVIATION)
            medians_by_view.append(view_medians)
            view_inverses = 1 / deviations.clamp(min=MIN_DEVIATION)
            inverse_deviations_by_view.append(view_inverses)
            ranks = torch.empty_like(view)
            for start in range(0, len(view), ROW_BATCH_SIZE):  # This bounds the temporary arrays.
                rows = slice(start, start + ROW_BATCH_SIZE)
                ranks[rows] = compute_smooth_ranks(view[rows], view_medians, view_inverses)
            means.append(ranks.mean(0))
            ranks -= means[-1]
            variances = np.einsum("rc,rc->c", ranks, ranks) / len(ranks)
            rank_deviations = torch.from_numpy(variances).sqrt()
            scales.append(torch.where(rank_deviations > 1e-6, 1 / rank_deviations, 0))
            scores.append(ranks.mul_(scales[-1]))
        medians = torch.cat(medians_by_view)
        inverse_deviations = torch.cat(inverse_deviations_by_view)
        for linear_head in super()._fit_path(dataset._replace(views=scores), penalties):
            weights = linear_head.get_buffer("weights") * torch.cat(scales)[:, None]
            bias = linear_head.get_buffer("bias") - torch.cat(means) @ weights
            # With no weight, one ignored column keeps the shapes valid.
            columns = weights.any(1).nonzero()[:, 0] if weights.any() else torch.tensor([0])
            head = RankHead(
                columns,
                medians[columns],
                inverse_deviations[columns],
                weights[columns],
                bias,
                self.objective.build_link(),
            )
            head.feature_masks = linear_head.feature_masks
            yield head
