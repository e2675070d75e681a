"""The training data of one split, which consecutive fits of a study share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.training.training_data import TrainingData


class SplitData(NamedTuple):
    """A cohort with a method's views and labels, and its training rows in one split."""

    cohort: Cohort
    training_data: TrainingData


class SplitDataCache:
    """Holds the most recently requested `SplitData`, so the fits must be ordered by their key."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._data_by_key: dict[Hashable, SplitData] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty cache, as each worker process has its own."""
        return SplitDataCache, ()

    def get_or_build(self, key: Hashable, build: Callable[[], SplitData]) -> SplitData:
        with self._lock:
            if key not in self._data_by_key:
                self._data_by_key.clear()
                self._data_by_key[key] = build()
            return self._data_by_key[key]
