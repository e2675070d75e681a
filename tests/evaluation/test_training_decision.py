"""The decisions of a training, on cross-validated ridge regressions in NumPy."""

import numpy as np
import pytest

from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.assessment import assess_predictions
from mocat_mlops.evaluation.comparison import Verdict, compare_models
from mocat_mlops.evaluation.omics_permutation import draw_donor_indices
from mocat_mlops.evaluation.training_decision import TrainingEvidence, decide_training
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.training.site_metrics import NewSiteAssessment

ROW_COUNT = 100
GROUPS = np.arange(ROW_COUNT).astype(str)
BINARY = Classification(["control", "case"], "case")
PENALTY_BY_TITLE = {"Ensemble": 300, "Weak penalty": 30, "Strong penalty": 3000}


def cross_validate_ridge(clinical, omics, y, omics_penalty):
    """Return out-of-fold predictions with the omics, and with permuted omics."""
    X = np.c_[clinical, omics]
    penalty = np.diag([1] * clinical.shape[1] + [omics_penalty] * omics.shape[1])
    predictions = np.empty((2, len(y), 1))
    for valid in np.array_split(np.arange(len(y)), 5):
        train = np.setdiff1d(np.arange(len(y)), valid)
        weights = np.linalg.solve(X[train].T @ X[train] + penalty, X[train].T @ y[train])
        permuted_omics = omics[valid][draw_donor_indices(len(valid))].mean(0)
        predictions[0, valid, 0] = X[valid] @ weights
        predictions[1, valid, 0] = np.c_[clinical[valid], permuted_omics] @ weights
    return predictions


def simulate_verdicts(seed, shuffle_omics):
    """Return the omics verdicts of one simulated cohort.

    The candidates use a clinical variable that the clinical model lacks, like missingness.
    """
    generator = np.random.default_rng(seed)
    clinical = generator.normal(size=(ROW_COUNT, 2))
    omics = generator.normal(size=(ROW_COUNT, 10))
    y = clinical @ [0.5, 1.5] + omics[:, :4].sum(1) * 0.8 + generator.normal(size=ROW_COUNT)
    if shuffle_omics:
        omics = generator.permutation(omics)
    outcome = Regression("y").fit_targets(y)

    def assess_ridge(columns, penalty):
        pair = cross_validate_ridge(columns, omics, y, penalty)
        return tuple(assess_predictions(outcome, y, predictions, GROUPS) for predictions in pair)

    ablations = {title: assess_ridge(clinical, value) for title, value in PENALTY_BY_TITLE.items()}
    candidates = {title: pair[0] for title, pair in ablations.items()}
    assessments = {**candidates, "Clinical model": assess_ridge(clinical[:, :1], 1e12)[0]}
    evidence = TrainingEvidence(
        "Ensemble", candidates, ROW_COUNT, assessments, ROW_COUNT, True, "Clinical model", ablations
    )
    added_values = decide_training(evidence).added_values
    return {entry.verdict for entries in added_values.values() for entry in entries}


def test_shuffled_omics_have_added_value_in_at_most_five_percent_of_cohorts():
    claims = [OmicsVerdict.ADDS in simulate_verdicts(seed, True) for seed in range(40)]
    assert np.mean(claims) <= 0.05


def test_informative_omics_have_added_value():
    assert all(OmicsVerdict.ADDS in simulate_verdicts(seed, False) for seed in range(3))


def test_each_component_has_its_own_verdict():
    y = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    outcome = Joint([Regression("a"), Regression("b")])
    first, second = (
        assess_predictions(outcome, y, y * slopes, GROUPS) for slopes in ([0.9, 0.1], [0.1, 0.9])
    )
    comparison = compare_models(first, second)
    verdicts = {entry.primary_metric: entry.verdict for entry in comparison.components}
    assert verdicts == {"r2.a": Verdict.BETTER, "r2.b": Verdict.WORSE}
    assert comparison.verdict is Verdict.MIXED


def assess_binary(y, probabilities, groups):
    return assess_predictions(BINARY, y, np.c_[1 - probabilities, probabilities], groups)


def test_a_better_ranking_with_worse_probabilities_is_not_better():
    y = np.arange(ROW_COUNT) % 2
    noise = np.random.default_rng(0).random(ROW_COUNT)
    miscalibrated = assess_binary(y, 0.98 + 0.01 * y, GROUPS)
    calibrated = assess_binary(y, 0.45 + 0.1 * noise, GROUPS)
    assert compare_models(miscalibrated, calibrated).verdict is Verdict.MIXED
    assert compare_models(miscalibrated, calibrated, group_count=9).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("separation", [0.1, 0.6])
def test_duplicated_patients_narrow_no_interval(separation):
    y = np.arange(20) % 2
    groups = GROUPS[:20]
    probabilities = (0.5 + separation * (y - 0.5) + np.linspace(-0.15, 0.15, 20)).clip(0.01, 0.99)
    original = assess_binary(y, probabilities, groups)
    duplicated = assess_binary(*(np.repeat(array, 10) for array in (y, probabilities, groups)))
    for metric, estimate in original.estimates.items():
        assert duplicated.estimates[metric].low <= estimate.low + 1e-9, metric
        assert duplicated.estimates[metric].high >= estimate.high - 1e-9, metric


def test_two_patients_are_rejected_for_training_and_give_unbounded_auc_interval():
    y = np.arange(ROW_COUNT) % 2
    groups = np.repeat(["a", "b"], ROW_COUNT // 2)
    with pytest.raises(MocatError, match="Too few groups: the 100 training samples are from 2"):
        BINARY.check_trainable(y, groups)
    assessment = assess_binary(y, np.random.default_rng(0).random(ROW_COUNT), groups)
    assert assessment.estimates["auc"][1:] == (0, 1)


def test_chance_agreement_between_sites_is_inconclusive():
    y = np.arange(ROW_COUNT) % 2
    generator = np.random.default_rng(1)
    assessments = []
    for _ in range(2):
        by_patient = assess_binary(y, generator.random(ROW_COUNT), GROUPS)
        by_site = {name: np.full(2, entry.value) for name, entry in by_patient.estimates.items()}
        fields = BINARY, by_patient.predictions, by_patient.estimates, {}
        assessments.append(NewSiteAssessment(*fields, by_site, by_patient.resampled))
    assert compare_models(*assessments).verdict is Verdict.INCONCLUSIVE


def test_cross_validated_risk_groups_are_tertiles_of_the_plotted_predictions():
    y = np.c_[np.arange(1.0, 91), np.ones(90)]
    risks = np.linspace(-1, 1, 90)[:, None]
    outcome = Survival("days", "died").fit_targets(y).fit_thresholds(y, risks)
    shifted = 2 * risks - 0.5
    assert (
        np.bincount(outcome.refit_risk_groups(y, shifted).assign_risk_groups(shifted)).tolist()
        == [30] * 3
    )
