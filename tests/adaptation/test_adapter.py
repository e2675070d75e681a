"""View alignment, recalibration and strategy selection, without exporting a bundle."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from support.model_fitting import make_trainer
from support.shifted_assay import SyntheticAssay

from mocat_mlops.adaptation import adapter as adapting
from mocat_mlops.adaptation import alignment
from mocat_mlops.adaptation.metadata_update import find_mismatched_views
from mocat_mlops.adaptation.prevalence import Prevalence
from mocat_mlops.adaptation.recalibration import recalibrate_outputs, update_outcome_for_site
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.models.linear import Ridge
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival

TRAINING_MIX = (0.6, 0.3, 0.1)
RARE_CLASS_MIX = (0.1, 0.1, 0.8)


@pytest.fixture(scope="module")
def assay():
    return SyntheticAssay()


def make_ids(count):
    return np.arange(count).astype(str)


def compute_alignment_error(assay, clean_rows, shifted_rows, view=None):
    """Return the RMS difference in z-scores between aligned `shifted_rows` and `clean_rows`."""
    view = view or assay.view
    arguments = (
        view,
        assay.reference,
        shifted_rows.astype(np.float32),
        make_ids(len(shifted_rows)),
    )
    assert alignment.is_view_shifted(*arguments)
    aligned_view = alignment.fit_alignment(*arguments).apply_to_view(view)
    errors = (
        assay.standardise_rows(shifted_rows, aligned_view).scores
        - assay.standardise_rows(clean_rows).scores
    )
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize(
    ("class_fractions", "max_error"), [(TRAINING_MIX, 0.22), (RARE_CLASS_MIX, 0.3)]
)
def test_alignment_removes_offsets_and_preserves_the_class_mix(assay, class_fractions, max_error):
    errors = []
    # Offsets along the class axes are confounded with the class mix, so the error varies by seed.
    for seed in range(20):
        rows, _ = assay.draw_patients(60, class_fractions, seed)
        assert not alignment.is_view_shifted(assay.view, assay.reference, rows, make_ids(60))
        offsets = np.random.default_rng(seed).normal(0, assay.feature_stds)
        errors.append(compute_alignment_error(assay, rows, rows + offsets))
    # Centring the rare mix by itself would leave an error of about 0.55.
    assert np.mean(errors) < max_error
    assert max(errors) < 0.45


@pytest.mark.parametrize("offset", [0, 50])
def test_alignment_removes_per_feature_scales(assay, offset):
    rows, _ = assay.draw_patients(150, TRAINING_MIX)
    rng = np.random.default_rng(0)
    centre = assay.training_rows.mean(0)
    scales = 3 ** rng.uniform(-1, 1, assay.feature_count)
    shifted_rows = (rows - centre) * scales + centre + rng.normal(0, offset, assay.feature_count)
    shifted_rows[rng.random(shifted_rows.shape) < 0.002] = np.nan
    assert compute_alignment_error(assay, rows, shifted_rows) < 0.2


def test_counts_are_log_transformed_for_a_model_trained_on_log_values(assay):
    rows, _ = assay.draw_patients(150, TRAINING_MIX)
    counts = 2 ** (rows + 12)
    view = alignment.match_site_transform(assay.view, counts, training_maximum=2)
    assert compute_alignment_error(assay, rows, counts, view) < 0.2


def test_feature_missing_at_the_site_is_ignored_after_alignment(assay):
    rows = assay.draw_patients(40, TRAINING_MIX)[0] + 9
    rows[:, 0] = np.nan
    view = alignment.fit_alignment(assay.view, assay.reference, rows, make_ids(40)).apply_to_view(
        assay.view
    )
    for value in (np.nan, 7):
        rows[:, 0] = value
        assert not assay.standardise_rows(rows, view).scores[:, 0].any()


def test_recalibration_recovers_temperature_and_intercept_and_shrinks_with_few_labels():
    rng = np.random.default_rng(0)
    outcome = Classification(["a", "b"])
    log_odds = rng.normal(0, 3, 4000)
    y = (rng.random(4000) < special.expit(log_odds / 2 + 1)).astype(int)
    probabilities = special.expit(np.stack([-log_odds, log_odds], 1))
    parent_calibration = {"temperature": 1.0, "confidence_slope": 2.0}
    large_fit, small_fit, repeated_fit = (
        recalibrate_outputs(outcome.components, parent_calibration, y[rows], probabilities[rows])
        for rows in (np.arange(4000), np.arange(10), np.arange(1000) % 10)
    )
    assert large_fit["temperature"] == pytest.approx(2, abs=0.15)
    assert large_fit["intercept_1"] - large_fit["intercept_0"] == pytest.approx(1, abs=0.1)
    assert abs(np.log(small_fit["temperature"])) < 0.8 * abs(np.log(repeated_fit["temperature"]))
    assert "confidence_slope" not in large_fit


def test_regression_is_recalibrated_to_the_site_mean_and_interval_coverage():
    rng = np.random.default_rng(0)
    predicted = rng.normal(50, 10, (300, 1))
    outcome = Regression("x").fit_targets(predicted[:, 0])
    y = predicted[:, 0] + 7 + rng.normal(0, 2, 300)
    calibration = recalibrate_outputs(
        outcome.components, {"slope": 1, "intercept": 0}, y, predicted
    )
    predicted = outcome.apply_calibration(predicted, calibration)
    assert np.mean(y - predicted[:, 0]) == pytest.approx(0, abs=0.1)
    _, conformal = update_outcome_for_site(outcome, [], outcome.components, y, predicted)
    assert outcome.compute_coverage(y, predicted, conformal, 0.9)[0].mean() == pytest.approx(
        0.9, abs=0.01
    )


def test_survival_gets_the_sites_event_rate_and_keeps_the_parents_horizon():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=(600, 1))

    def simulate_follow_up(median, censoring_time):
        times = rng.exponential(median / np.log(2) * np.exp(-risk[:, 0]))
        return np.stack([times.clip(max=censoring_time), times < censoring_time], 1)

    y = simulate_follow_up(40, 100)
    parent = Survival("t", "e").fit_targets(y).fit_thresholds(y, risk)
    site, _ = update_outcome_for_site(
        parent, [], parent.components, simulate_follow_up(10, 20), risk
    )
    assert site.predict_survival(np.zeros((1, 1)), np.array([10]))[0, 0] == pytest.approx(
        0.5, abs=0.06
    )
    assert site.max_horizon == parent.max_horizon == 100


def test_threshold_is_refitted_and_an_absent_class_keeps_its_conformal_scores():
    probabilities = np.linspace(0.01, 0.99, 40)
    binary_outcome = Classification(["a", "b"], "b", sensitivity=0.8, threshold=0.1)
    y = (probabilities > 0.5).astype(int)
    site_outcome, _ = update_outcome_for_site(
        binary_outcome,
        [[], []],
        binary_outcome.components,
        y,
        np.stack([1 - probabilities, probabilities], 1),
    )
    assert np.mean(probabilities[y == 1] >= site_outcome.threshold) == pytest.approx(0.85)
    multiclass_outcome = Classification(["a", "b", "c"])
    predictions = np.stack([1 - probabilities, probabilities, 0 * probabilities], 1)
    _, scores = update_outcome_for_site(
        multiclass_outcome, [[0.1], [0.2], [0.3]], multiclass_outcome.components, y, predictions
    )
    assert list(map(len, scores)) == [20, 20, 1]


@pytest.mark.parametrize(
    ("outcome", "y", "reason"),
    [
        (Classification(["a", "b"]), [0, 1] * 4, "only 8 patients"),
        (Classification(["a", "b"]), [1] * 30, "one class only ('b')"),
        (Classification(["a", "b"]), [0] * 29 + [1], "two classes need 3"),
        (Classification(["a", "b"], "b", sensitivity=0.95), [0, 1] * 9, "sensitivity of 0.95"),
        (Regression("x"), [2.0] * 30, "one value only"),
        (Survival("t", "e"), [[5, 0]] * 30 + [[2, 1]] * 4, "only 4 events"),
    ],
)
def test_insufficient_labels_are_reported_with_a_reason(outcome, y, reason):
    assert reason in outcome.check_recalibration_data(np.array(y), make_ids(len(y)))


@pytest.fixture(scope="module")
def adapter():
    """Build a linear model's adapter, for 120 new patients from the training distribution."""
    cohort = generate_cohort(patient_count=240, sizes={"rna": 30}, effect=1.5)
    is_test = np.arange(240) >= 120
    model_trainer = make_trainer(cohort, is_test, 1)
    trained_model = model_trainer.train_model(Ridge())
    metadata_builder = BundleMetadataBuilder(model_trainer.data)
    info = metadata_builder.build_info(trained_model, "m", {})
    has_label = np.ones(120, bool)
    site = adapting.Site(
        cohort.values[is_test], make_ids(120), has_label, cohort.y[is_test], info.outcome.components
    )
    graph = metadata_builder.build_inference_module(trained_model)
    return adapting.Adapter(info, graph, trained_model.estimator.calibration, site, [], 0)


def compute_accuracy(adapter, predictions):
    return np.mean(predictions.argmax(1) == adapter.site.y)


@pytest.mark.slow
def test_fine_tuning_is_selected_only_if_the_labels_show_a_gain(adapter):
    adapted, predictions = adapter.adapt_to_site()
    assert (adapted.strategy, adapted.alignments) == (adapting.DEFAULT_STRATEGY, {})
    assert compute_accuracy(adapter, predictions) > 0.85
    marker = adapter.site.rows[:, 20]
    relabelled = replace(adapter, site=replace(adapter.site, y=(marker > np.median(marker)) * 1))
    adapted, predictions = relabelled.adapt_to_site()
    assert adapted.strategy == adapting.FINE_TUNED_STRATEGY
    assert compute_accuracy(relabelled, predictions) > 0.75


@pytest.mark.slow
def test_reported_accuracy_is_at_chance_level_for_shuffled_labels(adapter, monkeypatch):
    """This holds even if the strategy that overfits the labels most is always selected."""
    monkeypatch.setattr(
        adapting.Adapter, "_select_strategy", lambda *_: adapting.FINE_TUNED_STRATEGY
    )
    y = np.random.default_rng(0).permutation(adapter.site.y)
    shuffled = replace(adapter, site=replace(adapter.site, y=y))
    adapted, predictions = shuffled.adapt_to_site()
    assert compute_accuracy(shuffled, predictions) < 0.58
    assert compute_accuracy(shuffled, adapted.predict_rows(adapter.site.rows)) > 0.62


@pytest.mark.parametrize("is_reordered", [False, True])
def test_reordered_features_are_distinguished_from_a_shift(adapter, is_reordered):
    rows = adapter.site.rows[:, ::-1].copy() if is_reordered else adapter.site.rows + 3
    unlabelled = adapting.Site(rows, make_ids(120), np.zeros(120, bool), adapter.site.y[:0], [])
    unlabelled_adapter = replace(adapter, site=unlabelled, prevalence=Prevalence(None, ""))
    adapted, _ = unlabelled_adapter.adapt_to_site()
    expected_views = ["rna"] if is_reordered else []
    assert list(find_mismatched_views(unlabelled_adapter, adapted)) == expected_views
