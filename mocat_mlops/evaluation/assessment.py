"""A model's metrics on labelled rows, computed identically in training and in evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mocat_mlops.evaluation.intervals import (
    Estimate,
    bootstrap_metrics,
    compute_wilson_interval,
    draw_bootstrap_weights,
    estimate_metrics,
    flatten_estimates,
)
from mocat_mlops.outcomes.base import Array, ConformalScores, Groups, Outcome, Targets
from mocat_mlops.outcomes.survival.outcome import Survival

RESAMPLE_COUNT = 400  # for `assess_predictions`


@dataclass(frozen=True)
class Assessment:
    """One model's predictions and metrics on a set of labelled rows."""

    outcome: Outcome  # as fitted by this model
    predictions: Array
    estimates: Mapping[str, Estimate]
    diagnostics: Mapping[str, float]  # the metrics that have no interval
    resampled: Mapping[str, Array]  # each metric, on resamples that all models of the rows share

    def compute_difference(self, other: Assessment, metric: str) -> Estimate | None:
        """Return `metric` minus that of `other` on the same rows, with its paired 95% interval.

        Return None if either assessment lacks `metric`.
        """
        if metric not in self.estimates or metric not in other.estimates:
            return None
        low, high = np.nanpercentile(self.resampled[metric] - other.resampled[metric], [2.5, 97.5])
        difference = self.estimates[metric].value - other.estimates[metric].value
        return Estimate(difference, min(float(low), difference), max(float(high), difference))

    def flatten_metrics(self, prefix: str) -> dict[str, float]:
        """Return the estimates, their bounds and the diagnostics, with keys `<prefix>_<name>`."""
        prefixed_diagnostics = {
            f"{prefix}_{name}": score for name, score in self.diagnostics.items()
        }
        return flatten_estimates(self.estimates, f"{prefix}_") | prefixed_diagnostics


def align_horizons(outcomes: Sequence[Outcome], y: Targets | None = None) -> list[Outcome]:
    """Return the `outcomes` of compared models with a common time unit and horizon.

    The unit is the first model's. The horizon is the shortest, because a Brier score depends on
    the time that it covers. If `y` is given, it is also one that those rows support.
    """
    matches = (outcome.find_component(Survival) for outcome in outcomes)
    survivals = [survival for _, survival in filter(None, matches)]
    if not survivals:
        return list(outcomes)
    time_unit = survivals[0].resolved_time_unit
    horizon = min(survival.with_time_unit(time_unit).horizon for survival in survivals)
    if y is not None:
        survival_component = outcomes[0].components[-1]  # Survival is the last component.
        _, observed_y = survival_component.select_labelled_rows(y)
        horizon = replace(survivals[0], horizon=horizon).with_supported_horizon(observed_y).horizon

    def set_horizon(outcome: Outcome) -> Outcome:
        component_outcomes = [component.outcome for component in outcome.components]
        for component, survival in outcome.find_components(Survival):
            index = outcome.components.index(component)
            component_outcomes[index] = replace(survival.with_time_unit(time_unit), horizon=horizon)
        return outcome.replace_components(component_outcomes)

    return [set_horizon(outcome) for outcome in outcomes]


def assess_model(
    outcome: Outcome,
    y: Targets,
    predictions: Array,
    groups: Groups,
    conformal: ConformalScores,
    coverage: float,
) -> Assessment:
    """Return the metrics with bootstrap intervals, the diagnostics and the observed coverage.

    `conformal` is empty for a model without prediction sets or intervals.
    """
    resampled = bootstrap_metrics(outcome, y, predictions, groups)
    metrics = estimate_metrics(outcome, y, predictions, groups, resampled)
    diagnostics = outcome.compute_diagnostics(y, predictions)
    if conformal:
        is_covered, size_metrics = outcome.compute_coverage(y, predictions, conformal, coverage)
        is_defined = ~np.isnan(is_covered)
        if is_defined.any():
            # The sample size is the group count, because a group's samples may be correlated.
            group_count = len(set(groups[is_defined]))
            metrics["coverage"] = compute_wilson_interval(
                float(is_covered[is_defined].mean()), group_count
            )
        diagnostics |= size_metrics
    return Assessment(outcome, predictions, metrics, diagnostics, resampled)


def assess_predictions(
    outcome: Outcome,
    y: Targets,
    predictions: Array,
    groups: Groups,
    resample_count: int = RESAMPLE_COUNT,
) -> Assessment:
    """Return the metrics with intervals from `resample_count` resamples, without diagnostics."""
    resampled, _ = outcome.compute_weighted_metrics(
        y, predictions, draw_bootstrap_weights(groups, resample_count)
    )
    metrics = estimate_metrics(outcome, y, predictions, groups, resampled)
    return Assessment(outcome, predictions, metrics, {}, resampled)
