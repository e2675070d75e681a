"""The paired comparison of two models on the same rows, for each component of the outcome."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import stats

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.intervals import MIN_GROUP_COUNT, Estimate
from mocat_mlops.outcomes.base import Outcome, OutcomeComponent

ONE_SIDED_ERROR_RATE = 0.025  # of each end of a 95% interval


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    MIXED = "mixed"  # clearly better in one metric or component, and clearly worse in another
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class ComponentComparison:
    """A gain is positive where the candidate is better, and None where the rows do not define it.

    The metric names are keys of the whole outcome's `metrics`.
    """

    component: OutcomeComponent
    primary_metric: str
    primary_gain: Estimate | None
    absolute_metric: str
    absolute_gain: Estimate | None
    confidence_level: float = 0.95  # of both gains' intervals

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(
            get_interval_sign(self.primary_gain), get_interval_sign(self.absolute_gain)
        )


@dataclass(frozen=True)
class Comparison:
    components: tuple[ComponentComparison, ...]

    @property
    def verdict(self) -> Verdict:
        return combine_verdicts(component.verdict for component in self.components)

    @property
    def mean_primary_gain(self) -> float:
        """The mean over the components that have a gain, or NaN if none has."""
        gains = [
            component.primary_gain.value for component in self.components if component.primary_gain
        ]
        return float(np.mean(gains)) if gains else np.nan


def decide_verdict(primary_sign: int, absolute_sign: int) -> Verdict:
    """Return the primary metric's verdict, or MIXED if the absolute metric clearly opposes it.

    Each sign is 1 for a clear gain, -1 for a clear loss, and otherwise 0.
    """
    if primary_sign == 0:
        return Verdict.INCONCLUSIVE
    if absolute_sign == -primary_sign:
        return Verdict.MIXED
    return Verdict.BETTER if primary_sign > 0 else Verdict.WORSE


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict that all conclusive components share, or MIXED if they disagree."""
    conclusive = set(verdicts) - {Verdict.INCONCLUSIVE}
    if len(conclusive) > 1:
        return Verdict.MIXED
    return next(iter(conclusive), Verdict.INCONCLUSIVE)


def get_comparison_metrics(outcome: Outcome) -> list[tuple[str, str]]:
    """Return the names of each component's primary metric and absolute metric."""
    return [
        (
            outcome.get_metric_name(component, component.outcome.primary_metric),
            outcome.get_metric_name(component, component.outcome.absolute_metric),
        )
        for component in outcome.components
    ]


def get_interval_sign(estimate: Estimate | None) -> int:
    """Return 1 or -1 if the interval is wholly above or below 0, and otherwise 0."""
    return 0 if estimate is None else (estimate.low > 0) - (estimate.high < 0)


def compute_gain(candidate: Assessment, reference: Assessment, metric: str) -> Estimate | None:
    """Return how much better `candidate` is in `metric`, with the paired 95% interval."""
    if candidate.outcome.metrics[metric].lower_is_better:
        return reference.compute_difference(candidate, metric)
    return candidate.compute_difference(reference, metric)


def compute_interval_factor(test_count: int, group_count: int | None = None) -> float:
    """Return the factor that widens 95% intervals so that `test_count` of them hold together.

    It is Bonferroni's, with Student's t in place of the normal quantile if `group_count` is given.
    """
    distribution = stats.t(max(group_count - 1, 1)) if group_count else stats.norm
    adjusted_quantile = distribution.isf(ONE_SIDED_ERROR_RATE / test_count)
    return float(adjusted_quantile / stats.norm.isf(ONE_SIDED_ERROR_RATE))


def widen_interval(estimate: Estimate, factor: float) -> Estimate:
    """Multiply the distance of each bound from the point estimate by `factor`."""
    point, low, high = estimate
    return Estimate(point, point - factor * (point - low), point + factor * (high - point))


def compare_models(
    candidate: Assessment,
    reference: Assessment,
    test_count: int = 1,
    variance_inflation: float = 1,
    group_count: int | None = None,
) -> Comparison:
    """Compare two assessments that have the same rows and resamples.

    The intervals are widened for `test_count` comparisons of each component, and for a sampling
    variance that is `variance_inflation` times that of the resamples. With a `group_count` below
    `MIN_GROUP_COUNT`, every gain is None.
    """
    outcome = candidate.outcome
    interval_count = test_count * len(outcome.components)
    factor = compute_interval_factor(interval_count, group_count)
    factor *= variance_inflation**0.5

    def compute_adjusted_gain(metric: str) -> Estimate | None:
        if group_count is not None and group_count < MIN_GROUP_COUNT:
            return None
        gain = compute_gain(candidate, reference, metric)
        return gain and widen_interval(gain, factor)

    components = []
    metric_pairs = get_comparison_metrics(outcome)
    for component, (primary_metric, absolute_metric) in zip(
        outcome.components, metric_pairs, strict=True
    ):
        components.append(
            ComponentComparison(
                component,
                primary_metric,
                compute_adjusted_gain(primary_metric),
                absolute_metric,
                compute_adjusted_gain(absolute_metric),
                confidence_level=1 - 2 * ONE_SIDED_ERROR_RATE / interval_count,
            )
        )
    return Comparison(tuple(components))
