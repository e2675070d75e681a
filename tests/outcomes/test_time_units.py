"""Units between cohorts, and the times that a survival outcome stores."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.assessment import align_horizons
from mocat_mlops.evaluation.transfer_units import convert_to_model_units, has_different_time_scales
from mocat_mlops.jobs.validation.models import _get_comparison_key
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.metrics import estimate_kaplan_meier
from mocat_mlops.outcomes.survival.outcome import Survival

UNDECLARED = Survival("time", "died")
DAYS = Survival("time", "died", time_unit="days")


def generate_days(seed, row_count=150, mean_survival=700, follow_up=2500):
    rng = np.random.default_rng(seed)
    deaths = rng.exponential(mean_survival, row_count)
    censoring = rng.uniform(0, follow_up, row_count)
    return np.c_[np.ceil(np.minimum(deaths, censoring)), deaths < censoring]


def test_a_declared_or_named_unit_is_converted_also_in_a_joint_outcome():
    model = DAYS.fit_targets(generate_days(0))
    y = generate_days(1)
    for cohort in (replace(DAYS, time_unit="weeks"), Survival("OS_WEEKS", "died")):
        assert_allclose(convert_to_model_units(y / [7, 1], cohort, model), y)
    joint = Joint([Regression("dose"), model])
    y = np.c_[np.zeros(len(y)), y]
    y[0, 1:] = np.nan
    assert_allclose(convert_to_model_units(y / [1, 7, 1], cohort, joint), y)


@pytest.mark.parametrize("factor", [1 / 7, 1 / 4.35, 4.35, 7, 30])
def test_undeclared_unit_change_is_rejected_with_the_manifest_line(factor):
    for outcome in (UNDECLARED, DAYS):
        model = outcome.fit_targets(generate_days(0))
        with pytest.raises(MocatError, match="`time_unit: "):
            convert_to_model_units(generate_days(1) * [factor, 1], UNDECLARED, model)
    rescaled = UNDECLARED.fit_targets(generate_days(1) * [factor, 1])
    assert has_different_time_scales(model, rescaled)


@pytest.mark.parametrize("changes", [{"follow_up": 300}, {"mean_survival": 1400}, {}])
def test_a_shorter_study_or_a_healthier_cohort_is_not_another_unit(changes):
    model = UNDECLARED.fit_targets(generate_days(0))
    y = generate_days(1, **changes)
    assert_allclose(convert_to_model_units(y, UNDECLARED, model), y)
    assert not has_different_time_scales(model, UNDECLARED.fit_targets(y))


def test_a_declared_unit_accepts_any_time_scale():
    y = generate_days(1, mean_survival=50)
    assert_allclose(convert_to_model_units(y, DAYS, DAYS.fit_targets(generate_days(0))), y)


def test_skewed_outcome_rescaled_by_ten_is_rejected():
    training, cohort = np.random.default_rng(0).lognormal(1.5, 1, (2, 150))
    model = Regression("crp").fit_targets(training)
    assert model.scale.sign
    assert_allclose(convert_to_model_units(2 * cohort, model, model), 2 * cohort)
    for factor in (10, 0.1):
        with pytest.raises(MocatError, match="same units"):
            convert_to_model_units(factor * cohort, model, model)


def test_survival_models_are_compared_whatever_their_column_names_and_units():
    y = generate_days(0)
    by_api = Survival("time", "event", time_unit="days").fit_targets(y)
    by_command = Survival("os_weeks", "vital_status", ["deceased"]).fit_targets(y / [7, 1])
    assert _get_comparison_key(by_api) == _get_comparison_key(by_command)
    first, second = align_horizons([by_api, by_command], y)
    risk = np.zeros((len(y), 1))
    assert first.compute_metrics(y, risk) == pytest.approx(
        second.compute_metrics(y, risk), abs=0.002
    )


@pytest.mark.parametrize("mean_survival", [15, 60, 700])
@pytest.mark.parametrize("row_count", [30, 150, 1500])
def test_no_stored_time_belongs_to_one_patient(row_count, mean_survival):
    y = generate_days(0, row_count, mean_survival)
    outcome = DAYS.fit_targets(y)
    for time in (outcome.horizon, *outcome.times):
        assert np.sum(y[:, 0] == time) not in range(1, 5)
    times = np.linspace(0, outcome.horizon, 30)
    survival = outcome.predict_survival(np.zeros((1, 1)), times)[0]
    assert_allclose(survival, estimate_kaplan_meier(y, times), atol=0.015 + 5 / row_count)
