"""Ridge regression on standardised features, and the model of the clinical variables alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from mocat_mlops.models.base import Estimator, Hyperparameters
from mocat_mlops.models.heads import Head
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.models.ridge_solver import fit_clinical_head, fit_ridge_path
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.preprocessing.transformer import Dataset, Views
from mocat_mlops.settings.preprocessing import is_clinical_view

C_GRID = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
# Above this product of C and the row count, the penalty hardly matters, and the fit is slow.
MAX_C_ROW_PRODUCT = 1000


@dataclass(eq=False, repr=False, kw_only=True)
class Ridge(PathEstimator):
    """L2-penalised logistic, linear or Cox regression, according to the outcome.

    The columns of a clinical view have a fixed weak penalty, whatever `C` is.

    Parameters
    ----------
    C : float, default=0.01
        The inverse of the penalty's strength. It must be above 0.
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
    >>> from mocat_mlops.models import Ridge
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> model = Ridge(C=0.1, view_sizes=[20, 10]).fit(X, y)
    >>> model.predict(X[:4])
    array([0, 1, 0, 1])
    """

    name = "baseline"
    protects_clinical = True

    C: float = 0.01

    @property
    def title(self) -> str:  # type: ignore[override]
        return (self.outcome or Classification).linear_model_title

    def fit_head(self, dataset: Dataset) -> Head:
        if not self.C > 0:
            raise ValueError(f"C must be above 0, not {self.C}")
        return next(fit_ridge_path(dataset, self.objective, [self.C], self.clinical_mask))

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        c_values = self.build_c_grid([c for c in C_GRID if c * len(train.y) <= MAX_C_ROW_PRODUCT])
        heads = fit_ridge_path(train, self.objective, c_values, self.clinical_mask)
        for c, head in zip(c_values, heads, strict=True):
            yield {"C": c}, head(valid.views, valid.present)[0]


@dataclass(eq=False, repr=False, kw_only=True)
class ClinicalModel(Estimator):
    """A weakly penalised linear model of the clinical views alone.

    It is the reference on which the omics must improve, and has no hyperparameters. `view_sizes`
    must have at least one clinical view.

    Parameters
    ----------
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
    >>> from mocat_mlops.models import ClinicalModel
    >>> from mocat_mlops.preprocessing.modules import ViewConfig
    >>> from mocat_mlops.settings.preprocessing import PreprocessingSettings
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> clinical_view = ViewConfig(3, PreprocessingSettings(role="clinical"))
    >>> model = ClinicalModel(view_sizes=[clinical_view, 27]).fit(X, y)
    >>> model.predict_proba(X).shape
    (60, 2)
    """

    name = "clinical"
    title = "Clinical model"
    suffix = "-clinical"
    protects_clinical = True

    def fit_head(self, dataset: Dataset) -> Head:
        # `clinical_mask` is empty if every view is clinical, as in the registered model.
        is_clinical = [
            isinstance(view, ViewConfig) and is_clinical_view(view.name, view.settings)
            for view in (() if self.view_sizes is None else self.view_sizes)
        ]
        if not any(is_clinical):
            raise ValueError("ClinicalModel needs a clinical view in view_sizes")
        return fit_clinical_head(dataset, self.objective, is_clinical)
