"""Every sample is used or counted, and a biased loss or a copied row is reported."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.commands import run_mocat

from mocat_mlops.data.core.sample_losses import SampleLosses
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.quality.accounting import check_samples, list_sample_findings
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.survival.outcome import Survival

SURVIVAL = {"time": "days", "event": "died"}


def generate_view(samples, seed=0, feature_count=60):
    values = np.random.default_rng(seed).normal(8, 1, (len(samples), feature_count))
    return pd.DataFrame(values, samples).add_prefix("g")


def generate_survival_labels(sample_count=80):
    days = np.random.default_rng(1).integers(30, 2000, sample_count)
    samples = [f"P{index:03}" for index in range(sample_count)]
    return pd.DataFrame({"days": days, "died": np.arange(sample_count) % 2}, samples)


def write_cohort(labels, views, label_keys, view_keys=None, **manifest):
    Path("study").mkdir(exist_ok=True)
    for name, table in {"labels": labels, **views}.items():
        table.to_csv(f"study/{name}.csv", index_label="sample")
    manifest["labels"] = {"file": "labels.csv", **label_keys}
    manifest["views"] = {
        name: {"file": f"{name}.csv", **(view_keys or {}).get(name, {})} for name in views
    }
    Path("study/cohort.yaml").write_text(yaml.safe_dump(manifest))
    return "study"


@pytest.mark.parametrize("seed", range(5))
def test_samples_in_equals_samples_used_plus_samples_counted(seed):
    rng = np.random.default_rng(seed)
    samples = [f"P{index:03}" for index in range(80)]
    labels = pd.DataFrame({"label": rng.choice(["a", "b", "other", ""], 80)}, samples)
    views = {name: generate_view(samples, index) for index, name in enumerate(["rna", "meth"])}
    for view in views.values():
        view[rng.random(80) < 0.2] = np.nan
    labels, rna, meth = (table[rng.random(80) < 0.8] for table in (labels, *views.values()))
    cohort = open_cohort(write_cohort(labels, {"rna": rna, "meth": meth}, {"classes": ["a", "b"]}))
    counted = [sample for exclusion in cohort.exclusions for sample in exclusion.names]
    assert sorted([*cohort.samples, *counted]) == sorted({*labels.index, *rna.index, *meth.index})


def test_a_small_loss_is_counted_by_outcome():
    labels = generate_survival_labels()
    rna = generate_view(labels.index).drop(["P000", "P001", "P003", "P005"])
    output = run_mocat("data", "check", write_cohort(labels, {"rna": rna}, SURVIVAL)).stdout
    assert "in any view: 4 (P000, P001, P003 and 1 more). By outcome: censored 1, event 3" in output


def test_a_large_loss_is_a_finding():
    labels = generate_survival_labels()
    rna = generate_view(labels.index[:60])
    output = run_mocat("data", "check", write_cohort(labels, {"rna": rna}, SURVIVAL)).stdout
    assert "20 of the 80 samples with an outcome (25%) are left out" in output
    assert "Nothing" not in output


def test_an_outcome_dependent_loss_stops_until_accepted():
    labels = generate_survival_labels()
    views = {"rna": generate_view(labels.index).drop(labels.index[1:23:2])}
    directory = write_cohort(labels, views, SURVIVAL)
    for command in (["data", "check"], ["train", "--dataset"]):
        message = run_mocat(*command, directory, status=1).stderr
        assert "11 of 40 patients of 'event'" in message
        assert "accept: [outcome_dependent_loss]" in message
    check_samples(open_cohort(directory, accept=["outcome_dependent_loss"]))
    write_cohort(labels, views, SURVIVAL, accept=["outcome_dependent_loss"])
    assert "Nothing" not in run_mocat("data", "check", directory).stdout


def test_loss_of_early_events_is_biased_and_random_loss_is_not():
    labels = {f"P{index}": f"{index + 1}\t1" for index in range(100)}
    outcome = Survival("days", "died")
    rng = np.random.default_rng(0)
    assert "early event" in SampleLosses(outcome, labels, list(labels)[:15]).find_bias()
    draws = (rng.choice(list(labels), 25, replace=False).tolist() for _ in range(100))
    assert (
        sum(
            bool(SampleLosses(outcome, labels, excluded_samples).find_bias())
            for excluded_samples in draws
        )
        <= 3
    )


@pytest.mark.parametrize("seed", range(3))
def test_rounded_copies_add_no_training_patient(seed):
    labels = generate_survival_labels(12)
    rna = generate_view(labels.index, seed)
    labels = pd.concat([labels.add_suffix(f"_{digits}", axis=0) for digits in range(1, 6)])
    rna = pd.concat([rna.round(digits) for digits in range(1, 6)]).set_axis(labels.index)
    cohort = open_cohort(write_cohort(labels, {"rna": rna}, SURVIVAL))
    assert len(set(cohort.groups)) == 12
    assert "Duplicates: 48 samples" in list_sample_findings(cohort)[0]


def test_near_copies_with_conflicting_outcomes_are_listed_as_swaps():
    labels = generate_survival_labels()
    rna = generate_view(labels.index)
    rna.iloc[40:45] = rna.iloc[:5].to_numpy() + np.random.default_rng(2).normal(0, 0.2, (5, 60))
    directory = write_cohort(labels, {"rna": rna}, SURVIVAL)
    assert (
        "Probable sample swaps: 10" in run_mocat("data", "check", directory, "-o", "out.csv").stdout
    )
    table = pd.read_csv("out.csv", index_col="sample")
    assert set(table.finding) == {"probable sample swap"}
    assert table.related_samples[labels.index[:5]].tolist() == labels.index[40:45].tolist()


def test_rows_copied_in_one_view_are_named_and_can_be_treated_as_missing():
    samples = [f"S{index:02}" for index in range(33)]
    patient_indices = np.arange(33) // 3
    rng = np.random.default_rng(0)
    labels = pd.DataFrame({"bmi": rng.normal(25, 3, 33), "person": patient_indices}, samples)
    views = {
        f"v{index}": generate_view(samples, index) + rng.normal(0, 0.5, (11, 60))[patient_indices]
        for index in range(7)
    }
    views["v2"].iloc[[3, 9, 15, 21]] = views["v2"].iloc[[0, 6, 12, 18]].to_numpy()
    label_keys = {"numeric": ["bmi"], "group": "person"}
    cohort = open_cohort(write_cohort(labels, views, label_keys))
    with pytest.raises(MocatError, match=r"7 distinct.*view 'v2': 8 samples.*copied_rows: missing"):
        check_samples(cohort)
    cohort = open_cohort(
        write_cohort(labels, views, label_keys, {"v2": {"copied_rows": "missing"}})
    )
    check_samples(cohort)
    assert len(set(cohort.groups)) == 11
    assert cohort.compute_view_mask().sum(axis=0).tolist() == [33, 33, 25, 33, 33, 33, 33]
    assert [(exclusion.view, len(exclusion.names)) for exclusion in cohort.exclusions] == [
        ("v2", 8)
    ]
    (finding,) = list_sample_findings(cohort)
    assert finding.startswith("8 of the 33 samples (24%) lose their values in view 'v2'")
