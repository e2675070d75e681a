"""`evaluate` on several cohorts, with the clinical model, published scores and alignment."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.commands import find_runs, get_error_message, read_csv_table, run_mocat
from support.pooled_cohorts import GENES, generate_tables, write_cohort
from support.projects import copy_project

import mocat_mlops
from mocat_mlops.evaluation import intervals

pytestmark = pytest.mark.slow

MODEL = "ov-linear/1"
CLINICAL_MODEL = "ov-clinical/1"
CLINICAL_COLUMNS = ["age", "stage", "grade", "debulking"]


def generate_cohort(name, seed, patient_count=80):
    """Return tables in which age, as well as the first ten genes, predicts survival."""
    clinical, expression = generate_tables(name, patient_count, seed)
    clinical["age"] += 8 * (clinical["os_days"] < 800)
    return clinical, expression


def compute_concordance(clinical, risk):
    times = clinical["os_days"].to_numpy()
    has_event = (clinical["vital_status"] == "deceased").to_numpy()
    is_earlier = (times[:, None] < times) | ((times[:, None] == times) & ~has_event)
    risk = np.asarray(risk)
    return (np.sign(risk[:, None] - risk)[is_earlier & has_event[:, None]].mean() + 1) / 2


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for seed, name in enumerate(["dev", "first", "second"]):
            write_cohort(name, *generate_cohort(name, seed))
        settings = {"steps": 20, "members": 1, "components": 8}
        training = mocat_mlops.train("dev", name="ov", trials=1, jobs=1, settings=settings)
    return SimpleNamespace(directory=directory, training=training)


@pytest.fixture(autouse=True)
def copy_study(study, tmp_path, monkeypatch):
    copy_project(study.directory, tmp_path)
    monkeypatch.setattr(intervals, "BOOTSTRAP_RESAMPLE_COUNT", 200)


def test_training_returns_out_of_fold_predictions_and_one_row_for_each_metric(study):
    predictions = study.training.predictions.query("model == 'ov-clinical'")
    assert len(set(predictions["sample"])) == len(predictions) == 80
    assert set(predictions["split"]) == {"out of fold"}
    metric_names = study.training.metrics.index.unique("metric")
    assert "c_index" in metric_names
    assert not metric_names.str.contains("^cv_|_low$|_high$").any()


def test_the_clinical_model_takes_only_clinical_columns(study):
    clinical, _ = generate_cohort("first", 1)
    model = study.training.models["clinical"]
    predictions = model.predict(clinical[CLINICAL_COLUMNS])
    assert list(model.info.views) == ["clinical"]
    assert set(predictions["warnings"]) == {""}
    assert compute_concordance(clinical, predictions["risk"]) > 0.5
    assert "age" in model.formula().to_csv()


def test_cohorts_are_pooled_with_paired_gains_and_published_scores(study):
    Path("validation.yaml").write_text("cohorts: [first, second, dev]")
    signature = pd.DataFrame({"feature": [*GENES[:5], "ABSENT"], "coefficient": 1})
    signature.to_csv("signature.csv", index=False)
    clinical, expression = generate_cohort("first", 1)
    clinical["age"][:60].rename("score").to_csv("score.csv")
    options = ("--model", MODEL, "--compare", "signature.csv;score.csv", "--horizon", "365")
    result = run_mocat("evaluate", "validation.yaml", *options, "-o", "out")

    metrics = read_csv_table("out/metrics.csv").set_index(["cohort", "model"])
    first = metrics.loc["first"]
    assert list(first.index) == [MODEL, CLINICAL_MODEL, "signature.csv", "score.csv"]
    risks = {
        CLINICAL_MODEL: study.training.models["clinical"].predict("first")["risk"],
        "signature.csv": expression[GENES[:5]].sum(axis=1),
    }
    for label, risk in risks.items():
        expected = compute_concordance(clinical, risk)
        assert first.loc[label, "test_c_index"] == pytest.approx(expected, abs=1e-3)
    gains = first["test_c_index"] - first.loc[CLINICAL_MODEL, "test_c_index"]
    assert first.loc[MODEL, "test_c_index_gain"] == pytest.approx(gains[MODEL], abs=1e-5)
    assert first.loc["score.csv", "patients"] == 60

    pooled = metrics.loc["pooled", MODEL]
    cohort_gains = metrics.xs(MODEL, level="model").loc[["first", "second"], "test_c_index_gain"]
    assert cohort_gains.min() < pooled["test_c_index_gain"] < cohort_gains.max()
    assert (pooled["patients"], pooled["omics_verdict"]) == (160, "adds")
    assert pooled["test_auc_at_365_low"] > 0.5
    stdout = " ".join(result.stdout.split())
    for expected in (
        "The omics add to the clinical variables across the 2 cohorts",
        "cohort dev is not pooled, as the model has seen its patients",
        "lacks 1 of the 6 features of signature.csv (ABSENT)",
        "score.csv is not tested in second",
    ):
        assert expected in stdout
    assert Path("out/figures/forest.svg").is_file()
    (run,) = find_runs("evaluation")
    assert run.data.metrics["test_c_index"] == pytest.approx(pooled["test_c_index"], abs=1e-5)


def test_no_cohort_or_patient_is_silently_dropped_or_counted_twice():
    clinical, expression = generate_cohort("first", 1)
    write_cohort("renamed", clinical.add_prefix("x", axis=0), expression.add_prefix("x", axis=0))
    write_cohort("other_genes", clinical, expression.add_prefix("probe"))
    for cohort, cause in (("renamed", "would count twice"), ("other_genes", "no column is")):
        message = get_error_message("evaluate", "--model", MODEL, "first", cohort)
        assert f"The cohort {cohort} cannot be evaluated" in message
        assert cause in message


def test_alignment_registers_nothing_and_equals_an_adaptation_with_the_same_comparator():
    clinical, expression = generate_cohort("lab", 5)
    write_cohort("lab", clinical, expression * np.geomspace(0.3, 3, len(GENES)) + 4)
    versions = run_mocat("models", "list").stdout
    evaluation = mocat_mlops.evaluate(MODEL, "lab", align=True)
    assert run_mocat("models", "list").stdout == versions
    assert "aligned to lab without labels, for this evaluation only" in evaluation.conclusion[2]

    adapted = mocat_mlops.adapt(MODEL, "lab", name="lab", no_labels=True, prevalence="training")
    expected = compute_concordance(clinical, adapted.model.predict("lab")["risk"])
    assert evaluation.metrics["test_c_index"][0] == pytest.approx(expected)
    views = {"expression": expression, "clinical": clinical[CLINICAL_COLUMNS]}
    outcomes = {"time": clinical["os_days"], "event": clinical["vital_status"] == "deceased"}
    metrics = mocat_mlops.evaluate(adapted.model, views, **outcomes).metrics
    assert metrics["model"].tolist() == ["lab/1", CLINICAL_MODEL]


def test_a_cohort_without_clinical_variables_gets_no_verdict_on_the_omics():
    manifest = Path("first/cohort.yaml")
    manifest.write_text(manifest.read_text().partition("  clinical:")[0])
    evaluation = mocat_mlops.evaluate(MODEL, "first")
    assert evaluation.omics_verdict is None
    assert evaluation.metrics["model"].tolist() == [MODEL]
    assert "lack the clinical variables" in evaluation.conclusion[1]
