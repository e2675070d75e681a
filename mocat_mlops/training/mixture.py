"""The ensemble's weights and calibration, fitted to its members' out-of-fold predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mocat_mlops.models.base import OutOfFold
from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.outcomes.objective import Calibration
from mocat_mlops.training.calibration import fit_stacked_calibration

# With this many labelled rows, the stacking weights and equal weights contribute equally.
SHRINKAGE_ROW_COUNT = 200


class Mixture(NamedTuple):
    """How an ensemble combines its members' predictions."""

    outcome: Outcome
    weights: Array  # [members, components]
    calibration: Calibration

    @classmethod
    def fit(
        cls,
        outcome: Outcome,
        y: Targets,
        tuning: Sequence[Array],
        validation: Sequence[Array],
        known_site: Sequence[Array] = (),
    ) -> Mixture:
        """Fit the weights to `tuning`, and the calibration to `validation` and any `known_site`.

        Each has one array of predictions for each member.
        """
        weights = _fit_shrunken_weights(outcome, y, tuning)
        means = [
            OutOfFold(outcome.average_predictions(members, weights))
            for members in (validation, known_site)
            if members
        ]
        return cls(outcome, weights, fit_stacked_calibration(outcome, y, means))

    def __call__(self, members: Sequence[Array]) -> Array:
        return self.outcome.apply_calibration(
            self.outcome.average_predictions(members, self.weights), self.calibration
        )


def _fit_shrunken_weights(outcome: Outcome, y: Targets, members: Sequence[Array]) -> Array:
    """Return the stacking weights, shrunk towards equal weights as few rows cannot rank models."""
    stacking_weights = outcome.objective.fit_mixture_weights(y, members)
    row_counts = np.array(
        [component.select_labelled_rows(y)[0].sum() for component in outcome.components]
    )
    shrinkage = SHRINKAGE_ROW_COUNT / (SHRINKAGE_ROW_COUNT + row_counts)
    return np.asarray((1 - shrinkage) * stacking_weights + shrinkage / len(members))
