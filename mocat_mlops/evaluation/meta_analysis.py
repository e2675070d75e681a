"""Random-effects meta-analysis of one estimate from each of several cohorts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from mocat_mlops.evaluation.intervals import NORMAL_QUANTILE, Estimate
from mocat_mlops.outcomes.base import Array

MIN_POOLED_COHORTS = 2
MIN_HARTUNG_KNAPP_COHORTS = 3
# A proportion is clipped to this distance from 0 and 1, where its logit is infinite.
PROPORTION_MARGIN = 1e-3
# Multiples of the estimates' total variance, among which the REML maximum is bracketed.
VARIANCE_GRID = np.r_[0, np.geomspace(1e-8, 100, 200)]


class RandomEffects(NamedTuple):
    """A pooled estimate with its 95% interval, and the heterogeneity between the cohorts."""

    estimate: Estimate
    prediction_interval: tuple[float, float]  # 95%, for the true value in another cohort
    tau_squared: float  # the between-cohort variance, on the scale of the pooling
    i_squared: float  # the fraction of the variance that is between cohorts
    heterogeneity_p: float  # of Cochran's Q
    weights: Sequence[float]  # by cohort; they sum to 1


def fit_random_effects(values: Array, variances: Array) -> RandomEffects:
    """Pool at least two `values` with positive sampling `variances`, by REML.

    The interval is Hartung and Knapp's if there are three or more values and tau squared is above
    0. Otherwise it is Wald's: Hartung and Knapp's is uninformative for two values, and can be too
    narrow without heterogeneity. The prediction interval uses Student's t with k - 1 degrees of
    freedom.
    """
    degrees_of_freedom = len(values) - 1
    tau_squared = _estimate_tau_squared(values, variances)
    weights = 1 / (variances + tau_squared)
    mean = float(np.average(values, weights=weights))
    mean_variance = 1 / weights.sum()
    t_quantile = stats.t.ppf(0.975, degrees_of_freedom)
    quantile = NORMAL_QUANTILE
    if tau_squared > 0 and len(values) >= MIN_HARTUNG_KNAPP_COHORTS:
        mean_variance *= _compute_cochran_q(values, weights) / degrees_of_freedom
        quantile = t_quantile
    margin = float(quantile * np.sqrt(mean_variance))
    prediction_margin = float(t_quantile * np.sqrt(mean_variance + tau_squared))

    precisions = 1 / variances
    effective_precision = precisions.sum() - (precisions**2).sum() / precisions.sum()
    typical_variance = degrees_of_freedom / effective_precision
    cochran_q = _compute_cochran_q(values, precisions)
    return RandomEffects(
        Estimate(mean, mean - margin, mean + margin),
        (mean - prediction_margin, mean + prediction_margin),
        tau_squared,
        i_squared=float(tau_squared / (tau_squared + typical_variance)),
        heterogeneity_p=float(stats.chi2.sf(cochran_q, degrees_of_freedom)),
        weights=(weights / weights.sum()).tolist(),
    )


def pool_estimates(estimates: Sequence[Estimate]) -> RandomEffects:
    """Pool `estimates` on their own scale, with standard errors from their 95% intervals."""
    values, lows, highs = np.array(estimates).T
    standard_errors = (highs - lows) / (2 * NORMAL_QUANTILE)
    return fit_random_effects(values, _compute_variances(standard_errors))


def pool_proportions(estimates: Sequence[Estimate]) -> RandomEffects:
    """Pool `estimates` of a metric from 0 to 1, such as AUC, on the logit scale."""
    clipped = np.clip(estimates, PROPORTION_MARGIN, 1 - PROPORTION_MARGIN)
    values, lows, highs = special.logit(clipped).T
    lower_margins = values - lows
    upper_margins = highs - values
    # A clipped bound understates its margin, so the opposite bound's is used.
    margins = np.select(
        [clipped[:, 2] == 1 - PROPORTION_MARGIN, clipped[:, 1] == PROPORTION_MARGIN],
        [lower_margins, upper_margins],
        (lower_margins + upper_margins) / 2,
    )
    pooled = fit_random_effects(values, _compute_variances(margins / NORMAL_QUANTILE))
    low, high = special.expit(pooled.prediction_interval).tolist()
    estimate = Estimate(*special.expit(pooled.estimate).tolist())
    return pooled._replace(estimate=estimate, prediction_interval=(low, high))


def _compute_variances(standard_errors: Array) -> Array:
    """Return the squares, with the least positive one in place of 0, whose weight is infinite."""
    variances = standard_errors**2
    return variances.clip(min(variances[variances > 0], default=np.finfo(float).eps))


def _compute_cochran_q(values: Array, weights: Array) -> float:
    return float(weights @ (values - np.average(values, weights=weights)) ** 2)


def _estimate_tau_squared(values: Array, variances: Array) -> float:
    """Return the between-cohort variance that maximises the restricted likelihood."""
    scale = values.var() + variances.mean()

    def compute_deviance(multiple: float) -> float:
        weights = 1 / (variances + multiple * scale)
        log_determinant = np.log(weights.sum()) - np.log(weights).sum()
        return float(log_determinant + _compute_cochran_q(values, weights))

    # The likelihood may have a second mode at 0, so a grid precedes the local search.
    best_index = int(np.argmin([compute_deviance(multiple) for multiple in VARIANCE_GRID]))
    if best_index == 0:
        return 0.0
    bracket = VARIANCE_GRID[best_index - 1 : best_index + 2]
    result = optimize.minimize_scalar(
        compute_deviance, bounds=(bracket[0], bracket[-1]), options={"xatol": 1e-10}
    )
    return float(result.x * scale)
