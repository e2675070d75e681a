"""What reports and model cards claim about the value that omics add to clinical variables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mocat_mlops
from mocat_mlops.reports.model_card import render_model_card

pytestmark = pytest.mark.slow

ROW_COUNT = 160
ADDED_VALUE_CLAIM = "The omics add"


def train_cohort(directory, shuffle_omics, **options):
    """Write a cohort to `directory`, train on it, and return the training result.

    The outcome depends on the square of a clinical variable, which the clinical model misses.
    """
    generator = np.random.default_rng(0)
    samples = pd.Index([f"S{index}" for index in range(ROW_COUNT)], name="sample")
    rna = generator.normal(size=(ROW_COUNT, 20))
    clinical = generator.normal(size=(ROW_COUNT, 2))
    is_case = clinical[:, 0] ** 2 + generator.normal(size=ROW_COUNT) * 0.3 > 0.5
    rna[:, :8] += 1.5 * is_case[:, None]
    if shuffle_omics:
        rna = generator.permutation(rna)
    directory.mkdir()
    pd.DataFrame(rna, samples).add_prefix("gene").to_csv(directory / "rna.csv")
    clinical_table = pd.DataFrame(clinical, samples, ["bmi", "age"])
    clinical_table.assign(label=np.where(is_case, "case", "control")).to_csv(
        directory / "clinical.csv"
    )
    (directory / "cohort.yaml").write_text(
        "labels: {file: clinical.csv, column: label}\n"
        "views: {rna: rna.csv, clinical: {file: clinical.csv, columns: [bmi, age]}}\n"
    )
    settings = {"steps": 40, "members": 2, "components": 8}
    return mocat_mlops.train(directory, trials=1, jobs=1, settings=settings, **options)


def test_shuffled_omics_are_credited_in_no_report_or_card(tmp_path):
    training = train_cohort(tmp_path / "shuffled", shuffle_omics=True)
    report = Path(training.report).read_text()
    assert ADDED_VALUE_CLAIM not in report
    assert report.count("do not show that the omics add") == 3  # summary, details and methods
    for model in training.models.values():
        assert ADDED_VALUE_CLAIM not in render_model_card(model.info)


def test_informative_omics_are_credited_and_each_card_names_its_patients(tmp_path):
    training = train_cohort(tmp_path / "informative", shuffle_omics=False, holdout=0.4)
    assert Path(training.report).read_text().count(ADDED_VALUE_CLAIM) == 3
    info = training.model.info
    assert ADDED_VALUE_CLAIM in render_model_card(info)
    assert "On the 64 test samples of informative" in render_model_card(info)

    adaptation = {"adapted_to": "clinic", "adapted_labels": "37"}
    adapted = replace(info, provenance=info.provenance | adaptation, metrics={"cv_auc": 0.7})
    card_text = render_model_card(adapted)
    assert "Cross-validated on the 37 labelled patients of clinic" in card_text
    assert "Training samples of the original model: 96" in card_text
    assert ADDED_VALUE_CLAIM not in card_text
