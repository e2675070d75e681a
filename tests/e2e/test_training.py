"""`mocat train` end to end: logged runs, output, invalid input, failures and `mlflow run`."""

import hashlib
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    QUICK_OPTIONS,
    REPOSITORY,
    build_subprocess_env,
    find_runs,
    get_error_message,
    get_mlflow_client,
    get_parent_run_id,
    read_csv_table,
    run_mocat,
    run_score_command,
)

from mocat_mlops.cli.main import mocat as root_command
from mocat_mlops.export import writer
from mocat_mlops.models.mmn import MmnClassifier

TEST_METRIC_NAMES = "accuracy f1 auc f1_weighted f1_macro tpr tnr npv fpr fnr fdr log_loss"


def test_training_logs_nested_parent_model_and_trial_runs(project, demo):
    (parent,) = find_runs("parent")
    expected_params = {
        "data_hash": demo.compute_digest(),
        "seed": "0",
        "test_rows": "60",
        "positive_class": "case",
    }
    assert parent.data.params.items() >= expected_params.items()
    assert parent.data.params["code_version"].startswith("0.3.0+")
    split = read_csv_table(
        get_mlflow_client().download_artifacts(parent.info.run_id, "split.csv", ".")
    )
    assert dict(split.to_numpy()) == demo.predefined_split
    trial_counts = {"mocat": 20, "mmn": 20}
    trial_counts |= dict.fromkeys(["ensemble", "weighted", "baseline", "sparse", "trees"], 0)
    for kind, trial_count in trial_counts.items():
        (model_run,) = find_runs("model", kind)
        assert (get_parent_run_id(model_run), model_run.info.status) == (
            parent.info.run_id,
            "FINISHED",
        )
        assert [get_parent_run_id(run) for run in find_runs("trial", kind)] == [
            model_run.info.run_id
        ] * trial_count
        metrics = model_run.data.metrics
        for name in TEST_METRIC_NAMES.split():
            assert (
                metrics[f"test_{name}_low"] < metrics[f"test_{name}"] < metrics[f"test_{name}_high"]
            )
            assert f"cv_tuning_{name}" in metrics


def test_first_trials_use_published_settings_and_no_trial_logs_test_metrics(project):
    first_trial = find_runs("trial", "mocat")[0]
    assert [first_trial.data.params[f"lambda{number}"] for number in "1234"] == [
        "1.0",
        "0.005",
        "0.5",
        "0.5",
    ]
    for term in ("total", "classification", "reconstruction", "auxiliary", "fusion", "confidence"):
        history = get_mlflow_client().get_metric_history(first_trial.info.run_id, f"loss_{term}")
        assert sorted(point.step for point in history) == [*range(0, 40, 2), 39]
    mmn_params = find_runs("trial", "mmn")[0].data.params
    assert (mmn_params["k"], mmn_params["view_sigma2.rna"]) == ("20", "510.0")
    assert not [name for run in find_runs("trial") for name in run.data.metrics if "test" in name]


@pytest.mark.parametrize(("kind", "used_trial_count"), [("mocat", 5), ("mmn", 1)])
def test_final_model_uses_the_best_trials(project, kind, used_trial_count):
    ranked_trials = sorted(
        find_runs("trial", kind), key=lambda run: run.data.metrics["cv_tuning_log_loss"]
    )
    trial_numbers = [run.info.run_name.split()[-1] for run in ranked_trials[:used_trial_count]]
    assert find_runs("model", kind)[0].data.params["trials_used"] == ",".join(trial_numbers)


def test_training_prints_metrics_progress_and_the_scoring_command(trained):
    for expected in (
        "Logistic regression",
        "95%",
        "sensitivity to case",
        "specificity",
        "mocat-score --model registry:/mocat-ensemble/prod",
    ):
        assert expected in trained.result.stdout
    assert "20/20 trials, 00:00 left" in trained.result.stderr
    assert "Warning" not in trained.result.stderr


def make_label_editor(transform):
    def corrupt_cohort():
        labels = read_csv_table("cohort/labels.csv")
        transform(labels).to_csv("cohort/labels.csv", index=False)

    return corrupt_cohort


@pytest.mark.parametrize(
    ("corrupt_cohort", "options", "message"),
    [
        (None, ["--dataset", "lgg"], "Did you mean 'LGG'"),
        (None, ["--dataset", "."], "no labels.csv"),
        (None, ["--set", "k=0"], "Setting k"),
        (None, ["--set", "hidden=8192;code=8192;members=16"], "2 GB"),
        (None, ["--positive", "sick"], "case, control"),
        (None, ["--set", "transform.rna=m_value"], "m_value, which cannot take"),
        (None, ["--set", "min_variance=1000"], "No feature is left"),
        (None, ["--holdout", "0.001"], "no test row"),
        (None, ["--name", "a/b"], "letters"),
        (make_label_editor(lambda labels: labels.assign(label="case")), [], "two classes"),
        (
            make_label_editor(lambda labels: labels.iloc[[0, *labels.index]]),
            [],
            "duplicate sample id",
        ),
        (
            make_label_editor(lambda labels: labels.assign(label=["rare", *labels["label"][1:]])),
            [],
            "too small",
        ),
        (lambda: Path("cohort/age.csv").write_text("sample,age\nx,old\n"), [], "the text 'old'"),
    ],
)
def test_invalid_input_is_rejected_before_a_store_is_created(corrupt_cohort, options, message):
    run_mocat("data", "export", "demo", "cohort")
    if corrupt_cohort:
        corrupt_cohort()
    assert message in get_error_message("train", "--dataset", "cohort", *options)
    assert [path.name for path in Path().iterdir()] == ["cohort"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_unavailable_cuda_device_is_rejected():
    assert "Cannot train on CUDA" in get_error_message(
        "train", "--dataset", "demo", "--device", "cuda"
    )


def test_holdout_and_split_are_mutually_exclusive():
    options = ("--holdout", "0.2", "--split", "a.csv:b")
    assert "not both" in get_error_message("train", "--dataset", "demo", *options, status=2)


@pytest.mark.slow
def test_training_handles_missing_views_and_values_with_three_classes_and_no_holdout(project):
    generator = np.random.default_rng(0)
    labels = read_csv_table("cohort/labels.csv")
    labels.loc[:19, "label"] = "=third, odd"
    labels.to_csv("cohort/labels.csv", index=False)
    rna = read_csv_table("cohort/rna.csv").set_index("sample")
    rna.iloc[:20, -20:] += 2 * rna.std().iloc[-20:]  # the markers of the third class
    rna.to_csv("cohort/rna.csv")
    incomplete_rna = rna.mask(generator.random(rna.shape) < 0.1).assign(flat=1, empty=np.nan)
    # Drop samples of every class, since a view that one class lacks is rejected as a leak.
    incomplete_rna.drop(rna.index[::7]).to_csv("cohort/r (n).csv")
    result = run_mocat("train", "--dataset", "cohort", "--holdout", "0", *QUICK_OPTIONS)
    assert "Registering as 'mocat-cohort'" in result.stderr
    assert "200 patients, by cross-validation" in result.stdout
    metrics = find_runs("model", "mocat")[-1].data.metrics
    assert not [name for name in metrics if "test" in name]
    assert metrics["cv_accuracy_low"] < metrics["cv_accuracy"] < metrics["cv_accuracy_high"]
    for name in ("mocat-cohort", "mocat-cohort-mmn"):
        predictions = run_score_command("cohort", f"registry:/{name}/prod")
        np.testing.assert_allclose(
            predictions[["p_=third, odd", "p_case", "p_control"]].sum(axis=1), 1, atol=1e-5
        )
        assert predictions["warnings"][0] == "view r (n) is missing"
    assert "another task" in get_error_message("train", "--dataset", "cohort", "--name", "mocat")
    assert len(find_runs("parent")) == 2


@pytest.mark.slow
def test_failed_trials_are_logged_and_the_search_continues(project, monkeypatch):
    original_cross_validate = MmnClassifier.cross_validate

    def fail_first_trial(self, folds):
        if self.uniform_sigma2:
            raise MemoryError("no room")
        return original_cross_validate(self, folds)

    monkeypatch.setattr(MmnClassifier, "cross_validate", fail_first_trial)
    result = run_mocat("train", "--dataset", "demo", *QUICK_OPTIONS)
    assert "Registered MOCAT as mocat-demo," in result.stdout
    failed, finished = find_runs("trial", "mmn")[-2:]
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert (failed.data.tags["error"], failed.data.params["k"]) == ("MemoryError: no room", "20")


def assert_only_the_first_training_registered(last_status):
    assert len(get_mlflow_client().search_model_versions()) == 4
    assert find_runs("parent")[-1].info.status == last_status
    assert "RUNNING" not in {run.info.status for run in find_runs("model") + find_runs("trial")}


def test_when_every_trial_fails_the_cause_is_shown(project):
    message = get_error_message(
        "train", "--dataset", "cohort", *QUICK_OPTIONS, "--set", "learning_rate=1e30"
    )
    assert "Every MOCAT trial failed" in message
    assert "lower learning_rate" in message
    assert_only_the_first_training_registered("FAILED")


def test_one_failed_export_registers_no_model(project, monkeypatch):
    original_check = writer.check_bundle

    def corrupt_mmn_and_check(model, bundle, rows):
        if bundle.info.kind == "mmn":
            model.head.heads[0].vote.decoder.power += 1
        original_check(model, bundle, rows)

    monkeypatch.setattr(writer, "check_bundle", corrupt_mmn_and_check)
    assert "nothing was registered" in get_error_message(
        "train", "--dataset", "cohort", *QUICK_OPTIONS
    )
    assert_only_the_first_training_registered("FAILED")


@pytest.mark.slow
def test_sigint_marks_the_run_killed_without_a_traceback(project):
    command = [sys.executable, "-m", "mocat_mlops", "train", "--dataset", "cohort"]
    command += ["--set", "steps=1000000"]
    # A shell's background jobs ignore the signal, and so would their children.
    restore_sigint_handler = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=restore_sigint_handler
    ) as process:
        stderr = b""
        while b"Tuning" not in stderr and (chunk := process.stderr.read1()):
            stderr += chunk
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        try:
            assert b"Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert_only_the_first_training_registered("KILLED")


def run_mlflow_project(*options):
    command = [BIN_DIRECTORY / "mlflow", "run", REPOSITORY, "--env-manager", "local", *options]
    return subprocess.run(
        command, env=build_subprocess_env(), capture_output=True, text=True, check=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [None, "mine"])
def test_mlflow_run_trains_in_the_requested_experiment(project, experiment):
    options = ["-P", f"dataset={project}/cohort", "-P", "trials=1", "-P", "set=steps=10;k=3..9"]
    if experiment:
        options += ["--experiment-name", experiment]
    process = run_mlflow_project("-e", "train", *options)
    assert process.returncode == 0, process.stderr
    parent = find_runs("parent")[-1]
    assert get_mlflow_client().get_experiment(parent.info.experiment_id).name == (
        experiment or "mocat"
    )
    assert parent.data.params["split_used" if experiment else "split"] == "the cohort's own split"
    if experiment:
        assert parent.data.tags["mlflow.project.entryPoint"] == "train"
    else:
        launcher = get_mlflow_client().get_run(parent.data.tags["launcher_run"])
        assert launcher.data.tags["mocat_run"] == parent.info.run_id
    assert not Path("mlruns").exists()
    assert len(run_score_command(model="registry:/mocat/2")) == 60


@pytest.mark.slow
def test_mlflow_run_passes_flags_and_evaluates(project):
    options = (
        "-P",
        f"input={project}/cohort",
        "-P",
        f"output={project}/out.csv",
        "-P",
        "explain=true",
    )
    assert run_mlflow_project("-e", "score", *options).returncode == 0
    assert "top_features" in read_csv_table("out.csv")
    assert find_runs("scoring") == []
    assert (
        "60 patients"
        in run_mlflow_project("-e", "evaluate", "-P", f"cohort={project}/cohort").stdout
    )


@pytest.mark.slow
def test_mlflow_run_explains_a_relative_path(project):
    process = run_mlflow_project(
        "-e", "score", "-P", "input=cohort/input.csv", "-P", f"model={MODEL_URIS[1]}"
    )
    assert process.returncode == 1
    assert "by absolute path" in process.stderr


def test_relative_store_uri_is_rejected_under_mlflow_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    monkeypatch.setenv("MLFLOW_RUN_ID", "made-in-another-folder")
    assert "make it absolute" in get_error_message("train", "--dataset", "demo")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["train", "score", "evaluate", "adapt", "benchmark", "ablate", "biomarkers"]
)
def test_mlproject_has_the_commands_options_and_defaults(name):
    entry_point = yaml.safe_load((REPOSITORY / "MLproject").read_text())["entry_points"][name]
    declared_defaults = {
        key: str(spec["default"]) if isinstance(spec, dict) else None
        for key, spec in entry_point["parameters"].items()
    }
    options_without_default = ("name", "holdout") if name == "train" else ("runs",)

    def format_default(option):
        if option.multiple:
            return ";".join(option.to_info_dict()["default"] or ())
        return "" if option.name in options_without_default else str(option.default)

    def get_parameter_name(option):
        if option.param_type_name == "argument":
            return option.metavar.lower().rstrip(".")
        return option.opts[-1].removeprefix("--")

    expected = {
        get_parameter_name(option): None if option.required else format_default(option)
        for option in root_command.commands[name].params
        if option.name != "version"
    }
    assert declared_defaults == expected
    assert all(f"{{{key}}}" in entry_point["command"] for key in declared_defaults)


def test_conda_yaml_contains_the_digest_of_constraints():
    digest = hashlib.sha256((REPOSITORY / "constraints.txt").read_bytes()).hexdigest()[:16]
    assert f"constraints.txt: {digest}" in (REPOSITORY / "conda.yaml").read_text()


@pytest.mark.slow
def test_the_paper_preset_trains_and_scores():
    run_mocat("data", "export", "demo", "cohort")
    run_mocat(
        "train", "--dataset", "cohort", "--preset", "paper", "--set", "steps=10", "--trials", "2"
    )
    (trial,) = find_runs("trial", "mocat")
    assert trial.data.params["hidden"] == "3000"
    assert run_score_command()["prediction"].notna().all()
