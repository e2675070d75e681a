"""Run the studies of docs/explanation/papers.md, and print its tables.

python benchmarks/papers.py [comparison networks ablation biomarkers]

ROSMAP is read from MOCAT_TEST_DATA if that has it, and is otherwise downloaded. Each study's
report is kept in the cache directory, and an interrupted study resumes at its last fit.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
from harness import CACHE_DIRECTORY, cache_result, select_cases, time_command

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.loaders.cohort_writer import write_cohort_directory
from mocat_mlops.data.split import create_holdout_split

WORKING_DIRECTORY = CACHE_DIRECTORY / "papers"
# The arguments of `mocat`, the main table, and the columns of it to print.
ROSMAP_STUDIES = {
    "comparison": (
        "benchmark --methods mocat,ensemble,comparators --runs 3",
        "benchmark.csv",
        "title accuracy accuracy_low accuracy_high f1 auc log_loss",
    ),
    "networks": (
        "benchmark --methods networks --folds 5",
        "benchmark.csv",
        "method tpr tnr npv fpr fnr fdr accuracy accuracy_low accuracy_high f1 log_loss",
    ),
    "ablation": ("ablate", "ablation.csv", "method accuracy log_loss"),
}
PLANTED_VIEW_SIZES = dict.fromkeys("abcd", 1250)
MARKERS_PER_VIEW = 5
TOP_MARKER_COUNT = 30


@cache_result
def run_mocat(*arguments: str) -> str:
    """Run `mocat` in `WORKING_DIRECTORY`, and return its stdout."""
    return time_command(["mocat", *arguments], WORKING_DIRECTORY).stdout


def find_rosmap() -> str:
    directory = Path(os.environ.get("MOCAT_TEST_DATA", ""), "ROSMAP").absolute()
    return str(directory) if directory.is_dir() else "ROSMAP"


def print_markdown_table(table: pd.DataFrame) -> None:
    print(f"| {' | '.join(table)} |\n|{'---|' * table.shape[1]}")
    for row in table.itertuples(index=False):
        cells = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def read_paired_differences(path: Path) -> pd.DataFrame:
    """Return each method's accuracy and log loss minus the first method's, from `paired.csv`."""
    paired = pd.read_csv(path)
    paired = paired[paired["against"] == paired["against"][0]]
    paired = paired.set_index(["metric", "method", "against"])
    accuracy = paired.xs("accuracy")[["difference", "low", "high"]].add_prefix("accuracy_")
    log_loss = paired.xs("log_loss")[["difference", "p_holm"]].add_prefix("log_loss_")
    return accuracy.join(log_loss).reset_index()


def report_rosmap_study(name: str) -> None:
    """Print the study's own output, and then its metrics and paired differences as Markdown."""
    arguments, table_name, columns = ROSMAP_STUDIES[name]
    print(run_mocat(*arguments.split(), "--dataset", find_rosmap(), "-o", name))
    output_directory = WORKING_DIRECTORY / name
    print_markdown_table(pd.read_csv(output_directory / table_name)[columns.split()])
    print_markdown_table(read_paired_differences(output_directory / "paired.csv"))


@cache_result
def write_planted_cohort() -> None:
    cohort = generate_cohort(
        patient_count=400, sizes=PLANTED_VIEW_SIZES, marker_count=MARKERS_PER_VIEW, effect=0.7
    )
    split = create_holdout_split(cohort, 0.3, 0).to_assignments(cohort)
    write_cohort_directory(replace(cohort, predefined_split=split), WORKING_DIRECTORY / "planted")


def run_biomarker_study(dataset: str, name: str) -> pd.DataFrame:
    """Train on `dataset`, print MOCAT's biomarker study, and return its top features."""
    run_mocat("train", "--dataset", dataset, "--name", name)
    output_name = f"{name}-markers"
    print(run_mocat("biomarkers", "--dataset", dataset, "--model", f"{name}/1", "-o", output_name))
    return pd.read_csv(WORKING_DIRECTORY / output_name / "biomarkers.csv", nrows=TOP_MARKER_COUNT)


def report_biomarkers() -> None:
    """Print the test of ROSMAP's top triples, and the number of planted markers that are found."""
    run_biomarker_study(find_rosmap(), "rosmap")
    write_planted_cohort()
    top_features = run_biomarker_study("planted", "planted")["feature"]
    recovered_count = top_features.str.contains("marker").sum()
    planted_count = MARKERS_PER_VIEW * len(PLANTED_VIEW_SIZES)
    print(
        f"{recovered_count} of {planted_count} planted markers are in the top {TOP_MARKER_COUNT}."
    )


if __name__ == "__main__":
    WORKING_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for case in select_cases(sys.argv[1:], [*ROSMAP_STUDIES, "biomarkers"]):
        if case in ROSMAP_STUDIES:
            report_rosmap_study(case)
        else:
            report_biomarkers()
