"""Calibration slopes and intercepts on a cohort, and which of them are far from ideal."""

from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy import stats

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.intervals import Estimate, draw_bootstrap_weights
from mocat_mlops.outcomes.base import Groups, Outcome, OutcomeComponent, Targets

MAX_RESAMPLED_ROWS = 40_000  # over all resamples, so a large cohort has fewer resamples
MIN_RESAMPLE_COUNT = 40
MAX_RESAMPLE_COUNT = 200
MAX_SLOPE_RATIO = 1.5


class CalibrationParameter(StrEnum):
    SLOPE = "calibration_slope"
    INTERCEPT = "calibration_intercept"

    @property
    def ideal_value(self) -> float:
        return 1.0 if self is CalibrationParameter.SLOPE else 0.0


class Miscalibration(NamedTuple):
    parameter: CalibrationParameter
    estimate: Estimate

    @property
    def is_significant(self) -> bool:
        return not self.estimate.low <= self.parameter.ideal_value <= self.estimate.high


def bootstrap_diagnostics(
    y: Targets, groups: Groups, assessment: Assessment
) -> dict[str, Estimate]:
    """Return 95% intervals of the diagnostics that nearly every resample defines."""
    resample_count = int(
        np.clip(MAX_RESAMPLED_ROWS // len(y), MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT)
    )
    resampled_by_name = defaultdict(list)
    for row_counts in draw_bootstrap_weights(groups, resample_count).astype(int):
        row_indices = np.repeat(np.arange(len(y)), row_counts)
        diagnostics = assessment.outcome.compute_diagnostics(
            y[row_indices], assessment.predictions[row_indices]
        )
        for name, score in diagnostics.items():
            resampled_by_name[name].append(score)
    return {
        name: _compute_interval(assessment.diagnostics[name], resampled, resample_count)
        for name, resampled in resampled_by_name.items()
        if name in assessment.diagnostics and len(resampled) >= 0.975 * resample_count
    }


def _compute_interval(
    point_estimate: float, resampled: list[float], resample_count: int
) -> Estimate:
    """Use percentiles for a small cohort, whose estimates are skewed, and else Student's t.

    A large cohort has too few resamples for stable percentiles. Weibull's plotting positions have
    the nominal expected coverage, which linear interpolation lacks.
    """
    if resample_count == MAX_RESAMPLE_COUNT:
        return Estimate(
            point_estimate, *np.percentile(resampled, [2.5, 97.5], method="weibull").tolist()
        )
    margin = float(stats.t.ppf(0.975, len(resampled) - 1) * np.std(resampled, ddof=1))
    return Estimate(point_estimate, point_estimate - margin, point_estimate + margin)


def find_miscalibrations(
    y: Targets, groups: Groups, assessment: Assessment
) -> Mapping[str, list[Miscalibration]]:
    """Return the parameters that are outside their tolerance, by the suffix of each component."""
    outliers: list[tuple[OutcomeComponent, CalibrationParameter]] = []
    for component in assessment.outcome.components:
        for parameter in CalibrationParameter:
            point_estimate = assessment.diagnostics.get(parameter + component.suffix)
            if point_estimate is not None and not _is_within_tolerance(
                parameter, point_estimate, component.outcome
            ):
                outliers.append((component, parameter))
    estimates = bootstrap_diagnostics(y, groups, assessment) if outliers else {}
    miscalibrations = defaultdict(list)
    for component, parameter in outliers:
        if estimate := estimates.get(parameter + component.suffix):
            miscalibrations[component.suffix].append(Miscalibration(parameter, estimate))
    return miscalibrations


def _is_within_tolerance(
    parameter: CalibrationParameter, point_estimate: float, outcome: Outcome
) -> bool:
    if parameter is CalibrationParameter.SLOPE:
        return 1 / MAX_SLOPE_RATIO <= point_estimate <= MAX_SLOPE_RATIO
    return abs(point_estimate) <= outcome.intercept_tolerance
