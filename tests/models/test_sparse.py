"""The sparse linear model, against scikit-learn's solvers and the optimality conditions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet
from support.model_fitting import generate_dataset

from mocat_mlops.models.sparse import SparseLinear
from mocat_mlops.models.sparse_solver import PENALTIES, fit_sparse_path


def compute_mean_loss(outputs, y):
    """Return the multinomial or Cox loss, written without the package. Times have no ties."""
    if y.ndim == 1:
        return torch.nn.functional.cross_entropy(outputs, y)
    is_at_risk = y[:, 0] >= y[:, :1]
    risk_set_sums = (is_at_risk * outputs[:, 0].exp()).sum(1)
    return (y[:, 1] * (risk_set_sums.log() - outputs[:, 0])).mean()


def compute_row_gradients(outputs, y):
    outputs = outputs.clone().requires_grad_()
    return torch.autograd.grad(compute_mean_loss(outputs, y), outputs)[0] * len(y)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "survival"])
def test_path_satisfies_the_kkt_conditions(kind):
    dataset, outcome = generate_dataset(kind)
    rows = torch.cat(dataset.views, 1)
    null_gradients = compute_row_gradients(torch.zeros(len(rows), outcome.output_count), dataset.y)
    penalties = PENALTIES[:7]
    heads = fit_sparse_path(dataset, outcome.objective, penalties, l1_ratio=0.5)
    for penalty, head in zip(penalties, heads, strict=True):
        l1_penalty = penalty * null_gradients.var(0, correction=0).mean().sqrt()
        row_gradients = compute_row_gradients(rows @ head.weights + head.bias, dataset.y)
        slopes = -rows.T @ row_gradients / len(rows) / l1_penalty
        is_nonzero = head.weights != 0
        expected_slopes = head.weights.sign() + head.weights
        assert_allclose(slopes[is_nonzero], expected_slopes[is_nonzero], atol=0.08)
        assert slopes[:, -1][~is_nonzero[:, -1]].abs().max() < 1.08
        assert row_gradients.mean(0).abs().max() < 0.08 * l1_penalty
    assert 3 < is_nonzero.any(1).sum() < 150


def test_regression_matches_sklearn():
    dataset, outcome = generate_dataset("regression")
    scores = outcome.objective.encode_network_targets(dataset.y).numpy()
    head = SparseLinear(penalty=0.1, l1_ratio=0.8, outcome=outcome).fit_head(dataset)
    expected = ElasticNet(alpha=0.1 * scores.std() / 0.8, l1_ratio=0.8, tol=1e-6)
    expected.fit(torch.cat(dataset.views, 1).numpy(), scores)
    assert_allclose(head.weights[:, 0], expected.coef_, atol=0.01)
    assert_allclose(head.bias, expected.intercept_, atol=0.01)
    assert torch.equal(torch.cat(head.feature_masks), head.weights.any(1))


def test_refit_reproduces_each_candidate_of_a_saturated_path():
    dataset, outcome = generate_dataset("binary")
    candidates = list(SparseLinear(outcome=outcome).predict_path(dataset, dataset))
    assert len(candidates) == len(PENALTIES)
    assert torch.equal(candidates[-1][1], candidates[-2][1])
    for settings, predictions in (candidates[5], candidates[-1]):
        head = SparseLinear(outcome=outcome, **settings).fit_head(dataset)
        assert_allclose(head(dataset.views, dataset.present)[0], predictions, atol=1e-6)


def test_constant_features_give_the_class_frequencies():
    y = np.arange(40) % 4 == 0
    probabilities = SparseLinear().fit(np.ones((40, 3)), y).predict_proba(np.zeros((1, 3)))
    assert_allclose(probabilities, [[0.75, 0.25]], atol=0.01)
