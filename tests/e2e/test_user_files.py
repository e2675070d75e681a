"""Training and scoring on files in the formats that labs produce."""

import gzip
import io
import subprocess
from pathlib import Path
from types import SimpleNamespace

import bed_reader
import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support.commands import (
    BIN_DIRECTORY,
    MODEL_URIS,
    QUICK_OPTIONS,
    find_runs,
    get_error_message,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.projects import copy_project

from mocat_mlops import MocatError, Model, train
from mocat_mlops.tracking.resolve import find_bundle

parametrize_models = pytest.mark.parametrize("model", MODEL_URIS)
SAMPLES = pd.Index([f"{number:03}" for number in range(29)] + ["NA", "=1+1"], name="sample")
LABELS = np.array(["a", "b"] * 13 + ["a"] + ["=rare"] * 4)
MANIFEST = """
labels: labels.xlsx
accept: ["leak:clinical:site"]
views:
  rna: {file: rna.tsv.gz, transform: log, missing: [0.5, lost]}
  mirna: mirna.parquet
  meth: {file: meth.csv, transform: m_value, impute: knn, neighbours: 50, max_sample_missing: 0.3}
  clinical: {file: labels.xlsx, columns: [age], categorical: [site]}
  snp: snp.bed
  fmri: maps
"""


def write_plink(counts, alleles):
    properties = {"iid": SAMPLES, "allele_1": alleles[0], "allele_2": alleles[1]}
    bed_reader.to_bed(
        "lab/snp.bed", counts, properties | {"sid": [f"rs{index}" for index in range(12)]}
    )


def write_lab():
    """Write 31 patients, with a rare class of 4, as six views in different file formats."""
    generator = np.random.default_rng(0)
    class_shift = (LABELS == "a")[:, None] * 1.0 - (LABELS == "b")[:, None]

    def generate_table(prefix, feature_count, transform):
        values = transform(generator.normal(size=(31, feature_count)) + 2 * class_shift)
        return pd.DataFrame(values, SAMPLES, [f"{prefix}{index}" for index in range(feature_count)])

    Path("lab/maps").mkdir(parents=True)
    Path("lab/cohort.yaml").write_text(MANIFEST)
    rna = generate_table("Gene-", 20, lambda z: (2 ** (z + 8)).round()).assign(flat=5.0, lone=0.0)
    rna.iloc[0, -1] = 900
    rna.T.to_csv("lab/rna.tsv.gz", sep="\t")
    mirna = generate_table(
        "mir", 120, lambda z: generator.poisson(2 ** (z / 4 + np.arange(120) / 12))
    )
    mirna[3:].to_parquet("lab/mirna.parquet")
    meth = generate_table("cg", 10, lambda z: 1 / (1 + 2**-z))
    meth.mask(generator.random(meth.shape) < 0.05).to_csv("lab/meth.csv", sep=";", decimal=",")
    site = np.where(LABELS == "a", "Lung", generator.choice(["Liver", "Skin"], 31))
    site[:6] = site[:6][::-1]  # Both classes occur at "Lung", so the site is no copy of the label.
    clinical = pd.DataFrame(
        {
            "label": LABELS,
            "group": "family" + SAMPLES,
            "age": generator.integers(30, 80, 31),
            "site": site,
        },
        SAMPLES,
    )
    with pd.ExcelWriter("lab/labels.xlsx") as excel_writer:
        clinical.assign(remark='seen, "twice"').to_excel(excel_writer, startrow=2)
        for row in excel_writer.book.active.rows:
            for cell in row:
                if cell.data_type == "f":  # Store "=..." as a string, not as a formula.
                    cell.data_type = "s"
    counts = generator.binomial(2, 0.5 + 0.35 * class_shift, (31, 12)).astype(float)
    write_plink(counts, (["A"] * 12, ["G"] * 12))
    for sample, row in generate_table("v", 8, np.float32).iterrows():
        image = nibabel.Nifti1Image(row.to_numpy().reshape(2, 2, 2), np.eye(4))
        image.to_filename(f"lab/maps/{sample}.nii.gz")
    return SimpleNamespace(rna=rna, meth=meth, clinical=clinical, counts=counts)


@pytest.fixture(scope="module")
def trained_lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("lab"))
        lab = write_lab()
        lab.result = run_mocat(
            "train", "--dataset", "lab", "--holdout", "0.3", *QUICK_OPTIONS, "--set", "k=100"
        )
        lab.directory = Path.cwd()
    return lab


@pytest.fixture
def lab(trained_lab, tmp_path):
    copy_project(trained_lab.directory, tmp_path)
    return trained_lab


def build_wide_table(**views):
    prefixed_tables = [table.add_prefix(f"{view}:") for view, table in views.items()]
    return pd.concat(prefixed_tables, axis=1).reset_index()


def test_training_logs_its_split_and_preprocessing_choices(lab):
    for expected in ("22 training and 9 test", "'=rare' has 4", "1 flat", "sample's depth", "whom"):
        assert expected in lab.result.stderr
    params = find_runs("parent")[0].data.params
    assert (params["transform.mirna"], params["kept.rna"]) == ("counts", "21")
    assert Model(MODEL_URIS[0]).info.holds_patients


@parametrize_models
def test_scoring_the_raw_files_reproduces_the_logged_metrics(lab, model):
    predictions = Model(model).predict("lab")
    info = Model(model).info
    assert predictions.index.tolist() == SAMPLES.tolist()
    assert (predictions["prediction"] == LABELS)[:27].mean() > 0.9
    assert "view mirna is missing" in predictions["warnings"]["000"]
    (split_path,) = Path("registry/runs").rglob("split.csv")
    split_table = read_csv_table(split_path).set_index("sample").rename({"'=1+1": "=1+1"})
    is_test = (split_table["split"] == "test")[SAMPLES]
    true_class_probabilities = [
        predictions[f"p_{label}"][sample] for sample, label in zip(SAMPLES, LABELS, strict=True)
    ]
    assert -np.log(true_class_probabilities)[is_test].mean() == pytest.approx(
        info.metrics["test_log_loss"], abs=1e-4
    )


def test_sample_ids_and_class_names_remain_strings(lab):
    rows = run_mocat("score", "lab").stdout.splitlines()
    assert [row.split(",")[0] for row in (rows[8], *rows[-2:])] == ["007", "NA", "'=1+1"]
    assert not any(cell.startswith("=") for row in rows for cell in row.split(","))


@parametrize_models
def test_swapped_alleles_give_the_same_scores(lab, model):
    expected = run_score_command("lab", model)
    is_swapped = np.arange(12) % 3 > 0
    write_plink(
        np.where(is_swapped, 2 - lab.counts, lab.counts),
        np.where(is_swapped, [["G"], ["A"]], [["A"], ["G"]]),
    )
    pd.testing.assert_frame_equal(run_score_command("lab", model), expected)
    snp_only_scores = run_score_command("lab/snp.bed", model)
    header = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT " + " ".join(SAMPLES)
    calls = np.array(["1/1", "0|1", "0/0"])[lab.counts.T.astype(int)]
    records = [
        f"1 {index + 1} rs{index} A G . . . GT {' '.join(row)}" for index, row in enumerate(calls)
    ]
    Path("new.vcf").write_text(
        "\n".join(["##fileformat=VCFv4.2", header, *records, ""]).replace(" ", "\t")
    )
    pd.testing.assert_frame_equal(run_score_command("new.vcf", model), snp_only_scores)
    write_plink(2 - lab.counts, (["A"] * 12, ["G"] * 12))
    assert (
        run_score_command("lab/snp.bed", model)["p_a"] - snp_only_scores["p_a"]
    ).abs().max() > 0.2


def test_the_bundle_takes_raw_values_and_minor_allele_counts(lab):
    info = Model().info
    counted_alleles = np.array([pair[0] for pair in info.schema.get_coding("snp").alleles])
    minor_allele_counts = np.where(counted_alleles == "A", lab.counts, 2 - lab.counts)
    assert {"A", "G"} == set(counted_alleles)
    rows = build_wide_table(
        rna=lab.rna, snp=pd.DataFrame(minor_allele_counts, SAMPLES, info.views["snp"])
    )
    path, _ = find_bundle(MODEL_URIS[0])
    features = rows.reindex(columns=info.schema.columns).to_numpy(np.float32)
    (probabilities,) = onnxruntime.InferenceSession(path).run(
        ["probabilities"], {"features": features}
    )
    Path("two.yaml").write_text("views: {rna: lab/rna.tsv.gz, snp: lab/snp.bed}")
    np.testing.assert_allclose(
        probabilities, run_score_command("two.yaml").filter(like="p_"), atol=1e-6
    )


@parametrize_models
def test_scores_are_invariant_to_table_layout_and_batch_size(lab, model):
    rows = build_wide_table(rna=lab.rna, meth=lab.meth, clinical=lab.clinical[["age", "site"]])
    expected = run_score_command(rows, model)
    shuffled = rows.sample(frac=1, axis=1, random_state=0).assign(note="free, text")
    shuffled.to_parquet("rows.parquet")
    rows.set_index("sample").T.to_csv("turned.csv")
    r_style_rows = rows.rename(columns=lambda name: name.replace(":", ".").replace("-", "."))
    upper_case_rows = rows.rename(columns=str.upper).replace("Lung", "LUNG")
    for variant in (shuffled, "rows.parquet", "turned.csv", r_style_rows, upper_case_rows):
        pd.testing.assert_frame_equal(run_score_command(variant, model), expected, atol=1e-5)
    pd.testing.assert_frame_equal(run_score_command(rows[:1], model), expected[:1], atol=1e-5)


def test_unsupported_input_causes_a_warning_or_an_error(lab):
    rows = build_wide_table(rna=lab.rna, meth=lab.meth, clinical=lab.clinical[["age", "site"]])
    rows.loc[0, "clinical:site"] = "Brain"
    rows.loc[1, [f"meth:cg{index}" for index in range(4)]] = np.nan
    warnings = run_score_command(rows)["warnings"]
    assert "clinical:site has a rare or unknown category" in warnings[0]
    assert "view meth is not used, as 40% of it is missing" in warnings[1]
    assert "has Brain, Skin, which the model does not know" in run_mocat("score", "rows.csv").stderr
    build_wide_table(meth=np.log2(lab.meth / (1 - lab.meth))).to_csv("m.csv", index=False)
    assert "takes the raw values of 'meth'" in get_error_message("score", "m.csv")
    nibabel.Nifti1Image(np.ones((2, 2, 2)), 2 * np.eye(4)).to_filename("lab/maps/000.nii.gz")
    assert "not on the model's grid" in get_error_message("score", "lab")
    assert "overwrite" in get_error_message(
        "score", "lab/cohort.yaml", "-o", "lab/meth.csv", status=2
    )


def test_manifest_missing_value_codes_apply_to_their_view_in_any_file(lab):
    rows = build_wide_table(rna=lab.rna.astype(object), meth=lab.meth)
    rows.loc[0, ["rna:Gene-0", "rna:Gene-1", "meth:cg0"]] = 0.5, "lost", 0.5
    assert "2 missing values imputed in rna" in run_score_command(rows)["warnings"][0]
    assert "meth" not in run_score_command(rows)["warnings"][0]


def test_predict_accepts_dataframes_with_any_index_and_series(lab):
    model = Model()
    rows = build_wide_table(rna=lab.rna).rename(columns={"sample": "patient_id"})
    expected = model.predict(rows)
    with pytest.raises(MocatError, match="a header but no rows"):
        model.predict(lab.rna.rename_axis(None)[:0])
    assert model.predict(rows.iloc[[5, 2]]).index.tolist() == ["005", "002"]
    pd.testing.assert_frame_equal(model.predict(lab.rna.iloc[3]), expected[3:4], atol=1e-5)
    assert (
        model.predict(rows.assign(visit=1).set_index(["patient_id", "visit"])).index[0] == "000|1"
    )


def test_evaluate_excludes_new_samples_of_training_groups(lab):
    (lab.rna + 1).rename(index="second{}".format).to_csv("rna.csv")
    labels = lab.clinical[["label", "group"]].rename(index="second{}".format)
    labels.to_csv("labels.csv")
    Path("later.yaml").write_text("labels: labels.csv\nviews: {rna: rna.csv}")
    assert "trained on 22 patients" in run_mocat("evaluate", "later.yaml").stderr


def test_score_reads_gzip_and_parquet_from_stdin(lab):
    rows = build_wide_table(rna=lab.rna)
    for content in (gzip.compress(rows.to_csv(index=False).encode()), rows.to_parquet()):
        process = subprocess.run(
            [BIN_DIRECTORY / "mocat-score", "-"], input=content, capture_output=True, check=True
        )
        pd.testing.assert_series_equal(
            read_csv_table(io.BytesIO(process.stdout))["p_a"], run_score_command(rows)["p_a"]
        )


def test_single_sample_class_is_rejected_unless_excluded():
    run_mocat("data", "export", "demo", "cohort")
    labels = read_csv_table("cohort/labels.csv").drop(columns="split")
    labels.assign(label=["lone", *labels["label"][1:]]).to_csv("cohort/labels.csv", index=False)
    assert "'lone' has 1" in get_error_message("train", "--dataset", "cohort")
    manifest = "labels: {file: labels.csv, classes: [case, control]}\nviews: {rna: rna.csv}"
    Path("cohort/cohort.yaml").write_text(manifest)
    assert "199 labelled samples" in run_mocat("data", "check", "cohort").stdout


@pytest.mark.slow
def test_training_on_one_view_of_68_patients_by_27000_features_with_missing_values():
    generator = np.random.default_rng(0)
    labels = pd.Series(np.arange(68) % 2, np.arange(68) + 100)
    values = generator.normal(size=(68, 27_000))
    values[:, :30] += 1.5 * labels.to_numpy()[:, None]
    values[generator.random(values.shape) < 0.1] = np.nan
    rna = pd.DataFrame(values, labels.index).add_prefix("g")
    quick_options = {"trials": 2, "settings": {"steps": 40}, "device": "cpu"}
    result = train({"rna": rna.T}, labels[::-1], holdout=0.3, **quick_options)
    assert (result.metrics.loc["auc", "value"] > 0.95).all()
    held_out = rna[(result.split == "test").to_numpy()]
    for kind, title in (("mocat", "MOCAT"), ("mmn", "Fused network")):
        model = result.models[kind]
        assert len({f"g{index}" for index in range(30)} & set(model.info.views["rna"])) >= 27
        predictions = model.predict(held_out)
        is_correct = predictions["prediction"].to_numpy() == labels[held_out.index].astype(str)
        assert is_correct.mean() == pytest.approx(result.metrics.loc[("accuracy", title), "value"])
        pd.testing.assert_frame_equal(Model(model.name).predict({"rna": held_out}), predictions)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": ["a", "b"]}, "as a pandas Series"),
        ({"labels": None}, "with labels"),
        ({"views": {"v": np.ones((2, 2))}}, "must be a pandas DataFrame"),
        ({"views": {"v": pd.DataFrame({"sex": ["f", "m"]}, ["x", "y"])}}, "dtype 'category'"),
        ({"views": {"v": pd.Series({"a": 1.0}, name="nobody")}}, "no labelled sample"),
        ({"trials": 0}, "trials"),
        ({"holdout": 30}, "must be a fraction"),
    ],
)
def test_api_rejects_invalid_arguments_with_an_explanation(arguments, message):
    valid_arguments = {
        "views": {"v": pd.DataFrame({"g": [1, 2]}, ["x", "y"])},
        "labels": {"x": "a", "y": "b"},
    }
    with pytest.raises(MocatError, match=message):
        train(**valid_arguments | arguments)


@pytest.mark.slow
def test_tcga_download_trains_from_a_drafted_manifest(real):
    run_mocat("data", "init", real("miniACC"), "--label", "C1A.C1B", "-o", "m.yaml")
    result = train("m.yaml", trials=2, settings={"steps": 40}, device="cpu")
    assert (len(result.split), len(result.model.info.views)) == (78, 5)
    assert result.metrics.loc[("accuracy", "MOCAT"), "value"] > 0.8
    for model in MODEL_URIS:
        predictions = run_score_command("m.yaml", model.replace("/prod", "/1")).set_index("sample")
        assert predictions["prediction"][result.split.index].notna().all()


@pytest.mark.slow
def test_tcga_vital_status_is_drafted_as_survival(real):
    run_mocat("data", "init", real("LUAD_rppa"), "--label", "vital_status", "-o", "m.yaml")
    options = {"trials": 2, "settings": {"steps": 40}, "device": "cpu"}
    # 147 of 395 censored patients have no follow-up time, against 27 of 127 who died.
    with pytest.raises(MocatError, match="depends on the outcome"):
        train("m.yaml", **options)
    result = train("m.yaml", accept=["outcome_dependent_loss"], **options)
    assert (len(result.split), len(result.model.info.views)) == (348, 1)
    for model in MODEL_URIS:
        # Use version 1: the models may not beat the null model, and then have no prod alias.
        predictions = run_score_command("m.yaml", model.replace("/prod", "/1")).set_index("sample")
        assert predictions["risk"][result.split.index].notna().all()
