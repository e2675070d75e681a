"""Write a report to an output directory. This module has no heavy imports."""

import re
from collections.abc import Mapping
from pathlib import Path

from mocat_mlops.files import write_files

PAGE_FILE_NAME = "report.html"
FILE_LIST_PATTERN = re.compile(
    rb'<span id="files">((?:(?:figures/)?[\w-]+\.(?:csv|svg) ?)*)</span>'
)


def list_previous_report_files(directory: Path) -> list[str] | None:
    """Return the files that the report in `directory` lists, or None if it has no mocat report."""
    page_path = directory / PAGE_FILE_NAME
    if not page_path.is_file():
        return None
    match = FILE_LIST_PATTERN.search(page_path.read_bytes())
    return match[1].decode().split() if match else None


def find_output_problem(path: Path) -> str | None:
    """Return why `path` can be neither a report's directory nor a CSV file, or None if it can."""
    if path.suffix.lower() in (".tsv", ".xlsx", ".parquet", ".json", ".html"):
        return "give a directory, or a .csv file."
    # The nearest existing path must be a directory, unless it is the CSV file itself.
    existing_path = next(filter(Path.exists, (path, *path.absolute().parents)))
    must_be_file = existing_path == path and path.suffix.lower() == ".csv"
    if existing_path.is_dir() == must_be_file:
        return f"{existing_path} is in the way. Give a directory, or a .csv file."
    if path.is_dir() and any(path.iterdir()) and list_previous_report_files(path) is None:
        return f"{path} holds other files. Give a new directory, or a report's."
    return None


def replace_report(files: Mapping[str, bytes], directory: Path) -> None:
    """Write `files` to `directory`, and delete the previous report's other files."""
    stale_names = set(list_previous_report_files(directory) or ()) - set(files)
    write_files(files, directory)
    for name in stale_names:
        (directory / name).unlink(missing_ok=True)
