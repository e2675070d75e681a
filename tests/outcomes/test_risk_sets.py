"""Strata, delayed entry and the metrics at horizons, compared with R and with simulations."""

import json
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.commands import REPOSITORY

from mocat_mlops.errors import MocatError
from mocat_mlops.models.linear import Ridge
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival import concordance, cox, metrics, targets
from mocat_mlops.outcomes.survival.horizons import compute_horizon_metrics, format_metric_name
from mocat_mlops.outcomes.survival.objective import fit_cox_path
from mocat_mlops.outcomes.survival.outcome import Survival

STORED = json.loads((REPOSITORY / "tests/references/risk_sets.json").read_text())
OUTCOME = Survival("days", "died")


def load_arrays(name):
    return SimpleNamespace(**{key: np.array(values, float) for key, values in STORED[name].items()})


INPUTS = load_arrays("inputs")
Y_BY_DESIGN = {
    "plain": targets.build_targets(INPUTS.time, INPUTS.event),
    "strata": targets.build_targets(INPUTS.time, INPUTS.event, strata=INPUTS.site),
    "entry": targets.build_targets(INPUTS.time, INPUTS.event, INPUTS.entry),
    "both": targets.build_targets(INPUTS.time, INPUTS.event, INPUTS.entry, INPUTS.site),
}
each_design = pytest.mark.parametrize(
    ("y", "expected"),
    [pytest.param(y, load_arrays(design), id=design) for design, y in Y_BY_DESIGN.items()],
)


def compute_reference_metric(y, metric, rows=slice(None)):
    risk = INPUTS.risk[rows]
    scores = compute_horizon_metrics(
        y[rows], risk, INPUTS.survival[rows], INPUTS.horizons, np.ones((1, len(risk)))
    )
    return np.array([scores[format_metric_name(metric, time)][0] for time in INPUTS.horizons])


@each_design
def test_cox_fit_matches_r(y, expected):
    ridge, unpenalised = fit_cox_path(INPUTS.x, y, [np.full(2, 1 / 5), np.full(2, 1e12)], 1e-16)
    assert_allclose([ridge, unpenalised], [expected.ridge, expected.coefficients], atol=1e-6)
    assert_allclose(cox.fit_slope(y, INPUTS.risk, -20, 20), expected.slope, atol=1e-6)


@each_design
def test_likelihood_and_its_derivatives_match_r(y, expected):
    risk_sets = cox.RiskSets(y)
    loss, gradient = risk_sets.compute_summed_loss(INPUTS.risk)
    assert_allclose(-loss, expected.log_likelihood)
    assert_allclose(-gradient, expected.martingale, atol=1e-8)
    fitted_risk = INPUTS.x @ expected.coefficients
    _, covariances = risk_sets.compute_event_moments(fitted_risk, INPUTS.x)
    assert_allclose(covariances.sum(0), expected.information, atol=1e-6)
    residuals = risk_sets.compute_score_residuals(fitted_risk, INPUTS.x)
    assert_allclose(residuals, expected.score_residuals, atol=1e-7)


@each_design
def test_pooled_curves_match_r(y, expected):
    assert_allclose(cox.compute_baseline_hazard(y, INPUTS.risk, INPUTS.horizons), expected.baseline)
    assert_allclose(metrics.estimate_kaplan_meier(y, INPUTS.horizons), expected.kaplan_meier)


@each_design
@pytest.mark.parametrize("dense_pair_count", [30, concordance.MAX_DENSE_PAIR_COUNT])
def test_concordances_match_r(y, expected, dense_pair_count, monkeypatch):
    monkeypatch.setattr(concordance, "MAX_DENSE_PAIR_COUNT", dense_pair_count)
    weights = np.stack([np.ones(len(y)), INPUTS.weights])
    harrell, uno = concordance.compute_concordances(y, INPUTS.risk, weights, INPUTS.horizons[1])
    assert_allclose(harrell, [*expected.harrell, *expected.resampled_harrell])
    assert_allclose(uno[0], expected.uno)


def test_stratified_uno_c_matches_the_built_in_weights_of_r():
    weights = np.ones((1, len(INPUTS.risk)))
    y = Y_BY_DESIGN["strata"]
    _, uno = concordance.compute_concordances(y, INPUTS.risk, weights, INPUTS.horizons[1])
    assert_allclose(uno, STORED["uno_by_stratum"])


@each_design
def test_horizon_weights_and_auc_match_r(y, expected):
    assert_allclose(metrics.compute_horizon_weights(y, INPUTS.horizons), expected.horizon_weights)
    assert_allclose(compute_reference_metric(y, "auc"), expected.auc)


@pytest.mark.parametrize("metric", ["auc", "brier", "null_brier", "scaled_brier"])
def test_horizon_metrics_match_riskregression(metric):
    actual = compute_reference_metric(Y_BY_DESIGN["plain"], metric)
    assert_allclose(actual, STORED["pooled_scores"][metric])


def test_stratified_brier_score_is_the_mean_of_the_sites_scores_in_riskregression():
    _, sizes = np.unique(INPUTS.site, return_counts=True)
    expected = np.average([scores["brier"] for scores in STORED["site_scores"]], 0, sizes)
    assert_allclose(compute_reference_metric(Y_BY_DESIGN["strata"], "brier"), expected)


def test_calibration_ratio_is_the_kaplan_meier_risk_over_the_mean_predicted_risk():
    expected = (1 - load_arrays("plain").kaplan_meier) / (1 - INPUTS.survival.mean(0))
    assert_allclose(compute_reference_metric(Y_BY_DESIGN["plain"], "calibration_ratio"), expected)


# Each row has an entry, a duration, an event, a stratum and a risk.
@given(
    st.lists(
        st.tuples(*(st.integers(0, high) for high in (3, 3, 1, 2, 2))), min_size=2, max_size=14
    )
)
@settings(max_examples=40)
def test_harrells_c_matches_brute_force_pair_count(rows):
    entries, durations, events, strata, risk = np.array(rows, float).T
    times = entries + np.maximum(durations, entries > 0)
    y = targets.build_targets(times, events, entries, strata)
    pair_scores = [
        (np.sign(risk[first] - risk[second]) + 1) / 2
        for first, second in permutations(range(len(y)), 2)
        if events[first]
        and strata[first] == strata[second]
        and (times[second], -events[second]) > (times[first], -1)
        and (entries[second] < times[first] or not entries[second])
    ]
    expected = np.mean(pair_scores) if pair_scores else np.nan
    harrell, _ = concordance.compute_concordances(y, risk, np.ones((1, len(y))), 9)
    assert_allclose(harrell, expected)
    _, row_scores = OUTCOME.objective.compute_row_metrics(
        torch.tensor(risk)[None, :, None], torch.tensor(y)
    )
    assert float(row_scores.mean()) == pytest.approx(np.nan_to_num(expected))


def test_a_site_offset_changes_no_loss_ranking_or_screening_statistic():
    y = Y_BY_DESIGN["both"]
    offsets = np.array([0, 3, -2, 1])[INPUTS.site.astype(int), None]
    outcome = OUTCOME.fit_targets(y)
    before, after = (
        outcome.compute_metrics(y, INPUTS.risk[:, None] + shift) for shift in (0, offsets)
    )
    for name in ("c_index", "uno_c", "cox_loss"):
        assert after[name] == pytest.approx(before[name])
    before, after = (
        outcome.objective.compute_feature_scores(torch.tensor(INPUTS.x + shift), torch.tensor(y))[0]
        for shift in (0, offsets)
    )
    assert_allclose(after, before, rtol=1e-5)


def test_a_site_whose_follow_up_ends_before_the_horizon_has_no_weight():
    y = Y_BY_DESIGN["strata"].copy()
    is_short = INPUTS.site == 1
    y[is_short & (y[:, 0] > 3), :2] = 3, 0
    for metric in ("auc", "brier", "null_brier", "calibration_ratio"):
        assert_allclose(
            compute_reference_metric(y, metric), compute_reference_metric(y, metric, ~is_short)
        )


@pytest.mark.parametrize(
    ("site_sizes", "expected"),
    [
        ([500, 250, 40, 15], [15, 40, 250, 500]),
        ([200, 100, 50, 6, 3], [9, 50, 100, 200]),
        ([120, 30, *[6] * 40], [120, 270]),
        ([8] * 40, [320]),
    ],
)
def test_small_sites_share_one_stratum(site_sizes, expected):
    sites = np.repeat(np.arange(len(site_sizes)), site_sizes).astype(str)
    y = OUTCOME.attach_sites(np.ones((len(sites), 2)), sites)
    assert sorted(map(len, targets.iter_strata(y))) == expected


def test_a_joint_outcome_passes_entry_and_sites_to_its_survival_component():
    y = Y_BY_DESIGN["both"]
    labels = [f"1\t{time}\t{event}\t{entry}" for time, event, entry in y[:, :3]]
    outcome = Joint([Regression("age"), OUTCOME])
    joint_y = outcome.attach_sites(
        outcome.encode_labels([*labels, "2\t\t\t"]), np.r_[INPUTS.site, 1].astype(str)
    )
    has_label, survival_y = outcome.components[-1].select_labelled_rows(joint_y)
    assert not has_label[-1]
    assert_array_equal(survival_y, y)
    network_targets = outcome.fit_targets(joint_y).objective.encode_network_targets(
        torch.tensor(joint_y)
    )
    assert_allclose(network_targets[:-1, 1], cox.RiskSets(y).compute_exposure(), rtol=1e-6)


@pytest.mark.parametrize("entry", [np.nan, -1, 5, 6])
def test_an_estimator_rejects_an_entry_that_is_not_before_its_time(entry):
    y = Y_BY_DESIGN["entry"].copy()
    y[3] = 5, 1, entry
    with pytest.raises(MocatError, match=f"Row 3 of y has the entry {entry} and the time 5"):
        Ridge(outcome=OUTCOME).fit(INPUTS.x, y)


def simulate_delayed_entry(row_count, seed):
    """Return the features and targets of those who survive to their entry. The hazard is exp(x)."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 1))
    event_times = rng.exponential(np.exp(-features[:, 0]))
    entries = rng.uniform(-0.3, 1.5, row_count).clip(0)
    censoring_times = entries + rng.uniform(0, 3, row_count)
    times = np.minimum(event_times, censoring_times)
    y = targets.build_targets(times, event_times < censoring_times, entries)
    return features[entries < times], y[entries < times]


def test_survival_is_unbiased_with_delayed_entry_and_biased_if_it_is_ignored():
    features, y = simulate_delayed_entry(8000, 0)
    new_features = np.array([[-1.0], [0], [1]])
    times = np.array([0.5, 1])
    expected = np.exp(-np.exp(new_features) * times)

    def compute_errors(y):
        model = Ridge(outcome=OUTCOME).fit(features, y)
        outcome = model.outcome_.fit_thresholds(y, model.predict_outputs(features))
        return outcome.predict_survival(model.predict_outputs(new_features), times) - expected

    assert abs(compute_errors(y)).max() < 0.03
    assert compute_errors(y[:, :2]).min() > 0.08


def test_metrics_with_delayed_entry_estimate_those_of_the_whole_population():
    def compute_metrics(features, y):
        outcome = replace(OUTCOME, times=[0, 5], hazards=[0, 5], metric_horizons=[1])
        return outcome.compute_metrics(y, features) | outcome.compute_diagnostics(y, features)

    rng = np.random.default_rng(1)
    features = rng.normal(size=(8000, 1))
    uncensored_y = targets.build_targets(rng.exponential(np.exp(-features[:, 0])), np.ones(8000))
    expected = compute_metrics(features, uncensored_y)
    features, y = simulate_delayed_entry(12000, 2)
    actual = compute_metrics(features, y)
    for name in ("uno_c", "integrated_brier", "auc_at_1", "brier_at_1", "null_brier_at_1"):
        assert actual[name] == pytest.approx(expected[name], abs=0.015)
    assert actual["calibration_ratio_at_1"] == pytest.approx(1, abs=0.03)
    assert actual["calibration_intercept"] == pytest.approx(0, abs=0.04)
    assert compute_metrics(features, y[:, :2])["calibration_ratio_at_1"] < 0.7


@pytest.mark.parametrize(
    ("time_column", "scale", "expected"),
    [("days", 100, [365, 1096]), ("months", 10, [12, 36, 60]), ("time", 1, [15])],
)
def test_default_horizons_are_the_years_that_the_follow_up_supports(time_column, scale, expected):
    y = targets.scale_times(Y_BY_DESIGN["plain"], scale)
    outcome = Survival(time_column, "died").fit_targets(y).with_metric_horizons([], y)
    assert outcome.metric_horizons == expected


@pytest.mark.parametrize("horizon", [0, -1, np.nan, 40])
def test_metric_horizon_outside_the_follow_up_is_rejected(horizon):
    y = Y_BY_DESIGN["plain"]
    with pytest.raises(MocatError, match=r"outside what the follow-up supports.* 'days'"):
        OUTCOME.fit_targets(y).with_metric_horizons([4, horizon], y)


def test_metric_horizon_is_rejected_without_survival():
    with pytest.raises(MocatError, match="A horizon is for survival"):
        Regression("age").with_metric_horizons([4], np.arange(5.0))
