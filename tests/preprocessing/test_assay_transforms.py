"""Automatic choice of the transform for count, TPM and taxonomic data."""

import numpy as np
import pytest
import torch

from mocat_mlops.data.core.assay_detection import apply_assay_transform
from mocat_mlops.data.core.value_scale import infer_transform
from mocat_mlops.preprocessing.transformer import Preprocessor
from mocat_mlops.settings.preprocessing import PreprocessingSettings

LABELS = np.arange(60) % 2


def generate_estimated_counts():
    rng = np.random.default_rng(0)
    means = rng.lognormal(5, 1.5, 300) * rng.lognormal(0, 0.4, (60, 300))
    counts = rng.poisson(means * rng.uniform(0.5, 2, (60, 1))).astype(float)
    is_multimapped = rng.random(counts.shape) < 0.5
    return (counts + is_multimapped * rng.random(counts.shape)).round(3).astype(np.float32)


def generate_all_rank_profile():
    rng = np.random.default_rng(0)
    species = rng.lognormal(0, 2, (60, 40)) * (rng.random((60, 40)) < 0.6)
    species *= 100 / species.sum(1, keepdims=True)
    genera = species.reshape(60, 10, 4).sum(2)
    return np.hstack([np.full((60, 1), 100), genera, species]).round(5).astype(np.float32)


def test_fractional_counts_are_normalised_for_depth():
    counts = generate_estimated_counts()
    assert infer_transform(counts) == "counts"
    preprocessor = Preprocessor().fit(counts, LABELS)
    shallow, deep = np.asarray(preprocessor.transform(counts[:1] * [[0.5], [3]]))
    assert abs(shallow - deep).max() < 0.02


@pytest.mark.parametrize("decimals", [1, 2])
def test_rounded_tpm_is_not_detected_as_counts(decimals):
    counts = generate_estimated_counts()
    tpm = (counts / counts.sum(1, keepdims=True) * 1e5).round(decimals)
    assert infer_transform(tpm) == "log"


@pytest.mark.parametrize("divisor", [1, 100])
def test_an_absent_taxon_is_below_every_detected_value(divisor):
    profile = generate_all_rank_profile() / np.float32(divisor)
    assert infer_transform(profile) == "log_ratio"
    rows = np.tile(profile[0], (3, 1))
    rows[:, -1] = np.array([0, 0.01, 2]) / divisor
    (scores,) = Preprocessor().fit(profile, LABELS).transform(rows).views
    assert torch.all(scores[:, -1].diff() > 0)


@pytest.mark.parametrize(
    ("features", "layout", "configured", "offset", "expected"),
    [
        (["a", "b"], {"value_column": "NumReads"}, "auto", 0, "counts"),
        (["a", "b"], {"value_column": "NumReads"}, "log", 0, "log"),
        (["a", "b"], {"value_column": "NumReads"}, "auto", -1, "auto"),
        (["k__A|p__B", "k__A|p__C"], {}, "auto", 0, "log_ratio"),
        (["k__A|p__B", "k__A|p__C"], {}, "auto", -1, "auto"),
        (["a", "b"], {}, "auto", 0, "auto"),
    ],
)
def test_file_layout_overrides_only_the_auto_transform(
    features, layout, configured, offset, expected
):
    values = np.array([[0, 40.5], [12.25, 3]], np.float32) + offset
    settings = PreprocessingSettings(transform=configured)
    assert apply_assay_transform(settings, features, layout, values).transform == expected
