"""The survival outcome, compared with R's survival package on tied data, and on simulations."""

import json
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.commands import REPOSITORY

from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.survival import cox, metrics
from mocat_mlops.outcomes.survival.concordance import compute_concordances
from mocat_mlops.outcomes.survival.objective import fit_cox_path
from mocat_mlops.outcomes.survival.outcome import Survival

STORED = json.loads((REPOSITORY / "tests/references/survival.json").read_text())
R_REFERENCE = SimpleNamespace(**{name: np.array(values, float) for name, values in STORED.items()})
Y = np.c_[R_REFERENCE.time, R_REFERENCE.event]
OUTCOME = Survival("days", "died")

# Each row has a time, an event, a risk and a weight.
ROWS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 1), st.integers(-2, 2), st.integers(0, 3)),
    min_size=2,
    max_size=14,
).map(lambda rows: np.array(rows, float))


def test_cox_fit_matches_r():
    path = [np.full(3, inverse_penalty) for inverse_penalty in (1 / 20, 1 / 2, 1e12)]
    assert_allclose(
        fit_cox_path(R_REFERENCE.x, Y, path, 1e-16),
        [*R_REFERENCE.ridge, R_REFERENCE.coefficients],
        atol=1e-6,
    )
    assert_allclose(cox.fit_slope(Y, R_REFERENCE.risk, -20, 20), R_REFERENCE.slope, atol=1e-6)


def test_objective_ridge_path_is_close_to_r():
    *_, (weights, _) = OUTCOME.objective.fit_ridge_path(
        R_REFERENCE.x, Y, [np.full(3, 1 / 20), np.full(3, 1 / 2)]
    )
    assert_allclose(weights[:, 0], R_REFERENCE.ridge[1], atol=2e-3)


def test_likelihood_and_gradient_match_r():
    loss, gradient = cox.RiskSets(Y).compute_summed_loss(R_REFERENCE.risk)
    assert_allclose(-loss, R_REFERENCE.log_likelihood)
    assert_allclose(-gradient, R_REFERENCE.martingale, atol=1e-9)


def test_baseline_hazard_and_kaplan_meier_match_r():
    assert_allclose(
        cox.compute_baseline_hazard(Y, R_REFERENCE.risk, R_REFERENCE.times),
        R_REFERENCE.baseline,
    )
    assert_allclose(metrics.estimate_kaplan_meier(Y, R_REFERENCE.times), R_REFERENCE.kaplan_meier)


def test_harrell_and_uno_concordances_match_r():
    weights = np.stack([np.ones(len(Y)), R_REFERENCE.weights])
    for horizon, expected in zip((4, 9.5), R_REFERENCE.uno, strict=True):
        harrell, uno = compute_concordances(Y, R_REFERENCE.risk, weights, horizon)
        assert_allclose(
            [*harrell, uno[0]], [*R_REFERENCE.harrell, *R_REFERENCE.resampled_harrell, expected]
        )


def test_brier_score_matches_r():
    assert_allclose(
        metrics.compute_brier_scores(Y, R_REFERENCE.survival, R_REFERENCE.between).mean(0),
        R_REFERENCE.brier,
    )


def test_predicted_survival_matches_r():
    risk = R_REFERENCE.risk[:, None] * R_REFERENCE.slope
    outcome = OUTCOME.fit_targets(Y).fit_thresholds(Y, risk)
    survival = outcome.predict_survival(risk, R_REFERENCE.between)
    assert_allclose(survival[:, ::2], R_REFERENCE.survival[:, ::2], atol=1e-5)
    # The times 2.75 and 9.75 are inside grid cells, with the events at the times 3 and 10.
    assert_allclose(survival, R_REFERENCE.survival, atol=0.031)


def test_unrounded_survival_estimator_matches_r():
    risk = R_REFERENCE.risk * R_REFERENCE.slope
    hazards = cox.compute_baseline_hazard(Y, risk, R_REFERENCE.between)
    assert_allclose(np.exp(-np.outer(np.exp(risk), hazards)), R_REFERENCE.survival, atol=1e-6)


@pytest.mark.parametrize("row_count", [60, 100, 200])
@pytest.mark.parametrize("event_days", [(20, 200), (1500, 2400)])
def test_survival_is_flat_where_there_are_no_events(row_count, event_days):
    rng = np.random.default_rng(0)
    is_event = np.arange(row_count) < row_count // 5
    days = np.where(
        is_event, rng.integers(*event_days, row_count), rng.integers(2500, 3600, row_count)
    )
    y = np.c_[days, is_event].astype(float)
    times = np.array([10, 365, 1000, 1300, 2900])
    survival = OUTCOME.fit_targets(y).predict_survival(np.zeros((1, 1)), times)[0]
    assert_allclose(survival, metrics.estimate_kaplan_meier(y, times), atol=0.005)


@given(ROWS)
@settings(max_examples=60)
def test_harrells_c_matches_brute_force_pair_count(rows):
    concordant_weight = pair_weight = 0
    for (time, event, risk, weight), other in permutations(rows.tolist(), 2):
        if event and (other[0], -other[1]) > (time, -1):
            pair_weight += weight * other[3]
            concordant_weight += weight * other[3] * (np.sign(risk - other[2]) + 1) / 2
    concordance, _ = compute_concordances(rows[:, :2], rows[:, 2], rows[None, :, 3], 9)
    assert_allclose(concordance, concordant_weight / pair_weight if pair_weight else np.nan)


@given(ROWS)
@settings(max_examples=40)
def test_gradient_and_per_row_losses_are_consistent_with_the_total_loss(rows):
    y = rows[:, :2]
    risk = rows[:, 2]
    steps = 1e-5 * np.eye(len(rows))
    risk_sets = cox.RiskSets(y)
    loss, gradient = risk_sets.compute_summed_loss(risk)
    finite_differences = (
        risk_sets.compute_losses_and_gradient(risk + steps)[0]
        - risk_sets.compute_losses_and_gradient(risk - steps)[0]
    ).sum(1) / 2e-5
    assert_allclose(gradient, finite_differences, atol=1e-6)
    assert_allclose(
        risk_sets.compute_row_contributions(risk).sum(),
        loss - risk_sets.compute_summed_loss(0 * risk)[0],
        atol=1e-9,
    )
    # Otherwise the null model would have a loss of 0 with a wide interval.
    assert_allclose(risk_sets.compute_row_contributions(0 * risk + 7), 0, atol=1e-9)
    _, scores = OUTCOME.objective.compute_row_metrics(
        torch.tensor(risk)[None, :, None], torch.tensor(y)
    )
    expected = OUTCOME.compute_metrics(y, risk[:, None]).get("c_index", 0)
    assert float(scores.mean()) == pytest.approx(expected)


def simulate_survival(count, seed, unit=1.0):
    rng = np.random.RandomState(seed)
    risk = rng.normal(size=count)
    censoring_times = rng.uniform(0, 3, count)
    event_times = rng.exponential(np.exp(-risk))
    return np.c_[
        np.minimum(event_times, censoring_times) * unit, event_times < censoring_times
    ], risk[:, None]


@pytest.mark.parametrize("unit", [1e-6, 1, 365, 3e9])
def test_a_true_risk_gives_the_true_survival_in_any_units(unit):
    y, risk = simulate_survival(4000, 0, unit)
    stored = json.dumps(OUTCOME.fit_targets(y).fit_thresholds(y, risk).to_metadata())
    outcome = Outcome.from_metadata(json.loads(stored))
    new_risks = np.array([[-3.0], [0], [1]])
    _, groups, medians, probabilities = outcome.with_horizons([unit / 2]).format_output_columns(
        new_risks, new_risks, [], 0.9
    )
    assert groups == ["low", "intermediate", "high"]
    assert_allclose(probabilities, np.exp(-np.exp(new_risks[:, 0]) / 2), atol=0.02)
    assert medians[0] is None
    assert_allclose(medians[1:], unit * np.log(2) / np.exp([0, 1]), rtol=0.08)
    diagnostics = outcome.compute_diagnostics(*simulate_survival(4000, 1, unit))
    assert_allclose(list(diagnostics.values()), [1, 0], atol=0.08)


@pytest.mark.parametrize("step", [0.5, 1.4])
def test_heavy_ties_and_zero_times_give_valid_survival_curves(step):
    y, risk = simulate_survival(300, 2)
    y[:, 0] = y[:, 0] // step
    outcome = OUTCOME.fit_targets(y).fit_thresholds(y, risk)
    assert 0 < outcome.horizon <= outcome.times[-1]
    assert outcome.compute_metrics(y, risk).keys() == outcome.metrics.keys()
    times = np.linspace(0, outcome.times[-1], 7)
    assert (np.diff(outcome.predict_survival(risk, times)) <= 0).all()
    mean = outcome.predict_survival(risk, np.ones(1)).mean()
    assert mean == pytest.approx(metrics.estimate_kaplan_meier(y, np.ones(1))[0], abs=0.06)


def test_rows_without_an_event_have_no_concordance():
    y, risk = simulate_survival(50, 3)
    assert "c_index" not in OUTCOME.fit_targets(y).compute_metrics(y * [1, 0], risk)


@pytest.mark.parametrize("horizon", [0, -1, np.nan, 3.1])
def test_horizon_outside_the_follow_up_is_rejected(horizon):
    with pytest.raises(MocatError, match=r"outside what the follow-up supports.* 'days'"):
        OUTCOME.fit_targets(simulate_survival(200, 4)[0]).with_horizons([1, horizon])
