"""Detecting a header of several rows, and drafting the keys that read it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.tables.formats import open_grid, open_text_rows
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.data.tables.stacked_header import MAX_HEADER_LINES, Row, find_title_index
from mocat_mlops.errors import MocatError

SAMPLE_TYPE_COLUMN = re.compile(r"sample[ _]?type", re.IGNORECASE)
CONTROL_TYPES = ("Calibrator", "Buffer", "QC", "Blank", "*CONTROL*")


class StackedHeader(NamedTuple):
    title: str  # of the row that names the features
    sample_columns: list[str]  # the columns to the left of the features
    annotation_columns: list[str]  # the columns among the features that have no measurements


def detect_stacked_header(path: Path, encoding: str | None) -> StackedHeader | None:
    """Return None unless the table has one of the arrangements of `tables.stacked_header`."""
    with suppress(MocatError), closing(open_text_rows(path, Layout(encoding=encoding))) as rows:
        header_rows: list[Row] = []
        for row in islice(rows, MAX_HEADER_LINES):
            if _is_data_row(row):
                return _detect_indented_header(header_rows) or _detect_separated_header(
                    header_rows, row
                )
            header_rows.append(row)
    return None


def _is_data_row(row: Row) -> bool:
    if len(row) < 3 or not row[0] or row[0].startswith(("!", "^", "#")):
        return False
    return sum(bool(NUMBER.fullmatch(cell)) for cell in row[1:][-100:]) >= 2


def _detect_indented_header(rows: Sequence[Row]) -> StackedHeader | None:
    """Return the header if the titles of `rows` are indented past the sample columns."""
    rows = list(filter(any, rows))
    if len(rows) < 2 or not (indent := find_title_index(rows[-2])):
        return None
    if not all(rows[-1][:indent]) or any(rows[-1][indent + 1 :]):
        return None
    titled_rows = [row for row in rows if find_title_index(row) == indent]
    name_row = _find_name_row(titled_rows, range(indent + 1, len(rows[-2])))
    return StackedHeader(name_row[indent], rows[-1][:indent], []) if name_row else None


def _detect_separated_header(rows: Sequence[Row], data_row: Row) -> StackedHeader | None:
    """Return the header if several `rows` above `data_row` have titles in the first column."""
    if not rows:
        return None
    width = len(data_row)
    titled_rows = [
        row for row in rows if len(row) == width and row[0] and 2 * sum(map(bool, row)) > width
    ]
    if len(titled_rows) < 2:
        return None
    if any(rows[-1]) and not _is_header_without_separator(titled_rows):
        return None
    # The last row has the assays' ids, which columns such as a plate's id or a QC flag lack.
    feature_indices = [index for index in range(1, width) if titled_rows[-1][index]]
    if not (name_row := _find_name_row(titled_rows, feature_indices)):
        return None
    features = {name_row[index] for index in feature_indices}
    annotations = [name for name in name_row[1:] if name and name not in features]
    return StackedHeader(name_row[0], name_row[:1], list(dict.fromkeys(annotations)))


def _is_header_without_separator(titled_rows: Sequence[Row]) -> bool:
    """Return whether the first row groups the columns, so that it cannot be a plain header."""
    if len(titled_rows) < 3 or any(row[0].startswith(("!", "#")) for row in titled_rows):
        return False
    group_names = list(filter(None, titled_rows[0][1:]))
    return len(find_duplicate_names(group_names)) == len(set(group_names))


def _find_name_row(rows: Iterable[Row], indices: Sequence[int]) -> Row | None:
    """Return the first of `rows` that has a distinct name at each of `indices`."""
    for row in rows:
        names = {row[index] for index in indices if index < len(row)} - {""}
        if len(names) == len(indices) > 0:
            return row
    return None


def draft_stacked_keys(
    path: Path, header: StackedHeader, samples: Sequence[str], encoding: str | None
) -> ManifestKeys:
    """Return the keys that read the table at `path`, which has the stacked `header`.

    The id column is the one with most of `samples`, the labels' ids, which may be empty.
    """
    grid = open_grid(path, Layout(header_row=header.title, encoding=encoding))
    cells: dict[str, list[str]] = {name: [] for name in header.sample_columns}
    for batch in grid.iter_batches(grid.get_column_indices(list(cells)), []):
        for column, batch_cells in zip(cells.values(), batch.text, strict=True):
            column += batch_cells
    label_ids = set(samples)
    id_column = max(
        cells, key=lambda name: (len(label_ids & set(cells[name])), bool(ID_NAME.fullmatch(name)))
    )
    type_columns = filter(SAMPLE_TYPE_COLUMN.fullmatch, cells)
    drop_rows: dict[str, tuple[str, ...]] = dict.fromkeys(type_columns, CONTROL_TYPES)
    annotations = [name for name in (*cells, *header.annotation_columns) if name != id_column]
    return {
        "header_row": header.title,
        "id_column": id_column,
        "annotation_columns": tuple(annotations) or None,
        "drop_rows": drop_rows or None,
    }
