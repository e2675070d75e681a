"""Build the train/test splits that every method of a study shares."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.quality.training_checks import check_trainable
from mocat_mlops.data.split import choose_split, create_holdout_split, read_split_file
from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.outcomes.base import Outcome, Targets
from mocat_mlops.settings import defaults
from mocat_mlops.training.training_data import FOLD_COUNT, make_stratified_folds


class OuterSplit(NamedTuple):
    """The test rows and the training seed of one run."""

    name: str
    is_test: NDArray[np.bool_]
    seed: int


@dataclass(frozen=True)
class StudyDesign:
    """The runs of a study, with a description for its report."""

    splits: Sequence[OuterSplit]
    description: str

    @property
    def has_one_test_set(self) -> bool:
        return all((split.is_test == self.splits[0].is_test).all() for split in self.splits)


@dataclass(frozen=True)
class ResamplingOptions:
    """The user's resampling options. At most one of `folds`, `holdout` and `split` is set."""

    runs: int | None = None
    folds: int = 0
    holdout: float = 0
    split: tuple[Path, str] | None = None  # a file, and a comma-separated list of its columns


def make_design(cohort: Cohort, options: ResamplingOptions, seed: int) -> StudyDesign:
    """Return the validated splits that `options` specify.

    The default is the cohort's predefined split. Without one it is cross-validation, or repeated
    holdouts if `options.runs` is set.
    """
    check_trainable(cohort, np.zeros(len(cohort.samples), bool))
    try:
        design = _build_design(cohort, options, seed)
        _check_design(cohort, design)
    except MocatError:
        if not options.folds:
            raise
        max_fold_count = _find_max_fold_count(cohort, options.folds - 1, seed)
        if not max_fold_count:
            raise
    else:
        if len(design.splits) >= options.folds:
            return design
        max_fold_count = len(design.splits)
    patients = format_count(len(set(cohort.groups)), "patient")
    raise MocatError(
        f"--folds {options.folds} is too many for {patients}: each fold needs two to test, and"
        f" enough left to train on. The maximum is {max_fold_count}."
    )


def _find_max_fold_count(cohort: Cohort, upper_bound: int, seed: int) -> int | None:
    """Return the largest valid number of folds up to `upper_bound`, or None if there is none."""
    for fold_count in range(min(upper_bound, len(set(cohort.groups)) // 2), 1, -1):
        with suppress(MocatError):
            design = _build_design(cohort, ResamplingOptions(folds=fold_count), seed)
            _check_design(cohort, design)
            return len(design.splits)
    return None


def _check_design(cohort: Cohort, design: StudyDesign) -> None:
    """Raise unless every split can be trained and tested, and one defines the primary metric."""
    for split in design.splits:
        try:
            if len(set(cohort.groups[split.is_test])) < 2:
                raise MocatError("A study needs at least two test patients in every run.")
            check_trainable(cohort, split.is_test)
        except MocatError as error:
            raise MocatError(f"In {split.name} ({design.description}): {error}") from error
    outcome = cohort.outcome
    if not any(
        is_primary_metric_defined(outcome, cohort.y[split.is_test]) for split in design.splits
    ):
        metric_title = outcome.metrics[outcome.main_metric].title
        raise MocatError(
            f"No run's test rows ({design.description}) can give the {metric_title}. They need"
            " events, or values that differ. Choose another split."
        )


def is_primary_metric_defined(outcome: Outcome, y: Targets) -> bool:
    """Return whether the primary metric of `outcome` is defined for the targets `y`."""
    null_predictions = np.tile(outcome.compute_null_prediction(y), (len(y), 1))
    return outcome.main_metric in outcome.compute_metrics(y, null_predictions)


def _build_design(cohort: Cohort, options: ResamplingOptions, seed: int) -> StudyDesign:
    run_seeds = range(seed, seed + (options.runs or defaults.RUN_COUNT))
    is_fixed = options.split or (not options.folds and _has_predefined_split(cohort))
    if options.holdout or (options.runs and not is_fixed):
        fraction = options.holdout or defaults.HOLDOUT_FRACTION
        splits = [
            OuterSplit(
                f"split {number}", create_holdout_split(cohort, fraction, run_seed).is_test, seed
            )
            for number, run_seed in enumerate(run_seeds, 1)
        ]
        return StudyDesign(splits, f"{format_count(len(run_seeds), 'holdout')} of {fraction:.0%}")
    if options.split:
        file, column_list = options.split
        columns = list(dict.fromkeys(column_list.split(",")))
        if len(columns) > 1:
            splits = [
                OuterSplit(column, read_split_file(cohort, file, column.strip()).is_test, seed)
                for column in columns
            ]
            return StudyDesign(splits, f"{len(splits)} splits from {file.name}")
    if is_fixed:
        split = choose_split(cohort, seed, file=options.split)
        splits = [OuterSplit(f"seed {run_seed}", split.is_test, run_seed) for run_seed in run_seeds]
        return StudyDesign(splits, f"{format_count(len(run_seeds), 'seed')} on {split.description}")
    folds = make_stratified_folds(
        cohort.outcome, cohort.y, cohort.groups, seed, options.folds or FOLD_COUNT
    )
    all_rows = np.arange(len(cohort.samples))
    splits = [
        OuterSplit(f"fold {number}", np.isin(all_rows, fold.valid), seed)
        for number, fold in enumerate(folds, 1)
    ]
    return StudyDesign(splits, f"{len(splits)}-fold cross-validation")


def _has_predefined_split(cohort: Cohort) -> bool:
    """Return whether `cohort` has a test set other than the catalogue's default holdout."""
    if cohort.predefined_split is None or "test" not in map(
        str.lower, cohort.predefined_split.values()
    ):
        return False
    return cohort.predefined_split != create_holdout_split(
        cohort, defaults.HOLDOUT_FRACTION, defaults.SEED
    ).to_assignments(cohort)
