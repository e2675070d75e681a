"""The clinical surrogate of a model: the part of its predictions that clinical variables explain.

It substitutes for the clinical model in an external validation, if the store does not have that.
Omics that only repeat the clinical variables give the model no lead over it. It uses no label.
"""

import numpy as np

from mocat_mlops.outcomes.base import Array, Outcome

MAX_CATEGORY_COUNT = 10  # a variable with no more distinct values is one-hot encoded


def predict_clinical_surrogate(
    outcome: Outcome, predictions: Array, without_omics: Array, clinical_values: Array
) -> Array:
    """Regress `predictions` on `clinical_values` and `without_omics`; return the fitted values.

    `without_omics` supplies the model's own nonlinear terms in the clinical variables.
    """
    clinical_terms = np.column_stack([_encode_variable(column) for column in clinical_values.T])
    surrogate = np.empty(predictions.shape)
    for component in outcome.components:
        target = component.outcome.apply_link(predictions[:, component.column_slice])
        baseline = component.outcome.apply_link(without_omics[:, component.column_slice])
        fitted = _fit_linear_regression(np.c_[clinical_terms, baseline], target)
        surrogate[:, component.column_slice] = component.outcome.invert_link(fitted)
    return surrogate


def _encode_variable(column: Array) -> Array:
    """Return the regression terms of one variable, with an indicator of missing values."""
    is_missing = np.isnan(column)
    levels = np.unique(column[~is_missing])
    if len(levels) <= MAX_CATEGORY_COUNT:
        return np.asarray(np.c_[column[:, None] == levels, is_missing], float)
    return np.asarray(np.c_[np.where(is_missing, levels.mean(), column), is_missing], float)


def _fit_linear_regression(terms: Array, target: Array) -> Array:
    centered = terms - terms.mean(0)
    deviations = centered.std(0)
    design = np.c_[np.ones(len(terms)), centered / np.where(deviations > 0, deviations, 1)]
    return np.asarray(design @ np.linalg.lstsq(design, target.astype(float), rcond=1e-8)[0])
