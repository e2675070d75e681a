"""Paths that start with `~`, and output to a pipe that is not UTF-8."""

import io
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import REPOSITORY, run_mocat

from mocat_mlops import Model
from mocat_mlops.cli.main import main
from mocat_mlops.files import expand_path


@pytest.fixture
def home(tmp_path, monkeypatch):
    directory = tmp_path / "home"
    directory.mkdir()
    monkeypatch.setenv("HOME", str(directory))
    return directory


def test_a_tilde_is_expanded_in_commands_and_in_the_api(home):
    shutil.copy(REPOSITORY / "tests/fixtures/format1.onnx", home / "model.onnx")
    shutil.copy(REPOSITORY / "tests/fixtures/format1.input.csv", home / "input.csv")
    assert len(Model("~/model.onnx").predict("~/input.csv"))
    run_mocat("score", "--model=~/model.onnx", "--output=~/predictions.csv", "~/input.csv")
    run_mocat("models", "export", "--include-patients", "~/model.onnx", "~/copy.onnx")
    run_mocat("data", "export", "demo", "~/cohort")
    run_mocat("data", "check", "~/cohort")
    assert {"predictions.csv", "copy.onnx", "cohort"} <= {path.name for path in home.iterdir()}
    assert not Path("~").exists()


def test_a_name_that_only_starts_with_a_tilde_is_unchanged(home):
    assert expand_path("~$labels.xlsx") == Path("~$labels.xlsx")


def test_help_is_printed_in_an_encoding_that_lacks_its_characters(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(sys, "argv", ["mocat", "train", "--help"])
    for function_name in ("set_threshold", "freeze"):
        monkeypatch.setattr(f"gc.{function_name}", lambda *_: None)
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0
    assert b"--dataset" in stdout.buffer.getvalue()
