"""Reading, computing and assessing the published scores of `evaluate --compare`."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.readers.published_score import read_published_score
from mocat_mlops.errors import InputMismatchError, MocatError
from mocat_mlops.evaluation.published_score import assess_published_score, check_single_score
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression

COHORT = SimpleNamespace(
    name="lab",
    schema=Schema(
        {"rna": ["TP53", "EGFR"], "clinical": ["sex"]}, {"clinical": Coding({"sex": ["F", "M"]})}
    ),
    samples=["a", "b", "c", "d"],
    values=np.array([[1, 10, 0], [2, np.nan, 1], [3, 30, 1], [np.nan, np.nan, 0]], np.float32),
)


def read_score(text):
    Path("score.csv").write_text(text)
    return read_published_score(Path("score.csv"))


def compute_signature(rows, force=False):
    signature = read_score(f"feature,coefficient\n{rows}")
    return signature.compute_scores(COHORT, ["c", "b", "a", "d", "unknown"], force)


def test_a_signature_is_a_weighted_sum_that_accounts_for_missing_values():
    scores, coverage = compute_signature(
        "(Intercept),100\nrna:TP53,2\negfr,0.5\nsex=m,-0.5\nMYC,1\nKRAS,0\n"
    )
    np.testing.assert_array_equal(scores, [120.5, 113.5, 107, np.nan, np.nan])
    assert coverage == (4, ["MYC"], 0.25, pytest.approx(1 / 9))


def test_a_mostly_absent_signature_needs_force():
    with pytest.raises(InputMismatchError, match=r"lab lacks 1 of its 2 features .* 75%"):
        compute_signature("TP53,1\nMYC,-3\n")
    assert compute_signature("TP53,1\nMYC,-3\n", force=True).values[:3].tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("MYC,1\n", "none of its features"),
        ("sex,1\n", "Write it as 'sex=F'"),
        ("TP53=high,1\n", "is a number"),
        ("TP53,1\nTP53,2\n", "two rows have the feature 'TP53'"),
        ("TP53,1\nrna:TP53,2\n", "two columns hold 'rna:TP53'"),
        ("TP53,high\n", "not a finite number"),
        ("TP53,inf\n", "not a finite number"),
        ("TP53,1\nEGFR,\n", "'EGFR' has no coefficient"),
        ("TP53,0\n", "other than 0"),
    ],
)
def test_an_invalid_signature_is_rejected_with_its_cause(rows, message):
    with pytest.raises(MocatError, match=message):
        compute_signature(rows)


def test_a_table_needs_the_columns_of_one_kind_of_score():
    with pytest.raises(MocatError, match="feature and coefficient, or sample and score"):
        read_score("gene,weight\nTP53,1\n")


def test_scores_are_matched_by_sample_and_need_a_cohort_for_shared_ids():
    samples_by_cohort = {"first": ["007", "b"], "second": ["007"]}
    table = read_score("sample,score\nb,2\n007,1\nc,NA\n")
    np.testing.assert_array_equal(table.get_scores("first", ["007", "c"]).values, [1, np.nan])
    with pytest.raises(MocatError, match="Add a column 'cohort'"):
        table.check_unambiguous(samples_by_cohort)
    table = read_score("sample,cohort,score\n007,first,1\n007,second,5\n")
    table.check_unambiguous(samples_by_cohort)
    assert table.get_scores("second", ["007"]).values.tolist() == [5]


def test_a_score_is_neither_reoriented_nor_rescaled():
    scores, noise = np.random.default_rng(0).normal(size=(2, 60))
    groups = np.arange(60).astype(str)
    y = (scores + noise > 0) * 1
    for positive_code, positive in enumerate(["a", "b"]):
        outcome = Classification(["a", "b"], positive)
        estimates = assess_published_score(outcome, y, 1e4 * scores, groups).estimates
        assert list(estimates) == ["auc"]
        assert estimates["auc"].value == pytest.approx(roc_auc_score(y == positive_code, scores))
    estimates = assess_published_score(Regression("dose"), scores, 3 * scores, groups).estimates
    assert estimates["r2"].value == pytest.approx(r2_score(scores, 3 * scores))
    with pytest.raises(MocatError, match="one score for each patient"):
        check_single_score(Classification(list("abc")))
