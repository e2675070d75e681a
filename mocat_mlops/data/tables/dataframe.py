"""In-memory grids with typed columns: DataFrames and transposed tables."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.tables.grid import PREVIEW_ROW_COUNT, CellBatch, Grid, join_id_cells
from mocat_mlops.data.tables.header import detect_decimal_mark, find_sample_headers
from mocat_mlops.data.tables.number_format import (
    NumberFormat,
    build_string_array,
    format_cell,
    to_float32,
)

# A DataFrame of up to this many cells is read by `_read_blocks`, which may copy all of them.
MAX_BLOCKWISE_CELLS = 1 << 22


class TypedRows(ABC):
    """In-memory rows whose columns are each either numeric or non-numeric."""

    @abstractmethod
    def mark_numeric(self, indices: Sequence[int]) -> list[bool]:
        """Return whether each of the columns `indices` is numeric."""

    @abstractmethod
    def read_text_column(self, index: int, row_count: int | None = None) -> list[str]:
        """Return the first `row_count` cells of a column as text, or by default all of them."""

    @abstractmethod
    def read_numeric_columns(self, indices: Sequence[int]) -> NDArray[np.float32]:
        """Return the values [rows, len(indices)] of columns that are all numeric."""

    def read_batch(
        self, text_indices: Sequence[int], number_indices: Sequence[int], notation: NumberFormat
    ) -> CellBatch:
        """Return all rows as one batch. Text in `number_indices` is parsed with `notation`."""
        text_columns = [self.read_text_column(index) for index in text_indices]
        is_numeric = self.mark_numeric(number_indices)
        with np.errstate(over="ignore"):  # Overflow gives infinity, which is reported later.
            typed_values = self.read_numeric_columns(list(compress(number_indices, is_numeric)))
        if all(is_numeric):
            return CellBatch(text_columns, typed_values)
        numeric_mask = np.array(is_numeric)
        unparsed_columns = [
            build_string_array(self.read_text_column(index))
            for index in compress(number_indices, ~numeric_mask)
        ]
        parsed_values, unparsed_cells = notation.parse_columns(unparsed_columns)
        values = np.empty((len(typed_values), len(number_indices)), np.float32)
        values[:, numeric_mask] = typed_values
        values[:, ~numeric_mask] = parsed_values
        if unparsed_cells is None:
            return CellBatch(text_columns, values)
        invalid_text = np.full(values.shape, "", object)
        invalid_text[:, ~numeric_mask] = unparsed_cells
        return CellBatch(text_columns, values, invalid_text)


class _InMemoryGrid(Grid, TypedRows):
    """A grid that yields all its rows in one batch."""

    _notation: NumberFormat

    def get_preview(self, index: int) -> list[str]:
        return self.read_text_column(index, PREVIEW_ROW_COUNT)

    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        yield self.read_batch(text_indices, number_indices, self._notation)


class DataFrameGrid(_InMemoryGrid):
    """A pandas DataFrame as a grid, with its index as column 0."""

    def __init__(self, frame: Any, source: str, notation: NumberFormat) -> None:
        self.source = source
        self._frame = frame
        self._notation = notation
        names = _format_column_labels(frame.columns)
        self.columns = ["sample" if _has_id_index(frame, names) else "", *names]
        self._numeric_mask = [False, *[dtype.kind in "biuf" for dtype in frame.dtypes.tolist()]]

    def mark_numeric(self, indices: Sequence[int]) -> list[bool]:
        return [self._numeric_mask[index] for index in indices]

    def read_text_column(self, index: int, row_count: int | None = None) -> list[str]:
        if index:
            cells = self._frame.iloc[:row_count, index - 1]
        else:
            cells = self._frame.index[:row_count].to_flat_index()
        return [_format_label(cell) for cell in cells.to_numpy(object, na_value=None)]

    def read_numeric_columns(self, indices: Sequence[int]) -> NDArray[np.float32]:
        frame_indices = np.array(indices, np.intp) - 1
        if indices and self._frame.size <= MAX_BLOCKWISE_CELLS:
            return _read_blocks(self._frame, frame_indices)
        columns = self._frame.iloc[:, frame_indices]
        return np.ascontiguousarray(columns.to_numpy(np.float32, na_value=np.nan))


def _read_blocks(frame: Any, indices: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return the numeric columns `indices` of `frame`, from the arrays of its block manager.

    read_csv stores each column as one block. With thousands of blocks, the public methods take
    several times as long as scoring a row does.
    """
    manager = frame._mgr
    block_numbers, array_indices = np.unique(manager.blknos[indices], return_inverse=True)
    blocks = manager.blocks
    # A NumPy block is [columns, rows]. An extension array is one column.
    arrays = [
        values
        if isinstance(values, np.ndarray)
        else values.to_numpy(np.float32, na_value=np.nan)[None]
        for values in [blocks[number].values for number in block_numbers.tolist()]
    ]
    sizes = np.bincount(manager.blknos)[block_numbers]
    starts = sizes.cumsum() - sizes
    columns = to_float32(np.concatenate(arrays))
    positions: NDArray[np.intp] = starts[array_indices] + manager.blklocs[indices]
    return columns.T.take(positions, axis=1)


def _has_id_index(frame: Any, column_names: Sequence[str]) -> bool:
    """Return whether the index must hold the sample ids. A named one does, even of integers."""
    is_named = frame.index.name is not None or not len(frame)
    return is_named and not find_sample_headers(column_names)


def _format_column_labels(labels: Any) -> list[str]:
    cells = labels.to_numpy(object).tolist()
    is_text = set(map(type, cells)) == {str}
    return list(map(str.strip if is_text else _format_label, cells))


def _format_label(label: object) -> str:
    """Return `label` as text. The levels of a MultiIndex are joined like several id columns."""
    return (
        join_id_cells(list(map(format_cell, label)))
        if isinstance(label, tuple)
        else format_cell(label)
    )


class TransposedGrid(_InMemoryGrid):
    """The transpose of a grid that has one column per sample. It is loaded into memory."""

    def __init__(
        self,
        grid: Grid,
        name_indices: Sequence[int],
        sample_indices: Sequence[int],
        selected_features: Container[str] | None,
        notation: NumberFormat,
        keep_text: bool,
    ) -> None:
        """Read the rows of `grid` that `selected_features` names, or all rows if it is None.

        `name_indices` are the columns that name each row. Unless `keep_text` is true, cells are
        parsed as numbers, so that 01 becomes 1.
        """
        self.source = grid.source
        self.columns = ["sample"]
        self.delimiter = grid.delimiter
        self._notation = notation
        self._keeps_text = keep_text
        self._text_columns = {0: [grid.columns[index] for index in sample_indices]}
        name_count = len(name_indices)
        sample_count = len(sample_indices)
        # The first row is a placeholder for column 0, which holds the sample ids.
        value_blocks = [np.zeros((1, 0 if keep_text else sample_count), np.float32)]
        if keep_text:
            source_batches = grid.iter_batches([*name_indices, *sample_indices], [])
        else:
            source_batches = grid.iter_batches(name_indices, sample_indices)
        for text, values, invalid_text in source_batches:
            selected_rows = []
            feature_names = map(join_id_cells, zip(*text[:name_count], strict=True))
            for row, name in enumerate(feature_names):
                if selected_features is not None and name not in selected_features:
                    continue
                if keep_text:
                    row_text = [cells[row] for cells in text[name_count:]]
                    self._text_columns[len(self.columns)] = row_text
                elif invalid_text is not None and any(invalid_text[row]):
                    pairs = zip(invalid_text[row], values[row], strict=True)
                    row_text = [cell or notation.format_number(number) for cell, number in pairs]
                    self._text_columns[len(self.columns)] = row_text
                self.columns.append(name)
                selected_rows.append(row)
            limits.check_shape(self.source, sample_count, len(self.columns) - 1)
            text_cell_count = sample_count * len(self._text_columns)
            limits.check_count(self.source, text_cell_count, limits.MAX_TEXT_CELLS, "cells of text")
            value_blocks.append(values[selected_rows])
        self._values = np.concatenate(value_blocks)

    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        notation = self._notation
        if self._keeps_text and self.delimiter and not notation.allows_thousands_separator:
            # The decimal mark is detected here because `number_indices` was not known earlier.
            cells = (cell for index in number_indices for cell in self._text_columns[index])
            decimal = detect_decimal_mark(cells, self.delimiter, self.source)
            notation = replace(notation, decimal=decimal or ".")
        yield self.read_batch(text_indices, number_indices, notation)

    def mark_numeric(self, indices: Sequence[int]) -> list[bool]:
        return [index not in self._text_columns for index in indices]

    def read_text_column(self, index: int, row_count: int | None = None) -> list[str]:
        if index in self._text_columns:
            return self._text_columns[index][:row_count]
        return list(map(format_cell, self._values[index, :row_count]))

    def read_numeric_columns(self, indices: Sequence[int]) -> NDArray[np.float32]:
        if not indices:
            return np.empty((len(self._text_columns[0]), 0), np.float32)
        return np.ascontiguousarray(self._values[list(indices)].T)
