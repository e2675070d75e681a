"""Loading the cohort that a model is adapted to. Any of its patients may lack a label."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from mocat_mlops.adaptation.adapter import Site
from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.ledger import format_strata
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.loaders.source import DatasetArgument
from mocat_mlops.errors import InputMismatchError, MocatError, format_count
from mocat_mlops.jobs.common.cohort_input import CohortInput, load_cohort_input
from mocat_mlops.jobs.common.cohort_predictions import (
    NO_VALUES,
    RowMask,
    encode_labels,
    format_exclusions,
    select_rows,
)
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.outcomes.base import Groups, Outcome, OutcomeComponent, Targets
from mocat_mlops.scoring.predict import compute_view_coverage
from mocat_mlops.tracking.training_record import IdentifyingValues, TrainingRecord

type Source = DatasetArgument


class AdaptationCohort(NamedTuple):
    """The usable rows of the cohort that a model is adapted to."""

    name: str
    rows: SampleMatrix
    site: Site
    notes: list[str]  # on the samples and labels that were not used
    identifying_values: IdentifyingValues | None = None  # of `rows`, for the new training record


def read_adaptation_cohort(
    source: Source,
    info: BundleInfo,
    record: TrainingRecord,
    with_labels: bool,
    accept: Sequence[str] = (),
) -> AdaptationCohort:
    """Load `source` for the model `info`. Raise if it has too few patients or labels."""
    outcome = info.outcome
    loaded = _load_site(source, info, record, accept)
    notes = [exclusion.format_summary() + "." for exclusion in loaded.exclusions]
    notes += loaded.findings
    cohort = loaded.cohort
    rows = cohort.rows
    groups = loaded.groups

    is_usable = _mark_usable_rows(rows, info)
    keep_mask = is_usable & ~loaded.is_copy
    patient_count = len(set(groups[keep_mask]))
    if patient_count < MIN_SHIFT_ROWS:
        raise MocatError(
            f"{cohort.name} has too few patients to adapt to: {patient_count} with values that the"
            f" model uses, and {MIN_SHIFT_ROWS} are needed to tell a lab's effect from"
            " a patient's."
        )
    is_empty = np.isnan(rows.values).all(1)  # such as a sample that only the labels list
    for is_excluded, noun, description in (
        (~keep_mask & ~is_empty, "row", "had too few values, or those of another row"),
        (is_empty, "sample", f"{NO_VALUES} played no part"),
    ):
        if samples := list(compress(rows.samples, is_excluded)):
            notes.append(f"{format_count(len(samples), noun)} {description}.")
            if outcomes := format_strata(samples, loaded.strata):
                notes[-1] += f" By outcome: {outcomes}."

    y = outcome.encode_labels([""] * len(keep_mask))
    has_label = np.zeros(len(keep_mask), bool)
    components: list[OutcomeComponent] = []
    if with_labels and any(cohort.labels.values()):
        y, has_label, excluded_samples = encode_labels(cohort, outcome)
        # On its training patients, the parent model would seem better than it is.
        is_training_label = has_label & loaded.mark_seen(record.select_labelled())
        training_samples = select_rows(rows, is_training_label).samples
        excluded_samples["as the model was trained on them"] = training_samples
        counts = [
            f"{len(samples):,} {reason}" for reason, samples in excluded_samples.items() if samples
        ]
        if counts:
            notes.append(f"Samples used without a label: {'; '.join(counts)}.")
        excluded_samples[NO_VALUES] = select_rows(rows, has_label & is_empty).samples

        is_new_label = has_label & ~is_training_label
        has_label = is_new_label & keep_mask
        components, reasons = _select_components(outcome, y[has_label], groups[has_label])
        if not components:
            message = (
                f"The labels of {cohort.name} are too few to adapt with: {'; '.join(reasons)}."
            )
            if unused_labels := format_exclusions(excluded_samples):
                message += f" These samples do not count: {unused_labels}."
            raise MocatError(f"{message} Give more labels, or align without them: --no-labels.")
        if accepted_bias := loaded.check_losses(is_new_label, is_usable):
            notes.append(accepted_bias)
        notes += [f"Not recalibrated: {reason}." for reason in reasons]
    elif with_labels and cohort.labels:
        notes.append("Its table of labels has none filled in.")

    rows = select_rows(rows, keep_mask)
    site = Site(rows.values, groups[keep_mask], has_label[keep_mask], y[has_label], components)
    schema, values = loaded.identifying_values
    return AdaptationCohort(
        cohort.name, rows, site, notes, IdentifyingValues(schema, values[keep_mask])
    )


def _load_site(
    source: Source, info: BundleInfo, record: TrainingRecord, accept: Sequence[str]
) -> CohortInput:
    try:
        return load_cohort_input(source, info.schema, record, require_labels=False, accept=accept)
    except (
        InputMismatchError
    ) as error:  # Its message suggests --force, which `adapt` does not have.
        raise MocatError(
            f"{error.args[0]} Adapting cannot make up for so many features: train on those that"
            " both cohorts have, with `mocat train --shared-with COHORT`, and adapt that model."
        ) from error


def _mark_usable_rows(rows: SampleMatrix, info: BundleInfo) -> RowMask:
    """Return the mask of the rows that would get a prediction."""
    masks = [
        compute_view_coverage(info, view, rows.values[:, column_slice]).is_used
        for view, column_slice in info.schema.slices.items()
    ]
    return np.asarray(np.any(masks, axis=0))


def _select_components(
    outcome: Outcome, y: Targets, groups: Groups
) -> tuple[list[OutcomeComponent], list[str]]:
    """Return the components that `y` suffices to recalibrate, and a reason for each other one."""
    components = []
    reasons = []
    for component in outcome.components:
        has_label, observed_y = component.select_labelled_rows(y)
        if reason := component.outcome.check_recalibration_data(observed_y, groups[has_label]):
            reasons.append(f"for the {component.outcome}, it has {reason}")
        else:
            components.append(component)
    return components, reasons
