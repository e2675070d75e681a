"""The base class of estimators that are tuned along a solution path instead of by a search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from mocat_mlops.models.base import Estimator, Hyperparameters, OutOfFold, select_lowest_loss
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import ConcatHead, Head
from mocat_mlops.outcomes.base import OutcomeComponent, Targets
from mocat_mlops.preprocessing.transformer import Dataset, Views


@dataclass(eq=False, repr=False, kw_only=True)
class PathEstimator(Estimator):
    """An estimator of which one fit cheaply yields many candidates: one per penalty or epoch.

    A subclass handles a single outcome. Each component of a joint outcome gets a separate model,
    whose settings are in `by_outcome`.
    """

    by_outcome: Sequence[Hyperparameters] = ()

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        """Yield each candidate's settings and its predictions for `valid`.

        Every fold must yield the same candidates in the same order. A fold may end early, and
        the remaining candidates are then dropped in every fold.
        """
        raise NotImplementedError

    def build_c_grid(self, logistic_grid: Sequence[float]) -> list[float]:
        """Rescale a C grid for logistic regression to this objective.

        With a clinical view, two lower values are added.
        """
        c_values = logistic_grid
        if self.clinical_mask:
            c_values = [logistic_grid[0] / 30, logistic_grid[0] / 5, *logistic_grid]
        scale = self.objective.c_scale
        return [float(f"{c * scale:.3g}") for c in c_values]

    def with_settings(
        self, settings: Hyperparameters, variants: Sequence[Hyperparameters] = ()
    ) -> Self:
        by_outcome = [
            component.select_settings(settings)
            for component in self.resolved_outcome.components
            if component.suffix
        ]
        return replace(super().with_settings(settings), by_outcome=by_outcome)

    def _iter_component_estimators(self) -> Iterator[tuple[OutcomeComponent, Self]]:
        """Yield each outcome component and the estimator for it."""
        for index, component in enumerate(self.resolved_outcome.components):
            estimator = replace(self, outcome=component.outcome) if component.suffix else self
            if self.by_outcome:
                estimator = estimator.with_settings(self.by_outcome[index])
            yield component, estimator

    def fit_model(self, dataset: Dataset) -> Head:
        heads = [
            estimator.fit_head(dataset.select_component(component))
            for component, estimator in self._iter_component_estimators()
        ]
        return self.blend_with_clinical_model(ConcatHead.from_heads(heads), dataset)

    def evaluate_candidates(self, folds: Folds) -> Iterator[OutOfFold]:
        paths = [
            list(estimator._cross_validate_path(folds, component))
            for component, estimator in self._iter_component_estimators()
        ]
        # A path's length depends on its labelled row count. A shorter one repeats its last entry.
        for index in range(max(map(len, paths))):
            yield self._join_components([path[min(index, len(path) - 1)] for path in paths])

    def select_best_candidate(self, candidates: Sequence[OutOfFold], y: Targets) -> OutOfFold:
        """Select the best candidate separately for each component, and join them."""

        def slice_candidates(component: OutcomeComponent) -> Iterator[OutOfFold]:
            for candidate in candidates:
                predictions = candidate.predictions[:, component.column_slice]
                yield OutOfFold(predictions, settings=component.select_settings(candidate.settings))

        best_by_component = [
            select_lowest_loss(slice_candidates(component), component, y)
            for component in self.resolved_outcome.components
        ]
        return self._join_components(best_by_component)

    def _join_components(self, candidates: Sequence[OutOfFold]) -> OutOfFold:
        """Join one candidate per component, adding the component's suffix to setting names."""
        settings = {
            name + component.suffix: value
            for component, candidate in zip(
                self.resolved_outcome.components, candidates, strict=True
            )
            for name, value in candidate.settings.items()
        }
        predictions = np.hstack([candidate.predictions for candidate in candidates])
        return OutOfFold(predictions, settings=settings)

    def _cross_validate_path(
        self, folds: Folds, component: OutcomeComponent
    ) -> Iterator[OutOfFold]:
        def predict_fold(train: Dataset, valid: Dataset) -> list[tuple[Hyperparameters, Tensor]]:
            steps = []
            for step in self.predict_path(
                train.select_component(component), Views(valid.views, valid.present)
            ):
                folds.cancellation_token.raise_if_cancelled()
                steps.append(step)
            return steps

        for step_by_fold in zip(*folds.map_folds(predict_fold), strict=False):
            settings_by_fold, predictions = zip(*step_by_fold, strict=True)
            yield OutOfFold(folds.merge_results(predictions), settings=settings_by_fold[0])
