"""A project written by commit 38c977b (format 1) loads completely and gives the same results."""

import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from support.commands import (
    QUICK_OPTIONS,
    REPOSITORY,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
)

MODEL_NAMES = ("mocat", "mocat-mmn", "mocat-ensemble")


@pytest.fixture(autouse=True)
def format1_project(working_directory):
    with tarfile.open(REPOSITORY / "tests/fixtures/format1-project.tar.xz") as archive:
        archive.extractall(filter="data")


def assert_recorded_scores(model, name, version):
    expected = read_csv_table(f"expected/{name}.{version}.csv").drop(
        columns=["model", "top_features"]
    )
    predictions = run_score_command("new", model, "--explain")[list(expected)]
    pd.testing.assert_frame_equal(predictions, expected.fillna({"warnings": ""}), atol=2e-3)
    pd.testing.assert_series_equal(predictions["p_case"], expected["p_case"], atol=1e-5)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_version_and_bundle_reproduces_its_recorded_scores(name):
    for version in (1, 2):
        assert_recorded_scores(f"registry:/{name}/{version}", name, version)
    assert_recorded_scores(f"{name}.onnx", name, 2 if name == "mocat" else 1)


def test_list_history_and_evaluate_reproduce_their_recorded_output():
    for command in ("list", "history"):
        assert run_mocat("models", command).stdout == Path(f"expected/{command}.txt").read_text()
    evaluation = run_mocat("evaluate", "cohort")
    assert "was trained on 54 patients" in evaluation.stderr
    assert "0.909 (0.722-0.975)" in evaluation.stdout


@pytest.mark.slow
def test_format1_store_supports_rollback_training_and_promotion():
    run_mocat("models", "rollback", "mocat")
    assert_recorded_scores("registry:/mocat/prod", "mocat", 1)
    run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS)
    run_mocat("models", "promote", "mocat", "3")
    assert get_model_aliases() == {"prod": 3, "candidate": 3}


def test_scoring_does_not_migrate_and_an_interrupted_migration_resumes(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    assert_recorded_scores("registry:/mocat/prod", "mocat", 2)
    assert not Path("registry/versions").exists()
    with monkeypatch.context() as patch:
        patch.setattr(
            "mocat_mlops.tracking.store_migration._update_version_sources", raise_interrupt
        )
        run_mocat("models", "tidy", status=1)
    assert_recorded_scores("registry:/mocat/prod", "mocat", 2)
    run_mocat("models", "tidy")
    shutil.rmtree("registry/runs")
    for name in MODEL_NAMES:
        assert_recorded_scores(f"registry:/{name}/1", name, 1)
    assert "was trained on 54 patients" in run_mocat("evaluate", "cohort").stderr
