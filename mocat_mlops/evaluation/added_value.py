"""The added value of the omics: what a model loses without them, for each outcome component."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from mocat_mlops.evaluation.comparison import Comparison, ComponentComparison, Verdict

# In cross-validation, a chance association between two patients counts once with each of them in
# the validation fold. Resampling fixed predictions therefore sees half of the null variance.
CROSS_VALIDATION_VARIANCE_INFLATION = 2


class OmicsVerdict(StrEnum):
    ADDS = "adds"
    HARMS = "harms"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class ComponentAddedValue:
    ablation: ComponentComparison  # the model against itself without the omics
    against_clinical: ComponentComparison  # the model against the clinical model
    is_above_chance: bool

    @property
    def verdict(self) -> OmicsVerdict:
        """Both comparisons must agree, so the error rate is at most that of either.

        A lead over the clinical model alone may come from a better use of the clinical variables.
        A loss in the ablation alone may come from omics that only repeat those variables.
        """
        verdicts = {self.ablation.verdict, self.against_clinical.verdict}
        if verdicts == {Verdict.BETTER} and self.is_above_chance:
            return OmicsVerdict.ADDS
        return OmicsVerdict.HARMS if verdicts == {Verdict.WORSE} else OmicsVerdict.INCONCLUSIVE


def combine_omics_verdicts(verdicts: Iterable[OmicsVerdict | None]) -> OmicsVerdict | None:
    """Return the verdict that all conclusive components share, or None if none was tested."""
    tested = set(filter(None, verdicts))
    conclusive = tested - {OmicsVerdict.INCONCLUSIVE}
    if len(conclusive) == 1:
        return conclusive.pop()
    return OmicsVerdict.INCONCLUSIVE if tested else None


def decide_added_value(
    ablation: Comparison, against_clinical: Comparison, is_above_chance: dict[str, bool]
) -> tuple[ComponentAddedValue, ...]:
    """Pair the comparisons of each component. `is_above_chance` is keyed by its primary metric."""
    pairs = zip(ablation.components, against_clinical.components, strict=True)
    return tuple(
        ComponentAddedValue(ablated, clinical, is_above_chance[ablated.primary_metric])
        for ablated, clinical in pairs
    )
