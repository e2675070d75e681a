"""Assembly of one `Cohort` from several, with each as a site."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.related_samples import RelatedSamples, Relation, format_relation_notes
from mocat_mlops.data.core.sample_losses import SampleLosses
from mocat_mlops.data.core.schema import DEFAULT_CODING, Schema
from mocat_mlops.data.duplicates.patient_identity import GroupMerger
from mocat_mlops.data.pooling.description import describe_cohorts
from mocat_mlops.data.pooling.features import MatchedView, check_shared_features, group_views
from mocat_mlops.data.pooling.labels import LabelConverter
from mocat_mlops.data.pooling.shared_patients import find_shared_patients
from mocat_mlops.data.pooling.units import check_declared_units, check_units
from mocat_mlops.errors import format_list

UNSHARED_REASON = "as too few of the cohorts have them"


class _IdQualifier:
    """Makes the cohorts' sample ids and groups unique, as COHORT/ID.

    If most of a cohort's ids occur in another, all ids are qualified, so that none is mistaken for
    that of a later cohort that is numbered alike. Otherwise only the repeated ones are.
    """

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        id_sets = [
            {*cohort.samples, *cohort.groups.tolist(), *_list_excluded_ids(cohort)}
            for cohort in cohorts
        ]
        counts = Counter(name for ids in id_sets for name in ids)
        self.repeated_ids = {name for name, count in counts.items() if count > 1}
        self._qualifies_all = any(2 * len(ids & self.repeated_ids) > len(ids) for ids in id_sets)

    def qualify_id(self, cohort: Cohort, name: str) -> str:
        return f"{cohort.name}/{name}" if self._qualifies_all or name in self.repeated_ids else name


def _list_excluded_ids(cohort: Cohort) -> list[str]:
    return [
        name
        for exclusion in cohort.exclusions
        if exclusion.unit == "sample"
        for name in exclusion.names
    ]


def pool_cohorts(name: str, cohorts: Sequence[Cohort]) -> Cohort:
    """Return `cohorts` as one cohort, on their shared features. Their names must be distinct."""
    accept = tuple(dict.fromkeys(finding for cohort in cohorts for finding in cohort.accept))
    views = [MatchedView(view, copies) for view, copies in group_views(cohorts).items()]
    check_shared_features(name, views)
    converter = LabelConverter(cohorts, accept)
    qualifier = _IdQualifier(cohorts)
    shared_views = [view for view in views if view.is_shared.any()]
    members = [
        _convert_cohort(cohort, converter, partial(qualifier.qualify_id, cohort))
        for cohort in cohorts
    ]
    pool = _concatenate_cohorts(name, members, shared_views, converter)
    pool = replace(pool, accept=accept)
    # This leaves out the samples that have values only in features that are not shared.
    pool = pool.select_features(np.arange(len(pool.schema.columns)))
    for view in shared_views:
        check_declared_units(view)
    check_units(pool)

    original_ids = {
        qualifier.qualify_id(cohort, sample): {sample, group}
        for cohort in cohorts
        for sample, group in zip(cohort.samples, cohort.groups.tolist(), strict=True)
    }
    pool = _merge_shared_patients(pool, [original_ids[sample] for sample in pool.samples])
    feature_exclusions = list(_iter_feature_exclusions(views))
    notes = [exclusion.format_with_examples() for exclusion in feature_exclusions]
    if qualifier.repeated_ids:
        notes.append(
            f"Ids that several cohorts use, now written as COHORT/ID:"
            f" {len(qualifier.repeated_ids):,} ({format_list(sorted(qualifier.repeated_ids), 3)})."
        )
    return replace(
        pool,
        notes=(*pool.notes, *notes),
        exclusions=(*pool.exclusions, *feature_exclusions),
        pooled_cohorts=describe_cohorts(pool, cohorts, views, converter),
    )


def _convert_cohort(
    cohort: Cohort, converter: LabelConverter, qualify_id: Callable[[str], str]
) -> Cohort:
    """Return `cohort` with the pool's labels and ids. Its features are unchanged."""

    def qualify_keys(mapping: Mapping[str, str]) -> dict[str, str]:
        return {qualify_id(sample): cell for sample, cell in mapping.items()}

    def convert_exclusion(exclusion: Exclusion) -> Exclusion:
        if exclusion.unit != "sample":
            return replace(exclusion, reason=f"{exclusion.reason} (in {cohort.name})")
        return replace(
            exclusion,
            names=tuple(map(qualify_id, exclusion.names)),
            strata=qualify_keys(exclusion.strata),
            cohort_ids=tuple(map(qualify_id, exclusion.cohort_ids)),
        )

    losses = cohort.losses
    assert losses is not None
    converted_labels = converter.convert_labels(cohort.name, losses.labels.values())
    labels = dict(zip(losses.labels, converted_labels, strict=True))
    subgroups = dict(cohort.subgroups)
    batches = dict(cohort.batches)
    if "site" in subgroups:
        batches["site"] = subgroups["site"]
    split = cohort.predefined_split
    return replace(
        cohort,
        samples=list(map(qualify_id, cohort.samples)),
        labels=np.array([labels[sample] for sample in cohort.samples]),
        groups=np.array(list(map(qualify_id, cohort.groups.tolist()))),
        predefined_split=split and qualify_keys(split),
        subgroups=subgroups | {"site": np.full(len(cohort.samples), cohort.name)},
        batches=batches,
        notes=tuple(f"{cohort.name}: {note}" for note in cohort.notes),
        exclusions=tuple(map(convert_exclusion, cohort.exclusions)),
        losses=replace(
            losses,
            labels=qualify_keys(labels),
            lost=list(map(qualify_id, losses.lost)),
            groups={
                sample: qualify_id(group)
                for sample, group in qualify_keys(losses.groups).items()
                if group
            },
        ),
        related=tuple(
            replace(entry, samples=tuple(map(qualify_id, entry.samples)))
            for entry in cohort.related
        ),
    )


def _concatenate_cohorts(
    name: str, cohorts: Sequence[Cohort], views: Sequence[MatchedView], converter: LabelConverter
) -> Cohort:
    """Return the rows of `cohorts`, sorted by sample id, with the shared features of `views`."""
    view_schemas = {view.name: view.build_schema() for view in views}
    schema = Schema(
        {view: schema.views[view] for view, schema in view_schemas.items()},
        {
            view: schema.get_coding(view)
            for view, schema in view_schemas.items()
            if schema.get_coding(view) != DEFAULT_CODING
        },
    )
    samples = [sample for cohort in cohorts for sample in cohort.samples]
    limits.check_shape(name, len(samples), len(schema.columns))
    order = np.argsort(samples)

    def concatenate_columns(
        columns_by_cohort: Sequence[Mapping[str, NDArray[np.str_]]],
    ) -> dict[str, NDArray[np.str_]]:
        """Return each column of any cohort, with "" in the cohorts that lack it."""
        return {
            column: np.concatenate(
                [
                    columns.get(column, np.full(len(cohort.samples), ""))
                    for cohort, columns in zip(cohorts, columns_by_cohort, strict=True)
                ]
            )[order]
            for column in dict.fromkeys(key for columns in columns_by_cohort for key in columns)
        }

    values = np.full((len(samples), len(schema.columns)), np.nan, np.float32)
    ends = np.cumsum([len(cohort.samples) for cohort in cohorts])
    for cohort, rows in zip(cohorts, np.split(np.argsort(order), ends[:-1]), strict=True):
        for view in views:
            if cohort.name in view.copies:
                values[rows, schema.slices[view.name]] = view.build_values(cohort.name)
    labels = np.concatenate([cohort.labels for cohort in cohorts])[order]
    outcome = converter.outcome.infer_from_labels(labels.tolist(), name)
    outcome = outcome.with_positive_class(converter.positive_class)
    all_losses = [cohort.losses for cohort in cohorts if cohort.losses]
    return Cohort(
        name=name,
        schema=schema,
        samples=sorted(samples),
        values=values,
        labels=labels,
        groups=np.concatenate([cohort.groups for cohort in cohorts])[order],
        outcome=outcome,
        predefined_split=_merge_splits(cohorts),
        notes=tuple(note for cohort in cohorts for note in cohort.notes),
        preprocessing={view.name: view.merge_settings() for view in views},
        subgroups=concatenate_columns([cohort.subgroups for cohort in cohorts]),
        batches=concatenate_columns([cohort.batches for cohort in cohorts]),
        exclusions=tuple(exclusion for cohort in cohorts for exclusion in cohort.exclusions),
        losses=SampleLosses(
            outcome,
            labels={key: label for losses in all_losses for key, label in losses.labels.items()},
            lost=[sample for losses in all_losses for sample in losses.lost],
            groups={key: group for losses in all_losses for key, group in losses.groups.items()},
        ),
        related=tuple(entry for cohort in cohorts for entry in cohort.related),
    )


def _merge_splits(cohorts: Sequence[Cohort]) -> dict[str, str] | None:
    """Return the cohorts' own splits, if any has one. A cohort without one is all for training."""
    if all(cohort.predefined_split is None for cohort in cohorts):
        return None
    split: dict[str, str] = {}
    for cohort in cohorts:
        split |= cohort.predefined_split or dict.fromkeys(cohort.samples, "train")
    return split


def _merge_shared_patients(pool: Cohort, original_ids: Sequence[set[str]]) -> Cohort:
    """Return `pool` with one group for each patient who is in several of its cohorts."""
    merger = GroupMerger()
    related = []
    for rows in find_shared_patients(pool, original_ids):
        if merger.merge_groups(pool.groups[list(rows)].tolist()):
            samples = tuple(pool.samples[row] for row in rows)
            related.append(RelatedSamples(Relation.SHARED_PATIENT, samples))
    return replace(
        pool,
        groups=np.array(list(map(merger.find_root, pool.groups.tolist()))),
        related=(*pool.related, *related),
        notes=(*pool.notes, *format_relation_notes(related)),
    )


def _iter_feature_exclusions(views: Sequence[MatchedView]) -> Iterator[Exclusion]:
    for view in views:
        if names := tuple(compress(view.features, ~view.is_shared)):
            yield Exclusion("feature", UNSHARED_REASON, names, view.name)
