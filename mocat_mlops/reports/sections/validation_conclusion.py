"""The conclusion of a validation: a verdict table, and three sentences on the first model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.added_value import ComponentAddedValue, OmicsVerdict
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.meta_analysis import MIN_POOLED_COHORTS
from mocat_mlops.evaluation.pooled_evidence import PooledEstimate, PooledEvidence
from mocat_mlops.evaluation.transfer import ComponentTransfer
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_estimate,
    format_gain_with_interval,
    format_interval,
    join_words,
)
from mocat_mlops.reports.document.metric_tables import Table
from mocat_mlops.reports.sections.transfer import (
    describe_clinical_reference,
    format_transfer_headline,
)
from mocat_mlops.reports.sections.validation_wording import (
    EXCLUSION_REASONS,
    OMICS_TITLES,
    TRANSFER_PHRASES,
    get_primary_title,
)
from mocat_mlops.reports.validation_results import ValidationStudy

OMICS_COLUMN = "Added value of the omics"
OMICS_PHRASES = {
    OmicsVerdict.ADDS: "add to the clinical variables",
    OmicsVerdict.INCONCLUSIVE: "add nothing that can be shown",
    OmicsVerdict.HARMS: "make the model worse",
    None: "were not tested",
}


def build_verdict_table(study: ValidationStudy) -> Table:
    """Return a row for each model, comparator and component. A column with no value is omitted."""
    rows = [
        _build_verdict_row(study, label, evidence)
        for label, components in study.pooled.items()
        for evidence in components
        if evidence.by_cohort
    ]
    titles = dict.fromkeys(title for row in rows for title in row)
    titles_in_use = [title for title in titles if any(row.get(title, "-") != "-" for row in rows)]
    return [titles_in_use, *([row.get(title, "-") for title in titles_in_use] for row in rows)]


def _build_verdict_row(
    study: ValidationStudy, label: str, evidence: PooledEvidence
) -> dict[str, str]:
    component = evidence.component
    metric_title = capitalise_first(get_primary_title(component))
    # The page emphasises the second column, so the verdicts come first.
    row = {"Model": label, "Verdict": "-", OMICS_COLUMN: "-"}
    if component.suffix:
        row["Outcome"] = f"{component.suffix[1:]}: {metric_title}"
        metric_title = "Metric"
    if study.is_pooled:
        primary = evidence.primary
        row[f"{metric_title}, pooled"] = format_estimate(_get_estimate(primary))
        row["Cohorts"] = f"{len(primary.cohorts) if primary else 0} of {len(study.validations)}"
        gain = _get_estimate(evidence.clinical_gain)
        omics_verdict = evidence.omics_verdict
    else:
        cohort_evidence = evidence.by_cohort[study.first.cohort]
        transfer = cohort_evidence.transfer
        row["Verdict"] = (
            capitalise_first(TRANSFER_PHRASES[transfer.verdict]) if transfer else "Comparator"
        )
        row[metric_title] = format_estimate(cohort_evidence.estimates.get(evidence.primary_metric))
        gain = cohort_evidence.clinical_gain
        omics_verdict = transfer.omics_verdict if transfer else None
    row["Gain over the clinical model"] = format_estimate(gain)
    row[OMICS_COLUMN] = OMICS_TITLES[omics_verdict] if omics_verdict else "-"
    return row


def _get_estimate(pooled: PooledEstimate | None) -> Estimate | None:
    return pooled.effects.estimate if pooled else None


def build_conclusion(study: ValidationStudy) -> list[str]:
    """Return the performance, the verdict on the omics, and the conditions that both rest on."""
    label = study.main_label
    model = study.first.models[label]
    transfer = model.transfer[0]
    evidence = study.pooled[label][0]
    omics_sentence = ""
    if len(model.transfer) > 1:
        headline = _summarise_performance(study)
        omics_sentence = _summarise_omics_verdicts(study)
    elif study.is_pooled:
        headline = _format_pooled_headline(label, evidence)
        omics_sentence = _format_pooled_omics(study, evidence)
    else:
        headline = format_transfer_headline(label, study.first.cohort, model.assessment, transfer)
        if transfer.added_value and transfer.omics_verdict:
            omics_sentence = _format_omics(transfer.added_value, transfer, "here")
    conditions = "; ".join(_list_conditions(study))
    conditions = conditions or "no sample was left out, and no view was found to have drifted"
    return [
        headline,
        omics_sentence or _explain_untested_omics(study),
        f"{capitalise_first(conditions)}.",
    ]


def _summarise_performance(study: ValidationStudy) -> str:
    """Return one sentence on all the outcomes of the first model."""
    label = study.main_label
    if study.is_pooled:
        subject = f"Across these cohorts, {label}"
        phrases = [
            f"is {'' if evidence.beats_chance else 'not '}clearly above chance"
            if evidence.primary
            else "has no pooled estimate"
            for evidence in study.pooled[label]
        ]
    else:
        subject = f"In {study.first.cohort}, {label}"
        phrases = [TRANSFER_PHRASES[item.verdict] for item in study.first.models[label].transfer]
    return f"{subject} {_group_outcomes(study, phrases)}."


def _summarise_omics_verdicts(study: ValidationStudy) -> str:
    if not any(study.omics_verdicts):
        return ""
    phrases = [OMICS_PHRASES[verdict] for verdict in study.omics_verdicts]
    return f"The omics {_group_outcomes(study, phrases)}."


def _group_outcomes(study: ValidationStudy, phrases: Sequence[str]) -> str:
    """Return each distinct one of `phrases`, which are by component, with its outcomes' names."""
    names_by_phrase = defaultdict(list)
    for phrase, component in zip(phrases, study.first.outcome.components, strict=True):
        names_by_phrase[phrase].append(component.suffix[1:])
    return "; and ".join(
        f"{phrase} for {join_words(names)}" for phrase, names in names_by_phrase.items()
    )


def _format_pooled_headline(label: str, evidence: PooledEvidence) -> str:
    component = evidence.component
    title = get_primary_title(component)
    if not (primary := evidence.primary):
        return f"There is no pooled {title} of {label}, as under two cohorts can test it."
    effects = primary.effects
    patient_count = sum(evidence.by_cohort[name].patient_count for name in primary.cohorts)
    _, chance_level = component.outcome.chance_level
    sentence = (
        f"Across {len(primary.cohorts)} cohorts with {format_count(patient_count, 'patient')},"
        f" {label}'s {title} is {format_estimate(effects.estimate)}, which is"
        f" {'' if evidence.beats_chance else 'not '}clearly above {chance_level:g}; the prediction"
        f" interval for another cohort is {format_interval(effects.prediction_interval)}"
    )
    if len(primary.cohorts) == MIN_POOLED_COHORTS:
        return f"{sentence}, as two cohorts say little about their heterogeneity."
    return f"{sentence} (I² {effects.i_squared:.0%})."


def _format_pooled_omics(study: ValidationStudy, evidence: PooledEvidence) -> str:
    if not (evidence.added_value and evidence.omics_gain):
        return ""
    cohorts = evidence.omics_gain.cohorts
    scope = "across these cohorts"
    if len(cohorts) < len(study.validations):
        scope = f"across the {len(cohorts)} cohorts that can test them ({join_words(cohorts)})"
    transfer = evidence.by_cohort[cohorts[0]].transfer
    assert transfer is not None
    return _format_omics(evidence.added_value, transfer, scope)


def _format_omics(added_value: ComponentAddedValue, transfer: ComponentTransfer, scope: str) -> str:
    """Return the verdict and its evidence. `transfer` only identifies the clinical reference."""
    comparison = added_value.against_clinical
    component = comparison.component
    sentence = f"The omics {OMICS_PHRASES[added_value.verdict]} {scope}"
    if gain := comparison.primary_gain:
        sentence += (
            f": compared with {describe_clinical_reference(transfer)}, its"
            f" {get_primary_title(component)} is"
            f" {format_gain_with_interval(gain, comparison.confidence_level)}"
        )
    if added_value.verdict is OmicsVerdict.INCONCLUSIVE:
        sentence += _explain_inconclusive_verdict(added_value)
    return f"{sentence}."


def _explain_inconclusive_verdict(added_value: ComponentAddedValue) -> str:
    """Return why a clear difference from the clinical model does not decide, if there is one."""
    outcome = added_value.ablation.component.outcome
    absolute_title = outcome.metrics[outcome.absolute_metric].title
    match added_value.against_clinical.verdict, added_value.ablation.verdict:
        case Verdict.MIXED, _:
            return f", but its {absolute_title} clearly differs in the opposite direction"
        case Verdict.BETTER, Verdict.BETTER:
            return ", but it is not clearly above chance"
        case Verdict.BETTER, _:
            return ", but it is not clearly better than itself with the omics withheld"
        case Verdict.WORSE, _:
            return ", so the clinical variables alone do clearly better"
    return ""


def _explain_untested_omics(study: ValidationStudy) -> str:
    label = study.main_label
    models = [validation.models[label] for validation in study.validations]
    if not models[0].has_omics:
        return f"{label} takes only clinical variables, so this says nothing about the omics."
    if any(transfer.added_value for model in models for transfer in model.transfer):
        reason = "too few new patients or cohorts have both"
    elif models[0].clinical_label or models[0].has_clinical_view:
        reason = "most of these patients lack the clinical variables"
    else:
        reason = f"{label} has neither a clinical view nor a clinical model in this store"
    return f"The omics were not compared with clinical variables, as {reason}."


def _list_conditions(study: ValidationStudy) -> Iterator[str]:
    label = study.main_label
    models = {validation.cohort: validation.models[label] for validation in study.validations}
    first_model = study.first.models[label]
    if first_model.aligned_views is not None:
        if aligned := [name for name, model in models.items() if model.aligned_views]:
            yield (
                f"the model was aligned to {join_words(aligned)} without labels, for this"
                " evaluation only"
            )
        else:
            yield "alignment was requested, but no view had shifted, so the model is unchanged"
    if study.is_pooled:
        exclusions = {
            (name, reason): None
            for evidence in study.pooled[label]
            for name, reason in evidence.exclusions.items()
        }
        for name, reason in exclusions:
            yield f"the cohort {name} is not pooled, as {EXCLUSION_REASONS[reason]}"
        if not first_model.transfer[0].has_training_record:
            yield "the model's training patients are not known, so any overlap is undetected"
    if rejected := [name for name, model in models.items() if model.drift.rejections]:
        yield f"scoring would refuse {join_words(rejected)} as unlike the training data"
    if shifted := [name for name in models if models[name].drift.shifts and name not in rejected]:
        yield f"a view has shifted in {join_words(shifted)}"
    if miscalibrated := [
        name
        for name, model in models.items()
        if any(
            item.has_sufficient_data and item.significant_miscalibrations for item in model.transfer
        )
    ]:
        yield f"the model is miscalibrated in {join_words(miscalibrated)}"
    left_out = (samples for item in study.validations for samples in item.left_out.values())
    if left_out_count := sum(map(len, left_out)):
        verb = "was" if left_out_count == 1 else "were"
        yield f"{format_count(left_out_count, 'sample')} {verb} left out"
