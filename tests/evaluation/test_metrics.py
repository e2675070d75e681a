"""Metrics and their intervals, compared with scikit-learn, SciPy and Wilson's formula."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from support.model_fitting import make_classification

from mocat_mlops.evaluation import intervals
from mocat_mlops.evaluation.assessment import align_horizons
from mocat_mlops.evaluation.subset_metrics import SubsetMetrics, compute_subset_metrics
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import BRIER_TIME_FRACTIONS, Survival


def make_outcome(probabilities, positive):
    return make_classification(probabilities.shape[1], None if positive is None else "ab"[positive])


def compute_scores(labels, probabilities, positive):
    return make_outcome(probabilities, positive).compute_metrics(labels, probabilities)


def compute_estimates(labels, probabilities, positive, groups):
    arguments = make_outcome(probabilities, positive), labels, probabilities, groups
    return intervals.estimate_metrics(*arguments, intervals.bootstrap_metrics(*arguments))


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(
    ("name", "trial_count"), [("tpr", 30), ("tnr", 10), ("accuracy", 40), ("auc", 10)]
)
def test_perfect_score_has_exact_binomial_bound_for_its_patient_count(name, trial_count, repeats):
    y = np.repeat([0, 1], [10, 30]).repeat(repeats)
    groups = np.arange(40).repeat(repeats)
    estimate = intervals.compute_boundary_interval(
        1, name, make_classification(2, "b"), y, np.eye(2)[y], groups
    )
    assert estimate == pytest.approx(
        (1, *stats.binomtest(trial_count, trial_count).proportion_ci())
    )


def test_unbounded_metric_gets_no_boundary_interval():
    y = np.arange(20.0)
    assert intervals.compute_boundary_interval(7, "rmse", Regression("x"), y, y[:, None], y) == (
        7,
        7,
        7,
    )


def generate_predictions(class_count, seed, row_count=120):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    # Integer weights produce tied probabilities.
    weights = rng.integers(1, 6, (row_count, class_count)) + 2 * np.eye(class_count)[labels]
    return labels, weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("positive", [0, 1])
def test_binary_metrics_match_sklearn(seed, positive):
    labels, probabilities = generate_predictions(2, seed)
    is_positive = labels == positive
    is_predicted_positive = probabilities.argmax(1) == positive
    tn, fp, fn, tp = metrics.confusion_matrix(is_positive, is_predicted_positive).ravel()
    assert compute_scores(labels, probabilities, positive) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(is_positive, is_predicted_positive),
            "auc": metrics.roc_auc_score(is_positive, probabilities[:, positive]),
            "log_loss": metrics.log_loss(labels, probabilities),
            "brier": brier_score_loss(is_positive, probabilities[:, positive]),
            "f1": metrics.f1_score(is_positive, is_predicted_positive),
            "f1_macro": metrics.f1_score(is_positive, is_predicted_positive, average="macro"),
            "f1_weighted": metrics.f1_score(is_positive, is_predicted_positive, average="weighted"),
            "tpr": metrics.recall_score(is_positive, is_predicted_positive),
            "ppv": metrics.precision_score(is_positive, is_predicted_positive),
            "tnr": tn / (tn + fp),
            "npv": tn / (tn + fn),
            "fpr": fp / (fp + tn),
            "fnr": fn / (fn + tp),
            "fdr": fp / (fp + tp),
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_multiclass_metrics_match_sklearn(seed):
    labels, probabilities = generate_predictions(4, seed)
    actual = compute_scores(labels, probabilities, None)
    predicted = probabilities.argmax(1)
    expected = {
        "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "f1_macro": metrics.f1_score(labels, predicted, average="macro"),
        "f1_weighted": metrics.f1_score(labels, predicted, average="weighted"),
        "tpr": metrics.recall_score(labels, predicted, average="macro"),
        "log_loss": metrics.log_loss(labels, probabilities),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_unpredicted_class_does_not_increase_precision():
    labels = np.array([0, 0, 1, 1, 2])
    predicted = np.array([0, 0, 1, 1, 1])
    actual = compute_scores(labels, np.eye(3)[predicted], None)
    expected = metrics.precision_score(labels, predicted, average="macro", zero_division=0)
    assert (actual["ppv"], actual["fdr"]) == pytest.approx((expected, 1 - expected))


def test_undefined_metrics_are_omitted():
    actual = compute_estimates(np.ones(3, int), np.tile([0.2, 0.8], (3, 1)), 1, np.arange(3))
    assert not {"auc", "tnr", "npv"} & set(actual)


def test_a_perfect_score_still_has_an_interval():
    labels = np.arange(20) % 2
    actual = compute_estimates(labels, np.eye(2)[labels] * 0.8 + 0.1, 1, np.arange(20))
    # Wilson's lower bound for n of n is n / (n + z²).
    assert actual["accuracy"] == pytest.approx((1, 20 / (20 + 1.96**2), 1), abs=1e-4)
    exact = stats.binomtest(10, 10).proportion_ci().low
    assert actual["auc"] == actual["f1"] == pytest.approx((1, exact, 1))
    assert actual["fnr"] == pytest.approx((0, 0, 1 - 10 / (10 + 1.96**2)), abs=1e-4)


def test_intervals_have_about_95_percent_coverage():
    true_scores = compute_scores(*generate_predictions(2, seed=999, row_count=200_000), 1)
    estimates_by_seed = [
        compute_estimates(*generate_predictions(2, seed), 1, np.arange(120)) for seed in range(100)
    ]
    for name in ("accuracy", "auc", "f1", "log_loss", "tpr"):
        covered_count = sum(
            run[name].low <= true_scores[name] <= run[name].high for run in estimates_by_seed
        )
        assert 88 <= covered_count <= 99


def test_repeated_patients_do_not_narrow_the_interval():
    labels, probabilities = generate_predictions(2, seed=0)
    original = compute_estimates(labels, probabilities, 1, np.arange(120))
    rows = np.repeat(np.arange(120), 5)
    repeated = compute_estimates(labels[rows], probabilities[rows], 1, rows)
    for name in ("accuracy", "auc"):
        assert repeated[name] == pytest.approx(original[name], abs=0.02)


def test_brier_score_and_calibration_line_match_sklearn():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 400)
    labels = (rng.random(400) < expit(0.6 * logits + 0.4)) * 1
    probabilities = expit(logits)
    outcome = Classification(["a", "b"], "b")
    predictions = np.stack([1 - probabilities, probabilities], 1)
    assert outcome.compute_metrics(labels, predictions)["brier"] == pytest.approx(
        brier_score_loss(labels, probabilities)
    )
    diagnostics = outcome.compute_diagnostics(labels, predictions)
    slope = LogisticRegression(alpha=0, tol=1e-9).fit(logits[:, None], labels).coef_.item()
    assert diagnostics["calibration_slope"] == pytest.approx(slope, abs=1e-4)
    assert expit(logits + diagnostics["calibration_intercept"]).mean() == pytest.approx(
        labels.mean()
    )


def test_perfect_c_index_in_joint_outcome_is_bounded_by_event_count():
    rows = np.arange(60)
    y = np.c_[rows % 2, rows + 1.0, rows < 2]
    outcome = Joint([make_classification(2, "b"), Survival("t", "e")])
    predictions = np.c_[np.full((60, 2), 0.5), -rows]
    estimate = intervals.compute_boundary_interval(1, "c_index", outcome, y, predictions, rows)
    assert estimate == pytest.approx((1, *stats.binomtest(2, 2).proportion_ci()))


@pytest.mark.parametrize("kind", ["classes", "thresholds", "number", "joint"])
def test_batched_subset_metrics_equal_those_of_each_subset(kind):
    rng = np.random.RandomState(0)
    outcome = make_classification(3, None) if kind == "classes" else make_classification(2, "b")
    y = rng.randint(outcome.output_count, size=200)
    predictions = rng.dirichlet(np.ones(outcome.output_count), 200).round(1)
    numbers = rng.normal(size=(200, 2)).round(1)
    if kind == "number":
        y, predictions = numbers[:, 0], numbers[:, 1:]
        outcome = Regression("x").fit_targets(y)
    elif kind == "joint":
        y = np.c_[y, np.where(rng.rand(200) < 0.5, np.nan, numbers[:, 0])]
        predictions = np.c_[predictions, numbers[:, 1]]
        outcome = Joint([outcome, Regression("x")]).fit_targets(y)
    subset_metrics = SubsetMetrics(outcome)
    expected = []
    for index, size in enumerate([1, 2, 3, 150] * 8):
        if kind == "thresholds":
            outcome = replace(outcome, threshold=(index // 3 + 1) / 20)
        rows = rng.choice(200, size, replace=False)
        subset_metrics.add_subset(outcome, y[rows], predictions[rows])
        expected.append(outcome.compute_metrics(y[rows], predictions[rows]))
    for name, scores in subset_metrics.compute_scores().items():
        np.testing.assert_allclose(scores, [row.get(name, np.nan) for row in expected], atol=1e-9)


def test_site_with_short_follow_up_uses_site_specific_censoring_weights():
    rng = np.random.RandomState(0)
    risk = rng.normal(size=(200, 1))
    is_short = np.arange(200) < 100
    event_times = rng.exponential(30 * np.exp(-risk[:, 0]))
    censoring_times = np.where(is_short, 15, 100)
    y = np.c_[np.minimum(event_times, censoring_times), event_times < censoring_times]
    outcome = Survival("t", "e").fit_targets(y).fit_thresholds(y, risk)
    site_scores = compute_subset_metrics(outcome, y, risk, [is_short])
    # None of its patients is censored before 15, so until then no weights are needed.
    times = outcome.horizon * BRIER_TIME_FRACTIONS[outcome.horizon * BRIER_TIME_FRACTIONS < 15]
    errors = (outcome.predict_survival(risk, times) - (event_times[:, None] > times))[is_short] ** 2
    expected = np.trapezoid(errors).mean() / (len(times) - 1)
    assert site_scores["integrated_brier"] == pytest.approx([expected])


def test_survival_models_are_compared_at_the_shortest_horizon():
    long, short = (Survival("t", "e", horizon=horizon) for horizon in (98, 19))
    assert align_horizons([long, short]) == [short, short]
    joint_outcomes = [Joint([make_classification(), survival]) for survival in (short, long)]
    assert align_horizons(joint_outcomes) == [joint_outcomes[0]] * 2
    assert align_horizons([make_classification()]) == [make_classification()]
