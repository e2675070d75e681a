"""The files of a version's MLflow model, which include a copy of the package."""

import re
from pathlib import Path

import mlflow.pyfunc
import pytest
import yaml
from support.commands import REPOSITORY

import mocat_mlops
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.tracking.location import BUNDLE_FILE
from mocat_mlops.tracking.packaging import save_model

BUNDLE = REPOSITORY / "tests/fixtures/format1.onnx"


def test_the_package_has_no_empty_file():
    # requests uploads an empty file with chunked encoding, which some proxies do not support.
    paths = [path for path in Path(mocat_mlops.__file__).parent.rglob("*") if path.is_file()]
    assert any(path.name == "py.typed" for path in paths)
    assert [path for path in paths if path.stat().st_size == 0] == []


def describe_model(directory):
    """Return the file names and the YAML files, without timestamps and the build tools' pins."""
    contents = {
        name: yaml.safe_load(re.sub(r"\b(pip|setuptools|wheel)[<=]=\S+", r"\1", text))
        for name in ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt")
        if (text := Path(directory, name).read_text())
    }
    del contents["MLmodel"]["model_uuid"], contents["MLmodel"]["utc_time_created"]
    return contents, {path.relative_to(directory) for path in Path(directory).rglob("*")}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*An input example was not provided")
def test_saved_model_equals_that_of_mlflow():
    save_model(Path("actual"), BUNDLE, Bundle(BUNDLE).info)
    assert Path("actual", BUNDLE_FILE).read_bytes() == BUNDLE.read_bytes()
    mlflow.pyfunc.save_model(
        "expected",
        loader_module="mocat_mlops.tracking.pyfunc_model",
        data_path=str(Path("actual", BUNDLE_FILE)),
        code_paths=[str(Path(mocat_mlops.__file__).parent)],
        signature=mlflow.models.Model.load("actual").signature,
        pip_requirements="actual/requirements.txt",
    )
    assert describe_model("actual") == describe_model("expected")
