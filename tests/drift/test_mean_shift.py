"""The file-level mean shift test detects a batch effect, and ignores a change of class mix."""

import json

import numpy as np
import pytest
from support.commands import (
    MODEL_URIS,
    get_error_message,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.shifted_assay import SyntheticAssay

from mocat_mlops import Model
from mocat_mlops.drift.mean_shift import FeatureMeans


@pytest.fixture(scope="module")
def assay():
    return SyntheticAssay()


def compute_means(assay, rows):
    return assay.standardise_rows(rows).compute_means()


@pytest.mark.parametrize("row_count", [12, 30, 1000])
@pytest.mark.parametrize("class_fractions", [(0.6, 0.3, 0.1), (0.1, 0.1, 0.8), (0, 1, 0)])
def test_change_of_class_mix_is_not_a_shift(assay, class_fractions, row_count):
    for seed in range(5):
        assert not assay.reference.is_shifted(
            compute_means(assay, assay.draw_patients(row_count, class_fractions, seed)[0])
        )


@pytest.mark.parametrize("direction", ["up", "random per feature"])
def test_half_std_shift_is_detected_and_estimated_in_30_rows_of_any_class_mix(assay, direction):
    for seed, class_fractions in enumerate([(0.6, 0.3, 0.1), (0.1, 0.1, 0.8)] * 3):
        signs = (
            np.random.default_rng(seed).choice([-1, 1], assay.feature_count)
            if direction != "up"
            else 1
        )
        shifted_means = compute_means(
            assay,
            assay.draw_patients(30, class_fractions, seed)[0] + signs * assay.feature_stds / 2,
        )
        assert assay.reference.is_shifted(shifted_means)
        assert np.mean(assay.reference.estimate_offsets(shifted_means)[0] * signs) == pytest.approx(
            0.45, abs=0.12
        )


def test_offset_along_a_class_axis_is_a_shift_only_beyond_the_class_means(assay):
    rare_class_means = compute_means(assay, assay.draw_patients(200, (0, 0, 1))[0])
    assert not assay.reference.is_shifted(rare_class_means)
    assert assay.reference.is_shifted(rare_class_means._replace(values=rare_class_means.values * 2))


def test_single_subtype_is_not_a_shift_for_an_outcome_without_classes():
    assay = SyntheticAssay(has_classes=False)
    rows, _ = assay.draw_patients(60, (0, 0, 1))
    assert not assay.reference.is_shifted(compute_means(assay, rows))
    assert assay.reference.is_shifted(compute_means(assay, rows + assay.feature_stds))


def test_the_same_means_from_fewer_patients_give_smaller_offsets(assay):
    values = assay.reference.origin + np.random.default_rng(0).normal(0, 0.3, assay.feature_count)
    small_sample_offsets = assay.reference.estimate_offsets(
        FeatureMeans(values, np.full(assay.feature_count, 6))
    )[0]
    large_sample_offsets = assay.reference.estimate_offsets(
        FeatureMeans(values, np.full(assay.feature_count, 600))
    )[0]
    assert small_sample_offsets.std() < 0.6 * large_sample_offsets.std()
    assert large_sample_offsets.std() == pytest.approx(0.3, abs=0.04)


def test_reference_basis_does_not_disclose_an_outlier():
    assay = SyntheticAssay(patient_count=60, has_outlier=True)
    outlier_scores = assay.standardise_rows(assay.training_rows).scores[0]
    assert np.linalg.norm(assay.reference.basis[2:] @ outlier_scores) < 0.5 * np.linalg.norm(
        outlier_scores
    )


def test_shifted_file_is_reported_and_predictions_are_unchanged(rows):
    rna_columns = [name for name in rows if name.startswith("rna:")]
    rows[rna_columns] += rows[rna_columns].std() / 2
    rows.loc[::3, rna_columns[:20]] = np.nan
    rows.to_csv("moved.csv", index=False)
    stderr = run_mocat("score", "moved.csv", "-o", "out.csv").stderr
    for phrase in ("view 'rna' by 0.", "log-odds of", "of 60 predictions", "may not cover 90%"):
        assert phrase in stderr
    assert "`mocat adapt --model registry:/mocat/1 COHORT" in stderr
    assert "meth" not in stderr
    file_output = read_csv_table("out.csv")
    subset_output = run_score_command(rows[1:3])
    assert (
        file_output["warnings"].str.endswith("has shifted; prediction sets may not cover 90%").all()
    )
    assert set(subset_output["warnings"]) == {""}
    np.testing.assert_allclose(subset_output["p_case"], file_output["p_case"][1:3], atol=1e-6)
    assert subset_output["prediction_set"].tolist() == file_output["prediction_set"][1:3].tolist()
    rows[rna_columns] += 30
    rows.to_csv("moved.csv", index=False)
    assert "mocat adapt --model" in get_error_message("score", "moved.csv")


def test_missing_values_and_duplicate_rows_are_not_a_shift(rows):
    duplicated_rows = rows.iloc[np.arange(60) % 3].assign(sample=rows["sample"].to_numpy())
    rows.iloc[:, 1:30] = np.nan
    for input_rows in (duplicated_rows, rows):
        assert (
            not run_score_command(input_rows, MODEL_URIS[0])["warnings"]
            .str.contains("shifted")
            .any()
        )
    assert len(json.dumps(Model().info.shift)) < 15_000
