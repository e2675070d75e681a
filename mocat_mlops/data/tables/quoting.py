"""Find row boundaries and malformed quoting in delimited text."""

import re

import numpy as np
from numpy.typing import NDArray

QUOTE = ord('"')


def find_last_line_end(text: bytes, stop: int) -> int:
    """Return the offset just past the last line end in `text[:stop]`, or 0 if there is none."""
    # A CR at the very end may be half of a CRLF.
    stop = min(stop, len(text) - text.endswith(b"\r"))
    line_feed = text.rfind(b"\n", 0, stop)
    return max(line_feed, text.rfind(b"\r", line_feed + 1, stop)) + 1


def find_last_row_end(text: bytes, delimiter: str) -> int:
    """Return the offset just past the last unquoted line end, or 0. `text` must start a row."""
    offsets = _find_quoting_offsets(text, delimiter)
    stop = len(text)
    while end := find_last_line_end(text, stop):
        quote_count = int(np.searchsorted(offsets, end))
        if quote_count % 2 == 0:
            return end
        stop = int(offsets[quote_count - 1])
    return 0


def has_unclosed_quote(text: bytes, delimiter: str) -> bool:
    return b'"' in text and len(_find_quoting_offsets(text, delimiter)) % 2 == 1


def _find_quoting_offsets(text: bytes, delimiter: str) -> NDArray[np.intp]:
    """Return the offsets of the quotes that open and close cells, alternately.

    A quote inside an unquoted cell, such as an inch mark, is an ordinary character.
    """
    text_bytes = np.frombuffer(text, np.uint8)
    separators = f"{delimiter}\r\n".encode()
    offsets = np.flatnonzero(text_bytes == QUOTE)
    opening_offsets = offsets[::2]
    if np.isin(text_bytes[opening_offsets[opening_offsets > 0] - 1], [QUOTE, *separators]).all():
        return offsets
    cell_offsets = []
    for cell in re.finditer(rb'"(?<![^%s]")(?:[^"]++|"")*+("?)' % separators, text):
        cell_offsets.append(cell.start())
        if cell[1]:
            cell_offsets.append(cell.start(1))
    return np.array(cell_offsets, np.intp)


def find_misquoted_cell(text: bytes, delimiter: str) -> str | None:
    """Return the first cell with text after its closing quote. CSV parsers read "5"5 as 55."""
    if b'"' not in text:
        return None
    text_bytes = np.frombuffer(text, np.uint8)
    separators = f"{delimiter}\r\n".encode()
    closing_offsets = np.flatnonzero(text_bytes == QUOTE)[1::2]
    # The pattern below is exact, but too slow for a clean file with every cell in quotes.
    if np.isin(text_bytes.take(closing_offsets + 1, mode="clip"), [QUOTE, *separators]).all():
        return None
    pattern = rb'"(?<![^%s]")(?:[^"]++|"")*+"([^%s]*)' % (separators, separators)
    for match in re.finditer(pattern, text):
        if match[1][:1].strip():
            return match[0].decode(errors="replace")
    return None
