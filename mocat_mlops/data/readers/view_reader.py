"""Reading one view from a file of any supported format."""

from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex, find_duplicate_names
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.dropped_features import drop_features
from mocat_mlops.data.readers.feature_map import apply_feature_map, read_feature_map
from mocat_mlops.data.readers.feature_rules import apply_feature_rules, find_listed_columns
from mocat_mlops.data.readers.format_hints import add_format_hints
from mocat_mlops.data.readers.gene_sets import find_gene_set_features
from mocat_mlops.data.readers.genotypes.reader import read_genotypes
from mocat_mlops.data.readers.images import read_images
from mocat_mlops.data.readers.long import read_long_table
from mocat_mlops.data.readers.mutations.feature_identifiers import check_feature_identifiers
from mocat_mlops.data.readers.mutations.gene_panels import mask_unsequenced_genes, read_gene_panels
from mocat_mlops.data.readers.row_rule_inference import add_inferred_rules
from mocat_mlops.data.readers.stored_layout import extract_stored_layout
from mocat_mlops.data.readers.view_format import ViewFormat, detect_view_format
from mocat_mlops.data.readers.wide import read_wide_table
from mocat_mlops.data.tables.anndata import AnnDataMatrix, open_anndata
from mocat_mlops.errors import MocatError, format_suggestion

FORMATS_BY_KEY = {
    "columns": [ViewFormat.WIDE, ViewFormat.LONG, ViewFormat.ANNDATA],
    "feature_map": [ViewFormat.WIDE, ViewFormat.LONG, ViewFormat.ANNDATA],
    "keep_rows": [ViewFormat.WIDE, ViewFormat.LONG],
    "drop_rows": [ViewFormat.WIDE, ViewFormat.LONG],
    "categorical": [ViewFormat.WIDE],
    "sample_columns": [ViewFormat.WIDE],
    "header_row": [ViewFormat.WIDE],
    "modality": [ViewFormat.ANNDATA],
    "layer": [ViewFormat.ANNDATA],
    "feature_column": [ViewFormat.LONG, ViewFormat.ANNDATA],
    "value_column": [ViewFormat.LONG],
    "dosages": [ViewFormat.GENOTYPES],
    "mask": [ViewFormat.IMAGES],
}


def read_view(
    spec: ViewSpec, samples: Container[str] | None = None, model: Schema | None = None
) -> View:
    """Read the view that `spec` describes, and apply its keys for rows and features.

    `samples` are the expected sample ids, which determine the orientation of a table. When
    scoring, `model` has the required features. It is None when training.
    """
    file = spec.file
    view_format = detect_view_format(spec)
    for key, formats in FORMATS_BY_KEY.items():
        if view_format not in formats and getattr(spec, key) not in (None, "", (), {}):
            raise MocatError(
                f"{file}: `{key}` is for {' and '.join(formats)}, not {view_format}. Remove it."
            )
    if not model:
        spec = add_inferred_rules(spec)
    targets = read_feature_map(spec.feature_map) if spec.feature_map else None
    if view_format is ViewFormat.LONG:
        view = apply_feature_rules(read_long_table(spec, samples), spec, model)
    elif view_format is ViewFormat.ANNDATA:
        view = apply_feature_rules(_read_anndata(spec, samples, model), spec, model)
    elif view_format is ViewFormat.WIDE:
        with add_format_hints(file, spec):
            expected_features = NameIndex(targets) if targets and model else None
            view = read_wide_table(spec, samples, expected_features)
    else:
        assert isinstance(file, Path)
        if view_format is ViewFormat.IMAGES:
            view = read_images(file, spec.mask)
        else:
            view = read_genotypes(file, None, spec.dosages)
    view = view._replace(coding=replace(view.coding, layout=extract_stored_layout(spec)))
    if targets is not None:
        view = apply_feature_map(view, spec, targets)
    if not model:
        view = drop_features(_add_units(view, spec), spec)
    if model and spec.absent_is_zero:
        check_feature_identifiers(view, model, file)
    if spec.gene_panels:
        panels = read_gene_panels(spec.gene_panels, spec.encoding)
        view = mask_unsequenced_genes(view, panels, model)
    if not (view.features or model):
        raise MocatError(f"{file}: there are ids but no features.")
    if not spec.gene_sets:
        return view
    indices = np.array(find_gene_set_features(view.features, spec.gene_sets))
    schema = Schema({"": view.features}, {"": view.coding}).select_features(indices)
    origin = f"{view.origin}; gene sets keep {len(indices):,} of {len(view.features):,} features"
    rows = SampleMatrix(view.rows.samples, view.rows.values[:, indices])
    return View(schema.views[""], rows, schema.get_coding(""), origin)


def _add_units(view: View, spec: ViewSpec) -> View:
    """Return `view` with the units that `spec.unit` declares."""
    if isinstance(spec.unit, str):
        return view._replace(coding=replace(view.coding, unit=spec.unit))
    feature_names = NameIndex(view.features)
    unit_by_feature = {}
    for name, unit in spec.unit.items():
        if (feature := feature_names.find_name(name)) is None:
            hint = format_suggestion(name, view.features)
            raise MocatError(f"{spec.file}: `unit`: there is no feature '{name}'. {hint}")
        unit_by_feature[feature] = unit
    return view._replace(coding=replace(view.coding, unit=unit_by_feature))


def _read_anndata(spec: ViewSpec, samples: Container[str] | None, model: Schema | None) -> View:
    """Read a view from an AnnData or MuData object, densifying only the required features."""
    with open_anndata(spec.file) as container:
        assay = AnnDataMatrix(container, spec.file, spec.modality, spec.layer, spec.feature_column)
        names = assay.features
        columns: Sequence[int] = range(len(names))
        if spec.columns:
            columns = find_listed_columns(names, spec)
        elif model and not spec.feature_map:
            # If no feature matches, read the first three, as examples for the error message.
            columns = [index for index in columns if names[index] in model] or columns[:3]
        elif spec.gene_sets and not spec.feature_map:
            columns = find_gene_set_features(names, spec.gene_sets)
        max_features = None if model or spec.feature_map else spec.preprocessing.max_features
        ids, features, values = assay.read_columns(columns, samples, max_features)
    if not all(ids) or find_duplicate_names(ids):
        problem = (
            f"duplicate sample id '{find_duplicate_names(ids)[0]}'"
            if all(ids)
            else "a sample has no id"
        )
        raise MocatError(f"{spec.file}: {problem}. Give each a unique id in `obs_names`.")
    values = spec.notation.mask_sentinels(values)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise MocatError(f"{spec.file}: '{features[column]}' is infinite for sample '{ids[row]}'.")
    origin_parts = [Path(str(spec.file)).name, spec.modality, f"layer {spec.layer or 'X'}"]
    return View(features, SampleMatrix(ids, values), origin=", ".join(filter(None, origin_parts)))
