"""The stored summaries and conformal scores have no exact value of one patient."""

import numpy as np
import pytest

from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.rounding import round_quantile
from mocat_mlops.outcomes.survival.outcome import Survival


@pytest.mark.parametrize(("mean", "deviation"), [(60, 12), (511, 200), (0, 50), (100_000, 30)])
def test_a_rounded_quantile_is_close_and_is_not_a_rare_value(mean, deviation):
    for seed in range(20):
        values = np.random.default_rng(seed).normal(mean, deviation, 41).round()
        for fraction in (0.25, 0.5, 0.75):
            rounded = round_quantile(values, fraction)
            assert np.sum(values == rounded) not in range(1, 5)
            assert abs(rounded - np.quantile(values, fraction)) <= values.std() / 10


def test_the_summaries_omit_the_median_patients_value():
    days = np.array([103.0, 257, 511, 733, 1409])
    survival = Survival("t", "e")
    y = np.c_[days, np.ones(5)]
    assert survival.summarise_targets(y).endswith("a median observed time of 511")
    assert Survival("os_days", "e").summarise_targets(y).endswith("of 511 days")
    assert survival.summarise_targets(y, deidentify=True).endswith("about 510")
    assert (
        Regression("x").summarise_targets(days, deidentify=True)
        == "x with median about 510 (quartiles 260 and 730)"
    )


def test_class_scores_are_rounded_down_to_a_histogram():
    probabilities = np.sort(np.random.default_rng(0).uniform(0.1, 0.9, 1000))
    predictions = np.c_[probabilities, 1 - probabilities]
    scores, absent_scores = Classification(["a", "b"]).compute_conformal_scores(
        np.zeros(1000, int), predictions
    )
    assert absent_scores == []
    assert len(set(scores)) <= 80
    assert np.all((probabilities - 0.01 <= scores) & (scores <= probabilities))


def test_regression_distances_are_rounded_up():
    y = np.random.default_rng(0).normal(size=1001)
    outcome = Regression("x").fit_targets(y)
    predictions = np.zeros((len(y), 1))
    conformal = outcome.compute_conformal_scores(y, predictions)
    assert all(distance == float(f"{distance:.2g}") for distance in conformal[2])
    assert 0.9 <= outcome.compute_coverage(y, predictions, conformal, 0.9)[0].mean() < 0.925
