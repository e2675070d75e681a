"""`mlflow server` on PostgreSQL, with proxied artifacts. `.ci/run` starts one."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.commands import (
    BIN_DIRECTORY,
    QUICK_OPTIONS,
    build_subprocess_env,
    find_runs,
    get_error_message,
    get_model_aliases,
    run_mocat,
    run_score_command,
    start_mlflow_ui,
)

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.tracking.location import StoreLocation
from mocat_mlops.tracking.pending_version import PendingVersion
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.runs import open_root_run
from mocat_mlops.tracking.store import open_store
from mocat_mlops.tracking.version_files import VersionFiles


@pytest.fixture
def server(monkeypatch, tmp_path):
    if not (url := os.environ.get("MOCAT_TEST_SERVER")):
        assert not os.environ.get("CI"), "CI must start the server"
        pytest.skip("set MOCAT_TEST_SERVER to the address of an `mlflow server` for tests")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    monkeypatch.setenv("MOCAT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)


@pytest.mark.slow
def test_model_lifecycle_works_on_a_server(server, monkeypatch):
    name = f"m{uuid.uuid4().hex[:8]}"
    prod_uri = f"registry:/{name}/prod"
    train_arguments = ("train", "--dataset", "cohort", "--name", name, *QUICK_OPTIONS)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    run_mocat("data", "export", "demo", "cohort")
    trainings = [
        subprocess.Popen([BIN_DIRECTORY / "mocat", *train_arguments, "--seed", seed])
        for seed in "01"
    ]
    assert [process.wait() for process in trainings] == [0, 0]
    assert get_model_aliases(name) == {"prod": 1, "candidate": 2}
    first_scores = run_score_command(model=prod_uri)
    assert "60 patients" in run_mocat("evaluate", "--model", prod_uri, "cohort").stdout
    assert (
        "60 patients"
        in run_mocat("models", "promote", name, "--on", "cohort", "--force", "x").stdout
    )
    with monkeypatch.context() as patch:
        # Both bundles are in the cache by now.
        patch.setattr(VersionFiles, "_download_artifact", None)
        assert set(run_score_command("cohort", prod_uri, "--log")["model"]) == {f"{name}/2"}
        run_mocat("models", "rollback", name)
        assert run_score_command(model=prod_uri).equals(first_scores)
    assert find_runs("scoring")[-1].data.metrics["rows"] == 200
    for cached_path in Path("cache/bundles").iterdir():
        cached_path.write_bytes(b"damaged")
    assert run_score_command(model=prod_uri).equals(first_scores)
    with open_store() as store:
        store.client.delete_experiment(store.client.get_experiment_by_name(name).experiment_id)
        store.client.delete_model_version(name, "2")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"{name}-next")
    assert "was trained on 140" in run_mocat("evaluate", "--model", prod_uri, "cohort").stderr
    run_mocat("models", "export", prod_uri, "m.onnx")
    assert "version 3" in run_mocat("models", "import", "m.onnx").stdout
    assert "no alias 'live'" in get_error_message(
        "score", "--model", f"models:/{name}@live", "cohort"
    )
    assert {path.name for path in Path().iterdir()} == {"cohort", "cache", "m.onnx"}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
@pytest.mark.parametrize("is_listening", [False, True])
def test_unreachable_server_is_reported_within_15_seconds_without_credentials(scheme, is_listening):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
        env = build_subprocess_env(MLFLOW_TRACKING_URI=f"{scheme}://me:s3%40cret@{address}")
        start = time.time()
        process = subprocess.run(
            [BIN_DIRECTORY / "mocat-score", "x"],
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
    assert time.time() - start < 15
    assert process.returncode == 1
    assert process.stderr.startswith(f"Error: Cannot reach the MLflow store {scheme}://{address}:")
    assert "cret" not in process.stderr


@pytest.mark.slow
def test_unresponsive_server_stops_training_with_a_resume_hint():
    with start_mlflow_ui() as url:
        server_process_group = os.getpgid(int(Path("server.pid").read_text()))
        command = [
            BIN_DIRECTORY / "mocat",
            "train",
            "--dataset",
            "demo",
            *QUICK_OPTIONS,
            "--trials",
            "200",
        ]
        env = build_subprocess_env(MLFLOW_TRACKING_URI=url)
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as process:
            stderr = b""
            while b"Tuning" not in stderr and (chunk := process.stderr.read1()):
                stderr += chunk
            os.killpg(server_process_group, signal.SIGSTOP)
            message = process.communicate(timeout=30)[1].decode()
    assert "it has stopped answering" in message
    assert "will resume it" in message


@pytest.mark.slow
@pytest.mark.parametrize("on_server", [False, True])
def test_concurrent_inserts_of_the_same_rows_all_succeed(trained, on_server, request):
    """Race on every row that trainings share: experiment, its tag, dataset, names and aliases."""
    if on_server:
        request.getfixturevalue("server")
    bundle = next(trained.directory.glob("registry/versions/*/model/data/model.onnx"))
    info = Bundle(bundle).info
    barrier = threading.Barrier(4, timeout=30)

    def register_version(store, name):
        barrier.wait()
        with open_root_run(store, "job", {}, "test") as run:
            barrier.wait()
            run.log_dataset(name, "0" * 16)
            directory = Path(run.id)
            shutil.copytree(bundle.parent, directory / "model/data")
            barrier.wait()
            pending_version = PendingVersion(name, run, info, directory, "", None)
            return Registry(store).register_versions([pending_version])[0].number

    with (
        open_store() as store,
        ThreadPoolExecutor(4) as pool,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in (f"m{uuid.uuid4().hex[:8]}" for _ in range(5)):
            patch.setenv("MLFLOW_EXPERIMENT_NAME", name)
            assert sorted(pool.map(register_version, [store] * 4, [name] * 4)) == [1, 2, 3, 4]
            assert get_model_aliases(name) == {"prod": 1, "candidate": 4}


def test_credentials_are_removed_from_the_server_uri(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MLFLOW_TRACKING_URI": "https://me:p%40:s@s@127.0.0.1/x"})
    location = StoreLocation.from_environment()
    assert location.uri == "https://127.0.0.1/x"
    assert list(location.credentials.values()) == ["me", "p@:s@s"]
    assert list(os.environ) == ["MLFLOW_TRACKING_URI"]


def test_credentials_are_redacted_from_messages():
    location = StoreLocation("postgresql://me:s3%40cret@127.0.0.1/db?password=other", None)
    assert str(location) == "postgresql://127.0.0.1/db"
    assert location.redact_credentials("s3@cret, s3%40cret or other") == "***, *** or ***"
