"""Rules for the features of a view in any format: no totals, no label, and no duplicate names."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix, merge_columns
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.totals import TOTAL_FEATURE
from mocat_mlops.errors import MocatError, format_list, format_suggestion

log = logging.getLogger(__name__)

# The label itself, or pandas' row index, which leaks the label when the rows are sorted by it.
LABEL_LEAK_NAME = re.compile(r"label|unnamed: \d+", re.IGNORECASE)


class RepeatedFeatureError(MocatError):
    """Several features have one name, and `repeated_features` does not say how to merge them."""


def find_listed_columns(features: Sequence[str], spec: ViewSpec) -> list[int]:
    """Return the indices of the `features` that `spec.columns` lists, in the file's order."""
    feature_names = NameIndex(features)
    if absent_names := [name for name in spec.columns if not feature_names.find_name(name)]:
        hint = format_suggestion(absent_names[0], features)
        if is_anndata_source(spec.file):
            hint += " For the columns of `obs`, add `metadata: true`."
        raise MocatError(f"{spec.file}: there is no feature '{absent_names[0]}'. {hint}")
    listed_names = set(map(feature_names.find_name, spec.columns))
    return [index for index, name in enumerate(features) if name in listed_names]


def apply_feature_rules(view: View, spec: ViewSpec, model: Schema | None) -> View:
    """Return `view` with the features that a wide table would give, each name once.

    These are `spec.columns` if it is set. Otherwise they are all features, except that training
    (`model` is None) drops totals. The values of `view` may be overwritten.
    """
    features = view.features
    columns_by_name = defaultdict[str, list[int]](list)
    indices = find_listed_columns(features, spec) if spec.columns else range(len(features))
    for index in indices:
        columns_by_name[features[index]].append(index)
    if not (spec.columns or model):
        for total_name in find_total_features(spec.file, columns_by_name):
            del columns_by_name[total_name]
        if leak := next(filter(LABEL_LEAK_NAME.fullmatch, columns_by_name), None):
            raise MocatError(f"{spec.file}: feature '{leak}' could leak the label. Remove it.")
    if "" in columns_by_name:
        raise MocatError(f"{spec.file}: a feature has no name. Name it or remove it.")
    duplicates = [name for name, columns in columns_by_name.items() if len(columns) > 1]
    if duplicates and spec.repeated_features == "refuse":
        raise RepeatedFeatureError(
            f"{spec.file}: duplicate feature {format_list(duplicates)}. Give each a unique name;"
            " or, in a manifest, write `repeated_features: mean` or `sum`."
        )
    values = view.rows.values
    column_groups = list(columns_by_name.values())
    if duplicates:
        values = merge_columns(values, column_groups, spec.repeated_features)
    elif len(column_groups) < len(features):
        keep_indices = np.array(column_groups, np.intp).ravel()
        for row in values:  # In place, as a copy would double the memory to drop a few totals.
            row[: len(keep_indices)] = row[keep_indices]
        values = values[:, : len(keep_indices)]
    coding = Coding(missing=spec.missing)
    return View(list(columns_by_name), SampleMatrix(view.rows.samples, values), coding, view.origin)


def find_total_features(source: object, features: Iterable[str]) -> list[str]:
    """Return the `features` that are totals or counts of unassigned reads, and log them."""
    totals = list(filter(TOTAL_FEATURE.fullmatch, features))
    if totals:
        log.info(
            "%s: left out, as totals or tallies of unassigned reads: %s. To keep one, rename it, or"
            " list it under `columns` in a manifest.",
            source,
            format_list(totals),
        )
    return totals
