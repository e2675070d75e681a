"""The columns that could be outcomes, listed when the user names none."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from mocat_mlops.data.drafting.file_survey import InspectedFile
from mocat_mlops.data.drafting.label_sheet import (
    LABEL_FILE_NAME,
    MAX_LABEL_COLUMNS,
    CellsBySample,
    format_value_counts,
    open_label_sheet,
)
from mocat_mlops.data.drafting.survival_columns import find_follow_up_columns
from mocat_mlops.data.drafting.views import MAX_CLASSES
from mocat_mlops.data.labels import outcome_detection
from mocat_mlops.errors import MocatError

MAX_LISTED_OPTIONS = 40


def format_outcome_candidates(
    directory: Path, files: Sequence[InspectedFile], encoding: str | None
) -> list[str]:
    """Return lines that list the possible outcomes in each file, as command-line options."""
    plain_tables = [
        file
        for file in files
        if 1 < len(file.columns) < MAX_LABEL_COLUMNS and not (file.vendor or file.view_keys)
    ]
    label_files = [file for file in files if file.label_keys is not None]
    # A cBioPortal study identifies its clinical tables, so file names need not be used.
    is_study = any("skip_rows" in (file.label_keys or ()) for file in label_files)
    if not is_study:
        label_files += [
            file
            for file in plain_tables
            if file.label_keys is None and LABEL_FILE_NAME.search(file.name)
        ]
    long_tables = [file for file in files if "sample_column" in file.view_keys]
    lines = []
    for file in label_files or [*plain_tables, *long_tables]:
        with suppress(MocatError):
            columns = open_label_sheet(file, files, (), encoding).read_columns()
            options = list(_iter_outcome_options(columns))
            is_truncated = len(options) > MAX_LISTED_OPTIONS
            # A table with many options and no name of a labels file is an assay.
            if not options or (is_truncated and not label_files):
                continue
            lines.append(f"{file.path.relative_to(directory)}:")
            lines += [f"  {option}" for option in options[:MAX_LISTED_OPTIONS]]
            if is_truncated:
                lines.append(f"  and {len(options) - MAX_LISTED_OPTIONS} more")
    return lines


def _iter_outcome_options(columns: Mapping[str, CellsBySample]) -> Iterator[str]:
    """Yield the options that select each possible outcome, with survival outcomes first."""
    survival_pairs = [
        (event, time) for event, times in find_follow_up_columns(columns).items() for time in times
    ]
    for event, time in survival_pairs:
        counts = format_value_counts(columns[event])
        yield f"--time {quote(time)} --event {quote(event)}  ({counts})"
    for name, cells in columns.items():
        if any(name in pair for pair in survival_pairs):
            continue
        level_counts = sorted(Counter(filter(None, cells.values())).values(), reverse=True)
        if level_counts[1:2] == [1] and level_counts[0] >= 10 * len(level_counts[1:]):
            continue  # One dominant value and a few singletons, as in PLINK's paternal id column.
        if outcome_detection.is_numeric_outcome(cells.values()):
            yield f"--numeric {quote(name)}"
        elif 2 <= len(level_counts) <= max(MAX_CLASSES, min(len(cells) // 10, 30)):
            yield f"--label {quote(name)}  ({format_value_counts(cells)})"
