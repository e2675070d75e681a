"""The rank regression, against an elastic net on ranks that are computed without the package."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import ElasticNet
from support.model_fitting import generate_dataset

from mocat_mlops.models.occlusion import build_occluder
from mocat_mlops.models.ranks import RankLinear


def test_regression_matches_sklearn_on_smooth_ranks():
    dataset, outcome = generate_dataset("regression", widths=(10, 30))
    dataset = dataset._replace(views=[view.exp() for view in dataset.views])
    rows = torch.cat(dataset.views, 1).numpy()
    centred = rows - np.median(rows, 0)
    distances = centred / abs(centred).mean(0)
    ranks = stats.zscore(distances / (1 + abs(distances)))
    scores = outcome.objective.encode_network_targets(dataset.y).numpy()
    reference = ElasticNet(alpha=0.1 * scores.std() / 0.5, tol=1e-6).fit(ranks, scores)
    head = RankLinear(outcome=outcome).fit_head(dataset)
    outputs = head.compute_ranks(torch.from_numpy(rows)) @ head.weights + head.bias
    assert_allclose(outputs[:, 0], reference.predict(ranks), atol=0.03)
    assert torch.equal(torch.cat(head.feature_masks).nonzero()[:, 0], head.columns)


def test_an_outlier_has_a_bounded_effect():
    dataset, outcome = generate_dataset("binary", widths=(10,))
    head = RankLinear(outcome=outcome).fit_head(dataset)
    rows = torch.zeros(3, 10)
    rows[:, 0] = torch.tensor([0, 100, 10_000])
    typical, large, huge = head([rows], torch.ones(3, 1))[0][:, 1]
    assert large - typical > 0.1
    assert huge - large < 0.01


def test_constant_features_give_the_class_frequencies():
    y = np.arange(40) % 4 == 0
    probabilities = RankLinear().fit(np.ones((40, 3)), y).predict_proba(np.zeros((1, 3)))
    assert_allclose(probabilities, [[0.75, 0.25]], atol=0.01)


def test_occluder_matches_a_forward_pass():
    dataset, outcome = generate_dataset("multiclass", widths=(2, 10))
    views = [view + 0.5 for view in dataset.views]  # An occluded value is then not the median.
    head = RankLinear(outcome=outcome).fit_head(dataset._replace(views=views))
    column_sets = torch.tensor([[0, -1, -1], [11, 1, 2], [-1, -1, -1]])
    expected = build_occluder.dispatch(torch.nn.Module)(head, views, dataset.present)(column_sets)
    actual = build_occluder(head, views, dataset.present)(column_sets)
    assert_allclose(actual, expected, atol=1e-5)
    assert (actual[0] - actual[2]).abs().max() > 0.05
