"""External validation and promotion of a survival model that has a clinical view."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_OPTIONS, get_error_message, read_csv_table, run_mocat

MODEL_REFERENCE = "mocat-linear/1"


def write_cohort(name, seed, is_shuffled=False, days_per_unit=1, time_unit=None):
    generator = np.random.default_rng(seed)
    index = pd.Index([f"{name}-{number}" for number in range(200)], name="sample")
    genes = generator.normal(size=(200, 30))
    age = generator.normal(size=200)
    days = np.ceil(generator.exponential(500 * np.exp(-age - genes[:, :3].sum(1) / 2)))
    directory = Path(name)
    directory.mkdir()
    labels = {"followed": days.clip(max=1500) / days_per_unit, "died": (days < 1500) * 1}
    pd.DataFrame(labels, index).to_csv(directory / "labels.csv")
    pd.DataFrame({"age": 60 + 8 * age}, index).to_csv(directory / "clinical.csv")
    genes = generator.permutation(genes) if is_shuffled else genes
    pd.DataFrame(genes + 8, index).add_prefix("g").to_csv(directory / "rna.csv")
    unit_entry = f", time_unit: {time_unit}" if time_unit else ""
    (directory / "cohort.yaml").write_text(
        f"labels: {{file: labels.csv, time: followed, event: died{unit_entry}}}\n"
        "views: {rna: rna.csv, clinical: clinical.csv}\n"
    )
    return name


def evaluate_cohort(cohort):
    """Run `mocat evaluate`, and return its whitespace-normalised stdout and its metrics."""
    result = run_mocat("evaluate", cohort, "--model", MODEL_REFERENCE, "-o", "metrics.csv")
    return " ".join(result.stdout.split()), read_csv_table("metrics.csv").iloc[0]


@pytest.mark.slow
def test_only_real_omics_are_credited_and_times_are_converted():
    run_mocat(
        "train",
        "--dataset",
        write_cohort("train", 0, time_unit="days"),
        *QUICK_OPTIONS,
        "--trials",
        "1",
    )
    stdout, metrics = evaluate_cohort(write_cohort("real", 1))
    assert "The omics add to the clinical variables here" in stdout
    assert metrics["test_omics_gain_c_index_low"] > 0
    assert metrics["test_integrated_brier"] < metrics["test_null_integrated_brier"]

    stdout, _ = evaluate_cohort(write_cohort("shuffled", 1, is_shuffled=True))
    assert "The omics add nothing here" in stdout
    assert "transfers well" not in stdout

    _, converted_metrics = evaluate_cohort(
        write_cohort("weeks", 1, days_per_unit=7, time_unit="weeks")
    )
    assert converted_metrics["test_integrated_brier"] == pytest.approx(
        metrics["test_integrated_brier"], abs=1e-3
    )
    cohort_without_unit = write_cohort("undeclared", 2, days_per_unit=7)
    for command in (["evaluate"], ["adapt", "--name", "mocat-linear"]):
        assert "`time_unit: weeks`" in get_error_message(
            *command, cohort_without_unit, "--model", MODEL_REFERENCE
        )

    cohort_with_unit = write_cohort("declared", 2, days_per_unit=7, time_unit="weeks")
    run_mocat("adapt", cohort_with_unit, "--model", MODEL_REFERENCE, "--name", "mocat-linear")
    result = run_mocat("models", "promote", "mocat-linear", "2", "--on", "real")
    assert "integrated_brier passed" in " ".join(result.stdout.split())
