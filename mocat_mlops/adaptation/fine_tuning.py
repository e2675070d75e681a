"""Fine-tuning a model's last layers on a site's labels, with a prior at their trained values."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor, nn

from mocat_mlops.adaptation.module_copy import copy_module
from mocat_mlops.models.heads import CompositeHead, Head, HeadOutput
from mocat_mlops.models.mocat.head import MocatHead
from mocat_mlops.models.ridge_solver import LinearHead
from mocat_mlops.outcomes.base import Array, OutcomeComponent, Targets
from mocat_mlops.preprocessing.transformer import Views

# The prior standard deviation of the change in a log-odds. Other outputs scale it by `c_scale`.
PRIOR_DEVIATION = 2.0
MAX_ITERATIONS = 15
LOSS_TOLERANCE = 1e-4  # Optimisation stops when a step lowers the loss by a smaller fraction.


def can_fine_tune(model: Head) -> bool:
    """Return whether `model` has trainable layers. A vote of neighbours has none, nor a forest."""
    return bool(model.get_trainable_layers())


class FineTuner:
    """Fine-tunes the uncalibrated `head` on any subset of `rows`. Frozen layers run only once."""

    def __init__(self, head: Head, rows: Views) -> None:
        self._head = copy_module(head)
        self._compute_outputs = _build_forward(self._head, rows)
        self._layers = self._head.get_trainable_layers()
        self._initial_weights = [
            trainable.layer.get_buffer(trainable.buffer_name) for trainable in self._layers
        ]
        self.initial_predictions = self._compute_outputs()[0].numpy()

    def fit_head(
        self,
        calibrator: nn.Module,
        components: Sequence[OutcomeComponent],
        y: Targets,
        row_mask: NDArray[np.bool_],
    ) -> tuple[Head, Array]:
        """Fit `components` to the rows in `row_mask`, whose targets are `y`, through `calibrator`.

        Return the new head, and its uncalibrated predictions for all the rows.
        """
        c_scale = min(component.outcome.objective.c_scale for component in components)
        scale = PRIOR_DEVIATION * c_scale**0.5
        loss_functions = [_build_loss(component, y) for component in components]
        row_indices = torch.from_numpy(np.flatnonzero(row_mask))

        def compute_penalised_loss(steps: Array) -> tuple[float, Array]:
            """Return the loss and its gradient. `steps` are in prior standard deviations."""
            step_tensor = torch.tensor(steps, dtype=torch.float32, requires_grad=True)
            self._set_weight_changes(step_tensor * scale)
            predictions, _ = calibrator(self._compute_outputs()[0][row_indices], None)
            losses = [compute_loss(predictions) for compute_loss in loss_functions]
            total = torch.stack(losses).sum() + step_tensor.square().sum() / 2
            (gradient,) = torch.autograd.grad(total, step_tensor)
            return total.item(), gradient.double().numpy()

        solution = optimize.minimize(
            compute_penalised_loss,
            np.zeros(sum(map(torch.numel, self._initial_weights))),
            method="L-BFGS-B",
            jac=True,
            options={"maxiter": MAX_ITERATIONS, "ftol": LOSS_TOLERANCE},
        )
        self._set_weight_changes(torch.tensor(solution.x * scale).float())
        return copy_module(self._head), self._compute_outputs()[0].numpy()

    def _set_weight_changes(self, changes: Tensor) -> None:
        """Set the weights to their initial values plus `changes` times each prior deviation."""
        changes_by_layer = changes.split(list(map(torch.numel, self._initial_weights)))
        for trainable, weights, layer_changes in zip(
            self._layers, self._initial_weights, changes_by_layer, strict=True
        ):
            updated_weights = weights + layer_changes.view_as(weights) * trainable.prior_deviations
            setattr(trainable.layer, trainable.buffer_name, updated_weights)


def _build_forward(head: Head, rows: Views) -> Callable[[], HeadOutput]:
    """Return a function that predicts `rows` with the current weights of `head`'s last layers."""
    if isinstance(head, CompositeHead):
        member_forwards = [_build_forward(cast(Head, member), rows) for member in head.heads]
        return lambda: head.combine_outputs([forward() for forward in member_forwards])
    if isinstance(head, MocatHead):
        network = head.network
        *hidden_layers, output_layer = network.classifier.children()
        hidden = nn.Sequential(*hidden_layers)(network(head.build_inputs(rows.views)).attended)
        return lambda: (head.link(output_layer(hidden)).mean(0).T, None)
    if isinstance(head, LinearHead):
        columns = torch.cat(rows.views, 1).T
        # With so few outputs, the transposed product and its gradient are several times as fast.
        return lambda: (head.link((head.weights.T.contiguous() @ columns).T + head.bias), None)
    if can_fine_tune(head):
        return lambda: head(rows.views, rows.present)
    outputs = head(rows.views, rows.present)
    return lambda: outputs


def _build_loss(component: OutcomeComponent, y: Targets) -> Callable[[Tensor], Tensor]:
    """Return the summed loss of predictions of `component`, over the rows that have its label."""
    objective = component.outcome.objective
    has_label, observed_y = component.select_labelled_rows(y)
    invert_link = getattr(objective.build_link(), "inverse", _compute_logits)
    targets = objective.encode_network_targets(torch.from_numpy(observed_y))

    def compute_loss(predictions: Tensor) -> Tensor:
        outputs = invert_link(predictions[torch.from_numpy(has_label), component.column_slice])
        return objective.compute_network_losses(outputs, targets, 0).sum()

    return compute_loss


def _compute_logits(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=1e-30).log()
