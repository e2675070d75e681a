"""Saving a bundle as an MLflow pyfunc model that includes a copy of this package's code."""

import shutil
from collections import Counter
from importlib import import_module
from pathlib import Path
from platform import python_version

import mlflow.pyfunc
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.files import write_files
from mocat_mlops.scoring.predict import ScoringOptions, get_output_columns
from mocat_mlops.tracking import pyfunc_model
from mocat_mlops.tracking.location import BUNDLE_FILE

CODE_DIRECTORY = "code"
CONDA_FILE = "conda.yaml"
PYTHON_ENV_FILE = "python_env.yaml"
REQUIREMENTS_FILE = "requirements.txt"
ID_COLUMNS = ("sample", "Sample", "SAMPLE")
# On each call MLflow copies every input that the signature lists. With more than this many, that
# takes much longer than scoring, so the signature lists none.
MAX_SIGNATURE_INPUTS = 500
SERVING_PACKAGES = ("mlflow", "numpy", "onnxruntime", "pandas", "platformdirs", "pyarrow")


def save_model(model_directory: Path, bundle_path: Path, info: BundleInfo) -> None:
    """Write the bundle at `bundle_path` to `model_directory` in MLflow's model format.

    `mlflow.pyfunc.save_model` writes the same files, but first scans every installed distribution.
    """
    package_directory = Path(__file__).parents[1]
    shutil.copytree(
        package_directory,
        model_directory / CODE_DIRECTORY / package_directory.name,
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
    )
    write_files(_build_environment_files(), model_directory)
    (model_directory / BUNDLE_FILE).parent.mkdir()
    shutil.copyfile(bundle_path, model_directory / BUNDLE_FILE)
    # No input example is saved, as it would be a patient's data.
    model = Model(signature=_build_signature(info), model_size_bytes=bundle_path.stat().st_size)
    mlflow.pyfunc.add_to_model(
        model,
        pyfunc_model.__name__,
        data=BUNDLE_FILE,
        code=CODE_DIRECTORY,
        conda_env=CONDA_FILE,
        python_env=PYTHON_ENV_FILE,
        streamable=False,
    )
    model.save(model_directory / "MLmodel")


def _build_environment_files() -> dict[str, bytes]:
    """Return the files from which MLflow builds the model's conda or virtual environment."""
    requirements = [f"{name}=={import_module(name).__version__}" for name in SERVING_PACKAGES]
    conda_environment = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python_version()}", "pip", {"pip": requirements}],
    }
    virtual_environment = {
        "python": python_version(),
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": [f"-r {REQUIREMENTS_FILE}"],
    }
    return {
        REQUIREMENTS_FILE: "\n".join(requirements).encode(),
        CONDA_FILE: yaml.safe_dump(conda_environment).encode(),
        PYTHON_ENV_FILE: yaml.safe_dump(virtual_environment).encode(),
    }


def _build_signature(info: BundleInfo) -> ModelSignature:
    outputs = [
        ColSpec("double" if column_type is float else "string", name)
        for name, column_type in get_output_columns(info.outcome).items()
    ]
    params = [
        ParamSpec("coverage", "double", ScoringOptions.coverage),
        *(ParamSpec(flag, "boolean", False) for flag in ("explain", "force")),
        ParamSpec("horizons", "double", [], shape=(-1,)),
    ]
    inputs = _build_input_schema(info) if len(info.schema.columns) <= MAX_SIGNATURE_INPUTS else None
    return ModelSignature(inputs, Schema([*outputs]), ParamSchema(params))


def _build_input_schema(info: BundleInfo) -> Schema:
    """Return a schema of the ID columns, `view:feature` columns and unambiguous feature names.

    MLflow enforces the schema before the model runs, although the model then reads the original
    input. Every column is therefore optional, and features accept any type: "double" would reject
    integers.
    """
    feature_counts = Counter(feature for features in info.views.values() for feature in features)
    unique_features = [feature for feature, count in feature_counts.items() if count == 1]
    column_names = [ID_COLUMNS[0], *info.schema.columns, *unique_features, *ID_COLUMNS]
    return Schema(
        [
            ColSpec("string" if name in ID_COLUMNS else AnyType(), name, required=False)
            for name in dict.fromkeys(column_names)
        ]
    )
