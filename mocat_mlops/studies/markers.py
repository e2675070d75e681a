"""The result of a biomarker study, with its statistical tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.evaluation.intervals import Estimate, compute_mean_interval
from mocat_mlops.evaluation.ranking_support import RankingSupport
from mocat_mlops.outcomes.base import Array
from mocat_mlops.studies.biomarkers import FeatureRanking, FeatureSets
from mocat_mlops.studies.directions import Direction
from mocat_mlops.training.checkpoints import Checkpoint


def get_clinical_views(cohort: Cohort) -> set[str]:
    """Return the clinical views, or an empty set if the cohort has no omics views."""
    clinical_views = set(cohort.clinical_views)
    return clinical_views if set(cohort.schema.views) - clinical_views else set()


@dataclass(frozen=True)
class BiomarkerResult:
    """The ranked features of a cohort, and the effects of ablating sets of them."""

    cohort: Cohort
    held_out: NDArray[np.bool_]
    ranking: FeatureRanking
    sets: FeatureSets
    joint_effects: Sequence[Checkpoint]  # the result of `compute_joint_effects` for each repeat
    directions: Mapping[int, Direction]  # computed on the ranking rows

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        """Each feature's view and name."""
        return [(view, name) for view, names in self.cohort.schema.views.items() for name in names]

    @property
    def tested_set_name(self) -> str:
        """The field of `sets` that is compared with the random sets."""
        return "triples" if len(self.sets.triples) else "pairs"

    def average_effect(self, name: str) -> Array:
        """Return the joint-effect array `name`, averaged over the repeats."""
        return np.asarray(np.mean([repeat.arrays[name] for repeat in self.joint_effects], 0))

    def _estimate_patient_mean(self, row_values: Array, row_mask: NDArray[np.bool_]) -> Estimate:
        """Return the mean of `row_values`, with an interval that is clustered by patient."""
        return compute_mean_interval(row_values, self.cohort.groups[row_mask])

    @property
    def evaluation_mask(self) -> NDArray[np.bool_]:
        """The held-out rows, or else all rows, which may have been used in tuning."""
        return self.held_out if self.held_out.any() else ~self.held_out

    @property
    def has_unselected_features(self) -> bool:
        """Whether the model uses more features than are selected, so selection is informative."""
        return len(self.ranking.used_features) > len(self.sets.singles)

    def evaluate_model(self) -> tuple[float, Estimate]:
        """Return the primary metric, and the loss reduction relative to the null model.

        Both are computed on the rows of `evaluation_mask`.
        """
        outcome = self.cohort.outcome
        row_mask = self.evaluation_mask
        y = self.cohort.y[row_mask]
        predictions_by_repeat = self.ranking.stack_repeats("predictions")[:, row_mask]
        gains = [outcome.compute_gains(y, predictions) for predictions in predictions_by_repeat]
        scores = [
            outcome.compute_metrics(y, predictions)[outcome.main_metric]
            for predictions in predictions_by_repeat
        ]
        return float(np.mean(scores)), self._estimate_patient_mean(np.mean(gains, 0), row_mask)

    def estimate_held_out_effects(self) -> dict[int, Estimate]:
        """Return each single marker's increase in loss on the held-out rows, if there are any."""
        if not self.held_out.any():
            return {}
        features = self.sets.singles[:, 0].tolist()
        return {
            feature: self._estimate_patient_mean(rises, self.held_out)
            for feature, rises in zip(
                features, self.average_effect("singles.patients"), strict=True
            )
        }

    @cached_property
    def top_omics_indices(self) -> list[int]:
        """The indices in `ranking.top` of the markers that are not clinical variables."""
        clinical_views = get_clinical_views(self.cohort)
        views = (self.names[feature][0] for feature in self.ranking.top.tolist())
        return [index for index, view in enumerate(views) if view not in clinical_views]

    @cached_property
    def support(self) -> RankingSupport:
        held_out_rise = None
        if self.held_out.any() and self.top_omics_indices:
            rises = self.average_effect("singles.patients")[self.top_omics_indices].mean(0)
            held_out_rise = self._estimate_patient_mean(rises, self.held_out)
        _, null_model_gain = self.evaluate_model()
        return RankingSupport(null_model_gain, held_out_rise, bool(get_clinical_views(self.cohort)))

    def run_welch_test(self) -> tuple[float, float]:
        """Return Welch's t and p for the selected sets against random ones, on the ranking rows."""
        selected_rises = self.average_effect(f"{self.tested_set_name}.rise")[:, 0]
        random_rises = self.average_effect("random.rise")[:, 0]
        if len(selected_rises) == 1:
            return tuple(stats.ttest_1samp(selected_rises[0] - random_rises, 0))
        return tuple(stats.ttest_ind(selected_rises, random_rises, equal_var=False))

    def estimate_gain_over_random(self) -> Estimate:
        """Return the selected sets' held-out increase in loss, minus that of the random sets.

        The interval is over patients, who are independent, unlike sets that share markers.
        """
        differences = self.average_effect(f"{self.tested_set_name}.patients") - self.average_effect(
            "random.patients"
        )
        return self._estimate_patient_mean(differences, self.held_out)
