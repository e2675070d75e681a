"""Format-specific view reading. tests/scoring/test_input_formats.py has the common cases."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import table_writers

from mocat_mlops import limits
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers import long as long_tables
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.data.tables import anndata, delimited
from mocat_mlops.errors import InputMismatchError, MocatError

nan = np.nan
LONG_KEYS = "sample_column: id, feature_column: gene, value_column: x"
MAF_KEYS = "sample_column: id, feature_column: gene, presence: true, keep_rows: {kind: Missense*}"
FEATURE_MAP_PREFIX = "feature_map: {file: map.csv, from_column: old, to_column: new"


def write_and_read_view(text, keys, file="v.csv", samples=None):
    """Write `text`, with spaces as line breaks, and read it with the manifest `keys`."""
    if text:
        Path(file).write_text(text.replace(" ", "\n") + "\n")
    Path("m.yaml").write_text(f"views:\n  v: {{file: '{file}',\n    {keys}}}")
    return read_view(read_manifest(Path("m.yaml")).views["v"], samples)


def to_nested_dict(view):
    """Return the values of `view` by sample and feature, with None for NaN."""
    frame = pd.DataFrame(view.rows.values, view.rows.samples, view.features)
    return frame.astype(object).where(frame.notna(), None).to_dict("index")


def read_for_scoring(view, source, text=""):
    """Return the values of `source`, read with the coding of `view` as a bundle stores it."""
    if text:
        Path(source).write_text(text.replace(" ", "\n") + "\n")
    stored_coding = Coding(**json.loads(json.dumps(asdict(view.coding))))
    schema = Schema({"v": view.features}, {"v": stored_coding})
    rows = concatenate_blocks(read_rows(Path(source), schema), source)
    return to_nested_dict(view._replace(rows=rows))


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_a_repeated_pair_is_rejected_unless_merged(monkeypatch, chunk_bytes):
    monkeypatch.setattr(long_tables, "CHUNK_BYTES", chunk_bytes)
    filler_rows = " ".join(f"c,f{index},1" for index in range(150))
    text = f"id,gene,x a,g,1 a,h,NA b,g,5 {filler_rows} a,g,3 a,g, a,h,"
    with pytest.raises(MocatError, match=r"sample 'a' and 'g'.*`repeated_features: mean`"):
        write_and_read_view(text, LONG_KEYS)
    for merge_method, expected in (("mean", 2), ("sum", 4)):
        values_by_sample = to_nested_dict(
            write_and_read_view(
                text, f"{LONG_KEYS}, repeated_features: {merge_method}, columns: [g, h]"
            )
        )
        assert (values_by_sample["a"], values_by_sample["b"]) == (
            {"g": expected, "h": None},
            {"g": 5, "h": None},
        )
    assert to_nested_dict(write_and_read_view(text, LONG_KEYS, samples={"b"}))["b"]["g"] == 5


@pytest.mark.parametrize("sort_column", ["id", "assay", "value"])
def test_long_table_is_read_in_many_chunks_and_any_order(monkeypatch, sort_column):
    monkeypatch.setattr(long_tables, "CHUNK_BYTES", 500)
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 999, (40, 30))).add_prefix("g")
    frame = frame.rename(index="s{}".format)
    table_writers.melt_frame(frame).sort_values(sort_column, kind="stable").to_csv("v.csv")
    view = write_and_read_view("", "sample_column: id, feature_column: assay, value_column: value")
    assert to_nested_dict(view) == frame.to_dict("index")


def test_partly_sorted_long_table_with_missing_rows_is_read(monkeypatch):
    monkeypatch.setattr(long_tables, "CHUNK_BYTES", 500)
    frame = pd.DataFrame(np.arange(1200.0).reshape(60, 20)).add_prefix("g")
    long_table = table_writers.melt_frame(frame.rename(index="s{:02}".format)).sort_values("value")
    long_table = pd.concat([long_table[:900], long_table[900:][::-1]]).drop(
        long_table.index[[500, 703]]
    )
    long_table.to_csv("v.csv")
    view = write_and_read_view("", "sample_column: id, feature_column: assay, value_column: value")
    expected = long_table.pivot(index="id", columns="assay", values="value")
    expected = expected.loc[view.rows.samples, view.features]
    np.testing.assert_array_equal(view.rows.values, expected)


@pytest.mark.parametrize("keys", ["", "sample_columns: 'I {sample}'"])
def test_equal_numbers_do_not_suggest_a_long_table(keys):
    Path("v.csv").write_text("id,I a,I b\ng,0,1\nh,0,inf\n")
    with pytest.raises(MocatError, match="inf") as error_info:
        write_and_read_view("", keys)
    assert "value_column" not in str(error_info.value)


def test_sequenced_samples_without_mutations_are_zero(caplog):
    Path("cases.txt").write_text("stable_id: x_sequenced\ncase_list_ids: a\td\n")
    text = "#version,2.4, gene,kind,id T,Missense_Mutation,a T,missense,a K,Silent,b K,Missense,c"
    expected = {"a": {"K": 0, "T": 1}, "b": {"K": 0, "T": 0}, "c": {"K": 1, "T": 0}}
    view = write_and_read_view(text, MAF_KEYS)
    assert to_nested_dict(view) == expected
    assert to_nested_dict(
        write_and_read_view(text, f"{MAF_KEYS}, sequenced: cases.txt")
    ) == expected | {"d": expected["b"]}
    # A sample has the same values alone as in a batch, for any set of genes in its file.
    for row, sample in (("T,Missense,a", "a"), ("K,Silent,b", "b"), ("Z,Missense,b", "b")):
        assert read_for_scoring(view, "n.maf", f"gene,kind,id {row}") == {sample: expected[sample]}
    assert "so all would be 0" in caplog.text
    write_and_read_view(text, "sample_column: id, feature_column: gene, presence: true")
    assert read_for_scoring(view, "m.yaml") == expected
    many_gene_view = write_and_read_view(
        "gene,kind,id " + " ".join(f"G{index},Missense,a" for index in range(500)), MAF_KEYS
    )
    with pytest.raises(InputMismatchError, match="`feature_map`"):
        read_for_scoring(
            many_gene_view,
            "n.maf",
            "gene,kind,id " + " ".join(f"{index},Missense,a" for index in range(500)),
        )
    with pytest.raises(MocatError, match="leave none of its rows"):
        read_for_scoring(many_gene_view, "n.maf", "gene,kind,id" + " G1,stop_gained,a" * 100)


def test_stored_row_filter_has_no_patient_ids():
    view = write_and_read_view(
        "id,gene,x,donor,qc a,g,1,P1,ok b,g,2,P2,ok",
        f"{LONG_KEYS}, drop_rows: {{id: b, donor: P2, qc: bad}}",
    )
    assert view.coding.layout["drop_rows"] == {"qc": ["bad"]}
    assert view.rows.samples == ["a"]


@pytest.mark.parametrize("token", ["<LOD", "<lloq", "ND", "BDL", "<0.5"])
def test_not_detected_token_is_zero_unless_values_are_negative(token):
    for text, keys in (("id,gene,x a,g,{} b,g,{}", LONG_KEYS), ("sample,g a,{} b,{}", "")):
        assert to_nested_dict(write_and_read_view(text.format(token, 2), keys))["a"] == {"g": 0}
        with pytest.raises(MocatError, match="`not_detected: missing`"):
            write_and_read_view(text.format(token, -2), keys)
        for key, value in (("not_detected: -9", -9), (f"missing: '{token}'", None)):
            view = write_and_read_view(text.format(token, -2), f"{key}, {keys}")
            assert to_nested_dict(view)["a"] == {"g": value}
            assert read_for_scoring(view, "n.csv", f"sample,g n,{token}") == {"n": {"g": value}}


@pytest.mark.parametrize("end_values", [("<LOD", -2), (-2, "<LOD")])
def test_not_detected_token_is_rejected_with_negative_values_in_another_chunk(
    monkeypatch, end_values
):
    monkeypatch.setattr(long_tables, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 10_000)
    values = [end_values[0], *range(20_000), end_values[1]]
    with pytest.raises(MocatError, match="`not_detected: missing`"):
        write_and_read_view(
            "sample,g " + " ".join(f"s{index},{value}" for index, value in enumerate(values)), ""
        )
    with pytest.raises(MocatError, match="`not_detected: missing`"):
        write_and_read_view(
            "id,gene,x " + " ".join(f"a,g{index},{value}" for index, value in enumerate(values)),
            LONG_KEYS,
        )
    for sample, value in zip("ab", end_values, strict=True):
        Path(f"{sample}.tsv").write_text(f"gene\tx\ng\t{value}\nh\t1\n")
    with pytest.raises(MocatError, match="`not_detected: missing`"):
        write_and_read_view("", "value_column: x", "{sample}.tsv")


def test_not_detected_token_is_rejected_in_outcomes_and_covariates():
    Path("t.csv").write_text("sample,label,age\na,x,<40\nb,y,50\n")
    for keys in (
        "t.csv\nviews: {clinical: {file: t.csv, columns: age}}",
        "{file: t.csv, numeric: age}\nviews: {v: t.csv}",
    ):
        Path("m.yaml").write_text(f"labels: {keys}")
        with pytest.raises(MocatError, match="the text '<40'"):
            open_cohort("m.yaml")


def test_feature_map_renames_merges_and_drops_features():
    Path("map.csv").write_text("old,new\nENST00000000001.2,A\nt2,A\nt3,NA\nt4,B\nsex,gender\n")
    text = "sample,ENST00000000001.7|x,t2,t3,t4,t5 a,1,3,9,4,5 b,,6,9,,5"
    view = write_and_read_view(text, f"{FEATURE_MAP_PREFIX}}}")
    assert to_nested_dict(view) == {
        "a": {"A": 2, "B": 4, "t5": 5},
        "b": {"A": 6, "B": None, "t5": 5},
    }
    assert read_for_scoring(view, "m.yaml") == to_nested_dict(view)
    assert to_nested_dict(
        write_and_read_view(text, f"{FEATURE_MAP_PREFIX}, merge: sum, unlisted: drop}}")
    )["a"] == {"A": 4, "B": 4}
    Path("v.csv").write_text("gene,n\nt2,1\nt4,2\n")
    Path("m.yaml").write_text(f"views: {{v: {{file: v.csv, {FEATURE_MAP_PREFIX}}}}}}}")
    assert read_for_scoring(view, "m.yaml") == {"n": {"A": 1, "B": 2, "t5": None}}
    view = write_and_read_view("sample,sex a,F b,M", f"{FEATURE_MAP_PREFIX}}}, categorical: sex")
    assert read_for_scoring(view, "v.csv", "sample,gender n,M") == {"n": {"gender": 1}}
    Path("v.csv").write_text("sample,sex\nn,M\n")
    assert read_for_scoring(view, "m.yaml") == {"n": {"gender": 1}}


def test_merged_mean_includes_implicit_zeros():
    Path("map.csv").write_text("old,new\nt1,A\nt2,A\n")
    for other_row in ("", " b,t2,1"):
        view = write_and_read_view(
            f"id,gene,x a,t1,4{other_row}", f"{LONG_KEYS}, absent: zero, {FEATURE_MAP_PREFIX}}}"
        )
        assert to_nested_dict(view)["a"] == {"A": 2}


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("id,gene,x a,g,1 a,h,2", "", "`sample_column`, `feature_column`"),
        ("Hugo_Symbol,Variant_Classification,Tumor_Sample_Barcode g,Silent,a", "", "be a MAF"),
        ("id,gene,x a,g,high", LONG_KEYS, "sample 'a' and 'g' is 'high'"),
        ("id,gene,x a,g,inf", LONG_KEYS, "is 'inf'"),
        ("id,gene,x ,g,1", LONG_KEYS, "no sample id"),
        ("id,gene,x a,,1", LONG_KEYS, "no feature.*drop_rows"),
        ("id,gene,y a,g,1", LONG_KEYS, "no column 'x'"),
        ("id,gene,x", LONG_KEYS, "no rows"),
        ("id,gene,x a,label,1", LONG_KEYS, "leak the label"),
        ("id,gene,x a,g,1 b,g,2", "feature_column: gene, value_column: x", "`sample_column`"),
        ("g,1 h,2", "value_column: 2", "`header: false`"),
        ("g,x h,2", "value_column: 3", "no column 3"),
        ("g,x h,2", "sample_columns: 'LFQ {sample}'", "fits none"),
        ("g,x h,2", "layer: counts", "`layer` is for AnnData"),
        ("g,x h,2", "sample_columns: LFQ", "line 3: views.v.sample_columns: expected a pattern"),
        ("g,x h,2", "sample_column: g", "line 3: views.v.sample_column: .*`value_column`"),
        ("g,x h,2", f"{LONG_KEYS}, sequenced: s", "line 3: views.v.sequenced: it needs"),
        ("g,x h,2", "presence: maybe", "views.v.presence: expected true or false"),
        (
            "g,x h,2",
            f"{FEATURE_MAP_PREFIX}, merg: sum}}",
            "line 3: views.v.feature_map.merg: .*mean 'merge'",
        ),
        (
            "g,x h,2",
            f"{FEATURE_MAP_PREFIX}, merge: max}}",
            "line 3: views.v.feature_map.merge: 'max' is not",
        ),
        ("g,x h,2", "feature_map: {file: map.csv}", "line 3: views.v.feature_map: .*`from_column`"),
        (
            "g,x h,2",
            f"{FEATURE_MAP_PREFIX}er}}",
            "line 3: views.v.feature_map: map.csv: .*no column 'newer'",
        ),
        (
            "g,x h,2",
            f"{FEATURE_MAP_PREFIX}}}",
            "line 3: views.v.feature_map: .*Correct `from_column`",
        ),
    ],
)
def test_messages_name_the_cause_and_the_key(text, keys, message):
    Path("map.csv").write_text("old,new\nt1,A\n")
    with pytest.raises(MocatError, match=message):
        write_and_read_view(text, keys)


def test_truncated_row_is_not_padded():
    keys = "sample_columns: 'I {sample}'"
    Path("v.txt").write_text("id\tI a\tI b\tflag\ng\t1\t2\t+\nh\t1\t2\nk\t1\t23")
    with pytest.raises(MocatError, match="has 3 cells"):
        write_and_read_view("", keys, "v.txt")


def test_two_files_for_one_sample_are_rejected():
    for run in "ab":
        Path(run).mkdir()
        Path(run, "s1.tsv").write_text("gene\tx\ng\t1\n")
    with pytest.raises(MocatError, match="both sample 's1'"):
        write_and_read_view("", "value_column: x", "*/{sample}.tsv")


@pytest.mark.parametrize(
    "write_view",
    [
        table_writers.write_long_csv,
        table_writers.write_long_parquet,
        table_writers.write_sample_files,
        table_writers.write_maxquant,
        table_writers.write_h5ad,
    ],
)
@pytest.mark.parametrize("limit", ["MAX_SAMPLES", "MAX_FEATURES", "MAX_VALUES"])
def test_size_limits_are_enforced_in_each_format(monkeypatch, write_view, limit):
    frame = pd.DataFrame(np.ones((30, 30))).add_prefix("g").rename(index="s{}".format)
    Path("m.yaml").write_text(json.dumps({"views": {"v": write_view(frame, "v", 0)}}))
    monkeypatch.setattr(limits, limit, 29 if limit != "MAX_VALUES" else 899)
    with pytest.raises(MocatError, match="than the limit"):
        read_view(read_manifest(Path("m.yaml")).views["v"])


def test_a_small_file_cannot_declare_a_huge_matrix():
    import h5py

    with h5py.File("v.h5ad", "w") as file:
        file.create_dataset("layers/counts", (10**5, 10**5), "f4", chunks=True)
    with pytest.raises(MocatError, match="more values in /layers/counts than the limit"):
        write_and_read_view("", "", "v.h5ad")
    with pytest.raises(MocatError, match="as AnnData or MuData"):
        write_and_read_view("text", "", "v.h5ad")


def test_a_sparse_matrix_is_screened_before_it_is_dense(monkeypatch):
    monkeypatch.setattr(anndata, "MAX_DENSE_VALUE_COUNT", 0)
    frame = pd.DataFrame(np.eye(40, 400, 5), [f"s{index}" for index in range(40)]).add_prefix("g")
    frame.iloc[::2, 300:303] = 7
    table_writers.save_hdf5(table_writers.build_anndata(frame, sparse=True), "v.h5ad")
    monkeypatch.setattr(limits, "check_shape", lambda _, *shape: checked_shapes.append(shape))
    checked_shapes = []
    view = write_and_read_view(
        "", "layer: counts, max_features: 12", "v.h5ad", set(frame.index[:30])
    )
    assert checked_shapes == [(30, 12)]
    assert {"g300", "g301", "g302"} < set(view.features)
    assert read_for_scoring(view, "v.h5ad") == frame[view.features].to_dict("index")


def test_outcomes_and_covariates_are_read_from_obs():
    frame = pd.DataFrame(np.arange(18.0).reshape(6, 3), list("abcdef"), ["g", "h", "g"])
    obs = pd.DataFrame({"y": list("xxxyyy"), "age": range(6), "sample": "s"}, frame.index)
    with pytest.warns(UserWarning, match="not unique"):
        table_writers.save_hdf5(table_writers.build_anndata(frame, obs), "v.h5ad")
    views = "v: {file: v.h5ad, layer: counts, repeated_features: sum}"
    views += ", clinical: {file: v.h5ad, metadata: true, columns: age}"
    Path("m.yaml").write_text(f"labels: {{file: v.h5ad, column: y}}\nviews: {{{views}}}")
    cohort = open_cohort("m.yaml")
    assert (cohort.labels.tolist(), cohort.values[1].tolist()) == (list("xxxyyy"), [1, 8, 4])
    np.testing.assert_array_equal(
        next(read_rows(Path("v.h5ad"), cohort.schema)).values, cohort.values
    )


@pytest.mark.slow
def test_scoring_a_transposed_csv_with_categories_imports_no_pandas():
    Path("v.csv").write_text("feature,a,b\nv:age,61.5,NA\nv:sex,F,M\n")
    code = (
        "import sys, pathlib, mocat_mlops.data.loaders.model_input as rows\n"
        "import mocat_mlops.data.core.schema as s\n"
        "schema = s.Schema({'v': ['age', 'sex']}, {'v': s.Coding({'sex': ['F', 'M']})})\n"
        "assert next(rows.read_rows(pathlib.Path('v.csv'), schema)).values[0, 0] == 61.5\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_scoring_a_long_csv_imports_no_pandas_pydantic_or_scipy():
    write_and_read_view("id,gene,x a,g,1 b,g,", f"{LONG_KEYS}, drop_rows: {{id: c}}")
    code = (
        "import sys, pathlib, mocat_mlops.data.loaders.model_input as rows\n"
        "import mocat_mlops.data.core.schema as s\n"
        "keys = dict(sample_column='id', feature_column=['gene'], value_column='x')\n"
        "keys['drop_rows'] = {'id': ['b']}\n"
        "schema = s.Schema({'v': ['g']}, {'v': s.Coding(layout=keys)})\n"
        "assert next(rows.read_rows(pathlib.Path('v.csv'), schema)).samples == ['a']\n"
        "assert not {'pandas', 'pydantic', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
