"""`mocat data init` on synthetic files in the formats that tools and repositories distribute."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import table_writers
from support.commands import get_error_message, run_mocat

from mocat_mlops.data.drafting.label_sheet import OutcomeColumns
from mocat_mlops.data.drafting.manifest_draft import NoOutcomeError, draft_manifest
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.manifest.models import EventSpec
from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers.view_reader import read_view

SAMPLE_COUNT = 24
SAMPLES = pd.Index([f"S{index:02}" for index in range(SAMPLE_COUNT)], name="sample")
COUNTS = pd.DataFrame(
    np.random.default_rng(0).integers(1, 999, (SAMPLE_COUNT, 6)), SAMPLES
).add_prefix("G")
BINARY_LABELS = np.arange(SAMPLE_COUNT) % 2
TIMES = np.arange(SAMPLE_COUNT) * 7.5 + 1


def run_data_init(*options):
    """Draft cohort.yaml in the working directory, replacing any, and return it parsed."""
    Path("cohort.yaml").unlink(missing_ok=True)
    run_mocat("data", "init", ".", *options)
    return read_manifest(Path("cohort.yaml"))


def write_labels(name="labels.csv", index=SAMPLES, **columns):
    pd.DataFrame(columns or {"label": BINARY_LABELS}, index).to_csv(name)


def assert_counts(expected=COUNTS):
    cohort = open_cohort(".")
    assert (cohort.samples, *cohort.schema.views.values()) == (list(expected.index), list(expected))
    np.testing.assert_array_equal(cohort.values, expected)


def write_gdc(frame, path, random_state):
    file_ids = [f"{index:04}-ab" for index in range(SAMPLE_COUNT + 1)]
    for file_id, (_, row) in zip(
        file_ids, [*frame.iterrows(), (0, frame.iloc[0] * 0)], strict=True
    ):
        table = pd.DataFrame({"gene_name": "x", "unstranded": row, "stranded_first": 1})
        table = pd.concat([table[:1].set_axis(["N_unmapped"]), table]).rename_axis("gene_id")
        Path(file_id).mkdir()
        Path(file_id, f"{file_id[::-1]}.rna_seq.tsv").write_text("# v36\n" + table.to_csv(sep="\t"))
    sample_types = ["Primary Tumor"] * SAMPLE_COUNT + ["Solid Tissue Normal"]
    sheet = {"File ID": file_ids, "Case ID": [*frame.index, "S00"], "Sample Type": sample_types}
    pd.DataFrame(sheet).to_csv("gdc_sample_sheet.tsv", sep="\t", index=False)


def write_feature_counts(frame, path, random_state):
    annotations = pd.DataFrame(1, frame.columns, ["Chr", "Start", "End", "Strand", "Length"])
    table = annotations.join(frame.T.rename(columns="bam/{}.bam".format)).rename_axis("Geneid")
    table.to_csv("all.txt", sep="\t")
    for sample in frame.index:
        table[[*annotations, f"bam/{sample}.bam"]].to_csv(f"run_{sample}_fc.txt", sep="\t")


def write_olink(frame, path, random_state):
    long_table = table_writers.melt_frame(frame).set_axis(["SampleID", "Assay", "NPX"], axis=1)
    controls = pd.DataFrame({"SampleID": "CTRL", "Assay": "G0", "NPX": [1, 2]})
    pd.concat([long_table, controls]).assign(LOD=0.5).to_csv("npx.csv", sep=";", index=False)


def write_prefixed_columns(frame, path, random_state):
    frame.T.add_prefix("Area: ").rename_axis("compound").to_csv("areas.csv")


def write_salmon(frame, path, random_state):
    transcripts_by_gene = {
        gene: [f"ENST0000{gene[1]}0{isoform}.1" for isoform in (1, 2)] for gene in frame
    }
    transcript_values = {
        f"{name}|x|": frame[gene] / 2 for gene in frame for name in transcripts_by_gene[gene]
    }
    table_writers.write_sample_files(pd.DataFrame(transcript_values), "quants", random_state)
    lines = [
        f"{name[:-2]}\t{gene}\n"
        for gene in transcripts_by_gene
        for name in transcripts_by_gene[gene]
    ]
    Path("tx2gene.tsv").write_text("".join(lines))


@pytest.mark.parametrize(
    "write_view",
    [
        table_writers.write_long_csv,
        table_writers.write_long_parquet,
        table_writers.write_htseq,
        table_writers.write_maxquant,
        table_writers.write_gct,
        write_gdc,
        write_feature_counts,
        write_olink,
        write_prefixed_columns,
        write_salmon,
    ],
)
def test_each_file_format_is_drafted(write_view):
    write_view(COUNTS, "rna", 0)
    write_labels()
    run_data_init()
    assert_counts()


def test_files_with_no_outcome_get_a_manifest_for_scoring():
    table_writers.write_sample_files(COUNTS, "rna", 0)
    manifest = run_data_init()
    assert manifest.labels is None
    np.testing.assert_array_equal(read_view(manifest.views["rna"]).rows.values, COUNTS)
    write_labels("patients.csv", response=BINARY_LABELS)
    assert run_data_init("--no-outcome").labels is None


def test_long_table_with_outcomes_and_an_assay_on_two_panels_is_drafted():
    long_table = (
        table_writers.melt_frame(COUNTS)
        .set_axis(["SampleID", "Assay", "NPX"], axis=1)
        .astype(object)
    )
    long_table["Panel"] = long_table["Assay"].str[1]
    long_table["Arm"] = np.resize(BINARY_LABELS, len(long_table))
    long_table["Assay"] = "IL6"
    long_table.loc[:1, "NPX"] = ["<LOD", -2.5]
    long_table.to_csv("npx.csv", index=False)
    run_data_init("--label", "Arm")
    expected = COUNTS.rename(columns=lambda name: f"IL6|{name[1]}").astype(float)
    expected.iloc[:2, 0] = -3, -2.5
    assert_counts(expected)
    pd.concat([long_table, long_table[-1:]]).to_csv("npx.csv", index=False)
    run_data_init("--label", "Arm")
    assert "`repeated_features: mean`" in get_error_message("data", "check", ".")


@pytest.mark.parametrize("names", [("sample", "gene", "value"), ("id", "what", "level")])
@pytest.mark.parametrize("duplicate_index", [1, 6 * SAMPLE_COUNT])
def test_a_long_table_with_a_repeated_pair_is_drafted_as_long(names, duplicate_index):
    long_table = table_writers.melt_frame(COUNTS).set_axis(names, axis=1)
    pd.concat([long_table[:duplicate_index], long_table[:1], long_table[duplicate_index:]]).to_csv(
        "rna.csv", index=False
    )
    write_labels()
    run_data_init()
    assert "several rows have sample 'S00' and 'G0'" in get_error_message("data", "check", ".")
    manifest = Path("cohort.yaml")
    manifest.write_text(manifest.read_text().replace("# repeated_features", "repeated_features"))
    assert_counts()


def test_error_message_matches_the_long_or_wide_format():
    write_labels()
    long_table = table_writers.melt_frame(COUNTS).astype(object)
    long_table.iloc[-1, 2] = "failed"
    long_table.to_csv("rna.csv", index=False)
    assert "sample 'S23' and 'G5' is 'failed'" in get_error_message("data", "init", ".")
    wide_table = pd.DataFrame({"sex": "F", "age": TIMES}, SAMPLES)
    pd.concat([wide_table, wide_table[:1]]).to_csv("rna.csv")
    assert "duplicate sample id 'S00'" in get_error_message("data", "init", ".")


def test_label_candidates_are_listed_by_path_and_have_two_classes():
    for name in ("a", "b"):
        Path(name).mkdir()
        write_labels(
            f"{name}/patients.csv",
            arm=BINARY_LABELS,
            father=["F1", "F2", *["none"] * (SAMPLE_COUNT - 2)],
        )
    with pytest.raises(NoOutcomeError) as error_info:
        draft_manifest(Path(), OutcomeColumns(), Path(), None)
    arm = "  --label arm  (0 12, 1 12)"
    assert error_info.value.args[1].splitlines()[1:] == [
        "a/patients.csv:",
        arm,
        "b/patients.csv:",
        arm,
    ]


def test_series_matrix_with_misaligned_characteristics_is_drafted():
    characteristics = [
        [f"time to event: {time}", f"status: {('alive', 'dead')[event]}"]
        for time, event in zip(TIMES, BINARY_LABELS, strict=True)
    ]
    characteristics[3].reverse()
    lines = [["!Series_title", 'a "b'], ["!Sample_geo_accession", *SAMPLES]]
    lines += [
        ["!Sample_characteristics_ch1", *characteristic_row]
        for characteristic_row in zip(*characteristics, strict=True)
    ]
    preamble = ""
    for field_name, *field_values in lines:
        preamble += field_name + "".join(f'\t"{cell}"' for cell in field_values) + "\n"
    preamble = preamble.replace('a "b', 'a "b"')
    table = COUNTS.T.rename_axis("ID_REF").to_csv(sep="\t")
    Path("GSE1.txt").write_text(
        f"{preamble}!series_matrix_table_begin\n{table}!series_matrix_table_end\n"
    )
    assert (
        "--time 'time to event' --event status" in run_mocat("data", "init", ".", status=1).stdout
    )
    assert run_data_init("--label", "status").labels.event == EventSpec(
        column="status", value=("dead",)
    )
    assert_counts()
    np.testing.assert_array_equal(open_cohort(".").y, np.transpose([TIMES, BINARY_LABELS]))


def test_outcomes_in_gct_and_mudata_metadata_are_drafted():
    sample_metadata = pd.DataFrame({"arm": BINARY_LABELS}, SAMPLES)
    table_writers.write_gct(COUNTS, "rna", 0, sample_metadata)
    run_data_init("--label", "arm")
    assert_counts()
    Path("rna.gct").unlink()
    table_writers.save_hdf5(
        table_writers.build_mudata({"a": COUNTS, "b": COUNTS.add_prefix("x")}, sample_metadata),
        "all.h5mu",
    )
    assert [spec.modality for spec in run_data_init("--label", "arm").views.values()] == ["a", "b"]
    assert open_cohort(".").labels.tolist() == list(map(str, BINARY_LABELS))


def test_cbioportal_study_is_drafted():
    def write_data_and_meta(name, table, alteration_type, datatype="", preamble=""):
        Path(f"data_{name}.txt").write_text(preamble + table.to_csv(sep="\t", index=False))
        meta = (
            f"genetic_alteration_type: {alteration_type}\n"
            f"datatype: {datatype}\ndata_filename: data_{name}.txt"
        )
        Path(f"meta_{name}.txt").write_text(meta)

    samples = [f"{patient}-T1" for patient in SAMPLES]
    status = np.array(["0:LIVING", "1:DECEASED"])[BINARY_LABELS]
    patients = pd.DataFrame({"PATIENT_ID": SAMPLES, "OS_STATUS": status, "OS_MONTHS": TIMES})
    write_data_and_meta("clinical_patient", patients, "CLINICAL", preamble="#a\tb\tc\n" * 4)
    sheet = pd.DataFrame({"PATIENT_ID": ["S00", *SAMPLES], "SAMPLE_ID": ["S00-T2", *samples]})
    write_data_and_meta("clinical_sample", sheet, "CLINICAL", preamble="#a\tb\n" * 4)
    rna = COUNTS.set_axis(samples).T.iloc[[0, 0, 1, 2]].reset_index(drop=True)
    genes = pd.DataFrame(
        {"Hugo_Symbol": ["A", "A", "B", ""], "Entrez_Gene_Id": range(4), "S00-T2": 0}
    )
    write_data_and_meta("rna", genes.join(rna), "MRNA_EXPRESSION", "CONTINUOUS")
    write_data_and_meta("z", genes.join(rna / 9), "MRNA_EXPRESSION", "Z-SCORE")
    write_data_and_meta("resource", pd.DataFrame({"PATIENT_ID": SAMPLES, "URL": "http://x"}), "")
    maf = {
        "Hugo_Symbol": "T",
        "Variant_Classification": "Splice_Site",
        "Tumor_Sample_Barcode": samples[:2],
    }
    write_data_and_meta("mutations", pd.DataFrame(maf), "MUTATION_EXTENDED", "MAF")
    Path("case_lists").mkdir()
    Path("case_lists/s.txt").write_text(
        "stable_id: x_sequenced\ncase_list_ids: " + "\t".join(samples[:-1])
    )
    run_data_init("--time", "OS_MONTHS", "--event", "OS_STATUS")
    cohort = open_cohort(".")
    assert (cohort.samples, cohort.schema.columns) == (
        list(SAMPLES),
        ["mutations:T", "rna:A", "rna:B"],
    )
    np.testing.assert_array_equal(cohort.values[:, 0], [1, 1, *[0] * (SAMPLE_COUNT - 3), np.nan])
    np.testing.assert_array_equal(cohort.values[:, 1:], COUNTS.iloc[:, :2])


def test_each_outcome_type_is_drafted_from_the_options():
    COUNTS.to_csv("rna.csv")
    follow_up = {
        "os_status": BINARY_LABELS,
        "os_months": TIMES,
        "pfs_status": BINARY_LABELS + 1,
        "pfs_days": TIMES,
    }
    write_labels(
        "clinical.csv",
        purity=TIMES / 200,
        ic50=TIMES**2,
        arm=BINARY_LABELS,
        hospital=np.arange(SAMPLE_COUNT) % 3,
        tumor_site=BINARY_LABELS,
        **follow_up,
    )
    write_labels("blood.csv", crp=TIMES[::-1] % 11, purity=TIMES / 200, **follow_up)
    for options, expected in {
        "--label purity --numeric ic50": ["purity", "ic50"],
        "--label os_status --numeric ic50": ["ic50", "os_months", "os_status"],
        "--label arm --time os_months": ["os_months", "arm"],
        "--label arm --event pfs_status=2": ["arm", "pfs_days", "pfs_status"],
    }.items():
        assert run_data_init(*options.split()).labels.outcome_columns == expected
        expected_features = ["crp"] if "purity" in expected else ["crp", "purity"]
        assert open_cohort(".").schema.views["blood"] == expected_features
    assert "# site: hospital" in Path("cohort.yaml").read_text()
    assert run_data_init("--label", "pfs_status", "--numeric", "ic50").labels.event.value == ()
    assert "ambiguous" in get_error_message("data", "check", ".")
    assert "Did you mean 'purity'" in get_error_message(
        "data", "init", ".", "--label", "purty", "-o", "m.yaml"
    )


def test_table_with_unmatched_ids_is_reported_for_both_orientations():
    write_labels()
    COUNTS.to_csv("rna.csv")
    other_counts = COUNTS.rename(index="x{}y".format, columns=str.lower).T
    other_counts.rename(columns=lambda sample: sample[::-1]).to_csv("other.csv")
    assert (
        "neither its rows (g0, g1 and 4 more) nor its columns"
        in run_mocat("data", "init", ".").stdout
    )


def test_ambiguous_time_column_is_not_inferred():
    COUNTS.to_csv("rna.csv")
    status = np.array(["Alive", "Dead"])[BINARY_LABELS]
    incomplete_time_columns = {
        "days_to_death": np.where(BINARY_LABELS, TIMES, np.nan),
        "dx_year": 1990 + np.arange(SAMPLE_COUNT),
    }
    write_labels("clinical.csv", vital_status=status, **incomplete_time_columns)
    assert run_data_init("--label", "vital_status").labels.outcome_columns == ["vital_status"]
    assert_counts()
    write_labels("clinical.csv", status=status, days=TIMES, weeks=TIMES[::-1])
    assert "be days or weeks" in get_error_message(
        "data", "init", ".", "--label", "status", "-o", "m.yaml"
    )
    write_labels("clinical.csv", os_status=status, os_months=TIMES, relapse=BINARY_LABELS)
    assert run_data_init("--label", "relapse").labels.column == "relapse"
