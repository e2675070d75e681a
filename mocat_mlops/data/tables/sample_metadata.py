"""Extract the sample metadata from a GEO series matrix, a GCT file or a long table."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from mocat_mlops import limits
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.tables.grid import Grid, Layout
from mocat_mlops.data.tables.header import parse_gct_annotation_counts
from mocat_mlops.data.tables.row_filters import filter_grid
from mocat_mlops.errors import MocatError

GCT_MISSING = "-666"
GEO_COLUMNS = ("title", "source_name_ch1", "source_name_ch2")  # and the characteristics

CellsByColumn = dict[str, list[str]]


def convert_metadata_to_csv(
    path: Path, layout: Layout, open_table: Callable[[], Grid]
) -> io.StringIO:
    """Return the sample metadata in `path` as CSV text, with one row per sample.

    `open_table` opens `path` as an ordinary grid. It is called only for a long table.
    """
    if layout.id_columns and layout.id_columns != ("sample",):
        columns = _read_long_metadata(open_table(), layout.id_columns[0], layout)
    else:
        lines = iterate_text_lines(path, layout.encoding)
        first_lines = list(islice(lines, 2))
        if annotation_counts := parse_gct_annotation_counts(first_lines):
            columns = _read_gct_metadata(_split_rows(path, lines), *annotation_counts)
        else:
            columns = _read_geo_metadata(_split_rows(path, chain(first_lines, lines)))
        if not columns["sample"]:
            columns = _read_long_metadata(open_table(), "sample", layout)
    sample_count = len(next(iter(columns.values())))
    for name, cells in columns.items():
        if len(cells) != sample_count:
            raise MocatError(
                f"{path}: the line of '{name}' does not have one cell for each sample."
            )
    text = io.StringIO()
    csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
    text.seek(0)
    return text


def _split_rows(path: Path, lines: Iterable[str]) -> Iterator[list[str]]:
    cell_count = 0
    for line in lines:
        # The csv module is unsuitable, because GEO does not double the quotes inside a cell.
        row = [cell.strip().removeprefix('"').removesuffix('"') for cell in line.split("\t")]
        cell_count += len(row)
        limits.check_count(path, cell_count, limits.MAX_TEXT_CELLS, "cells of text")
        yield row


def _read_long_metadata(grid: Grid, id_column: str, layout: Layout) -> CellsByColumn:
    """Return the columns with at most one non-missing value per sample, in the selected rows."""
    grid = filter_grid(grid, layout)
    (id_index,) = grid.get_column_indices([id_column])
    indices = range(len(grid.columns))
    required_names = NameIndex(layout.required_columns)
    is_missing = layout.notation.is_missing_text
    columns: dict[int, dict[str, str]] = {index: {} for index in (id_index, *indices)}
    for batch in grid.iter_batches(indices, []):
        for index, cell_by_sample in list(columns.items()):
            pairs = dict.fromkeys(zip(batch.text[id_index], batch.text[index], strict=True))
            for sample, cell in pairs:
                previous = cell_by_sample.setdefault(sample, cell)
                if previous == cell or is_missing(cell):
                    continue
                if is_missing(previous):
                    cell_by_sample[sample] = cell
                elif grid.columns[index] in required_names:
                    raise grid.make_error(
                        f"column '{grid.columns[index]}' has both '{previous}' and '{cell}' for"
                        f" sample '{sample}'. Select one row per sample with `keep_rows`, or name"
                        " another `id_column`."
                    )
                elif (
                    index not in grid.filter_indices
                ):  # The row rules are applied again to the result.
                    del columns[index]
                    break
        limits.check_count(grid.source, len(columns[id_index]), limits.MAX_SAMPLES, "samples")
    return {grid.columns[index]: list(cells.values()) for index, cells in columns.items()}


def _read_gct_metadata(
    rows: Iterator[list[str]], annotation_column_count: int, annotation_row_count: int
) -> CellsByColumn:
    """Return the sample annotations of a GCT file. `rows` must start at its header."""
    columns = {"sample": next(rows, [])[1 + annotation_column_count :]}
    for name, *cells in islice(rows, annotation_row_count):
        column_name = "sample name" if name.lower() == "sample" else name
        columns[column_name] = [
            "" if cell == GCT_MISSING else cell for cell in cells[annotation_column_count:]
        ]
    return columns


def _read_geo_metadata(rows: Iterator[list[str]]) -> CellsByColumn:
    """Return the sample annotations of a GEO series matrix.

    Each characteristic is named by its cell, as in "age: 61", and not by its line: if a sample
    lacks a characteristic, its later ones move up a line.
    """
    columns: CellsByColumn = {"sample": []}
    characteristics = defaultdict[str, dict[int, str]](dict)
    for name, *cells in rows:
        if not name.startswith("!") or name.lower() == "!series_matrix_table_begin":
            break
        name = name.lower().removeprefix("!sample_")
        if name == "geo_accession" or name in GEO_COLUMNS:
            columns["sample" if name == "geo_accession" else name] = cells
        elif name.startswith("characteristics_"):
            for sample_index, cell in enumerate(cells):
                key, text = _parse_characteristic(name, cell)
                if text:
                    previous_text = characteristics[key].get(sample_index)
                    if previous_text:
                        text = f"{previous_text}; {text}"
                    characteristics[key][sample_index] = text
    sample_indices = range(len(columns["sample"]))
    for key, text_by_sample in characteristics.items():
        columns[key] = [text_by_sample.get(index, "") for index in sample_indices]
    return columns


def _parse_characteristic(line_name: str, cell: str) -> tuple[str, str]:
    """Return the column name and the text of a GEO cell. A channel other than ch1 is appended."""
    if ":" not in cell:
        return line_name, cell
    key, _, text = map(str.strip, cell.partition(":"))
    if key.lower() == "sample":
        key = "sample name"
    if not line_name.endswith("ch1") and key != line_name:
        key += f" ({line_name[-3:]})"
    return key, text
