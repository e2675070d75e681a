"""Inferring `keep_rows` and `drop_rows` for the rows that a file itself marks as invalid."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.files.streams import STANDARD_INPUT
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.sample_files import find_sample_files
from mocat_mlops.data.readers.vendor_formats import detect_vendor_format
from mocat_mlops.data.readers.view_format import ViewFormat, detect_view_format
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Grid
from mocat_mlops.errors import MocatError

QC_NAME = re.compile(r"qc|(row|col)[ _.]?check|warning|quality", re.IGNORECASE)
QC_STATUS = re.compile(r"(pass|warn|fail|exclude|flag)(ed|d|ged|ing)?", re.IGNORECASE)
FAILED_STATUSES = ("FAIL*", "EXCLUDE*", "FLAG*")
# TCGA's two values for amplified DNA describe the sample, and do not reject the call.
PASSED_FILTERS = ("PASS", ".", "", "wga", "native_wga_mix")

type PatternsByColumn = dict[str, tuple[str, ...]]  # cell patterns by column name


def is_qc_column(grid: Grid, index: int) -> bool:
    """Return whether both the name and the first cells of a column are those of a QC status."""
    if not QC_NAME.search(grid.columns[index]):
        return False
    return any(map(QC_STATUS.fullmatch, grid.get_preview(index)))


def add_inferred_rules(spec: ViewSpec, exempt_columns: Iterable[str] = ()) -> ViewSpec:
    """Return `spec` with the rules of `infer_row_rules` after its own."""
    keep_rules, drop_rules = infer_row_rules(spec, exempt_columns)
    return replace(
        spec, keep_rows={**spec.keep_rows, **keep_rules}, drop_rows={**spec.drop_rows, **drop_rules}
    )


def infer_row_rules(
    spec: ViewSpec, exempt_columns: Iterable[str] = ()
) -> tuple[PatternsByColumn, PatternsByColumn]:
    """Return `keep_rows` and `drop_rows` for the status columns that `spec` has no rule for."""
    keep_rules: PatternsByColumn = {}
    drop_rules: PatternsByColumn = {}
    with suppress(MocatError):  # The reader reports the error, with more context.
        if grid := _open_inspectable_grid(spec):
            drop_rules = _get_vendor_rules(grid, spec)
            for index, name in enumerate(grid.columns):
                if is_qc_column(grid, index):
                    drop_rules[name] = FAILED_STATUSES
            keep_rules = _infer_filter_rule(grid) if spec.presence else {}
    skipped_columns = NameIndex(
        [*spec.keep_rows, *spec.drop_rows, *spec.required_columns, *exempt_columns]
    )
    return (
        {name: patterns for name, patterns in keep_rules.items() if name not in skipped_columns},
        {name: patterns for name, patterns in drop_rules.items() if name not in skipped_columns},
    )


def _open_inspectable_grid(spec: ViewSpec) -> Grid | None:
    """Return None for a pipe, and for a view in which every column is an id or a feature."""
    has_other_columns = spec.annotation_columns or spec.sample_columns or spec.header_row
    if not (spec.is_long or has_other_columns) or is_anndata_source(spec.file):
        return None
    if detect_view_format(spec) not in (ViewFormat.LONG, ViewFormat.WIDE):
        return None
    source = spec.file
    if isinstance(source, Path):
        if source == STANDARD_INPUT or source.is_fifo():
            return None
        if spec.is_long:
            source = find_sample_files(source, one_per_sample=False)[0][1]
    return open_grid(source, spec, {spec.sample_column, spec.value_column, *spec.id_columns} - {""})


def _get_vendor_rules(grid: Grid, spec: ViewSpec) -> PatternsByColumn:
    if not (match := detect_vendor_format(grid.columns)):
        return {}
    keys = match[1]
    # A row without a gene symbol is valid if another column names the features.
    is_feature_column_used = keys.get("feature_column", "") in NameIndex(spec.feature_column)
    return {
        name: (patterns,) if isinstance(patterns, str) else tuple(patterns)
        for name, patterns in keys.get("drop_rows", {}).items()
        if name != keys.get("feature_column") or is_feature_column_used
    }


def _infer_filter_rule(grid: Grid) -> PatternsByColumn:
    """Return the rule for a variant caller's FILTER column, if any row has PASS in it."""
    if (name := NameIndex(grid.columns).find_name("FILTER")) is None:
        return {}
    batches = grid.iter_batches(grid.get_column_indices([name]), [])
    has_pass = any(cell.upper() == "PASS" for batch in batches for cell in batch.text[0])
    return {name: PASSED_FILTERS} if has_pass else {}
