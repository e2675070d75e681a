"""The tree ensemble: its traversal, its continuity at thresholds, and its occlusion."""

import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import ExtraTreesRegressor
from support.model_fitting import generate_dataset

from mocat_mlops.models.forest import Forest
from mocat_mlops.models.forest_head import ForestHead, Tree
from mocat_mlops.models.occlusion import build_occluder


def test_hard_splits_match_sklearn():
    dataset, _ = generate_dataset("regression")
    rows = torch.cat(dataset.views, 1)
    expected = ExtraTreesRegressor(5, max_features=10, random_state=0).fit(
        rows[:80], dataset.y[:80]
    )
    trees = [
        Tree(
            tree.feature,
            tree.threshold,
            torch.tensor([list(tree.children_left), list(tree.children_right)]).T.numpy(),
            tree.value[:, 0],
        )
        for tree in (estimator.tree_ for estimator in expected.estimators_)
    ]
    head = ForestHead(trees, 1e-9, torch.nn.Identity())
    predictions, _ = head(dataset.views, dataset.present)
    assert_allclose(predictions[:, 0], expected.predict(rows), atol=1e-5)


def test_rounding_at_a_threshold_does_not_change_a_prediction():
    dataset, outcome = generate_dataset("binary")
    head = Forest(tree_count=20, outcome=outcome).fit_head(dataset)
    rows = torch.cat(dataset.views, 1)[:100]
    rows[torch.arange(100), head.columns[1:101]] = head.thresholds[1:101]
    below, above = (head([rows + error], None)[0] for error in (-5e-7, 5e-7))
    assert_allclose(below, above, atol=1e-5)


@pytest.mark.parametrize("random_splits", [True, False])
@pytest.mark.parametrize(
    ("kind", "min_score"), [("multiclass", 0.65), ("regression", 0.25), ("survival", 0.65)]
)
def test_forest_learns_each_outcome(kind, min_score, random_splits):
    dataset, outcome = generate_dataset(kind, row_count=300, widths=(5, 10))
    rows = torch.cat(dataset.views, 1).numpy()
    y = dataset.y.numpy()
    model = Forest(tree_count=30, random_splits=random_splits, outcome=outcome)
    assert model.fit(rows[:200], y[:200]).score(rows[200:], y[200:]) > min_score


def test_max_samples_bounds_the_size():
    dataset, outcome = generate_dataset("regression")
    head = Forest(tree_count=10, max_samples=20, outcome=outcome).fit_head(dataset)
    assert 10 < len(head.columns) < 10 * 20 / 2


def test_occluder_matches_a_forward_pass():
    dataset, outcome = generate_dataset("multiclass", widths=(5, 10))
    head = Forest(tree_count=10, outcome=outcome).fit_head(dataset)
    column_sets = torch.tensor([[0, -1, -1], [14, 1, 2], [-1, -1, -1], [7, 0, -1]])
    build_reference = build_occluder.dispatch(torch.nn.Module)
    expected = build_reference(head, dataset.views, dataset.present)(column_sets)
    actual = build_occluder(head, dataset.views, dataset.present)(column_sets)
    assert_allclose(actual, expected, atol=1e-6)
    assert (actual[0] - actual[2]).abs().max() > 0.05
