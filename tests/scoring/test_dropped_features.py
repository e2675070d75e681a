"""Scoring lists unknown columns, but not the features that training dropped."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from mocat_mlops.data.core.name_hashes import ANY_NAME
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.loaders.aligned_views import read_aligned_views
from mocat_mlops.data.manifest.models import Manifest, ViewSpec

TRAINING_SCHEMA = Schema({"rna": ["a", "b", "c"], "snp": ["v1", "v2"]})


@pytest.fixture
def list_ignored(caplog):
    def match_and_read_log(schema, *extra_columns):
        caplog.clear()
        with caplog.at_level(logging.INFO, "mocat_mlops"):
            schema.match_columns(dict(enumerate([*schema.columns, *extra_columns])), "input.csv")
        return caplog.text.partition("features of this model: ")[2].strip()

    return match_and_read_log


def test_features_dropped_in_any_step_are_not_listed(list_ignored):
    schema = TRAINING_SCHEMA.select_features(np.array([0, 1, 3])).select_features(np.array([0, 2]))
    assert list_ignored(schema, "rna:b", "C", "snp:v2") == ""
    assert list_ignored(schema, "rna:b", "rna:v2", "notes") == "'rna:v2', 'notes'."


def test_a_view_that_stores_no_names_accepts_any_of_its_columns(list_ignored):
    schema = TRAINING_SCHEMA.select_features(np.array([0, 1, 2, 3]))
    coding = replace(schema.codings["snp"], dropped_features=ANY_NAME)
    schema = replace(schema, codings={"snp": coding})
    assert list_ignored(schema, "snp:v2", "rna:d", "notes") == "'rna:d', 'notes'."


@pytest.mark.parametrize(("columns", "is_listed"), [(("age",), False), ((), True)])
def test_columns_that_a_manifest_omits_are_not_listed(tmp_path, caplog, columns, is_listed):
    path = tmp_path / "clinical.csv"
    path.write_text("sample,age,os_days\nP1,60,300\nP2,70,400\n")
    manifest = Manifest(name="lab", views={"clinical": ViewSpec(file=path, columns=columns)})
    with caplog.at_level(logging.INFO, "mocat_mlops"):
        rows = read_aligned_views(manifest, Schema({"clinical": ["age"]}))
    assert rows.values.tolist() == [[60], [70]]
    assert ("os_days" in caplog.text) == is_listed
