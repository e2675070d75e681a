"""The tags, notes and metrics that MLflow's UI shows. tests/e2e/test_ui.py uses a browser."""

import json
from pathlib import Path

from support.commands import find_runs, get_mlflow_client, read_csv_table

from mocat_mlops.stored_format import encode_record
from mocat_mlops.tracking.alias_history import AliasChange, read_alias_changes
from mocat_mlops.tracking.runs import DESCRIPTION_TAG, open_root_run
from mocat_mlops.tracking.store import open_store


def test_parent_run_has_the_result_and_every_run_has_a_description(project):
    (parent,) = find_runs("parent")
    name, number = parent.data.tags["model_to_use"].split("/")
    chosen_run = get_mlflow_client().get_run(
        get_mlflow_client().get_model_version(name, number).run_id
    )
    assert parent.data.metrics["test_auc_low"] == chosen_run.data.metrics["test_auc_low"]
    assert (
        f"its AUC is {chosen_run.data.metrics['test_auc']:.3f}" in parent.data.tags[DESCRIPTION_TAG]
    )
    assert "mocat-score" in get_mlflow_client().get_registered_model(name).description
    assert "not registered" in find_runs("model", "baseline")[0].data.tags[DESCRIPTION_TAG]
    trials = find_runs("trial", "mocat")
    assert all("lower is better" in run.data.tags[DESCRIPTION_TAG] for run in trials)
    chosen_trial_numbers = {
        run.info.run_name.split()[-1] for run in trials if "chosen" in run.data.tags
    }
    assert chosen_trial_numbers == set(
        find_runs("model", "mocat")[0].data.params["trials_used"].split(",")
    )

    logged_models = {model.name: model for model in get_mlflow_client().search_logged_models(["1"])}
    assert set(logged_models) == {
        model.name for model in get_mlflow_client().search_registered_models()
    }
    assert {
        metric.key: metric.value for metric in logged_models[name].metrics
    }.items() <= chosen_run.data.metrics.items()
    assert logged_models[name].metrics

    directory = Path("registry/runs", parent.info.run_id, "artifacts")
    files = [directory / "report.html", directory / "metrics.csv", *directory.glob("figures/*")]
    text = "".join(file.read_text() for file in files)
    assert not [
        sample for sample in read_csv_table("cohort/labels.csv")["sample"] if sample in text
    ]


def test_trainings_are_numbered_and_a_resumed_one_keeps_its_name(project):
    def open_run(job_id):
        with (
            open_store() as store,
            open_root_run(store, "train cohort", {}, "parent", job_id) as run,
        ):
            return run.name

    assert list(map(open_run, "aba")) == ["train cohort #2", "train cohort #3", "train cohort #2"]


def test_alias_change_tag_is_hidden_and_ordered_after_legacy_tags():
    visible_change = AliasChange("first", None, 1, "it was first")
    hidden_change = AliasChange("promote", 1, 2, "it is better")
    key, value = hidden_change.to_tag(previous_change_count=1)
    assert key.startswith("mlflow.")
    assert read_alias_changes(
        {key: value, "move.00001.a": json.dumps(encode_record(visible_change))}
    ) == [
        visible_change,
        hidden_change,
    ]
