"""The base class of regression and survival: one prediction, with a linear calibration."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Array, ConformalScores, Outcome, Targets

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class ContinuousOutcome(Outcome):
    def with_positive_class(self, positive: str | None) -> Self:
        if positive:
            raise MocatError(f"A positive class is for classes, and the outcome is the {self}.")
        return self

    def compute_conformal_scores(self, y: Targets, predictions: Array) -> ConformalScores:
        """Return the mean, standard deviation and count of the rows' gains over the null model."""
        gains = self.compute_gains(y, predictions)
        return [[float(gains.mean()), float(gains.std(ddof=1)), len(gains)]]

    def check_against_null_model(
        self, conformal: ConformalScores, patient_count: int | None, test_count: int = 1
    ) -> str | None:
        mean_gain, deviation, row_count = conformal[0]
        # The sample size is the patient count, because one patient's samples may be correlated.
        sample_size = min(patient_count or row_count, row_count)
        critical_z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE_LEVEL) / test_count)
        if mean_gain > critical_z * deviation / math.sqrt(sample_size):
            return None
        loss_title = self.metrics[self.loss_metric].title
        return (
            f"out of fold its {loss_title} is not clearly below that of"
            " predicting the same for everyone"
        )
