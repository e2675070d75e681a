"""Fine-tuning a restored ensemble, whose frozen layers are evaluated once."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from support.model_fitting import generate_dataset

from mocat_mlops.adaptation.fine_tuning import FineTuner
from mocat_mlops.export.module_state import deserialize_module, serialize_module
from mocat_mlops.models import Ensemble, Forest, MocatClassifier, SparseLinear
from mocat_mlops.preprocessing.transformer import Views


def test_fine_tuning_matches_a_forward_pass_and_leaves_the_parent_unchanged():
    dataset, outcome = generate_dataset("binary", widths=(5, 10))
    rows = Views(dataset.views, dataset.present)
    members = [MocatClassifier(steps=10, members=2), SparseLinear(), Forest(tree_count=5)]
    ensemble = Ensemble(estimators=members, outcome=outcome, view_sizes=[5, 10])
    parent = deserialize_module(serialize_module(ensemble.fit(rows, dataset.y.numpy()).head_))
    tuner = FineTuner(parent, rows)
    row_mask = np.arange(120) < 80
    flipped_y = 1 - dataset.y.numpy()
    calibrator = outcome.objective.build_calibrator({})
    head, predictions = tuner.fit_head(calibrator, outcome.components, flipped_y[:80], row_mask)
    tuner.fit_head(calibrator, outcome.components, flipped_y[80:], ~row_mask)

    assert_allclose(head(rows.views, rows.present)[0], predictions, atol=1e-6)
    assert_allclose(parent(rows.views, rows.present)[0], tuner.initial_predictions, atol=1e-6)
    before, after = (
        outcome.compute_losses(flipped_y, array)[~row_mask].mean()
        for array in (tuner.initial_predictions, predictions)
    )
    assert after < before - 0.1
    sparse_before, sparse_after = (model.heads[1].heads[0].weights for model in (parent, head))
    assert torch.equal(sparse_before.any(1), sparse_after.any(1))
