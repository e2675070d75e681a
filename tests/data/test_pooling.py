"""The manifest key `cohorts`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import run_mocat
from support.pooled_cohorts import GENES, SURVIVAL_MANIFEST, generate_tables, write_cohort

from mocat_mlops.data.core.pooled_cohorts import format_pooling_notes
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.labelled_cohort import read_labelled_cohort
from mocat_mlops.data.loaders.source import list_pooled_cohorts
from mocat_mlops.data.pooling.features import CohortView, MatchedView
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.common.shared_features import restrict_to_shared_features
from mocat_mlops.settings.preprocessing import PreprocessingSettings

CLASS_MANIFEST = """\
labels: {file: clinical.csv, column: response}
views: {expression: expression.tsv.gz}
"""


@pytest.fixture
def first():
    return generate_tables("A", seed=1)


@pytest.fixture
def second():
    return generate_tables("B", 24, seed=2)


def write_pool(*tables, manifests=SURVIVAL_MANIFEST, extra=""):
    names = list("abc"[: len(tables)])
    manifests = [manifests] * len(names) if isinstance(manifests, str) else manifests
    for name, (clinical, expression), manifest in zip(names, tables, manifests, strict=True):
        write_cohort(name, clinical, expression, manifest)
    Path("pool.yaml").write_text(f"cohorts: [{', '.join(names)}]\n{extra}")
    return "pool.yaml"


def open_pool(*tables, **arguments):
    return open_cohort(write_pool(*tables, **arguments))


def to_frame(pool):
    return pd.DataFrame(pool.values, pool.samples, pool.schema.columns)


def describe_pool(pool):
    return " ".join(format_pooling_notes(pool.pooled_cohorts))


def rename_samples(tables, mapper):
    return tuple(table.rename(index=mapper) for table in tables)


def test_cohorts_are_pooled_on_shared_features_and_each_loss_is_counted(first, second):
    third = generate_tables("0", seed=3)
    expression = second[1].iloc[:, :4:-1].rename(columns=str.lower).assign(EXTRA=1.5) - 8
    pool = open_pool(first, (second[0].assign(grade=np.nan), expression), third)
    assert pool.schema.views["expression"] == GENES[5:]
    assert pool.samples == sorted(pool.samples)
    assert pool.sites.tolist() == ["c"] * 30 + ["a"] * 30 + ["b"] * 24
    frame = to_frame(pool)
    assert np.allclose(
        frame.loc[second[1].index, "expression:GENE7"], second[1]["GENE7"] - 8, atol=1e-5
    )
    assert np.allclose(frame.loc[third[0].index, "clinical:age"], third[0]["age"])
    assert frame["clinical:grade"].isna().tolist() == (pool.sites == "b").tolist()
    assert [exclusion.names for exclusion in pool.exclusions] == [(*GENES[:5], "EXTRA")]
    assert "b lacks 1 feature of view 'clinical' (grade); lacks 5 features" in describe_pool(pool)
    assert [member.assays["expression"].platform.differs for member in pool.pooled_cohorts] == [
        False,
        True,
        False,
    ]
    assert len(set(pool.groups)) == 84


def test_a_view_of_only_one_cohort_is_left_out(first, second):
    manifest = SURVIVAL_MANIFEST.rpartition("  clinical:")[0]
    pool = open_pool(first, second, manifests=[SURVIVAL_MANIFEST, manifest])
    assert list(pool.schema.views) == ["expression"]
    assert describe_pool(pool) == "b lacks view 'clinical'."
    assert pool.exclusions[0].view == "clinical"


def test_times_and_category_levels_are_converted(first, second):
    clinical = second[0].rename(columns={"os_days": "os_years"})
    clinical["os_years"] /= 365.25
    clinical["debulking"] = ["Suboptimal", "none", "OPTIMAL"] * 8
    manifests = [SURVIVAL_MANIFEST, SURVIVAL_MANIFEST.replace("os_days", "os_years")]
    pool = open_pool(first, (clinical, second[1]), manifests=manifests)
    assert np.allclose(pool.y[:, 0], [*first[0]["os_days"], *second[0]["os_days"]])
    levels = pool.schema.get_coding("clinical").levels["debulking"]
    codes = to_frame(pool)["clinical:debulking"].astype(int)
    assert [levels[code] for code in codes[30:33]] == ["suboptimal", "none", "optimal"]
    assert "converted to days; has levels of 'debulking' that no other" in describe_pool(pool)


def test_joint_outcomes_are_converted_with_delayed_entry_in_one_cohort(first, second):
    manifest = CLASS_MANIFEST.replace(
        "}", ", time: os_days, event: {column: vital_status, value: deceased}}", 1
    )
    clinical = second[0].assign(entry_days=0.5, response=second[0]["response"].str.upper())
    clinical.loc["B000", "response"] = None
    manifests = [manifest, manifest.replace("time:", "entry: entry_days, time:")]
    pool = open_pool(first, (clinical, second[1]), manifests=manifests)
    cells = np.array([label.split("\t") for label in pool.labels])
    assert set(cells[:, 0]) == {"resistant", "sensitive", ""}
    assert cells[:, 3].astype(float).tolist() == [0] * 30 + [0.5] * 24


def test_unstated_time_units_that_differ_are_refused(first, second):
    tables = [
        (clinical.assign(time=clinical.pop("os_days") / divisor), expression)
        for (clinical, expression), divisor in ((first, 1), (second, 365))
    ]
    with pytest.raises(MocatError, match="add `time_unit`"):
        open_pool(*tables, manifests=SURVIVAL_MANIFEST.replace("os_days", "time"))


def test_a_clinical_variable_in_two_units_is_refused_unless_accepted(first, second):
    second[0]["age"] *= 365
    with pytest.raises(MocatError, match="'age' seems to be in different units"):
        open_pool(first, second)
    assert open_cohort("pool.yaml", accept=["value_scale:age"]).accept == ("value_scale:age",)


def test_other_class_names_are_refused_until_the_manifest_renames_them(first, second):
    second[0]["response"] = second[0]["response"].replace("sensitive", "responder")
    with pytest.raises(MocatError, match="one class may have several names"):
        open_pool(first, second, manifests=CLASS_MANIFEST)
    classes = ", classes: {sensitive: responder, resistant: resistant}, positive: resistant}"
    Path("b/cohort.yaml").write_text(CLASS_MANIFEST.replace("}", classes, 1))
    outcome = open_cohort("pool.yaml").outcome
    assert (outcome.classes, outcome.positive) == (["resistant", "sensitive"], "resistant")


@pytest.mark.parametrize("manifest", [SURVIVAL_MANIFEST, CLASS_MANIFEST], ids=["time", "classes"])
def test_cohorts_that_are_numbered_alike_have_distinct_patients(first, manifest):
    other = generate_tables("A", seed=2)
    other[0]["response"] = first[0]["response"]
    pool = open_pool(first, other, manifests=manifest)
    assert (pool.samples[0], pool.samples[-1]) == ("a/A000", "b/A029")
    assert len(set(pool.groups)) == 60


def test_a_patient_in_two_cohorts_is_one_group(first, second):
    noise = np.random.default_rng(0).normal(0, 0.2, len(GENES))
    second[1].loc["B000"] = first[1].loc["A005"] + noise
    second[0].loc["B001"] = first[0].loc["A006"]
    first = rename_samples(first, {"A007": "TCGA-13-0804"})
    second = rename_samples(second, {"B001": "A006", "B002": "TCGA.13.0804"})
    counts = (2 ** second[1]).round()
    pool = open_pool(first, (second[0], counts))
    assert {entry.samples for entry in pool.related} == {
        ("A005", "B000"),
        ("a/A006", "b/A006"),
        ("TCGA-13-0804", "TCGA.13.0804"),
    }
    assert len(set(pool.groups)) == 51
    assert "on another scale (linear); shares 3 patients with a" in describe_pool(pool)


def test_variants_are_matched_by_their_alleles():
    def build_view(alleles):
        values = np.array([[0, 0, 1]], np.float32)
        return CohortView(["x", "y", "z"], values, Coding(alleles=alleles), PreprocessingSettings())

    copies = {"a": build_view(["A/G", "C/T", "A/C"]), "b": build_view(["A/G", "T/C", "A/T"])}
    view = MatchedView("snps", copies)
    assert view.build_values("b").tolist() == [[0, 2]]
    assert view.list_absent_features("b") == ["z"]


def test_a_gene_that_a_mutation_file_does_not_list_is_zero():
    def build_view(features):
        coding = Coding(layout={"presence": True})
        return CohortView(features, np.ones((1, 2), np.float32), coding, PreprocessingSettings())

    view = MatchedView("maf", {"a": build_view(["x", "y"]), "b": build_view(["z", "x"])})
    assert view.build_values("b").tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cohorts: [a]", "two or more"),
        ("cohorts: [a, b]\nid_length: 3", "id_length: a manifest with `cohorts` cannot have it"),
        ("cohorts: [a, c]", "c is not a directory or a manifest"),
        ("cohorts: [a, a/cohort.yaml]", "listed twice"),
        ("cohorts: [a, pool.yaml]", "pools cohorts too"),
        ("cohorts: [a, b]", "need the same outcomes"),
    ],
)
def test_invalid_pool_is_refused(first, second, text, message):
    write_pool(first, second, manifests=[SURVIVAL_MANIFEST, CLASS_MANIFEST])
    Path("pool.yaml").write_text(text)
    with pytest.raises(MocatError, match=message):
        open_cohort("pool.yaml")


def test_cohorts_with_other_feature_names_are_refused(first, second):
    with pytest.raises(MocatError, match="share no feature of view 'expression'"):
        open_pool(first, (second[0], second[1].add_prefix("probe_")))


@pytest.mark.slow
def test_init_drafts_a_pool_that_other_commands_read(first, second):
    write_cohort("study/x/data", *first)
    write_cohort("study/y/data", second[0], second[1].iloc[:, 2:])
    run_mocat("data", "init", "study/x/data", "study/y/data", "-o", "study/pool.yaml")
    assert list(list_pooled_cohorts("study/pool.yaml")) == ["x/data", "y/data"]
    assert list_pooled_cohorts("study/x/data") is None
    assert "y/data lacks 2 features" in run_mocat("data", "check", "study/pool.yaml").stdout
    cohort = restrict_to_shared_features(open_cohort("study/x/data"), "study/pool.yaml")
    assert cohort.schema.views["expression"] == GENES[2:]
    labelled = read_labelled_cohort("study/pool.yaml", cohort.schema)
    assert labelled.subgroups["site"]["B000"] == "y/data"


def test_init_of_a_parent_directory_lists_its_cohorts(first, second):
    write_cohort("study/1", *first)
    write_cohort("study/null", *second)
    run_mocat("data", "init", "study")
    assert list(list_pooled_cohorts("study")) == ["1", "null"]
