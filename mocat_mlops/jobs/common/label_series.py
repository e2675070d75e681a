"""The Python API's outcome arguments, as the `labels` section of a manifest."""

from collections.abc import Iterator, Mapping
from typing import Any, cast, get_args

import pandas as pd

from mocat_mlops.data.loaders.anndata_objects import TIME_KEYS, is_time_mapping
from mocat_mlops.data.manifest.models import EventSpec, LabelSpec, TimeColumns, TimeUnit
from mocat_mlops.data.tables.grid import InMemoryTable
from mocat_mlops.data.tables.number_format import format_cell
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT

NON_OUTCOME_ROLES = ("group", "site", "split")


def build_label_spec(arguments: Mapping[str, Any], time_unit: str | None = None) -> LabelSpec:
    """Return the labels for `arguments`, by role. An outcome keeps the name of its Series."""
    if time_unit is not None and (time_unit not in get_args(TimeUnit) or "time" not in arguments):
        raise MocatError(
            f"time_unit needs time, and must be one of {', '.join(get_args(TimeUnit))}; got"
            f" {time_unit!r}."
        )
    if "entry" in arguments and "time" not in arguments:
        raise MocatError("entry needs time and event.")
    series: dict[str, Any] = {}
    names: dict[str, list[str]] = {}
    for role, title, column in _iterate_columns(arguments):
        if not isinstance(column, pd.Series | Mapping):
            raise MocatError(f"Give each {role} by its sample's id: as a pandas Series, or a dict.")
        name = format_cell(title)
        if role in NON_OUTCOME_ROLES or name.lower() in ("", "sample", *NON_OUTCOME_ROLES):
            name = role
        if name in series and role.endswith("_time"):
            name = f"{name}_{role}"
        if name in series:
            raise MocatError(f"Two outcomes are named '{name}'. Rename one.")
        series[name] = pd.Series(column).rename(index=format_cell)
        if series[name].dtype.kind == "m" and role.endswith(("time", "entry")):
            time_unit = time_unit or "days"
            series[name] /= pd.Timedelta(days=DAYS_PER_UNIT[time_unit])
        names.setdefault(role, []).append(name)
        if not (index := series[name].index).is_unique:
            duplicate = index[index.duplicated()][0]
            raise MocatError(f"Duplicate sample id '{duplicate}' among the {role}s.")
    frame = pd.DataFrame(series).rename_axis("sample").reset_index()
    # NaT would be read as text.
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(["datetime", "datetimetz"]), "string"))
    return LabelSpec(
        file=InMemoryTable(frame, "The labels"),
        column="".join(names.get("label", ())),
        numeric=tuple(names.get("number", ())),
        site="".join(names.get("site", ())) or None,
        time=_build_time(names),
        time_unit=cast("TimeUnit | None", time_unit),
        event=EventSpec(column=names["event"][0]) if "event" in names else None,
        entry="".join(names.get("entry", ())),
    )


def _iterate_columns(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the role, title and values of each column."""
    for role, argument in arguments.items():
        if role == "time" and is_time_mapping(argument):
            for key, column in argument.items():
                yield f"{key}_time", getattr(column, "name", None), column
            continue
        is_table = isinstance(argument, pd.DataFrame) and (
            role == "number" or argument.shape[1] == 1
        )
        if role == "number" and isinstance(argument, Mapping) and argument:
            is_table = all(isinstance(column, pd.Series | Mapping) for column in argument.values())
        if is_table:
            yield from ((role, title, column) for title, column in argument.items())
        else:
            yield role, getattr(argument, "name", None), argument


def _build_time(names: Mapping[str, list[str]]) -> str | TimeColumns:
    keys = {key: names[f"{key}_time"][0] for key in TIME_KEYS if f"{key}_time" in names}
    if not keys:
        return "".join(names.get("time", ()))
    time = TimeColumns(**keys)
    try:
        time.check_keys()
    except ValueError as error:
        raise MocatError(f"time: {error}") from error
    return time
