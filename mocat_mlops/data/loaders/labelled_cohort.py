"""Reading of any dataset in a model's feature order, with its labels if it has any."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.data.catalogue import CATALOGUE
from mocat_mlops.data.core.cohort import DEFAULT_OUTCOME, Cohort
from mocat_mlops.data.core.label_conversion import convert_labels, get_outcome_key
from mocat_mlops.data.core.ledger import Exclusion, collect_exclusions, merge_exclusions
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix, concatenate_blocks
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.labels.reader import read_labels
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.loaders.aligned_views import align_cohort_rows, read_aligned_views
from mocat_mlops.data.loaders.cohort_loader import (
    load_assembled_cohort,
    read_cohort,
    require_manifest,
)
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.loaders.source import (
    CatalogueSource,
    DatasetArgument,
    DirectorySource,
    ManifestSource,
    MogonetSource,
    ResolvedSource,
    TableSource,
    resolve_source,
)
from mocat_mlops.data.loaders.view_discovery import discover_directory_views
from mocat_mlops.data.manifest.models import Manifest
from mocat_mlops.data.readers.directory import has_labels_file
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Outcome


class LabelledCohort(NamedTuple):
    """A cohort in a model's feature order. `labels` and `groups` are keyed by sample."""

    name: str
    rows: SampleMatrix
    labels: Mapping[str, str] = {}  # the label is empty for an unlabelled sample
    groups: Mapping[str, str] = {}
    outcome: Outcome = DEFAULT_OUTCOME  # the cohort's outcome, which may differ from the model's
    excluded: Sequence[str] = ()  # the samples whose label is of no class that the manifest keeps
    subgroups: Mapping[str, Mapping[str, str]] = {}  # such as "site", by sample
    accept: tuple[str, ...] = ()  # the findings that the manifest accepts
    exclusions: tuple[Exclusion, ...] = ()  # what the readers dropped
    blanked_views: tuple[str, ...] = ()  # the model's views with `copied_rows: missing`

    def convert_labels(self, model_outcome: Outcome) -> list[str]:
        """Return each row's label, converted to the label columns of `model_outcome`."""
        cohort_keys = {get_outcome_key(component.outcome) for component in self.outcome.components}
        model_keys = {get_outcome_key(component.outcome) for component in model_outcome.components}
        if cohort_keys.isdisjoint(model_keys):
            raise MocatError(
                f"{self.name} has no such outcome as the model's {model_outcome}: it has"
                f" {', '.join(self.outcome.label_columns)}. Under `labels` in a manifest, name"
                " classes as `column`, numbers as `numeric` by the model's names for them, and"
                " survival as `time` and `event`."
            )
        labels = (self.labels.get(sample, "") for sample in self.rows.samples)
        return convert_labels(labels, self.outcome, model_outcome)


def read_labelled_cohort(
    dataset: DatasetArgument | ResolvedSource, schema: Schema, require_labels: bool = True
) -> LabelledCohort:
    """Read `dataset`. Without `require_labels`, it may be anything that can be scored."""
    source = resolve_source(dataset, CATALOGUE)
    with collect_exclusions() as exclusions:
        match source:
            case CatalogueSource() | MogonetSource():
                cohort = _align_cohort(load_assembled_cohort(source), schema)
            case ManifestSource(manifest) if manifest.cohorts:
                cohort = _align_cohort(read_cohort(manifest), schema)._replace(
                    accept=manifest.accept
                )
            case TableSource(table) if not require_labels:
                name = table.name if isinstance(table, Path) else str(table)
                cohort = LabelledCohort(name, concatenate_blocks(read_rows(table, schema), table))
            case DirectorySource(directory) if not (require_labels or has_labels_file(directory)):
                manifest = discover_directory_views(directory, schema)
                cohort = _read_manifest(replace(manifest, name=directory.resolve().name), schema)
            case ManifestSource(manifest) if not (require_labels or manifest.labels):
                cohort = _read_manifest(manifest, schema)
            case _:
                cohort = _read_labelled_manifest(require_manifest(source), schema)
    return cohort._replace(exclusions=(*cohort.exclusions, *merge_exclusions(exclusions)))


def _align_cohort(cohort: Cohort, schema: Schema) -> LabelledCohort:
    labels, groups, *subgroups = (
        dict(zip(cohort.samples, column.tolist(), strict=True))
        for column in (cohort.labels, cohort.groups, *cohort.subgroups.values())
    )
    return LabelledCohort(
        name=cohort.name,
        rows=align_cohort_rows(cohort, schema),
        labels=labels,
        groups=groups,
        outcome=cohort.outcome,
        subgroups=dict(zip(cohort.subgroups, subgroups, strict=True)),
        exclusions=cohort.exclusions,
    )


def _read_manifest(manifest: Manifest, schema: Schema) -> LabelledCohort:
    blanked = NameIndex(
        name for name, spec in manifest.views.items() if spec.copied_rows == "missing"
    )
    return LabelledCohort(
        name=manifest.name,
        rows=read_aligned_views(manifest, schema),
        accept=manifest.accept,
        blanked_views=tuple(view for view in schema.views if view in blanked),
    )


def _read_labelled_manifest(manifest: Manifest, schema: Schema) -> LabelledCohort:
    labels = read_labels(manifest, SampleIdMapper(manifest))
    return _read_manifest(manifest, schema)._replace(
        labels=labels.labels,
        groups=labels.groups or {},
        outcome=labels.outcome,
        excluded=labels.excluded,
        subgroups=labels.subgroups,
    )
