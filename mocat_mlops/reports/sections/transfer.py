"""The sentences of a transfer verdict. `evaluation/transfer.py` makes every decision."""

from collections.abc import Iterator
from dataclasses import replace

from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.evaluation.transfer import ComponentTransfer, InconclusiveReason, TransferVerdict
from mocat_mlops.evaluation.transfer_calibration import CalibrationParameter, Miscalibration
from mocat_mlops.evaluation.transfer_classes import MIN_CLASS_SIZE
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.document.formatting import (
    format_confidence_level,
    format_estimate,
    format_gain_with_interval,
    format_number,
    join_words,
)
from mocat_mlops.reports.sections import comparison_text
from mocat_mlops.reports.sections.transfer_wording import get_wording

VERDICT_ADVERBS = {
    TransferVerdict.GOOD: "well",
    TransferVerdict.PARTIAL: "in part",
    TransferVerdict.POOR: "poorly",
}
NULL_VERBS = {1: "beats", 0: "does not clearly beat", -1: "is clearly worse than"}
OMICS_PHRASES = {
    OmicsVerdict.ADDS: "The omics add to the clinical variables here",
    OmicsVerdict.INCONCLUSIVE: "The omics add nothing here that these patients can show",
    OmicsVerdict.HARMS: "The omics add nothing here, and make it worse",
}
CLAIM_SOURCES = {
    "new_site": "for a new site",
    "test": "on its test patients",
    "cv": "by cross-validation",
}


def format_transfer_headline(
    label: str, cohort: str, assessment: Assessment, transfer: ComponentTransfer
) -> str:
    """Return the sentence with the verdict on one component of the model `label`."""
    component = transfer.component
    subject = f"For the {component.outcome}, {label}" if component.suffix else label
    headline = f"{subject} {_format_verdict(transfer, cohort)}"
    if not transfer.patient_count:
        return f"{headline}."
    return f"{headline}: {_format_performance(assessment, transfer)}."


def format_transfer(
    label: str, cohort: str, assessment: Assessment, transfer: ComponentTransfer, coverage: float
) -> str:
    """Return the paragraph on one component of the model `label`."""
    sentences = [format_transfer_headline(label, cohort, assessment, transfer)]
    if not transfer.patient_count:
        return sentences[0]
    is_test = transfer.has_sufficient_data and not transfer.is_training_data
    if transfer.rare_classes and transfer.has_enough_classes:
        names = join_words([f"'{name}'" for name in transfer.rare_classes])
        sentences.append(
            f"The AUC in this verdict excludes each class with under {MIN_CLASS_SIZE} patients:"
            f" {names}."
        )
    if is_test:
        sentences += _format_evidence(assessment, transfer)
    if transfer.only_predicted_class:
        sentences.append(
            f"It calls everyone '{transfer.only_predicted_class}', so its accuracy is only the"
            " prevalence of that class."
        )
    if is_test:
        sentences += _format_miscalibrations(transfer)
        sentences.append(_format_claims(assessment.outcome, transfer))
        sentences += _format_coverage(transfer, coverage)
    return " ".join(sentences)


def summarize_transfer(transfer: ComponentTransfer) -> str:
    """Return the verdict, the main scores and any significant miscalibration, as clauses."""
    outcome = transfer.component.outcome
    clauses = [f"it {_format_verdict(transfer, 'the cohort')}"]
    if transfer.primary:
        title = outcome.metrics[outcome.primary_metric].title
        clauses.append(f"{title} {format_number(transfer.primary.value)}")
    if comparison := transfer.null_comparison:
        score = comparison.null_score - comparison.gain.value
        title = outcome.metrics[comparison.metric].title
        clauses.append(
            f"{title} {format_number(score)} against their {format_number(comparison.null_score)}"
        )
    for miscalibration in transfer.significant_miscalibrations:
        clauses.append(f"miscalibrated ({_describe_miscalibration(miscalibration, outcome)[1]})")
    return ", ".join(clauses)


def _format_verdict(transfer: ComponentTransfer, cohort: str) -> str:
    if transfer.verdict is TransferVerdict.NOT_TESTED:
        return "is not tested by its own training patients, on which its scores are optimistic"
    if transfer.verdict is TransferVerdict.INCONCLUSIVE:
        return f"cannot be judged{_format_inconclusive_reason(transfer)}"
    headline = f"transfers {VERDICT_ADVERBS[transfer.verdict]} to {cohort}"
    if transfer.verdict is TransferVerdict.POOR:
        return headline
    if transfer.omics_verdict not in (None, OmicsVerdict.ADDS):
        headline += ", with no clear gain from its omics"
    if transfer.is_refused_by_scoring:
        headline += ", though scoring would refuse this cohort"
    if not transfer.has_training_record:
        headline += ", provided that it was not trained on these patients, which cannot be checked"
    return headline


def _format_inconclusive_reason(transfer: ComponentTransfer) -> str:
    wording = get_wording(transfer.component.outcome)
    informative_count = transfer.informative_count
    patients = f" on {format_count(transfer.patient_count, 'patient')}"
    match transfer.inconclusive_reason:
        case InconclusiveReason.NO_LABELS:
            return ", as none of these patients has that outcome"
        case InconclusiveReason.CONSTANT_OUTCOME:
            return f"{patients}, as {wording.describe_constant_outcome(informative_count)}"
        case InconclusiveReason.FEW_EVENTS if not transfer.has_enough_classes:
            return f"{patients}, as no two classes have {MIN_CLASS_SIZE} patients each"
        case InconclusiveReason.SUSPECTED_OVERLAP:
            return (
                f"{patients}, as its training patients are not known, and it scores clearly above"
                " its own claims, as it would on those patients"
            )
        case InconclusiveReason.FEW_EVENTS:
            return f"{patients}, with only {wording.format_event_count(informative_count)}"
        case InconclusiveReason.WIDE_INTERVAL:
            return f"{patients}, as the interval includes both chance and a useful model"
    return patients


def _format_performance(assessment: Assessment, transfer: ComponentTransfer) -> str:
    component = transfer.component
    if transfer.unadjusted_primary:
        estimates = {**assessment.estimates, transfer.primary_metric: transfer.unadjusted_primary}
        assessment = replace(assessment, estimates=estimates)
    if not component.suffix:
        return comparison_text.describe_performance(assessment)
    if transfer.primary is None:
        return "these patients are too few for an estimate"
    title = component.outcome.metrics[component.outcome.primary_metric].title
    return f"its {title} is {format_estimate(assessment.estimates[transfer.primary_metric])}"


def _format_evidence(assessment: Assessment, transfer: ComponentTransfer) -> Iterator[str]:
    outcome = transfer.component.outcome
    primary_title = outcome.metrics[outcome.primary_metric].title
    negation = "" if transfer.beats_chance else "not "
    level = transfer.confidence_level
    adjustment = ""
    if transfer.component.suffix and transfer.primary:
        adjustment = (
            f" by its {format_confidence_level(level)} interval, which is adjusted for the number"
            f" of outcomes: {format_estimate(transfer.primary)}"
        )
    yield (
        f"The primary metric is {primary_title}, which is {negation}clearly above"
        f" {transfer.chance_level:g}{adjustment}."
    )
    if comparison := transfer.null_comparison:
        metric = assessment.outcome.get_metric_name(transfer.component, comparison.metric)
        wording = get_wording(outcome)
        title = wording.format_metric_title(comparison.metric)
        score = assessment.estimates[metric].value
        null_score = comparison.null_score
        yield (
            f"It {NULL_VERBS[transfer.null_sign]} the null model in its {title}: it scores"
            f" {format_number(score)} and the cohort's own {wording.null_model_title}"
            f" {format_number(null_score)}, so it is"
            f" {format_gain_with_interval(comparison.gain, level)}."
        )
    if transfer.beats_chance and transfer.null_sign < 0:
        yield "It still ranks them better than chance, so labels could recalibrate it."
    yield from _format_added_value(transfer)


def _format_added_value(transfer: ComponentTransfer) -> Iterator[str]:
    if not (transfer.omics_verdict and transfer.added_value):
        return
    ablation = transfer.added_value.ablation
    against_clinical = transfer.added_value.against_clinical
    if not ablation.primary_gain:
        return
    outcome = transfer.component.outcome
    level = transfer.confidence_level
    primary_title = outcome.metrics[outcome.primary_metric].title
    gains = [f"its {primary_title} is {format_gain_with_interval(ablation.primary_gain, level)}"]
    if ablation.absolute_gain:
        absolute_title = outcome.metrics[outcome.absolute_metric].title
        gains.append(
            f"its {absolute_title} is {format_gain_with_interval(ablation.absolute_gain, level)}"
        )
    yield f"{OMICS_PHRASES[transfer.omics_verdict]}."
    yield f"Compared with the same model with the omics withheld, {', and '.join(gains)}."
    is_relevant = transfer.has_clinical_model or ablation.verdict is not Verdict.INCONCLUSIVE
    if is_relevant and against_clinical.primary_gain:
        yield (
            f"Compared with {describe_clinical_reference(transfer)}, its {primary_title} is"
            f" {format_gain_with_interval(against_clinical.primary_gain, level)}."
        )
    if ablation.verdict is Verdict.BETTER and against_clinical.verdict is Verdict.INCONCLUSIVE:
        reference = describe_clinical_reference(transfer)
        yield f"So it uses the omics, but is not clearly ahead of {reference}."


def describe_clinical_reference(transfer: ComponentTransfer) -> str:
    if transfer.has_clinical_model:
        return "the clinical model"
    return "the part of its predictions that the clinical variables explain"


def _format_miscalibrations(transfer: ComponentTransfer) -> Iterator[str]:
    significant_clauses = []
    uncertain_clauses = []
    for miscalibration in transfer.miscalibrations:
        evidence, consequence = _describe_miscalibration(miscalibration, transfer.component.outcome)
        if miscalibration.is_significant:
            significant_clauses.append(f"{evidence}, so {consequence}")
        else:
            uncertain_clauses.append(f"{evidence}, which suggests that {consequence}")
    if significant_clauses:
        yield f"It is miscalibrated: {'; and '.join(significant_clauses)}."
    if uncertain_clauses:
        modal = "may also be" if significant_clauses else "may be"
        yield f"It {modal} miscalibrated: {'; and '.join(uncertain_clauses)}."


def _describe_miscalibration(miscalibration: Miscalibration, outcome: Outcome) -> tuple[str, str]:
    """Return two clauses: the evidence, and its consequence for the predictions."""
    estimate = miscalibration.estimate
    if miscalibration.parameter is CalibrationParameter.SLOPE:
        is_above_ideal = estimate.value > miscalibration.parameter.ideal_value
        return (
            f"its calibration slope is {format_estimate(estimate, '.2f')}",
            f"its predictions are too {'cautious' if is_above_ideal else 'extreme'}",
        )
    return get_wording(outcome).describe_intercept(estimate)


def _format_claims(outcome: Outcome, transfer: ComponentTransfer) -> str:
    if not transfer.claims:
        return "It has no recorded metric to compare with."
    descriptions = []
    missed_titles = []
    for claim in transfer.claims:
        title = outcome.metrics[claim.metric].title
        claimed = format_number(claim.claimed.value)
        observed = format_number(claim.observed.value)
        descriptions.append(f"{title} {claimed} ({observed} here)")
        if claim.is_missed:
            missed_titles.append(title)
    ending = (
        f"clearly lower in {join_words(missed_titles)}" if missed_titles else "not clearly lower"
    )
    source = CLAIM_SOURCES[transfer.claims[0].source]
    return f"It claimed {join_words(descriptions)} {source}, and is {ending}."


def _format_coverage(transfer: ComponentTransfer, coverage: float) -> Iterator[str]:
    if transfer.insufficient_coverage:
        observed = format_estimate(transfer.insufficient_coverage)
        yield f"Its coverage is {observed}, short of {coverage:g}."
    elif transfer.has_uninformative_sets:
        yield "Its prediction sets cover only because they hold nearly every class."
