"""Parsing of the labels table's cells into an outcome and a label for each sample."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.core.sample_losses import NO_TIME_REASON
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.labels import delayed_entry, follow_up, missing_codes, outcome_detection
from mocat_mlops.data.manifest.models import EventSpec, LabelSpec
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError, format_count, format_list, format_suggestion
from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Outcome
from mocat_mlops.outcomes.classification.class_names import PLACEHOLDER_PATTERN
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.text import NUMERIC_CODE, make_level_key, normalize_text, quote_yaml_scalar

log = logging.getLogger(__name__)

Column = Mapping[str, str]  # by sample; empty text is a missing value


class ParsedOutcome(NamedTuple):
    """A cohort's outcome and labels, as parsed from the labels table."""

    outcome: Outcome  # as the manifest declares it, not yet fitted to the labels
    labels: Column
    excluded: list[str]  # the samples whose only label is not in the manifest's `classes`


def read_numbers(table: Table, names: list[str]) -> dict[str, dict[str, str]]:
    """Return the numeric columns `names` by sample, as text in plain notation.

    The result has the form of `Table.text`, whatever number format the file uses.
    """
    samples, values = concatenate_blocks(
        table.iter_matrices(table.grid.get_column_indices(names)), table.source
    )
    columns = np.where(np.isnan(values), "", values.astype(str)).T.tolist()
    return {
        name: dict(zip(samples, column, strict=True))
        for name, column in zip(names, columns, strict=True)
    }


def parse_outcome(
    columns: Mapping[str, Column], spec: LabelSpec, accepted: Collection[str] = ()
) -> ParsedOutcome:
    """Return the outcome that `spec` declares, with each sample's label from `columns`.

    `columns` has each of `spec.label_columns`, with numbers in plain notation. For survival it
    also has the table's other time columns. `accepted` is the manifest's `accept`.
    """
    components: list[Outcome] = []
    label_columns: list[Column] = []
    excluded: list[str] = []
    if spec.column:
        classes, excluded = _assign_classes(columns[spec.column], spec)
        components.append(Classification([], column=spec.column))
        label_columns.append(classes)
    for name in spec.numeric:
        missing_codes.check_numeric_codes(list(columns[name].values()), name, spec.file, accepted)
    untimed_strata: dict[str, str] = {}
    components += map(Regression, spec.numeric)
    label_columns += [columns[name] for name in spec.numeric]
    if spec.event:
        event_codes = {make_level_key(value) for value in spec.event.value} - {"1", "true"}
        time_name = follow_up.get_time_name(spec)
        time_unit = follow_up.get_time_unit(spec)
        components.append(
            Survival(
                time_name,
                spec.event.column,
                sorted(event_codes),
                time_unit=time_unit,
                entry=spec.entry,
            )
        )
        _check_event_values(columns[spec.event.column], spec.event, spec.file, accepted)
        events = _encode_events(columns[spec.event.column], spec.event, spec.file)
        follow_up.check_no_time_pair(columns, events, spec, accepted)
        survival_columns = follow_up.compute_follow_up(columns, events, spec, accepted)
        times = survival_columns[0]
        untimed_strata = {
            sample: "event" if event == "1" else "censored"
            for sample, event in events.items()
            if event and not times[sample]
        }
        if spec.entry:
            entries = delayed_entry.compute_entries(columns, times, events, spec, accepted)
            survival_columns = [
                {sample: cell if entries[sample] else "" for sample, cell in cells.items()}
                for cells in (*survival_columns, entries)
            ]
        label_columns += survival_columns
    rows = {sample: [column[sample] for column in label_columns] for sample in label_columns[0]}
    labels = {sample: LABEL_SEPARATOR.join(row) if any(row) else "" for sample, row in rows.items()}
    strata = {
        sample: stratum
        for sample, stratum in untimed_strata.items()
        if not labels[sample] and sample not in excluded
    }
    record_exclusion("sample", NO_TIME_REASON, strata, strata)
    outcome = Joint(components) if len(components) > 1 else components[0]
    return ParsedOutcome(outcome, labels, [sample for sample in excluded if not labels[sample]])


def _check_event_values(
    cells: Column, event: EventSpec, source: object, accepted: Collection[str]
) -> None:
    """Raise if `event.value` reverses the event, or counts an unknown status as censored."""
    finding_name = f"event_value:{event.column}"
    if not event.value or finding_name in accepted:
        return
    event_keys = set(map(make_level_key, event.value))
    values = sorted(set(cells.values()) - {""})
    censored = [value for value in values if make_level_key(value) not in event_keys]
    unknown = [
        value
        for value in censored
        if PLACEHOLDER_PATTERN.fullmatch(value) or NUMERIC_CODE.fullmatch(make_level_key(value))
    ]
    if unknown and len(censored) > 1:
        raise MocatError(
            f"{source}: in '{event.column}', {format_list(map(repr, unknown))} looks like an"
            " unknown status, and would count as censored. Under `labels`, add `missing:"
            f" [{', '.join(map(quote_yaml_scalar, unknown))}]`. {format_accept_hint(finding_name)}"
        )
    is_cdisc = outcome_detection.CDISC_CENSORING_NAME.search(event.column)
    if is_cdisc and "0" in map(make_level_key, censored):
        raise MocatError(
            f"{source}: in CDISC's '{event.column}', 0 is the event, so `value: {event.value[0]}`"
            f" would reverse it. Write `value: 0`. {format_accept_hint(finding_name)}"
        )
    if (
        len(censored) < len(values)
        and censored == outcome_detection.infer_event_values(values) != []
    ):
        raise MocatError(
            f"{source}: in '{event.column}', '{event.value[0]}' means censored, so the event would"
            f" be reversed. Write `value: [{', '.join(map(quote_yaml_scalar, censored))}]`."
            f" {format_accept_hint(finding_name)}"
        )


def _encode_events(cells: Column, event: EventSpec, source: object) -> Column:
    """Return each sample's status as "1" (event), "0" (censored) or "" (missing).

    Raise if `event.value` matches no cell, or is absent and the column's coding is ambiguous.
    """
    cell_by_key = {make_level_key(cell): cell for cell in sorted(set(cells.values())) if cell}
    code_by_key = outcome_detection.EVENT_CODES
    event_keys = set(map(make_level_key, event.value))
    quoted_column = quote_yaml_scalar(event.column)
    censored_values = [cell for key, cell in cell_by_key.items() if key not in event_keys]
    if event_keys and not event_keys & set(cell_by_key):
        raise MocatError(
            f"{source}: no sample has the event '{event.value[0]}' in '{event.column}'."
            f" {format_suggestion(event.value[0], cell_by_key.values())}"
        )
    if event_keys and len(censored_values) > 1:
        log.warning(
            "%s: in '%s', all of these count as censored: %s.",
            source,
            event.column,
            format_list(censored_values),
        )
    if event_keys:
        code_by_key = {key: str(int(key in event_keys)) for key in cell_by_key}
    elif set(cell_by_key) - set(code_by_key):
        inferred_values = outcome_detection.infer_event_values(cell_by_key.values())
        yaml_values = (
            ", ".join(map(quote_yaml_scalar, inferred_values)) if inferred_values else "THE_EVENT"
        )
        description = format_list(cell_by_key.values())
        if set(cell_by_key) == {"1", "2"}:
            description += ", which is ambiguous: R takes 2 for the event"
        raise MocatError(
            f"{source}: the event column '{event.column}' has {description}. Code"
            " it 1 for the event and 0 for censored; or in a manifest, write"
            f" `event: {{column: {quoted_column}, value: [{yaml_values}]}}`, and list any word for"
            " unknown under `missing`."
        )
    elif outcome_detection.CENSORING_NAME.search(event.column):
        alternative = ", or `value: 1`"
        if outcome_detection.CDISC_CENSORING_NAME.search(event.column):
            alternative = ", as in CDISC"
        raise MocatError(
            f"{source}: in '{event.column}', 1 could mean the event or censored. Name the event's"
            f" code: in a manifest, `event: {{column: {quoted_column}, value: 0}}`{alternative}. In"
            ' Python, pass a Series with 1 or True for the event, after `.rename("event")`.'
        )
    return {
        sample: code_by_key[make_level_key(cell)] if cell else "" for sample, cell in cells.items()
    }


def _normalize_spellings(labels: Mapping[str, str], source: object) -> Mapping[str, str]:
    """Return `labels`, merging those that differ only in whitespace or Unicode normalisation."""
    spelling_counts = Counter(map(normalize_text, set(labels.values())))
    variant_labels = {
        label for label in labels.values() if spelling_counts[normalize_text(label)] > 1
    }
    for label in sorted(variant_labels - set(spelling_counts)):
        count_text = format_count(list(labels.values()).count(label), "sample")
        log.info(
            "%s: the label %r (%s) is read as %r.", source, label, count_text, normalize_text(label)
        )
    return {
        sample: normalize_text(label) if label in variant_labels else label
        for sample, label in labels.items()
    }


def _assign_classes(
    labels: Mapping[str, str], spec: LabelSpec
) -> tuple[Mapping[str, str], list[str]]:
    """Return each sample's class, and the samples whose label is not in `spec.classes`."""
    if not spec.classes:
        labels = missing_codes.clear_missing_classes(labels, spec)
        return _normalize_spellings(labels, spec.file), []
    label_by_key = {make_level_key(label): label for label in labels.values() if label}
    label_class_pairs = [
        (label, name) for name, class_labels in spec.classes.items() for label in class_labels
    ]
    for label, _ in label_class_pairs:
        if make_level_key(label) not in label_by_key:
            raise MocatError(
                f"labels.classes: no sample in {spec.file} has the label '{label}'."
                f" {format_suggestion(label, label_by_key.values())}"
            )
    if duplicate_keys := find_duplicate_names(
        make_level_key(label) for label, _ in label_class_pairs
    ):
        duplicate_label = label_by_key[duplicate_keys[0]]
        raise MocatError(f"labels.classes: '{duplicate_label}' is listed twice. Keep one.")
    class_by_key = {make_level_key(label): name for label, name in label_class_pairs}
    excluded = [
        sample
        for sample, label in labels.items()
        if label and make_level_key(label) not in class_by_key
    ]
    classes = {
        sample: class_by_key.get(make_level_key(label), "") for sample, label in labels.items()
    }
    return classes, excluded
