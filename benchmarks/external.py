"""Harrell's C on three external ovarian cancer cohorts, by docs/tutorials/several-cohorts.md.

MOCAT_TEST_DATA=DIRECTORY python benchmarks/external.py
"""

import tempfile
from pathlib import Path

import pandas as pd
from harness import cache_result, time_command
from task_files import get_data_directory

MODELS = ("ovarian-ensemble", "ovarian", "ovarian-linear", "ovarian-clinical")
MODEL_OPTIONS = " ".join(f"--model registry:/{name}/1" for name in MODELS)
COMMANDS = (
    "mocat data init TCGA GSE9891 GSE26712 EMTAB386 -o development.yaml",
    "mocat train --dataset development.yaml --name ovarian --horizon 1095 --horizon 1825",
    f"mocat evaluate {MODEL_OPTIONS} GSE49997 GSE32062 GSE30161 --align -o validation",
    "mocat adapt --model registry:/ovarian-linear/1 GSE30161 --name ovarian-partner",
)


@cache_result
def run_study(data_directory: Path, commands: tuple[str, ...]) -> tuple[list[str], pd.DataFrame]:
    """Return what each of `commands` prints, and the validation's metrics."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for path in data_directory.iterdir():
            (directory / path.name).symlink_to(path)
        outputs = [time_command(command, directory).stdout for command in commands]
        return outputs, pd.read_csv(directory / "validation/metrics.csv")


if __name__ == "__main__":
    outputs, metrics = run_study(get_data_directory("ovarian_studies"), COMMANDS)
    print(*outputs, sep="\n")
    table = metrics.pivot(index="model", columns="cohort", values="test_c_index")
    table["mean"] = table.drop(columns="pooled").mean(axis=1)
    print(table.round(3).to_string())
