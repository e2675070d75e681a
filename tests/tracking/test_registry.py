"""Registered versions and aliases, their artifacts, and moved or damaged stores."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from support.commands import (
    MODEL_URIS,
    QUICK_OPTIONS,
    get_error_message,
    get_mlflow_client,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
    start_mlflow_ui,
)
from support.projects import copy_project

from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.resolve import find_bundle, query_version_sources
from mocat_mlops.tracking.store import open_store


def assert_query_and_client_agree():
    with open_store() as store:
        assert list(query_version_sources(store.location.database)) == list(
            Registry(store).list_versions()
        )


@pytest.mark.slow
def test_only_promotion_changes_the_prod_alias(project):
    original_scores = run_score_command()
    result = run_mocat("train", "--dataset", "cohort", "--seed", "1", *QUICK_OPTIONS)
    assert get_model_aliases() == get_model_aliases("mocat-mmn") == {"prod": 1, "candidate": 2}
    assert run_score_command().equals(original_scores)
    assert "mocat models promote mocat 2" in result.stdout
    listing_lines = run_mocat("models", "list").stdout.splitlines()
    assert [line.split()[:3] for line in listing_lines[1:3]] == [
        ["mocat", "1", "prod"],
        ["mocat", "2", "candidate"],
    ]

    assert "now version 2 (it was version 1)" in run_mocat("models", "promote", "mocat", "2").stdout
    assert set(run_score_command()["model"]) == {"mocat/2"}
    assert not run_score_command()["p_case"].equals(original_scores["p_case"])
    assert get_model_aliases("mocat-mmn")["prod"] == 1
    assert "no version '9'" in get_error_message("models", "promote", "mocat", "9")
    assert_query_and_client_agree()

    get_mlflow_client().set_registered_model_alias("mocat", "prod", "1")
    get_mlflow_client().delete_model_version("mocat", "2")
    get_mlflow_client().rename_registered_model("mocat-mmn", "renamed")
    assert_query_and_client_agree()
    assert run_score_command().equals(original_scores)
    assert "no version '2'" in get_error_message("score", "--model", "registry:/mocat/2", "cohort")


def test_a_damaged_version_is_not_promoted(project):
    get_mlflow_client().delete_registered_model_alias("mocat", "prod")
    for bundle in Path("registry").rglob("*.onnx"):
        bundle.write_bytes(bundle.read_bytes()[:1000])
    assert "damaged" in get_error_message("models", "promote", "mocat")
    assert "prod" not in get_model_aliases()


def test_show_prints_model_metadata_and_metrics(project):
    stdout = " ".join(run_mocat("models", "show", "mocat-mmn").stdout.split())
    for expected in (
        "model mocat-mmn/1",
        "classes case, control",
        "holds_patients yes",
        "test_auc 0.",
    ):
        assert expected in stdout


def test_list_does_not_create_a_store():
    assert "No models" in run_mocat("models", "list").stderr
    assert not list(Path().iterdir())


def test_moved_store_does_not_use_its_previous_directory(trained):
    # The test deletes this directory, so it cannot be the one that other workers share.
    previous_directory = copy_project(trained.directory, Path("previous").absolute())
    with chdir(previous_directory), open_store() as store:
        source = store.client.get_model_version("mocat", "1").source
    assert source.startswith(previous_directory.as_uri())
    shutil.copytree(previous_directory, ".", symlinks=True, dirs_exist_ok=True)

    files_before = sorted(previous_directory.rglob("*"))
    run_mocat("models", "import", find_bundle(MODEL_URIS[0])[0])
    assert sorted(previous_directory.rglob("*")) == files_before
    shutil.rmtree(previous_directory)
    for version in (1, 2):
        assert len(run_score_command(model=f"registry:/mocat/{version}")) == 60


@pytest.mark.parametrize("name", ["mocat", "mocat-mmn"])
def test_pyfunc_predictions_match_the_score_command(project, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    version = get_mlflow_client().get_model_version(name, "1")
    model = mlflow.pyfunc.load_model(version.source)
    assert model.metadata.signature.inputs.input_names()[:2] == ["sample", "meth:meth_marker0"]
    rows = (
        read_csv_table("cohort/input.csv")
        .set_index("sample")
        .round()
        .astype(int)
        .copy()
        .reset_index()
    )
    rows = rows.drop(columns=[column for column in rows if column.startswith("mirna:")])
    rows["rna:rna_marker0"] = np.nan
    expected = run_score_command(rows, f"registry:/{name}/1")
    pd.testing.assert_frame_equal(model.predict(rows), expected)
    with pytest.raises(MlflowException, match="meant for another model"):
        model.predict(rows.iloc[:, :3])
    rows.iloc[0, 1:] = np.nan
    assert model.predict(rows).iloc[0, 1:5].tolist() == [None] * 4


def test_the_only_artifacts_are_the_split_the_models_and_the_report(project):
    names = {
        path.name
        for path in Path("registry").glob("[rv]*/**/*")
        if path.is_file() and "code" not in path.parts
    }
    environment_files = {"MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"}
    plot_names = ["roc", "confusion", "calibration", "decision"]
    plot_names += ["tuning", "importance", "embedding", "network"]
    assert not list(Path("registry/runs").rglob("*.onnx"))
    assert names == {
        "split.csv",
        "samples.csv",
        "cohort.json.gz",
        "model.onnx",
        "model_card.md",
        "version.txt",
        "report.html",
        "metrics.csv",
        "associations.csv",
        *(f"{name}.{extension}" for name in plot_names for extension in ("svg", "csv")),
        *environment_files,
    }


@pytest.mark.slow
def test_store_works_through_a_server_and_then_through_its_database(monkeypatch):
    run_mocat("data", "export", "demo", "cohort")
    with start_mlflow_ui() as url, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", url)
        patch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
        assert "View run" not in run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS).stdout
        remote_scores = run_score_command()
        assert len(remote_scores) == 60
        assert "no alias 'live'" in get_error_message(
            "score", "--model", "models:/mocat@live", "cohort"
        )
    # The experiment now has an artifact location that only a server understands.
    run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS)
    assert run_score_command(model="registry:/mocat/2")["p_case"].equals(remote_scores["p_case"])


@pytest.mark.slow
def test_concurrent_processes_create_one_store():
    code = "from mocat_mlops.tracking.store import *\nwith open_store(): pass"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [experiment.name for experiment in get_mlflow_client().search_experiments()] == [
        "Default"
    ]


def test_store_of_another_mlflow_version_rejects_listing_but_allows_scoring(project):
    with closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'other'")
    assert "another version of MLflow" in get_error_message("models", "list")
    assert len(run_score_command(model=MODEL_URIS[0])) == 60


def test_missing_artifacts_error_names_the_registry_directory(project):
    with closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute(
            "UPDATE model_versions SET storage_location = ?", (str(project / "gone"),)
        )
    shutil.rmtree("registry")
    assert "registry/ kept beside" in get_error_message("score", "cohort")
