"""Time `mocat train` against the baseline release, in the same run and each in a new store.

python benchmarks/training.py [CASE ...]

The cases are lgg, small and large. The baseline takes about a quarter of an hour on the last, so
that time is kept for six hours, even if the source changes.
"""

import compileall
import multiprocessing
import sys
import tempfile
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from harness import (
    REPOSITORY,
    Timing,
    cache_baseline_result,
    cache_result,
    export_baseline,
    select_cases,
    time_command,
)

REPEAT_COUNT = 3  # of each case but the large one
SMALL_PATIENT_COUNT = 130
LARGE_PATIENT_COUNT = 20_000
LARGE_VIEW_SIZES = {"meth": 1800, "mirna": 600, "rna": 2100}


class Case(NamedTuple):
    title: str
    options: str
    target_ratio: float  # of the baseline's time


CASES = {
    "lgg": Case("LGG, with its test set", "--dataset LGG", 0.5),
    "small": Case("130 patients of LGG, cross-validated", "--dataset cohort --holdout 0", 0.4),
    "large": Case(
        "20,000 generated patients by 4,500 features", "--dataset cohort --holdout 0", 0.3
    ),
}


def write_cohort(case_name: str, output_directory: Path) -> None:
    """Write the case's views and labels, and download LGG before anything is timed."""
    import numpy as np
    import pandas as pd

    from mocat_mlops.data.catalogue import load
    from mocat_mlops.data.catalogue.synthetic import generate_cohort

    if case_name == "large":
        cohort = generate_cohort(
            patient_count=LARGE_PATIENT_COUNT, sizes=LARGE_VIEW_SIZES, marker_count=30, effect=0.3
        )
        rows = np.arange(LARGE_PATIENT_COUNT)
    else:
        cohort = load("LGG")
        rows = np.random.default_rng(0).permutation(len(cohort.y))[:SMALL_PATIENT_COUNT]
    output_directory.mkdir()
    index = pd.Index(np.asarray(cohort.samples)[rows], name="sample")
    for view, columns in cohort.schema.slices.items():
        frame = pd.DataFrame(cohort.values[rows, columns], index, list(cohort.schema.views[view]))
        frame.to_parquet(output_directory / f"{view}.parquet")
    labels = pd.Series(np.asarray(cohort.labels)[rows], index, name="label")
    labels.to_csv(output_directory / "labels.csv")


def time_training(case_name: str, options: str, checkout: Path) -> Timing:
    with tempfile.TemporaryDirectory() as directory:
        # A subprocess writes the files, because a child inherits the peak memory of its parent.
        arguments = (case_name, Path(directory, "cohort"))
        writer = multiprocessing.Process(target=write_cohort, args=arguments)
        writer.start()
        writer.join()
        return time_command(f"mocat train --device cpu {options}", Path(directory), checkout)


@cache_result
def compare_medians(case_name: str, options: str) -> list[Timing]:
    """Return the median timings of this checkout and the baseline, from alternating runs."""
    checkouts = (REPOSITORY, export_baseline())
    runs = [
        [time_training(case_name, options, checkout) for checkout in checkouts]
        for _ in range(REPEAT_COUNT)
    ]
    return [median_low(timings) for timings in zip(*runs, strict=True)]


if __name__ == "__main__":
    # The baseline is compiled too, and PYTHONDONTWRITEBYTECODE may be set.
    compileall.compile_dir(REPOSITORY / "mocat_mlops", quiet=1)
    for name in select_cases(sys.argv[1:], CASES):
        case = CASES[name]
        print(case.title)
        if name == "large":
            current = cache_result(time_training)(name, case.options, REPOSITORY)
            baseline = cache_baseline_result(time_training)(name, case.options, export_baseline())
        else:
            current, baseline = compare_medians(name, case.options)
        print(f"  this checkout {current}\n  baseline      {baseline}")
        print(f"  ratio {current.seconds / baseline.seconds:.2f}, target {case.target_ratio}")
