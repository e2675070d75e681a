"""MLflow's scoring server and UI, on a project directory that has been renamed."""

import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import (
    MODEL_URIS,
    QUICK_OPTIONS,
    get_mlflow_client,
    read_csv_table,
    run_mocat,
    run_score_command,
    start_mlflow_server,
    start_mlflow_ui,
)


@pytest.fixture
def renamed_project(trained, monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("moved") / "a new name"
    shutil.copytree(trained.directory, directory)  # MLflow does not serve `project`'s links.
    monkeypatch.chdir(directory)
    run_mocat("models", "tidy")


def post_invocation(url, body, content_type="application/json"):
    request = urllib.request.Request(
        f"{url}/invocations", body.encode(), {"Content-Type": content_type}
    )
    with urllib.request.urlopen(request) as response:
        return pd.DataFrame(json.load(response)["predictions"])


@pytest.mark.slow
def test_served_predictions_match_the_score_command(renamed_project):
    float_rows = read_csv_table("cohort/input.csv")[:8].assign(
        sample=[f"{index:03}" for index in range(8)]
    )
    float_rows.iloc[0, 3:9] = float_rows.iloc[1, 1:81] = np.nan
    integer_rows = (
        float_rows.set_index("sample").iloc[2:, 80:].round().astype(int).copy().reset_index()
    )
    unprefixed_rows = float_rows.rename(columns=lambda name: name.rpartition(":")[2])
    serve_arguments = (
        "models",
        "serve",
        "-m",
        "models:/mocat-ensemble@prod",
        "--env-manager",
        "local",
    )
    with start_mlflow_server(*serve_arguments) as url:
        for rows in (float_rows, integer_rows, unprefixed_rows):
            expected = run_score_command(rows, MODEL_URIS[2])
            for actual in (
                post_invocation(url, rows.to_csv(index=False), "text/csv"),
                post_invocation(url, f'{{"dataframe_records": {rows.to_json(orient="records")}}}'),
                post_invocation(
                    url, f'{{"dataframe_split": {rows.to_json(orient="split", index=False)}}}'
                ),
            ):
                pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
        params = '"params": {"coverage": 0.99, "explain": true}'
        actual = post_invocation(
            url, f'{{"dataframe_records": {float_rows.to_json(orient="records")}, {params}}}'
        )
        expected = run_score_command(float_rows, MODEL_URIS[2], "--coverage", "0.99", "--explain")
        pd.testing.assert_frame_equal(actual, expected, atol=2e-3)
        with pytest.raises(urllib.error.HTTPError, match="400") as error_info:
            post_invocation(url, (2 ** float_rows.set_index("sample")).to_csv(), "text/csv")
        assert b"unlike the training data" in error_info.value.read()


@pytest.mark.slow
def test_ui_serves_artifacts_and_training_works_after_a_rename(renamed_project):
    (card_path,) = sorted(Path("registry/runs").glob("*/artifacts/model_card.md"))[:1]
    run_id = card_path.parts[2]
    with start_mlflow_ui() as url:
        address = f"{url}/ajax-api/2.0/mlflow/artifacts/list?run_id={run_id}"
        assert b"model_card.md" in urllib.request.urlopen(address).read()
        address = f"{url}/get-artifact?run_id={run_id}&path=model_card.md"
        assert urllib.request.urlopen(address).read() == card_path.read_bytes()
    run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS)
    assert (
        get_mlflow_client().get_run(run_id).info.artifact_uri == card_path.parent.resolve().as_uri()
    )
