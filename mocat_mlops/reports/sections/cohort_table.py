"""The table of cohort characteristics, and the subgroups that clinical variables define."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.patient_data import (
    MIN_REPORTED_PATIENTS,
    UNKNOWN_LEVEL,
    PatientData,
    RowMask,
    Variables,
    compute_level_masks,
    is_categorical,
    is_reportable,
)
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.reports.document.formatting import (
    format_class_name,
    format_count_and_percentage,
    format_median_and_quartiles,
)
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.plots.by_outcome import PLOT_MODULES

MAX_VARIABLES = 20
MAX_CLASS_COLUMNS = 5
MAX_SITE_COLUMNS = 20
# A numeric variable with at most this many distinct values, such as a stage, is categorical.
MAX_CATEGORICAL_VALUES = 5


def _list_variables(patients: PatientData) -> Variables:
    """Return the subgroups and the first clinical variables, with discrete numbers as levels."""
    variables = dict(patients.subgroups)
    for name, values in islice(patients.clinical.items(), MAX_VARIABLES):
        if not is_categorical(values):
            codes = np.unique(values[~np.isnan(values)]).tolist()
            if len(codes) <= MAX_CATEGORICAL_VALUES:
                level_by_code = {code: f"{code:g}" for code in codes}
                values = np.array([level_by_code.get(code, "") for code in values.tolist()])
        if not any(np.array_equal(values, levels) for levels in patients.subgroups.values()):
            variables[name] = values
    return variables


def derive_subgroups(patients: PatientData) -> Variables:
    """Return each categorical variable, then each numeric one dichotomised at its median."""
    categorical_variables = {}
    median_splits = {}
    for name, values in _list_variables(patients).items():
        if is_categorical(values):
            categorical_variables[name] = values
            continue
        median = np.float32(f"{np.nanmedian(values):.3g}")
        masks = [values <= median, values > median]
        median_splits[name] = np.select(masks, [f"at most {median:g}", f"over {median:g}"], "")
    return categorical_variables | median_splits


def compute_missing_fractions(cohort: Cohort) -> dict[str, Array]:
    """Return each sample's fraction of missing values in each view, by the view's description."""
    return {
        f"{view} ({format_count(len(cohort.schema.views[view]), 'feature')})": np.isnan(
            cohort.values[:, column_slice]
        ).mean(1)
        for view, column_slice in cohort.schema.slices.items()
    }


def build_cohort_section(
    outcome: Outcome,
    patients: PatientData,
    is_test: RowMask | None = None,
    missing_fractions: Mapping[str, Array] | None = None,
) -> Section:
    """Return a table with a column for each site and for each side of the split, or else by class.

    `missing_fractions` is a result of `compute_missing_fractions`.
    """
    variables = dict(_list_variables(patients))
    text = "Counts are shown as n (%), and numeric variables as median (interquartile range)."
    columns = []
    site_names = np.unique(patients.sites).tolist()
    if 1 < len(site_names) <= MAX_SITE_COLUMNS:
        variables.pop("site", None)
        columns += [(name or "Unknown site", patients.sites == name) for name in site_names]
    if is_test is not None and is_test.any():
        columns += [("Training", ~is_test), ("Test", is_test)]
    class_names = [] if columns else _list_column_classes(outcome, patients)
    strata = outcome.assign_strata(patients.y)
    columns += [(format_class_name(name), strata == name) for name in class_names]
    reportable_columns = [column for column in columns if is_reportable(patients.groups[column[1]])]
    if len(reportable_columns) < len(columns):
        text += f" A column of fewer than {MIN_REPORTED_PATIENTS} patients is not shown."
    if len(patients.clinical) > MAX_VARIABLES:
        text += (
            f" Only the first {MAX_VARIABLES} of the {len(patients.clinical)} clinical variables"
            " are shown."
        )
    all_rows = np.ones(len(strata), bool)
    titles, row_masks = zip(("All", all_rows), *reportable_columns, strict=True)
    cells_by_column = [
        dict(_describe_outcome(outcome, patients, row_mask))
        | dict(_describe_variables(variables, patients, row_mask))
        | dict(_describe_views(missing_fractions or {}, row_mask))
        for row_mask in row_masks
    ]
    class_labels = {f"{outcome.label_columns[0]}: {name}" for name in class_names}
    rows = [
        [label, *(cells.get(label, "-") for cells in cells_by_column)]
        for label in cells_by_column[0]
        if label not in class_labels or len(reportable_columns) < len(columns)
    ]
    if any("NR" in cell for _, *cells in rows for cell in cells):
        text += " NR is a quantile that was not reached."
    return Section("The cohort", [text], [["", *titles], *rows])


def _list_column_classes(outcome: Outcome, patients: PatientData) -> list[str]:
    """Return the classes of `patients`, or none if there are too many for a column each."""
    names = np.unique(outcome.assign_strata(patients.y)).tolist()
    return names if len(outcome.required_strata) > 1 and len(names) <= MAX_CLASS_COLUMNS else []


def _describe_outcome(
    outcome: Outcome, patients: PatientData, row_mask: RowMask
) -> Iterator[tuple[str, str]]:
    """Yield the label and the cell of each table row, for the samples in `row_mask`."""
    groups = patients.groups[row_mask]
    yield "Samples", f"{row_mask.sum():,}"
    if len(set(patients.groups)) < len(row_mask):
        yield "Patients or groups", f"{len(set(groups)):,}"
    for component in outcome.components:
        has_label, y = component.select_labelled_rows(patients.y[row_mask])
        plot_module = PLOT_MODULES.get(component.outcome.kind)
        if plot_module and is_reportable(groups[has_label]):
            yield from plot_module.describe_labels(component.outcome, y).items()
        if not component.select_labelled_rows(patients.y)[0].all():
            label = f"{component.suffix[1:]}: {UNKNOWN_LEVEL}"
            yield label, format_count_and_percentage(~has_label)


def _describe_variables(
    variables: Variables, patients: PatientData, row_mask: RowMask
) -> Iterator[tuple[str, str]]:
    for name, values in variables.items():
        is_unknown = values == "" if is_categorical(values) else np.isnan(values)
        is_known_here = row_mask & ~is_unknown
        if not is_categorical(values):
            has_summary = is_reportable(patients.groups[is_known_here])
            yield name, format_median_and_quartiles(values[is_known_here]) if has_summary else "-"
        elif is_known_here.any():
            for level, level_mask in compute_level_masks(values, patients.groups).items():
                yield f"{name}: {level}", format_count_and_percentage(level_mask[row_mask])
        if is_unknown.any():
            yield f"{name}: {UNKNOWN_LEVEL}", format_count_and_percentage(is_unknown[row_mask])


def _describe_views(
    missing_fractions: Mapping[str, Array], row_mask: RowMask
) -> Iterator[tuple[str, str]]:
    for view, fractions in missing_fractions.items():
        is_present = fractions < 1
        yield f"With {view}", format_count_and_percentage(is_present[row_mask])
        if fractions[is_present].any() and is_present[row_mask].any():
            yield f"Missing values in {view}", f"{fractions[is_present & row_mask].mean():.1%}"
