"""Transform selection, replicate detection and scale shift detection for each assay type."""

import numpy as np
import pytest
import torch
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from support.assay_cohorts import KINDS, compute_model_and_ideal_aucs, generate_assay
from support.model_fitting import fit_preprocessing

from mocat_mlops.data.core.schema import Schema as ViewSchema
from mocat_mlops.data.core.value_scale import infer_transform
from mocat_mlops.data.duplicates.patient_identity import SampleTable, resolve_identities
from mocat_mlops.drift.scale_shift import fit_scale

parametrize_assay_kinds = pytest.mark.parametrize("kind", KINDS)
TRANSFORMS = {
    **dict.fromkeys(("tpm", "blanks"), ("log", "intensity")),
    "counts": ("counts",),
    "betas": ("m_value",),
    "intensities": ("intensity",),
    "small": ("log",),
    "proportions": ("log_ratio",),
}


def generate_float32_assay(kind, patient_count, seed):
    raw, ideal, labels = generate_assay(kind, patient_count, seed, features=150)
    return raw.astype(np.float32), ideal, labels


def preprocess_rows(raw, labels, train_count):
    rows = torch.tensor(raw)
    return fit_preprocessing(rows[:train_count], labels[:train_count]).transform_rows(rows)


@parametrize_assay_kinds
def test_default_transform_matches_the_auc_of_the_ideal_transform(kind):
    def compute_auc(rows):
        model = LogisticRegression(alpha=1 / 0.01).fit(rows[:80], labels[:80])
        return roc_auc_score(labels[80:], model.decision_function(rows[80:]))

    auc_differences = []
    for seed in range(5):
        raw, ideal, labels = generate_float32_assay(kind, 400, seed)
        assert infer_transform(raw[: 20 + 20 * seed]) in TRANSFORMS.get(kind, ("none",))
        ideal = SimpleImputer(strategy="median", keep_empty_features=True).fit_transform(ideal)
        preprocessed = preprocess_rows(raw, labels, 80).views[0].numpy()
        auc_differences.append(
            compute_auc(preprocessed) - compute_auc(StandardScaler().fit_transform(ideal))
        )
    assert np.mean(auc_differences) > -0.02


@pytest.mark.parametrize(("censored", "low", "high"), [(False, -0.2, 0.2), (True, -2.5, -0.8)])
def test_zero_is_imputed_low_only_with_a_detection_limit(censored, low, high):
    rng = np.random.default_rng(0)
    log_values = rng.normal(np.linspace(14, 20, 60), 0.7, (100, 60))
    missing_mask = log_values < 15 if censored else rng.random(log_values.shape) < 0.15
    raw = np.where(missing_mask, 0, np.exp(log_values)).astype(np.float32)
    raw[99] = 0
    (scores,), present, _ = preprocess_rows(raw, np.arange(100) % 2, 90)
    assert low < scores.numpy()[:99, 8:][missing_mask[:99, 8:]].mean() < high
    assert present[98:, 0].tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["intensities", "proportions"])
def test_trained_ensemble_is_close_to_the_ideal_auc(kind):
    auc_by_model = compute_model_and_ideal_aucs(
        kind, 3, trials=1, settings={"steps": 40, "components": 24}
    )
    assert auc_by_model["ensemble"] > auc_by_model["ideal"] - 0.05


@parametrize_assay_kinds
def test_scale_shift_is_distinguished_from_any_class_mix(kind):
    unscaled_alerts = []
    scaled_alerts = []
    rng = np.random.default_rng(0)
    for seed in range(3):
        raw, _, labels = generate_float32_assay(kind, 300, seed)
        scale_reference = fit_scale(
            raw[:80], np.arange(150), labels[:80].astype(str), np.arange(80).astype(str)
        )
        for fraction in np.linspace(0, 1, 40):
            sampling_weights = np.where(labels[80:], fraction, 1 - fraction)
            rows = rng.choice(
                raw[80:], 20, replace=False, p=sampling_weights / sampling_weights.sum()
            )
            unscaled_alerts.append(
                scale_reference.find_scale_factor(scale_reference.compute_levels(rows)) is not None
            )
            scaled_alerts += [
                scale_reference.find_scale_factor(scale_reference.compute_levels(rows * factor))
                is not None
                for factor in (0.45, 2.2)
            ]
    assert np.mean(unscaled_alerts) < 0.01
    assert np.mean(scaled_alerts) > 0.98
    assert (
        scale_reference.find_scale_factor(scale_reference.compute_levels(rows[:19] * 2.2)) is None
    )


def find_replicates(*views):
    """Return the row indices of each group of samples that is detected as related."""
    views = [view.astype(np.float32) for view in views]
    samples = np.arange(len(views[0])).astype(str)
    labels = np.full(len(views[0]), "a")
    schema = ViewSchema({str(index): range(view.shape[1]) for index, view in enumerate(views)})
    table = SampleTable(schema, samples, np.hstack(views), labels, labels, samples)
    return {tuple(map(int, entry.samples)) for entry in resolve_identities(table).related}


@pytest.mark.parametrize(("replicated_count", "copy_count"), [(40, 2), (3, 2), (2, 3), (40, 6)])
def test_replicates_are_detected_at_any_depth(replicated_count, copy_count):
    rng = np.random.default_rng(replicated_count)
    log_values = rng.normal(rng.normal(5, 1, 300), 0.5, (40, 300))
    log_values = np.vstack([log_values, *[log_values[:replicated_count]] * (copy_count - 1)])
    log_values += rng.normal(0, 0.25, log_values.shape) + rng.normal(0, 0.7, (len(log_values), 1))
    expected = {
        (index, *range(40 + index, len(log_values), replicated_count))
        for index in range(replicated_count)
    }
    assert find_replicates(rng.poisson(np.exp(log_values))) == expected


@parametrize_assay_kinds
def test_unrelated_patients_are_not_replicates(kind):
    assert not any(
        find_replicates(generate_float32_assay(kind, 30 + 40 * seed, seed)[0]) for seed in range(4)
    )


@pytest.mark.parametrize("size", [4, 8, 25])
def test_tight_subtype_and_low_rank_cohort_are_not_replicates(size):
    rng = np.random.default_rng(size)
    subtype = rng.normal(rng.normal(size=200), 0.3, (size, 200))
    assert not find_replicates(np.vstack([rng.normal(size=(60, 200)), subtype]))
    assert not find_replicates(rng.normal(rng.normal(size=(90, 2)) @ subtype[:2], 0.1))


def test_similarity_in_only_one_view_counts_only_for_exact_copies():
    rng = np.random.default_rng(0)
    first_view, second_view = rng.normal(size=(2, 80, 200))
    first_view[1] = first_view[0] + rng.normal(0, 0.7, 200)
    first_view[3] = first_view[2]
    assert find_replicates(first_view) == {(0, 1), (2, 3)}
    assert find_replicates(first_view, second_view) == {(2, 3)}
