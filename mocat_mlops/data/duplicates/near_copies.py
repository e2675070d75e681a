"""Detection of rows that are copies of each other, up to rounding or per-sample normalisation."""

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import Matrix, rank_within_samples, select_ranked_features
from mocat_mlops.data.duplicates.replicates import MIN_IDENTIFYING_VALUES, is_identifying
from mocat_mlops.data.duplicates.row_distances import RowDistances

# Fractions of the median squared distance between two rows' ranks.
COPY_DISTANCE = 0.01
ISOLATION_DISTANCE = 0.05
# Per feature, in squared rank positions. Below this, rows have the same order by chance.
MIN_MEDIAN_DISTANCE = 4
MAX_SAMPLED_ROWS = 500


def find_near_copies(values: Matrix) -> NDArray[np.intp]:
    """Return the index of each row's first copy, or its own, or -1 if it is not identifiable.

    A set of copies must be isolated: no other row lies within ISOLATION_DISTANCE of it.
    """
    originals = np.full(len(values), -1, np.intp)
    selected = values[:, select_ranked_features(values)]
    rows = np.flatnonzero([is_identifying(row) for row in selected])
    if len(rows) < 3 or selected.shape[1] < MIN_IDENTIFYING_VALUES:
        return originals
    ranks = rank_within_samples(selected[rows])
    observed = ~np.isnan(ranks)
    feature_means = np.nansum(ranks, axis=0) / observed.sum(axis=0).clip(1)
    distances = RowDistances((ranks - feature_means).astype(np.float32))
    sampled = np.arange(0, len(rows), len(rows) // MAX_SAMPLED_ROWS + 1)
    median_distance = float(np.nanmedian(distances.compute_batch(sampled)))
    if median_distance * selected.shape[1] ** 2 < MIN_MEDIAN_DISTANCE:
        return originals
    first_copies = distances.find_first_copies(
        COPY_DISTANCE * median_distance, ISOLATION_DISTANCE * median_distance
    )
    originals[rows] = rows[first_copies]
    return originals
