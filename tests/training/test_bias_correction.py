"""Bias-corrected cross-validated metrics, on candidates with a known signal strength."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from mocat_mlops.evaluation.intervals import compute_wilson_interval, draw_bootstrap_weights
from mocat_mlops.models.base import OutOfFold
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.training import bias_correction

ROW_COUNT = 80
PATIENT_IDS = np.arange(ROW_COUNT).astype(str)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(bias_correction, "MAX_RESAMPLES", bias_correction.MIN_RESAMPLES)


def simulate_candidates(outcome_class, candidate_count=1, signal_strength=1):
    """Return an outcome, its `y`, and each candidate's predictions."""
    rng = np.random.RandomState(0)
    signal, noise = rng.normal(size=(2, ROW_COUNT))
    candidate_predictions = (
        signal_strength * signal[:, None] + rng.normal(size=(candidate_count, ROW_COUNT, 1))
    ) / 2
    if outcome_class is Classification:
        probabilities = softmax(
            np.concatenate([0 * candidate_predictions, candidate_predictions], 2), 2
        )
        return Classification(["a", "b"], "b"), (signal + noise > 0) * 1, probabilities
    if outcome_class is Regression:
        return Regression("x").fit_targets(signal + noise), signal + noise, candidate_predictions
    y = np.c_[rng.exponential(np.exp(-signal)), noise < 0.5]
    return Survival("t", "e").fit_targets(y), y, candidate_predictions


def assess_candidates(outcome, y, candidate_predictions):
    model = SimpleNamespace(
        estimator=SimpleNamespace(name="m", is_registered=lambda: True),
        trials=[SimpleNamespace(candidate_predictions=candidate_predictions)],
        **dict.fromkeys(("variants", "members", "alternatives"), ()),
        clinical_predictions=None,
        validation=candidate_predictions[0],
        outcome=outcome,
    )
    data = SimpleNamespace(outcome=outcome, y=y, groups=PATIENT_IDS, cancel=CancellationToken())
    return bias_correction.estimate_bias_corrected_metrics([model], data)[0]


@pytest.mark.parametrize("outcome_class", [Classification, Regression, Survival])
def test_resample_selection_matches_exact_recalibration(outcome_class):
    outcome, y, candidate_predictions = simulate_candidates(
        outcome_class, candidate_count=20, signal_strength=0
    )
    draws = draw_bootstrap_weights(PATIENT_IDS, 12)
    resampled_losses = bias_correction._compute_candidate_losses(
        outcome.components[0], y, candidate_predictions, draws
    )
    is_same_choice = []
    for losses, counts in zip(resampled_losses.T, draws.astype(int), strict=True):
        rows = np.repeat(np.arange(ROW_COUNT), counts)
        calibrated = [
            OutOfFold(candidate[rows]).with_calibration(outcome, y[rows]).predictions
            for candidate in candidate_predictions
        ]
        exact_losses = [
            outcome.compute_losses(y[rows], candidate).mean() for candidate in calibrated
        ]
        is_same_choice.append(losses.argmin() == np.argmin(exact_losses))
    assert sum(is_same_choice) >= 10


def test_corrected_cox_loss_is_not_biased_by_small_out_of_bag_risk_sets():
    outcome, y, candidate_predictions = simulate_candidates(Survival, signal_strength=3)
    assessment = assess_candidates(outcome, y, candidate_predictions)
    full_cohort_loss = outcome.compute_metrics(y, assessment.predictions)["cox_loss"]
    assert assessment.estimates["cox_loss"].value == pytest.approx(full_cohort_loss, abs=0.01)


def test_coverage_interval_counts_only_patients_with_a_numeric_label():
    regression, numeric_y, candidate_predictions = simulate_candidates(Regression)
    survival, y, risks = simulate_candidates(Survival)
    numeric_y[30:] = np.nan
    assessment = assess_candidates(
        Joint([regression, survival]),
        np.c_[numeric_y, y],
        np.concatenate([candidate_predictions, risks], 2),
    )
    assert assessment.estimates["coverage"] == compute_wilson_interval(
        assessment.estimates["coverage"].value, 30
    )
