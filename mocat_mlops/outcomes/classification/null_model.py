"""The test of whether a classifier beats the class prior out of fold."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from mocat_mlops.errors import format_list
from mocat_mlops.outcomes.base import ConformalScores

CONFIDENCE_LEVEL = 0.95


def check_against_class_prior(
    classes: Sequence[str],
    min_probabilities: Sequence[float],
    conformal: ConformalScores,
    patient_count: int | None,
    test_count: int = 1,
) -> str | None:
    """Return why the classifier does not beat the class prior, or None if it does.

    `conformal` has each row's probability of its true class, grouped by class. A row counts as
    correct if that exceeds its class's entry of `min_probabilities`. The error rate is divided by
    `test_count`, the number of outcomes that are tested.
    """
    error_rate = (1 - CONFIDENCE_LEVEL) / test_count
    correct_counts = [
        sum(probability > min_probability for probability in probabilities)
        for probabilities, min_probability in zip(conformal, min_probabilities, strict=True)
    ]
    if np.count_nonzero(correct_counts) < 2:
        missed_classes = format_list(
            f"'{name}'" for name, count in zip(classes, correct_counts, strict=True) if not count
        )
        return (
            f"out of fold it found no patient of class {missed_classes}, just like the null model"
        )
    class_sizes = np.array(list(map(len, conformal)))
    model_losses = -np.log(np.concatenate(conformal).clip(1e-7))
    null_losses = -np.log(np.repeat(class_sizes / class_sizes.sum(), class_sizes))
    gains = null_losses - model_losses
    # The sample size is the patient count, because one patient's samples may be correlated.
    sample_size = patient_count or len(model_losses)
    critical_t = stats.t.isf(error_rate, sample_size - 1)
    margin = critical_t * np.std(gains, ddof=1) / np.sqrt(sample_size)
    if np.mean(gains) <= margin:
        return (
            f"out of fold its log loss ({model_losses.mean():.3f}) is not clearly below that of"
            f" the null model ({null_losses.mean():.3f})"
        )
    if len(correct_counts) == 2:
        confusion_matrix = [
            [correct_counts[0], class_sizes[0] - correct_counts[0]],
            [class_sizes[1] - correct_counts[1], correct_counts[1]],
        ]
        if stats.fisher_exact(confusion_matrix, alternative="greater").pvalue > error_rate:
            recalls = " and ".join(
                f"{count} of {size} in class '{name}'"
                for count, size, name in zip(correct_counts, class_sizes, classes, strict=True)
            )
            return f"out of fold it found {recalls}, which the null model could do"
    return None
