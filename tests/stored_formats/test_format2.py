"""The store that release 0.2.0 wrote opens whole, and gives the same output in each interface."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_model_aliases, run_mocat
from support.projects import copy_project

import mocat_mlops

COHORTS = ["classes", "number", "survival", "joint"]
MODEL_NAMES = [
    *(cohort + suffix for cohort in COHORTS for suffix in ("", "-mmn", "-ensemble", "-linear")),
    "classes-panel",
    "survival-adapted",
]
FORMULA_NAMES = ["classes-panel", "number-linear", "survival-linear", "joint-linear"]
# Arguments: the module to import first, then the model names.
PYFUNC_SCRIPT = """
import importlib, sys
import mlflow.pyfunc, pandas as pd

importlib.import_module(sys.argv[1])
for name in sys.argv[2:]:
    rows = pd.read_csv(f"new/{name.partition('-')[0]}.input.csv")
    model = mlflow.pyfunc.load_model(f"models:/{name}/1")
    model.predict(rows).to_csv(f"{name}.pyfunc.csv", index=False)
"""


@pytest.fixture
def read_only_project(format2_project, monkeypatch):
    monkeypatch.chdir(format2_project)


@pytest.fixture
def writable_project(format2_project, tmp_path):
    copy_project(format2_project, tmp_path)


def load_model(name):
    return mocat_mlops.Model(f"registry:/{name}/1", "cpu")


def read_input(model_name):
    cohort = model_name.partition("-")[0]
    return pd.read_csv(f"new/{cohort}.input.csv")


def assert_matches_csv(actual, expected_path, atol=1e-5):
    """Compare the columns of the stored table. The wording of warnings is not part of a format."""
    expected = pd.read_csv(expected_path, keep_default_na=False, na_values=[""])
    expected = expected.drop(columns=["warnings", "top_features"], errors="ignore")
    text_columns = expected.select_dtypes(exclude="number").columns
    empty_text = dict.fromkeys(text_columns, "")
    pd.testing.assert_frame_equal(
        actual[expected.columns].fillna(empty_text),
        expected.fillna(empty_text),
        check_dtype=False,
        rtol=1e-4,
        atol=atol,
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_onnx_and_pipeline_predictions_are_unchanged(read_only_project, name):
    model = load_model(name)
    rows = read_input(name)
    assert_matches_csv(model.predict(rows).reset_index(), f"expected/{name}.1.pyfunc.csv")

    # Contributions are rounded to three decimals.
    explained = model.predict(rows, explain=True).reset_index()
    assert_matches_csv(explained, f"expected/{name}.1.onnx.csv", atol=2e-3)

    pipeline = model.pipeline()
    predict = getattr(pipeline, "predict_proba", pipeline.predict)
    expected = np.loadtxt(f"expected/{name}.1.pipeline.csv", delimiter=",")
    np.testing.assert_allclose(predict(rows), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FORMULA_NAMES)
def test_formula_is_unchanged(read_only_project, tmp_path, name):
    load_model(name).formula().to_csv(tmp_path / "formula.csv", index=False)
    actual = pd.read_csv(tmp_path / "formula.csv", keep_default_na=False, na_values=[""])
    assert_matches_csv(actual, f"expected/{name}.1.formula.csv")


def test_versions_and_promotion_history_are_unchanged(writable_project):
    assert run_mocat("models", "list").stdout == Path("expected/list.txt").read_text()
    history = run_mocat("models", "history", "classes-panel").stdout
    assert history == Path("expected/history.txt").read_text()
    assert get_model_aliases("classes-panel") == {"prod": 1, "candidate": 2}


@pytest.mark.slow
@pytest.mark.parametrize("first_import", ["mocat_mlops", "mlflow"])
def test_pyfunc_predictions_are_unchanged(writable_project, first_import):
    """Without mocat_mlops imported first, MLflow runs the version's own copy of the code."""
    run_mocat("models", "tidy")
    subprocess.run([sys.executable, "-c", PYFUNC_SCRIPT, first_import, *MODEL_NAMES], check=True)
    for name in MODEL_NAMES:
        actual = pd.read_csv(f"{name}.pyfunc.csv", keep_default_na=False, na_values=[""])
        assert_matches_csv(actual, f"expected/{name}.1.pyfunc.csv")


@pytest.mark.slow
@pytest.mark.parametrize("cohort", COHORTS)
def test_adapting_a_stored_model_agrees_with_its_release(writable_project, cohort):
    """The adaptation method may improve, so the predictions must correlate, not be identical."""
    adaptation = mocat_mlops.adapt(
        f"registry:/{cohort}-ensemble/1", f"lab/{cohort}.yaml", name="adapted"
    )
    actual = adaptation.model.predict(f"lab/{cohort}.input.csv")
    expected = pd.read_csv(f"expected/{cohort}-adapted.1.lab.csv", index_col="sample")
    expected = expected.filter(regex="^(p_|predicted_|risk$)")
    assert len(expected.columns) > 0
    assert expected.corrwith(actual[expected.columns], method="spearman").min() > 0.9
