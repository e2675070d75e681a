"""Detection of the kind of outcome in a labels column, from its name and its cells."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from mocat_mlops.data.labels.patient_groups import normalize_column_name
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.text import make_level_key

MAX_NUMERIC_CLASS_COUNT = 10
MAX_STATUS_COUNT = 4  # distinct values of a status, with competing events and unknown
EVENT_CODES = {"1": "1", "true": "1", "0": "0", "false": "0"}
# These match a column's name as lower-case words.
_ENDPOINT = (
    r"os|pfs|dfs|dss|rfs|dmfs|efs|pfi|dfi|css|lrfs|ttp|vital|death|died|dead|deceased|mortality"
    r"|surv|survival|overall|relapsed?|recurrence|progression"
)
_STATUS = r"status|event|events|indicator|ind|cnsr|cens|censor|censored|censoring|delta|fustat"
STATUS_NAME = re.compile(rf"((.* )?({_ENDPOINT})( free)?( survival)? ?)?(event )?({_STATUS})?")
CENSORING_NAME = re.compile(
    r"cnsr|cens(or\w*|ure\w*)?(?![a-z])|alive|living|surviv(ed|or|ing)"
    rf"|(?<![a-z])(no[nt]?|without)[\W_]?(event|progress|recur|relaps|({_ENDPOINT})(?![a-z]))"
    r"|(event|disease|relapse|recurrence|progression)[\W_]?free([\W_]?(flag|yn))?$",
    re.IGNORECASE,
)
CDISC_CENSORING_NAME = re.compile(r"cnsr", re.IGNORECASE)  # 0 is the event
STATUS_SUFFIX = re.compile(r"(.+?)[\W_]?(status|event|cnsr)", re.IGNORECASE)
TIME_SUFFIX = r"[\W_]?(time|days|weeks|months|years)"
TIME_NAME = re.compile(
    r"\b(\w*time|t|tte|fu|follow ?up|duration|surv|survival|(day|week|month|year|yr)s?"
    r"|(day|month|year)sto\w+|last (visit|contact|seen))\b"
)
NOT_FOLLOW_UP = re.compile(
    r"\b(age|\w*(birth|diagnosis|collection)|born|smok\w*|pack|point|(?<!last )visit|date|of)\b"
)
EVENT_VALUE = re.compile(
    r"(\d:)?(dead|deceased|died|death|event|relapsed?|recurred.*|progress(ed|ion))"
)
CENSORED_VALUE = re.compile(r"(\d:)?(alive|living|censored|no event|(disease|relapse) ?free)")


def is_numeric_outcome(cells: Iterable[str]) -> bool:
    """Return whether `cells` are measurements, and not classes numbered from 0 or 1."""
    counts = Counter(map(make_level_key, filter(None, cells)))
    if len(counts) <= MAX_NUMERIC_CLASS_COUNT:
        return False
    number_count = sum(map(bool, map(NUMBER.fullmatch, counts)))
    if number_count < 0.8 * len(counts):
        return False
    is_consecutive = any(
        set(counts) == set(map(str, range(start, start + len(counts)))) for start in (0, 1)
    )
    return not (is_consecutive and min(counts.values()) > 1)


def infer_event_values(cells: Iterable[str]) -> list[str] | None:
    """Return the values of a status column that mean the event.

    The result is empty if the column is coded 1/0 or true/false, and None if it is ambiguous.
    """
    statuses = sorted(set(filter(None, cells)))
    if all(make_level_key(status) in EVENT_CODES for status in statuses):
        return []
    if {status[:2] for status in statuses} == {"0:", "1:"}:  # cBioPortal's prefixes
        return [status for status in statuses if status.startswith("1:")]
    events = [status for status in statuses if EVENT_VALUE.fullmatch(make_level_key(status))]
    other_keys = (make_level_key(status) for status in statuses if status not in events)
    return events if events and all(CENSORED_VALUE.fullmatch(key) for key in other_keys) else None


def find_paired_time(status_name: str, names: Iterable[str]) -> str | None:
    """Return the name such as X_MONTHS that has the stem of `status_name`, such as X_STATUS."""
    if not (match := STATUS_SUFFIX.fullmatch(status_name)):
        return None
    pattern = re.compile(re.escape(match[1]) + TIME_SUFFIX, re.IGNORECASE)
    return next(filter(pattern.fullmatch, names), None)


def list_stem_times(status_name: str, names: Iterable[str]) -> list[str]:
    """Return the time columns with the stem of `status_name`, such as bcr_months for bcr."""
    match = STATUS_SUFFIX.fullmatch(status_name)
    pattern = re.compile(re.escape(match[1] if match else status_name) + TIME_SUFFIX, re.IGNORECASE)
    return [
        name
        for name in names
        if pattern.fullmatch(name) and not NOT_FOLLOW_UP.search(normalize_column_name(name))
    ]


def find_stem_time(status_name: str, columns: Mapping[str, Mapping[str, str]]) -> str | None:
    """Return the column of `list_stem_times` with a positive time for most samples of each status.

    The duration of a condition, such as diabetes_years, is 0 or empty for those without it.
    """
    statuses = columns[status_name]
    sizes = Counter(filter(None, statuses.values()))
    has_suffix = STATUS_SUFFIX.fullmatch(status_name)
    if not (is_status(sizes) or (has_suffix and 2 <= len(sizes) <= MAX_STATUS_COUNT)):
        return None
    for name in list_stem_times(status_name, columns):
        timed_counts = Counter(
            statuses.get(sample)
            for sample, cell in columns[name].items()
            if NUMBER.fullmatch(cell) and float(cell.replace(",", ".")) > 0
        )
        if sum(2 * timed_counts[status] > size for status, size in sizes.items()) >= 2:
            return name
    return None


def find_time_for_status(column: str, columns: Iterable[str]) -> str | None:
    """Return the name in `columns` that best fits as the follow-up time of the status `column`.

    Return None if `column` is not named like a status, or no other name is like a time.
    """
    columns = list(columns)
    if paired_name := find_paired_time(column, columns):
        return paired_name
    column_words = normalize_column_name(column)
    if not column_words or not STATUS_NAME.fullmatch(column_words):
        return None
    endpoint_words = set(re.findall(rf"\b(?:{_ENDPOINT})\b", column_words))
    time_names = [
        name
        for name in columns
        if name != column
        and TIME_NAME.search(normalize_column_name(name))
        and not NOT_FOLLOW_UP.search(normalize_column_name(name))
        and not re.search(rf"(?<!to )\b({_STATUS})\b", normalize_column_name(name))
    ]
    return max(
        time_names,
        key=lambda name: len(endpoint_words & set(normalize_column_name(name).split())),
        default=None,
    )


def is_status(cells: Iterable[str]) -> bool:
    """Return whether `cells` could be a binary event status."""
    keys = set(map(make_level_key, filter(None, cells)))
    if {key[:2] for key in keys} == {"0:", "1:"}:
        return True
    return len(keys) == 2 and (
        infer_event_values(keys) is not None or keys in ({"1", "2"}, {"yes", "no"})
    )
