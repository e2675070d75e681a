"""Format numbers, intervals and lists as text. This module has no heavy imports."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mocat_mlops.errors import format_list

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# An underscore inside a word is not markup, and a period before a letter could form a link.
MARKDOWN_MARKUP = r"[^\w ,.'+%/;()-]|(?<![^\W_])_|_(?![^\W_])|\.(?=[^\W\d])"


def join_words(words: Sequence[str], max_count: int = 6) -> str:
    """Join `words` with commas and "and", or truncate the list if it exceeds `max_count`."""
    if len(words) == 1 or len(words) > max_count:
        return format_list(words, max_count)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def capitalise_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_title_in_sentence(title: str) -> str:
    """Return a model's `title` for use mid-sentence. Proper names keep their capital."""
    return title if title.startswith(("MOCAT", "Cox")) else title[:1].lower() + title[1:]


def format_model_subject(title: str) -> str:
    """Return `title` as a subject: "the ensemble", but "MOCAT". A version label is unchanged."""
    return (
        title
        if title.startswith("MOCAT") or "/" in title
        else f"the {format_title_in_sentence(title)}"
    )


def format_class_name(name: str) -> str:
    """Return `name` for use in a sentence, prefixed with "class" if it could read as a number."""
    return name if name[:1].isalpha() else f"class {name}"


def format_estimate(
    estimate: Sequence[float] | None, format_spec: str = "", separator: str = " to "
) -> str:
    """Format `estimate` (value, low, high) as "value (low to high)", or "-" if it is missing."""
    if estimate is None or math.isnan(estimate[0]):
        return "-"
    format_spec = format_spec or choose_format_spec(estimate[:3])
    value, low, high = (f"{bound:{format_spec}}" for bound in estimate[:3])
    if estimate[1] < 0 or "e" in low:
        separator = " to "  # A dash would read as a minus sign.
    return f"{value} ({low}{separator}{high})"


def format_interval(bounds: Sequence[float]) -> str:
    format_spec = choose_format_spec(bounds)
    return " to ".join(f"{bound:{format_spec}}" for bound in bounds)


def format_number(value: float | np.floating | None) -> str:
    """Format `value` with a precision that suits its magnitude, or as "-" if it is missing."""
    return (
        "-"
        if value is None or math.isnan(value)
        else f"{value:{choose_format_spec([float(value)])}}"
    )


def choose_format_spec(values: Sequence[float]) -> str:
    """Return a format spec: three decimals, unless `values` are much larger or smaller than 1."""
    max_magnitude = max((abs(value) for value in values if math.isfinite(value)), default=0)
    if 0 < max_magnitude < 0.01:
        return ".2g"
    if max_magnitude < 10:
        return "z.3f"
    return "z.1f" if max_magnitude < 1000 else "z.0f"


def format_count_and_percentage(mask: NDArray[np.bool_]) -> str:
    return f"{mask.sum():,} ({mask.mean():.0%})"


def format_median_and_quartiles(values: NDArray[np.floating]) -> str:
    """Format the median of `values`, with the lower and upper quartiles in brackets."""
    from numpy import quantile

    quantiles = quantile(values, [0.5, 0.25, 0.75])
    return format_estimate(quantiles.tolist(), ",.0f" if abs(quantiles).max() >= 100 else ".3g")


def format_time(time: float) -> str:
    """Format `time`, or return "NR" (not reached) if it is NaN."""
    if math.isnan(time):
        return "NR"
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def format_time_quantiles(quantiles: Sequence[float]) -> str:
    """Format a median and its quartiles, any of which may not be reached."""
    median, lower, upper = map(format_time, quantiles)
    return f"{median} ({lower} to {upper})"


def format_duration(time: float, time_unit: str) -> str:
    """Return such as "1 year" or "365 days", or "time 3" if `time_unit` is empty."""
    if not time_unit:
        return f"time {time:g}"
    return f"{time:g} {time_unit.removesuffix('s') if time == 1 else time_unit}"


def format_confidence_level(confidence_level: float) -> str:
    return f"{100 * confidence_level:.3g}%"


def format_gain_with_interval(gain: Sequence[float], confidence_level: float = 0.95) -> str:
    """Format `gain`, where higher is better, and its interval at `confidence_level`."""
    if not any(gain[:3]):
        return "the same"
    format_spec = choose_format_spec(gain[:3])
    value, low, high = (_format_gain(bound, format_spec) for bound in gain[:3])
    return f"{value} ({format_confidence_level(confidence_level)} interval: from {low} to {high})"


def _format_gain(gain: float, format_spec: str) -> str:
    """Format `gain`, keeping one significant digit if `format_spec` rounds it to zero."""
    magnitude = f"{abs(gain):{format_spec}}"
    if float(magnitude) == 0:
        magnitude = f"{abs(gain):.1g}"
    return f"{magnitude} {'worse' if gain < 0 else 'better'}" if gain else "equal"


def format_p_value(p: float) -> str:
    if p < 0.001:
        return "< 0.001"
    return f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def format_p_statement(p: float) -> str:
    """Return such as "p = 0.030" or "p < 0.001"."""
    text = format_p_value(p)
    return f"p {text}" if text.startswith("<") else f"p = {text}"


def escape_markdown(text: object) -> str:
    """Escape `text`, which may contain user input, so that it cannot form markup or a link."""
    return re.sub(MARKDOWN_MARKUP, lambda match: f"&#{ord(match[0])};", str(text))
