"""Detection of features whose values or missingness leak the outcome."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.quality.leak_statistics import (
    MAX_SCREENED_COUNT,
    RankAgreement,
    compare_missingness,
    compute_rank_agreement,
    screen_monotone_columns,
)
from mocat_mlops.outcomes.classification.class_names import PLACEHOLDER_PATTERN
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.settings.preprocessing import is_clinical_view

MAX_FALSE_ALARM_RATE = 1e-3  # of one target in one view, over all its features
CHUNK_VALUE_COUNT = 1 << 20
# A feature is coded if it has at most MAX_CODE_COUNT distinct values.
MAX_CODE_COUNT = 5
CODE_SAMPLE_SIZE = 100
MAX_COVARIATE_COUNT = 10  # The missingness of a view this narrow is judged as a clinical view's.
MAX_TABLE_WIDTH = 100  # A view this narrow could be a covariate table under any name.
# Up to this many incomplete columns, in a mostly complete view, are not due to a detection limit.
MAX_INCOMPLETE_COUNT = 25

# Differences in the observed fraction between two groups of patients. In an assay, a feature may
# be undetected in one class for biological reasons.
MIN_COVARIATE_DIFFERENCE = 0.4
MIN_QUANTILE_DIFFERENCE = 0.6
MIN_ASSAY_DIFFERENCE = 0.9
# A covariate recorded in one group only reveals that group, even if many of the group lack it.
MIN_EXCLUSIVE_DIFFERENCE = 0.15
MAX_EXCLUSIVE_RATIO = 0.05
# A constant in one group may be a real value, such as stage I, so it needs more evidence.
MIN_PLACEHOLDER_DIFFERENCE = 0.5
MIN_MODE_FRACTION = 0.2  # A column with a value this frequent is discrete or zero-inflated.
SPLIT_QUANTILES = (0.25, 0.5, 0.75)

# Somers' D is 2 AUC - 1 for two classes. Gamma ignores the pairs that rounding has tied.
MIN_CODED_SOMERS_D = 0.96
MIN_CONTINUOUS_SOMERS_D = 0.998
MIN_ROUNDED_GAMMA = 0.99
MIN_ROUNDED_SOMERS_D = 0.4
MIN_NOISY_SOMERS_D = 0.93
MIN_COMPARED_COUNT = 10
MIN_PAIR_CORRELATION = 0.7
MIN_DIFFERENCE_GAMMA = 0.95  # Both columns of a difference may be rounded.

type Vector = NDArray[np.float64]
type Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class Leak:
    view: str
    feature: str  # empty if the presence of the whole view is the leak
    description: str

    @property
    def name(self) -> str:
        """The finding's name in the manifest's `accept` list."""
        return ":".join(filter(None, ["leak", self.view, self.feature]))


class Target(NamedTuple):
    """One aspect of an outcome, with NaN for the rows that lack it."""

    column: str
    values: Vector
    group: str = ""  # describes the rows with the value 1; empty unless the values are 0 and 1
    is_quantile_split: bool = False


def find_leaks(cohort: Cohort, row_mask: NDArray[np.bool_]) -> list[Leak]:
    """Return at most one leak for each feature and view, judged on the rows of `row_mask`."""
    rows = _select_independent_rows(cohort, row_mask)
    targets = [
        target._replace(values=target.values[rows]) for target in _list_targets(cohort, rows)
    ]
    leaks: dict[str, Leak] = {}
    for view, has_view in zip(cohort.schema.views, cohort.compute_view_mask().T, strict=True):
        view_leaks = [
            *_find_copies(cohort, view, rows, targets),
            *_find_missingness_leaks(cohort, view, rows, has_view[rows], targets),
            *_find_placeholder_leaks(cohort, view, rows, targets),
            *_find_difference_leaks(cohort, view, rows, targets),
            *_find_presence_leaks(view, has_view[rows], targets),
        ]
        for leak in view_leaks:
            leaks.setdefault(leak.name, leak)
    return list(leaks.values())


def _select_independent_rows(cohort: Cohort, row_mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return one row for each patient and label, as repeated samples add no evidence."""
    rows = np.flatnonzero(row_mask)
    keys = np.stack([cohort.groups[rows], cohort.labels[rows]], axis=1)
    return rows[np.sort(np.unique(keys, axis=0, return_index=True)[1])]


def _list_targets(cohort: Cohort, rows: NDArray[np.intp]) -> Iterator[Target]:
    for component in cohort.outcome.components:
        has_label, observed_y = component.select_labelled_rows(cohort.y)
        outcome = component.outcome
        if not has_label[rows].any():
            continue
        y = np.full((len(has_label), *observed_y.shape[1:]), np.nan)
        y[has_label] = observed_y
        y = y.reshape(len(y), -1)
        column = outcome.label_columns[0]
        if isinstance(outcome, Classification):
            for index, name in enumerate(outcome.classes):
                indicator = np.where(has_label, y[:, 0] == index, np.nan)
                yield Target(column, indicator, f"class '{name}'")
            continue
        values = y[:, 0]
        is_censored = np.zeros(len(y), bool)
        yield Target(column, values)
        if isinstance(outcome, Survival):
            is_censored = y[:, 1] == 0
            yield Target(column, np.where(is_censored, np.nan, values))
            yield Target(outcome.event, y[:, 1], "the patients with an event")
        for threshold in np.nanquantile(values[rows], SPLIT_QUANTILES):
            is_above = values > threshold
            indicator = np.where(has_label & (is_above | ~is_censored), is_above, np.nan)
            group = f"the patients with '{column}' above {threshold:.4g}"
            yield Target(column, indicator, group, is_quantile_split=True)


def has_clinical_features(cohort: Cohort, view: str) -> bool:
    """Return whether `view` is clinical or has categories, even if it is the only view."""
    return is_clinical_view(view, cohort.get_settings(view)) or bool(
        cohort.schema.get_coding(view).levels
    )


def _iterate_chunks(
    cohort: Cohort, view: str, rows: NDArray[np.intp]
) -> Iterator[tuple[list[str], Matrix]]:
    """Yield the names and values of a view's features, a bounded number of values at a time."""
    names = cohort.schema.views[view]
    values = cohort.values[:, cohort.schema.slices[view]]
    step = max(CHUNK_VALUE_COUNT // max(len(rows), 1), 1)
    for start in range(0, len(names), step):
        yield list(names[start : start + step]), values[rows, start : start + step]


def _find_missingness_leaks(
    cohort: Cohort,
    view: str,
    rows: NDArray[np.intp],
    has_view: NDArray[np.bool_],
    targets: list[Target],
) -> Iterator[Leak]:
    feature_count = len(cohort.schema.views[view])
    is_covariate = has_clinical_features(cohort, view) or feature_count <= MAX_COVARIATE_COUNT
    incomplete_count = sum(
        int(np.isnan(values).any(axis=0).sum())
        for _, values in _iterate_chunks(cohort, view, rows[has_view])
    )
    is_mostly_complete = incomplete_count <= min(MAX_INCOMPLETE_COUNT, feature_count / 2)
    levels = cohort.schema.get_coding(view).levels
    for names, values in _iterate_chunks(cohort, view, rows[has_view]):
        is_observed = ~np.isnan(values)
        for index, name in enumerate(names) if levels else ():
            codes = [
                code
                for code, level in enumerate(levels.get(name, ()))
                if PLACEHOLDER_PATTERN.fullmatch(level)
            ]
            is_observed[:, index] &= ~np.isin(values[:, index], codes)
        indices = np.flatnonzero(~is_observed.all(axis=0))
        for target in targets:
            for index, description in _test_missingness(
                is_observed[:, indices],
                target._replace(values=target.values[has_view]),
                is_covariate,
                feature_count,
                is_mostly_complete,
            ):
                name = names[indices[index]]
                summary = f"Whether the feature '{view}:{name}' is recorded gives away"
                yield Leak(view, name, f"{summary} '{target.column}': {description}.")


def _find_placeholder_leaks(
    cohort: Cohort, view: str, rows: NDArray[np.intp], targets: list[Target]
) -> Iterator[Leak]:
    """Yield the covariates that vary in one group, and are a constant such as 0 in the other.

    A column with two values is exempt, as it may be a specific marker.
    """
    names = cohort.schema.views[view]
    is_clinical = has_clinical_features(cohort, view)
    if not is_clinical and len(names) > MAX_TABLE_WIDTH:
        return
    levels = cohort.schema.get_coding(view).levels
    columns = cohort.values[rows, cohort.schema.slices[view]].T
    counts = [np.unique(column[~np.isnan(column)], return_counts=True)[1] for column in columns]
    indices = [index for index, value_counts in enumerate(counts) if len(value_counts) > 2]
    discrete_count = sum(
        counts[index].max() >= MIN_MODE_FRACTION * counts[index].sum() for index in indices
    )
    if not is_clinical and discrete_count >= len(indices) / 2:
        return  # In a sparse assay, 0 is a measurement.
    for target in targets:
        if not target.group or target.is_quantile_split:
            continue
        for index in indices:
            has_both = ~np.isnan(columns[index]) & ~np.isnan(target.values)
            name = names[index]
            placeholder = _test_placeholder(
                columns[index][has_both], target.values[has_both] == 1, len(names)
            )
            if placeholder:
                value, inside, outside = placeholder
                text = levels[name][int(value)] if name in levels else f"{value:g}"
                description = (
                    f"The feature '{view}:{name}' gives away '{target.column}': it is '{text}' for"
                    f" {inside:.0%} of {target.group}, and {outside:.0%} of the rest."
                )
                yield Leak(view, name, description)


def _test_placeholder(
    values: Matrix, is_member: NDArray[np.bool_], test_count: int
) -> tuple[float, float, float] | None:
    """Return the constant of one group, with its frequency in and outside `is_member`, or None."""
    if is_member.all() or not is_member.any():
        return None
    modes = np.array([np.median(values[is_member]), np.median(values[~is_member])])
    inside, outside, log_p = compare_missingness(values[:, None] != modes, is_member)
    is_leak = _is_exclusive(inside, outside, MIN_PLACEHOLDER_DIFFERENCE)
    is_leak &= log_p < np.log(MAX_FALSE_ALARM_RATE / test_count)
    if not is_leak.any():
        return None
    index = is_leak.argmax()
    return float(modes[index]), float(1 - inside[index]), float(1 - outside[index])


def _is_exclusive(
    inside: NDArray[np.floating], outside: NDArray[np.floating], min_fraction: float
) -> NDArray[np.bool_]:
    """Return where one fraction is at least `min_fraction`, and the other is about 0."""
    high = np.maximum(inside, outside)
    is_one_sided = np.minimum(inside, outside) <= MAX_EXCLUSIVE_RATIO * high
    return np.asarray(is_one_sided & (high >= min_fraction))


def _find_difference_leaks(
    cohort: Cohort, view: str, rows: NDArray[np.intp], targets: list[Target]
) -> Iterator[Leak]:
    """Yield a covariate, such as age at last contact, that is another one plus the outcome."""
    names = cohort.schema.views[view]
    numeric_targets = [target for target in targets if not target.group]
    max_width = MAX_TABLE_WIDTH if has_clinical_features(cohort, view) else MAX_COVARIATE_COUNT
    if not numeric_targets or not 2 <= len(names) <= max_width:
        return
    values = cohort.values[rows, cohort.schema.slices[view]]
    correlations = np.ma.corrcoef(np.ma.masked_invalid(values), rowvar=False).filled(0)
    first_indices, second_indices = np.nonzero(np.triu(correlations >= MIN_PAIR_CORRELATION, 1))
    differences = values[:, first_indices] - values[:, second_indices]
    for target in numeric_targets:
        for index in screen_monotone_columns(differences, target.values):
            difference = differences[:, index]
            agreement = compute_rank_agreement(difference, target.values, is_nominal=False)
            if (
                agreement.log_p < np.log(MAX_FALSE_ALARM_RATE / len(first_indices))
                and agreement.gamma >= MIN_DIFFERENCE_GAMMA
                and agreement.somers_d >= MIN_ROUNDED_SOMERS_D
            ):
                minuend = names[first_indices[index]]
                subtrahend = names[second_indices[index]]
                centred_difference = difference - np.nanmean(difference)
                centred_target = target.values - np.nanmean(target.values)
                if np.nansum(centred_difference * centred_target) < 0:
                    minuend, subtrahend = subtrahend, minuend
                description = (
                    f"The feature '{view}:{minuend}' minus '{subtrahend}' is a copy of the outcome"
                    f" '{target.column}': it puts the patients in the same order."
                )
                yield Leak(view, minuend, description)


def _find_presence_leaks(
    view: str, has_view: NDArray[np.bool_], targets: list[Target]
) -> Iterator[Leak]:
    for target in targets:
        for _, description in _test_missingness(has_view[:, None], target, True, 1):
            summary = f"Having view '{view}' at all gives away '{target.column}'"
            yield Leak(view, "", f"{summary}: {description}.")


def _test_missingness(
    is_observed: NDArray[np.bool_],
    target: Target,
    is_covariate: bool,
    test_count: int,
    is_mostly_complete: bool = False,
) -> Iterator[tuple[int, str]]:
    """Yield the index and a description of each column that is observed by `target`'s group."""
    has_label = ~np.isnan(target.values)
    is_member = target.values[has_label] == 1
    if not target.group or not is_observed.size or is_member.all() or not is_member.any():
        return
    inside, outside, log_p = compare_missingness(is_observed[has_label], is_member)
    difference = abs(inside - outside)
    if not is_covariate:
        is_leak = difference >= MIN_ASSAY_DIFFERENCE
        if is_mostly_complete and not target.is_quantile_split:
            is_leak |= _is_exclusive(inside, outside, MIN_COVARIATE_DIFFERENCE)
    elif target.is_quantile_split:
        is_leak = difference >= MIN_QUANTILE_DIFFERENCE
    else:
        is_exclusive = _is_exclusive(inside, outside, MIN_EXCLUSIVE_DIFFERENCE)
        is_leak = is_exclusive | (difference >= MIN_COVARIATE_DIFFERENCE)
    is_leak &= log_p < np.log(MAX_FALSE_ALARM_RATE / test_count)
    for index in np.flatnonzero(is_leak).tolist():
        inside_text = f"{inside[index]:.0%} of {target.group}"
        yield index, f"{inside_text} have it, and {outside[index]:.0%} of the rest"


def _find_copies(
    cohort: Cohort, view: str, rows: NDArray[np.intp], targets: list[Target]
) -> Iterator[Leak]:
    """Yield the features that order the patients as a target does.

    An assay may have a perfect marker of a class, or a mutation that splits a number in two. So
    those count only in a clinical view, or as a coded column among continuous measurements.
    """
    is_clinical = has_clinical_features(cohort, view)
    is_wide = len(cohort.schema.views[view]) > MAX_SCREENED_COUNT
    levels = cohort.schema.get_coding(view).levels
    max_log_p = np.log(MAX_FALSE_ALARM_RATE / len(cohort.schema.views[view]))
    max_code_count = max(MAX_CODE_COUNT, len(set(cohort.strata)))
    for names, values in _iterate_chunks(cohort, view, rows):
        is_coded = _count_distinct_values(values) <= max_code_count
        is_covariate = is_clinical | (is_coded & (is_coded.mean() < 0.25))
        categorical = [index for index, name in enumerate(names) if name in levels]
        for target in targets:
            if target.is_quantile_split:
                continue
            eligible = np.flatnonzero(is_covariate if target.group else is_covariate | ~is_coded)
            screened = eligible
            if is_wide:
                screened = eligible[screen_monotone_columns(values[:, eligible], target.values)]
            for index in dict.fromkeys([*screened.tolist(), *categorical]):
                agreement = compute_rank_agreement(
                    values[:, index], target.values, is_nominal=names[index] in levels
                )
                if agreement.row_count < MIN_COMPARED_COUNT or agreement.log_p > max_log_p:
                    continue
                if _is_copy(agreement, target, is_coded[index], is_clinical):
                    name = names[index]
                    summary = f"The feature '{view}:{name}' is a copy of the outcome"
                    evidence = f"it separates {target.group} from the rest"
                    if not target.group:
                        evidence = "it puts the patients in the same order, or its reverse"
                    yield Leak(view, name, f"{summary} '{target.column}': {evidence}.")


def _is_copy(agreement: RankAgreement, target: Target, is_coded: bool, is_clinical: bool) -> bool:
    if target.group:
        return agreement.somers_d >= (MIN_CODED_SOMERS_D if is_coded else MIN_CONTINUOUS_SOMERS_D)
    if is_clinical:  # An uneven split of the outcome has a low Somers' D.
        return agreement.gamma >= MIN_ROUNDED_GAMMA or agreement.somers_d >= MIN_NOISY_SOMERS_D
    return agreement.gamma >= MIN_ROUNDED_GAMMA and agreement.somers_d >= MIN_ROUNDED_SOMERS_D


def _count_distinct_values(values: Matrix) -> NDArray[np.intp]:
    """Return each column's count, in about `CODE_SAMPLE_SIZE` evenly spaced rows."""
    ordered = np.sort(values[:: max(len(values) // CODE_SAMPLE_SIZE, 1)], axis=0)
    return np.asarray(1 + np.count_nonzero(np.diff(ordered, axis=0) > 0, axis=0))
