"""Adapting without labels does no harm, whatever the site's mix and offsets."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.model_fitting import make_trainer

from mocat_mlops.adaptation.adapter import Adapter, Site
from mocat_mlops.adaptation.harm_check import InseparableShiftError
from mocat_mlops.adaptation.metadata_update import build_adapted_info
from mocat_mlops.adaptation.prevalence import parse_prevalence
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.adaptation import UNTESTED_REASON, assess_adaptation
from mocat_mlops.evaluation.assessment import assess_model
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.models.linear import Ridge
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression

FEATURE_COUNT = 60
SITE_SIZE = 80
TEST_SIZE = 400
# Effect sizes on each of 8 features, in standard deviations.
STRONG_EFFECT = 1.2
WEAK_EFFECT = 0.6
CLASSES = Classification(["case", "control"], "case")


def make_ids(count):
    return np.arange(count).astype(str)


def generate_rows(signal, rng, effect=STRONG_EFFECT):
    effects = effect * (np.arange(FEATURE_COUNT) < 8)
    noise = rng.normal(size=(len(signal), FEATURE_COUNT))
    return (signal[:, None] * effects + noise).astype("f")


def generate_patients(count, prevalence, rng, effect):
    is_case = rng.permutation(count) < round(prevalence * count)
    return generate_rows(is_case, rng, effect), 1 - is_case.astype(int)


@cache
def train_parent(outcome_kind, effect):
    rng = np.random.default_rng(0)
    if outcome_kind == "classes":
        outcome = CLASSES
        rows, y = generate_patients(160, 0.5, rng, effect)
        labels = np.array(CLASSES.classes)[y]
    else:
        outcome = Regression("x")
        targets = rng.normal(0, 0.5, 160)
        rows = generate_rows(targets, rng)
        labels = targets.astype(str)
    schema = Schema({"rna": [f"g{index}" for index in range(FEATURE_COUNT)]})
    ids = make_ids(160)
    model_trainer = make_trainer(
        Cohort("parent", schema, list(ids), rows, labels, ids, outcome), None, 1
    )
    trained_model = model_trainer.train_model(Ridge())
    metadata_builder = BundleMetadataBuilder(model_trainer.data)
    return (
        metadata_builder.build_info(trained_model, "m", {}),
        metadata_builder.build_inference_module(trained_model),
        trained_model.estimator.calibration,
    )


def build_adapter(rows, offset_size, outcome_kind="classes", effect=STRONG_EFFECT):
    site = Site(rows, make_ids(len(rows)), np.zeros(len(rows), bool), np.empty(0), [])
    return Adapter(*train_parent(outcome_kind, effect), site, ["rna"] * (offset_size >= 1), 0)


def generate_site(prevalence, offset_size, seed, effect=STRONG_EFFECT):
    """Return the site's adapter, the labels of its rows, and its test rows with their labels."""
    rng = np.random.default_rng([seed, round(100 * prevalence), round(10 * offset_size)])
    offsets = rng.normal(0, offset_size, FEATURE_COUNT).astype("f")
    site_rows, site_y = generate_patients(SITE_SIZE, prevalence, rng, effect)
    test_rows, test_y = generate_patients(TEST_SIZE, prevalence, rng, effect)
    adapter = build_adapter(site_rows + offsets, offset_size, effect=effect)
    return adapter, site_y, test_rows + offsets, test_y


def compute_loss(adapter, graph, rows, y):
    return adapter.info.outcome.compute_losses(y, graph.compute_outputs(rows)[0]).mean()


def compute_harm(adapter, rows, y):
    """Return the adapted model's loss minus the parent's, or None if adapting is refused."""
    try:
        adapted, _ = adapter.adapt_to_site()
    except InseparableShiftError:
        return None
    parent_loss = compute_loss(adapter, adapter.parent, rows, y)
    return compute_loss(adapter, adapted.graph, rows, y) - parent_loss


@pytest.mark.parametrize("prevalence", [0.05, 0.25, 0.5, 0.95])
@pytest.mark.parametrize("effect", [STRONG_EFFECT, WEAK_EFFECT])
def test_adaptation_does_not_increase_the_loss_for_any_class_mix_or_offset(prevalence, effect):
    for offset_size in (0.3, 0.6, 1, 2, 8):
        for seed in range(3):
            adapter, _, rows, y = generate_site(prevalence, offset_size, seed, effect)
            assert (compute_harm(adapter, rows, y) or 0) < 0.03, (offset_size, seed)


@pytest.mark.parametrize("prevalence", [0.05, 0.2])
def test_a_weak_signal_on_another_platform_is_inseparable(prevalence):
    for seed in range(8):
        adapter, *_ = generate_site(prevalence, 8, seed, WEAK_EFFECT)
        with pytest.raises(InseparableShiftError):
            adapter.adapt_to_site()


@pytest.mark.parametrize(
    ("prevalence", "offset_size", "min_count"), [(0.5, 2, 2), (0.45, 8, 3), (0.2, 8, 3)]
)
def test_a_shift_is_aligned_where_two_clusters_identify_the_mix(prevalence, offset_size, min_count):
    losses = []
    for seed in range(8):
        adapter, _, rows, y = generate_site(prevalence, offset_size, seed)
        if (harm := compute_harm(adapter, rows, y)) is not None:
            assert harm < 0
            losses.append(compute_loss(adapter, adapter.parent, rows, y) + harm)
    assert len(losses) >= min_count
    assert np.mean(losses) < 0.3


def test_a_view_that_training_aligned_is_aligned_without_a_detected_shift():
    adapter, *_ = generate_site(0.5, 0, seed=0)
    assert not adapter.shifted_views
    preprocessing = {"rna": adapter.info.preprocessing["rna"] | {"reference_site": "a"}}
    adapter = replace(adapter, info=replace(adapter.info, preprocessing=preprocessing))
    assert adapter.shifted_views == ["rna"]


def test_a_site_of_only_controls_is_not_aligned_to_the_cases():
    adapter, _, rows, y = generate_site(0, 0.6, seed=101, effect=2)
    assert compute_harm(adapter, rows, y) is None


def test_site_with_extreme_targets_is_not_shifted_to_the_training_mean():
    harms = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = rng.normal(0.7, 0.3, SITE_SIZE + TEST_SIZE)
        rows = generate_rows(y, rng) + rng.normal(0, 0.6, FEATURE_COUNT).astype("f")
        adapter = build_adapter(rows[:SITE_SIZE], 0.6, "number")
        harms.append(compute_harm(adapter, rows[SITE_SIZE:], y[SITE_SIZE:]))
    assert None in harms
    assert max(harm or 0 for harm in harms) < 0.03


@pytest.mark.parametrize("offset_size", [0, 0.4, 8])
def test_the_prevalence_gives_calibrated_probabilities_and_keeps_the_coverage(offset_size):
    adapter, _, rows, y = generate_site(0.1, offset_size, 0)
    adapter = replace(adapter, prevalence=parse_prevalence(0.1, CLASSES))
    adapted, out_of_fold = adapter.adapt_to_site()
    predictions = adapted.predict_rows(rows)
    assert predictions[:, 0].mean() == pytest.approx(0.1, abs=0.03)
    assert CLASSES.compute_losses(y, predictions).mean() < 0.13
    conformal = build_adapted_info(adapter, adapted, out_of_fold).conformal
    is_covered, _ = CLASSES.compute_coverage(y, predictions, conformal, 0.9)
    assert is_covered[y == 0].mean() > 0.78
    assert is_covered[y == 1].mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("offset_size", [0.3, 1])
def test_labels_at_a_site_with_few_cases_do_not_make_the_model_worse(offset_size):
    for seed in range(2):
        adapter, site_y, rows, y = generate_site(0.05, offset_size, seed)
        site = replace(adapter.site, has_label=site_y >= 0, y=site_y, components=CLASSES.components)
        assert compute_harm(replace(adapter, site=site), rows, y) < 0.03


@pytest.mark.parametrize("argument", [0.2, "0.2", "control=0.8", {"case": 0.2, "control": 0.8}])
def test_every_prevalence_format_gives_the_same_class_fractions(argument):
    assert parse_prevalence(argument, CLASSES).class_priors == pytest.approx([0.2, 0.8])


@pytest.mark.parametrize(
    ("argument", "outcome", "expected"),
    [
        (5, CLASSES, "from 0 to 1, got 5"),
        ("nan", CLASSES, "from 0 to 1"),
        ("few", CLASSES, "Cannot parse"),
        ("ill=0.2", CLASSES, "names 'ill'"),
        ("case=0.2;control=0.2", CLASSES, "must sum to 1"),
        (0.2, Classification(["a", "b", "c"]), "a=FRACTION;b=FRACTION"),
        ("a=0.2", Classification(["a", "b", "c"]), "omits more than one"),
        (0.2, Regression("x"), "--prevalence training"),
    ],
)
def test_invalid_prevalence_is_rejected(argument, outcome, expected):
    with pytest.raises(MocatError, match=expected):
        parse_prevalence(argument, outcome)


@pytest.mark.parametrize(
    ("count", "after_accuracy", "expected_verdict", "expected_shortfall"),
    [
        (60, 0.9, Verdict.BETTER, None),
        (16, 0.9, Verdict.BETTER, UNTESTED_REASON),
        (60, 0.4, Verdict.WORSE, "null model"),
    ],
)
def test_promotion_requires_labels_from_the_site(
    count, after_accuracy, expected_verdict, expected_shortfall
):
    y = np.arange(count) % 2
    groups = make_ids(count)
    after, before = (
        assess_model(CLASSES, y, np.where(np.eye(2)[y], accuracy, 1 - accuracy), groups, (), 0.9)
        for accuracy in (after_accuracy, 0.6)
    )
    result = assess_adaptation(after, before, y, groups, CLASSES.components)
    assert result.verdict is expected_verdict
    assert expected_shortfall in result.shortfall if expected_shortfall else not result.shortfall
