"""Preprocessing as a scikit-learn transformer, and the containers of standardised views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from mocat_mlops.outcomes.base import Outcome, OutcomeComponent
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.modules import PreprocessingModule, ViewConfig


class Dataset(NamedTuple):
    """Standardised rows with their targets."""

    views: list[Tensor]  # each [rows, width]; zeros where a row lacks the view
    present: Tensor  # [rows, views]
    y: Tensor

    def select_view(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the view at `index` and the targets, for the rows that have that view."""
        has_view = self.present[:, index] > 0
        if has_view.all():  # A copy of a large view takes much time and memory.
            return self.views[index], self.y
        return self.views[index][has_view], self.y[has_view]

    def select_component(self, component: OutcomeComponent) -> Dataset:
        """Return the rows that are labelled for `component`, with only its targets."""
        if component.target_index is None:
            return self
        rows, y = map(torch.from_numpy, component.select_labelled_rows(self.y.numpy()))
        return Dataset([view[rows] for view in self.views], self.present[rows], y)


@dataclass(frozen=True)
class Views:
    """Standardised rows. Estimators of other libraries see them as one concatenated array."""

    views: list[Tensor]  # each [rows, width]; zeros where a row lacks the view
    present: Tensor  # [rows, views]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(torch.cat(self.views, 1).numpy(), dtype)

    def __len__(self) -> int:
        return len(self.present)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), sum(view.shape[1] for view in self.views)


@dataclass(eq=False, repr=False)
class MultiViewEstimator(BaseEstimator):
    """An estimator whose `X` is the concatenated views, with NaN for missing values.

    `view_sizes` has each view's column count, or a `ViewConfig` with its name and preprocessing
    settings. The default is a single view. If `outcome` is None, `y` holds class labels; otherwise
    it holds the targets as `outcome` encodes them.
    """

    view_sizes: Sequence[int | ViewConfig] | None = None
    outcome: Outcome | None = None

    def _validate_rows(self, X: ArrayLike, reset: bool) -> Tensor:
        """Return `X` as a float32 tensor. If `reset`, record its columns; otherwise check them."""
        rows = validate_data(self, X, reset=reset, dtype=np.float32, ensure_all_finite="allow-nan")
        return torch.from_numpy(np.require(rows, requirements=["C", "W"]))

    def _encode_targets(self, y: Any, row_count: int) -> tuple[Outcome, Tensor]:
        """Validate `y`, and return the outcome fitted to it and the encoded targets."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None")
        outcome = self.outcome
        finite_policy = "allow-nan" if outcome else True
        y = check_array(y, ensure_2d=False, dtype=None, ensure_all_finite=finite_policy)
        if len(y) != row_count:
            raise ValueError(f"X has {row_count} rows, but y has {len(y)}")
        if outcome is None:
            check_classification_targets(y)
            self.labels_, y = np.unique(column_or_1d(y, warn=True), return_inverse=True)
            outcome = Classification(list(map(str, self.labels_)))
        y = y.astype(outcome.dtype)
        return outcome.fit_targets(y), torch.tensor(y)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        return tags


class Preprocessor(TransformerMixin, MultiViewEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer that filters, transforms, standardises and imputes each view.

    Feature screening uses `y`, so in cross-validation this must be fitted within each fold.

    Parameters
    ----------
    view_sizes : sequence of int or ViewConfig, optional
        Each view's number of columns in `X`, or a `ViewConfig` with its name and preprocessing
        settings too. By default `X` is a single view.
    outcome : Outcome, optional
        The outcome that `y` encodes, such as `Cohort.outcome`. By default `y` holds class labels.

    Attributes
    ----------
    module_ : torch.nn.Module
        The fitted preprocessing, which is also what a bundle exports.
    n_features_in_ : int
        The number of columns of `X` in `fit`.

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.preprocessing import Preprocessor
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> X[0, 0] = np.nan
    >>> standardised = Preprocessor(view_sizes=[20, 10]).fit(X, y).transform(X)
    >>> [tuple(view.shape) for view in standardised.views]
    [(60, 20), (60, 10)]
    >>> bool(np.isnan(np.asarray(standardised)).any())
    False
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sites: ArrayLike | None = None) -> Self:
        """Fit each view's feature selection, transform, scaling and imputation.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The views' raw columns, concatenated, with NaN for missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_target_columns)
            Class labels if `outcome` is None. Otherwise the targets as `outcome` encodes them.
        sites : array-like of shape (n_samples,), optional
            Each sample's site. Without it, a correction that is learned from sites has no effect.

        Returns
        -------
        self : Preprocessor
            The fitted transformer.
        """
        rows = self._validate_rows(X, reset=True)
        outcome, targets = self._encode_targets(y, len(rows))
        views = [rows.shape[1]] if self.view_sizes is None else self.view_sizes
        configs = [
            view if isinstance(view, ViewConfig) else ViewConfig(int(view)) for view in views
        ]
        size_sum = sum(config.size for config in configs)
        if size_sum != rows.shape[1]:
            raise ValueError(f"view_sizes add up to {size_sum}, but X has {rows.shape[1]} columns")
        for config in configs:
            config.settings.validate_settings()
        site_codes = None
        if sites is not None:
            site_codes = torch.tensor(np.unique(sites, return_inverse=True)[1])
        self.module_ = PreprocessingModule(rows, targets, configs, outcome.objective, site_codes)
        return self

    def transform(self, X: ArrayLike) -> Views:
        """Standardise `X` with the fitted preprocessing.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Raw values, with the same columns as in `fit`.

        Returns
        -------
        standardised : Views
            Its `views` has one tensor of shape (n_samples, width) per view, and its `present`, of
            shape (n_samples, n_views), is 1 where a sample has the view. `np.asarray` concatenates
            the views, so any scikit-learn estimator can follow in a `Pipeline`.
        """
        check_is_fitted(self, "module_")
        rows = self._validate_rows(X, reset=False)
        views, present, _ = self.module_.transform_rows(rows, needs_drift=False)
        return Views(views, present)
