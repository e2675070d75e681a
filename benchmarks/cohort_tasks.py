"""Write fourteen tasks, from the catalogue and other real cohorts, in the benchmark's format.

MOCAT_TEST_DATA=DIRECTORY python benchmarks/cohort_tasks.py
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from task_files import COHORT_TASKS_DIRECTORY, get_data_directory

from mocat_mlops.data.catalogue import load
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.loaders.cohort_loader import open_cohort, read_cohort
from mocat_mlops.data.manifest.models import EventSpec, LabelSpec, Manifest, SampleMap, ViewSpec
from mocat_mlops.data.split import choose_split, read_split_file
from mocat_mlops.outcomes.base import LABEL_SEPARATOR
from mocat_mlops.outcomes.regression.outcome import Regression

DRUGS = ("ibrutinib", "idelalisib", "selumetinib", "fludarabine", "nutlin-3", "venetoclax")
TASK_KINDS = {"classification": "classes", "regression": "number", "survival": "survival"}
ACC_VIEWS = ("Mutations", "RNASeq2GeneNorm", "RPPAArray", "gistict", "miRNASeqGene")
Task = tuple[Cohort, np.ndarray]  # A cohort and its test row mask.


def split_cohort(cohort: Cohort, holdout: float | None = None) -> Task:
    return cohort, choose_split(cohort, 0, holdout).is_test


def load_file_task(
    directory: str, views: dict[str, str], labels: str, sample_map=None, **label_keys
) -> Task:
    view_specs = {
        name: ViewSpec(file=get_data_directory(directory) / file) for name, file in views.items()
    }
    label_spec = LabelSpec(file=get_data_directory(directory) / labels, **label_keys)
    manifest = Manifest(name=directory, views=view_specs, labels=label_spec, sample_map=sample_map)
    return split_cohort(read_cohort(manifest), 0.3)


def load_classification_task(name: str) -> Task:
    cohort = load(name)
    split = read_split_file(cohort, get_data_directory("splits") / f"{name}.csv", "split0")
    return cohort, split.is_test


def load_kidney_task(outcome: str) -> Task:
    table = pd.read_csv(get_data_directory("tcga_outcomes") / "KIPAN.csv", index_col=0)
    cohort = load("KIPAN-survival" if outcome == "survival" else "KIPAN")
    if outcome == "purity":
        purity = table["purity"].reindex(cohort.samples)
        labels = purity.astype(str).fillna("").to_numpy(str)
        cohort = replace(cohort, labels=labels, outcome=Regression("purity"))
    return cohort, table["split0"].reindex(cohort.samples).eq("test").to_numpy()


def load_leukaemia_task() -> Task:
    directory = get_data_directory("cll_drugs")
    markers = ViewSpec(file=directory / "markers.csv", categorical=("IGHV", "methylation_cluster"))
    views = {"genetics": ViewSpec(file=directory / "genetics.csv"), "markers": markers}
    labels = LabelSpec(file=directory / "drug_targets.csv", numeric=DRUGS)
    return split_cohort(read_cohort(Manifest(name="CLL", views=views, labels=labels)), 0.3)


def load_breast_task(site: str, **outcome) -> Task:
    views = {"rna": f"{site}/rna.csv.gz"}
    return load_file_task("breast_two_platforms", views, f"{site}/clinical.csv", **outcome)


def load_adrenal_task(**outcome) -> Task:
    sample_map = SampleMap(
        file=get_data_directory("miniACC") / "sampleMap.csv",
        from_column="colname",
        to_column="primary",
    )
    views = {name: f"{name}.csv" for name in ACC_VIEWS}
    return load_file_task(
        "miniACC", views, "colData.csv", sample_map, id_column="patientID", **outcome
    )


def load_stool_task(directory: str, *views: str) -> Task:
    label_keys = {"id_column": "Sample", "column": "Study.Group", "group": "Subject"}
    return load_file_task(
        directory, {view: f"{view}.tsv" for view in views}, "metadata.tsv", **label_keys
    )


METASTASIS = {"time": "dmfs_days", "event": EventSpec(column="dmfs_event")}
TASKS = {
    **{name: lambda name=name: load_classification_task(name) for name in ("LGG", "BRCA", "KIPAN")},
    "ROSMAP": lambda: split_cohort(open_cohort(str(get_data_directory("ROSMAP")))),
    "CRC": lambda: load_stool_task("crc_two_labs/sinha", "genera", "mtb"),
    "IBS": lambda: load_stool_task("ibs_repeats", "mtb"),
    "VDX-ER": lambda: load_breast_task("vdx_affymetrix", column="er"),
    "ACC-subtype": lambda: load_adrenal_task(column="C1A.C1B"),
    "KIPAN-survival": lambda: load_kidney_task("survival"),
    "NKI-survival": lambda: load_breast_task("nki_agilent", **METASTASIS),
    "VDX-survival": lambda: load_breast_task("vdx_affymetrix", **METASTASIS),
    "KIPAN-purity": lambda: load_kidney_task("purity"),
    "ACC-purity": lambda: load_adrenal_task(numeric=("purity",)),
    "CLL": load_leukaemia_task,
}


def write_task(directory: Path, cohort: Cohort, is_test: np.ndarray) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    samples = pd.Index(cohort.samples, name="sample")
    for view, column_slice in cohort.schema.slices.items():
        table = pd.DataFrame(cohort.values[:, column_slice], samples, cohort.schema.views[view])
        for feature, levels in cohort.schema.get_coding(view).levels.items():
            table[feature] = table[feature].map(dict(enumerate(levels)))
        table.dropna(how="all").to_csv(directory / f"{view}.csv")
    kind = TASK_KINDS[cohort.outcome.components[0].outcome.kind]
    columns = {"classes": ["label"], "survival": ["time", "event"]}.get(kind)
    columns = columns or list(cohort.outcome.label_columns)
    labels = pd.Series(cohort.labels, samples).str.split(LABEL_SEPARATOR, expand=True)
    labels = labels.set_axis(columns, axis=1).assign(patient=cohort.groups)
    labels.replace("", None).dropna().to_csv(directory / "labels.csv")
    splits = pd.Series(np.where(is_test, "test", "train"), samples, name="split0")
    splits.to_csv(directory / "splits.csv")
    spec = {
        "kind": kind,
        "label_columns": columns,
        "group_column": "patient",
        "views": {view: {"file": f"{view}.csv"} for view in cohort.schema.views},
    }
    (directory / "task.json").write_text(json.dumps(spec))  # It is written last.


if __name__ == "__main__":
    for task_name, load_task in TASKS.items():
        if not (COHORT_TASKS_DIRECTORY / task_name / "task.json").exists():
            write_task(COHORT_TASKS_DIRECTORY / task_name, *load_task())
