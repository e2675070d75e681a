"""Survival in a model's risk groups: their medians, hazard ratios and log-rank test."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.evaluation.covariates import select_independent_columns
from mocat_mlops.evaluation.intervals import MIN_GROUP_COUNT
from mocat_mlops.evaluation.patient_data import is_reportable
from mocat_mlops.evaluation.regression_fits import Coefficient, encode_strata, fit_cox_regression
from mocat_mlops.evaluation.survival_statistics import (
    ChiSquareTest,
    compute_log_rank_test,
    estimate_time_quantiles,
)
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.outcome import RISK_GROUPS, Survival


class RiskGroup(NamedTuple):
    name: str
    sample_count: int
    event_count: int
    median_time: float | None  # NaN if it is not reached; None if the group is too small to report
    hazard_ratio: Coefficient | None  # against the first group


class RiskGroupComparison(NamedTuple):
    risk_groups: list[RiskGroup]  # those that have patients, in order of increasing risk
    log_rank: ChiSquareTest | None


def compare_risk_groups(
    outcome: Survival, y: Targets, predictions: Array, groups: Groups
) -> RiskGroupComparison:
    """Compare the risk groups that the cut points of `outcome` define."""
    levels = outcome.assign_risk_groups(predictions)
    hazard_ratios = [None, *_estimate_hazard_ratios(y, levels, groups)]
    risk_groups = []
    for level, hazard_ratio in zip(np.unique(levels), hazard_ratios, strict=True):
        level_y = y[levels == level]
        (median_time,) = estimate_time_quantiles(level_y, [0.5])
        risk_groups.append(
            RiskGroup(
                RISK_GROUPS[level],
                len(level_y),
                int(level_y[:, 1].sum()),
                median_time if is_reportable(groups[levels == level]) else None,
                hazard_ratio,
            )
        )
    return RiskGroupComparison(risk_groups, compute_log_rank_test(y, levels, groups))


def _estimate_hazard_ratios(
    y: Targets, levels: NDArray[np.intp], groups: Groups
) -> list[Coefficient | None]:
    """Return the hazard ratio of each level after the first, or None where it has no estimate."""
    indicators = encode_strata(levels)[:, 1:]
    strata = targets.get_strata(y)
    level_count = indicators.shape[1]
    is_identified = len(select_independent_columns(indicators, strata)) == level_count > 0
    if not (is_identified and y[:, 1].any() and len(set(groups)) >= MIN_GROUP_COUNT):
        return [None] * level_count
    fit = fit_cox_regression(y, indicators, strata, groups)
    return [fit.summarise_coefficient(index) for index in range(level_count)]
