"""Warnings about a cohort's data quality. They are reported to the user, and change no data."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.duplicates.replicates import compute_z_scores
from mocat_mlops.data.quality.confounding import find_confounders
from mocat_mlops.data.quality.leaks import find_leaks
from mocat_mlops.errors import format_list

DATE_PATTERN = re.compile(r"\d{1,2}-(Mar|Sep|Oct|Dec)(-\d+)?|\d{4}-\d\d-\d\d( 00:00:00)?")
# Real markers reach an AUC of 0.99. A feature with few distinct values may be a recoded label, so
# it has a lower threshold.
MIN_SEPARATING_AUC = 0.999
MIN_CODED_SEPARATING_AUC = 0.95
MAX_CANDIDATE_COUNT = 20  # the features with the largest mean shift, whose AUC is computed
CHUNK_VALUE_COUNT = 1 << 20

Matrix = NDArray[np.float32]


def list_findings(cohort: Cohort) -> list[str]:
    """Return a message for each suspicious label, confounder, accepted leak or feature."""
    messages = [
        *cohort.outcome.get_label_warnings(cohort.y),
        *find_confounders(cohort),
        *_describe_accepted_leaks(cohort),
    ]
    for view, column_slice in cohort.schema.slices.items():
        values = cohort.values[:, column_slice]
        if separating_features := _find_separating_features(cohort, view, values):
            messages.append(
                f"In view '{view}', a feature alone could give away the label:"
                f" {format_list(separating_features)}. Remove any that was derived from it."
            )
        if date_names := list(filter(DATE_PATTERN.fullmatch, cohort.schema.views[view])):
            messages.append(
                f"In view '{view}', names such as SEPT2 seem to have become dates:"
                f" {format_list(date_names, 3)}. They will not match in a file that has the names."
            )
    return messages


def _describe_accepted_leaks(cohort: Cohort) -> list[str]:
    """Return a sentence for each leak that `accept` names. Any other leak is refused."""
    if not any(name.startswith("leak:") for name in cohort.accept):
        return []
    leaks = find_leaks(cohort, np.ones(len(cohort.samples), bool))
    return [f"Accepted: {leak.description}" for leak in leaks if leak.name in cohort.accept]


def _find_separating_features(cohort: Cohort, view: str, values: Matrix) -> list[str]:
    """Return the features whose AUC for a stratum is nearly 1, allowing for multiple testing."""
    names = cohort.schema.views[view]
    membership = cohort.strata[:, None] == np.unique(cohort.strata)  # (n_samples, n_strata)
    weights = membership.T.astype(np.float32)
    chunk_width = max(CHUNK_VALUE_COUNT // len(values), 1)
    chunks = (values[:, start : start + chunk_width] for start in range(0, len(names), chunk_width))
    shifts = np.hstack([abs(weights @ compute_z_scores(chunk)) for chunk in chunks])
    level_indicators = []
    for name, levels in cohort.schema.get_coding(view).levels.items():
        column = values[:, names.index(name)]
        for code in range(len(levels)):
            level_indicators.append((name, np.where(np.isnan(column), np.nan, column == code)))
    separating_features: dict[str, None] = {}  # an ordered set
    for shift, is_member in zip(shifts, membership.T, strict=True):
        candidates = [
            (names[index], values[:, index]) for index in np.argsort(-shift)[:MAX_CANDIDATE_COUNT]
        ]
        for name, column in (*candidates, *level_indicators):
            if _is_separating(column, is_member, test_count=len(names)):
                separating_features[name] = None
    return list(separating_features)


def _is_separating(
    column: NDArray[np.floating], is_member: NDArray[np.bool_], test_count: int
) -> bool:
    """Return whether `column` has an extreme AUC for `is_member`.

    Return False if there are so few rows that one of `test_count` features could by chance.
    """
    is_observed = ~np.isnan(column)
    inside = np.sort(column[is_member & is_observed])
    outside = np.sort(column[~is_member & is_observed])
    if math.comb(len(inside) + len(outside), len(inside)) < 200 * test_count:
        return False
    # Averaging the left and right ranks counts each tie as one half.
    mean_rank = sum(np.searchsorted(outside, inside, side).mean() for side in ("left", "right")) / 2
    auc = mean_rank / len(outside)
    min_auc = MIN_CODED_SEPARATING_AUC if len({*inside, *outside}) <= 5 else MIN_SEPARATING_AUC
    return bool(abs(auc - 0.5) >= min_auc - 0.5)
