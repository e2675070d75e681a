"""Clinical variables as the columns of a regression."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.evaluation.patient_data import (
    UNKNOWN_LEVEL,
    compute_level_masks,
    is_categorical,
    is_reportable,
)
from mocat_mlops.evaluation.regression_fits import Strata, encode_strata
from mocat_mlops.outcomes.base import Array, Groups

# A column is collinear if the earlier ones leave less than this fraction of its variance.
MIN_RESIDUAL_VARIANCE = 1e-4


class Term(NamedTuple):
    """One column of a regression. A numeric variable's own term has no level."""

    variable: str
    values: Array
    level: str = ""
    reference_level: str = ""


def encode_variable(name: str, values: NDArray[Any], groups: Groups) -> list[Term]:
    """Return the terms of a variable, so that no row is lost to a missing value.

    An unknown number takes the mean, and an unknown number or level gets an indicator. The
    reference is the most frequent level, and includes any level that is too rare to report.
    """
    if is_categorical(values):
        mask_by_level = compute_level_masks(values, groups)
        known_levels = [level for level in mask_by_level if level != UNKNOWN_LEVEL]
        reference = max(known_levels, key=lambda level: mask_by_level[level].sum(), default="")
        return [
            Term(name, row_mask.astype(float), level, reference)
            for level, row_mask in mask_by_level.items()
            if level != reference and is_reportable(groups[row_mask])
        ]
    is_unknown = np.isnan(values)
    if not is_reportable(groups[~is_unknown]):
        return []
    terms = [Term(name, np.where(is_unknown, np.nanmean(values), values).astype(float))]
    if is_reportable(groups[is_unknown]):
        terms.append(Term(name, is_unknown.astype(float), UNKNOWN_LEVEL))
    return terms


def select_independent_columns(columns: Array, strata: Strata) -> list[int]:
    """Return the indices of the `columns` that `strata` and the earlier ones do not determine."""
    indicators = encode_strata(strata)
    basis = indicators / np.sqrt(indicators.sum(0))
    selected_indices = []
    for index, column in enumerate(columns.T):
        centred = column - column.mean()
        residuals = centred - basis @ (centred @ basis)
        if np.ptp(column) and residuals.var() > MIN_RESIDUAL_VARIANCE * centred.var():
            basis = np.c_[basis, residuals / np.linalg.norm(residuals)]
            selected_indices.append(index)
    return selected_indices
