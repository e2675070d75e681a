"""The cross-entropy objective, which fits and calibrates classifiers."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor, nn
from torch.nn import functional

from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.classification.calibration import (
    SLOPE_RANGE,
    TemperatureScaling,
    fit_confidence,
    fit_temperature,
)
from mocat_mlops.outcomes.classification.outcome import PROBABILITY_ROUNDING_ERROR, Classification
from mocat_mlops.outcomes.objective import (
    Calibration,
    LossDerivatives,
    Objective,
    sum_observed_values,
)
from mocat_mlops.outcomes.ridge_path import solve_ridge_path

# The Dirichlet prior of mixture weights: the pseudo-count of rows assigned to each member.
PRIOR_ROW_COUNT = 1.0
MAX_EM_STEPS = 500
# Prior standard deviations of a calibration's change between sites.
LOG_TEMPERATURE_DEVIATION = 0.5
INTERCEPT_DEVIATION = 0.5
# Added to each class's vote fraction, so that no probability is 0.
VOTE_SMOOTHING = 0.01


class ClassVote(nn.Module):
    """Maps the neighbours' mean votes to class probabilities, corrected for class size."""

    sizes: Tensor

    def __init__(self, votes: Tensor, size_correction: float, power: float) -> None:
        super().__init__()
        self.power = power
        self.register_buffer("sizes", (votes.sum(0).clamp(min=1) / len(votes)) ** size_correction)

    def forward(self, mean_votes: Tensor) -> Tensor:
        votes = mean_votes / self.sizes
        votes = votes / votes.sum(1, keepdim=True).clamp(min=1e-12)
        return ((votes + VOTE_SMOOTHING).log() * self.power).softmax(1)


class CrossEntropy(Objective):
    outcome: Classification
    loss_term = "classification"
    slope_range = SLOPE_RANGE

    def __init__(self, outcome: Classification) -> None:
        super().__init__(outcome)
        confidence_keys = ("confidence_slope", "confidence_intercept")
        self.calibration_settings = ("temperature", *confidence_keys, *outcome.intercept_names)

    def compute_feature_scores(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return a one-way ANOVA of each column of `values`. For two classes, F equals t²."""
        class_indicators = functional.one_hot(y).T.double()
        counts, sums, total_squares = sum_observed_values(values, class_indicators)
        between_squares = (sums.square() / counts.clamp(min=1)).sum(0)
        within_squares = total_squares - between_squares
        class_counts = (counts > 0).sum(0)
        between_dof = (class_counts - 1).clamp(min=1)
        within_dof = counts.sum(0) - class_counts
        min_variance = 1e-6 * total_squares / counts.sum(0).clamp(min=1) + 1e-300
        within_variance = (within_squares / within_dof).clamp(min=min_variance)
        f_statistics = (between_squares / between_dof) / within_variance
        f_statistics = torch.where((class_counts > 1) & (within_dof > 0), f_statistics, 0)
        p_values = special.fdtrc(
            between_dof.numpy(), within_dof.clamp(min=1).numpy(), f_statistics.numpy()
        )
        return f_statistics.float(), torch.from_numpy(p_values)

    def build_link(self) -> nn.Module:
        return nn.Softmax(1)

    def compute_network_losses(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.cross_entropy(
            outputs, targets.long(), label_smoothing=smoothing, reduction="none"
        )

    def compute_confidence_target(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the probability of each row's true class."""
        return outputs.detach().softmax(1).gather(1, targets.long().unsqueeze(1)).squeeze(1)

    def fit_ridge_path(
        self, features: Array, y: Targets, c_path: Sequence[Array]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield L2-penalised logistic regressions. `y` must contain every class."""
        class_count = self.outcome.output_count
        # A binary model has coefficients for the second class only; the first gets zeros.
        reference_count = int(class_count == 2)
        indicators = (y == np.arange(reference_count, class_count)[:, None]).astype(float)

        def compute_losses(logits: Array) -> tuple[Array, Array]:
            shifts = logits.max(1, keepdims=True, initial=0 if reference_count else -np.inf)
            odds = np.exp(logits - shifts)
            totals = odds.sum(1, keepdims=True) + (np.exp(-shifts) if reference_count else 0)
            losses = (np.log(totals) + shifts).sum((1, 2)) - np.vecdot(logits, indicators).sum(1)
            return losses, odds / totals - indicators

        row_curvatures = np.full(len(y), indicators.var(1).mean())
        path = solve_ridge_path(features, c_path, compute_losses, row_curvatures, len(indicators))
        padding = (reference_count, 0)
        for weights, bias in zip(*(torch.tensor(array).float() for array in path), strict=True):
            yield functional.pad(weights.T, padding), functional.pad(bias, padding)

    def build_loss_derivatives(self, y: Targets) -> LossDerivatives:
        class_indicators = self.compute_null_residuals(y)

        def compute_derivatives(outputs: Array) -> tuple[Array, Array]:
            probabilities = special.softmax(outputs, 1)
            return probabilities - class_indicators, probabilities * (1 - probabilities)

        return compute_derivatives

    def compute_null_residuals(self, y: Targets) -> Array:
        return np.eye(self.outcome.output_count)[y]

    def encode_neighbour_targets(self, y: Tensor) -> Tensor:
        return functional.one_hot(y, self.outcome.output_count).float()

    def build_vote_decoder(self, votes: Tensor, size_correction: float, power: float) -> nn.Module:
        return ClassVote(votes, size_correction, power)

    def fit_calibration(
        self, y: Targets, predictions: Array, confidence: Array | None = None
    ) -> Calibration:
        """Fit a temperature, and a scaling of `confidence` if that ranks errors better."""
        calibration = {"temperature": fit_temperature(predictions, y)}
        if confidence is not None:
            aucs = self.outcome.compute_confidence_metrics(y, predictions, confidence)
            if aucs and aucs["ranking_confnet"] > aucs["ranking_top_probability"]:
                slope, intercept = fit_confidence(confidence, predictions.argmax(1) == y)
                calibration["confidence_slope"] = slope
                calibration["confidence_intercept"] = intercept
        return calibration

    def fit_calibration_with_slope(
        self, slope: float, y: Targets, predictions: Array
    ) -> Calibration:
        return {"temperature": 1 / slope}

    def recalibrate(self, previous: Calibration, y: Targets, predictions: Array) -> Calibration:
        """Return the maximum a posteriori temperature and intercepts.

        The confidence becomes the top probability, because a network's ignores the intercepts.
        """

        def apply_steps(steps: Array) -> Calibration:
            temperature = previous["temperature"] * math.exp(steps[0] * LOG_TEMPERATURE_DEVIATION)
            shifts = zip(self.outcome.intercept_names, steps[1:] * INTERCEPT_DEVIATION, strict=True)
            intercepts = {name: previous.get(name, 0) + shift for name, shift in shifts}
            return {"temperature": temperature} | intercepts

        def compute_penalised_loss(steps: Array) -> float:
            losses = self.outcome.compute_losses(
                y, self.apply_calibration(predictions, apply_steps(steps))
            )
            return float(losses.sum() + steps @ steps / 2)

        initial_steps = np.zeros(1 + self.outcome.output_count)
        bounds = [(-12, 12)] * len(initial_steps)
        solution = optimize.minimize(compute_penalised_loss, initial_steps, bounds=bounds)
        return apply_steps(solution.x)

    def compute_expected_loss(self, expected: Array, predictions: Array) -> float:
        return float(
            -(expected * np.log(predictions.clip(PROBABILITY_ROUNDING_ERROR))).sum(1).mean()
        )

    def build_calibrator(self, calibration: Calibration) -> nn.Module:
        settings = dict(calibration)
        intercepts = [
            settings.pop(name) for name in self.outcome.intercept_names if name in settings
        ]
        return TemperatureScaling(intercepts, **settings)

    def fit_mixture_weights(self, y: Targets, member_predictions: Sequence[Array]) -> Array:
        """Return the weights that minimise the log loss, by expectation-maximisation."""
        true_class_probabilities = [
            predictions[np.arange(len(y)), y] for predictions in member_predictions
        ]
        likelihood = np.stack(true_class_probabilities, 1).astype(float).clip(1e-12)
        weights = np.full(len(member_predictions), 1 / len(member_predictions))
        total_count = len(y) + PRIOR_ROW_COUNT * len(weights)
        for _ in range(MAX_EM_STEPS):
            expected_counts = weights * np.reciprocal(likelihood.dot(weights)).dot(likelihood)
            previous_weights = weights
            weights = (expected_counts + PRIOR_ROW_COUNT) / total_count
            if max(abs(weights - previous_weights).tolist()) < 1e-5:
                break
        return weights[:, None]

    def compute_evidence(self, predictions: Tensor, column: int) -> Tensor:
        probabilities = predictions.double().clamp(min=1e-30)
        class_probability = probabilities[:, column]
        other_probability = probabilities.index_fill(1, torch.tensor(column), 0).sum(1)
        return (class_probability / other_probability).log()

    def compute_row_metrics(self, predictions: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        true_class_probabilities = predictions[:, torch.arange(len(y)), y]
        is_correct = predictions.argmax(2) == y
        return -true_class_probabilities.clamp(min=1e-30).log(), is_correct.float()
