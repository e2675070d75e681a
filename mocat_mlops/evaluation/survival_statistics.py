"""Kaplan-Meier summaries, the log-rank test and the test of proportional hazards.

All allow delayed entry, and the tests are stratified as `y` is. Variances are multiplied by the
design effect of `groups`, so that repeated samples of a patient add no precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mocat_mlops.evaluation.comparison import ONE_SIDED_ERROR_RATE
from mocat_mlops.evaluation.intervals import NORMAL_QUANTILE, Estimate
from mocat_mlops.evaluation.patient_data import compute_design_effect
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.cox import RiskSets
from mocat_mlops.outcomes.survival.metrics import estimate_kaplan_meier

TOLERANCE = 1e-8


class ChiSquareTest(NamedTuple):
    statistic: float
    degrees_of_freedom: int

    @property
    def p(self) -> float:
        return float(stats.chi2.sf(self.statistic, self.degrees_of_freedom))


def compute_kaplan_meier_band(y: Targets, groups: Groups, times: Array) -> Array:
    """Return [3, times]: Kaplan-Meier survival and its log-log Greenwood 95% bounds."""
    event_times, event_counts = np.unique(y[y[:, 1] > 0, 0], return_counts=True)
    at_risk_counts = targets.count_at_risk(y, event_times)
    greenwood_terms = event_counts / (at_risk_counts * (at_risk_counts - event_counts).clip(1))
    variance = np.r_[0, greenwood_terms.cumsum()][np.searchsorted(event_times, times, "right")]
    margin = NORMAL_QUANTILE * np.sqrt(variance * compute_design_effect(groups))
    survival = estimate_kaplan_meier(y, times)
    exponent = np.exp(margin / -np.log(survival.clip(1e-12, 1 - 1e-12)))
    return np.array([survival, survival**exponent, survival ** (1 / exponent)])


def estimate_event_risk(y: Targets, groups: Groups, horizon: float) -> Estimate:
    """Return the Kaplan-Meier probability of an event by `horizon`, with its 95% interval.

    Greenwood's variance is 0 for a probability of 0 or 1, which takes an exact binomial interval.
    """
    risk, high, low = (1 - compute_kaplan_meier_band(y, groups, np.array([horizon]))[:, 0]).tolist()
    if 0 < risk < 1:
        return Estimate(risk, low, high)
    has_known_status = (y[:, 0] >= horizon) | (y[:, 1] > 0)
    margin = 1 - ONE_SIDED_ERROR_RATE ** (1 / max(len(set(groups[has_known_status])), 1))
    return Estimate(risk, max(risk - margin, 0), min(risk + margin, 1))


def is_followed_to(y: Targets, horizon: float) -> bool:
    """Return whether the Kaplan-Meier curve is defined at `horizon`: not yet ended, or at 0."""
    last_time = y[:, 0].max()
    return bool(last_time >= horizon or y[y[:, 0] == last_time, 1].all())


def estimate_time_quantiles(y: Targets, fractions: Sequence[float]) -> list[float]:
    """Return the times by which `fractions` have had the event, or NaN where it is not reached.

    Where the Kaplan-Meier curve is flat at a fraction, the result is the midpoint, as in R.
    """
    times = np.unique(y[:, 0])
    event_risks = 1 - estimate_kaplan_meier(y, times)
    starts = np.searchsorted(event_risks, np.array(fractions) - TOLERANCE)
    ends = np.searchsorted(event_risks, np.array(fractions) + TOLERANCE)
    midpoints = (np.r_[times, np.nan][starts] + np.r_[times, times[-1]][ends]) / 2
    return [float(time) for time in midpoints]


def estimate_follow_up_quantiles(y: Targets, fractions: Sequence[float]) -> list[float]:
    """Return quantiles of follow-up by reverse Kaplan-Meier (Schemper and Smith 1996)."""
    reversed_y = targets.build_targets(y[:, 0], 1 - y[:, 1], targets.get_entries(y))
    return estimate_time_quantiles(reversed_y, fractions)


def compute_log_rank_test(
    y: Targets, levels: NDArray[np.intp], groups: Groups
) -> ChiSquareTest | None:
    """Test whether the hazard differs between `levels`. Return None if no event compares two."""
    level_masks = levels == np.unique(levels)[:, None]
    excess_events = level_masks @ y[:, 1]
    covariance = np.zeros((len(level_masks), len(level_masks)))
    for rows in targets.iter_strata(y):
        stratum_y = y[rows]
        event_times, event_counts = np.unique(stratum_y[stratum_y[:, 1] > 0, 0], return_counts=True)
        at_risk_counts = np.array(
            [targets.count_at_risk(stratum_y[mask], event_times) for mask in level_masks[:, rows]]
        )
        totals = at_risk_counts.sum(0)
        fractions = at_risk_counts / totals
        excess_events = excess_events - fractions @ event_counts
        weighted_fractions = (
            fractions * event_counts * (totals - event_counts) / (totals - 1).clip(1)
        )
        covariance += np.diag(weighted_fractions.sum(1)) - weighted_fractions @ fractions.T
    return _compute_score_test(excess_events, covariance, groups)


def compute_proportional_hazards_tests(
    y: Targets,
    covariates: Array,
    coefficients: Array,
    groups: Groups,
    column_sets: Sequence[Sequence[int]],
) -> list[ChiSquareTest | None]:
    """Test whether the coefficients of each of `column_sets` change with time.

    This is the score test of R's `cox.zph`, with its Kaplan-Meier time scale (Grambsch and Therneau
    1994). `coefficients` are those of the Cox regression of `y` on `covariates`.
    """
    risk_sets = RiskSets(y)
    standardised = covariates / covariates.std(0)
    means, covariances = risk_sets.compute_event_moments(covariates @ coefficients, standardised)
    event_times = y[risk_sets.event_rows, 0]
    scaled_times = 1 - estimate_kaplan_meier(y, np.nextafter(event_times, -np.inf))
    scaled_times -= scaled_times.mean()
    scores = scaled_times @ (standardised[risk_sets.event_rows] - means)
    information, cross_information, time_information = (
        np.tensordot(scaled_times**power, covariances, 1) for power in range(3)
    )
    explained = cross_information @ np.linalg.pinv(information, hermitian=True) @ cross_information
    covariance = time_information - explained
    return [
        _compute_score_test(scores[list(columns)], covariance[np.ix_(columns, columns)], groups)
        for columns in column_sets
    ]


def _compute_score_test(scores: Array, covariance: Array, groups: Groups) -> ChiSquareTest | None:
    """Return the test, with the rank of `covariance` as its degrees of freedom; None if it is 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_informative = eigenvalues > 100 * TOLERANCE
    if not is_informative.any():
        return None
    statistic = ((scores @ eigenvectors)[is_informative] ** 2 / eigenvalues[is_informative]).sum()
    return ChiSquareTest(
        float(statistic) / compute_design_effect(groups), int(is_informative.sum())
    )
