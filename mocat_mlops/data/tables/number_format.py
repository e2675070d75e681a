"""Parse and format numbers and missing-value tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MISSING_TOKENS = (
    *("", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"),
    *("[Not Available]", "[Not Applicable]", "[Not Evaluated]", "[Unknown]", "[Discrepancy]"),
)
# These denote a missing value only in numeric columns: in text, each could be a class name.
NUMERIC_MISSING_TOKENS = ("None", "missing", "unknown", "n.a.", "#NV", ".", "-", "--", "?", "\\N")

_NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|[+-]?inf(?:inity)?"
NUMBER = re.compile(_NUMBER_PATTERN.replace(r"\.", "[.,]"), re.IGNORECASE)
# The mark in such a number could be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark and the missing-value tokens of a table."""

    custom_missing_tokens: tuple[
        str, ...
    ] = ()  # tokens from the manifest, in addition to the built-in ones
    decimal: str = "."
    allows_thousands_separator: bool = False  # whether the other mark may separate thousands

    @property
    def missing_tokens(self) -> tuple[str, ...]:
        """Every token that denotes a missing value in a numeric column."""
        return (*MISSING_TOKENS, *NUMERIC_MISSING_TOKENS, *self.custom_missing_tokens)

    @property
    def non_numeric_missing_tokens(self) -> list[str]:
        """The custom missing-value tokens that are matched as text, not by numeric value."""
        return [
            token
            for token in self.custom_missing_tokens
            if not math.isfinite(_parse_sentinel(token))
        ]

    def is_missing_text(self, cell: str) -> bool:
        return cell in MISSING_TOKENS or cell in self.custom_missing_tokens

    def format_number(self, number: object) -> str:
        """Return `number` as text with this decimal mark, so that it parses to the same value."""
        return format_cell(number).replace(".", self.decimal)

    def mask_sentinels(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `values` with NaN for numeric missing-value codes, such as -999 or -999.0."""
        for sentinel in map(_parse_sentinel, self.custom_missing_tokens):
            if not math.isnan(sentinel):
                values = np.where(values == np.float32(sentinel), np.float32(np.nan), values)
        return values

    def parse_columns(
        self, columns: Sequence[pa.Array]
    ) -> tuple[NDArray[np.float32], NDArray[np.object_] | None]:
        """Parse text `columns`, and return the values and the invalid text, each [rows, columns].

        The invalid text is None if every cell is a number or missing. This is slower than a typed
        read, but it accepts surrounding spaces, any letter case, and TRUE and FALSE.
        """
        from pyarrow import compute  # Slow to import, and a clean file never needs it.

        original_text = compute.utf8_trim_whitespace(pa.concat_arrays(columns))
        if (plain_values := self._parse_plain_cells(original_text)) is not None:
            return plain_values.reshape(len(columns), -1).T, None
        text = compute.replace_substring(compute.utf8_lower(original_text), "−", "-")
        missing_pattern = "|".join(re.escape(token.lower()) for token in self.missing_tokens)
        is_missing = compute.or_kleene(
            text.is_null(), compute.match_substring_regex(text, f"^(?:{missing_pattern})$")
        )
        if self.allows_thousands_separator:
            separator = "." if self.decimal == "," else ","
            pattern = rf"^[+-]?\d{{1,3}}(?:[{separator}]\d{{3}})+(?:[{self.decimal}]\d*)?$"
            is_grouped = compute.match_substring_regex(text, pattern)
            text = compute.if_else(is_grouped, compute.replace_substring(text, separator, ""), text)
        if self.decimal == ",":
            text = compute.replace_substring(text, ".", "?")  # A point makes the cell invalid.
            text = compute.replace_substring(text, ",", ".")
        for token, number in (("true", "1"), ("false", "0")):
            text = compute.replace_substring_regex(text, f"^{token}$", number)
        is_number = compute.match_substring_regex(text, f"^(?:{_NUMBER_PATTERN})$")
        is_number = compute.and_not_kleene(is_number, is_missing)
        is_invalid = compute.invert(compute.or_(is_number, is_missing))
        values = np.full(len(text), np.nan, np.float32)
        numbers = np.from_dlpack(text.filter(is_number).cast(pa.float64()))
        values[_to_numpy_mask(is_number)] = to_float32(numbers)
        if not is_invalid.true_count:
            return values.reshape(len(columns), -1).T, None
        invalid_text = np.full(len(text), "", object)
        invalid_text[_to_numpy_mask(is_invalid)] = original_text.filter(is_invalid).to_pylist()
        return values.reshape(len(columns), -1).T, invalid_text.reshape(len(columns), -1).T

    def _parse_plain_cells(self, text: pa.Array) -> NDArray[np.float32] | None:
        """Return the values of `text` by one cast, or None if a cell needs the general rules."""
        from pyarrow import compute

        if self.decimal != "." or self.allows_thousands_separator or text.null_count:
            return None
        is_number = compute.invert(compute.is_in(text, build_string_array(self.missing_tokens)))
        number_text = text.filter(is_number)
        # The cast accepts spellings such as -nan, and is slow for each cell that it rejects.
        if compute.ascii_is_decimal(compute.utf8_slice_codeunits(number_text, -1)).false_count:
            return None
        try:
            numbers = np.from_dlpack(number_text.cast(pa.float64()))
        except pa.ArrowInvalid:
            return None
        values = np.full(len(text), np.nan, np.float32)
        values[_to_numpy_mask(is_number)] = to_float32(numbers)
        return values


def build_string_array(cells: Sequence[str]) -> pa.Array:
    """Return `cells` as an Arrow array, without `pa.array`, which would import pandas."""
    encoded_cells = list(map(str.encode, cells))
    offsets = np.fromiter(accumulate(map(len, encoded_cells), initial=0), np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_cells))]
    return pa.Array.from_buffers(pa.string(), len(cells), buffers)


def _parse_sentinel(token: str) -> float:
    """Return the numeric value of a missing-value token, or NaN if it has no unambiguous one."""
    if not NUMBER.fullmatch(token) or ("," in token and AMBIGUOUS_NUMBER.fullmatch(token)):
        return math.nan
    return float(token.replace(",", "."))


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Cast `values` to float32. Text is parsed as float64 first, so every format rounds alike."""
    with np.errstate(over="ignore"):  # Overflow gives infinity, which is reported later.
        return values.astype(np.float32, copy=False)


def _to_numpy_mask(mask: pa.Array) -> NDArray[np.bool_]:
    """Convert a boolean array without `to_numpy`, which would import pandas."""
    return np.from_dlpack(mask.cast(pa.uint8())).astype(bool)


def format_cell(cell: object) -> str:
    """Return a typed cell as stripped text: "" for None and NaN, and "7" for 7.0."""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(int(cell) if float(cell).is_integer() else cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").strip()
    return "" if cell is None else str(cell).strip()
