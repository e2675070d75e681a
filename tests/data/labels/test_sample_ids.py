"""Sample ids, gene versions, totals and sample types are read correctly or rejected."""

import io
import logging
import re
import uuid
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.commands import get_error_message, run_mocat

from mocat_mlops.data.core.name_matching import find_missing_features
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.labelled_cohort import read_labelled_cohort
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.readers.mogonet import read_mogonet
from mocat_mlops.data.split import create_split_from_assignments
from mocat_mlops.data.tables import numeric_fast_path
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.errors import MocatError

SAMPLE_COUNT = 60
SAMPLES = [f"s{row:02}" for row in range(SAMPLE_COUNT)]
SCHEMA = Schema({"rna": ["a", "b"]})
# The patient index of each sample: 24 patients with one to five samples each.
PATIENT_INDICES = np.repeat(np.arange(24), [1, 2, 3, 4, 5, 1, 2, 2] * 3)
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def lab_directory(working_directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mocat_mlops"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "mocat_mlops")
    Path("lab").mkdir()


def build_frame(samples=SAMPLES, columns="ab"):
    numbers = np.arange(len(samples) * len(columns)).reshape(len(samples), -1) + 0.5
    return pd.DataFrame(numbers, pd.Index(samples, name="sample"), list(columns))


def write_labels(samples=SAMPLES, label=("x", "y"), **columns):
    columns = {"sample": samples, "label": np.resize(label, len(samples)), **columns}
    pd.DataFrame(columns).to_csv("lab/labels.csv", index=False)


def load_cohort(label_keys="", top_level_keys="", view_keys=""):
    """Write a manifest with the extra YAML keys in the arguments, and load the cohort."""
    text = (
        f"labels: {{file: labels.csv, {label_keys}}}\n"
        f"views: {{rna: {{file: rna.csv, {view_keys}}}}}\n"
    )
    Path("lab/cohort.yaml").write_text(text + top_level_keys, encoding="utf-8")
    return open_cohort("lab")


def read_for_scoring(source, schema=SCHEMA):
    return concatenate_blocks(
        read_rows(Path(source) if isinstance(source, str) else source, schema), source
    )


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Subject", PATIENT_INDICES),
        ("PatientID", [f"p{min(row, SAMPLE_COUNT - 2)}" for row in range(SAMPLE_COUNT)]),
        ("donor", np.resize(["ann", "bo", "cy"], SAMPLE_COUNT)),
        ("host_subject_id", PATIENT_INDICES + 7),
        ("who", [f"K-{patient}" for patient in PATIENT_INDICES]),
        ("record", PATIENT_INDICES * 37 + 100_000),
        ("Nr", PATIENT_INDICES + 1),
        ("pair", np.arange(SAMPLE_COUNT) // 2),
        ("key", [uuid.uuid5(uuid.NAMESPACE_OID, str(patient)) for patient in PATIENT_INDICES]),
    ],
)
def test_repeated_patients_stop_training_and_are_drafted_as_groups(name, cells):
    build_frame().to_csv("lab/rna.csv")
    write_labels(**{name: cells})
    assert f"`group: {name}`" in get_error_message("data", "check", "lab")
    with pytest.raises(MocatError, match="group: none"):
        read_labelled_cohort("lab", SCHEMA)
    assert f"group: {name}" in run_mocat("data", "init", "lab").stdout
    assert len(set(open_cohort("lab").groups)) == len(set(cells))
    assert len(set(load_cohort("group: none").groups)) == SAMPLE_COUNT


def test_repeated_patients_are_detected_when_transposed_or_grouped_otherwise():
    build_frame().to_csv("lab/rna.csv")
    write_labels(patient=PATIENT_INDICES, group=PATIENT_INDICES // 2)
    assert len(set(load_cohort().groups)) == 12
    write_labels(patient=PATIENT_INDICES, group=np.arange(SAMPLE_COUNT) % 7)
    with pytest.raises(MocatError, match="group: patient"):
        load_cohort()
    write_labels(patient=PATIENT_INDICES)
    pd.read_csv("lab/labels.csv", index_col=0).T.to_csv("lab/labels.csv")
    with pytest.raises(MocatError, match="group: patient"):
        load_cohort()


def test_unique_column_is_drafted_as_the_id_column():
    build_frame().to_csv("lab/rna.csv")
    labels = {"patient_id": PATIENT_INDICES, "sample_id": SAMPLES, "label": PATIENT_INDICES % 2}
    pd.DataFrame(labels).to_csv("lab/labels.csv", index=False)
    assert "id_column: sample_id\n  group: patient_id" in run_mocat("data", "init", "lab").stdout


def test_covariates_are_not_detected_as_patient_ids():
    build_frame().to_csv("lab/rna.csv")
    write_labels(
        patient=SAMPLES,
        donor=np.resize(["yes", "no"], SAMPLE_COUNT),
        patient_age=PATIENT_INDICES + 40,
        Alter=RNG.integers(40, 80, SAMPLE_COUNT),
        enrolled=RNG.integers(1995, 2020, SAMPLE_COUNT),
        seen=[f"2020-01-{patient + 1:02}" for patient in PATIENT_INDICES],
        taken=[f"{patient + 1}-Jan-2020" for patient in PATIENT_INDICES],
        drawn=np.arange(SAMPLE_COUNT) // 2 + 43_900,
        PT=RNG.integers(10, 16, SAMPLE_COUNT),
        bmi=PATIENT_INDICES + 0.5,
        site_id=[f"H{patient}" for patient in PATIENT_INDICES],
        batch=[f"B{row // 4}" for row in range(SAMPLE_COUNT)],
        pT=np.resize(["T1", "T2", "T3", "T4"], SAMPLE_COUNT),
        stage=np.resize(
            ["I", "IA", "IB", "II", "IIA", "IIB", "III", "IIIA", "IIIB", "IV"], SAMPLE_COUNT
        ),
        city=np.resize(
            ["Rome", "Oslo", "Bern", "Paris", "Riga", "Kyiv", "Lima", "Doha"], SAMPLE_COUNT
        ),
    )
    assert len(set(load_cohort().groups)) == SAMPLE_COUNT


def make_barcodes(codes, first_index=0):
    """Return a TCGA barcode of a new patient for each sample type in `codes`."""
    return [f"TCGA-AA-{first_index + row:04}-{code}A" for row, code in enumerate(codes)]


def test_barcodes_of_one_patient_form_a_group_that_cannot_be_split():
    samples = make_barcodes(["01"] * 4) + make_barcodes(["11"] * 2)
    build_frame(samples).to_csv("lab/rna.csv")
    write_labels(samples, group=["f", "", "f", "", "", ""])
    cohort = load_cohort()
    assert pd.factorize(cohort.groups)[0].tolist() == [0, 0, 1, 1, 0, 2]
    split_by_sample = dict.fromkeys(samples, "train") | {samples[5]: "test"}
    with pytest.raises(MocatError, match="0001-01A in train and TCGA-AA-0001-11A in test"):
        create_split_from_assignments(cohort, split_by_sample, "mine")


def write_tcga_cohort(rna, snp=("01",) * 6, keys=""):
    """Write a cohort from the barcodes `rna`, type codes `snp` and RNA view `keys`."""
    build_frame(rna).to_csv("lab/rna.csv")
    build_frame(make_barcodes(snp)).to_csv("lab/snp.csv")
    write_labels([sample[:12] for sample in make_barcodes(snp)])
    views = f"views: {{rna: {{file: rna.csv, {keys}}}, snp: snp.csv}}"
    Path("lab/cohort.yaml").write_text(f"labels: labels.csv\nid_length: 12\n{views}")


def test_normal_tissue_is_not_joined_to_a_tumour():
    write_tcga_cohort(
        make_barcodes(["11", "01", "01", "01", "01", "20"]) + make_barcodes(["11"], first_index=1)
    )
    expected = [np.nan, 2.5, 4.5, 6.5, 8.5, np.nan]
    np.testing.assert_array_equal(open_cohort("lab").values[:, 0], expected)
    assert "not of sample type tumour: 3" in "".join(open_cohort("lab").notes)
    np.testing.assert_array_equal(read_for_scoring("lab").values[:, 0], expected)
    Path("lab/cohort.yaml").unlink()
    assert "sample_type: tumour" in run_mocat("data", "init", "lab").stdout
    np.testing.assert_array_equal(open_cohort("lab").values[:, 0], expected)


@pytest.mark.parametrize(
    ("rna", "manifest_line", "expected_count"),
    [
        (make_barcodes(["11"] * 6), "sample_type: normal", 6),
        (make_barcodes(["11"] * 4 + ["01"] * 2), "sample_type: tumour", 2),
        (make_barcodes(["01"] * 6) + make_barcodes(["06"]), "sample_type: 01", 6),
    ],
)
def test_ambiguous_sample_types_are_rejected_with_a_valid_manifest_line(
    rna, manifest_line, expected_count
):
    write_tcga_cohort(rna)
    two_view_schema = Schema({"rna": ["a", "b"], "snp": ["a", "b"]})
    for read_input in (
        lambda: open_cohort("lab"),
        lambda: read_for_scoring("lab", two_view_schema),
    ):
        with pytest.raises(MocatError, match=manifest_line):
            read_input()
    write_tcga_cohort(rna, keys=manifest_line)
    assert open_cohort("lab").compute_view_mask()[:, 0].sum() == expected_count


def test_a_drafted_sample_map_does_not_mix_types():
    rna = make_barcodes(["11"] + ["01"] * 5)
    write_tcga_cohort(rna)
    Path("lab/cohort.yaml").unlink()
    pd.DataFrame({"primary": [barcode[:12] for barcode in rna], "colname": rna}).to_csv(
        "lab/sampleMap.csv"
    )
    assert "sample_map:" in run_mocat("data", "init", "lab").stdout
    assert open_cohort("lab").samples == [sample[:12] for sample in rna[1:]]


def test_germline_view_is_joined_to_tumour_samples():
    write_tcga_cohort(make_barcodes(["01"] * 6), snp=["10"] * 5 + ["11"])
    assert open_cohort("lab").compute_view_mask().all()


GENES = ["ENSG00000000003.14", "ENSMUST00000000001.4", "ENSG00000002586.2_PAR_Y", "NM_000546.6"]
UNVERSIONED_GENES = ["ENSG00000000003", "ENSMUST00000000001", "ENSG00000002586_PAR_Y", "NM_000546"]
NEWER_GENES = [
    "ENSG00000000003.15_2",
    "ENSMUST00000000001.5",
    "ENSG00000002586.3_PAR_Y",
    "NM_000546.7",
]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("model_features", "file_features"),
    [(GENES, UNVERSIONED_GENES), (UNVERSIONED_GENES, GENES), (GENES, NEWER_GENES)],
)
def test_gene_ids_match_across_versions(model_features, file_features, transposed, caplog):
    frame = build_frame(columns=["ENSG00000002586.3", *(f"rna:{name}" for name in file_features)])
    (frame.T if transposed else frame).to_csv("new.csv")
    matrix = read_for_scoring("new.csv", Schema({"rna": model_features}))
    np.testing.assert_array_equal(matrix.values, frame.iloc[:, 1:])
    assert "whatever the version: 4 features" in caplog.text
    assert find_missing_features(model_features, file_features[1:]) == model_features[:1]


def test_other_suffixes_are_kept_and_ambiguous_versions_are_rejected():
    names = ["hsa-let-7a-1", "RP11-34P13.7", "AC000061.1"]
    assert (
        find_missing_features(names, ["hsa.let.7a.2", "hsa.let.7a", "RP11-34P13.8", "AC000061"])
        == names
    )
    two_versions = ["ENSG00000000003.1", "ENSG00000000003.2"]
    assert Schema({"rna": two_versions}).match_columns(
        dict(enumerate(two_versions[::-1])), "file"
    ) == {
        1: 0,
        0: 1,
    }
    with pytest.raises(MocatError, match="ambiguous"):
        Schema({"rna": two_versions}).match_columns({0: UNVERSIONED_GENES[0]}, "file")
    with pytest.raises(MocatError, match="two columns hold"):
        Schema({"rna": UNVERSIONED_GENES[:1]}).match_columns(dict(enumerate(two_versions)), "file")


@pytest.mark.parametrize("transposed", [False, True])
def test_totals_are_neither_samples_nor_features(transposed):
    expected_features = ["a", "Total cholesterol", "MAX", "SUMO1", "b"]
    samples = ["Max", "SUM149", *SAMPLES[:4]]
    frame = build_frame(
        [*samples, "Mean", "SD", "Grand Total"], [*expected_features, "Total", "__total_records"]
    )
    (frame.T if transposed else frame).to_csv("lab/rna.csv")
    write_labels([*samples, "Total"], ["x", "y"] * 3 + ["6"])
    cohort = load_cohort()
    assert (cohort.samples, cohort.schema.views["rna"], cohort.outcome.classes) == (
        samples,
        expected_features,
        ["x", "y"],
    )
    assert load_cohort(view_keys="columns: [a, Total]").schema.views["rna"] == ["a", "Total"]
    rows = read_for_scoring("lab/rna.csv", Schema({"rna": ["a", "Total"]}))
    assert rows.samples == samples
    np.testing.assert_array_equal(rows.values, frame.loc[samples, ["a", "Total"]])


@pytest.mark.parametrize("name", ["sample", None])
def test_parquet_range_index_is_used_only_if_its_length_matches(name):
    table = pa.Table.from_pandas(
        build_frame(SAMPLES[:6]).set_axis(pd.RangeIndex(101, 107, name=name))
    )
    parquet.write_table(table, "new.parquet", row_group_size=4)
    assert read_for_scoring("new.parquet").samples == [
        str(sample_id) for sample_id in range(101, 107)
    ]
    parquet.write_table(table.take([1, 3, 5]), "new.parquet")
    with pytest.raises(MocatError, match=r"ids are lost.* 6 numbers.* 3 rows"):
        read_for_scoring("new.parquet")
    parquet.write_table(table.take([1, 3]).append_column("sample", [["u", "v"]]), "new.parquet")
    assert read_for_scoring("new.parquet").samples == ["u", "v"]


def test_parquet_parts_with_dask_index_float16_and_binary_ids_are_read():
    frame = build_frame().astype({"a": "float16"}).reset_index()
    frame["sample"] = frame["sample"].str.encode("ascii")
    frame.loc[0, "a"] = np.nan
    Path("lab/rna").mkdir()
    for part_index in range(12):
        rows = frame[5 * part_index : 5 * part_index + 5].set_axis(pd.Index([0, 1, 2, 3, 4]))
        rows.rename_axis("__null_dask_index__").to_parquet(f"lab/rna/part.{part_index}.parquet")
    write_labels()
    cohort = open_cohort("lab")
    assert cohort.schema.views == SCHEMA.views
    for loaded in (cohort, read_for_scoring("lab/rna"), read_for_scoring("lab")):
        assert loaded.samples == SAMPLES
        np.testing.assert_array_equal(loaded.values, frame[["a", "b"]])
    assert "file: rna" in run_mocat("data", "init", "lab").stdout
    frame.drop(columns="b").to_parquet("lab/rna/part.12.parquet")
    with pytest.raises(MocatError, match="different columns"):
        read_for_scoring("lab/rna")


def test_parquet_partition_key_is_read_as_a_column():
    build_frame(SAMPLES[:3]).reset_index().to_parquet("new", partition_cols=["sample"])
    matrix = read_for_scoring("new")
    assert (matrix.samples, matrix.values[:, 0].tolist()) == (SAMPLES[:3], [0.5, 2.5, 4.5])


@pytest.mark.parametrize(
    ("cached_value_xml", "expected"), [("<v>6</v>", 6), ("<v>0</v>", None), ("", None)]
)
def test_formula_is_read_as_its_cached_value(cached_value_xml, expected):
    workbook = openpyxl.Workbook()
    buffer = io.BytesIO()
    for row in (["sample", "a", "b"], ["s1", 1, 2], ["s2", 3, "=B3*2"]):
        workbook.active.append(row)
    workbook.save(buffer)
    with (
        zipfile.ZipFile(buffer) as source_archive,
        zipfile.ZipFile("new.xlsx", "w") as target_archive,
    ):
        for name in source_archive.namelist():
            target_archive.writestr(
                name, re.sub("<v ?/>|<v></v>", cached_value_xml, source_archive.read(name).decode())
            )
    if expected:
        assert read_for_scoring("new.xlsx").values[1, 1] == expected
    else:  # XlsxWriter stores 0 for every formula.
        with pytest.raises(MocatError, match="cell C3"):
            read_for_scoring("new.xlsx")


def test_one_table_is_scored_through_a_manifest_that_names_it_for_each_view():
    build_frame(["Zoë"], ["rna:a", "meth:a"]).to_csv("new.csv", encoding="cp1252")
    Path("new.yaml").write_text("encoding: windows-1252\nviews: {rna: new.csv, meth: new.csv}")
    matrix = read_for_scoring("new.yaml", Schema({"meth": ["a"], "rna": ["a"]}))
    assert (matrix.samples, matrix.values.tolist()) == (["Zoë"], [[1.5, 0.5]])


def test_formula_without_a_cached_value_is_rejected():
    workbook = openpyxl.Workbook()
    for row in (["sample", "a", "b"], ["s1", 1, 2], ["s2", 3, "=B3*2"]):
        workbook.active.append(row)
    workbook.save("new.xlsx")
    with pytest.raises(MocatError, match="cell C3 of sheet 'Sheet' is a formula"):
        read_for_scoring("new.xlsx")


@pytest.mark.parametrize("use_fast_path", [False, True])
@pytest.mark.parametrize("text", ['a,b\ns1,1,"5"5', 'a,b\n"s"1,1,TRUE', '"a","b"c\ns1,1,2'])
def test_text_after_a_closing_quote_is_rejected(text, use_fast_path, monkeypatch):
    monkeypatch.setattr(numeric_fast_path, "SMALL_CHUNK_BYTES", 0)
    monkeypatch.setattr(numeric_fast_path, "MIN_COLUMNS", 1 if use_fast_path else 500)
    Path("new.csv").write_text(f"sample,{text}\n")
    with pytest.raises(MocatError, match=r"the cell '\".\".' goes on"):
        read_for_scoring("new.csv")


def test_text_after_a_closing_quote_is_rejected_in_the_mogonet_layout():
    Path("lab/labels_tr.csv").write_text('"1"\n"5"5\n')
    with pytest.raises(MocatError, match='"5"5'):
        read_mogonet(Path("lab"))


@pytest.mark.parametrize("label", ["Unknown", "not reported", "?", "'--", "a|b"])
def test_ambiguous_label_is_rejected_with_valid_manifest_lines(label):
    build_frame().to_csv("lab/rna.csv")
    write_labels(label=["x", "None", label])
    with pytest.raises(MocatError) as error:
        load_cohort()
    assert label in str(error.value)
    suggested_lines = [
        fragment
        for fragment in str(error.value).split("`")
        if fragment.startswith(("missing", "class"))
    ]
    assert [len(load_cohort(line).outcome.classes) for line in suggested_lines] == (
        [3] if "|" in label else [2, 3]
    )


def test_whitespace_variants_are_one_class_or_category(caplog):
    spellings = ["Stage I", "Stage  I", "Stage\xa0I", "Stage II"]
    build_frame().assign(stage=np.resize(spellings, SAMPLE_COUNT)).to_csv("lab/rna.csv")
    write_labels(label=spellings)
    cohort = load_cohort(view_keys="categorical: stage")
    assert (
        cohort.outcome.classes
        == cohort.schema.get_coding("rna").levels["stage"]
        == ["Stage I", "Stage II"]
    )
    assert "'Stage  I' (15 samples) is read as 'Stage I'" in caplog.text
    legacy_schema = Schema({"rna": ["stage"]}, {"rna": Coding(levels={"stage": spellings})})
    frame = pd.DataFrame({"sample": SAMPLES[:4], "stage": spellings})
    assert read_for_scoring(
        InMemoryTable(frame, "rows"), legacy_schema
    ).values.ravel().tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_non_utf8_encoding_must_be_declared(encoding):
    samples = [f"Zoë{row}" for row in range(4)]
    build_frame(samples).to_csv("lab/rna.csv", encoding=encoding)
    write_labels(samples)
    with pytest.raises(MocatError, match=f"`encoding: {encoding}`"):
        load_cohort()
    assert load_cohort(view_keys=f"encoding: {encoding}").samples == samples
    assert load_cohort("encoding: utf-8", top_level_keys=f"encoding: {encoding}").samples == samples
    assert read_for_scoring("lab").samples == samples
    with pytest.raises(MocatError, match="not text in ascii"):
        load_cohort(view_keys="encoding: ascii")
    with pytest.raises(MocatError, match="line 3: encoding: expected"):
        load_cohort(top_level_keys="encoding: klingon")
    pd.read_csv("lab/labels.csv").to_csv("lab/labels.csv", index=False, encoding=encoding)
    run_mocat("data", "init", "lab", "--encoding", encoding, "-o", "drafted.yaml")
    assert open_cohort("drafted.yaml").samples == samples


@pytest.mark.parametrize("row_sum", [None, 1, 100])
def test_proportions_are_detected_by_their_row_sum(row_sum):
    frame = pd.DataFrame(
        np.random.default_rng(0).random((SAMPLE_COUNT, 400)), build_frame().index
    ).add_prefix("f")
    (frame.div(frame.sum(axis=1), axis=0) * row_sum if row_sum else frame).to_csv("lab/meth.csv")
    write_labels()
    run_mocat("data", "init", "lab")
    assert ("log_ratio" in run_mocat("data", "check", "lab").stdout) == (row_sum is not None)
