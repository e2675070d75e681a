"""The results that threads and models share in `Folds`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mocat_mlops.models import folds as folds_module
from mocat_mlops.models.folds import Fold, Folds
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing import Preprocessor


@pytest.fixture
def folds():
    rows = torch.tensor(np.random.default_rng(0).standard_t(1, (20, 6))).float()
    rows[3, 1] = torch.nan
    first_half, second_half = torch.arange(20).chunk(2)
    partition = [Fold(first_half, second_half), Fold(second_half, first_half)]
    return Folds(Preprocessor([2, 4]), rows, torch.arange(20) % 2, partition, CancellationToken())


def test_threads_divide_the_folds_of_one_cache_entry(folds):
    barrier = threading.Barrier(2, timeout=30)  # It passes only if both folds run concurrently.

    def count_rows(train, _):
        barrier.wait()
        return len(train.y)

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(folds.map_folds_cached, ("m",), count_rows) for _ in range(2)]
    assert [future.result() for future in futures] == [[10, 10]] * 2


@pytest.mark.parametrize(("max_values", "is_shared"), [(240, True), (239, False)])
def test_datasets_are_shared_within_the_memory_bound(folds, monkeypatch, max_values, is_shared):
    monkeypatch.setattr(folds_module, "MAX_CACHED_VALUES", max_values)
    assert (folds.load_datasets(0)[0] is folds.load_datasets(0)[0]) == is_shared


def test_datasets_equal_the_output_of_the_exported_preprocessing(folds):
    for index, (fold, module) in enumerate(zip(folds.folds, folds.preprocessing, strict=True)):
        for row_indices, dataset in zip(fold, folds.load_datasets(index), strict=True):
            expected = module(folds.rows[row_indices])
            torch.testing.assert_close(dataset[:2], expected[:2], rtol=0, atol=0)
