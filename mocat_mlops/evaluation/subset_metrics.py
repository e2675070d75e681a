"""The metrics of many small sets of rows, such as the out-of-bag rows of each resample."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.outcomes.survival.outcome import Survival

# A batch's time grows with its rows times its subsets. Below this, NumPy's overhead dominates.
BATCH_ROW_COUNT = 1000


class SubsetMetrics:
    """Collects subsets, and evaluates consecutive ones with equal outcomes in one batch.

    A batch concatenates its subsets, and has a row of weights that selects each. Survival is not
    batched, because a row of weight 0 stays in the risk sets.
    """

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._max_row_count = 0 if outcome.find_component(Survival) else BATCH_ROW_COUNT
        self._targets: list[Targets] = []
        self._predictions: list[Array] = []
        self._scores_by_metric: dict[str, list[float]] = {name: [] for name in outcome.metrics}

    def add_subset(self, outcome: Outcome, y: Targets, predictions: Array) -> None:
        """Add one subset. `outcome` may differ from earlier ones in its thresholds."""
        if outcome != self._outcome:
            self._evaluate_batch()
            self._outcome = outcome
        self._targets.append(y)
        self._predictions.append(predictions)
        if sum(map(len, self._targets)) >= self._max_row_count:
            self._evaluate_batch()

    def compute_scores(self) -> dict[str, Array]:
        """Return each metric on each subset, with NaN where it is undefined."""
        self._evaluate_batch()
        return {
            name: np.where(np.isfinite(scores), scores, np.nan)
            for name, scores in self._scores_by_metric.items()
        }

    def _evaluate_batch(self) -> None:
        if not (sizes := list(map(len, self._targets))):
            return
        weights = np.repeat(np.eye(len(sizes)), sizes, axis=1)
        batch_scores, _ = self._outcome.compute_weighted_metrics(
            np.concatenate(self._targets), np.concatenate(self._predictions), weights
        )
        undefined_scores = np.full(len(sizes), np.nan)
        for name, scores in self._scores_by_metric.items():
            scores += batch_scores.get(name, undefined_scores).tolist()
        self._targets.clear()
        self._predictions.clear()


def compute_subset_metrics(
    outcome: Outcome, y: Targets, predictions: Array, subsets: Iterable[NDArray[Any]]
) -> dict[str, Array]:
    """Return each metric on each of `subsets` of the rows, with NaN where it is undefined."""
    metrics = SubsetMetrics(outcome)
    for rows in subsets:
        metrics.add_subset(outcome, y[rows], predictions[rows])
    return metrics.compute_scores()
