"""Whether the data support a ranking of biomarkers."""

from dataclasses import dataclass

from mocat_mlops.evaluation.comparison import get_interval_sign
from mocat_mlops.evaluation.intervals import Estimate


@dataclass(frozen=True)
class RankingSupport:
    """Each estimate is a difference in loss, and is positive where it favours the ranking."""

    null_model_gain: Estimate  # of the whole model, with any clinical variables
    held_out_rise: Estimate | None  # the mean over the top omics markers, if there is one
    has_clinical_view: bool

    @property
    def beats_null_model(self) -> bool:
        return get_interval_sign(self.null_model_gain) > 0

    @property
    def is_confirmed(self) -> bool:
        return self.beats_null_model and get_interval_sign(self.held_out_rise) > 0

    @property
    def may_be_noise(self) -> bool:
        """Clinical variables alone can beat the null model, so with them that is no evidence."""
        return not (self.is_confirmed if self.has_clinical_view else self.beats_null_model)

    def beats_random_sets(self, held_out_lead: Estimate) -> bool:
        return not self.may_be_noise and get_interval_sign(held_out_lead) > 0
