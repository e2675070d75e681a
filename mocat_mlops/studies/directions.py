"""Compute the direction of each marker's association with the outcome, independent of any model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mocat_mlops.outcomes.base import Array
from mocat_mlops.training.training_data import TrainingData


class Direction(NamedTuple):
    correlations: Array  # with each class, number or risk
    level: str | None  # for a categorical feature, the category with the strongest correlation


def compute_directions(
    training_data: TrainingData, features: Sequence[int]
) -> dict[int, Direction]:
    """Return the correlations on the training rows, by the feature's index in the cohort.

    The result covers `features` and the preprocessor's inputs, except constant ones.
    """
    # Include the features that determine a sample's depth. A subset has none screened out.
    feature_indices = np.union1d(features, training_data.preprocessor.module_.inputs)
    subset = training_data.select_features(feature_indices.tolist())
    module = subset.preprocessor.module_
    values = np.asarray(subset.standardise_rows())
    component_correlations = []
    for component in training_data.outcome.components:
        has_label, y = component.select_labelled_rows(training_data.y)
        residuals = component.outcome.objective.compute_null_residuals(y).reshape(len(y), -1)
        normalised_values = _normalise_columns(values[has_label])
        normalised_residuals = _normalise_columns(residuals.astype(values.dtype))
        component_correlations.append(normalised_values.T @ normalised_residuals)
    correlations = np.hstack(component_correlations)
    feature_by_column = feature_indices[
        module.inputs[module.get_sources_and_medians()[0]].numpy()
    ].tolist()
    code_by_column = torch.cat([view.level for view in module.views]).int().tolist()
    strengths = abs(correlations).max(1)
    direction_by_feature = {}
    # In ascending order, so that a feature's strongest category overwrites its others.
    for column in np.argsort(strengths):
        if strengths[column] > 0:
            feature = feature_by_column[column]
            code = code_by_column[column]
            level = training_data.schema.levels[feature][code] if code >= 0 else None
            direction_by_feature[feature] = Direction(correlations[column], level)
    return direction_by_feature


def _normalise_columns(columns: Array) -> Array:
    """Return `columns` centred and scaled to unit norm, so that dot products are correlations."""
    centred = columns - columns.mean(0)
    return np.asarray(centred / np.linalg.norm(centred, axis=0).clip(1e-9))
