"""Plots and summaries for a classification outcome."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix, roc_curve

from mocat_mlops.evaluation.intervals import compute_wilson_interval
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document import html
from mocat_mlops.reports.document.formatting import (
    format_class_name,
    format_count_and_percentage,
)
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.plots.inputs import (
    Effect,
    PlotInputs,
    get_first_input,
    split_into_quantile_bins,
)
from mocat_mlops.reports.plots.style import (
    GREY,
    Drawing,
    add_legend,
    create_panels,
    create_square_panels,
    format_label,
    get_line_style,
    render_plot,
)

MAX_ANNOTATED_CLASSES = 12
MAX_TICK_CHARACTERS = 16  # of all class names together, below a panel
CALIBRATION_METHOD = "temperature scaling"
INTERCEPT_DESCRIPTION = "on the log-odds scale, and is above 0 where the risks are too low"


def build_prediction_plots(
    labels: Targets, groups: Groups, models: PlotInputs[Classification]
) -> list[html.Figure]:
    positive_class = get_first_input(models).outcome.positive
    plots = []
    if len(set(labels)) > 1:
        if positive_class:
            caption = f"ROC curves, with {format_class_name(positive_class)} as positive."
        else:
            caption = "ROC curves, one-vs-rest and macro-averaged."
        plots.append(html.Figure("roc", caption, plot_roc_curves(labels, models)))
    caption = "Confusion matrices"
    if any(model.outcome.threshold is not None for model in models.values()):
        caption += ", each at its model's threshold"
    caption += ". Shading shows the fraction of the true class."
    return [*plots, html.Figure("confusion", caption, plot_confusion_matrices(labels, models))]


def build_calibration_plots(
    labels: Targets, groups: Groups, models: PlotInputs[Classification]
) -> list[html.Figure]:
    outcome = get_first_input(models).outcome
    points = {}
    codes = [code for code in range(outcome.output_count) if outcome.positive_code in (code, None)]
    is_observed = (labels[:, None] == codes).ravel()
    cell_groups = np.repeat(groups, len(codes))
    for title, (_, probabilities) in models.items():
        risks = probabilities[:, codes].ravel()
        # With several classes most probabilities are near 0, and would fill every quantile bin.
        bin_indices = (risks * 5).astype(int).clip(max=4)
        equal_width_bins = (np.flatnonzero(bin_indices == bin_index) for bin_index in range(5))
        risk_bins = (
            split_into_quantile_bins(risks) if outcome.positive else filter(len, equal_width_bins)
        )
        points[title] = [
            (
                float(risks[row_indices].mean()),
                _estimate_observed_risk(is_observed[row_indices], cell_groups[row_indices]),
            )
            for row_indices in risk_bins
        ]
    class_description = format_class_name(outcome.positive or "each class")
    caption = (
        f"Predicted against observed risk of {class_description}, in bins, with 95% intervals."
    )
    chart = charts.plot_calibration({f"Risk of {class_description}": points})
    return [html.Figure("calibration", caption, chart)]


def _estimate_observed_risk(is_observed: NDArray[np.bool_], groups: Groups) -> charts.Interval:
    """Return the proportion with its Wilson interval, in which each group counts once."""
    risk, low, high = compute_wilson_interval(float(is_observed.mean()), len(set(groups)))
    return risk, low, high


def describe_effect(outcome: Classification, weights: Array) -> Effect:
    """Return the odds ratio; with over two classes, between the two that differ most in weight."""
    if (positive := outcome.positive_code) is not None:
        log_odds_ratio = weights[positive] - weights[1 - positive]
        name = format_class_name(outcome.classes[positive])
        direction = f"{'higher' if log_odds_ratio > 0 else 'lower'} odds of {name}"
        return Effect(direction, float(np.exp(log_odds_ratio)), "odds ratio")
    lowest, *_, highest = (format_class_name(outcome.classes[code]) for code in weights.argsort())
    direction = f"towards {highest}, away from {lowest}"
    return Effect(direction, float(np.exp(np.ptp(weights))), "odds ratio")


def describe_labels(outcome: Classification, labels: Targets) -> dict[str, str]:
    """Return the cohort table's rows: the count and percentage of each class."""
    return {
        f"{outcome.column}: {name}": format_count_and_percentage(labels == code)
        for code, name in enumerate(outcome.classes)
    }


@render_plot
def plot_roc_curves(labels: Targets, models: PlotInputs[Classification]) -> Drawing:
    """Plot ROC curves. Without a positive class, plot the mean of the one-vs-rest curves."""
    figure, (axes,) = create_square_panels(1, models)
    records = []
    for series_index, (title, (outcome, probabilities)) in enumerate(models.items()):
        codes = np.unique(labels) if outcome.positive is None else [outcome.positive_code]
        curves = [roc_curve(labels == code, probabilities[:, code])[:2] for code in codes]
        x, y = curves[0]
        if len(curves) > 1:
            x = np.linspace(0, 1, 401)
            mean_sensitivity = np.mean([np.interp(x, *curve) for curve in curves], 0)
            x = np.r_[0, x]
            y = np.r_[0, mean_sensitivity]
        axes.plot(x, y, label=format_label(title), **get_line_style(series_index))
        records += [
            {"model": title, "specificity": 1 - false_positive_rate, "sensitivity": sensitivity}
            for false_positive_rate, sensitivity in zip(x, y, strict=True)
        ]
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    add_legend(figure, axes)
    return figure, records


@render_plot
def plot_confusion_matrices(labels: Targets, models: PlotInputs[Classification]) -> Drawing:
    classes = get_first_input(models).outcome.classes
    is_annotated = len(classes) <= MAX_ANNOTATED_CLASSES
    panel_size = min(2.2 + 0.2 * len(classes), 9)
    ticks = range(len(classes))
    row_labels = [format_label(name) for name in classes]
    column_labels = row_labels
    max_columns = 4 if panel_size < 3.1 else 2
    if len("".join(row_labels)) > MAX_TICK_CHARACTERS:  # Too wide, so number the classes.
        column_labels = [str(tick + 1) for tick in ticks]
        max_columns = 2
        row_labels = [
            f"{name}  {ordinal}" for name, ordinal in zip(row_labels, column_labels, strict=True)
        ]
    figure, axes = create_panels(
        len(models), panel_size + 0.6, panel_size, max_columns, row_labels, sharey=True
    )
    records = []
    for panel, (title, (outcome, probabilities)) in zip(axes, models.items(), strict=True):
        counts = confusion_matrix(labels, outcome.predict_classes(probabilities), labels=ticks)
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        panel.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        for (row, column), count in np.ndenumerate(counts) if is_annotated else ():
            colour = "white" if fractions[row, column] > 0.55 else "black"
            panel.text(column, row, str(count), ha="center", va="center", color=colour)
        panel.set_xticks(ticks, column_labels)
        panel.set_yticks(ticks, row_labels)
        panel.set(title=format_label(title, 28), xlabel="Predicted class")
        records += [
            {"model": title, "true": classes[row], "predicted": classes[column], "count": count}
            for row, row_counts in enumerate(counts.tolist())
            for column, count in enumerate(row_counts)
        ]
    for panel in axes[::max_columns]:
        panel.set_ylabel("True class")
    return figure, records
