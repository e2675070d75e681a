"""Finding the columns of a survival time in the labels table, by their names and cells."""

import re
from collections.abc import Mapping
from statistics import median

from mocat_mlops.data.labels.dates import is_date_column
from mocat_mlops.data.labels.patient_groups import normalize_column_name
from mocat_mlops.data.manifest.models import TimeColumns
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.outcomes.survival.time_units import infer_time_unit
from mocat_mlops.text import quote_yaml_scalar

Column = Mapping[str, str]  # by sample; empty text is a missing value

# These match a column's name as lower-case words.
LAST_CONTACT_NAME = re.compile(r"follow ?up|tolast|\b(fu|lfu|fup|contact|last|censor\w*)\b")
EVENT_TIME_NAME = re.compile(r"\b(\w*death|dod|died|event|relapse|recurrence|progression)\b")
RELAPSE_NAME = re.compile(r"relaps|recur|progress|\b(dfs|rfs|pfs|efs|dmfs|pfi|dfi|ttp)\b")
NOT_TIME_NAME = re.compile(r"\b(age\w*|cause|status|(year|month|day) of)\b")
DURATION_NAME = re.compile(r"\b(\w*time|to|days?|weeks|months|years|(day|month|year)sto\w+)\b")
DATE_NAME = re.compile(r"date|\b(\w*dt|dtc|dod|dx|start|end)\b")
START_NAME = re.compile(r"diagnos|surgery|random|enrol|baseline|start|entry|index|\b(dx|op)\b")
BIRTH_NAME = re.compile(r"birth|\b(dob|born)\b")
# The fractions of events and of censored samples with a value in an event-time column.
MIN_EVENT_FRACTION = 0.5
MAX_CENSORED_FRACTION = 0.03
# Among the events with both times, the event is rarely before the last contact.
MIN_ORDERED_FRACTION = 0.9
MIN_PAIRED_COUNT = 5
MAX_CODE_COUNT = 5
MAX_TIME_RATIO = 6  # A larger median ratio means different units.


def is_time_name(name: str) -> bool:
    """Return whether `name` could be that of a duration or a date."""
    name_words = normalize_column_name(name)
    patterns = (LAST_CONTACT_NAME, DURATION_NAME, DATE_NAME, START_NAME)
    return any(pattern.search(name_words) for pattern in patterns) and not NOT_TIME_NAME.search(
        name_words
    )


def find_start_columns(columns: Mapping[str, Column], *end_names: str) -> list[str]:
    """Return the date columns that could start the follow-up: those named so, or else all."""
    names = [
        name
        for name, cells in columns.items()
        if name not in end_names
        and is_time_name(name)
        and not any(
            pattern.search(normalize_column_name(name))
            for pattern in (BIRTH_NAME, EVENT_TIME_NAME, LAST_CONTACT_NAME)
        )
        and is_date_column(list(cells.values()))
    ]
    return [name for name in names if START_NAME.search(normalize_column_name(name))] or names


def find_time_pair(
    columns: Mapping[str, Column], time: str, event_name: str, events: Column
) -> TimeColumns | None:
    """Return the pair of event and censoring time columns that includes `time`, or None.

    An example is days_to_death and days_to_last_follow_up. `events` has "1" for an event and "0"
    for a censored sample.
    """
    time_cells = columns[time]
    names = [
        name
        for name in columns
        if name not in (time, event_name)
        and not NOT_TIME_NAME.search(normalize_column_name(name))
        and not _is_coded(columns[name])
        and len({infer_time_unit(name), infer_time_unit(time)} - {""}) < 2
    ]
    if _is_event_time(time_cells, events):
        names = [
            name
            for name in names
            if _compute_filled_fraction(columns[name], events, "0") > MIN_EVENT_FRACTION
            and (
                LAST_CONTACT_NAME.search(normalize_column_name(name))
                or (_is_follow_up_name(name) and _is_later(time_cells, columns[name]))
            )
            and _has_same_type(columns[name], time_cells)
        ]
        names.sort(key=lambda name: -_compute_filled_fraction(columns[name], events, "0"))
        names.sort(key=lambda name: not LAST_CONTACT_NAME.search(normalize_column_name(name)))
        return TimeColumns(event=time, censored=names[0]) if names else None
    is_last_contact = LAST_CONTACT_NAME.search(normalize_column_name(time))
    names = [
        name
        for name in names
        if _is_event_time(columns[name], events)
        and (
            (is_last_contact and _is_time_of_event(name, event_name))
            or (
                _is_same_endpoint(name, f"{event_name} {time}")
                and _is_later(columns[name], time_cells)
            )
        )
        and _has_same_type(columns[name], time_cells)
        and not _is_rescaled(columns[name], time_cells)
    ]
    names.sort(key=lambda name: -_compute_filled_fraction(columns[name], events, "1"))
    if names and _has_different_values(columns[names[0]], time_cells):
        return TimeColumns(event=names[0], censored=time)
    return None


def _is_coded(cells: Column) -> bool:
    """Return whether a few values repeat, as in a death flag or a cause-of-death code."""
    values = list(filter(_has_value, cells.values()))
    return len(set(values)) <= min(MAX_CODE_COUNT, len(values) / 2)


def _is_follow_up_name(name: str) -> bool:
    excluded = (START_NAME, BIRTH_NAME, RELAPSE_NAME)
    return is_time_name(name) and not any(
        pattern.search(normalize_column_name(name)) for pattern in excluded
    )


def _has_same_type(cells: Column, other_cells: Column) -> bool:
    """Return whether both columns hold dates, or both hold durations."""
    is_dates = is_date_column(list(other_cells.values()))
    return (is_dates or _is_numeric(cells)) and is_date_column(list(cells.values())) == is_dates


def _compute_ratios(cells: Column, other_cells: Column) -> list[float]:
    """Return `cells` over `other_cells`, for the samples with a nonzero number in both."""
    pairs = ((cell, other_cells.get(sample, "")) for sample, cell in cells.items())
    return [
        float(first.replace(",", ".")) / float(second.replace(",", "."))
        for first, second in pairs
        if all(NUMBER.fullmatch(cell) and _has_value(cell) for cell in (first, second))
    ]


def _is_later(event_times: Column, times: Column) -> bool:
    """Return whether `event_times` are nearly always at least `times`, in the same unit."""
    ratios = _compute_ratios(event_times, times)
    return (
        len(ratios) >= MIN_PAIRED_COUNT
        and sum(ratio >= 1 for ratio in ratios) >= MIN_ORDERED_FRACTION * len(ratios)
        and median(ratios) < MAX_TIME_RATIO
    )


def _is_rescaled(event_times: Column, times: Column) -> bool:
    """Return whether the columns have different units, by a factor that is nearly constant."""
    ratios = _compute_ratios(event_times, times)
    factor = median(ratios or [1])
    is_constant = 2 * sum(abs(ratio - factor) < factor / 20 for ratio in ratios) > len(ratios)
    return is_constant and not 1 / MAX_TIME_RATIO < factor < MAX_TIME_RATIO


def _is_same_endpoint(name: str, other_name: str) -> bool:
    return bool(RELAPSE_NAME.search(normalize_column_name(name))) == bool(
        RELAPSE_NAME.search(normalize_column_name(other_name))
    )


def _is_time_of_event(name: str, event_name: str) -> bool:
    """Return whether the column `name` is named as the time of the event `event_name`.

    The time to relapse is not the time of death, even if only patients who died have one.
    """
    name_words = normalize_column_name(name)
    is_same_endpoint = _is_same_endpoint(name, event_name)
    is_generic = "event" in name_words.split()
    return bool(EVENT_TIME_NAME.search(name_words)) and (is_same_endpoint or is_generic)


def _is_numeric(cells: Column) -> bool:
    texts = list(filter(None, cells.values()))
    return 2 * sum(bool(NUMBER.fullmatch(text)) for text in texts) > len(set(texts))


def _has_value(cell: str) -> bool:
    """Return False for text and for 0, which some exports write in place of an empty cell."""
    return any(digit in cell for digit in "123456789")


def _compute_filled_fraction(cells: Column, events: Column, code: str) -> float:
    """Return the fraction of the samples with status `code` that have a value in `cells`."""
    filled = [_has_value(cells.get(sample, "")) for sample in events if events[sample] == code]
    return sum(filled) / max(len(filled), 1)


def _is_event_time(cells: Column, events: Column) -> bool:
    """Return whether `cells` has a value for most events, and for almost no censored sample."""
    return (
        _compute_filled_fraction(cells, events, "1") >= MIN_EVENT_FRACTION
        and _compute_filled_fraction(cells, events, "0") <= MAX_CENSORED_FRACTION
        and "0" in events.values()
    )


def _has_different_values(event_times: Column, times: Column) -> bool:
    def normalize_cell(cell: str) -> str | float:
        return round(float(cell.replace(",", ".")), 2) if NUMBER.fullmatch(cell) else cell

    return any(
        normalize_cell(cell) != normalize_cell(times.get(sample, ""))
        for sample, cell in event_times.items()
        if _has_value(cell)
    )


def format_time_line(time: TimeColumns) -> str:
    """Return the manifest's line for `time`."""
    pairs = ", ".join(f"{key}: {quote_yaml_scalar(name)}" for key, name in time.to_dict().items())
    return f"`time: {{{pairs}}}`"
