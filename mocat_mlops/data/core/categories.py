"""Validation of categorical features, and pooling of their rare levels."""

from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.errors import MocatError

# A level with fewer patients cannot be estimated, and its name could identify one of them.
MIN_PATIENTS_PER_LEVEL = 5
OTHER_LEVEL = "(other)"
MAX_UNCHECKED_LEVEL_COUNT = (
    10  # A feature with up to this many levels is never treated as an identifier.
)

Recoding = dict[int, NDArray[np.float32]]  # by column: the new code for each old one


def _count_patients_per_level(
    codes: NDArray[np.float32], groups: NDArray[np.str_], level_count: int
) -> NDArray[np.intp]:
    return np.array([len(set(groups[codes == code])) for code in range(level_count)], np.intp)


def check_categories(schema: Schema, rows: NDArray[np.float32], groups: NDArray[np.str_]) -> None:
    """Raise if a categorical feature has so many levels that it identifies patients."""
    for column_index, levels in schema.levels.items():
        counts = _count_patients_per_level(rows[:, column_index], groups, len(levels))
        level_count = np.count_nonzero(counts)
        if level_count > MAX_UNCHECKED_LEVEL_COUNT and level_count > counts.sum() / 2:
            view, _, name = schema.columns[column_index].partition(":")
            raise MocatError(
                f"View '{view}': '{name}' has {level_count:,} different values among"
                f" {counts.sum():,} patients, so it identifies them and is not a category. Remove"
                " it from `categorical`; give a date as a number, such as an age."
            )


def pool_rare_levels(
    schema: Schema, rows: NDArray[np.float32], groups: NDArray[np.str_]
) -> tuple[Schema, Recoding]:
    """Merge the levels that have too few patients in `rows` into `OTHER_LEVEL`.

    Return the schema with the new levels, and the recoding of each categorical column.
    """
    codings = dict(schema.codings)
    recoding = {}
    for column_index, levels in schema.levels.items():
        counts = _count_patients_per_level(rows[:, column_index], groups, len(levels))
        keep_mask = (counts >= MIN_PATIENTS_PER_LEVEL) & (np.array(levels, str) != OTHER_LEVEL)
        new_levels = list(compress(levels, keep_mask))
        has_rare_levels = bool(counts[~keep_mask].any())
        pooled_code = len(new_levels) if has_rare_levels else np.nan
        new_codes = np.where(keep_mask, keep_mask.cumsum() - 1, pooled_code)
        recoding[column_index] = new_codes.astype(np.float32)
        if has_rare_levels:
            new_levels.append(OTHER_LEVEL)
        view, _, name = schema.columns[column_index].partition(":")
        codings[view] = replace(codings[view], levels={**codings[view].levels, name: new_levels})
    return Schema(schema.views, codings), recoding


def apply_recoding(codes: NDArray[np.float32], new_codes: NDArray[np.float32]) -> None:
    """Replace each of `codes` that is not NaN with its entry in `new_codes`, in place."""
    is_observed = ~np.isnan(codes)
    codes[is_observed] = new_codes[codes[is_observed].astype(int)]
