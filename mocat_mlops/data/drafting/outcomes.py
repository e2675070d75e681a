"""Drafting the `labels` section: the keys for each outcome, the patient groups and the site."""

import re
from collections.abc import Mapping
from dataclasses import replace

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.drafting.label_sheet import (
    CellsBySample,
    LabelSheet,
    OutcomeColumns,
    format_value_counts,
)
from mocat_mlops.data.drafting.survival_columns import (
    encode_events,
    find_event_values,
    find_follow_up_columns,
    is_status_column,
)
from mocat_mlops.data.drafting.yaml_writer import format_value
from mocat_mlops.data.labels import outcome_detection, patient_groups, time_columns
from mocat_mlops.data.labels.dates import is_date_column
from mocat_mlops.data.labels.missing_codes import find_missing_classes
from mocat_mlops.data.manifest.models import TimeColumns
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.classification.class_names import PLACEHOLDER_PATTERN
from mocat_mlops.outcomes.survival.time_units import infer_time_unit

# These match a column's name as lower-case words.
SITE_NAME = re.compile(
    r"(.* )?(site|cent(er|re)|hospital|institution|clinic|lab|tss)( (id|code|name))?"
)
ANATOMICAL_SITE_NAME = re.compile(
    r"tumou?r|primary|metasta|anatom|body|biopsy|disease|icd|relapse|origin"
)


def add_outcome_keys(sheet: LabelSheet, requested: OutcomeColumns) -> None:
    """Add the keys for the `requested` outcomes, the patient group and the site to `sheet`.

    A requested label that holds a status, a follow-up time or numbers becomes that outcome type.
    """
    columns = sheet.read_columns()
    column_names = NameIndex(columns)
    times_by_event = find_follow_up_columns(columns)
    requested_event, _, event_value = (requested.event or "").partition("=")
    label = column_names.find_name(requested.label or "") or ""
    time = column_names.find_name(requested.time or "") or ""
    event = column_names.find_name(requested_event) or ""
    numeric = [column_names.find_name(name) or name for name in requested.numeric]
    for name in filter(None, [label, event]):
        if stem_time := outcome_detection.find_stem_time(name, columns):
            times_by_event.setdefault(name, [stem_time])
    is_status = label in times_by_event or (label and time and is_status_column(columns[label]))
    if is_status and not event:
        event = label
        label = ""
    elif [label] in times_by_event.values() and not time:
        # A numeric outcome would ignore the censoring.
        time = label
        label = ""
    elif label and outcome_detection.is_numeric_outcome(columns[label].values()):
        numeric = [label, *numeric]
        label = ""
    times = [time] if time else times_by_event.get(event, [])
    events = [event] if event else [name for name in times_by_event if time in times_by_event[name]]
    if (time or event) and not len(times) == len(events) == 1:
        missing_option = "--event" if time else "--time"
        choices = events if time else times
        hint = f", which could be {' or '.join(choices)}" if choices else ""
        raise MocatError(f"{sheet.file.path}: survival needs {missing_option} too{hint}.")
    time = "".join(times)  # Each list has at most one entry.
    event = "".join(events)
    sheet.outcome_columns = list(filter(None, [label, *numeric, time, event]))
    _add_group(sheet)
    infinite_cells = {
        cell
        for name in filter(None, [*numeric, time])
        for cell in columns[name].values()
        if NUMBER.fullmatch(cell) and "inf" in cell.lower()
    }
    if infinite_cells:
        sheet.keys["missing"] = (*sheet.keys.get("missing", ()), *sorted(infinite_cells))
    sheet.keys |= {"column": label or None, "numeric": tuple(numeric) or None, "time": time or None}
    classes = []
    if label:
        class_by_sample = _get_class_cells(sheet, columns, label)
        sheet.notes["column"] = format_value_counts(class_by_sample)
        classes = list(class_by_sample.values())
    if outcome_detection.is_status(classes) and outcome_detection.find_time_for_status(
        label, columns
    ):
        sheet.keys["classes"] = tuple(sorted(set(classes) - {""}))
        sheet.notes["classes"] = "ignores censoring; survival needs everyone's time"
    if event:
        _add_event(sheet, event, columns[event], event_value)
        event_by_sample = encode_events(event, columns[event], event_value)
        pair = time_columns.find_time_pair(columns, time, event, event_by_sample)
        start = column_names.find_name(requested.start or "")
        _add_time(sheet, columns, pair or TimeColumns(end=time), start)
    elif requested.start:
        raise MocatError("--start needs --time and --event too.")
    _add_site_hint(sheet, columns)


def _get_class_cells(
    sheet: LabelSheet, columns: Mapping[str, CellsBySample], label: str
) -> CellsBySample:
    codes = find_missing_classes(columns[label].values(), replace(sheet.spec, column=label))
    return {sample: cell for sample, cell in columns[label].items() if cell not in codes}


def _add_time(
    sheet: LabelSheet, columns: Mapping[str, CellsBySample], time: TimeColumns, start: str | None
) -> None:
    """Draft `time`, with its start date if it holds dates."""
    name = time.end or time.censored
    if not start and is_date_column(list(columns[name].values())):
        starts = time_columns.find_start_columns(columns, *time.to_dict().values())
        if len(starts) > 1:
            raise MocatError(
                f"{sheet.file.path}: '{name}' holds dates. Name the date that follow-up starts"
                f" from with --start, which could be {' or '.join(starts)}."
            )
        start = "".join(starts)  # With none, `data check` explains what is missing.
    time = replace(time, start=start or "")
    names = list(time.to_dict().values())
    sheet.outcome_columns = list(dict.fromkeys([*sheet.outcome_columns, *names]))
    if len(names) > 1:
        sheet.keys["time"] = time.to_dict()
    if start:
        sheet.keys["time_unit"] = "days"
    elif unit := infer_time_unit(name):
        # The name already sets the unit. Declaring it would disable the check against a model's.
        sheet.notes["time"] = f"in {unit}, by its name; if not, add `time_unit`"


def _add_site_hint(sheet: LabelSheet, columns: Mapping[str, CellsBySample]) -> None:
    """Suggest the first column that seems to name each sample's hospital or lab as `site`."""
    for name, cells in columns.items():
        name_words = patient_groups.normalize_column_name(name)
        site_count = len(set(cells.values()) - {""})
        is_site = SITE_NAME.fullmatch(name_words) and not ANATOMICAL_SITE_NAME.search(name_words)
        if is_site and name not in sheet.outcome_columns and 2 <= site_count <= len(cells) / 3:
            site = format_value(name)
            sheet.hints.append(f"site: {site}  # {site_count} sites; to be tested on new ones")
            break


def _add_event(sheet: LabelSheet, name: str, cells: CellsBySample, event_value: str) -> None:
    """Draft `event` for column `name`. `event_value` is the user's value for the event, or ""."""
    values = find_event_values(name, cells, event_value)
    if placeholders := sorted(
        set(filter(PLACEHOLDER_PATTERN.fullmatch, cells.values())) - {event_value}
    ):
        sheet.keys["missing"] = (*sheet.keys.get("missing", ()), *placeholders)
    sheet.keys["event"] = name
    sheet.notes["event"] = format_value_counts(cells)
    if values != []:
        sheet.keys["event"] = {"column": name, "value": tuple(values) if values else None}
    if values is None:
        codes = " or ".join(sorted(set(cells.values()) - {""}))
        sheet.hints.append(f"  value:  # Fill in which is the event: {codes}")


def _add_group(sheet: LabelSheet) -> None:
    """Draft `group` if a column shows that some patients have several samples."""
    table = sheet.open_table()
    is_group_an_outcome = "group" in map(str.lower, sheet.outcome_columns)
    group_columns = [] if is_group_an_outcome else table.select_existing_columns(["group"])
    id_columns = patient_groups.list_candidate_id_columns(
        table, [*sheet.outcome_columns, "group", "split"]
    )
    cells = table.read_text_columns([*group_columns, *id_columns])
    id_cells = {name: cells[name] for name in id_columns}
    if match := patient_groups.find_ungrouped_person_column(id_cells, cells.get("group", {})):
        sheet.keys["group"] = match[0]
        sheet.notes["group"] = f"{match[1]}; write `none` if those are not people"
