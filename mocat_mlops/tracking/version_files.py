"""Storing and fetching the files of model versions, independently of any run.

In a SQLite registry, they are in a directory that `mlflow gc` does not manage. A server accepts a
version's source only from a run or a logged model, so there they belong to a logged model, which
`mlflow gc` skips for as long as a version references it.
"""

import time
from pathlib import Path

import mlflow.artifacts
from mlflow import MlflowClient
from mlflow.entities import LoggedModelStatus
from mlflow.exceptions import MlflowException

from mocat_mlops.errors import MocatError
from mocat_mlops.files import compute_file_sha256, get_cache_directory, write_files
from mocat_mlops.tracking.experiments import get_or_create_experiment
from mocat_mlops.tracking.location import (
    BUNDLE_FILE,
    MODEL_DIRECTORY,
    VERSION_FILE,
    get_cache_staging_root,
)
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.runs import Run
from mocat_mlops.tracking.staging import create_staging_directory
from mocat_mlops.tracking.store import Store, iter_search_results
from mocat_mlops.tracking.store_migration import store_version_directory
from mocat_mlops.tracking.ui_links import to_logged_model_name

MODEL_TYPE = "mocat"
UPLOAD_TIMEOUT_SECONDS = 24 * 3600  # A logged model that is pending for longer counts as abandoned.


class VersionFiles:
    """The files of the versions in one registry."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.location = store.location.registry_location
        # A separate registry server validates a source against its own logged models.
        self.is_separate_server = (
            bool(self.location.server_url) and self.location is not store.location
        )
        self.client = MlflowClient(self.location.uri) if self.is_separate_server else store.client

    def store_files(
        self, staging_directory: Path, run: Run, model_name: str
    ) -> tuple[str, str | None]:
        """Store the files in `staging_directory` permanently.

        Return the version's source URI, and its logged model's ID (None in a SQLite registry).
        """
        if self.location.database:
            return store_version_directory(self.location, staging_directory, run.id), None
        experiment_id = (
            get_or_create_experiment(self.client) if self.is_separate_server else run.experiment_id
        )
        logged_model = self.client.create_logged_model(
            experiment_id, to_logged_model_name(model_name), run.id, model_type=MODEL_TYPE
        )
        self.client.log_model_artifacts(logged_model.model_id, str(staging_directory))
        return f"{logged_model.artifact_location}/{MODEL_DIRECTORY}", logged_model.model_id

    def finalize_version(self, version: RegisteredVersion) -> None:
        """Write `VERSION_FILE`, and mark the version's logged model, if any, as READY.

        A served model reads its name and number from that file. They are known only after
        registration.
        """
        content_by_name = {VERSION_FILE: str(version).encode()}
        model_id = self.get_logged_model_id(version)
        if not model_id:
            if model_directory := self.location.find_model_directory(self.get_source_uri(version)):
                write_files(content_by_name, model_directory)
            return
        with create_staging_directory(self.store.location.staging_root) as staging_directory:
            write_files(content_by_name, staging_directory / MODEL_DIRECTORY)
            self.client.log_model_artifacts(model_id, str(staging_directory))
        self.client.finalize_logged_model(model_id, "READY")

    def get_logged_model_id(self, version: RegisteredVersion) -> str | None:
        """Return the ID of the logged model that has the files; None in a SQLite registry."""
        if self.location.database:
            return None
        return self.get_source_uri(version).split("/")[-3]  # .../models/ID/artifacts/model

    def get_source_uri(self, version: RegisteredVersion) -> str:
        client = self.store.client
        return str(client.get_model_version_download_uri(version.name, str(version.number)))

    def fetch_bundle(self, version: RegisteredVersion) -> Path:
        """Return the path of the bundle: in a SQLite store, or else in a cache keyed by SHA-256."""
        source_uri = self.get_source_uri(version)
        model_directory = self.location.find_model_directory(source_uri)
        if model_directory and (model_directory / BUNDLE_FILE).is_file():
            return model_directory / BUNDLE_FILE
        model_version = self.store.client.get_model_version(version.name, str(version.number))
        expected_digest = model_version.tags.get("sha256", "")
        cache_directory = get_cache_directory() / "bundles"
        cached_path = cache_directory / f"{expected_digest}.onnx"
        is_cached = expected_digest.isalnum() and cached_path.is_file()
        if is_cached and compute_file_sha256(cached_path) == expected_digest:
            return cached_path
        with create_staging_directory(get_cache_staging_root()) as download_directory:
            try:
                downloaded_path = self._download_artifact(
                    f"{source_uri}/{BUNDLE_FILE}", download_directory
                )
            except (MlflowException, OSError) as error:
                raise MocatError(
                    f"Model {version} has no bundle at"
                    f" {self.location.redact_credentials(source_uri)}. Was it made by `mocat"
                    " train`, and was registry/ kept beside mlflow.db?"
                ) from error
            actual_digest = compute_file_sha256(downloaded_path)
            if expected_digest and actual_digest != expected_digest:
                raise MocatError(f"Model {version} is damaged: it does not match its checksum.")
            cache_directory.mkdir(exist_ok=True, mode=0o700)
            return downloaded_path.replace(cache_directory / f"{actual_digest}.onnx")

    def read_version_files(
        self, version: RegisteredVersion, file_names: tuple[str, ...]
    ) -> dict[str, bytes]:
        """Return the content of each of `file_names` that is next to the model directory."""
        source_uri = self.get_source_uri(version)
        model_directory = self.location.find_model_directory(source_uri)
        root = model_directory.parent if model_directory else source_uri.rpartition("/")[0]
        return self.read_files(root, file_names)

    def read_files(self, root: Path | str, file_names: tuple[str, ...]) -> dict[str, bytes]:
        """Return the content of each of `file_names` under `root`, a directory or artifact URI."""
        if isinstance(root, Path):
            return {
                name: (root / name).read_bytes() for name in file_names if (root / name).is_file()
            }
        artifacts = mlflow.artifacts.list_artifacts(root, tracking_uri=self.client.tracking_uri)
        artifact_names = {artifact.path.rpartition("/")[2] for artifact in artifacts}
        with create_staging_directory(get_cache_staging_root()) as download_directory:
            return {
                name: self._download_artifact(f"{root}/{name}", download_directory).read_bytes()
                for name in artifact_names.intersection(file_names)
            }

    def _download_artifact(self, uri: str, output_directory: Path) -> Path:
        return Path(
            mlflow.artifacts.download_artifacts(
                uri, dst_path=str(output_directory), tracking_uri=self.client.tracking_uri
            )
        )

    def delete_unreferenced_models(self) -> int:
        """Delete this package's logged models that no version references, and return their count.

        `mlflow gc` then removes their files.
        """
        if self.location.database:
            return 0
        experiment_ids = [
            experiment.experiment_id
            for experiment in iter_search_results(self.client.search_experiments)
        ]
        # Listed before the versions, as a logged model becomes READY only once its version exists.
        ready_or_abandoned_models = [
            model
            for model in iter_search_results(self.client.search_logged_models, experiment_ids)
            if model.model_type == MODEL_TYPE
            and (
                model.status == LoggedModelStatus.READY
                or time.time() - model.creation_timestamp / 1000 > UPLOAD_TIMEOUT_SECONDS
            )
        ]
        referenced_uris = set()
        for model_version in iter_search_results(self.store.client.search_model_versions):
            source_uri = model_version.source
            if source_uri.startswith("models:"):
                version = RegisteredVersion(
                    model_version.name, int(model_version.version), (), None
                )
                source_uri = self.get_source_uri(version)
            referenced_uris.add(source_uri)
        unreferenced_models = [
            model
            for model in ready_or_abandoned_models
            if f"{model.artifact_location}/{MODEL_DIRECTORY}" not in referenced_uris
        ]
        for model in unreferenced_models:
            self.client.delete_logged_model(model.model_id)
        return len(unreferenced_models)
