"""Checks and conversions of the arguments that the API's functions share."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.loaders.anndata_objects import (
    LayerSelection,
    resolve_obs_columns,
    with_layers,
)
from mocat_mlops.data.loaders.view_discovery import discover_file_views
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.environment import log_to_stderr
from mocat_mlops.errors import MocatError

Views = Mapping[str, pd.DataFrame]
type BySample = pd.Series | Mapping[Any, Any] | str  # A string names a column of AnnData's `obs`.


def check_layer(layer: LayerSelection, data: object) -> None:
    if layer and isinstance(data, str | Path | pd.DataFrame | pd.Series):
        raise MocatError(
            "`layer` is for AnnData or MuData in memory. For a file, give its `layer` in a"
            " manifest."
        )


def wrap_dataframe(frame: object, title: str) -> InMemoryTable:
    """Return `frame` as a table source that error messages call `title`."""
    if isinstance(frame, pd.Series):  # one patient's row
        frame = frame.to_frame().T.infer_objects()
    if not isinstance(frame, pd.DataFrame):
        raise MocatError(f"{title} must be a pandas DataFrame, not a {type(frame).__name__}.")
    return InMemoryTable(frame, title)


def build_view_specs(views: Views) -> dict[str, ViewSpec]:
    if not isinstance(views, Mapping) or not views:
        raise MocatError("Give the views as a dict, such as {'rna': a DataFrame}.")
    specs = {}
    for view, frame in views.items():
        if not isinstance(view, str) or ":" in view or not view:
            raise MocatError(f"{view!r} cannot name a view: a name is text with no colon.")
        if is_anndata_source(frame):
            specs[view] = ViewSpec(file=InMemoryTable(frame, f"View '{view}'"))
            continue
        source = wrap_dataframe(frame, f"View '{view}'")
        categorical = tuple(map(str, source.frame.select_dtypes("category")))
        specs[view] = ViewSpec(file=source, categorical=categorical)
    return specs


def build_dataset_argument(
    views: pd.DataFrame | Views | str | Path,
    columns: Mapping[str, Any],
    time_unit: str | None,
    layer: LayerSelection,
    schema: Schema,
) -> str | InMemoryTable | Manifest:
    """Return one cohort for the model of `schema`. `columns` has the label arguments, by role."""
    from mocat_mlops.jobs.common.label_series import build_label_spec

    column_by_role = {role: column for role, column in columns.items() if column is not None}
    if (
        (column_by_role and isinstance(views, str | Path | pd.DataFrame))
        or list(column_by_role) == ["group"]
        or ("time" in column_by_role) != ("event" in column_by_role)
    ):
        raise MocatError(
            "Give a dict of DataFrames, alone or with labels, numeric, or time and event; or a path"
            " or one DataFrame alone."
        )
    check_layer(layer, views)
    check_time_unit(time_unit, columns["time"])
    if isinstance(views, str | Path):
        return str(views)
    if isinstance(views, pd.DataFrame):
        return InMemoryTable(views, "dataframe")
    view_specs = (
        build_view_specs(views)
        if isinstance(views, Mapping)
        else discover_file_views(InMemoryTable(views, "The data"), schema)
    )
    label_spec = None
    if column_by_role:
        label_spec = build_label_spec(resolve_obs_columns(column_by_role, views), time_unit)
    return Manifest(name="dataframes", views=with_layers(view_specs, layer), labels=label_spec)


def check_time_unit(time_unit: str | None, time: object) -> None:
    if time_unit and time is None:
        raise MocatError(
            "`time_unit` needs `time`. For files, give `time_unit` under `labels` in the manifest."
        )


def configure_logging() -> AbstractContextManager[None]:
    """Return a context that logs to standard error, unless the user has configured logging."""
    return nullcontext() if logging.getLogger("mocat_mlops").hasHandlers() else log_to_stderr()
