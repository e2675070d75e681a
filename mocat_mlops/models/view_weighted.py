"""Ridge regression with a weight for each view and for each feature."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mocat_mlops.models.base import Hyperparameters
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.models.ridge_solver import LinearHead, fit_ridge_path
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.feature_weights import compute_robust_weights
from mocat_mlops.preprocessing.projection import compute_binary_scales, fit_view_projection
from mocat_mlops.preprocessing.transformer import Dataset, Views
from mocat_mlops.settings.search_space import SearchSpace

# Each view is scaled to a total variance of 1, so these are not on the scale of `Ridge.C`.
C_GRID = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
# With fewer training rows in a fold, cross-validation cannot tell which view should lead.
MIN_ROWS_FOR_LEAD = 160
MAX_AXES = 400
# The weight of a leading view, relative to the others. With more views than this, none leads.
LEAD_WEIGHT = 8
BY_FEATURE = "by_feature"
BY_VIEW = "by_view"
LATE_FUSION = "apart"
FUSIONS = (BY_FEATURE, BY_VIEW, LATE_FUSION)


def _get_widths(views: Sequence[Tensor]) -> list[int]:
    return [view.shape[1] for view in views]


class _ProjectedDataset:
    """A dataset with its omics views on their principal axes, where each fusion is cheap to fit."""

    def __init__(
        self,
        dataset: Dataset,
        objective: Objective,
        power: float,
        unscaled_binary: bool,
        robust_weights: bool,
        clinical_mask: Sequence[bool],
    ) -> None:
        self.objective = objective
        self.clinical_mask = clinical_mask
        self.omics_widths: dict[int, int] = {}  # by view index
        self.projections = []
        for index, view in enumerate(dataset.views):
            width = view.shape[1]
            if clinical_mask[index]:
                self.projections.append(torch.eye(width))
                continue
            self.omics_widths[index] = width
            scales = compute_binary_scales(view) if unscaled_binary else 1
            if robust_weights:
                scales = scales * compute_robust_weights(view)
            axes = fit_view_projection(
                view, dataset.y, objective, power, min(MAX_AXES, len(view)), scales
            )
            self.projections.append(axes / width**0.5)
        scores = [view @ axes for view, axes in zip(dataset.views, self.projections, strict=True)]
        self.dataset = dataset._replace(views=scores)

    def fit_path(
        self, c_values: Sequence[float], fusion: str, lead: int | None = None
    ) -> Iterator[LinearHead]:
        """Yield a model of the unprojected columns for each of `c_values`."""
        if fusion == LATE_FUSION:  # One model per view, whose outputs are averaged.
            weightings = [{index: 1} for index in self.omics_widths]
        elif fusion == BY_FEATURE:
            weightings = [self.omics_widths]
        else:
            weightings = [
                {index: LEAD_WEIGHT if index == lead else 1 for index in self.omics_widths}
            ]
        paths = [self._fit_weighted_path(view_weights, c_values) for view_weights in weightings]
        for fits in zip(*paths, strict=True):
            weights, bias = (torch.stack(tensors).mean(0) for tensors in zip(*fits, strict=True))
            weights_by_view = weights.split(_get_widths(self.dataset.views))
            pairs = zip(self.projections, weights_by_view, strict=True)
            column_weights = torch.cat([axes @ axis_weights for axes, axis_weights in pairs])
            yield LinearHead(column_weights, bias, self.objective.build_link())

    def _fit_weighted_path(
        self, view_weights: Mapping[int, int], c_values: Sequence[float]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weights on all the views' axes and the bias, for each of `c_values`.

        An omics view whose index is not in `view_weights` is excluded.
        """
        scales = {
            index: 1 if is_clinical else (view_weights[index] / sum(view_weights.values())) ** 0.5
            for index, is_clinical in enumerate(self.clinical_mask)
            if is_clinical or index in view_weights
        }
        views = [self.dataset.views[index] * scale for index, scale in scales.items()]
        clinical_mask = [self.clinical_mask[index] for index in scales]
        scaled_dataset = self.dataset._replace(views=views)
        for head in fit_ridge_path(scaled_dataset, self.objective, c_values, clinical_mask):
            weights = [torch.zeros(view.shape[1], len(head.bias)) for view in self.dataset.views]
            weights_by_view = head.weights.split(_get_widths(views))
            for index, axis_weights in zip(scales, weights_by_view, strict=True):
                weights[index] = axis_weights * scales[index]
            yield torch.cat(weights), head.bias


@dataclass(eq=False, repr=False, kw_only=True)
class ViewWeightedRidge(PathEstimator):
    """Logistic, linear or Cox ridge regression with weighted views and features.

    Each omics view is projected onto at most 400 principal axes and scaled to a total variance of
    1. The fitted model is linear in the standardised features.

    Parameters
    ----------
    fusion : {"by_view", "by_feature", "apart"}, default="by_view"
        "by_view" weights the omics views equally, and "by_feature" by their numbers of features.
        "apart" fits one model per omics view, and averages the linear predictors.
    lead : int, optional
        With "by_view", the index of a view that has 8 times the weight of each other view.
    weighting_power : float, default=0.0
        Each feature is weighted by its F statistic to this power.
    unscaled_binary : bool, default=False
        Whether to undo the inflation of rare 0/1 features, such as mutations, by standardisation.
    robust_weights : bool, default=True
        Whether to lower the weights of rare or heavy-tailed features, and of features that are
        correlated with many others.
    C : float, default=10.0
        The inverse of the penalty's strength. It is not on the scale of `Ridge.C`.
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
    >>> from mocat_mlops.models import ViewWeightedRidge
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> model = ViewWeightedRidge(lead=0, view_sizes=[20, 10]).fit(X, y)
    >>> model.predict(X[:4])
    array([0, 1, 0, 1])
    """

    name = "weighted"
    title = "View-weighted regression"
    protects_clinical = True

    fusion: str = BY_VIEW
    lead: int | None = None
    weighting_power: float = 0.0
    unscaled_binary: bool = False
    robust_weights: bool = True
    C: float = 10.0

    def _project_dataset(self, dataset: Dataset) -> _ProjectedDataset:
        view_mask = self.clinical_mask or [False] * len(dataset.views)
        return _ProjectedDataset(
            dataset,
            self.objective,
            self.weighting_power,
            self.unscaled_binary,
            self.robust_weights,
            view_mask,
        )

    def fit_head(self, dataset: Dataset) -> Head:
        view_count = len(dataset.views)
        if self.fusion not in FUSIONS:
            raise ValueError(f"fusion must be one of {FUSIONS}, got {self.fusion!r}")
        if self.lead not in (None, *range(view_count)):
            raise ValueError(
                f"lead must be None or a view index below {view_count}, got {self.lead!r}"
            )
        projected = self._project_dataset(dataset)
        return next(projected.fit_path([self.C], self.fusion, self.lead))

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        c_values = self.build_c_grid(C_GRID)
        projected = self._project_dataset(train)
        omics_count = len(projected.omics_widths)
        fusions: list[Hyperparameters] = [{"fusion": BY_VIEW}]
        if omics_count > 1:
            fusions.append({"fusion": BY_FEATURE})
        if len(train.y) >= MIN_ROWS_FOR_LEAD and 1 < omics_count <= LEAD_WEIGHT:
            fusions += [{"fusion": BY_VIEW, "lead": index} for index in projected.omics_widths]
        for fusion in fusions:
            for c, head in zip(c_values, projected.fit_path(c_values, **fusion), strict=True):
                yield {**fusion, "C": c}, head(valid.views, valid.present)[0]

    def get_initial_trials(self, space: SearchSpace, folds: Folds) -> list[dict[str, Any]]:
        return [{"robust_weights": self.robust_weights, "weighting_power": self.weighting_power}]

    def describe_fit(self) -> Hyperparameters:
        return {} if self.lead is None else {"leading_view": self.view_names[self.lead]}
