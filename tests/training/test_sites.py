"""Training with sites: folds, site corrections and new-site metrics."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import outcome_files
from support.model_fitting import make_trainer
from support.multi_site_cohort import generate_site_cohort

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.split import Split
from mocat_mlops.errors import MocatError
from mocat_mlops.models.linear import Ridge
from mocat_mlops.reports.sections.sites import (
    build_site_sections,
    build_site_tables,
    format_site_conclusion,
)
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.training import bias_correction
from mocat_mlops.training.results import TrainingResult
from mocat_mlops.training.site_correction import select_site_correction
from mocat_mlops.training.site_metrics import SMALL_SITES
from mocat_mlops.training.training_data import TrainingData


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(bias_correction, "MAX_RESAMPLES", bias_correction.MIN_RESAMPLES)


def make_training_data(cohort, correction="auto"):
    settings = {"rna": PreprocessingSettings(correction=correction)}
    return TrainingData(replace(cohort, preprocessing=settings), np.zeros(len(cohort.y), bool), 0)


def with_sites(cohort, sites):
    return replace(cohort, subgroups={"site": np.array(sites)})


def train_ridge(cohort, is_test=None):
    model_trainer = make_trainer(cohort, is_test)
    split = Split(np.zeros(len(cohort.y), bool) if is_test is None else is_test, "")
    return TrainingResult(cohort, split, model_trainer.data, [model_trainer.train_model(Ridge())])


def find_leaked_names(folds, names):
    """Return the `names` that occur in both the training and validation rows of a fold."""
    return {name for train, valid in folds.folds for name in set(names[train]) & set(names[valid])}


@pytest.mark.parametrize("sizes", [(40, 30, 20), (30, 20, 20, 10, 10, 10, 5, 1), (2,) * 40])
def test_only_the_calibration_folds_leave_whole_sites_out(sizes):
    cohort = generate_site_cohort(sizes)
    data = make_training_data(cohort)
    folds = data.calibration_folds
    assert not find_leaked_names(folds, data.sites)
    assert sorted(torch.cat([valid for _, valid in folds.folds])) == list(range(sum(sizes)))
    expected_folds = make_training_data(replace(cohort, subgroups={})).tuning_folds.folds
    for fold, expected in zip(data.tuning_folds.folds, expected_folds, strict=True):
        assert fold.valid.equal(expected.valid)


def test_a_patient_seen_at_two_sites_or_at_none_stays_in_one_fold():
    cohort = generate_site_cohort()
    groups = cohort.groups.copy()
    sites = cohort.sites.copy()
    groups[[40, 70]] = groups[0]
    groups[100] = groups[5]
    sites[[1, 2, 3, 100]] = ""
    data = make_training_data(replace(with_sites(cohort, sites), groups=groups))
    assert not find_leaked_names(data.calibration_folds, groups)
    assert data.primary_sites[100] == "lab0"
    assert "no site (3)" in data.site_note


def make_cohort_with_single_site_view():
    cohort = generate_site_cohort()
    cohort.values[30:, 50:] = np.nan
    return replace(
        cohort, schema=Schema({"rna": list(map(str, range(50))), "x": list("abcdefghij")})
    )


@pytest.mark.parametrize(
    ("cohort", "reason"),
    [
        (make_cohort_with_single_site_view(), "with view 'x' are from lab0"),
        (generate_site_cohort((50, 50)), "only 2 sites"),
        (generate_site_cohort((50, 50, 2)), "only 2 patients outside"),
        (generate_site_cohort((200, 10, 10)), "200 of the 220 training samples are from lab0"),
        (
            generate_site_cohort(case_fraction=(0, 0, 1, 0)),
            "30 of the 30 samples of 'case' are from lab2",
        ),
        (
            with_sites(generate_site_cohort(), ["", "a", "", "b", "", "c"] * 20),
            "50% of the training samples",
        ),
        (
            replace(generate_site_cohort(), groups=np.tile(np.arange(30), 4).astype(str)),
            "more than one site",
        ),
    ],
)
def test_unusable_sites_fall_back_to_standard_folds(cohort, reason, caplog):
    data = select_site_correction(make_training_data(cohort))
    data_without_sites = make_training_data(replace(cohort, subgroups={}))
    assert reason in data.site_note
    assert reason in caplog.text
    assert data.primary_sites is None
    assert data.tuning_folds.folds[0].valid.equal(data_without_sites.tuning_folds.folds[0].valid)


def test_only_sites_change_the_digest():
    cohort = generate_site_cohort()
    without_sites = replace(cohort, subgroups={})
    assert (
        without_sites.compute_digest()
        == replace(cohort, subgroups={"sex": cohort.sites}).compute_digest()
    )
    assert without_sites.compute_digest() == with_sites(cohort, [""] * 120).compute_digest()
    assert (
        len(
            {
                variant.compute_digest()
                for variant in (without_sites, cohort, with_sites(cohort, cohort.sites[::-1]))
            }
        )
        == 3
    )


def test_different_class_prior_is_not_a_site_effect():
    cohort = generate_site_cohort((40,) * 4, case_fraction=(0.05, 0.95, 0.1, 0.9))
    cohort.values[:, :15] += 2 * (cohort.labels == "case")[:, None]
    assert make_training_data(cohort, "drop").preprocessor.module_.views[0].feature_count == 60
    assert not make_training_data(cohort, "project").preprocessor.module_.views[0].axes.any()


def test_a_projection_keeps_no_axis_of_a_site_of_one_patient():
    cohort = generate_site_cohort((40, 40, 1), case_fraction=(0.5, 0.5, 1), effect="some")
    cohort.values[-1] *= 5
    axes = make_training_data(cohort, "project").preprocessor.module_.views[0].axes
    single_patient_row = make_training_data(cohort).standardise_rows().views[0][-1]
    assert 0 < (single_patient_row @ axes).norm() < 0.8 * single_patient_row.norm()


def test_centring_removes_an_unseen_offset():
    cohort = generate_site_cohort()
    data = make_training_data(cohort, "centre")
    rows = cohort.values[:5]
    assert np.allclose(data.standardise_rows(rows + 2), data.standardise_rows(rows), atol=1e-4)


def test_unpickled_fold_fits_its_correction_on_its_training_sites():
    cohort = generate_site_cohort()
    cohort.values[cohort.sites == "lab0", 40] += 5
    folds = pickle.loads(pickle.dumps(make_training_data(cohort, "drop").calibration_folds))
    assert [40 in module.inputs for module in folds.preprocessing] == [True, False, False, False]


def test_weights_before_a_projection_give_the_same_outputs():
    cohort = generate_site_cohort(effect="some")
    data = make_training_data(cohort, "project")
    weights = torch.linspace(-1, 1, 120).reshape(60, 2)
    plain = make_training_data(cohort).standardise_rows().views[0]
    view = data.preprocessor.module_.views[0]
    expected = data.standardise_rows().views[0] @ weights
    assert torch.allclose(plain @ view.fold_in_correction(weights), expected, atol=1e-4)
    assert not torch.allclose(plain @ weights, expected, atol=0.1)


def test_featurewise_preprocessing_ignores_other_features():
    data = make_training_data(generate_site_cohort(effect="level"), "centre")
    rows = data.rows[:4].copy()
    rows[:, 1:] += 1
    first_columns = [
        np.asarray(data.use_featurewise_preprocessing().standardise_rows(input_rows))[:, 0]
        for input_rows in (rows, data.rows[:4])
    ]
    assert np.array_equal(*first_columns)


def test_site_correction_without_sites_is_rejected():
    with pytest.raises(MocatError, match="Name their column as `site`"):
        select_site_correction(
            make_training_data(replace(generate_site_cohort(), subgroups={}), "project")
        )


def test_site_confounded_model_is_at_chance_for_a_new_site():
    cohort = generate_site_cohort((20,) * 8, case_fraction=(0.1, 0.9) * 4)
    rng = np.random.RandomState(1)
    signatures = rng.normal(0, 2, (8, 60)).repeat(20, 0)
    cohort = replace(cohort, values=(signatures + rng.normal(size=(160, 60))).astype(np.float32))
    training_result = train_ridge(cohort, np.arange(160) % 10 == 0)
    metrics = training_result.get_site_metrics("baseline")
    assert metrics["known_site_auc_low"] > 0.6 > metrics["new_site_auc"]
    assert metrics["new_site_auc_low"] < 0.5
    assert "clearly worse at a new site" in format_site_conclusion(training_result)[0]
    assert sum(size for _, size, _ in training_result.list_site_estimates("baseline")) == 144


def test_new_site_interval_widens_with_site_heterogeneity():
    homogeneous = generate_site_cohort((60,) * 4)
    heterogeneous = replace(homogeneous, values=homogeneous.values.copy())
    heterogeneous.values[:60] = np.random.RandomState(0).normal(size=(60, 60))
    narrow, wide = (
        train_ridge(cohort).new_site_estimates["baseline"]["auc"]
        for cohort in (homogeneous, heterogeneous)
    )
    assert wide.low < 0.5
    assert narrow.low > 0.8


def test_every_outcome_kind_has_per_site_metrics():
    clinical, genes = outcome_files.generate_tables(120)
    clinical["hospital"] = [*list("abcd") * 29, "e", "e", "f", None]
    cohort = outcome_files.build_cohort(
        outcome_files.JOINT | {"site": "hospital"}, input_tables=(clinical, genes)
    )
    training_result = train_ridge(cohort)
    (new_site_estimates,) = training_result.new_site_estimates.values()
    assert all(
        new_site_estimates[name].low
        < new_site_estimates[name].value
        < new_site_estimates[name].high
        for name in ("r2", "c_index")
    )
    assert new_site_estimates["r2"].value > 0.3
    assert [section.title for section in build_site_sections(training_result)] == [
        "A new site",
        "Each site",
    ]
    assert [row["site"] for row in build_site_tables(training_result)["sites.csv"]] == [
        *"abcd",
        SMALL_SITES,
    ]
    assert (
        not make_training_data(cohort, "project").preprocessor.module_.views[1].axes.isnan().any()
    )
