"""Read a Parquet file, or a directory of them, one row group at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from mocat_mlops import limits
from mocat_mlops.data.tables.dataframe import TypedRows
from mocat_mlops.data.tables.grid import PREVIEW_ROW_COUNT, ArrowBatch, CellBatch, Grid, Layout
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.number_format import format_cell, to_float32
from mocat_mlops.data.tables.parquet_dataset import list_parquet_parts, parse_partition_values
from mocat_mlops.errors import format_count, format_list

VALUES_PER_BATCH = 1 << 21
UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class _ArrowRows(TypedRows):
    """Some columns of a row group, keyed by their index in the grid."""

    def __init__(self, array_by_index: Mapping[int, pa.ChunkedArray]) -> None:
        self._row_count = len(next(iter(array_by_index.values())))
        self._array_by_index = array_by_index

    def mark_numeric(self, indices: Sequence[int]) -> list[bool]:
        data_types = (self._array_by_index[index].type for index in indices)
        return [
            pa.types.is_floating(data_type) or pa.types.is_integer(data_type)
            for data_type in data_types
        ]

    def read_text_column(self, index: int, row_count: int | None = None) -> list[str]:
        return [format_cell(cell) for cell in self._array_by_index[index][:row_count].to_pylist()]

    def read_string_array(self, index: int) -> pa.Array:
        cells = self._array_by_index[index].cast(pa.string()).combine_chunks()
        return cells.fill_null("") if cells.null_count else cells

    def read_numeric_columns(self, indices: Sequence[int]) -> NDArray[np.float32]:
        if not indices:
            return np.empty((self._row_count, 0), np.float32)
        arrays = [self._array_by_index[index] for index in indices]
        # to_tensor rejects float16 that has nulls or is mixed with other types.
        arrays = [
            array.cast(pa.float32()) if pa.types.is_float16(array.type) else array
            for array in arrays
        ]
        table = pa.table(arrays, [""] * len(indices))
        (batch,) = table.combine_chunks().to_batches()
        tensor = batch.to_tensor(null_to_nan=True, row_major=False)
        return to_float32(tensor.to_numpy())


class _RowGroup(NamedTuple):
    file: Path | IO[bytes]
    index_in_file: int
    row_count: int
    id_range: range | None  # pandas stores evenly spaced ids as metadata, not as a column.
    partition_values: Mapping[str, str]


class ParquetGrid(Grid):
    """A Parquet table as a grid."""

    def __init__(self, dataset: Path | IO[bytes], source: str, layout: Layout) -> None:
        """Read the metadata of `dataset`, which is a directory of part files or one open file."""
        self.source = source
        self._dataset = dataset
        self._notation = layout.notation
        self._row_groups: list[_RowGroup] = []
        self._current_file: object = None
        self._current_reader: Any = None
        parts: list[tuple[Path | IO[bytes], dict[str, str]]] = [(dataset, {})]
        if isinstance(dataset, Path):
            parts = [
                (path, parse_partition_values(path, dataset))
                for path in list_parquet_parts(dataset)
            ]
        if not parts:
            raise self.make_error("this is a directory with no Parquet parts. Name a table in it.")
        with self._translate_errors():
            first_columns, *other_columns = [self._register_file(*part) for part in parts]
        for (file, _), columns in zip(parts[1:], other_columns, strict=True):
            if mismatches := sorted({*first_columns.items()} ^ {*columns.items()}, key=str):
                examples = format_list((repr(column) for _, column in mismatches), 3)
                raise self.make_error(
                    f"its parts {parts[0][0]} and {file} have different columns"
                    f" ({examples}), so are not one table."
                )
        self._stored_names = list(first_columns)
        self.columns = list(first_columns.values())
        max_row_count = limits.MAX_LONG_TABLE_ROWS if layout.is_long else limits.MAX_FEATURES
        row_count = sum(group.row_count for group in self._row_groups)
        limits.check_count(source, row_count, max_row_count, "rows")

    def _register_file(
        self, file: Path | IO[bytes], partition_values: Mapping[str, str]
    ) -> dict[str | None, str]:
        """Record the row groups of `file`, and return its column names by stored name.

        The stored name None denotes a pandas RangeIndex.
        """
        reader = self._get_reader(file)
        schema = reader.schema_arrow
        metadata = reader.metadata
        if len(set(schema.names)) < len(schema.names):
            raise self.make_error("two columns have one name. Give each its own.")
        pandas_metadata = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
        index_columns = pandas_metadata.get("index_columns", [])
        # pandas stores its index last. Move it to the front.
        names = sorted(
            [*schema.names, *partition_values],
            key=lambda name: not (name in index_columns or UNNAMED_INDEX.match(name)),
        )
        columns = {name: "" if UNNAMED_INDEX.fullmatch(name) else name.strip() for name in names}
        range_index = next((column for column in index_columns if isinstance(column, dict)), None)
        ids = self._parse_id_range(range_index, metadata.num_rows, names) if range_index else None
        start = 0
        for group_index in range(metadata.num_row_groups):
            if row_count := metadata.row_group(group_index).num_rows:
                group_ids = ids[start : start + row_count] if ids else None
                group = _RowGroup(file, group_index, row_count, group_ids, partition_values)
                self._row_groups.append(group)
            start += row_count
        if range_index and ids:
            return {None: str(range_index["name"] or ""), **columns}
        return columns

    def _parse_id_range(
        self, range_index: Mapping[str, Any], row_count: int, names: Sequence[str]
    ) -> range | None:
        """Return the ids that a stored pandas RangeIndex holds, or None if it only numbers rows.

        Raises if its length is not `row_count`: other programs leave the range unchanged when they
        filter or partition the rows.
        """
        ids = range(range_index["start"], range_index["stop"], range_index["step"])
        index_name = range_index["name"]
        if index_name in names or not (index_name or ids.start):
            return None
        # Row numbers are redundant if there is an id column, and may differ between parts.
        if any(
            name.lower() == "sample" or (not index_name and ID_NAME.fullmatch(name))
            for name in names
        ):
            return None
        if len(ids) != row_count:
            actual_rows = format_count(row_count, "row")
            raise self.make_error(
                f"its ids are lost: pandas stored them as a range of {len(ids):,} numbers from"
                f" {ids.start}, but the file has {actual_rows}, as after filtering or"
                " partitioning. Write it again with the ids in a column: to_parquet(index=True)."
            )
        return ids

    def _get_reader(self, file: Path | IO[bytes]) -> Any:
        """Return a ParquetFile. Only one is kept open, to stay within the file descriptor limit."""
        if self._current_file is not file:
            self._current_reader = parquet.ParquetFile(file, pre_buffer=False)
            self._current_file = file
        return self._current_reader

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise self.make_error(f"the Parquet file is damaged ({error}).") from error

    def _read_columns(
        self, group: _RowGroup, indices: Sequence[int], table: Any = None
    ) -> _ArrowRows:
        """Return the columns `indices` of `group`. `table` has the stored ones, if already read."""
        names = [self._stored_names[index] for index in indices]
        if table is None:
            file_columns = [
                name for name in names if name is not None and name not in group.partition_values
            ]
            table = self._get_reader(group.file).read_row_group(group.index_in_file, file_columns)
        array_by_name = dict(zip(table.column_names, table.columns, strict=True))
        if None in names:
            array_by_name[None] = pa.chunked_array([np.array(group.id_range)])
        for name in group.partition_values.keys() & names:
            constant_column = pa.repeat(group.partition_values[name], group.row_count)
            array_by_name[name] = pa.chunked_array([constant_column])
        return _ArrowRows(
            {index: array_by_name[name] for index, name in zip(indices, names, strict=True)}
        )

    def get_preview(self, index: int) -> list[str]:
        cells: list[str] = []
        with self._translate_errors():
            for group in self._row_groups:
                rows = self._read_columns(group, [index])
                cells += rows.read_text_column(index, PREVIEW_ROW_COUNT - len(cells))
                if len(cells) == PREVIEW_ROW_COUNT:
                    break
        return cells

    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        stream = nullcontext() if isinstance(self._dataset, Path) else self._dataset
        with stream, self._translate_errors():
            for group in self._row_groups:
                yield from self._iter_group_batches(group, text_indices, number_indices)

    def iter_arrow_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int], chunk_bytes: int
    ) -> Iterator[ArrowBatch]:
        indices = [*text_indices, *number_indices]
        names = [self._stored_names[index] for index in indices]
        batch_size = chunk_bytes // 32
        stream = nullcontext() if isinstance(self._dataset, Path) else self._dataset
        with stream, self._translate_errors():
            for group in self._row_groups:
                file_columns = [
                    name for name in names if name and name not in group.partition_values
                ]
                reader = self._get_reader(group.file)
                remaining_ids = group.id_range
                for batch in reader.iter_batches(batch_size, [group.index_in_file], file_columns):
                    batch_ids = remaining_ids and remaining_ids[: len(batch)]
                    remaining_ids = remaining_ids and remaining_ids[len(batch) :]
                    subgroup = group._replace(row_count=len(batch), id_range=batch_ids)
                    rows = self._read_columns(subgroup, indices, pa.Table.from_batches([batch]))
                    text = list(map(rows.read_string_array, text_indices))
                    _, values, invalid_text = rows.read_batch([], number_indices, self._notation)
                    yield ArrowBatch(text, values, invalid_text)

    def _iter_group_batches(
        self, group: _RowGroup, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        """Yield the rows of `group` in batches.

        The file is read a few columns at a time: reading by rows would hold a page of every column.
        """
        row_count = group.row_count
        column_count = len(number_indices)
        max_value_count = limits.MAX_VALUES
        if row_count * column_count > max_value_count:
            raise self.make_error(
                f"a row group has more values than the limit of {max_value_count:,}. Write the file"
                " with a smaller row_group_size."
            )
        values = np.empty((row_count, column_count), np.float32)
        invalid_blocks = []
        for column_slice in _iter_slices(column_count, row_count):
            indices = number_indices[column_slice]
            block = self._read_columns(group, indices).read_batch([], indices, self._notation)
            values[:, column_slice] = block.values
            if block.invalid_text is not None:
                invalid_blocks.append((column_slice, block.invalid_text))
        text_columns = [
            self._read_columns(group, [index]).read_text_column(index) for index in text_indices
        ]
        for row_slice in _iter_slices(row_count, column_count):
            batch_values = values[row_slice]
            invalid_text = None
            if any(cells[row_slice].any() for _, cells in invalid_blocks):
                invalid_text = np.full(batch_values.shape, "", object)
                for column_slice, cells in invalid_blocks:
                    invalid_text[:, column_slice] = cells[row_slice]
            yield CellBatch(
                [column[row_slice] for column in text_columns], batch_values, invalid_text
            )


def _iter_slices(axis_length: int, other_axis_length: int) -> Iterator[slice]:
    """Split one axis of a matrix into slices of about `VALUES_PER_BATCH` values."""
    step = max(VALUES_PER_BATCH // max(other_axis_length, 1), 1)
    return (slice(start, start + step) for start in range(0, axis_length, step))
