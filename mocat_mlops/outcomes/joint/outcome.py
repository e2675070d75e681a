"""The joint outcome, which combines several outcomes of any kinds.

`y` concatenates the components' targets, with NaN where a patient lacks one, and the predictions
concatenate theirs. A metric that several components have gets each one's name as a suffix, and
`r2` without a suffix is their mean.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.errors import format_list
from mocat_mlops.outcomes.base import (
    LABEL_SEPARATOR,
    Array,
    ConformalScores,
    Groups,
    Labels,
    Metric,
    Outcome,
    OutcomeComponent,
    OutputTable,
    Targets,
    count_label_cells,
    divide_or_nan,
)

# A component, the mask of the rows that have its label, and those rows' targets.
LabelledComponent = tuple[OutcomeComponent, NDArray[np.bool_], Targets]
RowMetric = Callable[[Targets, Array], Array]


@dataclass(frozen=True)
class Joint(Outcome):
    """`outcomes` is ordered: any classification, then the regressions, then any survival."""

    outcomes: Sequence[Outcome]

    kind = "joint"
    loss_metric = "mean_loss"
    linear_model_title = "Ridge regression"

    def __post_init__(self) -> None:
        stored_outcomes: Any = self.outcomes  # From JSON, these are metadata dictionaries.
        outcomes = tuple(
            outcome if isinstance(outcome, Outcome) else Outcome.from_metadata(outcome)
            for outcome in stored_outcomes
        )
        object.__setattr__(self, "outcomes", outcomes)

    def to_metadata(self) -> dict[str, Any]:
        return {
            "outcome": self.kind,
            "outcomes": [outcome.to_metadata() for outcome in self.outcomes],
        }

    def __str__(self) -> str:
        return format_list(self.outcomes, 12)

    @cached_property
    def components(self) -> Sequence[OutcomeComponent]:
        components = []
        target_start = 0
        column_start = 0
        for outcome in self.outcomes:
            cell_count = len(outcome.label_columns)
            target_stop = target_start + cell_count
            # Only survival has several cells. It is last, and takes any further columns of `y`.
            target_index = target_start if cell_count == 1 else slice(target_start, None)
            column_slice = slice(column_start, column_start + outcome.output_count)
            suffix = f".{outcome.label_columns[0]}"
            components.append(OutcomeComponent(outcome, suffix, target_index, column_slice))
            target_start = target_stop
            column_start = column_slice.stop
        return components

    def replace_components(self, outcomes: Sequence[Outcome]) -> Outcome:
        return replace(self, outcomes=outcomes)

    def iter_labelled_components(self, y: Targets) -> Iterator[LabelledComponent]:
        """Yield each component that has a label in `y`, with its row mask and its targets."""
        for component in self.components:
            row_mask, component_y = component.select_labelled_rows(y)
            if row_mask.any():
                yield component, row_mask, component_y

    def _add_suffix[Value](
        self, component: OutcomeComponent, metrics: Mapping[str, Value]
    ) -> dict[str, Value]:
        """Append the suffix of `component` to each key if another component has the same kind."""
        same_kind_count = sum(outcome.kind == component.outcome.kind for outcome in self.outcomes)
        suffix = component.suffix if same_kind_count > 1 else ""
        return {name + suffix: metric for name, metric in metrics.items()}

    @cached_property
    def _averaged_r2_names(self) -> list[str]:
        """The names of the metrics that `r2` averages; empty without several regressions."""
        names = (f"r2{component.suffix}" for component in self.components)
        return [name for name in names if name in self._component_metrics]

    @property
    def label_columns(self) -> Sequence[str]:
        return [name for outcome in self.outcomes for name in outcome.label_columns]

    def get_task_key(self) -> list[Any]:
        component_keys = (
            [outcome.label_columns[0].casefold(), *outcome.get_task_key()]
            for outcome in self.outcomes
        )
        return sorted(component_keys, key=str)

    def get_run_params(self) -> dict[str, str]:
        params: dict[str, str] = {}
        for outcome in self.outcomes:
            params |= outcome.get_run_params()
        return params

    def with_positive_class(self, positive: str | None) -> Self:
        return replace(
            self, outcomes=[self.outcomes[0].with_positive_class(positive), *self.outcomes[1:]]
        )

    def with_target_sensitivity(self, sensitivity: float) -> Self:
        return replace(
            self,
            outcomes=[self.outcomes[0].with_target_sensitivity(sensitivity), *self.outcomes[1:]],
        )

    def with_metric_horizons(self, horizons: Sequence[float], y: Targets) -> Self:
        _, last_y = self.components[-1].select_labelled_rows(y)
        last_outcome = self.outcomes[-1].with_metric_horizons(horizons, last_y)
        return replace(self, outcomes=[*self.outcomes[:-1], last_outcome])

    def _split_labels(self, labels: Labels) -> list[list[str]]:
        """Return each component's labels. A label with an empty cell becomes empty."""
        blank_cells = [""] * count_label_cells(labels, len(self.label_columns))
        cells = np.array(
            [label.split(LABEL_SEPARATOR) if label else blank_cells for label in labels], object
        )
        labels_by_component = []
        for component in self.components:
            component_cells = cells[:, component.target_index].reshape(len(cells), -1)
            labels_by_component.append(
                [LABEL_SEPARATOR.join(row) if all(row) else "" for row in component_cells]
            )
        return labels_by_component

    def infer_from_labels(self, labels: Labels, source: str) -> Self:
        outcomes = []
        for outcome, component_labels in zip(
            self.outcomes, self._split_labels(labels), strict=True
        ):
            present_labels = [label for label in component_labels if label]
            outcomes.append(outcome.infer_from_labels(present_labels, source))
        return replace(self, outcomes=outcomes)

    def fit_targets(self, y: Targets) -> Self:
        outcomes = []
        for component in self.components:
            _, component_y = component.select_labelled_rows(y)
            outcomes.append(component.outcome.fit_targets(component_y))
        return replace(self, outcomes=outcomes)

    def fit_thresholds(self, y: Targets, predictions: Array) -> Self:
        outcomes = [
            component.outcome.fit_thresholds(
                component_y, predictions[row_mask, component.column_slice]
            )
            for component, row_mask, component_y in self.iter_labelled_components(y)
        ]
        return replace(self, outcomes=outcomes)

    def refit_risk_groups(self, y: Targets, predictions: Array) -> Self:
        outcomes = [
            component.outcome.refit_risk_groups(
                component_y, predictions[row_mask, component.column_slice]
            )
            for component, row_mask, component_y in self.iter_labelled_components(y)
        ]
        return replace(self, outcomes=outcomes)

    def encode_labels(self, labels: Labels) -> Targets:
        y = np.full((len(labels), count_label_cells(labels, len(self.label_columns))), np.nan)
        for component, component_labels in zip(
            self.components, self._split_labels(labels), strict=True
        ):
            component_y = component.outcome.encode_labels(component_labels)
            row_mask = component.outcome.has_label(component_y)
            if row_mask.any():
                y[row_mask, component.target_index] = component_y[row_mask]
        return y

    def attach_sites(self, y: Targets, sites: Groups) -> Targets:
        component = self.components[-1]
        if not isinstance(component.target_index, slice):
            return y
        survival_y = component.outcome.attach_sites(y[:, component.target_index], sites)
        return np.hstack([y[:, : component.target_index.start], survival_y])

    @cached_property
    def _stratifying_component(self) -> OutcomeComponent:
        """The component to stratify by: the first with required strata, or else the first."""
        return next(
            (component for component in self.components if component.outcome.required_strata),
            self.components[0],
        )

    def assign_strata(self, y: Targets) -> NDArray[np.str_]:
        row_mask, component_y = self._stratifying_component.select_labelled_rows(y)
        outcome = self._stratifying_component.outcome
        strata = np.full(len(y), f"without {outcome.label_columns[0]}", object)
        strata[row_mask] = outcome.assign_strata(component_y) if row_mask.any() else ()
        return strata.astype(str)

    @property
    def required_strata(self) -> Sequence[str]:
        return self._stratifying_component.outcome.required_strata

    def summarise_targets(self, y: Targets, deidentify: bool = False) -> str:
        descriptions = []
        for component, _, component_y in self.iter_labelled_components(y):
            description = component.outcome.summarise_targets(component_y, deidentify)
            if len(component_y) < len(y):
                description += f" ({len(y) - len(component_y):,} lack it)"
            descriptions.append(description)
        return "; ".join(descriptions)

    def check_trainable(self, y: Targets, groups: Groups) -> None:
        for component in self.components:
            row_mask, component_y = component.select_labelled_rows(y)
            component.outcome.check_trainable(component_y, groups[row_mask])

    def get_label_warnings(self, y: Targets) -> list[str]:
        return [
            warning
            for component, _, component_y in self.iter_labelled_components(y)
            for warning in component.outcome.get_label_warnings(component_y)
        ]

    @property
    def output_count(self) -> int:
        return sum(outcome.output_count for outcome in self.outcomes)

    @property
    def output_scales(self) -> Array:
        return np.concatenate([outcome.output_scales for outcome in self.outcomes])

    @cached_property
    def _component_metrics(self) -> dict[str, Metric]:
        metrics = {}
        for component in self.components:
            for name, metric in self._add_suffix(component, component.outcome.metrics).items():
                title = metric.title
                if name.endswith(component.suffix):
                    title += f" of {component.suffix[1:]}"
                metrics[name] = metric._replace(title=title)
        return metrics

    @property
    def metrics(self) -> Mapping[str, Metric]:
        mean_r2 = {"r2": Metric("mean R²", low=-math.inf)} if self._averaged_r2_names else {}
        mean_loss = Metric("mean loss", -math.inf, math.inf, lower_is_better=True)
        return {**self._component_metrics, **mean_r2, self.loss_metric: mean_loss}

    @property
    def headline_metrics(self) -> Sequence[Sequence[str]]:
        main_metrics = dict.fromkeys(outcome.main_metric for outcome in self.outcomes)
        metric_groups = [
            list(self._add_suffix(component, dict.fromkeys(metric_group)))
            for component in self.components
            for metric_group in component.outcome.headline_metrics
        ]
        return [(*main_metrics, self.loss_metric), *metric_groups]

    @property
    def listed_metrics(self) -> Sequence[str]:
        return self.headline_metrics[0][:-1]

    @property
    def chance_level(self) -> tuple[str, float]:
        return self.outcomes[0].chance_level

    def compute_losses(self, y: Targets, predictions: Array) -> Array:
        return self._average_over_components(lambda outcome: outcome.compute_losses, y, predictions)

    def compute_gains(self, y: Targets, predictions: Array) -> Array:
        return self._average_over_components(lambda outcome: outcome.compute_gains, y, predictions)

    def _average_over_components(
        self, get_row_metric: Callable[[Outcome], RowMetric], y: Targets, predictions: Array
    ) -> Array:
        """Average a per-row metric, weighting components equally whatever their label counts."""
        contributions = np.zeros(len(y))
        labelled_components = list(self.iter_labelled_components(y))
        for component, row_mask, component_y in labelled_components:
            row_metric = get_row_metric(component.outcome)
            contributions[row_mask] += (
                row_metric(component_y, predictions[row_mask, component.column_slice])
                / row_mask.mean()
            )
        return contributions / len(labelled_components)

    def compute_null_prediction(self, y: Targets) -> Array:
        prediction = np.zeros(self.output_count)
        for component, _, component_y in self.iter_labelled_components(y):
            prediction[component.column_slice] = component.outcome.compute_null_prediction(
                component_y
            )
        return prediction

    def compute_weighted_metrics(
        self, y: Targets, predictions: Array, weights: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        scores: dict[str, Array] = {name: np.full(len(weights), np.nan) for name in self.metrics}
        denominators: dict[str, Array] = {}
        for component, row_mask, component_y in self.iter_labelled_components(y):
            with np.errstate(invalid="ignore"):  # A resample may have none of the component's rows.
                component_scores, component_denominators = (
                    component.outcome.compute_weighted_metrics(
                        component_y,
                        predictions[row_mask, component.column_slice],
                        weights[:, row_mask],
                    )
                )
            scores |= self._add_suffix(component, component_scores)
            denominators |= self._add_suffix(component, component_denominators)
        loss_names: list[str] = []
        for component in self.components:
            loss_names.extend(self._add_suffix(component, {component.outcome.loss_metric: 0}))
        for mean_name, names in (("r2", self._averaged_r2_names), (self.loss_metric, loss_names)):
            if names:
                stacked = np.stack([scores[name] for name in names])
                scores[mean_name] = divide_or_nan(
                    np.nansum(stacked, 0), np.isfinite(stacked).sum(0)
                )
        return scores, denominators

    def compute_diagnostics(self, y: Targets, predictions: Array) -> dict[str, float]:
        diagnostics: dict[str, float] = {}
        for component, row_mask, component_y in self.iter_labelled_components(y):
            metrics = component.outcome.compute_diagnostics(
                component_y, predictions[row_mask, component.column_slice]
            )
            diagnostics |= {name + component.suffix: score for name, score in metrics.items()}
        return diagnostics

    def get_prediction_warning(self, predictions: Array) -> str | None:
        return self.outcomes[0].get_prediction_warning(
            predictions[:, self.components[0].column_slice]
        )

    def compute_conformal_scores(self, y: Targets, predictions: Array) -> ConformalScores:
        return [
            component.outcome.compute_conformal_scores(
                component_y, predictions[row_mask, component.column_slice]
            )
            for component, row_mask, component_y in self.iter_labelled_components(y)
        ]

    def split_conformal(self, conformal: ConformalScores) -> list[ConformalScores]:
        return list(conformal)

    def join_conformal(self, component_scores: Sequence[ConformalScores]) -> ConformalScores:
        return list(component_scores)

    def compute_coverage(
        self, y: Targets, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> tuple[Array, dict[str, float]]:
        """Return the fraction of each row's labelled components that are covered, and metrics."""
        is_covered = np.full((len(self.components), len(y)), np.nan)
        metrics: dict[str, float] = {}
        for component, row_mask, component_y in self.iter_labelled_components(y):
            index = self.components.index(component)
            is_covered[index, row_mask], component_metrics = component.outcome.compute_coverage(
                component_y,
                predictions[row_mask, component.column_slice],
                conformal[index],
                coverage,
            )
            if component_metrics:
                observed_coverage = float(is_covered[index, row_mask].mean())
                component_metrics = {"coverage": observed_coverage, **component_metrics}
            metrics |= {name + component.suffix: score for name, score in component_metrics.items()}
        return divide_or_nan(np.nansum(is_covered, 0), np.isfinite(is_covered).sum(0)), metrics

    def check_against_null_model(
        self, conformal: ConformalScores, patient_count: int | None, test_count: int = 1
    ) -> str | None:
        pairs = zip(self.outcomes, conformal, strict=True)
        test_count *= len(self.outcomes)  # Any one outcome suffices, so they share the error rate.
        if all(
            outcome.check_against_null_model(scores, patient_count, test_count)
            for outcome, scores in pairs
        ):
            return (
                "out of fold it is not clearly better than the null model for any of its outcomes"
            )
        return None

    def with_horizons(self, horizons: Sequence[float]) -> Self:
        return replace(
            self, outcomes=[*self.outcomes[:-1], self.outcomes[-1].with_horizons(horizons)]
        )

    @property
    def output_columns(self) -> dict[str, type]:
        return {
            name: column_type
            for outcome in self.outcomes
            for name, column_type in outcome.output_columns.items()
        }

    @property
    def usage_notes(self) -> Sequence[str]:
        return list(
            dict.fromkeys(note for outcome in self.outcomes for note in outcome.usage_notes)
        )

    def format_output_columns(
        self, predictions: Array, confidence: Array, conformal: ConformalScores, coverage: float
    ) -> list[list[Any]]:
        return [
            column
            for component, scores in zip(self.components, conformal, strict=True)
            for column in component.outcome.format_output_columns(
                predictions[:, component.column_slice], confidence, scores, coverage
            )
        ]

    def parse_output_columns(self, table: OutputTable) -> Array:
        return np.hstack([outcome.parse_output_columns(table) for outcome in self.outcomes])

    def summarise_batch(self, table: OutputTable) -> dict[str, float]:
        batch_metrics: dict[str, float] = {}
        for outcome in self.outcomes:
            batch_metrics |= outcome.summarise_batch(table)
        return batch_metrics
