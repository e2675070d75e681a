"""The survival objective. A model's only output is the risk, which is a log hazard ratio."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.continuous_objective import MIN_SLOPE, ContinuousObjective, LossFunction
from mocat_mlops.outcomes.objective import Calibration, LossDerivatives
from mocat_mlops.outcomes.ridge_path import TOLERANCE, solve_ridge_path
from mocat_mlops.outcomes.survival import concordance, cox
from mocat_mlops.outcomes.survival.targets import is_stratified, iter_strata

MAX_SLOPE = 3.0
MAX_EXPONENTIAL_RISK = 3.0  # Above it, the hazard in a network's loss grows linearly.
VOTE_SMOOTHING = 0.2  # the weight of the cohort's event rate in a neighbour vote


class IdentityLink(nn.Module):
    """The identity link function: the output is already a risk."""

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs

    inverse = forward


class NeighbourRate(nn.Module):
    """Maps mean votes (exposure, events) to the log of observed over expected events."""

    def __init__(self, votes: Tensor) -> None:
        super().__init__()
        self.prior = VOTE_SMOOTHING * max(float(votes[:, 1].mean()), 1e-6)

    def forward(self, mean_votes: Tensor) -> Tensor:
        return ((mean_votes[:, 1:] + self.prior) / (mean_votes[:, :1] + self.prior)).log()


def _compute_exposure(y: Targets) -> Array:
    return cox.get_risk_sets(y).compute_exposure()


def _centre_within_strata(features: Array, y: Targets) -> Array:
    """Return `features` minus the mean of their stratum's values that are not NaN."""
    centred = np.empty_like(features)
    for rows in iter_strata(y):
        values = features[rows]
        centred[rows] = values - np.nansum(values, 0) / (values == values).sum(0).clip(1)
    return centred


def fit_cox_path(
    features: Array, y: Targets, c_path: Sequence[Array], tolerance: float = TOLERANCE
) -> Array:
    """Return the ridge Cox coefficients [steps, columns]. Each step has one C per column."""
    centred = (
        _centre_within_strata(features, y) if is_stratified(y) else features - features.mean(0)
    )
    risk_sets = cox.get_risk_sets(y)

    def compute_losses(risks: Array) -> tuple[Array, Array]:
        losses, gradient = risk_sets.compute_losses_and_gradient(risks)
        return losses.sum((1, 2)), gradient

    weights, _ = solve_ridge_path(
        centred, c_path, compute_losses, _compute_exposure(y), tolerance=tolerance
    )
    return weights[:, 0]


class CoxLoss(ContinuousObjective):
    loss_term = "survival"
    c_scale = 0.1
    slope_range = (MIN_SLOPE, MAX_SLOPE)

    def to_linear_predictor(self, predictions: Array) -> Array:
        return predictions[:, 0].astype(float)

    def _get_effective_sample_size(self, y: Targets) -> float:
        return float(y[:, 1].sum())

    def _update_level(self, previous_level: float, site_level: float, sample_size: float) -> float:
        """Keep `previous_level`, because the baseline hazard absorbs the site's."""
        return previous_level

    def compute_feature_scores(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Ignore the differences between strata, as a stratified log-rank test does."""
        if is_stratified(y.numpy()):
            values = torch.from_numpy(_centre_within_strata(values.numpy(), y.numpy()))
        return super().compute_feature_scores(values, y)

    def compute_null_residuals(self, y: Targets) -> Array:
        """Return the martingale residuals, which the log-rank test sums."""
        return y[:, 1] - _compute_exposure(y)

    def build_summed_loss(self, y: Targets) -> LossFunction:
        return cox.get_risk_sets(y).compute_summed_loss

    def build_loss_derivatives(self, y: Targets) -> LossDerivatives:
        """Use as curvature each row's expected event count, which bounds the Hessian's diagonal."""
        compute_loss = self.build_summed_loss(y)

        def compute_derivatives(outputs: Array) -> tuple[Array, Array]:  # all [rows, 1]
            gradient = compute_loss(outputs[:, 0])[1][:, None]
            return gradient, gradient + y[:, 1:2]

        return compute_derivatives

    def build_link(self) -> nn.Module:
        return IdentityLink()

    def encode_network_targets(self, y: Tensor) -> Tensor:
        """Replace time with exposure. The loss is then Poisson, so a batch needs no risk sets."""
        exposure = torch.from_numpy(_compute_exposure(y.numpy()))
        return torch.column_stack([exposure, y[:, 1:]]).float()

    def _compute_expected_events(self, risk: Tensor, targets: Tensor) -> Tensor:
        bounded_risk = risk.clamp(max=MAX_EXPONENTIAL_RISK)
        return targets[..., 0] * bounded_risk.exp() * (1 + risk - bounded_risk)

    def compute_network_losses(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return (
            self._compute_expected_events(outputs[:, 0], targets) - targets[..., 1] * outputs[:, 0]
        )

    def compute_confidence_target(self, outputs: Tensor, targets: Tensor) -> Tensor:
        expected_events = self._compute_expected_events(outputs[:, 0].detach(), targets)
        return (-(expected_events - targets[..., 1]).abs()).exp()

    def fit_ridge_path(
        self, features: Array, y: Targets, c_path: Sequence[Array]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for weights in fit_cox_path(features, y, c_path):
            bias = -features.mean(0, dtype=float) @ weights
            yield torch.tensor(weights[:, None]).float(), torch.tensor([bias]).float()

    def encode_neighbour_targets(self, y: Tensor) -> Tensor:
        return self.encode_network_targets(y)[:, :2]

    def build_vote_decoder(self, votes: Tensor, size_correction: float, power: float) -> nn.Module:
        return NeighbourRate(votes)

    def fit_calibration(
        self, y: Targets, predictions: Array, confidence: Array | None = None
    ) -> Calibration:
        slope = cox.fit_slope(y, self.to_linear_predictor(predictions), *self.slope_range)
        return self.fit_calibration_with_slope(slope, y, predictions)

    def fit_calibration_with_slope(
        self, slope: float, y: Targets, predictions: Array
    ) -> Calibration:
        """Set the intercept so that the mean calibrated risk is 0."""
        mean_risk = float(self.to_linear_predictor(predictions).mean())
        return {"slope": slope, "intercept": -slope * mean_risk}

    def compute_row_metrics(self, predictions: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        risk = predictions[:, :, 0]
        losses = cox.get_risk_sets(y.numpy()).compute_row_contributions(risk.numpy())
        earlier_rows, later_rows = map(torch.from_numpy, concordance.sample_pairs(y.numpy()))
        pair_concordance = ((risk[:, earlier_rows] - risk[:, later_rows]).sign() + 1) / 2
        row_concordance = torch.zeros_like(risk).index_add_(1, earlier_rows, pair_concordance)
        row_scale = len(y) / max(len(earlier_rows), 1)
        return torch.from_numpy(losses).float(), row_concordance * row_scale
