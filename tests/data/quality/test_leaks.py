"""Detection of features that leak the outcome, and of constant views."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import yaml
from support.commands import get_error_message, run_mocat

from mocat_mlops.data.assembly import assemble_cohort
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.quality import leaks
from mocat_mlops.data.quality.covariate_codes import check_covariate_codes
from mocat_mlops.data.quality.leaks import find_leaks
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import LABEL_SEPARATOR
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival

SAMPLE_COUNT = 120
RNG = np.random.default_rng(0)
SAMPLES = [f"P{index:03}" for index in range(SAMPLE_COUNT)]
DAYS = RNG.exponential(700, SAMPLE_COUNT).round() + 1
IS_CASE = RNG.random(SAMPLE_COUNT) < 0.5
NOISE = RNG.normal(size=(SAMPLE_COUNT, 200))
AGE = RNG.integers(40, 80, SAMPLE_COUNT)
IS_RECORDED = RNG.random(SAMPLE_COUNT) < 0.35
OUTCOMES = {
    "classes": (Classification([], column="label"), np.where(IS_CASE, "case", "control")),
    "number": (Regression("days"), DAYS.astype(str)),
    "survival": (
        Survival("days", "died"),
        [f"{time}{LABEL_SEPARATOR}{event:d}" for time, event in zip(DAYS, IS_CASE, strict=True)],
    ),
}


def build_cohort(outcome_type, view, feature, levels=(), other_features=None):
    other_features = (
        (AGE[:, None] if view == "clinical" else NOISE)
        if other_features is None
        else other_features
    )
    values = np.column_stack([other_features, feature]).astype(np.float32)
    names = [*(f"g{index}" for index in range(other_features.shape[1])), "suspect"]
    coding = Coding(levels={"suspect": levels} if levels else {})
    outcome, labels = OUTCOMES[outcome_type]
    views = {view: View(names, SampleMatrix(SAMPLES, values), coding)}
    return assemble_cohort(
        "cohort", views, dict(zip(SAMPLES, labels, strict=True)), outcome=outcome
    )


def list_leak_names(*arguments, **options):
    cohort = build_cohort(*arguments, **options)
    return [leak.name for leak in find_leaks(cohort, np.ones(SAMPLE_COUNT, bool))]


@pytest.mark.parametrize(
    ("outcome_type", "view", "feature"),
    [
        ("classes", "clinical", np.where(IS_CASE, AGE, np.nan)),
        ("classes", "clinical", np.where(IS_CASE & IS_RECORDED, AGE, np.nan)),
        ("classes", "clinical", np.where(IS_CASE, AGE, 0)),
        ("classes", "rna", np.where(IS_CASE, AGE, np.nan)),
        ("classes", "rna", IS_CASE),
        ("survival", "clinical", np.where(IS_CASE, AGE, np.nan)),
        ("survival", "clinical", (DAYS / 365).round()),
        ("survival", "clinical", np.where(DAYS > 365, AGE, np.nan)),
        ("survival", "rna", (DAYS / 30).round()),
        ("survival", "rna", np.where(IS_CASE, DAYS, -1 - AGE)),
        ("classes", "clinical", np.where(IS_CASE & (AGE > 50), 6 + AGE % 4, 0)),
        ("classes", "covariates", np.where(IS_CASE & (AGE > 50), AGE, np.nan)),
        ("survival", "clinical", np.quantile(DAYS, 0.85) < DAYS),
        ("survival", "clinical", (AGE + DAYS / 365).round(1)),
        ("number", "rna", -np.log(DAYS)),
        ("number", "clinical", DAYS > 500),
        ("number", "clinical", DAYS * np.exp(NOISE[:, 0] / 30)),
        ("number", "clinical", np.where(DAYS > 500, AGE, np.nan)),
    ],
)
def test_a_leak_is_found_by_name(outcome_type, view, feature):
    assert list_leak_names(outcome_type, view, feature) == [f"leak:{view}:suspect"]


def test_unordered_categories_that_determine_the_class_are_a_leak():
    codes = np.where(IS_CASE, 1, 2 * IS_RECORDED)
    assert list_leak_names("classes", "clinical", codes, list("abc")) == ["leak:clinical:suspect"]


@pytest.mark.parametrize(
    ("outcome_type", "view", "feature"),
    [
        ("classes", "rna", 10 * IS_CASE + NOISE[:, 0]),
        ("classes", "clinical", 2 * IS_CASE + NOISE[:, 0]),
        ("survival", "clinical", IS_CASE & IS_RECORDED),
        ("classes", "clinical", IS_CASE & (AGE > 50)),
        ("survival", "clinical", AGE + NOISE[:, 0]),
        ("number", "clinical", np.log(DAYS) + NOISE[:, 0] / 2),
    ],
)
def test_a_strong_marker_is_not_a_leak(outcome_type, view, feature):
    assert list_leak_names(outcome_type, view, feature) == []


def test_a_mutation_that_defines_the_class_is_not_a_leak():
    assert list_leak_names("classes", "mutations", IS_CASE, other_features=NOISE > 1) == []


@pytest.mark.parametrize("outcome_type", OUTCOMES)
@pytest.mark.parametrize("view", ["clinical", "rna"])
def test_sparse_noise_has_no_leak(outcome_type, view):
    is_observed = np.random.default_rng(1).random(NOISE.shape) < np.linspace(0.02, 0.9, 200)
    assert (
        list_leak_names(
            outcome_type, view, AGE, other_features=np.where(is_observed, NOISE.round(), np.nan)
        )
        == []
    )


def write_cohort(rna=NOISE[:, :12], accept=(), **clinical_keys):
    columns = {"label": OUTCOMES["classes"][1], "age": AGE}
    columns["gleason"] = np.where(IS_CASE, 6 + AGE % 4, np.nan)
    pd.DataFrame(columns, SAMPLES).to_csv("labels.csv", index_label="sample")
    pd.DataFrame(rna, SAMPLES).add_prefix("g").to_csv("rna.csv", index_label="sample")
    clinical = {"file": "labels.csv", "columns": ["age", "gleason"], **clinical_keys}
    views = {"rna": "rna.csv", "clinical": clinical}
    manifest = {"labels": "labels.csv", "views": views, "accept": accept}
    Path("cohort.yaml").write_text(yaml.safe_dump(manifest))
    return "cohort.yaml"


def test_a_leak_stops_training_with_the_lines_that_remove_or_accept_it():
    message = get_error_message("train", "--dataset", write_cohort())
    assert "`drop_features: [gleason]`" in message
    assert '`accept: ["leak:clinical:gleason"]`' in message
    assert not Path("mlflow.db").exists()


def test_an_accepted_leak_is_still_reported():
    output = run_mocat("data", "check", write_cohort(accept=["leak:clinical:gleason"])).stdout
    assert "Accepted: Whether the feature 'clinical:gleason' is recorded" in output
    assert "Ready to train" in output


def test_drop_features_removes_a_leak():
    manifest = write_cohort(drop_features=["gleason"])
    assert open_cohort(manifest).schema.views["clinical"] == ["age"]
    assert "Ready to train" in run_mocat("data", "check", manifest).stdout


def test_view_present_only_for_cases_is_rejected():
    manifest = write_cohort(np.where(IS_CASE[:, None], NOISE[:, :12], np.nan), columns=["age"])
    assert "Having view 'rna' at all" in run_mocat("data", "check", manifest, status=1).stderr


def test_constant_view_fails_the_data_check():
    manifest = write_cohort(np.zeros((SAMPLE_COUNT, 12)), columns=["age"])
    assert "View 'rna' is constant" in run_mocat("data", "check", manifest, status=1).stderr


@pytest.mark.parametrize("levels", [["not done", "low", "high"], ["none", "cardiac", "cancer"]])
def test_a_placeholder_category_of_the_controls_is_a_leak(levels):
    codes = np.where(IS_CASE & (AGE > 50), 1 + AGE % 2, 0)
    assert list_leak_names("classes", "clinical", codes, levels) == ["leak:clinical:suspect"]


def test_a_marker_in_a_sparse_assay_is_not_a_leak():
    feature = np.where(IS_CASE & (AGE > 50), AGE, 0)
    assert list_leak_names("classes", "taxa", feature, other_features=NOISE[:, :40].clip(0)) == []


def test_a_wide_view_is_screened_in_small_chunks_too(monkeypatch):
    compute_agreement = Mock(wraps=leaks.compute_rank_agreement)
    monkeypatch.setattr(leaks, "compute_rank_agreement", compute_agreement)
    monkeypatch.setattr(leaks, "CHUNK_VALUE_COUNT", 20 * SAMPLE_COUNT)
    assert list_leak_names("number", "rna", np.log(DAYS)) == ["leak:rna:suspect"]
    assert compute_agreement.call_count < 5


@pytest.mark.parametrize("view", ["clinical", "covariates"])
def test_a_missing_value_code_in_a_covariate_is_rejected_until_accepted(view):
    cohort = build_cohort(
        "classes", view, np.where(IS_RECORDED, -999, AGE), other_features=NOISE[:, :12]
    )
    with pytest.raises(MocatError, match=rf"views.{view} .* `missing: \[-999\]`"):
        check_covariate_codes(cohort, view)
    check_covariate_codes(replace(cohort, accept=(f"missing_code:{view}:suspect",)), view)
