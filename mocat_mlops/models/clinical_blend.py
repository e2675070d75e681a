"""The weighted mean of a model and the clinical model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mocat_mlops.models.heads import Head, WeightedMeanHead
from mocat_mlops.outcomes.base import Array, Outcome, Targets

SETTING_PREFIX = "clinical_weight"  # followed by the suffix of a component


class ClinicalBlend(NamedTuple):
    outcome: Outcome
    weights: Array  # [2, components]: the model's, then the clinical model's

    @classmethod
    def fit(
        cls, outcome: Outcome, y: Targets, predictions: Array, clinical_predictions: Array
    ) -> ClinicalBlend:
        """Fit the weights to the two models' out-of-fold predictions."""
        members = [predictions, clinical_predictions]
        return cls(outcome, outcome.objective.fit_mixture_weights(y, members))

    @classmethod
    def from_clinical_weights(
        cls, outcome: Outcome, clinical_weights: Sequence[float]
    ) -> ClinicalBlend:
        return cls(outcome, np.array([np.subtract(1, clinical_weights), clinical_weights]))

    def blend_predictions(self, predictions: Array, clinical_predictions: Array) -> Array:
        return self.outcome.average_predictions([predictions, clinical_predictions], self.weights)

    def blend_heads(self, head: Head, clinical_head: Head) -> Head:
        """Return the module that computes `blend_predictions`."""
        return WeightedMeanHead(
            [head, clinical_head], self.outcome.expand_component_weights(self.weights)
        )

    def to_settings(self) -> dict[str, float]:
        """Return the clinical model's weight for each component, by setting name."""
        pairs = zip(self.outcome.components, self.weights[1].tolist(), strict=True)
        return {SETTING_PREFIX + component.suffix: weight for component, weight in pairs}


def read_clinical_weights(outcome: Outcome, settings: Mapping[str, Any]) -> list[float]:
    """Return the weights that `ClinicalBlend.to_settings` wrote to `settings`, if any."""
    weights = (settings.get(SETTING_PREFIX + component.suffix) for component in outcome.components)
    return [weight for weight in weights if weight is not None]
