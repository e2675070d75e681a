"""The regression objective. Before the link function, model outputs are standardised scores."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import linalg, optimize
from torch import Tensor, nn
from torch.nn import functional

from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.continuous_objective import MIN_SLOPE, ContinuousObjective, LossFunction
from mocat_mlops.outcomes.objective import Calibration, LossDerivatives
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.regression.scale import MIN_LOG_SCORE, TargetScale

# A model that needs a larger slope is over-regularised, and its refit on more rows would overshoot.
MAX_SLOPE = 2.0
HUBER_DELTA = 2.0  # in standard deviations; beyond it, the loss's gradient is constant
GRAM_BATCH_SIZE = 2048  # rows, which are converted to float64 together
VOTE_SMOOTHING = 0.01  # the weight of the training mean in a neighbour vote


class InverseTargetTransform(nn.Module):
    """`TargetScale.to_original_units` and its inverse, as a module for the exported graph.

    No term is added in the user's units, because ONNX's optimiser treats one under 1e-8 as 0.
    """

    def __init__(self, scale: TargetScale) -> None:
        super().__init__()
        self.sign = scale.sign
        self.deviation = scale.deviation
        self.highest = scale.highest
        self.unit = math.exp(scale.mean) if scale.sign else scale.deviation
        self.shift = (scale.origin if scale.sign else scale.mean) / self.unit

    def forward(self, scores: Tensor) -> Tensor:
        if not self.sign:
            return (scores + self.shift) * self.unit
        log_values = (self.sign * scores.double()).clamp(max=self.highest) * self.deviation
        return ((self.sign * log_values.exp() + self.shift) * self.unit).to(scores.dtype)

    def inverse(self, predictions: Tensor) -> Tensor:
        if not self.sign:
            return predictions / self.unit - self.shift
        log_values = (
            (self.sign * (predictions.double() / self.unit - self.shift)).clamp(min=1e-37).log()
        )
        return (self.sign * (log_values / self.deviation).clamp(min=MIN_LOG_SCORE)).to(
            predictions.dtype
        )


class NeighbourMean(nn.Module):
    """Maps the neighbours' mean votes (score, weight) to their mean in the user's units."""

    def __init__(self, link: nn.Module) -> None:
        super().__init__()
        self.link = link

    def forward(self, mean_votes: Tensor) -> Tensor:
        return self.link(mean_votes[:, :1] / (mean_votes[:, 1:] + VOTE_SMOOTHING))


class SquaredError(ContinuousObjective):
    outcome: Regression
    loss_term = "regression"
    c_scale = 0.25
    slope_range = (MIN_SLOPE, MAX_SLOPE)

    def _to_scores(self, y: Targets) -> Array:
        return self.outcome.scale.to_bounded_scores(y)

    def to_linear_predictor(self, predictions: Array) -> Array:
        return self.outcome.scale.to_scores(predictions[:, 0])

    def compute_null_residuals(self, y: Targets) -> Array:
        return self._to_scores(y)

    def build_summed_loss(self, y: Targets) -> LossFunction:
        scores = self._to_scores(y)

        def compute_loss(predictor: Array) -> tuple[float, Array]:
            errors = predictor - scores - np.mean(predictor - scores)
            variance = float(errors @ errors) / len(y) + 1e-9
            return len(y) / 2 * np.log(variance), errors / variance

        return compute_loss

    def build_loss_derivatives(self, y: Targets) -> LossDerivatives:
        scores = self._to_scores(y)[:, None]
        return lambda outputs: (outputs - scores, np.ones_like(outputs))

    def build_link(self) -> nn.Module:
        return InverseTargetTransform(self.outcome.scale)

    def encode_network_targets(self, y: Tensor) -> Tensor:
        return torch.from_numpy(self._to_scores(y.numpy())).float()

    def compute_network_losses(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.huber_loss(outputs[:, 0], targets, reduction="none", delta=HUBER_DELTA)

    def compute_confidence_target(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (-self.compute_network_losses(outputs.detach(), targets, 0)).exp()

    def fit_ridge_path(
        self, features: Array, y: Targets, c_path: Sequence[Array]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        means = features.mean(0, dtype=float)
        scores = self._to_scores(y)
        gram = np.zeros((len(means), len(means)))
        moments = np.zeros(len(means))
        for start in range(0, len(y), GRAM_BATCH_SIZE):
            row_slice = slice(start, start + GRAM_BATCH_SIZE)
            centred = features[row_slice] - means
            gram += centred.T @ centred
            moments += scores[row_slice] @ centred
        for column_c in c_path:
            penalised = gram.copy()
            penalised[np.diag_indices_from(gram)] += 1 / column_c
            # The transpose is in Fortran order, which LAPACK factorises without another copy.
            weights = linalg.cho_solve(linalg.cho_factor(penalised.T, overwrite_a=True), moments)
            bias = scores.mean() - means @ weights
            yield torch.tensor(weights[:, None]).float(), torch.tensor([bias]).float()

    def encode_neighbour_targets(self, y: Tensor) -> Tensor:
        return torch.stack([self.encode_network_targets(y), torch.ones(len(y))], 1)

    def build_vote_decoder(self, votes: Tensor, size_correction: float, power: float) -> nn.Module:
        return NeighbourMean(self.build_link())

    def fit_calibration(
        self, y: Targets, predictions: Array, confidence: Array | None = None
    ) -> Calibration:
        scores = self._to_scores(y)
        predictor = self.to_linear_predictor(predictions)
        centred = predictor - predictor.mean()
        slope = np.clip(centred @ scores / (centred @ centred + 1e-12), *self.slope_range)
        return self.fit_calibration_with_slope(slope, y, predictions)

    def fit_calibration_with_slope(
        self, slope: float, y: Targets, predictions: Array
    ) -> Calibration:
        scores = self._to_scores(y)
        predictor = self.to_linear_predictor(predictions)
        intercept = np.mean(scores - slope * predictor)
        scale = self.outcome.scale

        def compute_bias(trial_intercept: float) -> float:
            return float(
                scale.to_original_units(slope * predictor + trial_intercept).mean() - y.mean()
            )

        # The exponential of a mean log underestimates the mean, so solve for an unbiased intercept.
        # There is no root if a site's mean exceeds the cap on predictions.
        if scale.sign and np.sign(compute_bias(-50)) != np.sign(compute_bias(50)):
            intercept = optimize.brentq(compute_bias, -50, 50)
        return {"slope": float(slope), "intercept": float(intercept)}

    def compute_row_metrics(self, predictions: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        scores = torch.from_numpy(self._to_scores(predictions[:, :, 0].numpy()))
        errors = (predictions[:, :, 0] - y) / self.outcome.deviation
        return (
            scores - self.encode_network_targets(y)
        ).square().float(), 1 - errors.square().float()
