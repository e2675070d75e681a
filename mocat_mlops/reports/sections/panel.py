"""The section of a training report on the feature panel."""

from collections.abc import Iterator

from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.assessment import assess_predictions
from mocat_mlops.evaluation.intervals import flatten_estimates
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.panel import Panel
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.document.formatting import capitalise_first
from mocat_mlops.reports.document.html import Figure, Records, Section
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.plots.by_outcome import PLOT_MODULES
from mocat_mlops.reports.plots.inputs import Effect
from mocat_mlops.reports.sections import common
from mocat_mlops.reports.sections.comparison_text import get_ranking_metrics
from mocat_mlops.reports.sections.conclusion import Conclusion
from mocat_mlops.reports.sections.subgroups import RESAMPLE_COUNT
from mocat_mlops.training.panel import MIN_SUBSTITUTE_CORRELATION, Marker

MAX_TABLE_MARKERS = 100


def build_panel_sections(conclusion: Conclusion) -> tuple[list[Section], dict[str, Records]]:
    """Return the panel's sections and its CSV tables, which are empty if there is no panel."""
    results = conclusion.results
    full_model_name = (
        Ensemble.name if conclusion.model_name == Panel.name else conclusion.model_name
    )
    if not (panel := results.panel):
        return [], {}
    outcome = panel.model.outcome
    training_data = results.data
    estimates_by_size = {}
    for size, predictions in sorted(panel.predictions_by_size.items()):
        fitted_outcome = outcome.fit_thresholds(training_data.y, predictions)
        assessment = assess_predictions(
            fitted_outcome, training_data.y, predictions, training_data.groups, RESAMPLE_COUNT
        )
        estimates_by_size[size] = assessment.estimates
    full_model = results.candidates[full_model_name]
    panel_estimates = {}
    full_model_estimates = {}
    for metric, title in common.get_metric_titles(outcome, get_ranking_metrics(outcome)).items():
        panel_estimates[title] = [
            estimates.get(metric, common.MISSING_ESTIMATE)
            for estimates in estimates_by_size.values()
        ]
        full_model_estimates[title] = full_model.estimates.get(metric, common.MISSING_ESTIMATE)
    chart = charts.plot_metrics_by_panel_size(
        list(estimates_by_size),
        panel_estimates,
        full_model_estimates,
        results.titles[full_model_name],
    )
    caption = (
        "Performance against size, cross-validated on the training patients, with the features"
        " selected again in each fold. Bars and band are 95% intervals. The penalty was tuned at"
        " the requested size, so that point is slightly optimistic, as the maximum would be."
    )
    text = [
        f"A linear model of {format_count(len(panel.data.schema.columns), 'feature')}, which needs"
        " no others. To write its formula: mocat models export"
        f" registry:/{conclusion.versions[Panel.name]} formula.csv",
        "Effects are per standard deviation, after any transform, with the other markers fixed."
        " They are shrunk by the penalty, and not causal. Selected is the fraction of"
        " the folds that chose the marker too: one that is seldom selected may not hold in new"
        " patients. A stand-in is a feature outside the panel with a correlation of at least"
        f" {MIN_SUBSTITUTE_CORRELATION} in absolute value.",
    ]
    header = ["Marker"]
    for effect in _compute_effects(outcome, panel.markers[0]).values():
        if len(outcome.components) == 1:
            header.append("Direction")
        header.append(capitalise_first(effect.unit))
    table = [[*header, "Selected", "Stand-ins (correlation)"]]
    table += [
        list(_format_marker_cells(outcome, marker)) for marker in panel.markers[:MAX_TABLE_MARKERS]
    ]
    marker_rows = [
        {"feature": marker.feature, "outcome": name, "direction": effect.direction}
        | {"effect": effect.size, "unit": effect.unit, "selected": marker.selection_frequency}
        | {"stand_ins": _format_proxies(marker)}
        for marker in panel.markers
        for name, effect in _compute_effects(outcome, marker).items()
    ]
    size_rows = [
        {"size": size, **flatten_estimates(estimates, "cv_")}
        for size, estimates in estimates_by_size.items()
    ]
    section = Section("The panel", text, table, [Figure("panel_size", caption, chart)])
    return [section], {"panel.csv": marker_rows, "panel_sizes.csv": size_rows}


def _compute_effects(outcome: Outcome, marker: Marker) -> dict[str, Effect]:
    """Return the effect of `marker` on each outcome, keyed by the outcome's label column."""
    return {
        component_outcome.label_columns[0]: PLOT_MODULES[component_outcome.kind].describe_effect(
            component_outcome, marker.effects[column_slice]
        )
        for component_outcome, _, _, column_slice in outcome.components
        if component_outcome.kind in PLOT_MODULES
    }


def _format_proxies(marker: Marker) -> str:
    return "; ".join(
        f"{name} ({correlation:.2f})" for name, correlation in marker.substitutes.items()
    )


def _format_marker_cells(outcome: Outcome, marker: Marker) -> Iterator[str]:
    yield marker.feature
    for direction, size, _ in _compute_effects(outcome, marker).values():
        if len(outcome.components) > 1:
            yield f"{size:z.2f}, {direction}"
        else:
            yield from (direction, f"{size:z.2f}")
    yield from (f"{marker.selection_frequency:.0%}", _format_proxies(marker) or "none")
