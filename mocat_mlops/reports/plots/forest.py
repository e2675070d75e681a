"""The forest plot of a meta-analysis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.pooled_evidence import PooledEstimate
from mocat_mlops.reports.document.formatting import format_estimate, format_interval
from mocat_mlops.reports.plots import style

POOLED_LABEL = "Random effects"
PREDICTION_LABEL = "Prediction interval"
PANEL_WIDTH = 4.9
ROW_HEIGHT = 0.32
TEXT_FRACTION = 0.42  # of each panel's width, right of the intervals
# A prediction interval extends the axis by at most this fraction of the other intervals' range.
MAX_AXIS_EXTENSION = 0.4


class ForestPanel(NamedTuple):
    axis_label: str
    null_value: float
    estimate_by_cohort: Mapping[str, Estimate]
    pooled: PooledEstimate | None


@style.render_plot
def plot_forest(cohorts: Sequence[str], panels: Sequence[ForestPanel]) -> style.Drawing:
    """Draw `panels` side by side, with a row for each of `cohorts` and two for their pooling."""
    labels = [*(style.format_label(name, 30) for name in cohorts), POOLED_LABEL, PREDICTION_LABEL]
    height = style.TOP_MARGIN + style.BOTTOM_MARGIN + ROW_HEIGHT * len(labels)
    figure, all_axes = style.create_panels(
        len(panels), PANEL_WIDTH, height, max_columns=2, row_labels=labels, sharey=True
    )
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        _draw_panel(axes, cohorts, panel)
    return figure, [record for panel in panels for record in _iter_records(panel)]


def _draw_panel(axes: Axes, cohorts: Sequence[str], panel: ForestPanel) -> None:
    left, right = _compute_axis_limits(panel)
    axes.set_xlim(left, left + (right - left) / (1 - TEXT_FRACTION))
    ticks = np.asarray(MaxNLocator(4).tick_values(left, right))
    axes.set_xticks(ticks[(ticks >= left) & (ticks <= right)])
    axes.set_xlabel(panel.axis_label, x=(1 - TEXT_FRACTION) / 2)
    axes.spines["bottom"].set_bounds(left, right)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0, pad=9)
    axes.axvline(panel.null_value, color=style.GREY, linestyle=":", linewidth=1)

    def add_text(row: int, text: str) -> None:
        axes.text(1, row, text, transform=axes.get_yaxis_transform(), ha="right", va="center")

    weight_by_cohort = _get_weights(panel)
    colour = style.COLOURS[0]
    for row, cohort in enumerate(cohorts):
        estimate = panel.estimate_by_cohort.get(cohort)
        add_text(row, format_estimate(estimate))
        if estimate:
            weight = weight_by_cohort.get(cohort, 0)
            size = max(12 * weight**0.5, 3) if weight else 5
            axes.plot(estimate[1:], [row, row], color=colour)
            axes.plot(
                estimate.value, row, "s", color=colour, ms=size, mfc=colour if weight else "w"
            )
    if not panel.pooled:
        return
    row = len(cohorts)
    effects = panel.pooled.effects
    value, low, high = effects.estimate
    axes.fill([low, value, high, value], [row, row - 0.3, row, row + 0.3], color="black")
    add_text(row, format_estimate(effects.estimate))
    bounds = np.clip(effects.prediction_interval, left, right)
    axes.plot(bounds, [row + 1] * 2, color=style.COLOURS[1], linewidth=2.5, solid_capstyle="butt")
    for bound, exact_bound, marker in zip(bounds, effects.prediction_interval, "<>", strict=True):
        if bound != exact_bound:
            axes.plot(bound, row + 1, marker, color=style.COLOURS[1], ms=7, clip_on=False)
    add_text(row + 1, format_interval(effects.prediction_interval))


def _compute_axis_limits(panel: ForestPanel) -> tuple[float, float]:
    estimates = list(panel.estimate_by_cohort.values())
    if panel.pooled:
        estimates.append(panel.pooled.effects.estimate)
    values = np.r_[np.ravel(estimates), panel.null_value]
    span = np.ptp(values) or 1
    if panel.pooled:
        margin = MAX_AXIS_EXTENSION * span
        bounds = panel.pooled.effects.prediction_interval
        values = np.r_[values, np.clip(bounds, values.min() - margin, values.max() + margin)]
    return float(values.min() - 0.03 * span), float(values.max() + 0.03 * span)


def _get_weights(panel: ForestPanel) -> dict[str, float]:
    if not panel.pooled:
        return {}
    return dict(zip(panel.pooled.cohorts, panel.pooled.effects.weights, strict=True))


def _iter_records(panel: ForestPanel) -> Iterator[dict[str, Any]]:
    weight_by_cohort = _get_weights(panel)
    key = {"quantity": panel.axis_label}
    for cohort, estimate in panel.estimate_by_cohort.items():
        yield {**key, "row": cohort, **estimate._asdict(), "weight": weight_by_cohort.get(cohort)}
    if panel.pooled:
        effects = panel.pooled.effects
        low, high = effects.prediction_interval
        yield {**key, "row": POOLED_LABEL, **effects.estimate._asdict()}
        yield {**key, "row": PREDICTION_LABEL, "low": low, "high": high}
