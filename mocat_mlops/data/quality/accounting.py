"""The checks and the per-sample file that account for a training cohort's samples."""

import numpy as np

from mocat_mlops.data.core.cohort import EXCLUDED_CLASS_REASON, Cohort
from mocat_mlops.data.core.ledger import format_strata
from mocat_mlops.data.core.related_samples import Relation
from mocat_mlops.data.core.sample_losses import (
    NO_TIME_REASON,
    compute_strata,
    require_unbiased_loss,
)
from mocat_mlops.errors import MocatError, format_count

LARGE_LOSS_FRACTION = 0.05  # as a fraction of the samples with an outcome
SAMPLES_FILE = "samples.csv"
SAMPLES_COLUMNS = ("sample", "finding", "view", "outcome", "related_samples")


def list_sample_findings(cohort: Cohort) -> list[str]:
    """Return the findings on lost, duplicated and swapped samples, without sample ids."""
    findings = [_find_large_loss(cohort), _find_biased_loss(cohort, accept=())]
    findings += [_find_large_view_loss(cohort, view) for view in cohort.schema.views]
    duplicates = [entry for entry in cohort.related if entry.relation is Relation.DUPLICATE]
    if copy_count := sum(len(entry.samples) - 1 for entry in duplicates):
        findings.append(
            f"Duplicates: {format_count(copy_count, 'sample')} with the values of another, under"
            " a different id and group. Remove them, or give each patient's samples one `group`."
        )
    return [*filter(None, findings), *cohort.identity_findings]


def _find_biased_loss(cohort: Cohort, accept: tuple[str, ...]) -> str | None:
    if not cohort.losses:
        return None
    return cohort.losses.include_untimed(cohort.exclusions, accept).find_bias()


def _find_large_loss(cohort: Cohort) -> str | None:
    """Return a finding if many samples are left out although the labels give their outcome."""
    lost_strata = {
        sample: stratum
        for exclusion in cohort.exclusions
        if not exclusion.view and exclusion.reason != EXCLUDED_CLASS_REASON
        for sample, stratum in exclusion.strata.items()
    }
    total = len(lost_strata) + len(cohort.samples)
    if len(lost_strata) < LARGE_LOSS_FRACTION * total:
        return None
    fraction = len(lost_strata) / total
    return (
        f"{len(lost_strata):,} of the {total:,} samples with an outcome ({fraction:.0%}) are left"
        f" out: {format_strata(lost_strata, lost_strata)}. Check that each reason for this is"
        " intended."
    )


def _find_large_view_loss(cohort: Cohort, view: str) -> str | None:
    """Return a finding if many samples remain in the cohort but lose their values in `view`."""
    retained = set(cohort.samples)
    lost_strata = {
        sample: stratum
        for exclusion in cohort.exclusions
        if exclusion.view == view
        for sample, stratum in exclusion.strata.items()
        if sample in retained
    }
    if len(lost_strata) < LARGE_LOSS_FRACTION * len(retained):
        return None
    fraction = len(lost_strata) / len(retained)
    return (
        f"{len(lost_strata):,} of the {len(retained):,} samples ({fraction:.0%}) lose"
        f" their values in view '{view}': {format_strata(lost_strata, lost_strata)}."
    )


def check_sample_losses(cohort: Cohort) -> None:
    """Raise if the loss of samples depends on the outcome, unless the manifest accepts that."""
    if cohort.losses:
        lost_ids = set(cohort.losses.lost)
        details = [
            exclusion.format_with_examples()
            for exclusion in cohort.exclusions
            if lost_ids & set(exclusion.names) or exclusion.reason == NO_TIME_REASON
        ]
        finding = _find_biased_loss(cohort, cohort.accept)
        require_unbiased_loss(cohort.name, finding, cohort.accept, details)


def check_samples(cohort: Cohort) -> None:
    """Raise for a biased loss, or if merging related samples leaves too few patients."""
    check_sample_losses(cohort)
    if not cohort.related:
        return
    try:
        cohort.outcome.check_trainable(cohort.y, cohort.groups)
    except MocatError as error:
        # An outcome that fails even with every sample as a patient has another cause.
        cohort.outcome.check_trainable(cohort.y, np.array(cohort.samples))
        relations = {entry.relation for entry in cohort.related}
        causes = list(cohort.identity_findings)
        if relations & {Relation.DUPLICATE, Relation.REPLICATE}:
            causes.append("Duplicates and replicates count as one patient.")
        raise MocatError(
            f"{cohort.name} has only {len(set(cohort.groups)):,} distinct patients, as some samples"
            f" have the same values. {' '.join(causes)} As a result: {error}"
        ) from error


def build_samples_table(cohort: Cohort) -> dict[str, list[str]]:
    """Return, by column, a row for each excluded sample and for each sample of a related set."""
    rows = []
    for exclusion in cohort.exclusions:
        if exclusion.unit == "sample":
            finding = f"left out, {exclusion.reason}"
            for sample in exclusion.names:
                rows.append([sample, finding, exclusion.view, exclusion.strata.get(sample, ""), ""])
    labels = dict(zip(cohort.samples, cohort.labels.tolist(), strict=True))
    strata = compute_strata(cohort.outcome, labels)
    for entry in cohort.related:
        for sample in entry.samples:
            others = "; ".join(other for other in entry.samples if other != sample)
            rows.append([sample, entry.relation.value, entry.view, strata.get(sample, ""), others])
    return {name: [row[index] for row in rows] for index, name in enumerate(SAMPLES_COLUMNS)}
