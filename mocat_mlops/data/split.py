"""Train/test splits of a cohort: a random holdout, or a split from a file or the cohort."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError, format_list


@dataclass(frozen=True)
class Split:
    """A train/test split. `is_test` has shape (n_samples,), in the cohort's sample order."""

    is_test: NDArray[np.bool_]
    description: str

    def compute_digest(self) -> str:
        """Return a short hash of `is_test`."""
        return hashlib.sha256(self.is_test.tobytes()).hexdigest()[:16]

    def to_assignments(self, cohort: Cohort) -> dict[str, str]:
        """Return "train" or "test" for each sample id of `cohort`."""
        pairs = zip(cohort.samples, self.is_test, strict=True)
        return {sample: "test" if is_test else "train" for sample, is_test in pairs}


def choose_split(
    cohort: Cohort, seed: int, holdout: float | None = None, file: tuple[Path, str] | None = None
) -> Split:
    """Return the split from `file` or `holdout`, else the cohort's own, else no test rows.

    `file` is the path of a table and the name of its split column.
    """
    if file:
        return read_split_file(cohort, *file)
    if holdout is None and cohort.predefined_split is not None:
        return create_split_from_assignments(
            cohort, cohort.predefined_split, "the cohort's own split"
        )
    if holdout:
        return create_holdout_split(cohort, holdout, seed)
    return Split(np.zeros(len(cohort.samples), bool), "no test rows")


def create_holdout_split(cohort: Cohort, fraction: float, seed: int) -> Split:
    """Return a split that holds out `fraction` of the groups in each stratum.

    A group belongs to the stratum of its first sample.
    """
    if not 0 <= fraction < 1:
        raise MocatError(f"The holdout must be a fraction from 0 to under 1, not {fraction}.")
    groups, first_indices = np.unique(cohort.groups, return_index=True)
    # NumPy guarantees that the stream of RandomState never changes.
    random_state = np.random.RandomState(seed)
    test_groups: list[str] = []
    strata = cohort.strata
    for stratum in np.unique(strata):
        candidates = random_state.permutation(groups[strata[first_indices] == stratum])
        max_test_count = max(len(candidates) - limits.MIN_STRATUM_SIZE, 0)
        test_count = min(round(fraction * len(candidates)), max_test_count)
        test_groups.extend(candidates[:test_count])
    if fraction and not test_groups:
        summary = cohort.outcome.summarise_targets(cohort.y)
        if len(groups) < len(cohort.samples):
            summary += f", in only {len(groups)} groups"
        raise MocatError(
            f"--holdout {fraction:g} leaves no test row ({summary}). Raise it, or use 0 for none."
        )
    return Split(np.isin(cohort.groups, test_groups), f"holdout {fraction:g}, seed {seed}")


def read_split_file(cohort: Cohort, path: Path, column: str) -> Split:
    """Return the split in `column` of the table at `path`."""
    assignments = Table(path, expected=ExpectedNames(set(cohort.samples))).read_text_columns(
        [column]
    )[column]
    return create_split_from_assignments(cohort, assignments, f"{path.name}:{column}")


def create_split_from_assignments(
    cohort: Cohort, assignments: Mapping[str, str], description: str
) -> Split:
    """Return the split for `assignments`, which maps each sample id to "train" or "test".

    Raise if a sample has neither value, or if a group has samples in both sets.
    """
    set_names = [assignments.get(sample, "").lower() for sample in cohort.samples]
    unassigned = [
        f"{sample} ({repr(set_name) if set_name else 'not given'})"
        for sample, set_name in zip(cohort.samples, set_names, strict=True)
        if set_name not in ("train", "test")
    ]
    if unassigned:
        raise MocatError(
            f"The split ({description}) must say 'train' or 'test' for every labelled sample."
            f" It does not for {format_list(unassigned, 3)}."
        )
    is_test = np.array(set_names) == "test"
    shared_groups = np.intersect1d(cohort.groups[is_test], cohort.groups[~is_test])
    if len(shared_groups):
        samples = np.array(cohort.samples)
        in_first_group = cohort.groups == shared_groups[0]
        raise MocatError(
            f"The split ({description}) puts group {format_list(shared_groups, 3)} in both train"
            f" and test, which would inflate the test metrics: {shared_groups[0]} has"
            f" {format_list(samples[in_first_group & ~is_test], 3)} in train and"
            f" {format_list(samples[in_first_group & is_test], 3)} in test. Keep each group, and"
            " each duplicated patient, on one side."
        )
    return Split(is_test, description)
