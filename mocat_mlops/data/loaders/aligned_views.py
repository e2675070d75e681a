"""Reading of scoring input that has one file per view, joined in memory in a model's order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.categories import apply_recoding
from mocat_mlops.data.core.cohort import Cohort, View
from mocat_mlops.data.core.ledger import attribute_exclusions
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix, concatenate_blocks, join_by_sample
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.files.glob_patterns import extract_sample_id
from mocat_mlops.data.labels.reader import open_labels
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.loaders.aligned_table import (
    expand_to_schema,
    get_not_detected_policy,
    open_table,
    read_table,
)
from mocat_mlops.data.loaders.view_discovery import discover_directory_views, discover_file_views
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.readers.directory import find_manifest_path, open_manifest
from mocat_mlops.data.readers.format_hints import add_format_hints
from mocat_mlops.data.readers.genotypes.reader import read_genotypes
from mocat_mlops.data.readers.images import read_images
from mocat_mlops.data.readers.mogonet import is_mogonet, read_mogonet
from mocat_mlops.data.readers.stored_layout import FILE_NAMES_KEY, apply_stored_layout
from mocat_mlops.data.readers.view_format import ViewFormat, detect_view_format
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.data.tables.formats import Source
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.parquet_dataset import is_parquet_dataset
from mocat_mlops.errors import InputMismatchError, MocatError, format_list

log = logging.getLogger(__name__)

# Two gene lists whose lengths have this product are expected to share about ten genes by chance.
MIN_EXPECTED_OVERLAP_PRODUCT = 200_000


def read_unless_wide(source: Source, schema: Schema) -> SampleMatrix | None:
    """Read all of `source`, or return None if it is one wide table, which can be streamed."""
    if isinstance(source, Path) and find_manifest_path(source):
        return read_aligned_views(open_manifest(source), schema)
    if isinstance(source, Path) and source.is_dir() and not is_parquet_dataset(source):
        if is_mogonet(source):
            return align_cohort_rows(read_mogonet(source), schema)
        return read_aligned_views(discover_directory_views(source, schema), schema)
    views = discover_file_views(source, schema)
    if not views:
        return None
    rows = read_aligned_views(Manifest(name=str(source), views=views), schema)
    if pattern := schema.get_coding(next(iter(views))).layout.get(FILE_NAMES_KEY):
        path = Path(getattr(source, "title", str(source))).absolute()
        sample = extract_sample_id("/".join(path.parts[-1 - pattern.count("/") :]), pattern)
        return rows._replace(samples=[sample]) if sample and len(rows.samples) == 1 else rows
    return rows


def align_cohort_rows(cohort: Cohort, schema: Schema) -> SampleMatrix:
    """Return the values of `cohort` in the feature order of `schema`."""
    features = list_cohort_features(cohort, schema)
    coding = Coding({features[index]: levels for index, levels in cohort.schema.levels.items()})
    view = View(features, SampleMatrix(cohort.samples, cohort.values), coding)
    return _align_view(view, schema, cohort.name)


def list_cohort_features(cohort: Cohort, schema: Schema) -> list[str]:
    """Return the column names by which `cohort` is matched to `schema`."""
    if set(cohort.schema.views) & set(schema.views):
        return cohort.schema.columns
    # The MOGONET layout does not name its views, so features are matched without a view prefix.
    return [name for names in cohort.schema.views.values() for name in names]


def _align_view(view: View, schema: Schema, source: object, fill: float = np.nan) -> SampleMatrix:
    """Return `view` with the columns and category codes of `schema`, and `fill` where absent."""
    feature_by_column = schema.match_columns(dict(enumerate(view.features)), source)
    values = view.rows.values[:, list(feature_by_column)]
    if schema.levels:
        matches = feature_by_column.items()
        for column, (column_index, feature_index) in zip(values.T, matches, strict=True):
            if feature_index not in schema.levels:
                continue
            feature = view.features[column_index]
            encoder = CategoryEncoder(schema.levels[feature_index])
            level_names = view.coding.levels.get(feature)
            if level_names is None:
                raise MocatError(f"{source}: list '{feature}' under `categorical`.")
            apply_recoding(
                column, np.array(list(map(encoder.encode_category, level_names)), np.float32)
            )
            encoder.warn_of_unknown_categories(source, feature)
    return expand_to_schema(
        SampleMatrix(view.rows.samples, values), feature_by_column.values(), schema, fill
    )


def _align_sparse_view(view: View, schema: Schema, source: object) -> SampleMatrix:
    """Align `view` with 0 for absent features: an unlisted gene is mutated in no sample."""
    if any(feature in schema for feature in view.features):
        return _align_view(view, replace(schema, required_match_fraction=0), source, fill=0)
    (view_name,) = schema.views
    feature_count = len(schema.columns)
    message = (
        f"{source}: none of its features ({format_list(view.features, 3)}) is one of this model's"
        f" in '{view_name}' ({format_list(schema.views[view_name], 3)}), so all would be 0."
    )
    if (
        schema.required_match_fraction
        and len(view.features) * feature_count > MIN_EXPECTED_OVERLAP_PRODUCT
    ):
        hint = "If they have other names, give a `feature_map` in a manifest."
        raise InputMismatchError(f"{message} {hint}")
    if view.features:
        log.warning(message)
    return SampleMatrix(
        view.rows.samples, np.zeros((len(view.rows.samples), feature_count), np.float32)
    )


def read_aligned_views(manifest: Manifest, schema: Schema) -> SampleMatrix:
    """Read the views of `schema` from `manifest`, and outer-join them on their sample ids."""
    if manifest.cohorts:
        raise MocatError(
            f"{manifest.path} pools cohorts, whose scales and ids may differ. Score each of them by"
            f" itself: {format_list(map(str, manifest.cohorts), 3)}."
        )
    specs = _match_view_specs(manifest, schema)
    ids = SampleIdMapper(manifest)
    labelled_samples = []
    if label_spec := manifest.labels:
        table = open_labels(label_spec)
        labelled_samples = list(ids.map_label_ids(table.read_sample_ids(), label_spec).values())
        ids.set_expected_ids(labelled_samples)
    expected_ids = ids if labelled_samples else None
    matrices = {}
    for view, feature_count in zip(schema.views, schema.sizes, strict=True):
        matrix = SampleMatrix([], np.empty((0, feature_count), np.float32))
        if view in specs:
            with attribute_exclusions(view, ids.map_id):
                matrix = _read_view(specs[view], view, schema.select_views(view), expected_ids)
                matrix = ids.map_view_ids(matrix, view, specs[view])
        matrices[view] = matrix
    samples_by_view = {view: matrix.samples for view, matrix in matrices.items()}
    _warn_if_disjoint(samples_by_view)
    samples = list(dict.fromkeys(chain(labelled_samples, *samples_by_view.values())))
    return SampleMatrix(samples, join_by_sample(list(matrices.values()), samples))


def _match_view_specs(manifest: Manifest, schema: Schema) -> dict[str, ViewSpec]:
    """Return the manifest's spec for each of the model's views that it has."""
    manifest_names = NameIndex(manifest.views)
    name_by_view = {view: name for view in schema.views if (name := manifest_names.find_name(view))}
    if not name_by_view:
        raise MocatError(
            f"{manifest.path or manifest.name} has none of this model's views:"
            f" {format_list(schema.views)}. Name each file, or each view of a manifest, after its"
            " view; or choose another model from `mocat models list`. A directory of one table's"
            " Parquet parts needs a name that ends in .parquet."
        )
    if unused_names := sorted(set(manifest.views) - set(name_by_view.values())):
        log.info("Ignored, as not views of this model: %s.", format_list(unused_names))
    return {view: manifest.views[name] for view, name in name_by_view.items()}


def _read_view(
    spec: ViewSpec, view: str, schema: Schema, ids: SampleIdMapper | None
) -> SampleMatrix:
    spec = apply_stored_layout(spec, schema.get_coding(view).layout)
    if _is_wide_table(spec):
        # With `columns`, the manifest states that the file has other columns, such as the labels.
        blocks = read_table(spec.file, spec, schema, ids, log_unknown=not spec.columns)
        return concatenate_blocks(blocks, spec.file)
    unaligned_view = _read_unaligned_view(spec, view, schema, ids)
    if spec.absent_is_zero:
        return _align_sparse_view(unaligned_view, schema, spec.file)
    return _align_view(unaligned_view, schema, spec.file)


def read_feature_names(spec: ViewSpec, view: str, schema: Schema) -> Sequence[str]:
    """Return the feature names in one view's file. Of a wide table, only the header is read."""
    spec = apply_stored_layout(spec, schema.get_coding(view).layout)
    if _is_wide_table(spec):
        return read_header_names(spec.file, spec, schema)
    return _read_unaligned_view(spec, view, schema, None).features


def read_header_names(source: Source, layout: Layout, schema: Schema) -> list[str]:
    with add_format_hints(source, layout):
        return list(open_table(source, layout, schema).get_data_columns().values())


def _is_wide_table(spec: ViewSpec) -> bool:
    """Return whether the file can be streamed in the model's feature order."""
    return detect_view_format(spec) is ViewFormat.WIDE and not (spec.is_long or spec.feature_map)


def _read_unaligned_view(
    spec: ViewSpec, view: str, schema: Schema, ids: SampleIdMapper | None
) -> View:
    """Read anything but a wide table, with the features that the file has."""
    file = spec.file
    features = schema.views[view]
    coding = schema.get_coding(view)
    view_format = detect_view_format(spec)
    if spec.feature_map or view_format not in (ViewFormat.IMAGES, ViewFormat.GENOTYPES):
        spec = replace(
            spec,
            gene_sets=None,
            missing=(*spec.missing, *coding.missing),
            not_detected=spec.not_detected or get_not_detected_policy(coding),
        )
        return read_view(spec if spec.feature_map else replace(spec, columns=()), ids, schema)
    assert isinstance(file, Path)
    if view_format is ViewFormat.IMAGES and coding.shape:
        return View(features, read_images(file, spec.mask, coding, features).rows)
    if view_format is ViewFormat.GENOTYPES and coding.alleles:
        return read_genotypes(file, dict(zip(features, coding.alleles, strict=True)), spec.dosages)
    reference = "grid" if view_format is ViewFormat.IMAGES else "alleles"
    raise MocatError(
        f"{file}: the model's view '{view}' was trained on another kind of file, so it has no"
        f" {reference} to check this one by. Give it as a table."
    )


def _warn_if_disjoint(samples_by_view: Mapping[str, list[str]]) -> None:
    """Warn of a view that shares no id with the others, as each patient would be scored twice."""
    ids_by_view = {view: set(samples) for view, samples in samples_by_view.items() if samples}
    for view, ids in ids_by_view.items():
        other_ids = set().union(*(ids_by_view[name] for name in ids_by_view if name != view))
        if other_ids and ids.isdisjoint(other_ids):
            log.warning(
                "No sample of view '%s' (%s) is in another view (%s). If they are the same"
                " patients, match them with `id_length` or `sample_map` in a manifest.",
                view,
                format_list(sorted(ids), 2),
                format_list(sorted(other_ids), 2),
            )
