"""Export of a cohort as a directory of CSV files."""

import csv
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import yaml

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.manifest.models import MANIFEST_FILE_NAMES
from mocat_mlops.data.readers.directory import LABELS_STEM, SCORING_INPUT_STEM
from mocat_mlops.errors import MocatError
from mocat_mlops.files import write_atomically
from mocat_mlops.outcomes.base import LABEL_SEPARATOR
from mocat_mlops.outcomes.survival.outcome import Survival


def write_cohort_directory(cohort: Cohort, directory: Path) -> None:
    """Write a cohort that has a predefined split, and its test rows as one table to score."""
    assert cohort.predefined_split is not None
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise MocatError(
            f"{directory} exists and is not empty. Remove it, or choose another directory."
        )
    split_names = [cohort.predefined_split[sample] for sample in cohort.samples]
    all_indices = np.arange(len(split_names))
    test_indices = all_indices[np.array(split_names) == "test"]

    def format_rows(row_indices: np.ndarray, column_slice: slice) -> Iterable[Sequence[str]]:
        column_indices = range(len(cohort.schema.columns))[column_slice]
        for row_index in row_indices:
            cells = cohort.values[row_index, column_slice].astype(str).tolist()
            for column_index, levels in cohort.schema.levels.items():
                if column_index in column_indices:
                    code = cohort.values[row_index, column_index]
                    level = "" if np.isnan(code) else levels[int(code)]
                    cells[column_index - column_indices.start] = level
            yield [cohort.samples[row_index], *cells]

    label_rows = (
        [sample, *label.split(LABEL_SEPARATOR), split_name]
        for sample, label, split_name in zip(
            cohort.samples, cohort.labels, split_names, strict=True
        )
    )
    tables: dict[str, tuple[Sequence[str], Iterable[Sequence[str]]]] = {
        LABELS_STEM: ([*cohort.outcome.label_columns, "split"], label_rows),
        SCORING_INPUT_STEM: (cohort.schema.columns, format_rows(test_indices, slice(None))),
    }
    for view, column_slice in cohort.schema.slices.items():
        tables[view] = (cohort.schema.views[view], format_rows(all_indices, column_slice))
    with ExitStack() as stack:
        if isinstance(cohort.outcome, Survival):
            manifest_path = stack.enter_context(
                write_atomically(directory / MANIFEST_FILE_NAMES[0])
            )
            manifest = _build_manifest(cohort, cohort.outcome)
            manifest_path.write_text(yaml.safe_dump(manifest, sort_keys=False))
        for name, (header, rows) in tables.items():
            table_path = stack.enter_context(write_atomically(directory / f"{name}.csv"))
            with table_path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(["sample", *header])
                writer.writerows(rows)


def _build_manifest(cohort: Cohort, outcome: Survival) -> dict[str, object]:
    views: dict[str, dict[str, object]] = {
        view: {"file": f"{view}.csv"} for view in cohort.schema.views
    }
    for view, coding in cohort.schema.codings.items():
        views[view]["categorical"] = list(coding.levels)
    labels = {"file": f"{LABELS_STEM}.csv", "time": outcome.time, "event": outcome.event}
    return {"labels": labels, "views": views}
