"""A site's labels rescale the baseline hazard, and the result is assessed out of fold."""

import numpy as np
import pytest

from mocat_mlops.adaptation.recalibration import cross_fit_baseline
from mocat_mlops.evaluation.adaptation import assess_out_of_fold
from mocat_mlops.outcomes.survival.outcome import Survival


def generate_cohort(row_count, rng, hazard_ratio=1):
    risk = rng.normal(0, 0.7, (row_count, 1))
    event_times = rng.exponential(1000 * np.exp(-risk[:, 0]) / hazard_ratio)
    censoring_times = rng.uniform(0, 3000, row_count)
    return np.c_[np.minimum(event_times, censoring_times), event_times < censoring_times], risk


@pytest.fixture(scope="module")
def parent():
    y, risk = generate_cohort(600, np.random.default_rng(0))
    return Survival("days", "died").fit_targets(y).fit_thresholds(y, risk)


@pytest.mark.parametrize(("hazard_ratio", "min_true_gain"), [(1, -0.002), (3, 0.04)])
def test_the_reported_gain_is_the_gain_on_new_patients(parent, hazard_ratio, min_true_gain):
    rng = np.random.default_rng(1)
    test_y, test_risk = generate_cohort(2000, rng, hazard_ratio)
    parent_score = parent.compute_brier_losses(test_y, test_risk).mean()
    reported_gains = []
    true_gains = []
    for _ in range(60):
        y, risk = generate_cohort(30, rng, hazard_ratio)
        adapted = parent.update_for_site(y, risk)
        out_of_fold = cross_fit_baseline(parent.components, y, risk, np.arange(30) % 5)
        row_gains = parent.compute_brier_losses(y, risk) - adapted.compute_brier_losses(
            y, out_of_fold
        )
        reported_gains.append(row_gains.mean())
        true_gains.append(parent_score - adapted.compute_brier_losses(test_y, test_risk).mean())
    assert np.mean(true_gains) > min_true_gain
    standard_error = np.std(reported_gains) / np.sqrt(60)
    assert np.mean(reported_gains) < np.mean(true_gains) + 2 * standard_error


def test_a_folds_baseline_ignores_its_labels_and_does_not_affect_the_ranking(parent):
    y, risk = generate_cohort(40, np.random.default_rng(2), hazard_ratio=3)
    folds = np.arange(40) % 5
    changed_y = np.where(folds[:, None] == 0, [3000, 0], y)
    survivals = []
    for labels in (changed_y, y):
        adapted = parent.update_for_site(labels, risk)
        out_of_fold = cross_fit_baseline(parent.components, labels, risk, folds)
        survivals.append(adapted.predict_survival(out_of_fold[folds == 0], np.array([500])))
    np.testing.assert_allclose(*survivals, atol=1e-5)

    groups = np.arange(40).astype(str)
    estimates = assess_out_of_fold(adapted, y, risk, out_of_fold, groups, 0.9).estimates
    assert estimates["c_index"].value == pytest.approx(parent.compute_metrics(y, risk)["c_index"])
    expected_brier = adapted.compute_brier_losses(y, out_of_fold).mean()
    assert estimates["integrated_brier"].value == pytest.approx(expected_brier)
