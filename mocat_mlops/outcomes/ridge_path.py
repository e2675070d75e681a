"""A solver for the L2-penalised linear models of any convex loss, with all penalties at once.

Every step of the path is a separate L-BFGS problem. They iterate together, so an iteration is one
matrix product in each direction, and its Python overhead is shared.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mocat_mlops.outcomes.base import Array

HISTORY_SIZE = 8
MAX_ITERATIONS = 300
# A problem has converged when its next step would lower the mean loss by less than this.
TOLERANCE = 4e-7
ARMIJO_FRACTION = 1e-4

# Maps predictors [problems, outputs, rows] to the summed losses [problems] and their gradient.
BatchLossFunction = Callable[[Array], tuple[Array, Array]]


class _SecantPair(NamedTuple):
    step: Array
    gradient_change: Array
    inverse_product: Array  # 1 / their dot product, or 0 if that is not positive


def solve_ridge_path(
    features: Array,
    c_path: Sequence[Array],
    compute_losses: BatchLossFunction,
    row_curvatures: Array,
    output_count: int = 1,
    tolerance: float = TOLERANCE,
) -> tuple[Array, Array]:
    """Return the weights [steps, outputs, columns] and the biases [steps, outputs].

    Each step of `c_path` has one inverse penalty C per column of `features`, and the bias has no
    penalty. `row_curvatures` is the second derivative of each row's loss under the null model.
    """
    means = features.mean(0, dtype=float)
    squares = np.einsum("r,rc,rc->c", row_curvatures.astype(features.dtype), features, features)
    # A point is each output's weights followed by its mean predictor, flattened.
    curvatures = np.tile(np.append(squares, row_curvatures.sum()), output_count) + 1e-12
    penalties = np.tile(np.pad(1 / np.array(c_path, float), [(0, 0), (0, 1)]), output_count)

    def compute_point_losses(points: Array) -> tuple[Array, Array]:
        rows = points.reshape(-1, len(means) + 1)
        biases = rows[:, -1] - rows[:, :-1] @ means
        predictors = rows[:, :-1].astype(features.dtype) @ features.T + biases[:, None]
        losses, residuals = compute_losses(predictors.reshape(len(points), output_count, -1))
        residuals = residuals.reshape(predictors.shape)
        residual_sums = residuals.sum(1, keepdims=True)
        weight_gradients = residuals.astype(features.dtype) @ features - residual_sums * means
        return losses, np.hstack([weight_gradients, residual_sums]).reshape(points.shape)

    min_decrease = tolerance * len(features)
    solutions = _minimise_penalised_losses(
        compute_point_losses, curvatures, penalties, min_decrease
    )
    coefficients = solutions.reshape(len(c_path), output_count, -1)
    weights = coefficients[..., :-1]
    return weights, coefficients[..., -1] - weights @ means


def _minimise_penalised_losses(
    compute_losses: BatchLossFunction, curvatures: Array, penalties: Array, min_decrease: float
) -> Array:
    """Return the minimiser of loss + `penalties` × point² / 2, for each row of `penalties`.

    `curvatures` is the diagonal of the loss's Hessian at 0. It is rescaled at each iteration,
    because a fit that nearly separates the rows has a much flatter loss but the same penalty.
    """
    solutions = np.zeros_like(penalties)
    indices = np.arange(len(solutions))  # of the problems that have not converged
    values, gradients = compute_losses(solutions)
    step_sizes = np.ones(len(indices))
    diagonals = curvatures + penalties
    history = deque[_SecantPair](maxlen=HISTORY_SIZE)
    for _ in range(MAX_ITERATIONS):
        steps = _apply_inverse_hessian(gradients, diagonals, history) * -step_sizes[:, None]
        slopes = np.vecdot(steps, gradients)
        is_active = slopes < -min_decrease
        if not is_active.any():
            break
        if not is_active.all():
            state = (indices, penalties, values, gradients, steps, slopes, step_sizes)
            indices, penalties, values, gradients, steps, slopes, step_sizes = (
                array[is_active] for array in state
            )
            pairs = [_SecantPair(*(array[is_active] for array in pair)) for pair in history]
            history = deque(pairs, HISTORY_SIZE)
        points = solutions[indices] + steps
        losses, loss_gradients = compute_losses(points)
        new_values = losses + np.vecdot(points * penalties, points) / 2
        new_gradients = loss_gradients + points * penalties
        changes = new_gradients - gradients
        products = np.vecdot(steps, changes)
        history.append(_SecantPair(steps, changes, (products > 0) / products.clip(1e-100)))
        loss_changes = changes - steps * penalties
        loss_products = np.vecdot(steps, loss_changes).clip(1e-100)
        ratios = np.vecdot(loss_changes / curvatures, loss_changes) / loss_products
        diagonals = ratios.clip(1e-6, 1e3)[:, None] * curvatures + penalties
        # By convexity a negative final slope implies a decrease, which rounding may hide.
        is_accepted = (new_values <= values + ARMIJO_FRACTION * slopes) | (products <= -slopes)
        solutions[indices[is_accepted]] = points[is_accepted]
        values = np.where(is_accepted, new_values, values)
        gradients = np.where(is_accepted[:, None], new_gradients, gradients)
        step_sizes = np.where(is_accepted, 1, step_sizes / 2)
    return solutions


def _apply_inverse_hessian(
    gradients: Array, diagonals: Array, history: Sequence[_SecantPair]
) -> Array:
    """Return L-BFGS's two-loop product, from an initial Hessian with the given `diagonals`."""
    result = gradients.copy()
    factors = []
    for step, change, inverse_product in reversed(history):
        factors.append(inverse_product * np.vecdot(step, result))
        result -= factors[-1][:, None] * change
    result /= diagonals
    for (step, change, inverse_product), factor in zip(history, reversed(factors), strict=True):
        result += (factor - inverse_product * np.vecdot(change, result))[:, None] * step
    return result
