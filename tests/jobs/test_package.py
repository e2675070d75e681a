"""`mocat models package`, and the `score.pyz` that it writes."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from importlib.metadata import distribution, requires
from pathlib import Path

import numpy as np
import pytest
from support.commands import get_error_message, read_csv_table, run_mocat

from mocat_mlops import Model
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.drift.value_ranges import fit_feature_ranges
from mocat_mlops.export import scoring_archive
from mocat_mlops.scoring.writers import encode_input_template

FILE_NAMES = ["README.md", "input_template.csv", "model.onnx", "requirements.txt", "score.pyz"]


@pytest.fixture(autouse=True)
def released_store(working_directory, format2_project, monkeypatch):
    monkeypatch.chdir(format2_project)


@pytest.fixture(scope="module")
def package(format2_project, tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    with chdir(format2_project):
        run_mocat("models", "package", "registry:/joint-linear/1", directory)
    return directory


@pytest.fixture(scope="module")
def library_directory(package, tmp_path_factory):
    """Return a directory that links only the libraries of requirements.txt, and theirs."""
    directory = tmp_path_factory.mktemp("libraries")
    requirements = (package / "requirements.txt").read_text()
    names = re.findall(r"(?m)^([\w-]+)==", requirements)
    for name in names:
        names += [
            re.match(r"[\w-]+", line)[0] for line in requires(name) or () if "extra" not in line
        ]
        installed = distribution(name)
        for entry in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (directory / entry).exists():
                (directory / entry).symlink_to(installed.locate_file(entry))
    return directory


def run_archive(package, library_directory, *arguments):
    """Run `score.pyz` without site-packages, so that it can import only `library_directory`."""
    return subprocess.run(
        [sys.executable, "-S", package / "score.pyz", *arguments],
        env=os.environ | {"PYTHONPATH": str(library_directory)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["new/joint.input.csv", "--explain", "--coverage", "0.8", "--horizon", "100"],
        pytest.param(["new/joint.yaml", "lab/joint.yaml", "--force"], marks=pytest.mark.slow),
    ],
)
def test_the_archive_prints_what_the_score_command_does(package, library_directory, arguments):
    expected = run_mocat("score", "--model", "registry:/joint-linear/1", *arguments)
    actual = run_archive(package, library_directory, *arguments)
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
    assert sorted(path.name for path in package.iterdir()) == FILE_NAMES


def test_the_template_and_the_card_list_every_input(package):
    schema = Model("registry:/joint-linear/1").info.schema
    assert list(read_csv_table(package / "input_template.csv")) == ["sample", *schema.columns]
    card = (package / "README.md").read_text()
    cells = re.findall(r"(?m)^\| `(.+?)` \| (.+) \| .+ \|$", card)
    assert sorted(column for column, _ in cells) == sorted(schema.columns)
    for index, levels in schema.levels.items():
        assert f"`{levels[0]}`" in dict(cells)[schema.columns[index]]
    assert "holds no individual patient's values" in card


def test_a_model_that_holds_patients_is_packaged_with_warnings(tmp_path):
    result = run_mocat("models", "package", "registry:/classes-mmn/1", tmp_path)
    assert "holds its training patients' values" in result.stderr
    assert "holds its training patients' values" in (tmp_path / "README.md").read_text()[:200]


def test_another_readme_is_not_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("notes")
    message = get_error_message("models", "package", "registry:/joint-linear/1", tmp_path)
    assert "not part of an earlier package" in message
    assert (tmp_path / "README.md").read_text() == "notes"


def test_a_wrong_installation_is_reported(package, library_directory, tmp_path):
    assert "cannot import click" in run_archive(package, tmp_path, "input.csv").stderr

    shutil.copy(package / "score.pyz", tmp_path)
    (tmp_path / "model.onnx").write_text("another model")
    message = run_archive(tmp_path, library_directory, "new/joint.input.csv").stderr
    assert "not the model joint-linear/1" in message

    with zipfile.ZipFile(tmp_path / "score.pyz", "w") as archive:
        archive.write(scoring_archive.LAUNCHER_PATH, "__main__.py")
        archive.writestr("package.json", json.dumps({"python": "3.99"}))
    assert "needs Python 3.99, and this is" in run_archive(tmp_path, tmp_path).stderr


def test_a_template_cell_is_never_a_formula():
    assert encode_input_template(["=a:b", "rna:x,y"]) == b'sample, =a:b,"rna:x,y"\n'


def test_feature_ranges_disclose_no_value():
    rows = np.random.default_rng(0).normal(50, 10, (200, 4)).astype(np.float32)
    rows[0, 0] = 1000
    rows[1:, 1] = 0
    rows[10:, 2] = np.nan
    rows[100:, 3] = np.nan
    ranges = fit_feature_ranges(rows)
    assert ranges[1:3] == [None, None]
    for index in (0, 3):
        values = rows[~np.isnan(rows[:, index]), index]
        low, high = ranges[index]
        assert 20 <= low < high <= 80
        assert np.mean((low <= values) & (values <= high)) >= 0.95
        assert not np.isin([low, high], values).any()


def test_a_new_bundle_has_a_range_for_each_feature(trained):
    bundle = Bundle(next(Path(trained.directory).glob("registry/versions/**/*.onnx")))
    ranges = bundle.read_feature_ranges()
    assert len(ranges) == len(bundle.info.schema.columns)
    assert all(low < high for low, high in ranges)
