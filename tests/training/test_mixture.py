"""The ensemble's shrunken weights, and calibration on several sets of predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mocat_mlops.models.base import OutOfFold
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.training.calibration import fit_stacked_calibration
from mocat_mlops.training.mixture import Mixture


def test_weights_are_shrunk_by_each_components_labelled_row_count():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(800, 2))
    y = truth.copy()
    y[200:, 1] = np.nan
    outcome = Joint([Regression("first"), Regression("second")]).fit_targets(y)
    members = [truth + rng.normal(0, 0.05, truth.shape), rng.normal(size=truth.shape)]
    weights = Mixture.fit(outcome, y, members, members).weights
    # Stacking gives the noise almost no weight, so it has half of s = 200 / (200 + n).
    assert_allclose(weights, [[0.9, 0.75], [0.1, 0.25]], atol=0.03)


def test_stacked_calibration_matches_least_squares_on_the_concatenated_predictions():
    rng = np.random.default_rng(0)
    y = rng.normal(size=500)
    outcome = Regression("number").fit_targets(y)
    site_predictions = rng.normal(size=(500, 1))
    patient_predictions = y[:, None] + rng.normal(0, 0.1, (500, 1))
    results = [OutOfFold(site_predictions), OutOfFold(patient_predictions)]
    expected_slope, _ = np.polyfit(
        np.r_[site_predictions, patient_predictions][:, 0], np.r_[y, y], 1
    )
    assert fit_stacked_calibration(outcome, y, results[:1])["slope"] < 0.15
    slope = fit_stacked_calibration(outcome, y, results)["slope"]
    assert slope == pytest.approx(expected_slope, abs=0.03)
