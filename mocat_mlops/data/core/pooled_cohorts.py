"""The description of each cohort in a pool, and its messages. They contain no sample id."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mocat_mlops.data.core.platforms import Platform
from mocat_mlops.errors import format_count, format_list


class PooledView(NamedTuple):
    """One assay of a pooled cohort."""

    feature_count: int  # in the cohort's own file
    value_range: tuple[float, float]  # the 1st and 99th percentiles, rounded
    transform: str  # as declared, or as the values suggest
    platform: Platform  # relative to the largest cohort that has the view


@dataclass(frozen=True)
class PooledCohort:
    """What one cohort contributes to a pool, and how it differs from the others."""

    name: str
    sample_count: int
    assays: Mapping[str, PooledView]
    absent_views: Sequence[str]  # those of any other cohort
    absent_features: Mapping[str, Sequence[str]]  # by view: those of any other cohort
    conversions: Sequence[str]  # each completes "NAME: ...", such as a change of time unit
    shared_patient_counts: Mapping[str, int]  # by other cohort
    # By view, only where the cohorts' manifests or file layouts disagree on it.
    declared_transforms: Mapping[str, str] = field(default_factory=dict)

    def iter_differences(self) -> Iterator[str]:
        """Yield a clause for each way in which this cohort differs from the others."""
        if self.absent_views:
            yield f"lacks view {format_list(map(repr, self.absent_views))}"
        for view, features in self.absent_features.items():
            count = format_count(len(features), "feature")
            yield f"lacks {count} of view '{view}' ({format_list(features, 3)})"
        for view, assay in self.assays.items():
            if assay.platform.differs:
                yield f"has view '{view}' on another scale ({assay.platform.describe_offset()})"
        yield from self.conversions
        for other, patient_count in self.shared_patient_counts.items():
            yield f"shares {format_count(patient_count, 'patient')} with {other}"


def format_pooling_notes(cohorts: Sequence[PooledCohort]) -> list[str]:
    """Return a sentence for each cohort that differs from the others."""
    differences = {cohort.name: "; ".join(cohort.iter_differences()) for cohort in cohorts}
    return [f"{name} {clauses}." for name, clauses in differences.items() if clauses]


def build_pooling_table(cohorts: Sequence[PooledCohort]) -> list[list[str]]:
    """Return a header, and a row for each cohort and assay."""
    rows = [["cohort", "samples", "view", "features", "values", "transform", "scale"]]
    for cohort in cohorts:
        cohort_cells = [cohort.name, f"{cohort.sample_count:,}"]
        assay_rows = [
            [
                view,
                f"{assay.feature_count:,}",
                "{:,g} to {:,g}".format(*assay.value_range),
                assay.transform,
                assay.platform.describe_offset(),
            ]
            for view, assay in cohort.assays.items()
        ]
        rows += [[*cohort_cells, *cells] for cells in assay_rows or [[""] * 5]]
    return rows
