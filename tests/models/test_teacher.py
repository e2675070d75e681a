"""The linear teacher of MOCAT and the fused network."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from support.model_fitting import generate_dataset

from mocat_mlops.models.teacher import RIDGE_C, count_teacher_axes, fit_teacher
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.preprocessing.feature_weights import compute_robust_weights


def test_ridge_outputs_match_sklearn_on_weighted_features():
    dataset, outcome = generate_dataset("binary", widths=(10, 30))
    ridge_outputs, _ = fit_teacher(dataset, outcome.objective, ()).compute_outputs(dataset.views)
    rows = torch.cat([view * compute_robust_weights(view) for view in dataset.views], 1) / 40**0.5
    reference = LogisticRegression(alpha=1 / RIDGE_C, tol=1e-8).fit(rows, dataset.y)
    assert_allclose(ridge_outputs.diff()[:, 0], reference.decision_function(rows), atol=0.03)


@pytest.mark.parametrize("kind", ["multiclass", "regression", "survival"])
def test_both_models_find_the_predictive_columns(kind):
    dataset, outcome = generate_dataset(kind, widths=(10, 30))
    teacher = fit_teacher(dataset, outcome.objective, ())
    ridge_sizes, sparse_sizes = torch.cat(teacher.weights, 1).norm(dim=2)
    for sizes in (ridge_sizes, sparse_sizes):
        assert set(sizes.topk(3).indices.tolist()) == {0, 1, 2}
    assert ridge_sizes.all()
    assert not sparse_sizes.all()


def test_axes_give_each_model_a_total_variance_of_one():
    dataset, outcome = generate_dataset("multiclass", widths=(10, 30))
    axes = fit_teacher(dataset, outcome.objective, ()).compute_axes(dataset.views)
    scores = torch.cat(dataset.views, 1) @ torch.cat(axes)
    assert scores.shape[1] == count_teacher_axes(outcome)
    assert_allclose(scores.var(0, correction=0).view(2, -1).sum(1), 1, atol=1e-4)


def test_each_component_of_a_joint_outcome_is_fitted_to_its_labelled_rows():
    classes, classification = generate_dataset("binary", widths=(10, 30))
    numbers, regression = generate_dataset("regression", widths=(10, 30))
    y = torch.column_stack([classes.y, numbers.y])
    y[80:, 0] = np.nan
    joint = Joint([classification, regression])
    teacher = fit_teacher(classes._replace(y=y), joint.objective, ())
    labelled = classes._make(
        [[x[:80] for x in classes.views], classes.present[:80], classes.y[:80]]
    )
    expected = [
        fit_teacher(dataset, outcome.objective, ()).compute_outputs(classes.views)
        for dataset, outcome in ((labelled, classification), (numbers, regression))
    ]
    assert_allclose(teacher.compute_outputs(classes.views), torch.cat(expected, 2), atol=1e-4)
