"""The benchmark's prediction tasks, and the files of predictions for their test rows.

A task is a directory with `task.json`, `labels.csv`, `splits.csv` and a CSV file for each view.
docs/benchmarks.md describes them. This module imports only pandas, as the peers have their own
environment.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

CACHE_ROOT = Path(__file__).resolve().parents[1] / ".benchmarks"
COHORT_TASKS_DIRECTORY = CACHE_ROOT / "cohort-tasks"  # cohort_tasks.py writes it
PEERS_DIRECTORY = CACHE_ROOT / "peers"
SPLIT_COUNT = 3
PUBLISHED_SPLIT_COUNT = 6  # of a task that has other methods' published scores
REFERENCE_SCORES_FILE = "reference_scores.csv"


def get_data_directory(name: str) -> Path:
    """Return a directory of real data under MOCAT_TEST_DATA. docs/architecture.md lists them."""
    return Path(os.environ["MOCAT_TEST_DATA"], name).absolute()


def read_table(path: Path) -> pd.DataFrame:
    """Read a CSV file whose first column has the sample ids."""
    return pd.read_csv(path, index_col=0, converters={0: str})


@dataclass(frozen=True)
class TaskSplit:
    """One division of a task's samples into training and test rows."""

    directory: Path
    index: int

    def __str__(self) -> str:
        return f"{self.directory.name}.split{self.index}"

    @cached_property
    def spec(self) -> dict:
        return json.loads((self.directory / "task.json").read_text())

    def read_labels(self, role: str) -> pd.DataFrame:
        """Return the labels of the rows whose `role` is "train" or "test"."""
        labels = read_table(self.directory / "labels.csv")
        if self.spec["kind"] == "classes":
            labels["label"] = labels["label"].astype(str)
        roles = read_table(self.directory / "splits.csv").iloc[:, self.index]
        return labels[roles.reindex(labels.index) == role]

    def read_views(self) -> dict[str, pd.DataFrame]:
        views = {}
        for name, view_spec in self.spec["views"].items():
            view = read_table(self.directory / view_spec["file"])
            text_columns = view.select_dtypes(exclude="number").columns
            views[name] = view.astype(dict.fromkeys(text_columns, "category"))
        return views


def iter_task_splits(pattern: str = "") -> Iterator[TaskSplit]:
    """Yield the splits of each task whose name matches the regular expression `pattern`."""
    for root in (get_data_directory("tasks"), COHORT_TASKS_DIRECTORY):
        for spec_path in sorted(root.glob("*/task.json")):
            directory = spec_path.parent
            if re.search(pattern, directory.name):
                is_published = (directory / REFERENCE_SCORES_FILE).exists()
                max_count = PUBLISHED_SPLIT_COUNT if is_published else SPLIT_COUNT
                count = min(read_table(directory / "splits.csv").shape[1], max_count)
                yield from (TaskSplit(directory, index) for index in range(count))


Predictor = Callable[[TaskSplit], Mapping[str, pd.DataFrame]]


def write_predictions(predict: Predictor, pattern: str, output_directory: Path) -> None:
    """Run `predict`, in one process per core, on each split that has no predictions yet."""
    output_directory.mkdir(parents=True, exist_ok=True)
    splits = sorted(iter_task_splits(pattern), key=lambda split: split.index)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor() as executor:
        list(executor.map(partial(_write_split, predict, output_directory), splits))


def _write_split(predict: Predictor, output_directory: Path, split: TaskSplit) -> None:
    path = output_directory / f"{split}.csv"
    if not path.exists():
        table = pd.concat(predict(split), names=["method", "sample"])
        table.to_csv(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
        print(split, flush=True)


def read_predictions(directory: Path, split: TaskSplit) -> dict[str, pd.DataFrame]:
    """Return each method's predictions for the test rows of `split`."""
    table = pd.read_csv(directory / f"{split}.csv", index_col="sample", dtype={"sample": str})
    return {method: rows.drop(columns="method") for method, rows in table.groupby("method")}
