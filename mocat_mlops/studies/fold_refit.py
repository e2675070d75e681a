"""Refit a registered model in each fold, and measure the effect of ablating features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.models.base import Estimator
from mocat_mlops.models.heads import CalibratedHead, Head
from mocat_mlops.models.occlusion import build_occluder
from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.modules import PreprocessingModule
from mocat_mlops.training.training_data import TrainingData

# A batch has at least this many feature sets, and more while sets × rows is below the maximum.
MIN_SETS_PER_BATCH = 1024
MAX_BATCH_PREDICTIONS = 1 << 18


class FoldModel:
    """One fold's model, with the preprocessed rows that it scores and was not trained on."""

    def __init__(
        self, head: Head, module: PreprocessingModule, rows: NDArray[np.intp], inputs: Array
    ) -> None:
        self.head = head.eval()
        self.rows = rows
        self.views, self.present, _ = module(torch.from_numpy(inputs))
        self.features = module.inputs[module.find_used_inputs(head.feature_masks)].numpy()
        self._feature_by_column = module.inputs[module.get_sources_and_medians()[0]]

    def get_columns(self, feature_sets: Tensor) -> Tensor:
        """Return the preprocessed columns [sets, columns] of `feature_sets` [sets, features].

        Both are padded with -1. A categorical feature has several columns.
        """
        starts = torch.searchsorted(self._feature_by_column, feature_sets, right=False)
        stops = torch.searchsorted(self._feature_by_column, feature_sets, right=True)
        max_width = max(int((stops - starts).max()), 1)
        columns = starts[:, :, None] + torch.arange(max_width)
        return columns.where(columns < stops[:, :, None], -1).flatten(1)


@dataclass(frozen=True)
class FoldModels:
    """The fold models of one repeat. Every row of the cohort is scored by one of them.

    Ranking rows and held-out rows are never evaluated together, because a row's survival loss
    depends on the other rows.
    """

    folds: Sequence[FoldModel]  # with the out-of-fold rows, on which the features are ranked
    held_out_folds: Sequence[FoldModel]  # the same models, with the held-out rows
    objective: Objective
    y: Targets
    predictions: Array
    cancellation: CancellationToken

    def compute_ablation_effects(
        self, folds: Sequence[FoldModel], feature_sets: NDArray[np.integer]
    ) -> tuple[Array, Array]:
        """Return the increase in loss and the decrease in the primary metric from each ablation.

        Both have the shape [len(feature_sets), rows of `folds`].
        """
        occluders = [(fold, build_occluder(fold.head, fold.views, fold.present)) for fold in folds]
        y = torch.from_numpy(self.y[np.concatenate([fold.rows for fold in folds])])

        def score_ablations(batch: Tensor) -> tuple[Tensor, Tensor]:
            """Return each row's negated loss and its score, so that higher is better in both."""
            self.cancellation.raise_if_cancelled()
            predictions = [predict(fold.get_columns(batch)) for fold, predict in occluders]
            loss, score = self.objective.compute_row_metrics(torch.cat(predictions, 1), y)
            return -loss, score

        unablated_negated_loss, unablated_score = score_ablations(torch.tensor([[-1]]))
        batch_size = max(MAX_BATCH_PREDICTIONS // len(y), MIN_SETS_PER_BATCH)
        batches = torch.tensor(feature_sets).split(batch_size)
        negated_losses, scores = zip(*map(score_ablations, batches), strict=True)
        loss_increase = unablated_negated_loss - torch.cat(negated_losses)
        score_decrease = unablated_score - torch.cat(scores)
        return loss_increase.numpy(), score_decrease.numpy()


def fit_fold_models(
    estimator: Estimator,
    cohort: Cohort,
    held_out: NDArray[np.bool_],
    seed: int,
    cancellation: CancellationToken,
) -> FoldModels:
    """Fit `estimator` in each fold of the rows that are not `held_out`, and calibrate it.

    The held-out rows are never trained on. They are assigned to the folds round-robin for scoring.
    """
    training_data = TrainingData(cohort, held_out, seed, cancellation)
    folds = training_data.tuning_folds
    outcome = training_data.outcome
    objective = outcome.objective
    estimator = replace(
        estimator, view_sizes=training_data.view_configs, outcome=outcome, random_state=seed
    )
    heads = estimator.fit_folds(folds)
    ranking_rows = np.flatnonzero(~held_out)
    held_out_rows = np.flatnonzero(held_out)

    def build_fold_models(
        rows: NDArray[np.intp], values: Array, indices_by_fold: Sequence[NDArray[np.intp]]
    ) -> list[FoldModel]:
        """Divide the cohort's `rows`, whose converted values are `values`, among the heads."""
        by_fold = zip(heads, folds.preprocessing, indices_by_fold, strict=True)
        return [
            FoldModel(head, module, rows[indices], values[np.ix_(indices, module.inputs.numpy())])
            for head, module, indices in by_fold
            if len(indices)
        ]

    ranking_models = build_fold_models(
        ranking_rows, training_data.rows, [fold.valid.numpy() for fold in folds.folds]
    )
    held_out_models = build_fold_models(
        held_out_rows,
        training_data.convert_cohort_rows(cohort.values[held_out], cohort.sites[held_out]),
        [np.arange(index, len(held_out_rows), len(heads)) for index in range(len(heads))],
    )
    models = [*ranking_models, *held_out_models]
    predictions: Array = np.zeros((len(held_out), outcome.output_count), np.float32)
    for model in models:
        predictions[model.rows] = model.head(model.views, model.present)[0].numpy()
    calibration = objective.fit_calibration(training_data.y, predictions[ranking_rows])
    for model in models:
        model.head = CalibratedHead(model.head, objective.build_calibrator(calibration))
    predictions = outcome.apply_calibration(predictions, calibration)
    return FoldModels(
        ranking_models, held_out_models, objective, cohort.y, predictions, cancellation
    )
