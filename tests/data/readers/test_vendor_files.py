"""Drafting, reading and scoring the files of sequencing and proteomics programs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mocat_mlops.data.core.ledger import collect_exclusions
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.drafting.label_sheet import OutcomeColumns
from mocat_mlops.data.drafting.manifest_draft import draft_manifest
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers.genotypes.plink import build_plink_variant
from mocat_mlops.data.readers.genotypes.reader import read_genotypes
from mocat_mlops.data.readers.genotypes.variants import Variant
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.data.tables import delimited
from mocat_mlops.errors import MocatError

SAMPLE_COUNT = 12
SAMPLES = [f"S{index:02}" for index in range(SAMPLE_COUNT)]
PATIENTS = [f"TCGA-ZZ-{1000 + index}" for index in range(SAMPLE_COUNT)]
GENES = ["BRAF", "EGFR", "KRAS", "TP53"]
VALUES = np.random.default_rng(0).integers(10, 999, (SAMPLE_COUNT, len(GENES))).astype(float)
MAF_HEADER = ["Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification"]


def write_rows(path, rows, delimiter="\t"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))


def write_matrix(path, columns, **annotations):
    table = pd.DataFrame({"Geneid": GENES, **annotations})
    table.join(pd.DataFrame(VALUES.T, columns=columns)).to_csv(path, sep="\t", index=False)


def draft_and_read(samples=SAMPLES):
    """Return the views of the drafted manifest by name, under the labels' ids."""
    labels = [(sample, "ab"[index % 2]) for index, sample in enumerate(samples)]
    write_rows("labels.csv", [("sample", "label"), *labels], ",")
    Path("cohort.yaml").write_text(
        draft_manifest(Path(), OutcomeColumns("label"), Path(), None).text
    )
    manifest = read_manifest(Path("cohort.yaml"))
    ids = SampleIdMapper(manifest)
    ids.set_expected_ids(samples)
    views = {}
    for name, spec in manifest.views.items():
        view = read_view(spec, ids)
        views[name] = view._replace(rows=ids.map_view_ids(view.rows, name, spec))
    return views


def read_only_view(samples=SAMPLES):
    (view,) = draft_and_read(samples).values()
    return view


def read_for_scoring(view, path):
    (rows,) = read_rows(Path(path), Schema({"assay": view.features}, {"assay": view.coding}))
    return rows


def assert_rows(rows, samples=SAMPLES, expected=VALUES):
    assert sorted(rows.samples) == sorted(samples)
    np.testing.assert_array_equal(rows.values[list(map(rows.samples.index, samples))], expected)


def test_numeric_ids_with_an_r_prefix_are_matched():
    samples = [f"{'B' * (index % 3)}{100 + index}" for index in range(SAMPLE_COUNT)]
    write_matrix("rna.tsv", [f"X{name}" if name.isdigit() else name for name in samples])
    assert_rows(read_only_view(samples).rows, samples)


def test_an_x_prefix_is_kept_in_a_file_that_r_did_not_write():
    samples = [str(100 + index) for index in range(SAMPLE_COUNT)]
    write_matrix("rna.tsv", ["X100", *samples[1:]])
    assert "100" not in read_only_view(samples).rows.samples


def test_barcodes_with_r_style_dots_are_matched():
    write_matrix("rna.tsv", [f"{name}-01A-11R-A000-07".replace("-", ".") for name in PATIENTS])
    assert_rows(read_only_view(PATIENTS).rows, PATIENTS)


@pytest.mark.parametrize(
    "template",
    [
        "bam/{sample}.bam",
        "bam/{sample}Aligned.sortedByCoord.out.bam",
        "run{index}/{sample}_S{index}_L001.bam",
        "{sample}/accepted_hits.bam",
    ],
)
def test_feature_counts_with_extra_attributes_is_read(template):
    columns = [template.format(sample=name, index=index) for index, name in enumerate(SAMPLES)]
    annotations = dict.fromkeys(["Chr", "Start", "End", "Strand", "Length"], 1)
    write_matrix("counts.txt", columns, **annotations, gene_name="x")
    assert_rows(read_only_view().rows)


def test_the_measurement_is_chosen_among_repeated_patterns():
    runs = [f"[{index + 1}] {name}.raw.PG" for index, name in enumerate(SAMPLES)]
    evidence = {f"{run}.RunEvidenceCount": [1, 2, 3, 4] for run in runs}
    write_matrix("report.tsv", [f"{run}.Quantity" for run in runs], **evidence)
    assert_rows(read_only_view().rows)
    other = {f"{run}.IBAQ": [1, 2, 3, 4] for run in runs}
    write_matrix("report.tsv", [f"{run}.Quantity" for run in runs], **other)
    with pytest.raises(MocatError, match=r"choose its `sample_columns` from .*IBAQ.*Quantity"):
        draft_and_read()


@pytest.mark.parametrize("template", ["Detection Pval", "{}.Detection Pval", "{}_qvalue"])
def test_p_value_columns_are_not_samples(template):
    header = [name for sample in SAMPLES for name in (sample, template.format(sample))]
    rows = [[cell for value in row for cell in (value, 0.01)] for row in VALUES.T]
    body = [[gene, *row] for gene, row in zip(GENES, rows, strict=True)]
    write_rows("betas.tsv", [["ID_REF", *header], *body])
    view = read_only_view()
    assert_rows(view.rows)
    assert_rows(read_for_scoring(view, "betas.tsv"))


def write_olink_wide():
    header = [["Panel", *"AABB", "A", "B"], ["Assay", *GENES, "QC Warning", "QC Warning"]]
    header += [["OlinkID", "O1", "O2", "O3", "O4", "", ""]]
    body = [[name, *row, "Pass", "Pass"] for name, row in zip(SAMPLES, VALUES, strict=True)]
    footer = [["LOD", 1, 1, 1, 1, "", ""], ["Missing Data freq.", *["5%"] * 4, "", ""]]
    blank = [[""] * 7]
    write_rows("npx.csv", [["NPX data"], *header, *blank, *body, *blank, *footer], ",")
    return "npx.csv"


def write_adat():
    header = [["^HEADER"], ["!Title", '5" plate'], ["^TABLE_BEGIN"], ["", "", "", "SeqId", *GENES]]
    header += [["", "", "", "Dilution", 1, 1, 1, 1], ["Scale", "SampleId", "SampleType", *[""] * 5]]
    body = [[0.9, name, "Sample", "", *row] for name, row in zip(SAMPLES, VALUES, strict=True)]
    write_rows("soma.adat", [*header, *body, *[[1.0, "C1", "Calibrator", "", 1, 2, 3, 4]] * 2])
    return "soma.adat"


@pytest.mark.parametrize("write_file", [write_olink_wide, write_adat])
def test_multi_row_header_is_read(write_file):
    path = write_file()
    view = read_only_view()
    assert view.features == GENES
    assert_rows(view.rows)
    assert_rows(read_for_scoring(view, path))


def test_sample_columns_match_after_the_run_directory_changes():
    write_matrix("report.tsv", [rf"D:\january\{name}.raw" for name in SAMPLES], Peptides=3)
    view = read_only_view()
    old_layout = {"sample_columns": r"D:\january\{sample}.raw"}
    old_view = view._replace(coding=type(view.coding)(layout=old_layout))
    for template in (r"D:\june\{}.raw", "/data/{}.raw", "{}.raw"):
        write_matrix("next.tsv", list(map(template.format, SAMPLES)), Peptides=3)
        assert_rows(read_for_scoring(view, "next.tsv"))
        assert_rows(read_for_scoring(old_view, "next.tsv"))
    columns = [f"{name}.mzML" for name in SAMPLES]
    write_matrix("next.tsv", columns, Peptides=3)
    assert_rows(read_for_scoring(view, "next.tsv"), columns)


def test_renamed_decoy_column_is_accepted_in_scoring():
    columns = [f"LFQ intensity {name}" for name in SAMPLES]
    write_matrix("groups.txt", columns, **{"Protein IDs": GENES, "Reverse": ""})
    view = read_only_view()
    write_matrix("next.txt", columns, **{"Protein IDs": GENES, "Decoy": ""})
    assert_rows(read_for_scoring(view, "next.txt"))


def test_failed_olink_samples_and_repeated_controls_are_excluded():
    rows = [
        [sample, gene, value, "FAIL" if sample == SAMPLES[0] else "PASS"]
        for sample, values in zip(SAMPLES, VALUES, strict=True)
        for gene, value in zip(GENES, values, strict=True)
    ]
    controls = [["CONTROL_SAMPLE_AS 1", GENES[0], 1, "PASS"]] * 2
    write_rows("npx.csv", [["SampleID", "Assay", "NPX", "SampleQC"], *rows, *controls], ",")
    view = read_only_view()
    assert_rows(view.rows, SAMPLES[1:], VALUES[1:])
    with collect_exclusions() as exclusions:
        assert_rows(read_for_scoring(view, "npx.csv"), SAMPLES[1:], VALUES[1:])
    excluded = [exclusion.names for exclusion in exclusions if exclusion.unit == "sample"]
    assert excluded == [("S00",), ("CONTROL_SAMPLE_AS 1",)]


@pytest.mark.parametrize("has_metastasis", [True, False])
def test_gdc_keeps_only_primary_tumours(has_metastasis):
    sheet = [("File ID", "Case ID", "Sample ID", "Tissue Type", "Tumor Descriptor")]
    files = [(PATIENTS[0], "11A", "Normal", "Not Applicable", VALUES[0])]
    if has_metastasis:
        files.append((PATIENTS[1], "06A", "Tumor", "Metastatic", VALUES[0]))
    files += [(PATIENTS[i], "01A", "Tumor", "Primary", VALUES[i]) for i in range(1, SAMPLE_COUNT)]
    for index, (patient, code, tissue, descriptor, values) in enumerate(files):
        sheet.append((f"f{index:02}", patient, f"{patient}-{code}", tissue, descriptor))
        counts = zip(GENES, values, values, strict=True)
        write_rows(f"f{index:02}/rna.tsv", [("gene_id", "unstranded", "stranded_first"), *counts])
    write_rows("gdc_sample_sheet.tsv", sheet)
    assert_rows(read_only_view(PATIENTS).rows, PATIENTS[1:], VALUES[1:])


def test_estimated_counts_are_drafted_as_counts():
    for sample, values in zip(SAMPLES, VALUES, strict=True):
        counts = zip(GENES, values / 7, strict=True)
        write_rows(f"{sample}/abundance.tsv", [("target_id", "est_counts"), *counts])
    draft_and_read()
    (spec,) = read_manifest(Path("cohort.yaml")).views.values()
    assert spec.preprocessing.transform == "counts"


def make_mutation_rows(samples):
    return [[GENES[index % 4], name, "Missense_Mutation"] for index, name in enumerate(samples)]


def write_meta(name, alteration_type, datatype, stable_id):
    fields = {"genetic_alteration_type": alteration_type, "datatype": datatype}
    fields |= {"stable_id": stable_id, "data_filename": f"data_{name}.txt"}
    write_rows(f"meta_{name}.txt", fields.items(), ": ")


def test_full_barcodes_are_matched_to_a_case_list():
    samples = [f"{name}-01" for name in PATIENTS]
    rows = make_mutation_rows([f"{name}A-11D-A000-09" for name in samples[:-1]])
    write_rows("data_mutations.txt", [MAF_HEADER, *rows])
    write_meta("mutations", "MUTATION_EXTENDED", "MAF", "mutations")
    case_list = [("stable_id", "s_sequenced"), ("case_list_ids", "\t".join(samples))]
    write_rows("case_lists/cases_sequenced.txt", case_list, ": ")
    write_rows(
        "sample_map.tsv", [("SAMPLE_ID", "PATIENT_ID"), *zip(samples, PATIENTS, strict=True)]
    )
    rows = read_only_view(PATIENTS).rows
    assert rows.samples == PATIENTS
    assert rows.values.sum(1).tolist() == [1] * (SAMPLE_COUNT - 1) + [0]


def test_a_gene_outside_the_panel_is_missing():
    write_rows("data_mutations.txt", [MAF_HEADER, *make_mutation_rows(SAMPLES)])
    write_meta("mutations", "MUTATION_EXTENDED", "MAF", "mutations")
    write_meta("gene_panel_matrix", "GENE_PANEL_MATRIX", "GENE_PANEL_MATRIX", "panels")
    matrix = [("SAMPLE_ID", "mutations"), ("S00", "SMALL"), ("S01", "NA")]
    write_rows("data_gene_panel_matrix.txt", matrix)
    write_rows("data_gene_panel_1.txt", [("stable_id", "SMALL"), ("gene_list", "BRAF\tEGFR")], ": ")
    view = read_only_view()
    np.testing.assert_array_equal(view.rows.values[:2], [[1, 0, np.nan, np.nan], [0, 1, 0, 0]])
    write_rows("data_mutations.txt", [MAF_HEADER, *make_mutation_rows(SAMPLES[:1])])
    schema = Schema({"mutations": view.features}, {"mutations": view.coding})
    (rows,) = read_rows(Path("cohort.yaml"), schema)
    np.testing.assert_array_equal(rows.values[0], view.rows.values[0])


def test_z_scores_are_excluded_only_if_their_source_is_present():
    for name, datatype in (
        ("mrna", "CONTINUOUS"),
        ("mrna_median_Zscores", "Z-SCORE"),
        ("mirna_median_Zscores", "Z-SCORE"),
    ):
        write_meta(name, "MRNA_EXPRESSION", datatype, name)
        table = pd.DataFrame(VALUES.T + len(name), GENES, SAMPLES).rename_axis("Hugo_Symbol")
        table.to_csv(f"data_{name}.txt", sep="\t")
    assert sorted(draft_and_read()) == ["mirna_median_Zscores", "mrna"]


def test_mutation_status_and_gdc_aliquot_list_are_applied():
    rows = [[*row, "Somatic"] for row in make_mutation_rows(SAMPLES[:-2])]
    rows += [["TP53", "S00", "Missense_Mutation", status] for status in ("None", "Wildtype")]
    comments = [["#comment"]] * 6 + [["#tumor.aliquots.submitter_id " + ",".join(SAMPLES)]]
    write_rows("somatic.maf", [*comments, [*MAF_HEADER, "Mutation_Status"], *rows])
    view = read_only_view()
    for block in (view.rows, read_for_scoring(view, "somatic.maf")):
        assert block.samples == SAMPLES
        assert block.values.sum(1).tolist() == [1] * (SAMPLE_COUNT - 2) + [0, 0]


@pytest.fixture
def mutation_view():
    write_rows("train.maf", [MAF_HEADER, *make_mutation_rows(SAMPLES)])
    return read_only_view()


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("missense_variant", 1),
        ("splice_region_variant&stop_gained", 1),
        ("nonsynonymous SNV", 1),
        ("synonymous_variant", 0),
    ],
)
def test_variant_classes_in_other_vocabularies_are_recognised(mutation_view, term, expected):
    write_rows("new.maf", [MAF_HEADER, ["TP53", "N1", term]])
    assert read_for_scoring(mutation_view, "new.maf").values.sum() == expected


@pytest.mark.parametrize(
    ("gene", "term", "message"),
    [
        ("TP53", "damaging", "unknown variant classes .'damaging'.*N1"),
        ("ENSG0000014151{}", "Missense_Mutation", "Ensembl gene ids.*N1"),
        ("715{}", "Missense_Mutation", "numeric ids.*N1"),
    ],
)
def test_unmatched_mutations_are_rejected_in_any_batch(mutation_view, gene, term, message):
    rows = [[gene.format(index), "N1", term] for index in range(2)]
    for other_rows in ([], make_mutation_rows(SAMPLES)):
        write_rows("new.maf", [MAF_HEADER, *other_rows, *rows])
        with pytest.raises(MocatError, match=message):
            read_for_scoring(mutation_view, "new.maf")


def test_truncated_gct_file_is_rejected():
    rows = [[gene, "na", *values] for gene, values in zip(GENES, VALUES.T, strict=True)]
    write_rows("a.gct", [["#1.2"], [500, SAMPLE_COUNT], ["Name", "Description", *SAMPLES], *rows])
    with pytest.raises(MocatError, match="truncated: line 2 declares 500 rows, and it has 4"):
        draft_and_read()


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_stray_quotes_in_a_skipped_line_and_an_unquoted_cell_are_ignored(chunk_bytes, monkeypatch):
    monkeypatch.setattr(delimited, "HEADER_BYTES", chunk_bytes)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", chunk_bytes)
    descriptions = ['5" long', '"two\tcells"', "x", "y"]
    rows = [
        [gene, text, *row] for gene, text, row in zip(GENES, descriptions, VALUES.T, strict=True)
    ]
    accessions = ["!Sample_geo_accession", *SAMPLES]
    header = ["ID_REF", "Description", *SAMPLES]
    comment = ["!Series_overall_design", '"A 1.5" needle."']
    write_rows("series.tsv", [comment, accessions, header, *rows])
    assert_rows(read_only_view().rows)


def test_haploid_dosage_without_a_call_is_doubled_on_x():
    pytest.importorskip("cyvcf2")
    header = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b"
    records = [f"{name} 5 rs{name} A G . . . GT:DS .:0.75 1/1:2" for name in ("1", "X")]
    write_rows("x.vcf", [["##fileformat=VCFv4.3"], *(line.split() for line in [header, *records])])
    view = read_genotypes(Path("x.vcf"), {"rs1": "G/A 1:5 A", "rsX": "G/A X:5 A"}, True)
    assert view.rows.values[0].tolist() == [0.75, 1.5]


@pytest.mark.parametrize("region", ["PAR1", "PAR2"])
def test_pseudoautosomal_regions_are_on_x(region):
    expected = Variant.parse("G/A X:20000 A")
    assert build_plink_variant(region, ".", 20000, "G", "A", has_reference=True) == expected
    assert Variant.parse(f"G/A {region}:20000 A") == expected
