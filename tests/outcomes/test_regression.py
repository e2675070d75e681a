"""The regression outcome: scaling, calibration, intervals and metrics."""

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.feature_selection import f_regression
from sklearn.linear_model import Ridge

from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression

# Each function maps a standard normal variable to the named distribution.
SHAPES = {
    "plain": lambda z: 70 + 10 * z,
    "tiny": lambda z: 5e-9 + 1e-9 * z,
    "huge": lambda z: 1e20 * z,
    "far from 0": lambda z: 1e4 + z,
    "skewed": lambda z: np.exp(1.5 * z),
    "skewed, tiny and negative": lambda z: 1e-9 * (np.exp(z) - 3),
    "skewed to the left": lambda z: 100 - np.exp(-z),
    "mostly 0": lambda z: (z - 0.5).clip(0) ** 2,
}
OUTCOME = Regression("x")


def draw_targets(shape, count, seed):
    """Return `count` values of the distribution `shape`, and a signal that predicts them."""
    signal, noise = np.random.RandomState(seed).normal(size=(2, count))
    return SHAPES[shape](0.9 * signal + 0.44 * noise), signal


def apply_link(outcome, signal):
    return outcome.objective.build_link()(torch.tensor(signal[:, None]).float()).numpy()


@pytest.mark.parametrize("shape", SHAPES)
def test_calibrated_predictions_are_unbiased_and_their_intervals_cover(shape):
    (y, signal) = draw_targets(shape, 1500, 0)
    (new_y, new_signal) = draw_targets(shape, 3000, 1)
    outcome = OUTCOME.fit_targets(y)
    assert bool(outcome.scale.sign) == shape.startswith(("skewed", "mostly"))
    raw = apply_link(outcome, signal / 2)
    new_raw = apply_link(outcome, new_signal / 2)
    calibration = outcome.objective.fit_calibration(y, raw)
    conformal = outcome.compute_conformal_scores(y, outcome.apply_calibration(raw, calibration))
    new_predictions = outcome.apply_calibration(new_raw, calibration)
    graph_predictions, _ = outcome.objective.build_calibrator(calibration)(
        torch.tensor(new_raw), None
    )
    assert_allclose(graph_predictions, new_predictions, rtol=1e-5, atol=1e-5 * y.std())
    assert abs(new_predictions.mean() - new_y.mean()) < 0.1 * y.std()
    assert outcome.compute_coverage(new_y, new_predictions, conformal, 0.9)[
        0
    ].mean() == pytest.approx(0.9, abs=0.035)
    predicted, low, high = map(
        np.array, outcome.format_output_columns(new_predictions, new_predictions, conformal, 0.9)
    )
    assert ((low < predicted) & (predicted < high)).all()
    assert outcome.check_against_null_model(conformal, None) is None
    assert outcome.compute_metrics(new_y, new_predictions)["r2"] > 0.5


@pytest.mark.parametrize("shape", ["skewed", "skewed to the left", "mostly 0"])
def test_inverse_log_does_not_extrapolate_far_beyond_the_training_range(shape):
    y, _ = draw_targets(shape, 200, 0)
    predictions = apply_link(OUTCOME.fit_targets(y), np.array([-9.0, 9]))
    assert (abs(predictions - np.median(y)) < 1.3 * np.ptp(y)).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_link_matches_torch_at_any_scale():
    joint = Joint(
        [Regression(shape).fit_targets(draw_targets(shape, 200, 0)[0]) for shape in SHAPES]
    )
    calibration = {f"slope{component.suffix}": 0.8 for component in joint.components}

    class CalibratedLink(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.link = joint.objective.build_link()
            self.calibrator = joint.objective.build_calibrator(calibration)

        def forward(self, scores):
            return self.calibrator(self.link(scores), None)[0]

    scores = torch.linspace(-2, 2, 5)[:, None].repeat(1, joint.output_count)
    torch.onnx.export(
        CalibratedLink().eval(), (scores,), "link.onnx", input_names=["scores"], dynamo=False
    )
    session = onnxruntime.InferenceSession("link.onnx")
    (onnx_predictions,) = session.run(None, {"scores": scores.numpy()})
    assert_allclose(
        onnx_predictions / joint.output_scales,
        CalibratedLink()(scores).numpy() / joint.output_scales,
        1e-5,
        1e-5,
    )


def test_weighted_metrics_match_sklearn():
    y, signal = draw_targets("skewed", 80, 2)
    outcome = OUTCOME.fit_targets(y)
    weights = np.random.RandomState(0).poisson(1, 80) * 1.0
    predictions = apply_link(outcome, signal).astype(float)
    scores, _ = outcome.compute_weighted_metrics(y, predictions, weights[None])
    reference_metrics = (
        metrics.r2_score,
        metrics.root_mean_squared_error,
        metrics.mean_absolute_error,
    )
    for name, metric in zip(("r2", "rmse", "mae"), reference_metrics, strict=True):
        assert_allclose(scores[name], metric(y, predictions, sample_weight=weights))
    assert "r2" not in outcome.compute_metrics(np.full(80, 0.1), predictions)


def test_ridge_fit_and_feature_scores_match_sklearn():
    y, signal = draw_targets("plain", 60, 3)
    rows = np.random.RandomState(0).normal(2, 1, (60, 4)) + signal[:, None] * [1, 0.3, 0, 0]
    objective = OUTCOME.fit_targets(y).objective
    scores = (y - y.mean()) / y.std()
    ((weights, bias),) = objective.fit_ridge_path(rows, y, [np.full(4, 0.1)])
    reference = Ridge(10).fit(rows, scores)
    assert_allclose([*weights[:, 0], *bias], [*reference.coef_, reference.intercept_], atol=1e-6)
    rows[:20] = np.nan
    feature_scores = objective.compute_feature_scores(torch.tensor(rows), torch.tensor(y))
    assert_allclose(
        np.array([statistic.numpy() for statistic in feature_scores]),
        f_regression(rows[20:], y[20:]),
        1e-5,
    )


def test_coverage_unsupported_by_the_sample_size_is_rejected():
    y, signal = draw_targets("plain", 15, 4)
    outcome = OUTCOME.fit_targets(y)
    predictions = apply_link(outcome, signal)
    conformal = outcome.compute_conformal_scores(y, predictions)
    with pytest.raises(MocatError, match=r"15 training values of 'x' .* at most 0.937"):
        outcome.format_output_columns(predictions, predictions, conformal, 0.95)


@pytest.mark.parametrize("factor", [100, 0.01])
def test_values_in_other_units_are_rejected(factor):
    (y, _) = draw_targets("plain", 100, 5)
    (new_y, _) = draw_targets("plain", 30, 6)
    outcome = OUTCOME.fit_targets(y - 40)  # So that 0 is only three deviations from the mean.
    outcome.check_testable(new_y - 45)
    with pytest.raises(MocatError, match="same units"):
        outcome.check_testable((new_y - 40) * factor)


def test_summary_omits_extreme_values():
    y = np.r_[-12.25, np.linspace(0, 1, 41), 7.125]
    assert (
        OUTCOME.summarise_targets(y, deidentify=True)
        == "x with median about 0.505 (quartiles 0.24 and 0.76)"
    )


def test_small_lognormal_sample_gets_log_with_zero_origin():
    scales = [OUTCOME.fit_targets(draw_targets("skewed", 15, seed)[0]).scale for seed in range(100)]
    assert np.mean([scale.origin == 0 for scale in scales if scale.sign]) > 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_loss_is_bounded_at_the_origin_of_the_log(sign):
    y = sign * np.random.default_rng(0).lognormal(size=200)
    outcome = Regression("x").fit_targets(y)
    nearest_to_zero = y[abs(y).argmin()]
    assert outcome.scale.sign == sign
    (loss,) = outcome.compute_losses(np.array([-sign * 1.0]), np.array([[nearest_to_zero]]))
    assert 1 <= loss <= 1.1**2


@pytest.mark.parametrize("shape", SHAPES)
def test_no_constant_prediction_beats_the_null_model(shape):
    y, signal = draw_targets(shape, 200, 0)
    outcome = OUTCOME.fit_targets(y)
    joint = Joint([outcome, outcome])
    for constant in (y.mean(), *np.quantile(y, [0.1, 0.5, 0.6, 0.9])):
        assert outcome.compute_gains(y, np.full((200, 1), constant)).mean() < 1e-9
        assert joint.compute_gains(np.c_[y, y], np.full((200, 2), constant)).mean() < 1e-9
    predictions = apply_link(outcome, signal)
    predictions = outcome.apply_calibration(
        predictions, outcome.objective.fit_calibration(y, predictions)
    )
    r2 = np.corrcoef(signal, outcome.scale.to_bounded_scores(y))[0, 1] ** 2
    assert outcome.compute_gains(y, predictions).mean() == pytest.approx(r2, abs=0.03)


def test_site_with_mean_outside_the_training_range_is_calibrated_on_the_log_scale():
    y, _ = draw_targets("skewed", 100, 0)
    outcome = OUTCOME.fit_targets(y)
    outcome.check_testable(50 * y)
    calibration = outcome.objective.fit_calibration(50 * y, y[:, None])
    assert calibration == pytest.approx(
        {"slope": 1, "intercept": np.log(50) / outcome.scale.deviation}
    )
