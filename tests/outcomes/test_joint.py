"""Joint outcomes, where each component is missing for some patients."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import outcome_files
from support.outcome_files import IC50, JOINT, VIABILITY

from mocat_mlops.models import linear, view_weighted
from mocat_mlops.models.folds import Fold, Folds
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.view_weighted import ViewWeightedRidge
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.preprocessing.transformer import Preprocessor


@pytest.fixture
def joint_problem():
    """Return the outcome, `y`, outputs before the link, and predictions."""
    cohort = outcome_files.build_cohort(JOINT)
    outputs = torch.tensor(cohort.values[:, [2, 3, 5, 8, 11]], requires_grad=True)
    predictions = cohort.outcome.objective.build_link()(outputs).detach().numpy()
    return cohort.outcome.fit_thresholds(cohort.y, predictions), cohort.y, outputs, predictions


def test_each_component_is_scored_on_its_labelled_patients(joint_problem):
    outcome, y, _, predictions = joint_problem
    joint_scores = Outcome.from_metadata(outcome.to_metadata()).compute_metrics(y, predictions)
    component_scores = [
        component.outcome.compute_metrics(component_y, predictions[rows, component.column_slice])
        for component, rows, component_y in outcome.iter_labelled_components(y)
    ]
    names = ("auc", f"r2.{IC50}", f"r2.{VIABILITY}", "c_index")
    for name, expected in zip(names, component_scores, strict=True):
        assert joint_scores[name] == expected[name.partition(".")[0]]
    assert joint_scores["r2"] == pytest.approx(
        (component_scores[1]["r2"] + component_scores[2]["r2"]) / 2
    )
    assert joint_scores["mean_loss"] == pytest.approx(outcome.compute_losses(y, predictions).mean())
    rows = outcome.objective.compute_row_metrics(torch.tensor(predictions)[None], torch.tensor(y))
    assert_allclose(
        [scores.mean() for scores in rows],
        [joint_scores["mean_loss"], joint_scores["accuracy"]],
        1e-5,
    )


@pytest.mark.parametrize("absent_index", range(4))
def test_component_without_labels_has_no_scores_and_no_gradient(joint_problem, absent_index):
    outcome, y, outputs, predictions = joint_problem
    conformal = outcome.compute_conformal_scores(y, predictions)
    component = outcome.components[absent_index]
    y = y.copy()
    y[:, component.target_index] = np.nan
    scores = outcome.compute_metrics(y, predictions)
    assert not {
        component.outcome.loss_metric,
        component.outcome.loss_metric + component.suffix,
    } & set(scores)
    assert np.isfinite(scores["mean_loss"])
    assert np.nanmean(outcome.compute_coverage(y, predictions, conformal, 0.9)[0]) > 0.85
    objective = outcome.objective
    objective.compute_network_losses(
        outputs, objective.encode_network_targets(torch.tensor(y)), 0
    ).sum().backward()
    has_gradient = np.ones(outcome.output_count, bool)
    has_gradient[component.column_slice] = False
    assert outputs.grad.isfinite().all()
    assert outputs.grad.any(0).tolist() == has_gradient.tolist()


def test_joint_calibrator_matches_each_components_calibration(joint_problem):
    outcome, y, _, predictions = joint_problem
    calibration = outcome.objective.fit_calibration(y, predictions)
    assert calibration[f"slope.{IC50}"] != calibration[f"slope.{VIABILITY}"]
    graph_predictions, _ = outcome.objective.build_calibrator(calibration)(
        torch.tensor(predictions), None
    )
    expected = np.hstack(
        [
            component.outcome.apply_calibration(
                predictions[:, component.column_slice], component.select_settings(calibration)
            )
            for component in outcome.components
        ]
    )
    assert_allclose(
        graph_predictions.numpy() / outcome.output_scales,
        expected / outcome.output_scales,
        atol=1e-4,
    )


@pytest.mark.parametrize("estimator_class", [Ridge, ViewWeightedRidge])
def test_components_may_have_paths_of_different_lengths(estimator_class, monkeypatch):
    monkeypatch.setattr(linear, "MAX_C_ROW_PRODUCT", 30)
    monkeypatch.setattr(view_weighted, "MIN_ROWS_FOR_LEAD", 30)
    rows = torch.randn(80, 6, generator=torch.Generator().manual_seed(0))
    y = rows[:, [0, 3]].double()
    y[40:, 1] = torch.nan
    outcome = Joint([Regression("full"), Regression("half")]).fit_targets(y.numpy())
    configs = [ViewConfig(3), ViewConfig(3)]
    partition = [Fold(*torch.arange(80).view(-1, 2).T[order]) for order in ([0, 1], [1, 0])]
    folds = Folds(Preprocessor(configs, outcome), rows, y, partition, CancellationToken())
    estimator = estimator_class(view_sizes=configs, outcome=outcome)
    candidates = list(estimator.evaluate_candidates(folds))
    distinct_counts = [
        len({str(component.select_settings(candidate.settings)) for candidate in candidates})
        for component in outcome.components
    ]
    assert distinct_counts == ([8, 9] if estimator_class is Ridge else [28, 14])
