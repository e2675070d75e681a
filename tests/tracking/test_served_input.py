"""The MLflow model, called directly or through the scoring server's handler, matches the CLI."""

import json
import sys

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from support.commands import REPOSITORY, read_csv_table, run_score_command

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.tracking import packaging
from mocat_mlops.tracking.packaging import save_model
from mocat_mlops.tracking.pyfunc_model import BundleModel

BUNDLE = REPOSITORY / "tests/fixtures/format1.onnx"


@pytest.fixture(scope="module", params=["listed", "too wide to list"])
def model(tmp_path_factory, request):
    directory = tmp_path_factory.mktemp("served") / "model"
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "listed":
            patch.setattr(packaging, "MAX_SIGNATURE_INPUTS", 1)
        save_model(directory, BUNDLE, Bundle(BUNDLE).info)
        has_input_schema = bool(mlflow.models.Model.load(directory).signature.inputs)
        assert has_input_schema == (request.param == "listed")
        patch.setattr(sys, "path", [*sys.path])
        return mlflow.pyfunc.load_model(str(directory), suppress_warnings=True)


@pytest.fixture
def patients():
    rows = read_csv_table(BUNDLE.with_suffix(".input.csv"))
    return rows.assign(sample=[f"{number:03}" for number in range(len(rows))])


def request_predictions(model, input_format, rows):
    if input_format == "python":
        return model.predict(rows)
    if input_format == "csv":
        body = rows.to_csv(index=False)
        content_type = "text/csv"
    else:
        split = {"columns": list(rows), "data": json.loads(rows.to_json(orient="values"))}
        records = [dict(zip(rows, row, strict=True)) for row in split["data"]]
        body = json.dumps(
            {f"dataframe_{input_format}": split if input_format == "split" else records}
        )
        content_type = "application/json"
    response = scoring_server.invocations(
        body, content_type, model, model.metadata.get_input_schema()
    )
    return pd.DataFrame(json.loads(response.response)["predictions"])


def assert_same_predictions(actual, expected):
    pd.testing.assert_frame_equal(
        actual.drop(columns="model"), expected.drop(columns="model"), atol=1e-5
    )


def rename_first_view(rows, rename_column):
    view = rows.columns[1].partition(":")[0]
    return rows.rename(
        columns=lambda name: rename_column(name) if name.startswith(f"{view}:") else name
    )


@pytest.mark.parametrize("input_format", ["python", "csv", "records", "split"])
def test_misnamed_view_is_matched_or_rejected(model, patients, input_format):
    expected = run_score_command(patients, str(BUNDLE))
    for rename_column in (str.upper, lambda name: name.replace(":", ".")):
        assert_same_predictions(
            request_predictions(model, input_format, rename_first_view(patients, rename_column)),
            expected,
        )
    with pytest.raises(MlflowException, match="meant for another model"):
        request_predictions(
            model, input_format, rename_first_view(patients, lambda name: f"{name}_x")
        )


@pytest.mark.parametrize("input_format", ["python", "csv", "split"])
@pytest.mark.parametrize("row_count", [2, 3])
def test_duplicate_column_is_rejected(model, patients, input_format, row_count):
    duplicated_rows = pd.concat([patients, patients.iloc[:, 1] + 1], axis=1)[:row_count]
    with pytest.raises(MlflowException):
        request_predictions(model, input_format, duplicated_rows)
    duplicated_rows.to_csv("twice.csv", index=False)
    with pytest.raises(MlflowException, match="two columns hold"):
        model.predict(pd.read_csv("twice.csv", dtype={"sample": str}))


def test_single_patient_is_accepted_in_every_input_format(model, patients):
    patients.iloc[0, 2] = None
    expected = run_score_command(patients[:1], str(BUNDLE))
    (row,) = json.loads(patients[:1].to_json(orient="records"))
    for input_format in ("python", "csv", "records", "split"):
        assert_same_predictions(request_predictions(model, input_format, patients[:1]), expected)
    for model_input in (row, [row]):
        assert_same_predictions(model.predict(model_input), expected)
    schema = model.metadata.get_input_schema()
    for body in ({"inputs": row}, {"instances": [row]}):
        response = scoring_server.invocations(json.dumps(body), "application/json", model, schema)
        actual = pd.DataFrame(json.loads(response.response)["predictions"])
        assert_same_predictions(actual, expected)
    for invalid_input in ("text", None, {"a": [1], "b": [1, 2]}):
        with pytest.raises(MlflowException):
            model.predict(invalid_input)


def test_csv_sample_ids_are_preserved_as_strings(model, patients):
    patients.loc[0, "sample"] = "NA"
    for name in ("sample", "patient_id"):
        predictions = request_predictions(model, "csv", patients.rename(columns={"sample": name}))
        assert predictions["sample"].tolist() == patients["sample"].tolist()
    assert request_predictions(model, "csv", patients.drop(columns="sample"))["sample"].tolist()[
        :2
    ] == ["0", "1"]


@pytest.mark.parametrize("step", [1, 0.5])
def test_unused_feature_is_not_treated_as_the_id_column(model, patients, step):
    rows = patients.drop(columns="sample")[:3].copy()
    rows.insert(0, "other:unused", [900 + step * row_index for row_index in range(3)])
    assert request_predictions(model, "csv", rows)["sample"].tolist() == ["0", "1", "2"]
    # As pandas writes an index with no name.
    assert (
        request_predictions(model, "csv", patients.rename(columns={"sample": ""}))["sample"][0]
        == "000"
    )


@pytest.mark.parametrize("input_format", ["python", "csv"])
def test_unexpected_mlflow_call_stack_is_rejected(model, patients, input_format, monkeypatch):
    predict = mlflow.pyfunc.PyFuncModel.predict
    invocations = scoring_server.invocations
    if input_format == "python":
        monkeypatch.setattr(type(model), "predict", lambda self, rows: predict(self, rows))
    else:
        monkeypatch.setattr(
            scoring_server, "invocations", lambda *arguments: invocations(*arguments)
        )
    with pytest.raises(MlflowException, match="MLflow is not as expected"):
        request_predictions(model, input_format, patients)


def test_direct_call_of_bundle_model_is_rejected(patients):
    with pytest.raises(MlflowException, match="not reached by"):
        BundleModel(BUNDLE).predict(patients)
