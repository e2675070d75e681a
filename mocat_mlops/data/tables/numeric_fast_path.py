"""A fast path for parsing wide tables of numbers.

pyarrow's CSV reader spends as long on tokenizing and on per-column overhead as on converting the
numbers. Here numpy finds the cell offsets, and pyarrow casts the cells in place, as one column.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# Array.cast would import pyarrow.compute, which takes 30 ms to generate its docstrings.
from pyarrow import _compute

from mocat_mlops.data.tables.number_format import NumberFormat, to_float32
from mocat_mlops.data.tables.quoting import QUOTE

# The fast path has a Python loop over rows, so it is faster only with at least this many columns.
MIN_COLUMNS = 500
# Its cast imports pyarrow.compute, which takes longer than the general reader does on a file
# that is under both of these limits.
SMALL_CHUNK_BYTES = 1 << 20
SMALL_COLUMN_COUNT = 2000
SWAP_DECIMAL_MARKS = bytes.maketrans(b",.", b".,")


class WideRowParser:
    """Parses rows that consist of a text prefix with the id, a run of cells and a text suffix.

    The run spans every requested column but the id, which is the first of `text_indices`. Only in
    the prefix and the suffix may a quoted cell contain the delimiter.
    """

    def __init__(
        self,
        delimiter: str,
        column_count: int,
        text_indices: Sequence[int],
        number_indices: Sequence[int],
    ) -> None:
        id_index, *other_text_indices = text_indices
        first_index = min([*other_text_indices, *number_indices])
        last_index = max([*other_text_indices, *number_indices])
        self._delimiter = delimiter
        self._run_width = last_index - first_index + 1
        self._text_indices_in_run = [index - first_index for index in other_text_indices]
        # Numbers are cast in file order, and `_number_order` restores the requested order.
        indices_in_run = np.array(number_indices) - first_index
        self._number_indices_in_run = np.sort(indices_in_run)
        self._number_order = np.searchsorted(self._number_indices_in_run, indices_in_run)
        self._is_in_file_order = np.array_equal(indices_in_run, self._number_indices_in_run)
        self._has_only_numbers = np.array_equal(self._number_indices_in_run, range(self._run_width))
        self._suffix_width = column_count - 1 - last_index
        self.is_applicable = id_index < first_index and len(number_indices) >= MIN_COLUMNS
        cell = rf'(?:"[^"\r\n]*"|[^"\r\n{delimiter}]*)'
        prefix = f"(?:{cell}{delimiter}){{{id_index}}}({cell}){delimiter}"
        prefix += f"(?:{cell}{delimiter}){{{max(first_index - id_index - 1, 0)}}}"
        self._cell_regex = re.compile(cell.encode())
        self._prefix_regex = re.compile(prefix.encode())
        self._suffix_regex = re.compile(f"(?:{delimiter}{cell}){{{self._suffix_width}}}".encode())

    def parse_chunk(
        self, chunk: bytes, notation: NumberFormat
    ) -> tuple[list[list[str]], NDArray[np.float32]] | None:
        """Return the text columns and the values [rows, len(number_indices)] of `chunk`.

        Returns None if the chunk is small or irregular. The general reader then parses it, or
        reports the error.
        """
        if len(chunk) < SMALL_CHUNK_BYTES and self._run_width < SMALL_COLUMN_COUNT:
            return None
        ids_and_offsets = self._tokenize_chunk(chunk)
        if not ids_and_offsets:
            return None
        row_ids, offsets = ids_and_offsets
        run_bounds = offsets.reshape(len(row_ids), self._run_width, 2)
        text_columns = [
            row_ids,
            *(
                [chunk[start:end] for start, end in run_bounds[:, index].tolist()]
                for index in self._text_indices_in_run
            ),
        ]
        if not self._has_only_numbers:
            if _has_ambiguous_cells(chunk, offsets) or not all(
                self._cell_regex.fullmatch(cell) for cells in text_columns[1:] for cell in cells
            ):
                return None
            # Each pair of offsets is viewed as one element, which is copied faster.
            pairs = run_bounds.view(np.int64).take(self._number_indices_in_run, axis=1)
            offsets = pairs.view(np.int32).ravel()
        text = chunk if notation.decimal == "." else chunk.translate(SWAP_DECIMAL_MARKS)
        chunk_bytes = np.frombuffer(chunk, np.uint8)
        bounds = offsets.reshape(-1, 2)  # a view: (start, end) of each cell
        # A quoted cell or a built-in missing-value token does not end in a digit.
        last_bytes = chunk_bytes.take(bounds[:, 1] - 1)
        (irregular_indices,) = (last_bytes - np.uint8(ord("0")) > 9).nonzero()
        bounds[irregular_indices] = _strip_quotes(chunk_bytes, bounds[irregular_indices])
        missing_indices = irregular_indices
        if len(irregular_indices):
            is_missing = _match_tokens(
                chunk_bytes, bounds[irregular_indices], notation.missing_tokens
            )
            missing_indices = irregular_indices[is_missing]
        if sentinels := [token for token in notation.custom_missing_tokens if token[-1:].isdigit()]:
            is_sentinel = _match_tokens(chunk_bytes, bounds, sentinels)
            missing_indices = np.union1d(missing_indices, np.flatnonzero(is_sentinel))
        # Every second element of the Arrow array is the text between two cells, and is null.
        is_number = np.zeros(len(offsets) - 1, bool)
        is_number[::2] = True
        is_number[2 * missing_indices] = False
        validity_bitmap = np.packbits(is_number, bitorder="little")
        buffers = list(map(pa.py_buffer, (validity_bitmap, offsets, text)))
        cells = pa.Array.from_buffers(pa.binary(), len(is_number), buffers)
        try:
            numbers = _compute.call_function("cast", [cells], _compute.CastOptions(pa.float64()))
            values = to_float32(np.frombuffer(numbers.buffers()[1])[: len(offsets) : 2])
            values[missing_indices] = np.nan
            values = values.reshape(len(row_ids), -1)
            if not self._is_in_file_order:
                values = values.take(self._number_order, axis=1)
            return [[cell.strip(b'"').decode() for cell in cells] for cells in text_columns], values
        except ValueError:  # A cell is not a number, or text is not UTF-8.
            return None

    def _tokenize_chunk(self, chunk: bytes) -> tuple[list[bytes], NDArray[np.int32]] | None:
        """Return the row ids, and the alternating start and end offsets of the run's cells.

        Returns None if a row does not have the expected structure.
        """
        row_ids = []
        run_bounds = []
        start = 0
        delimiter = ord(self._delimiter)
        while start < len(chunk):
            next_start = chunk.find(b"\n", start) + 1 or len(chunk)
            end = next_start - chunk.endswith(b"\n", start, next_start)
            end -= chunk.endswith(b"\r", start, end)
            run_end = end
            for _ in range(self._suffix_width):
                run_end = max(chunk.rfind(delimiter, start, run_end), start)
            prefix = self._prefix_regex.match(chunk, start, run_end)
            if not prefix or not self._suffix_regex.fullmatch(chunk, run_end, end):
                return None
            row_ids.append(prefix[1])
            run_bounds.append((prefix.end(), run_end))
            start = next_start
        # One search for the whole chunk, because this thread waits for the GIL after each call.
        delimiter_offsets = np.flatnonzero(np.frombuffer(chunk, np.uint8) == delimiter)
        start_indices, stop_indices = np.searchsorted(delimiter_offsets, run_bounds).T
        if (stop_indices - start_indices != self._run_width - 1).any():
            return None
        offsets = np.empty((len(row_ids), 2 * self._run_width), np.int32)
        offsets[:, [0, -1]] = run_bounds
        windows = sliding_window_view(delimiter_offsets, self._run_width - 1)
        offsets[:, 1:-1:2] = windows[start_indices]
        np.add(offsets[:, 1:-1:2], 1, out=offsets[:, 2::2])
        return row_ids, offsets.ravel()


def _has_ambiguous_cells(chunk: bytes, offsets: NDArray[np.int32]) -> bool:
    """Return whether a quoted delimiter or a lone CR could make the cell `offsets` wrong."""
    if b"\r" in chunk and chunk.count(b"\r") != chunk.count(b"\r\n"):
        return True
    if b'"' not in chunk:
        return False
    quote_offsets = np.flatnonzero(np.frombuffer(chunk, np.uint8) == QUOTE)
    cell_numbers = np.searchsorted(offsets, quote_offsets.astype(np.int32), side="right")
    return not np.array_equal(cell_numbers[::2], cell_numbers[1::2])


def _strip_quotes(chunk_bytes: NDArray[np.uint8], bounds: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the cell `bounds` [cells, 2], adjusted to exclude any enclosing quotes."""
    starts, ends = bounds.T
    ends_in_quote = (ends - starts >= 2) & (chunk_bytes[ends - 1] == QUOTE)
    is_quoted = ends_in_quote & (chunk_bytes.take(starts, mode="clip") == QUOTE)
    return np.stack([starts + is_quoted, ends - is_quoted], 1)


def _match_tokens(
    chunk_bytes: NDArray[np.uint8], bounds: NDArray[np.int32], tokens: Sequence[str]
) -> NDArray[np.bool_]:
    """Return a mask of the cells in `bounds` [cells, 2] that equal one of `tokens`."""
    starts = bounds[:, 0]
    lengths = bounds[:, 1] - bounds[:, 0]
    match_mask = np.zeros(len(bounds), bool)
    for token in map(str.encode, tokens):
        (candidates,) = (lengths == len(token)).nonzero()
        if len(candidates):
            for offset, byte in enumerate(token):
                candidates = candidates[chunk_bytes[starts[candidates] + offset] == byte]
        match_mask[candidates] = True
    return match_mask
