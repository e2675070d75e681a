"""The report of an external validation, on one cohort or several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.patient_data import concatenate_patient_data
from mocat_mlops.outcomes.base import Targets
from mocat_mlops.reports.document.formatting import format_title_in_sentence, join_words
from mocat_mlops.reports.document.html import Report, Section, add_file_prefix
from mocat_mlops.reports.sections.cohort_table import build_cohort_section
from mocat_mlops.reports.sections.comparison_text import describe_positive_class
from mocat_mlops.reports.sections.input_drift import build_input_section
from mocat_mlops.reports.sections.meta_analysis import build_meta_analysis_sections
from mocat_mlops.reports.sections.performance import build_performance_sections
from mocat_mlops.reports.sections.statistics import build_statistics_sections
from mocat_mlops.reports.sections.validation_conclusion import build_conclusion, build_verdict_table
from mocat_mlops.reports.sections.validation_details import (
    describe_comparator_inputs,
    describe_validation,
)
from mocat_mlops.reports.sections.validation_methods import build_validation_methods_section
from mocat_mlops.reports.validation_results import Validation, ValidationStudy


def build_validation_report(study: ValidationStudy) -> Report:
    first = study.first
    cohorts = join_words([validation.cohort for validation in study.validations], 4)
    if study.is_pooled:
        description = f"{len(study.validations)} cohorts, for the {first.outcome}."
        sections = list(_build_pooled_sections(study))
    else:
        targets = first.outcome.summarise_targets(first.patients.y)
        description = f"{first.patients_description}: {targets}."
        sections = [
            *_build_result_sections(first),
            build_cohort_section(first.outcome, first.patients),
            build_validation_methods_section(study, first.patients),
            *_build_detail_sections(first),
        ]
    return Report(
        f"Validation on {cohorts}",
        " ".join(
            [description, *describe_positive_class(first.outcome), "Brackets hold 95% intervals."]
        ),
        build_conclusion(study),
        sections,
        {"metrics.csv": study.metric_rows},
        verdicts=build_verdict_table(study),
    )


def _build_pooled_sections(study: ValidationStudy) -> Iterator[Section]:
    """Yield the sections on all cohorts together, followed by those on each one."""
    validations = study.validations
    outcome = study.first.outcome
    yield from build_meta_analysis_sections(study)
    if notes := [note for item in validations for note in describe_comparator_inputs(item)]:
        yield Section("Notes on the comparisons", notes)
    patients = concatenate_patient_data(
        {item.cohort: item.patients for item in validations}, outcome
    )
    yield build_cohort_section(outcome, patients)
    # Training patients would inflate the pooled hazard or odds ratios.
    unseen = [
        validation
        for validation in validations
        if not any(model.has_seen_patients for model in validation.models.values())
    ]
    if len(unseen) > 1:
        unseen_patients = concatenate_patient_data(
            {item.cohort: item.patients for item in unseen}, outcome
        )
        sections = build_statistics_sections(
            unseen_patients, _stack_predictions(unseen, unseen_patients.y)
        )
        title = "All cohorts" if len(unseen) == len(validations) else "The new cohorts"
        yield from _add_title_prefix(sections, title)
    yield build_validation_methods_section(study, patients)
    for number, validation in enumerate(validations, 1):
        sections = [*_build_result_sections(validation), *_build_detail_sections(validation)]
        yield from add_file_prefix(
            _add_title_prefix(sections, validation.cohort), f"cohort_{number}_"
        )


def _build_result_sections(validation: Validation) -> list[Section]:
    patients = validation.patients
    first_label, first_model = next(iter(validation.models.items()))
    assessments = validation.assessments
    plotted_labels = [first_label, first_model.clinical_label or "", *assessments]
    return build_performance_sections(
        patients.y,
        patients.groups,
        patients.subgroups,
        assessments,
        validation.patients_description,
        [label for label in plotted_labels if label in assessments],
        build_statistics_sections(patients, _select_adjustable_assessments(validation)),
    )


def _build_detail_sections(validation: Validation) -> list[Section]:
    drifts = {label: model.drift for label, model in validation.models.items()}
    details = list(describe_validation(validation))
    return [Section("The verdict in detail", details), build_input_section(drifts)]


def _select_adjustable_assessments(validation: Validation) -> dict[str, Assessment]:
    """Return the assessments of the models, and of the published scores that every sample has."""
    assessments = {label: model.assessment for label, model in validation.models.items()}
    for label, score in validation.scores.items():
        if score and not score.empty_row_count:
            assessments[label] = score.assessment
    return assessments


def _stack_predictions(validations: Sequence[Validation], y: Targets) -> dict[str, Assessment]:
    """Return the concatenated predictions of each model that all `validations` have."""
    by_cohort = list(map(_select_adjustable_assessments, validations))
    stacked = {}
    for label, assessment in by_cohort[0].items():
        if all(label in assessments for assessments in by_cohort):
            predictions = np.concatenate(
                [assessments[label].predictions for assessments in by_cohort]
            )
            outcome = assessment.outcome
            if label in validations[0].scores:
                outcome = outcome.refit_risk_groups(y, predictions)
            stacked[label] = Assessment(outcome, predictions, {}, {}, {})
    return stacked


def _add_title_prefix(sections: Sequence[Section], prefix: str) -> list[Section]:
    return [
        replace(section, title=f"{prefix}: {format_title_in_sentence(section.title)}")
        if section.title
        else section
        for section in sections
    ]
