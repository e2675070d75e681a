"""The evidence of several cohorts on one model, and the verdict on its omics across them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from mocat_mlops.evaluation.added_value import ComponentAddedValue, OmicsVerdict
from mocat_mlops.evaluation.comparison import (
    ComponentComparison,
    compute_interval_factor,
    widen_interval,
)
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.meta_analysis import (
    MIN_POOLED_COHORTS,
    RandomEffects,
    pool_estimates,
    pool_proportions,
)
from mocat_mlops.evaluation.transfer import (
    MIN_INFORMATIVE_PATIENTS,
    MIN_PATIENTS,
    ComponentTransfer,
)
from mocat_mlops.outcomes.base import Metric, Outcome, OutcomeComponent

# Each covers the follow-up of its own cohort, so a mean over cohorts has no meaning.
UNPOOLED_METRICS = ("uno_c", "integrated_brier", "cox_loss")
UNBOUNDED_METRIC = Metric("gain", -np.inf, np.inf)


class PoolingExclusion(StrEnum):
    """Why a cohort is not pooled. No reason depends on how well the model does there."""

    NOT_SCORED = "not_scored"
    SEEN_PATIENTS = "seen_patients"
    FEW_PATIENTS = "few_patients"
    FEW_EVENTS = "few_events"


class CohortEvidence(NamedTuple):
    """One cohort's evidence on one component, for a model or a published score."""

    patient_count: int
    informative_count: int  # see `Outcome.count_events`
    estimates: Mapping[str, Estimate]  # by the whole outcome's metric names
    has_seen_patients: bool = False
    clinical_gain: Estimate | None = None  # in the primary metric, over the clinical model
    model_gain: Estimate | None = None  # of the first model over this published score
    transfer: ComponentTransfer | None = None  # None for a comparator

    @classmethod
    def from_transfer(
        cls, transfer: ComponentTransfer, estimates: Mapping[str, Estimate], has_seen_patients: bool
    ) -> CohortEvidence:
        """Return a model's evidence. The primary metric is the verdict's, without rare classes."""
        estimates = dict(estimates)
        estimates.pop(transfer.primary_metric, None)
        if transfer.unadjusted_primary and transfer.has_enough_classes:
            estimates[transfer.primary_metric] = transfer.unadjusted_primary
        return cls(
            transfer.patient_count,
            transfer.informative_count,
            estimates,
            has_seen_patients,
            clinical_gain=transfer.clinical_gain if transfer.has_clinical_model else None,
            transfer=transfer,
        )

    def find_exclusion(self, primary_metric: str) -> PoolingExclusion | None:
        if self.has_seen_patients:
            return PoolingExclusion.SEEN_PATIENTS
        if self.patient_count < MIN_PATIENTS:
            return PoolingExclusion.FEW_PATIENTS
        if (
            self.informative_count < MIN_INFORMATIVE_PATIENTS
            or primary_metric not in self.estimates
        ):
            return PoolingExclusion.FEW_EVENTS
        return None


class PooledEstimate(NamedTuple):
    cohorts: list[str]  # in the order of `effects.weights`
    effects: RandomEffects


@dataclass(frozen=True)
class PooledEvidence:
    """The evidence on one component. A pooled estimate needs `MIN_POOLED_COHORTS` cohorts."""

    component: OutcomeComponent
    primary_metric: str
    by_cohort: Mapping[str, CohortEvidence]
    exclusions: Mapping[str, PoolingExclusion]  # by cohort
    estimates: Mapping[str, PooledEstimate]  # by metric
    clinical_gain: PooledEstimate | None
    omics_gain: PooledEstimate | None  # over the same model with its omics withheld
    model_gain: PooledEstimate | None
    beats_chance: bool
    added_value: ComponentAddedValue | None

    @property
    def primary(self) -> PooledEstimate | None:
        return self.estimates.get(self.primary_metric)

    @property
    def omics_verdict(self) -> OmicsVerdict | None:
        """None unless enough cohorts have both the clinical variables and the omics."""
        return self.added_value.verdict if self.added_value else None


def pool_evidence(
    outcome: Outcome,
    component: OutcomeComponent,
    evidence_by_cohort: Mapping[str, CohortEvidence | None],
) -> PooledEvidence:
    """Pool the cohorts' evidence on `component`. None stands for a cohort with no scores."""
    primary_metric = outcome.get_metric_name(component, component.outcome.primary_metric)
    by_cohort = {cohort: evidence for cohort, evidence in evidence_by_cohort.items() if evidence}
    exclusions = {}
    included = {}
    for cohort, evidence in evidence_by_cohort.items():
        if evidence is None:
            exclusions[cohort] = PoolingExclusion.NOT_SCORED
        elif exclusion := evidence.find_exclusion(primary_metric):
            exclusions[cohort] = exclusion
        else:
            included[cohort] = evidence

    estimates = {}
    for base_name, metric in component.outcome.metrics.items():
        name = outcome.get_metric_name(component, base_name)
        by_name = {cohort: evidence.estimates.get(name) for cohort, evidence in included.items()}
        is_poolable = base_name not in UNPOOLED_METRICS and all(by_name.values())
        if is_poolable and (pooled := _pool_metric(by_name, metric)):
            estimates[name] = pooled

    factor = compute_interval_factor(len(outcome.components))
    _, chance_level = component.outcome.chance_level
    primary = estimates.get(primary_metric)
    beats_chance = bool(
        primary and widen_interval(primary.effects.estimate, factor).low > chance_level
    )
    transfers = {
        cohort: evidence.transfer for cohort, evidence in included.items() if evidence.transfer
    }
    # Heterogeneity can extend the pooled interval to chance although no cohort's reaches it.
    beats_chance_everywhere = all(transfer.beats_chance for transfer in transfers.values())
    metric = component.outcome.metrics[component.outcome.primary_metric]
    gain_metric = Metric("gain", metric.low - metric.high, metric.high - metric.low)
    return PooledEvidence(
        component,
        primary_metric,
        by_cohort,
        exclusions,
        estimates,
        clinical_gain=_pool_metric(
            {name: item.clinical_gain for name, item in included.items()}, gain_metric
        ),
        omics_gain=_pool_metric(
            {name: item.omics_gain for name, item in transfers.items()}, gain_metric
        ),
        model_gain=_pool_metric(
            {name: item.model_gain for name, item in included.items()}, gain_metric
        ),
        beats_chance=beats_chance,
        added_value=_pool_added_values(transfers, factor, beats_chance or beats_chance_everywhere),
    )


def _pool_metric(
    estimate_by_cohort: Mapping[str, Estimate | None], metric: Metric = UNBOUNDED_METRIC
) -> PooledEstimate | None:
    """Pool the estimates that are not None, or return None if they are too few."""
    defined = {cohort: estimate for cohort, estimate in estimate_by_cohort.items() if estimate}
    estimates = list(defined.values())
    if len(estimates) < MIN_POOLED_COHORTS:
        return None
    is_proportion = (metric.low, metric.high) == (0, 1)
    effects = pool_proportions(estimates) if is_proportion else pool_estimates(estimates)
    bounds = np.clip([*effects.estimate, *effects.prediction_interval], metric.low, metric.high)
    value, low, high, prediction_low, prediction_high = bounds.tolist()
    effects = effects._replace(
        estimate=Estimate(value, low, high), prediction_interval=(prediction_low, prediction_high)
    )
    return PooledEstimate(list(defined), effects)


def _pool_added_values(
    transfers: Mapping[str, ComponentTransfer], interval_factor: float, beats_chance: bool
) -> ComponentAddedValue | None:
    """Apply one cohort's rule to the pooled gains, whose intervals `interval_factor` widens."""
    added_values = {name: item.added_value for name, item in transfers.items() if item.added_value}
    if len(added_values) < MIN_POOLED_COHORTS:
        return None

    def pool_comparisons(
        comparisons: Mapping[str, ComponentComparison], gains: Mapping[str, Estimate | None]
    ) -> ComponentComparison:
        primary = _pool_metric(gains)
        # The cohorts' absolute gains already have widened intervals.
        absolute = _pool_metric({name: item.absolute_gain for name, item in comparisons.items()})
        return replace(
            next(iter(comparisons.values())),
            primary_gain=primary and widen_interval(primary.effects.estimate, interval_factor),
            absolute_gain=absolute and absolute.effects.estimate,
        )

    ablation = pool_comparisons(
        {name: item.ablation for name, item in added_values.items()},
        {name: item.omics_gain for name, item in transfers.items()},
    )
    against_clinical = pool_comparisons(
        {name: item.against_clinical for name, item in added_values.items()},
        {name: item.clinical_gain for name, item in transfers.items()},
    )
    return ComponentAddedValue(ablation, against_clinical, beats_chance)
