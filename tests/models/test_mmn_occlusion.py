"""The MMN's fast occlusion, compared with a forward pass without the occluded columns."""

import numpy as np
import pytest
import torch
from torch import nn

from mocat_mlops.models.mmn import MmnClassifier, occlusion
from mocat_mlops.models.occlusion import build_occluder
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.preprocessing.transformer import Dataset

LEVELS = torch.arange(120) % 3


def assert_occlusion_matches(outcome, y, rounded=False, **settings):
    """Assert that fast and generic occlusion agree, and return the largest prediction change."""
    rng = np.random.default_rng(0)
    values = torch.tensor(rng.normal(size=(120, 42)), dtype=torch.float32) + LEVELS[:, None] / 3
    # About 10% of the rows have the last view, and the last row has no view.
    present = torch.tensor(rng.random((120, 3)) < [0.9, 0.9, 0.1]).float()
    present[-1] = 0
    complete_views = (values.round() if rounded else values).split([30, 10, 2], 1)
    views = [
        view * is_present[:, None]
        for view, is_present in zip(complete_views, present.T, strict=True)
    ]
    settings = {"p_value": 0.2, "distance_axes": 0} | settings
    model = MmnClassifier(outcome=outcome, view_weights=[1, 0.3, 2], **settings)
    head = model.fit_head(Dataset([view[:80] for view in views], present[:80], y[:80]))
    new = [view[80:] for view in views], present[80:]
    single_columns = torch.arange(-1, 42)[:, None]
    for column_sets in (
        single_columns,
        single_columns[:1],
        torch.tensor(rng.random((40, 43)).argsort()[:, :4] - 1),
    ):
        expected = build_occluder.dispatch(nn.Module)(head, *new)(column_sets)
        np.testing.assert_allclose(build_occluder(head, *new)(column_sets), expected, atol=1e-5)
    return (expected - head(*new)[0]).abs().max()


@pytest.mark.parametrize("symmetry", ["either", "mutual"])
@pytest.mark.parametrize(("k", "sigma2"), [(1, 0.5), (3, 1e-6), (8, 0.02), (8, 3.0), (500, 0.5)])
@pytest.mark.parametrize("rounded", [False, True])
def test_fast_occlusion_matches_generic_for_classification(
    symmetry, k, sigma2, rounded, monkeypatch
):
    monkeypatch.setattr(occlusion, "MAX_CHUNK_DISTANCES", 10_000)
    outcome = Classification(("a", "b", "c"))
    max_change = assert_occlusion_matches(
        outcome, LEVELS, rounded, k=k, sigma2=sigma2, symmetry=symmetry
    )
    assert k == 500 or max_change > 0.05


@pytest.mark.parametrize("symmetry", ["either", "mutual"])
@pytest.mark.parametrize("p_value", [0.2, 1.0])
def test_fast_occlusion_matches_generic_on_projected_distances(symmetry, p_value):
    outcome = Classification(("a", "b", "c"))
    max_change = assert_occlusion_matches(
        outcome, LEVELS, k=8, symmetry=symmetry, p_value=p_value, distance_axes=4
    )
    assert max_change > 0.05


@pytest.mark.parametrize("symmetry", ["either", "mutual"])
def test_fast_occlusion_matches_generic_for_regression_and_survival(symmetry):
    times = np.random.default_rng(1).exponential(np.exp(-LEVELS.numpy()))
    survival_y = np.c_[times, np.arange(120) % 4 > 0]
    for outcome, y in ((Regression("x"), times), (Survival("t", "e"), survival_y)):
        max_change = assert_occlusion_matches(
            outcome.fit_targets(y), torch.tensor(y), k=8, symmetry=symmetry
        )
        assert max_change > 0.05
