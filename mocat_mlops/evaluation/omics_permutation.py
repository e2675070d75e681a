"""A model "without the omics": each patient keeps the clinical variables, with others' omics.

The prediction is the mean over several donors. Marking the omics as absent would instead test how
the model handles absent views, and a model that does so badly would seem to need its omics.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array

DONOR_COUNT = 4


def draw_donor_indices(row_count: int) -> NDArray[np.intp]:
    """Return [DONOR_COUNT, row_count] permutations of the rows. They depend on `row_count` only."""
    generator = np.random.default_rng(0)
    return np.array([generator.permutation(row_count) for _ in range(DONOR_COUNT)])


def average_over_donors(predict: Callable[[NDArray[np.intp]], Array], row_count: int) -> Array:
    """Return the mean of `predict(donor_indices)` over the permutations of `row_count` rows."""
    predictions = [predict(donor_indices) for donor_indices in draw_donor_indices(row_count)]
    return np.asarray(np.mean(predictions, axis=0, dtype=float))
