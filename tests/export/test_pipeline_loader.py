"""A bundle, loaded as a scikit-learn pipeline."""

import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from support.commands import MODEL_URIS, QUICK_OPTIONS, REPOSITORY, read_csv_table, run_mocat

from mocat_mlops import Model
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.errors import MocatError
from mocat_mlops.export import module_state
from mocat_mlops.export.pipeline_loader import load_pipeline
from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.tracking.resolve import find_bundle

FIXTURES = REPOSITORY / "tests/fixtures"


def test_bundle_with_partial_preprocessing_settings_loads():
    model = Model(FIXTURES / "format1.onnx")
    assert model.pipeline()[-1].steps == model.info.settings["steps"]


def test_format_2_fixture_reproduces_stored_scores():
    for name in ("format1-project", "format2-bundle"):
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
    model = Model("format2.onnx")
    expected = read_csv_table("format2.expected.csv")["p_case"]
    np.testing.assert_allclose(model.predict("new")["p_case"], expected, atol=1e-5)


def test_a_loaded_pipeline_is_scored_and_refitted_on_the_labels(project, demo):
    pipeline = Model(MODEL_URIS[1]).pipeline()
    assert pipeline.classes_.tolist() == ["case", "control"]
    for scoring in ("accuracy", "roc_auc"):
        fold_scores = cross_val_score(pipeline, demo.values, demo.labels, scoring=scoring, cv=2)
        assert fold_scores.mean() > 0.6
    is_case = (demo.labels == "case").astype(int)
    assert pipeline.fit(demo.values, is_case).score(demo.values, is_case) > 0.6


def test_a_loaded_pipeline_matches_a_dataframes_columns_by_name(project):
    model = Model(MODEL_URIS[2])
    rows = read_csv_table("cohort/input.csv").set_index("sample")
    expected = model.predict(rows)[["p_case", "p_control"]]
    probabilities = model.pipeline().predict_proba(rows.iloc[:, ::-1])
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_unknown_member_metadata_is_ignored(project):
    info = Model(MODEL_URIS[2]).info
    members = {kind: metadata | {"added_later": 1} for kind, metadata in info.members.items()}
    loaded = load_pipeline(find_bundle(MODEL_URIS[2])[0], replace(info, members=members))
    assert [member.name for member in loaded[-1].estimators] == list(members)


def test_unknown_stored_type_is_named_in_the_error(project, monkeypatch):
    monkeypatch.delitem(module_state.STORED_TYPES, "mocat_mlops.Graph")
    with pytest.raises(MocatError, match=r"mocat_mlops\.Graph"):
        Model().pipeline()


def test_module_loads_while_tracing_proxy_classes_exist():
    proxy = type("Softmax", (torch.nn.Softmax,), {"__module__": torch.nn.Softmax.__module__})
    loaded = module_state.deserialize_module(module_state.serialize_module(torch.nn.Softmax(1)))
    assert type(loaded) is torch.nn.Softmax is not proxy


def test_serialized_mocat_size_is_within_the_parameter_count_estimate():
    rows = np.random.RandomState(0).randn(40, 3000)
    model = MocatClassifier(steps=10, members=1, components=0).fit(rows, np.arange(40) % 2)
    space = build_search_spaces(generate_cohort(), pairs=["members=1", "components=0"])["mocat"]
    assert len(module_state.serialize_module(model.head_)) < 4.4 * model.estimate_parameter_count(
        space, 1, 40, [3000]
    )


@pytest.mark.slow
def test_pipeline_matches_bundle_with_categories_genotypes_and_knn_imputation():
    with tarfile.open(FIXTURES / "format1-project.tar.xz") as archive:
        archive.extractall(filter="data")
    run_mocat(
        "train", "--dataset", "cohort", "--name", "new", *QUICK_OPTIONS, "--set", "impute=knn"
    )
    for suffix in ("", "-mmn", "-ensemble"):
        model = Model(f"registry:/new{suffix}/1")
        (block,) = read_rows(Path("new"), model.info.schema)
        rows = block.values.copy()
        rows[np.random.RandomState(0).rand(*rows.shape) < 0.1] = np.nan
        for row_index, column_slice in enumerate(model.info.schema.slices.values()):
            rows[row_index, column_slice] = np.nan
        expected = Bundle(find_bundle(f"registry:/new{suffix}/1")[0]).compute_outputs(rows)[0]
        np.testing.assert_allclose(model.pipeline().predict_proba(rows), expected, atol=1e-4)
