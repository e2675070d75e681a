"""Read a table as samples by features, in any file format and either orientation."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix, merge_columns
from mocat_mlops.data.tables import orientation
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.data.tables.dataframe import TransposedGrid
from mocat_mlops.data.tables.detection_limit import REFUSE, DetectionLimitImputer
from mocat_mlops.data.tables.formats import Source, open_grid
from mocat_mlops.data.tables.grid import CellBatch, Layout, join_id_cells
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.row_filters import filter_grid
from mocat_mlops.data.tables.totals import is_total_sample
from mocat_mlops.errors import MocatError, format_count, format_list

log = logging.getLogger(__name__)

DEFAULT_LAYOUT = Layout()
NO_EXPECTED_NAMES = ExpectedNames()


class Table:
    """A table with one row per sample. Its rows can be read only once.

    The `expected` names determine the orientation of `source`. If samples are in columns, only the
    expected features are kept, and `keep_text` keeps their cells as they were written.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout = DEFAULT_LAYOUT,
        expected: ExpectedNames = NO_EXPECTED_NAMES,
        keep_text: bool = False,
    ) -> None:
        self._layout = layout
        self._notation = layout.notation
        self._seen_ids: dict[str, None] = {}  # an ordered set
        # The first column of each repeated name -> the later columns of that name.
        self._duplicate_indices: dict[int, list[int]] = {}
        header_names = {*layout.id_columns, "label"}
        grid = filter_grid(open_grid(source, layout, header_names), layout)
        self.grid = grid
        self.source = grid.source
        self.is_transposed = False
        self._is_exhausted = False
        self._check_header(expected.samples or ())
        has_sample_columns = orientation.has_sample_columns(grid, layout, expected)
        grid.row_unit = "feature"
        if has_sample_columns and not self._try_transpose(expected, keep_text):
            # No row names an expected feature. Fall back to samples in rows, so that the caller
            # can report what the header lacks. A pipe cannot be reopened.
            is_pipe = isinstance(source, Path) and not (source.is_file() or source.is_dir())
            self._is_exhausted = is_pipe
            if not is_pipe:
                self.grid = filter_grid(open_grid(source, layout, header_names), layout)
        if not self.is_transposed:
            self.grid.row_unit = "sample"
            self._id_indices = orientation.find_id_columns(self.grid, layout, expected)
            self.id_columns = [grid.columns[index] for index in self._id_indices]
            annotation_indices = self.grid.match_columns(layout.annotation_columns)
            self._ignored_indices = {*annotation_indices, *grid.filter_indices}
            self._ignored_indices |= {
                index
                for index in range(min(self._id_indices[0], 2))
                if orientation.is_row_counter(self.grid, index)
            }
        if grid.title_row_count:
            log.info(
                "%s: skipped %s above the header.",
                self.source,
                format_count(grid.title_row_count, "row"),
            )
        self.columns = self.grid.columns

    def _try_transpose(self, expected: ExpectedNames, keep_text: bool) -> bool:
        """Replace `grid` by its transpose. Return False instead if no row has an expected name."""
        grid = self.grid
        name_indices, sample_indices = orientation.find_name_and_sample_columns(
            grid, self._layout, expected
        )
        features = expected.features
        selected_features = None if expected.keep_other_features else features
        transposed_grid = TransposedGrid(
            grid, name_indices, sample_indices, selected_features, self._notation, keep_text
        )
        has_match = any(
            features is None or name in features for name in transposed_grid.columns[1:]
        )
        if not has_match and self._layout.orientation == "auto" and not grid.non_sample_indices:
            return False
        self.id_columns = [grid.columns[index] for index in name_indices]
        first_name = self.id_columns[0]
        if first_name in (expected.features or ()) or NUMBER.fullmatch(first_name):
            raise grid.make_error(
                f"its first row is feature '{first_name}'. Add a header with the samples' ids."
            )
        used_indices = {*name_indices, *sample_indices}
        annotation_names = [
            name for index, name in enumerate(grid.columns) if name and index not in used_indices
        ]
        if annotation_names:
            log.info(
                "%s: taken as annotations, not samples: %s.",
                self.source,
                format_list(annotation_names),
            )
        self.grid = transposed_grid
        self._id_indices = [0]
        self._ignored_indices = set()
        self.is_transposed = True
        return True

    def _check_header(self, samples: Container[str]) -> None:
        """Raise if the header appears to be a data row, or to be shifted by one column."""
        grid = self.grid
        names = grid.columns
        if names[0] in samples and not any(name in samples for name in names[1:100]):
            raise grid.make_error(f"its first row is sample '{names[0]}'. Add a header above it.")
        unnamed_cells = [] if names[-1] else grid.get_preview(len(names) - 1)
        if len(names) > 2 and any(map(NUMBER.fullmatch, unnamed_cells)):
            raise grid.make_error(
                "the last column has numbers but no name, so the header may be shifted. Give every"
                " column a name."
            )

    def make_error(self, message: str) -> MocatError:
        """Return an error whose text is `message`, prefixed by the name of the source."""
        return self.grid.make_error(message)

    def get_data_columns(self) -> dict[int, str]:
        """Return the column names by index, without ids, annotations, row counters and empty edges.

        If the layout merges repeated features, only the first column of each name is returned.
        """
        columns = dict(enumerate(self.columns))
        for index in {*self._ignored_indices, *self._id_indices}:
            columns.pop(index, None)
        if not all(columns.values()):
            columns = {
                index: name
                for index, name in columns.items()
                if name or (index > max(self._id_indices) and any(self.grid.get_preview(index)))
            }
        if self._layout.repeated_features == "refuse":
            return columns
        indices_by_name = defaultdict(list)
        for index, name in columns.items():
            indices_by_name[name].append(index)
        self._duplicate_indices = {
            first_index: duplicates
            for first_index, *duplicates in indices_by_name.values()
            if duplicates
        }
        return {indices[0]: name for name, indices in indices_by_name.items()}

    def get_preview_ids(self) -> list[str]:
        """Return the first cells of the first id column, without consuming the table."""
        return self.grid.get_preview(self._id_indices[0])

    def select_existing_columns(self, names: Sequence[str]) -> list[str]:
        """Return the `names` that match a data column."""
        column_names = NameIndex(self.get_data_columns().values())
        return [name for name in names if name in column_names]

    def read_text_columns(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        """Return the cells of the columns `names`, by name and sample id. A missing cell is ""."""
        indices = self.grid.get_column_indices(names)
        text_indices = list(dict.fromkeys([*self._id_indices, *indices]))
        cells_by_name: dict[str, dict[str, str]] = {name: {} for name in names}
        for batch in self._iter_sample_batches(text_indices, []):
            columns = [batch.text[text_indices.index(index)] for index in indices]
            for sample, *row in zip(self._get_sample_ids(batch), *columns, strict=True):
                if self._register_sample(sample, has_values=any(row)):
                    for name, cell in zip(names, row, strict=True):
                        is_missing = self._notation.is_missing_text(cell)
                        cells_by_name[name][sample] = "" if is_missing else cell
        self._require_rows()
        return cells_by_name

    def read_sample_ids(self) -> list[str]:
        """Read the table, and return its sample ids in file order."""
        self.read_text_columns([])
        return list(self._seen_ids)

    def iter_matrices(
        self,
        indices: Sequence[int],
        encoders: Mapping[int, CategoryEncoder] | None = None,
        get_policy: Callable[[int], str] = lambda _: REFUSE,
    ) -> Iterator[SampleMatrix]:
        """Yield the columns `indices` as matrices [rows, len(indices)], in file order.

        `encoders` has the encoder of each categorical column, by index. `get_policy` returns a
        column's replacement for markers such as <LOD, which applies unless the layout sets one.
        """
        encoders = encoders or {}
        marker_replacer = DetectionLimitImputer(self.source)
        numeric_indices = [index for index in indices if index not in encoders]
        duplicate_indices = [
            duplicate
            for index in filter(self._duplicate_indices.__contains__, numeric_indices)
            for duplicate in self._duplicate_indices[index]
        ]
        read_indices = [*numeric_indices, *duplicate_indices]
        first_index_by_duplicate = {
            duplicate: index
            for index, duplicates in self._duplicate_indices.items()
            for duplicate in duplicates
        }
        layout_setting = self._layout.not_detected
        for batch in self._iter_sample_batches([*self._id_indices, *encoders], read_indices):
            samples = self._get_sample_ids(batch)
            batch = batch._replace(values=self._notation.mask_sentinels(batch.values))
            settings = []
            if batch.invalid_text is not None:
                settings = [
                    layout_setting or get_policy(first_index_by_duplicate.get(index, index))
                    for index in read_indices
                ]
            # Called for batches without text too, because it records negative values.
            batch = marker_replacer.replace_markers(batch, settings)
            self._check_numbers(batch, samples, read_indices)
            values = self._merge_duplicate_columns(batch.values, read_indices, len(numeric_indices))
            if encoders:
                values = self._insert_category_codes(values, batch, indices, encoders)
            has_values = SampleMatrix(samples, values).has_values()
            keep_mask = list(map(self._register_sample, samples, has_values, strict=True))
            if any(keep_mask):
                if not all(keep_mask):
                    values = values[keep_mask]
                yield SampleMatrix(list(compress(samples, keep_mask)), values)
        self._require_rows()
        marker_replacer.log_replacements()
        for index, encoder in encoders.items():
            encoder.warn_of_unknown_categories(self.source, self.columns[index])

    def _iter_sample_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        """Yield the batches of the grid, without rows of totals. The id columns must come first."""
        if self._is_exhausted:
            raise self.make_error("no row or column has one of the expected names.")
        row_count = 0
        total_names = []
        is_total = False
        for batch in self.grid.iter_batches(text_indices, number_indices):
            row_count += len(batch.values)
            limits.check_count(self.source, row_count, limits.MAX_SAMPLES, "samples")
            keep_mask = []
            for sample in self._get_sample_ids(batch):
                is_total = is_total_sample(sample, follows_total=is_total)
                keep_mask.append(not is_total)
                if is_total:
                    total_names.append(sample)
            yield batch if all(keep_mask) else batch.select_rows(keep_mask)
        if total_names:
            log.warning(
                "%s: left out, as totals and not samples: %s.",
                self.source,
                format_list(total_names),
            )

    def _get_sample_ids(self, batch: CellBatch) -> list[str]:
        return list(map(join_id_cells, zip(*batch.text[: len(self._id_indices)], strict=True)))

    def _check_numbers(
        self, batch: CellBatch, samples: list[str], read_indices: Sequence[int]
    ) -> None:
        """Raise for the first numeric cell of `batch` that holds text or an infinite value."""
        invalid_text = batch.invalid_text
        if invalid_text is not None and invalid_text.any():
            row, column = divmod(int(np.argmax(invalid_text != "")), len(read_indices))
            description = f"the text {invalid_text[row, column][:40]!r}"
        elif np.isinf(batch.values).any():
            row, column = np.argwhere(np.isinf(batch.values))[0].tolist()
            description = "an infinite value"
        else:
            return
        feature_axis = "row" if self.is_transposed else "column"
        raise NotANumberError(
            f"{self.source}: {feature_axis} '{self.columns[read_indices[column]]}'"
            f" has {description} for sample '{samples[row]}'. Write a plain number, with the"
            " decimal mark of the others, or leave the cell empty if the value is missing."
        )

    def _merge_duplicate_columns(
        self, values: NDArray[np.float32], read_indices: Sequence[int], feature_count: int
    ) -> NDArray[np.float32]:
        """Return the first `feature_count` columns, each merged with the others of its name."""
        if feature_count == len(read_indices):
            return values
        column_by_index = {index: column for column, index in enumerate(read_indices)}
        groups = []
        for first_index in read_indices[:feature_count]:
            group_indices = (first_index, *self._duplicate_indices.get(first_index, ()))
            groups.append([column_by_index[index] for index in group_indices])
        return merge_columns(values, groups, self._layout.repeated_features)

    def _insert_category_codes(
        self,
        numeric_values: NDArray[np.float32],
        batch: CellBatch,
        indices: Sequence[int],
        encoders: Mapping[int, CategoryEncoder],
    ) -> NDArray[np.float32]:
        """Return the numeric and the encoded categorical columns, in the order of `indices`."""
        positions = [position for position, index in enumerate(indices) if index in encoders]
        # Concatenating the runs of numeric columns is ten times as fast as assigning by a mask.
        first_run, *other_runs = np.hsplit(numeric_values, positions - np.arange(len(positions)))
        placeholder = np.empty((len(numeric_values), 1), np.float32)
        values = np.hstack(
            [first_run, *(part for run in other_runs for part in (placeholder, run))]
        )
        text_columns = batch.text[len(self._id_indices) :]
        for (index, encoder), cells in zip(encoders.items(), text_columns, strict=True):
            values[:, indices.index(index)] = [
                np.nan if self._notation.is_missing_text(cell) else encoder.encode_category(cell)
                for cell in cells
            ]
            description = f"categories in '{self.columns[index]}'"
            limits.check_count(self.source, len(encoder.names), limits.MAX_LEVELS, description)
        return values

    def _register_sample(self, sample: str, has_values: bool) -> bool:
        """Validate and record the id `sample`. Return False for a blank row, which is skipped."""
        axis = "column" if self.is_transposed else "row"
        if not sample:
            if has_values:
                raise self.make_error(
                    f"data {axis} {len(self._seen_ids) + 1} has no sample id. Give it one."
                )
            return False
        if sample in self._seen_ids:
            raise self.make_error(
                f"duplicate sample id '{sample}'. Remove one of its {axis}s, or rename one."
            )
        if "\n" in sample or "\r" in sample:
            raise self.make_error(
                f'the id {sample[:40]!r} spans lines. Is there a stray quote (")?'
            )
        self._seen_ids[sample] = None
        return True

    def _require_rows(self) -> None:
        if not self._seen_ids:
            raise self.make_error("there is a header but no rows.")


class NotANumberError(MocatError):
    """A numeric cell holds text or infinity. Callers may catch this to add advice."""
