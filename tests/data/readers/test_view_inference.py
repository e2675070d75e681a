"""Row rules, sample columns, ids and transforms that are inferred from a view's file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mocat_mlops.data.core.assay_detection import omits_undetected_features
from mocat_mlops.data.core.ledger import Exclusion, reassign_filtered_samples
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.drafting.label_sheet import OutcomeColumns
from mocat_mlops.data.drafting.manifest_draft import draft_manifest
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers.stored_layout import apply_stored_layout, extract_stored_layout
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.errors import MocatError

SAMPLES = [f"S{index:02}" for index in range(12)]
MAF_COLUMNS = ["Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification"]
MAF_KEYS = {"sample_column": MAF_COLUMNS[1], "feature_column": ("Hugo_Symbol",), "presence": True}
STACKED_HEADER = [
    ["Panel", "A", "A", "B", "A", "B"],
    ["Assay", "IL6", "TNF", "EGF", "QC Warning", "QC Warning"],
    ["OlinkID", "OID1", "OID2", "OID3", "", ""],
]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rows(name, rows):
    path = Path(name)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def draft_spec(samples=SAMPLES):
    labels = [(sample, "ab"[index % 2]) for index, sample in enumerate(samples)]
    write_rows("labels.tsv", [("sample", "label"), *labels])
    Path("cohort.yaml").write_text(
        draft_manifest(Path(), OutcomeColumns("label"), Path(), None).text
    )
    (spec,) = read_manifest(Path("cohort.yaml")).views.values()
    return spec


def write_suffixed_columns(suffixes):
    columns = [sample + suffix for sample in SAMPLES for suffix in suffixes]
    values = np.random.default_rng(0).random((4, len(columns))).round(3)
    write_rows(
        "x.tsv", [["ID_REF", *columns], *([f"cg{index}", *row] for index, row in enumerate(values))]
    )


def test_two_measurements_are_not_chosen_between_by_a_substring():
    write_suffixed_columns(["_zscore", "_count"])
    with pytest.raises(MocatError, match="choose its `sample_columns`"):
        draft_spec()


def test_any_repeated_pattern_beside_bare_ids_is_an_annotation():
    write_suffixed_columns(["", "_count"])
    assert read_view(draft_spec()).rows.samples == SAMPLES
    assert "id_length" not in Path("cohort.yaml").read_text()


@pytest.mark.parametrize(("column", "status"), [("Sample_QC", "FAIL"), ("QC_Warning", "EXCLUDED")])
def test_failed_qc_is_dropped_unless_the_manifest_has_a_rule(column, status):
    rows = [
        (sample, assay, 1.5, status if sample == "S03" else "PASS")
        for sample in SAMPLES
        for assay in ("IL6", "TNF")
    ]
    path = write_rows("npx.tsv", [("SampleID", "Assay", "NPX", column), *rows])
    keys = {"sample_column": "SampleID", "feature_column": ("Assay",), "value_column": "NPX"}
    assert "S03" not in read_view(ViewSpec(file=path, **keys)).rows.samples
    assert column in draft_spec().drop_rows
    spec = ViewSpec(file=path, keep_rows={column: ("*",)}, **keys)
    assert read_view(spec).rows.samples == SAMPLES


def test_failed_qc_is_dropped_from_a_plain_wide_table():
    rows = [
        (sample, index / 7, index / 3, "Fail" if index == 3 else "Pass")
        for index, sample in enumerate(SAMPLES)
    ]
    write_rows("x.tsv", [("sample", "IL6", "TNF", "QC"), *rows])
    view = read_view(draft_spec())
    assert (view.features, len(view.rows.samples)) == (["IL6", "TNF"], 11)


@pytest.mark.parametrize(
    ("column", "valid", "invalid"),
    [("FILTER", "PASS", "panel_of_normals"), ("Mutation_Status", "Somatic", "Wildtype")],
)
def test_invalid_calls_are_dropped_in_training_and_scoring(column, valid, invalid):
    rows = [("TP53", "S00", "Missense_Mutation", valid), ("EGFR", "S00", "Splice_Site", invalid)]
    path = write_rows("m.maf", [[*MAF_COLUMNS, column], *rows])
    view = read_view(ViewSpec(file=path, **MAF_KEYS))
    assert view.features == ["TP53"]
    scoring_spec = apply_stored_layout(ViewSpec(file=path), view.coding.layout)
    assert column in {*scoring_spec.keep_rows, *scoring_spec.drop_rows}
    # A model of an earlier release was trained on every row.
    old_spec = apply_stored_layout(ViewSpec(file=path), MAF_KEYS)
    assert not old_spec.keep_rows
    assert not old_spec.drop_rows
    path = write_rows("no_status.maf", [MAF_COLUMNS, *(row[:3] for row in rows)])
    assert (
        len(read_view(apply_stored_layout(ViewSpec(file=path), view.coding.layout)).features) == 2
    )


@pytest.mark.parametrize("separator", [[], [[""] * 6]])
def test_stacked_header_is_read_without_its_footer_and_failed_sample(separator):
    rows = [
        [sample, 1.5, 2.5, 3.5, "Pass", "Fail" if sample == "S03" else "Pass"] for sample in SAMPLES
    ]
    footer = [["LOD", 1, 1, 1, "", ""], ["Assay warning", "Pass", "Pass", "Pass", "", ""]]
    plates = [*rows[:6], [""] * 6, *rows[6:]]
    write_rows("npx.tsv", [*STACKED_HEADER, *separator, *plates, [""] * 6, *footer])
    assert read_view(draft_spec()).rows.samples == [sample for sample in SAMPLES if sample != "S03"]


def test_layout_of_a_stacked_header_has_no_patient_ids():
    spec = ViewSpec(
        file=Path("npx.csv"), header_row="Assay", id_column="Assay", drop_rows={"Assay": ("P007",)}
    )
    assert "P007" not in str(extract_stored_layout(spec))


def test_truncated_geo_matrix_and_gct_columns_are_rejected():
    table = [["ID_REF", "S00", "S01"], ["a", 1, 2], ["b", 3, 4]]
    geo_path = write_rows("geo.txt", [["!series_matrix_table_begin"], *table])
    gct_rows = [[row[0], "text", *row[1:]] for row in table]
    gct_path = write_rows("x.gct", [["#1.2"], [2, 5], *gct_rows])
    for path in (geo_path, gct_path):
        with pytest.raises(MocatError, match="truncated"):
            read_view(ViewSpec(file=path, orientation="samples_in_columns"))


@pytest.mark.parametrize("prefix", ["", "k__Bacteria;", "k__Bacteria."])
def test_taxonomic_profiles_are_detected_with_any_separator(prefix):
    features = [f"{prefix}s__Species{index}" for index in range(3)]
    values = np.array([[40.5, 0, 20], [0, 55.5, 30]], np.float32)
    assert omits_undetected_features(features, {}, values)
    assert not omits_undetected_features(features, {}, (values > 0).astype(np.float32))


@pytest.mark.parametrize(("name", "expected"), [("gene_counts", "counts"), ("gene_tpm", "auto")])
def test_counts_are_drafted_from_the_file_name(name, expected):
    values = np.random.default_rng(0).lognormal(3, 2, (120, len(SAMPLES))).round(3)
    table = pd.DataFrame(values, [f"G{index}" for index in range(120)], SAMPLES)
    table.to_csv(f"{name}.csv", index_label="gene_id")
    assert draft_spec().preprocessing.transform == expected


@pytest.mark.parametrize(
    ("label_ids", "view_ids", "expected"),
    [
        (["P1", "P2", "070", "A-1"], ["P1", "p2", "70", "A_1"], ["P1", "P2", "070", "A-1"]),
        (["P1", "1-11"], ["P1", "11-1"], ["P1", "11-1"]),
        (["a1", "A1", "B1"], ["a1", "b1"], ["a1", "b1"]),
    ],
)
def test_ids_match_by_a_normalized_key(label_ids, view_ids, expected):
    ids = SampleIdMapper(Manifest(name="", views={}))
    ids.set_expected_ids(label_ids)
    rows = SampleMatrix(view_ids, np.zeros((len(view_ids), 1), np.float32))
    assert ids.map_view_ids(rows, "rna", ViewSpec(file=Path("rna.csv"))).samples == expected


def test_a_small_feature_counts_table_is_drafted_as_counts():
    header = ["Geneid", "Chr", "Start", "End", "Strand", "Length", *SAMPLES]
    rows = [[f"G{index}", "chr1", 1, 9, "+", 9, *range(index, index + 12)] for index in range(4)]
    write_rows("x.tsv", [header, *rows])
    assert draft_spec().preprocessing.transform == "counts"


def test_several_undefined_gene_panels_stop_the_read():
    rows = [("TP53", sample, "Missense_Mutation") for sample in SAMPLES]
    write_rows("data_mutations.txt", [MAF_COLUMNS, *rows])
    panels = [(sample, f"PANEL{index % 2}") for index, sample in enumerate(SAMPLES)]
    write_rows("data_panels.txt", [("SAMPLE_ID", "mutations"), *panels])
    meta_template = "genetic_alteration_type: {}\ndatatype: {}\ndata_filename: data_{}.txt\n"
    Path("meta_a.txt").write_text(meta_template.format("MUTATION_EXTENDED", "MAF", "mutations"))
    Path("meta_b.txt").write_text(meta_template.format("GENE_PANEL_MATRIX", "", "panels"))
    spec = draft_spec()
    with pytest.raises(MocatError, match="defines the panels"):
        read_view(spec)


def test_a_sample_lost_to_a_row_rule_is_counted_once():
    names = ("S00", "S01")
    exclusion = Exclusion("sample", "by `drop_rows` on 'QC'", names, "npx", cohort_ids=names)
    reassigned = reassign_filtered_samples([exclusion], {"S00"})
    assert [(reassignment.view, reassignment.names) for reassignment in reassigned] == [
        ("", ("S00",)),
        ("npx", ("S01",)),
    ]
