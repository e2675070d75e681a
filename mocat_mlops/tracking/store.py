"""Opening, creating and locking the MLflow store, and translating its errors."""

import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import BaseFileLock, FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from mocat_mlops.environment import override_environment
from mocat_mlops.errors import MocatError
from mocat_mlops.files import write_atomically
from mocat_mlops.tracking.location import StoreLocation, has_legacy_mlruns
from mocat_mlops.tracking.store_migration import list_pending_migrations

log = logging.getLogger(__name__)

CONNECTION_TIMEOUT_SECONDS = 6  # for the first request, which only tests the connection
REQUEST_TIMEOUT_SECONDS = 10
MLFLOW_ENVIRONMENT_DEFAULTS = {
    # With MLflow's defaults, a request to a server that is down blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": str(REQUEST_TIMEOUT_SECONDS),
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "120",
    # MLflow prints each run's URL on standard output.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Store:
    """An open MLflow store. Opening one creates or migrates a SQLite database as needed."""

    def __init__(self, location: StoreLocation, writing: bool) -> None:
        self.location = location
        backends = (
            [location, location.separate_registry] if location.separate_registry else [location]
        )
        for backend in backends:
            if not backend.database:
                _check_connection(backend)
            elif (writing or not backend.exists()) and not backend.is_writable():
                raise MocatError(
                    f"Cannot write to the MLflow store {backend}: it is read-only for this user."
                    " Use a copy of its directory, or set MLFLOW_TRACKING_URI to another store."
                )
            elif not backend.exists():
                _create_database(backend)
        self.client = _create_client(location)
        if location.registry_location.database:
            # This query raises if another version of MLflow wrote the schema.
            self.client.search_registered_models(max_results=1)
        for backend in backends:
            # A reader migrates only if the lock is free, and otherwise reads the store unmigrated.
            with nullcontext() if writing else suppress(OSError, sqlite3.Error):
                if (
                    backend.database
                    and backend.is_writable()
                    and any(list_pending_migrations(backend))
                ):
                    with _get_file_lock(backend).acquire(blocking=writing):
                        for apply_migration in list_pending_migrations(backend):
                            apply_migration()

    def get_lock(self) -> AbstractContextManager[object]:
        """Return a lock that excludes other mocat processes from a SQLite store.

        For a server, which does its own locking, the context manager has no effect.
        """
        backend = (
            self.location.registry_location
            if self.location.registry_location.database
            else self.location
        )
        return _get_file_lock(backend) if backend.database else nullcontext()


def _get_file_lock(location: StoreLocation) -> BaseFileLock:
    location.artifact_root.mkdir(parents=True, exist_ok=True)
    return FileLock(location.artifact_root / ".lock", is_singleton=True)


def _create_client(location: StoreLocation) -> MlflowClient:
    # On Databricks, MLflow's default registry is Unity Catalog, the only one there with aliases.
    use_default_registry = not location.separate_registry and location.uri.startswith("databricks")
    return MlflowClient(
        location.uri, None if use_default_registry else location.registry_location.uri
    )


def _create_database(location: StoreLocation) -> None:
    """Create a SQLite store atomically, as MLflow cannot open a partially created one."""
    assert location.database is not None
    pool_variable = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS"
    # Two processes that create one database concurrently corrupt it.
    with _get_file_lock(location):
        if location.exists():
            return
        # NullPool leaves no connection open. Windows cannot rename a file that is open.
        previous_pool_class = os.environ.get(pool_variable)
        os.environ[pool_variable] = "NullPool"
        try:
            with (
                write_atomically(location.database) as temporary_path,
                _defer_fsync(temporary_path),
            ):
                _create_client(
                    StoreLocation.from_database(temporary_path)
                ).search_registered_models(max_results=1)
        finally:
            del os.environ[pool_variable]
            if previous_pool_class:
                os.environ[pool_variable] = previous_pool_class


@contextmanager
def _defer_fsync(database: Path) -> Iterator[None]:
    """Flush `database` to the disk after the block, and not at each of its hundreds of commits."""

    def disable_sync(connection: object, _record: object) -> None:
        if isinstance(connection, sqlite3.Connection):
            *_, path = connection.execute("PRAGMA database_list").fetchone()
            if Path(path) == database:
                connection.execute("PRAGMA synchronous = OFF")

    sqlalchemy.event.listen(sqlalchemy.NullPool, "connect", disable_sync)
    try:
        yield
    finally:
        sqlalchemy.event.remove(sqlalchemy.NullPool, "connect", disable_sync)
    with database.open("r+b") as file:
        os.fsync(file)


def _check_connection(location: StoreLocation) -> None:
    """Raise MocatError if a remote store does not respond within a timeout of seconds.

    MLflow would block for minutes on an unresponsive server, or on a database that is down.
    """
    timeout_seconds = float(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"])
    if timeout_seconds == REQUEST_TIMEOUT_SECONDS:  # The user has not overridden it.
        timeout_seconds = CONNECTION_TIMEOUT_SECONDS
    errors: list[Exception] = []

    def try_connection() -> None:
        try:
            if location.uri.startswith(("postgres", "mysql", "mssql")):
                engine = sqlalchemy.create_engine(location.uri, poolclass=sqlalchemy.NullPool)
                engine.connect().close()
            else:
                _create_client(StoreLocation(location.uri, None)).search_registered_models(
                    max_results=1
                )
        except Exception as error:  # The drivers' errors have no narrower common base class.
            errors.append(error)

    thread = threading.Thread(target=try_connection, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if errors or thread.is_alive():
        if errors:
            cause = location.redact_credentials(_describe_root_cause(errors[0]))
        else:
            cause = f"no answer in {timeout_seconds:g} s"
        raise MocatError(
            f"Cannot reach the MLflow store {location}: {cause}. Check that it is running, and"
            " check MLFLOW_TRACKING_URI."
        )


def is_connection_error(error: BaseException) -> bool:
    """Return whether `error` is an MlflowException that was caused by a network failure."""
    cause = error.__context__ if isinstance(error, MlflowException) else None
    return isinstance(cause, OSError) and not isinstance(cause, shutil.Error)


def _describe_root_cause(error: BaseException) -> str:
    """Return, on one line, the message of the innermost error under any retry wrappers."""
    while isinstance(error.__context__, OSError) or (error.__context__ and "Retr" in repr(error)):
        assert error.__context__ is not None
        error = error.__context__
    return " ".join(str(error).split())[:400].rstrip(".")


def iter_search_results(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Yield the results on every page of the paginated MLflow call `search(*arguments)`."""
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def write_with_retry(write_row: Callable[..., object], *arguments: object) -> None:
    """Call `write_row(*arguments)`, and retry once if it fails on a reachable store.

    MLflow selects and then inserts, so two clients that write the same row can conflict.
    """
    try:
        write_row(*arguments)
    except MlflowException as error:
        if is_connection_error(error):
            raise
        write_row(*arguments)


@contextmanager
def ignore_already_exists() -> Iterator[None]:
    """Suppress RESOURCE_ALREADY_EXISTS, as another client may create the same entity first."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


@contextmanager
def open_store(location: StoreLocation | None = None, writing: bool = True) -> Iterator[Store]:
    """Yield the store at `location`, which defaults to the one that the environment names.

    The store's errors inside the block are converted to MocatError.
    """
    location = location or StoreLocation.from_environment()
    if writing and has_legacy_mlruns() and not os.environ.get("MLFLOW_TRACKING_URI"):
        log.warning(
            "Using mlflow.db. MLflow's own commands and load_model would take the old ./mlruns"
            " here, so for those: export MLFLOW_TRACKING_URI=%s",
            location.uri,
        )
    with override_environment(MLFLOW_ENVIRONMENT_DEFAULTS):
        os.environ.update({**location.registry_location.credentials, **location.credentials})
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        # This logger prints the traceback of each database error, which is then raised anyway.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        try:
            yield Store(location, writing)
        except (MlflowException, SQLAlchemyError, sqlite3.Error, shutil.Error) as error:
            # The exception is not chained, as its message may contain credentials.
            cause = location.redact_credentials(_describe_store_error(error))
            raise MocatError(f"Cannot use the MLflow store {location}: {cause}") from None


def _describe_store_error(error: Exception) -> str:
    if is_connection_error(error):
        return f"it has stopped answering ({_describe_root_cause(error)})."
    if "out-of-date database schema" in str(error):
        return (
            "it was written by another version of MLflow. Install that version; or, if this"
            " one is newer, back the store up and run `mlflow db upgrade` on it."
        )
    cause: BaseException | None = error
    while cause and not isinstance(cause, sqlite3.OperationalError | shutil.Error):
        cause = cause.__context__
    if isinstance(cause, shutil.Error) and isinstance(cause.args[0], list):
        # copytree lists (source, destination, reason) for every file. Report the first reason.
        return f"{cause.args[0][0][-1]}."
    return f"{cause}." if cause else str(error)
