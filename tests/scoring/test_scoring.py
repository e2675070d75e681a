import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    find_runs,
    get_error_message,
    read_csv_table,
    run_mocat,
    run_score_command,
)

from mocat_mlops.bundle.session import CPU_PROVIDER, CUDA_PROVIDER, Bundle
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.tables import delimited as table
from mocat_mlops.errors import MocatError
from mocat_mlops.scoring.writers import encode_delimited
from mocat_mlops.tracking.resolve import find_bundle

pytestmark = pytest.mark.usefixtures("project")
for_each_model = pytest.mark.parametrize("model", MODEL_URIS)


def drop_view(rows, view):
    return rows.drop(columns=[name for name in rows if name.startswith(f"{view}:")])


@pytest.mark.parametrize(
    ("model", "kind"), list(zip(MODEL_URIS, ("mocat", "mmn", "ensemble"), strict=True))
)
def test_scoring_the_test_rows_reproduces_the_logged_metrics(rows, model, kind):
    predictions = run_score_command(model=model)
    assert list(predictions) == [
        "sample",
        "prediction",
        "confidence",
        "p_case",
        "p_control",
        "prediction_set",
        "warnings",
        "model",
    ]
    assert predictions["sample"].tolist() == rows["sample"].tolist()
    assert set(predictions["warnings"]) == {""}
    assert set(predictions["model"]) == {model.split("/")[1] + "/1"}
    true_labels = (
        read_csv_table("cohort/labels.csv")
        .set_index("sample")["label"][predictions["sample"]]
        .to_numpy()
    )
    logged_metrics = find_runs("model", kind)[0].data.metrics
    assert (predictions["prediction"] == true_labels).mean() == pytest.approx(
        logged_metrics["test_accuracy"]
    )
    true_class_probabilities = np.where(
        true_labels == "case", predictions["p_case"], predictions["p_control"]
    )
    assert -np.log(true_class_probabilities).mean() == pytest.approx(
        logged_metrics["test_log_loss"], abs=1e-4
    )


def test_columns_match_by_name(rows):
    shuffled = rows.sample(frac=1, axis=1, random_state=0).assign(note='a "free", text\nhere')
    unprefixed = shuffled.rename(columns=lambda name: name.rpartition(":")[2])
    for variant in (shuffled, unprefixed):
        pd.testing.assert_frame_equal(run_score_command(variant), run_score_command(rows))


def test_unprefixed_name_in_two_views_is_ambiguous():
    with pytest.raises(MocatError, match=r"Rename it 'a:TP53' or 'b:TP53'.* its directory"):
        Schema({"a": ["TP53"], "b": ["TP53"]}).match_columns({1: "TP53"}, "file")


def test_predictions_do_not_depend_on_the_chunk_size(monkeypatch):
    expected = run_score_command()
    monkeypatch.setattr(table, "CHUNK_BYTES", 5000)
    pd.testing.assert_frame_equal(run_score_command(), expected, atol=1e-5)


def test_cohort_directory_is_scored_with_or_without_labels():
    expected = run_score_command()
    for _ in ("with labels", "without"):
        predictions = run_score_command("cohort").set_index("sample")
        assert len(predictions) == 200
        pd.testing.assert_frame_equal(
            predictions.loc[expected["sample"]].reset_index(), expected, atol=1e-5
        )
        Path("cohort/labels.csv").unlink(missing_ok=True)


@for_each_model
def test_empty_cell_is_imputed_with_the_training_median(rows, model):
    training_rows = read_csv_table("cohort/rna.csv")[
        read_csv_table("cohort/labels.csv")["split"] == "train"
    ]
    markers = [f"rna_marker{index}" for index in range(6)]
    columns = [f"rna:{name}" for name in markers]
    filled = rows.copy()
    filled.loc[0, columns] = training_rows[markers].median().to_numpy()
    emptied = rows.copy()
    emptied.loc[0, columns] = np.nan
    predictions = run_score_command(emptied, model)
    assert predictions["warnings"][0].startswith("6 missing values imputed in rna; ")
    assert "of the model's weight is imputed (rna:rna_marker" in predictions["warnings"][0]
    assert predictions["warnings"][1:].tolist() == [""] * 59
    assert predictions["p_case"][0] == pytest.approx(
        run_score_command(filled, model)["p_case"][0], abs=1e-5
    )
    assert predictions["p_case"][0] != pytest.approx(
        run_score_command(rows, model)["p_case"][0], abs=1e-4
    )


@for_each_model
def test_missing_view_warns_and_empty_row_gets_no_prediction(rows, model):
    rows = drop_view(rows, "meth")
    rows.iloc[1, 1:] = np.nan
    predictions = run_score_command(rows, model)
    assert predictions["warnings"][:2].tolist() == [
        "view meth is missing",
        "no usable values, so no prediction",
    ]
    assert predictions.iloc[1, 1:5].isna().all()
    assert predictions.drop(1).iloc[:, 1:5].notna().all(axis=None)


def test_row_with_only_unused_features_gets_no_prediction(rows):
    sparse_uri = "registry:/mocat-linear/prod"
    info = Bundle(find_bundle(sparse_uri)[0]).info
    assert len(info.used) < len(info.schema.columns)
    rows.loc[0, [info.schema.columns[index] for index in info.used]] = np.nan
    predictions = run_score_command(rows, sparse_uri)["prediction"]
    assert predictions.isna().tolist() == [True] + [False] * 59


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda text: text.replace("rna:", "dna:").replace("meth:", "x:"),
            "no column is a feature",
        ),
        (
            lambda text: text.replace(",rna:rna_noise", ",rna:other"),
            "only 6 of this model's 120 'rna'",
        ),
        (
            lambda text: text.replace("rna:rna_noise7,", "rna_noise8,"),
            "two columns hold 'rna:rna_noise8'",
        ),
        (
            lambda text: text.rpartition(",")[0] + ",high\n",
            "'rna:rna_noise119' has the text 'high'",
        ),
        (lambda text: text + text.splitlines()[1], "duplicate sample id"),
        (lambda text: text[:-200], "cells, but the header has 241"),
    ],
)
def test_invalid_file_is_rejected_and_nothing_is_written(monkeypatch, corrupt, message):
    monkeypatch.setattr(table, "CHUNK_BYTES", 5000)
    Path("bad.csv").write_text(corrupt(Path("cohort/input.csv").read_text()))
    Path("out.csv").write_text("earlier results")
    assert message in get_error_message("score", "bad.csv")
    assert message in get_error_message("score", "bad.csv", "-o", "out.csv")
    assert Path("out.csv").read_text() == "earlier results"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("registry:/mocta/prod", "Did you mean 'mocat'"),
        ("registry:/mocat/production", "no alias 'production'"),
        ("registry:/mocat/7", "no version '7'"),
        ("registry:/mocat", "registry:/NAME/ALIAS"),
        ("absent.onnx", "does not exist"),
        ("cohort/rna.csv", "not a model bundle"),
    ],
)
def test_unknown_model_is_rejected(model, message):
    assert message in get_error_message("score", "--model", model, "cohort/input.csv")


def test_scoring_does_not_create_a_tracking_store(monkeypatch):
    monkeypatch.chdir("cohort")
    assert "no registered models here" in get_error_message("score", "input.csv")
    assert not Path("mlflow.db").exists()


def test_every_model_uri_form_gives_the_same_predictions():
    path, _ = find_bundle(MODEL_URIS[0])
    shutil.copy(path, "copy.onnx")
    for model in ("registry:/mocat/1", "models:/mocat@prod", "models:/mocat/1", "copy.onnx"):
        assert run_score_command(model=model)["p_case"].equals(run_score_command()["p_case"])


def test_newer_bundle_format_is_rejected():
    path, _ = find_bundle(MODEL_URIS[0])
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"mocat": json.dumps({"format": 3})})
    onnx.save(model, "newer.onnx")
    assert "format 3" in get_error_message("score", "--model", "newer.onnx", "cohort/input.csv")


def test_output_formats_agree_and_invalid_output_paths_are_rejected():
    expected = run_score_command()
    readers = {
        "csv": pd.read_csv,
        "tsv": pd.read_table,
        "json": pd.read_json,
        "parquet": pd.read_parquet,
    }
    for suffix, reader in readers.items():
        assert run_mocat("score", "cohort/input.csv", "-o", f"out.{suffix}").stdout == ""
        pd.testing.assert_frame_equal(reader(f"out.{suffix}").iloc[:, :5], expected.iloc[:, :5])
    assert "must end in" in get_error_message(
        "score", "cohort/input.csv", "-o", "out.xyz", status=2
    )
    assert "overwrite" in get_error_message("score", "cohort", "-o", "cohort/rna.csv", status=2)
    assert "overwrite" in get_error_message(
        "score", "cohort/input.csv", "-o", "cohort/input.csv", status=2
    )


def test_spreadsheet_formulas_are_escaped():
    lines = encode_delimited({"sample": ["=1+1", "@x", "-2+3", "-2", "+", "a=b"]}).decode().split()
    assert lines[1:] == ["'=1+1", "'@x", "'-2+3", "-2", "+", "a=b"]


@pytest.mark.skipif(
    CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="needs the CPU build"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_explicit_cuda_device_fails_instead_of_falling_back(monkeypatch):
    assert "CPU build" in get_error_message("score", "--device", "cuda", "cohort/input.csv")
    assert "on cpu (" in run_mocat("score", "cohort/input.csv").stderr
    # Listed but unusable, as with the GPU build and no driver.
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER]
    )
    assert "could not start CUDA" in get_error_message(
        "score", "--device", "cuda", "cohort/input.csv"
    )
    assert run_mocat("score", "cohort/input.csv").stdout.startswith("sample,")


def test_command_runs_exit_handlers_and_flushes_their_output():
    program = (
        "import atexit; atexit.register(print, 'handled');"
        " from mocat_mlops.cli.score import main; main()"
    )
    assert subprocess.check_output([sys.executable, "-c", program, "--version"]).endswith(
        b"handled\n"
    )


def test_command_reads_a_pipe_without_importing_training_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", BIN_DIRECTORY / "mocat-score", "/dev/stdin"],
        input=Path("cohort/input.csv").read_text(),
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "pandas", "sklearn", "scipy", "mlflow"}
    assert len(process.stdout.splitlines()) == 61
