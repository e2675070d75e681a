"""The R scripts of docs/how-to/panels.md reproduce a bundle's scores from its formula."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose
from support.commands import (
    REPOSITORY,
    get_error_message,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.mixed_cohort import (
    ALL_OUTCOMES,
    VIEWS,
    generate_patients,
    with_missing_values,
    write_study,
)
from support.model_fitting import make_trainer
from threadpoolctl import threadpool_limits

from mocat_mlops import Model
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.export.formula import build_formula_table
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.export.onnx_tracing import trace_models
from mocat_mlops.export.writer import export_bundle
from mocat_mlops.models.view_weighted import ViewWeightedRidge
from mocat_mlops.training.panel import train_panel

SHORT_SCRIPT, COMPLETE_SCRIPT = re.findall(
    "(?s)```r\n(.*?)```", (REPOSITORY / "docs/how-to/panels.md").read_text()
)
LINEAR_MODEL_URI = "registry:/mocat-linear/prod"


@pytest.fixture
def r_runner():
    """Return a function that runs an R script and returns its `predictions` table."""
    if not shutil.which("Rscript") and not os.environ.get("MOCAT_TEST_NEEDS_R"):
        pytest.skip("R is not installed")

    def run_script(script):
        Path("script.R").write_text(f'{script}\nwrite.csv(predictions, "r.csv", na = "")')
        subprocess.run(["Rscript", "script.R"], check=True, env={**os.environ, "LC_ALL": "C.UTF-8"})
        return read_csv_table("r.csv")

    return run_script


@threadpool_limits.wrap(1)
def export_linear_model(manifest, panel_size=0, sensitivity=0, **calibration):
    """Train one linear model without a store, write model.onnx and formula.csv, and return it."""
    cohort = open_cohort(str(manifest))
    if sensitivity:
        cohort = replace(cohort, outcome=cohort.outcome.with_target_sensitivity(sensitivity))
    model_trainer = make_trainer(cohort, trials=1)
    if panel_size:
        panel_result = train_panel(model_trainer, panel_size)
        model = panel_result.model
        data = panel_result.data
    else:
        model = model_trainer.train_model(ViewWeightedRidge())
        data = model_trainer.data
    model.estimator.calibration |= calibration
    metadata_builder = BundleMetadataBuilder(data)
    graph = metadata_builder.build_inference_module(model)
    info = metadata_builder.build_info(
        replace(model, settings=model.settings | calibration), "study", {}
    )
    (proto,) = trace_models([graph], info.output_names, Path())
    export_bundle(proto, graph, info, metadata_builder.sampled_rows, Path("model.onnx"), {})
    run_mocat("models", "export", "model.onnx", "formula.csv")
    return model


def write_edge_case_input():
    """Write input.csv with absent views, zeros, outliers, unseen levels and a missing column."""
    rows = with_missing_values(generate_patients(60, 1)[0]).astype(object)
    views = rows.columns.str.partition(":").get_level_values(0)
    for row_index, view in enumerate(VIEWS):
        rows.iloc[row_index, views == view] = np.nan
        rows.iloc[10 + row_index, views != view] = np.nan
    rows.iloc[20] = np.nan
    rows.iloc[21, views == "protein"] = 0
    rows.iloc[22, np.flatnonzero(views == "meth")[5:]] = np.nan
    rows.iloc[23, views == "meth"] = np.arange(sum(views == "meth")) % 2
    rows.iloc[24, views == "rna"] *= 1000
    for row_index, factor in enumerate([1e6, 0], 25):
        rows.iloc[row_index, rows.columns.str.endswith("é0") & (views != "meth")] *= factor
    rows.iloc[27:31, :3] = [
        [1000, "unheard of", "unheard of"],
        [-999, "not done", "f"],
        ["not done", "+VE", "t"],
        [-900, "rare", "NA"],
    ]
    rows.drop(columns="rna:rna é29").to_csv("input.csv")


def empty_undeclared_placeholder():
    """Empty the age of -900 in input.csv, as the guide says: only `mocat-score` detects it."""
    input_path = Path("input.csv")
    input_path.write_text(input_path.read_text().replace(",-900,", ",,"))


def assert_predictions_match(actual, expected, required_columns):
    assert set(required_columns) <= set(actual)
    for name in actual.columns[1:]:
        if pd.api.types.is_numeric_dtype(expected[name]):
            assert_allclose(actual[name], expected[name], atol=5e-5, rtol=5e-5, err_msg=name)
        else:
            assert actual[name].fillna("").tolist() == expected[name].fillna("").tolist(), name


@pytest.mark.slow
@pytest.mark.parametrize("panel_size", [0, 12])
def test_r_reproduces_every_transform_and_outcome(r_runner, panel_size):
    rows, labels = generate_patients(90, 0)
    labels.loc[labels.index[::9], "ic50"] = np.nan
    centred = {"+lipids": {"correction": "centre"}}
    manifest = write_study("study", with_missing_values(rows), labels, ALL_OUTCOMES, **centred)
    model = export_linear_model(manifest, panel_size, 0.95)
    assert [component.scale.sign for component in model.outcome.outcomes[1:4]] == [0, 1, -1]
    write_edge_case_input()
    expected = run_score_command("input.csv", "model.onnx", "--force", "--horizon", "365")
    empty_undeclared_placeholder()
    actual = r_runner(COMPLETE_SCRIPT.replace('"input.csv")', '"input.csv", 365)'))
    outputs = ["prediction", "p_case", "risk", "risk_group", "median_survival", "survival_365"]
    assert_predictions_match(
        actual, expected, outputs + [f"predicted_{name}" for name in ALL_OUTCOMES["numeric"]]
    )
    assert ((actual["prediction"] == "case") & (actual["p_case"] < 0.5)).any()

    table = read_csv_table("formula.csv")
    whole_view_transforms = {"counts", "intensity", "log_ratio"} if not panel_size else set()
    assert (
        set(table["transform"].dropna())
        == {"none", "category", "log", "m_value"} | whole_view_transforms
    )
    assert "'+lipids:ids é0" in set(table["feature"])
    assert set(table["level"]) >= {"'+ve", "'=none", "(other)"}


@pytest.mark.slow
def test_r_reproduces_three_classes_whose_probabilities_reach_the_floor(r_runner):
    rows, _ = generate_patients(60, 0)
    stage = {"stage": pd.qcut(rows["clinical:age"], 3, ["I", "II", "III"])}
    calibration = {"temperature": 10.0, "intercept_0": 0.5, "intercept_1": 0.0, "intercept_2": -1.0}
    manifest = write_study("study", rows, pd.DataFrame(stage), {"column": "stage"})
    # The classes are tertiles of age on purpose: only a near-perfect predictor reaches the floor.
    manifest_keys = yaml.safe_load(manifest.read_text()) | {"accept": ["leak:clinical:age"]}
    manifest.write_text(yaml.safe_dump(manifest_keys, sort_keys=False))
    export_linear_model(manifest, **calibration)
    write_edge_case_input()
    expected = run_score_command("input.csv", "model.onnx", "--force")
    empty_undeclared_placeholder()
    assert_predictions_match(
        r_runner(COMPLETE_SCRIPT), expected, ["prediction", "p_I", "p_II", "p_III"]
    )
    assert not np.allclose(
        r_runner(COMPLETE_SCRIPT.replace("1e-12", "0"))["p_I"].dropna(),
        expected["p_I"].dropna(),
        atol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outcome", "panel_size", "output"),
    [
        ({"column": "status"}, 6, "p_case"),
        ({"numeric": ["purity"]}, 1, "predicted_purity"),
        ({"time": "days", "event": "died"}, 3, "risk"),
    ],
)
def test_the_short_script_reproduces_a_panel(r_runner, outcome, panel_size, output):
    rows, labels = generate_patients(60, 0)
    export_linear_model(write_study("study", rows.iloc[:, 3:], labels, outcome), panel_size)
    with_missing_values(generate_patients(40, 1)[0]).to_csv("input.csv")
    expected = run_score_command("input.csv", "model.onnx", "--force")
    actual = r_runner(
        SHORT_SCRIPT if "column" in outcome else f"{SHORT_SCRIPT}\npredictions <- sums"
    )
    is_scored = expected[output].notna()
    assert_allclose(
        actual[f"coefficient_{output}"][is_scored], expected[output][is_scored], atol=5e-5
    )
    assert_predictions_match(r_runner(COMPLETE_SCRIPT), expected, [output])


def test_exported_file_matches_model_formula_and_overwrites_only_a_formula(project):
    for _ in range(2):
        run_mocat("models", "export", "mocat-linear", "formula.csv")
    table = read_csv_table("formula.csv")
    model = Model(LINEAR_MODEL_URI)
    pd.testing.assert_frame_equal(table, model.formula().fillna(np.nan), check_dtype=False)
    terms = table[table["term"] == "feature"]
    rows = read_csv_table("cohort/input.csv")
    assert terms["feature"].tolist() == model.info.schema.columns
    z_scores = (rows[terms["feature"]].to_numpy() - terms["centre"].to_numpy()) / terms[
        "scale"
    ].to_numpy()
    odds = np.exp(
        table["coefficient_p_case"][0] + z_scores @ terms["coefficient_p_case"].to_numpy()
    )
    assert_allclose(
        odds / (1 + odds), run_score_command(model=LINEAR_MODEL_URI)["p_case"], atol=1e-5
    )
    assert "not an earlier export" in get_error_message(
        "models", "export", LINEAR_MODEL_URI, "cohort/labels.csv"
    )


def test_model_without_a_formula_is_rejected(project):
    for name in ("mocat", "mocat-mmn", "mocat-ensemble"):
        assert "-linear or -panel have one" in get_error_message(
            "models", "export", name, "formula.csv"
        )
    assert not Path("formula.csv").exists()
    info = Model(LINEAR_MODEL_URI).info
    knn_preprocessing = info.preprocessing | {"rna": info.preprocessing["rna"] | {"impute": "knn"}}
    with pytest.raises(MocatError, match=r"imputes rna .*`impute: median`"):
        build_formula_table(Path("unread.onnx"), replace(info, preprocessing=knn_preprocessing))


@pytest.mark.parametrize("name", ["formula.xlsx", "formula.txt", "formula.csv.gz", "FORMULA.JSON"])
def test_unsupported_table_extension_is_rejected(name):
    assert ".csv or .tsv" in get_error_message("models", "export", LINEAR_MODEL_URI, name)
    assert not Path(name).exists()
