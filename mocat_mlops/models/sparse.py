"""The sparse linear model: a lasso or an elastic net on standardised features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mocat_mlops.models.base import Hyperparameters
from mocat_mlops.models.heads import Head
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.models.sparse_solver import PENALTIES, fit_sparse_path
from mocat_mlops.preprocessing.transformer import Dataset, Views


@dataclass(eq=False, repr=False, kw_only=True)
class SparseLinear(PathEstimator):
    """Logistic, linear or Cox regression with an elastic-net penalty, according to the outcome.

    The columns of a clinical view are almost unpenalised.

    Parameters
    ----------
    penalty : float, default=0.1
        The L1 penalty, as the correlation with the outcome that a feature needs to enter the
        model. It must be above 0. Lowering it has no effect once the model is saturated.
    l1_ratio : float, default=0.25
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
    >>> from mocat_mlops.models import SparseLinear
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30))
    >>> X[:, 7] += 4 * y
    >>> model = SparseLinear(penalty=0.5, l1_ratio=1).fit(X, y)
    >>> model.head_.weights.any(1).nonzero().tolist()
    [[7]]
    """

    name = "sparse"
    title = "Sparse regression"
    protects_clinical = True

    penalty: float = 0.1
    l1_ratio: float = 0.25

    def _fit_path(self, dataset: Dataset, penalties: Sequence[float]) -> Iterator[Head]:
        if not 0 < self.l1_ratio <= 1:
            raise ValueError(f"l1_ratio must be above 0 and at most 1, not {self.l1_ratio}")
        return fit_sparse_path(
            dataset, self.objective, penalties, self.clinical_mask, self.l1_ratio
        )

    def fit_head(self, dataset: Dataset) -> Head:
        if not self.penalty > 0:
            raise ValueError(f"penalty must be above 0, not {self.penalty}")
        warm_start_penalties = [penalty for penalty in PENALTIES if penalty > self.penalty]
        *_, head = self._fit_path(dataset, [*warm_start_penalties, self.penalty])
        return head

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        joined_views = [torch.cat(valid.views, 1)]  # Otherwise each head would join them again.
        for penalty, head in zip(PENALTIES, self._fit_path(train, PENALTIES), strict=True):
            yield {"penalty": penalty}, head(joined_views, valid.present)[0]
