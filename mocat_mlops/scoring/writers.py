"""Atomic writing of prediction tables, in the format that the file extension selects."""

import csv
import io
import json
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.files import write_atomically

log = logging.getLogger(__name__)

Columns = Mapping[str, Sequence[Any]]

# Matches a cell that a spreadsheet would evaluate. A lone sign or a signed number is harmless.
FORMULA_PATTERN = re.compile(r"[=@\t\r]|[+-](?![\d.]*\Z)")


def concatenate_tables(tables: Mapping[str, Columns]) -> Columns:
    """Concatenate `tables`, keyed by file name. If there are several, add a `file` column."""
    first_table, *other_tables = tables.values()
    if not other_tables:
        return first_table
    columns = {
        name: [cell for table in tables.values() for cell in table[name]] for name in first_table
    }
    file_names = [file_name for file_name, table in tables.items() for _ in table["sample"]]
    return {**columns, "file": file_names}


def encode_delimited(table: Columns, delimiter: str = ",") -> bytes:
    """Return `table` as UTF-8 CSV, with any cell that resembles a formula escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    text_cells = (cell for column in table.values() for cell in column if isinstance(cell, str))
    escaped = {cell: f"'{cell}" for cell in text_cells if FORMULA_PATTERN.match(cell)}
    if escaped:
        log.warning("Wrote a ' before %s, which a spreadsheet would run.", format_list(escaped, 3))
    writer.writerow(table)
    for row in zip(*table.values(), strict=True):
        writer.writerow(escaped.get(cell, cell) for cell in row)
    return buffer.getvalue().encode()


def encode_input_template(columns: Sequence[str]) -> bytes:
    """Return the CSV header of an input table with these `view:feature` columns."""
    # A leading space stops a spreadsheet from evaluating a name, and the readers strip it.
    names = [f" {name}" if FORMULA_PATTERN.match(name) else name for name in columns]
    return encode_delimited(dict.fromkeys(["sample", *names], ()))


def _encode_json(table: Columns) -> bytes:
    rows = zip(*table.values(), strict=True)
    return json.dumps([dict(zip(table, row, strict=True)) for row in rows]).encode()


def _encode_parquet(table: Columns) -> bytes:
    import pyarrow as pa
    from pyarrow import parquet

    arrow_table = pa.table(table)
    # If any row has a prediction, an all-null column is numeric, such as medians not reached.
    if pa.float64() in arrow_table.schema.types:
        fields = (
            field.with_type(pa.float64()) if field.type == pa.null() else field
            for field in arrow_table.schema
        )
        arrow_table = arrow_table.cast(pa.schema(fields))
    buffer = io.BytesIO()
    parquet.write_table(arrow_table, buffer)
    return buffer.getvalue()


ENCODER_BY_EXTENSION: dict[str, Callable[[Columns], bytes]] = {
    ".csv": encode_delimited,
    ".tsv": partial(encode_delimited, delimiter="\t"),
    ".json": _encode_json,
    ".parquet": _encode_parquet,
    "": encode_delimited,
}


def check_output_path(path: Path) -> None:
    """Raise MocatError unless `path` has a supported extension and its directory exists."""
    if path.suffix.lower() not in ENCODER_BY_EXTENSION:
        extensions = ", ".join(filter(None, ENCODER_BY_EXTENSION))
        raise MocatError(f"{path}: the name must end in {extensions}.")
    if path.is_dir() or not path.parent.is_dir():
        raise MocatError(f"{path} must be a file in a directory that exists.")


def write_file(table: Columns, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        encode_table = ENCODER_BY_EXTENSION[path.suffix.lower()]
        temporary_path.write_bytes(encode_table(table))


def write_standard_output(table: Columns) -> None:
    """Write `table` as CSV. If stdout is a file and the write fails, remove the partial output."""
    content = encode_delimited(table)
    try:
        file = io.FileIO(sys.stdout.fileno(), "w", closefd=False)
    except io.UnsupportedOperation:  # sys.stdout has been replaced, as in a notebook.
        sys.stdout.buffer.write(content)
        return
    written = 0
    try:
        while written < len(content):
            written += file.write(memoryview(content)[written:]) or 0
    except OSError:
        with suppress(OSError):
            if written:
                file.truncate(file.seek(-written, io.SEEK_CUR))
        raise
