"""Detect the file format of a table from its magic bytes, and open it as a grid."""

import io
from collections.abc import Container, Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import IO

from mocat_mlops.data.files.streams import InMemoryFile, open_binary
from mocat_mlops.data.tables import anndata
from mocat_mlops.data.tables.dataframe import DataFrameGrid
from mocat_mlops.data.tables.delimited import DelimitedGrid
from mocat_mlops.data.tables.grid import Grid, InMemoryTable, Layout
from mocat_mlops.data.tables.stacked_header import Row, flatten_header, read_rows

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
TEXT_SUFFIXES = (".txt", ".txt.gz", ".tab", ".gct")  # may hold a table or free text
XLSX_MAGIC = b"PK\x03\x04"


Source = Path | InMemoryFile | InMemoryTable


def open_grid(source: Source, layout: Layout, header_names: Container[str] = ()) -> Grid:
    """Open `source`. In text, any of `header_names` identifies the header row."""
    if anndata.is_anndata_source(source):
        with anndata.open_anndata(source) as adata:
            return DataFrameGrid(anndata.build_obs_table(adata), str(source), layout.notation)
    if isinstance(source, InMemoryTable):
        return DataFrameGrid(*source, layout.notation)
    if isinstance(source, Path) and layout.metadata:
        from mocat_mlops.data.tables.sample_metadata import convert_metadata_to_csv

        table = convert_metadata_to_csv(
            source, layout, lambda: open_grid(source, replace(layout, metadata=False), header_names)
        )
        return DelimitedGrid(
            table, str(source), replace(layout, skip_rows=0), header_names, is_comma_separated=True
        )
    if isinstance(source, Path) and source.is_dir():
        from mocat_mlops.data.tables.parquet import ParquetGrid

        return ParquetGrid(source, str(source), layout)
    if layout.header_row:
        return _open_stacked_table(source, layout)
    stream, title = open_binary(source)
    match stream.peek(4)[:4]:
        case b"PAR1":
            from mocat_mlops.data.tables.parquet import ParquetGrid

            return ParquetGrid(_make_seekable(stream), title, layout)
        case b"PK\x03\x04":
            from mocat_mlops.data.tables.excel import convert_sheet_to_csv

            with stream:
                text = convert_sheet_to_csv(
                    _make_seekable(stream), title, layout.sheet, layout.notation
                )
            return DelimitedGrid(text, title, layout, header_names, is_comma_separated=True)
    if layout.encoding:
        text_stream = io.TextIOWrapper(stream, layout.encoding, newline="")
        return DelimitedGrid(text_stream, title, layout, header_names)
    return DelimitedGrid(stream, title, layout, header_names)


def open_text_rows(source: Path | InMemoryFile, layout: Layout) -> Generator[Row]:
    """Yield the cells of each line of delimited text or of a sheet, with no notion of a header."""
    stream, title = open_binary(source)
    binary_stream: IO[bytes] = stream
    encoding = layout.encoding
    if stream.peek(4).startswith(XLSX_MAGIC):
        from mocat_mlops.data.tables.excel import convert_sheet_to_csv

        with stream:
            binary_stream = convert_sheet_to_csv(
                _make_seekable(stream), title, layout.sheet, layout.notation
            )
        encoding = None
    yield from read_rows(
        io.TextIOWrapper(binary_stream, encoding or "utf-8", newline=""), title, encoding
    )


def _open_stacked_table(source: Path | InMemoryFile, layout: Layout) -> Grid:
    """Open a table with a multi-row header, using the row titled `layout.header_row`."""
    title = getattr(source, "title", str(source))
    with closing(open_text_rows(source, layout)) as rows:
        table = flatten_header(rows, layout.header_row, title)
    header_names = {*layout.id_columns, layout.header_row}
    return DelimitedGrid(table, title, replace(layout, skip_rows=0), header_names)


def _make_seekable(stream: IO[bytes]) -> IO[bytes]:
    """Return `stream`, or an in-memory copy if it is not seekable."""
    return stream if stream.seekable() else io.BytesIO(stream.read())
