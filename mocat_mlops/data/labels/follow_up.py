"""Each sample's follow-up time, from the column or columns that `labels.time` names."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.sample_losses import (
    MISSING_TIME,
    OUTCOME_DEPENDENT_LOSS,
    StratumLoss,
    find_biased_stratum,
)
from mocat_mlops.data.labels import time_columns
from mocat_mlops.data.labels.dates import is_date_column, parse_dates
from mocat_mlops.data.labels.missing_codes import (
    MIN_SPIKE_COUNT,
    MIN_SPIKE_RATIO,
    check_numeric_codes,
)
from mocat_mlops.data.labels.time_columns import Column, format_time_line
from mocat_mlops.data.manifest.models import LabelSpec, TimeColumns
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT, infer_time_unit
from mocat_mlops.text import NUMERIC_CODE

# The fractions of times of 0, overall and within one status, from which 0 is a placeholder.
MIN_ZERO_FRACTION = 0.1
MIN_STATUS_ZERO_FRACTION = 0.5


def get_time_unit(spec: LabelSpec) -> str:
    """Return `spec.time_unit`; by default, "days" for dates and "" for durations."""
    return spec.time_unit or ("days" if spec.has_dates else "")


def get_time_name(spec: LabelSpec) -> str:
    """Return the name of the follow-up time in reports and bundles."""
    if isinstance(spec.time, str):
        return spec.time
    if spec.time.start:
        return f"{get_time_unit(spec)}_since_{spec.time.start}"
    return spec.time.event


def check_not_dates(
    columns: Mapping[str, Column], spec: LabelSpec, accepted: Collection[str]
) -> None:
    """Raise if a column that is declared as durations holds dates. `columns` is unparsed text."""
    if spec.has_dates:
        return
    for name in spec.time_columns:
        cells = list(columns[name].values())
        finding_name = f"date_as_time:{name}"
        if finding_name in accepted or not is_date_column(cells):
            continue
        starts = time_columns.find_start_columns(columns, *spec.time_columns) or ["START_DATE"]
        time = TimeColumns(end=spec.time) if isinstance(spec.time, str) else spec.time
        lines = [format_time_line(replace(time, start=start)) for start in starts[:3]]
        raise MocatError(
            f"{spec.file}: '{name}' holds dates, such as {max(cells, key=len)}, and not durations."
            f" Under `labels`, write {' or '.join(lines)}; in Python, pass such a dict as `time`."
            f" The values could instead be long durations. {format_accept_hint(finding_name)}"
        )


def check_no_time_pair(
    columns: Mapping[str, Column], events: Column, spec: LabelSpec, accepted: Collection[str]
) -> None:
    """Raise if the table has events' and censored times in two columns, and `spec` names one."""
    time = TimeColumns(end=spec.time) if isinstance(spec.time, str) else spec.time
    finding_name = f"time_column:{time.end}"
    if not time.end or finding_name in accepted:
        return
    if pair := time_columns.find_time_pair(columns, time.end, spec.survival_columns[-1], events):
        line = format_time_line(replace(pair, start=time.start))
        raise MocatError(
            f"{spec.file}: the events' times are in '{pair.event}', and the censored samples' in"
            f" '{pair.censored}', so '{time.end}' alone would lose or misdate samples. Under"
            f" `labels`, write {line}. {format_accept_hint(finding_name)}"
        )


def compute_follow_up(
    columns: Mapping[str, Column], events: Column, spec: LabelSpec, accepted: Collection[str]
) -> list[Column]:
    """Return the times and `events`, both empty for a sample that lacks either."""
    if spec.has_dates:
        durations = _subtract_dates(columns, spec)
    else:
        durations = {name: columns[name] for name in spec.time_columns}
        _check_durations(durations, spec, accepted)
    if isinstance(spec.time, str) or spec.time.end:
        (times,) = durations.values()
    else:
        times = _select_times(durations[spec.time.event], durations[spec.time.censored], events)
    _check_zero_times(times, events, spec, accepted)
    if MISSING_TIME not in accepted and OUTCOME_DEPENDENT_LOSS not in accepted:
        _check_missing_times(times, events, spec)
    return [
        {sample: cells[sample] if times[sample] and events[sample] else "" for sample in cells}
        for cells in (times, events)
    ]


def _select_times(event_times: Column, censored_times: Column, events: Column) -> Column:
    """Return each sample's time, from the column that matches its status.

    A sample that is censored by another cause may have its time in either column, so it gets the
    later one.
    """
    times = {}
    for sample, event in events.items():
        cells = [event_times[sample]]
        if event == "0":
            cells.append(censored_times[sample])
        times[sample] = max(filter(None, cells), key=float, default="")
    return times


def _subtract_dates(columns: Mapping[str, Column], spec: LabelSpec) -> dict[str, Column]:
    """Return, for each end column, the time since the start date in `spec.time_unit`."""
    start_name, *end_names = spec.time_columns
    cells = [cell for name in spec.time_columns for cell in columns[name].values()]
    ordinals = parse_dates(cells, f"{spec.file}: in {format_list(map(repr, spec.time_columns))}")
    days_per_unit = DAYS_PER_UNIT[spec.time_unit or "days"]
    durations: dict[str, Column] = {}
    for name in end_names:
        days = {
            sample: ordinals[end] - ordinals[start]
            for sample, end in columns[name].items()
            if end and (start := columns[start_name][sample])
        }
        if negative := [sample for sample, day_count in days.items() if day_count < 0]:
            raise MocatError(
                f"{spec.file}: '{name}' ({columns[name][negative[0]]}) is before '{start_name}'"
                f" ({columns[start_name][negative[0]]}) for {format_list(negative, 3)}. Correct the"
                " dates, or leave the cell empty."
            )
        durations[name] = {
            sample: str(np.float32(days[sample] / days_per_unit)) if sample in days else ""
            for sample in columns[name]
        }
    return durations


def _check_durations(
    durations: Mapping[str, Column], spec: LabelSpec, accepted: Collection[str]
) -> None:
    """Raise if the columns have different units, negative times or missing-value codes."""
    if len(set(map(infer_time_unit, durations)) - {""}) > 1:
        raise MocatError(
            f"{spec.file}: by their names, {' and '.join(map(repr, durations))} have different"
            " units. Convert one column to the unit of the other."
        )
    for name, times in durations.items():
        if negative := [sample for sample, time in times.items() if float(time or 0) < 0]:
            values = dict.fromkeys(f"{float(times[sample]):g}" for sample in negative)
            codes = list(filter(NUMERIC_CODE.fullmatch, values)) or list(values)[:5]
            raise MocatError(
                f"{spec.file}: '{name}' is a negative time ({float(times[negative[0]]):g}) for"
                f" {format_list(negative, 3)}. Correct it or leave the cell empty; or if it is a"
                f" code, add `missing: [{', '.join(codes)}]` under `labels` in a manifest."
            )
        check_numeric_codes(list(times.values()), name, spec.file, accepted)


def _check_zero_times(
    times: Column, events: Column, spec: LabelSpec, accepted: Collection[str]
) -> None:
    """Raise if 0 is far more frequent than any other time, overall or within one status."""
    finding_name = f"missing_code:{spec.time_columns[-1]}"
    if finding_name in accepted:
        return
    for codes, min_fraction, description in (
        ({"0"}, MIN_STATUS_ZERO_FRACTION, "censored samples"),
        ({"1"}, MIN_STATUS_ZERO_FRACTION, "events"),
        ({"0", "1"}, MIN_ZERO_FRACTION, "samples"),
    ):
        counts = Counter(
            float(time) for sample, time in times.items() if time and events[sample] in codes
        )
        total = counts.total()
        zero_count = counts.pop(0, 0)
        spike_count = MIN_SPIKE_RATIO * max(counts.values(), default=0)
        if zero_count >= max(MIN_SPIKE_COUNT, spike_count, min_fraction * total):
            # `missing: [0]` would also apply to an event column of 0 and 1.
            raise MocatError(
                f"{spec.file}: the time ({format_list(map(repr, spec.time_columns))}) is 0 for"
                f" {zero_count} of the {total} {description}, which looks like a code for a missing"
                " value. Fill those cells in, or leave them empty; in Python, replace 0 by NaN. It"
                f" could instead be a real value. {format_accept_hint(finding_name)}"
            )


def _check_missing_times(times: Column, events: Column, spec: LabelSpec) -> None:
    """Raise if the missing times alone are a biased loss, or most of one status lack a time."""
    tables = []
    for code, other_code, description in (("0", "1", "censored samples"), ("1", "0", "events")):
        missing, other_missing = (
            [not times[sample] for sample in events if events[sample] == status]
            for status in (code, other_code)
        )
        if not missing or not other_missing:
            return
        tables.append(
            StratumLoss(
                description, sum(missing), len(missing), sum(other_missing), len(other_missing)
            )
        )
    halved_tables = (
        table
        for table in tables
        if table.size > 2
        and 1 - table.lost_count / table.size < (1 - table.other_lost_count / table.other_size) / 2
    )
    if table := find_biased_stratum(tables) or next(halved_tables, None):
        raise MocatError(
            f"{spec.file}: the time ({format_list(map(repr, spec.time_columns))}) is empty for"
            f" {table.lost_count} of the {table.size} {table.stratum}, and leaving them out would"
            " bias the model. Fill it in; or if their times are in another column, write"
            " `time: {event: COLUMN, censored: COLUMN}` under `labels`; or to ignore"
            " censoring, name the status as `column` and list its `classes`."
            f" {format_accept_hint(MISSING_TIME)}"
        )
