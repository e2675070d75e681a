"""Calibration, ensemble weights and prediction sets, compared with references and simulations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from support.model_fitting import make_classification

from mocat_mlops.evaluation.intervals import compute_mean_interval
from mocat_mlops.outcomes.classification import conformal
from mocat_mlops.outcomes.classification.calibration import fit_confidence, fit_temperature
from mocat_mlops.outcomes.classification.metrics import compute_calibration_error


def apply_temperature(probabilities, temperature):
    return make_classification(probabilities.shape[1]).apply_calibration(
        probabilities, {"temperature": temperature}
    )


def simulate_patients(count, prior=(0, 0, 0), seed=0):
    """Return true probabilities, shape (count, class count), and labels drawn from them."""
    rng = np.random.default_rng(seed)
    true_probabilities = special.softmax(rng.normal(prior, 1.5, (count, len(prior))), axis=1)
    return true_probabilities, (true_probabilities.cumsum(1) < rng.random((count, 1))).sum(1)


@pytest.mark.parametrize("distortion", [0.4, 1, 3])
def test_fit_temperature_recovers_a_known_distortion(distortion):
    truth, labels = simulate_patients(20_000)
    temperature = fit_temperature(apply_temperature(truth, 1 / distortion), labels)
    assert temperature == pytest.approx(distortion, 0.04)


def test_binary_temperature_matches_logistic_regression_without_intercept():
    truth, labels = simulate_patients(5000, (0, 0))
    distorted = apply_temperature(truth, 1 / 2)
    reference = LogisticRegression(fit_intercept=False, alpha=0).fit(
        special.logit(distorted[:, 1:]), labels
    )
    assert 1 / fit_temperature(distorted, labels) == pytest.approx(reference.coef_[0, 0], 0.01)


def test_few_error_free_rows_do_not_calibrate_to_certainty():
    probabilities = np.repeat([[0.99, 0.01], [0.01, 0.99]], 8, axis=0)
    calibrated = apply_temperature(
        probabilities, fit_temperature(probabilities, probabilities.argmax(1))
    )
    assert calibrated.max() == pytest.approx(17 / 18, abs=1e-3)


def test_calibrated_accurate_model_keeps_temperature_near_one():
    temperatures = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        truth = special.softmax(rng.normal(0, 12, (400, 3)), axis=1)
        temperatures.append(fit_temperature(truth, (truth.cumsum(1) < rng.random((400, 1))).sum(1)))
    assert np.median(temperatures) == pytest.approx(1, abs=0.06)


def test_fit_confidence_recovers_slope_and_intercept():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 20_000)
    is_correct = rng.random(20_000) < special.expit(2 * logits + 1)
    assert fit_confidence(special.expit(logits), is_correct) == pytest.approx((2, 1), abs=0.08)


def test_ensemble_weights_minimise_log_loss():
    truth, labels = simulate_patients(5000)
    members = [
        apply_temperature(truth, 1 / 0.3),
        apply_temperature(truth, 1 / 4),
        simulate_patients(5000, seed=1)[0],
    ]
    label_probabilities = np.stack([member[np.arange(5000), labels] for member in members], 1)
    optimal_logits = optimize.minimize(
        lambda logits: -np.log(label_probabilities @ special.softmax(logits)).mean(), [0, 0, 0]
    ).x
    assert make_classification(3).objective.fit_mixture_weights(labels, members)[
        :, 0
    ] == pytest.approx(special.softmax(optimal_logits), abs=0.01)


def group_scores_by_class(probabilities, labels):
    return [sorted(probabilities[labels == code, code]) for code in range(probabilities.shape[1])]


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
def test_sets_cover_every_class_even_for_a_poor_model(coverage):
    coverages = []
    for seed in range(100):
        truth, labels = simulate_patients(2000, (2, 0, -0.5), seed)
        distorted = apply_temperature(truth, 1 / 0.3)
        thresholds = conformal.compute_set_thresholds(
            group_scores_by_class(distorted[:1000], labels[:1000]), coverage
        )
        is_in_set = (distorted >= thresholds)[1000:]
        coverages.append([is_in_set[labels[1000:] == code, code].mean() for code in range(3)])
        assert (
            conformal.build_prediction_sets(distorted, distorted.argmax(1), thresholds)
            .any(axis=1)
            .all()
        )
    assert np.mean(coverages, axis=0) == pytest.approx([coverage + 0.003] * 3, abs=0.01)


@pytest.mark.parametrize("prior", [(2, 2, -1, -1, -1), (2, 2, -1), (3, 0)])
def test_small_classes_do_not_reduce_coverage(prior):
    coverages = []
    for seed in range(200):
        truth, labels = simulate_patients(1100, prior, seed)
        if len(set(labels[:100])) == len(prior):
            thresholds = conformal.compute_set_thresholds(
                group_scores_by_class(truth[:100], labels[:100]), 0.9
            )
            members = conformal.build_prediction_sets(truth, truth.argmax(1), thresholds)
            coverages.append(members[np.arange(100, 1100), labels[100:]].mean())
    assert np.mean(coverages) > 0.9


def test_small_classes_use_a_pooled_threshold():
    large = (np.arange(1, 96) / 100).tolist()
    small = [0.2, 0.3, 0.9]
    smaller = [0.004, 0.5]
    assert conformal.compute_set_thresholds([large, small, smaller], 0.9).tolist() == [
        0.09,
        0.004,
        0.004,
    ]
    assert conformal.compute_set_thresholds([[0.5, 0.6], [0.7, 0.8]], 0.9).tolist() == [0, 0]


def test_calibration_error_matches_sklearn_calibration_curve():
    rng = np.random.default_rng(0)
    confidences = rng.uniform(0.3, 1, 500)
    is_correct = rng.random(500) < 0.7
    observed, predicted = calibration_curve(is_correct, confidences, n_bins=10, strategy="uniform")
    counts = np.histogram(confidences, np.linspace(0.3, 1, 8))[0]
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(
        counts @ abs(observed - predicted) / 500
    )


def test_mean_interval_matches_paired_t_test_by_patient():
    old_losses, new_losses = np.random.default_rng(0).exponential(size=(2, 40))
    expected = (
        stats.ttest_rel(new_losses, old_losses, alternative="greater").confidence_interval(0.95).low
    )
    assert compute_mean_interval(new_losses - old_losses, np.arange(40), 0.95).low == pytest.approx(
        expected
    )
    repeated_interval = compute_mean_interval(
        (new_losses - old_losses).repeat(3), np.arange(40).repeat(3), 0.95
    )
    assert repeated_interval.low == pytest.approx(expected)


def test_confnet_confidence_is_used_only_if_it_ranks_errors_better():
    truth, labels = simulate_patients(500)
    is_correct = truth.argmax(1) == labels
    noise = np.random.default_rng(0).random(500)
    objective = make_classification(3).objective
    for confidence, source in ((noise, "top_probability"), ((is_correct + noise) / 2, "confnet")):
        calibration = objective.fit_calibration(labels, truth, confidence)
        assert objective.build_calibrator(calibration).confidence == source


def test_null_model_check_uses_the_models_threshold():
    outcome = make_classification(2, "a")
    true_class_probabilities = [[0.45] * 39 + [0.6], [0.99] * 100]
    assert "found 1 of 40" in outcome.check_against_null_model(true_class_probabilities, None)
    assert (
        replace(outcome, threshold=0.2).check_against_null_model(true_class_probabilities, None)
        is None
    )
