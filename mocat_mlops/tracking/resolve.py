"""Resolving a `--model` argument to a bundle file.

Importing MLflow takes seconds, so a SQLite store is queried directly.
"""

from pathlib import Path

from mocat_mlops.errors import MocatError
from mocat_mlops.files import expand_path
from mocat_mlops.tracking.location import BUNDLE_FILE, StoreLocation, get_workspace, query_database
from mocat_mlops.tracking.model_uri import RegisteredVersion, parse_model_uri, select_version


def check_registry_exists(location: StoreLocation) -> None:
    """Raise MocatError if the registry's SQLite file does not exist."""
    registry_location = location.registry_location
    if not registry_location.exists():
        raise MocatError(
            f"There are no registered models here: {registry_location} does not exist. Run this in"
            " the directory where you trained, set MLFLOW_TRACKING_URI, or train with"
            " `mocat train`."
        )


def query_version_sources(database: Path, *version_filter: str) -> dict[RegisteredVersion, str]:
    """Return the source URI of each version in a SQLite store.

    `version_filter` is either empty, or a model name followed by an alias or a version number.
    """
    filter_clause = ""
    if version_filter:
        filter_clause = """AND v.name = ?2 AND v.version = coalesce(
            (SELECT version FROM registered_model_aliases
             WHERE workspace = ?1 AND name = ?2 AND alias = ?3), ?3
        )"""
    sql = f"""
        SELECT name, version, group_concat(alias), run_id, coalesce(storage_location, source, '')
        FROM model_versions v LEFT JOIN registered_model_aliases USING (workspace, name, version)
        WHERE workspace = ?1 AND current_stage IS NOT 'Deleted_Internal' {filter_clause}
        GROUP BY name, version
    """
    rows = query_database(database, sql, get_workspace(), *version_filter)
    source_by_version = {}
    for name, number, joined_aliases, run_id, source_uri in rows:
        aliases = tuple(sorted(joined_aliases.split(","))) if joined_aliases else ()
        source_by_version[RegisteredVersion(name, number, aliases, run_id)] = source_uri
    return source_by_version


def find_bundle(uri_or_path: str) -> tuple[Path, str]:
    """Return a bundle's path and its label: `NAME/NUMBER`, or the file name for a path.

    An alias is resolved on every call, and is never cached.
    """
    if not uri_or_path.startswith(("registry:", "models:")):
        path = expand_path(uri_or_path)
        if path.is_file():
            return path, path.name
        if uri_or_path.endswith(".onnx"):
            raise MocatError(f"The bundle file {uri_or_path} does not exist.")
    name, alias_or_number = parse_model_uri(uri_or_path)
    location = StoreLocation.from_environment()
    check_registry_exists(location)
    if database := location.registry_location.database:
        source_by_version = query_version_sources(database, name, alias_or_number)
        if not source_by_version:
            # All the versions are needed to resolve "latest", or to suggest a name in the error.
            source_by_version = query_version_sources(database)
        version = select_version(
            list(source_by_version), name, alias_or_number, location.registry_location
        )
        model_directory = location.registry_location.find_model_directory(
            source_by_version[version]
        )
        if model_directory and (model_directory / BUNDLE_FILE).is_file():
            return model_directory / BUNDLE_FILE, str(version)

    from mocat_mlops.tracking.registry import Registry
    from mocat_mlops.tracking.store import open_store

    with open_store(location, writing=False) as store:
        registry = Registry(store)
        version = registry.find_version(name, alias_or_number)
        return registry.version_files.fetch_bundle(version), str(version)
