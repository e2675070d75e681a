"""Metrics without a test set, by bootstrap bias correction (Tsamardinos et al. 2018).

Cross-validation is optimistic about the settings that it selected. Each bootstrap resample of the
patients therefore repeats every selection from the candidates' out-of-fold predictions: the
settings, the clinical model's weight, the calibration, the ensemble's weights, the best linear
model and the threshold. The result is scored on the out-of-bag patients. No model is refitted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.intervals import (
    Estimate,
    compute_boundary_interval,
    compute_wilson_interval,
    draw_bootstrap_weights,
)
from mocat_mlops.evaluation.subset_metrics import SubsetMetrics
from mocat_mlops.models.base import OutOfFold
from mocat_mlops.models.clinical_blend import ClinicalBlend
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.outcomes.base import Array, Outcome, OutcomeComponent, Targets, divide_or_nan
from mocat_mlops.settings import defaults
from mocat_mlops.training.calibration import fit_stacked_calibration
from mocat_mlops.training.linear_selection import find_lowest_loss_index
from mocat_mlops.training.mixture import Mixture
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData

MAX_RESAMPLES = 200
MIN_RESAMPLES = 40
RESAMPLED_ROW_BUDGET = 200_000  # summed over the resamples, as a large cohort needs fewer
# The loss is evaluated at a few calibration slopes, and interpolated at many.
EVALUATED_SLOPE_COUNT = 12
INTERPOLATED_SLOPE_COUNT = 200

RowIndices = NDArray[np.intp]


class _CandidateSelector:
    """Repeats one model's selection among its candidates, for each resample."""

    def __init__(
        self, model: TrainedModel, outcome: Outcome, y: Targets, draw_counts: Array
    ) -> None:
        self.outcome = outcome
        self.y = y
        self.model = model
        self.candidates = np.concatenate([trial.candidate_predictions for trial in model.trials])
        losses = np.array(
            [
                _compute_candidate_losses(component, y, self.candidates, draw_counts)
                for component in outcome.components
            ]
        )
        # A linear model selects a candidate for each outcome component separately.
        is_separate = isinstance(model.estimator, PathEstimator)
        self.components = outcome.components if is_separate else [OutcomeComponent(outcome)]
        self.losses = losses if is_separate else losses.sum(0, keepdims=True)

    def select_predictions(self, resample_index: int, in_bag: RowIndices) -> Array:
        """Return calibrated predictions for all rows, with every selection made on `in_bag`."""
        ranking = self.losses[:, :, resample_index].argsort(1, kind="stable")
        best_indices = ranking[:, : 1 + len(self.model.variants)]
        predictions = np.hstack(
            [
                self.candidates[indices][:, :, component.column_slice].mean(0)
                for indices, component in zip(best_indices, self.components, strict=True)
            ]
        )
        if (clinical_predictions := self.model.clinical_predictions) is not None:
            blend = ClinicalBlend.fit(
                self.outcome, self.y[in_bag], predictions[in_bag], clinical_predictions[in_bag]
            )
            predictions = blend.blend_predictions(predictions, clinical_predictions)
        return calibrate_in_bag(self.outcome, self.y, [predictions], in_bag)


def _compute_candidate_losses(
    component: OutcomeComponent, y: Targets, candidates: Array, draw_counts: Array
) -> Array:
    """Return the losses, of shape [candidates, resamples], at each resample's best slope.

    A calibration slope fitted to all rows would favour the candidates that suit out-of-bag rows.
    """
    has_label, observed_y = component.select_labelled_rows(y)
    outcome = component.outcome
    evaluated_slopes = np.geomspace(*outcome.objective.slope_range, EVALUATED_SLOPE_COUNT)
    interpolated_slopes = np.geomspace(*outcome.objective.slope_range, INTERPOLATED_SLOPE_COUNT)
    # A spline is linear in its values, so one matrix interpolates every loss curve.
    spline_basis = CubicSpline(evaluated_slopes, np.eye(EVALUATED_SLOPE_COUNT))(interpolated_slopes)
    row_weights = draw_counts[:, has_label].T / has_label.sum()
    candidate_losses = []
    for predictions in candidates[:, has_label, component.column_slice]:
        row_losses = []
        for slope in evaluated_slopes.tolist():
            calibration = outcome.objective.fit_calibration_with_slope(
                slope, observed_y, predictions
            )
            calibrated_predictions = outcome.apply_calibration(predictions, calibration)
            row_losses.append(outcome.compute_losses(observed_y, calibrated_predictions))
        candidate_losses.append((spline_basis @ (np.array(row_losses) @ row_weights)).min(0))
    return np.array(candidate_losses)


def calibrate_in_bag(
    outcome: Outcome, y: Targets, prediction_sets: Sequence[Array], in_bag: RowIndices
) -> Array:
    """Return the first of `prediction_sets`, calibrated on the `in_bag` rows of all of them."""
    results = [OutOfFold(predictions[in_bag]) for predictions in prediction_sets]
    calibration = fit_stacked_calibration(outcome, y[in_bag], results)
    return outcome.apply_calibration(prediction_sets[0], calibration)


def _combine_members(
    outcome: Outcome, y: Targets, member_predictions: Sequence[Array], in_bag: RowIndices
) -> Array:
    """Return an ensemble's predictions, with weights and calibration fitted to `in_bag`."""
    in_bag_predictions = [predictions[in_bag] for predictions in member_predictions]
    mixture = Mixture.fit(outcome, y[in_bag], in_bag_predictions, in_bag_predictions)
    return mixture(member_predictions)


def draw_resamples(data: TrainingData) -> Iterator[tuple[RowIndices, RowIndices]]:
    """Yield each usable resample's in-bag row indices, with repeats, and its out-of-bag ones."""
    resample_count = int(np.clip(RESAMPLED_ROW_BUDGET // len(data.y), MIN_RESAMPLES, MAX_RESAMPLES))
    required_strata = set(data.outcome.required_strata)
    strata = data.outcome.assign_strata(data.y)
    for draw_counts in draw_bootstrap_weights(data.groups, resample_count).astype(int):
        in_bag = np.repeat(np.arange(len(draw_counts)), draw_counts)
        out_of_bag = np.flatnonzero(draw_counts == 0)
        has_every_component = all(
            component.select_labelled_rows(data.y[in_bag])[0].sum() > 1
            for component in data.outcome.components
        )
        if len(out_of_bag) and has_every_component and required_strata <= set(strata[in_bag]):
            yield in_bag, out_of_bag


class OutOfBagAccumulator:
    """Accumulates one model's metrics and predictions on the out-of-bag rows of each resample."""

    def __init__(self, model: TrainedModel, data: TrainingData) -> None:
        self.model = model
        self.y = data.y
        self.groups = data.groups
        self.outcome = data.outcome
        self.is_registered = model.estimator.is_registered()
        self.resample_metrics = SubsetMetrics(self.outcome)
        self.conformal_metrics = defaultdict[str, list[float]](list)
        self.prediction_sums = np.zeros(model.validation.shape)
        self.out_of_bag_sets: list[RowIndices] = []
        self.has_conformal_output = np.zeros(len(self.y), bool)  # a prediction set or an interval

    def add_resample(self, predictions: Array, in_bag: RowIndices, out_of_bag: RowIndices) -> None:
        outcome = self.outcome.fit_thresholds(self.y[in_bag], predictions[in_bag])
        test_y = self.y[out_of_bag]
        test_predictions = predictions[out_of_bag]
        self.resample_metrics.add_subset(outcome, test_y, test_predictions)
        self.prediction_sums[out_of_bag] += test_predictions
        self.out_of_bag_sets.append(out_of_bag)
        if self.is_registered:
            unique_indices = np.unique(in_bag)
            conformal = outcome.compute_conformal_scores(
                self.y[unique_indices], predictions[unique_indices]
            )
            is_covered, metrics = outcome.compute_coverage(
                test_y, test_predictions, conformal, defaults.COVERAGE
            )
            is_defined = ~np.isnan(is_covered)
            if is_defined.any():
                metrics["coverage"] = float(is_covered[is_defined].mean())
                self.has_conformal_output[out_of_bag[is_defined]] = True
            for name, value in metrics.items():
                self.conformal_metrics[name].append(value)

    def compute_mean_predictions(self) -> Array:
        """Return each row's mean prediction over the resamples in which it is out of bag."""
        counts = np.bincount(np.concatenate(self.out_of_bag_sets), minlength=len(self.y))[:, None]
        return np.where(counts, divide_or_nan(self.prediction_sums, counts), self.model.validation)

    def _centre_resample_scores(
        self, predictions: Array, scores_on_subsets: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Return each metric's value in every resample, corrected for the size of the subset.

        From the same predictions, a third of the rows may give a different R² or F1 from all rows.
        """
        outcome = self.model.outcome
        full_scores = outcome.compute_metrics(self.y, predictions)
        resample_scores = self.resample_metrics.compute_scores()
        values_by_metric: dict[str, Array] = {}
        for name, full_score in full_scores.items():
            if np.isfinite(scores_on_subsets[name]).any():
                metric = outcome.metrics[name]
                values = resample_scores[name] + full_score - np.nanmean(scores_on_subsets[name])
                values_by_metric[name] = values.clip(metric.low, metric.high)
        return values_by_metric

    def build_assessment(
        self, predictions: Array, scores_on_subsets: Mapping[str, Array]
    ) -> Assessment:
        """Assess the mean `predictions`, given their scores on each of `out_of_bag_sets`."""
        outcome = self.model.outcome
        values_by_metric = self._centre_resample_scores(predictions, scores_on_subsets)
        estimates = {}
        for name, values in values_by_metric.items():
            if not np.isfinite(values).any():
                continue
            mean = float(np.nanmean(values))
            low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
            estimates[name] = Estimate(mean, min(low, mean), max(high, mean))
            if high - low <= 1e-9 * abs(high):
                estimates[name] = compute_boundary_interval(
                    low, name, outcome, self.y, predictions, self.groups
                )
        metrics = {name: float(np.mean(values)) for name, values in self.conformal_metrics.items()}
        if "coverage" in metrics:
            patient_count = len(set(self.groups[self.has_conformal_output]))
            estimates["coverage"] = compute_wilson_interval(metrics.pop("coverage"), patient_count)
        metrics |= outcome.compute_diagnostics(self.y, predictions)
        # Each resample recalibrates, so the mean predictions are not on the model's scale.
        outcome = outcome.refit_risk_groups(self.y, predictions)
        return Assessment(outcome, predictions, estimates, metrics, values_by_metric)


def build_assessments(accumulators: Sequence[OutOfBagAccumulator]) -> list[Assessment]:
    """Return the assessment of each of `accumulators`, which share their resamples."""
    evaluations = [
        (accumulator, accumulator.compute_mean_predictions(), SubsetMetrics(accumulator.outcome))
        for accumulator in accumulators
    ]
    # The subsets are the outer loop, so that the models share each one's cached risk sets.
    for rows in accumulators[0].out_of_bag_sets:
        for accumulator, predictions, metrics in evaluations:
            metrics.add_subset(accumulator.model.outcome, accumulator.y[rows], predictions[rows])
    return [
        accumulator.build_assessment(predictions, metrics.compute_scores())
        for accumulator, predictions, metrics in evaluations
    ]


def estimate_bias_corrected_metrics(
    models: Sequence[TrainedModel], data: TrainingData
) -> list[Assessment]:
    """Return a bias-corrected assessment of each of `models`.

    A row's prediction is its mean over the resamples in which it is out of bag.
    """
    outcome = data.outcome
    y = data.y
    splits = list(draw_resamples(data))
    draw_counts = np.array([np.bincount(in_bag, minlength=len(y)) for in_bag, _ in splits], float)
    selectors = {
        model.estimator.name: _CandidateSelector(model, outcome, y, draw_counts)
        for model in models
        if not model.members
    }
    accumulators = [OutOfBagAccumulator(model, data) for model in models]
    for resample_index, (in_bag, out_of_bag) in enumerate(splits):
        data.cancel.raise_if_cancelled()
        predictions_by_name = {
            name: selector.select_predictions(resample_index, in_bag)
            for name, selector in selectors.items()
        }
        for model, accumulator in zip(models, accumulators, strict=True):
            if model.alternatives:
                alternatives = [
                    predictions_by_name[other.estimator.name] for other in model.alternatives
                ]
                in_bag_predictions = [predictions[in_bag] for predictions in alternatives]
                best_index = find_lowest_loss_index(outcome, y[in_bag], in_bag_predictions)
                predictions = alternatives[best_index]
            elif model.members:
                member_predictions = [
                    predictions_by_name[member.estimator.name] for member in model.members
                ]
                predictions = _combine_members(outcome, y, member_predictions, in_bag)
            else:
                predictions = predictions_by_name[model.estimator.name]
            accumulator.add_resample(predictions, in_bag, out_of_bag)
    return build_assessments(accumulators)
