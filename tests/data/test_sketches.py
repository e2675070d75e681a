"""Sketches match training samples after rounding or renormalisation, and no other samples."""

import numpy as np
import pytest

from mocat_mlops.data.duplicates.near_copies import find_near_copies
from mocat_mlops.data.duplicates.sketches import Sketch

PATIENT_COUNT = 60
FEATURE_COUNT = 120
FEATURES = [f"g{index}" for index in range(FEATURE_COUNT)]


def generate_counts(seed, factor_count=3, noise=0.5):
    """Return training rows and unrelated rows, with shared factors and unequal depths."""
    rng = np.random.default_rng(seed)
    shape = (2 * PATIENT_COUNT, FEATURE_COUNT)
    factors = rng.normal(size=(shape[0], factor_count))
    log_counts = factors @ rng.normal(0, 0.5, (factor_count, FEATURE_COUNT))
    log_counts += rng.normal(5, 1, FEATURE_COUNT) + rng.normal(0, noise, shape)
    log_counts += rng.normal(0, 0.5, (shape[0], 1))
    return np.split(np.exp(log_counts).astype(np.float32), 2)


def build_sketch(values):
    groups = np.arange(len(values)).astype(str)
    sketch = Sketch.from_values("rna", FEATURES, values, groups, np.ones(len(values), bool))
    return Sketch.from_json(sketch.to_json())


def compute_log_cpm(values):
    return np.log2(1 + 1e6 * values / values.sum(axis=1, keepdims=True))


def standardise_features(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


TRANSFORMS = {
    "rounded": np.round,
    "log": np.log,
    "per_sample": compute_log_cpm,
    "per_feature": standardise_features,
    "both": lambda values: standardise_features(compute_log_cpm(values)).round(1),
    "half_the_features": lambda values: np.where(np.arange(FEATURE_COUNT) % 2, values, np.nan),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_only_training_samples_match(transform):
    training, unrelated = generate_counts(seed=0)
    values = TRANSFORMS[transform](np.vstack([training[:30], unrelated])).astype(np.float32)
    is_match = build_sketch(training).match_samples(FEATURES, values) >= 0
    assert is_match.tolist() == [True] * 30 + [False] * PATIENT_COUNT


def test_one_rounded_sample_matches_alone():
    training, _ = generate_counts(seed=1)
    assert build_sketch(training).match_samples(FEATURES, training[:1].round())[0] >= 0


@pytest.mark.parametrize(("factor_count", "noise"), [(0, 1), (1, 0), (2, 0.01), (5, 0.05)])
def test_unrelated_samples_do_not_match_in_few_dimensions(factor_count, noise):
    training, unrelated = generate_counts(2, factor_count, noise)
    assert (build_sketch(training).match_samples(FEATURES, unrelated) < 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_rounded_and_rescaled_copies_have_one_original(seed):
    patients = generate_counts(seed)[0][:8]
    values = np.vstack([patients, patients.round(1), patients * 3, np.log(patients).round(2)])
    assert find_near_copies(values).tolist() == list(range(8)) * 4
