"""The interface that every table format implements: named columns, read as text or as numbers."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mocat_mlops.data.core.ledger import Unit
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.files.glob_patterns import convert_to_regex
from mocat_mlops.data.tables.number_format import NumberFormat
from mocat_mlops.errors import MocatError, format_suggestion

PREVIEW_ROW_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The manifest settings that describe a table. Those left unset are detected from the file."""

    orientation: Literal["auto", "samples_in_rows", "samples_in_columns"] = "auto"
    id_column: str | tuple[str, ...] = ()  # the column that names each row; several are joined
    annotation_columns: tuple[str, ...] = ()
    skip_rows: int | tuple[int, ...] = 0  # a count of lines at the top, or line numbers from 1
    sheet: str | None = None
    encoding: str | None = None  # of delimited text; by default, UTF-8
    decimal: Literal["auto", ".", ","] = "auto"
    missing: tuple[str, ...] = ()  # missing-value tokens, in addition to the built-in ones
    not_detected: str = ""  # the value for <LOD: a number, "missing" or "refuse"; by default, 0
    repeated_features: Literal["refuse", "mean", "sum"] = "refuse"
    header: bool = True  # if not, the columns are named 1, 2, ...
    header_row: str = ""  # in a header of several rows, the title of the one that names features
    metadata: bool = False  # whether to read the file's sample metadata instead of its matrix
    sample_columns: str = ""  # a pattern such as "LFQ intensity {sample}"
    keep_rows: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # values, by column
    drop_rows: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_long(self) -> bool:
        """Whether the table is in long format, with one value per row. Only a view can be."""
        return False

    @property
    def required_columns(self) -> list[str]:
        """The columns that the manifest names, which must have one value per sample."""
        return []

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id_column,) if isinstance(self.id_column, str) else self.id_column

    @property
    def notation(self) -> NumberFormat:
        """The number format to use where the decimal mark is not detected from the file."""
        is_declared = self.decimal != "auto"
        return NumberFormat(
            self.missing,
            self.decimal if is_declared else ".",
            allows_thousands_separator=is_declared,
        )

    @property
    def skipped_lines(self) -> Sequence[int]:
        """The 1-based numbers of the lines that `skip_rows` excludes."""
        return range(1, self.skip_rows + 1) if isinstance(self.skip_rows, int) else self.skip_rows


class CellBatch(NamedTuple):
    """A batch of consecutive rows of a grid."""

    text: list[list[str]]  # one list for each column that was requested as text
    values: NDArray[np.float32]  # [rows, columns requested as numbers]; NaN if missing or invalid
    # The shape of `values`: the text of each cell that is not a number, and "" elsewhere.
    invalid_text: NDArray[np.object_] | None = None

    def select_rows(self, keep_mask: list[bool]) -> CellBatch:
        text = [list(compress(column, keep_mask)) for column in self.text]
        invalid_cells = None if self.invalid_text is None else self.invalid_text[keep_mask]
        return CellBatch(text, self.values[keep_mask], invalid_cells)


class ArrowBatch(NamedTuple):
    """Like `CellBatch`, but with Arrow arrays, which avoid one Python string per text cell."""

    text: list[pa.Array]
    values: NDArray[np.float32]
    invalid_text: NDArray[np.object_] | None = None

    def select_rows(self, keep_mask: NDArray[np.bool_]) -> ArrowBatch:
        if keep_mask.all():
            return self
        # pa.array would import pandas.
        bitmap = pa.py_buffer(np.packbits(keep_mask, bitorder="little"))
        arrow_mask = pa.Array.from_buffers(pa.bool_(), len(keep_mask), [None, bitmap])
        text = [column.filter(arrow_mask) for column in self.text]
        invalid_cells = None if self.invalid_text is None else self.invalid_text[keep_mask]
        return ArrowBatch(text, self.values[keep_mask], invalid_cells)


class InMemoryTable(NamedTuple):
    """A DataFrame, AnnData or MuData, with its name for use in messages."""

    frame: Any
    title: str

    def __str__(self) -> str:
        return self.title


class Grid(ABC):
    """Rows of cells under a header, not yet interpreted as samples and features."""

    source: str
    columns: list[str]
    delimiter = ""  # empty unless the source is delimited text
    title_row_count = 0  # rows that were skipped above the header
    non_sample_indices: Sequence[
        int
    ] = ()  # if not empty, all other columns are declared to be samples
    filter_indices: Sequence[int] = ()  # the columns that `keep_rows` and `drop_rows` test
    row_unit: Unit = "row"  # what the ledger counts an excluded row as

    @abstractmethod
    def get_preview(self, index: int) -> list[str]:
        """Return the first cells of column `index` as text, without consuming any rows."""

    @abstractmethod
    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        """Yield the given columns, as text and as numbers, in batches. Call this only once."""

    def iter_arrow_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int], chunk_bytes: int
    ) -> Iterator[ArrowBatch]:
        """Yield Arrow batches of about `chunk_bytes`. Call either this or `iter_batches`."""
        for text, values, invalid_text in self.iter_batches(text_indices, number_indices):
            yield ArrowBatch(
                [pa.array(column, pa.string()) for column in text], values, invalid_text
            )

    def get_column_indices(self, names: Sequence[str]) -> list[int]:
        """Return the index of each of `names`. Raises unless each matches exactly one column."""
        if not names:
            return []
        column_names = NameIndex(self.columns)
        counts = Counter(self.columns)
        index_by_name = {name: index for index, name in enumerate(self.columns)}
        indices = []
        for name in names:
            column = column_names.find_name(name)
            if column is None:
                advice = (
                    format_suggestion(name, filter(None, self.columns)) if any(self.columns) else ""
                )
                raise self.make_error(f"there is no column '{name}'. {advice}")
            if counts[column] > 1:
                raise self.make_error(f"two columns are named '{column}'. Keep one.")
            indices.append(index_by_name[column])
        return indices

    def match_columns(self, patterns: Sequence[str]) -> list[int]:
        """Return the index of every column that has one of the names or matches a * pattern.

        Raises for a name that no column has, but not for a pattern.
        """
        if not patterns:
            return []
        column_names = NameIndex(self.columns)
        names: set[str | None] = set()
        for pattern in patterns:
            if name := column_names.find_name(pattern):
                names.add(name)
            elif "*" in pattern:
                regex = re.compile(convert_to_regex(pattern), re.IGNORECASE)
                names.update(name for name in self.columns if regex.fullmatch(name))
            else:
                self.get_column_indices([pattern])
        return [index for index, name in enumerate(self.columns) if name in names]

    def make_error(self, message: str) -> MocatError:
        """Return an error whose text is `message`, prefixed by `source`."""
        return MocatError(f"{self.source}: {message}")


def join_id_cells(cells: Sequence[str]) -> str:
    """Return the id of a row from its cells in the id columns, or "" if they are all empty."""
    return "|".join(cells) if any(cells) else ""
