"""Classification metrics, computed for many sets of row weights at once."""

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array, Targets, divide_or_nan

# Each key is an error rate that equals 1 minus the metric that it maps to.
COMPLEMENTS = {"fnr": "tpr", "fpr": "tnr", "fdr": "ppv"}


def compute_log_losses(labels: Targets, probabilities: Array) -> Array:
    return -np.log(probabilities[np.arange(len(labels)), labels].astype(float).clip(1e-15))


def compute_calibration_error(top_probabilities: Array, is_correct: NDArray[np.bool_]) -> float:
    """Return the expected calibration error of `top_probabilities`, over ten equal-width bins."""
    bins = np.minimum((top_probabilities * 10).astype(int), 9)
    return float(
        np.abs(np.bincount(bins, is_correct - top_probabilities.astype(float))).sum()
        / len(top_probabilities)
    )


def fit_calibration_line(probabilities: Array, is_positive: NDArray[np.bool_]) -> dict[str, float]:
    """Return the calibration slope, and the calibration intercept at a slope of 1.

    Both come from a logistic regression on the log-odds. One that is not finite is omitted.
    """
    probabilities = probabilities.astype(float).ravel().clip(1e-7, 1 - 1e-7)
    targets = is_positive.ravel()
    log_odds = np.log(probabilities / (1 - probabilities))
    ones = np.ones(len(targets))
    coefficients = {
        "calibration_slope": _fit_logistic_coefficient(
            np.stack([log_odds, ones], 1), 0 * log_odds, targets
        ),
        "calibration_intercept": _fit_logistic_coefficient(ones[:, None], log_odds, targets),
    }
    return {name: estimate for name, estimate in coefficients.items() if estimate is not None}


def _fit_logistic_coefficient(
    design: Array, offset: Array, targets: NDArray[np.bool_]
) -> float | None:
    """Return the first coefficient by Newton's method, or None if it does not converge."""
    weights = np.zeros(design.shape[1])
    for _ in range(60):
        probabilities = (1 + np.tanh((design @ weights + offset) / 2)) / 2
        information = design.T * (probabilities * (1 - probabilities)) @ design
        if np.linalg.eigvalsh(information)[0] < 1e-8:
            break
        step = np.linalg.solve(information, (targets - probabilities) @ design).clip(-1, 1)
        weights += step
        if abs(step).max() < 1e-8:
            return float(weights[0])
    return None


def compute_confidence_auc(labels: Targets, probabilities: Array, confidence: Array) -> float:
    """Return the AUC of `confidence` for correct against incorrect rows; NaN without both."""
    is_correct = probabilities.argmax(1) == labels
    return float(_compute_auc(is_correct, confidence, np.ones((1, len(labels))))[0])


def compute_weighted_metrics(
    labels: Targets,
    probabilities: Array,
    predicted_codes: Targets,
    positive_code: int | None,
    weights: Array,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Implement `Outcome.compute_weighted_metrics` for classification.

    With a `positive_code`, F1, AUC and the rates are those of that class. With None, they are
    one-against-rest means over the classes.
    """
    codes = np.arange(probabilities.shape[1])
    is_actual = labels[:, None] == codes
    is_predicted = predicted_codes[:, None] == codes
    total = weights.sum(1, keepdims=True)
    true_positives = weights @ (is_actual & is_predicted)
    support = weights @ is_actual
    predicted_positives = weights @ is_predicted
    true_negatives = total - support - predicted_positives + true_positives
    # Each rate is a numerator and a denominator, both [resamples, classes].
    rates = {
        "tpr": (true_positives, support),
        "tnr": (true_negatives, total - support),
        "ppv": (true_positives, predicted_positives),
        "npv": (true_negatives, total - predicted_positives),
    }
    for name, complement in COMPLEMENTS.items():
        numerator, denominator = rates[complement]
        rates[name] = (denominator - numerator, denominator)
    per_class = {name: divide_or_nan(*counts) for name, counts in rates.items()}
    per_class["f1"] = divide_or_nan(2 * true_positives, support + predicted_positives)
    per_class["auc"] = np.stack(
        [_compute_auc(is_actual[:, code], probabilities[:, code], weights) for code in codes],
        axis=1,
    )
    squared_errors = ((probabilities - is_actual) ** 2).sum(1)
    # By convention, the binary Brier score counts only one of the two classes.
    brier_divisor = 2 if len(codes) == 2 else 1
    metrics = {
        "accuracy": true_positives.sum(1) / total[:, 0],
        "log_loss": weights @ compute_log_losses(labels, probabilities) / total[:, 0],
        "brier": weights @ squared_errors / total[:, 0] / brier_divisor,
        "f1_macro": _average_defined_classes(per_class["f1"]),
        "f1_weighted": np.nansum(per_class["f1"] * support, axis=1) / total[:, 0],
    }
    denominators = {"accuracy": total[:, 0]}
    if positive_code is None:
        # Omitting a class that is never predicted would reward a model for ignoring it.
        is_ignored = (predicted_positives == 0) & (support > 0)
        per_class["ppv"][is_ignored] = 0
        per_class["fdr"][is_ignored] = 1
        metrics |= {name: _average_defined_classes(scores) for name, scores in per_class.items()}
    else:
        denominators |= {name: counts[1][:, positive_code] for name, counts in rates.items()}
        metrics |= {name: scores[:, positive_code] for name, scores in per_class.items()}
    return metrics, denominators


def _compute_auc(is_positive: NDArray[np.bool_], scores: Array, weights: Array) -> Array:
    """Return the AUC of `scores` under each row of `weights`. A tie counts as one half."""
    order = np.argsort(scores)
    tie_starts = np.unique(scores[order], return_index=True)[1]
    positives, negatives = (
        np.add.reduceat((weights * row_mask)[:, order], tie_starts, axis=1)
        for row_mask in (is_positive, ~is_positive)
    )
    lower_negatives = negatives.cumsum(1) - negatives / 2
    return divide_or_nan((positives * lower_negatives).sum(1), positives.sum(1) * negatives.sum(1))


def _average_defined_classes(per_class: Array) -> Array:
    return divide_or_nan(np.nansum(per_class, axis=1), np.isfinite(per_class).sum(1))
