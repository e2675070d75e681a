"""The objective of a joint outcome. A row contributes only to the components it has labels for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.outcomes.base import Array, OutcomeComponent, Targets
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.objective import Calibration, Objective


class ColumnwiseModule(nn.Module):
    """Applies each of `modules` to its own block of columns, whose size is given by `widths`."""

    def __init__(self, modules: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.component_modules = nn.ModuleList(modules)
        self.widths = list(widths)

    def _split_inputs(self, inputs: Tensor) -> Iterator[tuple[Any, Tensor]]:
        return zip(self.component_modules, inputs.split(self.widths, 1), strict=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([module(block) for module, block in self._split_inputs(inputs)], 1)


class JointCalibration(ColumnwiseModule):
    """Calibrates each component separately.

    The confidence is that of the first component, which is the classification if there is one.
    """

    def __init__(self, modules: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__(modules, widths)
        self.confidence = modules[0].confidence

    def forward(  # type: ignore[override]
        self, predictions: Tensor, confidence: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        outputs = [module(block, None) for module, block in self._split_inputs(predictions)]
        calibrated_blocks, confidences = zip(*outputs, strict=True)
        return torch.cat(calibrated_blocks, 1), confidences[0]


class JointObjective(Objective):
    outcome: Joint
    loss_term = "outcomes"

    def __init__(self, outcome: Joint) -> None:
        super().__init__(outcome)
        self.components = outcome.components
        self.widths = [component.outcome.output_count for component in outcome.components]
        self.calibration_settings = [
            name + component.suffix
            for component in self.components
            for name in component.outcome.objective.calibration_settings
        ]

    def _iter_labelled_components(
        self, y: Tensor
    ) -> Iterator[tuple[OutcomeComponent, Objective, Tensor, Tensor]]:
        """Yield each labelled component with its objective, its row mask and its targets."""
        for component, row_mask, component_y in self.outcome.iter_labelled_components(y.numpy()):
            yield (
                component,
                component.outcome.objective,
                torch.from_numpy(row_mask),
                torch.from_numpy(component_y),
            )

    def compute_feature_scores(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the components' mean F statistic and their Bonferroni-adjusted minimum p-value.

        A feature therefore needs to be associated with only one component.
        """
        f_tests = [
            objective.compute_feature_scores(values[row_mask], component_y)
            for _, objective, row_mask, component_y in self._iter_labelled_components(y)
        ]
        f_statistics, p_values = map(torch.stack, zip(*f_tests, strict=True))
        return f_statistics.mean(0), (p_values.amin(0) * len(p_values)).clamp(max=1)

    def build_link(self) -> nn.Module:
        return ColumnwiseModule(
            [component.outcome.objective.build_link() for component in self.components], self.widths
        )

    def encode_network_targets(self, y: Tensor) -> Tensor:
        targets = torch.full(y.shape, torch.nan)
        for component, objective, row_mask, component_y in self._iter_labelled_components(y):
            targets[row_mask, component.target_index] = objective.encode_network_targets(
                component_y
            ).float()
        return targets

    def _sum_over_components(
        self,
        compute_term: Callable[[Objective, Tensor, Tensor], Tensor],
        outputs: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return each row's sum of `compute_term` over its labelled components, and their count."""
        terms = []
        label_masks = []
        for component in self.components:
            component_targets = targets[..., component.target_index]
            has_label = ~component_targets.reshape(*targets.shape[:-1], -1)[..., 0].isnan()
            term = compute_term(
                component.outcome.objective,
                outputs[:, component.column_slice],
                component_targets.nan_to_num(),
            )
            terms.append(term * has_label)
            label_masks.append(has_label)
        return torch.stack(terms).sum(0), torch.stack(label_masks).sum(0)

    def compute_network_losses(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        def compute_term(
            objective: Objective, component_outputs: Tensor, component_targets: Tensor
        ) -> Tensor:
            return objective.compute_network_losses(component_outputs, component_targets, smoothing)

        summed_losses, _ = self._sum_over_components(compute_term, outputs, targets)
        return summed_losses / len(self.components)

    def compute_confidence_target(self, outputs: Tensor, targets: Tensor) -> Tensor:
        def compute_term(
            objective: Objective, component_outputs: Tensor, component_targets: Tensor
        ) -> Tensor:
            return objective.compute_confidence_target(component_outputs, component_targets)

        summed_correctness, label_counts = self._sum_over_components(compute_term, outputs, targets)
        return summed_correctness / label_counts.clamp(min=1)

    def encode_neighbour_targets(self, y: Tensor) -> Tensor:
        vote_blocks = []
        for _, objective, row_mask, component_y in self._iter_labelled_components(y):
            votes = objective.encode_neighbour_targets(component_y)
            vote_blocks.append(torch.zeros(len(y), votes.shape[1]).index_put((row_mask,), votes))
        return torch.cat(vote_blocks, 1)

    def build_vote_decoder(self, votes: Tensor, size_correction: float, power: float) -> nn.Module:
        # Regression and survival have two vote columns each: a numerator and a denominator.
        widths = [max(width, 2) for width in self.widths]
        decoders = [
            component.outcome.objective.build_vote_decoder(component_votes, size_correction, power)
            for component, component_votes in zip(
                self.components, votes.split(widths, 1), strict=True
            )
        ]
        return ColumnwiseModule(decoders, widths)

    def fit_calibration(
        self, y: Targets, predictions: Array, confidence: Array | None = None
    ) -> Calibration:
        calibration = {}
        for component, row_mask, component_y in self.outcome.iter_labelled_components(y):
            component_predictions = predictions[row_mask, component.column_slice]
            settings = component.outcome.objective.fit_calibration(
                component_y, component_predictions
            )
            for name, setting_value in settings.items():
                calibration[name + component.suffix] = setting_value
        return calibration

    def build_calibrator(self, calibration: Calibration) -> nn.Module:
        calibrators = [
            component.outcome.objective.build_calibrator(component.select_settings(calibration))
            for component in self.components
        ]
        return JointCalibration(calibrators, self.widths)

    def fit_mixture_weights(self, y: Targets, member_predictions: Sequence[Array]) -> Array:
        weight_columns = []
        for component, row_mask, component_y in self.outcome.iter_labelled_components(y):
            component_predictions = [
                predictions[row_mask, component.column_slice] for predictions in member_predictions
            ]
            objective = component.outcome.objective
            weight_columns.append(objective.fit_mixture_weights(component_y, component_predictions))
        return np.hstack(weight_columns)

    def compute_evidence(self, predictions: Tensor, column: int) -> Tensor:
        component = next(
            component for component in self.components if column < component.column_slice.stop
        )
        return component.outcome.objective.compute_evidence(
            predictions[:, component.column_slice], column - component.column_slice.start
        )

    def compute_row_metrics(self, predictions: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        losses, scores = torch.zeros(2, *predictions.shape[:2])
        main_metric = self.outcome.main_metric
        # The number of components over which `main_metric` is averaged.
        main_count = sum(outcome.main_metric == main_metric for outcome in self.outcome.outcomes)
        for component, objective, row_mask, component_y in self._iter_labelled_components(y):
            component_losses, component_scores = objective.compute_row_metrics(
                predictions[:, row_mask, component.column_slice], component_y
            )
            row_weight = len(row_mask) / len(component_y)
            has_main_metric = component.outcome.main_metric == main_metric
            losses[:, row_mask] += component_losses * row_weight / len(self.components)
            scores[:, row_mask] += component_scores * row_weight / main_count * has_main_metric
        return losses, scores
