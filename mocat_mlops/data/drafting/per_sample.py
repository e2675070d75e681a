"""Finding sets of files that have one file per sample, and the pattern of their paths."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.drafting.file_survey import MAX_NARROW_COLUMNS, InspectedFile, ViewDraft
from mocat_mlops.data.drafting.views import UNSEQUENCED_HINT, VALUE_NAME
from mocat_mlops.data.files.glob_patterns import SAMPLE_PLACEHOLDER, find_matching_files
from mocat_mlops.data.tables import orientation
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.errors import format_list

STRANDED_NOTE = "for a stranded library, choose another column"


def draft_per_sample_views(
    directory: Path, files: Iterable[InspectedFile], samples: Sequence[str]
) -> tuple[list[ViewDraft], set[Path]]:
    """Return a view for each set of per-sample `files`, and the paths that those views use.

    `samples` are the labels' ids, and may be empty.
    """
    label_ids = set(samples)
    files_by_signature = defaultdict[tuple[object, ...], list[InspectedFile]](list)
    for file in files:
        if _is_single_sample_candidate(file, label_ids):
            columns = file.columns[:-1] if file.has_header else ()
            file_format = file.vendor.title if file.vendor else (len(file.columns), *columns)
            signature = (file_format, len(file.path.parts), _get_extensions(file.path.name))
            files_by_signature[signature].append(file)
    file_sets = []
    for similar_files in files_by_signature.values():
        file_sets += _split_by_directory(similar_files)
    views = []
    used_paths = set()
    for file_set in file_sets:
        paths = [file.path for file in file_set]
        vendor = file_set[0].vendor
        patterns = [_infer_common_pattern(paths), infer_id_pattern(directory, paths, samples)]
        pattern = max(
            filter(None, patterns), key=lambda pattern: len(label_ids & _find_pattern_ids(pattern))
        )
        file_ids = _find_pattern_ids(pattern)
        is_maf = "presence" in file_set[0].view_keys
        # Two tables with the same header may be two views, unless the files are named by ids.
        is_named_by_id = len(label_ids & file_ids) > 1 or len(file_set) > (8 if samples else 2)
        if not (is_named_by_id or (vendor and not is_maf)):
            continue
        root = Path(*takewhile(lambda part: SAMPLE_PLACEHOLDER not in part, pattern.parts))
        default_name = vendor.view_name if vendor else "counts"
        view = ViewDraft(root.name if root != directory else default_name, {}, file_ids)
        view.keys = {"file": pattern, **_draft_column_keys(file_set[0], view)}
        if is_maf:
            view.keys["file"] = Path(str(pattern).replace(SAMPLE_PLACEHOLDER, "*"))
            view.hints = [UNSEQUENCED_HINT]
            view.candidate_ids = set().union(*(file.candidate_ids for file in file_set))
        views.append(view)
        used_paths |= set(paths)
    return views, used_paths


def _is_single_sample_candidate(file: InspectedFile, samples: set[str]) -> bool:
    """Return whether `file` could hold the data of one sample."""
    if file.vendor:
        is_counts = "Geneid" in file.view_keys.values() and len(file.columns) == 7
        is_long = "value_column" in file.view_keys and "sample_column" not in file.view_keys
        return is_counts or is_long or "presence" in file.view_keys
    if (
        not 1 < len(file.columns) <= MAX_NARROW_COLUMNS
        or file.label_keys is not None
        or file.view_keys
    ):
        return False
    has_ids = any(map(ID_NAME.fullmatch, file.columns)) or file.candidate_ids & samples - {
        file.name
    }
    return not has_ids


def _get_extensions(name: str) -> str:
    """Return the trailing suffixes without digits: .genes.results, but no part of a dotted id."""
    parts = takewhile(lambda part: not re.search(r"\d", part), name.split(".")[:0:-1])
    return "".join(f".{part}" for part in reversed(list(parts)))


def _split_by_directory(files: list[InspectedFile]) -> list[list[InspectedFile]]:
    """Group `files` by directory if names repeat: rna/S1.sf and mirna/S1.sf are two views."""
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.path.parent].append(file)
    if len(files_by_directory) < len(files) and find_duplicate_names(
        file.path.name for file in files
    ):
        return list(files_by_directory.values())
    return [files]


def _find_pattern_ids(pattern: Path) -> set[str]:
    return {sample for sample, _ in find_matching_files(pattern)}


def _infer_common_pattern(paths: Sequence[Path]) -> Path:
    """Return a pattern with {sample} that matches all `paths`.

    The id is the first path component that differs between all of them, less its common suffix.
    """
    names_by_depth = list(zip(*(path.parts for path in paths), strict=True))
    unique_depths = [
        depth for depth, names in enumerate(names_by_depth) if len(set(names)) == len(paths)
    ]
    id_depth = unique_depths[0] if unique_depths and len(paths) > 1 else len(names_by_depth) - 1
    parts = []
    for depth, names in enumerate(names_by_depth):
        if len(set(names)) == 1 and depth != id_depth:
            parts.append(names[0])
            continue
        reversed_names = [name[::-1] for name in names]
        common_suffix = os.path.commonprefix(reversed_names)[::-1]  # noqa: RUF071
        if len(paths) > 1:
            suffix = re.sub(r"^[^._]*", "", common_suffix)
        else:
            suffix = _get_extensions(common_suffix)
        # In A_1.sf and B_1.sf, or in TCGA barcodes, the leading numbers probably belong to the id.
        suffix = re.sub(r"^([._]\d+)+", "", suffix)
        placeholder = SAMPLE_PLACEHOLDER if depth == id_depth else "*"
        parts.append(placeholder + suffix)
    return Path(*parts)


def infer_id_pattern(directory: Path, paths: Iterable[Path], samples: Sequence[str]) -> Path | None:
    """Return the most common of `paths` once ids are replaced by {sample}, or None if no id is."""
    relative_paths = (path.relative_to(directory).as_posix() for path in paths)
    pattern_counts = count_id_patterns(relative_paths, samples)
    return directory / pattern_counts.most_common(1)[0][0] if pattern_counts else None


def count_id_patterns(names: Iterable[str], samples: Sequence[str]) -> Counter[str]:
    """Count the patterns that result from replacing an id of `samples` in `names` by {sample}."""
    pattern_counts = Counter[str]()
    if not samples:
        return pattern_counts
    longest_first = "|".join(map(re.escape, sorted(samples, key=len, reverse=True)))
    id_regex = re.compile(f"(?<![0-9])({longest_first})(?![0-9])")
    for name in names:
        if match := id_regex.search(name):
            pattern = re.sub(f"(?<![0-9]){re.escape(match[1])}(?![0-9])", SAMPLE_PLACEHOLDER, name)
            pattern_counts[pattern] += 1
    return pattern_counts


def _draft_column_keys(file: InspectedFile, view: ViewDraft) -> dict[str, object]:
    """Return the keys that read one sample's `file`. Notes or an exclusion are set on `view`."""
    if "id_column" in file.view_keys:  # featureCounts names its last column after the BAM file.
        return {"feature_column": file.view_keys["id_column"], "value_column": len(file.columns)}
    if file.vendor:
        if "stranded_first" in file.columns:
            view.notes["value_column"] = STRANDED_NOTE
        return file.view_keys
    if not file.has_header:  # the output of HTSeq and STAR
        if len(file.columns) == 4:
            view.notes["value_column"] = STRANDED_NOTE
        return {"header": False, "feature_column": 1, "value_column": 2}
    numeric_indices = [
        index
        for index, cells in file.preview_cells.items()
        if index and not orientation.is_text(cells)
    ]
    named_indices = [
        index for index in numeric_indices if VALUE_NAME.fullmatch(file.columns[index])
    ]
    value_indices = named_indices or numeric_indices
    if len(value_indices) != 1:
        options = format_list(file.columns[index] for index in value_indices) or "its columns"
        view.exclusion_reason = f"choose its `value_column` from {options}."
        return {}
    (index,) = value_indices
    column_name = file.columns[index]
    # A name that may differ between the files is replaced by the column's number.
    is_named_after_sample = file.name in column_name or file.path.parent.name in column_name
    value_column = index + 1 if is_named_after_sample or not named_indices else column_name
    return {"feature_column": file.columns[0] or 1, "value_column": value_column}
