"""The blockwise search for nearest rows, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from mocat_mlops.data.duplicates import nearest_rows


@pytest.mark.parametrize("block_size", [10, 41, 1000])
def test_nearest_rows_match_scikit_learn(monkeypatch, block_size):
    monkeypatch.setattr(nearest_rows, "BLOCK_SIZE", block_size)
    scores = np.random.RandomState(0).normal(size=(41, 10)).astype(np.float32)
    indices, squared_distances = nearest_rows.find_nearest_rows(scores, 6)
    expected_distances, expected_indices = NearestNeighbors().fit(scores).kneighbors(n_neighbors=6)
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(squared_distances, expected_distances**2, rtol=1e-4)
