"""The URI and directory layout of the MLflow store. This module does not import MLflow."""

import hashlib
import os
import re
import shlex
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from mocat_mlops.errors import MocatError
from mocat_mlops.files import expand_path, get_cache_directory

# The revision of MLflow's schema that this package's SQL is tested on. Any other revision is
# accessed through MLflow's client.
TESTED_SCHEMA_REVISION = "a8f7c2d654e9"
SQLITE_URI_PATTERN = re.compile(r"sqlite(?:\+\w+)?:///([^?]+)")
URI_CREDENTIALS_PATTERN = re.compile(
    r"(?P<scheme>[\w+]+://)(?P<user>[^:/]*?)(?::(?P<password>.*))?@(?!.*@)"
)
MODEL_DIRECTORY = "model"
# Files inside the model directory.
BUNDLE_FILE = "data/model.onnx"
VERSION_FILE = "version.txt"
# Files next to the model directory.
MODEL_CARD_FILE = "model_card.md"
SPLIT_FILE = "split.csv"
COHORT_FILE = "cohort.json.gz"
TRAINING_FILES = (SPLIT_FILE, COHORT_FILE)
# Matches a version's source URI under any project directory. Format 1 stored the files in the
# version's run, and a server on the same database stores them in a logged model.
REGISTRY_SOURCE_PATTERN = re.compile(
    r"file:.*/registry/(?:versions/(?P<version>\w+)|runs/(?P<run>\w+|models/m-\w+)/artifacts)/"
    + MODEL_DIRECTORY
)


@dataclass(frozen=True)
class StoreLocation:
    """The address of an MLflow store, and the paths that derive from it."""

    uri: str
    database: Path | None  # the file of a SQLite store; None for any other store
    # The user name and password, by the name of MLflow's environment variable.
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The model registry's store, if MLFLOW_REGISTRY_URI differs from the tracking URI.
    separate_registry: StoreLocation | None = None

    @classmethod
    def from_environment(cls) -> StoreLocation:
        """Read MLFLOW_TRACKING_URI (by default ./mlflow.db) and MLFLOW_REGISTRY_URI."""
        tracking_location = cls._from_variable("MLFLOW_TRACKING_URI")
        if tracking_location is None:
            tracking_location = cls.from_database(Path("mlflow.db").resolve())
        registry_location = cls._from_variable("MLFLOW_REGISTRY_URI")
        if registry_location and registry_location.uri != tracking_location.uri:
            return replace(tracking_location, separate_registry=registry_location)
        return tracking_location

    @classmethod
    def _from_variable(cls, variable_name: str) -> StoreLocation | None:
        """Parse the URI in an environment variable, or return None if it is unset or empty."""
        uri = os.environ.get(variable_name)
        if not uri:
            return None
        sqlite_match = SQLITE_URI_PATTERN.match(uri)
        if not sqlite_match:
            if "://" not in uri and uri.endswith(".db"):
                raise MocatError(f"{variable_name} is a path. Write it as sqlite:///{uri}.")
            return cls._from_server_uri(uri)
        path = expand_path(unquote(sqlite_match[1]))
        launcher_id = os.environ.get("MLFLOW_RUN_ID")
        if launcher_id and not path.is_absolute() and not _has_run(path.resolve(), launcher_id):
            raise MocatError(
                f"{variable_name} is relative ({uri}), and `mlflow run` has changed to the"
                " project's directory. Unset it, or make it absolute: sqlite:///$PWD/mlflow.db."
            )
        query_string = "".join(uri.partition("?")[1:])
        return cls.from_database(path.resolve(), query_string)

    @classmethod
    def _from_server_uri(cls, uri: str) -> StoreLocation:
        """Parse `uri`, removing any HTTP credentials from it, as MLflow's errors include URLs."""
        credentials_match = URI_CREDENTIALS_PATTERN.match(uri)
        if not (credentials_match and uri.lower().startswith("http")):
            return cls(uri, None)
        variables = {
            "MLFLOW_TRACKING_USERNAME": unquote(credentials_match["user"]),
            "MLFLOW_TRACKING_PASSWORD": unquote(credentials_match["password"] or ""),
        }
        return cls(credentials_match["scheme"] + uri[credentials_match.end() :], None, variables)

    @classmethod
    def from_database(cls, database: Path, query_string: str = "") -> StoreLocation:
        """Return the location of a SQLite file. A non-empty `query_string` starts with `?`."""
        return cls(f"sqlite:///{quote(database.as_posix(), safe='/:')}{query_string}", database)

    @property
    def registry_location(self) -> StoreLocation:
        """The location of the store that holds the model registry."""
        return self.separate_registry or self

    def exists(self) -> bool:
        """Return whether the SQLite file exists. Any other store is assumed to exist."""
        return self.database is None or self.database.is_file()

    @property
    def artifact_root(self) -> Path:
        """The root directory of a SQLite store's artifacts: `registry/`, next to the database."""
        assert self.database is not None
        return self.database.parent / "registry"

    @property
    def runs_directory(self) -> Path:
        return self.artifact_root / "runs"

    @property
    def versions_directory(self) -> Path:
        return self.artifact_root / "versions"

    def get_artifact_directory(self, run_id: str) -> Path:
        """Return a run's artifact directory, derived from `database` so that it survives a move."""
        return self.runs_directory / run_id / "artifacts"

    def find_model_directory(self, source: str) -> Path | None:
        """Return the existing model directory for a version's `source` in a SQLite store, or None.

        If the store was moved or copied, the directory next to `database` takes precedence over
        the absolute path in `source`.
        """
        if not self.database or not source.startswith(("file:", "/")):
            return None
        stored_path = unquote(urlsplit(source).path) if source[0] != "/" else source
        candidates = [Path(stored_path)]
        if source_match := REGISTRY_SOURCE_PATTERN.fullmatch(source):
            if source_match["run"]:
                parent_directory = self.get_artifact_directory(source_match["run"])
            else:
                parent_directory = self.versions_directory / source_match["version"]
            candidates.insert(0, parent_directory / MODEL_DIRECTORY)
        return next(filter(os.path.isdir, candidates), None)

    def is_writable(self) -> bool:
        """Return whether the database, its directory and `artifact_root` are all writable.

        SQLite needs the directory for its journal file.
        """
        paths = (self.database, self.database.parent, self.artifact_root) if self.database else ()
        return all(os.access(path, os.W_OK) for path in paths if path.exists())

    @property
    def ui_command(self) -> str:
        """The shell command that opens MLflow's UI on this store."""
        arguments = ["mlflow", "ui"]
        # `mlflow ui` ignores MLFLOW_TRACKING_URI, and prefers a legacy ./mlruns to mlflow.db.
        if self.database != Path("mlflow.db").resolve() or has_legacy_mlruns():
            arguments += ["--backend-store-uri", self.uri if self.database else str(self)]
        if self.separate_registry and self.separate_registry.database:
            arguments += ["--registry-store-uri", self.separate_registry.uri]
        return shlex.join(arguments)

    @property
    def server_url(self) -> str | None:
        """The URL of an HTTP store, which serves a UI; None for any other store."""
        return str(self).rstrip("/") if self.uri.startswith("http") else None

    @property
    def policy_path(self) -> Path:
        """The path of the promotion policy file, which need not exist."""
        return (self.artifact_root if self.database else Path("registry")) / "policy.yaml"

    @property
    def jobs_directory(self) -> Path:
        """The parent directory of resumable jobs, named `studies` as in existing stores."""
        if self.database:
            return self.artifact_root / "studies"
        return (
            get_cache_directory() / "studies" / hashlib.sha256(str(self).encode()).hexdigest()[:16]
        )

    @property
    def staging_root(self) -> Path:
        """The parent of staging directories, on the same file system as a SQLite store's files."""
        location = self.registry_location if self.registry_location.database else self
        return location.artifact_root / "drafts" if location.database else get_cache_staging_root()

    def redact_credentials(self, text: str) -> str:
        """Return `text` without the URI's credentials, whether percent-encoded or not."""
        credentials_match = URI_CREDENTIALS_PATTERN.match(self.uri)
        secrets = [credentials_match["password"]] if credentials_match else []
        secrets += re.findall(r"[?&]\w*(?:pass|pwd|token|key|secret)\w*=([^&]+)", self.uri, re.I)
        text = text.replace(self.uri, str(self))
        for secret in filter(None, secrets):
            for encoded_secret in (secret, unquote(secret), quote(secret, safe="")):
                text = text.replace(encoded_secret, "***")
        return self.separate_registry.redact_credentials(text) if self.separate_registry else text

    def __str__(self) -> str:
        """Return the database path, or the URI without its credentials and query string."""
        return str(self.database or re.sub(r"(?<=//).*@|\?.*", "", self.uri))


def get_cache_staging_root() -> Path:
    """Return the parent of the staging directories in the user's cache."""
    return get_cache_directory() / "studies" / "drafts"


def has_legacy_mlruns() -> bool:
    """Return whether MLflow would default to the legacy ./mlruns store instead of mlflow.db."""
    return any(path.parent.name.isdigit() for path in Path("mlruns").glob("*/meta.yaml"))


def get_workspace() -> str:
    """Return a SQLite store's workspace: MLFLOW_WORKSPACE if workspaces are on, as in MLflow."""
    is_enabled = os.environ.get("MLFLOW_ENABLE_WORKSPACES", "").lower() in ("true", "1")
    return (is_enabled and os.environ.get("MLFLOW_WORKSPACE", "").strip()) or "default"


def query_database(database: Path, sql: str, *parameters: str) -> list[Any]:
    """Run `sql` on a SQLite store without MLflow, and return all the rows."""
    # Path.as_uri is avoided because it imports urllib.request, and with it ssl and email.
    encoded_path = quote(os.fsencode(database.as_posix().removeprefix("/")), safe="/:")
    # Read-write mode, as only a writer can roll back the transaction of a killed process.
    uri = f"file:///{encoded_path}?mode=rw"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=20)) as connection:
            return connection.execute(sql, parameters).fetchall()
    except sqlite3.Error as error:
        raise MocatError(f"Cannot read the MLflow store {database}: {error}.") from error


def _has_run(database: Path, run_id: str) -> bool:
    sql = "SELECT 1 FROM runs WHERE run_uuid = ?"
    return database.is_file() and bool(query_database(database, sql, run_id))
