"""Hazard ratios, odds ratios, slopes and survival tests, against R and on degenerate input."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from mocat_mlops.evaluation.decision_curves import compute_net_benefit, compute_survival_net_benefit
from mocat_mlops.evaluation.patient_data import PatientData, concatenate_patient_data
from mocat_mlops.evaluation.risk_groups import compare_risk_groups
from mocat_mlops.evaluation.score_association import assess_score_associations
from mocat_mlops.evaluation.survival_statistics import (
    compute_kaplan_meier_band,
    estimate_event_risk,
    estimate_follow_up_quantiles,
    estimate_time_quantiles,
)
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.outcomes.survival.targets import build_targets, get_entries, get_strata

REFERENCE = json.loads((Path(__file__).parents[1] / "references/associations.json").read_text())
ROWS = {
    name: np.array(values, str if name in ("site", "histology") else float)
    for name, values in REFERENCE["rows"].items()
}
DESIGNS = REFERENCE["designs"]
INDEPENDENT_DESIGNS = [name for name, design in DESIGNS.items() if not design["has_repeats"]]
SURVIVAL = Survival("time", "event", risk_thresholds=REFERENCE["cut_points"])
SCORES = ROWS["score"][:, None]
ROW_COUNT = len(SCORES)


def build_inputs(design_name, measure="hazard ratio"):
    """Return the outcome, the predictions and the patients of one of R's regressions."""
    design = DESIGNS[design_name]
    sites = ROWS["site"] if design["has_sites"] else np.full(ROW_COUNT, "")
    groups = ROWS["patient"] if design["has_repeats"] else np.arange(ROW_COUNT)
    entries = ROWS["entry"] if design["has_entry"] else None
    outcome, y, predictions = {
        "hazard ratio": (SURVIVAL, build_targets(ROWS["time"], ROWS["event"], entries), SCORES),
        "odds ratio": (
            Classification(["control", "case"], "case"),
            ROWS["case"].astype(int),
            expit(SCORES * [-1, 1]),
        ),
        "slope": (Regression("dose"), ROWS["dose"], SCORES),
    }[measure]
    clinical = {name: ROWS[name] for name in ("age", "histology")}
    patients = PatientData(outcome.attach_sites(y, sites), groups.astype(str), sites, clinical)
    return outcome, predictions, patients


def flatten_coefficients(coefficients):
    return np.array([[*coefficient.estimate, coefficient.p] for coefficient in coefficients])


def build_approx(expected):
    return pytest.approx(np.array(expected, float), rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("measure", ["hazard ratio", "odds ratio", "slope"])
@pytest.mark.parametrize("design_name", DESIGNS)
def test_unadjusted_and_adjusted_effects_match_r(design_name, measure):
    (association,) = assess_score_associations(*build_inputs(design_name, measure))
    effects = [association.score, *association.clinical]
    assert [effect.term.level for effect in effects] == ["", "", "clear", "mucinous"]
    for name, expected in DESIGNS[design_name]["measures"][measure].items():
        actual = flatten_coefficients(getattr(effect, name) for effect in effects)
        assert actual == build_approx(expected)


@pytest.mark.parametrize("design_name", DESIGNS)
def test_hazard_ratios_of_risk_groups_match_r(design_name):
    _, _, patients = build_inputs(design_name)
    _, *risk_groups = compare_risk_groups(SURVIVAL, patients.y, SCORES, patients.groups).risk_groups
    actual = flatten_coefficients(group.hazard_ratio for group in risk_groups)
    assert actual == build_approx(DESIGNS[design_name]["hazard_ratios"])


@pytest.mark.parametrize("design_name", INDEPENDENT_DESIGNS)
def test_log_rank_and_proportional_hazards_tests_match_r(design_name):
    expected = DESIGNS[design_name]
    _, _, patients = build_inputs(design_name)
    comparison = compare_risk_groups(SURVIVAL, patients.y, SCORES, patients.groups)
    assert comparison.log_rank == build_approx([expected["log_rank"], 2])
    (association,) = assess_score_associations(SURVIVAL, SCORES, patients)
    tests = [
        association.score.proportional_hazards,
        association.clinical[-1].proportional_hazards,
        association.global_proportional_hazards,
    ]
    actual = np.array([[*test, test.p] for test in tests])
    assert actual == build_approx(expected["proportional_hazards"])


@pytest.mark.parametrize("design_name", INDEPENDENT_DESIGNS)
def test_kaplan_meier_summaries_match_r(design_name):
    expected = DESIGNS[design_name]
    _, _, patients = build_inputs(design_name)
    y = patients.y
    risk_groups = compare_risk_groups(SURVIVAL, y, SCORES, patients.groups).risk_groups
    assert [group.median_time for group in risk_groups] == build_approx(expected["medians"])
    assert estimate_follow_up_quantiles(y, [0.25, 0.5, 0.75]) == build_approx(expected["follow_up"])
    band = compute_kaplan_meier_band(y, patients.groups, np.array(REFERENCE["times"]))
    assert band == build_approx(expected["band"])
    if not expected["has_entry"]:  # Vickers's formula assumes no delayed entry.
        thresholds = np.array(REFERENCE["thresholds"])
        benefits = compute_survival_net_benefit(y, expit(ROWS["score"]), thresholds, 4.5)
        assert benefits == build_approx(expected["net_benefit"])


def test_quantile_is_a_midpoint_on_a_plateau_and_nan_if_not_reached():
    y = build_targets([1, 2, 4, 9], [1, 1, 1, 0])
    assert estimate_time_quantiles(y, [0.3, 0.5, 0.9]) == build_approx([2, 3, np.nan])


@pytest.mark.parametrize("measure", ["hazard ratio", "odds ratio", "slope"])
def test_copies_of_each_sample_do_not_narrow_an_interval(measure):
    outcome, predictions, patients = build_inputs("strata", measure)
    widths = []
    for copy_count in (2, 8):
        rows = np.repeat(np.arange(ROW_COUNT), copy_count)
        (association,) = assess_score_associations(
            outcome, predictions[rows], patients.select_rows(rows)
        )
        widths.append(np.ptp(association.score.adjusted.estimate))
    _, low, high, _ = DESIGNS["strata"]["measures"][measure]["adjusted"][0]
    assert widths == pytest.approx([high - low] * 2, rel=0.15)


def test_copies_of_each_sample_change_neither_the_band_nor_the_log_rank_test():
    _, _, patients = build_inputs("ties")
    y = patients.y + np.c_[np.linspace(0, 0.5, ROW_COUNT), np.zeros(ROW_COUNT)]
    rows = np.repeat(np.arange(ROW_COUNT), 4)
    times = np.array(REFERENCE["times"])
    expected_band = compute_kaplan_meier_band(y, patients.groups, times)
    assert compute_kaplan_meier_band(y[rows], patients.groups[rows], times) == build_approx(
        expected_band
    )
    expected = compare_risk_groups(SURVIVAL, y, SCORES, patients.groups)
    actual = compare_risk_groups(SURVIVAL, y[rows], SCORES[rows], patients.groups[rows])
    assert actual.log_rank.statistic == pytest.approx(expected.log_rank.statistic, rel=0.03)


def test_cross_validation_widens_only_the_adjusted_score():
    inputs = build_inputs("ties", "slope")
    (tested,) = assess_score_associations(*inputs)
    (cross_validated,) = assess_score_associations(*inputs, is_cross_validated=True)
    width_ratio = np.ptp(cross_validated.score.adjusted.estimate) / np.ptp(
        tested.score.adjusted.estimate
    )
    assert width_ratio == pytest.approx(2**0.5)
    assert cross_validated.score.unadjusted == tested.score.unadjusted


def test_constant_collinear_and_separating_scores_have_no_estimate():
    outcome, predictions, patients = build_inputs("ties", "odds ratio")
    (constant,) = assess_score_associations(outcome, np.full_like(predictions, 0.5), patients)
    assert constant.score.unadjusted is None
    (collinear,) = assess_score_associations(
        outcome, predictions, replace(patients, clinical={"marker": 3 * ROWS["score"]})
    )
    assert collinear.score.unadjusted is not None
    assert collinear.score.adjusted is None
    separated_patients = replace(patients, y=(ROWS["score"] > 0).astype(int))
    (separating,) = assess_score_associations(outcome, predictions, separated_patients)
    assert separating.score.unadjusted is None


def test_risk_group_without_events_has_no_hazard_ratio_but_a_log_rank_test():
    y = build_targets(ROWS["time"], ROWS["event"] * (ROWS["score"] > REFERENCE["cut_points"][0]))
    comparison = compare_risk_groups(SURVIVAL, y, SCORES, np.arange(ROW_COUNT).astype(str))
    assert [group.hazard_ratio for group in comparison.risk_groups] == [None] * 3
    assert comparison.log_rank.p < 0.001


def test_variables_beyond_five_events_per_term_are_named_as_omitted():
    _, _, patients = build_inputs("ties")
    rows = np.flatnonzero(ROWS["event"])[:14]
    clinical = {"first": ROWS["dose"], "second": ROWS["entry"]}
    (association,) = assess_score_associations(
        SURVIVAL, SCORES[rows], replace(patients, clinical=clinical).select_rows(rows)
    )
    assert [effect.term.variable for effect in association.clinical] == ["first"]
    assert association.omitted_variables == ["second"]


def test_observed_risk_of_zero_has_an_exact_interval():
    y = build_targets(np.full(20, 9), np.zeros(20))
    estimate = estimate_event_risk(y, np.arange(20).astype(str), 5)
    assert estimate == pytest.approx((0, 0, 0.1684), abs=1e-4)


def test_concatenated_cohorts_are_strata_with_distinct_patients():
    _, _, delayed = build_inputs("strata_and_entry")
    plain = replace(build_inputs("ties")[2], clinical={})
    pooled = concatenate_patient_data({"first": delayed, "second": plain}, SURVIVAL)
    assert len(set(pooled.groups)) == 2 * ROW_COUNT
    assert get_strata(pooled.y).tolist() == [0] * ROW_COUNT + [1] * ROW_COUNT
    assert get_entries(pooled.y).tolist() == [*ROWS["entry"], *[0] * ROW_COUNT]
    assert np.isnan(pooled.clinical["age"][ROW_COUNT:]).all()
    assert set(pooled.clinical["histology"][ROW_COUNT:]) == {""}


def test_net_benefit_under_delayed_entry_is_that_of_the_whole_population():
    generator = np.random.default_rng(0)
    hazards = np.exp(1.5 * generator.normal(size=20_000))
    times = generator.exponential(1 / hazards)
    entries = generator.uniform(-0.5, 1.5, len(times)).clip(0)
    has_entered = entries < times
    risks = 1 - np.exp(-hazards)
    thresholds = np.array([0.3, 0.5, 0.7])
    y = build_targets(times, np.ones(len(times)), entries)[has_entered]
    actual = compute_survival_net_benefit(y, risks[has_entered], thresholds, 1)
    assert actual == pytest.approx(compute_net_benefit(times <= 1, risks, thresholds), abs=0.015)
