"""Parse delimited text in chunks, on two threads.

On wide files this takes half the time and a third of the memory of pyarrow's streaming reader.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from mocat_mlops import limits
from mocat_mlops.data.files.streams import ENCODING_HINT, translate_decoding_errors
from mocat_mlops.data.tables.grid import PREVIEW_ROW_COUNT, ArrowBatch, CellBatch, Grid, Layout
from mocat_mlops.data.tables.header import (
    detect_decimal_mark,
    parse_gct_annotation_counts,
    parse_header,
)
from mocat_mlops.data.tables.number_format import NumberFormat, to_float32
from mocat_mlops.data.tables.numeric_fast_path import WideRowParser
from mocat_mlops.data.tables.quoting import (
    find_last_line_end,
    find_last_row_end,
    find_misquoted_cell,
    has_unclosed_quote,
)
from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.parallel.executors import PARSING_THREADS

CHUNK_BYTES = 16 << 20
# The fast path has no per-column overhead, so it needs less. Its first chunks are smaller still,
# because page faults on new buffers are a large part of a small file's time.
FAST_PATH_FIRST_CHUNK_BYTES = 3 << 19
FAST_PATH_FIRST_CHUNK_COUNT = 8
FAST_PATH_CHUNK_BYTES = 4 << 20
HEADER_BYTES = 64 << 10
BLANK_ROW = re.compile(rb'(?<![^\r\n])(?:[ \t,;]|"")++(?![^\r\n])')
GEO_LINE = re.compile(rb"(?mi)^!(?:series|sample)_.*")  # the metadata of a GEO series matrix
GEO_TABLE_BEGIN = b"!series_matrix_table_begin"
GEO_TABLE_END = b"!series_matrix_table_end"
NOT_TEXT_MESSAGE = f"it is not text in UTF-8, Parquet or xlsx. {ENCODING_HINT}"


class DelimitedGrid(Grid):
    """A stream of delimited text as a grid."""

    def __init__(
        self,
        stream: IO[Any],
        source: str,
        layout: Layout,
        header_names: Container[str],
        is_comma_separated: bool = False,
    ) -> None:
        """Read the header from `stream`, which holds text or UTF-8 bytes.

        `header_names` are column names that identify the header row. The delimiter is detected
        unless `is_comma_separated` is true.
        """
        self.source = source
        self._stream = stream
        self._layout = layout
        self._buffer = b""  # read from the stream, but not yet yielded
        # The dimensions that line 2 of a GCT file declares.
        self._declared_row_count = 0
        self._declared_sample_count = 0
        self._is_geo_table_open = False
        # Reset to None by the first chunk that it rejects.
        self._fast_parser: WideRowParser | None = None
        lines = self._read_first_lines()
        if lines and lines[0].startswith(b"##fileformat=VCF"):
            raise self.make_error(
                "this is VCF. Give it as a file whose name ends in .vcf or .vcf.gz."
            )
        if lines and b"\0" in lines[0]:
            raise self.make_error(NOT_TEXT_MESSAGE)
        decoded_lines = [line.decode("utf-8-sig", errors="replace") for line in lines]
        header = parse_header(
            decoded_lines, source, header_names, is_comma_separated, layout.header
        )
        self._preview_rows = header.preview_rows
        self._buffer = b"".join(lines[header.line_count :]) + self._buffer
        self.columns = header.columns
        self.delimiter = header.delimiter
        if re.search("[\0\ufffd]", "".join(self.columns)):
            raise self.make_error(NOT_TEXT_MESSAGE)
        self._check_quotes(decoded_lines[header.line_count - 1].encode())
        self.title_row_count = header.title_row_count
        self.non_sample_indices = self.non_sample_indices[: len(self.columns)]

    def _read_first_lines(self) -> list[bytes]:
        """Return enough lines for any titles, the header and some rows, without skipped lines."""
        skipped_lines = self._layout.skipped_lines
        lines: list[bytes] = []
        line_number = 0
        byte_count = 0
        excess_line_count = 0  # lines that end beyond `HEADER_BYTES`
        for chunk in self._iter_chunks(HEADER_BYTES, has_quoting=False):
            remaining_lines = iter(chunk.splitlines(keepends=True))
            for line in remaining_lines:
                line_number += 1
                if line.startswith((GEO_TABLE_BEGIN, GEO_TABLE_END)):
                    self._is_geo_table_open = line.startswith(GEO_TABLE_BEGIN)
                if line_number == 2 and lines and not skipped_lines:
                    skipped_lines = self._apply_gct_preamble(lines[0], line)
                    if skipped_lines:
                        lines.clear()
                if line_number in skipped_lines or not line.strip() or GEO_LINE.match(line):
                    limits.check_count(
                        self.source, line_number, 2 * limits.MAX_SKIPPED_LINES, "blank lines"
                    )
                    continue
                limits.check_count(
                    self.source, max(map(line.count, b",\t;")), limits.MAX_FEATURES, "columns"
                )
                lines.append(line)
                byte_count += len(line)
                if byte_count > HEADER_BYTES:
                    excess_line_count += 1
                has_enough_lines = excess_line_count > 2 or len(lines) > PREVIEW_ROW_COUNT
                if has_enough_lines and line_number >= max(skipped_lines or [0]):
                    self._buffer = b"".join(remaining_lines) + self._buffer
                    return lines
        return lines

    def _apply_gct_preamble(self, version_line: bytes, dimension_line: bytes) -> Sequence[int]:
        """Record the layout that a GCT file declares, and return the line numbers to skip.

        The result is empty if the two lines do not start a GCT file.
        """
        preamble = [version_line, dimension_line]
        counts = parse_gct_annotation_counts(
            [line[:200].decode("utf-8-sig", errors="replace") for line in preamble]
        )
        if not counts:
            return ()
        annotation_column_count, annotation_row_count = counts
        self.non_sample_indices = range(1 + annotation_column_count)
        dimensions = re.findall(rb"\d+", dimension_line)[:2]
        self._declared_row_count, self._declared_sample_count = map(int, dimensions)
        return (1, 2, *range(4, 4 + annotation_row_count))

    def get_preview(self, index: int) -> list[str]:
        return [row[index] for row in self._preview_rows]

    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        if text_indices and number_indices:
            parser = WideRowParser(self.delimiter, len(self.columns), text_indices, number_indices)
            self._fast_parser = parser if parser.is_applicable else None
        return self._parse_chunks(self._parse_cell_batch, text_indices, number_indices)

    def iter_arrow_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int], chunk_bytes: int
    ) -> Iterator[ArrowBatch]:
        return self._parse_chunks(
            self._parse_arrow_batch, text_indices, number_indices, chunk_bytes
        )

    def _parse_chunks[Batch: (CellBatch, ArrowBatch)](
        self,
        parse_chunk: Callable[..., Batch],
        text_indices: Sequence[int],
        number_indices: Sequence[int],
        chunk_bytes: int = 0,
    ) -> Iterator[Batch]:
        """Yield the result of `parse_chunk` for each chunk, in file order, and close the stream."""
        notation = self._layout.notation
        delimiter = self.delimiter
        initial_decimal: str | None = notation.decimal
        if number_indices and not notation.allows_thousands_separator:
            preview_cells = (row[index] for row in self._preview_rows for index in number_indices)
            initial_decimal = detect_decimal_mark(preview_cells, delimiter, self.source)

        def iter_arguments(decimal: str | None) -> Iterator[tuple[Any, ...]]:
            for chunk in self._iter_chunks(chunk_bytes):
                if self._is_geo_table_open and GEO_TABLE_END in chunk:
                    self._is_geo_table_open = False
                if not decimal and delimiter == ";":  # Either decimal mark may still appear.
                    cells = re.split(r"[;\r\n]", chunk.decode(errors="replace"))
                    decimal = detect_decimal_mark(cells, delimiter, self.source)
                yield chunk, text_indices, number_indices, replace(notation, decimal=decimal or ".")

        row_count = 0
        with self._stream, ThreadPoolExecutor(PARSING_THREADS) as executor:
            for batch in executor.map(
                lambda arguments: parse_chunk(*arguments),
                iter_arguments(initial_decimal),
                buffersize=PARSING_THREADS,
            ):
                row_count += len(batch.values)
                yield batch
        self._check_not_truncated(row_count)

    def _check_not_truncated(self, row_count: int) -> None:
        if self._is_geo_table_open:
            raise self.make_error(
                f"it is truncated: the line {GEO_TABLE_END.decode()} is missing after its"
                f" {row_count:,} rows. Download it again; or, if rows were removed on purpose, add"
                " that line."
            )
        sample_count = len(self.columns) - len(self.non_sample_indices)
        if sample_count < self._declared_sample_count:
            raise self.make_error(
                f"it is truncated: line 2 declares {self._declared_sample_count:,} samples, and it"
                f" has {sample_count:,}. Copy or download it again; or, if columns were removed on"
                " purpose, correct line 2."
            )
        if row_count < self._declared_row_count:
            raise self.make_error(
                f"it is truncated: line 2 declares {self._declared_row_count:,} rows, and it has"
                f" {row_count:,}. Copy or download it again; or, if rows were removed on purpose,"
                " correct line 2."
            )

    def _iter_chunks(self, chunk_bytes: int = 0, has_quoting: bool = True) -> Iterator[bytes]:
        """Yield chunks of whole rows: each ends at a line end that is outside quotes.

        Without `has_quoting` it ends at any line end, as lines to skip may have unpaired quotes.
        If `chunk_bytes` is 0, the size depends on whether the fast path is in use.
        """
        for chunk_index in itertools.count():
            default_size = CHUNK_BYTES
            if self._fast_parser:
                is_early = chunk_index < FAST_PATH_FIRST_CHUNK_COUNT
                fast_size = FAST_PATH_FIRST_CHUNK_BYTES if is_early else FAST_PATH_CHUNK_BYTES
                default_size = min(CHUNK_BYTES, fast_size)
            buffered = self._buffer
            with translate_decoding_errors(self.source, self._layout.encoding):
                block = self._stream.read(max(chunk_bytes or default_size, len(buffered)))
                block = block.encode() if isinstance(block, str) else block
            if not block:
                break
            # `end` is the offset in `block` after the last complete row, or 0 if there is none.
            if has_quoting and (b'"' in buffered or b'"' in block):
                end = max(find_last_row_end(buffered + block, self.delimiter) - len(buffered), 0)
            else:
                end = find_last_line_end(block, len(block))
            line_ends = (block.find(b"\n"), block.find(b"\r"))
            first_line_end = min((offset for offset in line_ends if offset >= 0), default=0)
            if end:
                line_length = len(buffered) - buffered.rfind(b"\n") - 1 + first_line_end
            else:
                line_length = len(buffered) + len(block)
            if line_length > limits.MAX_LINE_BYTES:
                raise self._make_unterminated_row_error(buffered + block)
            self._buffer = block[end:] if end else buffered + block
            if end:
                yield b"".join([buffered, memoryview(block)[:end]])
        last_chunk = self._buffer
        self._buffer = b""
        if has_quoting and has_unclosed_quote(last_chunk, self.delimiter):
            raise self._make_unterminated_row_error(last_chunk)
        if last_chunk:
            yield last_chunk

    def _make_unterminated_row_error(self, text: bytes) -> MocatError:
        if b"\0" in text:
            return self.make_error(NOT_TEXT_MESSAGE)
        if 0 <= text.rfind(b'"') < text.rfind(b"\n") or len(text) < limits.MAX_LINE_BYTES:
            return self.make_error(
                'a quote (") is never closed, and could hide the rows after it. Remove it, or'
                " double it inside a quoted cell."
            )
        max_mebibytes = limits.MAX_LINE_BYTES >> 20
        return self.make_error(f"a line is over the limit of {max_mebibytes} MiB.")

    def _check_quotes(self, chunk: bytes) -> None:
        if cell := find_misquoted_cell(chunk, self.delimiter):
            raise self.make_error(
                f"the cell {cell[:40]!r} goes on after its closing quote. Remove any stray quote,"
                " or put quotes around the whole cell."
            )

    def _parse_cell_batch(
        self,
        chunk: bytes,
        text_indices: Sequence[int],
        number_indices: Sequence[int],
        notation: NumberFormat,
    ) -> CellBatch:
        """Parse `chunk` by the fast path if possible, and otherwise with pyarrow's CSV reader."""
        fast_parser = self._fast_parser  # The other thread may reset the attribute.
        if fast_parser and (text_and_values := fast_parser.parse_chunk(chunk, notation)):
            self._check_quotes(chunk)
            text, values = text_and_values
            return CellBatch([[cell.strip() for cell in cells] for cells in text], values)
        self._fast_parser = None
        columns, values, invalid_text = self._parse_arrow_batch(
            chunk, text_indices, number_indices, notation
        )
        text = [[cell.strip() for cell in column.to_pylist()] for column in columns]
        return CellBatch(text, values, invalid_text)

    def _parse_arrow_batch(
        self,
        chunk: bytes,
        text_indices: Sequence[int],
        number_indices: Sequence[int],
        notation: NumberFormat,
    ) -> ArrowBatch:
        """Parse `chunk` with typed columns, or if that fails, clean it and parse it as text."""
        self._check_quotes(chunk)
        text_types = dict.fromkeys(text_indices, pa.string())
        with suppress(pa.ArrowInvalid):
            column_types = text_types | dict.fromkeys(number_indices, pa.float64())
            table = self._read_csv(chunk, column_types, notation)
            return ArrowBatch(
                _select_columns(table, text_indices), _to_matrix(table, number_indices)
            )
        try:
            cleaned_chunk = GEO_LINE.sub(b"", BLANK_ROW.sub(b"", chunk)) + b"\n"
            if self._layout.is_long or self._layout.sample_columns:
                last_index = max(number_indices or text_indices)
                has_final_newline = chunk.endswith((b"\n", b"\r"))
                cleaned_chunk = self._pad_short_rows(cleaned_chunk, last_index, has_final_newline)
            column_types = text_types | dict.fromkeys(number_indices, pa.string())
            table = self._read_csv(cleaned_chunk, column_types, notation)
        except pa.ArrowInvalid as error:
            raise self._translate_arrow_error(str(error)) from error
        text_columns = _select_columns(table, text_indices)
        if not (number_indices and len(table)):
            return ArrowBatch(text_columns, _to_matrix(table, number_indices))
        values, invalid_text = notation.parse_columns(_select_columns(table, number_indices))
        return ArrowBatch(text_columns, values, invalid_text)

    def _pad_short_rows(self, chunk: bytes, last_index: int, has_final_newline: bool) -> bytes:
        """Append the missing tabs to rows that include column `last_index` but end early.

        MaxQuant and MAF files often omit the tabs of empty trailing annotations. A last line with
        no newline is not padded, because it may be truncated.
        """
        lines = chunk.splitlines()
        expected_tab_count = len(self.columns) - 1
        if self.delimiter == "\t":
            for index, line in enumerate(lines if has_final_newline else lines[:-1]):
                tab_count = line.count(b"\t")
                if last_index <= tab_count < expected_tab_count:
                    lines[index] += b"\t" * (expected_tab_count - tab_count)
        return b"\n".join([*lines, b""])

    def _read_csv(
        self, chunk: bytes, type_by_index: Mapping[int, pa.DataType], notation: NumberFormat
    ) -> pa.Table:
        """Return the columns in `type_by_index` as a table whose column names are the indices."""
        column_types = {str(index): data_type for index, data_type in type_by_index.items()}
        has_quotes = b'"' in chunk
        return arrow_csv.read_csv(
            pa.BufferReader(chunk),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(len(self.columns)))),
                block_size=len(chunk) + 1,
                use_threads=False,
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
            ),
            arrow_csv.ConvertOptions(
                column_types=column_types,
                include_columns=list(column_types),
                null_values=notation.missing_tokens,
                decimal_point=notation.decimal,
            ),
        )

    def _translate_arrow_error(self, message: str) -> MocatError:
        if match := re.search(r"Expected \d+ columns, got (\d+): (.{0,30})", message):
            cell_count = format_count(int(match[1]), "cell")
            return self.make_error(
                f"the row that starts {match[2]!r} has {cell_count}, but the"
                f" header has {len(self.columns)}. Give every column a name and every row a cell"
                " for each."
            )
        if "invalid UTF8" in message:
            return self.make_error(NOT_TEXT_MESSAGE)
        return self.make_error(f"it cannot be read ({message[:200]}). Save it as CSV in UTF-8.")


def _select_columns(table: pa.Table, indices: Sequence[int]) -> list[pa.Array]:
    columns = (table[str(index)] for index in indices)
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in columns
    ]


def _to_matrix(table: pa.Table, indices: Sequence[int]) -> np.ndarray:
    """Return the numeric columns `indices` as float32 [rows, len(indices)], with NaN for null."""
    if not (indices and len(table)):
        return np.empty((len(table), len(indices)), np.float32)
    batch = table.select(list(map(str, indices))).combine_chunks().to_batches()[0]
    return to_float32(batch.to_tensor(null_to_nan=True).to_numpy())
