"""The MOGONET layout: 1_tr.csv, 1_te.csv, 1_featname.csv, labels_tr.csv, ...

Its files have no header and no ids, so rows match by position and counts are checked.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.assembly import assemble_cohort
from mocat_mlops.data.core.cohort import Cohort, View
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.readers.directory import find_manifest_path
from mocat_mlops.data.tables.number_format import MISSING_TOKENS
from mocat_mlops.errors import MocatError

SPLIT_BY_SUFFIX = {"tr": "train", "te": "test"}


def is_mogonet(directory: Path) -> bool:
    return (directory / "1_tr.csv").is_file() and not find_manifest_path(directory)


def read_mogonet(
    directory: Path,
    view_names: Mapping[str, str] | None = None,
    class_names: Mapping[str, str] | None = None,
) -> Cohort:
    """Read the cohort in `directory`, with its train and test split.

    `view_names` renames views by number, and `class_names` renames classes by code. By default,
    views are named view1, view2, ... and classes by their codes.
    """
    labels = {}
    split = {}
    for suffix, split_name in SPLIT_BY_SUFFIX.items():
        codes = _read_matrix(directory / f"labels_{suffix}.csv")[:, 0]
        for row, code in enumerate(codes, start=1):
            sample = f"{split_name}_{row:05}"
            label = f"{code:g}"
            labels[sample] = (class_names or {}).get(label, label)
            split[sample] = split_name
    sample_counts = Counter(split.values())
    views = {}
    matches = (
        re.fullmatch(r"(\d+)_(tr|te|featname)\.csv", path.name) for path in directory.iterdir()
    )
    for number in sorted({match[1] for match in matches if match}):
        features = _read_feature_names(directory / f"{number}_featname.csv")
        matrices = [
            _read_matrix(
                directory / f"{number}_{suffix}.csv",
                shape=(sample_counts[split_name], len(features)),
            )
            for suffix, split_name in SPLIT_BY_SUFFIX.items()
        ]
        name = (view_names or {}).get(number, f"view{number}")
        views[name] = View(features, SampleMatrix(list(labels), np.concatenate(matrices)))
    return assemble_cohort(directory.resolve().name, views, labels, predefined_split=split)


def _read_lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise MocatError(f"Cannot read {path}, which the MOGONET layout needs: {error}.") from error
    lines = [line.strip() for line in lines]
    if not any(lines):
        raise MocatError(f"{path} is empty.")
    return [line for line in lines if line]


def _parse_number(cell: str) -> float:
    text = cell.strip().strip('"').strip()  # Not loadtxt's quotechar, which reads "5"5 as 55.
    return np.nan if text in MISSING_TOKENS else float(text)


def _read_matrix(path: Path, shape: tuple[int, int] | None = None) -> NDArray[np.float32]:
    """Read a matrix that must have `shape`, or one column if `shape` is None."""
    try:
        matrix = np.loadtxt(
            _read_lines(path), np.float32, delimiter=",", ndmin=2, converters=_parse_number
        )
    except ValueError as error:
        raise MocatError(f"{path} must hold only numbers, with no header: {error}") from error
    if np.isinf(matrix).any():
        raise MocatError(f"{path} has an infinite value. Leave the cell empty if it is missing.")
    if matrix.shape != (shape or (len(matrix), 1)):
        expected = "{} labels and {} feature names".format(*shape) if shape else "one label a row"
        raise MocatError(
            f"{path} has {len(matrix)} rows of {matrix.shape[1]} values, but there are {expected}."
            " Rows match by position in this layout, so the counts must agree."
        )
    return matrix


def _read_feature_names(path: Path) -> Sequence[str]:
    """Read one name per line. A duplicate gets a suffix, as in R: GENE, GENE.1."""
    name_counts: Counter[str] = Counter()
    names = []
    for line in _read_lines(path):
        name = line.strip('"')
        names.append(f"{name}.{name_counts[name]}" if name_counts[name] else name)
        name_counts[name] += 1
    return names
