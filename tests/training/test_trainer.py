"""The trainer's handling of failed fits, repeated initial trials and calibration folds."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.model_fitting import bind_estimator, make_trainer

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.models.forest import Forest
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.training import training_data


@pytest.fixture(scope="module")
def cohort():
    return generate_cohort(patient_count=40, sizes={"a": 6, "b": 4}, classes=("x", "y"))


def test_a_diverging_refit_is_a_user_error_with_a_serial_executor(cohort):
    class DivergingRidge(Ridge):
        def fit_head(self, dataset):
            raise FloatingPointError("the loss is no longer finite")

    with pytest.raises(MocatError, match=r"Refitting .* failed: the loss is no longer finite"):
        make_trainer(cohort).train_model(DivergingRidge())


def test_initial_trials_are_not_repeated_when_their_settings_are_fixed(cohort):
    trainer = make_trainer(cohort, settings=("k=5", "sigma2=0.5"))
    estimator = bind_estimator(MmnClassifier, trainer.data)
    assert len(estimator.get_initial_trials(trainer.spaces["mmn"], trainer.data.tuning_folds)) == 1


def test_only_a_model_with_several_candidates_is_validated_on_other_folds(cohort):
    trainer = make_trainer(cohort)
    forest = trainer.train_model(Forest(tree_count=5))
    assert_allclose(forest.validation, forest.tuning.predictions)
    ridge = trainer.train_model(Ridge())
    assert not np.allclose(ridge.validation, ridge.tuning.predictions, atol=0.01)


@pytest.mark.parametrize(
    ("patient_count", "stratum_size", "is_large"),
    [(40, 20, True), (41, 20, False), (40, 21, False)],
)
def test_a_large_cohort_has_one_partition_of_three_folds(
    cohort, monkeypatch, patient_count, stratum_size, is_large
):
    monkeypatch.setattr(training_data, "LARGE_PATIENT_COUNT", patient_count)
    monkeypatch.setattr(training_data, "LARGE_STRATUM_SIZE", stratum_size)
    data = make_trainer(cohort).data
    assert len(data.tuning_folds.folds) == (3 if is_large else 5)
    assert (data.calibration_folds is data.tuning_folds) == is_large


def test_training_shares_the_cohorts_values_and_leaves_them_unchanged(cohort):
    cohort = replace(cohort, values=cohort.values.copy())
    expected_values = cohort.values.copy()
    trainer = make_trainer(cohort)
    trainer.train_all([MmnClassifier(), Ridge()])
    assert np.shares_memory(trainer.data.rows, cohort.values)
    assert_array_equal(cohort.values, expected_values)
