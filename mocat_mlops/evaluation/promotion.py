"""Whether a version may replace prod on a cohort, decided for each component of the outcome."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from mocat_mlops.evaluation.assessment import align_horizons, assess_model
from mocat_mlops.evaluation.intervals import Estimate, bootstrap_metrics, compute_mean_interval
from mocat_mlops.evaluation.transfer import (
    MIN_INFORMATIVE_PATIENTS,
    ComponentTransfer,
    TransferVerdict,
    assess_transfer,
)
from mocat_mlops.evaluation.transfer_classes import has_enough_classes, mark_primary_metric_rows
from mocat_mlops.outcomes.base import Array, Groups, Outcome, OutcomeComponent, Targets
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.settings.policy import Policy


class RuleResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_ASSESSED = "not assessed"


class ModelPredictions(NamedTuple):
    outcome: Outcome
    y: Targets  # as `outcome` encodes it
    predictions: Array


@dataclass(frozen=True)
class MetricCheck:
    """One metric of one component, against prod."""

    component: OutcomeComponent
    metric: str  # a key of `component.outcome.metrics`
    score: float
    reference_score: float
    change: Estimate  # `score` minus `reference_score`, with one-sided bounds at `certainty`
    result: RuleResult


def combine_results(checks: Sequence[MetricCheck]) -> RuleResult:
    """Return FAILED if any check failed, else PASSED if any passed, else NOT_ASSESSED."""
    results = {check.result for check in checks}
    return next(
        (result for result in (RuleResult.FAILED, RuleResult.PASSED) if result in results),
        RuleResult.NOT_ASSESSED,
    )


def compare_with_production(
    candidate: ModelPredictions, production: ModelPredictions, groups: Groups, policy: Policy
) -> list[MetricCheck]:
    """Check the primary metric, the loss and the absolute predictions of each component.

    Both models have the same rows and the same kinds of component. A component whose rows cannot
    distinguish two models has no check.
    """
    production_outcome, candidate_outcome = align_horizons(
        [production.outcome, candidate.outcome], production.y
    )
    level = _adjust_certainty(policy, production_outcome)
    checks = []
    for old_component, component in zip(
        production_outcome.components, candidate_outcome.components, strict=True
    ):
        row_mask, old_y = old_component.select_labelled_rows(production.y)
        old_outcome = old_component.outcome
        outcome = component.outcome
        observed_groups = groups[row_mask]
        informative_count = old_outcome.count_events(old_y, observed_groups)
        if not old_outcome.is_loss_defined(old_y):
            continue
        if len(set(observed_groups)) < policy.min_patients:
            continue
        is_same_outcome = old_outcome.get_task_key() == outcome.get_task_key()
        if isinstance(outcome, Survival):  # `align_horizons` has given it prod's time unit.
            y = old_y
        else:
            y = component.select_labelled_rows(candidate.y)[1]
            # A regression loss depends on the training scale, so prod's scale is used for both.
            outcome = old_outcome if is_same_outcome else outcome
        new = ModelPredictions(outcome, y, candidate.predictions[row_mask, component.column_slice])
        old_predictions = production.predictions[row_mask, old_component.column_slice]
        old = ModelPredictions(old_outcome, old_y, old_predictions)
        is_sufficient = informative_count >= MIN_INFORMATIVE_PATIENTS and has_enough_classes(
            old_outcome, old_y, observed_groups
        )
        unblocked_result = RuleResult.PASSED if is_sufficient else RuleResult.NOT_ASSESSED
        for metric, score, old_score, increase in _compare_losses(new, old, observed_groups, level):
            rule_result = RuleResult.FAILED if _is_worse(increase, policy) else unblocked_result
            checks.append(MetricCheck(component, metric, score, old_score, increase, rule_result))
        if is_sufficient:
            score, old_score, change = _compare_primary_metric(new, old, observed_groups, level)
            rule_result = _decide_non_inferiority(_negate_estimate(change), policy)
            metric = outcome.primary_metric
            checks.append(MetricCheck(component, metric, score, old_score, change, rule_result))
    return checks


def is_validation_required(is_non_inferior: bool, shortfall: str | None) -> bool:
    """Return whether a version that failed no check against prod must still beat the null model.

    `is_non_inferior` is whether a primary metric passed. `shortfall` is the result of
    `Outcome.check_against_null_model` in the version's training.
    """
    return bool(shortfall) or not is_non_inferior


def validate_against_null_model(
    candidate: ModelPredictions, groups: Groups
) -> tuple[RuleResult, list[ComponentTransfer]]:
    """Decide by the transfer verdict: one component is validated, and none transfers poorly."""
    (outcome,) = align_horizons([candidate.outcome], candidate.y)
    assessment = assess_model(outcome, candidate.y, candidate.predictions, groups, (), 0)
    transfers = assess_transfer(assessment, candidate.y, groups, recorded_metrics={}, coverage=0)
    is_validated = any(transfer.is_validated for transfer in transfers)
    is_poor = any(transfer.verdict is TransferVerdict.POOR for transfer in transfers)
    return (RuleResult.PASSED if is_validated and not is_poor else RuleResult.FAILED), transfers


def _is_worse(deterioration: Estimate, policy: Policy) -> bool:
    """Return whether a rise in a loss, or a fall in a primary metric, exceeds `policy`'s limit."""
    return deterioration.value > (policy.tolerance if deterioration.low > 0 else policy.max_rise)


def _decide_non_inferiority(deterioration: Estimate, policy: Policy) -> RuleResult:
    """Pass only if the upper bound excludes a deterioration of `policy.max_rise`."""
    if _is_worse(deterioration, policy):
        return RuleResult.FAILED
    return RuleResult.PASSED if deterioration.high <= policy.max_rise else RuleResult.NOT_ASSESSED


def _adjust_certainty(policy: Policy, outcome: Outcome) -> float:
    """Apply Bonferroni's correction for the number of components."""
    return 1 - (1 - policy.certainty) / len(outcome.components)


def _negate_estimate(estimate: Estimate) -> Estimate:
    return Estimate(-estimate.value, -estimate.high, -estimate.low)


def _compare_losses(
    candidate: ModelPredictions, production: ModelPredictions, groups: Groups, level: float
) -> Iterator[tuple[str, float, float, Estimate]]:
    """Yield each loss's name, its mean for both models, and its paired increase in `candidate`."""
    production_losses = production.outcome.compute_losses_by_metric(
        production.y, production.predictions
    )
    for metric, losses in candidate.outcome.compute_losses_by_metric(
        candidate.y, candidate.predictions
    ).items():
        if np.isfinite(losses).all():
            increase = compute_mean_interval(losses - production_losses[metric], groups, level)
            yield metric, float(losses.mean()), float(production_losses[metric].mean()), increase


def _compare_primary_metric(
    candidate: ModelPredictions, production: ModelPredictions, groups: Groups, level: float
) -> tuple[float, float, Estimate]:
    """Return the primary metric of `candidate`, that of `production`, and their difference."""
    metric = candidate.outcome.primary_metric
    scores = []
    resampled = []
    row_mask = mark_primary_metric_rows(production.outcome, production.y, groups)
    for outcome, y, predictions in (candidate, production):
        selected_y = y[row_mask]
        selected_predictions = predictions[row_mask]
        scores.append(outcome.compute_metrics(selected_y, selected_predictions).get(metric, np.nan))
        resampled_metrics = bootstrap_metrics(
            outcome, selected_y, selected_predictions, groups[row_mask]
        )
        resampled.append(resampled_metrics[metric])
    low, high = np.nanquantile(resampled[0] - resampled[1], [1 - level, level]).tolist()
    return scores[0], scores[1], Estimate(scores[0] - scores[1], low, high)
