"""95% confidence intervals for the sampling variation of patients."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mocat_mlops.outcomes.base import Array, Groups, Metric, Outcome, OutcomeComponent, Targets

BOOTSTRAP_RESAMPLE_COUNT = 2000
NORMAL_QUANTILE = float(stats.norm.ppf(0.975))
MIN_GROUP_COUNT = 10  # for a bootstrap interval to support a conclusion
MIN_RESAMPLED_GROUP_COUNT = 5  # for the percentiles of the resamples to be an interval at all


class Estimate(NamedTuple):
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float


def flatten_estimates(estimate_by_name: Mapping[str, Estimate], prefix: str) -> dict[str, float]:
    """Return each estimate as `<prefix><name>`, and its bounds with `_low` and `_high` appended."""
    return {
        f"{prefix}{name}{suffix}": number
        for name, estimate in estimate_by_name.items()
        for suffix, number in zip(("", "_low", "_high"), estimate, strict=True)
    }


def bootstrap_metrics(
    outcome: Outcome, y: Targets, predictions: Array, groups: Groups
) -> dict[str, Array]:
    """Return every metric on each resample of `groups`. Equal `groups` give equal resamples."""
    resampled, _ = outcome.compute_weighted_metrics(
        y, predictions, draw_bootstrap_weights(groups, BOOTSTRAP_RESAMPLE_COUNT)
    )
    return resampled


def estimate_metrics(
    outcome: Outcome, y: Targets, predictions: Array, groups: Groups, resampled: Mapping[str, Array]
) -> dict[str, Estimate]:
    """Return every metric with the percentile interval of `resampled`, from `bootstrap_metrics`.

    Resampling gives a rate of 0 or 1 no variance. A simple proportion therefore takes its Wilson
    interval or, if groups have several rows, the union of both intervals. Each group counts once
    in its denominator. Any other metric at a limit of its range takes `compute_boundary_interval`.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, denominators = outcome.compute_weighted_metrics(
        y, predictions, 1 / group_sizes[None, group_indices]
    )
    estimate_by_name = {}
    for name, score in outcome.compute_metrics(y, predictions).items():
        low, high = np.nanpercentile(resampled[name], [2.5, 97.5])
        if name in denominators:
            trial_count = max(round(denominators[name][0]), 1)
            _, wilson_low, wilson_high = compute_wilson_interval(score, trial_count)
            if len(group_sizes) == len(y):
                low = wilson_low
                high = wilson_high
            else:
                low = min(low, wilson_low)
                high = max(high, wilson_high)
        elif len(group_sizes) < MIN_RESAMPLED_GROUP_COUNT:
            low, high = _extend_to_metric_range(low, high, outcome.metrics[name])
        elif low == high:
            _, low, high = compute_boundary_interval(score, name, outcome, y, predictions, groups)
        estimate_by_name[name] = Estimate(score, float(low), float(high))
    return estimate_by_name


def _extend_to_metric_range(low: float, high: float, metric: Metric) -> tuple[float, float]:
    """Extend each bound to the limit of `metric` or, if infinite, by the width times t(1) / z."""
    margin = (high - low) * float(stats.t.ppf(0.975, 1)) / NORMAL_QUANTILE
    return (
        metric.low if np.isfinite(metric.low) else low - margin,
        metric.high if np.isfinite(metric.high) else high + margin,
    )


def compute_wilson_interval(proportion: float, trial_count: int) -> Estimate:
    """Return `proportion` with its 95% Wilson score interval."""
    interval = stats.binomtest(round(proportion * trial_count), trial_count).proportion_ci(
        method="wilson"
    )
    return Estimate(proportion, float(interval.low), float(interval.high))


def compute_boundary_interval(
    score: float, metric_name: str, outcome: Outcome, y: Targets, predictions: Array, groups: Groups
) -> Estimate:
    """Return the exact binomial interval of a `score` at a limit of its metric's finite range.

    The trials are the patients in a simple proportion's denominator, or else in the rarest stratum
    of the metric's component. Any other `score` gets an interval of zero width.
    """
    matching_components = (
        component
        for component in outcome.components
        if metric_name.removesuffix(component.suffix) in component.outcome.metrics
    )
    component = next(matching_components, OutcomeComponent(outcome))
    row_mask, observed_y = component.select_labelled_rows(y)
    metric = outcome.metrics[metric_name]
    strata = component.outcome.assign_strata(observed_y)
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, denominators = outcome.compute_weighted_metrics(
        y, predictions, 1 / group_sizes[None, group_indices]
    )
    min_stratum_size = min(len(set(groups[row_mask][strata == stratum])) for stratum in set(strata))
    trial_count = (
        max(float(denominators[metric_name][0]), 1)
        if metric_name in denominators
        else min_stratum_size
    )
    metric_range = metric.high - metric.low
    is_boundary = round(score, 9) in (metric.low, metric.high)
    margin = 0.0
    if is_boundary and np.isfinite(metric_range):
        margin = metric_range * (1 - 0.025 ** (1 / trial_count))
    return Estimate(score, max(score - margin, metric.low), min(score + margin, metric.high))


def draw_bootstrap_weights(groups: Groups, resample_count: int) -> Array:
    """Return each row's count in each bootstrap resample of `groups`, [resample_count, rows]."""
    group_names, group_indices = np.unique(groups, return_inverse=True)
    return _draw_group_counts(len(group_names), resample_count)[:, group_indices].astype(float)


@lru_cache(maxsize=2)  # Every model that is assessed on the same rows has the same resamples.
def _draw_group_counts(group_count: int, resample_count: int) -> NDArray[np.uint16]:
    probabilities = np.full(group_count, 1 / group_count)
    draw_counts = np.random.RandomState(0).multinomial(group_count, probabilities, resample_count)
    return draw_counts.astype(np.uint16)


def compute_mean_interval(values: Array, groups: Groups, level: float = 0.975) -> Estimate:
    """Return the mean of the group means of `values`, with one-sided t bounds at `level`."""
    _, group_indices = np.unique(groups, return_inverse=True)
    group_means = np.bincount(group_indices, values) / np.bincount(group_indices)
    mean = group_means.mean()
    margin = stats.t.ppf(level, len(group_means) - 1) * stats.sem(group_means)
    return Estimate(float(mean), float(mean - margin), float(mean + margin))
