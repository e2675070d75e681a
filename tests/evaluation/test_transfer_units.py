"""Detection of another unit in a cohort's outcome, or between two models."""

import numpy as np
import pytest

from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.transfer_units import (
    convert_to_model_units,
    find_rescaled_numbers,
    has_different_time_scales,
)
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival

DISTRIBUTIONS = {
    "normal": lambda rng, count: rng.normal(60, 10, count),
    "centered": lambda rng, count: rng.normal(0, 1, count),
    "lognormal": lambda rng, count: rng.lognormal(1, 1.5, count),
    "heavy_tailed": lambda rng, count: rng.lognormal(1, 2, count),
    "zero_inflated": lambda rng, count: rng.lognormal(1, 1, count) * (rng.random(count) < 0.4),
}
SEED_COUNT = 40


def is_rejected(y, model, accepted=()):
    try:
        convert_to_model_units(y, model, model, accepted)
    except MocatError as error:
        return "`accept: [" in str(error)
    return False


def generate_survival(rng, row_count, follow_up):
    deaths = rng.exponential(4000, row_count)
    censoring = rng.uniform(0, follow_up, row_count)
    return np.c_[np.ceil(np.minimum(deaths, censoring)), deaths < censoring]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_rescaled_numeric_outcome_is_rejected_unless_accepted(distribution):
    generate = DISTRIBUTIONS[distribution]
    rejections = []
    differences = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        model = Regression("crp").fit_targets(generate(rng, 200))
        y = generate(rng, 60)
        retraining_y = generate(rng, 200)
        retrained = [model.fit_targets(retraining_y * factor) for factor in (1, 10, 0.1)]
        rejections.append([is_rejected(y * factor, model) for factor in (1, 10, 0.1)])
        differences.append([find_rescaled_numbers(other, model) == ["crp"] for other in retrained])
        assert not is_rejected(y * 1000, model, ["value_scale:crp"])
    for same_unit_rate, *other_unit_rates in (np.mean(rejections, 0), np.mean(differences, 0)):
        assert same_unit_rate <= 0.025
        assert min(other_unit_rates) >= 0.9


@pytest.mark.parametrize(("factor", "follow_up"), [(4.35, 6000), (7, 9000)])
def test_longer_follow_up_does_not_mask_a_different_time_unit(factor, follow_up):
    rejections = []
    differences = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        model = Survival("time", "died").fit_targets(generate_survival(rng, 200, 3000))
        y = generate_survival(rng, 150, follow_up)
        rescaled = y / [factor, 1]
        assert not is_rejected(y, model)
        assert not has_different_time_scales(model, model.fit_targets(y))
        assert not is_rejected(rescaled, model, ["time_scale"])
        rejections.append(is_rejected(rescaled, model))
        differences.append(has_different_time_scales(model, model.fit_targets(rescaled)))
    assert min(np.mean(rejections), np.mean(differences)) >= 0.9
