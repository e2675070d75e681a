"""Migrations that keep a SQLite store's stored paths consistent with its files.

MLflow has no API for these updates, so they use SQL. Every migration is idempotent, so that it can
be repeated after the process is killed. The caller must hold the store's lock.
"""

import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from mocat_mlops.tracking.deletion_trigger import CREATE_TRIGGER_SQL, TRIGGER_NAME
from mocat_mlops.tracking.location import (
    MODEL_CARD_FILE,
    MODEL_DIRECTORY,
    REGISTRY_SOURCE_PATTERN,
    TRAINING_FILES,
    StoreLocation,
    query_database,
)
from mocat_mlops.tracking.staging import create_staging_directory

# Lists the version directories that this database created. No other directory is ever deleted, as
# another database, or an older copy of this one, may share registry/.
VERSION_DIRECTORY_TABLE = "mocat_version_folders"


@contextmanager
def _open_transaction(location: StoreLocation) -> Iterator[sqlite3.Connection]:
    assert location.database is not None
    with closing(sqlite3.connect(location.database, timeout=60)) as connection, connection:
        yield connection


def update_run_artifact_uris(location: StoreLocation, run_ids: list[str]) -> None:
    """Set the artifact URIs of `run_ids`, and of relocated experiments, to this `registry/`.

    A run inherits its experiment's artifact location. That is ./mlruns for an experiment created
    by `mlflow run`, and a server-only URI for one created by `mlflow ui`.
    """
    with _open_transaction(location) as connection:
        connection.executemany(
            "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?",
            [(location.get_artifact_directory(run_id).as_uri(), run_id) for run_id in run_ids],
        )
        connection.execute(
            "UPDATE experiments SET artifact_location = ?"
            " WHERE artifact_location LIKE 'file:%/registry/runs'",
            (location.runs_directory.as_uri(),),
        )


def update_logged_model_location(location: StoreLocation, model_id: str) -> None:
    """Set a logged model's artifact location to `registry/`, so `mlflow gc` needs no server."""
    with _open_transaction(location) as connection:
        connection.execute(
            "UPDATE logged_models SET artifact_location = ? WHERE model_id = ?",
            (location.get_artifact_directory(f"models/{model_id}").as_uri(), model_id),
        )


def store_version_directory(location: StoreLocation, staging_directory: Path, run_id: str) -> str:
    """Move `staging_directory` under `versions/`, which no run owns, and return the source URI."""
    table = VERSION_DIRECTORY_TABLE
    with _open_transaction(location) as connection:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (name TEXT PRIMARY KEY)")
        connection.execute(f"INSERT OR IGNORE INTO {table} VALUES (?)", (run_id,))
    version_directory = location.versions_directory / run_id
    location.versions_directory.mkdir(exist_ok=True)
    if version_directory.exists():  # A process was killed before it registered the version.
        shutil.rmtree(version_directory)
    staging_directory.rename(version_directory)
    return (version_directory / MODEL_DIRECTORY).as_uri()


def list_pending_migrations(location: StoreLocation) -> Iterator[Callable[[], None]]:
    """Yield a callable for each migration that the store needs. Iterating writes nothing."""
    assert location.database is not None
    fetch_rows = partial(query_database, location.database)
    if not fetch_rows("SELECT 1 FROM sqlite_master WHERE name = ?", TRIGGER_NAME):
        yield partial(_create_deletion_trigger, location)

    stale_run_rows = fetch_rows(
        "SELECT run_uuid FROM runs WHERE artifact_uri LIKE 'file:%/registry/runs/%'"
        " AND instr(artifact_uri, ?) != 1",
        f"{location.runs_directory.as_uri()}/",
    )
    if stale_run_ids := [run_id for (run_id,) in stale_run_rows]:
        yield partial(update_run_artifact_uris, location, stale_run_ids)

    source_rows = fetch_rows(
        "SELECT DISTINCT coalesce(storage_location, source) FROM model_versions"
        " WHERE current_stage IS NOT 'Deleted_Internal'"
    )
    referenced_names = set()
    for (source_uri,) in source_rows:
        source_match = REGISTRY_SOURCE_PATTERN.fullmatch(source_uri or "")
        if not source_match:
            continue
        owner_id = source_match["version"] or source_match["run"]  # a run ID, or models/<model ID>
        referenced_names.add(owner_id)
        root = (
            location.get_artifact_directory(owner_id)
            if "/" in owner_id
            else location.versions_directory / owner_id
        )
        model_directory = root / MODEL_DIRECTORY
        if model_directory.is_dir():
            if source_uri != model_directory.as_uri():
                yield partial(
                    _update_version_sources, location, source_uri, model_directory.as_uri()
                )
        elif (
            source_match["run"]
            and (location.get_artifact_directory(owner_id) / MODEL_DIRECTORY).is_dir()
        ):
            yield partial(_migrate_format_1_version, location, source_uri, owner_id)

    if fetch_rows("SELECT 1 FROM sqlite_master WHERE name = ?", VERSION_DIRECTORY_TABLE):
        created_names = {
            name for (name,) in fetch_rows(f"SELECT name FROM {VERSION_DIRECTORY_TABLE}")
        }
        for directory_name in created_names - referenced_names:
            yield partial(_delete_version_directory, location, directory_name)


def _create_deletion_trigger(location: StoreLocation) -> None:
    with _open_transaction(location) as connection:
        connection.execute(CREATE_TRIGGER_SQL)


def _update_version_sources(location: StoreLocation, old_uri: str, new_uri: str) -> None:
    with _open_transaction(location) as connection:
        connection.execute(
            "UPDATE model_versions SET storage_location = ?2, source = replace(source, ?1, ?2)"
            " WHERE coalesce(storage_location, source) = ?1",
            (old_uri, new_uri),
        )
        # `mlflow gc` skips a logged model only while a version's source is under its location.
        connection.execute(
            "UPDATE logged_models SET artifact_location = ?2 WHERE artifact_location = ?1",
            [uri.removesuffix(f"/{MODEL_DIRECTORY}") for uri in (old_uri, new_uri)],
        )


def _migrate_format_1_version(location: StoreLocation, source_uri: str, run_id: str) -> None:
    """Copy a format 1 version from its run's artifacts to `versions/`, and update its source.

    The original files remain, as a scoring process may be reading them.
    """
    assert location.database is not None
    # For an imported version, the `run_id` parameter identifies the run that trained the bundle.
    parent_rows = query_database(
        location.database,
        "SELECT value FROM tags WHERE key = 'mlflow.parentRunId' AND run_uuid ="
        " coalesce((SELECT value FROM params WHERE key = 'run_id' AND run_uuid = ?1), ?1)",
        run_id,
    )
    run_directory = location.get_artifact_directory(run_id)
    record_paths = [
        location.get_artifact_directory(parent_id) / file_name
        for (parent_id,) in parent_rows
        for file_name in TRAINING_FILES
    ]
    with create_staging_directory(location.staging_root) as staging_directory:
        shutil.copytree(run_directory / MODEL_DIRECTORY, staging_directory / MODEL_DIRECTORY)
        for path in filter(Path.is_file, [*record_paths, run_directory / MODEL_CARD_FILE]):
            shutil.copy(path, staging_directory)
        new_uri = store_version_directory(location, staging_directory, run_id)
        _update_version_sources(location, source_uri, new_uri)


def _delete_version_directory(location: StoreLocation, directory_name: str) -> None:
    if directory_name.isalnum() and (location.versions_directory / directory_name).exists():
        shutil.rmtree(location.versions_directory / directory_name)
    with _open_transaction(location) as connection:
        connection.execute(
            f"DELETE FROM {VERSION_DIRECTORY_TABLE} WHERE name = ?", (directory_name,)
        )
