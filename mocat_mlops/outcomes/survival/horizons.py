"""The metrics of survival predictions at chosen times, and the default times."""

import math
from collections.abc import Sequence

import numpy as np

from mocat_mlops.outcomes.base import Array, Metric, Targets, divide_or_nan
from mocat_mlops.outcomes.survival import concordance, metrics, targets
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT

DEFAULT_YEARS = (1, 3, 5)
HORIZON_METRICS = {
    "auc": Metric("AUC"),
    "brier": Metric("Brier score", lower_is_better=True),
    "null_brier": Metric("null model's Brier score", lower_is_better=True),
    "scaled_brier": Metric("scaled Brier score", -math.inf),
    "calibration_ratio": Metric("observed/expected risk", high=math.inf),
}


def format_metric_name(metric: str, horizon: float) -> str:
    """Return the name of `metric`, a key of `HORIZON_METRICS`, at `horizon`: `auc_at_365`."""
    return f"{metric}_at_{np.format_float_positional(horizon, 6, fractional=False, trim='-')}"


def describe_metrics(horizons: Sequence[float], time_unit: str) -> dict[str, Metric]:
    """Return each of `HORIZON_METRICS` at each of `horizons`, by name."""
    described_metrics = {}
    for horizon in horizons:
        unit = time_unit.removesuffix("s") if horizon == 1 else time_unit
        for name, metric in HORIZON_METRICS.items():
            title = f"{metric.title} at {horizon:g} {unit}".rstrip()
            described_metrics[format_metric_name(name, horizon)] = metric._replace(title=title)
    return described_metrics


def list_default_horizons(time_unit: str) -> list[float]:
    """Return `DEFAULT_YEARS` as whole numbers of `time_unit`, or nothing if that is empty."""
    if not time_unit:
        return []
    units_per_year = DAYS_PER_UNIT["years"] / DAYS_PER_UNIT[time_unit]
    return [float(round(years * units_per_year)) for years in DEFAULT_YEARS]


def compute_horizon_metrics(
    y: Targets, risk: Array, survival: Array, horizons: Sequence[float], weights: Array
) -> dict[str, Array]:
    """Return the metrics of `describe_metrics` under each row of `weights` [resamples, rows].

    `survival` has each row's predicted probability of surviving to each of `horizons`.
    """
    horizon_weights = metrics.compute_horizon_weights(y, np.array(horizons))
    scores = {}
    for index, horizon in enumerate(horizons):
        row_weights = horizon_weights[:, index]
        status_weights = weights * row_weights
        is_case = y[:, 0] <= horizon
        predicted_risk = 1 - survival[:, index]
        observed_risk = _compute_weighted_mean(is_case * 1.0, status_weights)
        # Delayed entry selects patients by their risk, so the predictions then need weights too.
        population_weights = status_weights
        if not targets.has_delayed_entry(y):
            strata = targets.get_strata(y)
            population_weights = weights * (np.bincount(strata, row_weights)[strata] > 0)
        expected_risk = _compute_weighted_mean(predicted_risk, population_weights)
        brier = _compute_weighted_mean((is_case - predicted_risk) ** 2, status_weights)
        null_brier = observed_risk * (1 - observed_risk)
        values = (
            concordance.compute_auc(y, risk, status_weights, horizon),
            brier,
            null_brier,
            1 - divide_or_nan(brier, null_brier.round(12)),
            divide_or_nan(observed_risk, expected_risk),
        )
        for name, value in zip(HORIZON_METRICS, values, strict=True):
            scores[format_metric_name(name, horizon)] = value
    return scores


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    return divide_or_nan(weights @ values, weights.sum(1))
