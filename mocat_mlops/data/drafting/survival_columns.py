"""Pairing of status columns with follow-up time columns, and detection of event values."""

from collections import Counter
from collections.abc import Mapping

from mocat_mlops.data.drafting.label_sheet import CellsBySample
from mocat_mlops.data.labels import outcome_detection, patient_groups, time_columns
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.outcomes.classification.class_names import PLACEHOLDER_PATTERN
from mocat_mlops.text import make_level_key


def is_status_column(cells: CellsBySample) -> bool:
    return outcome_detection.is_status(
        cell for cell in cells.values() if not PLACEHOLDER_PATTERN.fullmatch(cell)
    )


def _find_time_columns(status: str, columns: Mapping[str, CellsBySample]) -> list[str]:
    """Return the follow-up time columns for `status`: one, several that match equally, or none."""
    if not is_status_column(columns[status]):
        return []
    names = [
        name
        for name, cells in columns.items()
        if any(cells.values()) and outcome_detection.find_time_for_status(status, [name])
    ]
    if paired_name := outcome_detection.find_paired_time(status, names):
        return [paired_name]
    events = encode_events(status, columns[status], "")
    pairs = {name: time_columns.find_time_pair(columns, name, status, events) for name in names}
    names = [
        pair.censored if pair else name
        for name, pair in pairs.items()
        if pair or _is_follow_up(columns[name], columns[status])
    ]
    best_matches = (
        outcome_detection.find_time_for_status(status, order) for order in (names, names[::-1])
    )
    return list(dict.fromkeys(filter(None, best_matches)))


def _is_follow_up(times: CellsBySample, statuses: CellsBySample) -> bool:
    """Return whether `times` has a number, not a calendar year, for most samples of each status.

    This rejects TCGA's days to death, which living patients lack.
    """
    time_by_sample = {
        sample: float(cell.replace(",", "."))
        for sample, cell in times.items()
        if NUMBER.fullmatch(cell)
    }
    status_counts = Counter(filter(None, statuses.values()))
    timed_counts = Counter(map(statuses.get, time_by_sample))
    is_calendar_year = all(1900 < time < 2100 for time in time_by_sample.values())
    return not is_calendar_year and all(
        2 * timed_counts[status] > count for status, count in status_counts.items()
    )


def find_follow_up_columns(columns: Mapping[str, CellsBySample]) -> dict[str, list[str]]:
    """Return the candidate follow-up time columns of each status column that has any."""
    candidates_by_status = {name: _find_time_columns(name, columns) for name in columns}
    # os_months belongs to os_status, and is therefore not a candidate for relapse.
    claimed_times = {
        time
        for status, times in candidates_by_status.items()
        for time in times
        if _has_common_word(status, time)
    }
    times_by_status = {}
    for status, candidates in candidates_by_status.items():
        times = [
            time
            for time in candidates
            if time not in claimed_times or _has_common_word(status, time)
        ]
        if times:
            times_by_status[status] = times
    return times_by_status


def _has_common_word(status_name: str, time_name: str) -> bool:
    status_words = set(patient_groups.normalize_column_name(status_name).split())
    return not status_words.isdisjoint(patient_groups.normalize_column_name(time_name).split())


def find_event_values(name: str, cells: CellsBySample, event_value: str) -> list[str] | None:
    """Return the values that mean the event: empty for 1 or true, and None if that is unclear."""
    if event_value:
        return [event_value]
    keys = set(map(make_level_key, filter(None, cells.values())))
    if outcome_detection.CDISC_CENSORING_NAME.search(name) and "0" in keys:
        return ["0"]
    observed_cells = [cell for cell in cells.values() if not PLACEHOLDER_PATTERN.fullmatch(cell)]
    values = outcome_detection.infer_event_values(observed_cells)
    return None if values == [] and outcome_detection.CENSORING_NAME.search(name) else values


def encode_events(name: str, cells: CellsBySample, event_value: str) -> CellsBySample:
    """Return "1" for each event and "0" for each censored sample; empty if that is unclear."""
    values = find_event_values(name, cells, event_value)
    if values is None:
        return {}
    event_keys = set(map(make_level_key, values)) or {"1", "true"}
    return {
        sample: str(int(make_level_key(cell) in event_keys))
        for sample, cell in cells.items()
        if cell and not PLACEHOLDER_PATTERN.fullmatch(cell)
    }
