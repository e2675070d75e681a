"""The sections on hazard ratios, odds ratios and slopes: of risk groups, and of a model's score."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.evaluation.regression_fits import Coefficient
from mocat_mlops.evaluation.risk_groups import RiskGroupComparison, compare_risk_groups
from mocat_mlops.evaluation.score_association import (
    HAZARD_RATIO,
    MIN_EVENTS_PER_TERM,
    ODDS_RATIO,
    SLOPE,
    ScoreAssociation,
    TermEffect,
    assess_score_associations,
)
from mocat_mlops.evaluation.survival_statistics import ChiSquareTest
from mocat_mlops.outcomes.base import Outcome, Targets
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.formatting import (
    format_class_name,
    format_estimate,
    format_p_statement,
    format_p_value,
    format_time,
    join_words,
)
from mocat_mlops.reports.document.html import Section

REGRESSION_BY_MEASURE = {HAZARD_RATIO: "Cox", ODDS_RATIO: "logistic", SLOPE: "linear"}
SCORE_BY_MEASURE = {
    HAZARD_RATIO: "log hazard ratio",
    ODDS_RATIO: "log odds of the class",
    SLOPE: "value",
}
MAX_FIXED_POINT_RATIO = 1000
MIN_FIXED_POINT_RATIO = 0.01

Associations = Mapping[str, Sequence[ScoreAssociation]]  # by the model's title


def build_statistics_sections(
    patients: PatientData, assessments: Mapping[str, Assessment], is_cross_validated: bool = False
) -> list[Section]:
    """Return the sections on `assessments`, whose predictions are for the rows of `patients`."""
    associations = {
        title: assess_score_associations(
            assessment.outcome, assessment.predictions, patients, is_cross_validated
        )
        for title, assessment in assessments.items()
    }
    return [
        *_build_risk_group_sections(patients, assessments),
        *_build_association_sections(associations, patients, is_cross_validated),
    ]


def describe_statistics(
    outcome: Outcome, patients: PatientData, is_cross_validated: bool = False
) -> Iterator[str]:
    """Yield the sentences of a methods paragraph on these sections and on the horizons."""
    survival_components = outcome.find_components(Survival)
    for component, _ in survival_components:
        yield from _describe_risk_sets(component.select_labelled_rows(patients.y)[1])
        yield (
            "Follow-up was estimated by the reverse Kaplan-Meier method. Risk groups were compared"
            " by the log-rank test and by Cox regression, with Efron's method for ties."
            " Proportional hazards were tested on the Schoenfeld residuals (Grambsch and Therneau"
            " 1994). At each horizon, the time-dependent AUC and the Brier score were weighted by"
            " the inverse probability of censoring, and calibration and net benefit (Vickers et al."
            " 2008) were estimated from Kaplan-Meier curves."
        )
    adjustment = ", alone and adjusted for the clinical variables" if patients.clinical else ""
    yield f"The outcome was regressed on the model's score, per standard deviation{adjustment}."
    yield from _describe_regressions(patients, is_cross_validated)
    if survival_components and _has_repeated_samples(patients):
        yield (
            "The variances of the Kaplan-Meier curves and of both tests were multiplied by Kish's"
            " design effect."
        )


def _describe_risk_sets(y: Targets) -> Iterator[str]:
    if targets.is_stratified(y):
        yield (
            f"Risk sets and concordance were within {len(set(targets.get_strata(y)))} strata of"
            " sites, and absolute risks used one baseline hazard for all sites."
        )
    if targets.has_delayed_entry(y):
        yield "Each patient was at risk only from their time of entry (left truncation)."


def _is_stratified(patients: PatientData) -> bool:
    return len(set(targets.pool_small_sites(patients.sites))) > 1


def _has_repeated_samples(patients: PatientData) -> bool:
    return len(set(patients.groups)) < len(patients.groups)


def _describe_regressions(patients: PatientData, is_cross_validated: bool) -> Iterator[str]:
    if _is_stratified(patients):
        is_pooled = (targets.pool_small_sites(patients.sites) != patients.sites).any()
        pooling_clause = ", with the small sites as one stratum" if is_pooled else ""
        yield f"The regressions were stratified by site{pooling_clause}."
    if patients.clinical:
        yield "Any unknown clinical value had an indicator, and an unknown number took the mean."
    if _has_repeated_samples(patients):
        yield "Standard errors were cluster-robust, for the repeated samples of a patient."
    if is_cross_validated and patients.clinical:
        yield (
            "The scores were out-of-fold predictions, so the adjusted score's standard error was"
            " multiplied by √2."
        )


def _build_risk_group_sections(
    patients: PatientData, assessments: Mapping[str, Assessment]
) -> Iterator[Section]:
    comparisons = {}
    for title, assessment in assessments.items():
        for component, survival in assessment.outcome.find_components(Survival):
            has_label, y = component.select_labelled_rows(patients.y)
            predictions = assessment.predictions[has_label, component.column_slice]
            unit = survival.resolved_time_unit or survival.time
            if has_label.any():
                groups = patients.groups[has_label]
                comparisons[title] = compare_risk_groups(survival, y, predictions, groups)
    if not comparisons:
        return
    header = ["Model", "Risk group", "Samples", "Events", f"Median time ({unit})"]
    header += ["Hazard ratio (95% interval)", "p", "Log-rank test"]
    rows = [row for entry in comparisons.items() for row in _iter_risk_group_rows(*entry)]
    records = [
        {
            "model": title,
            "risk_group": group.name,
            "samples": group.sample_count,
            "events": group.event_count,
            "median_time": group.median_time,
            **_flatten_coefficient(group.hazard_ratio, "hazard_ratio"),
            **_flatten_test(comparison.log_rank, "log_rank"),
        }
        for title, comparison in comparisons.items()
        for group in comparison.risk_groups
    ]
    text = "The hazard ratios are not adjusted for the clinical variables."
    if _is_stratified(patients):
        text += " They and the log-rank test are stratified by site, and the medians are not."
    text += " NR is a median that was not reached."
    yield Section("Risk groups", [text], [header, *rows], csv_tables={"risk_groups.csv": records})


def _iter_risk_group_rows(title: str, comparison: RiskGroupComparison) -> Iterator[list[str]]:
    for index, group in enumerate(comparison.risk_groups):
        median = "-" if group.median_time is None else format_time(group.median_time)
        cells = [group.name, f"{group.sample_count:,}", f"{group.event_count:,}", median]
        if index:
            yield ["", *cells, *_format_coefficient(group.hazard_ratio, HAZARD_RATIO), ""]
        else:
            yield [title, *cells, "1 (reference)", "", _format_test(comparison.log_rank)]


def _build_association_sections(
    associations: Associations, patients: PatientData, is_cross_validated: bool
) -> Iterator[Section]:
    """Yield a table for each measure. Only the first model's has the clinical variables' rows."""
    entries = [
        (title, association)
        for title, model_associations in associations.items()
        for association in model_associations
    ]
    measures = list(dict.fromkeys(association.measure for _, association in entries))
    if not measures:
        return
    scores = ", or the predicted ".join(SCORE_BY_MEASURE[measure] for measure in measures)
    paragraphs = [
        f"The score is the predicted {scores}. SD is its standard deviation. Brackets hold 95%"
        f" intervals. {' '.join(_describe_regressions(patients, is_cross_validated))}".strip()
    ]
    if patients.clinical:
        paragraphs.append(
            "An adjusted estimate is from one regression on the score and the clinical variables."
            " A score may itself use those variables. Its adjusted estimate then does not show that"
            " the omics add to them, and theirs is only what the score leaves over, which can be"
            " reversed. A dash is an estimate that these patients do not define."
        )
    records = [record for entry in entries for record in _iter_association_records(*entry)]
    yield Section("The score and the outcome", paragraphs, csv_tables={"associations.csv": records})
    for measure in measures:
        yield _build_measure_section(
            [entry for entry in entries if entry[1].measure == measure], bool(patients.clinical)
        )


def _build_measure_section(
    entries: Sequence[tuple[str, ScoreAssociation]], has_clinical: bool
) -> Section:
    first_title, first = entries[0]
    measure = first.measure
    has_one_target = len({association.target_name for _, association in entries}) == 1
    labelled_effects = []
    for title, association in entries:
        target = "" if has_one_target else f" for {_format_target(association)}"
        labelled_effects.append((f"{title}: score{target}, per SD", association.score))
        if has_one_target and association is first:
            labelled_effects += [(_format_term(effect), effect) for effect in first.clinical]
    header = ["", f"Unadjusted {measure}", "p"]
    header += [f"Adjusted {measure}", "p"] if has_clinical else []
    header += ["Proportional hazards, p"] if measure == HAZARD_RATIO else []
    rows = []
    for label, effect in labelled_effects:
        row = [label, *_format_coefficient(effect.unadjusted, measure)]
        row += _format_coefficient(effect.adjusted, measure) if has_clinical else []
        if measure == HAZARD_RATIO:
            test = effect.proportional_hazards
            row.append(format_p_value(test.p) if test else "-")
        rows.append(row)
    target = _format_target(first) if has_one_target else "each outcome"
    if measure == ODDS_RATIO and not has_one_target:
        target = "each class against the rest"
    sentences = [f"By {REGRESSION_BY_MEASURE[measure]} regression, for {target}."]
    if first.clinical and has_one_target and len(entries) > 1:
        sentences.append(f"The clinical variables are adjusted for the score of {first_title}.")
    if test := first.global_proportional_hazards:
        sentences.append(
            f"The global test of proportional hazards gives {_format_test(test)}. A small p means"
            " that a hazard ratio changes with time, and is an average over the follow-up."
        )
    omitted = dict.fromkeys(name for _, entry in entries for name in entry.omitted_variables)
    if omitted:
        scope = "there is no adjustment" if has_one_target else "some rows have no adjustment"
        sentences.append(
            f"A term needs {MIN_EVENTS_PER_TERM} {'patients' if measure == SLOPE else 'events'}, so"
            f" {scope} for {join_words(list(omitted))}."
        )
    return Section("", [" ".join(sentences)], [header, *rows])


def _format_target(association: ScoreAssociation) -> str:
    name = association.target_name
    return format_class_name(name) if association.measure == ODDS_RATIO else name


def _format_term(effect: TermEffect) -> str:
    term = effect.term
    if term.level:
        return f"{term.variable}: {term.level}, against {term.reference_level}"
    return f"{term.variable}, per unit"


def _format_coefficient(coefficient: Coefficient | None, measure: str) -> list[str]:
    """Return the cells of the estimate and of its p value."""
    if coefficient is None:
        return ["-", "-"]
    _, low, high = coefficient.estimate
    format_spec = ".3g"
    if measure == SLOPE:
        format_spec = ""
    elif low >= MIN_FIXED_POINT_RATIO and high < MAX_FIXED_POINT_RATIO:
        format_spec = ".2f" if high - low >= 0.1 else ".3f"
    return [format_estimate(coefficient.estimate, format_spec), format_p_value(coefficient.p)]


def _format_test(test: ChiSquareTest | None) -> str:
    if test is None:
        return "-"
    return f"χ² = {test.statistic:.1f}, {test.degrees_of_freedom} df, {format_p_statement(test.p)}"


def _iter_association_records(
    title: str, association: ScoreAssociation
) -> Iterator[dict[str, Any]]:
    for effect in (association.score, *association.clinical):
        yield {
            "model": title,
            "outcome": association.target_name,
            "measure": association.measure,
            "term": "score, per SD" if effect is association.score else _format_term(effect),
            **_flatten_coefficient(effect.unadjusted, "unadjusted"),
            **_flatten_coefficient(effect.adjusted, "adjusted"),
            **_flatten_test(effect.proportional_hazards, "proportional_hazards"),
        }


def _flatten_coefficient(coefficient: Coefficient | None, name: str) -> dict[str, float | None]:
    values = (*coefficient.estimate, coefficient.p) if coefficient else (None,) * 4
    return dict(zip((name, f"{name}_low", f"{name}_high", f"{name}_p"), values, strict=True))


def _flatten_test(test: ChiSquareTest | None, name: str) -> dict[str, float]:
    if test is None:
        return {}
    return {
        f"{name}_chi_square": test.statistic,
        f"{name}_df": test.degrees_of_freedom,
        f"{name}_p": test.p,
    }
