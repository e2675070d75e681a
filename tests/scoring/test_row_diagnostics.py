"""Per-row scoring output: prediction sets, drift warnings and explanations."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from support.commands import (
    MODEL_URIS,
    find_runs,
    get_error_message,
    get_mlflow_client,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.model_fitting import fit_preprocessing

from mocat_mlops import Model
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.split import choose_split
from mocat_mlops.drift.row_drift import DriftMonitor, DriftThresholds, fit_thresholds
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.drift import DriftStatistics
from mocat_mlops.reports.model_card import render_model_card
from mocat_mlops.scoring.explain import Explainer
from mocat_mlops.stored_format import decode_record
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.training.training_data import TrainingData

pytestmark = pytest.mark.usefixtures("project")
for_each_model = pytest.mark.parametrize("model", MODEL_URIS)


def get_view_columns(rows, view):
    return [name for name in rows if name.startswith(f"{view}:")]


@for_each_model
def test_prediction_sets_contain_the_prediction_grow_with_coverage_and_match_logged_coverage(model):
    labels = read_csv_table("cohort/labels.csv").set_index("sample")["label"]
    default_output = run_score_command(model=model)
    wide_output = run_score_command("cohort/input.csv", model, "--coverage", "0.99")
    default_sets = [set(cell.split("|")) for cell in default_output["prediction_set"]]
    wide_sets = [set(cell.split("|")) for cell in wide_output["prediction_set"]]
    for prediction, default_set, wide_set in zip(
        default_output["prediction"], default_sets, wide_sets, strict=True
    ):
        assert {prediction} <= default_set <= wide_set
    assert sum(map(len, default_sets)) < sum(map(len, wide_sets))
    covered = [
        labels[sample] in prediction_set
        for sample, prediction_set in zip(default_output["sample"], default_sets, strict=True)
    ]
    assert np.mean(covered) == pytest.approx(Model(model).info.metrics["test_coverage"])


def test_ensemble_is_the_weighted_mean_of_its_members(demo):
    info = Model(MODEL_URIS[2]).info
    is_test = choose_split(demo, 0).is_test
    members = {
        "mocat": run_score_command()["p_case"],
        "mmn": run_score_command(model=MODEL_URIS[1])["p_case"],
    }
    training_data = TrainingData(demo, is_test, seed=0)
    for linear in Model(MODEL_URIS[2]).pipeline()[-1].estimators[2:]:
        linear.fit(training_data.standardise_rows(), training_data.y)
        members[linear.name] = linear.predict_proba(
            training_data.standardise_rows(demo.values[is_test])
        )[:, 0]
    weighted_sum = sum(
        info.settings[f"weight.{name}"] * probabilities for name, probabilities in members.items()
    )
    expected = special.expit(special.logit(weighted_sum) / info.settings["temperature"])
    np.testing.assert_allclose(
        run_score_command(model=MODEL_URIS[2])["p_case"], expected, atol=1e-3
    )


def test_drift_statistics_are_distance_spread_and_slope_of_observed_values():
    rng = np.random.default_rng(0)
    mean = rng.normal(8, 3, 200)
    scale = rng.uniform(0.5, 2, 200)
    row = rng.normal(1, 2, 200) + mean / 2
    is_observed = rng.random(200) < 0.7
    z_scores = torch.tensor((row - mean) / scale * is_observed)[None].float()
    drift_module = DriftStatistics(torch.tensor(mean), torch.tensor(scale))
    _, statistics = drift_module(z_scores, torch.tensor(is_observed)[None].float())
    training_spread = np.sqrt(mean[is_observed].var() + np.mean(scale[is_observed] ** 2))
    distance = np.sqrt(np.mean(((row - mean) / scale)[is_observed] ** 2))
    slope = stats.linregress(mean[is_observed], row[is_observed]).slope
    expected = [distance, row[is_observed].std() / training_spread, slope]
    np.testing.assert_allclose(statistics[0], expected, atol=0.01)


def test_only_the_outlier_row_gets_a_warning(rows):
    rows.loc[7, get_view_columns(rows, "rna")] += 6
    warnings = run_score_command(rows)["warnings"]
    assert warnings.pop(7) == "view rna is far from the training data: check its scale"
    assert set(warnings) == {""}


@pytest.mark.parametrize("row_count", [1, 60])
@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda meth, rna: 2**meth, id="counts for logs"),
        pytest.param(lambda meth, rna: special.expit(meth - 6), id="betas for M-values"),
        pytest.param(lambda meth, rna: rna[:, :80], id="swapped"),
    ],
)
def test_mismatched_view_is_rejected_unless_forced(rows, corrupt, row_count):
    rows = rows[:row_count].copy()
    meth_columns = get_view_columns(rows, "meth")
    rna_columns = get_view_columns(rows, "rna")
    rows[meth_columns] = corrupt(rows[meth_columns].to_numpy(), rows[rna_columns].to_numpy())
    assert (
        run_score_command(rows, MODEL_URIS[0], "--force")["warnings"]
        .str.contains("meth is far")
        .all()
    )
    assert re.search(
        r"View 'meth'.* expects about .* --force", get_error_message("score", "rows.csv")
    )


def is_view_rejected(training_rows, new_rows):
    """Return whether a drift monitor fitted on `training_rows` rejects `new_rows`."""
    training_rows = torch.tensor(training_rows, dtype=torch.float32)
    new_rows = torch.tensor(new_rows, dtype=torch.float32)
    preprocessor = fit_preprocessing(training_rows)
    training_drift = preprocessor.transform_rows(training_rows).drift[:, 0].numpy()
    new_drift = preprocessor.transform_rows(new_rows).drift[:, 0].numpy()
    monitor = DriftMonitor(
        "v", fit_thresholds(training_drift, training_drift, training_rows.numpy())
    )
    observed_counts = np.full(len(new_rows), new_rows.shape[1])
    monitor.add_rows(new_drift, observed_counts, np.ones(len(new_rows), bool), new_rows.numpy())
    return bool(monitor.find_rejection_reason({}))


def test_failed_training_assays_do_not_mask_a_scale_mismatch():
    rng = np.random.default_rng(0)
    m_values = rng.normal(0, 2, 500) + rng.normal(0, 0.7, (110, 500))
    m_values[:2] = rng.normal(0, 0.1, (2, 500))
    assert is_view_rejected(m_values[:100], special.expit(m_values[100:]))
    assert not is_view_rejected(m_values[:100], m_values[100:])


def test_patients_with_a_rare_mutation_are_not_outliers():
    mutations = np.zeros((70, 50), np.float32)
    mutations[np.random.default_rng(0).integers(15, size=50), np.arange(50)] = 1
    cohort = generate_cohort(patient_count=70, sizes={"genes": 50})
    metadata_builder = BundleMetadataBuilder(
        TrainingData(replace(cohort, values=mutations), np.zeros(70, bool), 0)
    )
    thresholds = decode_record(DriftThresholds, metadata_builder._thresholds["genes"])
    statistics = metadata_builder.module(torch.tensor(mutations))[2][:, 0].numpy()
    assert not thresholds.mark_outliers(statistics, np.full(70, 50)).any()
    assert thresholds.mark_outliers(
        metadata_builder.module(torch.ones(1, 50))[2][:, 0].numpy(), np.full(1, 50)
    ).all()


def test_single_row_is_checked_in_a_low_dimensional_or_sparse_view():
    rng = np.random.default_rng(0)
    log_values = rng.normal(8, 1, (100, 15))
    mutations = rng.random((100, 100)) < 0.2
    assert is_view_rejected(log_values, 2 ** log_values[:1])
    assert not is_view_rejected(mutations, np.zeros((1, 100)))
    assert is_view_rejected(mutations, log_values[:1].repeat(7, 1)[:, :100])


def test_a_view_that_is_mostly_unmatched_can_be_forced(rows):
    rows = rows.drop(columns=get_view_columns(rows, "rna")[:90])
    assert (
        "90 missing values imputed in rna"
        in run_score_command(rows, MODEL_URIS[0], "--force")["warnings"][0]
    )
    assert "only 30 of this model's 120 'rna'" in get_error_message("score", "rows.csv")


@for_each_model
def test_explanations_equal_the_effect_of_dropping_each_view_or_feature(rows, model):
    rows = rows.set_index("sample")[:12]
    model = Model(model)
    rows.loc[rows.index[0], get_view_columns(rows, "mirna")] = np.nan
    predictions = model.predict(rows, explain=True)
    pd.testing.assert_frame_equal(predictions.iloc[:, :7], model.predict(rows))

    def compute_log_odds_drop(dropped_columns):
        occluded = model.predict(rows.drop(columns=dropped_columns))["p_case"]
        sign = np.where(predictions["prediction"] == "case", 1, -1)
        return (special.logit(predictions["p_case"]) - special.logit(occluded)) * sign

    np.testing.assert_allclose(
        predictions["contribution_rna"],
        compute_log_odds_drop(get_view_columns(rows, "rna")),
        atol=2e-3,
    )
    assert predictions["contribution_mirna"].isna().tolist() == [True] + [False] * 11
    top_features_by_row = [
        re.findall(r"(\S+) \(([+.\d]+)\)", cell) for cell in predictions["top_features"]
    ]
    feature, contribution = top_features_by_row[1][0]
    assert float(contribution) == pytest.approx(compute_log_odds_drop([feature]).iloc[1], abs=2e-3)
    assert np.mean(["marker" in top_features[0][0] for top_features in top_features_by_row]) > 0.4

    explainer = Explainer(Bundle(find_bundle(model.name)[0]))
    is_in_exact_top = []
    for row, is_control, top_features in zip(
        rows.to_numpy(np.float32),
        predictions["prediction"] == "control",
        top_features_by_row,
        strict=True,
    ):
        effects = explainer.compute_contributions(
            row, *explainer.outcome.components, int(is_control), range(len(row))
        )
        exact_top = rows.columns[np.argsort(-effects)[:5]]
        is_in_exact_top += [name in exact_top for name, _ in top_features]
    assert np.mean(is_in_exact_top) > 0.95


def test_logged_batch_has_counts_and_drift_but_no_sample_ids(rows):
    rows.loc[7, get_view_columns(rows, "rna")] += 6
    predictions = run_score_command(rows, MODEL_URIS[0], "--log")
    (run,) = find_runs("scoring")
    expected = {"rows": 60, "rows_with_warnings": 1, "drift_far_rows.rna": 1, "drift_rows.meth": 60}
    assert run.data.metrics.items() >= expected.items()
    assert run.data.metrics["predicted.case"] == (predictions["prediction"] == "case").sum()
    assert (run.info.status, run.data.params["model"]) == ("FINISHED", "mocat/1")
    assert "synthetic-" not in str(run)
    assert not get_mlflow_client().list_artifacts(run.info.run_id)


def test_evaluate_excludes_training_patients_by_id_or_by_values():
    expected = Model().info.metrics
    for _ in ("their own ids", "other ids"):
        result = run_mocat("evaluate", "--model", MODEL_URIS[0], "cohort")
        assert "trained on 140 patients of this cohort" in result.stderr
        assert "60 patients" in result.stdout
        logged_metrics = find_runs("evaluation")[-1].data.metrics
        for name in ("accuracy", "auc_low", "tpr", "log_loss", "coverage", "calibration_error"):
            assert logged_metrics[f"test_{name}"] == pytest.approx(
                expected[f"test_{name}"], abs=1e-4
            )
        for path in Path("cohort").iterdir():
            path.write_text(path.read_text().replace("synthetic-", "renamed-"))


def test_evaluate_on_training_patients_only_logs_no_test_metric():
    labels = read_csv_table("cohort/labels.csv").query("split == 'train'").copy()
    labels.loc[labels.index[:3], "label"] = "other"
    labels.to_csv("cohort/labels.csv", index=False)
    result = run_mocat("evaluate", "cohort")
    assert "137 patients that it was trained on" in result.stdout
    assert "does not know the label 'other': 3" in result.stderr
    assert not [name for name in find_runs("evaluation")[0].data.metrics if name.startswith("test")]
    labels.assign(label="G2").to_csv("cohort/labels.csv", index=False)
    assert "classes case, control. Its labels are G2" in get_error_message("evaluate", "cohort")


def test_model_card_escapes_user_text():
    info = Model(MODEL_URIS[1]).info
    description = get_mlflow_client().get_model_version("mocat-mmn", "1").description
    assert description == render_model_card(info)
    low, high = (info.metrics[f"test_auc_{end}"] for end in ("low", "high"))
    for expected in ("research use only", f"{low:.3f} to {high:.3f}", "**rna**: 120", "It holds"):
        assert expected in description
    card_with_markup = render_model_card(
        replace(info, outcome=Classification(["<img src=x>", "[a](b) | *c*\n# d"]))
    )
    assert not re.search(r"<img|\]\(|\*c\*|\n# d", card_with_markup)


def test_rescaled_file_is_rejected_even_without_outlier_rows(rows):
    monitor = DriftMonitor("rna", Model().info.drift_thresholds["rna"])
    monitor.thresholds = replace(monitor.thresholds, distance=np.inf, spread=None)
    raw = rows[get_view_columns(rows, "rna")].to_numpy(np.float32) * 0.45
    assert not monitor.add_rows(np.ones((60, 3)), np.full(60, 120), np.ones(60, bool), raw).any()
    assert re.search(r"'rna' is on another scale.* 0\.4\d times", monitor.find_rejection_reason({}))
    rows[get_view_columns(rows, "rna")] = raw
    assert (
        run_score_command(rows, MODEL_URIS[0], "--force")["warnings"]
        .str.contains("another scale")
        .all()
    )
