"""`evaluate`, `promote --on` and `adapt` apply the same sample checks as training."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import run_mocat

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.assessment import assess_model
from mocat_mlops.jobs.common.adaptation_data import read_adaptation_cohort
from mocat_mlops.jobs.common.cohort_predictions import predict_cohort
from mocat_mlops.scoring.predict import ScoringOptions
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.training_record import TrainingRecord

pytestmark = pytest.mark.slow


def generate_cohort(seed, patient_count=60):
    generator = np.random.default_rng(seed)
    cohort = pd.DataFrame(generator.normal(8, 1, (patient_count, 100))).add_prefix("g")
    return cohort.assign(label=["case", "control"] * (patient_count // 2))


def write_cohort(name, cohort):
    """Write `cohort` under new sample ids."""
    Path(name).mkdir()
    cohort = cohort.set_axis([f"{name}{index}" for index in range(len(cohort))])
    cohort[["label"]].to_csv(f"{name}/labels.csv", index_label="sample")
    cohort.drop(columns="label").to_csv(f"{name}/rna.csv", index_label="sample")
    return name


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the bundle and training record of a linear model and a panel trained on noise."""
    directory = tmp_path_factory.mktemp("noise")
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
        options = ["--trials", 1, "--jobs", 1, "--set", "steps=10;members=1;components=8"]
        dataset = write_cohort("train", generate_cohort(0))
        run_mocat("train", "--dataset", dataset, "--panel", 4, "--device", "cpu", *options)
        bundles = {
            kind: Bundle(find_bundle(f"registry:/mocat-{kind}/1")[0])
            for kind in ("linear", "panel")
        }
        return {
            kind: (bundle, TrainingRecord.from_store(bundle.info))
            for kind, bundle in bundles.items()
        }


@pytest.mark.parametrize("kind", ["linear", "panel"])
def test_rounded_copies_of_training_patients_are_recognised(models, kind):
    bundle, record = models[kind]
    cohort = pd.concat([generate_cohort(0).round(2), generate_cohort(1)])
    unused_gene = next(name for name in cohort if name not in models["panel"][0].info.views["rna"])
    dataset = write_cohort("rounded", cohort.drop(columns=unused_gene))
    cohort_predictions = predict_cohort(bundle, record, dataset, ScoringOptions())
    assert cohort_predictions.is_seen_with_label.tolist() == [True] * 60 + [False] * 60
    assert read_adaptation_cohort(dataset, bundle.info, record, True).site.has_label.sum() == 60


@pytest.mark.parametrize("kind", ["linear", "panel"])
@pytest.mark.parametrize("seed", [1, 2])
def test_duplicate_samples_do_not_narrow_intervals(models, kind, seed):
    bundle, record = models[kind]
    cohort = generate_cohort(seed, 20)
    estimates = []
    copies = pd.concat([cohort, cohort, cohort.round(2), cohort.round(1)])
    for dataset in (write_cohort("once", cohort), write_cohort("copied", copies)):
        cohort_predictions = predict_cohort(bundle, record, dataset, ScoringOptions())
        assert len(cohort_predictions.samples) == len(set(cohort_predictions.groups)) == 20
        arrays = cohort_predictions.y, cohort_predictions.predictions, cohort_predictions.groups
        estimates.append(assess_model(bundle.info.outcome, *arrays, (), 0.9).estimates)
    assert estimates[0] == estimates[1]
    assert len(cohort_predictions.excluded_samples["as copies of another sample"]) == 60


def test_an_outcome_dependent_loss_stops_evaluation_and_adaptation(models):
    bundle, record = models["linear"]
    cohort = generate_cohort(3, 100)
    cohort.iloc[:40:2, :-1] = np.nan
    dataset = write_cohort("lossy", cohort)
    with pytest.raises(MocatError, match=r"20 of 50 patients of 'case'.*outcome_dependent_loss"):
        predict_cohort(bundle, record, dataset, ScoringOptions())
    with pytest.raises(MocatError, match="outcome_dependent_loss"):
        read_adaptation_cohort(dataset, bundle.info, record, True)
    site = read_adaptation_cohort(dataset, bundle.info, record, True, ["outcome_dependent_loss"])
    assert "By outcome: case 20." in " ".join(site.notes)


def test_adapted_training_record_distinguishes_labelled_from_unlabelled_patients(models):
    bundle, record = models["panel"]
    site_data = read_adaptation_cohort(
        write_cohort("site", generate_cohort(4)), bundle.info, record, False
    )
    is_labelled = np.arange(60) < 20
    files = record.build_adapted_files(
        site_data.rows, site_data.site.groups, is_labelled, site_data.identifying_values
    )
    dataset = write_cohort("rounded", generate_cohort(4).round(1))
    cohort_predictions = predict_cohort(
        bundle, TrainingRecord.from_files(bundle.info, files), dataset, ScoringOptions()
    )
    assert cohort_predictions.is_seen.all()
    assert cohort_predictions.is_seen_with_label.tolist() == is_labelled.tolist()
