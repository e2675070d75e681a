"""The conclusion of a training report, from synthetic predictions."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from mocat_mlops.evaluation.assessment import assess_model
from mocat_mlops.evaluation.comparison import Comparison
from mocat_mlops.evaluation.training_decision import TrainingEvidence, decide_training
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document.formatting import format_estimate
from mocat_mlops.reports.plots.classification import describe_effect
from mocat_mlops.reports.sections.conclusion import Conclusion
from mocat_mlops.reports.sections.methods import _describe_evaluation, _describe_teacher
from mocat_mlops.reports.sections.verdict_table import build_verdict_table

BINARY_OUTCOME = Classification(["healthy", "ill"], "ill")
Y = np.arange(160) % 2
TITLES = {
    "mocat": "MOCAT",
    "ensemble": "Ensemble",
    "clinical": "Clinical model",
    "baseline": "Cox regression",
}
GROUPS = np.arange(len(Y)).astype(str)


def simulate_assessment(signal, seed=0):
    """Assess a calibrated model whose class means are `signal` standard deviations apart."""
    p_ill = expit(signal * (signal * (Y - 0.5) + np.random.RandomState(seed).randn(len(Y))))
    return assess_model(BINARY_OUTCOME, Y, np.c_[1 - p_ill, p_ill], GROUPS, (), 0.9)


STRONG = simulate_assessment(2.5)
SIMILAR = simulate_assessment(2.5, seed=4)
WEAK = simulate_assessment(0.5, seed=2)


def build_conclusion(
    cross_validated, test_assessments=None, shortfalls=None, without_omics=None, **result_overrides
):
    versions = {"mocat": "m/1", "ensemble": "m-ensemble/1"}
    assessments = test_assessments or cross_validated
    evidence = TrainingEvidence(
        default_name="ensemble",
        candidates={name: cross_validated[name] for name in versions},
        training_group_count=len(Y),
        assessments=assessments,
        assessed_group_count=len(Y),
        is_cross_validated=not test_assessments,
        clinical_name="clinical",
        ablations={name: (assessments[name], without_omics) for name in versions if without_omics},
    )
    results = SimpleNamespace(
        cohort=SimpleNamespace(y=Y, groups=GROUPS, samples=GROUPS, accept=()),
        data=SimpleNamespace(
            outcome=BINARY_OUTCOME, y=Y, groups=GROUPS, primary_sites=None, site_note=""
        ),
        decision=decide_training(evidence),
        candidates=evidence.candidates,
        assessments=assessments,
        titles={name: TITLES[name] for name in assessments},
        metric_prefix="test" if test_assessments else "cv",
        assessed_mask=np.ones(len(Y), bool),
        known_site_estimates={},
        panel=None,
        models=[],
    )
    vars(results).update(result_overrides)
    return Conclusion(results, versions, shortfalls or {})


def render_conclusion(*arguments, **options):
    conclusion = build_conclusion(*arguments, **options)
    return " ".join([*conclusion.summary, *conclusion.details])


def test_ensemble_is_recommended_unless_another_model_is_clearly_better():
    for mocat, ensemble in ((STRONG, SIMILAR), (SIMILAR, STRONG)):
        assert render_conclusion({"mocat": mocat, "ensemble": ensemble}).startswith(
            "Use the ensemble"
        )
    text = render_conclusion({"mocat": STRONG, "ensemble": WEAK})
    assert text.startswith("Use MOCAT (m/1)")
    assert f"its AUC is {format_estimate(STRONG.estimates['auc'])}" in text
    assert "Clearly behind it: the ensemble" in text


def test_test_rows_are_reported_but_do_not_select_the_model():
    text = render_conclusion(
        {"mocat": WEAK, "ensemble": STRONG}, {"mocat": STRONG, "ensemble": WEAK}
    )
    assert text.startswith("Use the ensemble")
    assert "Clearly ahead of it: MOCAT" in text


def test_conclusion_states_the_added_value_of_the_omics():
    for ensemble, clinical, verdict in (
        (STRONG, WEAK, "The omics add to the clinical variables. "),
        (STRONG, SIMILAR, "do not show that the omics add"),
        (WEAK, STRONG, "do better without the omics"),
    ):
        assessments = {"mocat": ensemble, "ensemble": ensemble, "clinical": clinical}
        text = render_conclusion(assessments, without_omics=clinical)
        auc_difference = ensemble.estimates["auc"].value - clinical.estimates["auc"].value
        assert verdict in text
        assert (
            f"AUC is {abs(auc_difference):.3f} {'better' if auc_difference > 0 else 'worse'}"
            in text
        )


def test_verdict_table_and_three_sentences_state_the_same_decisions():
    for ensemble, clinical, answer, sentence_start in (
        (STRONG, WEAK, "Yes", "The omics add"),
        (STRONG, SIMILAR, "Not shown", "These patients do not show"),
        (WEAK, STRONG, "No, they harm", "The clinical variables do better"),
    ):
        assessments = {"mocat": ensemble, "ensemble": ensemble, "clinical": clinical}
        conclusion = build_conclusion(assessments, without_omics=clinical)
        answers = {question: answer for question, answer, _ in build_verdict_table(conclusion)}
        _, performance, omics_sentence = conclusion.summary
        assert answers["Do the omics add to the clinical variables?"] == answer
        assert omics_sentence.startswith(sentence_start)
        assert format_estimate(ensemble.estimates["auc"]) in performance
    assert answers["Is another model clearly ahead?"] == "Yes: the clinical model"


def test_verdict_table_shows_an_accepted_leak_and_a_failure_against_the_null_model():
    uninformative = simulate_assessment(0.01)
    conclusion = build_conclusion(
        {"mocat": uninformative, "ensemble": uninformative},
        shortfalls={"ensemble": "it guesses"},
        cohort=SimpleNamespace(y=Y, groups=GROUPS, samples=GROUPS, accept=("leak:rna:TP53",)),
    )
    cells = {question: cells for question, *cells in build_verdict_table(conclusion)}
    assert cells["Is the ensemble better than chance?"][0] == "Not shown"
    assert cells["Can it be prod?"] == ["No", "It guesses"]
    assert "rna:TP53" in cells["Were the data checks overridden?"][1]


def test_chance_level_model_is_not_recommended():
    uninformative = simulate_assessment(0.01)
    text = render_conclusion(
        {"mocat": uninformative, "ensemble": uninformative}, shortfalls={"ensemble": "it guesses"}
    )
    assert "Use " not in text
    assert "Its AUC is not clearly above that" in text


def test_model_that_beats_the_null_model_only_in_loss_is_allowed_as_prod():
    text = render_conclusion(
        {"mocat": simulate_assessment(0.01), "ensemble": simulate_assessment(0.01)}
    )
    assert text.startswith("The ensemble (m-ensemble/1) beats the null model out of fold")
    assert "it can be prod, but the evidence is weak" in text


def test_numeric_class_name_is_distinguishable_from_a_metric():
    numeric_classes = Classification(["0", "1"], "1", "relapse")
    assessment = assess_model(numeric_classes, Y, STRONG.predictions, GROUPS, (), 0.9)
    text = render_conclusion({"mocat": assessment, "ensemble": assessment})
    assert f"its sensitivity {format_estimate(assessment.estimates['tpr'])}" in text
    assert "The positive class of relapse is '1'." in text
    assert (
        describe_effect(numeric_classes, np.array([0, 1.0])).direction == "higher odds of class 1"
    )


def test_intervals_are_formatted_for_negative_bounds_and_any_magnitude():
    assert format_estimate((0.1, -0.2, 0.3), separator="-") == "0.100 (-0.200 to 0.300)"
    assert format_estimate((2e-7, 1e-7, 3e-7)) == "2e-07 (1e-07 to 3e-07)"
    assert format_estimate((2e-7, 1e-7, 3e-7), separator="-") == "2e-07 (1e-07 to 3e-07)"
    assert format_estimate((0.0014, 0.0011, 0.0018), separator="-") == "0.0014 (0.0011-0.0018)"
    assert format_estimate((1234.5678, 1000.1, 1500.9)) == "1235 (1000 to 1501)"


def test_new_site_metrics_are_those_of_the_recommended_model():
    site_estimates = {"mocat": WEAK.estimates, "ensemble": STRONG.estimates}
    text = render_conclusion(
        {"mocat": WEAK, "ensemble": STRONG},
        known_site_estimates=site_estimates,
        new_site_estimates=site_estimates,
        compare_sites=lambda _: Comparison(()),
    )
    accuracy = format_estimate(STRONG.estimates["accuracy"])
    assert f"The ensemble, at a site that training never saw: expect accuracy {accuracy}" in text


def test_a_lead_that_remains_without_the_omics_is_not_credited_to_them():
    assessments = {"mocat": STRONG, "ensemble": STRONG, "clinical": WEAK}
    text = render_conclusion(assessments, without_omics=SIMILAR)
    assert "do not show that the omics add" in text
    assert "That lead may come from how it uses the clinical variables." in text


def test_methods_section_names_a_leading_comparator():
    conclusion = build_conclusion({"mocat": WEAK, "ensemble": WEAK, "baseline": STRONG})
    sentence = "The Cox regression was clearly ahead of the ensemble, but it is a member"
    assert sentence in " ".join(conclusion.details)
    assert sentence in " ".join(_describe_evaluation(conclusion))


@pytest.mark.parametrize(
    ("has_test_rows", "has_site_folds", "expected_count"),
    [(False, False, 30), (False, True, 20), (True, False, 30), (True, True, 30)],
)
def test_methods_count_the_resamples_of_the_described_estimate(
    has_test_rows, has_site_folds, expected_count
):
    def truncate_resamples(resample_count):
        resampled = {name: values[:resample_count] for name, values in STRONG.resampled.items()}
        return dict.fromkeys(["mocat", "ensemble"], replace(STRONG, resampled=resampled))

    assessments = truncate_resamples(30)
    conclusion = build_conclusion(
        assessments,
        assessments if has_test_rows else None,
        split=SimpleNamespace(description="holdout 0.2"),
        patient_fold_assessments=truncate_resamples(20),
    )
    conclusion.results.data.primary_sites = GROUPS if has_site_folds else None
    assert f" {expected_count} bootstrap resamples" in next(_describe_evaluation(conclusion))


def test_a_leading_clinical_model_is_in_the_headline_and_the_methods():
    assessments = {"mocat": WEAK, "ensemble": WEAK, "clinical": STRONG}
    conclusion = build_conclusion(assessments, without_omics=WEAK)
    assert "Use " not in conclusion.summary[0]
    assert "the clinical model is clearly ahead of it" in conclusion.summary[0]
    methods = " ".join(_describe_evaluation(conclusion))
    assert "The clinical model was clearly ahead of the ensemble" in methods


def test_methods_do_not_list_the_registered_clinical_model_as_a_candidate():
    conclusion = build_conclusion({"mocat": STRONG, "ensemble": STRONG, "clinical": WEAK})
    conclusion.versions["clinical"] = "m-clinical/1"
    assert "the other candidates (MOCAT)" in " ".join(_describe_evaluation(conclusion))


@pytest.mark.parametrize(("variant_weight", "is_named"), [(0.9, True), (0, False)])
def test_methods_name_the_teacher_if_any_averaged_trial_uses_it(variant_weight, is_named):
    variants = [{"teacher_weight": variant_weight}]
    mocat = SimpleNamespace(settings={"teacher_weight": 0}, variants=variants)
    assert ("teacher for MOCAT" in " ".join(_describe_teacher([mocat]))) == is_named


def test_the_conclusion_names_an_accepted_leak():
    accept = ("leak:clinical:gleason", "missing_time")
    cohort = SimpleNamespace(y=Y, groups=GROUPS, samples=GROUPS, accept=accept)
    text = render_conclusion({"mocat": STRONG, "ensemble": STRONG}, cohort=cohort)
    assert "A possible leak of the outcome was accepted in clinical:gleason" in text
    assert "were accepted: missing_time." in text
