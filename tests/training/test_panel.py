"""Feature panels: selection without leakage, effect directions, and target sensitivity."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.commands import get_error_message
from support.model_fitting import fit_preprocessing, make_classification, make_trainer
from threadpoolctl import threadpool_limits

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.drift.row_drift import MIN_DISTANCE_THRESHOLD
from mocat_mlops.errors import MocatError
from mocat_mlops.models.panel import Panel
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.studies.directions import compute_directions
from mocat_mlops.training.bias_correction import estimate_bias_corrected_metrics
from mocat_mlops.training.panel import train_panel


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def test_oversized_panel_selects_every_non_constant_feature():
    cohort = generate_cohort(patient_count=40, sizes={"a": 2, "b": 3})
    cohort.values[:, -1] = 7
    panel_result = train_panel(make_trainer(cohort), 50)
    assert panel_result.data.schema.columns == cohort.schema.columns[:-1]
    assert [marker.selection_frequency for marker in panel_result.markers] == [1] * 4


def test_validation_labels_do_not_affect_the_panel_of_their_fold():
    cohort = generate_cohort(patient_count=40, sizes={"a": 30}, effect=0)
    data = make_trainer(cohort).data
    panel = Panel(size=3, view_sizes=data.view_configs, outcome=data.outcome)
    folds = data.tuning_folds
    before = panel.cross_validate(folds).predictions
    valid_indices = folds.folds[0].valid
    folds.y[valid_indices] = 1 - folds.y[valid_indices]
    uncached_folds = data.build_folds(folds.folds)
    changed = (panel.cross_validate(uncached_folds).predictions != before).any(1)
    assert np.flatnonzero(~changed).tolist() == valid_indices.tolist()


@pytest.mark.slow
def test_cross_validated_panel_auc_on_noise_is_at_chance():
    """Selecting features on all patients, outside the folds, would give an AUC over 0.9."""
    aucs = []
    for seed in range(4):
        model_trainer = make_trainer(
            generate_cohort(patient_count=60, sizes={"a": 500}, effect=0, seed=seed)
        )
        (assessment,) = estimate_bias_corrected_metrics(
            [model_trainer.train_model(Panel(size=10))], model_trainer.data
        )
        aucs.append(assessment.estimates["auc"].value)
    assert 0.38 < np.mean(aucs) < 0.62


def test_directions_are_per_class_and_ignore_held_out_rows():
    cohort = generate_cohort(patient_count=90, sizes={"a": 5}, classes=("x", "y", "z"), effect=3)
    held_out = np.arange(90) >= 45
    corrupted = replace(cohort, values=np.where(held_out[:, None], -100, 1) * cohort.values)
    corrupted.values[:, 4] = 1
    direction_by_feature = compute_directions(
        make_trainer(replace(corrupted, values=corrupted.values.astype("f4")), held_out).data,
        range(5),
    )
    assert {
        index: direction.correlations.argmax() for index, direction in direction_by_feature.items()
    } == {0: 0, 1: 1, 2: 2, 3: 0}
    expected = np.corrcoef(cohort.values[:45, 1], cohort.y[:45] == 2)[0, 1]
    assert direction_by_feature[1].correlations[2] == pytest.approx(expected, abs=1e-5)


def test_unattainable_sensitivity_is_rejected():
    arguments = ("train", "--dataset", "demo", "--sensitivity")
    assert re.search("70 training patients .* at most 0.98", get_error_message(*arguments, "0.999"))
    assert "not in the range" in get_error_message(*arguments, "95", status=2)
    for outcome in (make_classification(3), Regression("purity"), Survival("days", "died")):
        with pytest.raises(MocatError, match="is for two classes"):
            outcome.with_target_sensitivity(0.9)


def test_rare_category_is_not_an_outlier():
    codes = np.r_[[2] * 5, np.arange(195) % 2].astype(np.float32)[:, None]
    module = fit_preprocessing(codes, plans=[ViewConfig(1, categorical=[0])])
    assert module(torch.from_numpy(codes)).drift[:, 0, 0].max() < MIN_DISTANCE_THRESHOLD
