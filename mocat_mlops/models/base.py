"""The base class of every model: scikit-learn's estimator protocol, plus hooks for tuning."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import RegressorTags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from mocat_mlops.models.clinical_blend import ClinicalBlend, read_clinical_weights
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import CalibratedHead, Head
from mocat_mlops.models.ridge_solver import fit_clinical_head
from mocat_mlops.outcomes.base import Array, Outcome, OutcomeComponent, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.objective import Calibration, Objective
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE, ViewConfig
from mocat_mlops.preprocessing.transformer import Dataset, MultiViewEstimator, Preprocessor, Views
from mocat_mlops.settings.base import Settings
from mocat_mlops.settings.preprocessing import list_clinical_views
from mocat_mlops.settings.search_space import SearchSpace

Hyperparameters = Mapping[str, Any]  # setting values by name


@dataclass(frozen=True)
class OutOfFold:
    """A model's predictions for the training rows, each from the fold that held it out."""

    predictions: Array
    confidence: Array | None = None  # the model's confidence output, if it has one
    # in addition to the estimator's settings
    settings: Hyperparameters = field(default_factory=dict)
    # each loss term, by step
    loss_curves: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def with_calibration(self, outcome: Outcome, y: Targets) -> OutOfFold:
        """Return a copy that is calibrated on its own rows.

        Models are compared after this, so that an accurate but underconfident one does not lose.
        """
        calibration = outcome.objective.fit_calibration(y, self.predictions)
        return replace(self, predictions=outcome.apply_calibration(self.predictions, calibration))


def select_lowest_loss(
    candidates: Iterable[OutOfFold], component: OutcomeComponent, y: Targets
) -> OutOfFold:
    """Return the candidate with the lowest calibrated loss on the labelled rows of `component`."""
    row_mask, observed_y = component.select_labelled_rows(y)

    def compute_loss(candidate: OutOfFold) -> float:
        labelled = OutOfFold(candidate.predictions[row_mask])
        calibrated = labelled.with_calibration(component.outcome, observed_y)
        return float(component.outcome.compute_losses(observed_y, calibrated.predictions).mean())

    first, *others = candidates
    return min(first, *others, key=compute_loss) if others else first


@dataclass(eq=False, repr=False, kw_only=True)
class Estimator(ClassifierMixin, Settings, MultiViewEstimator):
    """The base class of the models.

    A subclass defines `name`, `title` and `fit_head`. The other hooks make tuning faster or better.

    After a `Preprocessor` in a `Pipeline`, an estimator takes the standardised views. Given raw
    values, it fits a `Preprocessor` itself. After `fit`, `head_` is the fitted model, to whose
    predictions `calibration` is applied.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    suffix: ClassVar[str | None] = None  # of the registered name; None if it is not registered
    holds_patients: ClassVar[bool] = False
    exportable: ClassVar[bool] = True
    # If False, tuning blends the model with the clinical model, whose weight is `clinical_weight`.
    protects_clinical: ClassVar[bool] = False

    calibration: Calibration | None = None
    clinical_weight: Sequence[float] = ()  # one per outcome component
    random_state: int | np.random.RandomState | None = 0
    device: str = "cpu"

    @classmethod
    def is_registered(cls) -> bool:
        """Return whether a training registers this model, under its name plus `suffix`."""
        return cls.suffix is not None

    def fit_head(self, dataset: Dataset) -> Head:
        """Fit the model to `dataset`, without the clinical blend or calibration."""
        raise NotImplementedError

    def fit_model(self, dataset: Dataset) -> Head:
        """Fit the model to `dataset`, with the clinical blend but without calibration."""
        return self.blend_with_clinical_model(self.fit_head(dataset), dataset)

    def blend_with_clinical_model(self, head: Head, dataset: Dataset) -> Head:
        """Return `head` in evaluation mode, blended with the clinical model if that has weight."""
        if not self.clinical_weight:
            return head.eval()
        blend = ClinicalBlend.from_clinical_weights(self.resolved_outcome, self.clinical_weight)
        clinical_head = fit_clinical_head(dataset, self.objective, self.clinical_mask)
        return blend.blend_heads(head, clinical_head).eval()

    def fit(self, X: ArrayLike | Views, y: ArrayLike) -> Self:
        """Fit the model, and a `Preprocessor` too if `X` is raw.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or Views
            The views' raw columns, concatenated, with NaN for missing values; or the output of
            `Preprocessor.transform`.
        y : array-like of shape (n_samples,) or (n_samples, n_target_columns)
            Class labels if `outcome` is None. Otherwise the targets as `outcome` encodes them,
            such as `Cohort.y`.

        Returns
        -------
        self : Estimator
            The fitted estimator.
        """
        self.validate_settings()
        if not isinstance(X, Views):
            rows = self._validate_rows(X, reset=True).numpy()
            self.preprocessor_ = Preprocessor(self.view_sizes, self.outcome)
            X = self.preprocessor_.fit(rows, y).transform(rows)
        self.outcome_, targets = self._encode_targets(y, len(X))
        self.head_ = self.fit_model(Dataset(X.views, X.present, targets))
        return self

    @torch.no_grad()
    def predict_outputs(self, X: ArrayLike | Views) -> NDArray[np.float32]:
        """Return the calibrated predictions [rows, outputs], for any kind of outcome."""
        check_is_fitted(self, "head_")
        if not isinstance(X, Views):
            X = self.preprocessor_.transform(self._validate_rows(X, reset=False).numpy())
        head = self.calibrate_head(self.head_)
        batch_size = ROW_BATCH_SIZE if self.exportable else len(X)
        view_batches = [view.split(batch_size) for view in X.views]
        batches = zip(X.present.split(batch_size), *view_batches, strict=True)
        return torch.cat([head(views, present)[0] for present, *views in batches]).numpy()

    @property
    def _has_classes(self) -> bool:
        return isinstance(self.outcome, Classification | None)

    @property
    def classes_(self) -> NDArray[Any]:
        """The labels that were passed to `fit`, or else the outcome's class names."""
        if hasattr(self, "labels_"):
            return np.asarray(self.labels_)
        return np.asarray(cast(Classification, self.resolved_outcome).classes)

    @available_if(lambda self: self._has_classes)
    def predict_proba(self, X: ArrayLike | Views) -> NDArray[np.float32]:
        """Predict class probabilities. This method exists only for classification.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or Views
            The samples, in the same form as for `fit`.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The probabilities after `calibration`, in the order of `classes_`.
        """
        return self.predict_outputs(X)

    def predict(self, X: ArrayLike | Views) -> NDArray[Any]:
        """Predict each sample's class, number or survival risk.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or Views
            The samples, in the same form as for `fit`.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            One prediction per sample. For a joint outcome, the columns are the outputs of each of
            its outcomes in turn.
        """
        predictions = self.predict_outputs(X)
        if self._has_classes:
            return self.classes_[
                cast(Classification, self.resolved_outcome).predict_classes(predictions)
            ]
        return predictions[:, 0] if self.resolved_outcome.output_count == 1 else predictions

    def score(self, X: ArrayLike | Views, y: ArrayLike, sample_weight: Any = None) -> float:
        """Return the primary metric of `outcome`, or the accuracy if `outcome` is None.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or Views
            The samples, in the same form as for `fit`.
        y : array-like of shape (n_samples,) or (n_samples, n_target_columns)
            The true targets, in the same form as for `fit`.
        sample_weight : array-like of shape (n_samples,), optional
            The samples' weights, which are equal by default.

        Returns
        -------
        score : float
            Accuracy without an `outcome`. With one: AUC for classes, R² for a number, and
            Harrell's C for survival.
        """
        if self.outcome is None:
            return float(super().score(X, y, sample_weight))
        weights = np.ones(len(np.asarray(y))) if sample_weight is None else sample_weight
        metrics, _ = self.resolved_outcome.compute_weighted_metrics(
            np.asarray(y), self.predict_outputs(X), np.asarray(weights)[None]
        )
        return float(metrics[self.resolved_outcome.main_metric][0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if not self._has_classes:
            tags.estimator_type = "regressor"
            tags.classifier_tags = None
            tags.regressor_tags = RegressorTags()
        return tags

    def calibrate_head(self, head: Head) -> CalibratedHead:
        """Return `head` followed by `calibration`, in evaluation mode."""
        return CalibratedHead(head, self.objective.build_calibrator(self.calibration or {})).eval()

    @property
    def resolved_outcome(self) -> Outcome:
        """The fitted outcome, or before `fit` the `outcome` parameter."""
        return getattr(self, "outcome_", None) or self.outcome or self.outcome_

    @property
    def objective(self) -> Objective:
        return self.resolved_outcome.objective

    @property
    def seed(self) -> int:
        """The integer `random_state`, or else a seed that is drawn from it on each access."""
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    @property
    def view_names(self) -> list[str]:
        configs = [None] if self.view_sizes is None else self.view_sizes
        return [
            getattr(config, "name", "") or f"view{number}"
            for number, config in enumerate(configs, 1)
        ]

    @property
    def clinical_mask(self) -> list[bool]:
        """Whether each view is clinical, or an empty list if none is."""
        views = () if self.view_sizes is None else self.view_sizes
        configs = [view if isinstance(view, ViewConfig) else ViewConfig(view) for view in views]
        named_configs = zip(self.view_names, configs, strict=False)
        clinical_names = list_clinical_views(
            {name: config.settings for name, config in named_configs}
        )
        return [name in clinical_names for name in self.view_names] if clinical_names else []

    def with_settings(
        self, settings: Hyperparameters, variants: Sequence[Hyperparameters] = ()
    ) -> Self:
        """Return an unfitted copy with `settings` applied. Unknown names are ignored.

        `variants` are the settings of the other trials that `select_trials` chose.
        """
        parameters = self.get_params(deep=False)
        calibration_keys = self.objective.calibration_settings
        calibration = {name: settings[name] for name in calibration_keys if name in settings}
        overrides = {name: value for name, value in settings.items() if name in parameters}
        overrides["clinical_weight"] = read_clinical_weights(self.resolved_outcome, settings)
        return replace(self, **overrides, calibration=calibration or None)

    def describe_fit(self) -> Hyperparameters:
        """Return the fitted quantities to record with the settings."""
        return {}

    def iter_fit_warnings(self) -> Iterator[str]:
        """Yield warnings about the fitted model, for the user."""
        return iter(())

    def estimate_parameter_count(
        self, space: SearchSpace, trial_count: int, row_count: int, widths: Sequence[int]
    ) -> int:
        """Return an upper bound on the values that the fitted model stores, or 0 if negligible."""
        return 0

    def get_initial_trials(self, space: SearchSpace, folds: Folds) -> list[dict[str, Any]]:
        """Return the settings of the first trials. If nothing is searched, there are no others."""
        return [space.get_default_trial()]

    def select_trials(self, ranked_settings: Sequence[Hyperparameters]) -> Sequence[int]:
        """Return the indices of the trials to average. `ranked_settings` has the best first."""
        return [0]

    def fit_folds(self, folds: Folds) -> list[Head]:
        """Return the result of `fit_model` on each fold's training rows."""
        return folds.map_folds(lambda train, _: self.fit_model(train))

    def cross_validate(self, folds: Folds) -> OutOfFold:
        """Return out-of-fold predictions, from which `clinical_weight` is later fitted.

        Several threads may call this concurrently.
        """

        def predict_fold(train: Dataset, valid: Dataset) -> Tensor:
            return self.fit_model(train)(valid.views, valid.present)[0].detach()

        return OutOfFold(folds.merge_results(folds.map_folds(predict_fold)))

    def get_trial_batch_size(self, max_trials: int) -> int:
        """Return how many of `max_trials` concurrent trials `cross_validate_batch` should take."""
        return 1

    def cross_validate_batch(self, models: Sequence[Self], folds: Folds) -> list[OutOfFold]:
        """Cross-validate one model per trial. Override this if a batch can be fitted faster."""
        return [model.cross_validate(folds) for model in models]

    def evaluate_candidates(self, folds: Folds) -> Iterator[OutOfFold]:
        """Yield the out-of-fold predictions of each candidate of one trial."""
        yield from self.cross_validate_batch([self], folds)

    def select_best_candidate(self, candidates: Sequence[OutOfFold], y: Targets) -> OutOfFold:
        """Return the candidate with the lowest calibrated loss."""
        return select_lowest_loss(candidates, OutcomeComponent(self.resolved_outcome), y)
