"""File-level drift from the training cohort, and the messages that report it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.drift.row_drift import DriftMonitor
from mocat_mlops.errors import format_count, format_list
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.outcomes.base import Array, Outcome, OutputTable
from mocat_mlops.outcomes.classification.outcome import Classification


@dataclass(frozen=True)
class FileDrift:
    """The drift of one scored file. Every mapping is keyed by view."""

    metrics: dict[str, dict[str, float]]
    rejections: Mapping[str, str]  # the reason to reject the file
    scale_warnings: Mapping[str, str]  # the description of a wrong unit or base of logarithm
    shifts: Mapping[str, float]  # the root mean square of the offsets, in standard deviations
    effect: str = ""  # the estimated effect of the shifts on the predictions
    coverage_warning: str = ""  # names the outputs whose guarantee drift would invalidate
    # The patients' variation relative to training. Each of these views is in `shifts` too.
    dispersion_factors: Mapping[str, float] = field(default_factory=dict)
    incomplete_views: frozenset[str] = frozenset()  # those rejected only for absent features

    @classmethod
    def from_monitors(
        cls, bundle: Bundle, monitors: Sequence[DriftMonitor], table: OutputTable, coverage: float
    ) -> FileDrift:
        """Summarise `monitors` after the last batch. `table` has the file's predictions."""
        info = bundle.info
        offsets_by_view = {}
        shifts = {}
        dispersion_factors = {}
        rejections = {}
        scale_warnings = {}
        for monitor in monitors:
            if (offsets := monitor.estimate_shift()) is not None:
                offsets_by_view[monitor.view] = offsets
                shifts[monitor.view] = float(np.sqrt(np.mean(offsets**2)))
        for monitor in monitors:
            # An offset raises every distance, so it would be reported twice.
            if monitor.view not in shifts and (factor := monitor.find_dispersion_factor()):
                dispersion_factors[monitor.view] = factor
                shifts[monitor.view] = abs(factor - 1)
            if reason := monitor.find_rejection_reason(info.drift_thresholds):
                rejections[monitor.view] = reason
            if scale_warning := monitor.describe_scale_mismatch():
                scale_warnings[monitor.view] = scale_warning
        metrics = {monitor.view: monitor.compute_metrics() for monitor in monitors}
        for view in info.shift:
            metrics[view]["shift"] = shifts.get(view, 0.0)
        drift = cls(
            metrics, rejections, scale_warnings, shifts, dispersion_factors=dispersion_factors
        )
        if conformal_outputs := _format_conformal_outputs(info.outcome):
            coverage_warning = f"{conformal_outputs} may not cover {coverage * 100:g}%"
            drift = replace(drift, coverage_warning=coverage_warning)
        if offsets_by_view and (slopes := bundle.read_mean_gradients().get("slopes")):
            slopes = np.array(slopes)
            evidence_changes = sum(
                slopes[:, info.shift_references[view].column_slice] @ offsets
                for view, offsets in offsets_by_view.items()
            )
            predictions = info.outcome.parse_output_columns(table)
            effects = _describe_effects(info.outcome, np.asarray(evidence_changes), predictions)
            drift = replace(drift, effect=format_list(effects, 4))
        return drift

    def describe_shifts(self) -> str:
        """Return the file-level warning that gives each shift's size and its effect."""
        sizes = [
            f"'{view}' by {size:.2f}"
            for view, size in self.shifts.items()
            if view not in self.dispersion_factors
        ]
        clauses = [
            f"in view '{view}' its patients vary {factor:.2g} times as much as in training"
            for view, factor in self.dispersion_factors.items()
        ]
        if sizes:
            size_list = format_list(sizes, 12)
            clauses.insert(0, f"view {size_list} standard deviations in a typical feature")
        message = (
            f"This file has shifted from the training cohort: {', and '.join(clauses)}, which no"
            " mix of patients explains."
        )
        if self.effect:
            message += f" That moves {self.effect}."
        if self.coverage_warning:
            message += f" Its {self.coverage_warning}."
        return message

    def format_row_warning(self) -> str:
        """Return the text to append to every row's warnings. It is empty if there is no drift."""
        warnings = [f"view {view} of this file is on another scale" for view in self.scale_warnings]
        warnings += [f"view {view} of this file has shifted" for view in self.shifts]
        if self.coverage_warning and (self.rejections or self.shifts):
            warnings.append(self.coverage_warning)
        return "; ".join(warnings)


def format_adaptation_hint(info: BundleInfo, model: str, *views: str) -> str:
    """Return a sentence that suggests `mocat adapt`, if that could correct any of `views`."""
    if info.format == 1:
        return " For another lab's files, train the model again and see `mocat adapt --help`."
    if info.shift.keys().isdisjoint(views):
        return ""
    uri = model if model.endswith(".onnx") or "/" not in model else f"registry:/{model}"
    reference_sites = [site for view, site in info.aligned_views.items() if view in views]
    if reference_sites and not info.lineage:
        return (
            " The model was trained on aligned sites, and expects the scale of"
            f" {format_list(dict.fromkeys(reference_sites))}. For any other site, align it to"
            f" {MIN_SHIFT_ROWS} or more of that site's patients, with or without labels: `mocat"
            f" adapt --model {uri} COHORT --name NAME`. To validate it there, add --align to `mocat"
            " evaluate`."
        )
    return (
        f" If it is from another lab or platform, fit the model to {MIN_SHIFT_ROWS} or more of"
        f" its patients: `mocat adapt --model {uri} COHORT --name NAME`."
    )


def _format_conformal_outputs(outcome: Outcome) -> str:
    """Return the names of the outputs that have a coverage guarantee, if any."""
    kinds = {component.outcome.kind for component in outcome.components}
    name_by_kind = {"classification": "prediction sets", "regression": "intervals"}
    return " and ".join(name for kind, name in name_by_kind.items() if kind in kinds)


def _describe_effects(
    outcome: Outcome, evidence_changes: Array, predictions: Array
) -> Iterator[str]:
    """Yield the effect of the shift on each component of `outcome`.

    `evidence_changes` is the shift's effect on each output column of the linearised model.
    """
    predictions = predictions[~np.isnan(predictions).any(1)]
    for component in outcome.components:
        component_outcome = component.outcome
        changes = evidence_changes[component.column_slice]
        if not isinstance(component_outcome, Classification):
            column_name = next(iter(component_outcome.output_columns))
            yield f"`{column_name}` by about {changes[0]:+.2g}"
            continue
        probabilities = predictions[:, component.column_slice]
        class_count = component_outcome.output_count
        # Each change is of one class against the rest, so two classes count the same one twice.
        odds_factors = np.exp(-changes.clip(-50, 50) * (class_count - 1) / class_count)
        unshifted_probabilities = probabilities * odds_factors
        unshifted_probabilities /= unshifted_probabilities.sum(1, keepdims=True)
        shifted_classes = component_outcome.predict_classes(probabilities)
        unshifted_classes = component_outcome.predict_classes(unshifted_probabilities)
        changed_count = int((shifted_classes != unshifted_classes).sum())
        class_index = int(changes.argmax())
        class_name = component_outcome.classes[class_index]
        total = format_count(len(probabilities), "prediction")
        yield (
            f"the log-odds of '{class_name}' by about {changes[class_index]:+.2f}, which could"
            f" change as many as {changed_count:,} of {total}"
        )
