"""Unpenalised Cox, logistic and linear regression, with Wald intervals.

Where a group has several rows, the covariance is the cluster-robust (sandwich) estimate. It agrees
with R's `coxph(cluster = )` and `sandwich::vcovCL`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.survival.cox import RiskSets

GRADIENT_TOLERANCE = 1e-7
MAX_ITERATIONS = 100
INFORMATION_FLOOR = 1e-10  # keeps the matrix invertible where the likelihood is flat
# Above this standard error, per standard deviation of its covariate, a coefficient is infinite.
MAX_STANDARD_ERROR = 30

Strata = NDArray[np.intp]


class Coefficient(NamedTuple):
    """An estimate with its 95% interval, and the two-sided p value of no effect."""

    estimate: Estimate
    p: float


class RegressionFit(NamedTuple):
    """The arrays have one entry for each covariate."""

    coefficients: Array
    standard_errors: Array  # NaN for a coefficient that is infinite or not identified
    is_logarithmic: bool  # whether a coefficient is the log of a ratio
    degrees_of_freedom: float = np.inf

    def summarise_coefficient(
        self, index: int, variance_inflation: float = 1
    ) -> Coefficient | None:
        """Return the ratio or slope of the covariate at `index`, or None if it has no estimate."""
        coefficient = self.coefficients[index]
        standard_error = self.standard_errors[index] * variance_inflation**0.5
        if not standard_error > 0:
            return None
        margin = stats.t.ppf(0.975, self.degrees_of_freedom) * standard_error
        bounds = coefficient + np.array([0, -margin, margin])
        if self.is_logarithmic:
            with np.errstate(over="ignore"):
                bounds = np.exp(bounds)
        p = 2 * stats.t.sf(abs(coefficient) / standard_error, self.degrees_of_freedom)
        return Coefficient(Estimate(*bounds.tolist()), float(p))


type FitRegression = Callable[[Targets, Array, Strata, Groups], RegressionFit]


def fit_cox_regression(
    y: Targets, covariates: Array, strata: Strata, groups: Groups
) -> RegressionFit:
    """Fit with Efron's method for ties. The baseline hazards follow the strata of `y`."""
    design, scales = _standardise_columns(covariates)
    risk_sets = RiskSets(y)

    def compute_loss(coefficients: Array) -> tuple[float, Array]:
        loss, row_gradients = risk_sets.compute_summed_loss(design @ coefficients)
        return loss, row_gradients @ design

    def compute_information(coefficients: Array) -> Array:
        return np.asarray(risk_sets.compute_event_moments(design @ coefficients, design)[1].sum(0))

    coefficients, covariance = _minimise_loss(compute_loss, compute_information, len(scales))
    is_finite = covariance.diagonal() < MAX_STANDARD_ERROR**2
    if len(set(groups)) < len(groups):
        row_scores = risk_sets.compute_score_residuals(design @ coefficients, design)
        covariance = _compute_sandwich(covariance, row_scores, groups)
    standard_errors = np.sqrt(np.where(is_finite, covariance.diagonal(), np.nan))
    return RegressionFit(coefficients / scales, standard_errors / scales, True)


def fit_logistic_regression(
    y: Targets, covariates: Array, strata: Strata, groups: Groups
) -> RegressionFit:
    """Fit the binary `y`, with an intercept for each of `strata`."""
    standardised, scales = _standardise_columns(covariates)
    design = np.c_[standardised, encode_strata(strata)]

    def compute_loss(coefficients: Array) -> tuple[float, Array]:
        logits = design @ coefficients
        loss = np.logaddexp(0, np.where(y, -logits, logits)).sum()
        return float(loss), (special.expit(logits) - y) @ design

    def compute_information(coefficients: Array) -> Array:
        logits = design @ coefficients
        return np.asarray(design.T * special.expit(logits) * special.expit(-logits) @ design)

    coefficients, covariance = _minimise_loss(compute_loss, compute_information, design.shape[1])
    is_finite = covariance.diagonal() < MAX_STANDARD_ERROR**2
    if (group_count := len(set(groups))) < len(groups):
        row_scores = design * (y - special.expit(design @ coefficients))[:, None]
        covariance = _compute_sandwich(covariance, row_scores, groups)
        covariance *= group_count / (group_count - 1)
    standard_errors = np.sqrt(np.where(is_finite, covariance.diagonal(), np.nan))
    count = len(scales)
    return RegressionFit(coefficients[:count] / scales, standard_errors[:count] / scales, True)


def fit_linear_regression(
    y: Targets, covariates: Array, strata: Strata, groups: Groups
) -> RegressionFit:
    """Fit by least squares, with an intercept for each of `strata`."""
    standardised, scales = _standardise_columns(covariates)
    design = np.c_[standardised, encode_strata(strata)]
    row_count, term_count = design.shape
    inverse_gram = np.linalg.inv(design.T @ design)
    coefficients = inverse_gram @ (y @ design)
    residuals = y - design @ coefficients
    group_count = len(set(groups))
    if group_count < row_count:
        covariance = _compute_sandwich(inverse_gram, design * residuals[:, None], groups)
        covariance *= group_count / (group_count - 1) * (row_count - 1)
    else:
        covariance = inverse_gram * (residuals @ residuals)
    standard_errors = np.sqrt(covariance.diagonal() / (row_count - term_count))
    count = len(scales)
    return RegressionFit(
        coefficients[:count] / scales,
        standard_errors[:count] / scales,
        False,
        group_count - term_count,
    )


def encode_strata(strata: Strata) -> Array:
    """Return an indicator column for each stratum."""
    return (strata[:, None] == np.unique(strata)).astype(float)


def _standardise_columns(covariates: Array) -> tuple[Array, Array]:
    scales = covariates.std(0)
    return (covariates - covariates.mean(0)) / scales, scales


def _minimise_loss(
    compute_loss: Callable[[Array], tuple[float, Array]],
    compute_information: Callable[[Array], Array],
    coefficient_count: int,
) -> tuple[Array, Array]:
    """Return the maximum-likelihood coefficients, and the inverse of their information matrix."""

    def compute_hessian(coefficients: Array) -> Array:
        return compute_information(coefficients) + INFORMATION_FLOOR * np.eye(coefficient_count)

    result = optimize.minimize(
        compute_loss,
        np.zeros(coefficient_count),
        method="trust-ncg",
        jac=True,
        hess=compute_hessian,
        options={"gtol": GRADIENT_TOLERANCE, "maxiter": MAX_ITERATIONS},
    )
    return result.x, np.linalg.inv(result.hess)


def _compute_sandwich(inverse_information: Array, row_scores: Array, groups: Groups) -> Array:
    names, group_indices = np.unique(groups, return_inverse=True)
    group_scores = np.zeros((len(names), row_scores.shape[1]))
    np.add.at(group_scores, group_indices, row_scores)
    influences = group_scores @ inverse_information
    return np.asarray(influences.T @ influences)
