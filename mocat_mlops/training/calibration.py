"""Calibration on one or more sets of out-of-fold predictions of the same rows."""

from collections.abc import Sequence

import numpy as np

from mocat_mlops.models.base import OutOfFold
from mocat_mlops.outcomes.base import Outcome, Targets
from mocat_mlops.outcomes.objective import Calibration


def fit_stacked_calibration(
    outcome: Outcome, y: Targets, results: Sequence[OutOfFold]
) -> Calibration:
    """Fit one calibration to the concatenated `results`, each of which has a row for each of `y`.

    On site folds alone, a few noisy sites could reduce the slope to almost 0.
    """
    confidences = [result.confidence for result in results if result.confidence is not None]
    return outcome.objective.fit_calibration(
        np.concatenate([y] * len(results)),
        np.concatenate([result.predictions for result in results]),
        np.concatenate(confidences) if confidences else None,
    )
