"""Plots and summaries for a regression outcome."""

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.reports.document import html
from mocat_mlops.reports.document.formatting import format_median_and_quartiles
from mocat_mlops.reports.plots.inputs import (
    Effect,
    PlotInputs,
    get_first_input,
    split_into_quantile_bins,
)
from mocat_mlops.reports.plots.style import (
    COLOURS,
    GREY,
    Drawing,
    create_panels,
    format_label,
    render_plot,
)

GRID_SIZE = 30
POINT_COLUMNS = ("series", "predicted", "observed", "count")
COUNT_COLORMAP = LinearSegmentedColormap.from_list("", ["#9ecae1", "#08306b"])
CALIBRATION_METHOD = "linear regression"
INTERCEPT_DESCRIPTION = "the mean of observed minus predicted values"


def build_prediction_plots(
    y: Targets, groups: Groups, models: PlotInputs[Regression]
) -> list[html.Figure]:
    outcome = get_first_input(models).outcome
    caption = (
        f"Predicted against observed {outcome.number}. A darker square holds more"
        " patients. The line joins the means of bins, and should follow the diagonal."
    )
    return [html.Figure("predicted", caption, plot_predicted_against_observed(y, models))]


def build_calibration_plots(
    y: Targets, groups: Groups, models: PlotInputs[Regression]
) -> list[html.Figure]:
    """Return no plots, as the plot of predicted against observed values shows the calibration."""
    return []


def describe_effect(outcome: Regression, weights: Array) -> Effect:
    direction = f"{'higher' if weights[0] > 0 else 'lower'} {outcome.number}"
    return Effect(direction, float(weights[0]), "standardised coefficient")


def describe_labels(outcome: Regression, y: Targets) -> dict[str, str]:
    """Return the cohort table's row: the median and quartiles of `y`."""
    return {outcome.number: format_median_and_quartiles(y)}


@render_plot
def plot_predicted_against_observed(y: Targets, models: PlotInputs[Regression]) -> Drawing:
    """Plot a 2-D histogram, as individual points would disclose each patient's value."""
    figure, axes = create_panels(len(models), 3.8, 3.5, sharey=True)
    records = []
    values = np.concatenate([y, *(model.predictions[:, 0] for model in models.values())])
    edges = np.histogram_bin_edges(values, GRID_SIZE)
    centres = (edges[:-1] + edges[1:]) / 2
    limits = edges[[0, -1]]
    outcome_name = format_label(get_first_input(models).outcome.number, 28)
    for panel, (title, (_, predictions)) in zip(axes, models.items(), strict=True):
        predicted = predictions[:, 0]
        counts = np.histogram2d(y, predicted, edges)[0]
        nonzero_counts = np.ma.masked_equal(counts, 0)
        extent = (*limits, *limits)
        panel.imshow(
            nonzero_counts, COUNT_COLORMAP, interpolation="none", origin="lower", extent=extent
        )
        panel.plot(limits, limits, color=GREY, linewidth=0.6)
        bins = split_into_quantile_bins(predicted)
        bin_means = np.array([(predicted[indices].mean(), y[indices].mean()) for indices in bins])
        panel.plot(*bin_means.T, linewidth=1, marker="o", color=COLOURS[1])
        points: list[tuple[object, ...]] = [
            ("square", centres[column], centres[row], int(counts[row, column]))
            for row, column in np.argwhere(counts)
        ]
        points += [
            ("bin mean", *means, len(indices))
            for means, indices in zip(bin_means, bins, strict=True)
        ]
        records += [
            {"model": title, **dict(zip(POINT_COLUMNS, point, strict=True))} for point in points
        ]
        panel.xaxis.set_major_locator(MaxNLocator(5))
        panel.set(title=format_label(title, 36), xlabel=f"Predicted {outcome_name}")
    axes[0].set_ylabel(f"Observed {outcome_name}")
    return figure, records
