"""Restricting a cohort to the features that a second cohort has too, for `--shared-with`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mocat_mlops.data.catalogue import CATALOGUE
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.core.value_scale import choose_transform
from mocat_mlops.data.loaders.aligned_views import (
    list_cohort_features,
    read_feature_names,
    read_header_names,
)
from mocat_mlops.data.loaders.cohort_loader import load_assembled_cohort
from mocat_mlops.data.loaders.source import (
    CatalogueSource,
    DirectorySource,
    ManifestSource,
    MogonetSource,
    ResolvedSource,
    TableSource,
    list_pooled_cohorts,
    resolve_source,
)
from mocat_mlops.data.loaders.view_discovery import discover_directory_views, discover_file_views
from mocat_mlops.data.manifest.models import Manifest
from mocat_mlops.data.tables.table import DEFAULT_LAYOUT
from mocat_mlops.errors import MocatError, PathNotFoundError, format_list

log = logging.getLogger(__name__)

FEATURE_MAP_HINT = "If its features have other names, give a `feature_map` in one of the manifests."


def restrict_to_shared_features(cohort: Cohort, other: str | Path | Manifest | None) -> Cohort:
    """Return `cohort` with only the features of `other`, which is any input of scoring."""
    if not other:
        return cohort
    name = other.name if isinstance(other, Manifest) else str(other)
    try:
        source = resolve_source(other, CATALOGUE)
    except PathNotFoundError as error:
        raise PathNotFoundError(
            f"--shared-with: there is no cohort, directory or file '{other}'."
        ) from error
    shared_columns = set(_find_shared_columns(source, cohort.schema))
    if not shared_columns:
        examples = format_list(cohort.schema.columns, 3)
        raise MocatError(
            f"{name} has none of the features of {cohort.name}, such as {examples}. Its views must"
            f" have the same names. {FEATURE_MAP_HINT}"
        )
    column_indices = np.flatnonzero([column in shared_columns for column in cohort.schema.columns])
    restricted = _set_relative_transforms(cohort).select_features(column_indices)

    all_features = cohort.schema.views
    shared_features = restricted.schema.views
    counts = [
        f"{view} {len(features):,} of {len(all_features[view]):,}"
        for view, features in shared_features.items()
    ]
    log.info("Features that %s has too: %s.", name, ", ".join(counts))
    if absent_views := [view for view in all_features if view not in shared_features]:
        log.warning(
            "Views left out, as %s lacks them: %s. %s",
            name,
            format_list(absent_views),
            FEATURE_MAP_HINT,
        )
    exclusions = list(restricted.exclusions)
    for view, features in all_features.items():
        unshared = tuple(
            feature for feature in features if f"{view}:{feature}" not in shared_columns
        )
        if unshared:
            exclusions.append(
                Exclusion("feature", "as the other cohort lacks them", unshared, view)
            )
    return replace(restricted, shared_with=name, exclusions=tuple(exclusions))


def _find_shared_columns(source: ResolvedSource, schema: Schema) -> list[str]:
    """Return the columns of `schema` that `source` has."""
    if members := list_pooled_cohorts(source):
        column_sets = (
            set(_find_shared_columns(ManifestSource(member), schema)) for member in members.values()
        )
        return list(set.intersection(*column_sets))
    match source:
        case CatalogueSource() | MogonetSource():
            cohort = load_assembled_cohort(source)
            return _match_columns(list_cohort_features(cohort, schema), schema, cohort.name)
        case TableSource(table):
            if not (views := discover_file_views(table, schema)):
                return _match_columns(
                    read_header_names(table, DEFAULT_LAYOUT, schema), schema, table
                )
        case DirectorySource(directory):
            views = dict(discover_directory_views(directory, schema).views)
        case ManifestSource(manifest):
            views = dict(manifest.views)
    columns = []
    for view in schema.views:
        if name := NameIndex(views).find_name(view):
            view_schema = replace(schema.select_views(view), required_match_fraction=0)
            features = read_feature_names(views[name], view, view_schema)
            columns += _match_columns(features, view_schema, views[name].file)
    return columns


def _match_columns(features: Sequence[str], schema: Schema, source: object) -> list[str]:
    indices = schema.match_names(dict(enumerate(features)), source)
    return [schema.columns[index] for index in indices]


def _set_relative_transforms(cohort: Cohort) -> Cohort:
    """Fix the transform of proportions and counts, which a feature subset would not reveal."""
    # This imports torch, which would delay the errors and raise the peak memory of loading.
    from mocat_mlops.preprocessing.transforms import RELATIVE_TRANSFORMS

    preprocessing = dict(cohort.preprocessing)
    for view, column_slice in cohort.schema.slices.items():
        settings = cohort.get_settings(view)
        has_levels = bool(cohort.schema.get_coding(view).levels)
        transform = choose_transform(settings, cohort.values[:, column_slice], has_levels)
        if transform in RELATIVE_TRANSFORMS:
            preprocessing[view] = replace(settings, transform=transform)
    return replace(cohort, preprocessing=preprocessing)
