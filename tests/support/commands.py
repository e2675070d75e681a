"""Helpers that run `mocat` commands, query the MLflow store and start MLflow servers."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
from click.testing import CliRunner

from mocat_mlops.cli.main import mocat as root_command
from mocat_mlops.tracking.store import open_store

REPOSITORY = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
QUICK_OPTIONS = ("--trials", "2", "--set", "steps=40;members=2;components=24", "--device", "cpu")
MODEL_URIS = ("registry:/mocat/prod", "registry:/mocat-mmn/prod", "registry:/mocat-ensemble/prod")


def run_mocat(*arguments, status=0):
    """Run `mocat` in this process, assert that it exits with `status`, and return the result."""
    result = CliRunner().invoke(root_command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def get_error_message(*arguments, status=1):
    """Run a command that must fail with one error and an empty stdout, and return its stderr."""
    result = run_mocat(*arguments, status=status)
    assert result.stdout == ""
    assert len(re.findall("(?m)^Error: ", result.stderr)) == 1
    return result.stderr


def read_csv_table(source):
    """Read a CSV file, with sample ids as strings and only empty cells as missing values."""
    text_dtypes = {"sample": str, "warnings": str}
    return pd.read_csv(source, dtype=text_dtypes, keep_default_na=False, na_values=[""]).copy()


def run_score_command(source="cohort/input.csv", model=MODEL_URIS[0], *options):
    """Run `mocat score` on `source` (a path or a DataFrame), and return the predictions."""
    if isinstance(source, pd.DataFrame):
        source.to_csv("rows.csv", index=False)
        source = "rows.csv"
    result = run_mocat("score", "--device", "cpu", "--model", model, source, *options)
    return read_csv_table(io.StringIO(result.stdout)).fillna({"warnings": ""})


def get_mlflow_client():
    with open_store() as store:
        return store.client


def get_model_aliases(name="mocat"):
    """Return the version number of each alias of the registered model `name`."""
    return {
        alias: int(version)
        for alias, version in get_mlflow_client().get_registered_model(name).aliases.items()
    }


def list_all_runs():
    experiment_ids = [
        experiment.experiment_id for experiment in get_mlflow_client().search_experiments()
    ]
    return get_mlflow_client().search_runs(experiment_ids, "", max_results=5000)


def find_runs(role, model=None):
    """Return the runs tagged with `role`, and with `model` if it is set, oldest first."""
    query = f"tags.role = '{role}'" + (f" and tags.model = '{model}'" if model else "")
    experiment_ids = [
        experiment.experiment_id for experiment in get_mlflow_client().search_experiments()
    ]
    matching_runs = get_mlflow_client().search_runs(experiment_ids, query, order_by=["start_time"])
    if role == "trial":  # Concurrent trials may start in any order.
        model_run_ids = [run.info.run_id for run in find_runs("model")]

        def get_sort_key(run):
            model_index = model_run_ids.index(get_parent_run_id(run))
            trial_number = int(run.info.run_name.split()[-1])
            return model_index, trial_number

        matching_runs.sort(key=get_sort_key)
    return matching_runs


def get_parent_run_id(run):
    return run.data.tags["mlflow.parentRunId"]


def build_subprocess_env(**overrides):
    """Return `os.environ` with this interpreter's scripts first on PATH, and `overrides` set."""
    search_path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": search_path, **overrides}


def start_mlflow_ui():
    return start_mlflow_server("ui")


@contextmanager
def start_mlflow_server(*arguments):
    """Run `mlflow ARGUMENTS` on a free loopback port in the working directory; yield its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = subprocess.Popen(
        [BIN_DIRECTORY / "mlflow", *arguments, "--port", str(port), "--workers", "1"],
        env=build_subprocess_env(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"),
        start_new_session=True,
    )
    Path("server.pid").write_text(str(server.pid))
    try:
        for _ in range(240):
            assert server.poll() is None
            with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                break
            time.sleep(0.25)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
