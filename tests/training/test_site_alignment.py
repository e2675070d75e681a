"""The correction `align`, and its selection by held-out sites."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import zscore
from support.model_fitting import bind_estimator
from support.multi_site_cohort import generate_site_cohort

from mocat_mlops.adaptation.alignment import match_site_transform
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.biomarkers import _match_cohort_to_model
from mocat_mlops.models.linear import Ridge
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.studies.fold_refit import fit_fold_models
from mocat_mlops.training.site_correction import select_site_correction
from mocat_mlops.training.training_data import TrainingData

UNEQUAL_CASE_FRACTIONS = (0.2, 0.8, 0.3, 0.7)


def make_training_data(cohort, correction="auto", is_test=None):
    settings = {"rna": PreprocessingSettings(correction=correction)}
    is_test = np.zeros(len(cohort.y), bool) if is_test is None else is_test
    return TrainingData(replace(cohort, preprocessing=settings), is_test, 0)


def make_pooled_data(cohort):
    data = make_training_data(cohort)
    data.is_pooled = True
    return data


def generate_log_cohort(sizes=(50, 40, 30)):
    """Return a cohort of log intensities, all positive."""
    cohort = generate_site_cohort(sizes, feature_count=120)
    return replace(cohort, values=cohort.values + 9)


def convert_site(cohort, site, convert):
    values = cohort.values.copy()
    values[cohort.sites == site] = convert(values[cohort.sites == site])
    return replace(cohort, values=values)


def convert_to_counts(logs):
    depths = np.random.RandomState(0).uniform(0.3, 3, (len(logs), 1))
    return (2**logs * depths).round()


def convert_to_log_ratios(logs):
    return 0.5 * (logs - logs.mean(0))


def test_alignment_equals_standardising_each_site_by_itself():
    cohort = convert_site(generate_log_cohort(), "lab1", convert_to_log_ratios)
    data = make_training_data(cohort, "align")
    expected = np.vstack([zscore(cohort.values[cohort.sites == f"lab{i}"]) for i in range(3)])
    assert np.allclose(data.standardise_rows(), expected, atol=1e-3)
    assert data.alignments["rna"].reference_site == "lab0"
    assert np.array_equal(data.rows[:50], cohort.values[:50])
    assert np.array_equal(data.measured_rows, cohort.values)


@pytest.mark.slow
@pytest.mark.parametrize("counted_site", ["lab0", "lab1"])
def test_counts_and_logs_are_aligned_to_the_same_scores(counted_site):
    logs = generate_log_cohort()
    data = select_site_correction(
        make_training_data(convert_site(logs, counted_site, convert_to_counts))
    )
    assert data.view_configs[0].settings.transform == (
        "counts" if counted_site == "lab0" else "none"
    )
    expected = np.asarray(make_training_data(logs, "align").standardise_rows())
    assert np.corrcoef(np.ravel(data.standardise_rows()), expected.ravel())[0, 1] > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cohort", "expected"),
    [
        (generate_site_cohort(effect="level"), "align"),
        (convert_site(generate_log_cohort((50, 40)), "lab1", convert_to_log_ratios), "align"),
        (generate_site_cohort(), "auto"),
        (generate_site_cohort(case_fraction=UNEQUAL_CASE_FRACTIONS), "auto"),
        (generate_site_cohort((60, 60), case_fraction=(0.2, 0.8)), "auto"),
        (generate_site_cohort((15,) * 8, "level", case_fraction=(0, 1) * 4), "auto"),
        (generate_site_cohort((5,) * 24, "level"), "auto"),
    ],
    ids=["offsets", "two scales", "alike", "mix", "mix of two", "confounded", "small sites"],
)
def test_sites_are_aligned_only_if_held_out_sites_support_it(cohort, expected):
    data = select_site_correction(make_pooled_data(cohort))
    assert data.view_configs[0].settings.correction == expected
    assert ("on the scale of lab0" in data.site_note) == (expected == "align")


@pytest.mark.slow
def test_class_mix_is_not_mistaken_for_a_platform():
    cohort = generate_site_cohort((50,) * 4, case_fraction=(0.1, 0.9, 0.15, 0.85))
    cohort.values[:] += 3 * (cohort.labels == "case")[:, None]
    data = select_site_correction(make_pooled_data(cohort))
    assert not data.alignments
    assert "aligning them is clearly worse" in data.site_note


def test_a_site_column_does_not_align_values_of_one_kind():
    cohort = convert_site(generate_log_cohort(), "lab1", lambda logs: logs + 5)
    data = select_site_correction(make_training_data(cohort))
    assert not data.alignments
    assert "`correction: align` may help" in data.site_note


def test_test_rows_of_a_known_site_are_aligned_independently_of_each_other():
    cohort = convert_site(generate_log_cohort(), "lab1", convert_to_log_ratios)
    is_test = np.arange(120) % 3 == 0
    data = make_training_data(cohort, "align", is_test)
    rows = np.flatnonzero(is_test & (cohort.sites == "lab1"))
    batch = np.asarray(data.standardise_rows(cohort.values[rows], cohort.sites[rows]))
    single = data.standardise_rows(cohort.values[rows[:1]], cohort.sites[rows[:1]])
    assert np.allclose(single, batch[:1], atol=1e-5)
    assert abs(batch.mean()) < 0.2
    with pytest.raises(ValueError, match="sites is required"):
        data.standardise_rows(cohort.values[rows])


def test_test_rows_of_a_new_site_are_standardised_by_themselves():
    cohort = convert_site(generate_log_cohort(), "lab2", convert_to_log_ratios)
    is_test = cohort.sites == "lab2"
    data = make_training_data(cohort, "align", is_test).select_features([3, 5])
    scores = data.standardise_rows(cohort.values[is_test], cohort.sites[is_test])
    assert np.allclose(scores, zscore(cohort.values[is_test][:, [3, 5]]), atol=1e-3)


def test_biomarkers_align_a_held_out_site_before_dividing_it_among_the_folds():
    cohort = convert_site(generate_log_cohort(), "lab2", convert_to_log_ratios)
    cohort = replace(cohort, preprocessing={"rna": PreprocessingSettings(correction="align")})
    refitted = fit_fold_models(Ridge(), cohort, cohort.sites == "lab2", 0, CancellationToken())
    scores = torch.cat([fold.views[0] for fold in refitted.held_out_folds])
    assert abs(scores.mean()) < 0.1
    assert scores.std() == pytest.approx(1, abs=0.1)


def test_biomarkers_of_an_aligned_model_accept_a_cohort_from_one_site():
    model = bind_estimator(Ridge, make_training_data(generate_log_cohort(), "align"))
    cohort = _match_cohort_to_model(generate_log_cohort((40,)), model, "mocat/1")
    assert not TrainingData(cohort, np.zeros(40, bool), 0).alignments


@pytest.mark.parametrize("is_trained_on_counts", [False, True])
def test_adaptation_gives_a_new_site_the_transform_that_training_would(is_trained_on_counts):
    logs = generate_log_cohort((40,))
    counts = convert_site(logs, "lab0", convert_to_counts)
    training, site = (counts, logs) if is_trained_on_counts else (logs, counts)
    view = make_training_data(training).preprocessor.module_.views[0]
    expected = make_training_data(site).preprocessor.module_.views[0].scale
    actual = match_site_transform(view, site.values, training.values.max()).scale
    rows = torch.from_numpy(site.values)
    assert actual.name == ("none" if is_trained_on_counts else "counts")
    assert torch.allclose(actual.estimate_depth(rows), expected.estimate_depth(rows))


def test_a_small_site_is_reported_and_left_as_it_is():
    cohort = generate_log_cohort((50, 40, 6))
    data = select_site_correction(make_training_data(cohort, "align"))
    assert np.array_equal(data.rows[90:], cohort.values[90:])
    assert "under 12 patients (6), are not aligned" in data.site_note


def test_alignment_without_sites_is_rejected():
    with pytest.raises(MocatError, match="two or more training sites"):
        make_training_data(replace(generate_site_cohort(), subgroups={}), "align")
