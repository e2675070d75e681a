"""Study methods, designs and statistics for regression, survival and joint outcomes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import outcome_files
from support.multi_site_cohort import generate_site_cohort
from support.outcome_files import CLASSIFICATION, JOINT, REGRESSION, SURVIVAL

from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.models.comparators import forest
from mocat_mlops.models.comparators.base import Problem
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.transformer import Dataset, Views
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.studies.method_fit import Method, MethodFitter, _shuffle_labels
from mocat_mlops.studies.methods import COMPARATORS, choose_methods
from mocat_mlops.studies.resampling import OuterSplit, ResamplingOptions, make_design
from mocat_mlops.studies.statistics import StudyResult
from mocat_mlops.training.checkpoints import Checkpoint

BUILT_IN_METHODS = ["mocat", "mmn", "ensemble", "weighted", "baseline", "sparse", "ranks", "trees"]


@pytest.mark.parametrize("labels", [REGRESSION, SURVIVAL, JOINT])
def test_available_methods_depend_on_the_outcome(labels):
    cohort = outcome_files.build_cohort(labels)
    quick_methods = choose_methods("quick", cohort)
    assert sorted(quick_methods) == sorted([*BUILT_IN_METHODS, "clinical", "elastic_net"])
    assert set(choose_methods("all", cohort)) == {*quick_methods, "forest"}
    assert choose_methods("ridge,comparators,baseline", cohort) == ["baseline", "forest"]
    for method_name in ("svm", "snf-lgc", "networks"):
        with pytest.raises(
            MocatError, match=f"'{method_name}' is only for .* classes.*elastic_net"
        ):
            choose_methods(f"mocat,{method_name}", cohort)


def test_the_clinical_model_needs_a_clinical_view():
    cohort = outcome_files.build_cohort(SURVIVAL, views=["rna"])
    assert choose_methods("quick", cohort) == [*BUILT_IN_METHODS, "elastic_net"]
    with pytest.raises(MocatError, match=r"needs a clinical view.*`role: clinical`"):
        choose_methods("clinical", cohort)


def build_problem(labels, clinical=()):
    """Return a problem (age and sex, then genes) and the labels of its test rows: every third."""
    cohort = outcome_files.build_cohort(labels, input_tables=outcome_files.generate_tables(240))
    values = torch.tensor((cohort.values - cohort.values.mean(0)) / cohort.values.std(0))
    is_new = np.arange(len(values)) % 3 == 0
    present = torch.ones(len(values), 2)
    train, new = (
        (list(values[rows].split([2, 20], 1)), present[rows]) for rows in (~is_new, is_new)
    )
    outcome = cohort.outcome.fit_targets(cohort.y[~is_new])
    y = torch.tensor(cohort.y[~is_new])
    problem = Problem(Dataset(*train, y), Views(*new), outcome.objective, 0, clinical)
    return problem, cohort.y[is_new]


def compute_main_metric(problem, y, outputs):
    outcome = problem.objective.outcome
    link = problem.objective.build_link()
    return outcome.compute_metrics(y, link(torch.tensor(outputs)).numpy())[outcome.main_metric]


@pytest.mark.parametrize("name", ["elastic_net", "forest"])
@pytest.mark.parametrize(
    ("labels", "min_score"), [(CLASSIFICATION, 0.75), (REGRESSION, 0.3), (SURVIVAL, 0.68)]
)
def test_each_comparator_learns_each_outcome_type(name, labels, min_score, monkeypatch):
    monkeypatch.setattr(forest, "TREE_COUNT", 30)
    problem, y = build_problem(labels)
    method = COMPARATORS[name]
    *_, (_, outputs) = method.method(problem, **method.grid[-1])
    assert compute_main_metric(problem, y, outputs) > min_score


def test_the_elastic_net_hardly_shrinks_clinical_variables():
    for clinical, min_std, max_std in (((), 0, 1e-6), ((True, False), 0.2, 1)):
        _, outputs = next(
            COMPARATORS["elastic_net"].method(build_problem(SURVIVAL, clinical)[0], 0.5)
        )
        assert min_std <= outputs.std() < max_std


def test_shuffling_keeps_repeated_measurements_together():
    cohort = outcome_files.build_cohort({"numeric": "age"}, views=["rna"])
    measurements = np.arange(150) // 3 + np.resize([0, 0.1, 0.2], 150)
    cohort = replace(
        cohort, labels=measurements.astype(str), groups=measurements.astype(int).astype(str)
    )
    shuffled = _shuffle_labels(cohort, OuterSplit("", np.arange(150) % 15 < 3, 0)).y
    assert sorted(shuffled) == sorted(measurements)
    assert np.ptp(shuffled.reshape(50, 3), axis=1).max() < 1
    assert abs(np.corrcoef(shuffled, measurements)[0, 1]) < 0.3


def test_design_without_test_events_is_rejected():
    cohort = outcome_files.build_cohort(SURVIVAL)
    split_names = np.where((cohort.y[:, 1] == 0) & (np.arange(len(cohort.y)) < 60), "test", "train")
    cohort = replace(cohort, predefined_split=dict(zip(cohort.samples, split_names, strict=True)))
    with pytest.raises(MocatError, match=r"No run's test rows .* can give the Harrell's C"):
        make_design(cohort, ResamplingOptions(), 0)


def test_a_studys_intervals_and_tests_do_not_depend_on_the_units():
    def compute_statistics(unit):
        cohort = outcome_files.build_cohort({"numeric": "age"}, views=["rna"])
        cohort = replace(cohort, labels=(cohort.y * unit).astype(str))
        design = make_design(cohort, ResamplingOptions(folds=3), 0)
        fits = {"near": [], "far": []}
        metadata = {"outcome": cohort.outcome.fit_targets(cohort.y).to_metadata()}
        for split, (name, error) in product(design.splits, (("near", 1), ("far", 2))):
            y = cohort.y[split.is_test]
            noise = cohort.values[split.is_test, :1] * unit
            fits[name].append(Checkpoint(metadata, {"y": y, "test": y[:, None] + error * noise}))
        results = StudyResult(cohort, design, fits)
        estimate = np.divide(results.estimate_metric("near", "mae"), unit)
        return [*estimate, results.estimate_difference("near", "far", "mae").t]

    assert_allclose(compute_statistics(1e-12), compute_statistics(1), rtol=1e-5)


def test_a_study_corrects_for_sites_as_a_training_does():
    cohort = generate_site_cohort(effect="level")
    split = OuterSplit("", np.arange(120) % 10 == 0, 0)

    def predict_with_correction(correction):
        configured_cohort = replace(
            cohort, preprocessing=dict.fromkeys(cohort.schema.views, correction)
        )
        fitter = MethodFitter(
            configured_cohort, build_search_spaces(configured_cohort), 1, "cpu", CancellationToken()
        )
        return fitter.fit(Method("ridge", "baseline"), split, None).arrays["test"]

    uncorrected = predict_with_correction(PreprocessingSettings(correction="none"))
    aligned = predict_with_correction(PreprocessingSettings(correction="align"))
    assert abs(aligned - uncorrected).max() > 0.05
