"""The short phrases that the tables and the conclusion of a validation share."""

from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.pooled_evidence import PooledEvidence, PoolingExclusion
from mocat_mlops.evaluation.transfer import (
    MIN_INFORMATIVE_PATIENTS,
    MIN_PATIENTS,
    TransferVerdict,
)
from mocat_mlops.outcomes.base import OutcomeComponent
from mocat_mlops.reports.document.formatting import capitalise_first

TRANSFER_PHRASES = {
    TransferVerdict.GOOD: "transfers well",
    TransferVerdict.PARTIAL: "transfers in part",
    TransferVerdict.POOR: "transfers poorly",
    TransferVerdict.INCONCLUSIVE: "cannot be judged",
    TransferVerdict.NOT_TESTED: "has no test",
}
OMICS_TITLES = {
    OmicsVerdict.ADDS: "Shown",
    OmicsVerdict.INCONCLUSIVE: "Not shown",
    OmicsVerdict.HARMS: "Harmful",
}
EXCLUSION_REASONS = {
    PoolingExclusion.NOT_SCORED: "too few of its patients have a score",
    PoolingExclusion.SEEN_PATIENTS: "the model has seen its patients",
    PoolingExclusion.FEW_PATIENTS: f"it has under {MIN_PATIENTS} patients",
    PoolingExclusion.FEW_EVENTS: (
        f"it has under {MIN_INFORMATIVE_PATIENTS} events, or patients outside its commonest outcome"
    ),
}


def get_primary_title(component: OutcomeComponent) -> str:
    return component.outcome.metrics[component.outcome.primary_metric].title


def describe_cohort_status(evidence: PooledEvidence, cohort: str) -> str:
    """Return why `cohort` is not pooled, or else the verdict on a model there."""
    if exclusion := evidence.exclusions.get(cohort):
        return f"Not pooled: {EXCLUSION_REASONS[exclusion]}"
    transfer = evidence.by_cohort[cohort].transfer
    return capitalise_first(TRANSFER_PHRASES[transfer.verdict]) if transfer else ""
