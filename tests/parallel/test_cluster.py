"""A real Dask scheduler and two workers, on loopback."""

import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    QUICK_OPTIONS,
    find_runs,
    get_error_message,
    list_all_runs,
    run_mocat,
    run_score_command,
)

from mocat_mlops.parallel import cluster


@pytest.fixture
def dask(tmp_path_factory):
    """Start a cluster in a separate directory; yield the scheduler's address and the processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard"]
    loopback_options += ["--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", str(port)]]
    commands += [["worker", address, "--nthreads", "1", "--no-nanny"]] * 2
    directory = tmp_path_factory.mktemp("dask")
    processes = [
        subprocess.Popen([BIN_DIRECTORY / "dask", *arguments, *loopback_options], cwd=directory)
        for arguments in commands
    ]
    try:
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_for_trials(trial_count, training_future):
    while len(list(Path("registry/studies").glob("*/mocat-*.npz"))) < trial_count:
        assert not training_future.done(), training_future.result().output
        time.sleep(0.02)


@pytest.mark.slow
def test_cluster_results_equal_local_results_and_survive_a_killed_worker(
    project, dask, monkeypatch
):
    address, (_, worker, _) = dask
    expected = [run_score_command(model=model).drop(columns="model") for model in MODEL_URIS]
    study_arguments = (
        "ablate",
        "--dataset",
        "cohort",
        *QUICK_OPTIONS,
        "--folds",
        "2",
        "--parts",
        "curves,shuffled",
    )
    run_mocat(*study_arguments, "-o", "local")
    run_mocat(*study_arguments, "-o", "remote", "--scheduler", address)
    for name in ("runs.csv", "curves.csv"):
        local, remote = (
            pd.read_csv(f"{directory}/{name}").assign(seconds=0)
            for directory in ("local", "remote")
        )
        pd.testing.assert_frame_equal(remote, local)

    train_arguments = (
        "train",
        "--dataset",
        "cohort",
        *QUICK_OPTIONS,
        "--trials",
        "20",
        "--scheduler",
        address,
    )
    with ThreadPoolExecutor(1) as pool:
        training_future = pool.submit(run_mocat, *train_arguments)
        wait_for_trials(5, training_future)
        worker.kill()
    training_future.result()
    assert len(find_runs("trial")) == 80
    assert {run.info.status for run in list_all_runs()} == {"FINISHED"}
    for model, expected_scores in zip(MODEL_URIS, expected, strict=True):
        assert (
            run_score_command(model=model.replace("prod", "candidate"))
            .drop(columns="model")
            .equals(expected_scores)
        )

    monkeypatch.setattr(cluster, "compute_source_hash", lambda: "another")
    assert "worker has other code" in get_error_message(*train_arguments)


@pytest.mark.slow
def test_training_resumes_locally_after_the_scheduler_is_killed(project, dask):
    address, (scheduler, *_) = dask
    train_arguments = ("train", "--dataset", "cohort", *QUICK_OPTIONS, "--trials", "40")
    with ThreadPoolExecutor(1) as pool:
        training_future = pool.submit(run_mocat, *train_arguments, "--scheduler", address, status=1)
        wait_for_trials(2, training_future)
        scheduler.kill()
    assert f"Error: The Dask cluster at {address}" in training_future.result().stderr
    assert "Resuming" in run_mocat(*train_arguments).stderr


@pytest.mark.slow
def test_files_inaccessible_to_workers_score_as_they_do_locally(rows, dask):
    address, _ = dask
    files = [f"{number}.csv.gz" for number in range(12)]
    for number, file in enumerate(files):
        rows[number:].assign(**{f"extra{number}": 1}).to_csv(file, index=False)
    rows.to_parquet("rows.parquet")
    command = ("score", "--model", MODEL_URIS[2], "--explain", "cohort", "rows.parquet", *files)
    local_result = run_mocat(*command, "--jobs", "1")
    with ThreadPoolExecutor(1) as pool, Client(address, set_as_default=False) as client:
        pids = client.run(os.getpid)
        remote_future = pool.submit(run_mocat, *command, "--scheduler", address)
        while not (
            busy_workers := [worker for worker, tasks in client.processing().items() if tasks]
        ):
            assert not remote_future.done(), remote_future.result().stderr
        os.kill(pids[busy_workers[0]], signal.SIGKILL)
    assert remote_future.result().stdout == local_result.stdout
    assert "extra11" in local_result.stderr
    assert sorted(remote_future.result().stderr.splitlines()) == sorted(
        local_result.stderr.splitlines()
    )
    rows.set_index("sample").mul(1000).to_csv("scaled.csv")
    message = get_error_message("score", "rows.parquet", "scaled.csv", "--scheduler", address)
    assert "scaled.csv: View 'meth' is unlike" in message
    assert message.count("--force") == 1


def test_unreachable_scheduler_is_reported_before_a_store_is_created(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        message = get_error_message("benchmark", "--dataset", "demo", "--scheduler", address)
    assert f"Cannot reach the Dask scheduler {address}" in message
    assert not Path("mlflow.db").exists()
