"""Detecting outcome values that are codes for a missing value."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.manifest.models import LabelSpec
from mocat_mlops.errors import MocatError, format_count, format_list
from mocat_mlops.text import NUMERIC_CODE, make_level_key

log = logging.getLogger(__name__)

LONG_CODE = re.compile(r"-?9{3,}(\.9+)?")
MIN_REFERENCE_COUNT = 8  # of other values, to judge a short code such as 99 against
MIN_SPIKE_COUNT = 4
MIN_SPIKE_RATIO = 3
MAX_CODE_COUNT = 3  # at one end of a column's range
MIN_DISTINCT_COUNT = 10  # of other values, to judge a spike that is not spelled like a code
MIN_GAP_STEPS = 2  # A code is further from the other values than this many of their steps.
# GX, pTX, Stage X: the staging systems' code for "cannot be assessed".
UNASSESSED_CLASS = re.compile(r"((?:[cpy]{0,2}[gtnmr]|grade|stage) ?)x")
PLINK_SUFFIXES = (".psam", ".fam", ".pheno", ".phe")
PLINK_ID_COLUMNS = frozenset({"IID", "#IID", "FID", "#FID"})
# "Cannot be assessed" in staging and in RECIST; but TX is also treatment, and NE neuroendocrine.
AMBIGUOUS_CLASS = re.compile(rf"{UNASSESSED_CLASS.pattern}|ne")
PLINK_MISSING_CODES = frozenset({"0", "-9"})


def find_numeric_codes(cells: Iterable[str]) -> list[str]:
    """Return the values such as -999 that lie far outside the others, or repeat unlike them."""
    counts = Counter(float(cell) for cell in cells if cell)
    text_by_value = {value: f"{value:.7g}" for value in counts}
    # float32 rounds a run of more than seven nines up to a power of ten.
    text_by_value |= {
        value: str(int(value) - int(np.sign(value)))
        for value in counts
        if abs(value) in (1e8, 1e9, 1e10)
    }
    candidates = [value for value in counts if NUMERIC_CODE.fullmatch(text_by_value[value])]
    reference = {value: count for value, count in counts.items() if value not in candidates}
    if len(reference) < 2:
        return []
    codes = [
        value for value in candidates if _is_code(text_by_value[value], counts[value], reference)
    ]
    for _ in range(2):  # A code at one end widens the range, which can hide one at the other.
        codes += _find_outlying_spikes(
            {value: count for value, count in counts.items() if value not in codes}
        )
    return [text_by_value[value] for value in sorted(codes)]


def _find_outlying_spikes(counts: Mapping[float, int]) -> list[float]:
    """Return the frequent extreme values that are over half the others' range away from them."""
    spikes: list[float] = []
    for values in (sorted(counts), sorted(counts, reverse=True)):
        for code_count in range(1, min(MAX_CODE_COUNT, len(values) - MIN_DISTINCT_COUNT) + 1):
            extremes = values[:code_count]
            others = values[code_count:]
            if abs(extremes[-1] - others[0]) <= abs(others[0] - others[-1]) / 2:
                continue
            other_counts = [counts[value] for value in others]
            min_count = max(MIN_SPIKE_COUNT, MIN_SPIKE_RATIO * float(np.median(other_counts)))
            is_zero_inflated = extremes == [0] and counts[0] > sum(other_counts)
            if not is_zero_inflated and all(counts[value] >= min_count for value in extremes):
                spikes += extremes
                break
    return spikes


def _is_code(text: str, count: int, reference: Mapping[float, int]) -> bool:
    """Return whether `text`, which occurs `count` times, is a code and not a real value.

    `reference` has the count of each value that is not spelled like a code.
    """
    value = float(text)
    values = np.sort(list(reference))
    gap = max(values[0] - value, value - values[-1])
    value_range = values[-1] - values[0]
    if LONG_CODE.fullmatch(text):
        reference_count = np.quantile(list(reference.values()), 0.9)
        is_spike = count >= max(MIN_SPIKE_COUNT, MIN_SPIKE_RATIO * reference_count)
        return bool(is_spike or gap > value_range / 2 or (count > 1 and gap > 0))
    if sum(reference.values()) < MIN_REFERENCE_COUNT:
        return False
    if gap <= MIN_GAP_STEPS * np.median(np.diff(values)):
        return False
    if count == 1:
        return bool(gap > 2 * value_range)
    is_only_negative = value < 0 <= values[0] and gap > 3 * np.median(np.diff(values))
    return bool(is_only_negative or gap > value_range / 2)


def check_numeric_codes(
    cells: Collection[str], column: str, source: object, accepted: Collection[str]
) -> None:
    """Raise if the numeric outcome `column` has a missing-value code that is not declared."""
    finding_name = f"missing_code:{column}"
    if finding_name in accepted or not (codes := find_numeric_codes(cells)):
        return
    values = {np.float32(code) for code in codes}
    sample_count = sum(np.float32(cell) in values for cell in cells if cell)
    raise MocatError(
        f"{source}: '{column}' has {format_list(codes)} for {format_count(sample_count, 'sample')},"
        " which looks like a code for a missing value. Under `labels`, add `missing:"
        f" [{', '.join(codes)}]`; in Python, replace it by NaN. It could instead be a real value."
        f" {format_accept_hint(finding_name)}"
    )


def find_missing_classes(labels: Iterable[str], spec: LabelSpec) -> set[str]:
    """Return the labels that a standard defines as missing: PLINK's 0 and -9, or the grade GX."""
    key_by_label = {label: make_level_key(label) for label in set(labels) if label}
    keys = set(key_by_label.values())
    is_plink = isinstance(spec.file, Path) and spec.file.suffix.lower() in PLINK_SUFFIXES
    is_plink = is_plink or not PLINK_ID_COLUMNS.isdisjoint(spec.id_columns)
    is_plink = is_plink or bool(re.fullmatch(r"PHENO\d+", spec.column))
    if is_plink and keys - PLINK_MISSING_CODES == {"1", "2"}:
        return {label for label, key in key_by_label.items() if key in PLINK_MISSING_CODES}
    return {
        label
        for label, key in key_by_label.items()
        if (match := UNASSESSED_CLASS.fullmatch(key))
        and any(re.match(rf"{match[1]}(\d|[iv]+[abc]?$)", other) for other in keys)
    }


def find_ambiguous_classes(labels: Iterable[str]) -> set[str]:
    """Return the labels such as 9 or X that, beside the others, could mean a missing class."""
    key_by_label = {label: make_level_key(label) for label in set(labels)}
    keys = set(key_by_label.values())
    if len(keys) < 3:
        return set()
    numbers = {key: float(key) for key in keys if re.fullmatch(r"-?\d+(\.\d+)?", key)}
    ambiguous = set(filter(AMBIGUOUS_CLASS.fullmatch, keys))
    if keys - set(numbers) == {"x"}:
        ambiguous.add("x")
    codes = set(filter(NUMERIC_CODE.fullmatch, numbers))
    reference = np.sort([value for key, value in numbers.items() if key not in codes])
    step = np.diff(reference).max(initial=1)
    for code in codes:
        gap = abs(reference - numbers[code]).min(initial=np.inf)
        if gap > MIN_GAP_STEPS * step:
            ambiguous.add(code)
    return {label for label, key in key_by_label.items() if key in ambiguous}


def clear_missing_classes(labels: Mapping[str, str], spec: LabelSpec) -> Mapping[str, str]:
    """Return `labels`, by sample, with empty text for each of `find_missing_classes`."""
    codes = find_missing_classes(labels.values(), spec)
    if codes:
        log.info(
            "%s: in '%s', %s means that the class is missing (%s). To keep it, list the `classes`.",
            spec.file,
            spec.column,
            format_list(sorted(codes)),
            format_count(sum(label in codes for label in labels.values()), "sample"),
        )
    return {sample: "" if label in codes else label for sample, label in labels.items()}
