"""A SQLite store, read by SQL and by MLflow's client."""

import json
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from support.commands import (
    BIN_DIRECTORY,
    REPOSITORY,
    get_error_message,
    get_mlflow_client,
    run_mocat,
)
from support.projects import copy_project

from mocat_mlops.tracking import sqlite_reader
from mocat_mlops.tracking.alias_history import AliasChange


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    with chdir(directory):
        for name in ("b", "a", "a"):
            run_mocat(
                "models", "import", REPOSITORY / "tests/fixtures/format1.onnx", "--name", name
            )
    return directory


@pytest.fixture(autouse=True)
def store(original_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(original_directory, tmp_path / "a store é #1 100%?"))
    run_mocat("models", "tidy")


def test_sql_reader_and_mlflow_client_give_the_same_output(monkeypatch):
    mlflow_client = get_mlflow_client()
    mlflow_client.create_registered_model("Other")
    for _ in range(11):
        mlflow_client.create_model_version("Other", "elsewhere", tags={"cv_auc": "0.5"})
    mlflow_client.delete_model_version("Other", "3")
    for alias in ("prod", "champion"):
        mlflow_client.set_registered_model_alias("a", alias, "2")
    mlflow_client.set_registered_model_tag(
        "b", *AliasChange("force", 1, 1, "é", {"rule": "failed"}).to_tag(1)
    )
    mlflow_client.rename_registered_model("b", "renamed")
    mlflow_client.register_prompt("hidden", "a prompt")

    def collect_outputs(expected_class_name):
        with sqlite_reader.open_registry_reader() as reader:
            assert type(reader).__name__ == expected_class_name
            versions = [(version, dict(tags)) for version, tags in reader.list_versions().items()]
        histories = [
            run_mocat("models", "history", name).stdout for name in ("a", "renamed", "Other")
        ]
        unknown_name_error = get_error_message("models", "history", "renamde")
        return versions, run_mocat("models", "list").stdout, *histories, unknown_name_error

    sql_outputs = collect_outputs("SqliteReader")
    monkeypatch.setattr(sqlite_reader, "TESTED_SCHEMA_REVISION", "another")
    assert collect_outputs("Registry") == sql_outputs
    assert len(sql_outputs[0]) == 13
    for expected in ("champion", "not recorded", "rule: failed", "Did you mean 'renamed'"):
        assert expected in json.dumps(sql_outputs)


def test_reading_a_moved_store_updates_its_paths(monkeypatch):
    moved_directory = Path.cwd().rename(Path.cwd().with_name("moved"))
    monkeypatch.chdir(moved_directory)
    with (
        sqlite_reader.open_registry_reader() as first,
        sqlite_reader.open_registry_reader() as second,
    ):
        assert [type(reader).__name__ for reader in (first, second)] == ["Registry", "SqliteReader"]
    assert (
        get_mlflow_client().get_model_version("a", "1").source.startswith(moved_directory.as_uri())
    )


@pytest.mark.parametrize(
    ("command", "excluded_module"),
    [("list", "numpy"), ("history a", "numpy"), ("show a 1", "pyarrow")],
)
def test_read_commands_do_not_import_large_libraries(command, excluded_module):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        BIN_DIRECTORY / "mocat",
        "models",
        *command.split(),
    ]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "sqlite3" in imported_modules
    assert not imported_modules & {"mlflow", "pandas", "torch", excluded_module}
