"""The results of an external validation, on each cohort and pooled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.readers.published_score import SignatureCoverage
from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.intervals import flatten_estimates
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.evaluation.pooled_evidence import (
    CohortEvidence,
    PooledEstimate,
    PooledEvidence,
    pool_evidence,
)
from mocat_mlops.evaluation.transfer import ComponentTransfer, get_transfer_metrics
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.scoring.drift_summary import FileDrift

POOLED_COHORT = "pooled"
VERDICT_COLUMN = "omics_verdict"


class ValidatedModel(NamedTuple):
    info: BundleInfo
    assessment: Assessment
    drift: FileDrift
    has_seen_patients: bool  # whether training or an adaptation used these patients
    has_seen_labels: bool  # whether it also used their labels
    transfer: Sequence[ComponentTransfer]
    has_omics: bool = True
    has_clinical_view: bool = False
    aligned_views: Sequence[str] | None = None  # None unless alignment was requested
    clinical_label: str | None = None  # of its clinical model, if the store has that
    seen_count: int = 0  # of the cohort's samples, also those left out

    @property
    def evidence(self) -> list[CohortEvidence]:
        return [
            CohortEvidence.from_transfer(
                transfer, self.assessment.estimates, self.has_seen_patients
            )
            for transfer in self.transfer
        ]


class ValidatedComparator(NamedTuple):
    """A clinical model or a published score."""

    assessment: Assessment
    evidence: Sequence[CohortEvidence]  # by component
    # The samples without input. A clinical model predicts its average, and a score omits them.
    empty_row_count: int
    absent_features: Sequence[str] = ()  # of a clinical model
    signature_coverage: SignatureCoverage | None = None


@dataclass(frozen=True)
class Validation:
    """The results on one cohort. Models and comparators are keyed by label."""

    cohort: str
    samples: Sequence[str]
    patients: PatientData
    models: Mapping[str, ValidatedModel]
    left_out: Mapping[str, Sequence[str]]  # sample IDs, keyed by the reason for exclusion
    coverage: float
    strata: Mapping[str, str] = field(default_factory=dict)  # by sample, also those left out
    input_notes: Sequence[str] = ()  # what the readers excluded or found
    # None stands for a comparator whose input the cohort lacks.
    clinical_models: Mapping[str, ValidatedComparator | None] = field(default_factory=dict)
    scores: Mapping[str, ValidatedComparator | None] = field(default_factory=dict)
    unsupported_horizons: Sequence[float] = ()  # requested, but past this cohort's follow-up

    @property
    def labels(self) -> list[str]:
        return [*self.models, *self.clinical_models, *self.scores]

    @property
    def outcome(self) -> Outcome:
        """The first model's outcome, with this cohort's horizons."""
        return next(iter(self.models.values())).assessment.outcome

    @property
    def results(self) -> dict[str, ValidatedModel | ValidatedComparator]:
        """Every model and comparator that has metrics."""
        comparators = {**self.clinical_models, **self.scores}
        return {**self.models, **{label: item for label, item in comparators.items() if item}}

    @property
    def assessments(self) -> dict[str, Assessment]:
        """The assessments of the models and the clinical models, which have every metric."""
        return {
            label: result.assessment
            for label, result in self.results.items()
            if label not in self.scores
        }

    @property
    def patients_description(self) -> str:
        """A description of the patients, which notes whether a model has seen them."""
        patient_count = len(set(self.patients.groups))
        models = self.models.values()
        description = format_count(patient_count, "patient")
        if patient_count < len(self.samples):
            description = f"{format_count(len(self.samples), 'sample')} of {description}"
        subject = "it" if len(models) == 1 else "a model"
        if any(model.has_seen_labels for model in models):
            return f"{description} that {subject} was trained on, so not a test"
        if any(model.has_seen_patients for model in models):
            return f"{description} that {subject} was adapted to, without their labels"
        return description

    def build_metrics_row(self, label: str) -> dict[str, Any]:
        """Return the row of metrics.csv for `label`, which must be one of `results`."""
        result = self.results[label]
        assessment = result.assessment
        all_evidence = result.evidence
        prefix = "training" if any(item.has_seen_patients for item in all_evidence) else "test"
        row: dict[str, Any] = {"model": label, "cohort": self.cohort}
        row |= assessment.flatten_metrics(prefix)
        if isinstance(result, ValidatedModel):
            row |= get_transfer_metrics(assessment, result.transfer, prefix)
            if result.aligned_views is not None:
                row["aligned_views"] = " ".join(result.aligned_views)
        for component, evidence in zip(self.outcome.components, all_evidence, strict=False):
            if gain := evidence.clinical_gain:
                metric = self.outcome.get_metric_name(component, component.outcome.primary_metric)
                row |= flatten_estimates({f"{metric}_gain": gain}, f"{prefix}_")
            if evidence.transfer and (verdict := evidence.transfer.omics_verdict):
                row[VERDICT_COLUMN + component.suffix] = verdict.value
            row[f"patients{component.suffix}"] = evidence.patient_count
        return row


@dataclass(frozen=True)
class ValidationStudy:
    """The validation of the same models on one or several cohorts."""

    validations: Sequence[Validation]

    @property
    def is_pooled(self) -> bool:
        return len(self.validations) > 1

    @property
    def first(self) -> Validation:
        return self.validations[0]

    @property
    def main_label(self) -> str:
        """The first model's label. The conclusion is about that model."""
        return self.first.labels[0]

    @cached_property
    def pooled(self) -> dict[str, list[PooledEvidence]]:
        """The evidence across the cohorts on each component, by label."""
        outcome = self.first.outcome
        pooled = {}
        for label in self.first.labels:
            results = {item.cohort: item.results.get(label) for item in self.validations}
            pooled[label] = [
                pool_evidence(
                    outcome,
                    component,
                    {name: result and result.evidence[index] for name, result in results.items()},
                )
                for index, component in enumerate(outcome.components)
            ]
        return pooled

    @property
    def omics_verdicts(self) -> list[OmicsVerdict | None]:
        """The first model's verdict on each component: pooled, if there are several cohorts."""
        if self.is_pooled:
            return [evidence.omics_verdict for evidence in self.pooled[self.main_label]]
        return [transfer.omics_verdict for transfer in self.first.models[self.main_label].transfer]

    @cached_property
    def metric_rows(self) -> list[dict[str, Any]]:
        """The rows of metrics.csv: one for each cohort and model, and then the pooled ones."""
        rows = [
            item.build_metrics_row(label) for item in self.validations for label in item.results
        ]
        if self.is_pooled:
            rows += [_build_pooled_row(label, evidence) for label, evidence in self.pooled.items()]
        return rows


def _build_pooled_row(label: str, all_evidence: Sequence[PooledEvidence]) -> dict[str, Any]:
    row: dict[str, Any] = {"model": label, "cohort": POOLED_COHORT}
    for evidence in all_evidence:
        metric = evidence.primary_metric
        suffix = evidence.component.suffix
        pooled_by_name = {
            **evidence.estimates,
            f"{metric}_gain": evidence.clinical_gain,
            f"omics_gain_{metric}": evidence.omics_gain,
        }
        for name, pooled in pooled_by_name.items():
            if pooled:
                row |= flatten_estimates({name: pooled.effects.estimate}, "test_")
            if pooled and name in (metric, f"{metric}_gain"):
                row |= _flatten_heterogeneity(pooled, f"test_{name}_")
        if verdict := evidence.omics_verdict:
            row[VERDICT_COLUMN + suffix] = verdict.value
        cohorts = evidence.primary.cohorts if evidence.primary else ()
        row[f"patients{suffix}"] = sum(evidence.by_cohort[name].patient_count for name in cohorts)
    return row


def _flatten_heterogeneity(pooled: PooledEstimate, prefix: str) -> dict[str, float]:
    effects = pooled.effects
    low, high = effects.prediction_interval
    return {
        f"{prefix}cohorts": len(pooled.cohorts),
        f"{prefix}tau2": effects.tau_squared,
        f"{prefix}i2": effects.i_squared,
        f"{prefix}heterogeneity_p": effects.heterogeneity_p,
        f"{prefix}prediction_low": low,
        f"{prefix}prediction_high": high,
    }
