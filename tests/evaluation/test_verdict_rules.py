"""The rules behind the verdicts of trainings and studies, on simulated predictions."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from mocat_mlops.evaluation.assessment import assess_predictions
from mocat_mlops.evaluation.comparison import Verdict, compare_models
from mocat_mlops.evaluation.site_comparison import compare_with_known_site
from mocat_mlops.evaluation.training_decision import TrainingEvidence, decide_training
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.studies.biomarkers import FeatureRanking, choose_feature_sets
from mocat_mlops.studies.markers import BiomarkerResult
from mocat_mlops.studies.statistics import StudyResult
from mocat_mlops.training.checkpoints import Checkpoint

BINARY = Classification(["control", "case"], "case")
ROW_COUNT = 200
Y = np.arange(ROW_COUNT) % 2
GROUPS = np.arange(ROW_COUNT).astype(str)


def simulate_predictions(effect, seed=0, slope=1.0, offset=0.0):
    scores = effect * (Y - 0.5) + np.random.default_rng(seed).normal(size=ROW_COUNT)
    probabilities = expit(slope * effect * scores + offset)
    return np.c_[1 - probabilities, probabilities]


def simulate_assessment(effect, seed=0):
    return assess_predictions(BINARY, Y, simulate_predictions(effect, seed), GROUPS)


def test_selection_and_standings_use_the_same_multiplicity_adjustment():
    default = simulate_assessment(1)
    challengers = (simulate_assessment(effect, 1) for effect in np.arange(1, 2.5, 0.02))
    marginal = next(
        challenger
        for challenger in challengers
        if compare_models(challenger, default, group_count=ROW_COUNT).verdict is Verdict.BETTER
    )

    def make_decision(assessments, **options):
        evidence = TrainingEvidence(
            "default", assessments, ROW_COUNT, assessments, ROW_COUNT, True, "clinical", {}
        )
        return decide_training(replace(evidence, **options))

    pair = {"default": default, "marginal": marginal}
    assert make_decision(pair).recommended_name == "marginal"
    assert make_decision(pair, are_candidates_bias_corrected=False).recommended_name == "default"
    decision = make_decision(pair | dict.fromkeys("abc", default))
    assert (decision.recommended_name, decision.leading_names) == ("default", [])
    assert decision.standings["marginal"].components[0].confidence_level == pytest.approx(0.9875)


def test_new_site_verdict_uses_the_paired_difference():
    known_site = simulate_assessment(1.5)

    def get_verdict(effect, seed):
        new_site = simulate_assessment(effect, seed)
        return compare_with_known_site(new_site, known_site, Y, GROUPS).verdict

    assert get_verdict(0.2, 1) is Verdict.WORSE
    assert {get_verdict(1.5, seed) for seed in range(1, 9)} == {Verdict.INCONCLUSIVE}


def test_study_verdict_uses_primary_metric_with_absolute_metric_veto():
    predictions = {
        "reference": simulate_predictions(1.5),
        "underconfident": simulate_predictions(1.5, slope=0.05),
        "weak": simulate_predictions(0.2),
        "strong": simulate_predictions(3),
        "biased": simulate_predictions(3, slope=0.2, offset=4),
    }
    metadata = {"outcome": BINARY.to_metadata()}
    results = StudyResult(
        SimpleNamespace(outcome=BINARY, samples=GROUPS, groups=GROUPS),
        SimpleNamespace(splits=[SimpleNamespace(is_test=Y >= 0)], has_one_test_set=True),
        {
            name: [Checkpoint(metadata, {"y": Y, "test": values})]
            for name, values in predictions.items()
        },
    )
    assert results.compare_methods("reference", list(predictions)) == {
        "underconfident": Verdict.INCONCLUSIVE,
        "weak": Verdict.WORSE,
        "strong": Verdict.BETTER,
        "biased": Verdict.MIXED,
    }
    assert results.rank_methods(["weak", "reference", "biased"]) == ["biased", "reference", "weak"]


@pytest.mark.parametrize(("omics_loss_increase", "is_confirmed"), [(0, False), (0.02, True)])
def test_clinical_variables_do_not_confirm_a_ranking_of_the_omics(
    omics_loss_increase, is_confirmed
):
    views = {"clinical": ["age", "sex"], "rna": ["a", "b", "c"]}
    schema = SimpleNamespace(views=views, sizes=[2, 3])
    cohort = SimpleNamespace(
        schema=schema, clinical_views=["clinical"], outcome=BINARY, y=Y, groups=GROUPS
    )
    arrays = {
        "rise": np.arange(5.0, 0, -1),
        "used": np.ones(5, bool),
        "predictions": simulate_predictions(2),
    }
    ranking = FeatureRanking(schema, [Checkpoint({}, arrays)], 4)
    loss_increases = np.random.default_rng(0).normal(0, 0.05, (4, ROW_COUNT))
    loss_increases += np.array([0.3, 0.1, omics_loss_increase, omics_loss_increase])[:, None]
    joint = [Checkpoint({}, {"singles.patients": loss_increases})]
    support = BiomarkerResult(
        cohort, Y >= 0, ranking, choose_feature_sets(ranking, 0), joint, {}
    ).support
    assert support.beats_null_model
    assert (support.is_confirmed, support.may_be_noise) == (is_confirmed, not is_confirmed)


def test_random_sets_differ_from_the_chosen_sets_in_their_omics_only():
    schema = SimpleNamespace(views={"clinical": list("abcd"), "rna": list("efgh")}, sizes=[4, 4])
    arrays = {"rise": np.tile([4.0, 3, 2, 1], 2), "used": np.ones(8, bool)}
    sets = choose_feature_sets(FeatureRanking(schema, [Checkpoint({}, arrays)], 4), 0, {"clinical"})
    assert set(sets.random[:, 0]) == set(sets.pairs[:, 0]) == {0, 1}
    assert set(sets.random[:, 1]) == {4, 5, 6, 7}


@pytest.mark.parametrize(("z_score", "is_eligible"), [(1.8, False), (2.5, True)])
def test_joint_outcomes_split_the_error_rate_of_the_eligibility_test(z_score, is_eligible):
    joint = Joint([Regression(name) for name in "abc"])
    gain = [[z_score / 10, 1.0, 100]]
    no_gain = [[0.0, 1.0, 100]]
    assert Regression("a").check_against_null_model(gain, None) is None
    assert (joint.check_against_null_model([gain, no_gain, no_gain], None) is None) == is_eligible
