"""Reading long tables, with a row per sample and feature, from one file or one per sample."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.mutations.sequenced_samples import add_sequenced_samples
from mocat_mlops.data.readers.mutations.unknown_classes import UnknownClassCounter
from mocat_mlops.data.readers.pivot import IndexArray, NameIndexer, PivotMatrix, encode_unique_cells
from mocat_mlops.data.readers.sample_files import (
    find_sample_files,
    read_header_samples,
    read_sample_list,
)
from mocat_mlops.data.tables.detection_limit import DetectionLimitImputer
from mocat_mlops.data.tables.formats import Source, open_grid
from mocat_mlops.data.tables.grid import ArrowBatch, CellBatch, Grid
from mocat_mlops.data.tables.header import CONTROL_ID
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.data.tables.row_filters import RowRule, build_row_rules, format_rule_reason
from mocat_mlops.data.tables.table import NotANumberError
from mocat_mlops.data.tables.variant_classes import VariantClassFilter, get_maf_classes
from mocat_mlops.errors import MocatError
from mocat_mlops.parallel.executors import PARSING_THREADS

# A long table is parsed in small chunks, to limit memory. One sample's file is best in one chunk.
CHUNK_BYTES = 512 << 10
SAMPLE_FILE_CHUNK_BYTES = 8 << 20
# In a `presence` table with fewer rows, all may be silent variants, so none need pass the rules.
MIN_ROWS_FOR_FILTER_CHECK = 100


class RepeatedPairError(MocatError):
    """Several rows have one sample and feature, and the manifest does not say how to merge them."""


def read_long_table(spec: ViewSpec, expected: Container[str] | None = None) -> View:
    """Read the file or files of `spec`, and pivot them to a view of samples by features.

    A sample that is not in `expected` may repeat, as a control does on each plate, and is then
    dropped.
    """
    if isinstance(spec.file, Path):
        files: Sequence[tuple[str, Source]] = find_sample_files(spec.file, not spec.sample_column)
    else:
        files = [("", spec.file)]
    sources = [source for _, source in files]
    reader = _LongTableReader(spec, expected, 0 if spec.sample_column else len(files))
    with ThreadPoolExecutor(PARSING_THREADS) as executor:
        opened_files = executor.map(
            lambda source: _open_file(source, spec), sources, buffersize=PARSING_THREADS
        )
        for (sample, _), file in zip(files, opened_files, strict=True):
            reader.read_file(file, sample)
    sequenced = _list_sequenced_samples(spec, sources)
    view = reader.build_view(has_sequenced=bool(sequenced))
    if not sequenced:
        return view
    return view._replace(rows=add_sequenced_samples(view.rows, sequenced, expected, spec.file))


def _list_sequenced_samples(spec: ViewSpec, sources: Sequence[Source]) -> list[str]:
    """Return the ids under `sequenced`, or else those that the MAFs' own headers list."""
    if spec.sequenced:
        return read_sample_list(spec.sequenced, spec.encoding)
    rule_columns = NameIndex([*spec.keep_rows, *spec.drop_rows])
    if not (spec.presence and spec.sample_column) or spec.sample_column in rule_columns:
        return []
    paths = [source for source in sources if isinstance(source, Path) and source.is_file()]
    return [sample for path in paths for sample in read_header_samples(path, spec.encoding)]


class _LongFile(NamedTuple):
    """An open long table. Column indices refer to `grid.columns`."""

    grid: Grid
    sample_columns: list[int]  # one index, or none if the file name gives the sample
    feature_columns: list[int]
    rules: list[RowRule]
    text_columns: list[int]  # the columns of each batch's `text`, in order
    batches: Iterator[ArrowBatch]


def _open_file(source: Source, spec: ViewSpec) -> _LongFile:
    """Open `source` and parse its first chunk, which for one sample's file is the whole file."""
    column_keys = {spec.sample_column, spec.value_column, *spec.feature_column} - {""}
    grid = open_grid(source, spec, {key for key in column_keys if not key.isdecimal()})
    sample_columns = [_find_column_index(grid, spec.sample_column)] if spec.sample_column else []
    feature_columns = [_find_column_index(grid, name) for name in spec.feature_column] or [0]
    value_columns = [_find_column_index(grid, spec.value_column)] if spec.value_column else []
    rules = build_row_rules(grid, spec)
    if spec.presence:
        for index, patterns in enumerate(spec.keep_rows.values()):
            variant_classes = VariantClassFilter(patterns)
            if variant_classes.lists_variant_classes:
                rules[index] = rules[index]._replace(variant_classes=variant_classes)
    rule_columns = [rule.column_index for rule in rules]
    text_columns = list(dict.fromkeys([*sample_columns, *feature_columns, *rule_columns]))
    if {*value_columns} & {*text_columns} or {*sample_columns} & {*feature_columns}:
        raise grid.make_error("the samples, features, values and flags each need their own column.")
    chunk_bytes = CHUNK_BYTES if sample_columns else SAMPLE_FILE_CHUNK_BYTES
    batches = grid.iter_arrow_batches(text_columns, value_columns, chunk_bytes)
    first_batches = list(islice(batches, 1))
    all_batches = chain(first_batches, batches)
    return _LongFile(grid, sample_columns, feature_columns, rules, text_columns, all_batches)


class _LongTableReader:
    """Accumulates the rows of one or more long tables in a matrix of samples by features."""

    def __init__(
        self, spec: ViewSpec, expected: Container[str] | None, min_sample_count: int
    ) -> None:
        self._spec = spec
        self._expected = expected
        self._title = getattr(spec.file, "title", str(spec.file))
        self._samples = NameIndexer()
        self._features = NameIndexer()
        merge_method = "" if spec.presence else spec.repeated_features
        self._pivot = PivotMatrix(self._title, merge_method, min_sample_count)
        self._undetected = DetectionLimitImputer(self._title)
        self._row_count = 0
        self._accepted_row_count = 0
        self._is_sorted_by_sample = True
        self._is_sorted_by_feature = True
        self._unknown_classes = UnknownClassCounter(self._title)
        self._excluded_cells = defaultdict[str, Counter[str]](Counter)  # by reason
        self._reason_by_sample: dict[str, str] = {}  # the reason for its first excluded row
        self._repeated_samples: dict[str, None] = {}

    def read_file(self, file: _LongFile, sample: str) -> None:
        """Add the rows of `file`. They belong to `sample` if the file has no sample column."""
        spec = self._spec
        grid, sample_columns, feature_columns, rules, text_columns, batches = file
        file_sample_index = self._samples.add_names([] if sample_columns else [sample])
        initial_row_count = self._row_count
        for batch in batches:
            self._row_count += len(batch.values)
            limits.check_count(self._title, self._row_count, limits.MAX_LONG_TABLE_ROWS, "rows")
            # Even a silent variant shows that its sample was sequenced.
            if sample_columns and spec.presence:
                sample_rules = [rule for rule in rules if rule.column_index in sample_columns]
                sequenced_rows = _filter_rows(batch, text_columns, sample_rules)
                sample_ids, _ = encode_unique_cells(sequenced_rows.text[0])
                self._samples.add_names(list(filter(None, sample_ids)))
            self._count_unknown_classes(file, batch, sample)
            batch = self._apply_rules(file, batch)
            batch = self._drop_blank_rows(batch, len(sample_columns))
            if not len(batch.values):
                continue
            if sample_columns:
                rows = self._samples.encode_cells(batch.text[0])
            else:
                rows = file_sample_index.repeat(len(batch.values))
            name_parts = [batch.text[text_columns.index(column)] for column in feature_columns]
            columns = self._features.encode_cells(_join_columns(name_parts))
            self._add_batch(grid, batch, rows, columns)
        if self._row_count == initial_row_count and not spec.presence:
            raise grid.make_error("there is a header but no rows.")

    def _count_unknown_classes(self, file: _LongFile, batch: ArrowBatch, sample: str) -> None:
        for rule in file.rules:
            if not rule.variant_classes:
                continue
            other_rules = [other for other in file.rules if other is not rule]
            remaining = _filter_rows(batch, file.text_columns, other_rules)
            terms, term_indices = encode_unique_cells(
                remaining.text[file.text_columns.index(rule.column_index)]
            )
            unknown = {term for term in terms if not (rule.is_kept(term) or get_maf_classes(term))}
            cells = [terms[index] for index in term_indices.tolist()]
            samples = (
                remaining.text[0].to_pylist() if file.sample_columns else [sample] * len(cells)
            )
            column = file.grid.columns[rule.column_index]
            self._unknown_classes.add_rows(column, samples, cells, unknown)

    def _apply_rules(self, file: _LongFile, batch: ArrowBatch) -> ArrowBatch:
        """Return the rows that pass every rule, and count the others by rule."""
        for rule in file.rules:
            keep_mask = _compute_keep_mask(batch, file.text_columns, [rule])
            if keep_mask.all():
                continue
            reason = format_rule_reason(rule, file.grid.columns[rule.column_index])
            excluded = batch.select_rows(~keep_mask)
            cells, cell_indices = encode_unique_cells(
                excluded.text[file.text_columns.index(rule.column_index)]
            )
            for cell, count in zip(cells, np.bincount(cell_indices).tolist(), strict=True):
                self._excluded_cells[reason][cell] += count
            for sample in encode_unique_cells(excluded.text[0])[0] if file.sample_columns else ():
                self._reason_by_sample.setdefault(sample, reason)
            batch = batch.select_rows(keep_mask)
        return batch

    def _record_exclusions(self) -> None:
        for reason, cell_counts in self._excluded_cells.items():
            record_exclusion("row", reason, cell_counts.elements())
            samples = [
                sample
                for sample, first_reason in self._reason_by_sample.items()
                if first_reason == reason and sample and sample not in self._samples.index_by_name
            ]
            record_exclusion("sample", reason, samples)
        record_exclusion("sample", "as repeated controls or unlabelled", self._repeated_samples)

    def _drop_blank_rows(self, batch: ArrowBatch, sample_column_count: int) -> ArrowBatch:
        """Return `batch` without the rows with no id, feature or value, as spreadsheets leave."""
        if not self._spec.presence and not np.isnan(batch.values).any():
            return batch
        from pyarrow import compute

        key_columns = batch.text[: sample_column_count + 1]
        lengths = [np.from_dlpack(compute.binary_length(cells)) for cells in key_columns]
        return batch.select_rows(np.any(lengths, axis=0) | ~np.isnan(batch.values).all(1))

    def _add_batch(
        self, grid: Grid, batch: ArrowBatch, rows: IndexArray, columns: IndexArray
    ) -> None:
        """Validate the values of `batch`, and write them to the matrix at `rows` and `columns`."""
        spec = self._spec
        samples = self._samples.index_by_name
        features = self._features.index_by_name

        def describe_row(index: int) -> str:
            return f"sample '{list(samples)[rows[index]]}' and '{list(features)[columns[index]]}'"

        axes = ((samples, rows, "sample id"), (features, columns, "feature"))
        for index_by_name, indices, axis_name in axes:
            if "" in index_by_name:
                unnamed_row = int(np.argmax(indices == index_by_name[""]))
                raise grid.make_error(
                    f"a row has no {axis_name} ({describe_row(unnamed_row)}). To leave"
                    ' such rows out, write `drop_rows: {COLUMN: ""}`.'
                )
        values = np.ones(len(rows), np.float32)
        if not spec.presence:
            cells = CellBatch([], spec.notation.mask_sentinels(batch.values), batch.invalid_text)
            _, numbers, unparsed = self._undetected.replace_markers(cells, [spec.not_detected])
            values = numbers[:, 0]
            is_invalid = np.isinf(values)
            if unparsed is not None:
                is_invalid |= unparsed[:, 0] != ""
            if is_invalid.any():
                index = int(is_invalid.argmax())
                cell = (unparsed[index, 0] if unparsed is not None else "") or str(values[index])
                raise NotANumberError(
                    f"{grid.source}: the value for {describe_row(index)} is {cell[:40]!r}. Check"
                    " `value_column`; or, if that means a missing value, list it under `missing`."
                )
        self._pivot.reserve_shape(len(samples), len(features))
        duplicate_indices = self._pivot.add_cells(rows, columns, values)
        if len(duplicate_indices) and not spec.presence:
            sample_ids = list(samples)
            duplicate_rows, first_indices = np.unique(rows[duplicate_indices], return_index=True)
            for row, index in zip(duplicate_rows, duplicate_indices[first_indices], strict=True):
                if self._is_repeat_allowed(sample_ids[row]):
                    self._repeated_samples[sample_ids[row]] = None
                else:
                    hint = "" if spec.sample_column else "name the `sample_column`, "
                    raise RepeatedPairError(
                        f"{grid.source}: several rows have {describe_row(index)}. In a manifest,"
                        f" {hint}list more columns as `feature_column`, choose among the rows with"
                        " `keep_rows`, or merge them with `repeated_features: mean` or `sum`."
                    )
        self._accepted_row_count += len(rows)
        row_steps = np.diff(rows)
        column_steps = np.diff(columns)
        is_ascending = (row_steps > 0) | ((row_steps == 0) & (column_steps > 0))
        self._is_sorted_by_sample &= bool(is_ascending.all())
        self._is_sorted_by_feature &= bool((column_steps >= 0).all())

    def _is_repeat_allowed(self, sample: str) -> bool:
        if self._expected is None:
            return bool(CONTROL_ID.search(sample))
        return sample not in self._expected

    def build_view(self, has_sequenced: bool) -> View:
        """Return the view of all rows read. With `has_sequenced`, it may have no samples."""
        spec = self._spec
        samples = list(self._samples.index_by_name)
        index_by_feature = self._features.index_by_name
        self._unknown_classes.check_samples()
        self._record_exclusions()
        self._undetected.log_replacements()
        min_row_count = MIN_ROWS_FOR_FILTER_CHECK if spec.presence else 1
        if self._row_count >= min_row_count and not self._accepted_row_count:
            raise MocatError(f"{self._title}: `keep_rows` and `drop_rows` leave none of its rows.")
        if not (samples or has_sequenced):
            raise MocatError(
                f"{self._title}: there is a header but no rows. If its samples have nothing to"
                " report, list them in a file, and name it with `sequenced` in a manifest."
            )
        # In an unsorted or sparse file, the order in which features first appear is arbitrary.
        is_sorted = self._is_sorted_by_sample or self._is_sorted_by_feature
        if is_sorted and not spec.absent_is_zero:
            features = list(index_by_feature)
        else:
            features = sorted(index_by_feature, key=_get_natural_sort_key)
        fill_value = 0 if spec.absent_is_zero else np.nan
        columns = [index_by_feature[name] for name in features]
        values = self._pivot.finalize_matrix(len(samples), columns, fill_value)
        if self._repeated_samples:
            keep_mask = [sample not in self._repeated_samples for sample in samples]
            samples = list(compress(samples, keep_mask))
            values = values[keep_mask]
        id_source = (
            f"ids in '{spec.sample_column}'" if spec.sample_column else "a file for each sample"
        )
        value_source = (
            "1 where there is a row" if spec.presence else f"values in '{spec.value_column}'"
        )
        origin = f"{Path(self._title).name}, {id_source}, {value_source}"
        return View(features, SampleMatrix(samples, values), origin=origin)


def _find_column_index(grid: Grid, column: str) -> int:
    """Return the index of `column`, which is a column's name, or else its number from 1."""
    if column in NameIndex(grid.columns) or not (column.isdecimal() and len(column) < 9):
        return grid.get_column_indices([column])[0]
    if not 0 < int(column) <= len(grid.columns):
        raise grid.make_error(
            f"there is no column {column}, as it has {len(grid.columns)} columns."
        )
    if NUMBER.fullmatch(grid.columns[int(column) - 1]):
        raise grid.make_error("its first row seems to hold values. If so, write `header: false`.")
    return int(column) - 1


def _filter_rows(batch: ArrowBatch, text_columns: list[int], rules: list[RowRule]) -> ArrowBatch:
    return batch.select_rows(_compute_keep_mask(batch, text_columns, rules))


def _compute_keep_mask(
    batch: ArrowBatch, text_columns: list[int], rules: list[RowRule]
) -> NDArray[np.bool_]:
    """Return a mask of shape (rows,) that is true for the rows that pass all `rules`."""
    keep_mask: NDArray[np.bool_] = np.ones(len(batch.values), bool)
    if not len(keep_mask):
        return keep_mask
    for rule in rules:
        cells, cell_indices = encode_unique_cells(batch.text[text_columns.index(rule.column_index)])
        keep_mask &= np.array(list(map(rule.is_kept, cells)))[cell_indices]
    return keep_mask


def _join_columns(columns: list[pa.Array]) -> pa.Array:
    """Return the cells of `columns` joined by "|" in each row."""
    if len(columns) == 1:
        return columns[0]
    from pyarrow import compute

    return compute.binary_join_element_wise(*map(compute.utf8_trim_whitespace, columns), "|")


def _get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that orders digit runs numerically, so that g2 sorts before g10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name
