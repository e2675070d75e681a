"""Every command on a joint model of one categorical, two numeric and one survival outcome."""

import json
import shutil
import urllib.request
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from support import outcome_files
from support.commands import (
    MODEL_URIS,
    find_runs,
    get_error_message,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
    start_mlflow_server,
)
from support.outcome_files import IC50, JOINT, SURVIVAL, VIABILITY
from support.projects import copy_project

from mocat_mlops import api
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.errors import MocatError

pytestmark = pytest.mark.slow

SETTINGS = {"steps": 20, "members": 1, "components": 8}
SETTINGS_ARGUMENT = ";".join(f"{name}={value}" for name, value in SETTINGS.items())
FAST_OPTIONS = ("--trials", 1, "--jobs", 1, "--set", SETTINGS_ARGUMENT)
ENSEMBLE_URI = MODEL_URIS[2]
LINEAR_URI = "registry:/mocat-linear/prod"
CLINICAL, GENES = outcome_files.generate_tables()
EXTERNAL_CLINICAL, EXTERNAL_GENES = outcome_files.generate_tables(seed=1)
INPUT_ROWS = (
    EXTERNAL_CLINICAL[["age", "sex"]]
    .add_prefix("clinical:")
    .join(EXTERNAL_GENES.add_prefix("rna:"))
)
PREDICTION_COLUMNS = ["p_high", "p_low", f"predicted_{IC50}", f"predicted_{VIABILITY}", "risk"]


def train_models(**outcomes):
    views = {"rna": GENES, "clinical": CLINICAL[["age", "sex"]].astype({"sex": "category"})}
    return api.train(
        views, **outcomes, name="mocat", holdout=0.3, trials=1, settings=SETTINGS, jobs=1
    )


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """Train the joint models, and return the project directory and the training result."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("mixed")
        patch.chdir(directory)
        outcome_files.write_cohort(JOINT)
        outcome_files.write_cohort(JOINT, "later", (EXTERNAL_CLINICAL, EXTERNAL_GENES))
        INPUT_ROWS.to_csv("input.csv")
        return directory, train_models(
            labels=CLINICAL["grade"],
            numeric=CLINICAL[[IC50, VIABILITY]],
            time=CLINICAL["months"],
            event=CLINICAL["died"],
        )


@pytest.fixture(autouse=True)
def store(training, tmp_path):
    copy_project(training[0], tmp_path)


def test_ensemble_learns_each_outcome(training):
    ensemble_metrics = training[1].metrics.xs("Ensemble", level="model")["value"]
    for metric in ("auc", f"r2.{IC50}", f"r2.{VIABILITY}", "c_index", "uno_c", "coverage"):
        assert ensemble_metrics[metric] > 0.65, metric
    assert set(training[1].models) == {"mocat", "mmn", "ensemble", "linear", "clinical"}
    assert "test_c_index" in run_mocat("models", "list").stdout
    assert "survival outcome months and died" in run_mocat("models", "show", "mocat").stdout


def test_score_outputs_intervals_risk_groups_and_survival_probabilities():
    predictions = run_score_command(
        "input.csv", ENSEMBLE_URI, "--horizon", "12", "--horizon", "24.5;36", "--log"
    )
    assert list(predictions.columns[6:-2]) == [
        *(
            f"{prefix}_{name}"
            for name in (IC50, VIABILITY)
            for prefix in ("predicted", "low", "high")
        ),
        *("risk", "risk_group", "median_survival", "survival_12", "survival_24.5", "survival_36"),
    ]
    assert (predictions["survival_12"] > predictions["survival_36"]).all()
    assert ((predictions["survival_36"] < 0.5) == (predictions["median_survival"] < 36)).all()
    mean_risk_by_group = predictions.groupby("risk_group")["risk"].mean()
    assert list(mean_risk_by_group.sort_values().index) == ["low", "intermediate", "high"]
    logged_metrics = find_runs("scoring")[0].data.metrics
    assert logged_metrics["risk_group.high"] == (predictions["risk_group"] == "high").sum()
    narrow_predictions = run_score_command("input.csv", ENSEMBLE_URI, "--coverage", "0.6")
    true_values = EXTERNAL_CLINICAL[IC50].to_numpy()
    for table, coverage in ((predictions, 0.9), (narrow_predictions, 0.6)):
        is_covered = (table[f"low_{IC50}"] <= true_values) & (true_values <= table[f"high_{IC50}"])
        assert is_covered[true_values > 0].mean() == pytest.approx(coverage, abs=0.12)
    assert "units of 'months'" in get_error_message("score", "input.csv", "--horizon", "365")


def test_json_and_parquet_outputs_match_csv():
    expected = run_score_command("input.csv", LINEAR_URI, "--horizon", "12")
    for suffix, reader in (("json", pd.read_json), ("parquet", pd.read_parquet)):
        run_mocat(
            "score", "input.csv", "--model", LINEAR_URI, "--horizon", "12", "-o", f"out.{suffix}"
        )
        assert_frame_equal(reader(f"out.{suffix}"), expected, check_dtype=False, rtol=1e-4)
    INPUT_ROWS[expected["median_survival"].isna().to_numpy()].to_csv("well.csv")
    run_mocat("score", "well.csv", "--model", LINEAR_URI, "-o", "out.parquet")
    assert pd.read_parquet("out.parquet")["median_survival"].dtype == float


def test_each_outcome_is_explained_by_its_informative_genes():
    predictions = run_score_command("input.csv", LINEAR_URI, "--explain")
    for outcome_index, name in enumerate(("grade", IC50, VIABILITY, "months")):
        top_gene_indices = (
            predictions[f"top_features.{name}"].str.extract(r"rna:g(\d+)")[0].astype(float)
        )
        assert (top_gene_indices // 3 == outcome_index).mean() > 0.7, name
    assert (
        predictions["contribution_clinical.months"].corr(
            pd.Series(EXTERNAL_CLINICAL["age"].to_numpy())
        )
        > 0.7
    )


@pytest.mark.parametrize("uri", [*MODEL_URIS, LINEAR_URI])
def test_python_and_the_pipeline_agree_with_the_command(uri):
    model = api.Model(uri)
    expected = run_score_command("input.csv", uri, "--horizon", "12").set_index("sample")
    assert_frame_equal(model.predict(INPUT_ROWS, horizons=[12]), expected, check_dtype=False)
    output_scales = model.info.outcome.output_scales
    assert_allclose(
        model.pipeline().predict(INPUT_ROWS) / output_scales,
        expected[PREDICTION_COLUMNS] / output_scales,
        atol=1e-4,
    )


def test_the_mlflow_model_takes_horizons(training, monkeypatch):
    # MLflow does not serve a version whose `code/` is a link, as it is in `store`.
    monkeypatch.chdir(shutil.copytree(training[0], "unlinked"))
    expected = run_score_command("input.csv", ENSEMBLE_URI, "--horizon", "12;24.5")
    rows = read_csv_table("input.csv")
    uri = "models:/mocat-ensemble@prod"
    params = {"horizons": [12, 24.5]}
    run_mocat("models", "tidy")
    with start_mlflow_server("models", "serve", "-m", uri, "--env-manager", "local") as url:
        body = json.dumps({"dataframe_records": rows.to_dict("records"), "params": params})
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/invocations", body.encode(), headers)
        with urllib.request.urlopen(request) as response:
            assert_frame_equal(pd.DataFrame(json.load(response)["predictions"]), expected)
    pyfunc_model = mlflow.pyfunc.load_model(str(api.Model(ENSEMBLE_URI)._path.parents[1]))
    assert "survival_12" in pyfunc_model.predict(rows, params={"horizons": [12]})
    assert (
        list(pyfunc_model.predict(rows)) == pyfunc_model.metadata.get_output_schema().input_names()
    )


def test_evaluate_uses_the_outcomes_present_in_the_cohort():
    outcome_subset = {"numeric": [VIABILITY], **SURVIVAL}
    for dataset in (
        "later",
        outcome_files.write_cohort(outcome_subset, "some", (EXTERNAL_CLINICAL, EXTERNAL_GENES)),
    ):
        run_mocat("evaluate", dataset, "--model", ENSEMBLE_URI)
    full_metrics, subset_metrics = (run.data.metrics for run in find_runs("evaluation"))
    assert subset_metrics["test_c_index"] == full_metrics["test_c_index"] > 0.7
    assert full_metrics[f"test_r2.{IC50}"] > 0.5
    assert f"test_r2.{IC50}" not in subset_metrics
    tables_in_days = (
        EXTERNAL_CLINICAL.assign(months=EXTERNAL_CLINICAL["months"] * 30),
        EXTERNAL_GENES,
    )
    assert "same units" in get_error_message(
        "evaluate", outcome_files.write_cohort(JOINT, "days", tables_in_days)
    )


def test_exported_bundle_is_imported_and_compared_with_prod():
    run_mocat("models", "export", LINEAR_URI, "linear.onnx")
    run_mocat("models", "import", "linear.onnx")
    imported_predictions = run_score_command("input.csv", "registry:/mocat-linear/2")
    assert_frame_equal(
        imported_predictions[PREDICTION_COLUMNS],
        run_score_command("input.csv", LINEAR_URI)[PREDICTION_COLUMNS],
    )
    run_mocat("models", "promote", "mocat-linear", "--on", "later")
    assert get_model_aliases("mocat-linear")["prod"] == 2
    assert "change is +0.000" in run_mocat("models", "history", "mocat-linear").stdout


def test_model_name_of_another_task_is_rejected():
    with pytest.raises(MocatError, match="belongs to another task"):
        train_models(time=CLINICAL["months"], event=CLINICAL["died"])


def test_benchmark_beats_clinical_model_and_matches_training():
    methods = ("--methods", "ensemble,ridge,elastic_net", "--holdout", "0.3", "--runs", "1")
    run_mocat("benchmark", "--dataset", "cohort", *methods, *FAST_OPTIONS, "-o", "out")
    benchmark_metrics = pd.read_csv("out/benchmark.csv").set_index("method")
    for metric in ("auc", "r2", "c_index"):
        assert (
            benchmark_metrics.loc["elastic_net", metric]
            > benchmark_metrics.loc["clinical", metric] + 0.15
        )
        training_metric = find_runs("model", "ensemble")[0].data.metrics[f"test_{metric}"]
        assert benchmark_metrics.loc["ensemble", metric] == pytest.approx(training_metric, abs=1e-4)
    assert "Each outcome" in Path("out/report.html").read_text()


def test_ablation_of_shuffled_outcomes_is_at_chance_level():
    split_options = ("--holdout", "0.5", "--runs", "1")
    stdout = run_mocat(
        "ablate", "--dataset", "cohort", *split_options, *FAST_OPTIONS, "-o", "out"
    ).stdout
    shuffled_metrics = pd.read_csv("out/ablation.csv").query("part == 'shuffled'")
    assert_allclose(shuffled_metrics[["c_index", "r2"]], [[0.5, 0]] * 2, atol=0.13)
    assert "their Harrell's C is" in " ".join(stdout.split())
    assert np.isfinite(pd.read_csv("out/curves.csv")["test_mean_loss"]).all()


def test_biomarkers_ranks_informative_features_first():
    options = ("--model", ENSEMBLE_URI, "--repeats", 2, "--top", 10, "--jobs", 1, "-o", "out.csv")
    run_mocat("biomarkers", "--dataset", "cohort", *options)
    informative_features = {"age", *open_cohort("cohort").schema.views["rna"][:12]}
    # Each signal has three correlated genes, and the last of them adds little.
    assert set(pd.read_csv("out.csv")["feature"][:8]) <= informative_features
