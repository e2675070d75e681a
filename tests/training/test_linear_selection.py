"""The choice of the linear model that is registered as NAME-linear."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.model_fitting import make_trainer
from support.multi_site_cohort import generate_site_cohort

from mocat_mlops.export.formula import build_formula_table
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.export.onnx_tracing import trace_models
from mocat_mlops.export.pipeline_loader import load_pipeline
from mocat_mlops.export.writer import export_bundle
from mocat_mlops.models.base import OutOfFold
from mocat_mlops.models.registry import LINEAR_MODELS
from mocat_mlops.tracking.task_signature import TaskSignature
from mocat_mlops.training import bias_correction
from mocat_mlops.training.linear_selection import select_linear_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def training():
    """Return the data and the linear models of a cohort in which one feature has the signal."""
    cohort = generate_site_cohort((40, 40))
    values = np.random.default_rng(0).normal(size=cohort.values.shape).astype(np.float32)
    values[:, 0] += 3 * cohort.y
    model_trainer = make_trainer(replace(cohort, values=values, subgroups={}))
    return model_trainer.data, [model_trainer.train_model(model()) for model in LINEAR_MODELS]


def test_sparse_model_is_selected_for_a_sparse_signal_without_a_refit(training):
    data, models = training
    selected = select_linear_model(models, data)
    assert selected.settings["weight.sparse"] == 1
    assert selected.estimator.head_ is models[2].estimator.head_


@pytest.mark.parametrize("index", range(len(LINEAR_MODELS)))
def test_every_candidate_exports_a_bundle_a_formula_and_a_pipeline(training, index):
    data, models = training
    expected = models[index].estimator.predict_outputs(data.standardise_rows())
    selected = select_linear_model([models[index]], data)
    builder = BundleMetadataBuilder(data)
    graph = builder.build_inference_module(selected)
    info = builder.build_info(selected, "study", {})
    (proto,) = trace_models([graph], info.output_names, Path())
    path = Path("model.onnx")
    export_bundle(proto, graph, info, builder.sampled_rows, path, {})
    assert not info.holds_patients

    pipeline = load_pipeline(path, info)
    assert_allclose(pipeline.predict_proba(data.rows), expected, atol=1e-5)
    assert_allclose(pipeline.fit(data.rows, data.y).predict_proba(data.rows), expected, atol=1e-3)

    table = build_formula_table(path, info)
    is_feature = np.array(table["term"]) == "feature"
    coefficients = table["coefficient_p_case"]
    centres, scales, weights = (
        np.array(column)[is_feature].astype(float)
        for column in (table["centre"], table["scale"], coefficients)
    )
    log_odds = coefficients[0] + (data.rows - centres) / scales @ weights
    assert_allclose(1 / (1 + np.exp(-log_odds)), expected[:, 0], atol=1e-3)


def test_bias_correction_repeats_the_selection(training):
    """Of many candidates that are noise, the best one's own estimate is optimistic."""
    data, (_, ridge, _) = training
    rng = np.random.default_rng(0)
    models = []
    for index in range(12):
        predictions = rng.dirichlet([9, 9], len(data.y))
        estimator = replace(ridge.estimator)
        estimator.name = f"noise{index}"
        estimator.head_ = ridge.estimator.head_
        trial = replace(ridge.trials[0], candidate_predictions=predictions[None])
        tuning = OutOfFold(predictions).with_calibration(data.outcome, data.y)
        models.append(replace(ridge, estimator=estimator, trials=[trial], tuning=tuning))
    selected = select_linear_model(models, data)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(bias_correction, "MAX_RESAMPLES", bias_correction.MIN_RESAMPLES)
        *assessments, corrected = bias_correction.estimate_bias_corrected_metrics(
            [*models, selected], data
        )
    selected_name = selected.members[0].estimator.name
    uncorrected = assessments[[model.estimator.name for model in models].index(selected_name)]
    assert corrected.estimates["auc"].value < uncorrected.estimates["auc"].value - 0.03


def test_task_is_that_of_the_released_view_weighted_model(training):
    outcome = training[0].outcome
    task_ids = [
        TaskSignature(kind, outcome, ["rna"]).to_tags()["task_id"]
        for kind in ("linear", "weighted", "mmn")
    ]
    assert task_ids[0] == task_ids[1] != task_ids[2]
