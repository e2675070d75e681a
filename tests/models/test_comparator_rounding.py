"""Rounding, which differs between processors and batch sizes, must not change a prediction."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mocat_mlops.models.comparators.graphs.fusion import build_knn_graph
from mocat_mlops.models.comparators.plsda import MAX_COMPONENTS, fit_block_plsda


def perturb_values(values, relative_error, seed):
    noise = np.random.default_rng(seed).normal(size=values.shape)
    return (values * (1 + relative_error * noise)).astype(values.dtype)


@pytest.mark.parametrize("keep", [0, 5])
@pytest.mark.parametrize(
    ("row_count", "width", "copy_count"),
    [(60, 2, 1), (60, 3, 12), (6, 40, 1)],
    ids=["narrow view", "duplicated features", "few rows"],
)
def test_plsda_is_stable_beyond_the_rank_of_a_view(row_count, width, copy_count, keep):
    generator = np.random.default_rng(0)
    labels = np.arange(row_count + 10) % 3
    views = [generator.normal(size=(len(labels), size)) + labels[:, None] for size in (30, width)]
    views[1] = np.tile(views[1], copy_count)
    views = [(view - view[:row_count].mean(0)).astype(np.float32) for view in views]

    def predict_perturbed(seed):
        perturbed = [perturb_values(view, 1e-7, seed) for view in views]
        train = [view[:row_count] for view in perturbed]
        new = [view[row_count:] for view in perturbed]
        return list(
            islice(fit_block_plsda(train, labels[:row_count], new, 0.1, keep), MAX_COMPONENTS)
        )

    assert_allclose(predict_perturbed(1), predict_perturbed(2), atol=2e-4)


def test_rounding_does_not_break_ties_between_neighbours():
    points = np.repeat(np.random.default_rng(0).normal(size=10), 3)
    weights = np.exp(-np.square(points[:, None] - points))
    expected = build_knn_graph(weights, 4) > 0
    assert_array_equal(build_knn_graph(perturb_values(weights, 1e-14, 1), 4) > 0, expected)
