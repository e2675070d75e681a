"""What a report knows of the assessed patients, apart from the omics and the predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.errors import format_count
from mocat_mlops.outcomes.base import Groups, Outcome, Targets

RowMask = NDArray[np.bool_]
# By name: floats with NaN where unknown, or each row's level as text with "" where unknown.
Variables = Mapping[str, NDArray[Any]]

MIN_REPORTED_PATIENTS = 5  # A statistic of fewer patients could identify one.
MAX_LEVELS = 10
UNKNOWN_LEVEL = "(not known)"


@dataclass(frozen=True)
class PatientData:
    """Every array has one entry for each sample."""

    y: Targets
    groups: Groups
    sites: Groups  # "" where unknown
    clinical: Variables = field(default_factory=dict)
    subgroups: Variables = field(default_factory=dict)  # by role, such as "sex"

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> PatientData:
        clinical = extract_clinical_variables(cohort.schema, cohort.values, cohort.clinical_views)
        return cls(cohort.y, cohort.groups, cohort.sites, clinical, cohort.subgroups)

    def select_rows(self, row_mask: RowMask) -> PatientData:
        return PatientData(
            self.y[row_mask],
            self.groups[row_mask],
            self.sites[row_mask],
            {name: values[row_mask] for name, values in self.clinical.items()},
            {name: values[row_mask] for name, values in self.subgroups.items()},
        )


def extract_clinical_variables(
    schema: Schema, values: NDArray[np.float32], views: Sequence[str]
) -> Variables:
    """Return the features of `views`. `values` has a column for every feature of `schema`."""
    variables: dict[str, NDArray[Any]] = {}
    for view in views:
        for column_index, name in enumerate(schema.views[view], schema.slices[view].start):
            column = values[:, column_index]
            if column_index in schema.levels:
                level_by_code = dict(enumerate(schema.levels[column_index]))
                column = np.array([level_by_code.get(code, "") for code in column.tolist()])
            variables[f"{view}:{name}" if name in variables else name] = column
    return variables


def is_categorical(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "U"


def concatenate_patient_data(
    data_by_cohort: Mapping[str, PatientData], outcome: Outcome
) -> PatientData:
    """Return the rows of all cohorts, with each cohort as a site."""
    parts = list(data_by_cohort.values())
    row_counts = [len(part.y) for part in parts]
    sites = np.repeat(list(data_by_cohort), row_counts)
    groups = np.concatenate(
        [np.char.add(f"{index}:", part.groups) for index, part in enumerate(parts)]
    )
    column_count = max(part.y[0].size for part in parts)
    y = np.concatenate([_pad_targets(part.y, column_count) for part in parts])
    return PatientData(
        outcome.attach_sites(y, sites),
        groups,
        sites,
        _concatenate_variables([part.clinical for part in parts], row_counts),
        _concatenate_variables([part.subgroups for part in parts], row_counts),
    )


def _pad_targets(y: Targets, column_count: int) -> Targets:
    """Append the optional survival columns that `y` lacks: 0, or NaN in a row without a label."""
    if y[0].size == column_count:
        return y
    return np.c_[y, y[:, -1:] * np.zeros(column_count - y.shape[1])]


def _concatenate_variables(parts: Sequence[Variables], row_counts: Sequence[int]) -> Variables:
    unknown_by_name = {
        name: "" if is_categorical(values) else np.nan
        for part in parts
        for name, values in part.items()
    }
    return {
        name: np.concatenate(
            [
                part.get(name, np.full(row_count, unknown))
                for part, row_count in zip(parts, row_counts, strict=True)
            ]
        )
        for name, unknown in unknown_by_name.items()
    }


def is_reportable(groups: Groups) -> bool:
    """Return whether the rows with these `groups` are of enough patients to be summarised."""
    return len(set(groups.tolist())) >= MIN_REPORTED_PATIENTS


def compute_level_masks(values: NDArray[np.str_], groups: Groups) -> dict[str, RowMask]:
    """Return a row mask per level of `values`. The rarest levels are pooled and not named."""
    patient_counts = {
        name: len(set(groups[values == name])) for name in np.unique(values[values != ""])
    }
    frequent_levels = sorted(patient_counts, key=lambda name: -patient_counts[name])[:MAX_LEVELS]
    mask_by_level = {
        str(name): values == name
        for name in patient_counts
        if name in frequent_levels and patient_counts[name] >= MIN_REPORTED_PATIENTS
    }
    rare_level_count = len(patient_counts) - len(mask_by_level)
    remainder_masks = {
        f"({format_count(rare_level_count, 'rarer level')})": ~np.isin(
            values, ["", *mask_by_level]
        ),
        UNKNOWN_LEVEL: values == "",
    }
    return mask_by_level | {
        name: row_mask for name, row_mask in remainder_masks.items() if row_mask.any()
    }


def compute_design_effect(groups: Groups) -> float:
    """Return the factor by which repeated samples can at most increase the variance of a mean.

    It is Kish's design effect for samples that are identical within a group, and 1 without repeats.
    """
    _, group_sizes = np.unique(groups, return_counts=True)
    return float(group_sizes @ group_sizes / len(groups))
