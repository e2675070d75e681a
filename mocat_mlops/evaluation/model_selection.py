"""Which model a training recommends, and whether that model may become prod."""

from collections.abc import Mapping
from enum import StrEnum

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import (
    Comparison,
    Verdict,
    compute_interval_factor,
    widen_interval,
)
from mocat_mlops.evaluation.intervals import MIN_GROUP_COUNT


class Readiness(StrEnum):
    """A model may become prod unless it is NOT_READY."""

    READY = "ready"
    WEAK_EVIDENCE = "weak_evidence"  # no component's primary metric is clearly above chance
    NOT_READY = "not_ready"  # out of fold, its loss does not beat the null model


def select_model(challengers: Mapping[str, Comparison], default_name: str) -> str:
    """Return the challenger with the largest clear gain, or `default_name` if none has one.

    `challengers` has each model's comparison with the default model, by model name.
    """
    gains = {
        model_name: comparison.mean_primary_gain
        for model_name, comparison in challengers.items()
        if comparison.verdict is Verdict.BETTER and comparison.mean_primary_gain > 0
    }
    return max(gains, key=gains.__getitem__, default=default_name)


def check_above_chance(assessment: Assessment, group_count: int) -> dict[str, bool]:
    """Return whether each component's primary metric is clearly above chance, by metric name."""
    outcome = assessment.outcome
    factor = compute_interval_factor(len(outcome.components))
    is_above_chance = {}
    for component in outcome.components:
        metric = outcome.get_metric_name(component, component.outcome.primary_metric)
        estimate = assessment.estimates.get(metric)
        _, chance_level = component.outcome.chance_level
        is_above_chance[metric] = (
            estimate is not None
            and group_count >= MIN_GROUP_COUNT
            and widen_interval(estimate, factor).low > chance_level
        )
    return is_above_chance


def decide_readiness(is_above_chance: Mapping[str, bool], beats_null_model: bool) -> Readiness:
    """Return NOT_READY unless `beats_null_model`, which is the registry's test for prod.

    `is_above_chance` only distinguishes READY from WEAK_EVIDENCE.
    """
    if not beats_null_model:
        return Readiness.NOT_READY
    return Readiness.READY if any(is_above_chance.values()) else Readiness.WEAK_EVIDENCE
