"""Plots of patient embeddings, patient networks and pairs of markers."""

from collections.abc import Mapping, Sequence
from typing import Any

import networkx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from numpy.typing import NDArray

from mocat_mlops.reports.plots.style import (
    GREY,
    Drawing,
    add_legend,
    create_panels,
    format_label,
    get_marker_style,
    render_plot,
)

Points = NDArray[np.floating]
Labels = NDArray[np.integer]
Marker = tuple[str, str]  # a view, and a feature

MAX_LEGEND_ENTRIES = 16
LEGEND_COLUMN_COUNT = 2
MAX_CHORDS = 25
CHORD_COLUMNS = ("left_view", "left_feature", "right_view", "right_feature", "effect")
QUADRATIC_BEZIER_CODES = np.array([Path.MOVETO, Path.CURVE3, Path.CURVE3])


def _draw_patients(
    axes: Axes, points: Points, labels: Labels, strata: Sequence[str]
) -> list[dict[str, Any]]:
    """Draw `points` and return them as records, sorted so that no row order identifies a sample."""
    records = []
    for code, name in enumerate(strata):
        stratum_points = points[labels == code]
        stratum_points = stratum_points[stratum_points[:, 0].argsort()]
        records += [{"label": name, "x": x, "y": y} for x, y in stratum_points]
        axes.plot(
            *stratum_points.T,
            ls="",
            ms=4.5,
            mew=0,
            alpha=0.8,
            label=format_label(name, 36),
            **get_marker_style(code),
        )
    axes.set(xticks=[], yticks=[])
    return records


def _create_patient_panels(
    panel_count: int, width: float, height: float, strata: Sequence[str]
) -> tuple[Figure, list[Axes]]:
    row_count = -(-len(strata) // LEGEND_COLUMN_COUNT)
    legend_rows = row_count if len(strata) <= MAX_LEGEND_ENTRIES else 0
    return create_panels(
        panel_count, width, height, legend_rows=legend_rows, sharex=True, sharey=True
    )


def _add_strata_legend(figure: Figure, axes: Axes, strata: Sequence[str]) -> None:
    if len(strata) <= MAX_LEGEND_ENTRIES:
        add_legend(figure, axes, LEGEND_COLUMN_COUNT)


@render_plot
def plot_embedding(
    points_by_split: Mapping[str, tuple[Points, Labels]], strata: Sequence[str]
) -> Drawing:
    figure, axes = _create_patient_panels(len(points_by_split), 5.2, 4.2, strata)
    records = []
    for panel, (title, (points, labels)) in zip(axes, points_by_split.items(), strict=True):
        records += [
            {"panel": title, **record} for record in _draw_patients(panel, points, labels, strata)
        ]
        panel.set(
            title=title, xlabel="First principal component", ylabel="Second principal component"
        )
    _add_strata_legend(figure, axes[0], strata)
    return figure, records


@render_plot
def plot_network(edges: NDArray[np.integer], labels: Labels, strata: Sequence[str]) -> Drawing:
    """Plot a patient graph. `edges` has shape [edges, 2] and contains indices into `labels`."""
    graph = networkx.empty_graph(len(labels))
    graph.add_edges_from(edges.tolist())
    points = np.array(list(networkx.spring_layout(graph, seed=0).values()))
    figure, (axes,) = _create_patient_panels(1, 5.2, 4.2, strata)
    # One line with a gap after each link renders much faster than a line for each.
    link_points = np.pad(points[edges], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    axes.plot(*link_points.reshape(-1, 2).T, color=GREY, lw=0.3, alpha=0.5)
    records = _draw_patients(axes, points, labels, strata)
    records += [
        {"label": "(link)", "x": x, "y": y, "x_end": x_end, "y_end": y_end}
        for (x, y), (x_end, y_end) in points[edges]
    ]
    axes.set_axis_off()
    _add_strata_legend(figure, axes, strata)
    return figure, records


@render_plot
def plot_chord_diagrams(
    effects: Mapping[tuple[Marker, Marker], float], all_views: Sequence[str]
) -> Drawing:
    """Draw a chord diagram of the strongest pairs for each two views. `all_views` sets colours."""
    pairs_by_views: dict[tuple[str, str], list[tuple[Marker, Marker]]] = {}
    for left_marker, right_marker in sorted(effects, key=effects.__getitem__, reverse=True):
        pairs_by_views.setdefault((left_marker[0], right_marker[0]), []).append(
            (left_marker, right_marker)
        )
    plotted_pairs = list(pairs_by_views.items())[:6]
    max_effect = max(effects.values())
    figure, axes = create_panels(len(plotted_pairs), 5.6, 5.3, max_columns=2)
    records = []
    for panel, (views, pairs) in zip(axes, plotted_pairs, strict=True):
        pairs = pairs[:MAX_CHORDS]
        records += [
            dict(zip(CHORD_COLUMNS, (*left, *right, effects[left, right]), strict=True))
            for left, right in pairs
        ]
        coordinates: dict[Marker, Points] = {}
        for side, view in enumerate(views):
            markers = list(dict.fromkeys(pair[side] for pair in pairs))
            angles = np.linspace(-72, 72, len(markers) + 2)[1:-1] + 180 * (1 - side)
            node_points = _draw_marker_nodes(panel, markers, angles, all_views.index(view))
            coordinates |= dict(zip(markers, node_points, strict=True))
        for pair in reversed(pairs):
            curve = Path(
                np.array([coordinates[pair[0]], (0, 0), coordinates[pair[1]]]),
                QUADRATIC_BEZIER_CODES,
            )
            width = 0.3 + 5 * (effects[pair] / max_effect) ** 2
            panel.add_patch(PathPatch(curve, fill=False, lw=width, color=GREY, alpha=0.4))
        title = f"{format_label(views[0], 18)} (left) and {format_label(views[1], 18)} (right)"
        panel.set(title=title, xlim=(-2, 2), ylim=(-2, 2), aspect="equal")
        panel.set_axis_off()
    return figure, records


def _draw_marker_nodes(
    axes: Axes, markers: Sequence[Marker], angles: Points, series_index: int
) -> Points:
    """Draw labelled `markers` on the unit circle at `angles` (degrees), and return their points."""
    points = np.stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))], 1)
    axes.plot(*points.T, linestyle="", markersize=7, **get_marker_style(series_index))
    for (_, name), angle, (x, y) in zip(markers, angles, 1.08 * points, strict=True):
        rotation, alignment = (angle - 180, "right") if x < 0 else (angle, "left")
        axes.text(
            x,
            y,
            format_label(name, 18),
            size=8,
            ha=alignment,
            va="center",
            rotation=rotation,
            rotation_mode="anchor",
        )
    return points
