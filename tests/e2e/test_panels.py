"""Feature panels and decision thresholds, from training to scoring new files."""

import re
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.commands import (
    REPOSITORY,
    get_error_message,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.mixed_cohort import (
    ALL_OUTCOMES,
    generate_patients,
    split_by_view,
    with_missing_values,
    write_study,
)
from support.projects import copy_project
from support.shell_examples import run_shell_examples

from mocat_mlops import Model
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.jobs.biomarkers import _match_cohort_to_model
from mocat_mlops.tracking.store import open_store

pytestmark = pytest.mark.slow

PANEL_URI = "registry:/mocat-panel/1"
FAST_OPTIONS = ("--trials", "1", "--set", "steps=10;members=1;components=8", "--jobs", "1")
OUTCOMES = ALL_OUTCOMES | {"numeric": ["purity", "viability"]}
PREDICTION_COLUMNS = ["p_case", "predicted_purity", "predicted_viability", "risk"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Train panels of size 10 (version 1) and 1 (version 2) on all rows; return the directory."""
    directory = tmp_path_factory.mktemp("panels")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        rows, labels = generate_patients(90, 0)
        write_study("study", with_missing_values(rows), labels, OUTCOMES)
        write_study("new", *generate_patients(80, 1), OUTCOMES)
        for size in (10, 1):
            run_mocat(
                "train", "--dataset", "study", "--panel", size, "--sensitivity", 0.95, *FAST_OPTIONS
            )
    return directory


@pytest.fixture(autouse=True)
def project_copy(study, tmp_path):
    copy_project(study, tmp_path)


@pytest.mark.parametrize(("version", "size"), [(1, 10), (2, 1)])
def test_panel_requires_only_its_selected_features(version, size):
    uri = f"registry:/mocat-panel/{version}"
    model = Model(uri)
    rows, labels = generate_patients(80, 1)
    features = model.info.schema.columns
    assert size / 2 < len(features) <= size
    run_mocat("models", "export", uri, "formula.csv")
    assert set(read_csv_table("formula.csv")["feature"].dropna().str.lstrip("'")) == set(features)
    expected = run_score_command(rows.reset_index(), uri)
    panel_rows = rows[features]
    is_detected = (rows["protein:ein é0"] > 0).to_numpy()  # as in all training patients but one
    assert expected["warnings"][is_detected].str.contains("far|scale|missing").sum() <= 1

    write_study("assay", panel_rows, labels, OUTCOMES)
    with open_store():
        pyfunc_model = mlflow.pyfunc.load_model(f"models:/mocat-panel/{version}")
    for predictions in (
        run_score_command(panel_rows.reset_index(), uri),
        run_score_command("assay", uri),
        run_score_command("new", uri),
        model.predict(panel_rows),
        model.predict(split_by_view(panel_rows)),
        model.predict(split_by_view(rows)),
        pyfunc_model.predict(panel_rows.reset_index()),
        pyfunc_model.predict(rows.reset_index()),
    ):
        assert_allclose(predictions[PREDICTION_COLUMNS], expected[PREDICTION_COLUMNS], atol=1e-5)
        assert predictions["prediction"].tolist() == expected["prediction"].tolist()
    for input_rows in (panel_rows, rows):
        assert_allclose(
            model.pipeline().predict(input_rows)[:, [0, 2, 3, 4]],
            expected[PREDICTION_COLUMNS],
            atol=1e-4,
        )
    assert "AUC" in run_mocat("evaluate", "--model", uri, "assay").stdout


def test_panel_with_different_views_can_be_promoted():
    large_panel, small_panel = (Model(f"registry:/mocat-panel/{number}").info for number in (1, 2))
    assert set(small_panel.views) < set(large_panel.views)
    assert get_model_aliases("mocat-panel")["prod"] == 1
    message = get_error_message("models", "promote", "mocat-panel", "--on", "new")
    # One feature predicts worse than ten, but no compatibility rule fails.
    assert re.findall(r"Rule (\w+) failed", message) == ["log_loss", "auc", "scaled_mse", "r2"]
    run_mocat("models", "promote", "mocat-panel", "--on", "new", "--force", "a cheaper assay")
    assert get_model_aliases("mocat-panel")["prod"] == 2


@pytest.mark.parametrize("name", ["mocat", "mocat-ensemble", "mocat-linear", "mocat-panel"])
def test_prediction_uses_the_threshold_for_single_rows_and_batches(name):
    model = Model(f"registry:/{name}/1")
    rows, _ = generate_patients(80, 1)
    batch = model.predict(rows)
    threshold = model.info.outcome.outcomes[0].threshold
    assert (batch["prediction"] == "case").equals(batch["p_case"] >= threshold)
    reclassified_samples = batch.index[(batch["p_case"] >= threshold) != (batch["p_case"] >= 0.5)]
    assert len(reclassified_samples)
    for sample in reclassified_samples[:3]:
        assert model.predict(rows.loc[[sample]])["prediction"].item() == batch["prediction"][sample]


@pytest.mark.parametrize(
    "model", ["registry:/mocat-linear/1", PANEL_URI, "registry:/mocat-panel/2"]
)
def test_biomarkers_reports_directions_for_a_model_without_holdout(model):
    options = ("--model", model, "--repeats", 2, "--top", 5, "--jobs", 1, "-o", "out")
    stdout = " ".join(run_mocat("biomarkers", "--dataset", "study", *options).stdout.split())
    for phrase in ("which is optimistic", "on the same patients", "--panel N"):
        assert phrase in stdout
    biomarkers = pd.read_csv("out/biomarkers.csv")
    informative_features = biomarkers[biomarkers["feature"].str.endswith(("é0", "age"))].set_index(
        "view"
    )
    assert len(informative_features)
    positive_direction = "higher in case; rises with purity; falls with viability; rises with risk"
    negative_direction = (
        "higher in control; falls with purity; rises with viability; falls with risk"
    )
    assert (
        informative_features["direction"].tolist()
        == np.where(
            informative_features.index == "meth", negative_direction, positive_direction
        ).tolist()
    )
    assert (informative_features["correlation_case"].abs() > 0.3).all()


def test_biomarkers_reselects_the_panel_from_all_features_with_the_same_labels():
    swapped_outcomes = OUTCOMES | {"numeric": OUTCOMES["numeric"][::-1]}
    cohort = open_cohort(str(write_study("swapped", *generate_patients(90, 0), swapped_outcomes)))
    aligned_cohort = _match_cohort_to_model(cohort, Model(PANEL_URI).pipeline()[-1], "")
    assert all(
        aligned_cohort.get_settings(view).max_features >= 30 for view in aligned_cohort.schema.views
    )
    assert_allclose(aligned_cohort.y, open_cohort("study").y)


def test_panels_guide_commands_export_and_score():
    page = (REPOSITORY / "docs/how-to/panels.md").read_text()
    run_shell_examples(re.search("(?s)```sh\n(.*?)```", page)[1])
    assert read_csv_table("formula.csv")["feature"].count() == 10
    assert len(read_csv_table("predictions.csv")) == len(read_csv_table(Path("cohort/input.csv")))
