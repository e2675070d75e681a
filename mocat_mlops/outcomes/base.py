"""The interface of every kind of outcome. It imports only NumPy, so scoring does not load torch.

A label is a sample's outcome as text, with tabs between its cells if it has several. `y` holds the
targets of some rows, as returned by `encode_labels`. `predictions` has shape [rows, output_count].
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.outcomes.kinds import OUTCOME_KINDS
from mocat_mlops.stored_format import decode_record, encode_record

if TYPE_CHECKING:
    from mocat_mlops.outcomes.objective import Objective

Array = NDArray[np.floating]
Targets = NDArray[Any]
Groups = NDArray[np.str_]
Labels = Sequence[str] | NDArray[Any]
ConformalScores = Sequence[Any]  # statistics of a model's errors on the calibration folds
OutputTable = Mapping[str, Sequence[Any]]  # the scoring output, keyed by column name

LABEL_SEPARATOR = "\t"
ABSOLUTE_METRICS = ("brier", "integrated_brier", "rmse")
MIN_RECALIBRATION_PATIENTS = 10


class Metric(NamedTuple):
    """The display title, range and direction of a metric."""

    title: str
    low: float = 0
    high: float = 1
    lower_is_better: bool = False


class NullGains(NamedTuple):
    """A model's improvement on the null model, in a metric where lower is better."""

    metric: str
    null_score: float
    row_gains: Array  # positive where the model is better


class OutcomeComponent(NamedTuple):
    """One of the outcomes that a model predicts, with its position among them."""

    outcome: Outcome
    suffix: str = ""  # appended to the names of its settings; empty for a single outcome
    target_index: int | slice | None = None  # its columns of `y`; None for a single outcome
    column_slice: slice = slice(None)  # its columns of the predictions

    def select_labelled_rows(self, y: Targets) -> tuple[NDArray[np.bool_], Targets]:
        """Return the mask of the rows of `y` that have this outcome, and their targets for it."""
        component_y = y if self.target_index is None else y[:, self.target_index]
        cell_axes = tuple(range(1, component_y.ndim))
        row_mask = np.asarray(~np.isnan(component_y).all(cell_axes))
        return row_mask, component_y[row_mask].astype(self.outcome.dtype)

    def select_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `settings` whose key has `suffix`, with that suffix removed."""
        selected = {}
        for key, setting_value in settings.items():
            name, separator, component_name = key.partition(".")
            if separator + component_name == self.suffix:
                selected[name] = setting_value
        return selected


class Outcome(ABC):
    """The base class of outcomes: label encoding, metrics and the scoring output.

    Each subclass is a frozen dataclass whose fields a bundle stores. To add a kind, add a
    subpackage and an entry in `OUTCOME_KINDS`.
    """

    kind: ClassVar[str]  # its key in `OUTCOME_KINDS`
    loss_metric: ClassVar[str]  # the metric that tuning minimises
    linear_model_title: ClassVar[str]  # the display title of its ridge model
    distribution_title: ClassVar[str] = "outcome distribution"  # of `y`, in messages
    allows_multiple: ClassVar[bool] = False  # whether a cohort can have several of this kind
    output_tensor_name: ClassVar[str] = "predictions"  # in a bundle's ONNX graph
    dtype: ClassVar[type] = np.float64  # of `y`

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> Outcome:
        """Decode the result of `to_metadata`. Raise KeyError for a kind that this release lacks."""
        kind = OUTCOME_KINDS[str(metadata["outcome"])]
        outcome_class: type[Outcome] = resolve_name(kind.outcome_class)
        return decode_record(outcome_class, metadata)

    def to_metadata(self) -> dict[str, Any]:
        return {"outcome": self.kind} | encode_record(self)

    @cached_property
    def objective(self) -> Objective:
        """The `Objective` that fits models of this outcome. Accessing it imports torch."""
        objective_class: type[Objective] = resolve_name(OUTCOME_KINDS[self.kind].objective_class)
        return objective_class(self)

    @property
    def components(self) -> Sequence[OutcomeComponent]:
        return [OutcomeComponent(self)]

    def find_components[Kind: Outcome](
        self, outcome_class: type[Kind]
    ) -> list[tuple[OutcomeComponent, Kind]]:
        """Return each component whose outcome is an `outcome_class`, with that outcome."""
        return [
            (component, component.outcome)
            for component in self.components
            if isinstance(component.outcome, outcome_class)
        ]

    def find_component[Kind: Outcome](
        self, outcome_class: type[Kind]
    ) -> tuple[OutcomeComponent, Kind] | None:
        """Return the first result of `find_components`, or None if there is none."""
        return next(iter(self.find_components(outcome_class)), None)

    def replace_components(self, outcomes: Sequence[Outcome]) -> Outcome:
        """Return the outcome that consists of `outcomes`, which has one per component."""
        (outcome,) = outcomes
        return outcome

    @property
    @abstractmethod
    def label_columns(self) -> Sequence[str]:
        """The user's column name for each cell of a label."""

    @abstractmethod
    def get_task_key(self) -> list[Any]:
        """Return a key that models must share to be versions of one registered name."""

    def get_comparison_key(self) -> object:
        """Return a key that is equal for the components that are tested on the same labels."""
        return self.get_task_key()

    @property
    def positive_class(self) -> str | None:
        """The positive class of a binary classification, and None for any other outcome."""
        return None

    @property
    def max_horizon(self) -> float | None:
        """The latest time with a prediction, or None if the predictions have no time."""
        return None

    def get_run_params(self) -> dict[str, str]:
        """Return the parameters to log with a training run."""
        return {}

    @abstractmethod
    def with_positive_class(self, positive: str | None) -> Self:
        """Return a copy whose positive class is `positive`, if the user has named one."""

    def with_target_sensitivity(self, sensitivity: float) -> Self:
        """Return a copy for which `fit_thresholds` selects a threshold with this `sensitivity`."""
        raise MocatError(f"--sensitivity is for two classes, and the outcome is the {self}.")

    def with_metric_horizons(self, horizons: Sequence[float], y: Targets) -> Self:
        """Return a copy whose `metrics` include those at each of `horizons`, which `y` must cover.

        Without `horizons`, a survival outcome keeps its own that `y` covers, or takes defaults.
        """
        if horizons:
            raise MocatError(f"A horizon is for survival, and the outcome is the {self}.")
        return self

    # Fitting to data.

    def infer_from_labels(self, labels: Labels, source: str) -> Self:
        """Return a copy fitted to a cohort's `labels`. `source` names them in errors."""
        return self.fit_targets(self.encode_labels(labels))

    def fit_targets(self, y: Targets) -> Self:
        """Return a copy with the statistics of the training targets `y`, such as their scale."""
        return self

    def fit_thresholds(self, y: Targets, predictions: Array) -> Self:
        """Return a copy with the thresholds that fit one model's out-of-fold `predictions`."""
        return self

    def refit_risk_groups(self, y: Targets, predictions: Array) -> Self:
        """Return a copy whose risk groups, if it has any, are the tertiles of `predictions`."""
        return self

    # Recalibration at a new site. Each method is called on one component.

    def check_recalibration_data(self, y: Targets, groups: Groups) -> str | None:
        """Return why the labels `y` are insufficient for recalibration, or None if they suffice."""
        patient_count = len(set(groups))
        if patient_count < MIN_RECALIBRATION_PATIENTS:
            return (
                f"only {format_count(patient_count, 'patient')} with a label, and"
                f" {MIN_RECALIBRATION_PATIENTS} are needed"
            )
        return self._check_recalibration_labels(y, groups)

    def _check_recalibration_labels(self, y: Targets, groups: Groups) -> str | None:
        """Check the distribution of `y`, given that there are enough patients."""
        return None if np.ptp(y) else f"one value only ({y[0]:g})"

    def update_for_site(self, y: Targets, predictions: Array) -> Self:
        """Return a copy with the thresholds and baselines of a site's out-of-fold `predictions`."""
        return self.fit_thresholds(y, predictions)

    def compute_update_offset(
        self, y: Targets, predictions: Array, is_training: NDArray[np.bool_]
    ) -> float:
        """Return the prediction offset that limits a baseline's update to the `is_training` rows.

        `update_for_site` fits the baseline to all rows. The offset is 0 if there is no baseline.
        """
        return 0.0

    def update_conformal(
        self, previous: ConformalScores, y: Targets, predictions: Array
    ) -> ConformalScores:
        """Return the conformal scores that replace `previous` at a site."""
        return self.compute_conformal_scores(y, predictions)

    # Labels and targets.

    @abstractmethod
    def encode_labels(self, labels: Labels) -> Targets:
        """Convert text `labels` to the targets `y`."""

    def attach_sites(self, y: Targets, sites: Groups) -> Targets:
        """Return `y` with each row's site, if this outcome compares rows only within a site."""
        return y

    def has_label(self, y: Targets) -> NDArray[np.bool_]:
        """Return the mask of the rows of `y` on which a model of this outcome can be tested."""
        return OutcomeComponent(self).select_labelled_rows(y)[0]

    @abstractmethod
    def assign_strata(self, y: Targets) -> NDArray[np.str_]:
        """Return each row's stratum. Splits and folds preserve the proportions of the strata."""

    def assign_label_strata(self, labels: Sequence[str]) -> list[str]:
        """Return the stratum of each text label, which may be that of an excluded sample."""
        return [str(stratum) for stratum in self.assign_strata(self.encode_labels(labels))]

    @property
    def required_strata(self) -> Sequence[str]:
        """The strata that every training set must contain."""
        return ()

    @abstractmethod
    def summarise_targets(self, y: Targets, deidentify: bool = False) -> str:
        """Describe the distribution of `y` in one phrase.

        With `deidentify`, quantiles are rounded so that a bundle can store the phrase.
        """

    def count_events(self, y: Targets, groups: Groups) -> int:
        """Count the patients that limit the precision of one component's metrics.

        Without censoring, an event is any class or value other than the most frequent one.
        """
        if not len(y):
            return 0
        values, counts = np.unique(y, return_counts=True)
        return len(set(groups[y != values[counts.argmax()]]))

    def count_patients_by_class(self, y: Targets, groups: Groups) -> dict[str, int]:
        """Count the patients of each class of one component. Empty if it has no classes."""
        return {}

    @abstractmethod
    def check_trainable(self, y: Targets, groups: Groups) -> None:
        """Raise MocatError if no model can be trained on `y`."""

    def check_testable(self, y: Targets) -> None:
        """Raise MocatError if another cohort's targets `y` are incompatible with this outcome."""
        return

    @abstractmethod
    def get_label_warnings(self, y: Targets) -> list[str]:
        """Return warnings about suspicious targets in `y` that do not prevent training."""

    # Metrics.

    @property
    def output_count(self) -> int:
        """The number of columns of the predictions."""
        return 1

    @property
    def prediction_names(self) -> Sequence[str]:
        """The name of the quantity in each prediction column of one component."""
        return list(self.output_columns)[: self.output_count]

    @property
    def output_scales(self) -> Array:
        """The magnitude of a large difference in each prediction column, [output_count]."""
        return np.ones(self.output_count)

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, Metric]:
        """The metrics that have a confidence interval, by name."""

    @property
    @abstractmethod
    def headline_metrics(self) -> Sequence[Sequence[str]]:
        """The metrics to show for one model, in groups that each fit in one table."""

    @property
    def main_metric(self) -> str:
        """The metric that a conclusion states first. Higher is better."""
        return self.headline_metrics[0][0]

    @property
    def primary_metric(self) -> str:
        """The metric that decides comparisons: AUC, Harrell's C or R². Higher is better."""
        return self.chance_level[0]

    @property
    def absolute_metric(self) -> str:
        """The metric that is sensitive to the level of the predictions, which ranking ignores."""
        return next((name for name in ABSOLUTE_METRICS if name in self.metrics), self.loss_metric)

    def get_metric_name(self, component: OutcomeComponent, metric: str) -> str:
        """Return the key in `metrics` of `metric`, which is a metric of `component.outcome`."""
        qualified_name = metric + component.suffix
        return qualified_name if qualified_name in self.metrics else metric

    @property
    def listed_metrics(self) -> Sequence[str]:
        """The metrics to show in a list of versions."""
        return [self.main_metric]

    @property
    def study_metrics(self) -> Sequence[str]:
        """The metrics by which a study compares methods."""
        return list(dict.fromkeys([*self.headline_metrics[0], self.loss_metric]))

    @property
    @abstractmethod
    def chance_level(self) -> tuple[str, float]:
        """The name of a metric whose value under chance is fixed, and that value."""

    @abstractmethod
    def compute_losses(self, y: Targets, predictions: Array) -> Array:
        """Return each row's contribution to `loss_metric`, [rows]."""

    def is_loss_defined(self, y: Targets) -> bool:
        """Return whether the loss on the labels `y` depends on the predictions."""
        return True

    def compute_losses_by_metric(self, y: Targets, predictions: Array) -> dict[str, Array]:
        """Return the row losses of `loss_metric`, and of any loss that covers what it ignores."""
        return {self.loss_metric: self.compute_losses(y, predictions)}

    @abstractmethod
    def compute_null_prediction(self, y: Targets) -> Array:
        """Return the best constant prediction for `y`, [output_count]."""

    def compute_subset_null_prediction(self, subset_y: Targets, cohort_y: Targets) -> Array:
        """Return the best constant prediction for `subset_y`, which is a subset of `cohort_y`."""
        return self.compute_null_prediction(subset_y)

    def compute_gains(self, y: Targets, predictions: Array) -> Array:
        """Return each row's reduction in loss relative to the null model, [rows].

        The mean gain of a constant prediction is never positive.
        """
        null_predictions = np.tile(self.compute_null_prediction(y), (len(y), 1))
        return self.compute_losses(y, null_predictions) - self.compute_losses(y, predictions)

    def compute_null_gains(self, y: Targets, predictions: Array) -> NullGains | None:
        """Compare one component's absolute predictions with the null model.

        Return None if the rows define no score.
        """
        null_predictions = np.tile(self.compute_null_prediction(y), (len(y), 1))
        null_score = float(self.compute_losses(y, null_predictions).mean())
        return NullGains(self.loss_metric, null_score, self.compute_gains(y, predictions))

    @property
    def intercept_tolerance(self) -> float:
        """The largest absolute calibration intercept of one component that is acceptable."""
        raise NotImplementedError

    @abstractmethod
    def compute_weighted_metrics(
        self, y: Targets, predictions: Array, weights: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Compute every metric under each row of `weights`, which is [resamples, rows].

        Return the metrics, and the denominators of those that are simple proportions. Both are
        keyed by metric name and have shape [resamples].
        """

    def compute_metrics(self, y: Targets, predictions: Array) -> dict[str, float]:
        """Return every unweighted metric that is defined on these rows."""
        metrics, _ = self.compute_weighted_metrics(y, predictions, np.ones((1, len(y))))
        return {
            name: float(scores[0]) for name, scores in metrics.items() if np.isfinite(scores[0])
        }

    def compute_confidence_metrics(
        self, y: Targets, predictions: Array, confidence: Array | None
    ) -> dict[str, float]:
        """Measure how well `predictions` and `confidence` separate correct rows from errors."""
        return {}

    @abstractmethod
    def compute_diagnostics(self, y: Targets, predictions: Array) -> dict[str, float]:
        """Return the metrics that have no confidence interval, such as the calibration slope."""

    def list_predicted_classes(self, predictions: Array) -> list[str]:
        """Return the classes of one component that are predicted for at least one row."""
        return []

    def get_prediction_warning(self, predictions: Array) -> str | None:
        """Return a warning about `predictions` that completes "The model ...", or None."""
        return None

    # Calibration and conformal prediction.

    def apply_calibration(self, predictions: Array, calibration: Mapping[str, float]) -> Array:
        """Return the calibrated `predictions`. This imports torch, so only training uses it."""
        return self.objective.apply_calibration(predictions, calibration)

    def apply_link(self, predictions: Array) -> Array:
        """Return one component's `predictions` on the scale of a linear model's outputs."""
        return predictions

    def invert_link(self, linear_outputs: Array) -> Array:
        """Invert `apply_link`."""
        return linear_outputs

    def average_predictions(self, member_predictions: Sequence[Array], weights: Array) -> Array:
        """Return the mean of several models' predictions under `weights` [models, components]."""
        column_weights = self.expand_component_weights(weights)
        return np.asarray(np.einsum("mrc,mc->rc", np.array(member_predictions), column_weights))

    def expand_component_weights(self, weights: Array) -> Array:
        """Expand `weights` [models, components] to [models, output_count]. Columns sum to 1."""
        output_counts = [component.outcome.output_count for component in self.components]
        column_weights = np.repeat(weights, output_counts, axis=1)
        return np.asarray(column_weights / column_weights.sum(0))

    @abstractmethod
    def compute_conformal_scores(self, y: Targets, predictions: Array) -> ConformalScores:
        """Return the error statistics of out-of-fold `predictions` that a bundle stores."""

    def split_conformal(self, conformal: ConformalScores) -> list[ConformalScores]:
        """Return the conformal scores of each component."""
        return [conformal]

    def join_conformal(self, component_scores: Sequence[ConformalScores]) -> ConformalScores:
        """Invert `split_conformal`."""
        (scores,) = component_scores
        return scores

    def compute_coverage(
        self, y: Targets, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> tuple[Array, dict[str, float]]:
        """Check whether each row's prediction set or interval contains its target.

        Return 1, 0 or NaN (undefined) for each row, and metrics of the sets' or intervals' size.
        """
        return np.full(len(y), np.nan), {}

    @abstractmethod
    def check_against_null_model(
        self, conformal: ConformalScores, patient_count: int | None, test_count: int = 1
    ) -> str | None:
        """Return why a model does not beat the null model out of fold, or None if it does.

        `test_count` is the number of tests that share the error rate.
        """

    # Scoring.

    def with_horizons(self, horizons: Sequence[float]) -> Self:
        """Return a copy whose output has a survival column for each of `horizons`."""
        if horizons:
            raise MocatError(f"A horizon is for survival, and this model is for the {self}.")
        return self

    @property
    @abstractmethod
    def output_columns(self) -> dict[str, type]:
        """The name and type of each output column between `sample` and `warnings`."""

    @property
    @abstractmethod
    def usage_notes(self) -> Sequence[str]:
        """Notes on interpreting the output, in Markdown. They contain no user-supplied text."""

    @abstractmethod
    def format_output_columns(
        self, predictions: Array, confidence: Array, conformal: ConformalScores, coverage: float
    ) -> list[list[Any]]:
        """Return the values of each of `output_columns`, as one list per column."""

    @abstractmethod
    def parse_output_columns(self, table: OutputTable) -> Array:
        """Return the predictions in the output `table`, with NaN for a row that has none."""

    @abstractmethod
    def summarise_batch(self, table: OutputTable) -> dict[str, float]:
        """Return counts and means of the output `table`, and no value of a single patient."""

    def select_explained_column(self, prediction: Array) -> int | None:
        """Return the index of the column of one row's `prediction` to explain.

        None requests the features that move the only column, in either direction.
        """
        return None

    def compute_evidence(self, predictions: Array, column: int) -> Array:
        """Return `column` of `predictions` on a scale where feature effects are differences."""
        return predictions[:, column].astype(float)


def count_label_cells(labels: Labels, default: int) -> int:
    """Return the number of cells in the first of `labels` that is not empty, or else `default`."""
    return next((label.count(LABEL_SEPARATOR) + 1 for label in labels if label), default)


def parse_numeric_labels(labels: Labels, cell_count: int) -> Array:
    """Parse `labels` into an array [rows, cell_count], with NaN for an empty label or cell."""
    cells = [label.split(LABEL_SEPARATOR) if label else [""] * cell_count for label in labels]
    parsed_rows = [[float(cell or "nan") for cell in row] for row in cells]
    return np.array(parsed_rows).reshape(-1, cell_count)


def divide_or_nan(numerator: Array, denominator: Array | NDArray[np.integer]) -> Array:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def round_significant(values: Array, digits: int = 7) -> list[float | None]:
    """Round `values` to `digits` significant digits. NaN becomes None, which is an empty cell."""
    return [float(f"{value:.{digits}g}") if value == value else None for value in values.tolist()]
