"""Tables with samples in rows and a header of several rows, each of which has a title.

There are two arrangements. In the first (Olink's wide export), the titles are in the first column,
and a footer that describes the assays may follow the samples. In the second (SomaScan's
ADAT), the titles are indented, and the last header row names the columns to their left.
"""

import csv
import io
import re
from collections.abc import Generator, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import IO, Any

from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.files.streams import translate_decoding_errors
from mocat_mlops.data.tables.header import CONTROL_ID
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.errors import MocatError

MAX_HEADER_LINES = 200
SNIFFED_LINES = 20
DELIMITERS = "\t;,"
# Rows with these titles can be numeric, as a sample's row is.
ASSAY_STATISTIC = re.compile(r"(.* )?(LOD|[LU]LOQ)|Missing Data.*|Normali[sz]ation", re.IGNORECASE)

type Row = list[str]


def read_rows(text: IO[str], source: str, encoding: str | None) -> Generator[Row]:
    """Yield the stripped cells of each line, blank lines included, and close `text`."""
    with text, translate_decoding_errors(source, encoding):
        first_lines = list(islice(text, SNIFFED_LINES))
        delimiter = detect_delimiter(first_lines)
        # Tab-separated exports do not escape the quotes in their free-text annotations.
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        try:
            for row in csv.reader(chain(first_lines, text), delimiter=delimiter, quoting=quoting):
                yield [cell.removeprefix("\ufeff").strip(' "') for cell in row]
        except csv.Error as error:
            raise MocatError(f"{source}: it cannot be read as delimited text ({error}).") from error


def detect_delimiter(lines: list[str]) -> str:
    """Return the first of `DELIMITERS` that occurs in more than half of the non-blank `lines`."""
    lines = [line for line in lines if line.strip()]
    for delimiter in DELIMITERS:
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    return ","


def find_title_index(row: Row) -> int | None:
    """Return the index of the first non-empty cell of `row`, or None if it is blank."""
    return next((index for index, cell in enumerate(row) if cell), None)


def flatten_header(rows: Iterator[Row], title: str, source: str) -> io.BytesIO:
    """Return the table as tab-separated UTF-8, with the row titled `title` as its only header."""
    title_index, header = _find_header_row(rows, title, source)
    if title_index:
        sample_header = next((row for row in rows if any(row[:title_index])), [])
        header[:title_index] = sample_header[:title_index]
    else:
        rows = iter(_select_sample_rows(list(rows)))
    # The column that holds indented titles has no values.
    indices = [
        index for index, name in enumerate(header) if name and (index != title_index or index == 0)
    ]
    buffer = io.BytesIO()
    text = io.TextIOWrapper(buffer, "utf-8", newline="")
    writer = csv.writer(text, delimiter="\t")
    row_count = 0
    for row in chain([header], filter(any, rows)):
        row_count += 1
        if len(row) <= indices[-1]:
            raise MocatError(
                f"{source}: the row that starts {row[0][:30]!r} has {len(row)} cells, but"
                f" `header_row` ({title}) has {indices[-1] + 1}. The file may be truncated."
            )
        writer.writerow([row[index] for index in indices])
    if row_count == 1:
        raise MocatError(
            f"{source}: no row of numbers follows `header_row` ({title})."
            " To leave out other header rows, use `skip_rows` in its place."
        )
    text.detach()
    buffer.seek(0)
    return buffer


def _select_sample_rows(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without the rest of the header, the footer and the repeated controls."""
    start = next(
        (index for index, row in enumerate(rows) if not any(row) or _is_sample_row(row)), len(rows)
    )
    record_exclusion("row", "as further rows of the header", [row[0] for row in rows[:start]])
    blocks = [list(block) for is_filled, block in groupby(rows[start:], any) if is_filled]
    footer = blocks.pop() if len(blocks) > 1 and _is_footer(blocks[-1]) else []
    body = list(chain.from_iterable(blocks))
    footer += [row for row in body if ASSAY_STATISTIC.fullmatch(row[0])]
    record_exclusion("row", "as the footer", [row[0] for row in footer])
    body = [row for row in body if not ASSAY_STATISTIC.fullmatch(row[0])]
    controls = list(filter(CONTROL_ID.search, find_duplicate_names(row[0] for row in body)))
    record_exclusion("sample", "as repeated controls", controls)
    return [row for row in body if row[0] not in controls]


def _is_sample_row(row: Row) -> bool:
    return any(map(NUMBER.fullmatch, row[1:])) and not ASSAY_STATISTIC.fullmatch(row[0])


def _is_footer(block: Sequence[Row]) -> bool:
    """Return whether the rows after the last blank row are a footer, and not another plate."""
    has_statistic = any(ASSAY_STATISTIC.fullmatch(row[0]) for row in block)
    sample_row_count = sum(map(_is_sample_row, block))
    return sample_row_count <= (len(block) / 2 if has_statistic else 0)


def _find_header_row(rows: Iterator[Row], title: str, source: str) -> tuple[int, Row]:
    for row in islice(rows, MAX_HEADER_LINES):
        index = find_title_index(row)
        if index is not None and row[index].casefold() == title.casefold():
            return index, row
    raise MocatError(
        f"{source}: `header_row` is '{title}', but none of the first {MAX_HEADER_LINES} rows"
        " starts with that title."
    )
