"""A copy, an older version or a slow server does not damage a store or its versions."""

import shutil
import subprocess
import sys
import tarfile
import tomllib
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from mlflow.cli import gc
from mlflow.exceptions import MlflowException
from support.commands import (
    REPOSITORY,
    build_subprocess_env,
    find_runs,
    get_error_message,
    get_mlflow_client,
    get_model_aliases,
    run_mocat,
    start_mlflow_ui,
)

from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.runs import open_root_run
from mocat_mlops.tracking.store import open_store

BUNDLE = REPOSITORY / "tests/fixtures/format1.onnx"


@pytest.mark.parametrize("delete_experiment", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gc_in_a_copy_removes_only_the_files_of_the_copy(delete_experiment, monkeypatch):
    original = Path("original").absolute()
    copy = Path("a copy é #1").absolute()
    original.mkdir()
    with chdir(original), open_store() as store, open_root_run(store, "job", {}, "test") as run:
        run.log_files({"report.html": b"report"})
    shutil.copytree(original, copy)
    uri = f"sqlite:///{copy}/mlflow.db"
    if delete_experiment:
        MlflowClient(uri).delete_experiment(run.experiment_id)
    else:
        MlflowClient(uri).delete_run(run.id)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    result = CliRunner().invoke(gc, ["--backend-store-uri", uri], catch_exceptions=False)
    assert result.exit_code == 0
    report = f"registry/runs/{run.id}/artifacts/report.html"
    assert (original / report).read_bytes() == b"report"
    assert not (copy / report).exists()


def assert_import_resumes_after_timeout(monkeypatch, method_name):
    """Assert that an import can be repeated after `method_name` executes but then times out."""
    method = getattr(MlflowClient, method_name)

    def execute_and_time_out(*arguments, **keywords):
        method(*arguments, **keywords)
        try:
            raise TimeoutError("Read timed out")
        except TimeoutError:
            raise MlflowException("API request failed")  # noqa: B904

    command = ("models", "import", BUNDLE, "--name", method_name)
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, method_name, execute_and_time_out)
        assert "stopped answering" in get_error_message(*command)
    assert "version 1" in run_mocat(*command).stdout
    assert len(get_mlflow_client().search_model_versions(f"name = '{method_name}'")) == 1
    assert get_model_aliases(method_name) == {"prod": 1, "candidate": 1}
    assert find_runs("import")[-1].info.status == "FINISHED"


@pytest.mark.slow
def test_a_repeated_import_completes_the_version_of_a_failed_one(monkeypatch):
    assert_import_resumes_after_timeout(monkeypatch, "create_model_version")
    bundle_path, label = find_bundle("create_model_version/1")
    assert (bundle_path.parents[1] / "version.txt").read_text() == label


@pytest.mark.slow
def test_a_repeated_import_completes_the_version_on_a_server(monkeypatch, tmp_path):
    monkeypatch.setenv("MOCAT_CACHE_DIR", str(tmp_path / "cache"))
    with start_mlflow_ui() as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        for method_name in ("create_model_version", "set_registered_model_alias"):
            assert_import_resumes_after_timeout(monkeypatch, method_name)
        assert [model.status for model in get_mlflow_client().search_logged_models(["1"])] == [
            "READY"
        ] * 2


@pytest.mark.slow
def test_pyfunc_loads_a_format_1_version_and_then_a_new_one(trained):
    with tarfile.open(REPOSITORY / "tests/fixtures/format1-project.tar.xz") as archive:
        archive.extractall(filter="data")
    old_model = next(Path("registry").rglob("MLmodel")).parent
    new_model = next(trained.directory.glob("registry/versions/*/model"))
    # The metadata of an installation, in case this environment's is older than pyproject.toml.
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    group = "mlflow.run_context_provider"
    ((name, target),) = project["entry-points"][group].items()
    metadata_directory = Path("site/mocat_mlops-0.dist-info")
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    script = (
        "import sys, mlflow.pyfunc, pandas\n"
        "old, new = map(mlflow.pyfunc.load_model, sys.argv[1:3])\n"
        "assert len(old.predict(pandas.read_csv(sys.argv[3])))\n"
        "assert len(new.predict(pandas.read_csv(sys.argv[4])))\n"
        "print(sys.modules['mocat_mlops'].__file__)"
    )
    pd.read_csv("new/meth.csv", sep=";", na_values=[-999]).to_csv("old.csv", index=False)
    inputs = ["old.csv", trained.directory / "cohort/input.csv"]
    output = subprocess.check_output(
        [sys.executable, "-c", script, old_model, new_model, *inputs],
        env=build_subprocess_env(PYTHONPATH=f"{Path('site').absolute()}:{REPOSITORY}"),
        text=True,
    )
    assert Path(output.strip()).parents[1] == REPOSITORY
