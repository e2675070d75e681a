"""Kaplan-Meier curves by risk group, with censoring marks and the numbers at risk."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mocat_mlops.evaluation.patient_data import MIN_REPORTED_PATIENTS, compute_design_effect
from mocat_mlops.evaluation.survival_statistics import (
    compute_kaplan_meier_band,
    compute_log_rank_test,
)
from mocat_mlops.outcomes.base import Array, Groups, Targets
from mocat_mlops.outcomes.survival.knots import round_down_time
from mocat_mlops.outcomes.survival.outcome import RISK_GROUPS, Survival
from mocat_mlops.outcomes.survival.targets import count_at_risk
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT
from mocat_mlops.reports.document.formatting import format_p_statement
from mocat_mlops.reports.plots.inputs import PlotInputs, get_first_input
from mocat_mlops.reports.plots.style import (
    POINTS_PER_INCH,
    TEXT_ROW_HEIGHT,
    Drawing,
    add_legend,
    create_panels,
    format_label,
    get_line_style,
    render_plot,
)

TIME_GRID_SIZE = 121  # Curves and marks use a grid, as exact times would disclose patients' data.
MIN_AT_RISK_FRACTION = 0.05  # of the most that a group has at risk
MIN_YEARS_FOR_YEARLY_TICKS = 3
RISK_GROUP_SERIES_INDICES = (0, 2, 1)  # blue, green and red
RISK_TABLE_OFFSET = 42  # in points below the axes
RISK_LABEL_OFFSET = 16  # in points left of the axes
CAPTION = (
    "Kaplan-Meier curves by risk group, with 95% bands and the numbers at risk. A tick marks"
    f" censoring. A curve stops where fewer than {MIN_REPORTED_PATIENTS} patients, or"
    f" {MIN_AT_RISK_FRACTION:.0%} of its group, are at risk. A model's cut points are the risk"
    " tertiles of the patients that it was trained on, or last recalibrated on."
)


@render_plot
def plot_kaplan_meier_curves(y: Targets, groups: Groups, models: PlotInputs[Survival]) -> Drawing:
    figure, axes = create_panels(
        len(models),
        5.1,
        3.5,
        max_columns=2,
        row_labels=[f"{name} " for name in RISK_GROUPS],
        legend_rows=1,
        footer_rows=len(RISK_GROUPS) + 1,
    )
    outcome = get_first_input(models).outcome
    max_time = round_down_time(_find_last_supported_time(y, groups), y) or 1
    grid = np.linspace(0, max_time, TIME_GRID_SIZE)
    ticks = _choose_time_ticks(max_time, outcome.resolved_time_unit)
    records = []
    for panel, (title, model) in zip(axes, models.items(), strict=True):
        levels = model.outcome.assign_risk_groups(model.predictions)
        _annotate_risk_table(panel, "At risk", 0, 0, RISK_LABEL_OFFSET, ha="right", weight="bold")
        for level, name in enumerate(RISK_GROUPS):
            level_y = y[levels == level]
            style = get_line_style(RISK_GROUP_SERIES_INDICES[level])
            _annotate_risk_table(
                panel, name, 0, level + 1, RISK_LABEL_OFFSET, ha="right", color=style["color"]
            )
            for tick, count in zip(ticks, count_at_risk(level_y, ticks), strict=True):
                _annotate_risk_table(panel, str(count), tick, level + 1, ha="center")
            curve = _compute_curve(level_y, groups[levels == level], grid)
            _draw_curve(panel, curve, f"{name.capitalize()} risk", style)
            records += [
                {"model": title, "risk_group": name, **dict(zip(curve, row, strict=True))}
                for row in zip(*(column.tolist() for column in curve.values()), strict=True)
            ]
        if test := compute_log_rank_test(y, levels, groups):
            text = f"Log-rank {format_p_statement(test.p)}"
            panel.text(0.03, 0.04, text, transform=panel.transAxes)
        panel.set(
            title=format_label(title),
            xlabel=format_label(f"Time ({outcome.resolved_time_unit or outcome.time})"),
            ylabel="Event-free probability",
            xticks=ticks,
            xlim=(0, max_time),
            ylim=(0, 1.02),
        )
    add_legend(figure, axes[0], len(RISK_GROUPS))
    return figure, records


def _find_last_supported_time(y: Targets, groups: Groups) -> float:
    """Return the last time with enough patients at risk, or -1 if there is none."""
    if not len(y):
        return -1
    times = np.unique(y[:, 0])
    counts = count_at_risk(y, times)
    min_count = max(
        MIN_REPORTED_PATIENTS * compute_design_effect(groups), MIN_AT_RISK_FRACTION * counts.max()
    )
    return float(times[counts >= min_count].max(initial=-1))


def _choose_time_ticks(max_time: float, time_unit: str) -> Array:
    """Return round times up to `max_time`, at whole years if the follow-up is long enough."""
    year = DAYS_PER_UNIT["years"] / DAYS_PER_UNIT[time_unit] if time_unit else np.inf
    if max_time >= MIN_YEARS_FOR_YEARLY_TICKS * year:
        years = MaxNLocator(9, integer=True).tick_values(0, max_time / year)
        ticks = np.round(np.asarray(years) * year)
    else:
        ticks = np.asarray(MaxNLocator(6).tick_values(0, max_time))
    return ticks[ticks <= max_time]


def _compute_curve(y: Targets, groups: Groups, grid: Array) -> dict[str, Any]:
    """Return columns for the supported times of `grid`. `censored` is since the previous time."""
    times = grid[grid <= _find_last_supported_time(y, groups)]
    survival, low, high = (
        compute_kaplan_meier_band(y, groups, times) if len(times) else np.empty((3, 0))
    )
    censored_totals = np.searchsorted(np.sort(y[y[:, 1] == 0, 0]), times, "right")
    return {
        "time": times,
        "survival": survival,
        "low": low,
        "high": high,
        "at_risk": count_at_risk(y, times),
        "censored": np.diff(censored_totals, prepend=0),
    }


def _draw_curve(axes: Axes, curve: dict[str, Any], label: str, style: dict[str, Any]) -> None:
    times = curve["time"]
    colour = style["color"]
    is_marked = curve["censored"] > 0
    axes.step(times, curve["survival"], where="post", label=label, **style)
    axes.fill_between(
        times, curve["low"], curve["high"], step="post", color=colour, alpha=0.12, linewidth=0
    )
    axes.plot(times[is_marked], curve["survival"][is_marked], "|", color=colour, mew=0.7)


def _annotate_risk_table(
    axes: Axes, text: str, time: float, row: int, left_offset: int = 0, **text_style: Any
) -> None:
    axes.annotate(
        text,
        (time, 0),
        (-left_offset, -RISK_TABLE_OFFSET - row * 0.9 * TEXT_ROW_HEIGHT * POINTS_PER_INCH),
        xycoords=("data", "axes fraction"),
        textcoords="offset points",
        **text_style,
    )
