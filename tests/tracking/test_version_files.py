"""Version files are independent of runs, and the store is resolved as MLflow resolves it."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing
from pathlib import Path

import mlflow.pyfunc
import pytest
from mlflow import MlflowClient
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    QUICK_OPTIONS,
    build_subprocess_env,
    get_error_message,
    get_mlflow_client,
    get_model_aliases,
    list_all_runs,
    read_csv_table,
    run_mocat,
    run_score_command,
    start_mlflow_ui,
)

from mocat_mlops.tracking import store as stores
from mocat_mlops.tracking.location import StoreLocation
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.staging import create_staging_directory


def execute_sql(statement, *values):
    with closing(sqlite3.connect("mlflow.db")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def delete_experiment_and_run_gc(uri=None):
    """Delete experiment 1 and garbage-collect its runs, using only MLflow."""
    database = f"sqlite:///{Path.cwd()}/mlflow.db"
    MlflowClient(uri or database).delete_experiment("1")
    run_gc(uri or database)


def run_gc(uri):
    command = [BIN_DIRECTORY / "mlflow", "gc", "--backend-store-uri", "sqlite:///mlflow.db"]
    subprocess.run(command, env=build_subprocess_env(MLFLOW_TRACKING_URI=uri), check=True)


def assert_version_is_usable(monkeypatch, expected):
    assert run_score_command().equals(expected)
    assert "was trained on 140 patients" in run_mocat("evaluate", "cohort").stderr
    run_mocat("models", "export", "mocat", "m.onnx")
    run_mocat("models", "import", "m.onnx")
    assert "60 patients" in run_mocat("models", "promote", "mocat", "--on", "cohort").stdout
    run_mocat("models", "rollback")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        patch.setenv("MLFLOW_TRACKING_URI", StoreLocation.from_environment().uri)
        served_predictions = mlflow.pyfunc.load_model("models:/mocat@prod").predict(
            read_csv_table("cohort/input.csv")
        )
    assert served_predictions[["prediction", "model"]].equals(expected[["prediction", "model"]])


@pytest.mark.slow
def test_gc_in_a_new_copy_preserves_the_versions_in_both_directories(trained, monkeypatch):
    with chdir(shutil.copytree(trained.directory, "original")):
        run_mocat("models", "tidy")
        expected = run_score_command()
    with chdir(shutil.copytree("original", "copy")):
        delete_experiment_and_run_gc()
        assert not execute_sql("SELECT 1 FROM runs")
    with chdir("original"):
        assert_version_is_usable(monkeypatch, expected)
    shutil.rmtree("original")
    with chdir("copy"):
        assert_version_is_usable(monkeypatch, expected)


@pytest.mark.slow
def test_gc_on_a_server_removes_only_deleted_versions(monkeypatch):
    run_mocat("data", "export", "demo", "cohort")
    with start_mlflow_ui() as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS)
        expected = run_score_command()
        get_mlflow_client().delete_registered_model("mocat-mmn")
        assert "1 deleted version" in run_mocat("models", "tidy").stdout
        run_gc(url)
        assert len(list(Path("mlartifacts").rglob("*.onnx"))) == 3
        delete_experiment_and_run_gc(url)
        shutil.rmtree(Path(os.environ["MOCAT_CACHE_DIR"], "bundles"))
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
        assert_version_is_usable(monkeypatch, expected)


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MOCAT_CACHE_DIR", str(tmp_path / "cache"))


def test_files_of_a_deleted_version_are_removed_unless_shared(project):
    bundles = [find_bundle(model)[0] for model in MODEL_URIS]
    (project / "registry/versions/foreign").mkdir()
    get_mlflow_client().copy_model_version("models:/mocat/1", "twin")
    get_mlflow_client().delete_model_version("mocat", "1")
    get_mlflow_client().delete_model_version("mocat-mmn", "1")
    get_mlflow_client().delete_registered_model("mocat-ensemble")
    run_mocat("models", "tidy")
    assert [bundle.exists() for bundle in bundles] == [True, False, False]
    assert (project / "registry/versions/foreign").exists()
    assert find_bundle("registry:/twin/1")[0] == bundles[0]


def test_logged_model_paths_are_updated_when_the_directory_moves(project):
    logged_model = get_mlflow_client().create_logged_model("1")
    shutil.copytree(
        find_bundle(MODEL_URIS[0])[0].parents[1],
        f"registry/runs/models/{logged_model.model_id}/artifacts/model",
    )
    old_location = f"file:///old/registry/runs/models/{logged_model.model_id}/artifacts"
    execute_sql("UPDATE logged_models SET artifact_location = ?", old_location)
    execute_sql(
        "UPDATE model_versions SET source = ?1, storage_location = ?1", f"{old_location}/model"
    )
    run_mocat("models", "tidy")
    assert (
        get_mlflow_client().get_logged_model(logged_model.model_id).artifact_location
        == logged_model.artifact_location
    )
    assert (
        get_mlflow_client().get_model_version("mocat", "1").source
        == f"{logged_model.artifact_location}/model"
    )


def test_directory_copy_failure_reports_its_cause_once(project, monkeypatch):
    def raise_disk_full(*_, **__):
        raise shutil.Error([("a", "b", "No space left on device")] * 200)

    bundle = find_bundle(MODEL_URIS[0])[0]
    monkeypatch.setattr(shutil, "copytree", raise_disk_full)
    assert get_error_message("models", "import", bundle).count("No space left") == 1


def test_find_bundle_respects_the_workspace_and_the_version_source(project, monkeypatch):
    mocat_path, mmn_path = (find_bundle(model)[0] for model in MODEL_URIS[:2])
    for table in ("registered_models", "model_versions", "registered_model_aliases"):
        execute_sql(
            f"UPDATE {table} SET workspace = 'lab', name = 'mocat' WHERE name = 'mocat-mmn'"
        )
    assert find_bundle(MODEL_URIS[0])[0] == mocat_path
    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "lab")
    assert find_bundle(MODEL_URIS[0])[0] == mmn_path
    copied_directory = shutil.copytree(mocat_path.parents[1], project / "by hand")
    execute_sql(
        "UPDATE model_versions SET source = ?1, storage_location = ?1", copied_directory.as_uri()
    )
    assert find_bundle(MODEL_URIS[0])[0] == copied_directory / "data/model.onnx"


@pytest.mark.slow
def test_registry_uri_may_differ_from_tracking_uri(project, monkeypatch):
    bundle = find_bundle(MODEL_URIS[0])[0]
    initial_run_count = len(list_all_runs())
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "sqlite:///apart/models.db")
    assert "apart/models.db does not exist" in get_error_message("score", "cohort")
    run_mocat("models", "import", bundle)
    assert find_bundle(MODEL_URIS[0])[0].is_relative_to(project / "apart/registry/versions")
    assert (get_model_aliases(), len(list_all_runs())) == (
        {"prod": 1, "candidate": 1},
        initial_run_count + 1,
    )
    assert len(execute_sql("SELECT 1 FROM model_versions")) == 4


def test_on_databricks_mlflow_chooses_the_registry(monkeypatch):
    monkeypatch.setattr(stores, "MlflowClient", lambda *uris: uris)
    assert stores._create_client(StoreLocation("databricks", None)) == ("databricks", None)


def test_version_lookup_makes_no_search_call(project, monkeypatch):
    with stores.open_store() as store:
        for method_name in ("search_model_versions", "search_registered_models"):
            monkeypatch.setattr(store.client, method_name, None)
        versions = {Registry(store).find_version("mocat", reference) for reference in ("prod", "1")}
    assert [(version.number, version.aliases) for version in versions] == [
        (1, ("candidate", "prod"))
    ]


def test_printed_ui_command_opens_the_current_store(monkeypatch):
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    Path("mlruns/0").mkdir(parents=True)
    assert mlflow.get_tracking_uri().endswith("mlflow.db")
    assert StoreLocation.from_environment().ui_command == "mlflow ui"
    Path("mlruns/0/meta.yaml").touch()
    assert mlflow.get_tracking_uri().endswith("mlruns")
    assert StoreLocation.from_environment().ui_command.endswith(
        f"--backend-store-uri {StoreLocation.from_environment().uri}"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_database_is_closed_when_it_is_renamed(monkeypatch):
    original_replace = Path.replace
    were_open = []

    def record_and_rename(source, target):
        open_paths = {
            descriptor_path.resolve() for descriptor_path in Path("/proc/self/fd").iterdir()
        }
        were_open.append(source in open_paths)
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", record_and_rename)
    original_environment = dict(os.environ)
    get_mlflow_client()
    assert were_open == [False]
    assert dict(os.environ) == original_environment


def test_stale_staging_directories_are_removed_and_active_ones_are_kept(tmp_path):
    (tmp_path / "stale/files").mkdir(parents=True)
    with create_staging_directory(tmp_path) as active_directory, create_staging_directory(tmp_path):
        assert active_directory.exists()
        assert not (tmp_path / "stale").exists()
    assert not active_directory.exists()


@pytest.mark.slow
def test_a_kill_during_the_export_leaves_patients_only_in_the_store(project):
    code = (
        "import os; from mocat_mlops.tracking.registry import Registry;"
        "Registry.register_versions = lambda *_: os.kill(os.getpid(), 9);"
        "from mocat_mlops.cli.main import main; main()"
    )
    train_arguments = ("train", "--dataset", "cohort", *QUICK_OPTIONS)
    temporary_directory = project / "tmp"
    temporary_directory.mkdir()
    process = subprocess.run(
        [sys.executable, "-c", code, *train_arguments],
        env=build_subprocess_env(TMPDIR=str(temporary_directory)),
        check=False,
    )
    assert process.returncode == -signal.SIGKILL
    assert list(Path("registry/drafts").rglob("*.onnx"))
    assert not [
        path for path in temporary_directory.rglob("*") if path.is_file() and path.stat().st_size
    ]
    assert "Resuming" in run_mocat(*train_arguments).stderr
    assert not list(Path("registry/drafts").rglob("*.onnx"))


def test_read_only_store_is_not_modified(project, monkeypatch):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in project.rglob("*")}

    Path("registry/.lock").unlink()
    original_times = get_modification_times()
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    for command in ("list", "show", "history"):
        assert run_mocat("models", command).stdout
    evaluation = run_mocat("evaluate", "cohort")
    assert "60 patients" in evaluation.stdout
    assert "Could not log the metrics" in evaluation.stderr
    assert "read-only" in get_error_message("models", "promote", "mocat")
    assert get_modification_times() == original_times


@pytest.mark.slow
def test_api_does_not_modify_the_environment_or_logger_levels():
    code = """
import logging, os
before = dict(os.environ)
logging.getLogger("nibabel").setLevel(logging.INFO)
import mocat_mlops
assert dict(os.environ) == before
mocat_mlops.train("demo", trials=1, settings={"steps": 10, "components": 24})
assert dict(os.environ) == before, os.environ.items() ^ before.items()
assert logging.getLogger("nibabel").level == logging.getLogger("mlflow").level == logging.INFO
assert logging.getLogger("optuna").level < logging.ERROR
"""
    base_environment = {
        name: value for name, value in os.environ.items() if "TELEMETRY" not in name
    }
    subprocess.run(
        [sys.executable, "-c", code], env=base_environment | {"DO_NOT_TRACK": "1"}, check=True
    )
