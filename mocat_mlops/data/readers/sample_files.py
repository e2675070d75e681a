"""Matching files to samples, and reading lists of sample ids."""

import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from mocat_mlops import limits
from mocat_mlops.data.files.glob_patterns import SAMPLE_PLACEHOLDER, find_matching_files, is_pattern
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.parquet_dataset import is_parquet_dataset
from mocat_mlops.errors import MocatError, PathNotFoundError

# The line of ids in a cBioPortal case list, or above the header of a cBioPortal or GDC MAF.
ID_LIST_LINE = re.compile(
    r"(?:case_list_ids:|#sequenced_samples:|#tumor\.aliquots\.submitter_id\s)(.*)"
)


def get_file_stem(path: Path) -> str:
    """Return the name of `path` without its suffix, and without .gz after that suffix."""
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def find_sample_files(path: Path, one_per_sample: bool) -> list[tuple[str, Path]]:
    """Return a (sample, file) pair for each file of `path`: a pattern, a directory or one file.

    The sample id comes from the file's name. With `one_per_sample`, a duplicate id is an error.
    """
    if is_pattern(path):
        matches = [
            (sample or get_file_stem(file), file) for sample, file in find_matching_files(path)
        ]
    elif path.is_dir() and not is_parquet_dataset(path):
        matches = [(get_file_stem(file), file) for file in sorted(path.glob("[!.]*"))]
    else:
        return [(get_file_stem(path), path)]
    matches = [(sample, file) for sample, file in matches if file.is_file()]
    if not matches:
        raise PathNotFoundError(f"There are no files at {path}.")
    limits.check_count(path, len(matches), limits.MAX_SAMPLES, "files")
    if not one_per_sample:
        return matches
    file_by_sample: dict[str, Path] = {}
    for sample, file in matches:
        if file_by_sample.setdefault(sample, file) != file:
            raise MocatError(
                f"{file_by_sample[sample]} and {file} are both sample '{sample}'. In a manifest,"
                " choose with a more specific pattern, such as `file:"
                f' "{SAMPLE_PLACEHOLDER}/quant.sf"`.'
            )
    return matches


def read_header_samples(path: Path, encoding: str | None) -> list[str]:
    """Return the sequenced samples that a MAF lists in the comments above its header."""
    with suppress(MocatError):  # A workbook or a Parquet file has no comments.
        for line in takewhile(
            lambda line: line.startswith("#"), iterate_text_lines(path, encoding)
        ):
            if match := ID_LIST_LINE.match(line):
                return _split_ids(match[1])
    return []


def _split_ids(text: str) -> list[str]:
    return text.replace(",", " ").split()


def read_sample_list(path: Path, encoding: str | None) -> list[str]:
    """Return the ids of a case list, or else the first field of each line, without a header."""
    samples = []
    for line_number, line in enumerate(iterate_text_lines(path, encoding), start=1):
        limits.check_count(path, line_number, limits.MAX_SAMPLES, "lines")
        if match := ID_LIST_LINE.match(line):
            return _split_ids(match[1])
        if line.startswith("#"):
            continue
        if first_field := re.split("[\t,;]", line)[0].strip(' "'):
            samples.append(first_field)
    has_header = samples and ID_NAME.fullmatch(samples[0])
    return samples[1:] if has_header else samples
