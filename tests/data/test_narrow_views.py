"""Detection of duplicates and training samples in narrow views and genotypes."""

import numpy as np
import pytest

from mocat_mlops import MocatError
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.duplicates.marker_sketches import MarkerSketch
from mocat_mlops.data.duplicates.patient_identity import SampleTable, resolve_identities
from mocat_mlops.data.duplicates.row_distances import RowDistances
from mocat_mlops.data.loaders.constant_views import check_constant_views
from mocat_mlops.tracking.training_record import IdentifyingValues, compute_fingerprints


def build_schema(*sizes):
    return Schema(
        {
            f"v{view_index}": [f"g{feature_index}" for feature_index in range(size)]
            for view_index, size in enumerate(sizes)
        }
    )


def count_patients(values, *sizes):
    """Return the number of groups and of rows that are not copies. Each half is one class."""
    samples = np.arange(len(values)).astype(str)
    labels = np.repeat(["a", "b"], len(values) // 2)
    schema = build_schema(*(sizes or [values.shape[1]]))
    table = SampleTable(schema, list(samples), values.astype(np.float32), labels, labels, samples)
    identities = resolve_identities(table)
    return len(set(identities.groups)), np.count_nonzero(~identities.is_copy)


@pytest.mark.parametrize("noise", [0, 0.001])
@pytest.mark.parametrize(
    ("patient_count", "sizes"), [(8, [8]), (8, [12]), (8, [8, 8, 8]), (2, [50]), (2, [300])]
)
def test_duplicate_rows_count_as_one_patient(patient_count, sizes, noise):
    rng = np.random.default_rng(0)
    values = np.repeat(rng.normal(7, 1, (patient_count, sum(sizes))), 80 // patient_count, 0)
    values += rng.normal(0, noise, values.shape)
    assert count_patients(values, *sizes) == (patient_count, patient_count)


UNRELATED_GENERATORS = {
    "binary": lambda rng: rng.random((400, 12)) < 0.2,
    "ordinal": lambda rng: rng.integers(0, 5, (400, 6)),
    "sparse_counts": lambda rng: rng.negative_binomial(0.2, 0.1, (400, 8)),
    "one_factor": lambda rng: 8 + rng.normal(size=(400, 1)) * rng.normal(size=8),
    "detection_limit": lambda rng: (rng.normal(size=(400, 1)) + rng.normal(5, 0.3, (400, 10))).clip(
        rng.normal(4, 0.1, 10)
    ),
    "thousandfold_classes": lambda rng: (
        rng.lognormal(0, 0.3, (400, 8)) * np.repeat([1, 1000], 200)[:, None]
    ),
}


@pytest.mark.parametrize("distribution", UNRELATED_GENERATORS)
def test_unrelated_patients_match_neither_each_other_nor_training_samples(distribution):
    values = UNRELATED_GENERATORS[distribution](np.random.default_rng(0)).astype(np.float32)
    assert count_patients(values) == (400, 400)
    schema = build_schema(values.shape[1])
    training = IdentifyingValues(schema, values[::2])
    for sketch in training.build_marker_sketches(np.arange(200).astype(str), np.ones(200, bool)):
        assert (sketch.match_samples(schema.columns, values[1::2]) < 0).all()


@pytest.mark.parametrize("sizes", [[8], [12], [11, 11, 11]])
def test_training_samples_match_after_rounding_rescaling_or_feature_loss(sizes):
    schema = build_schema(*sizes)
    values = np.random.default_rng(0).normal(8, 1.5, (200, sum(sizes))).astype(np.float32)
    training = IdentifyingValues(schema, values[:100])
    (sketch,) = training.build_marker_sketches(np.arange(100).astype(str), np.ones(100, bool))
    sketch = MarkerSketch.from_json(sketch.to_json())
    is_match = sketch.match_samples(schema.columns[1:], values[:, 1:].round(1)) >= 0
    assert is_match[:100].mean() >= 0.95
    assert not is_match[100:].any()
    assert (sketch.match_samples(schema.columns, 3 * values[:100] - 5) >= 0).all()


def test_genotypes_are_stored_only_as_hashes_that_survive_rounding_and_variant_loss():
    rng = np.random.default_rng(0)
    schema = Schema(build_schema(500).views, {"v0": Coding(alleles=["A/G"] * 500)})
    calls = rng.binomial(2, rng.uniform(0.1, 0.5, 500), (120, 500)).astype(np.float32)
    groups = np.arange(60).astype(str)
    assert not IdentifyingValues(schema, calls[:60]).build_sketches(groups, np.ones(60, bool))
    stored = set().union(*compute_fingerprints(calls[:60], schema, groups))
    dosages = calls + rng.uniform(-0.1, 0.1, calls.shape).astype(np.float32)
    dosages[:, :10] = np.nan
    is_match = [bool(stored & hashes) for hashes in compute_fingerprints(dosages, schema)]
    assert is_match == [True] * 60 + [False] * 60


def test_a_transformed_profile_of_one_taxon_has_no_fingerprint():
    log_ratios = np.repeat([-0.3, -0.1, 7.5], [700, 295, 5])
    copy_numbers = np.arange(1000) % 3
    rows = np.array([log_ratios, copy_numbers], np.float32)
    assert list(map(len, compute_fingerprints(rows, build_schema(1000)))) == [0, 1]


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_one_matrix_product_gives_the_mean_squared_differences(missing_fraction):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30, 60)).astype(np.float32)
    values[rng.random(values.shape) < missing_fraction] = np.nan
    expected = np.nanmean((values[:, None] - values) ** 2, axis=2)
    np.testing.assert_allclose(RowDistances(values).compute_batch(np.arange(30)), expected, 1e-4)


def test_a_constant_view_stops_evaluation_unless_it_is_accepted():
    values = np.hstack([np.arange(30)[:, None], np.zeros((30, 5))]).astype(np.float32)
    rows = IdentifyingValues(build_schema(1, 5), values)
    with pytest.raises(MocatError, match=r"view 'v1' is constant.*constant_view:v1"):
        check_constant_views(*rows, "site", ())
    check_constant_views(*rows, "site", ("constant_view:v1",))
    check_constant_views(rows.schema, values[:10], "site", ())
