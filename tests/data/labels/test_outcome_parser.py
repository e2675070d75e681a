"""Parsing and validation of numeric and survival outcomes in the labels table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import outcome_files
from support.commands import get_error_message, run_mocat
from support.outcome_files import IC50, JOINT, REGRESSION, SURVIVAL, VIABILITY

from mocat_mlops.data.core.label_conversion import convert_labels
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.cohort_writer import write_cohort_directory
from mocat_mlops.data.loaders.labelled_cohort import read_labelled_cohort
from mocat_mlops.data.split import create_holdout_split
from mocat_mlops.errors import MocatError
from mocat_mlops.tracking.task_signature import TaskSignature

CLINICAL, GENES = outcome_files.generate_tables(72)
DIED = CLINICAL["died"].astype(float)
STATUS_TEXT = DIED.map({1: "1:DECEASED", 0: "0:LIVING"})


def write_manifest(labels, genes=GENES, **columns):
    return outcome_files.write_cohort(labels, input_tables=(CLINICAL.assign(**columns), genes))


def load_cohort(labels, **columns):
    return open_cohort(str(write_manifest(labels, **columns)))


def test_sample_counts_only_for_its_observed_outcomes():
    cohort = load_cohort(JOINT)
    expected_columns = ["grade", IC50, VIABILITY]
    expected = CLINICAL[expected_columns]
    assert cohort.outcome.label_columns == [*expected_columns, "months", "died"]
    assert_array_equal(cohort.y[:, 0], expected["grade"].map({"high": 0, "low": 1}))
    assert_allclose(cohort.y[:, 1:], CLINICAL[cohort.outcome.label_columns[1:]].astype(float), 1e-6)
    output = run_mocat("data", "check", "cohort").stdout
    assert f"months and died: 64 samples, from {CLINICAL['months'].min():g} to" in output
    assert f"{DIED.sum():g} events and {64 - DIED.sum():g} censored" in output
    assert f"Number {VIABILITY}: 64 samples" in output
    assert "Clinical, so not shrunk like omics: clinical." in output


@pytest.mark.parametrize(
    ("event_values", "event"),
    [
        (DIED, "died"),
        (DIED.map({1: "TRUE", 0: "False"}), "died"),
        (STATUS_TEXT, {"column": "died", "value": "1:deceased"}),
        (DIED + 1, {"column": "died", "value": 2}),
        (1 - DIED, {"column": "died", "value": 0}),
    ],
)
def test_each_event_coding_is_parsed(event_values, event):
    assert_array_equal(
        load_cohort(SURVIVAL | {"event": event}, died=event_values).y[:, 1], DIED.dropna()
    )


def replace_one_cell(column, value):
    """Return the clinical `column` with `value` for sample s0-004."""
    return CLINICAL[column].astype(object).where(np.arange(72) != 4, value)


@pytest.mark.parametrize(
    ("labels", "columns", "message"),
    [
        (
            SURVIVAL,
            {"months": replace_one_cell("months", -3)},
            "'months' is a negative time (-3) for s0-004",
        ),
        (SURVIVAL, {"months": replace_one_cell("months", "2019-03-01")}, "2019-03-01"),
        (SURVIVAL, {"months": replace_one_cell("months", "inf")}, "months"),
        (SURVIVAL, {"months": 12}, "'months' is constant"),
        (SURVIVAL, {"months": CLINICAL["months"].where(DIED == 1)}, "censored samples, and leav"),
        (SURVIVAL, {"died": DIED + 1}, "'died' has 1.0, 2.0, which is ambiguous"),
        (SURVIVAL, {"died": replace_one_cell("died", 9)}, "the event column 'died' has 0, 1, 9"),
        (SURVIVAL, {"died": STATUS_TEXT}, 'event: {column: died, value: ["1:DECEASED"]}'),
        (SURVIVAL, {"died": DIED * (DIED.cumsum() < 7)}, "Too few events: 'died' has"),
        (SURVIVAL, {"died": 0}, "Too few events: 'died' has 0"),
        (SURVIVAL | {"event": "censored"}, {"censored": DIED}, "could mean the event or censored"),
        (SURVIVAL | {"event": {"column": "died", "value": "Dead"}}, {}, "no sample has the event"),
        ({"time": "months"}, {}, "survival needs both `time` and `event`"),
        (SURVIVAL | {"numeric": "months"}, {}, "'months' is named as an outcome twice"),
        (SURVIVAL | {"time": "age"}, {}, "'age' is the label, so it cannot be a feature"),
        (REGRESSION, {IC50: 0.1}, f"'{IC50}' is constant"),
        (REGRESSION, {IC50: replace_one_cell(IC50, ">10")}, ">10"),
        (REGRESSION, {IC50: CLINICAL["age"] / 10 + 3e6}, "differ only past their fifth digit"),
        (JOINT, {IC50: CLINICAL[IC50][:8]}, f"with a value of '{IC50}': a model needs 10"),
        (JOINT, {IC50: np.nan}, f"Only 0 training patients with a value of '{IC50}'"),
        (JOINT, {"grade": np.nan}, "No sample has a class in 'grade'"),
        (JOINT, {"months": np.nan, "died": np.nan}, "Too few events"),
        ({"column": VIABILITY}, {}, 'write `numeric: ["viability (%)"]` in place of `column`'),
        ({"column": "died"}, {}, "write `time: months` and `event: died` in place of `column`"),
        (
            {"column": "state"},
            {"state": STATUS_TEXT},
            'event: {column: state, value: ["1:DECEASED"]}',
        ),
    ],
)
def test_invalid_outcome_is_rejected_before_a_run_starts(labels, columns, message):
    assert message in get_error_message(
        "train", "--dataset", write_manifest(labels, **columns), "--holdout", "0"
    )
    assert not Path("mlflow.db").exists()


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"Months": 1.0}, "'Months' is the label"),
        ({"years": CLINICAL["months"] / 12}, "'rna:years' is a copy of the outcome 'months'"),
        ({"to_death": CLINICAL["months"].where(DIED == 1)}, "a copy of the outcome 'months'"),
        ({"alive": 1 - DIED}, "'rna:alive' is a copy of the outcome 'died'"),
        ({"nanomolar": CLINICAL[IC50] * 1e9}, f"a copy of the outcome '{IC50}'"),
    ],
)
def test_an_outcome_cannot_be_a_feature(feature, message):
    manifest = write_manifest(JOINT, GENES.assign(**feature))
    assert message in run_mocat("data", "check", manifest, status=1).stderr


def test_different_outcomes_have_different_task_tags():
    causes = DIED.map({0: "alive"}).fillna(CLINICAL["sex"].map({"F": "cancer", "M": "other"}))

    def get_task_tags(labels):
        outcome = load_cohort(labels, relapsed=DIED, cause=causes, stage=CLINICAL["grade"]).outcome
        return str(TaskSignature("mocat", outcome, ["rna"]).to_tags())

    distinct_label_specs = [
        {"column": "grade"},
        {"column": "stage"},
        REGRESSION,
        {"numeric": VIABILITY},
        SURVIVAL,
        SURVIVAL | {"event": "relapsed"},
        SURVIVAL | {"event": {"column": "cause", "value": "cancer"}},
        SURVIVAL | {"event": {"column": "cause", "value": ["cancer", "other"]}},
        JOINT,
        JOINT | {"column": "stage"},
    ]
    assert len(set(map(get_task_tags, distinct_label_specs))) == len(distinct_label_specs)
    assert get_task_tags(SURVIVAL) == get_task_tags(
        SURVIVAL | {"event": {"column": "died", "value": 1}}
    )


def test_labels_of_another_cohort_are_aligned_to_the_model_outcomes():
    model_cohort = load_cohort(JOINT)
    other_cohort = load_cohort({"numeric": [VIABILITY, "months", IC50]})
    y = model_cohort.outcome.encode_labels(
        convert_labels(other_cohort.labels, other_cohort.outcome, model_cohort.outcome)
    )
    assert_array_equal(y, model_cohort.y * [np.nan, 1, 1, np.nan, np.nan])
    with pytest.raises(MocatError, match="has no such outcome as the model's survival outcome"):
        read_labelled_cohort("cohort", model_cohort.schema).convert_labels(
            model_cohort.outcome.components[-1].outcome
        )


def test_exported_survival_cohort_round_trips():
    original = load_cohort(SURVIVAL, split=np.resize(["train", "test"], 72))
    write_cohort_directory(original, Path("exported"))
    reloaded = open_cohort("exported")
    assert (reloaded.compute_digest(), reloaded.clinical_views) == (
        original.compute_digest(),
        ["clinical"],
    )
    assert set(pd.read_csv("exported/input.csv")["clinical:sex"]) == {"F", "M"}


def test_holdout_preserves_the_event_fraction():
    cohort = load_cohort(SURVIVAL)
    assert cohort.y[create_holdout_split(cohort, 0.25, 0).is_test, 1].sum() == round(DIED.sum() / 4)
