"""The scale on which a regression target is modelled: standardised, after a log if it is skewed."""

import math
from typing import NamedTuple

import numpy as np

from mocat_mlops.outcomes.base import Array

SKEWNESS_THRESHOLD = 1.5  # A log is considered above this absolute skewness.
SYMMETRY_TOLERANCE = 0.75  # An unshifted log is accepted if it leaves less skewness than this.
# Candidate distances of the log's origin below the minimum, as fractions of (mean - minimum).
ORIGIN_OFFSETS = (0.03, 0.1, 0.3, 1.0)
MIN_LOG_SCORE = -6.0  # the standardised log assigned to a value outside the log's domain


class TargetScale(NamedTuple):
    """A standardisation. If `sign` is 1 or -1, it is of log(sign × (value - origin))."""

    mean: float = 0
    deviation: float = 1
    sign: int = 0
    origin: float = 0
    # The largest standardised log of the training values, rounded up. Predictions are capped at
    # it, because the exponential would amplify an extrapolation.
    highest: float = 0
    # The smallest one minus 1. A new value may equal `origin`, where the log is unbounded.
    lowest: float = MIN_LOG_SCORE

    @classmethod
    def from_values(cls, values: Array) -> TargetScale:
        """Fit the candidate transform that leaves `values` with the smallest absolute skewness."""
        skewness = _compute_skewness(values)
        candidates = [cls()]
        if abs(skewness) > SKEWNESS_THRESHOLD:
            sign = 1 if skewness > 0 else -1
            minimum = float((sign * values).min())
            signed_mean = float((sign * values).mean())
            unshifted_log = cls(sign=1)
            # A small sample is skewed by chance, and a shifted log would exclude likely values.
            tolerance = max(SYMMETRY_TOLERANCE, 2 * math.sqrt(6 / len(values)))
            if (
                sign > 0
                and minimum > 0
                and abs(_compute_skewness(unshifted_log.apply_log(values))) < tolerance
            ):
                candidates = [unshifted_log]
            else:
                for offset in ORIGIN_OFFSETS:
                    origin = sign * (minimum - offset * (signed_mean - minimum))
                    candidates.append(cls(sign=sign, origin=float(f"{origin:.12g}")))
        scale = min(
            candidates, key=lambda candidate: abs(_compute_skewness(candidate.apply_log(values)))
        )
        transformed = scale.apply_log(values)
        mean = float(transformed.mean())
        deviation = float(transformed.std()) or 1.0
        scale = scale._replace(mean=mean, deviation=deviation)
        if not scale.sign:
            return scale
        scores = (transformed - mean) / deviation
        highest = math.ceil(10 * scores.max()) / 10
        lowest = math.floor(10 * scores.min() - 10) / 10
        return scale._replace(highest=highest, lowest=lowest)

    def apply_log(self, values: Array) -> Array:
        """Return the shifted log of `values`, or `values` as float64 if `sign` is 0."""
        values = values.astype(float)
        return np.log((self.sign * (values - self.origin)).clip(1e-300)) if self.sign else values

    def to_scores(self, values: Array) -> Array:
        """Return the standardised scores, which increase with `values`."""
        scores = (self.apply_log(values) - self.mean) / self.deviation
        return self.sign * scores.clip(MIN_LOG_SCORE) if self.sign else scores

    def to_bounded_scores(self, values: Array) -> Array:
        """Return `to_scores` with the short tail clipped at `lowest`. Errors use this scale."""
        scores = self.to_scores(values)
        return self.sign * (self.sign * scores).clip(self.lowest) if self.sign else scores

    def to_original_units(self, scores: Array, capped: bool = True) -> Array:
        """Invert `to_scores`. If `capped`, the long tail is clipped at `highest`."""
        if not self.sign:
            return scores * self.deviation + self.mean
        highest = self.highest if capped else np.inf
        log_values = (self.sign * scores).clip(max=highest) * self.deviation + self.mean
        return np.asarray(self.origin + self.sign * np.exp(log_values))


def _compute_skewness(values: Array) -> float:
    centred = values - values.mean()
    return float(np.mean((centred / (centred.std() or 1)) ** 3))
