"""Generic charts. A mapping argument gets one panel per top-level key."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from mocat_mlops.evaluation.decision_curves import DecisionCurves
from mocat_mlops.reports.plots.style import (
    COLOURS,
    GREY,
    MAX_COLUMNS,
    Drawing,
    add_legend,
    create_panels,
    create_square_panels,
    format_label,
    get_line_style,
    get_marker_style,
    render_plot,
)

Interval = tuple[float, float, float]  # estimate, lower bound, upper bound
LEGEND_COLUMN_COUNT = 4
DECISION_CURVE_CAPTION = (
    "Decision curve. The net benefit is the true positives per patient, minus the false positives"
    " weighted by the odds of the threshold. A model is of use where it is above both grey lines."
)
HATCHES = ("", "///", "...", "xxx", "\\\\\\")


def _compute_error_bars(estimates: Sequence[Interval]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the point estimates [n] and their distances to the two bounds [2, n]."""
    value, low, high = np.reshape(estimates, (-1, 3)).T
    return value, np.array([value - low, high - value]).clip(0)


def _flatten_interval(interval: Interval) -> dict[str, float]:
    return dict(zip(("estimate", "low", "high"), interval[:3], strict=True))


@render_plot
def plot_intervals(
    row_labels: Sequence[str], estimates_by_metric: Mapping[str, Mapping[str, Sequence[Interval]]]
) -> Drawing:
    """Draw a forest plot. `estimates_by_metric[metric][series]` has one interval per row label."""
    series_count = len(next(iter(estimates_by_metric.values())))
    metric_count = len(estimates_by_metric)
    height = 0.9 + (0.1 + 0.12 * series_count) * len(row_labels)
    tick_labels = list(map(format_label, row_labels))
    figure, axes = create_panels(
        metric_count,
        1.1 + 6 / metric_count,
        height,
        row_labels=tick_labels,
        legend_rows=series_count > 1,
        sharey=True,
    )
    for panel, (metric, by_series) in zip(axes, estimates_by_metric.items(), strict=True):
        for series_index, (title, estimates) in enumerate(by_series.items()):
            point_estimates, errors = _compute_error_bars(estimates)
            y_positions = np.arange(len(row_labels)) + (series_index - (series_count - 1) / 2) * 0.3
            panel.errorbar(
                point_estimates,
                y_positions,
                xerr=errors,
                ls="",
                lw=1,
                label=title,
                **get_marker_style(series_index),
            )
        panel.set(xlabel=metric, ylim=(len(row_labels) - 0.4, -0.6))
        panel.grid(axis="x", color="#e8e8e8")
    axes[0].set_yticks(range(len(row_labels)), tick_labels)
    if series_count > 1:
        add_legend(figure, axes[0], series_count)
    return figure, [
        {"metric": metric, "series": title, "row": label, **_flatten_interval(estimate)}
        for metric, by_series in estimates_by_metric.items()
        for title, estimates in by_series.items()
        for label, estimate in zip(row_labels, estimates, strict=True)
    ]


@render_plot
def plot_sweep(
    setting: str, values: Sequence[float], estimates_by_metric: Mapping[str, Sequence[Interval]]
) -> Drawing:
    """Plot each metric against the `values` of `setting`, on a log axis."""
    figure, axes = create_panels(len(estimates_by_metric), 4.2, 2.8)
    for panel, (metric, estimates) in zip(axes, estimates_by_metric.items(), strict=True):
        panel.errorbar(
            np.log(values),
            *_compute_error_bars(estimates),
            linewidth=1,
            capsize=2,
            **get_marker_style(0),
        )
        panel.set_xticks(np.log(values), [f"{value:g}" for value in values])
        panel.set(xlabel=setting, ylabel=metric)
    return figure, [
        {"metric": metric, setting: value, **_flatten_interval(estimate)}
        for metric, estimates in estimates_by_metric.items()
        for value, estimate in zip(values, estimates, strict=True)
    ]


@render_plot
def plot_calibration(
    points_by_event: Mapping[str, Mapping[str, Sequence[tuple[float, Interval]]]],
) -> Drawing:
    """Plot calibration curves, with a panel for each event.

    `points_by_event[event][model]` has each bin's mean predicted risk and its observed risk.
    """
    figure, axes = create_square_panels(len(points_by_event), next(iter(points_by_event.values())))
    for panel, (event, points) in zip(axes, points_by_event.items(), strict=True):
        max_risk = 0.1
        for series_index, (title, bin_points) in enumerate(points.items()):
            predicted = [predicted_risk for predicted_risk, _ in bin_points]
            observed = [observed_risk for _, observed_risk in bin_points]
            panel.errorbar(
                predicted,
                *_compute_error_bars(observed),
                label=format_label(title),
                lw=1,
                elinewidth=0.6,
                clip_on=False,
                **get_line_style(series_index) | get_marker_style(series_index),
            )
            max_risk = max([max_risk, *predicted, *(high for _, _, high in observed)])
        limits = (0, min(1, 1.05 * max_risk))
        panel.plot(limits, limits, color=GREY, linewidth=0.6)
        panel.set(
            title=format_label(event, 36),
            xlabel="Predicted risk",
            ylabel="Observed risk",
            xlim=limits,
            ylim=limits,
        )
    add_legend(figure, axes[0], min(len(axes), MAX_COLUMNS))
    return figure, [
        {"event": event, "model": title, "predicted_risk": predicted_risk}
        | dict(zip(("observed_risk", "low", "high"), observed_risk, strict=True))
        for event, points in points_by_event.items()
        for title, bin_points in points.items()
        for predicted_risk, observed_risk in bin_points
    ]


@render_plot
def plot_decision_curves(curves_by_event: Mapping[str, DecisionCurves]) -> Drawing:
    """Plot each model's net benefit, with a panel for each event."""
    titles = list(next(iter(curves_by_event.values())).by_model)
    styles = [
        *map(get_line_style, range(len(titles))),
        {"color": GREY, "linewidth": 0.9},
        {"color": GREY, "linewidth": 0.9, "linestyle": ":"},
    ]
    titles += ["Treat all", "Treat none"]
    figure, axes = create_square_panels(len(curves_by_event), titles)
    records = []
    for panel, (event, curves) in zip(axes, curves_by_event.items(), strict=True):
        thresholds = curves.thresholds
        benefits = [*curves.by_model.values(), curves.treat_all, np.zeros(len(thresholds))]
        for title, benefit, style in zip(titles, benefits, styles, strict=True):
            panel.plot(thresholds, benefit, label=format_label(title), **style)
            records += [
                {"event": event, "model": title, "threshold": threshold, "net_benefit": value}
                for threshold, value in zip(thresholds, benefit, strict=True)
            ]
        y_limit = 1.08 * max(0.01, curves.event_risk)
        panel.set(
            title=format_label(event, 36),
            xlabel="Threshold probability",
            ylabel="Net benefit, per patient",
            ylim=(-y_limit / 6, y_limit),
        )
    add_legend(figure, axes[0], min(len(axes), MAX_COLUMNS))
    return figure, records


@render_plot
def plot_metrics_by_panel_size(
    sizes: Sequence[int],
    estimates_by_metric: Mapping[str, Sequence[Interval]],
    full_model_estimates: Mapping[str, Interval],
    full_model_title: str,
) -> Drawing:
    """Plot each metric against the panel size, with the full model's interval as a band."""
    figure, axes = create_panels(len(estimates_by_metric), 4.4, 3.1, legend_rows=1)
    for panel, (metric, estimates) in zip(axes, estimates_by_metric.items(), strict=True):
        value, low, high = full_model_estimates[metric]
        panel.axhspan(low, high, color=GREY, alpha=0.15, linewidth=0)
        panel.axhline(value, color=GREY, linestyle="--", label=f"{full_model_title}, all features")
        panel.errorbar(
            np.log(sizes),
            *_compute_error_bars(estimates),
            lw=1,
            label="Panel",
            **get_marker_style(0),
        )
        panel.set_xticks(np.log(sizes), list(map(str, sizes)))
        panel.set(xlabel="Number of features", ylabel=metric)
    add_legend(figure, axes[0], 2)
    return figure, [
        {"metric": metric, "features": str(size), **_flatten_interval(estimate)}
        for metric, estimates in estimates_by_metric.items()
        for size, estimate in zip(
            [*sizes, "all"], [*estimates, full_model_estimates[metric]], strict=True
        )
    ]


@render_plot
def plot_learning_curves(
    steps: ArrayLike, losses: Mapping[str, Mapping[str, ArrayLike]]
) -> Drawing:
    """Plot learning curves. `losses[variant][split]` has the loss at each of `steps`."""
    figure, axes = create_panels(len(losses), 4.2, 3, sharey=True)
    for panel, (title, curves) in zip(axes, losses.items(), strict=True):
        for series_index, (split_name, curve) in enumerate(curves.items()):
            panel.plot(steps, curve, label=split_name, **get_line_style(series_index))
        panel.set(title=title, xlabel="Training step")
    axes[0].set_ylabel("Loss")
    axes[0].legend()
    return figure, [
        {"variant": title, "split": split_name, "step": step, "loss": loss}
        for title, curves in losses.items()
        for split_name, curve in curves.items()
        for step, loss in zip(np.asarray(steps).tolist(), np.asarray(curve), strict=True)
    ]


@render_plot
def plot_tuning_history(losses: Mapping[str, Mapping[int, float]], loss_title: str) -> Drawing:
    """Plot `losses[model][trial_number]` and its running minimum."""
    figure, axes = create_panels(len(losses), 4.4, 2.6, legend_rows=1)
    for panel, (title, loss_by_trial) in zip(axes, losses.items(), strict=True):
        trial_numbers, trial_losses = zip(*sorted(loss_by_trial.items()), strict=True)
        panel.plot(trial_numbers, trial_losses, linestyle="", label="Trial", **get_marker_style(0))
        running_minimum = np.minimum.accumulate(trial_losses)
        panel.step(
            trial_numbers, running_minimum, where="post", label="Running minimum", color=COLOURS[1]
        )
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.set(title=title, xlabel="Trial", ylabel=f"Cross-validated {loss_title}")
    add_legend(figure, axes[0], 2)
    return figure, [
        {"model": title, "trial": trial_number, "loss": loss}
        for title, loss_by_trial in losses.items()
        for trial_number, loss in sorted(loss_by_trial.items())
    ]


@render_plot
def plot_fractions(
    fractions_by_title: Mapping[str, Mapping[str, float]], axis_label: str
) -> Drawing:
    names = [name for fractions in fractions_by_title.values() for name in fractions]
    figure, axes = create_panels(
        len(fractions_by_title),
        3.8,
        0.9 + 0.22 * max(map(len, fractions_by_title.values())),
        row_labels=[format_label(name, 24) for name in names],
    )
    for panel, (title, fractions) in zip(axes, fractions_by_title.items(), strict=True):
        panel.barh(range(len(fractions)), list(fractions.values()), color=COLOURS[0])
        panel.set_yticks(range(len(fractions)), [format_label(name, 24) for name in fractions])
        panel.set(title=title, xlabel=axis_label)
        panel.invert_yaxis()
    return figure, [
        {"panel": title, "name": name, "fraction": fraction}
        for title, fractions in fractions_by_title.items()
        for name, fraction in fractions.items()
    ]


@render_plot
def plot_marker_importances(
    names: Sequence[str],
    views: Sequence[str],
    importance_by_repeat: NDArray[np.floating],
    all_views: Sequence[str],
) -> Drawing:
    """Plot `importance_by_repeat` [repeats, markers]. The order of `all_views` sets the colours."""
    tick_labels = list(map(format_label, names))
    legend_rows = len(set(views)) // LEGEND_COLUMN_COUNT + 1
    figure, (axes,) = create_panels(
        1, 7.5, 0.9 + 0.2 * len(names), row_labels=tick_labels, legend_rows=legend_rows
    )
    for series_index, view in enumerate(all_views):
        marker_indices = np.flatnonzero(np.array(views) == view)
        if len(marker_indices):
            style = {
                "color": get_marker_style(series_index)["color"],
                "hatch": HATCHES[series_index % len(HATCHES)],
            }
            means = importance_by_repeat.mean(0)[marker_indices]
            axes.barh(
                marker_indices, means, label=format_label(view, 20), edgecolor="white", **style
            )
    y_positions = np.tile(range(len(names)), len(importance_by_repeat))
    axes.plot(importance_by_repeat.ravel(), y_positions, "k|", label="One repeat")
    axes.axvline(0, color=GREY, linewidth=0.6)
    axes.set_yticks(range(len(names)), tick_labels)
    axes.set(xlabel="Increase in loss without the feature", ylim=(len(names) - 0.4, -0.6))
    add_legend(figure, axes, LEGEND_COLUMN_COUNT)
    return figure, [
        {"view": view, "feature": name, "repeat": repeat, "loss_increase": importance}
        for repeat, importances in enumerate(importance_by_repeat, 1)
        for view, name, importance in zip(views, names, importances, strict=True)
    ]


@render_plot
def plot_histograms(
    samples_by_title: Mapping[str, Mapping[str, NDArray[np.floating]]], axis_label: str
) -> Drawing:
    figure, axes = create_panels(len(samples_by_title), 4.4, 2.8, legend_rows=1)
    records = []
    for panel, (title, samples) in zip(axes, samples_by_title.items(), strict=True):
        edges = np.histogram_bin_edges(np.concatenate(list(samples.values())), 40)
        for series_index, (name, values) in enumerate(samples.items()):
            fractions = np.histogram(values, edges)[0] / len(values)
            panel.stairs(
                fractions, edges, label=name, linewidth=1.5, **get_line_style(series_index)
            )
            records += [
                {"panel": title, "series": name, "from": low, "to": high, "fraction": fraction}
                for (low, high), fraction in zip(pairwise(edges), fractions, strict=True)
            ]
        panel.xaxis.set_major_locator(MaxNLocator(4))
        panel.set(title=title, xlabel=axis_label, ylabel="Fraction of sets")
    add_legend(figure, axes[0], 2)
    return figure, records
