"""The promotion decision, from generated predictions."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from mocat_mlops.evaluation import intervals
from mocat_mlops.evaluation.promotion import (
    ModelPredictions,
    RuleResult,
    combine_results,
    compare_with_production,
    validate_against_null_model,
)
from mocat_mlops.evaluation.transfer import TransferVerdict
from mocat_mlops.jobs import promotion_rules
from mocat_mlops.jobs.common.cohort_predictions import CohortPredictions
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.promotion import format_transfers
from mocat_mlops.settings.policy import Policy

RANDOM = np.random.default_rng(0)
RISK, NOISE = RANDOM.normal(size=(2, 150, 1))
TIMES = RANDOM.exponential(300 * np.exp(-RISK[:, 0]))
Y = np.c_[TIMES.clip(max=900), TIMES < 900]
GROUPS = np.arange(150).astype(str)
SURVIVAL = Survival("days", "died").fit_targets(Y).fit_thresholds(Y, RISK)
PRODUCTION = ModelPredictions(SURVIVAL, Y, RISK)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_RESAMPLE_COUNT", 300)


def list_failures(checks):
    failures = (check for check in checks if check.result is RuleResult.FAILED)
    return {check.metric + check.component.suffix for check in failures}


def run_production_checks(candidate, production=PRODUCTION):
    return compare_with_production(candidate, production, GROUPS, Policy())


def test_wrong_baseline_hazard_blocks_promotion_despite_identical_ranking():
    assert combine_results(run_production_checks(PRODUCTION)) is RuleResult.PASSED
    assert validate_against_null_model(PRODUCTION, GROUPS)[0] is RuleResult.PASSED
    outcome = replace(SURVIVAL, hazards=[7 * hazard for hazard in SURVIVAL.hazards])
    candidate = PRODUCTION._replace(outcome=outcome)
    assert list_failures(run_production_checks(candidate)) == {"integrated_brier"}
    result, (transfer,) = validate_against_null_model(candidate, GROUPS)
    assert (result, transfer.verdict) == (RuleResult.FAILED, TransferVerdict.POOR)


def test_a_passed_validation_records_miscalibration():
    outcome = replace(SURVIVAL, hazards=[1.8 * hazard for hazard in SURVIVAL.hazards])
    result, transfers = validate_against_null_model(PRODUCTION._replace(outcome=outcome), GROUPS)
    assert result is RuleResult.PASSED
    assert "miscalibrated (its survival probabilities are too low)" in format_transfers(transfers)


def is_promoted(monkeypatch, outcome, y, old_predictions, new_predictions, **options):
    """Run the rules of `--on` against a prod version. `options` are `seen` and `shortfall`."""
    samples = np.arange(len(y)).astype(str)
    bundle = SimpleNamespace(info=SimpleNamespace(outcome=outcome))

    def predict_cohort(_bundle, predictions, *_):
        seen = np.full(len(y), options.get("seen", False))
        drift = SimpleNamespace(rejections={})
        return CohortPredictions(
            "lab", samples, y, samples, {}, predictions, None, seen, seen, True, drift, {}
        )

    monkeypatch.setattr(promotion_rules, "predict_cohort", predict_cohort)
    old = promotion_rules.PromotionCandidate(bundle, old_predictions)
    new = promotion_rules.PromotionCandidate(bundle, new_predictions, options.get("shortfall"))
    verdicts = promotion_rules._compare_on_cohort(old, new, "lab", Policy())
    return all(verdict.result is not RuleResult.FAILED for verdict in verdicts)


def test_a_cohort_without_evidence_promotes_no_version(monkeypatch):
    assert is_promoted(monkeypatch, SURVIVAL, Y, RISK, RISK)
    assert not is_promoted(monkeypatch, SURVIVAL, Y, RISK, RISK, seen=True)
    assert not is_promoted(monkeypatch, SURVIVAL, Y[:8], RISK[:8], RISK[:8])
    few_events = np.c_[Y[:, 0], np.arange(150) < 3]
    assert not is_promoted(monkeypatch, SURVIVAL, few_events, RISK, RISK)


def test_version_with_training_shortfall_must_beat_the_null_model(monkeypatch):
    assert is_promoted(monkeypatch, SURVIVAL, Y, RISK, RISK, shortfall="no gain")
    assert not is_promoted(monkeypatch, SURVIVAL, Y, NOISE / 10, NOISE / 10, shortfall="no gain")


def test_noise_rarely_replaces_a_working_prod_on_a_small_cohort(monkeypatch):
    outcome = Classification(["healthy", "ill"], "ill")
    counts = Counter()
    for seed in range(15):
        rng = np.random.default_rng(seed)
        signal, noise = rng.normal(size=(2, 25))
        y = (rng.random(25) < expit(signal)) * 1
        for name, score in (("noise", noise / 10), ("retrained", signal + noise / 10)):
            old, new = (np.c_[expit(-values), expit(values)] for values in (signal, score))
            counts[name] += is_promoted(monkeypatch, outcome, y, old, new)
    assert counts["noise"] <= 1
    assert counts["retrained"] >= 13


def test_a_noise_model_fails_on_the_primary_metric_and_without_prod():
    candidate = PRODUCTION._replace(predictions=NOISE / 10)
    assert "c_index" in list_failures(run_production_checks(candidate))
    assert validate_against_null_model(candidate, GROUPS)[0] is RuleResult.FAILED


def test_one_worse_component_blocks_promotion_despite_lower_mean_loss():
    outcome = Joint([Regression("dose"), Regression("size")])
    y = np.c_[RISK, NOISE]
    production = ModelPredictions(outcome, y, y * [0, 1])
    candidate = ModelPredictions(outcome, y, y * [1, 0.5])
    assert (
        outcome.compute_losses(y, candidate.predictions).mean()
        < outcome.compute_losses(y, y * [0, 1]).mean()
    )
    assert list_failures(run_production_checks(candidate, production)) == {
        "r2.size",
        "scaled_mse.size",
    }


def test_three_events_are_insufficient_for_promotion():
    few_events = PRODUCTION._replace(y=np.c_[Y[:, 0], np.arange(150) < 3])
    assert combine_results(run_production_checks(few_events, few_events)) is RuleResult.NOT_ASSESSED
    assert validate_against_null_model(few_events, GROUPS)[0] is RuleResult.FAILED
