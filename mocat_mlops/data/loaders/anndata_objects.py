"""Conversion of the Python API's AnnData and MuData arguments to views and outcome columns."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from mocat_mlops.data.manifest.models import TimeColumns, ViewSpec
from mocat_mlops.data.tables.anndata import (
    AnnDataMatrix,
    build_obs_table,
    get_modalities,
    is_anndata_source,
)
from mocat_mlops.data.tables.grid import InMemoryTable
from mocat_mlops.errors import MocatError, format_list, format_suggestion

LayerSelection = str | Mapping[str, str] | None  # for every view that has it, or by view
TIME_KEYS = frozenset(field.name for field in fields(TimeColumns))


def is_time_mapping(argument: object) -> bool:
    """Return whether `argument` is a dict such as {"start": ..., "end": ...}, not one by sample."""
    return isinstance(argument, Mapping) and bool(argument) and argument.keys() <= TIME_KEYS


def to_views(data: Any) -> Any:
    """Return MuData's modalities by name, AnnData as the view "X", or other `data` unchanged."""
    return (get_modalities(data) or {"X": data}) if is_anndata_source(data) else data


def with_layers(views: Mapping[str, ViewSpec], layer: LayerSelection) -> dict[str, ViewSpec]:
    """Return `views` with `layer` selected in those that are AnnData objects."""
    available_layers = {
        name: AnnDataMatrix(spec.file.frame, spec.file, spec.modality, "", ()).layers
        for name, spec in views.items()
        if layer
        and isinstance(spec.file, InMemoryTable)
        and is_anndata_source(spec.file)
        and not spec.metadata
    }
    layer_by_view = layer or {}
    if isinstance(layer_by_view, str):
        # If no view has the layer, the reader raises an error that lists the available ones.
        matching_views = [view for view, layers in available_layers.items() if layer in layers]
        layer_by_view = dict.fromkeys(matching_views or available_layers, layer_by_view)
    if layer and (not layer_by_view or layer_by_view.keys() - available_layers.keys()):
        view_names = format_list(available_layers) or "none"
        raise MocatError(f"`layer` is for the views of AnnData, which are: {view_names}.")
    return {name: replace(spec, layer=layer_by_view.get(name, "")) for name, spec in views.items()}


def resolve_obs_columns(arguments: Mapping[str, Any], views: Any) -> dict[str, Any]:
    """Return `arguments` with each name, or list of names, replaced by its columns of `obs`."""
    view_objects = views.values() if isinstance(views, Mapping) else [views]
    tables = [build_obs_table(view) for view in view_objects if is_anndata_source(view)]
    if not tables:
        return dict(arguments)

    def get_column(name: str) -> Any:
        columns = [obs[name].astype(object) for obs in tables if name in obs]
        if not columns:
            column_names = [str(column_name) for obs in tables for column_name in obs]
            raise MocatError(
                f"`obs` has no column '{name}'. {format_suggestion(name, column_names)}"
            )
        merged_column = columns[0]
        for column in columns[1:]:  # A sample may lack the first view.
            merged_column = merged_column.combine_first(column)
        return merged_column

    def resolve_argument(argument: Any) -> Any:
        is_sequence = isinstance(argument, list | tuple)
        if is_sequence and argument and all(isinstance(name, str) for name in argument):
            return {name: get_column(name) for name in argument}
        if is_time_mapping(argument):
            return {key: resolve_argument(column) for key, column in argument.items()}
        return get_column(argument) if isinstance(argument, str) else argument

    return {role: resolve_argument(argument) for role, argument in arguments.items()}
