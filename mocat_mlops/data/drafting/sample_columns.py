"""Finding a table's sample columns, from the labels' ids and the name patterns that repeat."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.drafting.file_survey import InspectedFile, ViewDraft
from mocat_mlops.data.drafting.id_matching import infer_id_length
from mocat_mlops.data.drafting.per_sample import count_id_patterns
from mocat_mlops.data.files.glob_patterns import (
    SAMPLE_PLACEHOLDER,
    convert_to_regex,
    extract_sample_id,
    generalize_directory,
)
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.tables import orientation
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.errors import MocatError, format_list

# Columns that describe the quality of each sample's measurement, and are not the measurement.
QUALITY_NAME = re.compile(
    r"(?<![a-z])([pq] ?val(ues?)?|detection|evidences?|peptides|precursors|sequences|cscore"
    r"|std ?(err|dev)|stdev|errors?|n?beads|n?arrays|flags?|call|identif[a-z]*)(?![a-z])"
)
# These can be the measurement, unless another column has a `MEASUREMENT_NAME`.
AMBIGUOUS_NAME = re.compile(r"\b(coverage|score|std|length)\b")
MEASUREMENT_NAME = re.compile(r"\b(quantity|intensity|abundance|beta|signal|expression)\b")
MAX_PROBED_COLUMNS = 20
MIN_MATCHED_SAMPLES = 10
# The extensions of a file name, and what STAR puts before them.
FILE_SUFFIX = re.compile(r"([._]?Aligned)?(\.[A-Za-z]+\d?)+$")


def draft_sample_columns(
    view: ViewDraft, file: InspectedFile, samples: Sequence[str], encoding: str | None
) -> None:
    """Set `sample_columns` or `annotation_columns` of a wide table, where it needs them."""
    label_ids = NameIndex(samples)
    if file.vendor and (file_pattern := find_file_pattern(file.columns)):
        view.keys["sample_columns"] = file_pattern
        view.candidate_ids = set(
            filter(None, (extract_sample_id(name, file_pattern) for name in file.columns))
        )
    pattern = view.keys.get("sample_columns")
    if any(name in label_ids for name in file.columns):
        view.keys.pop("sample_columns", None)  # The labels name the samples as the header does.
        view.candidate_ids = file.candidate_ids
        if companions := find_companion_columns(file.columns, samples):
            view.keys |= {"orientation": "samples_in_columns", "annotation_columns": companions}
            regex = re.compile("|".join(map(convert_to_regex, companions)))
            view.candidate_ids = {name for name in file.candidate_ids if not regex.fullmatch(name)}
        return
    if not file.candidate_ids.isdisjoint(samples):  # The samples are its rows.
        return
    columns = [name for name in file.columns if not pattern or extract_sample_id(name, pattern)]
    if pattern and any(extract_sample_id(name, pattern) in label_ids for name in columns):
        return
    if any(map(tcga_barcodes.is_barcode, columns)) and infer_id_length(samples, file.candidate_ids):
        return  # `id_length` and `sample_type` match these.
    patterns = _select_measurements(find_sample_patterns(columns, samples), file, encoding)
    if len(patterns) > 1:
        view.keys["sample_columns"] = patterns[0]
        view.exclusion_reason = (
            f"choose its `sample_columns` from {format_list(map(repr, patterns))}."
        )
    elif patterns and not _is_id_length_enough(patterns[0], file, view, samples):
        view.keys["sample_columns"] = patterns[0]
        view.candidate_ids = set(
            filter(None, (extract_sample_id(name, patterns[0]) for name in columns))
        )


def _is_id_length_enough(
    pattern: str, file: InspectedFile, view: ViewDraft, samples: Sequence[str]
) -> bool:
    """Return whether the columns are the ids with a suffix, with one such column per sample."""
    if "sample_columns" in view.keys or not pattern.startswith(SAMPLE_PLACEHOLDER):
        return False
    if not (length := infer_id_length(samples, file.candidate_ids)):
        return False
    suffix = pattern.removeprefix(SAMPLE_PLACEHOLDER)
    label_ids = set(samples)
    column_count = sum(name[:length] in label_ids for name in file.columns)
    is_only_pattern = column_count == sum(
        bool(extract_sample_id(name, pattern)) for name in file.columns
    )
    return is_only_pattern or not re.search("[A-Za-z]{4}", suffix)


def find_sample_patterns(columns: Sequence[str], samples: Sequence[str]) -> list[str]:
    """Return the patterns that give one column each to many of `samples`."""
    label_ids = set(samples)
    literal_counts = count_id_patterns(columns, samples)
    if not literal_counts:
        return []
    sample_count = len(set(_find_ids(columns, samples)))
    # A table may have few of the labels' samples, but then all its id-bearing columns agree.
    min_count = max(min(len(samples) / 2, max(sample_count, MIN_MATCHED_SAMPLES)), 2)
    for counts in _iter_generalised_patterns(literal_counts):
        patterns = []
        for pattern in (pattern for pattern, count in counts.items() if count >= min_count):
            ids = [
                name
                for column in columns
                if (name := extract_sample_id(column, pattern)) in label_ids
            ]
            if len(ids) == len(set(ids)) >= min_count:
                patterns.append(pattern)
        # A pattern that misses some of the ids is rejected in favour of a more general one.
        if patterns and max(counts[pattern] for pattern in patterns) >= sample_count:
            return patterns
    return [pattern for pattern, count in literal_counts.items() if count >= min_count]


def _find_ids(columns: Sequence[str], samples: Sequence[str]) -> Iterator[str]:
    alternatives = "|".join(map(re.escape, sorted(samples, key=len, reverse=True)))
    regex = re.compile(f"(?<![0-9])({alternatives})(?![0-9])")
    return (match[1] for match in map(regex.search, columns) if match)


def _iter_generalised_patterns(literal_counts: Counter[str]) -> Iterator[Counter[str]]:
    """Yield the count of columns by pattern: without directories, numbers, then all that varies."""
    counts = Counter[str]()
    for pattern, count in literal_counts.items():
        counts[generalize_directory(pattern)] += count
    # Two directories can hold two measurements of each sample, so the literal patterns come next.
    yield counts
    yield literal_counts
    numberless_counts = Counter[str]()
    for pattern, count in counts.items():
        numberless_counts[re.sub(r"\*?\d+\*?", "*", pattern)] += count
    yield numberless_counts
    prefixes, _, suffixes = zip(
        *(pattern.partition(SAMPLE_PLACEHOLDER) for pattern in counts), strict=True
    )
    pattern = _merge_affixes(prefixes) + SAMPLE_PLACEHOLDER + _merge_affixes(suffixes)
    if re.search(r"[^\W_]", pattern.replace(SAMPLE_PLACEHOLDER, "")):
        yield Counter({pattern: counts.total()})


def _merge_affixes(affixes: Sequence[str]) -> str:
    """Return the start and the end that all `affixes` share, with * for the rest."""
    if len(set(affixes)) == 1:
        return affixes[0]
    start = os.path.commonprefix(affixes)  # noqa: RUF071
    reversed_remainders = [affix[len(start) :][::-1] for affix in affixes]
    end = os.path.commonprefix(reversed_remainders)[::-1]  # noqa: RUF071
    return f"{start}*{end}"


def _select_measurements(
    patterns: list[str], file: InspectedFile, encoding: str | None
) -> list[str]:
    """Drop the patterns of quality columns: by name, or as text or constant in the first rows."""
    if len(patterns) < 2:
        return patterns
    words = {pattern: _split_words(pattern) for pattern in patterns}
    patterns = [name for name in patterns if not QUALITY_NAME.search(words[name])] or patterns
    unambiguous = [name for name in patterns if not AMBIGUOUS_NAME.search(words[name])]
    if any(MEASUREMENT_NAME.search(words[name]) for name in unambiguous):
        patterns = unambiguous
    with suppress(MocatError):
        grid = open_grid(file.path, Layout(encoding=encoding))
        measurements = []
        for pattern in patterns:
            indices = [
                index for index, name in enumerate(grid.columns) if extract_sample_id(name, pattern)
            ]
            cells = [
                cell for index in indices[:MAX_PROBED_COLUMNS] for cell in grid.get_preview(index)
            ]
            if len(set(cells)) > 1 and not orientation.is_text(cells):
                measurements.append(pattern)
        return measurements or patterns
    return patterns


def _split_words(name: str) -> str:
    """Return `name` in lower case, with a space at each separator and camel-case boundary."""
    return re.sub(r"[^A-Za-z]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def find_companion_columns(columns: Sequence[str], samples: Sequence[str]) -> tuple[str, ...]:
    """Return patterns for the columns that accompany each sample's, such as its p-values."""
    label_ids = NameIndex(samples)
    sample_count = sum(name in label_ids for name in columns)
    other_columns = [name for name in columns[1:] if name and name not in label_ids]
    # R and pandas number the repeats of a name.
    counts = Counter(re.sub(r"(\.|\.\.\.)\d+$", "", name) for name in other_columns)
    min_count = max(sample_count, 3)
    patterns = [
        f"{name}*"
        for name, count in counts.items()
        if count >= min_count and (other_columns.count(name) > 1 or _is_quality_name(name))
    ]
    sample_columns = [name for name in columns if name in label_ids]
    patterns += [
        pattern.replace(SAMPLE_PLACEHOLDER, "*")
        for pattern, count in count_id_patterns(other_columns, samples).items()
        if count >= min_count
        and not any(extract_sample_id(name, pattern) for name in sample_columns)
    ]
    return tuple(patterns)


def _is_quality_name(name: str) -> bool:
    words = _split_words(name)
    return bool(QUALITY_NAME.search(words) or AMBIGUOUS_NAME.search(words))


def find_file_pattern(columns: Sequence[str]) -> str | None:
    """Return the pattern of the `columns` that are paths of raw data files, if there are any."""
    paths = list(filter(orientation.RAW_FILE.search, columns))
    suffixes = {match[0] for match in map(FILE_SUFFIX.search, paths) if match}
    if len(suffixes) != 1:
        return None
    has_directory = any("/" in path or "\\" in path for path in paths)
    return ("*/" if has_directory else "") + SAMPLE_PLACEHOLDER + suffixes.pop()
