"""The MOCAT classifier: its layers, loss terms, variants and presets."""

import numpy as np
import pytest
import torch
from support.model_fitting import make_classification
from torch import nn

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.mocat.layers import Elu, SelfAttention
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.models.mocat.training_loop import PER_MEMBER_SETTINGS
from mocat_mlops.outcomes.classification.metrics import compute_confidence_auc
from mocat_mlops.settings.models import MOCAT_PRESETS


def fit_mocat(cohort, rows=slice(140), **settings):
    settings = {"steps": 40, "members": 2, "components": 24} | settings
    model = MocatClassifier(view_sizes=cohort.schema.sizes, **settings)
    return model.fit(cohort.values[rows], cohort.labels[rows])


@torch.no_grad()
def test_self_attention_matches_torch_within_each_patient():
    torch.manual_seed(0)
    token_count = 3
    head_count = 2
    width = 8
    row_count = 5
    attention = SelfAttention(1, token_count, head_count, width // head_count)
    reference = nn.MultiheadAttention(width, head_count)
    attention.query_key_value.weight[0] = reference.in_proj_weight
    attention.output.weight[0] = reference.out_proj.weight
    x = torch.randn(token_count, row_count, width)
    expected = x + reference(x, x, x)[0]
    actual = attention(x.permute(2, 0, 1).reshape(1, width * token_count, row_count))
    torch.testing.assert_close(
        actual.reshape(width, token_count, row_count).permute(1, 2, 0), expected
    )


def test_the_loss_is_equation_10(demo):
    model = fit_mocat(demo, lambda1=0.2, lambda2=0.3, lambda3=0.5, lambda4=0.7, teacher_weight=0)
    loss = {term: np.array(curve) for term, curve in model.loss_curves_.items()}
    phase1 = 0.2 * loss["reconstruction"] + 0.3 * loss["auxiliary"]
    phase2 = 0.5 * loss["fusion"] + 0.7 * loss["confidence"]
    np.testing.assert_allclose(loss["total"], phase1 + phase2 + loss["classification"], rtol=1e-5)
    for term in ("reconstruction", "auxiliary", "fusion", "classification"):
        assert loss[term][-10:].mean() < loss[term][:3].mean()


@pytest.mark.parametrize(
    "change",
    [{f"lambda{n}": 3.0} for n in (1, 2, 3, 4)]
    + [{switch: False} for switch in ("auxiliary", "attention", "confnet")]
    + [{"components": 0}, {"weighting_power": 0.0}, {"unit_dropout": 0.0}, {"noise": 0.0}],
    ids=str,
)
def test_every_setting_changes_the_predictions(demo, change):
    baseline = fit_mocat(demo, steps=10).predict_proba(demo.values)
    changed = fit_mocat(demo, steps=10, **change).predict_proba(demo.values)
    assert np.abs(baseline - changed).max() > 1e-4


@pytest.mark.parametrize("view_count", [1, 6])
def test_planted_markers_are_learned_for_any_view_count(view_count):
    sizes = {f"v{number}": 20 + number for number in range(view_count)}
    cohort = generate_cohort(sizes=sizes, classes=tuple("abcd"), marker_count=8, effect=2.5)
    assert fit_mocat(cohort, steps=100).score(cohort.values[140:], cohort.labels[140:]) > 0.85


def test_variants_are_averaged(demo):
    # A variant with different `steps` is a separate network, trained with the next seed.
    variant = {"weighting_power": 1.0, "noise": 1.0, "steps": 30}
    models = [fit_mocat(demo, random_state=5), fit_mocat(demo, random_state=6, **variant)]
    expected = np.mean([model.predict_proba(demo.values) for model in models], axis=0)
    combined = fit_mocat(demo, random_state=5, variants=[variant])
    np.testing.assert_allclose(combined.predict_proba(demo.values), expected, atol=1e-6)


@pytest.mark.parametrize("name", sorted(PER_MEMBER_SETTINGS - {"members"}))
def test_variant_setting_affects_only_its_member(demo, name):
    def fit_output_weights(variant):
        head = fit_mocat(demo, members=1, steps=10, variants=[variant]).head_
        return head.network.classifier[-1].weight

    baseline = fit_output_weights({})
    changed = fit_output_weights({name: 0.3})
    assert torch.equal(baseline[0], changed[0])
    assert not torch.equal(baseline[1], changed[1])


def test_elu_matches_torch_in_value_and_gradient():
    x = torch.linspace(-30, 30, 601, requires_grad=True)
    actual = Elu()(x)
    expected = torch.nn.ELU()(x)
    torch.testing.assert_close(actual, expected)
    actual_gradient = torch.autograd.grad(actual.square().sum(), x)
    expected_gradient = torch.autograd.grad(expected.square().sum(), x)
    torch.testing.assert_close(actual_gradient, expected_gradient)


def test_confnet_ranks_unseen_errors():
    cohort = generate_cohort(patient_count=1500, effect=0.5)
    model = fit_mocat(cohort, slice(500), steps=150)
    new = model.preprocessor_.transform(cohort.values[500:])
    probabilities, confidence = (output.numpy() for output in model.head_(new.views, new.present))
    assert not np.allclose(confidence, probabilities.max(1), atol=0.01)
    assert compute_confidence_auc(cohort.y[500:], probabilities, confidence) > 0.6


def test_the_paper_preset_has_the_published_size():
    with torch.device("meta"):
        shape = MocatClassifier(outcome=make_classification(2)).with_settings(
            MOCAT_PRESETS["paper"]
        )
        network = MocatNetwork(shape, [200] * 3, 2, members=1)
    encoder_shapes = [
        tuple(parameter.shape[1:])
        for parameter in network.fusion.encode.parameters()
        if parameter.dim() == 3
    ]
    assert encoder_shapes[::2] == [(3000, 540), (2048, 3000), (500, 2048)]
    assert 30e6 < sum(parameter.numel() for parameter in network.parameters()) < 50e6
