"""The style that all plots share. No information is encoded by colour alone."""

import io
import warnings
from collections.abc import Callable, Sequence, Sized
from functools import wraps
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from mocat_mlops.reports.document.html import Plot, Records

# The Okabe-Ito palette, which is distinguishable under all common colour vision deficiencies.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^DvPX*"
LINE_STYLES = ("-", "--", "-.", ":")
GREY = "#777777"
MAX_LABEL_LENGTH = 52
MAX_COLUMNS = 3
# Margins are fixed, in inches, because a layout engine triples the time to render a figure.
LEFT_MARGIN = 0.9
RIGHT_MARGIN = 0.2
TOP_MARGIN = 0.3
BOTTOM_MARGIN = 0.5
TEXT_ROW_HEIGHT = 0.19
ROW_LABEL_PADDING = 0.35
POINTS_PER_INCH = 72

Drawing = tuple[Figure, Records]  # a figure, and the values that it draws

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # Keep text editable, instead of converting it to paths.
    "svg.hashsalt": "mocat",
    "text.parse_math": False,  # A $ in a user's name must not start math text.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # An automatic position measures every tick label again.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 5,
}


def render_plot[**Arguments](
    draw_figure: Callable[Arguments, Drawing],
) -> Callable[Arguments, Plot]:
    """Decorate `draw_figure` to apply the shared style, and to return its figure as SVG."""

    @wraps(draw_figure)
    def render_svg(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Plot:
        buffer = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser renders the text, so a glyph missing from the local font is harmless.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure, records = draw_figure(*args, **kwargs)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return Plot(buffer.getvalue(), records)

    return render_svg


def measure_text_width(labels: Sequence[str]) -> float:
    """Return the width of the widest of `labels`, in inches."""
    font = FontProperties()
    widths = (text_to_path.get_text_width_height_descent(text, font, False)[0] for text in labels)
    return max(widths, default=0) / POINTS_PER_INCH


def create_panels(
    panel_count: int,
    width: float,
    height: float,
    max_columns: int = MAX_COLUMNS,
    row_labels: Sequence[str] = (),
    legend_rows: int = 0,
    footer_rows: int = 0,
    **subplot_options: Any,
) -> tuple[Figure, list[Axes]]:
    """Create a grid of at most `max_columns` columns. `width` and `height` are inches per panel.

    The figure grows to fit `row_labels` left of the axes, `footer_rows` lines of text below each
    panel, and `legend_rows` lines below the grid for `add_legend`.
    """
    column_count = min(panel_count, max_columns)
    row_count = -(-panel_count // max_columns)
    axes_width = width - LEFT_MARGIN - RIGHT_MARGIN
    axes_height = height - TOP_MARGIN - BOTTOM_MARGIN
    left = max(LEFT_MARGIN, measure_text_width(row_labels) + ROW_LABEL_PADDING)
    bottom = BOTTOM_MARGIN + TEXT_ROW_HEIGHT * footer_rows
    column_gap = RIGHT_MARGIN + (RIGHT_MARGIN if subplot_options.get("sharey") else left)
    legend_height = TEXT_ROW_HEIGHT * (legend_rows + 0.5) if legend_rows else 0
    figure_width = left + column_count * (axes_width + column_gap) - column_gap + RIGHT_MARGIN
    figure_height = row_count * (TOP_MARGIN + axes_height + bottom) + legend_height
    figure = Figure((figure_width, figure_height))
    grid_options = {
        "left": left / figure_width,
        "right": 1 - RIGHT_MARGIN / figure_width,
        "bottom": (bottom + legend_height) / figure_height,
        "top": 1 - TOP_MARGIN / figure_height,
        "wspace": column_gap / axes_width,
        "hspace": (TOP_MARGIN + bottom) / axes_height,
    }
    grid = figure.subplots(
        row_count, column_count, squeeze=False, gridspec_kw=grid_options, **subplot_options
    )
    axes = list(grid.flat)
    for unused_axes in axes[panel_count:]:
        unused_axes.remove()
    return figure, axes[:panel_count]


def create_square_panels(panel_count: int, legend_entries: Sized) -> tuple[Figure, list[Axes]]:
    """Create square panels, with room for a legend that has a column for each panel in a row."""
    size = 4.0 if panel_count < MAX_COLUMNS else 3.4
    legend_rows = -(-len(legend_entries) // min(panel_count, MAX_COLUMNS))
    return create_panels(panel_count, size + 0.3, size, legend_rows=legend_rows)


def add_legend(figure: Figure, axes: Axes, column_count: int = 1) -> None:
    """Draw the legend of `axes` in the `legend_rows` of `create_panels`."""
    figure.legend(
        *axes.get_legend_handles_labels(), loc="lower center", ncols=column_count, borderaxespad=0
    )


def get_marker_style(series_index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[series_index % len(COLOURS)],
        "marker": MARKERS[series_index % len(MARKERS)],
    }


def get_line_style(series_index: int) -> dict[str, Any]:
    return {
        "color": get_marker_style(series_index)["color"],
        "linestyle": LINE_STYLES[series_index % len(LINE_STYLES)],
    }


def format_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `text` truncated to `max_length` and safe to use in a plot.

    Control characters are replaced, as XML cannot contain them. A leading underscore is padded, as
    Matplotlib omits such labels from a legend.
    """
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) > max_length:  # Keep both ends, as long names often share a prefix.
        text = f"{text[: max_length // 3]}…{text[max_length // 3 + 1 - max_length :]}"
    return f" {text}" if text.startswith("_") else text
