"""Promotion rules, rollback, and the export and import of model versions."""

import json
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import onnx
import pandas as pd
import pytest
from support.commands import (
    MODEL_URIS,
    QUICK_OPTIONS,
    REPOSITORY,
    find_runs,
    get_error_message,
    get_mlflow_client,
    get_model_aliases,
    read_csv_table,
    run_mocat,
    run_score_command,
)
from support.projects import copy_project, strengthen_test_markers

from mocat_mlops import Model
from mocat_mlops.bundle import checksum
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.jobs import promotion_rules
from mocat_mlops.jobs.common.registration import create_pending_version
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.settings.policy import Policy, read_policy
from mocat_mlops.tracking.alias_history import get_user_name
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.task_signature import TaskSignature

FIXTURES = REPOSITORY / "tests/fixtures"


@pytest.fixture(scope="module")
def project_with_poor_version(trained, tmp_path_factory):
    """Return a project directory whose version 2 was trained on shuffled labels."""
    directory = tmp_path_factory.mktemp("two") / "project"
    copy_project(trained.directory, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        shutil.copytree("cohort", "shuffled")
        labels = read_csv_table("cohort/labels.csv")
        labels["label"] = np.random.default_rng(0).permutation(labels["label"])
        labels.to_csv("shuffled/labels.csv", index=False)
        run_mocat("train", "--dataset", "shuffled", *QUICK_OPTIONS)
    return directory


@pytest.fixture
def two_versions(project_with_poor_version, tmp_path):
    copy_project(project_with_poor_version, tmp_path)


def get_history():
    return run_mocat("models", "history", "mocat").stdout


def test_worse_version_is_blocked_until_forced_and_can_be_rolled_back(two_versions):
    original_scores = run_score_command()
    message = get_error_message("models", "promote", "mocat", "2", "--on", "cohort")
    assert "Rule log_loss failed" in message
    assert "60 patients of cohort that neither was trained on" in message
    for options_without_reason in (["--force"], ["--force", " "], ["--force", "--on=cohort"]):
        get_error_message("models", "promote", "mocat", "2", *options_without_reason, status=2)
    assert get_model_aliases()["prod"] == 1
    run_mocat("models", "promote", "mocat", "2", "--on", "cohort", "--force", "a fire drill")
    assert f"{get_user_name()}  force  1 -> 2  a fire drill" in get_history()
    assert "log_loss: failed" in get_history()
    assert "now version 1 (it was version 2)" in run_mocat("models", "rollback", "mocat").stdout
    assert run_score_command().equals(original_scores)
    assert "no move to undo" in get_error_message("models", "rollback", "mocat")
    assert [line.split()[2] for line in get_history().splitlines() if line[0] != " "] == [
        "first",
        "force",
        "rollback",
    ]


def test_a_better_version_passes_and_too_few_patients_are_not_assessed(two_versions):
    labels = read_csv_table("cohort/labels.csv")
    few_test_labels = labels.drop(labels.query("split == 'test'").index[5:])
    few_test_labels.to_csv("cohort/few.csv", index=False)
    Path("few.yaml").write_text("labels: cohort/few.csv\nviews: {rna: cohort/rna.csv}")
    Path("registry/policy.yaml").write_text("require_assessment: true")
    assert "Rule require_assessment failed: 5 patients" in get_error_message(
        "models", "promote", "mocat", "--on", "few.yaml"
    )
    Path("registry/policy.yaml").write_text("min_patient: 2")
    assert "Did you mean 'min_patients'" in get_error_message("models", "promote", "mocat")
    Path("registry/policy.yaml").unlink()
    message = get_error_message("models", "promote", "mocat", "--on", "few.yaml")
    assert "Rule beats_base_rates failed: it is not shown to be as good as prod" in message
    run_mocat("models", "promote", "mocat", "--on", "few.yaml", "--force", "new batch")
    assert "1 -> 2  new batch" in get_history()
    assert "log_loss: not assessed: 5 patients" in get_history()
    assert "passed: 0." in run_mocat("models", "promote", "mocat", "1", "--on", "cohort").stdout


def test_shipped_policy_file_equals_the_defaults():
    assert read_policy(REPOSITORY / "registry/policy.yaml").to_dict() == Policy().to_dict()
    Path("empty.yaml").write_text("---\n# min_patients: 5\n")
    assert read_policy(Path("empty.yaml")).to_dict() == Policy().to_dict()


def import_modified_bundle(uri=MODEL_URIS[0], **changes):
    """Import the bundle at `uri` again, with `changes` applied to its metadata."""
    model = onnx.load(find_bundle(uri)[0])
    info = replace(Model(uri).info, **changes).to_json()
    onnx.helper.set_model_props(
        model, {"mocat": info, checksum.CHECKSUM_KEY: checksum.PLACEHOLDER_DIGEST}
    )
    Path("changed.onnx").write_bytes(checksum.add_checksum(model.SerializeToString()))
    return run_mocat("models", "import", "changed.onnx")


def test_version_with_incompatible_inputs_or_classes_is_blocked(project):
    info = Model().info
    import_modified_bundle(views=info.views | {"rna": ["BRAND_NEW", *info.views["rna"][1:]]})
    assert (
        "min_inputs_present failed: prod's files lack 1 of its 120 inputs in view 'rna' (BRAND"
        in (get_error_message("models", "promote", "mocat"))
    )
    import_modified_bundle(usual=info.usual | {"rna": info.usual["rna"] | {"values": [0, 9000]}})
    assert "same_scale failed: it expects values of about 0 to 9000" in get_error_message(
        "models", "promote", "mocat"
    )
    other_outcome = Classification.from_labels("xy")
    # Simulate a manual registration, which skips the check for name conflicts.
    get_mlflow_client().set_registered_model_tag(
        "mocat",
        "task_id",
        TaskSignature("mocat", other_outcome, list(info.views)).to_tags()["task_id"],
    )
    import_modified_bundle(outcome=other_outcome)
    assert "same_classes failed: it has classes x, y" in get_error_message(
        "models", "promote", "mocat"
    )
    assert get_model_aliases() == {"prod": 1, "candidate": 4}


def test_first_prod_version_must_beat_the_null_model(project):
    no_case_scores = [[0.45] * 40, [0.99] * 100]  # Low log loss, but no case is predicted.
    result = import_modified_bundle(name="new", conformal=no_case_scores)
    assert (
        "new/1 stays a candidate: out of fold it found no patient of class 'case'" in result.stderr
    )
    chance_level_scores = [[0.45, 0.56] * 35] * 2
    assert (
        "not clearly below"
        in import_modified_bundle(name="new", conformal=chance_level_scores).stderr
    )
    assert get_model_aliases("new") == {"candidate": 2}
    assert "mocat models promote new 2" in get_error_message(
        "score", "--model", "new/prod", "cohort"
    )
    for latest_version in (3, 4):
        import_modified_bundle(name="new")
        assert get_model_aliases("new") == {"prod": 3, "candidate": latest_version}


def test_null_model_check_fails_for_one_true_positive_or_weak_signal_in_few_groups(trained):
    def get_null_model_failure(conformal, **provenance):
        modified_info = replace(info, conformal=conformal, provenance=info.provenance | provenance)
        return create_pending_version(
            "name", SimpleNamespace(id="run"), modified_info, Path()
        ).null_model_failure

    info = Bundle(next(trained.directory.rglob("model.onnx"))).info
    assert "found 1 of 40 in class 'case'" in get_null_model_failure(
        [[0.45] * 39 + [0.6], [0.99] * 100]
    )
    weak_scores = [[0.4, 0.62, 0.62] * 23] * 2
    assert get_null_model_failure(weak_scores) is None
    assert get_null_model_failure(weak_scores, train_groups="14")


def test_model_of_shuffled_labels_is_reported_not_to_beat_the_null_model(two_versions):
    assert get_mlflow_client().get_model_version("mocat", "2").tags["beats_base_rates"] == "false"
    report = get_mlflow_client().download_artifacts(
        find_runs("parent")[-1].info.run_id, "report.html", "."
    )
    for expected in ("MOCAT stays a candidate", "Sensitivity to case"):
        assert expected in Path(report).read_text()


def test_a_class_that_is_never_predicted_is_named():
    probabilities = np.array([[0.6, 0.3, 0.1], [0.3, 0.6, 0.1], [0.5, 0.1, 0.4]] * 2)
    warning = Classification.from_labels("abc").get_prediction_warning(probabilities)
    assert warning == "predicts 'c' for none of these patients"


def test_rollback_reverts_alias_changes_made_by_mocat_or_mlflow(project):
    for _ in range(3):
        import_modified_bundle()
    for version in "23":
        run_mocat("models", "promote", "mocat", version)
    assert "already" in run_mocat("models", "promote", "mocat", "3").stdout
    get_mlflow_client().set_registered_model_alias("mocat", "prod", "4")
    get_mlflow_client().delete_model_version("mocat", "2")
    for expected in (3, 1):
        run_mocat("models", "rollback")
        assert get_model_aliases()["prod"] == expected


def test_bundle_with_a_flipped_bit_is_rejected_by_every_command(two_versions):
    path, _ = find_bundle("registry:/mocat/2")
    content = bytearray(path.read_bytes())
    weights = max(
        onnx.load(path).graph.initializer, key=lambda tensor: len(tensor.raw_data)
    ).raw_data
    content[content.index(weights) + 400] ^= 1
    path.write_bytes(content)
    assert "bundle_intact failed" in get_error_message(
        "models", "promote", "mocat", "2", "--force", "please"
    )
    for command in (["score", "cohort", "--model"], ["models", "import"]):
        assert "checksum" in get_error_message(*command, path)
    assert "checksum" in get_error_message("models", "export", "mocat/2", "out.onnx")
    assert not Path("out.onnx").exists()


def test_unreadable_prod_blocks_promotion_and_rollback(two_versions):
    find_bundle(MODEL_URIS[0])[0].write_bytes(b"")
    assert "prod_readable failed" in get_error_message("models", "promote", "mocat")
    run_mocat("models", "promote", "mocat", "--force", "prod is broken")
    assert "Cannot roll back to version 1" in get_error_message("models", "rollback")


def test_imported_model_with_unknown_training_patients_never_passes_comparison(two_versions):
    external_provenance = {"dataset": "elsewhere"}
    import_modified_bundle("registry:/mocat/2", provenance=external_provenance)
    assert "log_loss failed" in get_error_message("models", "promote", "mocat", "--on", "cohort")
    import_modified_bundle(provenance=external_provenance)
    assert "may have been trained on" in get_error_message(
        "models", "promote", "mocat", "--on", "cohort"
    )


def test_error_containing_a_sample_id_is_printed_but_not_stored(project):
    preprocessing = Model().info.preprocessing
    import_modified_bundle(
        preprocessing=preprocessing | {"rna": preprocessing["rna"] | {"transform": "log"}}
    )
    result = run_mocat("models", "promote", "mocat", "--on", "cohort", "--force", "é" * 900)
    assert "Sample 'synthetic-" in result.stderr
    assert "synthetic-" not in get_history()
    assert max(map(len, get_mlflow_client().get_registered_model("mocat").tags.values())) < 5000
    revert_result = run_mocat(
        "models", "promote", "mocat", "1", "--on", "cohort", "--force", "back"
    )
    assert "prod refuses the cohort, so it must beat the null model" in revert_result.stdout
    assert "Sample 'synthetic-" in revert_result.stderr
    assert "synthetic-" not in get_history()


@pytest.mark.slow
def test_exported_bundle_scores_identically_in_another_store(project, monkeypatch):
    expected = [run_score_command(model=model) for model in MODEL_URIS[::2]]
    run_mocat("models", "export", MODEL_URIS[0], "plain")
    for protected_path in ("mlflow.db", "cohort/rna.csv", find_bundle(MODEL_URIS[1])[0]):
        assert "not an earlier export" in get_error_message(
            "models", "export", MODEL_URIS[0], protected_path
        )
    assert "--include-patients" in get_error_message("models", "export", MODEL_URIS[2], "all.onnx")
    run_mocat("models", "export", MODEL_URIS[2], "all.onnx", "--include-patients")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere/mlflow.db")
    assert "version 1: candidate and prod" in run_mocat("models", "import", "plain").stdout
    assert "another task" in get_error_message("models", "import", "all.onnx", "--name", "mocat")
    run_mocat("models", "import", "all.onnx")
    for model, expected_scores in zip(MODEL_URIS[::2], expected, strict=True):
        pd.testing.assert_frame_equal(run_score_command(model=model), expected_scores)
    assert "is not known" in run_mocat("evaluate", "cohort").stderr
    newer_format_model = onnx.load("all.onnx")
    onnx.helper.set_model_props(newer_format_model, {"mocat": json.dumps({"format": 3})})
    onnx.save(newer_format_model, "newer.onnx")
    assert "format 3" in get_error_message("models", "import", "newer.onnx")


def test_format1_bundle_reproduces_its_recorded_predictions(project):
    run_mocat("models", "import", FIXTURES / "format1.onnx", "--name", "kept")
    predictions = run_score_command(FIXTURES / "format1.input.csv", "registry:/kept/prod")
    expected = read_csv_table(FIXTURES / "format1.expected.csv").drop(columns="model")
    expected = expected.fillna({"warnings": ""})
    pd.testing.assert_frame_equal(predictions[list(expected)], expected, atol=1e-5)


def test_format1_store_supports_scoring_serving_and_promotion(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with tarfile.open(FIXTURES / "format1-store.tar.xz") as archive:
        archive.extractall(filter="data")
    input_path = FIXTURES / "format1.input.csv"
    expected = read_csv_table(FIXTURES / "format1.expected.csv")
    np.testing.assert_allclose(
        run_score_command(input_path)["p_case"], expected["p_case"], atol=1e-5
    )
    assert len(run_mocat("models", "list").stdout.splitlines()) == 4
    assert "first  - -> 1" in get_history()
    for model in MODEL_URIS:
        assert run_score_command(input_path, model, "--explain")["top_features"].notna().any()
        pyfunc_model = mlflow.pyfunc.load_model(
            get_mlflow_client().get_model_version(Model(model).info.name, "1").source
        )
        np.testing.assert_allclose(
            pyfunc_model.predict(read_csv_table(input_path))["p_case"],
            run_score_command(input_path, model)["p_case"],
        )
    run_mocat("models", "import", FIXTURES / "format1.onnx")
    run_mocat("models", "promote", "mocat", "2")


def test_survival_comparison_is_not_assessed_without_events(monkeypatch):
    sample_ids = np.arange(30).astype(str)
    risk = np.linspace(-1, 1, 30)[:, None]
    cohort_predictions = SimpleNamespace(
        **dict.fromkeys(("samples", "groups"), sample_ids),
        cohort="early",
        excluded_samples={},
        exclusions=(),
        y=np.c_[np.arange(30.0), np.zeros(30)],
        predictions=risk,
        is_seen=np.zeros(30, bool),
        has_training_record=True,
        drift=SimpleNamespace(rejections={}),
    )
    monkeypatch.setattr(promotion_rules, "predict_cohort", lambda *_: cohort_predictions)
    bundle = SimpleNamespace(info=SimpleNamespace(outcome=Survival("t", "e")))
    candidates = [promotion_rules.PromotionCandidate(bundle, None)] * 2
    assert (
        promotion_rules._compare_on_cohort(*candidates, "early", Policy())[0].result
        == promotion_rules.NOT_ASSESSED
    )
    cohort_predictions.y[::2, 1] = 1
    assert (
        promotion_rules._compare_on_cohort(*candidates, "early", Policy())[0].result
        == promotion_rules.PASSED
    )


def test_without_prod_a_version_must_beat_the_null_model_on_the_cohort(two_versions):
    strengthen_test_markers()
    get_mlflow_client().delete_registered_model_alias("mocat", "prod")
    assert "cannot score nowhere" in get_error_message(
        "models", "promote", "mocat", "1", "--on", "nowhere"
    )
    message = get_error_message("models", "promote", "mocat", "2", "--on", "cohort")
    assert "failed: there is no prod, so it must beat the null model on 60 patients" in message
    assert (
        "passed: there is no"
        in run_mocat("models", "promote", "mocat", "1", "--on", "cohort").stdout
    )
