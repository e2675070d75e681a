"""Detect the delimiter, the header row and the decimal mark from the first lines of a text file."""

import csv
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from mocat_mlops.data.tables.number_format import AMBIGUOUS_NUMBER, NUMBER
from mocat_mlops.errors import MocatError

ID_NAME = re.compile(
    r"#?(sample|patient|subject|participant|i?id|\w*barcode"
    r"|(sample|patient|subject|participant|case)[ _.-]?(id|name|identifier))",
    re.IGNORECASE,
)
# Without labels, only its id shows that a sample which repeats on each plate is a control.
CONTROL_ID = re.compile(
    r"control|ctrl|calibrator|blank|buffer|(?<![a-z])(neg|pos|ipc|qc|pool|[nps]c)(?![a-z])",
    re.IGNORECASE,
)
GCT_PREAMBLE = re.compile(r"#1\.[23] \d+ \d+(?: (\d{1,4}) (\d{1,4}))?")


class _ParsedRow(NamedTuple):
    last_line_number: int
    cells: list[str]


@dataclass(frozen=True)
class CsvHeader:
    delimiter: str
    columns: list[str]
    line_count: int  # up to the end of the header
    title_row_count: int  # non-blank rows above the header
    preview_rows: list[list[str]]  # the first data rows


def find_sample_headers(names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that are "sample", in any letter case."""
    # One search of the joined names bounds the count, so the loop over them usually ends at once.
    max_count = "\0".join(names).lower().count("sample")
    indices = (index for index, name in enumerate(names) if name.lower() == "sample")
    return list(islice(indices, max_count))


def parse_gct_annotation_counts(lines: Sequence[str]) -> tuple[int, int] | None:
    """Return the numbers of annotation columns and rows that a GCT file's first two lines declare.

    Returns None if `lines` do not start a GCT file.
    """
    tokens = " ".join(lines[:2]).split()
    match = GCT_PREAMBLE.fullmatch(" ".join(tokens))
    return (int(match[1] or 1), int(match[2] or 0)) if match else None


def parse_header(
    lines: Sequence[str],
    source: str,
    header_names: Container[str],
    is_comma_separated: bool,
    has_header: bool = True,
) -> CsvHeader:
    """Return the header of a file that starts with `lines`.

    `header_names` are column names that identify the header row. The delimiter is detected unless
    `is_comma_separated` is true. Without `has_header`, the columns are named 1, 2, ...
    """
    candidates = _iter_candidate_parses(lines, is_comma_separated)
    delimiter, rows = max(candidates, key=lambda candidate: _score_parse(candidate[1]))
    if not rows:
        raise MocatError(f"{source}: the file is empty.")
    if has_header:
        title_row_count = _find_header_index([row.cells for row in rows], header_names)
        line_count, names = rows[title_row_count]
        body = [row.cells for row in rows[title_row_count + 1 :]]
        if body and all(len(cells) == len(names) + 1 for cells in body):
            names = _extend_short_header(names, body, source)
        elif body and not any(names[len(body[0]) :]):
            names = names[: len(body[0])]
    else:
        title_row_count = 0
        comment_rows = list(takewhile(lambda row: row.cells[0].startswith("#"), rows[:-1]))
        line_count = comment_rows[-1].last_line_number if comment_rows else 0
        body = [row.cells for row in rows[len(comment_rows) :]]
        names = [str(index + 1) for index in range(len(body[0]))]
    preview_rows = [cells for cells in body if len(cells) == len(names)]
    return CsvHeader(delimiter, names, line_count, title_row_count, preview_rows)


def _list_candidate_delimiters(lines: Sequence[str]) -> list[str]:
    """Return the delimiters that occur in `lines`, the least likely to be cell content first."""
    delimiters = [delimiter for delimiter in "\t;," if any(delimiter in line for line in lines)]
    # R's write.table and PLINK separate cells by spaces.
    space_pattern = '" "' if delimiters else " "
    if lines and space_pattern in lines[0].strip():
        delimiters.append(" ")
    return delimiters or [","]


def _iter_candidate_parses(
    lines: Sequence[str], is_comma_separated: bool
) -> Iterator[tuple[str, list[_ParsedRow]]]:
    """Yield each candidate delimiter, with the non-blank rows that it gives."""
    delimiters = [","] if is_comma_separated else _list_candidate_delimiters(lines)
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
        rows = []
        with suppress(csv.Error):  # With the wrong delimiter, a long line exceeds the field limit.
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                if any(cells):
                    rows.append(_ParsedRow(reader.line_num, cells))
        yield delimiter, rows


def _score_parse(rows: Sequence[_ParsedRow]) -> tuple[int, int]:
    """Return the number of rows that have the modal width, and that width.

    A row with one cell fewer also counts, because R omits the first name of the header.
    """
    widths = [len(row.cells) for row in rows] or [0]
    modal_width = max(set(widths), key=lambda width: (widths.count(width), width))
    row_count = sum(max(modal_width - 1, 2) <= width <= modal_width for width in widths)
    return row_count, modal_width


def _find_header_index(rows: Sequence[list[str]], header_names: Container[str]) -> int:
    """Return the index of the header. Titles, notes and comments above it fill few columns."""
    filled_cells = [list(filter(None, cells)) for cells in rows]
    width = max(map(len, filled_cells))

    def has_header_name(index: int) -> bool:
        cells = filled_cells[index]
        # Below a non-comment row that is as wide, a row with numbers is data, whatever its text.
        follows_wide_row = any(
            len(filled_cells[previous]) >= len(cells) and not rows[previous][0].startswith("#")
            for previous in range(index)
        )
        if follows_wide_row and any(map(NUMBER.fullmatch, cells)):
            return False
        if ID_NAME.fullmatch(cells[0]):
            return True
        return any(cell.lower() == "sample" or cell in header_names for cell in cells)

    def is_full_width(index: int) -> bool:
        row = rows[index]
        cells = filled_cells[index]
        if row[0]:
            # In a narrow table a note is as wide as the header, so only names distinguish them.
            return width > 3 and len(cells) >= width - 1
        only_corner_is_empty = row[-len(cells) :] == cells
        follows_header = any(len(previous) == len(row) for previous in filled_cells[:index])
        return only_corner_is_empty and len(row) >= width and not follows_header

    wide_indices = [
        index
        for index, cells in enumerate(rows)
        if 2 * len(filled_cells[index]) >= width and any(cells[1:])
    ]
    uncommented_indices = [index for index in wide_indices if not rows[index][0].startswith("#")]
    candidates = uncommented_indices or wide_indices
    header_index = next(
        (index for index in candidates if has_header_name(index) or is_full_width(index)),
        candidates[0] if candidates else 0,
    )
    row = rows[header_index]
    if not header_index or has_header_name(header_index) or not row[0]:
        return header_index
    # If that row is data, the row above is the header: a comment, or R's header of a single name.
    previous_row = rows[header_index - 1]
    number_count = sum(bool(NUMBER.fullmatch(cell)) for cell in row[1:])
    has_matching_width = previous_row[-1] and len(row) - len(previous_row) in (0, 1)
    is_mostly_numeric = 2 * number_count >= len(row) - 1
    if has_matching_width and (is_mostly_numeric or has_header_name(header_index - 1)):
        return header_index - 1
    return header_index


def _extend_short_header(names: list[str], body: Sequence[list[str]], source: str) -> list[str]:
    """Add an empty name to a header that has one cell fewer than the rows of `body`.

    R omits the first name, whereas some programs end each data row with a delimiter.
    """
    is_last_column_empty = not any(cells[-1] for cells in body)
    has_id_name = any(map(ID_NAME.fullmatch, names))
    if is_last_column_empty and (has_id_name or not names[0]):
        return [*names, ""]
    has_row_numbers = all(cells[0] == str(number) for number, cells in enumerate(body, start=1))
    if not is_last_column_empty and names[0] and (has_row_numbers or not has_id_name):
        return ["", *names]
    raise MocatError(
        f"{source}: the rows have {len(names) + 1} cells, but the header has {len(names)}, and it"
        " is not clear which column lacks a name. Give every column a name."
    )


def detect_decimal_mark(cells: Iterable[str], delimiter: str, source: str) -> str | None:
    """Return the decimal mark that `cells` use, or None if no number has one.

    A later number with the other mark is rejected as text. Raises if the mark is ambiguous.
    """
    ambiguous_cell_by_mark = {}
    has_integer = False
    for cell in cells:
        if "," in cell:
            mark = ","
        elif "." in cell:
            mark = "."
        else:
            has_integer = has_integer or cell.isdigit()
            continue
        if AMBIGUOUS_NUMBER.fullmatch(cell):
            ambiguous_cell_by_mark[mark] = cell
        elif NUMBER.fullmatch(cell):
            return mark
    default_mark, other_mark = (",", ".") if delimiter == ";" else (".", ",")
    if default_mark in ambiguous_cell_by_mark or other_mark not in ambiguous_cell_by_mark:
        return default_mark if ambiguous_cell_by_mark else None
    if other_mark == "." and not has_integer:
        return other_mark
    raise MocatError(
        f"{source}: '{ambiguous_cell_by_mark[other_mark]}' could be a fraction or thousands."
        f' In a manifest, write `decimal: "{other_mark}"` if it is a fraction, or'
        f' `decimal: "{default_mark}"` if it is thousands.'
    )
