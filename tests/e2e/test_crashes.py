"""Recovery from interrupts, killed processes, I/O errors and concurrent commands."""

import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    QUICK_OPTIONS,
    find_runs,
    get_error_message,
    get_model_aliases,
    list_all_runs,
    run_mocat,
    run_score_command,
)

from mocat_mlops import Model
from mocat_mlops.jobs.promote import promote_version
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.runs import Run
from mocat_mlops.tracking.store import open_store
from mocat_mlops.training import search

TRAIN_ARGUMENTS = ("train", "--dataset", "cohort", *QUICK_OPTIONS, "--trials", "20")
KILL_COUNT = int(os.environ.get("MOCAT_TEST_KILLS", "2"))


def assert_one_complete_training_was_added(version_count, expected):
    """Assert that there are `version_count` trainings, and that the last scores as `expected`.

    All trainings use the same seed, so their predictions are identical.
    """
    assert {run.info.status for run in list_all_runs()} == {"FINISHED"}
    numbered_names = [f"train cohort #{number}" for number in range(2, version_count + 1)]
    assert [run.info.run_name for run in find_runs("parent")] == ["train cohort", *numbered_names]
    run_name_counts = Counter(run.info.run_name.partition(" #")[0] for run in list_all_runs())
    assert set(run_name_counts.values()) == {version_count}
    for model, expected_scores in zip(MODEL_URIS, expected, strict=True):
        assert get_model_aliases(Model(model).info.name) == {"prod": 1, "candidate": version_count}
        candidate_scores = run_score_command(model=model.replace("prod", "candidate"))
        assert candidate_scores.iloc[:, :-1].equals(expected_scores.iloc[:, :-1])


@pytest.mark.slow
def test_training_resumes_after_interrupts_in_search_and_registration(project, monkeypatch):
    expected = [run_score_command(model=model) for model in MODEL_URIS]
    finished_trials = []
    run_trials = search._run_trials

    def run_and_record_trials(estimator, folds, batch):
        trials = run_trials(estimator, folds, batch)
        finished_trials.extend(
            (estimator.name, trial.number)
            for trial in trials
            if estimator.get_setting_specs() and not trial.error
        )
        return trials

    def interrupt_training(cls, method_name, should_interrupt):
        """Interrupt training in `method_name`, leaving the runs open as SIGKILL would."""
        original_method = getattr(cls, method_name)

        def call_or_interrupt(*arguments, **keywords):
            if should_interrupt(*arguments):
                raise KeyboardInterrupt
            return original_method(*arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(cls, method_name, call_or_interrupt)
            patch.setattr(Run, "__exit__", lambda *_: None)
            run_mocat(*TRAIN_ARGUMENTS, status=1)
        assert "RUNNING" in {run.info.status for run in list_all_runs()}
        assert run_score_command().equals(expected[0])

    monkeypatch.setattr(search, "_run_trials", run_and_record_trials)
    interrupt_training(Run, "log_finished_child", lambda *_: len(finished_trials) > 9)
    interrupt_training(Registry, "_add_version", lambda _, model: model.name == "mocat-mmn")
    assert (
        "Resuming an interrupted training, with 40 finished trials"
        in run_mocat(*TRAIN_ARGUMENTS).stderr
    )
    assert sorted(finished_trials) == [
        (kind, number) for kind in ("mmn", "mocat") for number in range(20)
    ]
    assert_one_complete_training_was_added(2, expected)
    assert not [path for path in Path("registry/studies").iterdir() if path.is_dir()]


@pytest.mark.slow
def test_changed_data_or_settings_start_a_new_job_and_close_stale_runs(project, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Run, "log_finished_child", raise_interrupt)
    monkeypatch.setattr(Run, "__exit__", lambda *_: None)
    run_mocat(*TRAIN_ARGUMENTS, status=1)
    assert "Resuming" not in run_mocat(*TRAIN_ARGUMENTS, "--set", "noise=1..2", status=1).stderr
    Path("cohort/mirna.csv").write_text(
        Path("cohort/mirna.csv").read_text().replace(",5.", ",6.", 1)
    )
    assert "Resuming" not in run_mocat(*TRAIN_ARGUMENTS, status=1).stderr
    assert [run.info.status for run in find_runs("parent")] == [
        "FINISHED",
        "KILLED",
        "KILLED",
        "RUNNING",
    ]
    assert "Resuming" in run_mocat(*TRAIN_ARGUMENTS, "--jobs", "1", status=1).stderr


def test_scoring_rolls_back_the_transaction_of_a_killed_process(project):
    expected = run_score_command()
    code = (
        "import os, sqlite3; db = sqlite3.connect('mlflow.db');"
        "db.execute('PRAGMA cache_size = 1');"
        "db.execute('DELETE FROM registered_model_aliases'); db.execute('DELETE FROM metrics');"
        "os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", code], check=False)
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        sqlite3.connect("file:mlflow.db?mode=ro", uri=True).execute("SELECT 1 FROM runs")
    assert run_score_command().equals(expected)


@pytest.mark.parametrize("redirection", ["-o out.csv", ">> out.csv"])
def test_a_full_disk_leaves_no_partial_output(project, redirection):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    Path("out.csv").write_text("earlier\n")
    paths_before = set(Path().iterdir())
    command = f"{BIN_DIRECTORY}/mocat-score cohort {redirection}"
    process = subprocess.run(
        command, shell=True, preexec_fn=limit_file_size, capture_output=True, text=True, check=False
    )
    assert process.returncode == 1
    assert process.stderr.count("Error: ") == 1
    assert "Traceback" not in process.stderr
    assert Path("out.csv").read_text() == "earlier\n"
    assert set(Path().iterdir()) == paths_before


def test_closed_pipe_exits_without_a_message(project):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        [BIN_DIRECTORY / "mocat-score", "cohort"],
        stdout=write_descriptor,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (1, b"")


def test_store_is_recreated_after_interrupted_creation(monkeypatch, migrate_database):
    with monkeypatch.context() as patch:
        patch.setattr("mlflow.store.db.utils._initialize_tables", migrate_database)
        patch.setattr("alembic.command.upgrade", lambda *_: sys.exit(1))
        with pytest.raises(SystemExit), open_store():
            pass
    assert "no registered models" in get_error_message("models", "rollback")
    with open_store() as store:
        assert not Registry(store).list_versions()


@pytest.mark.slow
def test_training_recovers_from_kills_at_random_times(project):
    expected = [run_score_command(model=model) for model in MODEL_URIS]
    generator = random.Random(0)
    start = time.time()
    subprocess.run([BIN_DIRECTORY / "mocat", *TRAIN_ARGUMENTS], capture_output=True, check=True)
    duration = time.time() - start
    version_count = 2
    while version_count < 2 + KILL_COUNT:
        with subprocess.Popen(
            [BIN_DIRECTORY / "mocat", *TRAIN_ARGUMENTS], stderr=subprocess.DEVNULL
        ) as process:
            time.sleep(generator.uniform(0.15, 0.97) * duration)
            process.kill()
        assert all(
            run_score_command(model=model).equals(expected_scores)
            for model, expected_scores in zip(MODEL_URIS, expected, strict=True)
        )
        version_count += 1
        if (
            any(Path("registry/studies").glob("*/.lock"))
            or get_model_aliases()["candidate"] < version_count
        ):
            run_mocat(*TRAIN_ARGUMENTS)
        assert_one_complete_training_was_added(version_count, expected)


@pytest.mark.slow
def test_four_concurrent_trainings_in_an_empty_directory_all_finish():
    command = [BIN_DIRECTORY / "mocat", "train", "--dataset", "demo", *QUICK_OPTIONS]
    processes = [subprocess.Popen(command) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    for suffix in ("", "-mmn", "-ensemble"):
        assert get_model_aliases(f"mocat-demo{suffix}") == {"prod": 1, "candidate": 4}
    assert {run.info.status for run in list_all_runs()} == {"FINISHED"}


@pytest.mark.slow
def test_scoring_during_100_promotions_uses_one_consistent_version(project):
    run_mocat(*TRAIN_ARGUMENTS, "--seed", "1", "--trials", "2")
    expected = {
        f"mocat/{number}": Model(f"registry:/mocat/{number}").predict("cohort/input.csv")
        for number in "12"
    }

    def promote_alternately():
        with open_store() as store:
            registry = Registry(store)
            for number in "21" * 50:
                assert promote_version(
                    registry, registry.find_version("mocat", number), None, None, force=False
                )

    version_counts = Counter()
    with ThreadPoolExecutor(1) as pool:
        promotion_future = pool.submit(promote_alternately)
        while not promotion_future.done():
            predictions = Model().predict("cohort/input.csv")
            pd.testing.assert_frame_equal(predictions, expected[predictions["model"].iloc[0]])
            version_counts[predictions["model"].iloc[0]] += 1
    promotion_future.result()
    assert min(version_counts[version] for version in expected) >= 10
