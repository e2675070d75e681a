"""The loader of `evaluate`, `promote --on` and `adapt`, with the sample checks of training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.catalogue import CATALOGUE
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.related_samples import format_identity_findings, format_relation_notes
from mocat_mlops.data.core.sample_losses import (
    SampleLosses,
    attach_strata,
    compute_strata,
    require_unbiased_loss,
)
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.duplicates.patient_identity import SampleTable, resolve_identities
from mocat_mlops.data.loaders.constant_views import check_constant_views
from mocat_mlops.data.loaders.labelled_cohort import LabelledCohort, read_labelled_cohort
from mocat_mlops.data.loaders.source import DatasetArgument, ResolvedSource, resolve_source
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Groups
from mocat_mlops.tracking.training_record import IdentifyingValues, TrainingRecord

log = logging.getLogger(__name__)

COPIES = "as copies of another sample"

type RowMask = NDArray[np.bool_]


@dataclass(frozen=True)
class CohortInput:
    """A cohort in a model's feature order. The arrays have an entry for each of its rows."""

    cohort: LabelledCohort
    identifying_values: IdentifyingValues
    groups: Groups  # merged for duplicates and replicates
    is_copy: RowMask
    strata: dict[str, str]  # by labelled sample
    exclusions: tuple[Exclusion, ...]  # what the readers dropped
    findings: tuple[str, ...]  # on swaps and copied rows, without sample ids

    def mark_seen(self, record: TrainingRecord) -> RowMask:
        return record.mark_training_samples(self.cohort.rows, self.groups, self.identifying_values)

    def check_losses(self, is_labelled: RowMask, has_values: RowMask) -> str | None:
        """Raise if labelled rows lack values by their outcome. Return the finding if accepted."""
        cohort = self.cohort
        samples = cohort.rows.samples
        losses = SampleLosses(
            outcome=cohort.outcome,
            labels={sample: cohort.labels[sample] for sample in compress(samples, is_labelled)},
            lost=list(compress(samples, is_labelled & ~has_values)),
            groups=dict(zip(samples, self.groups.tolist(), strict=True)),
        )
        finding = losses.include_untimed(self.exclusions, cohort.accept).find_bias()
        require_unbiased_loss(cohort.name, finding, cohort.accept)
        return finding


def load_cohort_input(
    dataset: DatasetArgument,
    schema: Schema,
    record: TrainingRecord,
    require_labels: bool = True,
    accept: Sequence[str] = (),
) -> CohortInput:
    """Read `dataset` for the model of `schema` and `record`, and identify its patients."""
    source = resolve_source(dataset, CATALOGUE)
    cohort = read_labelled_cohort(source, schema, require_labels)
    samples = cohort.rows.samples
    identifying = _read_identifying_values(source, cohort, schema, record)
    check_constant_views(*identifying, cohort.name, (*cohort.accept, *accept))
    strata = compute_strata(cohort.outcome, cohort.labels)
    for exclusion in cohort.exclusions:
        strata |= exclusion.strata
    table = SampleTable(
        schema=identifying.schema,
        samples=samples,
        values=identifying.values.copy() if cohort.blanked_views else identifying.values,
        labels=np.array([cohort.labels.get(sample, "") for sample in samples]),
        strata=np.array([strata.get(sample, "") for sample in samples]),
        groups=np.array([cohort.groups.get(sample) or sample for sample in samples]),
    )
    identities = resolve_identities(table, cohort.blanked_views)
    for exclusion in identities.exclusions:
        is_copied = np.isin(samples, exclusion.names)
        cohort.rows.values[is_copied, schema.slices[exclusion.view]] = np.nan
    exclusions = attach_strata([*cohort.exclusions, *identities.exclusions], strata)
    findings = format_identity_findings(identities.related)
    notes = [exclusion.format_with_examples() for exclusion in exclusions]
    for message in (*notes, *format_relation_notes(identities.related), *findings):
        log.warning(message)
    return CohortInput(
        cohort=cohort._replace(accept=(*cohort.accept, *accept)),
        identifying_values=identifying._replace(values=table.values),
        groups=identities.groups,
        is_copy=identities.is_copy,
        strata=strata,
        exclusions=exclusions,
        findings=tuple(findings),
    )


def _read_identifying_values(
    source: ResolvedSource, cohort: LabelledCohort, schema: Schema, record: TrainingRecord
) -> IdentifyingValues:
    """Read more features than the model's, where those are too few to identify a patient."""
    model_values = IdentifyingValues(schema, cohort.rows.values)
    if (wider_schema := record.build_identifying_schema(schema)) is None:
        return model_values
    try:
        with disable_reader_messages():
            rows = read_labelled_cohort(source, wider_schema, require_labels=False).rows
    except MocatError as error:
        log.warning("Patients are identified by the model's features only. %s", error.args[0])
        return model_values
    if rows.samples != cohort.rows.samples:
        return model_values
    return IdentifyingValues(wider_schema, rows.values)


@contextmanager
def disable_reader_messages() -> Iterator[None]:
    """Silence the readers, which would repeat their messages on a second pass."""
    logger = logging.getLogger("mocat_mlops")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
