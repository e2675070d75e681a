"""The verdict of an external validation, from generated predictions."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, softmax

from mocat_mlops.evaluation import intervals, transfer_calibration
from mocat_mlops.evaluation.assessment import Assessment, align_horizons, assess_model
from mocat_mlops.evaluation.omics_permutation import draw_donor_indices
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.evaluation.transfer import OmicsReferences, assess_transfer
from mocat_mlops.evaluation.transfer_surrogate import predict_clinical_surrogate
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.metrics import compute_brier_scores, estimate_kaplan_meier
from mocat_mlops.outcomes.survival.outcome import BRIER_TIME_FRACTIONS, Survival
from mocat_mlops.reports.document.formatting import format_gain_with_interval
from mocat_mlops.reports.sections import comparison_text
from mocat_mlops.reports.sections.transfer import format_transfer
from mocat_mlops.reports.sections.validation_details import describe_validation
from mocat_mlops.reports.validation_results import ValidatedModel, Validation

CLASSES = Classification(["healthy", "ill"], "ill")
SURVIVAL = Survival(time="years", event="died", times=(0, 2), hazards=(0, 2))
# Any statement that credits the omics, or the model without excluding the omics.
OMICS_CLAIM = re.compile(r"omics add to|transfers well|transfers in part to lab:")
ANY_CLAIM = re.compile(r"transfers (well|in part)|It beats|is clearly above|better than chance")


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_RESAMPLE_COUNT", 300)
    monkeypatch.setattr(transfer_calibration, "MAX_RESAMPLED_ROWS", 1)


def format_verdict(outcome, y, predictions, without_omics=None, groups=None, **options):
    groups = np.arange(len(y)).astype(str) if groups is None else groups
    assessment = assess_model(outcome, y, predictions, groups, (), 0.9)
    if without_omics is not None:
        clinical = options.pop("clinical")[:, None]
        surrogate = predict_clinical_surrogate(outcome, predictions, without_omics, clinical)
        options["omics_references"] = OmicsReferences(
            *(
                assess_model(outcome, y, values, groups, (), 0.9)
                for values in (without_omics, surrogate)
            )
        )
    options = {"recorded_metrics": {}, "coverage": 0.9} | options
    results = assess_transfer(assessment, y, groups, **options)
    return "\n".join(format_transfer("m", "lab", assessment, result, 0.9) for result in results)


def generate_survival(rng, risk):
    times = rng.exponential(np.exp(-risk))
    return np.c_[times.clip(max=2), times < 2]


def to_probabilities(log_odds):
    return np.c_[expit(-log_odds), expit(log_odds)]


def generate_task(kind, rng, signal):
    """Return an outcome, its `y`, and the function from a linear predictor to predictions."""
    if kind == "classes":
        return CLASSES, (rng.random(len(signal)) < expit(signal)) * 1, to_probabilities
    if kind == "number":
        return Regression("dose"), signal + rng.normal(size=len(signal)), lambda s: s[:, None]
    return SURVIVAL, generate_survival(rng, signal), lambda score: score[:, None]


def format_verdict_with_clinical_view(kind, seed, is_shuffled, row_count=120):
    rng = np.random.default_rng(seed)
    clinical, omics = rng.normal(size=(2, row_count))
    outcome, y, link = generate_task(kind, rng, clinical + omics)
    omics = rng.permutation(omics) * 0.3 if is_shuffled else omics
    withheld = np.mean([link(clinical + omics[rows]) for rows in draw_donor_indices(row_count)], 0)
    return format_verdict(outcome, y, link(clinical + omics), withheld, clinical=clinical)


@pytest.mark.parametrize("seed_count", [10, pytest.param(120, marks=pytest.mark.slow)])
def test_shuffled_omics_are_not_credited_beyond_the_stated_rate(seed_count):
    credited = []
    for seed in range(seed_count):
        kind = ("classes", "number", "survival")[seed % 3]
        credited.append(OMICS_CLAIM.search(format_verdict_with_clinical_view(kind, seed, True)))
    assert sum(map(bool, credited)) <= 0.05 * seed_count


@pytest.mark.parametrize("seed_count", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_a_model_of_shuffled_omics_alone_does_not_transfer_beyond_the_stated_rate(seed_count):
    credited = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        omics = rng.normal(size=80)
        outcome, y, link = generate_task(("classes", "number", "survival")[seed % 3], rng, omics)
        predictions = link(0.3 * rng.permutation(omics))
        credited.append(ANY_CLAIM.search(format_verdict(outcome, y, predictions)))
    assert sum(map(bool, credited)) <= 0.05 * seed_count


@pytest.mark.parametrize("kind", ["classes", "number", "survival"])
def test_omics_are_credited_only_if_ablating_them_reduces_performance(kind):
    text = format_verdict_with_clinical_view(kind, 1, is_shuffled=False, row_count=300)
    assert text.startswith("m transfers well to lab")
    assert "The omics add to the clinical variables here" in text
    text = format_verdict_with_clinical_view(kind, 1, is_shuffled=True, row_count=300)
    assert text.startswith("m transfers in part to lab, with no clear gain from its omics")
    assert "The omics add nothing here" in text


@pytest.mark.parametrize(
    ("log_odds", "verdict", "evidence"),
    [
        (1.7, "well", "It beats"),
        (0.7, "in part", "It is miscalibrated: its calibration slope is 2.56"),
        (4.5, "in part", "its predictions are too extreme"),
        (12, "poorly", "It is clearly worse"),
    ],
)
def test_an_accurate_model_is_judged_by_its_calibration_too(log_odds, verdict, evidence):
    y = np.arange(140) % 2
    is_wrong = np.arange(140) % 7 == 0
    text = format_verdict(CLASSES, y, to_probabilities(log_odds * np.where(y ^ is_wrong, 1, -1)))
    assert text.startswith(f"m transfers {verdict} to lab")
    assert evidence in text


def test_well_ranked_risks_must_also_beat_the_cohorts_kaplan_meier_curve():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=(150, 1))
    y = generate_survival(rng, risk[:, 0])
    assert format_verdict(SURVIVAL, y, risk).startswith("m transfers well")
    text = format_verdict(SURVIVAL, y, risk + 2)
    assert text.startswith("m transfers poorly")
    assert "its survival probabilities are too low" in text
    assert "It beats" not in text
    errors = compute_brier_scores(
        y, estimate_kaplan_meier(y, BRIER_TIME_FRACTIONS)[None], BRIER_TIME_FRACTIONS
    ).mean(0)
    assert f"Kaplan-Meier curve {np.trapezoid(errors, BRIER_TIME_FRACTIONS) / 0.9:.3f}" in text


@pytest.mark.parametrize("seed_count", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_omics_that_repeat_a_clinical_variable_are_not_credited(seed_count):
    credited_count = 0
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        clinical = rng.normal(size=300)
        omics = clinical + 0.3 * rng.normal(size=300)
        kind = ("classes", "number", "survival")[seed % 3]
        outcome, y, link = generate_task(kind, rng, 2 * clinical)
        withheld = np.mean([link(clinical + omics[rows]) for rows in draw_donor_indices(300)], 0)
        text = format_verdict(outcome, y, link(clinical + omics), withheld, clinical=clinical)
        credited_count += bool(OMICS_CLAIM.search(text))
    assert credited_count <= 0.05 * seed_count


def test_without_a_training_record_the_verdict_is_conditional_or_withheld():
    rng = np.random.default_rng(0)
    signal = 2 * rng.normal(size=150)
    outcome, y, link = generate_task("classes", rng, signal)

    def format_with_claim(auc, has_training_record):
        claims = {"cv_auc": auc, "cv_auc_low": auc - 0.06, "cv_auc_high": auc + 0.06}
        options = {"recorded_metrics": claims, "has_training_record": has_training_record}
        return format_verdict(outcome, y, link(signal), **options)

    assert format_with_claim(0.6, True).startswith("m transfers well to lab:")
    assert format_with_claim(0.85, False).startswith("m transfers well to lab, provided that")
    text = format_with_claim(0.6, False)
    assert "its training patients are not known" in text
    assert not ANY_CLAIM.search(text)


def test_a_class_of_one_patient_is_excluded_from_the_auc():
    outcome = Classification(list("abc"))
    y = np.r_[np.arange(99) % 2, 2]
    predictions = softmax(3 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(100, 3)), 1)
    predictions[-1] = [0.6, 0.399, 0.001]
    text = format_verdict(outcome, y, predictions)
    assert re.search(r"its AUC (0\.99|1\.00)", text)
    assert "excludes each class with under 5 patients: 'c'" in text
    y = np.r_[np.zeros(92, int), np.arange(8) % 2 + 1]
    text = format_verdict(outcome, y, softmax(3 * np.eye(3)[y], 1))
    assert text.startswith("m cannot be judged on 100 patients, as no two classes have 5")


def test_an_adjusted_interval_is_printed_with_its_level():
    y, noise = np.random.default_rng(0).normal(size=(2, 60, 2))
    text = format_verdict(Joint([Regression("dose"), Regression("size")]), y, y + noise / 2)
    assert text.count("97.5% interval") == 4
    assert "95%" not in text


def test_calibration_intervals_from_few_resamples_have_the_nominal_width():
    predictions, noise = np.random.default_rng(0).normal(size=(2, 1000, 1))
    y = (predictions + noise)[:, 0]
    groups = np.arange(1000).astype(str)
    width_ratios = []
    for seed in range(20):
        rows = np.random.default_rng(seed).permutation(1000)
        diagnostics = Regression("dose").compute_diagnostics(y[rows], predictions[rows])
        assessment = Assessment(Regression("dose"), predictions[rows], {}, diagnostics, {})
        estimates = transfer_calibration.bootstrap_diagnostics(y[rows], groups, assessment)
        _, low, high = estimates["calibration_intercept"]
        width_ratios.append((high - low) / (2 * 1.96 * noise.std() / 1000**0.5))
    assert np.mean(width_ratios) == pytest.approx(1.03, abs=0.06)


def test_transferring_well_needs_a_clear_brier_gain_and_a_cohort_that_scoring_accepts():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=(150, 1))
    y = generate_survival(rng, risk[:, 0])
    text = format_verdict(SURVIVAL, y, risk, is_refused_by_scoring=True)
    assert text.startswith("m transfers in part to lab, though scoring would refuse this cohort")
    texts = [format_verdict(SURVIVAL, y[start:][:40], risk[start:][:40]) for start in (0, 40, 80)]
    unclear_texts = [text for text in texts if "does not clearly beat" in text]
    assert unclear_texts
    assert not any("transfers well" in text for text in unclear_texts)


def test_a_small_gain_is_not_printed_as_zero():
    expected = "0.0002 better (95% interval: from 0.020 worse to 0.030 better)"
    assert format_gain_with_interval((0.0002, -0.02, 0.03)) == expected


def test_the_horizon_is_one_that_the_cohort_supports():
    y = np.c_[np.r_[np.linspace(0.01, 0.5, 99), 1.9], np.arange(100) % 2]
    (outcome,) = align_horizons([SURVIVAL], y)
    assert 10 <= np.sum(y[:, 0] >= outcome.horizon) <= 14


def test_an_unclear_result_is_inconclusive_and_a_precise_null_result_is_poor():
    for row_count, expected in ((60, "m cannot be judged on 60"), (800, "m transfers poorly")):
        y = np.arange(row_count) % 2
        log_odds = np.random.default_rng(2).normal(size=row_count) / 20
        assert format_verdict(CLASSES, y, to_probabilities(log_odds)).startswith(expected)


def test_duplicate_rows_and_training_patients_get_no_verdict():
    y = np.arange(80) % 2
    predictions = to_probabilities(4 * y - 2.0)
    groups = (np.arange(80) % 8).astype(str)
    assert "cannot be judged on 8 patients" in format_verdict(CLASSES, y, predictions, None, groups)
    text = format_verdict(CLASSES, y, predictions, is_training_data=True)
    assert text.startswith("m is not tested by its own training patients")
    assert not ANY_CLAIM.search(text)


def test_survival_cannot_be_judged_without_an_event():
    times = np.linspace(0.1, 2, 50)
    text = format_verdict(SURVIVAL, np.c_[times, 0 * times], times[:, None])
    assert text.startswith("m cannot be judged on 50 patients, as none of them had the event")


def test_each_component_has_a_verdict_and_few_events_give_none():
    values = np.linspace(0.1, 2, 60)
    is_event = np.arange(60) % 20 == 0
    noise = np.random.RandomState(0).randn(60) / 2
    outcome = Joint([CLASSES, Regression("dose"), Regression("size"), SURVIVAL])
    y = np.c_[np.full(60, np.nan), values, 0 * values, values, is_event]
    predictions = np.c_[to_probabilities(noise), values + noise / 5, values, noise]
    classes, dose, size, survival = format_verdict(outcome, y, predictions).splitlines()
    assert "cannot be judged, as none of these patients has that outcome" in classes
    assert dose.startswith("For the number dose, m transfers well")
    assert "cannot be judged on 60 patients, as they all have one outcome" in size
    assert "cannot be judged on 60 patients, with only 3 events" in survival
    assert "with only 3 events" in format_verdict(SURVIVAL, y[:, 3:], noise[:, None])
    text = format_verdict(CLASSES, is_event * 1, to_probabilities(noise))
    assert text.startswith("m cannot be judged on 60 patients, with only 3 outside")


def test_comparison_is_independent_of_the_spread_of_training_targets():
    y = np.linspace(0, 1, 50)
    groups = np.arange(50).astype(str)
    drift = SimpleNamespace(metrics={}, rejections={}, shifts={})
    models = {}
    for spread in (1, 2):
        outcome = Regression("dose").fit_targets(y * spread)
        assessment = assess_model(outcome, y, y[:, None] + 0.1, groups, (), 0.9)
        models[f"m/{spread}"] = ValidatedModel(None, assessment, drift, False, False, ())
    patients = PatientData(y, groups, np.full(50, ""))
    *_, comparison = describe_validation(Validation("lab", list(groups), patients, models, {}, 0.9))
    assert comparison == "Compared with m/1, m/2's R² is the same."


def test_recalibrated_risk_is_a_clear_gain_with_an_unchanged_ranking():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=(200, 1))
    groups = np.arange(200).astype(str)
    y = generate_survival(rng, risk[:, 0])
    correct, high = (assess_model(SURVIVAL, y, risk + level, groups, (), 0.9) for level in (0, 3))
    text = comparison_text.format_difference(correct, high)
    assert "Harrell's C is the same" in text
    assert "integrated Brier score is" in text
