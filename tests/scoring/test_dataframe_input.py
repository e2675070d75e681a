from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from support.commands import REPOSITORY, read_csv_table

from mocat_mlops import MocatError, Model, adapt, train
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.tables import dataframe
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.data.tables.number_format import NumberFormat

BUNDLE = REPOSITORY / "tests/fixtures/format1.onnx"


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64", "double[pyarrow]", "Int64"])
def test_small_and_large_dataframes_are_read_identically(dtype, monkeypatch):
    monkeypatch.setattr(dataframe, "MAX_BLOCKWISE_CELLS", 10)
    schema = Schema({"v": ["a", "b", "c"]})
    frame = pd.DataFrame({"v:c": [True, False] * 4, "v:a": [None, *range(7)], "v:b": 2**24 + 1})
    frame = frame.astype({"v:a": dtype})
    for variant in (frame, frame.assign(sample=list("stuvwxyz")), frame.drop(columns="v:c")):
        (all_rows,) = read_rows(InMemoryTable(variant, "rows"), schema)
        (first_rows,) = read_rows(InMemoryTable(variant[:2], "rows"), schema)
        assert first_rows.samples == all_rows.samples[:2]
        np.testing.assert_array_equal(first_rows.values, all_rows.values[:2])
        np.testing.assert_array_equal(first_rows.values[:, 0], [np.nan, 0])


@pytest.mark.parametrize("is_consolidated", [False, True])
def test_block_reader_agrees_with_pandas(is_consolidated):
    rng = np.random.default_rng(0)
    dtypes = ["float64", "float32", "int8", "bool", "Float64", "Sparse[float64]", "str"] * 5
    columns = [pd.Series(rng.integers(0, 99, 6)).astype(dtype) for dtype in dtypes]
    frame = pd.concat(columns, axis=1).iloc[1::2, ::-1]
    if is_consolidated:
        frame = frame.copy()
    indices = rng.permutation(np.flatnonzero(frame.dtypes != "str"))[:20]
    grid = dataframe.DataFrameGrid(frame, "rows", NumberFormat())
    values = grid.read_numeric_columns((indices + 1).tolist())
    np.testing.assert_array_equal(values, frame.iloc[:, indices].to_numpy(np.float32))
    assert values.flags.c_contiguous


def test_memory_mapped_dataframe_is_read():
    """joblib passes a large DataFrame to its worker processes in this form."""
    frame = pd.DataFrame(np.arange(6.0).reshape(2, 3))
    joblib.dump(frame, "frame.joblib")
    grid = dataframe.DataFrameGrid(joblib.load("frame.joblib", "r"), "rows", NumberFormat())
    np.testing.assert_array_equal(grid.read_numeric_columns([1, 2, 3]), frame)


@pytest.fixture
def patients():
    return read_csv_table(BUNDLE.with_suffix(".input.csv")).set_index("sample")[:2]


def test_empty_numeric_output_column_is_nan(patients):
    model = Model(BUNDLE)
    view = next(iter(model.info.views))
    without_view = patients.drop(columns=patients.filter(regex=f"^{view}:").columns)
    assert np.isnan(model.predict(without_view, explain=True)[f"contribution_{view}"]).all()
    assert np.isnan(model.predict(patients.astype(float) * np.nan)["confidence"]).all()


def test_anndata_file_is_accepted_as_str_or_path(patients):
    anndata = pytest.importorskip("anndata")
    model = Model(BUNDLE)
    view = next(iter(model.info.views))
    view_frame = patients.filter(regex=f"^{view}:").astype(float)
    unprefixed_frame = view_frame.rename(columns=lambda name: name.partition(":")[2])
    anndata.AnnData(unprefixed_frame).write_h5ad("new.h5ad")
    for path in ("new.h5ad", Path("new.h5ad")):
        pd.testing.assert_frame_equal(model.predict(path), model.predict(view_frame))


def test_layer_argument_is_rejected_for_a_file_path():
    for api_function in (Model(BUNDLE).predict, train, partial(adapt, BUNDLE, name="new")):
        with pytest.raises(MocatError, match="`layer` is for AnnData or MuData in memory"):
            api_function("new.h5ad", layer="counts")
