"""Time searches and scoring, on CUDA and on two cores of the same machine.

python benchmarks/gpu.py [DEVICE ...]

Needs Linux, a GPU, and `make gpu`. With `cpu cpu` it tests its own code, as CI does. The variable
TRIALS lists the sizes of the searches; the last one's models are scored.
"""

import contextlib
import os
import sqlite3
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from harness import time_command
from speed import write_repeated_rows

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.catalogue import load
from mocat_mlops.tracking.resolve import find_bundle

TRIAL_COUNTS = os.environ.get("TRIALS", "16 64 256").split()
ROW_COUNTS = (1, 100, 1000, 10_000)
TOLERANCE = 1e-4
MODELS = ("mocat", "mocat-mmn", "mocat-ensemble")
# From the start of MOCAT's first trial to the end of its last.
SEARCH_SECONDS_QUERY = (
    "SELECT (max(end_time) - min(start_time)) / 1000.0 FROM runs WHERE name LIKE 'mocat trial%'"
)


def time_training(device: str, trial_count: str, directory: Path) -> None:
    directory.mkdir()
    command = f"mocat train --dataset LGG --trials {trial_count} --device {device}"
    seconds = time_command(command, directory).seconds
    with contextlib.closing(sqlite3.connect(directory / "mlflow.db")) as connection:
        (search_seconds,) = connection.execute(SEARCH_SECONDS_QUERY).fetchone()
    print(
        f"{trial_count} trials on {device}: MOCAT's search {search_seconds:.1f} s,"
        f" the whole command {seconds:.0f} s"
    )


def time_scoring(name: str, devices: list[str], values: np.ndarray) -> None:
    """Time `Bundle.predict`, which `mocat-score` and `Model.predict` call for the parsed rows."""
    bundles = []
    for device in devices:
        start_time = time.perf_counter()
        bundles.append(Bundle(find_bundle(f"{name}/1")[0], device))
        bundles[-1].predict(values[:1])
        print(f"{name}, starting on {device}: {time.perf_counter() - start_time:.2f} s")
    for row_count in ROW_COUNTS:
        rows = values[np.arange(row_count) % len(values)]
        calls = [partial(bundle.predict, rows) for bundle in bundles]
        times = [f"{1000 * min(timeit.repeat(call, number=1, repeat=3)):.1f} ms" for call in calls]
        difference = np.ptp([call().predictions for call in calls], axis=0).max()
        timings = zip(devices, times, strict=True)
        print(f"{name}, {row_count:,} rows:", *timings, f"difference {difference:.1e}")
        if not difference <= TOLERANCE:
            sys.exit(f"The devices' predictions differ by more than {TOLERANCE}.")


def time_score_command(name: str, devices: list[str], path: Path) -> None:
    """Time the whole process, which also starts the device and parses the file."""
    for device in devices:
        command = f"mocat-score --model registry:/{name}/1 --device {device} {path.name}"
        timing = time_command(command, path.parent)
        print(f"{name}, mocat-score of {ROW_COUNTS[-1]:,} rows on {device}: {timing.seconds:.2f} s")


def main(devices: list[str]) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for trial_count in TRIAL_COUNTS:
        for index, device in enumerate(devices):
            directory = Path(f"{trial_count}-{index}").absolute()
            time_training(device, trial_count, directory)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
    values = load("LGG").values
    time_command("mocat data export LGG cohort", directory)
    large_path = directory / "large.csv"
    write_repeated_rows(directory / "cohort/input.csv", large_path, ROW_COUNTS[-1])
    for name in MODELS:
        time_scoring(name, devices, values)
        time_score_command(name, devices, large_path)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        main(sys.argv[1:] or ["cpu", "cuda"])
