"""Selection of the linear model that a training registers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mocat_mlops.models.best_linear import BestLinear
from mocat_mlops.models.registry import LINEAR_MODELS
from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData


def find_lowest_loss_index(outcome: Outcome, y: Targets, prediction_sets: Sequence[Array]) -> int:
    """Return the index of the calibrated predictions with the lowest mean loss."""
    losses = [outcome.compute_losses(y, predictions).mean() for predictions in prediction_sets]
    return int(np.argmin(losses))


def select_linear_model(models: Sequence[TrainedModel], data: TrainingData) -> TrainedModel:
    """Return the linear model of `models` with the lowest tuning loss, as a `BestLinear`.

    Nothing is refitted: the result has that model's head, calibration and predictions.
    """
    candidates = [model for model in models if type(model.estimator) in LINEAR_MODELS]
    tuning = [model.tuning.predictions for model in candidates]
    best = candidates[find_lowest_loss_index(data.outcome, data.y, tuning)]
    estimator = BestLinear(
        estimators=[best.estimator],
        view_sizes=data.view_configs,
        outcome=data.outcome,
        calibration=best.estimator.calibration,
    )
    estimator.head_ = best.estimator.head_
    return replace(
        best,
        estimator=estimator,
        settings={**estimator.describe_fit(), **best.settings},
        trials=(),
        members=[best],
        alternatives=candidates,
    )
