"""Conversion of a cohort's outcome values to the units of a model."""

import logging
import math
from collections.abc import Collection

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Outcome, Targets
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import HORIZON_AT_RISK_FRACTION, Survival
from mocat_mlops.outcomes.survival.targets import scale_times
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT

log = logging.getLogger(__name__)

MIN_CHECKED_SAMPLES = 10
# A follow-up ratio of this size indicates another unit without further evidence.
MAX_FOLLOW_UP_RATIO = 10
# Another unit rescales the event rate by 4.35 at least (weeks and months), and the follow-up in the
# opposite direction. A shorter study changes only the follow-up. The less the follow-up differs,
# the more the event rate must: each entry is a follow-up ratio and an event-rate ratio.
SUSPECT_RATIOS = (3.0, 2.5)
# These also apply unless both units are known, because a longer study can mask a larger unit.
UNKNOWN_UNIT_SUSPECT_RATIOS = (1.25, 3.0)
TIME_SCALE_FINDING = "time_scale"

SUSPECT_VALUE_RATIO = 4.0  # of a number's values to the training values, or its reciprocal
SUSPECT_SPREAD_RATIO = 2.5
SCALE_FACTORS = np.geomspace(1e-4, 1e4, 401)  # the candidates for a number's change of unit
MAX_QUANTILE_COUNT = 200
MIN_DEVIANCE_DROP = 10.83  # the 99.9% point of chi-squared with one degree of freedom


def convert_to_model_units(
    y: Targets, cohort_outcome: Outcome, model_outcome: Outcome, accepted: Collection[str] = ()
) -> Targets:
    """Return `y`, which `model_outcome` encoded, with its times in the model's unit.

    Raise MocatError if the times or numbers are on an implausible scale for the model, unless
    `accepted`, which is the manifest's `accept`, names that finding.
    """
    for component, regression in model_outcome.find_components(Regression):
        row_mask, observed_y = component.select_labelled_rows(y)
        if row_mask.any():
            _check_value_scale(observed_y, regression, accepted)
    converted = y.copy()
    for component, survival in model_outcome.find_components(Survival):
        row_mask, observed_y = component.select_labelled_rows(y)
        if row_mask.any():
            cohort_survival = get_survival_component(cohort_outcome) or survival
            observed_y = _convert_times(observed_y, cohort_survival, survival, accepted)
            converted[row_mask, component.target_index or slice(None)] = observed_y
    return converted


def get_survival_component(outcome: Outcome) -> Survival | None:
    match = outcome.find_component(Survival)
    return match[1] if match else None


def has_different_time_scales(first: Outcome, second: Outcome) -> bool:
    """Return whether two models' survival times have different units, declared or inferred."""
    first_survival = get_survival_component(first)
    second_survival = get_survival_component(second)
    if not (first_survival and second_survival):
        return False
    units = {first_survival.resolved_time_unit, second_survival.resolved_time_unit}
    if len(units - {""}) > 1:
        return True
    if first_survival.time_unit and second_survival.time_unit:
        return False
    shorter, longer = sorted(
        (first_survival, second_survival), key=lambda survival: survival.horizon
    )
    shorter_hazard, longer_hazard = (
        float(np.interp(shorter.horizon, survival.times, survival.hazards))
        for survival in (shorter, longer)
    )
    return any(
        longer.horizon > follow_up_ratio * shorter.horizon
        and shorter_hazard > event_ratio * longer_hazard
        for follow_up_ratio, event_ratio in _get_suspect_ratios(first_survival, second_survival)
    )


def find_rescaled_numbers(first: Outcome, second: Outcome) -> list[str]:
    """Return the numeric outcomes of two models whose training values differ as by a unit."""
    first_numbers, second_numbers = (
        {number.number.casefold(): number for _, number in outcome.find_components(Regression)}
        for outcome in (first, second)
    )
    return [
        number.number
        for key, number in first_numbers.items()
        if key in second_numbers and _has_different_scale(number, second_numbers[key])
    ]


def _has_different_scale(first: Regression, second: Regression) -> bool:
    """Return whether both the magnitude and the spread differ, as they do after a unit change."""
    quantiles = (
        number.scale.to_original_units(np.array([-1.0, 0.0, 1.0]), capped=False)
        for number in (first, second)
    )
    smaller, larger = sorted(quantiles, key=lambda values: float(abs(values).mean()))
    return bool(
        abs(larger).mean() > SUSPECT_VALUE_RATIO * abs(smaller).mean()
        and np.ptp(larger) > SUSPECT_SPREAD_RATIO * np.ptp(smaller)
    )


def _check_value_scale(y: Targets, model: Regression, accepted: Collection[str]) -> None:
    finding_name = f"value_scale:{model.number}"
    if finding_name in accepted:
        return
    try:
        model.check_testable(y)
    except MocatError as error:
        raise MocatError(f"{error.args[0]} {format_accept_hint(finding_name)}") from error
    factor = _estimate_scale_factor(y, model)
    if not 1 / SUSPECT_VALUE_RATIO < factor < SUSPECT_VALUE_RATIO:
        raise MocatError(
            f"The values of '{model.number}' are about {factor:.3g} times those that the model was"
            f" trained on. Give them in the same units. {format_accept_hint(finding_name)}"
        )


def _estimate_scale_factor(y: Targets, model: Regression) -> float:
    """Return the factor by which `y` is a multiple of the training values, or 1 if none is evident.

    On the model's scale the training values have mean 0 and variance 1, whatever their shape. The
    factor minimises the Gaussian deviance of the rescaled `y` from those moments.
    """
    if np.count_nonzero(y) < MIN_CHECKED_SAMPLES or not np.ptp(y):  # Zero has no unit.
        return 1.0
    quantile_count = min(len(y), MAX_QUANTILE_COUNT)
    fractions = (np.arange(quantile_count) + 0.5) / quantile_count
    values = np.quantile(y, fractions, method="inverted_cdf")
    scores = model.scale.to_scores(values / np.r_[1, SCALE_FACTORS][:, None])
    variances = scores.var(axis=1).clip(1e-12)
    deviances = quantile_count * (scores.mean(axis=1) ** 2 + variances - 1 - np.log(variances))
    unscaled_deviance = deviances[0]
    best_index = int(deviances[1:].argmin())
    best_deviance = deviances[1 + best_index]
    # A factor that leaves most of the deviance does not explain the difference.
    is_evident = unscaled_deviance - best_deviance > max(MIN_DEVIANCE_DROP, best_deviance)
    return float(SCALE_FACTORS[best_index]) if is_evident else 1.0


def _get_suspect_ratios(first: Survival, second: Survival) -> list[tuple[float, float]]:
    if first.resolved_time_unit and second.resolved_time_unit:
        return [SUSPECT_RATIOS]
    return [SUSPECT_RATIOS, UNKNOWN_UNIT_SUSPECT_RATIOS]


def _convert_times(
    y: Targets, cohort: Survival, model: Survival, accepted: Collection[str]
) -> Targets:
    cohort_unit = cohort.resolved_time_unit
    model_unit = model.resolved_time_unit
    if cohort_unit and model_unit and cohort_unit != model_unit:
        log.info(
            "The times in '%s' are converted from %s to %s.", cohort.time, cohort_unit, model_unit
        )
        y = scale_times(y, DAYS_PER_UNIT[cohort_unit] / DAYS_PER_UNIT[model_unit])
    is_accepted = bool(cohort.time_unit and model_unit) or TIME_SCALE_FINDING in accepted
    if not is_accepted and _is_implausible_time_scale(y, cohort, model):
        raise MocatError(_format_time_scale_error(y, cohort, model))
    return y


def _get_follow_up(y: Targets) -> float:
    return float(np.quantile(y[:, 0], 1 - HORIZON_AT_RISK_FRACTION))


def _is_implausible_time_scale(y: Targets, cohort: Survival, model: Survival) -> bool:
    if len(y) < MIN_CHECKED_SAMPLES:
        return False
    follow_up_ratio = _get_follow_up(y) / model.horizon
    if not 1 / MAX_FOLLOW_UP_RATIO < follow_up_ratio < MAX_FOLLOW_UP_RATIO:
        return True
    observed_events, expected_events = model.count_observed_and_expected_events(
        y, np.zeros((len(y), 1))
    )
    if follow_up_ratio < 1:
        larger_count = observed_events
        smaller_count = expected_events
    else:
        larger_count = expected_events
        smaller_count = observed_events
    exceeds_poisson_noise = math.sqrt(larger_count) - math.sqrt(smaller_count) > 1
    return exceeds_poisson_noise and any(
        max(follow_up_ratio, 1 / follow_up_ratio) > min_follow_up_ratio
        and larger_count > min_event_ratio * smaller_count
        for min_follow_up_ratio, min_event_ratio in _get_suspect_ratios(cohort, model)
    )


def _format_time_scale_error(y: Targets, cohort: Survival, model: Survival) -> str:
    follow_up = _get_follow_up(y)
    model_unit = model.resolved_time_unit
    cause = (
        f"The times in '{cohort.time}' appear to be in another unit than the model's: a fifth of"
        f" these patients were followed for {follow_up:.4g}, and a fifth of the model's for"
        f" {model.horizon:g} {model_unit or f"('{model.time}')"}."
    )
    if not model_unit:
        return (
            f"{cause} The model has no time unit. Give the times in the same units; or add a line"
            " such as `time_unit: days` (or weeks, months, years) under `labels` in both manifests,"
            f" and train again. {format_accept_hint(TIME_SCALE_FINDING)}"
        )
    # `y` is already converted if the column's name states a unit.
    raw_follow_up = follow_up / DAYS_PER_UNIT[cohort.resolved_time_unit or model_unit]
    log_ratio = math.log(max(raw_follow_up, 1e-30) / model.horizon)
    likely_unit = min(
        DAYS_PER_UNIT, key=lambda unit: abs(log_ratio + math.log(DAYS_PER_UNIT[unit]))
    )
    if likely_unit == model_unit:
        return (
            f"{cause} Check the units of both cohorts. If both are in {model_unit}, write"
            f" `time_unit: {model_unit}` under `labels` in this cohort's manifest."
        )
    return (
        f"{cause} Give the times in the same units; or state their unit under `labels` in the"
        f" manifest, probably `time_unit: {likely_unit}`. If they are in {model_unit}, write"
        f" `time_unit: {model_unit}`."
    )
