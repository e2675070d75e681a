"""Exclusion of rare classes from the macro AUC, in which each class has the same weight."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.intervals import bootstrap_metrics, estimate_metrics
from mocat_mlops.outcomes.base import Groups, Outcome, Targets

MIN_CLASS_SIZE = 5  # in patients


def find_rare_classes(outcome: Outcome, y: Targets, groups: Groups) -> list[str]:
    """Return the classes of one multi-class component with 1 to `MIN_CLASS_SIZE` - 1 patients."""
    if outcome.positive_class:
        return []
    class_sizes = outcome.count_patients_by_class(y, groups)
    return [name for name, size in class_sizes.items() if 0 < size < MIN_CLASS_SIZE]


def mark_primary_metric_rows(outcome: Outcome, y: Targets, groups: Groups) -> NDArray[np.bool_]:
    """Mark the rows on which one component's primary metric is computed for a decision."""
    if rare_classes := find_rare_classes(outcome, y, groups):
        return ~np.isin(outcome.assign_strata(y), rare_classes)
    return np.ones(len(y), bool)


def has_enough_classes(outcome: Outcome, y: Targets, groups: Groups) -> bool:
    """Return whether no class is rare, or two remain after the rare ones are excluded."""
    row_mask = mark_primary_metric_rows(outcome, y, groups)
    return bool(row_mask.all()) or len(np.unique(y[row_mask])) > 1


def exclude_rare_classes(assessment: Assessment, y: Targets, groups: Groups) -> Assessment:
    """Return `assessment` with each primary metric recomputed without the rare classes."""
    for component in assessment.outcome.components:
        is_labelled, observed_y = component.select_labelled_rows(y)
        outcome = component.outcome
        observed_groups = groups[is_labelled]
        row_mask = mark_primary_metric_rows(outcome, observed_y, observed_groups)
        if row_mask.all() or not has_enough_classes(outcome, observed_y, observed_groups):
            continue
        predictions = assessment.predictions[is_labelled, component.column_slice][row_mask]
        arguments = outcome, observed_y[row_mask], predictions, observed_groups[row_mask]
        resampled = bootstrap_metrics(*arguments)
        metric = outcome.primary_metric
        key = assessment.outcome.get_metric_name(component, metric)
        assessment = replace(
            assessment,
            estimates={
                **assessment.estimates,
                key: estimate_metrics(*arguments, resampled)[metric],
            },
            resampled={**assessment.resampled, key: resampled[metric]},
        )
    return assessment
