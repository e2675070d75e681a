"""The regression outcome. `y` and the predictions are in the user's units."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.outcomes import base
from mocat_mlops.outcomes.base import (
    Array,
    ConformalScores,
    Groups,
    Labels,
    Metric,
    NullGains,
    OutputTable,
    Targets,
)
from mocat_mlops.outcomes.continuous import ContinuousOutcome
from mocat_mlops.outcomes.regression.scale import TargetScale
from mocat_mlops.outcomes.rounding import format_quantile, round_down, round_quantile
from mocat_mlops.stored_format import decode_record

MIN_TRAINING_PATIENTS = 10
TERTILE_NAMES = ("lowest third", "middle third", "highest third")
OUTLIER_THRESHOLD = 6  # in standard deviations from the centre
MAX_DEVIATION_RATIO = 20  # of a cohort's standard deviation to training's, or its reciprocal
MAX_MEAN_ERROR = 0.5  # in standard deviations of the training values
MIN_RELATIVE_DEVIATION = 1e-5  # relative to the mean; a float32 has seven digits


@dataclass(frozen=True)
class Regression(ContinuousOutcome):
    number: str  # the name of the label column
    scale: TargetScale = TargetScale()  # noqa: RUF009
    deviation: float = 1  # of the training values, in the user's units

    kind = "regression"
    loss_metric = "scaled_mse"
    linear_model_title = "Ridge regression"
    allows_multiple = True

    def __post_init__(self) -> None:
        scale: Any = self.scale
        if not isinstance(scale, TargetScale):  # The metadata stores a list.
            object.__setattr__(self, "scale", decode_record(TargetScale, scale))

    def __str__(self) -> str:
        return f"number {self.number}"

    @property
    def label_columns(self) -> Sequence[str]:
        return [self.number]

    def get_task_key(self) -> list[Any]:
        return [{self.kind: self.number.casefold()}]

    def fit_targets(self, y: Targets) -> Self:
        if not len(y):
            return self
        return replace(self, scale=TargetScale.from_values(y), deviation=float(y.std()) or 1.0)

    def encode_labels(self, labels: Labels) -> Targets:
        return base.parse_numeric_labels(labels, 1)[:, 0]

    def assign_strata(self, y: Targets) -> NDArray[np.str_]:
        return np.array(TERTILE_NAMES)[np.searchsorted(np.quantile(y, [1 / 3, 2 / 3]), y)]

    def summarise_targets(self, y: Targets, deidentify: bool = False) -> str:
        """Report quartiles and no extremes, because each extreme is one patient's value."""
        low, median, high = (
            format_quantile(y, fraction, deidentify) for fraction in (0.25, 0.5, 0.75)
        )
        qualifier = "about " if deidentify else ""
        return f"{self.number} with median {qualifier}{median} (quartiles {low} and {high})"

    def check_trainable(self, y: Targets, groups: Groups) -> None:
        patient_count = len(set(groups))
        if patient_count < MIN_TRAINING_PATIENTS:
            raise MocatError(
                f"Only {format_count(patient_count, 'training patient')} with a value of"
                f" '{self.number}': a model needs {MIN_TRAINING_PATIENTS}. Check the column, or"
                " leave it out of `numeric`."
            )
        if np.ptp(y) == 0:
            raise MocatError(
                f"'{self.number}' is constant: every training sample has {y[0]:g}, so there is"
                " nothing to predict. Check the column, or leave it out of `numeric`."
            )
        if y.std() < MIN_RELATIVE_DEVIATION * abs(y.mean()):
            raise MocatError(
                f"The values of '{self.number}' differ only past their fifth digit, and a model"
                f" keeps seven. Subtract a constant such as {y.mean():.6g} from them all."
            )

    def check_testable(self, y: Targets) -> None:
        # The standard deviation of a small or skewed sample is too noisy to compare.
        is_comparable = len(y) >= MIN_TRAINING_PATIENTS and np.ptp(y) > 0 and not self.scale.sign
        deviation_ratio = y.std() / self.deviation if is_comparable else 1
        median_shift = abs(np.median(self.scale.to_scores(y)))
        if (
            median_shift > OUTLIER_THRESHOLD - 1
            or not 1 / MAX_DEVIATION_RATIO < deviation_ratio < MAX_DEVIATION_RATIO
        ):
            raise MocatError(
                f"The values of '{self.number}' (median {np.median(y):.4g}) are far from those that"
                " the model was trained on. Give them in the same units."
            )

    def compute_null_gains(self, y: Targets, predictions: Array) -> NullGains:
        null_score = float(self.scale.to_bounded_scores(y).var())
        return NullGains(self.loss_metric, null_score, self.compute_gains(y, predictions))

    @property
    def intercept_tolerance(self) -> float:
        return MAX_MEAN_ERROR * self.deviation

    def get_label_warnings(self, y: Targets) -> list[str]:
        if len(set(y)) == 2:
            return [f"'{self.number}' has two values. If they are classes, name it as `column`."]
        scores = self.scale.to_scores(y)
        upper, lower = np.quantile(scores, [0.84, 0.16])
        robust_deviation = (upper - lower) / 2
        if not robust_deviation:
            return []
        outliers = y[abs(scores - np.median(scores)) > OUTLIER_THRESHOLD * robust_deviation]
        if not outliers.size:
            return []
        return [
            f"'{self.number}' has {format_count(len(outliers), 'value')} far from the rest,"
            f" such as {outliers[0]:g}. If that is a code for missing, list it under `missing`."
        ]

    @property
    def prediction_names(self) -> Sequence[str]:
        return [self.number]

    @property
    def output_scales(self) -> Array:
        return np.array([self.deviation])

    @property
    def metrics(self) -> Mapping[str, Metric]:
        error_titles = {"rmse": "RMSE", "mae": "MAE", "scaled_mse": "scaled MSE"}
        return {
            "r2": Metric("R²", low=-math.inf),
            **{
                name: Metric(title, 0, math.inf, lower_is_better=True)
                for name, title in error_titles.items()
            },
        }

    @property
    def headline_metrics(self) -> Sequence[Sequence[str]]:
        return [("r2", "rmse", "mae")]

    @property
    def chance_level(self) -> tuple[str, float]:
        return "r2", 0.0

    def _compute_residuals(self, y: Targets, predictions: Array) -> Array:
        return self.scale.to_bounded_scores(y) - self.scale.to_bounded_scores(predictions[:, 0])

    def compute_losses(self, y: Targets, predictions: Array) -> Array:
        return self._compute_residuals(y, predictions) ** 2

    def compute_null_prediction(self, y: Targets) -> Array:
        return np.array([y.mean()])

    def compute_gains(self, y: Targets, predictions: Array) -> Array:
        """Return each row's gain over the best constant on the model's scale.

        On a log scale that constant is not the mean, which a model must predict. The model's mean
        error is therefore discounted by up to the mean error of predicting the mean.
        """
        scores = self.scale.to_bounded_scores(y)
        errors = self._compute_residuals(y, predictions)
        null_bias = float(self._compute_residuals(y, self.compute_null_prediction(y)[None]).mean())
        allowed_bias = np.clip(errors.mean(), min(null_bias, 0), max(null_bias, 0))
        return np.asarray((scores - scores.mean()) ** 2 - (errors - allowed_bias) ** 2).round(12)

    def compute_weighted_metrics(
        self, y: Targets, predictions: Array, weights: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        errors = y - predictions[:, 0]
        centred = y - y.mean()
        terms = np.stack(
            [errors**2, abs(errors), self.compute_losses(y, predictions), centred, centred**2]
        )
        mse, mae, scaled_mse, mean, mean_square = base.divide_or_nan(
            terms @ weights.T, weights.sum(1)
        )
        variance = np.where(mean_square - mean**2 > 1e-12 * mean_square, mean_square - mean**2, 0)
        r2 = 1 - base.divide_or_nan(mse, variance)
        return {"r2": r2, "rmse": np.sqrt(mse), "mae": mae, "scaled_mse": scaled_mse}, {}

    def compute_diagnostics(self, y: Targets, predictions: Array) -> dict[str, float]:
        predicted = predictions[:, 0].astype(float)
        if np.ptp(predicted) < 1e-6 * self.deviation:
            return {}
        centred = predicted - predicted.mean()
        slope = float(centred @ y / (centred @ centred))
        return {"calibration_slope": slope, "calibration_intercept": float(np.mean(y - predicted))}

    def compute_conformal_scores(self, y: Targets, predictions: Array) -> ConformalScores:
        """Add the residuals' median, and their sorted distances from it.

        The distances are rounded up to two significant digits, which cannot reduce the coverage.
        """
        residuals = self._compute_residuals(y, predictions)
        median_residual = round_quantile(residuals, 0.5)
        distances = np.sort(abs(round_down(-abs(residuals - median_residual)))).tolist()
        return [*super().compute_conformal_scores(y, predictions), [median_residual], distances]

    def _compute_intervals(
        self, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> Array:
        """Return the bounds [2, rows], or NaN if there are too few residuals for `coverage`."""
        _, (median_residual,), distances = conformal
        rank = math.ceil((len(distances) + 1) * coverage - 1e-9)
        margin = distances[rank - 1] if rank <= len(distances) else np.nan
        scores = self.scale.to_scores(predictions[:, 0])
        offsets = np.array([[min(median_residual - margin, 0)], [max(median_residual + margin, 0)]])
        return self.scale.to_original_units(scores + offsets, capped=False)

    def compute_coverage(
        self, y: Targets, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> tuple[Array, dict[str, float]]:
        low, high = self._compute_intervals(predictions, conformal, coverage)
        if np.isnan(low).any():
            return low, {}
        return ((low <= y) & (y <= high)) * 1.0, {"interval_width": float(np.mean(high - low))}

    @property
    def output_columns(self) -> dict[str, type]:
        return {f"{prefix}_{self.number}": float for prefix in ("predicted", "low", "high")}

    @property
    def usage_notes(self) -> Sequence[str]:
        return ["A number is predicted as a mean, in the units of training, with an interval."]

    def format_output_columns(
        self, predictions: Array, confidence: Array, conformal: ConformalScores, coverage: float
    ) -> list[list[Any]]:
        low, high = self._compute_intervals(predictions, conformal, coverage)
        if np.isnan(low).all() and len(low):
            residual_count = len(conformal[2])
            max_coverage = math.floor(1000 * residual_count / (residual_count + 1)) / 1000
            raise MocatError(
                f"The {residual_count} training values of '{self.number}' support a coverage of at"
                f" most {max_coverage}. Ask for less."
            )
        return [base.round_significant(column) for column in (predictions[:, 0], low, high)]

    def parse_output_columns(self, table: OutputTable) -> Array:
        return np.array(table[f"predicted_{self.number}"], float)[:, None]

    def summarise_batch(self, table: OutputTable) -> dict[str, float]:
        predictions = self.parse_output_columns(table)
        present = predictions[~np.isnan(predictions)]
        batch_metrics: dict[str, float] = {
            "rows_without_prediction": len(predictions) - len(present)
        }
        if len(present) > 1:  # The mean of one row would disclose that patient's prediction.
            batch_metrics[f"mean_predicted.{self.number}"] = float(present.mean())
        return batch_metrics
