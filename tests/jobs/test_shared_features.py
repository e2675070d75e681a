"""Training on the features shared with another cohort."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mocat_mlops import train
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.common.shared_features import restrict_to_shared_features

GENES = ["TP53", "HLA-A", "ENSG00000141510.18", "EGFR", "MYC", "KRAS", "BRAF", "PTEN"]


def write_table(path, columns, row_indices=range(12)):
    Path(path).parent.mkdir(exist_ok=True)
    values = np.random.RandomState(len(columns)).dirichlet(np.ones(len(columns)), len(row_indices))
    table = pd.DataFrame(
        values, pd.Index([f"s{index}" for index in row_indices], name="sample"), columns
    )
    table.to_csv(path)
    return table


@pytest.fixture
def cohort():
    write_table("local/rna.csv", GENES)
    write_table("local/protein.csv", ["a", "b", "c"], range(13))
    Path("local/labels.csv").write_text(
        "sample,label\n" + "".join(f"s{index},{'ab'[index % 2]}\n" for index in range(13))
    )
    return open_cohort("local")


def test_names_match_as_in_scoring_and_a_header_is_enough(cohort, caplog):
    write_table("external/RNA.csv", ["other", "ENSG00000141510.2", "HLA.A", "tp53"], row_indices=())
    restricted = restrict_to_shared_features(cohort, "external")
    assert restricted.schema.views == {"rna": GENES[:3]}
    assert "lacks them: protein" in caplog.text
    assert "s12" not in restricted.samples
    assert np.array_equal(restricted.values, cohort.values[np.array(cohort.samples) != "s12", 3:6])
    # Three of eight proportions no longer add up to 1.
    assert restricted.get_settings("rna").transform == "log_ratio"


def test_other_cohort_may_be_a_single_or_transposed_table(cohort):
    write_table("input.csv", ["rna:MYC", "protein:b", "KRAS"])
    assert restrict_to_shared_features(cohort, "input.csv").schema.columns == [
        "protein:b",
        "rna:MYC",
        "rna:KRAS",
    ]
    write_table("external/rna.csv", GENES[3:]).T.rename_axis("gene").to_csv("external/rna.csv")
    assert restrict_to_shared_features(cohort, "external").schema.views == {"rna": GENES[3:]}


@pytest.mark.parametrize(
    ("other_cohort", "message"), [("external", "feature_map"), ("absent", "no cohort")]
)
def test_cohort_without_shared_features_is_rejected(cohort, other_cohort, message):
    write_table("external/rna.csv", ["x", "y", "z"])
    with pytest.raises(MocatError, match=message):
        restrict_to_shared_features(cohort, other_cohort)


def test_names_are_matched_after_applying_the_other_feature_map(cohort):
    write_table("external/array.csv", ["p1", "p2", "p3", "p4"])
    Path("external/probes.csv").write_text("probe,gene\np1,MYC\np2,MYC\np3,PTEN\np4,CD4\n")
    Path("external/cohort.yaml").write_text(
        "views:\n  rna:\n    file: array.csv\n"
        "    feature_map: {file: probes.csv, from_column: probe, to_column: gene}\n"
    )
    assert restrict_to_shared_features(cohort, "external/cohort.yaml").schema.views == {
        "rna": ["MYC", "PTEN"]
    }


@pytest.mark.parametrize("other_cohort", ["external", {"rna": pd.DataFrame(columns=GENES[3:])}])
def test_the_python_api_trains_on_the_shared_features(cohort, other_cohort, monkeypatch):
    def raise_with_views(training_cohort, *_, **__):
        raise InterruptedError(training_cohort.schema.views)

    write_table("external/rna.csv", GENES[3:])
    monkeypatch.setattr("mocat_mlops.jobs.train.train_cohort", raise_with_views)
    with pytest.raises(InterruptedError) as error_info:
        train("local", shared_with=other_cohort)
    assert error_info.value.args == ({"rna": GENES[3:]},)
