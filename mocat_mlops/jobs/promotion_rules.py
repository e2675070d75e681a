"""The rules of the promotion policy, applied to a candidate and the current prod."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core import name_matching
from mocat_mlops.data.core.label_conversion import get_outcome_key
from mocat_mlops.data.readers.images import TOLERANCE_MM
from mocat_mlops.drift.row_drift import MIN_PROFILE_FEATURES, is_similar_range
from mocat_mlops.environment import suppress_repeated_messages
from mocat_mlops.errors import MocatError, format_count, format_list
from mocat_mlops.evaluation.promotion import (
    MetricCheck,
    ModelPredictions,
    RuleResult,
    combine_results,
    compare_with_production,
    is_validation_required,
    validate_against_null_model,
)
from mocat_mlops.evaluation.transfer_units import find_rescaled_numbers, has_different_time_scales
from mocat_mlops.jobs.common.cohort_predictions import (
    CohortPredictions,
    log_excluded_samples,
    predict_cohort,
)
from mocat_mlops.jobs.common.registration import find_shortfall
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.promotion import format_checks, format_transfers
from mocat_mlops.scoring.predict import ScoringOptions
from mocat_mlops.settings.policy import Policy
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.training_record import TrainingRecord

log = logging.getLogger(__name__)

PASSED = RuleResult.PASSED
FAILED = RuleResult.FAILED
NOT_ASSESSED = RuleResult.NOT_ASSESSED
UNKNOWN_PATIENTS = "but an imported model may have been trained on some of them"


class RuleVerdict(NamedTuple):
    """The result of one rule of the promotion policy."""

    rule: str
    result: RuleResult
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.result}: {self.detail}" if self.detail else self.result


class PromotionCandidate(NamedTuple):
    """A version in a promotion: the candidate, or the current prod."""

    bundle: Bundle
    record: TrainingRecord
    shortfall: str | None = None  # why its training does not show that it works


def load_candidate(registry: Registry, version: RegisteredVersion) -> PromotionCandidate:
    bundle = Bundle(registry.version_files.fetch_bundle(version))
    record = TrainingRecord.from_files(bundle.info, registry.read_training_files(bundle.info))
    return PromotionCandidate(bundle, record, find_shortfall(bundle.info))


def apply_policy(
    registry: Registry,
    prod_version: RegisteredVersion | None,
    candidate: PromotionCandidate,
    cohort: str | None,
    policy: Policy,
) -> Iterator[RuleVerdict]:
    """Yield the verdict of each rule that applies."""
    rule = candidate.bundle.info.outcome.loss_metric
    comparisons = [RuleVerdict(rule, NOT_ASSESSED, "there is no prod to compare with")]
    try:
        production = load_candidate(registry, prod_version) if prod_version else None
    except MocatError as error:
        production = None
        yield RuleVerdict("prod_readable", FAILED, f"nothing can be checked against it. {error}")
    if production:
        yield from _check_compatibility(production, candidate, policy)
        if cohort:
            comparisons = _compare_on_cohort(production, candidate, cohort, policy)
        else:
            comparisons = [RuleVerdict(rule, NOT_ASSESSED, "no cohort was given with --on")]
    elif cohort:
        comparisons = [_validate_without_prod(candidate, cohort, policy)]
    yield from comparisons
    if policy.require_assessment:
        unassessed = [verdict.detail for verdict in comparisons if verdict.result == NOT_ASSESSED]
        yield _build_verdict("require_assessment", unassessed[:1])


def _check_compatibility(
    production: PromotionCandidate, candidate: PromotionCandidate, policy: Policy
) -> Iterator[RuleVerdict]:
    """Yield whether `candidate` takes the same input files and gives the same output as prod."""
    candidate_outcome = candidate.bundle.info.outcome
    prod_outcome = production.bundle.info.outcome
    if policy.same_classes:
        failures = []
        if candidate_outcome.get_task_key() != prod_outcome.get_task_key():
            failures.append(f"it has {candidate_outcome}, and prod has {prod_outcome}")
        yield _build_verdict("same_classes", failures)
    missing_inputs = list(_find_missing_inputs(production, candidate, policy))
    yield _build_verdict("min_inputs_present", missing_inputs)
    if policy.same_scale:
        failures = list(_find_scale_differences(production, candidate))
        if has_different_time_scales(candidate_outcome, prod_outcome):
            failures.append(
                "its survival times are in another unit than prod's, so every horizon would change"
                " its meaning. Train both with `time_unit` under `labels`, on times in one unit"
            )
        failures += [
            f"its training values of '{number}' appear to be in another unit than prod's"
            for number in find_rescaled_numbers(candidate_outcome, prod_outcome)
        ]
        yield _build_verdict("same_scale", failures)


def _build_verdict(rule: str, failures: list[str]) -> RuleVerdict:
    return RuleVerdict(rule, FAILED if failures else PASSED, "; ".join(failures))


def _find_missing_inputs(
    production: PromotionCandidate, candidate: PromotionCandidate, policy: Policy
) -> Iterator[str]:
    """Yield a failure for each view of which prod's training files lack too many inputs."""
    for view, inputs in candidate.bundle.info.views.items():
        missing = name_matching.find_missing_features(
            inputs, production.record.features.get(view, ())
        )
        if 1 - len(missing) / len(inputs) < policy.min_inputs_present:
            yield (
                f"prod's files lack {len(missing):,} of its {len(inputs):,} inputs in view '{view}'"
                f" ({format_list(missing, 3)})"
            )


def _find_scale_differences(
    production: PromotionCandidate, candidate: PromotionCandidate
) -> Iterator[str]:
    """Yield a failure for each shared view with another value range, grid or file type."""
    candidate_info = candidate.bundle.info
    prod_info = production.bundle.info
    for view in candidate_info.views.keys() & prod_info.views.keys():
        candidate_range = candidate_info.drift_thresholds[view].typical_range
        prod_range = prod_info.drift_thresholds[view].typical_range
        candidate_features = set(candidate_info.views[view])
        prod_features = set(prod_info.views[view])
        # The range of a few features, as in a panel, says nothing about that of other features.
        is_comparable = (
            candidate_features == prod_features
            or min(len(candidate_features), len(prod_features)) >= MIN_PROFILE_FEATURES
        )
        if (
            is_comparable
            and candidate_range
            and prod_range
            and not is_similar_range(candidate_range, prod_range)
        ):
            yield (
                f"it expects values of about {_format_range(candidate_range)} in view '{view}',"
                f" and prod {_format_range(prod_range)}"
            )

        candidate_coding = candidate_info.schema.get_coding(view)
        prod_coding = prod_info.schema.get_coding(view)
        if (
            candidate_coding.shape != prod_coding.shape
            or bool(candidate_coding.alleles) != bool(prod_coding.alleles)
            or not np.allclose(
                candidate_coding.affine, prod_coding.affine, rtol=0, atol=TOLERANCE_MM
            )
        ):
            yield f"view '{view}' has another grid or kind of file than prod's"


def _format_range(bounds: tuple[float, float]) -> str:
    return " to ".join(f"{bound:g}" for bound in bounds)


def _try_predict(version: PromotionCandidate, cohort: str) -> CohortPredictions | MocatError:
    """Return the predictions for `cohort`, or the error with which scoring refuses it."""
    try:
        predicted = predict_cohort(version.bundle, version.record, cohort, ScoringOptions())
    except MocatError as error:
        return error
    rejection = next(iter(predicted.drift.rejections.values()), None)
    return MocatError(rejection) if rejection else predicted


def _validate_without_prod(
    candidate: PromotionCandidate, cohort: str, policy: Policy
) -> RuleVerdict:
    predicted = _try_predict(candidate, cohort)
    if isinstance(predicted, MocatError):
        raise MocatError(f"It cannot score {cohort}. Fix it, or drop --on. {predicted.args[0]}")
    log_excluded_samples(predicted.excluded_samples, predicted.exclusions)
    outcome = candidate.bundle.info.outcome
    return _check_against_null_model(predicted, outcome, policy, "there is no prod")


def _compare_on_cohort(
    production: PromotionCandidate, candidate: PromotionCandidate, cohort: str, policy: Policy
) -> list[RuleVerdict]:
    prod_outcome = production.bundle.info.outcome
    outcome = candidate.bundle.info.outcome
    with suppress_repeated_messages():
        prod_predicted = _try_predict(production, cohort)
        predicted = _try_predict(candidate, cohort)
    # A refusal may quote a patient, so it is shown but kept out of the verdict, which is stored.
    if isinstance(predicted, MocatError):
        if isinstance(prod_predicted, MocatError):
            cause = predicted.args[0]  # without scoring's hint, as --force differs here
            raise MocatError(f"Neither version can score {cohort}. Fix it, or drop --on. {cause}")
        log.warning("The new version refuses the cohort. %s", predicted)
        return [RuleVerdict(outcome.loss_metric, FAILED, "it cannot score a cohort that prod can")]
    log_excluded_samples(predicted.excluded_samples, predicted.exclusions)
    if isinstance(prod_predicted, MocatError):
        log.warning("prod refuses the cohort. %s", prod_predicted)
        return [_check_against_null_model(predicted, outcome, policy, "prod refuses the cohort")]

    verdicts = _compare_predictions(prod_predicted, predicted, prod_outcome, outcome, policy)
    if any(verdict.result == FAILED for verdict in verdicts):
        return verdicts
    primary_metrics = {component.outcome.primary_metric for component in outcome.components}
    is_non_inferior = any(
        verdict.rule in primary_metrics and verdict.result == PASSED for verdict in verdicts
    )
    if is_validation_required(is_non_inferior, candidate.shortfall):
        reason = "it is not shown to be as good as prod"
        if is_non_inferior:
            reason = "its training does not show that it works"
        validation = _check_against_null_model(predicted, outcome, policy, reason)
        verdicts.append(validation._replace(rule="beats_base_rates"))
    return verdicts


def _compare_predictions(
    production: CohortPredictions,
    candidate: CohortPredictions,
    prod_outcome: Outcome,
    candidate_outcome: Outcome,
    policy: Policy,
) -> list[RuleVerdict]:
    """Return a verdict for each metric, on the patients that neither version has seen."""
    rule = candidate_outcome.loss_metric
    _, prod_rows, candidate_rows = np.intersect1d(
        production.samples, candidate.samples, return_indices=True
    )
    is_seen = production.is_seen[prod_rows] | candidate.is_seen[candidate_rows]
    seen_count = len(set(candidate.groups[candidate_rows[is_seen]]))
    prod_rows = prod_rows[~is_seen]
    candidate_rows = candidate_rows[~is_seen]
    groups = candidate.groups[candidate_rows]
    patient_count = len(set(groups))
    patients = format_count(patient_count, "patient")
    patients += f" of {candidate.cohort} that neither was trained on"
    patients += _format_seen_count(seen_count)
    if patient_count < policy.min_patients:
        return [RuleVerdict(rule, NOT_ASSESSED, f"{patients}; {policy.min_patients} are needed")]
    if _get_component_keys(prod_outcome) != _get_component_keys(candidate_outcome):
        return [RuleVerdict(rule, NOT_ASSESSED, "their outcomes differ, or are in another order")]

    checks = compare_with_production(
        ModelPredictions(
            candidate_outcome, candidate.y[candidate_rows], candidate.predictions[candidate_rows]
        ),
        ModelPredictions(prod_outcome, production.y[prod_rows], production.predictions[prod_rows]),
        groups,
        policy,
    )
    if not checks:
        detail = f"{patients}; their outcomes cannot tell the two apart"
        return [RuleVerdict(rule, NOT_ASSESSED, detail)]
    checks_by_metric: dict[str, list[MetricCheck]] = {}
    for check in checks:
        checks_by_metric.setdefault(check.metric, []).append(check)

    verdicts = []
    for metric, metric_checks in checks_by_metric.items():
        result = combine_results(metric_checks)
        detail = f"{format_checks(metric_checks)}, on {patients}"
        winner = production if result == FAILED else candidate
        if result == NOT_ASSESSED:
            detail += "; too few patients or events to exclude that it is worse"
        # Training patients inflate a model's metrics, so only the winner's record matters.
        elif not winner.has_training_record:
            result = NOT_ASSESSED
            detail += f"; {UNKNOWN_PATIENTS}"
        verdicts.append(RuleVerdict(metric, result, detail))
    return verdicts


def _get_component_keys(outcome: Outcome) -> list[tuple[str, str]]:
    return [get_outcome_key(component.outcome) for component in outcome.components]


def _format_seen_count(seen_count: int) -> str:
    return f" ({seen_count:,} more were seen before)" if seen_count else ""


def _check_against_null_model(
    predicted: CohortPredictions, outcome: Outcome, policy: Policy, reason: str
) -> RuleVerdict:
    """Require the version to be validated on the cohort by itself, because of `reason`."""
    is_new = ~predicted.is_seen
    groups = predicted.groups[is_new]
    patient_count = len(set(groups))
    patients = format_count(patient_count, "patient")
    patients += f" of {predicted.cohort} that it has not seen"
    patients += _format_seen_count(len(set(predicted.groups[predicted.is_seen])))
    requirement = f"{reason}, so it must beat the null model on"
    if patient_count < policy.min_patients:
        detail = f"{requirement} {policy.min_patients} new patients or more; there are {patients}"
        return RuleVerdict(outcome.loss_metric, FAILED, detail)
    candidate = ModelPredictions(outcome, predicted.y[is_new], predicted.predictions[is_new])
    result, transfers = validate_against_null_model(candidate, groups)
    detail = f"{requirement} {patients}; {format_transfers(transfers)}"
    if result == PASSED and not predicted.has_training_record:
        return RuleVerdict(outcome.loss_metric, FAILED, f"{detail}; {UNKNOWN_PATIENTS}")
    return RuleVerdict(outcome.loss_metric, result, detail)
