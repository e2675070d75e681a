"""Time the studies, `adapt` and `evaluate` on KIPAN.

python benchmarks/studies.py [COMMAND:OUTCOME ...]

The commands are train, evaluate, adapt, biomarkers, benchmark and ablate. The outcomes are classes,
number and survival, on the same 456 training and 196 test patients. By default every command is
timed for classes, and `benchmark` for the other outcomes too.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import (
    BASELINE_COMMIT,
    CACHE_DIRECTORY,
    REPOSITORY,
    Timing,
    cache_result,
    export_baseline,
    select_cases,
    time_command,
)

COHORT_DIRECTORY = CACHE_DIRECTORY / "kidney"
LABEL_KEYS_BY_OUTCOME = {
    "classes": "column: died\n  classes: {alive: ['0'], dead: ['1']}",
    "number": "numeric: [days]",
    "survival": "time: days\n  event: died",
}
COMMANDS = {
    "train": "mocat train --dataset {cohort} --name mocat",
    "evaluate": "mocat evaluate --model mocat-ensemble/1 {test_cohort}",
    "adapt": "mocat adapt --model mocat-ensemble/1 --name adapted {test_cohort}",
    "biomarkers": "mocat biomarkers --model mocat/1 --dataset {cohort}",
    "benchmark": "mocat benchmark --dataset {cohort} --runs 1",
    "ablate": "mocat ablate --dataset {cohort}",
}
COMMANDS_WITH_MODEL = ("evaluate", "adapt", "biomarkers")
CASES = [f"{command}:{outcome}" for command in COMMANDS for outcome in LABEL_KEYS_BY_OUTCOME]
DEFAULT_CASES = [case for case in CASES if case.endswith(":classes") or "benchmark:" in case]
# The commands whose cost is stated relative to this release, and not to the baseline.
REFERENCE_CASE_BY_COMMAND = {"benchmark": "benchmark:classes", "ablate": "train:{outcome}"}


@cache_result
def write_cohorts() -> None:
    """Write OUTCOME.yaml with all the patients, and OUTCOME-test.yaml with the test patients."""
    shutil.rmtree(COHORT_DIRECTORY, ignore_errors=True)
    time_command(f"mocat data export KIPAN-survival {COHORT_DIRECTORY.name}", CACHE_DIRECTORY)
    label_lines = (COHORT_DIRECTORY / "labels.csv").read_text().splitlines()
    test_lines = [line for line in label_lines if not line.endswith(",train")]
    (COHORT_DIRECTORY / "test.csv").write_text("\n".join(test_lines))
    survival_manifest = (COHORT_DIRECTORY / "cohort.yaml").read_text()
    for outcome, label_keys in LABEL_KEYS_BY_OUTCOME.items():
        manifest = survival_manifest.replace(LABEL_KEYS_BY_OUTCOME["survival"], label_keys)
        (COHORT_DIRECTORY / f"{outcome}.yaml").write_text(manifest)
        test_manifest = manifest.replace("labels.csv", "test.csv")
        (COHORT_DIRECTORY / f"{outcome}-test.yaml").write_text(test_manifest)


@cache_result
def time_case(case: str, checkout: Path) -> Timing:
    """Time `case` in a new store, so that it resumes nothing of an interrupted attempt."""
    command, outcome = case.split(":")
    manifests = {
        "cohort": COHORT_DIRECTORY / f"{outcome}.yaml",
        "test_cohort": COHORT_DIRECTORY / f"{outcome}-test.yaml",
    }
    arguments = [word.format_map(manifests) for word in COMMANDS[command].split()]
    trained_directory = CACHE_DIRECTORY / f"trained-{checkout.name}-{outcome}"
    with tempfile.TemporaryDirectory() as directory:
        if command in COMMANDS_WITH_MODEL:
            time_case(f"train:{outcome}", checkout)
            shutil.copytree(trained_directory, directory, dirs_exist_ok=True)
        timing = time_command(arguments, Path(directory), checkout)
        if command == "train":
            shutil.rmtree(trained_directory, ignore_errors=True)
            shutil.copytree(directory, trained_directory)
    return timing


def report_case(case: str) -> None:
    command, outcome = case.split(":")
    timing = time_case(case, REPOSITORY)
    if command in REFERENCE_CASE_BY_COMMAND:
        reference_name = REFERENCE_CASE_BY_COMMAND[command].format(outcome=outcome)
        reference = time_case(reference_name, REPOSITORY)
    else:
        reference_name = BASELINE_COMMIT
        reference = time_case(case, export_baseline())
    ratio = timing.seconds / reference.seconds
    print(f"{case:<20}{timing}  {ratio:5.2f} of {reference_name:<18}{reference}", flush=True)


if __name__ == "__main__":
    selected_cases = select_cases(sys.argv[1:] or DEFAULT_CASES, CASES)
    write_cohorts()
    for selected_case in selected_cases:
        report_case(selected_case)
