"""Parsing and applying cohort.yaml, and the commands that draft and check it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_error_message, run_mocat

from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers.gene_sets import read_gmt
from mocat_mlops.errors import MocatError

FILES = {
    "clinical.txt": (
        "uuid\tbarcode\tstage\tfamily\tage\tsex\tremark\n"
        "CDE_ID:\tCDE_ID:1\tCDE_ID:2\tCDE_ID:3\tCDE_ID:4\tCDE_ID:5\tCDE_ID:6\n"
        "u1\tP-01\tI\tf1\t61\tMale\tfine, really\n"
        "u2\tP-02\tII\tf1\tlost\tfemale\t\n"
        "u3\tP-03\tIV\t\t47\tmale\t\n"
        "u4\tP-04\t[Not Available]\t\t50\tmale\t\n"
        "u5\tP-05\tno\t\t58\t[Unknown]\t\n"
    ),
    "rna.csv": (
        "gene,probe,P-03-T,P-01-T,P-02-T,P-04-T,P-05-T,P-09-T\nA,1,3,1,2,4,5,9\nA,2,6,4,5,7,8,9\n"
    ),
    "map.csv": "assay,patient,aliquot\nrna,P-01,P-02-T\nrna,P-02,P-01-T\n",
    "sets.gmt": "KEGG_ONE\tabout\tTP53\tEGFR\nKEGG_TWO\t\tMYC\t\nOTHER\t\tKRAS\n",
    "meth.csv": "sample,cg1,cg2,cg3,cg4\nP-01,1,2,3,4\n",
    "probes.csv": "probe,gene\ncg1,KRAS\ncg2,X;Tp53\ncg4,Y\ncg4,MYC\n",
}
LABELS = "labels: {file: clinical.txt, column: stage, skip_rows: [2]}\n"
RNA = "views: {rna: {file: rna.csv, id_column: [gene, probe]}}\n"


def load_cohort(manifest):
    """Write `FILES` and the text `manifest` to `lab`, and return the loaded cohort."""
    Path("lab").mkdir(exist_ok=True)
    for name, text in {**FILES, "cohort.yaml": manifest}.items():
        Path("lab", name).write_text(text)
    return open_cohort("lab")


def test_label_view_and_top_level_keys_are_applied():
    cohort = load_cohort(
        """
        name: study
        missing: [lost]
        id_length: 4
        labels:
          file: clinical.txt
          skip_rows: [2]
          id_column: barcode
          column: Stage
          classes: {early: [I, II], late: IV}
          positive: late
          group: family
        views:
          rna:
            file: rna.csv
            orientation: samples_in_columns
            id_column: [gene, probe]
            transform: log
          clinical: {file: clinical.txt, skip_rows: [2], columns: [age], categorical: [sex]}
        """
    )
    assert cohort.name == "study"
    assert cohort.outcome.positive == "late"
    assert cohort.get_settings("rna").transform == "log"
    assert cohort.samples == ["P-01", "P-02", "P-03"]
    assert cohort.labels.tolist() == ["early", "early", "late"]
    assert cohort.groups.tolist() == ["f1", "f1", "P-03"]
    assert cohort.schema.columns == ["clinical:age", "clinical:sex", "rna:A|1", "rna:A|2"]
    assert cohort.schema.levels == {1: ["Male", "female"]}
    np.testing.assert_array_equal(cohort.values, [[61, 0, 1, 4], [np.nan, 1, 2, 5], [47, 0, 3, 6]])
    for note in ("such as NA: 1 (P-04)", "labels' ids: 1 (P-09)", "to keep: 1 (P-05)"):
        assert note in " ".join(cohort.notes)


def test_sample_map_is_applied_and_class_no_stays_a_string():
    mapping = "sample_map: {file: map.csv, from_column: aliquot, to_column: patient}\n"
    assert load_cohort(LABELS + RNA + mapping).values[:, 0].tolist() == [2, 1]
    labels_with_classes = LABELS.replace("}", ", classes: [no, I]}")
    assert load_cohort(labels_with_classes + RNA + "id_length: 4").outcome.classes == ["I", "no"]


@pytest.mark.parametrize(
    ("sets", "expected_features"), [("KEGG_*", ["cg2", "cg4"]), ("[OTHER]", ["cg1"])]
)
def test_gene_sets_select_features(sets, expected_features):
    gene_set_spec = f"{{file: sets.gmt, map: probes.csv, sets: {sets}}}"
    cohort = load_cohort(
        LABELS + f"views: {{meth: {{file: meth.csv, gene_sets: {gene_set_spec}}}}}"
    )
    assert cohort.schema.views["meth"] == expected_features
    assert cohort.values.tolist() == [[int(name[-1]) for name in expected_features]]


def test_reactome_gmt_has_expected_set_and_gene_counts(real):
    sets = read_gmt(real("genesets") / "ReactomePathways.gmt.gz")
    assert (len(sets), len(set().union(*sets.values()))) == (2546, 11391)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (LABELS + "veiws: {}", "line 2: veiws: unknown key. Did you mean 'views'"),
        (LABELS + "views:\n  a:\n    transfrom: log", "line 4: views.a.transfrom: .* 'transform'"),
        (LABELS + "views: {a: {file: x, transform: ln}}", "views.a.transform: .*m_value"),
        (LABELS + "views: {a: {file: x, max_feature_missing: 5}}", "missing: .*from 0 to 1"),
        (LABELS + "views: {a: {file: x, orientation: columns}}", "orientation: .*samples_in_"),
        (LABELS + "views: {a: {file: x, skip_rows: -1}}", "skip_rows: expected a whole number"),
        (LABELS + "views: {a: {sheet: x}}", "views.a: the key `file` is required"),
        (LABELS + "views: [rna.csv]", "views: expected lines of"),
        (LABELS + "views: {a: x, a: y}", "views.a: this key is given twice"),
        (LABELS + "views: {a: absent.csv}", "views.a: Cannot read lab/absent.csv"),
        (LABELS + "views: {a: rna.csv}\nid_length: 4", "duplicate feature A.*`id_column`"),
        (LABELS + RNA, "first 4 characters agree"),
        (LABELS + RNA + "id_length: 3", "are both sample 'P-0'"),
        (LABELS + RNA + "format: 2", "Upgrade"),
        (
            LABELS + "views: {c: {file: clinical.txt, categorical: stage, columns: barcode}}",
            "CDE_ID|label",
        ),
        (
            LABELS + "views: {c: {file: clinical.txt, columns: stage, categorical: stage}}",
            "is the label",
        ),
        (LABELS + "views: {m: {file: meth.csv, gene_sets: {file: sets.gmt}}}", "Give a `map`"),
        (LABELS.replace("stage", "stag") + RNA, "no column 'stag'. Did you mean 'stage'"),
        (LABELS.replace("stage", "") + RNA, "labels.column: it has no value"),
        (LABELS.replace("}", ", classes: [III]}") + RNA, "no sample .* 'III'"),
        (RNA, "`labels` is required"),
        ("format: 2\nlater: key", "line 1: format: .*Upgrade"),
        ("views:\n  a:\n    file: x\n    skip_rows: [1, b]", "line 4: .*whole number, not 'b'"),
        ("views: {a: {file: x, skip_rows: 10001}}", "skip_rows: .* up to 10,000"),
        ("views: {a: {file: x, preprocessing: {}}}", "views.a.preprocessing: unknown key"),
        ("views: {a: {file: x, gene_sets: {fil: y}}}", "a.gene_sets.fil: .* mean 'file'"),
        ("views: {a: {file: [x]}}", "views.a.file: expected one value"),
        (RNA + "labels:\n  file: x\n  classes:\n    a:", "line 5: labels.classes.a: it has no"),
        (RNA + "encoding: klingon", "line 2: encoding: expected an encoding"),
        (RNA + "sample_type: [tumor, 3]", "sample_type: expected tumour, .* not '3'"),
        ("views: &all {a: *all}", "views.a: expected lines of"),
        ("views: {a: [", "not valid YAML"),
        ("", "empty"),
    ],
)
def test_manifest_errors_name_the_key(manifest, message):
    with pytest.raises(MocatError, match=message):
        load_cohort(manifest)


def test_scalars_stay_strings_and_nested_aliases_are_not_expanded():
    Path("m.yaml").write_text(
        "name: 007\nmissing: [[Not Done], '', 1e3]\nid_length: 012\n"
        "views: {no: &view {file: null, sheet: 1.10, columns: on}, file: *view}"
    )
    manifest = read_manifest(Path("m.yaml"))
    view = manifest.views["no"]
    assert (manifest.name, manifest.id_length, manifest.views["file"].sheet) == ("007", 12, "1.10")
    assert (view.file, view.columns) == (Path("null"), ("on",))
    assert view.missing == ("[Not Done]", "", "1e3")
    nested_aliases = "".join(f", &a{index + 1} [*a{index}, *a{index}]" for index in range(60))
    Path("m.yaml").write_text(f"{RNA}missing: [&a0 x{nested_aliases}]")
    with pytest.raises(MocatError, match="missing: expected one value"):
        read_manifest(Path("m.yaml"))


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-8-sig"])
def test_files_are_decoded_with_the_manifest_encoding(encoding):
    rows = "".join(f"é{index},{'ab'[index % 2]},{index}\n" for index in range(9000))
    Path("t.csv").write_text(f"sample,label,Größe\n{rows}", encoding)
    Path("s.gmt").write_text("Maße\t\tGröße\n", encoding)
    view = "{file: t.csv, columns: Größe, gene_sets: {file: s.gmt, sets: Maße}}"
    manifest = f"labels: t.csv\nviews: {{v: {view}}}\nid_length: \uff19\nencoding: "
    Path("m.yaml").write_text(manifest + encoding.removesuffix("-sig"), "utf-8")
    cohort = open_cohort("m.yaml")
    assert (cohort.schema.columns, len(cohort.samples)) == (["v:Größe"], 9000)
    Path("m.yaml").write_text(manifest + "ascii", "utf-8")
    with pytest.raises(MocatError, match=r"not text in ascii.*Correct `encoding`"):
        open_cohort("m.yaml")


def test_init_never_guesses_the_label_or_overwrites():
    load_cohort(LABELS + RNA + "id_length: 4")
    assert "exists" in get_error_message("data", "init", "lab")
    Path("lab/cohort.yaml").unlink()
    assert (
        "--label stage  (I 1, II 1, IV 1, no 1)"
        in run_mocat("data", "init", "lab", status=1).stdout
    )
    assert not Path("lab/cohort.yaml").exists()


def test_check_reports_duplicates_and_leaks(demo):
    run_mocat("data", "export", "demo", "cohort")
    clean_output = run_mocat("data", "check", "cohort").stdout
    assert re.search(
        r"rna +200 +120 +0 +0.0%.*case +100.*Looks wrong:\n  Nothing", clean_output, re.DOTALL
    )
    tables = {
        view: pd.read_csv(f"cohort/{view}.csv", index_col=0).copy() for view in demo.schema.views
    }
    training_samples = [
        sample for sample, split_name in demo.predefined_split.items() if split_name == "train"
    ]
    for table in tables.values():
        table.loc[training_samples[1]] = table.loc[training_samples[0]]
    tables["rna"].loc[training_samples[3]] = tables["rna"].loc[training_samples[2]] + 0.01
    tables["meth"]["treated"] = (demo.labels == "case").astype(int)
    tables["meth"].loc[training_samples[1]] = tables["meth"].loc[training_samples[0]]
    tables["mirna"] = tables["mirna"][(demo.labels == "case") | (np.arange(200) < 30)]
    for view, table in tables.items():
        table.to_csv(f"cohort/{view}.csv")
    assert "'meth:treated' is a copy" in run_mocat("data", "check", "cohort", status=1).stderr
    Path("cohort/cohort.yaml").write_text(
        "labels: labels.csv\nviews: {rna: rna.csv, meth: meth.csv, mirna: mirna.csv}\n"
        'accept: ["leak:meth:treated", "leak:mirna"]'
    )
    output = run_mocat("data", "check", "cohort").stdout
    for expected in (
        f"kept together as one group: 1 ({training_samples[0]} = {training_samples[1]})",
        f"Copied rows, kept as one group: 1 ({training_samples[2]} = {training_samples[3]})",
        "could give away the label: treated.",
        "Having view 'mirna' at all",
        "all but mirna",
    ):
        assert expected in output
