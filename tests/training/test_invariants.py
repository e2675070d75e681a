"""The three invariants of docs/architecture.md."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from onnx import numpy_helper
from support import outcome_files
from support.commands import (
    MODEL_URIS,
    QUICK_OPTIONS,
    find_runs,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.mixed_cohort import create_mixed_cohort
from support.model_fitting import bind_estimator, make_trainer

from mocat_mlops import Model
from mocat_mlops.bundle import checksum
from mocat_mlops.bundle.session import CUDA_PROVIDER, Bundle
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.export.onnx_tracing import trace_models
from mocat_mlops.export.writer import check_bundle, export_bundle
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.stored_format import STORED_TYPES
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.training.panel import train_panel

NUMERIC_COLUMNS = ["confidence", "p_case", "p_control"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_gpu_build = pytest.mark.skipif(
    CUDA_PROVIDER not in onnxruntime.get_available_providers(), reason="needs `make gpu`"
)


ESTIMATORS = [MocatClassifier, MmnClassifier]


def train_and_export(cohort, estimator, is_test, head=None, device="cpu"):
    """Train and export `estimator`, and return its torch graph and its ONNX bundle."""
    model_trainer = replace(make_trainer(cohort, is_test, 1), device=device)
    trained = model_trainer.train_model(estimator)
    metadata_builder = BundleMetadataBuilder(model_trainer.data)
    info = metadata_builder.build_info(trained, "m", {})
    trained.estimator.head_ = head or trained.estimator.head_
    graph = metadata_builder.build_inference_module(trained)
    (proto,) = trace_models([graph], info.output_names, Path())
    export_bundle(proto, graph, info, cohort.values, Path("m.onnx"), {})
    return graph, Bundle(Path("m.onnx"), device)


@pytest.mark.parametrize("model", MODEL_URIS)
def test_score_is_independent_of_the_batch(project, model):
    rows = read_csv_table("cohort/input.csv")
    batch_scores = run_score_command(rows, model)[NUMERIC_COLUMNS]
    for row_indices in ([0], [41], [5, 3], list(range(59, 0, -2))):
        actual = run_score_command(rows.iloc[row_indices], model)[NUMERIC_COLUMNS]
        np.testing.assert_allclose(actual, batch_scores.iloc[row_indices], atol=1e-5)
    rows.iloc[1:, 1:] *= 1000
    np.testing.assert_allclose(
        run_score_command(rows, model, "--force")[NUMERIC_COLUMNS][:1], batch_scores[:1], atol=1e-5
    )


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[needs_cuda, needs_gpu_build])]
)
@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_onnx_agrees_with_torch_on_discrete_data_full_of_ties(estimator_class, device):
    cohort = generate_cohort(sizes={"a": 12, "b": 1}, classes=tuple("xyz"), effect=1.5)
    cohort = replace(cohort, values=(cohort.values / 2).round())
    graph, bundle = train_and_export(
        cohort, estimator_class(), np.arange(200) >= 100, device=device
    )
    for actual, expected in zip(
        bundle.compute_outputs(cohort.values), graph.compute_outputs(cohort.values), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    graph.head.calibrator.temperature *= 1.1
    with pytest.raises(MocatError, match="differ from the fitted model's"):
        check_bundle(graph, bundle, cohort.values)


def test_export_that_depends_on_the_batch_is_rejected(demo, monkeypatch):
    class BatchDependentHead(Head):
        def forward(self, views, present):
            return (views[0][:, :2] - views[0][:, :2].mean(0)).softmax(1), None

    class_path = f"{__name__}.{BatchDependentHead.__qualname__}"
    monkeypatch.setitem(STORED_TYPES, "mocat_mlops.BatchDependentHead", (class_path, ""))
    with pytest.raises(MocatError, match="scored alone"):
        train_and_export(demo, MmnClassifier(), None, BatchDependentHead())


@pytest.mark.parametrize("model", MODEL_URIS)
def test_loaded_pipeline_matches_bundle_scores(project, model):
    rows = read_csv_table("cohort/input.csv")
    pipeline = Model(model).pipeline()
    rows.iloc[0, 1:90] = np.nan
    expected = run_score_command(rows, model)
    raw = rows.iloc[:, 1:].to_numpy()
    np.testing.assert_allclose(
        pipeline.predict_proba(raw), expected[NUMERIC_COLUMNS[1:]], atol=1e-4
    )
    assert pipeline.predict(raw).tolist() == expected["prediction"].tolist()


def test_unknown_bundle_metadata_is_ignored(project):
    expected = run_score_command()
    proto = onnx.load(find_bundle(MODEL_URIS[0])[0])
    props = {entry.key: entry.value for entry in proto.metadata_props}
    info = json.loads(props["mocat"]) | {"added_later": 1}
    info["usual"]["rna"]["added_later"] = 2
    onnx.helper.set_model_props(proto, props | {"mocat": json.dumps(info), "other": "x"})
    Path("m.onnx").write_bytes(checksum.add_checksum(proto.SerializeToString()))
    assert run_score_command(model="m.onnx")[NUMERIC_COLUMNS].equals(expected[NUMERIC_COLUMNS])


def collect_fingerprint():
    """Return the trials, weights and fitted metadata of the training in the current store."""
    fitted_state = [(run.data.params, run.data.metrics) for run in find_runs("trial")]
    for model in MODEL_URIS:
        path, _ = find_bundle(model)
        graph = onnx.load(path).graph
        fitted_state.append(
            [numpy_helper.to_array(tensor).tobytes() for tensor in graph.initializer]
        )
        fitted_state.append([Bundle(path).info.usual, Bundle(path).info.conformal])
    return fitted_state, find_runs("model", "baseline")[0].data.params["C"]


@pytest.mark.slow
def test_held_out_rows_and_job_count_do_not_affect_training(project, monkeypatch):
    expected = collect_fingerprint()
    accuracy = find_runs("model", "mocat")[0].data.metrics["test_accuracy"]
    labels = read_csv_table("cohort/labels.csv")
    held_out = labels["split"] == "test"
    labels.loc[held_out, "label"] = labels["label"].map({"case": "control", "control": "case"})
    labels.to_csv("cohort/labels.csv", index=False)
    for view in ("rna", "meth", "mirna"):
        lines = Path(f"cohort/{view}.csv").read_text().splitlines()
        for row in np.flatnonzero(held_out) + 1:
            sample, *cells = lines[row].split(",")
            lines[row] = ",".join([sample, *cells[:-5], "", "1e6", "0", "0", "0"])
        Path(f"cohort/{view}.csv").write_text("\n".join(lines))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other/mlflow.db")
    run_mocat("train", "--dataset", "cohort", *QUICK_OPTIONS, "--trials", "20", "--jobs", "1")
    assert collect_fingerprint() == expected
    assert find_runs("model", "mocat")[0].data.metrics["test_accuracy"] < 0.5 < accuracy


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_validation_rows_do_not_affect_the_fit_of_their_fold(demo, estimator_class):
    data = make_trainer(demo).data
    model = bind_estimator(estimator_class, data).with_settings({"steps": 40})
    folds = data.tuning_folds
    before = model.cross_validate(folds).predictions
    valid = folds.folds[0].valid
    rows = folds.rows.clone()
    y = folds.y.clone()
    rows[valid[1:]] *= 50
    y[valid] = 1 - y[valid]
    changed = Folds(folds.preprocessor, rows, y, folds.folds, folds.cancellation_token)
    after = model.cross_validate(changed).predictions
    np.testing.assert_allclose(after[valid[0]], before[valid[0]], atol=1e-6)
    assert np.abs(after - before).max() > 0.1


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_shuffled_labels_give_chance_accuracy(estimator_class):
    cohort = generate_cohort(patient_count=1100, sizes={"wide": 1500, "narrow": 50}, effect=2)
    cohort = replace(cohort, labels=np.random.default_rng(0).permutation(cohort.labels))
    is_test = np.arange(1100) >= 100
    model_trainer = make_trainer(cohort, is_test, trials=3)
    trained = model_trainer.train_model(estimator_class())
    # Selecting features before the folds would give about 0.9 here.
    assert np.mean([trial.scores["accuracy"] for trial in trained.trials]) < 0.62
    predicted = trained.estimator.predict(
        model_trainer.data.standardise_rows(cohort.values[is_test])
    )
    assert np.mean(predicted == cohort.labels[is_test]) == pytest.approx(0.5, abs=0.05)


@needs_cuda
def test_cuda_training_learns_and_is_reproducible_for_any_job_count(monkeypatch):
    fingerprints = []
    for jobs in ("1", "4"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{jobs}/mlflow.db")
        options = ("--name", "mocat", "--trials", "8", "--device", "cuda", "--jobs", jobs)
        run_mocat("train", "--dataset", "demo", *options)
        fingerprints.append(collect_fingerprint())
        assert find_runs("model", "mocat")[0].data.metrics["test_auc"] > 0.75
    assert fingerprints[0] == fingerprints[1]


@needs_cuda
@needs_gpu_build
def test_every_outcome_and_transform_trains_on_cuda_and_scores_as_on_the_cpu():
    cohort = create_mixed_cohort()
    run_mocat("train", "--dataset", "study", *QUICK_OPTIONS, "--device", "cuda", "--holdout", "0.3")
    paths = list(Path().rglob("*.onnx"))
    assert len(paths) == 5
    for path in paths:
        columns = Bundle(path).info.schema.columns  # The clinical model has only its own views.
        values = cohort.values.take([cohort.schema.columns.index(name) for name in columns], 1)
        gpu_outputs, cpu_outputs = (
            Bundle(path, device).compute_outputs(values) for device in ("cuda", "cpu")
        )
        for actual, expected in zip(gpu_outputs, cpu_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def list_initial_trials(estimator_class, cohort, *settings):
    model_trainer = make_trainer(cohort, seed=2**31 + 4, settings=settings)  # A study's last seed.
    return bind_estimator(estimator_class, model_trainer.data).get_initial_trials(
        model_trainer.spaces[estimator_class.name], model_trainer.data.tuning_folds
    )


@pytest.mark.parametrize("setting", ["uniform_sigma2=0", "sigma2=0.1..1"])
def test_published_sigma2_does_not_override_the_user_setting(demo, setting):
    assert "uniform_sigma2" not in list_initial_trials(MmnClassifier, demo, setting)[0]


def test_another_seed_gives_another_search(demo):
    model_trainer = make_trainer(demo, trials=6)
    trials_by_seed = (
        replace(model_trainer, seed=seed).train_model(MmnClassifier()).trials for seed in (1, 2)
    )
    first_trial, second_trial = (
        max(trials, key=lambda trial: trial.number) for trials in trials_by_seed
    )
    assert first_trial.settings != second_trial.settings
    models = (
        bind_estimator(MocatClassifier, model_trainer.data, steps=10, random_state=seed)
        for seed in (1, 2)
    )
    first_predictions, second_predictions = (
        model.cross_validate(model_trainer.data.tuning_folds).predictions for model in models
    )
    assert not np.allclose(first_predictions, second_predictions)


def test_initial_trials_stay_within_the_search_space(demo):
    def build_trial_table(*settings):
        return pd.DataFrame(list_initial_trials(MocatClassifier, demo, *settings))

    assert set(build_trial_table()["teacher_weight"]) == {0, 0.9}
    narrowed = build_trial_table("weighting_power=[0,1]", "noise=3", "lambda2=0.001..0.01")
    assert set(narrowed["weighting_power"].dropna()) <= {0, 1}
    assert set(narrowed["lambda2"]) == {0.005}
    assert "noise" not in narrowed


@pytest.mark.parametrize("model", MODEL_URIS)
def test_plain_onnxruntime_runs_a_bundle_which_holds_no_id_or_path(project, model):
    rows = read_csv_table("cohort/input.csv")
    path, _ = find_bundle(model)
    onnx.checker.check_model(path, full_check=True)
    content = path.read_bytes()
    features = rows.iloc[:, 1:].to_numpy(np.float32)
    (actual,) = onnxruntime.InferenceSession(content).run(["probabilities"], {"features": features})
    np.testing.assert_allclose(
        actual, run_score_command(rows, model)[NUMERIC_COLUMNS[1:]], atol=1e-6
    )
    for secret in (b"synthetic-0", b"mocat_mlops/", b"site-packages"):
        assert secret not in content


def test_only_mmn_stores_patient_rows_and_their_order_is_shuffled(project):
    labels = read_csv_table("cohort/labels.csv").query("split == 'train'")["label"]
    by_patient = {}
    for model in MODEL_URIS:
        path, _ = find_bundle(model)
        tensors = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
        by_patient[model] = [tensor for tensor in tensors if len(labels) in tensor.shape]
    assert not by_patient[MODEL_URIS[0]]
    loaded = Model().pipeline()
    buffers = (*loaded[-2].module_.buffers(), *loaded[-1].head_.buffers())
    assert not [tensor for tensor in buffers if len(labels) in tensor.shape]
    (classes,) = (
        tensor for tensor in by_patient[MODEL_URIS[1]] if tensor.shape == (len(labels), 2)
    )
    assert 0.35 < (classes[:, 0] == (labels == "case")).mean() < 0.65


def test_held_out_rows_do_not_affect_training_for_joint_outcomes():
    def collect_fitted_state(cohort):
        cohort = replace(cohort, outcome=cohort.outcome.with_target_sensitivity(0.8))
        model_trainer = make_trainer(cohort, is_test, trials=1)
        models = [
            *model_trainer.train_all([MmnClassifier(), Ridge()]),
            train_panel(model_trainer, 3).model,
        ]
        return [(model.settings, model.outcome, model.validation.tolist()) for model in models]

    clinical, genes = outcome_files.generate_tables(90)
    is_test = np.arange(90) % 4 == 0
    expected = collect_fitted_state(
        outcome_files.build_cohort(outcome_files.JOINT, input_tables=(clinical, genes))
    )
    clinical = clinical.iloc[np.where(is_test, 88 - np.arange(90), np.arange(90))]
    clinical.index = genes.index
    clinical.loc[is_test, [outcome_files.IC50, outcome_files.VIABILITY, "months"]] *= 3
    genes.loc[is_test] += 5
    assert (
        collect_fitted_state(
            outcome_files.build_cohort(outcome_files.JOINT, input_tables=(clinical, genes))
        )
        == expected
    )
