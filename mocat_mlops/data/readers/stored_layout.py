"""The layout keys that a model stores, so that scoring a file of that layout needs no manifest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.schema import TABLE_LAYOUT_KEYS
from mocat_mlops.data.files.glob_patterns import (
    SAMPLE_PLACEHOLDER,
    extract_sample_id,
    generalize_directory,
)
from mocat_mlops.data.files.streams import STANDARD_INPUT
from mocat_mlops.data.labels.patient_groups import PERSON_NAME
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.genotypes.reader import is_genotype_file
from mocat_mlops.data.readers.row_rule_inference import PASSED_FILTERS, add_inferred_rules
from mocat_mlops.data.readers.sample_files import find_sample_files
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Grid
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.orientation import ID_LIKE, is_text
from mocat_mlops.errors import MocatError

FILE_NAMES_KEY = "file_names"  # the pattern of per-sample files, from the id's path component on
# Present if training inferred row rules. Scoring then infers them too, for columns that are new.
INFER_ROW_RULES_KEY = "infer_row_rules"
_ROW_RULE_KEYS = ("keep_rows", "drop_rows", "repeated_features")
_LONG_KEYS = (
    "sample_column",
    "feature_column",
    "value_column",
    "presence",
    "absent",
    "header",
    *_ROW_RULE_KEYS,
)
_SAMPLE_COLUMN_KEYS = ("sample_columns", "id_column", *_ROW_RULE_KEYS)
_STACKED_HEADER_KEYS = ("header_row", "id_column", *_ROW_RULE_KEYS)
_ANNDATA_KEYS = ("modality", "layer", "feature_column", "repeated_features")
_DEFAULT_SPEC = ViewSpec(file=Path())


def extract_stored_layout(spec: ViewSpec) -> dict[str, Any]:
    """Return the layout keys of `spec` as JSON values, without directory names or sample ids."""
    keys: tuple[str, ...] = ()
    if is_anndata_source(spec.file) and not spec.metadata:
        keys = _ANNDATA_KEYS
    elif spec.header_row:
        keys = _STACKED_HEADER_KEYS
    elif spec.is_long:
        keys = _LONG_KEYS
    elif spec.sample_columns:
        keys = _SAMPLE_COLUMN_KEYS
    layout: dict[str, Any] = {}
    # Without these patterns, the annotation columns would be scored as samples.
    annotation_patterns = [name for name in spec.annotation_columns if "*" in name]
    if annotation_patterns and spec.orientation == "samples_in_columns":
        layout["annotation_columns"] = annotation_patterns
    for key in (*keys, "not_detected", "dosages"):
        setting = getattr(spec, key)
        if isinstance(setting, Mapping):
            setting = {
                column: list(patterns)
                for column, patterns in setting.items()
                if not _is_id_column(column, spec)
            }
        if setting != getattr(_DEFAULT_SPEC, key):
            layout[key] = list(setting) if isinstance(setting, tuple) else setting
    if spec.is_long and isinstance(spec.file, Path) and SAMPLE_PLACEHOLDER in str(spec.file):
        id_index = next(
            index for index, part in enumerate(spec.file.parts) if SAMPLE_PLACEHOLDER in part
        )
        layout[FILE_NAMES_KEY] = "/".join(spec.file.parts[id_index:])
    elif spec.is_long and isinstance(spec.file, Path) and not spec.sample_column:
        layout[FILE_NAMES_KEY] = "*"
    if spec.presence or spec.header_row or (spec.is_long and spec.sample_column):
        layout[INFER_ROW_RULES_KEY] = True
    return layout


def _is_id_column(column: str, spec: ViewSpec) -> bool:
    words = column.lower().replace("_", " ")
    has_id_name = (
        ID_NAME.fullmatch(column) or ID_LIKE.search(column) or PERSON_NAME.fullmatch(words)
    )
    # With `header_row`, samples are rows. In the other stored layouts, `id_column` names features.
    id_columns = [spec.sample_column, *(spec.id_columns if spec.header_row else ())]
    is_title_column = column.lower() == spec.header_row.lower()
    return column in NameIndex(id_columns) or is_title_column or bool(has_id_name)


def apply_stored_layout(spec: ViewSpec, layout: Mapping[str, Any]) -> ViewSpec:
    """Return `spec` with its unset keys taken from `layout`, if its file matches that layout."""
    # `add_inferred_rules` restores the rule on FILTER, if this file has that column.
    if keep_rules := layout.get("keep_rows"):
        keep_rules = {
            column: patterns
            for column, patterns in keep_rules.items()
            if tuple(patterns) != PASSED_FILTERS
        }
        layout = {**layout, "keep_rows": keep_rules}
    keys = ["dosages"] if isinstance(spec.file, Path) and is_genotype_file(spec.file) else []
    if is_anndata_source(spec.file):
        if not (spec.metadata or _is_tabular(layout)):
            keys += _ANNDATA_KEYS
    elif spec.is_long or spec.sample_columns or spec.header_row:
        # The manifest states the layout. Unless it has `keep_rows`, silent variants stay 0.
        rule_layout = {"presence": True, "feature_column": list(layout.get("keep_rows", ()))}
        if spec.presence and matches_stored_layout(spec, rule_layout):
            keys.append("keep_rows")
    elif _is_tabular(layout) and matches_stored_layout(spec, layout):
        keys += [*_LONG_KEYS, *_SAMPLE_COLUMN_KEYS, *_STACKED_HEADER_KEYS, "annotation_columns"]
        layout = _adapt_to_columns(layout, _open_as_stored(spec, layout).columns)
    stored_settings: dict[str, Any] = {}
    for key in keys:
        if key in layout and getattr(spec, key) == getattr(_DEFAULT_SPEC, key):
            setting = layout[key]
            stored_settings[key] = tuple(setting) if isinstance(setting, list) else setting
    spec = replace(spec, **stored_settings)
    if layout.get(INFER_ROW_RULES_KEY):
        return add_inferred_rules(spec, exempt_columns=layout.get("keep_rows", ()))
    return spec


def _adapt_to_columns(layout: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Return `layout` for a file with these `columns`, as of another batch or program version."""
    from mocat_mlops.data.readers.vendor_formats import detect_vendor_format

    adapted = dict(layout)
    if pattern := layout.get("sample_columns"):
        adapted["sample_columns"] = _find_sample_pattern(pattern, columns)
    column_names = NameIndex(columns)
    stored_rules = layout.get("drop_rows", {})
    rules = {column: values for column, values in stored_rules.items() if column in column_names}
    # A flag may have been renamed, as MaxQuant's Reverse to Decoy.
    if len(rules) < len(stored_rules) and (match := detect_vendor_format(columns)):
        ruled_columns = NameIndex([*rules, *layout.get("keep_rows", ())])
        for column, values in match[1].get("drop_rows", {}).items():
            if column not in ruled_columns:
                rules[column] = [values] if isinstance(values, str) else values
    return adapted | {"drop_rows": rules}


def _find_sample_pattern(pattern: str, columns: Sequence[str]) -> str | None:
    """Return `pattern`, in any directory if that matches more columns. None if it matches none."""
    counts = {
        candidate: sum(bool(extract_sample_id(name, candidate)) for name in columns)
        for candidate in (pattern, generalize_directory(pattern))
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _get_named_columns(layout: Mapping[str, Any]) -> list[str]:
    columns = [layout[key] for key in ("sample_column", "value_column") if key in layout]
    return [*columns, *layout.get("feature_column", ())]


def _open_as_stored(spec: ViewSpec, layout: Mapping[str, Any]) -> Grid:
    """Open the file of `spec`, or the first of its files, with the header that `layout` has."""
    file = spec.file
    if isinstance(file, Path):
        file = find_sample_files(file, one_per_sample=False)[0][1]
    header_keys = {"header": layout.get("header", True), "header_row": layout.get("header_row", "")}
    return open_grid(file, replace(spec, **header_keys, presence=True), _get_named_columns(layout))


def _is_tabular(layout: Mapping[str, Any]) -> bool:
    return bool(layout.keys() & TABLE_LAYOUT_KEYS)


def matches_stored_layout(spec: ViewSpec, layout: Mapping[str, Any]) -> bool:
    """Return whether `layout` is that of a table, and `spec.file` has the columns that it names."""
    file = spec.file
    if not _is_tabular(layout) or is_anndata_source(file):
        return False
    with suppress(MocatError):
        if isinstance(file, Path) and (
            file == STANDARD_INPUT or file.is_fifo() or is_genotype_file(file)
        ):
            return False  # A pipe cannot be inspected before it is read.
        required_columns = _get_named_columns(layout)
        has_header = layout.get("header", True)
        grid = _open_as_stored(spec, layout)
        if "header_row" in layout:
            return True
        if pattern := layout.get("sample_columns"):
            return _find_sample_pattern(pattern, grid.columns) is not None
        if "annotation_columns" in layout:
            return bool(grid.match_columns(layout["annotation_columns"]))
        last_number = max((int(name) for name in required_columns if name.isdecimal()), default=0)
        if last_number and not has_header:
            # Any table has numbered columns, but only a headerless one starts with a number.
            is_width_valid = last_number <= len(grid.columns) <= 4
            return is_width_valid and not is_text(grid.get_preview(last_number - 1)[:1])
        # The last column may be required_columns by its number.
        column_names = NameIndex([*grid.columns, str(len(grid.columns))])
        return all(name in column_names for name in required_columns)
    return False
