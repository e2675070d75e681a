"""Read-only access to the registry, which avoids MLflow's slow import where SQL is equivalent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from mocat_mlops.errors import MocatError
from mocat_mlops.tracking.alias_history import AliasChange, read_alias_changes
from mocat_mlops.tracking.location import (
    TESTED_SCHEMA_REVISION,
    StoreLocation,
    get_workspace,
    query_database,
)
from mocat_mlops.tracking.model_uri import RegisteredVersion, select_version
from mocat_mlops.tracking.resolve import check_registry_exists, query_version_sources
from mocat_mlops.tracking.store_migration import list_pending_migrations

# MLflow stores prompts in the model tables, and hides those with this tag from model listings.
PROMPT_TAG = "mlflow.prompt.is_prompt"


class RegistryReader(Protocol):
    """The read-only methods of `Registry`."""

    def list_versions(
        self, name: str | None = None
    ) -> dict[RegisteredVersion, Mapping[str, str]]: ...

    def find_version(self, name: str, alias_or_number: str) -> RegisteredVersion: ...

    def list_alias_changes(self, name: str) -> list[AliasChange]: ...


class SqliteReader:
    """A `RegistryReader` that queries a SQLite file directly."""

    def __init__(self, database: Path) -> None:
        self.database = database

    def list_versions(self, name: str | None = None) -> dict[RegisteredVersion, Mapping[str, str]]:
        tags_by_name_and_number = defaultdict[tuple[str, int], dict[str, str]](dict)
        sql = "SELECT name, version, key, value FROM model_version_tags WHERE workspace = ?"
        for model_name, number, key, value in query_database(self.database, sql, get_workspace()):
            tags_by_name_and_number[model_name, number][key] = value
        tags_by_version: dict[RegisteredVersion, Mapping[str, str]] = {}
        for version in sorted(query_version_sources(self.database)):
            tags = tags_by_name_and_number[version.name, version.number]
            if tags.get(PROMPT_TAG) != "true" and name in (None, version.name):
                tags_by_version[version] = tags
        return tags_by_version

    def find_version(self, name: str, alias_or_number: str) -> RegisteredVersion:
        return select_version(
            list(self.list_versions()),
            name,
            alias_or_number,
            StoreLocation.from_database(self.database),
        )

    def list_alias_changes(self, name: str) -> list[AliasChange]:
        sql = "SELECT key, value FROM registered_model_tags WHERE workspace = ? AND name = ?"
        return read_alias_changes(dict(query_database(self.database, sql, get_workspace(), name)))


@contextmanager
def open_registry_reader() -> Iterator[RegistryReader]:
    """Yield a `SqliteReader` if the current store allows it, and otherwise a `Registry`."""
    location = StoreLocation.from_environment()
    check_registry_exists(location)
    database = location.registry_location.database
    if database and _is_up_to_date(location.registry_location):
        yield SqliteReader(database)
        return

    from mocat_mlops.tracking.registry import Registry
    from mocat_mlops.tracking.store import open_store

    with open_store(location, writing=False) as store:
        yield Registry(store)


def _is_up_to_date(location: StoreLocation) -> bool:
    """Return whether the schema revision is the tested one, and no migration can be applied.

    If not, `open_store` must be used, which migrates the store or reports the error.
    """
    assert location.database is not None
    try:
        if query_database(location.database, "SELECT version_num FROM alembic_version") != [
            (TESTED_SCHEMA_REVISION,)
        ]:
            return False
        return not (location.is_writable() and any(list_pending_migrations(location)))
    except MocatError:
        return False
