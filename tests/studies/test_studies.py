import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.commands import (
    QUICK_OPTIONS,
    find_runs,
    get_error_message,
    get_mlflow_client,
    list_all_runs,
    run_mocat,
)

from mocat_mlops import MocatError, limits
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.loaders.cohort_writer import write_cohort_directory
from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.studies import statistics
from mocat_mlops.studies.ablation import build_ablation_plan
from mocat_mlops.studies.method_fit import Method, MethodFitter, _shuffle_labels
from mocat_mlops.studies.methods import NETWORKS, choose_methods, estimators
from mocat_mlops.studies.resampling import OuterSplit, ResamplingOptions, make_design
from mocat_mlops.studies.statistics import StudyResult, adjust_holm
from mocat_mlops.training.checkpoints import Checkpoint

TINY_SETTINGS = "steps=10;members=1;components=6"


def read_method_table(path):
    return pd.read_csv(path).set_index("method")


@pytest.mark.slow
def test_benchmark_on_the_training_split_reproduces_the_training_metrics(project):
    options = ("--methods", "ensemble", "--runs", "1", "--trials", "20", "-o", "out.csv")
    run_mocat("benchmark", "--dataset", "cohort", *QUICK_OPTIONS, *options)
    method_table = read_method_table("out.csv")
    methods = ["ensemble", "mocat", "mmn", "weighted", "baseline", "sparse", "ranks", "trees"]
    assert list(method_table.index) == methods
    for method in methods:
        (run,) = find_runs("model", method)
        for metric in ("accuracy", "auc", "log_loss"):
            expected = run.data.metrics[f"test_{metric}"]
            assert method_table.loc[method, metric] == pytest.approx(expected, abs=1e-5)
    assert len(get_mlflow_client().search_model_versions()) == 4


@pytest.mark.slow
def test_a_benchmark_logs_each_fit_resumes_and_does_not_depend_on_jobs(monkeypatch):
    methods = ["svm", "lasso", "snf-lgc", "nn"]
    cohort = generate_cohort(patient_count=60, sizes={"a": 12, "b": 8})
    split = dict.fromkeys(cohort.samples, "train")
    write_cohort_directory(replace(cohort, predefined_split=split), Path("small"))
    command = ("benchmark", "--dataset", "small", "--methods", ",".join(methods), "--folds", "2")
    command += ("--trials", "1")
    monkeypatch.setattr("mocat_mlops.models.comparators.neural.STEPS", 20)
    original_fit = MethodFitter.fit
    completed_fits = []

    def fit_or_interrupt(self, method, split, checkpoint_store):
        if len(completed_fits) == 3 and not Path("go on").exists():
            raise KeyboardInterrupt
        completed_fits.append((method.name, split.name))
        return original_fit(self, method, split, checkpoint_store)

    with monkeypatch.context() as patch:
        patch.setattr(MethodFitter, "fit", fit_or_interrupt)
        assert "will resume it" in run_mocat(*command, "--jobs", "1", status=1).stderr
        Path("go on").touch()
        result = run_mocat(*command, "--jobs", "1", "-o", "one")
    assert "with 3 finished fits" in result.stderr
    assert len(completed_fits) == len(set(completed_fits)) == len(find_runs("fit")) == 8
    assert {run.info.status for run in list_all_runs()} == {"FINISHED"}
    tag_by_method = {
        run.info.run_name: run.data.tags["sees_test_rows"] for run in find_runs("method")
    }
    assert tag_by_method == {"svm": "false", "lasso": "false", "snf-lgc": "true", "nn": "false"}
    assert "† SNF + local" in result.stdout

    by_run = read_method_table("one/runs.csv")
    means = read_method_table("one/benchmark.csv")
    assert means["accuracy"].to_dict() == pytest.approx(
        by_run.groupby("method")["accuracy"].mean().to_dict()
    )
    logged_values = [run.data.metrics["test_auc"] for run in find_runs("fit")]
    assert sorted(logged_values) == pytest.approx(sorted(by_run["auc"]), abs=1e-5)
    assert {"tpr", "tnr", "npv", "fpr", "fnr", "fdr", "f1", "seconds"} <= set(means)
    paired = Path("one/paired.csv").read_text()
    run_mocat(*command, "--jobs", "2", "-o", "one")
    assert Path("one/paired.csv").read_text() == paired

    Path("one/mine.csv").touch()
    run_mocat(*command, "--methods", "knn", "--set", "k=5..9", "-o", "one")
    assert {path.stem for path in Path("one").glob("*.csv")} == {"benchmark", "runs", "mine"}
    assert "changed_settings k=5..9;" in Path("one/report.html").read_text()


def test_failing_method_does_not_discard_other_fits():
    command = ("benchmark", "--dataset", "demo", "--methods", "knn,mocat", "--jobs", "1")
    command += ("--runs", "1", "--trials", "1", "--set", f"{TINY_SETTINGS};learning_rate=1e30")
    assert "mocat: Every MOCAT trial failed" in get_error_message(*command)
    assert "with 1 finished fit" in get_error_message(*command)


@pytest.mark.parametrize("method", ["mocat", "mmn", "baseline", "splsda", "mean-lgc"])
def test_test_labels_do_not_affect_a_fit(demo, method, tmp_path):
    split = make_design(demo, ResamplingOptions(), 0).splits[0]
    changed_labels = np.where(split.is_test, np.roll(demo.labels, 1), demo.labels)
    spaces = build_search_spaces(demo, pairs=TINY_SETTINGS.split(";"))
    original_fit, changed_fit = (
        MethodFitter(cohort, spaces, 2, "cpu", CancellationToken()).fit(
            Method("", method), split, tmp_path / name
        )
        for name, cohort in (("one", demo), ("other", replace(demo, labels=changed_labels)))
    )
    assert (original_fit.arrays["y"] != changed_fit.arrays["y"]).any()
    assert np.array_equal(original_fit.arrays["test"], changed_fit.arrays["test"])


def test_a_fit_is_independent_of_the_fits_that_share_its_data():
    cohort = generate_cohort(patient_count=40, sizes={"a": 8, "b": 5})
    first_split, second_split = make_design(cohort, ResamplingOptions(folds=2), 0).splits
    spaces = build_search_spaces(cohort)
    fits = [
        (Method("", "mmn", {"k": 3}), first_split),
        (Method("", "mmn", {"k": 9}), first_split),
        (Method("", "mmn", views=["a"]), first_split),
        (Method("", "mmn", shuffle_labels=True), first_split),
        (Method("", "mmn", shuffle_labels=True), second_split),
    ]

    def make_fitter():
        return MethodFitter(cohort, spaces, 1, "cpu", CancellationToken(), is_ablation=True)

    shared_fitter = make_fitter()
    for method, split in fits:
        actual = shared_fitter.fit(method, split, None).arrays["test"]
        assert np.array_equal(actual, make_fitter().fit(method, split, None).arrays["test"])


@pytest.mark.slow
def test_ablation_report_escapes_view_and_class_names():
    views = {"<b>$x$": 20, "_é": 8}
    classes = ("=1+1", "<script>a</script>", "$\\b")
    cohort = generate_cohort(patient_count=90, sizes=views, classes=classes, effect=2)
    Path("odd").mkdir()
    for view_index, column_slice in enumerate(cohort.schema.slices.values()):
        rows = pd.DataFrame(cohort.values[:, column_slice], cohort.samples).add_prefix("f")
        rows.to_csv(f"odd/{view_index}.csv", index_label="sample")
    pd.Series(cohort.labels, cohort.samples, name="label").to_csv("odd/y.csv", index_label="sample")
    manifest = {
        "labels": "y.csv",
        "views": {view: f"{index}.csv" for index, view in enumerate(views)},
    }
    Path("odd/cohort.yaml").write_text(json.dumps(manifest))
    options = ("--trials", "1", "--folds", "2", "--set", "steps=30;members=1", "-o", "out")
    stdout = run_mocat("ablate", "--dataset", "odd", *options).stdout
    method_table = read_method_table("out/ablation.csv")
    sizes = {"whole": 2, "modules": 4, "views": 4, "shuffled": 2, "sweep of sigma2": 8}
    assert method_table["part"].value_counts().to_dict() == sizes | {"sweep of k": 5}
    assert (method_table.query("part in ('whole', 'modules')")["auc"] > 0.9).all()
    assert (method_table.query("part == 'shuffled'")["auc"] < 0.65).all()
    assert "Neither is clearly above chance" in " ".join(stdout.split())
    assert method_table.query("part in ('whole', 'modules', 'views')")["log_loss"].is_unique
    curves = pd.read_csv("out/curves.csv").groupby("confnet")["test_log_loss"]
    assert (curves.last() < 0.6 * curves.first()).all()
    curve = next(run for run in find_runs("fit") if run.info.run_name.startswith("Learning curve"))
    logged_values = get_mlflow_client().get_metric_history(curve.info.run_id, "loss_test_rows")
    assert max(point.step for point in logged_values) == pd.read_csv("out/curves.csv")["step"].max()
    page = Path("out/report.html").read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;b&gt;$x$" in page
    assert "http" not in page
    plots = {path.stem: ElementTree.parse(path) for path in Path("out/figures").glob("*.svg")}
    assert set(plots) == {"modules", "views", "curves", "sweep-sigma2", "sweep-k", "shuffled"}
    assert "<b>$x$" in list(plots["views"].getroot().itertext())


@pytest.mark.parametrize(
    ("parts", "expected_counts"), [("views", [0, 2, 6, 30, 14]), ("all", [0, 2, 6, 10, 14])]
)
def test_ablation_uses_all_view_combinations_only_on_request(parts, expected_counts):
    def count_combinations(view_count):
        cohort = generate_cohort(patient_count=20, sizes=dict.fromkeys("abcdefg"[:view_count], 3))
        return len(build_ablation_plan(cohort, parts).views) // 2

    assert [count_combinations(view_count) for view_count in (1, 2, 3, 5, 7)] == expected_counts


def test_resampling_designs_give_the_expected_test_masks(demo):
    def build_test_masks(cohort=demo, **resampling_options):
        design = make_design(cohort, ResamplingOptions(**resampling_options), 0)
        return np.stack([split.is_test for split in design.splits])

    assert (build_test_masks().sum(0) == 1).all()
    assert build_test_masks(folds=4).sum(1).tolist() == [50] * 4
    assert len(np.unique(build_test_masks(holdout=0.2, runs=3), axis=0)) == 3
    assert (build_test_masks(holdout=0.2).sum(1) == 40).all()
    published = {
        sample: "test" if index < 50 else "train" for index, sample in enumerate(demo.samples)
    }
    assert (
        build_test_masks(replace(demo, predefined_split=published)) == (np.arange(200) < 50)
    ).all()
    grouped_masks = build_test_masks(
        replace(demo, groups=(np.arange(200) // 2).astype(str), predefined_split=None)
    )
    assert (grouped_masks[:, ::2] == grouped_masks[:, 1::2]).all()
    split_table = pd.DataFrame(
        np.where(build_test_masks(folds=2).T, "test", "train"), demo.samples, ["a", "b"]
    )
    split_table.to_csv("splits.csv", index_label="sample")
    assert (
        build_test_masks(split=(Path("splits.csv"), "b,a")) == build_test_masks(folds=2)[::-1]
    ).all()


def build_study_result(cohort, design, probabilities):
    """Build a result from each patient's true-class probability, by method and then by run."""

    def build_checkpoint(split, true_class_probabilities):
        labels = cohort.y[split.is_test]
        p_true = true_class_probabilities[split.is_test]
        p_second_class = np.where(labels, p_true, 1 - p_true)
        return Checkpoint(
            {"outcome": cohort.outcome.to_metadata()},
            {"y": labels, "test": np.stack([1 - p_second_class, p_second_class], 1)},
        )

    fits = {
        method: list(map(build_checkpoint, design.splits, run_probabilities, strict=True))
        for method, run_probabilities in probabilities.items()
    }
    return StudyResult(cohort, design, fits)


def test_paired_test_uses_the_nadeau_bengio_correction(demo):
    design = make_design(demo, ResamplingOptions(holdout=0.25, runs=6), 0)
    rng = np.random.default_rng(0)
    probabilities = {method: np.repeat(rng.uniform(0.5, 0.9, (6, 1)), 200, 1) for method in "ab"}
    loss_differences = np.log(probabilities["b"] / probabilities["a"])[:, 0]
    # As in scikit-learn's example "Statistical comparison of models using grid search".
    standard_error = np.sqrt(loss_differences.var(ddof=1) * (1 / 6 + 50 / 150))
    difference, low, high, p_value, _ = build_study_result(
        demo, design, probabilities
    ).estimate_difference("a", "b", "log_loss")
    assert (low, high) == pytest.approx(
        stats.t.interval(0.95, 5, loss_differences.mean(), standard_error)
    )
    assert p_value == pytest.approx(2 * stats.t.sf(abs(difference) / standard_error, 5))
    assert p_value > stats.ttest_1samp(loss_differences, 0).pvalue


def test_interval_on_a_fixed_test_set_includes_patient_sampling_variance(demo, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 200)
    split = {
        sample: "test" if index < 120 else "train" for index, sample in enumerate(demo.samples)
    }
    cohort = replace(demo, predefined_split=split)
    rng = np.random.default_rng(0)
    covered = []
    design = make_design(cohort, ResamplingOptions(runs=2), 0)
    for _ in range(150):
        probabilities = {"a": [np.where(rng.random(200) < 0.7, 0.8, 0.2)] * 2}
        _, low, high = build_study_result(cohort, design, probabilities).estimate_metric(
            "a", "accuracy"
        )
        covered.append(low < 0.7 < high)
    assert 0.9 < np.mean(covered) < 0.99
    perfect = build_study_result(cohort, design, dict.fromkeys("ab", [np.full(200, 0.9)] * 2))
    assert 0.9 < perfect.estimate_metric("a", "auc").low < 0.98
    assert perfect.estimate_difference("a", "b", "accuracy").p == 1


def test_holm_correction_adjusts_p_values():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_help_names_every_method(demo):
    text = " ".join(run_mocat("benchmark", "--help").stdout.split())
    assert ", ".join(choose_methods("quick", demo)) in text
    assert all(name in text for name in estimators(demo) if not name.startswith("snf-"))
    assert len(NETWORKS) == 10
    assert len(choose_methods("comparators", demo)) == 13


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("benchmark --methods mogonett", 1, "Did you mean 'mogonet'?"),
        ("benchmark --methods mogonet", 1, "3 views can predict 2 classes"),
        ("benchmark --methods snf-lgc", 1, "more samples than the limit"),
        ("benchmark --holdout 0.001", 1, "leaves no test row"),
        ("benchmark --folds 3 --holdout 0.2", 2, "only one of"),
        ("benchmark --folds 1", 2, "at least 2"),
        ("benchmark --folds 3 --runs 2", 2, "Leave --runs out"),
        ("benchmark -o .", 2, "holds other files"),
        ("benchmark --split cohort/labels.csv:split -o cohort/labels.csv", 2, "an input"),
        ("benchmark -o cohort/new.csv", 2, "pass for a view"),
        ("benchmark -o cohort/rna.csv", 2, "overwrite the input"),
        ("ablate -o cohort/rna.csv/x", 2, "in the way"),
        ("ablate --parts view", 1, "Did you mean 'views'?"),
        ("biomarkers", 1, "no registered models"),
        ("biomarkers --gene-map x", 2, "needs --gene-sets"),
    ],
)
def test_invalid_study_is_rejected_before_a_store_is_created(
    demo, arguments, status, message, monkeypatch
):
    write_cohort_directory(demo, Path("cohort"))
    monkeypatch.setattr(
        limits, "MAX_GRAPH_SAMPLES" if "snf" in arguments else "MAX_JOINT_PREDICTIONS", 7
    )
    assert message in get_error_message(*arguments.split(), "--dataset", "cohort", status=status)
    assert not Path("mlflow.db").exists()


def test_labels_are_shuffled_by_group(demo):
    order = np.argsort(demo.labels, kind="stable")
    cohort = replace(demo, groups=(order.argsort() // 4).astype(str))
    labels = _shuffle_labels(cohort, OuterSplit("", cohort.groups < "2", 0)).labels
    assert all(len(set(labels[cohort.groups == group])) == 1 for group in cohort.groups)
    assert 0.3 < np.mean(labels == demo.labels) < 0.7


@pytest.mark.parametrize("folds", [16, 31])
def test_excessive_fold_count_is_rejected_with_the_maximum(folds):
    cohort = generate_cohort(patient_count=31)
    with pytest.raises(MocatError, match=f"--folds {folds} is too many.* maximum is 15"):
        make_design(cohort, ResamplingOptions(folds=folds), 0)
    assert len(make_design(cohort, ResamplingOptions(folds=15), 0).splits) == 15
