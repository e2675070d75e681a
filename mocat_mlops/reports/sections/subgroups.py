"""One model's metrics by sex, site and other subgroups."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.evaluation.assessment import Assessment, assess_predictions
from mocat_mlops.evaluation.patient_data import compute_level_masks, is_reportable
from mocat_mlops.outcomes.base import Groups, Outcome, Targets
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_estimate,
    format_model_subject,
)
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.sections.comparison_text import get_key_metrics

Subgroups = Mapping[str, NDArray[np.str_]]  # by variable: each row's level, or "" if unknown

SMALL_SUBGROUP_SIZE = 30
SMALL_STRATUM_SIZE = 10
MAX_SUBGROUP_VARIABLES = 8
RESAMPLE_COUNT = 300


def build_subgroup_sections(
    y: Targets, groups: Groups, subgroups: Subgroups, title: str, assessment: Assessment
) -> Iterator[Section]:
    outcome = assessment.outcome
    rows = []
    metrics = get_key_metrics(outcome)
    masks_by_variable = {
        name: compute_level_masks(values, groups) for name, values in subgroups.items()
    }
    masks_by_variable = {
        name: mask_by_level
        for name, mask_by_level in masks_by_variable.items()
        if len(mask_by_level) > 1
    }
    for name, mask_by_level in list(masks_by_variable.items())[:MAX_SUBGROUP_VARIABLES]:
        for level, row_mask in mask_by_level.items():
            cells = ["-"] * len(metrics)
            note = "too few to estimate"
            if is_reportable(groups[row_mask]):
                level_assessment = assess_predictions(
                    outcome,
                    y[row_mask],
                    assessment.predictions[row_mask],
                    groups[row_mask],
                    RESAMPLE_COUNT,
                )
                estimates = level_assessment.estimates
                cells = [format_estimate(estimates.get(metric)) for metric in metrics]
                note = _format_size_warning(outcome, y[row_mask], groups[row_mask])
            rows.append([f"{name}: {level}", f"{row_mask.sum():,}", *cells, note])
    if rows:
        text = (
            f"For {format_model_subject(title)}, with 95% intervals. Among many subgroups, some"
            " differ by chance. Patients within one are more homogeneous, which can lower a metric."
        )
        if len(masks_by_variable) > MAX_SUBGROUP_VARIABLES:
            variable_count = len(masks_by_variable)
            text += f" These are the first {MAX_SUBGROUP_VARIABLES} of {variable_count} variables."
        titles = [capitalise_first(outcome.metrics[name].title) for name in metrics]
        yield Section("Subgroups", [text], [["", "Samples", *titles, ""], *rows])


def _format_size_warning(outcome: Outcome, y: Targets, groups: Groups) -> str:
    if len(set(groups)) < SMALL_SUBGROUP_SIZE:
        return "small group"
    strata = outcome.assign_strata(y)
    patient_counts = {name: len(set(groups[strata == name])) for name in outcome.required_strata}
    rarest_stratum = min(patient_counts, key=patient_counts.__getitem__, default=None)
    return (
        f"few patients with '{rarest_stratum}'"
        if rarest_stratum and patient_counts[rarest_stratum] < SMALL_STRATUM_SIZE
        else ""
    )
