"""A score's association with the outcome, alone and adjusted for the clinical variables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from mocat_mlops.evaluation import regression_fits
from mocat_mlops.evaluation.added_value import CROSS_VALIDATION_VARIANCE_INFLATION
from mocat_mlops.evaluation.covariates import Term, encode_variable, select_independent_columns
from mocat_mlops.evaluation.intervals import MIN_GROUP_COUNT
from mocat_mlops.evaluation.patient_data import UNKNOWN_LEVEL, PatientData
from mocat_mlops.evaluation.regression_fits import Coefficient, FitRegression, Strata
from mocat_mlops.evaluation.survival_statistics import (
    ChiSquareTest,
    compute_proportional_hazards_tests,
)
from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.outcome import Survival

MIN_EVENTS_PER_TERM = 5  # Vittinghoff and McCulloch (2007)
MAX_TERM_COUNT = 40
MIN_PROBABILITY = 1e-7  # A prediction is rounded to this, so its logit is bounded.
HAZARD_RATIO = "hazard ratio"
ODDS_RATIO = "odds ratio"
SLOPE = "slope"
FIT_BY_MEASURE: dict[str, FitRegression] = {
    HAZARD_RATIO: regression_fits.fit_cox_regression,
    ODDS_RATIO: regression_fits.fit_logistic_regression,
    SLOPE: regression_fits.fit_linear_regression,
}


class TermEffect(NamedTuple):
    """A field is None where the rows do not define it."""

    term: Term
    unadjusted: Coefficient | None
    adjusted: Coefficient | None = None  # for the score and all the other variables
    # For the term's variable: in the adjusted Cox regression if there is one, and else alone.
    proportional_hazards: ChiSquareTest | None = None


class ScoreAssociation(NamedTuple):
    target_name: str  # the class or the label column that the score predicts
    measure: str  # a key of `FIT_BY_MEASURE`
    score: TermEffect  # per standard deviation within sites
    clinical: Sequence[TermEffect] = ()
    omitted_variables: Sequence[str] = ()  # those for which there are too few events
    global_proportional_hazards: ChiSquareTest | None = None


class _Target(NamedTuple):
    name: str
    measure: str
    y: Targets
    scores: Array
    event_count: int  # the patients that limit the number of terms


def assess_score_associations(
    outcome: Outcome,
    predictions: Array,
    patients: PatientData,
    is_cross_validated: bool = False,
) -> list[ScoreAssociation]:
    """Return an association for each component of `outcome`, or for each of over two classes.

    `predictions` must not have been fitted to these patients. Each regression is stratified by
    site. If `is_cross_validated`, the variance of the adjusted score is inflated, as in the test of
    added value.
    """
    inflation = CROSS_VALIDATION_VARIANCE_INFLATION if is_cross_validated else 1
    associations = []
    for component in outcome.components:
        has_label, y = component.select_labelled_rows(patients.y)
        labelled = patients.select_rows(has_label)
        if len(set(labelled.groups)) < MIN_GROUP_COUNT:
            continue
        outputs = predictions[has_label, component.column_slice].astype(float)
        for target in _iter_targets(component.outcome, y, outputs, labelled):
            associations.append(_assess_target(target, labelled, inflation))
    return associations


def _iter_targets(
    outcome: Outcome, y: Targets, predictions: Array, patients: PatientData
) -> Iterator[_Target]:
    groups = patients.groups
    if isinstance(outcome, Survival):
        event_count = outcome.count_events(y, groups)
        yield _Target(outcome.event, HAZARD_RATIO, y, predictions[:, 0], event_count)
    elif isinstance(outcome, Regression):
        yield _Target(outcome.number, SLOPE, y, predictions[:, 0], len(set(groups)))
    elif isinstance(outcome, Classification):
        logits = special.logit(predictions.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
        for code, name in enumerate(outcome.classes):
            if outcome.positive_code in (code, None):
                is_case = y == code
                event_count = min(len(set(groups[is_case])), len(set(groups[~is_case])))
                yield _Target(name, ODDS_RATIO, is_case.astype(float), logits[:, code], event_count)


def _assess_target(
    target: _Target, patients: PatientData, variance_inflation: float
) -> ScoreAssociation:
    if target.measure == HAZARD_RATIO:
        strata = targets.get_strata(target.y)
    else:
        strata = np.unique(targets.pool_small_sites(patients.sites), return_inverse=True)[1]
    score_term = Term("", target.scores)
    if target.event_count < MIN_EVENTS_PER_TERM or not _select_terms([score_term], strata):
        return ScoreAssociation(target.name, target.measure, TermEffect(score_term, None))
    score_term = Term("", target.scores / _compute_pooled_deviation(target.scores, strata))
    clinical_terms, omitted_variables = _select_clinical_terms(patients, strata, target.event_count)

    def fit_terms(terms: Sequence[Term]) -> regression_fits.RegressionFit:
        return FIT_BY_MEASURE[target.measure](
            target.y, _stack_terms(terms), strata, patients.groups
        )

    # The score is last, so it is the term that is dropped if the clinical variables determine it.
    terms = _select_terms([*clinical_terms, score_term], strata)
    columns_by_variable: dict[str, list[int]] = {}
    for index, term in enumerate(terms):
        columns_by_variable.setdefault(term.variable, []).append(index)
    fit = fit_terms(terms)
    tests: list[ChiSquareTest | None] = [None] * (len(columns_by_variable) + 1)
    if target.measure == HAZARD_RATIO:
        column_sets = [*columns_by_variable.values(), list(range(len(terms)))]
        tests = compute_proportional_hazards_tests(
            target.y, _stack_terms(terms), fit.coefficients, patients.groups, column_sets
        )

    score_effect = TermEffect(score_term, fit_terms([score_term]).summarise_coefficient(0))
    clinical_effects = []
    for columns, test in zip(columns_by_variable.values(), tests[:-1], strict=True):
        if terms[columns[0]] is score_term:
            adjusted = fit.summarise_coefficient(columns[0], variance_inflation)
            score_effect = score_effect._replace(
                adjusted=adjusted if clinical_terms else None, proportional_hazards=test
            )
            continue
        variable_fit = fit_terms([terms[column] for column in columns])
        clinical_effects += [
            TermEffect(
                terms[column],
                variable_fit.summarise_coefficient(index),
                fit.summarise_coefficient(column),
                test,
            )
            for index, column in enumerate(columns)
            if terms[column].level != UNKNOWN_LEVEL
        ]
    return ScoreAssociation(
        target.name, target.measure, score_effect, clinical_effects, omitted_variables, tests[-1]
    )


def _select_clinical_terms(
    patients: PatientData, strata: Strata, event_count: int
) -> tuple[list[Term], list[str]]:
    """Return the terms of the variables that `event_count` allows, and the other names."""
    max_term_count = min(event_count // MIN_EVENTS_PER_TERM - 1, MAX_TERM_COUNT)
    terms: list[Term] = []
    omitted_variables: list[str] = []
    for name, values in patients.clinical.items():
        if not omitted_variables:
            extended = _select_terms(
                [*terms, *encode_variable(name, values, patients.groups)], strata
            )
            if len(extended) <= max_term_count:
                terms = extended
                continue
        omitted_variables.append(name)
    return terms, omitted_variables


def _select_terms(terms: Sequence[Term], strata: Strata) -> list[Term]:
    """Return the `terms` that are not collinear with `strata` and the earlier ones."""
    indices = select_independent_columns(_stack_terms(terms), strata) if terms else []
    return [terms[index] for index in indices]


def _stack_terms(terms: Sequence[Term]) -> Array:
    return np.stack([term.values for term in terms], 1)


def _compute_pooled_deviation(scores: Array, strata: Strata) -> float:
    """Return the standard deviation within `strata`, which ignores a shift between sites."""
    means = np.bincount(strata, scores) / np.bincount(strata)
    residuals = scores - means[strata]
    return float(np.sqrt(residuals @ residuals / (len(scores) - len(means))))
