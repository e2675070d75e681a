"""Updating the calibration, conformal scores, thresholds and baselines from a site's labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array, ConformalScores, Outcome, OutcomeComponent, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.objective import Calibration

MIN_CONFORMAL_ROWS = 20


def recalibrate_outputs(
    components: Sequence[OutcomeComponent], calibration: Calibration, y: Targets, predictions: Array
) -> Calibration:
    """Return `calibration` refitted to uncalibrated `predictions`, and shrunk to its old value."""
    updated_calibration = dict(calibration)
    for component in components:
        row_mask, observed_y = component.select_labelled_rows(y)
        previous = component.select_settings(calibration)
        updated: Calibration = previous
        if row_mask.any():
            objective = component.outcome.objective
            updated = objective.recalibrate(
                previous, observed_y, predictions[row_mask, component.column_slice]
            )
        for name in previous:
            del updated_calibration[name + component.suffix]
        updated_calibration |= {
            name + component.suffix: float(value) for name, value in updated.items()
        }
    return updated_calibration


def add_intercepts(
    component: OutcomeComponent,
    classification: Classification,
    calibration: Calibration,
    intercepts: Array,
) -> Calibration:
    """Return `calibration` with `intercepts` added to those of the classes of `component`."""
    previous = component.select_settings(calibration)
    updated = {"temperature": previous["temperature"]}
    for name, intercept in zip(classification.intercept_names, intercepts, strict=True):
        updated[name] = previous.get(name, 0) + float(intercept)
    replaced_keys = {name + component.suffix for name in previous}
    unchanged = {key: value for key, value in calibration.items() if key not in replaced_keys}
    return unchanged | {name + component.suffix: value for name, value in updated.items()}


def update_outcome_for_site(
    outcome: Outcome,
    conformal: ConformalScores,
    components: Sequence[OutcomeComponent],
    y: Targets,
    predictions: Array,
) -> tuple[Outcome, ConformalScores]:
    """Return `outcome` and `conformal`, with `components` refitted to out-of-fold `predictions`."""
    outcomes = [component.outcome for component in outcome.components]
    scores = outcome.split_conformal(conformal)
    for component in components:
        index = outcome.components.index(component)
        row_mask, observed_y = component.select_labelled_rows(y)
        component_predictions = predictions[row_mask, component.column_slice]
        updated = component.outcome.update_for_site(observed_y, component_predictions)
        outcomes[index] = updated
        if len(observed_y) >= MIN_CONFORMAL_ROWS:
            scores[index] = updated.update_conformal(
                scores[index], observed_y, component_predictions
            )
    return outcome.replace_components(outcomes), outcome.join_conformal(scores)


def cross_fit_baseline(
    components: Sequence[OutcomeComponent], y: Targets, predictions: Array, folds: NDArray[np.intp]
) -> Array:
    """Return `predictions`, offset in each fold as if the other folds had set the baselines."""
    adjusted = predictions.astype(float)
    for component in components:
        row_mask, observed_y = component.select_labelled_rows(y)
        observed_predictions = predictions[row_mask, component.column_slice]
        for fold in np.unique(folds):
            is_training = folds[row_mask] != fold
            offset = component.outcome.compute_update_offset(
                observed_y, observed_predictions, is_training
            )
            adjusted[folds == fold, component.column_slice] += offset
    return adjusted
