"""Streaming of one table, in batches of rows with a model's feature order."""

import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.lineages import mark_ancestors
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.core.undetected_features import (
    has_foreign_identifiers,
    mark_reclassified_taxa,
)
from mocat_mlops.data.readers.format_hints import add_format_hints
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.data.tables.detection_limit import REFUSE
from mocat_mlops.data.tables.formats import Source
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.number_format import NumberFormat
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import format_count, format_list

log = logging.getLogger(__name__)


def open_table(
    source: Source, layout: Layout, schema: Schema, samples: Container[str] | None = None
) -> Table:
    """Open `source` in the orientation that `schema` and `samples` indicate."""
    # The model's textual missing codes apply to any file, but a numeric code only to its view.
    missing_words = [
        word
        for view in schema.views
        for word in NumberFormat(tuple(schema.get_coding(view).missing)).non_numeric_missing_tokens
    ]
    expected = ExpectedNames(
        samples, schema, min_feature_count=max(min(min(schema.sizes) // 2, 10), 1)
    )
    layout = replace(layout, missing=(*layout.missing, *missing_words))
    return Table(source, layout, expected, keep_text=bool(schema.levels))


def read_table(
    source: Source,
    layout: Layout,
    schema: Schema,
    samples: Container[str] | None = None,
    log_unknown: bool = True,
) -> Iterator[SampleMatrix]:
    """Yield batches of the rows of `source`, with the columns of `schema`."""
    notations = {
        view: NumberFormat(tuple(schema.get_coding(view).missing)) for view in schema.views
    }
    sparse_views = [
        view for view in schema.views if _is_detected_only(schema.get_coding(view), layout)
    ]
    with add_format_hints(source, layout):
        table = open_table(source, layout, schema, samples)
        columns = table.get_data_columns()
        feature_by_column = schema.match_columns(columns, table.source, sparse_views, log_unknown)
    if not (
        table.is_transposed or layout.id_columns or table.id_columns[0].lower() in ("", "sample")
    ):
        log.info("%s: the ids are from column '%s'.", table.source, table.id_columns[0])
    encoders = {
        column_index: CategoryEncoder(schema.levels[feature_index])
        for column_index, feature_index in (feature_by_column.items() if schema.levels else ())
        if feature_index in schema.levels
    }
    policy_by_feature = []
    for view, features in schema.views.items():
        policy_by_feature += [get_not_detected_policy(schema.get_coding(view))] * len(features)
    unmatched_names = {
        view: schema.list_unmatched_names(view, columns, feature_by_column) for view in sparse_views
    }
    feature_indices = feature_by_column.values()
    absent_values = _get_absent_values(schema, feature_indices, unmatched_names, table.source)
    for batch in table.iter_matrices(
        list(feature_by_column), encoders, lambda index: policy_by_feature[feature_by_column[index]]
    ):
        batch_samples, values = expand_to_schema(batch, feature_indices, schema, absent_values)
        for notation, view_slice in zip(notations.values(), schema.slices.values(), strict=True):
            if notation.custom_missing_tokens:
                view_indices = range(view_slice.start, view_slice.stop)
                numeric_indices = [index for index in view_indices if index not in schema.levels]
                values = np.require(values, requirements="W")
                values[:, numeric_indices] = notation.mask_sentinels(values[:, numeric_indices])
        yield SampleMatrix(batch_samples, values)


def _is_detected_only(coding: Coding, layout: Layout) -> bool:
    """Return whether a file with `layout` is the assay's own, and lists only detected features."""
    is_assay_file = bool(layout.sample_columns) or "sample_columns" not in coding.layout
    return coding.omits_undetected and is_assay_file


def _get_absent_values(
    schema: Schema,
    matched_indices: Iterable[int],
    unmatched_names_by_view: Mapping[str, list[str]],
    source: object,
) -> NDArray[np.float32]:
    """Return the value of each feature if the file does not list it: NaN, or 0 for undetected.

    `unmatched_names_by_view` has the views for which the file lists only detected features.
    """
    absent_values = np.full(len(schema.columns), np.nan, np.float32)
    if not unmatched_names_by_view:
        return absent_values
    is_matched = np.zeros(len(schema.columns), bool)
    is_matched[list(matched_indices)] = True
    for view, unmatched_names in unmatched_names_by_view.items():
        names = schema.views[view]
        column_slice = schema.slices[view]
        view_mask = is_matched[column_slice]
        if view_mask.all() or not view_mask.any():
            continue
        if has_foreign_identifiers(names, int(view_mask.sum()), unmatched_names):
            log.warning(
                "%s: it has identifiers of another type than those of '%s' (%s), so the features"
                " that it does not list are missing, not undetected.",
                source,
                view,
                format_list(unmatched_names, 3),
            )
            continue
        undetected_mask = ~view_mask & ~mark_ancestors(names, compress(names, view_mask))
        undetected_mask &= ~mark_reclassified_taxa(names, unmatched_names)
        absent_values[column_slice][undetected_mask] = 0
        if absent_names := list(compress(names, undetected_mask)):
            log.info(
                "%s: not listed, so read as not detected: %s of '%s' (%s).",
                source,
                format_count(len(absent_names), "feature"),
                view,
                format_list(absent_names, 3),
            )
    return absent_values


def get_not_detected_policy(coding: Coding) -> str:
    """Return the view's stored `not_detected` setting, or the default for its kind of values."""
    default = REFUSE if coding.levels or coding.alleles else ""
    return str(coding.layout.get("not_detected", default))


def expand_to_schema(
    matrix: SampleMatrix,
    feature_indices: Iterable[int],
    schema: Schema,
    fill: float | NDArray[np.float32] = np.nan,
) -> SampleMatrix:
    """Return `matrix` with its columns at the ascending `feature_indices`, and `fill` elsewhere."""
    if matrix.values.shape[1] == len(schema.columns):
        return matrix
    values = np.full((len(matrix.samples), len(schema.columns)), fill, np.float32)
    values[:, list(feature_indices)] = matrix.values
    return SampleMatrix(matrix.samples, values)
