"""A linear model of a few features, selected by recursive elimination (Guyon et al. 2002)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.models.base import Estimator, OutOfFold
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.ridge_solver import LinearHead, build_column_mask, compute_clinical_c
from mocat_mlops.outcomes.base import Array, Outcome, OutcomeComponent
from mocat_mlops.preprocessing.transformer import Dataset

SCREENED_FEATURE_COUNT = (
    400  # the features that elimination starts from, or twice the panel's size if more
)
RETAINED_FRACTION = 0.75  # of the features, at each elimination step
# The lower C keeps features that are individually strong, and the higher complementary ones.
ELIMINATION_C = (0.003, 0.03)
REFIT_C = (0.03, 0.1, 0.3, 1.0)
ROW_INFORMATION = 0.2  # the approximate Fisher information of one row about a coefficient


class FeatureEliminator:
    """Recursive elimination, from the `initial_count` columns most associated with the outcome.

    `columns` holds the indices of the remaining columns.
    """

    def __init__(
        self, dataset: Dataset, outcome: Outcome, clinical_mask: Sequence[bool], initial_count: int
    ) -> None:
        self.outcome = outcome
        self.widths = [view.shape[1] for view in dataset.views]
        self.is_clinical = build_column_mask(dataset, clinical_mask or [False] * len(dataset.views))
        concatenated = dataset._replace(views=[torch.cat(dataset.views, 1)])
        self._component_datasets = [
            (component, concatenated.select_component(component))
            for component in outcome.components
        ]
        # Sorting by best rank takes columns from each class and component in round-robin order.
        ranks = [_rank_columns(*pair) for pair in self._component_datasets]
        best_ranks = torch.cat(ranks, 1).amin(1)
        order = best_ranks.masked_fill(self.is_clinical, -1).argsort(stable=True)
        is_varying = concatenated.views[0].any(0)[order]
        self.columns = order[is_varying][:initial_count] if is_varying.any() else order[:1]

    def _compute_column_c(self, component: OutcomeComponent, c: float) -> Array:
        """Return each remaining column's C. That of a clinical column does not depend on `c`."""
        fixed_c = compute_clinical_c(max(int(self.is_clinical.sum()), 1))[0]
        omics_c = c * component.outcome.objective.c_scale
        return np.where(self.is_clinical[self.columns], fixed_c, omics_c)

    def _fit_path(
        self, component: OutcomeComponent, dataset: Dataset, c_values: Sequence[float]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weights of the remaining columns and the bias, for each of `c_values`."""
        rows = dataset.views[0][:, self.columns].double()
        c_path = [self._compute_column_c(component, c) for c in c_values]
        return component.outcome.objective.fit_ridge_path(rows.numpy(), dataset.y.numpy(), c_path)

    def reduce_features(self, size: int, c: float) -> None:
        """Drop the least important columns, refitting at each step, until `size` remain."""
        while len(self.columns) > size:
            importance = torch.zeros(len(self.columns))
            for component, dataset in self._component_datasets:
                weights, _ = next(self._fit_path(component, dataset, [c]))
                if weights.shape[1] > 1:
                    weights -= weights.mean(1, keepdim=True)
                # The approximate increase in the penalised loss if each column is removed.
                curvature = ROW_INFORMATION * len(dataset.y) + 1 / self._compute_column_c(
                    component, c
                )
                loss_increase = weights.square().sum(1) * torch.tensor(curvature)
                importance += loss_increase / loss_increase.sum().clamp(min=1e-30)
            keep_count = max(size, int(len(importance) * RETAINED_FRACTION))
            order = importance.argsort(descending=True, stable=True)
            self.columns = self.columns[order[:keep_count]]

    def fit_heads(self, c_values: Sequence[float]) -> Iterator[LinearHead]:
        """Yield a model of the remaining columns for each of the ascending `c_values`."""
        column_mask = torch.zeros_like(self.is_clinical).index_fill(0, self.columns, True)
        paths = [self._fit_path(*pair, c_values) for pair in self._component_datasets]
        for component_fits in zip(*paths, strict=True):
            component_weights, component_biases = zip(*component_fits, strict=True)
            bias = torch.cat(component_biases, -1)
            weights = torch.zeros(len(column_mask), len(bias))
            weights = weights.index_put((self.columns,), torch.cat(component_weights, -1))
            head = LinearHead(weights, bias, self.outcome.objective.build_link())
            head.feature_masks = column_mask.split(self.widths)
            yield head


def _rank_columns(component: OutcomeComponent, dataset: Dataset) -> Tensor:
    """Return ranks [columns, classes or 1] by covariance with the residuals; 0 is the strongest."""
    residuals = torch.from_numpy(
        component.outcome.objective.compute_null_residuals(dataset.y.numpy())
    ).float()
    covariance = dataset.views[0].T @ (residuals - residuals.mean(0)).reshape(len(residuals), -1)
    return covariance.abs().argsort(dim=0, descending=True, stable=True).argsort(0)


@dataclass(eq=False, repr=False, kw_only=True)
class Panel(Estimator):
    """A ridge model of a few features, which are selected by recursive feature elimination.

    Parameters
    ----------
    size : int, default=20
        The maximum number of features, for all the outcomes together.
    elimination_c : float, default=0.003
        The inverse penalty during elimination. A low value keeps features that are individually
        strong, and a high value keeps features that complement each other.
    refit_c : float, default=0.1
        The inverse penalty of the final fit to the selected features.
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

    References
    ----------
    Guyon et al. (2002). Gene selection for cancer classification using support vector machines.
    Machine Learning 46, 389-422.

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import Panel
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> model = Panel(size=5, view_sizes=[20, 10]).fit(X, y)
    >>> int(model.head_.weights.any(1).sum())
    5
    """

    name = "panel"
    title = "Panel"
    suffix = "-panel"
    protects_clinical = True

    size: int = 20
    elimination_c: float = ELIMINATION_C[0]
    refit_c: float = REFIT_C[1]

    def _run_elimination(self, dataset: Dataset, size: int) -> FeatureEliminator:
        eliminator = FeatureEliminator(
            dataset,
            self.resolved_outcome,
            self.clinical_mask,
            max(SCREENED_FEATURE_COUNT, 2 * size),
        )
        eliminator.reduce_features(size, self.elimination_c)
        return eliminator

    def fit_head(self, dataset: Dataset) -> Head:
        return next(self._run_elimination(dataset, self.size).fit_heads([self.refit_c]))

    def evaluate_candidates(self, folds: Folds) -> Iterator[OutOfFold]:
        def predict_fold(train: Dataset, valid: Dataset) -> Tensor:
            predictions = []
            for c in ELIMINATION_C:
                eliminator = replace(self, elimination_c=c)._run_elimination(train, self.size)
                for head in eliminator.fit_heads(REFIT_C):
                    predictions.append(head(valid.views, valid.present)[0])
            return torch.stack(predictions, 1)

        grid = [
            {"size": self.size, "elimination_c": elimination_c, "refit_c": refit_c}
            for elimination_c in ELIMINATION_C
            for refit_c in REFIT_C
        ]
        predictions_by_candidate = folds.merge_results(folds.map_folds(predict_fold)).swapaxes(0, 1)
        for settings, predictions in zip(grid, predictions_by_candidate, strict=True):
            yield OutOfFold(predictions, settings=settings)

    def cross_validate_sizes(self, folds: Folds, sizes: Sequence[int]) -> Array:
        """Return out-of-fold predictions [sizes, rows, outputs] for the descending `sizes`."""

        def predict_fold(train: Dataset, valid: Dataset) -> Tensor:
            eliminator = self._run_elimination(train, sizes[0])
            predictions = []
            for size in sizes:
                eliminator.reduce_features(size, self.elimination_c)
                head = next(eliminator.fit_heads([self.refit_c]))
                predictions.append(head(valid.views, valid.present)[0])
            return torch.stack(predictions, 1)

        return folds.merge_results(folds.map_folds(predict_fold)).swapaxes(0, 1)
