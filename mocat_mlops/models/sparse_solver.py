"""Elastic-net fits (Zou and Hastie 2005) for any single outcome, by glmnet's algorithm.

Each Newton step is a weighted least-squares fit, by scikit-learn's coordinate descent, on a small
working set of columns. The optimality conditions are then checked on all columns.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.linear_model import enet_path

from mocat_mlops.models.ridge_solver import LinearHead, build_column_mask
from mocat_mlops.outcomes.base import Array
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.transformer import Dataset

# The L1 penalty, as the correlation with the outcome that a feature needs to enter the model.
PENALTIES = tuple(float(f"{penalty:.2g}") for penalty in np.geomspace(0.6, 0.003, 18))
CLINICAL_SCALE = 20  # Multiplying a column by this leaves it almost unpenalised.
# Of coordinate descent, in successive Newton steps. Most fits are optimal before a tight one.
DESCENT_TOLERANCES = (1e-2, 5e-3, 2e-3, 1e-3, 5e-4, *[2e-4] * 5)
KKT_TOLERANCE = 0.05  # as a fraction of the penalty
MIN_RELATIVE_CURVATURE = 0.1  # as a fraction of the rows' mean curvature
MAX_OUTPUT_STEP = 5.0  # A Newton step is damped if it changes a row's output by more.
MIN_ADDED_COLUMNS = 30  # A working set may grow by this many columns, or double.
# A path stops when the residuals' deviation falls below this fraction of the null model's,
MIN_RESIDUAL_FRACTION = 0.15
# when the penalty falls below this many standard errors of a noise feature's gradient,
MIN_PENALTY_ERRORS = 0.3
# or below this many if the fit did not converge, as an overfitted Cox model's does not,
MIN_UNCONVERGED_PENALTY_ERRORS = 1.0
# when one output's count of non-zero weights times `l1_ratio` exceeds this, as it is then dense,
MAX_ACTIVE_COLUMNS = 250
# or when the rows times the non-zero weights exceed this, which bounds a large cohort's fit time.
MAX_ACTIVE_VALUES = 8_000_000


class _ElasticNetSolver:
    """The current solution, which each call of `fit_penalty` moves to another penalty."""

    def __init__(
        self,
        dataset: Dataset,
        objective: Objective,
        clinical_mask: Sequence[bool],
        l1_ratio: float,
    ) -> None:
        self.views = dataset.views
        self.view_starts = np.cumsum([0, *(view.shape[1] for view in self.views)])
        self.l1_ratio = l1_ratio
        is_clinical = build_column_mask(dataset, clinical_mask or [False] * len(self.views))
        self.column_scales = np.where(is_clinical, CLINICAL_SCALE, 1).astype(np.float32)
        self.compute_derivatives = objective.build_loss_derivatives(dataset.y.numpy())
        output_count = objective.outcome.output_count
        # Of two classes, the first keeps a logit of 0.
        self.fitted_outputs = range(output_count == 2, output_count)
        self.row_count = len(dataset.y)
        # The weights of the scaled columns, [outputs, columns].
        self.weights = np.zeros((output_count, len(is_clinical)), np.float32)
        self.bias = np.zeros(output_count)
        self.outputs = np.zeros((self.row_count, output_count))
        self._update_gradients()
        self.null_deviation = max(self.residual_deviation, 1e-6)

    def _update_gradients(self) -> None:
        """Compute the mean loss's gradient for every weight and bias."""
        row_gradients, _ = self.compute_derivatives(self.outputs)
        self.residual_deviation = float(row_gradients.var(0).mean() ** 0.5)
        self.bias_gradients = row_gradients.mean(0)
        fitted = torch.tensor(row_gradients[:, self.fitted_outputs].T / self.row_count).float()
        self.gradients = np.zeros_like(self.weights)
        products = torch.cat([fitted @ view for view in self.views], 1).numpy()
        self.gradients[self.fitted_outputs] = products * self.column_scales

    def _select_working_set(self, output: int, l1_penalty: float) -> NDArray[np.intp] | None:
        """Return the columns that a step of `output` may change, or None if it is optimal."""
        weights = self.weights[output]
        gradients = self.gradients[output]
        active = np.flatnonzero(weights != 0)
        l2_penalty = l1_penalty * (1 / self.l1_ratio - 1)
        violations = abs(gradients) - l1_penalty
        violations[active] = abs(
            gradients[active] + l1_penalty * np.sign(weights[active]) + l2_penalty * weights[active]
        )
        max_violation = max(
            (violations / self.column_scales).max(), abs(self.bias_gradients[output])
        )
        if max_violation < KKT_TOLERANCE * l1_penalty:
            return None
        violations[active] = -np.inf
        # A column just below the penalty is likely to pass it after the step.
        candidates = np.flatnonzero(violations > -0.1 * l1_penalty)
        added_count = max(MIN_ADDED_COLUMNS, len(active))
        return np.union1d(active, candidates[np.argsort(-violations[candidates])[:added_count]])

    def _gather_columns(self, columns: NDArray[np.intp]) -> NDArray[np.float32]:
        """Return the scaled values of the ascending `columns`, as [columns, rows]."""
        columns_by_view = np.split(columns, np.searchsorted(columns, self.view_starts[1:-1]))
        blocks = [
            view.numpy().take(view_columns - start, 1).T
            for view, view_columns, start in zip(
                self.views, columns_by_view, self.view_starts, strict=False
            )
        ]
        design = np.empty((len(columns), self.row_count), np.float32)
        np.concatenate(blocks, out=design)
        design *= self.column_scales[columns, None]
        return design

    def _apply_newton_step(
        self, output: int, columns: NDArray[np.intp], l1_penalty: float, tolerance: float
    ) -> None:
        gradients, curvatures = (
            array[:, output] for array in self.compute_derivatives(self.outputs)
        )
        row_weights = curvatures.clip(MIN_RELATIVE_CURVATURE * curvatures.mean() + 1e-6)
        root_weights = np.sqrt(row_weights).astype(np.float32)
        # Centring the columns separates the bias from the weights.
        design = self._gather_columns(columns)
        means = design @ (row_weights / row_weights.sum()).astype(np.float32)
        design -= means[:, None]
        design *= root_weights
        level_step = -gradients.sum() / row_weights.sum()
        weights = self.weights[output, columns]
        responses = weights @ design - gradients / root_weights - level_step * root_weights
        solution = self._solve_least_squares(design, responses, weights, l1_penalty, tolerance)
        weight_steps = solution - weights
        output_steps = weight_steps @ design / root_weights + level_step
        damping = MAX_OUTPUT_STEP / max(abs(output_steps).max(), MAX_OUTPUT_STEP)
        self.weights[output, columns] += np.float32(damping) * weight_steps
        self.bias[output] += damping * (level_step - weight_steps @ means)
        self.outputs[:, output] += damping * output_steps

    def _solve_least_squares(
        self,
        design: NDArray[np.float32],
        responses: Array,
        initial_weights: NDArray[np.float32],
        l1_penalty: float,
        tolerance: float,
    ) -> NDArray[np.float32]:
        if not len(design):
            return initial_weights
        with config_context(skip_parameter_validation=True):
            _, weights, _ = enet_path(
                design.T,
                responses.astype(np.float32),
                l1_ratio=self.l1_ratio,
                alphas=[l1_penalty / self.l1_ratio],
                precompute=False,
                coef_init=initial_weights.copy(),
                check_input=False,
                tol=tolerance,
                max_iter=5000,
            )
        return weights[:, 0]

    def fit_penalty(self, penalty: float) -> bool:
        """Take Newton steps, one output at a time. Return whether they converged for `penalty`."""
        l1_penalty = penalty * self.null_deviation
        for tolerance in DESCENT_TOLERANCES:
            is_optimal = True
            for output in self.fitted_outputs:
                columns = self._select_working_set(output, l1_penalty)
                if columns is not None:
                    self._apply_newton_step(output, columns, l1_penalty, tolerance)
                    is_optimal = False
            if is_optimal:
                return True
            self._update_gradients()
        return False

    def is_saturated(self, penalty: float, has_converged: bool) -> bool:
        """Return whether a penalty below `penalty` would only fit noise, or take too long."""
        residual_fraction = self.residual_deviation / self.null_deviation
        active_counts = np.count_nonzero(self.weights, axis=1)
        min_errors = MIN_PENALTY_ERRORS if has_converged else MIN_UNCONVERGED_PENALTY_ERRORS
        return bool(
            residual_fraction < MIN_RESIDUAL_FRACTION
            or penalty < min_errors * residual_fraction / self.row_count**0.5
            or active_counts.max() * self.l1_ratio > MAX_ACTIVE_COLUMNS
            or active_counts.sum() * self.row_count > MAX_ACTIVE_VALUES
        )


def fit_sparse_path(
    dataset: Dataset,
    objective: Objective,
    penalties: Sequence[float] = PENALTIES,
    clinical_mask: Sequence[bool] = (),
    l1_ratio: float = 0.5,
) -> Iterator[LinearHead]:
    """Yield the model for each of the descending `penalties`.

    The views in `clinical_mask` are almost unpenalised. A saturated model is yielded again for all
    the remaining penalties.
    """
    solver = _ElasticNetSolver(dataset, objective, clinical_mask, l1_ratio)
    is_saturated = False
    for penalty in penalties:
        if not is_saturated:
            has_converged = solver.fit_penalty(penalty)
            is_saturated = solver.is_saturated(penalty, has_converged)
            weights = torch.from_numpy(solver.weights * solver.column_scales).T
            head = LinearHead(weights, torch.tensor(solver.bias).float(), objective.build_link())
            if weights.any():
                head.feature_masks = weights.any(1).split([view.shape[1] for view in dataset.views])
        yield head
