"""Replaying a captured training step equals running it eagerly."""

import pytest
import torch
from numpy.testing import assert_allclose
from support.model_fitting import generate_dataset

from mocat_mlops.models.mocat import stepping
from mocat_mlops.models.mocat.classifier import MocatClassifier


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("kind", ["multiclass", "regression", "survival"])
def test_cuda_graph_matches_eager_steps_and_restores_the_generator(kind, monkeypatch):
    dataset, outcome = generate_dataset(kind)

    def fit_and_predict():
        model = MocatClassifier(steps=30, components=8, outcome=outcome, device="cuda")
        predictions, _ = model.fit_model(dataset)(dataset.views, dataset.present)
        return predictions, model.loss_curves_["total"]

    generator_state = torch.cuda.get_rng_state()
    predictions, losses = fit_and_predict()
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    monkeypatch.setattr(stepping, "_GraphedStep", lambda step: step)
    expected_predictions, expected_losses = fit_and_predict()
    assert_allclose(losses, expected_losses, rtol=1e-3)
    assert_allclose(predictions, expected_predictions, atol=1e-3)
