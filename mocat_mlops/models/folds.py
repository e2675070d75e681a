"""Cross-validation folds, with a cache of the per-fold results that trials share."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.modules import PreprocessingModule
from mocat_mlops.preprocessing.transformer import Dataset, Preprocessor

MAX_CACHE_ENTRIES = 4  # per model
# Rows × columns × folds. Larger folds are standardised again for each use, to bound the memory.
MAX_CACHED_VALUES = 32_000_000


class Fold(NamedTuple):
    """The indices of one fold's training and validation rows."""

    train: Tensor
    valid: Tensor


class _SharedResults:
    """One result per fold. Threads that need them at the same time divide the folds."""

    def __init__(self, fold_count: int) -> None:
        self._locks = [threading.Lock() for _ in range(fold_count)]
        self._results: dict[int, Any] = {}

    def get_or_compute[Result](self, compute: Callable[[int], Result]) -> list[Result]:
        """Return `compute(fold_index)` for each fold, which no thread computes twice."""
        for should_block in (False, True):
            for index, lock in enumerate(self._locks):
                if lock.acquire(should_block):
                    try:
                        if index not in self._results:
                            self._results[index] = compute(index)
                    finally:
                        lock.release()
        return [self._results[index] for index in range(len(self._locks))]


class Folds:
    """Raw rows and their partition into folds. The preprocessor is refitted in each fold."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        rows: Tensor,
        y: Tensor,
        folds: Sequence[Fold],
        cancellation_token: CancellationToken,
        sites: NDArray[np.str_] | None = None,
    ) -> None:
        self.sites = np.full(len(y), "") if sites is None else sites
        self.preprocessor = preprocessor
        self.rows = rows
        self.y = y
        self.folds = folds
        self.cancellation_token = cancellation_token
        self.cache: dict[tuple[Hashable, ...], _SharedResults] = {}
        self.keeps_cache = False  # set if several searches of one model use these folds
        self._cache_lock = threading.Lock()
        self._preprocessing = _SharedResults(len(folds))
        self._datasets = _SharedResults(len(folds))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the inputs: a worker refits the preprocessing and has its own cache."""
        return Folds, (
            self.preprocessor,
            self.rows,
            self.y,
            self.folds,
            self.cancellation_token,
            self.sites,
        )

    def get_source(self) -> Folds:
        """Return the folds that cache the results which depend only on the training rows."""
        return self

    @property
    def preprocessing(self) -> list[PreprocessingModule]:
        """Each fold's preprocessing, which is fitted on first access."""
        return self._preprocessing.get_or_compute(self._fit_preprocessing)

    def _fit_preprocessing(self, fold_index: int) -> PreprocessingModule:
        self.cancellation_token.raise_if_cancelled()
        train = self.folds[fold_index].train
        preprocessor = Preprocessor(**self.preprocessor.get_params()).fit(
            self.rows[train].numpy(), self.y[train].numpy(), self.sites[train.numpy()]
        )
        return preprocessor.module_

    def map_folds[Result](self, function: Callable[[Dataset, Dataset], Result]) -> list[Result]:
        """Return `function(train, valid)` for each fold. It must not modify those datasets."""
        return [function(*self.load_datasets(index)) for index in range(len(self.folds))]

    def load_datasets(self, fold_index: int) -> tuple[Dataset, Dataset]:
        """Return a fold's training and validation datasets, which are shared if they are small."""
        self.cancellation_token.raise_if_cancelled()
        modules = self.preprocessing

        def build_datasets(index: int) -> tuple[Dataset, Dataset]:
            train, valid = (self._build_dataset(modules[index], rows) for rows in self.folds[index])
            return train, valid

        if len(self.y) * sum(sum(module.widths) for module in modules) > MAX_CACHED_VALUES:
            return build_datasets(fold_index)
        return self._datasets.get_or_compute(build_datasets)[fold_index]

    def _build_dataset(self, module: PreprocessingModule, row_indices: Tensor) -> Dataset:
        views, present, _ = module.transform_rows(self.rows, row_indices, needs_drift=False)
        return Dataset(views, present, self.y[row_indices])

    def merge_results(self, per_fold: Sequence[Tensor]) -> NDArray[np.float32]:
        """Concatenate the results for each fold's validation rows, in the original row order."""
        order = torch.cat([fold.valid for fold in self.folds]).argsort()
        return torch.cat(list(per_fold))[order].numpy()

    def map_folds_cached[Result](
        self, key: tuple[Hashable, ...], function: Callable[..., Result], *arguments: Sequence[Any]
    ) -> list[Result]:
        """Return `map_folds(function)`, computed once per `key` for all threads.

        Each of `arguments` has one value per fold, which follows the datasets in the call.
        `key` starts with a model's `name`. Each model's newest `MAX_CACHE_ENTRIES` keys are kept.
        """
        with self._cache_lock:
            if key not in self.cache:
                model_keys = [other for other in self.cache if other[0] == key[0]]
                if len(model_keys) >= MAX_CACHE_ENTRIES:
                    del self.cache[model_keys[0]]
                self.cache[key] = _SharedResults(len(self.folds))
            results = self.cache[key]

        def compute_fold(index: int) -> Result:
            return function(*self.load_datasets(index), *(values[index] for values in arguments))

        return results.get_or_compute(compute_fold)

    def clear_cache(self, model_name: str) -> None:
        """Delete the cache entries of the model `model_name`, unless `keeps_cache` is set."""
        if self.keeps_cache:
            return
        with self._cache_lock:
            for key in [key for key in self.cache if key[0] == model_name]:
                del self.cache[key]
