"""Each sample's entry time, from the column that `labels.entry` names."""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.labels import follow_up
from mocat_mlops.data.labels.dates import is_date_column, parse_dates
from mocat_mlops.data.labels.missing_codes import check_numeric_codes
from mocat_mlops.data.labels.time_columns import Column
from mocat_mlops.data.manifest.models import LabelSpec
from mocat_mlops.errors import MocatError, format_count, format_list
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT, infer_time_unit

log = logging.getLogger(__name__)

MISSING_ENTRY = "missing_entry"
LATE_ENTRY = "late_entry"


def has_entry_dates(cells: Column, spec: LabelSpec, accepted: Collection[str]) -> bool:
    """Return whether the entry column's `cells` are dates. Raise if the time has no start date."""
    finding_name = f"date_as_time:{spec.entry}"
    if finding_name in accepted or not is_date_column(list(cells.values())):
        return False
    if not spec.has_dates:
        raise MocatError(
            f"{spec.file}: the entry '{spec.entry}' holds dates, such as"
            f" {max(cells.values(), key=len)}, but the time is a duration. Give the entry as a"
            " duration from the same origin; or under `labels`, write `time: {start: COLUMN, end:"
            " COLUMN}`. The values could instead be long durations."
            f" {format_accept_hint(finding_name)}"
        )
    return True


def compute_entries(
    columns: Mapping[str, Column],
    times: Column,
    events: Column,
    spec: LabelSpec,
    accepted: Collection[str],
) -> Column:
    """Return each sample's entry in the unit of `times`, or "" for a sample that is left out.

    An entry before the origin becomes 0, because that patient was observed from the origin.
    """
    if has_entry_dates(columns[spec.entry], spec, accepted):
        cells = _subtract_start_dates(columns, spec)
    else:
        cells = columns[spec.entry]
        _check_unit(spec)
        check_numeric_codes(list(cells.values()), spec.entry, spec.file, accepted)
    timed = [sample for sample, time in times.items() if time]
    entries = {sample: float(cells[sample]) for sample in timed if cells[sample]}
    missing = [sample for sample in timed if sample not in entries]
    late = [
        sample for sample, entry in entries.items() if entry > 0 and entry >= float(times[sample])
    ]
    if missing and MISSING_ENTRY not in accepted:
        raise MocatError(
            f"{spec.file}: the entry '{spec.entry}' is empty for {len(missing):,} of"
            f" {format_count(len(timed), 'sample')} ({format_list(missing, 3)}). Fill it in, with 0"
            " (or the start date) for a patient who was observed from the start. Otherwise they"
            f" must be left out. {format_accept_hint(MISSING_ENTRY)}"
        )
    if late and LATE_ENTRY not in accepted:
        raise MocatError(
            f"{spec.file}: the entry '{spec.entry}' ({entries[late[0]]:g}) is not before the time"
            f" '{follow_up.get_time_name(spec)}' ({float(times[late[0]]):g}) for {len(late):,} of"
            f" {format_count(len(timed), 'sample')} ({format_list(late, 3)}). Give both from the"
            " same origin, in the same unit. If they are right, these patients were never at risk"
            f" and must be left out. {format_accept_hint(LATE_ENTRY)}"
        )
    for reason, samples in (
        ("with no entry", missing),
        ("whose entry is not before its time", late),
    ):
        strata = {sample: "event" if events[sample] == "1" else "censored" for sample in samples}
        record_exclusion("sample", reason, samples, strata)
    if early_count := sum(entry < 0 for entry in entries.values()):
        log.warning(
            "%s: the entry '%s' is before the origin for %s, and counts as 0 there.",
            spec.file,
            spec.entry,
            format_count(early_count, "sample"),
        )
    usable = entries.keys() - late
    return {
        sample: (cells[sample] if entries[sample] > 0 else "0") if sample in usable else ""
        for sample in times
    }


def _subtract_start_dates(columns: Mapping[str, Column], spec: LabelSpec) -> Column:
    """Return the time from the start date to the entry date, in the unit of the time."""
    names = [*spec.time_columns, spec.entry]
    # The order of day and month is inferred from all of the dates.
    ordinals = parse_dates(
        [cell for name in names for cell in columns[name].values()],
        f"{spec.file}: in {format_list(map(repr, names))}",
    )
    days_per_unit = DAYS_PER_UNIT[follow_up.get_time_unit(spec)]
    starts = columns[names[0]]
    return {
        sample: str(np.float32((ordinals[entry] - ordinals[starts[sample]]) / days_per_unit))
        if entry and starts[sample]
        else ""
        for sample, entry in columns[spec.entry].items()
    }


def _check_unit(spec: LabelSpec) -> None:
    """Raise if the entry column's name states another unit than that of the time."""
    time_name = follow_up.get_time_name(spec)
    time_unit = follow_up.get_time_unit(spec) or infer_time_unit(time_name)
    entry_unit = infer_time_unit(spec.entry)
    if time_unit and entry_unit and time_unit != entry_unit:
        raise MocatError(
            f"{spec.file}: by its name, the entry '{spec.entry}' is in {entry_unit}, but the time"
            f" '{time_name}' is in {time_unit}. Convert one column to the unit of the other."
        )
