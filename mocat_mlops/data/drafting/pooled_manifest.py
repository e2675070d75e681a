"""Drafting of a manifest that pools cohorts."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from mocat_mlops.data.drafting.yaml_writer import format_comment, format_value
from mocat_mlops.data.readers.directory import find_manifest_path, has_labels_file
from mocat_mlops.errors import MocatError


def is_cohort(path: Path) -> bool:
    """Return whether `path` is a manifest, or a directory with a manifest or a labels table."""
    return bool(find_manifest_path(path)) or (path.is_dir() and has_labels_file(path))


def find_cohort_directories(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent` that are cohorts, if there are several."""
    paths = [path for path in sorted(parent.glob("[!.]*")) if path.is_dir() and is_cohort(path)]
    return paths if len(paths) > 1 else []


def draft_pooled_manifest(cohorts: Sequence[Path], manifest_directory: Path) -> str:
    """Return the text of a manifest in `manifest_directory` that pools `cohorts`."""
    for path in cohorts:
        if not is_cohort(path):
            raise MocatError(
                f"{path} has no cohort.yaml and no labels.csv. Draft its manifest first: mocat data"
                f" init {shlex.quote(str(path))}"
            )
    entries = [os.path.relpath(path.resolve(), manifest_directory) for path in cohorts]
    lines = [
        format_comment("Each cohort is a site. Remove any that is kept for external validation."),
        "cohorts:",
        *(f"  - {format_value(entry)}" for entry in entries),
    ]
    return "\n".join(lines) + "\n"
