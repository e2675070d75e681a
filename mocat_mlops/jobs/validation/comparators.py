"""The results of a validation's comparators: clinical models and published scores."""

from collections.abc import Iterator

import numpy as np

from mocat_mlops.data.readers.published_score import SampleScores
from mocat_mlops.evaluation.assessment import Assessment, assess_model
from mocat_mlops.evaluation.comparison import compute_gain
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.evaluation.pooled_evidence import CohortEvidence
from mocat_mlops.evaluation.published_score import assess_published_score
from mocat_mlops.evaluation.transfer import MIN_PATIENTS
from mocat_mlops.evaluation.transfer_classes import exclude_rare_classes
from mocat_mlops.reports.validation_results import ValidatedComparator, ValidatedModel


def iter_evidence(
    assessment: Assessment, patients: PatientData, has_seen_patients: bool
) -> Iterator[CohortEvidence]:
    """Yield a comparator's evidence on each component, without any gain."""
    estimates = exclude_rare_classes(assessment, patients.y, patients.groups).estimates
    for component in assessment.outcome.components:
        row_mask, y = component.select_labelled_rows(patients.y)
        groups = patients.groups[row_mask]
        event_count = component.outcome.count_events(y, groups)
        yield CohortEvidence(len(set(groups)), event_count, estimates, has_seen_patients)


def validate_score(
    scores: SampleScores, patients: PatientData, model: ValidatedModel, clinical: Assessment | None
) -> ValidatedComparator | None:
    """Assess a published score, or return None if too few patients have one.

    It is compared with `model` and with `clinical` on the samples that have a score.
    """
    has_score = ~np.isnan(scores.values)
    scored = patients.select_rows(has_score)
    if len(set(scored.groups)) < MIN_PATIENTS:
        return None
    outcome = model.assessment.outcome
    assessment = assess_published_score(outcome, scored.y, scores.values[has_score], scored.groups)

    def select_scored_rows(other: Assessment) -> Assessment:
        if has_score.all():
            return other
        predictions = other.predictions[has_score]
        return assess_model(other.outcome, scored.y, predictions, scored.groups, (), 0)

    metric = outcome.primary_metric
    clinical_gain: Estimate | None = None
    if clinical:
        clinical_gain = compute_gain(assessment, select_scored_rows(clinical), metric)
    (evidence,) = iter_evidence(assessment, scored, model.has_seen_patients)
    evidence = evidence._replace(
        clinical_gain=clinical_gain,
        model_gain=compute_gain(select_scored_rows(model.assessment), assessment, metric),
    )
    empty_row_count = int((~has_score).sum())
    return ValidatedComparator(
        assessment, [evidence], empty_row_count, signature_coverage=scores.coverage
    )
