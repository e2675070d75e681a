"""The verdict of an external validation, for each component of a model's outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import hypot
from typing import NamedTuple

from mocat_mlops.evaluation.added_value import ComponentAddedValue, OmicsVerdict, decide_added_value
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import (
    ONE_SIDED_ERROR_RATE,
    compare_models,
    compute_gain,
    compute_interval_factor,
    get_interval_sign,
    widen_interval,
)
from mocat_mlops.evaluation.intervals import Estimate, compute_wilson_interval
from mocat_mlops.evaluation.model_selection import check_above_chance
from mocat_mlops.evaluation.null_model import (
    NullComparison,
    compare_with_null_model,
    compute_gain_over_null_model,
)
from mocat_mlops.evaluation.transfer_calibration import Miscalibration, find_miscalibrations
from mocat_mlops.evaluation.transfer_classes import (
    exclude_rare_classes,
    find_rare_classes,
    has_enough_classes,
)
from mocat_mlops.outcomes.base import Groups, OutcomeComponent, Targets

# With fewer informative patients (see `Outcome.count_events`), a verdict needs both the
# primary metric and the absolute predictions to be clearly better than the null model's.
SUFFICIENT_INFORMATIVE_PATIENTS = 10
# With fewer of either, there is no verdict.
MIN_INFORMATIVE_PATIENTS = 5
MIN_PATIENTS = 10
# An interval that ends within this margin of the primary metric's chance level excludes a useful
# model.
USEFUL_MARGIN = 0.1
# A prediction set with this fraction of the classes is uninformative.
MAX_SET_FRACTION = 0.85
# The prefixes of a bundle's metrics, in order of relevance to another cohort.
CLAIM_PREFIXES = ("new_site", "test", "cv")


class TransferVerdict(StrEnum):
    GOOD = "good"
    PARTIAL = "partial"
    POOR = "poor"
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not_tested"  # on the model's own training patients


class InconclusiveReason(StrEnum):
    NO_LABELS = "no_labels"
    CONSTANT_OUTCOME = "constant_outcome"
    FEW_PATIENTS = "few_patients"
    FEW_EVENTS = "few_events"
    WIDE_INTERVAL = "wide_interval"
    # The training patients are unknown, and the primary metric is clearly above every claim.
    SUSPECTED_OVERLAP = "suspected_overlap"


class OmicsReferences(NamedTuple):
    """Assessments on the same rows as a model that has omics, to measure their added value."""

    without_omics: Assessment  # see `omics_permutation`
    clinical: Assessment  # of the clinical model of the same training, or else of its surrogate
    is_surrogate: bool = True  # see `transfer_surrogate`


class Claim(NamedTuple):
    """A metric that the bundle records, beside its value on this cohort."""

    source: str  # one of `CLAIM_PREFIXES`
    metric: str
    claimed: Estimate
    observed: Estimate

    @property
    def is_missed(self) -> bool:
        claimed = self.claimed
        observed = self.observed
        margin = hypot(claimed.value - claimed.low, observed.high - observed.value)
        return claimed.value - observed.value > margin

    @property
    def is_exceeded(self) -> bool:
        return self._replace(claimed=self.observed, observed=self.claimed).is_missed


@dataclass(frozen=True)
class ComponentTransfer:
    """The evidence on one component."""

    component: OutcomeComponent
    patient_count: int
    informative_count: int
    is_training_data: bool
    primary_metric: str  # a key of the whole outcome's `metrics`
    confidence_level: float  # of `primary`, `null_comparison` and `added_value`
    has_training_record: bool = True
    is_refused_by_scoring: bool = False  # as unlike the training data
    rare_classes: Sequence[str] = ()  # excluded from the primary metric
    has_enough_classes: bool = True
    primary: Estimate | None = None
    unadjusted_primary: Estimate | None = None  # with the 95% interval
    beats_chance: bool = False
    exceeds_claims: bool = False  # in the primary metric
    null_comparison: NullComparison | None = None
    has_clear_loss_gain: bool = False  # over the null model; for survival, in the Cox loss
    added_value: ComponentAddedValue | None = None  # None without both kinds of view
    omics_gain: Estimate | None = None  # in the primary metric, with the unadjusted 95% interval
    clinical_gain: Estimate | None = None  # likewise, over the clinical model or its surrogate
    has_clinical_model: bool = False
    miscalibrations: Sequence[Miscalibration] = ()
    claims: Sequence[Claim] = ()
    insufficient_coverage: Estimate | None = None
    has_uninformative_sets: bool = False
    only_predicted_class: str | None = None

    @property
    def chance_level(self) -> float:
        return self.component.outcome.chance_level[1]

    @property
    def null_sign(self) -> int:
        """1 or -1 if the absolute predictions are clearly better or worse than the null model's."""
        return get_interval_sign(self.null_comparison.gain) if self.null_comparison else 0

    @property
    def misses_claim(self) -> bool:
        return any(claim.is_missed for claim in self.claims)

    @property
    def inconclusive_reason(self) -> InconclusiveReason | None:
        if not self.patient_count:
            return InconclusiveReason.NO_LABELS
        if self.patient_count < MIN_PATIENTS:
            return InconclusiveReason.FEW_PATIENTS
        if not self.informative_count or self.primary is None:
            return InconclusiveReason.CONSTANT_OUTCOME
        is_clear = self.beats_chance and self.null_sign > 0
        required_count = MIN_INFORMATIVE_PATIENTS if is_clear else SUFFICIENT_INFORMATIVE_PATIENTS
        if self.informative_count < required_count or not self.has_enough_classes:
            return InconclusiveReason.FEW_EVENTS
        if self.exceeds_claims and not self.has_training_record:
            return InconclusiveReason.SUSPECTED_OVERLAP
        excludes_useful_model = self.primary.high < self.chance_level + USEFUL_MARGIN
        if self.beats_chance or self.null_sign or self.misses_claim or excludes_useful_model:
            return None
        return InconclusiveReason.WIDE_INTERVAL

    @property
    def has_sufficient_data(self) -> bool:
        return self.inconclusive_reason in (None, InconclusiveReason.WIDE_INTERVAL)

    @property
    def omics_verdict(self) -> OmicsVerdict | None:
        """None if the added value of the omics was not or cannot be tested."""
        if self.added_value is None or self.is_training_data or not self.has_sufficient_data:
            return None
        return self.added_value.verdict

    @property
    def significant_miscalibrations(self) -> list[Miscalibration]:
        return [
            miscalibration
            for miscalibration in self.miscalibrations
            if miscalibration.is_significant
        ]

    @property
    def is_validated(self) -> bool:
        """Whether the cohort shows that the model beats both chance and the null model.

        For survival, a clear gain in the Cox loss suffices if the Brier score is also better.
        """
        return (
            self.verdict in (TransferVerdict.GOOD, TransferVerdict.PARTIAL)
            and self.beats_chance
            and (self.null_sign > 0 or self.has_clear_loss_gain)
            and (self.null_comparison is None or self.null_comparison.gain.value > 0)
        )

    @property
    def verdict(self) -> TransferVerdict:
        if self.is_training_data:
            return TransferVerdict.NOT_TESTED
        if self.inconclusive_reason:
            return TransferVerdict.INCONCLUSIVE
        if self.null_sign < 0 or not (self.beats_chance or self.null_sign > 0):
            return TransferVerdict.POOR
        shortfalls = (
            not self.beats_chance,
            self.null_sign <= 0,
            self.is_refused_by_scoring,
            self.omics_verdict not in (None, OmicsVerdict.ADDS),
            self.significant_miscalibrations,
            self.misses_claim,
            self.insufficient_coverage,
            self.only_predicted_class,
        )
        return TransferVerdict.PARTIAL if any(shortfalls) else TransferVerdict.GOOD


def assess_transfer(
    assessment: Assessment,
    y: Targets,
    groups: Groups,
    *,
    recorded_metrics: Mapping[str, float],
    coverage: float,
    omics_references: OmicsReferences | None = None,
    is_training_data: bool = False,
    has_training_record: bool = True,
    is_refused_by_scoring: bool = False,
) -> list[ComponentTransfer]:
    """Return the evidence and the verdict for each component of `assessment.outcome`.

    `recorded_metrics` are the bundle's. Without `has_training_record`, the rows may include
    training patients that could not be recognised.
    """
    assessment = exclude_rare_classes(assessment, y, groups)
    outcome = assessment.outcome
    test_count = len(outcome.components)
    group_count = len(set(groups))
    level = 1 - ONE_SIDED_ERROR_RATE / test_count
    is_above_chance = check_above_chance(assessment, group_count)
    added_values: Sequence[ComponentAddedValue] = ()
    without_omics = None
    clinical = None
    if omics_references:
        without_omics = exclude_rare_classes(omics_references.without_omics, y, groups)
        clinical = exclude_rare_classes(omics_references.clinical, y, groups)
        added_values = decide_added_value(
            compare_models(assessment, without_omics, group_count=group_count),
            compare_models(assessment, clinical, group_count=group_count),
            is_above_chance,
        )
    miscalibrations = find_miscalibrations(y, groups, assessment)
    transfers = []
    for index, component in enumerate(outcome.components):
        row_mask, observed_y = component.select_labelled_rows(y)
        observed_groups = groups[row_mask]
        transfer = ComponentTransfer(
            component,
            patient_count=len(set(observed_groups)),
            informative_count=component.outcome.count_events(observed_y, observed_groups),
            is_training_data=is_training_data,
            primary_metric=outcome.get_metric_name(component, component.outcome.primary_metric),
            confidence_level=2 * level - 1,
            has_training_record=has_training_record,
            is_refused_by_scoring=is_refused_by_scoring,
            has_clinical_model=bool(omics_references and not omics_references.is_surrogate),
            rare_classes=find_rare_classes(component.outcome, observed_y, observed_groups),
            has_enough_classes=has_enough_classes(component.outcome, observed_y, observed_groups),
        )
        if transfer.patient_count > 1 and transfer.informative_count:
            predictions = assessment.predictions[row_mask, component.column_slice]
            null_arguments = component.outcome, observed_y, predictions, observed_groups, level
            metric = transfer.primary_metric
            primary = assessment.estimates.get(metric)
            claims = _find_claims(assessment, component, recorded_metrics)
            primary_claims = [claim for claim in claims if claim.metric == metric]
            observed_coverage = _get_coverage(assessment, component, transfer.patient_count)
            is_undercovered = observed_coverage and observed_coverage.high < coverage
            set_size = assessment.diagnostics.get(f"set_size{component.suffix}", 0)
            transfer = replace(
                transfer,
                primary=primary and widen_interval(primary, compute_interval_factor(test_count)),
                null_comparison=compare_with_null_model(*null_arguments),
                has_clear_loss_gain=compute_gain_over_null_model(*null_arguments).low > 0,
                unadjusted_primary=primary,
                beats_chance=is_above_chance[metric],
                exceeds_claims=bool(primary_claims)
                and all(claim.is_exceeded for claim in primary_claims),
                added_value=added_values[index] if added_values else None,
                omics_gain=compute_gain(assessment, without_omics, metric)
                if without_omics
                else None,
                clinical_gain=compute_gain(assessment, clinical, metric) if clinical else None,
                miscalibrations=miscalibrations.get(component.suffix, ()),
                claims=[claim for claim in claims if claim.source == claims[0].source],
                insufficient_coverage=observed_coverage if is_undercovered else None,
                has_uninformative_sets=set_size > MAX_SET_FRACTION * component.outcome.output_count,
                only_predicted_class=_find_only_predicted_class(assessment, component),
            )
        transfers.append(transfer)
    return transfers


def get_transfer_metrics(
    assessment: Assessment, components: Sequence[ComponentTransfer], prefix: str
) -> dict[str, float]:
    """Return the null model's scores and the gains from the omics, named as run metrics."""
    metrics = {}
    for transfer in components:
        if null_comparison := transfer.null_comparison:
            name = assessment.outcome.get_metric_name(transfer.component, null_comparison.metric)
            metrics[f"{prefix}_null_{name}"] = null_comparison.null_score
        if gain := transfer.omics_gain:
            for suffix, number in zip(("", "_low", "_high"), gain, strict=True):
                metrics[f"{prefix}_omics_gain_{transfer.primary_metric}{suffix}"] = number
    return metrics


def _get_coverage(
    assessment: Assessment, component: OutcomeComponent, patient_count: int
) -> Estimate | None:
    if not component.suffix:
        return assessment.estimates.get("coverage")
    fraction = assessment.diagnostics.get(f"coverage{component.suffix}")
    return None if fraction is None else compute_wilson_interval(fraction, patient_count)


def _find_only_predicted_class(assessment: Assessment, component: OutcomeComponent) -> str | None:
    predictions = assessment.predictions[:, component.column_slice]
    predicted_classes = component.outcome.list_predicted_classes(predictions)
    return predicted_classes[0] if len(predicted_classes) == 1 else None


def _find_claims(
    assessment: Assessment, component: OutcomeComponent, recorded_metrics: Mapping[str, float]
) -> list[Claim]:
    """Return the claims of every source, in the order of `CLAIM_PREFIXES`."""
    claims = []
    for source in CLAIM_PREFIXES:
        for base_name in component.outcome.listed_metrics:
            name = assessment.outcome.get_metric_name(component, base_name)
            keys = [f"{source}_{name}{suffix}" for suffix in ("", "_low", "_high")]
            if name in assessment.estimates and all(key in recorded_metrics for key in keys):
                claimed = Estimate(*(recorded_metrics[key] for key in keys))
                claims.append(Claim(source, name, claimed, assessment.estimates[name]))
    return claims
