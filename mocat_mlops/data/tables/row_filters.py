"""Apply a manifest's `keep_rows`, `drop_rows` and `sample_columns` to a grid."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.files.glob_patterns import convert_to_regex, extract_sample_id
from mocat_mlops.data.tables.grid import CellBatch, Grid, Layout
from mocat_mlops.data.tables.variant_classes import VariantClassFilter
from mocat_mlops.errors import format_list


class RowRule(NamedTuple):
    """A `keep_rows` or `drop_rows` condition on one column."""

    column_index: int
    pattern: re.Pattern[str]
    keeps_matches: bool  # whether matching rows are kept, or dropped
    variant_classes: VariantClassFilter | None = None  # if the values are classes of variants

    def is_kept(self, cell: str) -> bool:
        """Return whether a row with `cell` in this rule's column is kept."""
        if self.variant_classes:
            return self.variant_classes.is_kept(cell)
        return bool(self.pattern.fullmatch(cell)) == self.keeps_matches


def build_row_rules(grid: Grid, layout: Layout) -> list[RowRule]:
    """Return the `keep_rows` rules, then a `drop_rows` rule for each column that has the name."""
    keep_indices = grid.get_column_indices(list(layout.keep_rows))
    rules = [
        RowRule(index, _compile_patterns(patterns), keeps_matches=True)
        for index, patterns in zip(keep_indices, layout.keep_rows.values(), strict=True)
    ]
    for name, patterns in layout.drop_rows.items():
        # Olink's wide export repeats its QC column for each panel.
        is_repeated = grid.columns.count(name) > 1
        indices = grid.match_columns([name]) if is_repeated else grid.get_column_indices([name])
        rules += [
            RowRule(index, _compile_patterns(patterns), keeps_matches=False) for index in indices
        ]
    return rules


def _compile_patterns(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(convert_to_regex, patterns)), re.IGNORECASE | re.DOTALL)


def format_rule_reason(rule: RowRule, column: str) -> str:
    """Return the ledger's reason for the rows that fail `rule`, whose column is `column`."""
    return f"by `{'keep_rows' if rule.keeps_matches else 'drop_rows'}` on '{column}'"


def filter_grid(grid: Grid, layout: Layout) -> Grid:
    """Return `grid` with the row rules and `sample_columns` of `layout` applied."""
    if layout.keep_rows or layout.drop_rows or layout.sample_columns:
        return _FilteredGrid(grid, layout)
    return grid


class _FilteredGrid(Grid):
    """A view of a grid that omits the excluded rows, and names sample columns by sample id."""

    def __init__(self, grid: Grid, layout: Layout) -> None:
        self._grid = grid
        self._layout = layout
        self._rules = build_row_rules(grid, layout)
        self.source = grid.source
        self.columns = grid.columns
        self.title_row_count = grid.title_row_count
        self.delimiter = grid.delimiter
        self.non_sample_indices = grid.non_sample_indices
        self.filter_indices = [rule.column_index for rule in self._rules]
        if pattern := layout.sample_columns:
            samples = [extract_sample_id(name, pattern) for name in grid.columns]
            self.columns = [
                sample or name for sample, name in zip(samples, grid.columns, strict=True)
            ]
            self.non_sample_indices = [index for index, sample in enumerate(samples) if not sample]
            if not any(samples) or all(samples):
                raise self.make_error(
                    f"`sample_columns` ({pattern}) must fit the samples' columns, and not the"
                    f" features' names. It fits {'all' if any(samples) else 'none'} of"
                    f" {format_list(map(repr, grid.columns), 12)}."
                )

    def get_preview(self, index: int) -> list[str]:
        return self._grid.get_preview(index)

    def iter_batches(
        self, text_indices: Sequence[int], number_indices: Sequence[int]
    ) -> Iterator[CellBatch]:
        filter_only_indices = [
            index for index in dict.fromkeys(self.filter_indices) if index not in text_indices
        ]
        indices = [*text_indices, *filter_only_indices]
        excluded_by_reason = defaultdict[str, list[str]](list)
        kept_count = 0
        for batch in self._grid.iter_batches(indices, number_indices):
            keep_mask = [True] * len(batch.values)
            for rule in self._rules:
                reason = format_rule_reason(rule, self._grid.columns[rule.column_index])
                for row, cell in enumerate(batch.text[indices.index(rule.column_index)]):
                    if keep_mask[row] and not rule.is_kept(cell):
                        keep_mask[row] = False
                        excluded_by_reason[reason].append(batch.text[0][row])
            kept_count += sum(keep_mask)
            yield batch._replace(text=batch.text[: len(text_indices)]).select_rows(keep_mask)
        if excluded_by_reason and not kept_count:
            raise self.make_error("`keep_rows` and `drop_rows` leave none of its rows.")
        for reason, names in excluded_by_reason.items():
            record_exclusion(self.row_unit, reason, names)
