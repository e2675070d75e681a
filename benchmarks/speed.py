"""The time to score with the ensemble, beside the baseline release and a pandas read.

python benchmarks/speed.py [CASE...]

The case `LGG` compares the releases, and `formats` times other inputs with a survival model. Each
release scores with the ensemble of its default training, which is kept for later runs. A time is
the wall time of a whole process, so it needs an idle machine. It is a median for `LGG`, and of one
run for `formats`. The large files repeat the test rows, and take up to 1 GB.
"""

import compileall
import itertools
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import (
    BASELINE_COMMIT,
    CACHE_DIRECTORY,
    CACHE_ROOT,
    REPOSITORY,
    cache_result,
    export_baseline,
    select_cases,
    time_command,
)

COMPARISON_COHORT = "LGG"
FORMATS_COHORT = "KIPAN-survival"
MODEL_URI = "registry:/mocat-ensemble/1"
ROW_COUNT = 10_000
FILE_COUNT = 20
CONVERT_FORMATS_SCRIPT = f"""
import numpy as np, pandas as pd
small = pd.read_csv("small.csv", index_col=0)
small.T.to_csv("transposed.csv")
small.to_excel("small.xlsx")
small.to_parquet("small.parquet")
large = small.iloc[np.arange({ROW_COUNT}) % len(small)].reset_index(drop=True)
# Repeated values would make the file far smaller, and quicker to read, than a real one.
assays = large.filter(regex="^(?!clinical:)").select_dtypes("float")
assays *= np.random.default_rng(0).normal(1, 1e-3, assays.shape)
pd.concat([large.drop(columns=assays.columns), assays], axis=1).rename_axis("sample").to_parquet(
    "large.parquet", index=True
)
"""
ONE_PATIENT_SCRIPT = f"""
import statistics, timeit, pandas as pd, mocat_mlops
model = mocat_mlops.Model("{MODEL_URI}")
patient = pd.read_csv("cohort/input.csv", nrows=1)
print(statistics.median(timeit.repeat(lambda: model.predict(patient), number=1, repeat=40)))
"""


class Release(NamedTuple):
    checkout: Path
    project: Path  # its store, and the exported cohort


class Invocation(NamedTuple):
    command: Sequence[str]
    release: Release


def train_release(checkout: Path, project: Path, cohort: str) -> Release:
    """Train on `cohort` in `project`, unless an earlier run has finished that."""
    marker_path = project / "finished"
    if not marker_path.exists():
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir(parents=True)
        time_command(f"mocat train --dataset {cohort} --name mocat", project, checkout)
        time_command(f"mocat data export {cohort} cohort", project, checkout)
        marker_path.touch()
    return Release(checkout, project)


def train_current_release(cohort: str) -> Release:
    return train_release(REPOSITORY, CACHE_DIRECTORY / f"scoring-{cohort}", cohort)


def write_repeated_rows(source: Path, target: Path, row_count: int) -> None:
    header, *rows = source.read_text().splitlines()
    with target.open("w") as file:
        print(header, file=file)
        for index, row in zip(range(row_count), itertools.cycle(rows)):
            print(f"{index}-{row}", file=file)


def build_score_invocation(release: Release, *arguments: object) -> Invocation:
    return Invocation(["mocat-score", "--model", MODEL_URI, *map(str, arguments)], release)


def build_pandas_invocation(release: Release, path: Path) -> Invocation:
    script = f"import pandas; pandas.read_csv({str(path)!r})"
    return Invocation(["python", "-c", script], release)


def compare_invocations(invocations: Mapping[str, Invocation], repeat_count: int) -> list[str]:
    """Return a line for each title. The runs are interleaved, to cancel drift in CPU speed."""
    timings_by_title = {title: [] for title in invocations}
    for _, (title, (command, release)) in itertools.product(
        range(repeat_count), invocations.items()
    ):
        timings_by_title[title].append(time_command(command, release.project, release.checkout))
    medians = {
        title: sorted(timings)[len(timings) // 2] for title, timings in timings_by_title.items()
    }
    lines = []
    for title, timing in medians.items():
        ratio = f"{timing.seconds / medians['pandas'].seconds:6.2f}" if "pandas" in medians else ""
        lines.append(f"  {title:<28}{timing}{ratio}")
    return lines


def time_one_patient(releases: Mapping[str, Release]) -> list[str]:
    seconds_by_title = {title: [] for title in releases}
    for _, (title, release) in itertools.product(range(3), releases.items()):
        command = ["python", "-c", ONE_PATIENT_SCRIPT]
        output = time_command(command, release.project, release.checkout).stdout
        seconds_by_title[title].append(float(output))
    medians = {title: statistics.median(seconds) for title, seconds in seconds_by_title.items()}
    return [
        f"  {title:<28}{1000 * seconds:7.1f} ms{seconds / medians[BASELINE_COMMIT]:6.2f}"
        for title, seconds in medians.items()
    ]


@cache_result
def measure_cohort(cohort: str) -> list[str]:
    current = train_current_release(cohort)
    baseline_project = CACHE_ROOT / f"scoring-{BASELINE_COMMIT}-{cohort}"
    baseline = train_release(export_baseline(), baseline_project, cohort)
    releases = {"this checkout": current, BASELINE_COMMIT: baseline}
    small_path = current.project / "cohort/input.csv"
    small_row_count = len(small_path.read_text().splitlines()) - 1
    lines = []
    with tempfile.TemporaryDirectory() as directory:
        large_path = Path(directory, "large.csv")
        write_repeated_rows(small_path, large_path, ROW_COUNT)
        for path, row_count, repeat_count in (
            (small_path, small_row_count, 9),
            (large_path, ROW_COUNT, 3),
        ):
            invocations = {
                title: build_score_invocation(release, path) for title, release in releases.items()
            }
            invocations["pandas"] = build_pandas_invocation(current, path)
            lines.append(f"mocat-score, {row_count:,} rows, and its ratio to pandas")
            lines += compare_invocations(invocations, repeat_count)
    return [*lines, "Model.predict, one patient", *time_one_patient(releases)]


@cache_result
def measure_formats() -> list[str]:
    release = train_current_release(FORMATS_COHORT)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        small_path = shutil.copy(release.project / "cohort/input.csv", directory / "small.csv")
        write_repeated_rows(small_path, directory / "large.csv", ROW_COUNT)
        time_command(["python", "-c", CONVERT_FORMATS_SCRIPT], directory)
        copies = [
            shutil.copy(small_path, directory / f"{index}.csv") for index in range(FILE_COUNT)
        ]
        arguments_by_title = {
            "test rows, CSV": [small_path],
            "test rows, --explain": ["--explain", small_path],
            "test rows, transposed": [directory / "transposed.csv"],
            "test rows, xlsx": [directory / "small.xlsx"],
            "test rows, Parquet": [directory / "small.parquet"],
            f"{FILE_COUNT} files of test rows": copies,
            f"{ROW_COUNT:,} rows, Parquet": [directory / "large.parquet"],
            f"{ROW_COUNT:,} rows, CSV": [directory / "large.csv"],
        }
        invocations = {
            title: build_score_invocation(release, *arguments)
            for title, arguments in arguments_by_title.items()
        }
        return compare_invocations(invocations, repeat_count=1)


def main() -> None:
    # An installed package has its bytecode, as the exported baseline does.
    compileall.compile_dir(REPOSITORY / "mocat_mlops", quiet=1)
    for case in select_cases(sys.argv[1:], [COMPARISON_COHORT, "formats"]):
        lines = measure_formats() if case == "formats" else measure_cohort(case)
        print(case, *lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
