"""Reading of the labels table: each sample's label, group and train/test assignment."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.data.core.name_matching import NameIndex, find_duplicate_names
from mocat_mlops.data.labels import (
    delayed_entry,
    follow_up,
    missing_codes,
    outcome_detection,
    patient_groups,
    time_columns,
)
from mocat_mlops.data.labels.outcome_parser import parse_outcome, read_numbers
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.manifest.models import LabelSpec, Manifest
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Outcome
from mocat_mlops.outcomes.classification.class_names import check_class_names
from mocat_mlops.text import make_level_key, quote_yaml_scalar

log = logging.getLogger(__name__)

MAX_SEARCHED_COLUMN_COUNT = 200  # In a wider table, other time columns are found by name only.
# Columns by which reports stratify their metrics, whether or not they are features.
DEMOGRAPHIC_COLUMNS = ("sex", "gender", "race", "ethnicity")
# These match a column's name as lower-case words. A tumour's site is a part of the body.
BATCH_NAME = re.compile(
    r"(?!.*\b(tumou?r|primary|anatom\w*|disease|metasta\w*|biopsy|body|relapse|recurrence)\b)"
    r".*\b(site|cent(er|re)|hospital|clinic|institution|lab|laboratory|tss|study|batch|plate|run"
    r"|lane|flow ?cell|slide|chip|sentrix|platform|instrument|scanner|kit)(id)?\b.*"
)


class LabelTable(NamedTuple):
    """The contents of a labels table. Columns are keyed by sample; empty text is missing."""

    labels: Mapping[str, str]
    groups: Mapping[str, str] | None
    split: Mapping[str, str] | None
    excluded: list[str]  # the samples whose label is not in the manifest's `classes`
    outcome: Outcome  # as the manifest declares it
    subgroups: Mapping[str, Mapping[str, str]]  # by role, such as "site" or "sex"
    batches: Mapping[str, Mapping[str, str]]  # the columns whose name matches `BATCH_NAME`


class _LabelColumns(NamedTuple):
    """The columns of a labels table by purpose. Each column is keyed by the cohort's sample id."""

    outcomes: dict[str, dict[str, str]]  # with the other time columns, for survival
    by_role: dict[str, dict[str, str]]  # such as "group" or "sex"
    person_id_candidates: dict[str, dict[str, str]]
    batches: dict[str, dict[str, str]]


def read_labels(manifest: Manifest, id_mapper: SampleIdMapper) -> LabelTable:
    """Read the manifest's labels table, keyed by the cohort ids that `id_mapper` assigns.

    Raise if a column shows that one person's samples are in different groups.
    """
    spec = manifest.labels
    if spec is None:
        raise MocatError(f"{manifest.path}: the key `labels` is required, except for scoring.")
    if duplicates := find_duplicate_names(map(str.casefold, spec.label_columns)):
        raise MocatError(f"{spec.file}: '{duplicates[0]}' is named as an outcome twice. Keep one.")
    columns = _read_columns(spec, id_mapper, manifest.accept, explain_unused=not manifest.path)
    outcome, labels, excluded = parse_outcome(columns.outcomes, spec, manifest.accept)
    groups = columns.by_role.get("group")
    patients = [
        patient
        for sample, label in labels.items()
        if label and (patient := tcga_barcodes.get_patient_id(sample))
    ]
    if patients:
        groups = patient_groups.merge_tcga_patient_groups(labels, groups or {})
    if repeated_patients := find_duplicate_names(patients):
        log.info(
            "By their barcodes, several samples are of one patient, and so one group: %d (%s).",
            len(repeated_patients),
            format_list(repeated_patients, 3),
        )
    labelled_candidates = {
        name: {sample: cell for sample, cell in cells.items() if labels[sample]}
        for name, cells in columns.person_id_candidates.items()
    }
    if ungrouped_column := patient_groups.find_ungrouped_person_column(
        labelled_candidates, groups or {}
    ):
        name, counts = ungrouped_column
        location = _format_manifest_location(manifest)
        raise MocatError(
            f"{spec.file}: column '{name}' looks like people with several samples ({counts}), and a"
            f" model would be tested on people that it has seen. {location} add"
            f" `group: {quote_yaml_scalar(name)}`; or `group: none` if its values are not people."
        )
    subgroups = {
        role: cells for role, cells in columns.by_role.items() if role not in ("group", "split")
    }
    split = columns.by_role.get("split")
    return LabelTable(labels, groups, split, excluded, outcome, subgroups, columns.batches)


def open_labels(spec: LabelSpec) -> Table:
    """Open the labels table of `spec`, keeping its cells as text."""
    column_names = [
        *spec.label_columns,
        _get_group_column(spec) or "group",
        spec.split or "split",
    ]
    if spec.site:
        column_names.append(spec.site)
    expected = ExpectedNames(features=NameIndex(column_names), keep_other_features=True)
    return Table(spec.file, spec, expected, keep_text=True)


def check_labels(labels: LabelTable, manifest: Manifest) -> None:
    """Raise if the class column is unsuitable for training a new model."""
    spec = manifest.labels
    assert spec is not None
    if not spec.column:
        return
    location = None if isinstance(spec.file, InMemoryTable) else _format_manifest_location(manifest)
    class_cells = (label.split(LABEL_SEPARATOR)[0] for label in labels.labels.values())
    classes = list(filter(None, class_cells))
    if not spec.classes:
        _check_is_classification(classes, spec, location)
    ambiguous = missing_codes.find_ambiguous_classes(classes)
    check_class_names(
        classes, spec.file, location, is_listed=bool(spec.classes), ambiguous=ambiguous
    )


def _check_is_classification(classes: list[str], spec: LabelSpec, location: str | None) -> None:
    """Raise if `classes` are measurements, or a status whose censoring would be ignored.

    `location` is the result of `_format_manifest_location`, or None for in-memory labels.
    """
    quoted_column = quote_yaml_scalar(spec.column)
    distinct_classes = sorted(set(classes))
    if outcome_detection.is_numeric_outcome(classes):
        advice = "Give them as `numeric=`."
        if location:
            advice = (
                f"{location} write `numeric: [{quoted_column}]` in place of `column`; or list the"
                " classes under `classes`."
            )
        raise MocatError(
            f"{spec.file}: '{spec.column}' has {len(distinct_classes):,} different numbers, so it"
            f" is a measurement and not classes. {advice}"
        )
    if not location or len(distinct_classes) > outcome_detection.MAX_STATUS_COUNT:
        return
    event_labels = outcome_detection.infer_event_values(distinct_classes)
    table = open_labels(spec)
    names = list(table.get_data_columns().values())
    time_column = None
    if outcome_detection.is_status(distinct_classes):
        time_column = outcome_detection.find_time_for_status(spec.column, names)
    if not time_column and (stem_times := outcome_detection.list_stem_times(spec.column, names)):
        time_column = outcome_detection.find_stem_time(
            spec.column, table.read_text_columns([spec.column, *stem_times])
        )
    # Dead and Alive are a status under any name.
    if (
        not time_column
        and outcome_detection.is_status(distinct_classes)
        and any(
            outcome_detection.EVENT_VALUE.fullmatch(make_level_key(label))
            for label in event_labels or ()
        )
    ):
        time_column = outcome_detection.find_time_for_status("status", names)
    if time_column:
        yaml_values = (
            ", ".join(map(quote_yaml_scalar, event_labels)) if event_labels else "THE_EVENT"
        )
        event = f"{{column: {quoted_column}, value: [{yaml_values}]}}"
        if event_labels == []:
            event = quoted_column
        raise MocatError(
            f"{spec.file}: '{spec.column}' looks like the status of a survival outcome, beside its"
            f" time '{time_column}'. As classes, its censoring would be ignored. {location}"
            f" write `time: {quote_yaml_scalar(time_column)}` and `event: {event}` in place of"
            " `column`; or if they are classes, add `classes:"
            f" [{', '.join(map(quote_yaml_scalar, distinct_classes))}]`."
        )


def _format_manifest_location(manifest: Manifest) -> str:
    """Return the start of a sentence that tells the user where to add a key of `labels`."""
    if manifest.path:
        return "Under `labels` in the manifest,"
    return "Draft a manifest with `mocat data init`, and under `labels`"


def _get_group_column(spec: LabelSpec) -> str | None:
    return None if (spec.group or "").lower() == patient_groups.NO_GROUP else spec.group


def _list_time_names(table: Table, names: Collection[str]) -> list[str]:
    """Return the unique `names` that could be other time columns of the survival outcome."""
    counts = Counter(table.get_data_columns().values())
    is_narrow = len(counts) <= MAX_SEARCHED_COLUMN_COUNT
    return [
        name
        for name in filter(None, names)
        if counts[name] == 1 and (is_narrow or time_columns.is_time_name(name))
    ]


def _read_columns(
    spec: LabelSpec, id_mapper: SampleIdMapper, accepted: Collection[str], explain_unused: bool
) -> _LabelColumns:
    """Read the columns of the labels table that training uses or checks.

    `explain_unused` adds messages about missing and unused columns, for a cohort with no manifest.
    """
    table = open_labels(spec)
    outcome_names = spec.label_columns
    if explain_unused and not table.select_existing_columns(outcome_names):
        raise table.make_error(
            f"there is no '{outcome_names[0]}' column, only {format_list(table.columns)}. Name the"
            " column of classes 'label', or name the outcome in a manifest: `mocat data init`"
            " drafts one."
        )
    name_by_role = {}
    for role, declared_name in (("group", spec.group), ("split", spec.split)):
        # A column called "group" is often the label itself.
        if declared_name or (
            table.select_existing_columns([role]) and role not in map(str.lower, outcome_names)
        ):
            name_by_role[role] = declared_name or role
    if spec.group and not _get_group_column(spec):
        del name_by_role["group"]
    if spec.site:
        name_by_role["site"] = spec.site
    name_counts = Counter(name.lower() for name in table.get_data_columns().values())
    assigned_names = [name.lower() for name in (*outcome_names, *name_by_role.values())]
    name_by_role |= {
        name: name
        for name in DEMOGRAPHIC_COLUMNS
        if name_counts[name] == 1 and name not in assigned_names
    }
    used_names = [*outcome_names, *name_by_role.values()]
    unused_names = [
        name
        for name in table.get_data_columns().values()
        if name.lower() not in map(str.lower, used_names)
    ]
    if unused_names and explain_unused:
        log.info(
            "Not used from %s: %s. If samples share a patient, name that column 'group'.",
            Path(table.source).name,
            format_list(unused_names),
        )
    person_id_names = (
        [] if spec.group else patient_groups.list_candidate_id_columns(table, used_names)
    )
    batch_names = [
        name
        for name in unused_names
        if name_counts[name.lower()] == 1
        and BATCH_NAME.match(patient_groups.normalize_column_name(name))
    ]
    time_names = _list_time_names(table, unused_names) if spec.time else []
    names = dict.fromkeys([*used_names, *person_id_names, *batch_names, *time_names])
    raw_columns = table.read_text_columns(list(names))
    follow_up.check_not_dates(raw_columns, spec, accepted)
    duration_names = [] if spec.has_dates else spec.time_columns
    if spec.entry and not delayed_entry.has_entry_dates(raw_columns[spec.entry], spec, accepted):
        duration_names.append(spec.entry)
    if numeric_names := [*spec.numeric, *duration_names]:
        numbers = read_numbers(open_labels(spec), numeric_names)
        raw_columns |= {
            name: {sample: numbers[name].get(sample, "") for sample in raw_columns[name]}
            for name in numeric_names
        }
    id_map = id_mapper.map_label_ids(list(raw_columns[outcome_names[0]]), spec)
    columns = {
        name: {cohort_id: cells[file_id] for file_id, cohort_id in id_map.items()}
        for name, cells in raw_columns.items()
    }
    return _LabelColumns(
        outcomes={name: columns[name] for name in (*outcome_names, *time_names)},
        by_role={role: columns[name] for role, name in name_by_role.items()},
        person_id_candidates={name: columns[name] for name in person_id_names},
        batches={name: columns[name] for name in batch_names},
    )
