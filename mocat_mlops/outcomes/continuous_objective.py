"""The fitting and calibration that regression and survival objectives share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor, nn

from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.objective import Calibration, Objective, sum_observed_values

MIN_SLOPE = 0.05
# Shrinks mixture weights towards equality, because members are similar and their ranking is noisy.
WEIGHT_PENALTY = 5.0
# In a recalibration, the previous slope and level count as this many patients or events.
SLOPE_PRIOR_COUNT = 20
LEVEL_PRIOR_COUNT = 2

# Maps a linear predictor to the summed loss and its gradient.
LossFunction = Callable[[Array], tuple[float, Array]]


class ContinuousObjective(Objective):
    calibration_settings: Sequence[str] = ("slope", "intercept")

    @abstractmethod
    def to_linear_predictor(self, predictions: Array) -> Array:
        """Return `predictions` on the scale before the link function, [rows]."""

    @abstractmethod
    def build_summed_loss(self, y: Targets) -> LossFunction:
        """Return a negative log-likelihood of `y` that is invariant to a shift of the predictor."""

    @abstractmethod
    def compute_null_residuals(self, y: Targets) -> Array:
        """Return the null model's residuals. A feature correlated with them is predictive."""

    def compute_feature_scores(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the F test of each column's correlation with the null model's residuals."""
        residuals = torch.from_numpy(self.compute_null_residuals(y.numpy()))
        row_weights = torch.stack([torch.ones_like(residuals), residuals, residuals.square()])
        weight_sums, products, value_squares = sum_observed_values(values, row_weights)
        counts, residual_sums, residual_squares = weight_sums
        residual_squares = residual_squares - residual_sums.square() / counts.clamp(min=1)
        r2 = products[1].square() / (value_squares * residual_squares).clamp(min=1e-300)
        dof = (counts - 2).clamp(min=0)
        f_statistics = torch.where(residual_squares > 1e-12, dof * r2 / (1 - r2).clamp(min=1e-6), 0)
        p_values = special.fdtrc(1, dof.clamp(min=1).numpy(), f_statistics.numpy())
        return f_statistics.float(), torch.from_numpy(p_values)

    def fit_mixture_weights(self, y: Targets, member_predictions: Sequence[Array]) -> Array:
        """Fit positive stacking weights and normalise them. Calibration restores their scale."""
        predictors = np.stack(list(map(self.to_linear_predictor, member_predictions)), 1)
        loss_function = self.build_summed_loss(y)

        def compute_penalised_loss(weights: Array) -> tuple[float, Array]:
            loss, gradient = loss_function(predictors @ weights)
            centred_weights = weights - weights.mean()
            return (
                loss + WEIGHT_PENALTY / 2 * float(centred_weights @ centred_weights),
                gradient @ predictors + WEIGHT_PENALTY * centred_weights,
            )

        initial_weights = np.full(len(member_predictions), 1 / len(member_predictions))
        bounds = [(1e-3, 3)] * len(member_predictions)
        solution = optimize.minimize(
            compute_penalised_loss, initial_weights, jac=True, bounds=bounds
        )
        return np.asarray(solution.x / solution.x.sum())[:, None]

    def compute_evidence(self, predictions: Tensor, column: int) -> Tensor:
        return predictions[:, column].double()

    def recalibrate(self, previous: Calibration, y: Targets, predictions: Array) -> Calibration:
        """Shrink the site's slope, and its level at the mean prediction, towards `previous`."""
        site = self.fit_calibration(y, predictions)
        mean_predictor = float(self.to_linear_predictor(predictions).mean())
        previous_level = previous["intercept"] + previous["slope"] * mean_predictor
        site_level = site["intercept"] + site["slope"] * mean_predictor
        sample_size = self._get_effective_sample_size(y)
        level = self._update_level(previous_level, site_level, sample_size)
        slope = _shrink_estimate(site["slope"], previous["slope"], sample_size, SLOPE_PRIOR_COUNT)
        return {"slope": slope, "intercept": level - slope * mean_predictor}

    def _get_effective_sample_size(self, y: Targets) -> float:
        return len(y)

    def _update_level(self, previous_level: float, site_level: float, sample_size: float) -> float:
        return _shrink_estimate(site_level, previous_level, sample_size, LEVEL_PRIOR_COUNT)

    def compute_expected_loss(self, expected: Array, predictions: Array) -> float:
        errors = self.to_linear_predictor(predictions) - self.to_linear_predictor(expected)
        return float(np.mean(errors**2) / 2)

    def build_calibrator(self, calibration: Calibration) -> nn.Module:
        return LinearCalibration(self.build_link(), **calibration)


def _shrink_estimate(estimate: float, prior: float, sample_size: float, prior_count: int) -> float:
    return prior + (estimate - prior) * sample_size / (sample_size + prior_count)


class LinearCalibration(nn.Module):
    """An affine map of the linear predictor. `link` must have `inverse`. The confidence is 1."""

    confidence = "none"

    def __init__(self, link: nn.Module, slope: float = 1, intercept: float = 0) -> None:
        super().__init__()
        self.link = link
        self.slope = slope
        self.intercept = intercept

    def forward(self, predictions: Tensor, confidence: Tensor | None) -> tuple[Tensor, Tensor]:
        predictor = self.link.inverse(predictions)  # type: ignore[operator]
        predictions = self.link(predictor * self.slope + self.intercept)
        return predictions, torch.ones_like(predictions[:, 0])
