"""Training of a panel: a linear model whose only inputs are a few selected features."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from mocat_mlops.models.base import OutOfFold
from mocat_mlops.models.heads import Head
from mocat_mlops.models.panel import Panel
from mocat_mlops.models.ridge_solver import LinearHead
from mocat_mlops.outcomes.base import Array
from mocat_mlops.preprocessing.modules import PreprocessingModule
from mocat_mlops.training.trainer import TrainedModel, Trainer
from mocat_mlops.training.training_data import TrainingData

PANEL_SIZES = (1, 2, 3, 5, 10, 20, 50)
MAX_SUBSTITUTES = 3
MIN_SUBSTITUTE_CORRELATION = 0.6


class Marker(NamedTuple):
    """One feature of a panel."""

    feature: str  # `view:feature`, or `view:feature=level` for a category
    effects: Array  # per standard deviation on each output, after calibration and before the link
    selection_frequency: float  # over the folds
    substitutes: Mapping[str, float]  # the correlations of similar features outside the panel


@dataclass(frozen=True)
class TrainedPanel:
    model: TrainedModel
    data: TrainingData  # restricted to the panel's features
    markers: Sequence[Marker]
    predictions_by_size: Mapping[int, Array]  # calibrated and out of fold, with the panel's two Cs


def train_panel(trainer: Trainer, size: int) -> TrainedPanel:
    """Select `size` features and fit a model to them, on a single worker."""
    data = trainer.data.use_featurewise_preprocessing()
    model = replace(trainer, data=data).train_model(Panel(size=size))
    panel = cast(Panel, model.estimator)
    head = cast(LinearHead, panel.head_)
    preprocessing = data.preprocessor.module_
    feature_indices = _get_feature_indices(preprocessing)
    selected_features = _list_selected_features(head, preprocessing)
    panel_data = data.select_features(selected_features)
    column_mask = torch.isin(feature_indices, torch.tensor(selected_features))
    reduced_panel = replace(panel, view_sizes=panel_data.view_configs)
    reduced_panel.head_ = LinearHead(head.weights[column_mask], head.bias, head.link).eval()
    feasible_sizes = [count for count in PANEL_SIZES if count < len(feature_indices)]
    sizes = sorted({size, *feasible_sizes}, reverse=True)
    raw_predictions = panel.cross_validate_sizes(data.calibration_folds, sizes)
    predictions_by_size = {
        count: OutOfFold(predictions).with_calibration(data.outcome, data.y).predictions
        for count, predictions in zip(sizes, raw_predictions, strict=True)
    }
    reduced_model = replace(model, estimator=reduced_panel)
    return TrainedPanel(reduced_model, panel_data, _build_markers(panel, data), predictions_by_size)


def _get_feature_indices(preprocessing: PreprocessingModule) -> torch.Tensor:
    """Return, for each standardised column, the index of its feature in the cohort."""
    return preprocessing.inputs[preprocessing.get_sources_and_medians()[0]]


def _list_selected_features(head: Head, preprocessing: PreprocessingModule) -> list[int]:
    """Return the sorted cohort indices of the features that `head` uses."""
    column_mask = torch.cat(list(head.feature_masks or ()))
    return sorted(set(_get_feature_indices(preprocessing)[column_mask].tolist()))


def _build_markers(panel: Panel, data: TrainingData) -> list[Marker]:
    """Return the panel's markers, largest effect first."""
    selection_counts = Counter[int]()
    fold_count = 0
    for folds in dict.fromkeys([data.tuning_folds, data.calibration_folds]):  # They may be one.
        fold_count += len(folds.folds)
        fold_heads = panel.fit_folds(folds)
        for fold_head, fold_preprocessing in zip(fold_heads, folds.preprocessing, strict=True):
            selection_counts.update(_list_selected_features(fold_head, fold_preprocessing))
    head = cast(LinearHead, panel.head_)
    preprocessing = data.preprocessor.module_
    feature_indices = _get_feature_indices(preprocessing).numpy()
    level_codes = torch.cat([view.level for view in preprocessing.views]).int().tolist()
    names = []
    for feature_index, code in zip(feature_indices, level_codes, strict=True):
        name = data.schema.columns[feature_index]
        names.append(f"{name}={data.schema.levels[feature_index][code]}" if code >= 0 else name)
    scores = np.asarray(data.standardise_rows())
    scores = (scores - scores.mean(0)) / scores.std(0).clip(1e-9)
    is_unselected = ~np.isin(feature_indices, _list_selected_features(head, preprocessing))
    effects = head.weights.numpy() * data.outcome.objective.get_calibration_slopes(
        panel.calibration or {}
    )
    markers = []
    for column in np.flatnonzero(torch.cat(list(head.feature_masks or ()))):
        correlations = scores[:, column] @ scores / len(scores) * is_unselected
        substitutes = {
            names[index]: float(correlations[index])
            for index in np.argsort(-abs(correlations))[:MAX_SUBSTITUTES]
            if abs(correlations[index]) >= MIN_SUBSTITUTE_CORRELATION
        }
        selection_frequency = selection_counts[feature_indices[column]] / fold_count
        markers.append(Marker(names[column], effects[column], selection_frequency, substitutes))
    return sorted(markers, key=lambda marker: -np.ptp(np.r_[marker.effects, 0]))
