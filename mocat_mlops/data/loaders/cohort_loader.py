"""Loading a training cohort from a catalogue name, a directory or a manifest."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mocat_mlops.data.assembly import assemble_cohort
from mocat_mlops.data.catalogue import (
    CATALOGUE,
    load,
)
from mocat_mlops.data.core.cohort import Cohort, View
from mocat_mlops.data.core.ledger import attribute_exclusions, collect_exclusions, merge_exclusions
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.labels.reader import check_labels, read_labels
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.loaders.source import (
    CatalogueSource,
    DatasetArgument,
    DirectorySource,
    ManifestSource,
    MogonetSource,
    TableSource,
    resolve_source,
)
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.pooling.assembly import pool_cohorts
from mocat_mlops.data.quality.accounting import check_sample_losses
from mocat_mlops.data.readers.directory import open_manifest, open_pooled_manifests
from mocat_mlops.data.readers.mogonet import read_mogonet
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.data.tables.detection_limit import REFUSE
from mocat_mlops.errors import MocatError
from mocat_mlops.settings.preprocessing import PreprocessingSettings


def read_cohort(manifest: Manifest) -> Cohort:
    """Read the labels and views that `manifest` lists, and assemble them into a cohort."""
    if manifest.cohorts:
        return _read_pooled_cohorts(manifest)
    ids = SampleIdMapper(manifest)
    with collect_exclusions() as exclusions:
        labels = read_labels(manifest, ids)
        check_labels(labels, manifest)
        ids.set_expected_ids(labels.labels)
        views = {}
        for name in manifest.views:
            with attribute_exclusions(name, ids.map_id):
                views[name] = _read_view(manifest, name, ids)
    blanked_views = [name for name, spec in manifest.views.items() if spec.copied_rows == "missing"]
    cohort = assemble_cohort(
        manifest.name,
        views,
        *labels,
        reader_exclusions=merge_exclusions(exclusions),
        blanked_views=blanked_views,
    )
    return replace(
        cohort,
        accept=tuple(manifest.accept),
        preprocessing={
            name: _resolve_settings(manifest.views[name], views[name]) for name in views
        },
        outcome=cohort.outcome.with_positive_class(
            manifest.labels.positive if manifest.labels else None
        ),
    )


def _read_pooled_cohorts(manifest: Manifest) -> Cohort:
    cohorts = []
    for member in open_pooled_manifests(manifest).values():
        cohort = read_cohort(member)
        # In the pool, the other cohorts' samples would hide a biased loss in this one.
        check_sample_losses(cohort)
        cohorts.append(cohort)
    return pool_cohorts(manifest.name, cohorts)


def _resolve_settings(spec: ViewSpec, view: View) -> PreprocessingSettings:
    """Return the view's settings, with no automatic transform for genotypes.

    From their values alone, imputed dosages could be mistaken for a skewed assay.
    """
    is_dosages = view.coding.alleles and spec.preprocessing.transform == "auto"
    return replace(spec.preprocessing, transform="none") if is_dosages else spec.preprocessing


def _read_view(manifest: Manifest, name: str, ids: SampleIdMapper) -> View:
    spec = manifest.views[name]
    labels = manifest.labels
    assert labels is not None
    if spec.preprocessing.role == "clinical" or name.lower() == "clinical":
        spec = replace(spec, not_detected=spec.not_detected or REFUSE)
    try:
        view = read_view(spec, ids)
    except MocatError as error:
        if manifest.path:
            raise type(error)(f"{manifest.path}: views.{name}: {error}") from error
        if isinstance(spec.file, Path):
            hint = (
                "Every table in the directory is read as a view; move this one out if it is not"
                " one."
            )
            raise type(error)(f"{error} {hint}") from error
        raise
    is_labels_file = isinstance(spec.file, Path) and spec.file == labels.file
    # In another file, a gene may share its name with the predicted protein, but no feature may
    # share one with a survival column.
    outcome_columns = labels.outcome_columns if is_labels_file else labels.survival_columns
    matches = map(NameIndex(view.features).find_name, outcome_columns)
    if leaked_feature := next(filter(None, matches), None):
        raise MocatError(
            f"{manifest.path or manifest.name}: views.{name}: '{leaked_feature}' is the label, so"
            " it cannot be a feature. List the covariates under `columns` and `categorical`."
        )
    return view._replace(rows=ids.map_view_ids(view.rows, name, spec))


def open_cohort(
    dataset: DatasetArgument, excluded_path: Path | None = None, accept: Sequence[str] = ()
) -> Cohort:
    """Read a cohort for training. `accept` is added to the manifest's accepted findings."""
    source = resolve_source(dataset, CATALOGUE)
    if isinstance(source, CatalogueSource | MogonetSource):
        return replace(load_assembled_cohort(source), accept=tuple(accept))
    manifest = require_manifest(source, excluded_path)
    return read_cohort(replace(manifest, accept=(*manifest.accept, *accept)))


def load_assembled_cohort(source: CatalogueSource | MogonetSource) -> Cohort:
    """Load a source that has a fixed layout, and therefore no manifest."""
    if isinstance(source, CatalogueSource):
        return load(source.name)
    return read_mogonet(source.directory)


def require_manifest(
    source: ManifestSource | DirectorySource | TableSource, excluded_path: Path | None = None
) -> Manifest:
    """Return the manifest of a source that must have labels and views."""
    if isinstance(source, TableSource):
        raise MocatError(
            f"{source.table} is a single file. Give a cohort.yaml, or a directory that holds"
            " labels.csv and a table per view."
        )
    if isinstance(source, ManifestSource):
        manifest = source.manifest
        path = manifest.path
    else:
        manifest = open_manifest(source.directory, excluded_path)
        path = source.directory
        if not manifest.labels:
            raise MocatError(
                f"{path} has no labels.csv (sample,label) and no cohort.yaml. To use its files as"
                f" they are, draft a manifest: mocat data init {shlex.quote(str(path))}"
            )
    if not (manifest.views or manifest.cohorts):
        raise MocatError(f"{path} has no views. Add a table per assay, such as rna.csv.")
    return manifest
