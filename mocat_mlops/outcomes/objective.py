"""The interface for fitting models of an outcome. Outputs are on axis 1 of every tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.outcomes.base import Array, Outcome, Targets

Calibration = Mapping[str, float]
# Maps outputs before the link function to the summed loss's gradient and diagonal curvature.
# All three are [rows, outputs].
LossDerivatives = Callable[[Array], tuple[Array, Array]]


def sum_observed_values(values: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return three sums over the rows that are not NaN, for each column of `values`.

    They are the sums of `row_weights` [k, rows] and of the weighted centred values, both
    [k, columns], and the sum of the squared centred values [columns].
    """
    means = values.mean(0)
    if means.isnan().any():
        weight_sums = row_weights @ (values == values).to(values.dtype)
        centred = (values - values.nanmean(0)).nan_to_num()
    else:
        weight_sums = row_weights.sum(1, keepdim=True).expand(-1, values.shape[1])
        centred = values - means
    return weight_sums, row_weights @ centred, centred.square_().sum(0)


class Objective(ABC):
    """The losses, link function and calibration of one outcome."""

    loss_term: ClassVar[str]  # the name of its term in a network's loss
    # The factor that converts a C grid for logistic regression to one for this loss.
    c_scale: ClassVar[float] = 1
    calibration_settings: Sequence[str]  # the keys that a `Calibration` may have
    slope_range: ClassVar[tuple[float, float]]  # of a calibration, for one outcome

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @abstractmethod
    def compute_feature_scores(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the F statistic and p-value of each column of `values`, ignoring NaN."""

    @abstractmethod
    def build_link(self) -> nn.Module:
        """Return the module that maps a model's unbounded outputs to predictions."""

    # Neural networks.

    def encode_network_targets(self, y: Tensor) -> Tensor:
        """Convert a training set's `y` to targets of the same shape for the network's loss."""
        return y

    @abstractmethod
    def compute_network_losses(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        """Return each row's loss. `outputs` are the values before the link function."""

    @abstractmethod
    def compute_confidence_target(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the correctness of each row's prediction, from 0 to 1."""

    # Linear models, which are fitted to one outcome at a time.

    def fit_ridge_path(
        self, features: Array, y: Targets, c_path: Sequence[Array]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weights [columns, output_count] and the bias for each step of `c_path`.

        Each step has one inverse penalty C per column of `features`.
        """
        raise NotImplementedError

    def build_loss_derivatives(self, y: Targets) -> LossDerivatives:
        """Return the derivatives of the loss that `fit_ridge_path` minimises."""
        raise NotImplementedError

    def compute_null_residuals(self, y: Targets) -> Array:
        """Return the null model's residuals, up to a constant."""
        raise NotImplementedError

    # Nearest-neighbour voting.

    @abstractmethod
    def encode_neighbour_targets(self, y: Tensor) -> Tensor:
        """Return the vector that each row contributes to a neighbour's weighted mean, [rows, k]."""

    @abstractmethod
    def build_vote_decoder(self, votes: Tensor, size_correction: float, power: float) -> nn.Module:
        """Return the module that maps a weighted mean of `votes` to predictions.

        `size_correction` and `power` apply only to classification.
        """

    # Out-of-fold predictions.

    @abstractmethod
    def fit_calibration(
        self, y: Targets, predictions: Array, confidence: Array | None = None
    ) -> Calibration:
        """Fit a calibration to out-of-fold `predictions` and the model's optional `confidence`."""

    def fit_calibration_with_slope(
        self, slope: float, y: Targets, predictions: Array
    ) -> Calibration:
        """Fit one component's calibration with `slope` fixed."""
        raise NotImplementedError

    def recalibrate(self, previous: Calibration, y: Targets, predictions: Array) -> Calibration:
        """Fit one component's calibration to a site's uncalibrated `predictions`.

        The result is shrunk towards `previous`, so few labels change it only slightly.
        """
        raise NotImplementedError

    def compute_expected_loss(self, expected: Array, predictions: Array) -> float:
        """Return one component's mean loss, up to a constant, if `expected` is correct."""
        raise NotImplementedError

    @abstractmethod
    def build_calibrator(self, calibration: Calibration) -> nn.Module:
        """Return a module that calibrates predictions and an optional confidence, and returns both.

        The module's `confidence` attribute names the source of the confidence.
        """

    def apply_calibration(self, predictions: Array, calibration: Calibration) -> Array:
        """Calibrate `predictions` with the module that a bundle stores, in float64."""
        uncalibrated = torch.from_numpy(predictions.astype(float))
        return self.build_calibrator(calibration)(uncalibrated, None)[0].numpy()

    def get_calibration_slopes(self, calibration: Calibration) -> Array:
        """Return the factor by which `calibration` scales each pre-link output, [output_count]."""
        component_slopes = []
        for component in self.outcome.components:
            settings = component.select_settings(calibration)
            slope = settings.get("slope", 1) / settings.get("temperature", 1)
            component_slopes.append([slope] * component.outcome.output_count)
        return np.concatenate(component_slopes)

    @abstractmethod
    def fit_mixture_weights(self, y: Targets, member_predictions: Sequence[Array]) -> Array:
        """Return weights [members, components] for a mean of out-of-fold `member_predictions`."""

    @abstractmethod
    def compute_evidence(self, predictions: Tensor, column: int) -> Tensor:
        """Compute `Outcome.compute_evidence` differentiably."""

    @abstractmethod
    def compute_row_metrics(self, predictions: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's contribution to `loss_metric` and to `main_metric`.

        `predictions` is [prediction sets, rows, output_count]. Both results omit the last axis.
        """
