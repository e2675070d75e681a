"""Reading a table of samples by features, or of features by samples, as a view."""

import logging
from collections.abc import Container
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.categories import apply_recoding
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex, find_duplicate_names
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.feature_rules import (
    LABEL_LEAK_NAME,
    RepeatedFeatureError,
    find_total_features,
)
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.data.tables.detection_limit import REFUSE
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.table import NotANumberError, Table
from mocat_mlops.errors import MocatError, format_list

log = logging.getLogger(__name__)


def read_wide_table(
    spec: ViewSpec, samples: Container[str] | None, expected_features: NameIndex | None
) -> View:
    """Read the wide table of `spec` as a view.

    The expected ids in `samples` determine its orientation. Without them, `spec.columns` or
    `expected_features` do. The table may have other features than `expected_features`.
    """
    listed_features = NameIndex([*spec.columns, *spec.categorical]) if spec.columns else None
    expected = ExpectedNames(samples, listed_features)
    if expected_features and not (spec.columns or samples):
        expected = ExpectedNames(None, expected_features, keep_other_features=True)
    table = Table(spec.file, spec, expected, keep_text=bool(spec.categorical))
    try:
        return _read_features(table, spec)
    except MocatError as error:
        if samples is None or any(sample in samples for sample in table.get_preview_ids()):
            raise
        # No id matched, so the error may be a symptom of reading in the wrong orientation.
        row_names = format_list(table.get_preview_ids(), 2)
        column_names = format_list(table.columns[-2:])
        raise type(error)(
            f"{error} Also, neither its first rows ({row_names}) nor its columns ({column_names})"
            " have the labels' ids: see `id_length` and `sample_map` for manifests."
        ) from error


def _read_features(table: Table, spec: ViewSpec) -> View:
    columns = table.get_data_columns()
    categorical_indices = table.grid.get_column_indices(spec.categorical)
    if spec.columns:
        listed_indices = table.grid.get_column_indices(spec.columns)
        columns = {index: table.columns[index] for index in (*listed_indices, *categorical_indices)}
    else:
        numeric_names = (
            name for index, name in columns.items() if index not in categorical_indices
        )
        if totals := find_total_features(table.source, numeric_names):
            columns = {
                index: name
                for index, name in columns.items()
                if name not in totals or index in categorical_indices
            }
    _check_feature_names(table, columns)
    encoders = {index: CategoryEncoder() for index in categorical_indices if index in columns}
    try:
        policy = REFUSE if encoders else ""
        rows = concatenate_blocks(
            table.iter_matrices(list(columns), encoders, lambda _: policy), table.source
        )
    except NotANumberError as error:
        hint = "Give a column of categories the dtype 'category'."
        if isinstance(spec.file, Path):
            hint = (
                "A manifest can name categories, annotations, rows to skip and words for missing:"
                " `mocat data init` drafts one."
            )
        raise MocatError(f"{error} {hint}") from error
    levels_by_feature = {}
    for index, encoder in encoders.items():
        feature = columns[index]
        # Levels are coded in alphabetical order, so that the codes do not depend on row order.
        levels = sorted(encoder.names)
        levels_by_feature[feature] = levels
        for spelling, level in encoder.name_by_variant.items():
            log.info("%s: in '%s', %r is read as %r.", table.source, feature, spelling, level)
        sorted_codes = np.array([levels.index(level) for level in encoder.names], np.float32)
        apply_recoding(rows.values[:, list(columns).index(index)], sorted_codes)
    id_source = " and ".join(f"'{name}'" for name in table.id_columns if name) or "the first column"
    orientation = "columns, features in" if table.is_transposed else "rows, ids in"
    origin = f"{Path(table.source).name}, samples in {orientation} {id_source}"
    coding = Coding(levels=levels_by_feature, missing=spec.missing)
    return View(list(columns.values()), rows, coding, origin)


def _check_feature_names(table: Table, columns: dict[int, str]) -> None:
    """Raise if `columns` is empty, or has a name that is blank, leaks the label or is repeated."""
    axis_name = "row" if table.is_transposed else "column"
    if not columns:
        raise table.make_error("there are ids but no features.")
    if unnamed_indices := [index for index, name in columns.items() if not name]:
        number = unnamed_indices[0] if table.is_transposed else unnamed_indices[0] + 1
        raise table.make_error(f"{axis_name} {number} has no name. Name it or remove it.")
    if leak := next(filter(LABEL_LEAK_NAME.fullmatch, columns.values()), None):
        raise table.make_error(f"{axis_name} '{leak}' could leak the label. Remove it.")
    if duplicates := find_duplicate_names(columns.values()):
        hint = "list more columns as `id_column`, or " if table.is_transposed else ""
        raise RepeatedFeatureError(
            f"{table.source}: duplicate feature {format_list(duplicates)}. Give each a unique"
            f" name; or, in a manifest, {hint}write `repeated_features: mean`."
        )
