"""Plots and summaries for a survival outcome."""

import numpy as np

from mocat_mlops.evaluation.decision_curves import compute_survival_decision_curves
from mocat_mlops.evaluation.survival_statistics import (
    estimate_event_risk,
    estimate_follow_up_quantiles,
    estimate_time_quantiles,
    is_followed_to,
)
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document import html
from mocat_mlops.reports.document.formatting import (
    format_count_and_percentage,
    format_duration,
    format_median_and_quartiles,
    format_time_quantiles,
)
from mocat_mlops.reports.plots import charts, kaplan_meier
from mocat_mlops.reports.plots.inputs import (
    Effect,
    PlotInputs,
    get_first_input,
    split_into_quantile_bins,
)

MIN_BIN_SIZE = 50
MEDIAN_AND_QUARTILES = (0.5, 0.25, 0.75)
CALIBRATION_METHOD = "a Cox slope, with the baseline hazard from the same predictions"
INTERCEPT_DESCRIPTION = "the log of observed over expected events"


def build_prediction_plots(
    y: Targets, groups: Groups, models: PlotInputs[Survival]
) -> list[html.Figure]:
    chart = kaplan_meier.plot_kaplan_meier_curves(y, groups, models)
    return [html.Figure("kaplan_meier", kaplan_meier.CAPTION, chart)]


def build_calibration_plots(
    y: Targets, groups: Groups, models: PlotInputs[Survival]
) -> list[html.Figure]:
    """Return the calibration plot and the decision curves, with a panel for each horizon."""
    outcome = get_first_input(models).outcome
    points_by_event = {}
    curves_by_event = {}
    for horizon in outcome.metric_horizons or [outcome.with_supported_horizon(y).horizon]:
        event = f"Event by {format_duration(horizon, outcome.resolved_time_unit)}"
        risks_by_model = {
            title: 1 - model_outcome.predict_survival(predictions, np.array([horizon]))[:, 0]
            for title, (model_outcome, predictions) in models.items()
        }
        points_by_event[event] = {
            title: _compute_calibration_points(y, groups, risks, horizon)
            for title, risks in risks_by_model.items()
        }
        curves_by_event[event] = compute_survival_decision_curves(y, risks_by_model, horizon)
    caption = (
        "Predicted against observed risk of the event, in bins. The observed risk is the"
        " Kaplan-Meier estimate, with 95% intervals."
    )
    return [
        html.Figure("calibration", caption, charts.plot_calibration(points_by_event)),
        html.Figure(
            "decision", charts.DECISION_CURVE_CAPTION, charts.plot_decision_curves(curves_by_event)
        ),
    ]


def _compute_calibration_points(
    y: Targets, groups: Groups, risks: Array, horizon: float
) -> list[tuple[float, charts.Interval]]:
    """Return the mean predicted risk and the observed risk of each bin that defines the latter."""
    points: list[tuple[float, charts.Interval]] = []
    for rows in split_into_quantile_bins(risks, MIN_BIN_SIZE):
        if is_followed_to(y[rows], horizon):
            observed_risk = estimate_event_risk(y[rows], groups[rows], horizon)
            points.append((float(risks[rows].mean()), observed_risk))
    return points


def describe_effect(outcome: Survival, weights: Array) -> Effect:
    direction = f"{'higher' if weights[0] > 0 else 'lower'} hazard"
    return Effect(direction, float(np.exp(weights[0])), "hazard ratio")


def describe_labels(outcome: Survival, y: Targets) -> dict[str, str]:
    """Return the cohort table's rows: the event count, and the quartiles of each kind of time."""
    unit = outcome.resolved_time_unit or outcome.time
    rows = {
        f"Events ({outcome.event})": format_count_and_percentage(y[:, 1] > 0),
        f"Median follow-up, by reverse Kaplan-Meier ({unit})": format_time_quantiles(
            estimate_follow_up_quantiles(y, MEDIAN_AND_QUARTILES)
        ),
        f"Median time to the event, by Kaplan-Meier ({unit})": format_time_quantiles(
            estimate_time_quantiles(y, MEDIAN_AND_QUARTILES)
        ),
    }
    if targets.has_delayed_entry(y):
        rows[f"Time of entry ({unit})"] = format_median_and_quartiles(targets.get_entries(y))
    return rows
