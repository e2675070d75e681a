"""Calendar dates in the labels table: parsing them, and detecting them among durations."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date, datetime

import numpy as np

from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.text import quote_yaml_scalar

EXCEL_EPOCH = date(1899, 12, 30).toordinal()
UNIX_EPOCH = date(1970, 1, 1).toordinal()
UNIX_DIGIT_COUNTS = (9, 10)  # of seconds, from 1973
SECONDS_PER_DAY = 86_400
# Day numbers of recent dates, from the epochs of R, SAS, Stata and Excel.
MIN_DAY_NUMBER = 7_000
MAX_DAY_NUMBER = 80_000
MIN_YEAR = 1901
MAX_YEAR = 2300
# Some exports write their epoch for a missing date.
EPOCHS = frozenset(date(year, 1, 1).toordinal() for year in (1904, 1960, 1970))
MIN_EPOCH_DISTANCE_DAYS = 3650
MIN_CONVERTED_COUNT = 5

TIME_OF_DAY = re.compile(r"[T :]\d{1,2}:\d\d(:\d\d(\.\d+)?)? ?([AP]M|Z|UTC|[+-]\d\d:?\d\d)?$", re.I)
PLAIN_NUMBER = re.compile(r"(\d{1,12})([.,]\d+)?")
YEAR_MONTH = re.compile(r"(19|20)\d\d[-/]\d\d?|\d\d?[-/](19|20)\d\d")
COMPACT_YEAR_LAST = re.compile(r"(\d\d?)(\d\d)((?:19|20)\d\d)")  # MMDDYYYY or DDMMYYYY
LOCAL_DATE = re.compile(r"\d\d?[-/.]\d\d?[-/.]")
MISSING_DATE_CODE = re.compile(r"-?[09]+(\.0)?|[-0/.]+|[-9/.]+|-1")
UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    *("%d %b %y", "%d %B %y", "%b %d %y"),
)
FORMATS_BY_ORDER = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}


def parse_date(cell: str, order: str) -> int | None:
    """Return the ordinal of `cell`, or None. `order` is a key of `FORMATS_BY_ORDER`."""
    text = TIME_OF_DAY.sub("", cell.strip())
    if number := PLAIN_NUMBER.fullmatch(text):
        digits = number[1]
        if MIN_DAY_NUMBER <= int(digits) <= MAX_DAY_NUMBER:
            return EXCEL_EPOCH + int(digits)
        if len(digits) in UNIX_DIGIT_COUNTS:
            return UNIX_EPOCH + round(int(digits) / SECONDS_PER_DAY)
        if compact := COMPACT_YEAR_LAST.fullmatch(digits):
            text = " ".join(compact.groups())
        elif len(digits) == len("YYYYMMDD"):
            text = f"{digits[:4]} {digits[4:6]} {digits[6:]}"
        else:
            return None
    fields = " ".join(re.findall(r"\d+|[^\W\d_]+", text))
    for date_format in (*UNAMBIGUOUS_FORMATS, *FORMATS_BY_ORDER[order]):
        with suppress(ValueError):
            return datetime.strptime(fields, date_format).toordinal()
    return None


def is_date(cell: str) -> bool:
    """Return whether `cell` is a date in any field order."""
    return any(parse_date(cell, order) for order in FORMATS_BY_ORDER)


def parse_dates(cells: Collection[str], source: str) -> dict[str, int]:
    """Return the ordinal of each non-empty cell, in the one field order that fits all of them."""
    texts = sorted(set(cells) - {""})
    _check_day_numbers(texts, source)
    ordinals_by_order = {
        order: {text: ordinal for text in texts if (ordinal := parse_date(text, order))}
        for order in FORMATS_BY_ORDER
    }
    # With a two-digit year, both fit most columns; but year first is not written with slashes.
    if any(re.match(r"\d\d/", text) for text in texts):
        del ordinals_by_order["year first"]
    ordinals = max(ordinals_by_order.values(), key=len)
    unparsed = [
        text for text in texts if text not in ordinals and not MISSING_DATE_CODE.fullmatch(text)
    ]
    if len(unparsed) > len(ordinals):
        raise MocatError(
            f"{source}: the format of dates such as '{unparsed[0]}' is not supported. Write them as"
            " YYYY-MM-DD, with a fixed day such as 15 if only the month is known."
        )
    _check_missing_date_codes(texts, ordinals, source)
    if invalid := [text for text in texts if text not in ordinals]:
        raise MocatError(
            f"{source}: {format_list(map(repr, invalid), 3)} is not a date in the format of the"
            " other cells. Write it as YYYY-MM-DD; or if it means a missing date, add"
            f" `missing: [{quote_yaml_scalar(invalid[0])}]` under `labels`."
        )
    orders = [order for order, parsed in ordinals_by_order.items() if len(parsed) == len(texts)]
    for order in orders:
        if ambiguous := [
            text for text in texts if ordinals_by_order[order][text] != ordinals[text]
        ]:
            raise MocatError(
                f"{source}: '{ambiguous[0]}' could be {' or '.join(orders)}, and no other date"
                " decides. Write the dates as YYYY-MM-DD."
            )
    _check_partial_conversion(ordinals, source)
    return ordinals


def _check_partial_conversion(ordinals: dict[str, int], source: str) -> None:
    """Raise if only the dates that a spreadsheet could read in the wrong order were converted."""
    converted_days = list[int]()
    text_days = list[int]()
    for text, ordinal in ordinals.items():
        days = text_days if LOCAL_DATE.match(text) else converted_days
        days.append(date.fromordinal(ordinal).day)
    min_text_day = min(text_days, default=0)
    if len(converted_days) >= MIN_CONVERTED_COUNT and max(converted_days) <= 12 < min_text_day:
        raise MocatError(
            f"{source}: the dates have two formats, and in one no day is above 12, so a spreadsheet"
            " has probably swapped their day and month. Export them again as YYYY-MM-DD."
        )


def _check_day_numbers(texts: Collection[str], source: str) -> None:
    """Raise if day numbers with an unknown epoch are mixed with calendar dates."""
    numbers = [int(match[1]) for text in texts if (match := PLAIN_NUMBER.fullmatch(text))]
    day_numbers = [number for number in numbers if MIN_DAY_NUMBER <= number <= MAX_DAY_NUMBER]
    is_excel = all(number > date(1975, 1, 1).toordinal() - EXCEL_EPOCH for number in day_numbers)
    if not is_excel and sum(map(is_date, texts)) > len(day_numbers):
        raise MocatError(
            f"{source}: {min(day_numbers)} is a day number with an unknown epoch, beside calendar"
            " dates. Write all the dates as YYYY-MM-DD."
        )


def _check_missing_date_codes(
    texts: Collection[str], ordinals: dict[str, int], source: str
) -> None:
    """Raise if a cell is a missing-value code, a distant epoch or an implausible year."""
    median = np.median(list(ordinals.values()) or [0])
    codes = [text for text in texts if MISSING_DATE_CODE.fullmatch(text)]
    for text, ordinal in ordinals.items():
        is_epoch = ordinal in EPOCHS and abs(ordinal - median) > MIN_EPOCH_DISTANCE_DAYS
        if is_epoch or not MIN_YEAR <= date.fromordinal(ordinal).year <= MAX_YEAR:
            codes.append(text)
    if codes:
        yaml_codes = ", ".join(map(quote_yaml_scalar, dict.fromkeys(codes)))
        raise MocatError(
            f"{source}: '{codes[0]}' looks like a code for a missing date. Under `labels`, add"
            f" `missing: [{yaml_codes}]`."
        )


def is_date_column(cells: Collection[str]) -> bool:
    """Return whether a column holds dates, in any common encoding, and not durations."""
    texts = [cell for cell in cells if cell and not MISSING_DATE_CODE.fullmatch(cell)]
    numbers = [int(match[1]) for text in texts if (match := PLAIN_NUMBER.fullmatch(text))]
    if 2 * len(numbers) <= len(texts):
        date_count = sum(bool(YEAR_MONTH.fullmatch(text)) or is_date(text) for text in texts)
        return 2 * date_count > len(texts)
    low, high = np.quantile(numbers, [0.1, 0.9])
    is_calendar_year = MIN_YEAR <= min(numbers) < max(numbers) <= 2100
    # Durations start near 0. Dates as numbers lie in a narrow band far from their epoch.
    is_far_from_zero = low >= MIN_DAY_NUMBER and (high < 3 * low or low > MAX_DAY_NUMBER)
    has_compact_date = low < MIN_DAY_NUMBER and any(
        number > MAX_DAY_NUMBER and is_date(str(number)) for number in numbers
    )
    return bool(is_calendar_year or is_far_from_zero or has_compact_date)
