"""Random-effects pooling against metafor (see references/README.md), and the pooled verdict."""

import json

import numpy as np
import pytest
from scipy.special import expit
from support.commands import REPOSITORY

from mocat_mlops.evaluation import intervals, transfer_calibration
from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.assessment import assess_model
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.meta_analysis import (
    NORMAL_QUANTILE,
    fit_random_effects,
    pool_estimates,
    pool_proportions,
)
from mocat_mlops.evaluation.omics_permutation import average_over_donors
from mocat_mlops.evaluation.pooled_evidence import CohortEvidence, PoolingExclusion, pool_evidence
from mocat_mlops.evaluation.transfer import OmicsReferences, assess_transfer
from mocat_mlops.outcomes.regression.outcome import Regression

METAFOR_CASES = json.loads((REPOSITORY / "tests/references/metafor.json").read_text())
DOSE = Regression("dose")


@pytest.fixture(autouse=True)
def reduce_resample_counts(monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_RESAMPLE_COUNT", 200)
    monkeypatch.setattr(transfer_calibration, "MAX_RESAMPLED_ROWS", 1)


@pytest.mark.parametrize("case", METAFOR_CASES.values(), ids=METAFOR_CASES)
def test_random_effects_agree_with_metafor(case):
    pooled = fit_random_effects(np.array(case["values"]), np.array(case["variances"]))
    heterogeneity = pooled.tau_squared, pooled.i_squared, pooled.heterogeneity_p
    assert pooled.estimate == pytest.approx(case["estimate"], rel=1e-5)
    assert pooled.prediction_interval == pytest.approx(case["prediction_interval"], rel=1e-5)
    assert heterogeneity == pytest.approx(case["heterogeneity"], rel=1e-5)
    assert pooled.weights == pytest.approx(case["weights"], rel=1e-5)


def test_proportions_are_pooled_on_the_logit_scale():
    case = METAFOR_CASES["logit_auc"]
    margins = NORMAL_QUANTILE * np.sqrt(case["variances"])[:, None] * [0, -1, 1]
    pooled = pool_proportions([Estimate(*row) for row in expit(np.c_[case["values"]] + margins)])
    assert pooled.estimate == pytest.approx(expit(case["estimate"]), rel=1e-5)
    assert pooled.prediction_interval == pytest.approx(expit(case["prediction_interval"]), rel=1e-5)


def test_an_estimate_at_a_limit_or_without_variance_does_not_get_all_the_weight():
    proportions = pool_proportions([Estimate(1, 0.9, 1), Estimate(0.9, 0.8, 0.96)])
    assert 0.9 < proportions.estimate.value < 0.99
    gains = pool_estimates([Estimate(0, 0, 0), Estimate(0.02, -0.02, 0.06)])
    assert gains.weights == pytest.approx([0.5, 0.5])
    assert pool_estimates([Estimate(0, 0, 0)] * 2).estimate == pytest.approx((0, 0, 0), abs=1e-6)


def generate_evidence(generator, omics_effect, patient_count=120, has_seen_patients=False):
    """Return the evidence on a model that adds half of an omics score to a clinical one."""
    clinical, omics, noise = generator.normal(size=(3, patient_count, 1))
    y = (clinical + omics_effect * omics + noise)[:, 0]
    groups = np.arange(patient_count).astype(str)
    without_omics = average_over_donors(lambda rows: clinical + omics[rows] / 2, patient_count)
    model, *references = (
        assess_model(DOSE, y, predictions, groups, (), 0.9)
        for predictions in (clinical + omics / 2, without_omics, clinical)
    )
    (transfer,) = assess_transfer(
        model,
        y,
        groups,
        recorded_metrics={},
        coverage=0.9,
        omics_references=OmicsReferences(*references, is_surrogate=False),
    )
    return CohortEvidence.from_transfer(transfer, model.estimates, has_seen_patients)


def pool_cohorts(evidence_by_cohort):
    return pool_evidence(DOSE, DOSE.components[0], evidence_by_cohort)


def test_the_pooled_verdict_follows_the_effect_of_the_omics():
    generator = np.random.default_rng(0)
    for omics_effect, expected in ((1, OmicsVerdict.ADDS), (-1, OmicsVerdict.HARMS)):
        pooled = pool_cohorts({name: generate_evidence(generator, omics_effect) for name in "abcd"})
        assert pooled.omics_verdict is expected


@pytest.mark.slow
def test_omics_with_no_gain_are_not_credited_beyond_the_stated_rate():
    generator = np.random.default_rng(0)
    # With an effect of 0.25, the model's expected squared error equals the clinical model's.
    verdicts = [
        pool_cohorts({name: generate_evidence(generator, 0.25) for name in "ab"}).omics_verdict
        for _ in range(40)
    ]
    assert verdicts.count(OmicsVerdict.ADDS) <= 2


def test_each_cohort_is_pooled_or_has_a_reason():
    generator = np.random.default_rng(0)
    evidence_by_cohort = {
        "first": generate_evidence(generator, 1),
        "training": generate_evidence(generator, 1, has_seen_patients=True),
        "tiny": generate_evidence(generator, 1, patient_count=8),
        "constant": CohortEvidence(50, 0, {}),
        "unscored": None,
    }
    pooled = pool_cohorts(evidence_by_cohort)
    assert (pooled.primary, pooled.omics_verdict) == (None, None)
    pooled = pool_cohorts(evidence_by_cohort | {"second": generate_evidence(generator, 1)})
    assert pooled.primary.cohorts == pooled.clinical_gain.cohorts == ["first", "second"]
    assert pooled.exclusions == {
        "training": PoolingExclusion.SEEN_PATIENTS,
        "tiny": PoolingExclusion.FEW_PATIENTS,
        "constant": PoolingExclusion.FEW_EVENTS,
        "unscored": PoolingExclusion.NOT_SCORED,
    }
