"""A synthetic cohort with classification, regression and survival outcomes, as CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from mocat_mlops.data.loaders.cohort_loader import open_cohort

# A skewed outcome with values near 1e-9.
IC50 = "ic50.molar"
# MLflow rejects this name in a metric key.
VIABILITY = "viability (%)"
# The manifest's `labels` keys for each outcome type.
CLASSIFICATION = {"column": "grade"}
REGRESSION = {"numeric": [IC50]}
SURVIVAL = {"time": "months", "event": "died"}
JOINT = {**CLASSIFICATION, "numeric": [IC50, VIABILITY], **SURVIVAL}


def generate_tables(patient_count=150, seed=0):
    """Return the clinical table and the gene expression table.

    Each outcome depends on three genes and is missing for every ninth patient.
    """
    rng = np.random.RandomState(seed)
    samples = pd.Index([f"s{seed}-{index:03}" for index in range(patient_count)], name="sample")
    signals, noise = rng.normal(size=(2, 5, patient_count))
    genes = rng.normal(size=(patient_count, 20))
    genes[:, :12] = genes[:, :12] / 2 + signals[:4].T.repeat(3, 1)
    death_times = rng.exponential(30 * np.exp(-signals[3] - signals[4] / 2))
    censoring_times = rng.uniform(10, 90, patient_count)
    columns = {
        "grade": np.where(signals[0] + noise[0] / 3 > 0, "high", "low"),
        IC50: 1e-9 * np.exp(signals[1] + noise[1] / 3),
        VIABILITY: (70 + 10 * signals[2] + 4 * noise[2]).round(1),
        "months": np.minimum(death_times, censoring_times).round(),
        "died": pd.array(death_times < censoring_times, "Int64"),
        "age": (60 + 10 * signals[4]).round(),
        "sex": rng.choice(["F", "M"], patient_count),
    }
    clinical = pd.DataFrame(columns, samples)
    outcome_columns = (["grade"], [IC50], [VIABILITY], ["months", "died"])
    for offset, column_names in enumerate(outcome_columns):
        clinical.loc[samples[offset::9], column_names] = None
    return clinical, pd.DataFrame(genes.round(3), samples).add_prefix("g")


def write_cohort(labels, directory="cohort", input_tables=None, views=("rna", "clinical")):
    """Write the tables and a manifest to `directory`, and return the manifest's path.

    `labels` has the manifest's label keys. `input_tables` is a result of `generate_tables`.
    """
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    for name, table in zip(("clinical", "rna"), input_tables or generate_tables(), strict=True):
        table.to_csv(directory / f"{name}.csv")
    covariates = {"file": "clinical.csv", "columns": ["age"], "categorical": ["sex"]}
    specs = {"rna": "rna.csv", "clinical": covariates}
    view_specs = {name: specs[name] for name in views}
    manifest = {"labels": {"file": "clinical.csv", **labels}, "views": view_specs}
    (directory / "cohort.yaml").write_text(yaml.safe_dump(manifest))
    return directory / "cohort.yaml"


def build_cohort(labels, directory="cohort", input_tables=None, views=("rna", "clinical")):
    """Write a cohort with `write_cohort`, and return it loaded."""
    return open_cohort(str(write_cohort(labels, directory, input_tables, views)))
