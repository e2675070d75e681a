"""Assembly of a `Cohort` from its views and labels."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import DEFAULT_OUTCOME, EXCLUDED_CLASS_REASON, Cohort, View
from mocat_mlops.data.core.ledger import Exclusion, reassign_filtered_samples
from mocat_mlops.data.core.related_samples import (
    format_relation_notes,
)
from mocat_mlops.data.core.sample_losses import SampleLosses, attach_strata, compute_strata
from mocat_mlops.data.core.sample_matrix import join_by_sample
from mocat_mlops.data.core.schema import DEFAULT_CODING, Schema
from mocat_mlops.data.duplicates.patient_identity import SampleTable, resolve_identities
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.base import Outcome


def assemble_cohort(
    name: str,
    views: Mapping[str, View],
    labels: Mapping[str, str],
    groups: Mapping[str, str] | None = None,
    predefined_split: Mapping[str, str] | None = None,
    excluded: Sequence[str] = (),
    outcome: Outcome = DEFAULT_OUTCOME,
    subgroups: Mapping[str, Mapping[str, str]] | None = None,
    batches: Mapping[str, Mapping[str, str]] | None = None,
    *,
    reader_exclusions: Sequence[Exclusion] = (),
    blanked_views: Sequence[str] = (),
) -> Cohort:
    """Build a cohort of the samples that have a label and at least one value.

    The other samples are recorded in its exclusions and notes. `labels`, `groups`,
    `predefined_split` and each column of `subgroups` and `batches` are keyed by sample id. An empty
    label or group is missing.

    `excluded` lists the samples whose class the manifest omits. In `blanked_views`, rows that were
    copied between patients are treated as missing.
    """
    views = dict(sorted(views.items()))
    labelled_ids = {sample for sample, label in labels.items() if label} - set(excluded)
    if not labelled_ids:
        raise MocatError(f"{name}: no sample has a label. Each is empty, or a word such as NA.")
    measured_ids_by_view = {
        view: set(compress(matrix.samples, matrix.has_values()))
        for view, (_, matrix, *_) in views.items()
    }
    for view, ids in measured_ids_by_view.items():
        if not ids & labelled_ids:
            message = _describe_no_overlap(view, views[view], sorted(labelled_ids))
            raise MocatError(f"{name}: {message}")
    measured_ids = set().union(*measured_ids_by_view.values())
    samples = sorted(labelled_ids & measured_ids)
    label_array = np.array([labels[sample] for sample in samples])
    outcome = outcome.infer_from_labels(label_array.tolist(), name)
    values = join_by_sample([view.rows for view in views.values()], samples)
    schema = Schema(
        {name: list(view.features) for name, view in views.items()},
        {name: view.coding for name, view in views.items() if view.coding != DEFAULT_CODING},
    )
    group_array = np.array([(groups or {}).get(sample) or sample for sample in samples])
    strata = outcome.assign_strata(outcome.encode_labels(label_array))
    table = SampleTable(schema, samples, values, label_array, strata, group_array)
    identities = resolve_identities(table, blanked_views)
    listed_ids = set(labels).union(*(view.rows.samples for view in views.values()))
    unused_ids_by_reason = {
        "as not among the labels' ids": listed_ids - set(labels),
        EXCLUDED_CLASS_REASON: set(excluded),
        "with an empty label or one such as NA": set(labels) - labelled_ids,
        "with no values in any view": labelled_ids - measured_ids,
    }
    reader_exclusions = reassign_filtered_samples(reader_exclusions, labelled_ids - measured_ids)
    exclusions = attach_strata(
        [*_assign_reasons(unused_ids_by_reason, reader_exclusions), *identities.exclusions],
        compute_strata(outcome, labels),
    )
    incomplete_ids_by_note = {
        f"Kept, without view '{view}'": set(samples) - ids
        for view, ids in measured_ids_by_view.items()
    }
    notes = (
        *(exclusion.format_with_examples() for exclusion in exclusions),
        *_format_notes(incomplete_ids_by_note),
        *format_relation_notes(identities.related),
    )
    losses = SampleLosses(
        outcome=outcome,
        labels={sample: labels[sample] for sample in sorted(labelled_ids)},
        lost=sorted(labelled_ids - measured_ids),
        groups=dict(groups or {}) | dict(zip(samples, identities.groups.tolist(), strict=True)),
    )
    return Cohort(
        name=name,
        schema=schema,
        samples=samples,
        values=values,
        labels=label_array,
        groups=identities.groups,
        outcome=outcome,
        predefined_split=predefined_split,
        subgroups=_align_columns(subgroups or {}, samples),
        batches=_align_columns(batches or {}, samples),
        notes=notes,
        exclusions=exclusions,
        losses=losses,
        related=identities.related,
        origins={name: view.origin for name, view in views.items()},
    )


def _assign_reasons(
    samples_by_reason: Mapping[str, set[str]], reader_exclusions: Sequence[Exclusion]
) -> list[Exclusion]:
    """Return exclusions that count each sample once: under a reader's reason, else the first."""
    exclusions = list(reader_exclusions)
    assigned = {
        sample
        for exclusion in exclusions
        if exclusion.unit == "sample" and not exclusion.view
        for sample in exclusion.names
    }
    for reason, samples in samples_by_reason.items():
        exclusions.append(Exclusion("sample", reason, tuple(sorted(samples - assigned))))
        assigned |= samples
    return exclusions


def _align_columns(
    columns: Mapping[str, Mapping[str, str]], samples: Sequence[str]
) -> dict[str, NDArray[np.str_]]:
    """Return each column as an array in the order of `samples`, with "" for an absent sample."""
    return {
        name: np.array([cells.get(sample, "") for sample in samples])
        for name, cells in columns.items()
    }


def _format_notes(ids_by_note: Mapping[str, set[str]]) -> tuple[str, ...]:
    return tuple(
        f"{note}: {len(ids)} ({format_list(sorted(ids), 3)})."
        for note, ids in ids_by_note.items()
        if ids
    )


def _describe_no_overlap(name: str, view: View, labelled_ids: Sequence[str]) -> str:
    """Return the error message for a view that has no values for any labelled sample."""
    advice = "Use the same ids in every file, or a `sample_map` in a manifest."
    lengths = {len(sample) for sample in labelled_ids}
    if len(lengths) == 1:
        length = lengths.pop()
        if {text[:length] for text in (*view.rows.samples, *view.features)} & set(labelled_ids):
            advice = f"Their first {length} characters agree: `mocat data init` drafts a manifest."
    return (
        f"no labelled sample has values in view '{name}'. Its rows are"
        f" {format_list(view.rows.samples, 3)}, and its columns"
        f" {format_list(view.features, 3)}; the labelled samples are"
        f" {format_list(labelled_ids, 3)}. {advice}"
    )
