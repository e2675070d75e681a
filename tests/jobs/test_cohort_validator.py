"""The validation of several models on one cohort, and of one model on several cohorts."""

import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import read_csv_table
from support.projects import copy_project

from mocat_mlops.data.loaders.source import list_pooled_cohorts
from mocat_mlops.evaluation import intervals
from mocat_mlops.jobs.validation.cohort import CohortValidator, ValidationOptions
from mocat_mlops.jobs.validation.models import open_models
from mocat_mlops.jobs.validation.samples import RepeatedPatientFinder
from mocat_mlops.tracking.resolve import find_bundle


@pytest.fixture
def bundle_path(format2_project, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(format2_project, tmp_path))
    monkeypatch.setattr(intervals, "BOOTSTRAP_RESAMPLE_COUNT", 50)
    return find_bundle("registry:/survival-linear/1")[0]


def rename_first_sample(directory, name):
    for path in map(Path(directory).joinpath, ("rna.csv", "clinical.csv", "labels.csv")):
        table = read_csv_table(path)
        table.loc[0, "sample"] = name
        table.to_csv(path, index=False)


def test_a_model_in_another_time_unit_has_the_same_evidence(bundle_path):
    copy_path = bundle_path.copy("months.onnx")
    models = open_models({bundle_path: "days", copy_path: "months"}, "cpu")
    bundle = models.requested["months"].bundle
    bundle.info = replace(bundle.info, outcome=bundle.info.outcome.with_time_unit("months"))
    validator = CohortValidator(models, {}, ValidationOptions(), None)
    validation = validator.validate_cohort("lab", "lab/survival.yaml")
    (expected,), (actual,) = (model.transfer for model in validation.models.values())
    assert actual.null_comparison.gain == pytest.approx(expected.null_comparison.gain)
    assert actual.added_value.ablation.absolute_gain == pytest.approx(
        expected.added_value.ablation.absolute_gain
    )


@pytest.mark.slow
def test_each_message_is_logged_once_per_cohort(bundle_path, caplog):
    read_csv_table("lab/rna.csv").assign(unknown_gene=1).to_csv("lab/rna.csv", index=False)
    labels = read_csv_table("lab/labels.csv")
    labels.loc[0, "days"] = None
    labels.to_csv("lab/labels.csv", index=False)
    models = open_models({bundle_path: "first", bundle_path.copy("copy.onnx"): "second"}, "cpu")
    validator = CohortValidator(models, {}, ValidationOptions(), None)
    caplog.set_level(logging.INFO, "mocat_mlops")
    caplog.clear()
    validator.validate_cohort("lab", "lab/survival.yaml")
    messages = caplog.messages
    assert len(messages) == len(set(messages))
    assert any("unknown_gene" in message for message in messages)
    assert sum("no time" in message for message in messages) == 1
    validator.validate_cohort("another", "lab/survival.yaml")
    assert caplog.messages == messages * 2


def test_a_public_id_in_two_cohorts_counts_once(bundle_path):
    rename_first_sample("lab", "TCGA-13-0714-01A")
    rename_first_sample("new", "TCGA.13.0714")
    models = open_models({bundle_path: "model"}, "cpu")
    finder = RepeatedPatientFinder(models.requested["model"].bundle.info)
    validator = CohortValidator(models, {}, ValidationOptions(), finder)
    assert not validator.validate_cohort("lab", "lab/survival.yaml").left_out
    left_out = validator.validate_cohort("new", "new/survival.yaml").left_out
    assert left_out == {"as their patients are also in lab": ["TCGA.13.0714"]}


def test_a_training_patient_is_recognised_by_her_public_id(bundle_path):
    record = open_models({bundle_path: "model"}, "cpu").requested["model"].record
    record = replace(record, ids=frozenset({"arrays/TCGA-13-0714-01A", "GSM12345", "arrays/P1"}))
    names = ["TCGA-13-0714", "GSM12345_a.CEL", "TCGA-13-07141", "GSM123456", "P1"]
    assert record.match_ids(names).tolist() == [True, True, False, False, False]


def test_each_pooled_cohort_has_the_findings_that_the_pool_accepts(format2_project, tmp_path):
    cohorts = [str(format2_project / name / "survival.yaml") for name in ("lab", "new")]
    (tmp_path / "pool.yaml").write_text(f"cohorts: {cohorts}\naccept: [time_scale]")
    manifests = list_pooled_cohorts(tmp_path / "pool.yaml").values()
    assert [manifest.accept for manifest in manifests] == [("time_scale",)] * 2


@pytest.mark.slow
def test_evaluate_job_does_not_import_torch():
    script = "import sys, mocat_mlops.jobs.evaluate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
