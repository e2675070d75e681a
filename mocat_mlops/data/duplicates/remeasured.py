"""Detection of a specimen that two cohorts measured separately, perhaps on different platforms.

Like doppelgangR, it looks for outliers among the correlations between two cohorts' samples. The
features are whitened first, because two patients of one subtype would otherwise correlate as well.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.value_scale import Matrix, infer_transform, subsample_columns
from mocat_mlops.data.duplicates.replicates import (
    MIN_IDENTIFYING_VALUES,
    RowIndices,
    standardise_assay,
)

WHITENING_RIDGE = 0.3  # as a fraction of the mean non-zero eigenvalue
# In standard deviations of a sample's correlations. Distinct patients of a rare subtype reach 8.
MIN_OUTLIER_SCORE = 9
MIN_SITE_ROWS = 8  # Fewer cannot be standardised.
NORMAL_MEDIAN_DEVIATION = 0.6745  # the median absolute value of a standard normal variable


def find_remeasured_rows(values: Matrix, sites: NDArray[np.str_]) -> Iterator[RowIndices]:
    """Yield the pairs of rows of one assay, from two sites, that are each other's outlier."""
    subsample = subsample_columns(values)
    has_view = ~np.isnan(subsample).all(1)
    site_rows = [np.flatnonzero(has_view & (sites == site)) for site in np.unique(sites)]
    site_rows = [rows for rows in site_rows if len(rows) >= MIN_SITE_ROWS]
    if len(site_rows) < 2 or subsample.shape[1] < MIN_IDENTIFYING_VALUES:
        return
    scores = [
        standardise_assay(subsample[rows], infer_transform(values[rows])) for rows in site_rows
    ]
    split_indices = np.cumsum([len(rows) for rows in site_rows])[:-1]
    profiles = np.split(_whiten_rows(np.vstack(scores)), split_indices)
    for first, second in combinations(range(len(site_rows)), 2):
        for row, column in _find_mutual_outliers(profiles[first] @ profiles[second].T):
            yield tuple(sorted((int(site_rows[first][row]), int(site_rows[second][column]))))


def _normalise_rows(rows: Matrix) -> Matrix:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def _whiten_rows(scores: Matrix) -> Matrix:
    """Return rows of length 1, whose products are the correlations after ridge whitening."""
    rows = _normalise_rows(scores - scores.mean(1, keepdims=True))
    vectors, singular_values, _ = np.linalg.svd(rows, full_matrices=False)
    eigenvalues = singular_values**2
    ridge = WHITENING_RIDGE * max(float(eigenvalues.mean()), 1e-12)
    return _normalise_rows(vectors * np.sqrt(eigenvalues / (eigenvalues + ridge)))


def _find_mutual_outliers(correlations: Matrix) -> Iterator[tuple[int, int]]:
    """Yield each (row, column) whose value is the largest of both, and an outlier in both."""
    statistics = np.arctanh(correlations.clip(-0.9999, 0.9999))
    deviations = abs(statistics) / NORMAL_MEDIAN_DEVIATION
    # The overall value is a floor for a site with few samples, whose own estimates are noisy.
    floor = max(float(np.median(deviations)), 1e-3)
    row_deviations = np.median(deviations, axis=1).clip(floor)
    column_deviations = np.median(deviations, axis=0)
    best_rows = statistics.argmax(0)
    for row, column in enumerate(statistics.argmax(1).tolist()):
        deviation = max(row_deviations[row], column_deviations[column])
        if best_rows[column] == row and statistics[row, column] >= MIN_OUTLIER_SCORE * deviation:
            yield row, column
