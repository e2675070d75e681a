"""Discovery of a model's views in a file or directory that has no manifest."""

from dataclasses import replace
from pathlib import Path

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.files.glob_patterns import find_matching_files
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.readers.directory import find_structured_files, open_manifest
from mocat_mlops.data.readers.genotypes.reader import is_genotype_file
from mocat_mlops.data.readers.sample_files import get_file_stem
from mocat_mlops.data.readers.stored_layout import FILE_NAMES_KEY, matches_stored_layout
from mocat_mlops.data.tables import anndata
from mocat_mlops.data.tables.formats import Source
from mocat_mlops.errors import MocatError, format_list

MANIFEST_HINT = "See `mocat models show`, and give a directory or a manifest that names each view."


def discover_directory_views(directory: Path, schema: Schema) -> Manifest:
    """Return a manifest for a directory whose files are named after views, or after samples."""
    per_sample_specs: dict[str, ViewSpec] = {}
    for view in schema.views:
        layout = schema.get_coding(view).layout
        name_pattern = layout.get(FILE_NAMES_KEY)
        if not name_pattern:
            continue
        for pattern in (directory / view / name_pattern, directory / name_pattern):
            spec = ViewSpec(file=pattern)
            if find_matching_files(pattern) and matches_stored_layout(spec, layout):
                per_sample_specs.setdefault(view, spec)
    if len(per_sample_specs) == len(schema.views):
        return Manifest(name=directory.name, views=per_sample_specs)
    view_names = NameIndex(schema.views)
    non_table_specs: dict[str, ViewSpec] = {}
    for name, file in find_structured_files(directory).items():
        if file.suffix.lower() == ".h5mu":
            non_table_specs |= _discover_anndata_views(file, schema)
        elif name in view_names:
            non_table_specs[name] = ViewSpec(file=file)
    per_sample_files = {
        file
        for spec in per_sample_specs.values()
        for _, file in find_matching_files(Path(str(spec.file)))
    }
    non_table_files = {spec.file for spec in non_table_specs.values()}
    manifest = open_manifest(directory, excluded_paths=per_sample_files | non_table_files)
    return replace(manifest, views={**non_table_specs, **manifest.views, **per_sample_specs})


def discover_file_views(source: Source, schema: Schema) -> dict[str, ViewSpec]:
    """Return the spec of each view in `source`. The result is empty for a wide table."""
    if anndata.is_anndata_source(source):
        return _discover_anndata_views(source, schema)
    spec = ViewSpec(file=source)
    if isinstance(source, Path) and is_genotype_file(source):
        views = [view for view in schema.views if schema.get_coding(view).alleles]
        if len(views) != 1:
            count = len(views) or "no"
            raise MocatError(
                f"{source}: this model has {count} views of genotypes. {MANIFEST_HINT}"
            )
    else:
        views = [
            view
            for view in schema.views
            if matches_stored_layout(spec, schema.get_coding(view).layout)
        ]
        views = _match_file_name(source, views) or views
        if len(views) > 1:
            names = format_list(views)
            raise MocatError(f"{source}: it could be any of the views {names}. {MANIFEST_HINT}")
    return dict.fromkeys(views, spec)


def _match_file_name(source: Source, views: list[str]) -> list[str]:
    """Return a list of the one view that the file is named after, or an empty list."""
    name = NameIndex(views).find_name(get_file_stem(source)) if isinstance(source, Path) else None
    return [name] if name else []


def _discover_anndata_views(source: Source, schema: Schema) -> dict[str, ViewSpec]:
    """Match modalities by name, AnnData's matrix by its features, and covariates in `obs`."""
    spec = ViewSpec(file=source)
    with anndata.open_anndata(source) as container:
        modality_names = NameIndex(anndata.get_modalities(container))
        obs_names = NameIndex(map(str, anndata.build_obs_table(container)))
        feature_names = list(map(str, container.var_names))
    specs = {}
    for view, features in schema.views.items():
        if view in modality_names:
            continue
        if 2 * sum(feature in obs_names for feature in features) > len(features):
            specs[view] = replace(spec, metadata=True)
    assay_views = [view for view in schema.views if view not in specs]
    if modality_names.exact_names:
        modality_specs = {}
        for view in assay_views:
            training_modality = schema.get_coding(view).layout.get("modality", view)
            if modality := modality_names.find_name(view) or modality_names.find_name(
                training_modality
            ):
                modality_specs[view] = replace(spec, modality=modality)
        if not modality_specs:
            raise MocatError(
                f"{source}: its modalities ({format_list(sorted(modality_names.exact_names))}) are"
                f" none of this model's views ({format_list(schema.views)}). Give each view's"
                " `modality` in a manifest."
            )
        return specs | modality_specs
    matrix_views = _match_file_name(source, assay_views) or assay_views
    if len(matrix_views) > 1:
        fractions = {
            view: _compute_matched_fraction(feature_names, schema.select_views(view))
            for view in matrix_views
        }
        matrix_views = [view for view in matrix_views if fractions[view] >= 0.5]
        if not matrix_views:
            matrix_views = [max(fractions, key=fractions.__getitem__)]
        if len(matrix_views) > 1:  # `match` raises if a feature name fits several views.
            schema.select_views(*matrix_views).match_columns(dict(enumerate(feature_names)), source)
    return specs | dict.fromkeys(matrix_views, spec)


def _compute_matched_fraction(feature_names: list[str], schema: Schema) -> float:
    return sum(name in schema for name in feature_names) / len(schema.columns)
