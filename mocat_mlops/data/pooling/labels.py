"""Conversion of the cohorts' labels to one outcome: the same classes, and one unit of time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.label_conversion import convert_labels, get_outcome_key
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Outcome
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT

CLASS_NAMES_FINDING = "class_names"
TIME_SCALE_FINDING = "time_scale"
# Between two cohorts' median times. The closest units that are often confused differ 7-fold.
MAX_MEDIAN_TIME_RATIO = 6
EVENT_CELL_INDEX = 1  # The other cells of a survival label are times.


class LabelConverter:
    """Converts each cohort's labels to `outcome`, which has the first cohort's names and unit."""

    def __init__(self, cohorts: Sequence[Cohort], accept: Collection[str]) -> None:
        self._outcomes = {cohort.name: cohort.outcome for cohort in cohorts}
        _check_same_components(self._outcomes)
        self._classes = CategoryEncoder()
        classes_by_cohort = {
            name: set(map(self._convert_class, classification.classes))
            for name, classification in _find_in_each(self._outcomes, Classification).items()
        }
        if CLASS_NAMES_FINDING not in accept:
            _check_class_names(classes_by_cohort)
        self._survivals = _find_in_each(self._outcomes, Survival)
        units = (survival.resolved_time_unit for survival in self._survivals.values())
        self._time_unit = next(filter(None, units), "")
        self.outcome = self._build_outcome()
        if self._survivals and TIME_SCALE_FINDING not in accept:
            self._check_time_scales(cohorts)

    def _convert_class(self, name: str) -> str:
        return self._classes.names[int(self._classes.encode_category(name))]

    @property
    def positive_class(self) -> str | None:
        """The first positive class that a manifest gives in place of the default, if any."""
        for classification in _find_in_each(self._outcomes, Classification).values():
            default = Classification.from_labels(classification.classes).positive
            if classification.positive and classification.positive != default:
                return self._convert_class(classification.positive)
        return None

    def _build_outcome(self) -> Outcome:
        first_outcome = next(iter(self._outcomes.values()))
        components = []
        for component in first_outcome.components:
            outcome = component.outcome
            if isinstance(outcome, Classification):
                outcome = Classification([], column=outcome.column)
            elif isinstance(outcome, Survival):
                # The one with delayed entry, if any cohort has that.
                widest = max(self._survivals.values(), key=lambda entry: len(entry.label_columns))
                if widest.resolved_time_unit != self._time_unit:
                    widest = replace(widest, time=outcome.time, time_unit=self._time_unit)
                outcome = widest
            components.append(outcome)
        return first_outcome.replace_components(components)

    def _get_time_factor(self, cohort: str) -> float:
        """Return the factor to the pool's unit. A cohort that states no unit is not converted."""
        unit = self._survivals[cohort].resolved_time_unit
        return DAYS_PER_UNIT[unit] / DAYS_PER_UNIT[self._time_unit] if unit else 1

    def _check_time_scales(self, cohorts: Sequence[Cohort]) -> None:
        """Raise if the converted times differ so much that some cohort's unit must be wrong."""
        medians = {}
        for cohort in cohorts:
            for component, _ in cohort.outcome.find_components(Survival):
                _, y = component.select_labelled_rows(cohort.y)
                if len(y):
                    medians[cohort.name] = np.median(y[:, 0]) * self._get_time_factor(cohort.name)
        are_units_stated = all(entry.resolved_time_unit for entry in self._survivals.values())
        if are_units_stated or not medians:
            return
        shortest, *_, longest = sorted([*medians, *medians], key=medians.__getitem__)
        if medians[longest] > MAX_MEDIAN_TIME_RATIO * medians[shortest]:
            raise MocatError(
                f"The cohorts' times seem to be in different units: the median is"
                f" {medians[shortest]:.4g} in {shortest}, and {medians[longest]:.4g} in {longest}."
                " Under `labels` in each cohort's manifest, add `time_unit`: days, weeks, months or"
                f" years. {format_accept_hint(TIME_SCALE_FINDING)}"
            )

    def convert_labels(self, cohort: str, labels: Iterable[str]) -> list[str]:
        """Return `labels`, which are non-empty labels of `cohort`, as labels of `outcome`."""
        labels = list(labels)
        source = self._outcomes[cohort]
        cells_by_component = []
        for component in self.outcome.components:
            outcome = component.outcome
            cells = convert_labels(labels, source, outcome) if component.suffix else labels
            if isinstance(outcome, Classification):
                cells = [cell and self._convert_class(cell) for cell in cells]
            elif isinstance(outcome, Survival):
                factor = self._get_time_factor(cohort)
                cells = [_convert_survival_label(cell, factor, outcome) for cell in cells]
            cells_by_component.append(cells)
        return list(map(LABEL_SEPARATOR.join, zip(*cells_by_component, strict=True)))

    def iter_conversions(self, cohort: str) -> Iterator[str]:
        """Yield a clause for each change to the labels of `cohort`."""
        for _, classification in self._outcomes[cohort].find_components(Classification):
            for name in classification.classes:
                if name != self._convert_class(name):
                    yield f"has the class '{name}', read as '{self._convert_class(name)}'"
        if self._time_unit:
            unit = self._survivals[cohort].resolved_time_unit
            if not unit:
                yield f"states no `time_unit`, so its times are read as {self._time_unit}"
            elif unit != self._time_unit:
                yield f"has times in {unit}, converted to {self._time_unit}"


def _convert_survival_label(label: str, factor: float, outcome: Survival) -> str:
    """Multiply the label's times by `factor`. Without delayed entry, its entry time is 0."""
    cell_count = len(outcome.label_columns)
    if not label:
        return LABEL_SEPARATOR * (cell_count - 1)
    cells = label.split(LABEL_SEPARATOR)
    cells += [""] * (cell_count - len(cells))
    return LABEL_SEPARATOR.join(
        cell if index == EVENT_CELL_INDEX else f"{float(cell or 0) * factor:.9g}"
        for index, cell in enumerate(cells)
    )


def _find_in_each[Kind: Outcome](
    outcomes: Mapping[str, Outcome], kind: type[Kind]
) -> dict[str, Kind]:
    """Return each cohort's component of the type `kind`, of which it has at most one."""
    return {
        cohort: component_outcome
        for cohort, outcome in outcomes.items()
        for _, component_outcome in outcome.find_components(kind)
    }


def _check_same_components(outcomes: Mapping[str, Outcome]) -> None:
    """Raise unless the outcomes are of the same kinds. Joint numbers also need the same names."""

    def list_keys(outcome: Outcome) -> Sequence[object]:
        if len(outcome.components) == 1:
            return [outcome.kind]
        return sorted(get_outcome_key(component.outcome) for component in outcome.components)

    (first_cohort, first_outcome), *others = outcomes.items()
    for cohort, outcome in others:
        if list_keys(outcome) != list_keys(first_outcome):
            raise MocatError(
                f"Pooled cohorts need the same outcomes, but {first_cohort} has {first_outcome},"
                f" and {cohort} has {outcome}. Name the same ones under `labels` in each manifest."
            )


def _check_class_names(classes_by_cohort: Mapping[str, set[str]]) -> None:
    """Raise if two cohorts each have a class that the other lacks, as synonyms would."""
    all_classes = set[str]().union(*classes_by_cohort.values())
    if not all_classes or all_classes in classes_by_cohort.values():
        return
    listing = "; ".join(
        f"{cohort} has {format_list(map(repr, sorted(classes)))}"
        for cohort, classes in classes_by_cohort.items()
    )
    raise MocatError(
        f"No cohort has all the classes, so one class may have several names: {listing}. Rename"
        " them under `labels` in a cohort's manifest, as in `classes: {NEW_NAME: ITS_LABEL}`, with"
        f" an entry for each of its classes. {format_accept_hint(CLASS_NAMES_FINDING)}"
    )
