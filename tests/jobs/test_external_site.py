"""`adapt`, `evaluate` and `promote --on` at a site whose RNA values are scaled and shifted."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import outcome_files
from support.commands import (
    MODEL_URIS,
    QUICK_OPTIONS,
    REPOSITORY,
    find_runs,
    get_error_message,
    get_mlflow_client,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.projects import strengthen_test_markers

import mocat_mlops
from mocat_mlops import Model


def normalise_whitespace(text):
    return " ".join(text.split())


def write_lab(directory, patient_slice=slice(None), labelled_count=60, distort_rna=True):
    """Write `patient_slice` of the demo's test patients under new ids, and return their labels."""
    test_rows = read_csv_table("cohort/labels.csv").query("split == 'test'")
    labels = test_rows.set_index("sample")["label"][patient_slice]
    Path(directory).mkdir()
    for view in ("meth", "mirna", "rna"):
        rows = read_csv_table(f"cohort/{view}.csv").set_index("sample").loc[labels.index]
        if view == "rna" and distort_rna:
            generator = np.random.default_rng(0)
            rows = rows * generator.uniform(0.5, 2, 120) + generator.normal(10, 5, 120)
        rows.rename(index="new-{}".format).to_csv(f"{directory}/{view}.csv")
    labels = labels.rename(index="new-{}".format)
    if labelled_count:
        labels[:labelled_count].to_csv(f"{directory}/labels.csv")
    return labels


def test_unsuitable_cohort_is_rejected_before_an_adaptation_run_starts(project):
    def get_adapt_error(directory, *options):
        return get_error_message("adapt", directory, "--name", "theirs", *options)

    write_lab("few", slice(8))
    assert "too few patients to adapt to: 8" in get_adapt_error("few")
    labels = write_lab("lab")
    labels[labels == "case"].to_csv("lab/labels.csv")
    assert "one class only ('case')" in get_adapt_error("lab")
    labels.replace("control", "well").to_csv("lab/labels.csv")
    assert "does not know the label 'well'" in normalise_whitespace(get_adapt_error("lab"))
    labels.rename(index="other-{}".format).to_csv("lab/labels.csv")
    for message in (get_adapt_error("lab"), get_error_message("evaluate", "lab")):
        assert "60 with no row in the table of labels (new-" in normalise_whitespace(message)
        assert "60 with no values in the model's views (other-" in normalise_whitespace(message)
    assert "format 1" in get_adapt_error(
        "lab", "--model", REPOSITORY / "tests/fixtures/format1.onnx"
    )
    assert "another task" in get_adapt_error("lab", "--no-labels", "--name", "mocat-mmn")
    read_csv_table("lab/rna.csv").iloc[:, :30].to_csv("lab/rna.csv", index=False)
    assert "--shared-with" in get_adapt_error("lab")
    assert not find_runs("adaptation")


def test_evaluate_reports_the_reason_for_each_excluded_sample(project):
    labels = write_lab("lab", distort_rna=False)
    labels.iloc[:3] = "adenoma"
    labels.iloc[3:5] = None
    labels.iloc[5] = "other"
    labels = pd.concat([labels[:-4], pd.Series({"ghost": "case"})])
    labels.rename_axis("sample").rename("label").to_csv("lab/labels.csv")
    Path("lab/cohort.yaml").write_text(
        "labels: {file: labels.csv, classes: [case, control, other]}\nviews: {rna: rna.csv}"
    )
    result = run_mocat("evaluate", "lab", "-o", "metrics.csv")
    for expected in (
        "no row in the table of labels: 4",
        "does not keep their label: 3",
        "with no label: 2",
        "does not know the label 'other': 1",
        "no values in the model's views: 1 (ghost)",
    ):
        assert expected in result.stderr
    assert "'meth' is absent from 50 rows" in normalise_whitespace(result.stdout)
    assert read_csv_table("metrics.csv")["model"].tolist() == ["mocat/1"]


@pytest.mark.slow
def test_evaluate_gives_a_verdict_per_model_and_reports_constant_predictions(project):
    strengthen_test_markers()
    write_lab("same", distort_rna=False)
    stdout = normalise_whitespace(
        run_mocat("evaluate", "same", "--model", ";".join(MODEL_URIS[::2]), "-o", "out").stdout
    )
    for expected in ("mocat/1 transfers well", "It beats the null model", "It claimed accuracy"):
        assert expected in stdout
    assert "Nothing was imputed. No view was found to have drifted." in stdout
    assert read_csv_table("out/metrics.csv")["model"].tolist() == ["mocat/1", "mocat-ensemble/1"]
    assert "Calibration" in Path("out/report.html").read_text()
    assert len(find_runs("evaluated")) == 2
    assert "transfers well" in find_runs("evaluation")[0].data.tags["mlflow.note.content"]
    for view in ("meth", "mirna", "rna"):
        rows = read_csv_table(f"same/{view}.csv").set_index("sample")
        rows.iloc[:, 1:6:2] += 5 * rows.std().iloc[1:6:2]  # the markers of controls
        rows.iloc[:, 0:6:2] -= 5 * rows.std().iloc[0:6:2]
        rows.to_csv(f"same/{view}.csv")
    stdout = normalise_whitespace(run_mocat("evaluate", "same").stdout)
    for expected in ("transfers poorly", "calls everyone 'control'", "clearly lower in accuracy"):
        assert expected in stdout
    assert "has shifted" in stdout


@pytest.mark.slow
def test_models_with_other_positive_classes_are_not_evaluated_together(project):
    run_mocat(
        "train", "--dataset", "cohort", "--name", "other", "--positive", "control", *QUICK_OPTIONS
    )
    message = normalise_whitespace(
        get_error_message("evaluate", "--model", "mocat/1;other/1", "cohort")
    )
    assert "positive class of mocat/1 is 'case', and that of other/1 is 'control'" in message


@pytest.mark.slow
def test_model_is_adapted_to_a_rejected_site_promoted_and_adapted_again(project):
    write_lab("first", slice(30), labelled_count=0)
    write_lab("later", slice(30, None))
    undistorted_probabilities = run_score_command()["p_case"].to_numpy()
    assert "mocat adapt" in get_error_message("score", "later")
    stdout = normalise_whitespace(
        run_mocat("adapt", "first", "--name", "mocat", "--prevalence", "training").stdout
    )
    assert "'rna' was aligned" in stdout
    assert "'meth' was left alone" in stdout
    predictions = run_score_command("later", "mocat/2")
    assert set(predictions["warnings"]) == {""}
    assert abs(predictions["p_case"] - undistorted_probabilities[30:]).mean() < 0.07
    assert "View 'rna'" in get_error_message("score", "--model", "mocat/2", "cohort")

    # prod rejects this site's data, but the candidate must still pass the log_loss rule.
    Path("registry/policy.yaml").write_text("same_scale: false")
    shutil.copytree("later", "mislabelled")
    labels = read_csv_table("later/labels.csv")
    labels.assign(label=labels["label"].to_numpy()[::-1]).to_csv(
        "mislabelled/labels.csv", index=False
    )
    assert "log_loss failed: prod refuses" in get_error_message(
        "models", "promote", "mocat", "--on", "mislabelled"
    )
    # Thirty patients show a significant gain only if their markers are strong.
    shutil.copytree("later", "clear")
    for view in ("meth", "mirna"):
        rows = read_csv_table(f"later/{view}.csv").set_index("sample")
        is_raised = (labels[["label"]] == "case").to_numpy() == (np.arange(6) % 2 == 0)
        rows.iloc[:, :6] += is_raised * rows.std().iloc[:6].to_numpy()
        rows.to_csv(f"clear/{view}.csv")
    assert "passed: prod refuses" in run_mocat("models", "promote", "mocat", "--on", "clear").stdout

    # Patients used only for unlabelled alignment can still supply labels for recalibration.
    write_lab("all", labelled_count=40)
    views = {
        view: read_csv_table(f"all/{view}.csv").set_index("sample") for view in Model().info.views
    }
    labels = read_csv_table("all/labels.csv").set_index("sample")["label"]
    second_adaptation = mocat_mlops.adapt("mocat/2", views, labels, name="twice")
    assert [step["parent"] for step in second_adaptation.model.info.lineage] == [
        "mocat/1",
        "mocat/2",
    ]
    assert second_adaptation.model.info.provenance["adaptation"] == "recalibrated"
    assert sum(map(len, second_adaptation.model.info.conformal)) == 40
    assert (
        second_adaptation.metrics.loc[("auc", "after"), "value"]
        == second_adaptation.model.info.metrics["cv_auc"]
        > 0.8
    )
    assert get_mlflow_client().get_model_version("twice", "1").tags["parent"] == "mocat/2"
    single_row_probabilities = second_adaptation.model.predict(
        {view: rows[:1] for view, rows in views.items()}
    )["p_case"]
    assert single_row_probabilities.iloc[0] == pytest.approx(
        second_adaptation.model.predict(views)["p_case"].iloc[0], abs=1e-5
    )
    # The parent's 140 training patients and the 40 labelled ones, matched by their values.
    assert "has seen them: 180" in run_mocat("evaluate", "--model", "twice/1", "cohort").stderr
    assert "20 patients that it was adapted to" in evaluate_on_all_patients()


def evaluate_on_all_patients():
    shutil.rmtree("all")
    write_lab("all")
    return run_mocat("evaluate", "--model", "twice/1", "all").stdout


@pytest.mark.slow
def test_every_kind_of_model_is_adapted_to_every_kind_of_outcome():
    source_cohort = outcome_files.write_cohort(outcome_files.JOINT, "ours")
    run_mocat("train", "--dataset", source_cohort, "--name", "m", "--panel", "8", *QUICK_OPTIONS)
    clinical, rna = outcome_files.generate_tables(100, seed=1)
    clinical[outcome_files.VIABILITY] += 15
    target_cohort = outcome_files.write_cohort(
        outcome_files.JOINT, "theirs", (clinical, rna * 3 + 20)
    )
    for suffix in ("", "-mmn", "-ensemble", "-linear", "-panel"):
        adaptation = mocat_mlops.adapt(f"m{suffix}/1", target_cohort, name=f"theirs{suffix}")
        metrics = adaptation.metrics["value"]
        assert metrics["mean_loss", "after"] < metrics["mean_loss", "before"] / 2
        assert abs(metrics[f"calibration_intercept.{outcome_files.VIABILITY}", "after"]) < 1
        assert "'clinical' was left alone" in adaptation.conclusion[0] or suffix == "-panel"
        assert (
            not adaptation.model.predict(target_cohort, horizons=[12])["warnings"]
            .str.contains("rna")
            .any()
        )
    assert sum(map(len, adaptation.model.info.views.values())) <= 8
    run_mocat("models", "export", "theirs-linear/1", "formula.csv")
    centres = read_csv_table("formula.csv").query("view == 'rna'")["centre"]
    assert centres.mean() == pytest.approx(20, abs=1)


@pytest.mark.slow
def test_an_inseparable_shift_registers_nothing_until_the_prevalence_is_given(project):
    labels = (
        read_csv_table("cohort/labels.csv").query("split == 'test'").set_index("sample")["label"]
    )
    rna = (
        read_csv_table("cohort/rna.csv").set_index("sample").loc[labels.index[labels == "control"]]
    )
    rna += np.random.default_rng(0).normal(size=120) * rna.std()
    Path("lab").mkdir()
    rna.rename(index="new-{}".format).to_csv("lab/rna.csv")
    command = ("adapt", "--model", "mocat-linear/1", "lab", "--name", "theirs")
    assert "--prevalence FRACTION" in normalise_whitespace(get_error_message(*command))
    assert not find_runs("adaptation")
    result = run_mocat(*command, "--prevalence", "0.05")
    assert "case 5%, control 95%" in normalise_whitespace(result.stdout)
    assert "stays a candidate" in result.stderr
    assert run_score_command("lab", "theirs/1")["p_case"].mean() == pytest.approx(0.05, abs=0.04)
    run_mocat("models", "export", "theirs/1", "adapted.onnx")
    run_mocat("models", "import", "adapted.onnx", "--name", "imported")
    assert get_model_aliases("theirs") == get_model_aliases("imported") == {"candidate": 1}
    write_lab("labelled")
    assert "add --no-labels" in get_error_message(
        "adapt", "labelled", "--name", "x", "--prevalence", "0.5"
    )
