"""Renaming and merging a view's features."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import SampleMatrix, merge_columns
from mocat_mlops.data.manifest.models import FeatureMap, ViewSpec
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.mapping_table import read_pairs
from mocat_mlops.data.tables.number_format import MISSING_TOKENS
from mocat_mlops.errors import MocatError, format_count, format_list

log = logging.getLogger(__name__)

# The new names of each feature, by its name in the file. An empty sequence drops the feature.
TargetNames = Mapping[str, Sequence[str]]


def read_feature_map(spec: FeatureMap) -> TargetNames:
    """Return the distinct names in `spec.to_column` for each name in `spec.from_column`."""
    columns = (spec.from_column, spec.to_column)
    layout = Layout(id_column=columns, encoding=spec.encoding, header=spec.header)
    targets = defaultdict[str, list[str]](list)
    try:
        for source_name, target_name in read_pairs(spec.file, layout):
            target_names = targets[source_name]
            if target_name not in (*MISSING_TOKENS, *target_names):
                target_names.append(target_name)
    except MocatError as error:
        raise type(error)(f"{spec.where}: {error}") from error
    return dict(targets)


def find_map_key(feature: str, map_keys: NameIndex) -> str | None:
    """Return the entry of `map_keys` that matches `feature`, or else its text before a "|".

    Salmon names a GENCODE transcript by its whole FASTA header: ENST...|ENSG...|...
    """
    return map_keys.find_name(feature) or map_keys.find_name(feature.partition("|")[0])


def apply_feature_map(view: View, spec: ViewSpec, targets: TargetNames) -> View:
    """Return `view` with its features renamed by `targets`, and those of one name merged."""
    feature_map = spec.feature_map
    assert feature_map is not None
    location = feature_map.where
    map_keys = NameIndex(targets)
    matched_keys = [find_map_key(name, map_keys) for name in view.features]
    if not any(matched_keys) and not (
        spec.absent_is_zero or NameIndex(_list_target_names(targets)).exact_names & {*view.features}
    ):
        raise MocatError(
            f"{location}: '{feature_map.from_column}' of {feature_map.file} has"
            f" {format_list(targets, 3)}, and none of the view's features"
            f" ({format_list(view.features, 3)}). Correct `from_column`."
        )
    columns_by_target = defaultdict[str, list[int]](list)
    dropped_count = 0
    for index, (name, key) in enumerate(zip(view.features, matched_keys, strict=True)):
        if key is not None:
            target_names = targets[key]
        else:
            target_names = [name] if feature_map.unlisted == "keep" else []
        if not target_names:
            dropped_count += 1
        for target_name in target_names:
            columns_by_target[target_name].append(index)
    levels = {}
    for target_name, columns in columns_by_target.items():
        for name in {view.features[index] for index in columns} & view.coding.levels.keys():
            if len(columns) > 1:
                raise MocatError(f"{location}: '{name}' holds categories, which cannot be merged.")
            levels[target_name] = view.coding.levels[name]
    limits.check_shape(feature_map.file, len(view.rows.samples), len(columns_by_target))
    values = _merge_mapped_columns(view.rows.values, columns_by_target, spec, targets)
    merged_count = sum(len(columns) > 1 for columns in columns_by_target.values())
    clauses = [f"{format_count(len(view.features), 'feature')} become {len(columns_by_target):,}"]
    if merged_count:
        clauses.append(f"the {feature_map.merge} of several gives {merged_count:,} (see `merge`)")
    if dropped_count:
        clauses.append(f"left out {dropped_count:,} with no '{feature_map.to_column}'")
    log.info("%s: %s.", feature_map.file, "; ".join(clauses))
    rows = SampleMatrix(view.rows.samples, values)
    coding = replace(view.coding, levels=levels)
    origin = f"{view.origin}; named by {feature_map.file.name}"
    return View(list(columns_by_target), rows, coding, origin)


def _list_target_names(targets: TargetNames) -> list[str]:
    """Return each target name, once for each source name that maps to it."""
    return [name for target_names in targets.values() for name in target_names]


def _merge_mapped_columns(
    values: NDArray[np.float32],
    columns_by_target: Mapping[str, list[int]],
    spec: ViewSpec,
    targets: TargetNames,
) -> NDArray[np.float32]:
    """Return a matrix of shape (samples, len(columns_by_target)), merged as `spec` states."""
    assert spec.feature_map is not None
    column_groups = list(columns_by_target.values())
    merge_method = spec.feature_map.merge
    if not spec.absent_is_zero:
        return merge_columns(values, column_groups, merge_method)
    sums = merge_columns(values, column_groups, "sum")
    if spec.presence:
        return sums.clip(max=1)
    # Features absent from the file count as 0. Otherwise a sample's mean would depend on which
    # features the file's other samples have.
    source_counts = Counter(_list_target_names(targets) if merge_method == "mean" else ())
    sums /= np.array([source_counts[name] or 1 for name in columns_by_target], np.float32)
    return sums
