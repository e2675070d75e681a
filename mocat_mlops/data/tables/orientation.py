"""Detect whether samples are in rows or in columns, and which columns identify the rows."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import islice

from mocat_mlops.data.tables.grid import Grid, Layout, join_id_cells
from mocat_mlops.data.tables.header import ID_NAME, find_sample_headers
from mocat_mlops.data.tables.number_format import NUMBER, NumberFormat
from mocat_mlops.errors import format_list

EDGE_COLUMN_COUNT = 10  # the number of columns at each edge that may hold ids or annotations
# A measurement, including malformed numbers and detection-limit markers.
NUMERAL = re.compile(r"[-+−.<>]*(\d[-+\d.,e%]*|inf|n\.?d\.?|lo[dq]|bdl|failed)", re.IGNORECASE)
ROW_COUNTER = re.compile(r"|unnamed: 0|index|x|\.\.\.1", re.IGNORECASE)
ID_LIKE = re.compile(r"(^(subj|subject|donor|mrn|code)|[\W_](id|no|nr|num|number|code))$", re.I)
# Numeric columns that cBioPortal, featureCounts and spreadsheets write next to the samples.
ANNOTATION = re.compile(
    r"entrez.*|(gene|locus).?(id|length)|chr|start|end|length|(base)?mean|average|total|sum", re.I
)
# Search engines and read counters name each sample's column after its raw data file.
RAW_FILE = re.compile(r"\w\.(raw|mzml|wiff|dia|bam|cram|sam|cel)$|[/\\].+\.d$", re.IGNORECASE)
DETECTION_P_VALUE = re.compile(r"detection[ ._]?p[ ._-]?val", re.IGNORECASE)


@dataclass(frozen=True)
class ExpectedNames:
    """The sample ids and feature names that a caller expects in a table."""

    samples: Container[str] | None = None
    features: Container[str] | None = None
    min_feature_count: int = 1  # a header with fewer of `features` does not name the features
    keep_other_features: bool = (
        False  # with samples in columns, whether other features are read too
    )


def has_sample_columns(grid: Grid, layout: Layout, expected: ExpectedNames) -> bool:
    """Return whether `grid` has one column per sample.

    Unless it is declared, this is inferred from the location of the expected feature names, or
    else of the expected sample ids. Raises if they are in both the header and the first column.
    """
    if layout.orientation != "auto":
        return layout.orientation == "samples_in_columns"
    if grid.non_sample_indices:
        return True
    if layout.header_row:
        return False
    has_sample_header = bool(find_sample_headers(grid.columns))
    if (features := expected.features) is not None:
        header_features = (name for name in reversed(grid.columns) if name in features)
        # The preview rows are no evidence, as a model may use none of their features.
        if (
            len(list(islice(header_features, expected.min_feature_count)))
            < expected.min_feature_count
        ):
            return True
        if has_sample_header:
            return False
        header_fraction = _compute_match_fraction(grid.columns[1:20], features)
        column_fraction = _compute_match_fraction(grid.get_preview(0), features)
        is_transposed = column_fraction >= 0.5
    elif (samples := expected.samples) is not None:
        header_fraction = _compute_match_fraction(grid.columns[1:], samples)
        if not header_fraction:
            return False
        leading_indices = list_leading_columns(grid)
        candidates = leading_indices[:1]
        candidates += [index for index in leading_indices[1:] if is_text(grid.get_preview(index))]
        column_fraction = max(
            (_compute_match_fraction(grid.get_preview(index), samples) for index in candidates),
            default=0,
        )
        is_transposed = header_fraction > column_fraction
    else:
        return False
    if min(header_fraction, column_fraction) < 0.5:
        return is_transposed
    if has_sample_header:
        return False
    raise grid.make_error(
        "the same names run along the header and down the first column, so samples could be"
        " either. Name the column of ids 'sample', or set `orientation` in a manifest."
    )


def find_id_columns(grid: Grid, layout: Layout, expected: ExpectedNames) -> list[int]:
    """Return the indices of the sample id columns of a grid that has one row per sample."""
    if layout.id_columns:
        return grid.get_column_indices(layout.id_columns)
    exact_matches = find_sample_headers(grid.columns)
    if len(exact_matches) > 1:
        raise grid.make_error("two columns are named 'sample'. Keep one.")
    if exact_matches:
        return exact_matches
    id_name_indices = [index for index, name in enumerate(grid.columns) if ID_NAME.fullmatch(name)]
    # Of patient_id and sample_id, the one with duplicates cannot identify the rows.
    id_name_indices.sort(
        key=lambda index: _has_duplicates(list(filter(None, grid.get_preview(index))))
    )
    samples = expected.samples or ()
    leading_indices = list_leading_columns(grid) or [0]
    first_index = leading_indices[0]
    non_feature_indices = [
        index for index in leading_indices if grid.columns[index] not in (expected.features or ())
    ]
    text_indices = [index for index in non_feature_indices if is_text(grid.get_preview(index))]
    if is_row_counter(grid, first_index):
        candidates = _find_counter_alternatives(
            grid, first_index, id_name_indices, non_feature_indices, samples
        )
        candidates.append(first_index)
    elif not grid.columns[first_index]:
        candidates = [first_index, *id_name_indices, *text_indices]
    else:
        candidates = list(id_name_indices)
        if first_index not in text_indices:
            candidates += _select_id_like_columns(grid, non_feature_indices)
        if first_index in non_feature_indices and not any(
            map(_is_fraction, grid.get_preview(first_index))
        ):
            candidates.append(first_index)
        if expected.samples is not None:
            candidates += text_indices
    if not candidates:
        header = format_list(repr(name[:40]) for name in grid.columns)
        raise grid.make_error(
            f"no 'sample' column; the header has {header}."
            " Put the ids under 'sample', or name their column with `id_column` in a manifest."
        )
    for index in candidates:
        if _compute_match_fraction(grid.get_preview(index), samples):
            return [index]
    return [candidates[0]]


def _select_id_like_columns(grid: Grid, indices: Sequence[int]) -> list[int]:
    return [index for index in indices if ID_LIKE.search(grid.columns[index])]


def is_row_counter(grid: Grid, index: int) -> bool:
    """Return whether a column holds the row numbers that R and pandas write.

    They need not be consecutive or sorted, because the table may have been filtered.
    """
    if not ROW_COUNTER.fullmatch(grid.columns[index]):
        return False
    cells = grid.get_preview(index)
    has_only_integers = all(re.fullmatch(r"0|[1-9]\d*", cell) for cell in cells)
    return has_only_integers and (not grid.columns[index] or not _has_duplicates(cells))


def _find_counter_alternatives(
    grid: Grid,
    counter_index: int,
    id_name_indices: Sequence[int],
    non_feature_indices: Sequence[int],
    samples: Container[str],
) -> list[int]:
    """Return the columns that are more likely to hold the sample ids than the row counter is."""

    def can_identify_rows(index: int) -> bool:
        cells = grid.get_preview(index)
        return not _has_duplicates(cells) and not any(map(_is_fraction, cells))

    candidates = [*id_name_indices, *_select_id_like_columns(grid, non_feature_indices)]
    next_index = counter_index + 1
    is_new_candidate = next_index in non_feature_indices and next_index not in candidates
    if is_new_candidate and grid.get_preview(next_index) and can_identify_rows(next_index):
        cells = grid.get_preview(next_index)
        has_no_spaces = all(" " not in cell for cell in cells)
        resembles_ids = has_no_spaces and (len(cells) > 2 or not cells[0].isalpha())
        if is_text(cells) and (_compute_match_fraction(cells, samples) or resembles_ids):
            candidates.append(next_index)
        elif len(cells) > 2 and _compute_match_fraction(cells, samples) == 1:
            raise grid.make_error(
                f"the ids could be in the first column or in '{grid.columns[next_index]}'. Name"
                " the id column 'sample', or name it with `id_column` in a manifest."
            )
    return [index for index in candidates if can_identify_rows(index)]


def find_name_and_sample_columns(
    grid: Grid, layout: Layout, expected: ExpectedNames
) -> tuple[list[int], list[int]]:
    """Return the indices of the feature name columns and of the sample columns.

    `grid` has one column per sample.
    """
    annotation_indices = find_annotation_columns(grid, layout, expected.samples)
    non_counter_indices = [index for index in annotation_indices if not is_row_counter(grid, index)]

    def compute_feature_fraction(indices: Sequence[int]) -> float:
        names = list(map(join_id_cells, zip(*map(grid.get_preview, indices), strict=True)))
        return _compute_match_fraction(names, expected.features or ())

    name_indices = grid.get_column_indices(layout.id_columns)
    if not name_indices:
        # Features are named by a single column, or by the combination of all annotation columns.
        candidates = [[index] for index in (*non_counter_indices, *annotation_indices)]
        candidates.append(non_counter_indices)
        name_indices = max(filter(None, candidates), key=compute_feature_fraction)
    excluded_indices = {*name_indices, *annotation_indices, *grid.filter_indices}
    excluded_indices.update(grid.match_columns(layout.annotation_columns))
    excluded_indices |= _find_non_sample_columns(grid, expected.samples or ())
    sample_indices = [
        index
        for index, name in enumerate(grid.columns)
        if index not in excluded_indices and (name or any(grid.get_preview(index)))
    ]
    return name_indices, sample_indices


def _find_non_sample_columns(grid: Grid, samples: Container[str]) -> set[int]:
    """Return the columns of detection p-values, and those to the left of the raw files' columns."""
    indices = {index for index, name in enumerate(grid.columns) if DETECTION_P_VALUE.search(name)}
    is_file = [bool(RAW_FILE.search(name)) for name in grid.columns]
    if not grid.non_sample_indices and is_file[-1] and all(is_file[is_file.index(True) :]):
        indices.update(range(is_file.index(True)))
    return {index for index in indices if grid.columns[index] not in samples}


def find_annotation_columns(
    grid: Grid, layout: Layout, samples: Container[str] | None
) -> list[int]:
    """Return the columns before and after the samples: names, annotations and a row counter."""
    if grid.non_sample_indices:
        return list(grid.non_sample_indices)
    leading_indices = list_leading_columns(grid) or [0]
    first_index = leading_indices[0]
    last_index = len(grid.columns) - 1
    trailing_indices = range(last_index, max(last_index - EDGE_COLUMN_COUNT, first_index), -1)
    previews = {index: grid.get_preview(index) for index in {*leading_indices, *trailing_indices}}
    # A categorical row has text in the sample columns too, so only numeric rows are informative.
    numeric_rows = [
        row
        for row in range(len(previews[first_index]))
        if any(NUMBER.fullmatch(previews[index][row]) for index in previews if index != first_index)
    ]

    def is_annotation(index: int) -> bool:
        name = grid.columns[index]
        if name in (samples or ()):
            return False
        if samples is not None and not numeric_rows:
            return index in leading_indices and is_text(previews[index], layout)
        cells = [previews[index][row] for row in numeric_rows]
        return bool(ANNOTATION.fullmatch(name)) or is_text(cells, layout)

    annotation_indices = []
    for edge_indices in (leading_indices[1:], trailing_indices):
        for index in edge_indices:
            is_empty = not (grid.columns[index] or any(previews[index]))
            if index in annotation_indices or not (is_annotation(index) or is_empty):
                break
            annotation_indices.append(index)
    annotation_indices = [index for index in annotation_indices if any(previews[index])]
    has_sample_id = grid.columns[first_index] in (samples or ())
    is_first_a_sample = has_sample_id or any(map(_is_fraction, previews[first_index]))
    if is_first_a_sample and annotation_indices:
        return annotation_indices
    return [first_index, *annotation_indices]


def list_leading_columns(grid: Grid) -> list[int]:
    """Return the indices of the non-empty columns among the first `EDGE_COLUMN_COUNT`."""
    indices = range(min(len(grid.columns), EDGE_COLUMN_COUNT))
    return [index for index in indices if grid.columns[index] or any(grid.get_preview(index))]


def is_text(cells: Sequence[str], layout: Layout | None = None) -> bool:
    """Return whether more than 80% of the non-missing, non-boolean `cells` are not numbers.

    The threshold is high so that a sample with a few text cells is not taken for an annotation.
    """
    missing_tokens = NumberFormat(layout.missing if layout else ()).missing_tokens
    ignored_tokens = {token.lower() for token in missing_tokens} | {"true", "false"}
    counted_cells = [cell for cell in cells if cell.lower() not in ignored_tokens]
    return sum(not NUMERAL.fullmatch(cell) for cell in counted_cells) > 0.8 * len(counted_cells)


def _compute_match_fraction(cells: Sequence[str], names: Container[str]) -> float:
    return sum(cell in names for cell in cells) / max(len(cells), 1)


def _has_duplicates(cells: Sequence[str]) -> bool:
    return len(set(cells)) < len(cells)


def _is_fraction(cell: str) -> bool:
    """Return whether `cell` is a number with a sign or a decimal mark, and so not an id."""
    return bool(NUMBER.fullmatch(cell)) and not cell.isalnum()
