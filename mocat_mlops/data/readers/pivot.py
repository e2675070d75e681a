"""Pivoting long rows into a matrix that grows in place as new names appear."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mocat_mlops import limits

# A NaN bit pattern that no parser produces, so that detecting duplicates needs no second matrix.
UNSET_CELL = np.uint32(0x7FC0BEEF)
GROWTH_FACTOR = 1.1
ARROW_HASH_SPEEDUP = 6  # pyarrow hashes this many names in the time that Python looks up one
CHUNK_VALUE_COUNT = 1 << 18

IndexArray = NDArray[np.intp]


class NameIndexer:
    """Assigns consecutive indices to names, in the order of their first appearance."""

    def __init__(self) -> None:
        self.index_by_name: dict[str, int] = {}
        self._cached_cells: pa.Array | None = None
        self._cached_indices: IndexArray = np.empty(0, np.intp)
        self._name_array: pa.Array | None = None  # the indexed names, for lookups in pyarrow
        self._use_arrow_lookup = False

    def add_names(self, names: Sequence[str]) -> IndexArray:
        """Return the index of each of `names`, assigning the next index to each new one."""
        indices = self.index_by_name
        try:
            return np.fromiter(map(indices.__getitem__, names), np.intp, len(names))
        except KeyError:
            return np.array([indices.setdefault(name, len(indices)) for name in names], np.intp)

    def encode_cells(self, cells: pa.Array) -> IndexArray:
        """Return the index of the name in each of `cells`, adding the new names.

        The last result is cached, as per-sample files usually list the same names.
        """
        if self._cached_cells is None or not cells.equals(self._cached_cells):
            self._cached_indices = self._look_up_cells(cells)
            self._cached_cells = cells
        return self._cached_indices

    def _look_up_cells(self, cells: pa.Array) -> IndexArray:
        """Return the indices of `cells`, using pyarrow if they have many names and no new one."""
        from pyarrow import compute

        if self._use_arrow_lookup and len(self.index_by_name) <= ARROW_HASH_SPEEDUP * len(cells):
            if self._name_array is None or len(self._name_array) < len(self.index_by_name):
                self._name_array = build_string_array(list(self.index_by_name))
            if (indices := self._match_cyclic_order(cells, self._name_array)) is not None:
                return indices
            arrow_indices = compute.index_in(cells, value_set=self._name_array)
            if not arrow_indices.null_count:
                return np.from_dlpack(arrow_indices).astype(np.intp)
        previous_count = len(self.index_by_name)
        names, name_indices = encode_unique_cells(cells)
        indices = self.add_names(names)
        has_new_names = len(self.index_by_name) != previous_count
        self._use_arrow_lookup = (
            not has_new_names and ARROW_HASH_SPEEDUP * len(names) > previous_count
        )
        return indices[name_indices]

    def _match_cyclic_order(self, cells: pa.Array, names: pa.Array) -> IndexArray | None:
        """Return the indices of `cells` if they cycle through `names` in order, or else None.

        A sorted table does so, and then needs no hashing.
        """
        start = self.index_by_name.get(cells[0].as_py(), 0)
        cycle = np.roll(np.arange(len(names), dtype=np.int64), -start)
        indices = np.resize(cycle, len(cells))
        arrow_indices = pa.Array.from_buffers(pa.int64(), len(cells), [None, pa.py_buffer(indices)])
        return indices if names.take(arrow_indices).equals(cells) else None


def build_string_array(names: Sequence[str]) -> pa.Array:
    """Return `names` as a pyarrow array, built from buffers because `pa.array` imports pandas."""
    encoded_names = [name.encode() for name in names]
    offsets = np.cumsum([0, *map(len, encoded_names)], dtype=np.int32)
    text_buffer = pa.py_buffer(b"".join(encoded_names))
    return pa.StringArray.from_buffers(len(names), pa.py_buffer(offsets), text_buffer)


def encode_unique_cells(cells: pa.Array) -> tuple[list[str], NDArray[np.int32]]:
    """Return the unique `cells`, then stripped of whitespace, and each cell's index among them."""
    from pyarrow import compute

    encoded = cells.dictionary_encode()
    names = compute.utf8_trim_whitespace(encoded.dictionary).to_pylist()
    return names, np.from_dlpack(encoded.indices).view(np.int32)


class PivotMatrix:
    """A growable float32 matrix that is filled from (row, column, value) triples.

    If `merge_method` is "sum" or "mean", it combines the values written to one cell. Otherwise a
    cell keeps its last value. `source` names the file in error messages.
    """

    def __init__(self, source: object, merge_method: str, min_row_count: int = 0) -> None:
        self._source = source
        self._merge_method = merge_method
        self._min_row_count = min_row_count
        self._cells = np.empty((0, 0), np.uint32)  # the bits of float32 values
        self._counts = np.empty((0, 0), np.uint32)  # values per cell, for the mean

    def reserve_shape(self, row_count: int, column_count: int) -> None:
        """Grow the matrix to at least `row_count` by `column_count`."""
        row_count = max(row_count, self._min_row_count)
        limits.check_shape(self._source, row_count, column_count)
        _expand_matrix(self._cells, row_count, column_count, UNSET_CELL)
        if self._merge_method == "mean":
            _expand_matrix(self._counts, row_count, column_count, np.uint32(0))

    def add_cells(
        self, rows: IndexArray, columns: IndexArray, values: NDArray[np.float32]
    ) -> IndexArray:
        """Write `values`, and return the indices of those that are unmerged duplicates."""
        flat_indices = rows * self._cells.shape[1] + columns
        cells = self._cells.reshape(-1)
        is_duplicate = cells[flat_indices] != UNSET_CELL
        if self._merge_method in ("sum", "mean"):
            sums = cells.view(np.float32)
            is_observed = ~np.isnan(values)
            sums[flat_indices[~is_duplicate]] = np.nan
            flat_indices = flat_indices[is_observed]
            sums[flat_indices] = np.nan_to_num(sums[flat_indices])
            np.add.at(sums, flat_indices, values[is_observed])
            if self._merge_method == "mean":
                np.add.at(self._counts.reshape(-1), flat_indices, np.uint32(1))
            return flat_indices[:0]
        # Detect duplicates within this call: of two writes to one cell, only one is read back.
        write_order = np.arange(len(flat_indices), dtype=np.uint32)
        cells[flat_indices] = write_order
        is_duplicate |= cells[flat_indices] != write_order
        cells.view(np.float32)[flat_indices] = values
        return np.flatnonzero(is_duplicate)

    def finalize_matrix(
        self, row_count: int, columns: Sequence[int], fill_value: float
    ) -> NDArray[np.float32]:
        """Return the matrix of shape (row_count, len(columns)), with `fill_value` in unset cells.

        The result reuses this object's memory, so no method may be called afterwards.
        """
        self.reserve_shape(row_count, 0)
        width = len(columns)
        column_indices = np.array(columns, np.intp)
        buffer = self._cells.reshape(-1)[: row_count * width]
        output = buffer.reshape(row_count, width).view(np.float32)
        rows_per_chunk = max(CHUNK_VALUE_COUNT // max(width, 1), 1)
        for start in range(0, row_count, rows_per_chunk):
            row_slice = slice(start, min(start + rows_per_chunk, row_count))
            cells = self._cells[row_slice].take(column_indices, axis=1)
            values = np.where(cells == UNSET_CELL, np.float32(fill_value), cells.view(np.float32))
            if self._merge_method == "mean":
                values /= self._counts[row_slice].take(column_indices, axis=1).clip(1)
            output[row_slice] = values
        return output


def _expand_matrix(
    matrix: NDArray[np.uint32], min_height: int, min_width: int, fill_value: np.uint32
) -> None:
    """Grow `matrix` in place, so that the old and new buffers are never both in memory."""
    old_height, old_width = matrix.shape
    height = _compute_capacity(min_height, old_height)
    width = _compute_capacity(min_width, old_width)
    matrix.resize((height, width), refcheck=False)  # No view of `matrix` outlives a call.
    if width > old_width:
        old_matrix = matrix.reshape(-1)[: old_height * old_width].reshape(old_height, old_width)
        rows_per_chunk = max(CHUNK_VALUE_COUNT // width, 1)
        # Move the last rows first, so that no row is overwritten before it has moved.
        for end in range(old_height, 0, -rows_per_chunk):
            row_slice = slice(max(end - rows_per_chunk, 0), end)
            matrix[row_slice, :old_width] = old_matrix[row_slice].copy()
            matrix[row_slice, old_width:] = fill_value
    matrix[old_height:] = fill_value


def _compute_capacity(required: int, current: int) -> int:
    return current if required <= current else max(required, int(current * GROWTH_FACTOR))
