"""The estimator that wraps a comparator method, and the method's input and output types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocat_mlops.models.base import Hyperparameters
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head, HeadOutput
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.transformer import Dataset, Views
from mocat_mlops.settings.search_space import SearchSpace

Matrix = NDArray[np.floating]
# The candidates that one fit yields at little extra cost, such as its epochs: each one's settings,
# and its outputs [test rows, outputs] before the link. Every fold must yield the same candidates.
Candidates = Iterator[tuple[dict[str, Any], Matrix]]

SMOOTHING = 0.01  # added to a vote fraction before its log


@dataclass(frozen=True)
class Problem:
    """A method's input: labelled training rows, and the unlabelled rows to predict."""

    train: Dataset
    test: Views
    objective: Objective
    seed: int
    clinical_mask: Sequence[bool] = ()  # one per view, or empty if no view is clinical

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.train.y.numpy()

    @property
    def class_count(self) -> int:
        return self.objective.outcome.output_count

    def concatenate_views(self) -> tuple[Matrix, Matrix]:
        """Return the training rows and the test rows, each with its views concatenated."""
        return torch.cat(self.train.views, 1).numpy(), np.asarray(self.test)


@dataclass(eq=False, repr=False, kw_only=True)
class Comparator(PathEstimator):
    """An estimator that runs `method` on a `Problem`, with one entry of `grid` as its arguments.

    `grid` has the most promising entry first. Some methods are transductive, so `fit` only stores
    the rows and `predict` runs the method. It uses `settings`, or by default the first entry of
    `grid` and the method's last candidate.
    """

    exportable = False
    protects_clinical = True  # No clinical blend: the method stays as its authors published it.

    name: str = "comparator"  # type: ignore[misc]
    title: str  # type: ignore[misc]
    method: Callable[..., Candidates]
    grid: Sequence[Mapping[str, Any]] = ({},)
    settings: Hyperparameters | None = None
    any_outcome: bool = False  # if False, only classification
    sees_test_rows: bool = False  # their features, not their labels
    # Takes the counts of patients, views and classes, and raises an error if the method cannot run.
    limit: Callable[[int, int, int], object] | None = None

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        overrides = self.settings or {}
        arguments = {name: overrides.get(name, default) for name, default in self.grid[0].items()}
        problem = Problem(train, valid, self.objective, self.seed, self.clinical_mask)
        for settings, logits in self.method(problem, **arguments):
            yield settings, self.objective.build_link()(torch.from_numpy(logits.astype(float)))

    def fit_head(self, dataset: Dataset) -> Head:
        return _DeferredHead(self, dataset)

    def with_settings(
        self, settings: Hyperparameters, variants: Sequence[Hyperparameters] = ()
    ) -> Self:
        return replace(
            super().with_settings(settings), settings={**(self.settings or {}), **settings}
        )

    def get_initial_trials(self, space: SearchSpace, folds: Folds) -> list[dict[str, Any]]:
        return list(map(dict, self.grid))


class _DeferredHead(Head):
    """A head that stores the training rows, and fits the method in each forward pass."""

    def __init__(self, comparator: Comparator, dataset: Dataset) -> None:
        super().__init__()
        self.comparator = comparator
        self.dataset = dataset

    @torch.enable_grad()
    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        selected_settings = self.comparator.settings or {}
        candidates = self.comparator.predict_path(self.dataset, Views(list(views), present))
        for settings, predictions in candidates:  # noqa: B007
            if settings.items() <= selected_settings.items():
                break
        return predictions, None


def build_grid(**choices: Sequence[Any]) -> list[dict[str, Any]]:
    """Return every combination of `choices`, as keyword arguments."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def convert_votes_to_logits(votes: Matrix) -> Matrix:
    """Return the smoothed log of each class's vote fraction. A row without votes is uniform."""
    return np.log(votes / votes.sum(1, keepdims=True).clip(1e-300) + SMOOTHING)


def convert_margins_to_logits(margins: Matrix) -> Matrix:
    """Return logits [rows, classes] from `decision_function`, which is 1-D for two classes."""
    return margins if margins.ndim == 2 else np.stack([np.zeros_like(margins), margins], 1)
