"""Temperature scaling of class probabilities, and Platt scaling of a model's confidence."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special
from torch import Tensor, nn

from mocat_mlops.outcomes.base import Array, Targets

MIN_PROBABILITY = 1e-12  # Probabilities are clipped to this before the log.
SLOPE_RANGE = (0.05, 10.0)  # of the confidence's slope and of the inverse temperature
CONFIDENCE_MARGIN = 1e-3


def fit_temperature(probabilities: Array, y: Targets) -> float:
    """Return the temperature that minimises the log loss. It never changes the predicted class.

    The targets are smoothed by one pseudo-error, so that a few rows without errors cannot justify
    certainty. The smoothing decays with the number of real errors, because it would otherwise
    leave an accurate model underconfident.
    """
    log_probabilities = np.log(probabilities.astype(float).clip(MIN_PROBABILITY))
    log_probabilities = np.ascontiguousarray(log_probabilities.T)  # Sums over classes are faster.
    is_true_class = y == np.arange(len(log_probabilities))[:, None]
    smoothing = 1 / ((len(y) + 2) * (np.count_nonzero(log_probabilities.argmax(0) != y) + 1))
    logits = log_probabilities - log_probabilities.max(0)

    def compute_expected_logit(weights: Array) -> float:
        """Return the sum over rows of the mean of `logits` under the unnormalised `weights`."""
        return float(np.vdot(weights / (weights.sum(0) + 1e-300), logits))

    error_logit = compute_expected_logit(np.exp(logits) * ~is_true_class)
    target_logit = (1 - smoothing) * logits[is_true_class].sum() + smoothing * error_logit

    @cache  # The root finder evaluates both bounds again.
    def compute_gradient(slope: float) -> float:
        return compute_expected_logit(np.exp(logits * slope)) - float(target_logit)

    # The loss is convex in the slope, so its gradient has at most one root.
    min_slope, max_slope = SLOPE_RANGE
    if compute_gradient(min_slope) >= 0:
        return 1 / min_slope
    if compute_gradient(max_slope) <= 0:
        return 1 / max_slope
    return 1 / float(optimize.brentq(compute_gradient, min_slope, max_slope, xtol=1e-5))


def fit_confidence(confidence: Array, is_correct: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the log-odds slope and intercept that map `confidence` to P(`is_correct`)."""
    log_odds = special.logit(
        confidence.astype(float).clip(CONFIDENCE_MARGIN, 1 - CONFIDENCE_MARGIN)
    )
    targets = np.where(is_correct, 1 - 1 / (is_correct.sum() + 2), 1 / ((~is_correct).sum() + 2))

    def compute_loss(coefficients: Array) -> float:
        logits = coefficients[0] * log_odds + coefficients[1]
        return float((np.logaddexp(0, logits) - targets * logits).sum())

    slope, intercept = optimize.minimize(compute_loss, [1, 0], bounds=[SLOPE_RANGE, (-20, 20)]).x
    return float(slope), float(intercept)


class TemperatureScaling(nn.Module):
    """Calibrates class probabilities and the model's confidence.

    If `confidence_slope` is 0, the returned confidence is the top probability.
    """

    intercepts: Tensor  # one per class; absent unless the model was adapted with labels

    def __init__(
        self,
        intercepts: Sequence[float] = (),
        temperature: float = 1,
        confidence_slope: float = 0,
        confidence_intercept: float = 0,
    ) -> None:
        super().__init__()
        if intercepts:
            self.register_buffer("intercepts", torch.tensor(intercepts, dtype=torch.float64))
        self.temperature = temperature
        self.slope = confidence_slope
        self.intercept = confidence_intercept
        self.confidence = "confnet" if confidence_slope else "top_probability"

    def forward(self, probabilities: Tensor, confidence: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = probabilities.clamp(min=MIN_PROBABILITY).log() / self.temperature
        if hasattr(self, "intercepts"):
            logits = logits + self.intercepts.to(logits.dtype)
        probabilities = logits.softmax(1)
        if confidence is None or not self.slope:
            return probabilities, probabilities.amax(1)
        confidence = confidence.clamp(CONFIDENCE_MARGIN, 1 - CONFIDENCE_MARGIN)
        log_odds = (confidence / (1 - confidence)).log()
        return probabilities, (log_odds * self.slope + self.intercept).sigmoid()
