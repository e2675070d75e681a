"""Uninformative omics do not degrade the clinical signal, for any model or outcome."""

from dataclasses import replace

import numpy as np
import pytest

from mocat_mlops.data.assembly import assemble_cohort
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.registry import list_ensemble_members
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.training.resources import start_workers
from mocat_mlops.training.trainer import Trainer
from mocat_mlops.training.training_data import TrainingData

OUTCOMES = [Classification([]), Regression("size"), Survival("days", "died")]
IS_TEST = np.arange(500) >= 100


def generate_cohort_with_noise_omics(outcome):
    rng = np.random.default_rng(0)
    samples = [f"p{number:03}" for number in range(len(IS_TEST))]
    clinical, omics = (rng.normal(size=(len(samples), number)).astype("f4") for number in (3, 400))
    signal = clinical @ [1.2, -0.8, 0] + rng.normal(size=len(samples))
    labels = {
        "classification": np.where(signal > 0, "a", "b"),
        "regression": signal.astype(str),
        "survival": [f"{min(time, 2)}\t{int(time < 2)}" for time in np.exp(-signal)],
    }[outcome.kind]
    views = {
        name: View([f"x{index}" for index in range(values.shape[1])], SampleMatrix(samples, values))
        for name, values in (("clinical", clinical), ("rna", omics))
    }
    return assemble_cohort("c", views, dict(zip(samples, labels, strict=True)), outcome=outcome)


def compute_test_scores(cohort, estimators):
    spaces = build_search_spaces(cohort, pairs=["steps=10", "components=8"])
    with start_workers(1):
        data = TrainingData(cohort, IS_TEST, 0)
        models = Trainer(data, spaces, 1, 0).train_all(estimators)
    rows = data.standardise_rows(cohort.values[IS_TEST])
    metric = cohort.outcome.chance_level[0]
    predictions = {model.estimator.name: model.estimator.predict_outputs(rows) for model in models}
    return {
        name: data.outcome.compute_metrics(cohort.y[IS_TEST], predicted)[metric]
        for name, predicted in predictions.items()
    }


@pytest.mark.parametrize("outcome", OUTCOMES, ids=lambda outcome: outcome.kind)
def test_noise_omics_barely_reduce_the_clinical_score(outcome):
    cohort = generate_cohort_with_noise_omics(outcome)
    score_by_model = compute_test_scores(
        cohort, [model() for model in list_ensemble_members(has_clinical=True)]
    )
    assert min(score_by_model.values()) > score_by_model["clinical"] - 0.04
    assert score_by_model["ensemble"] > score_by_model["clinical"] - 0.02
    unprotected = replace(cohort, preprocessing={"clinical": PreprocessingSettings(role="omics")})
    assert (
        compute_test_scores(unprotected, [Ridge()])["baseline"] < score_by_model["clinical"] - 0.1
    )
