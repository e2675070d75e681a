"""The registered linear model, which wraps whichever linear model a training selected."""

from collections.abc import Sequence
from dataclasses import dataclass

from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.heads import Head


@dataclass(eq=False, repr=False, kw_only=True)
class BestLinear(Ensemble):
    """An ensemble of one linear model, `estimators[0]`, whose head is this model's head.

    `calibration` replaces the member's, so the model remains one linear function and a link.
    """

    name = "linear"
    title = "Best linear model"
    suffix = "-linear"
    holds_patients = False

    def combine_heads(self, heads: Sequence[Head]) -> Head:
        (head,) = heads
        return head
