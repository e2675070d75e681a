"""Description of how each cohort of a pool differs from the others."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.platforms import compare_platforms, count_patients_by_site
from mocat_mlops.data.core.pooled_cohorts import PooledCohort, PooledView
from mocat_mlops.data.core.value_scale import subsample_columns
from mocat_mlops.data.pooling.features import MatchedView
from mocat_mlops.data.pooling.labels import LabelConverter
from mocat_mlops.data.pooling.units import iter_level_differences
from mocat_mlops.outcomes.base import round_significant


def describe_cohorts(
    pool: Cohort, cohorts: Sequence[Cohort], views: Sequence[MatchedView], converter: LabelConverter
) -> tuple[PooledCohort, ...]:
    """Return a description of each of `cohorts`, from which `pool` was assembled."""
    assays = {
        view.name: _describe_assay(pool, view)
        for view in views
        if view.name in pool.schema.views and not view.is_clinical
    }
    shared_counts = _count_shared_patients(pool)
    descriptions = []
    for name in (cohort.name for cohort in cohorts):
        member_views = [view for view in views if name in view.copies]
        absent_features = {view.name: view.list_absent_features(name) for view in member_views}
        descriptions.append(
            PooledCohort(
                name=name,
                sample_count=int((pool.sites == name).sum()),
                assays={view: entries[name] for view, entries in assays.items() if name in entries},
                absent_views=[view.name for view in views if name not in view.copies],
                absent_features={view: names for view, names in absent_features.items() if names},
                conversions=[
                    *converter.iter_conversions(name),
                    *iter_level_differences(pool, name),
                ],
                shared_patient_counts=dict(sorted(shared_counts[name].items())),
                declared_transforms={
                    view.name: view.copies[name].resolve_transform()
                    for view in member_views
                    if view.has_conflicting_transforms
                },
            )
        )
    return tuple(descriptions)


def _describe_assay(pool: Cohort, view: MatchedView) -> dict[str, PooledView]:
    """Return the description of `view` in each cohort that has it."""
    values = pool.values[:, pool.schema.slices[view.name]]
    sites = count_patients_by_site(values, pool.sites, pool.groups)
    platforms = compare_platforms({site: values[pool.sites == site] for site in sites})
    descriptions = {}
    for site, platform in platforms.items():
        copy = view.copies[site]
        percentiles = np.nanpercentile(subsample_columns(copy.values), [1, 99])
        low, high = (value or 0.0 for value in round_significant(percentiles, 2))
        descriptions[site] = PooledView(
            len(copy.features), (low, high), copy.resolve_transform(), platform
        )
    return descriptions


def _count_shared_patients(pool: Cohort) -> dict[str, Counter[str]]:
    """Return, for each cohort, the number of groups that it shares with each other cohort."""
    sites_by_group = defaultdict[str, set[str]](set)
    for group, site in zip(pool.groups.tolist(), pool.sites.tolist(), strict=True):
        sites_by_group[group].add(site)
    counts = defaultdict[str, Counter[str]](Counter)
    for sites in sites_by_group.values():
        for site in sites:
            counts[site].update(sites - {site})
    return counts
