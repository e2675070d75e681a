"""Finding, from the data, the id column and the row layout of a labels table."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from mocat_mlops.data.core.name_matching import NameIndex, convert_to_r_names
from mocat_mlops.data.manifest.models import LabelSpec
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.orientation import ID_LIKE, is_text

MAX_COLUMN_COUNT = 1000  # A wider table is an assay too.
MIN_MATCH_COUNT = 3
MIN_MATCH_RATIO = 1.5  # to the default id column's matches
MIN_NUMERIC_MATCH_FRACTION = 0.8  # of a file's ids, for numbers without the name of an id
GDC_MISSING = "'--"
COMMENT_PREFIX = "#"  # of QIIME's `#q2:types` row, and of comment rows


def read_columns(spec: LabelSpec) -> dict[str, list[str]]:
    """Return the cells of each uniquely named column, with no row merged or dropped."""
    grid = open_grid(spec.file, spec, {*spec.id_columns, "label"})
    counts = Counter(grid.columns)
    indices = [index for index, name in enumerate(grid.columns) if counts[name] == 1]
    columns: dict[str, list[str]] = {
        grid.columns[index]: [] for index in indices[:MAX_COLUMN_COUNT]
    }
    for batch in grid.iter_batches(indices[:MAX_COLUMN_COUNT], []):
        for cells, batch_cells in zip(columns.values(), batch.text, strict=True):
            cells += batch_cells
    return columns


def find_id_column(
    spec: LabelSpec, default_column: str, name_sets_by_tier: Iterable[Sequence[Collection[str]]]
) -> str:
    """Return the column whose cells match the most names of the other files.

    Each tier has a set of names for each file. The first tier with any match decides.
    """
    outcome_names = NameIndex(spec.outcome_columns)
    columns = read_columns(spec)
    named_candidates = {
        name: _normalize_ids(cells)
        for name, cells in columns.items()
        if name == default_column or (name not in outcome_names and _has_possible_ids(name, cells))
    }
    numeric_candidates = {
        name: _normalize_ids(cells)
        for name, cells in columns.items()
        if name not in outcome_names and _has_distinct_integers(cells)
    }
    for name_sets in name_sets_by_tier:
        exact_id_sets = list(filter(None, map(_normalize_ids, name_sets)))
        candidates = named_candidates | {
            name: ids
            for name, ids in numeric_candidates.items()
            if any(
                len(ids & file_ids) >= MIN_NUMERIC_MATCH_FRACTION * min(len(ids), len(file_ids))
                for file_ids in exact_id_sets
            )
        }
        id_sets = [_add_prefixes(names) for names in name_sets]
        match_counts = {
            name: sum(len(ids & file_ids) for file_ids in id_sets)
            for name, ids in candidates.items()
        }
        default_count = match_counts.get(default_column, 0)
        best_column = max(match_counts, key=match_counts.__getitem__, default=default_column)
        required_count = max(MIN_MATCH_COUNT, MIN_MATCH_RATIO * default_count)
        if match_counts.get(best_column, 0) >= required_count:
            return best_column
        if default_count:
            break
    return default_column


def _has_possible_ids(name: str, cells: Sequence[str]) -> bool:
    """Return whether `cells` are text, or `name` is that of an id column.

    Numbers such as ages match the ids 1, 2, 3 by chance, so they need such a name.
    """
    return is_text(cells) or bool(ID_NAME.fullmatch(name) or ID_LIKE.search(name))


def _has_distinct_integers(cells: Sequence[str]) -> bool:
    """Return whether `cells` are distinct integers other than row numbers.

    Row numbers would match the ids 1, 2, 3 in any order of the rows.
    """
    if not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return False
    numbers = list(map(int, cells))
    return all(numbers != list(range(start, start + len(cells))) for start in (0, 1))


def _normalize_ids(names: Iterable[str]) -> set[str]:
    return set(map(str.casefold, convert_to_r_names(list(filter(None, names)))))


def _add_prefixes(names: Iterable[str]) -> set[str]:
    """Return the normalised `names` with their prefixes, as a barcode starts with a patient id."""
    ids = _normalize_ids(names)
    return ids | {name[: match.start()] for name in ids for match in re.finditer(r"[._]", name)}


def draft_row_keys(spec: LabelSpec) -> dict[str, Any]:
    """Return the manifest keys for missing-value markers, comment rows and repeated rows."""
    columns = read_columns(spec)
    (id_column,) = spec.id_columns
    keys: dict[str, Any] = {}
    if any(GDC_MISSING in cells for cells in columns.values()):
        keys["missing"] = (GDC_MISSING,)
    ids = list(filter(None, columns.get(id_column, ())))
    sample_ids = [name for name in ids if not name.startswith(COMMENT_PREFIX)]
    if len(ids) / 2 < len(sample_ids) < len(ids):
        keys["drop_rows"] = {id_column: (f"{COMMENT_PREFIX}*",)}
    if len(set(sample_ids)) < len(sample_ids):
        keys["metadata"] = True
    return keys
