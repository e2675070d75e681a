"""The model registry: registered names, their versions and their aliases."""

from collections.abc import Callable, Mapping, Sequence

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.errors import MocatError
from mocat_mlops.tracking import ui_links
from mocat_mlops.tracking.alias_history import AliasChange, read_alias_changes
from mocat_mlops.tracking.location import TRAINING_FILES
from mocat_mlops.tracking.model_uri import RegisteredVersion, select_version
from mocat_mlops.tracking.pending_version import (
    BEATS_NULL_MODEL_TAG,
    TRAINING_RUN_TAG,
    PendingVersion,
    build_version_tags,
    select_listed_metrics,
    truncate_model_card,
)
from mocat_mlops.tracking.runs import Run
from mocat_mlops.tracking.store import (
    Store,
    ignore_already_exists,
    iter_search_results,
    write_with_retry,
)
from mocat_mlops.tracking.task_signature import OUTCOME_COLUMN_TAG, TaskSignature
from mocat_mlops.tracking.version_files import VersionFiles

PROD_ALIAS = "prod"
CANDIDATE_ALIAS = "candidate"


class Registry:
    """The registered models of one store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.client = store.client
        self.version_files = VersionFiles(store)

    def list_versions(self, name: str | None = None) -> dict[RegisteredVersion, Mapping[str, str]]:
        """Return the tags of each version, sorted by model name and then version number.

        `name` restricts the result to one registered model, which must exist.
        """
        registered_models = (
            [self.client.get_registered_model(name)]
            if name
            else iter_search_results(self.client.search_registered_models)
        )
        aliases_by_model = {model.name: model.aliases for model in registered_models}
        filter_string = name and f"name = {name!r}"
        tags_by_version = {}
        for model_version in iter_search_results(self.client.search_model_versions, filter_string):
            number_by_alias = aliases_by_model.get(model_version.name, {})
            model_version.aliases = [
                alias
                for alias, number in number_by_alias.items()
                if int(number) == int(model_version.version)
            ]
            tags_by_version[_convert_version(model_version)] = model_version.tags
        return dict(sorted(tags_by_version.items()))

    def find_version(self, name: str, alias_or_number: str) -> RegisteredVersion:
        """Return the version of model `name` with `alias_or_number`, or raise MocatError."""
        if version := self._get_version(name, alias_or_number):
            return version
        if self._get_model_tags(name) is not None:
            candidates = list(self.list_versions(name))
        else:
            # Placeholders, from which the error message suggests a similar name.
            registered_models = iter_search_results(self.client.search_registered_models)
            candidates = [RegisteredVersion(model.name, 0, (), None) for model in registered_models]
        return select_version(
            candidates, name, alias_or_number, self.store.location.registry_location
        )

    def _get_version(self, name: str, alias_or_number: str) -> RegisteredVersion | None:
        client = self.client
        is_number = alias_or_number.isdigit()
        getter = client.get_model_version if is_number else client.get_model_version_by_alias
        model_version = _get_or_none(getter, name, alias_or_number)
        return _convert_version(model_version) if model_version else None

    def get_prod_version(self, name: str) -> RegisteredVersion | None:
        return self._get_version(name, PROD_ALIAS)

    def read_training_files(self, info: BundleInfo) -> dict[str, bytes]:
        """Return a bundle's `TRAINING_FILES` by name; empty if it was trained in another store."""
        run_id = info.provenance.get("run_id", "")
        if not run_id.isalnum():
            return {}
        for search_key in ("run_id", f"tags.{TRAINING_RUN_TAG}"):
            for version in self._search_versions(search_key, run_id):
                if content_by_name := self.version_files.read_version_files(
                    version, TRAINING_FILES
                ):
                    return content_by_name
        # The version was deleted, or has format 1 and could not be migrated: use the parent run.
        run = _get_or_none(self.client.get_run, run_id)
        parent_id = run and run.data.tags.get("mlflow.parentRunId")
        if not parent_id:
            return {}
        parent_run = _get_or_none(self.client.get_run, parent_id)
        if not parent_run:
            return {}
        location = self.store.location
        root = (
            location.get_artifact_directory(parent_id)
            if location.database
            else parent_run.info.artifact_uri
        )
        return self.version_files.read_files(root, TRAINING_FILES)

    def _search_versions(self, search_key: str, value: str) -> list[RegisteredVersion]:
        model_versions = iter_search_results(
            self.client.search_model_versions, f"{search_key} = '{value}'"
        )
        return sorted(map(_convert_version, model_versions))

    def find_name_conflict(self, name: str, task: TaskSignature) -> str | None:
        """Return the reason why `name` cannot be used for `task`, or None if it can."""
        registered_tags = self._get_model_tags(name)
        if registered_tags is None:
            return None
        task_tags = task.to_tags()
        if registered_tags.get("task_id") != task_tags["task_id"]:
            registered_task = registered_tags.get("task", "not made by mocat")
            return f"'{name}' belongs to another task ({registered_task})"
        label_columns = {
            registered_tags.get(OUTCOME_COLUMN_TAG),
            task_tags.get(OUTCOME_COLUMN_TAG),
        } - {None}
        if len(task.outcome.components) == 1 and len(label_columns) > 1:
            registered_column = registered_tags[OUTCOME_COLUMN_TAG]
            return f"'{name}' belongs to another outcome (the column '{registered_column}')"
        return None

    def check_name_available(self, name: str, task: TaskSignature) -> None:
        """Raise MocatError if `name` is registered for a different task."""
        if conflict := self.find_name_conflict(name, task):
            raise MocatError(f"The name {conflict}. Choose another with --name.")

    def _get_model_tags(self, name: str) -> Mapping[str, str] | None:
        """Return the tags of the registered model `name`, or None if it does not exist."""
        registered_model = _get_or_none(self.client.get_registered_model, name)
        return dict(registered_model.tags) if registered_model else None

    def find_version_for_run(self, run: Run) -> RegisteredVersion | None:
        return next(iter(self._search_versions("run_id", run.id)), None)

    def register_versions(
        self, pending_versions: Sequence[PendingVersion]
    ) -> list[RegisteredVersion]:
        """Register each of `pending_versions` as its name's `candidate`, and return the versions.

        If a name has never had a `prod`, its first version to beat the null model gets that too.
        """
        with self.store.get_lock():
            # Another training may have registered a name since this one checked it.
            for pending in pending_versions:
                self.check_name_available(pending.name, TaskSignature.from_metadata(pending.info))
            version_numbers = [self._add_version(pending) for pending in pending_versions]
            return [
                self.find_version(pending.name, str(number))
                for pending, number in zip(pending_versions, version_numbers, strict=True)
            ]

    def _add_version(self, pending: PendingVersion) -> int:
        """Register `pending`, update its name's aliases, and return the version number.

        Every step is idempotent, so a call that was killed can be repeated.
        """
        name = pending.name
        task = TaskSignature.from_metadata(pending.info)
        if self._get_model_tags(name) is None:
            with ignore_already_exists():
                self.client.create_registered_model(name, task.to_tags(), pending.description)
            self.check_name_available(name, task)
        elif label_column := task.to_tags().get(OUTCOME_COLUMN_TAG):
            write_with_retry(
                self.client.set_registered_model_tag, name, OUTCOME_COLUMN_TAG, label_column
            )

        version = self.find_version_for_run(pending.run)
        if not version:
            version_tags = build_version_tags(pending)
            description = truncate_model_card(pending.model_card)
            source_uri, model_id = self.version_files.store_files(
                pending.staging_directory, pending.run, name
            )
            model_version = self.client.create_model_version(
                name,
                source_uri,
                pending.run.id,
                version_tags,
                description=description,
                model_id=model_id,
            )
            version = _convert_version(model_version)
            self._add_to_models_tab(pending, version, model_id)
        elif model_id := self.version_files.get_logged_model_id(version):
            self._add_to_models_tab(pending, version, model_id)
        self.version_files.finalize_version(version)
        self._update_aliases(name)
        return version.number

    def _update_aliases(self, name: str) -> None:
        """Point `candidate` at the newest version, and set the first `prod` if one qualifies."""
        # Re-read after each write, as a server's other clients may be adding versions too.
        while True:
            tags_by_version = self.list_versions(name)
            newest_version = max(tags_by_version)
            if CANDIDATE_ALIAS in newest_version.aliases:
                break
            write_with_retry(
                self.client.set_registered_model_alias,
                name,
                CANDIDATE_ALIAS,
                str(newest_version.number),
            )
        # The earliest version is chosen, so that concurrent clients agree.
        qualifying_numbers = (
            version.number
            for version, tags in tags_by_version.items()
            if tags.get(BEATS_NULL_MODEL_TAG) == "true"
        )
        first_number = next(qualifying_numbers, None)
        if first_number and not (self.list_alias_changes(name) or self.get_prod_version(name)):
            reason = "the first to beat the null model"
            self.set_prod_alias(name, AliasChange("first", None, first_number, reason))

    def _add_to_models_tab(
        self, pending: PendingVersion, version: RegisteredVersion, model_id: str | None
    ) -> None:
        """Show `version` in the experiment's Models tab.

        `model_id` is the logged model that holds its files. If it is None, an external logged
        model is created.
        """
        client = self.version_files.client if model_id else self.client
        logged_model_id = model_id or ui_links.create_external_model(pending.run, pending.name)
        description = truncate_model_card(pending.model_card)
        ui_links.tag_logged_model(client, logged_model_id, version, description)
        if client is self.client:
            pending.run.log_model_metrics(logged_model_id, select_listed_metrics(pending.info))

    def list_alias_changes(self, name: str) -> list[AliasChange]:
        """Return the changes of model `name`'s `prod` alias, oldest first."""
        return read_alias_changes(self._get_model_tags(name) or {})

    def set_prod_alias(self, name: str, change: AliasChange) -> None:
        """Point `prod` at `change.new_version`, and record the change.

        Raise MocatError if `prod` no longer points at `change.old_version`.
        """
        with self.store.get_lock():
            prod_version = self.get_prod_version(name)
            if (
                change.action != "first"
                and (prod_version and prod_version.number) != change.old_version
            ):
                raise MocatError(
                    f"Someone has just moved {name}'s prod. Check its history, and try again."
                )
            history_tag = change.to_tag(len(self.list_alias_changes(name)))

            def set_alias() -> None:
                write_with_retry(
                    self.client.set_registered_model_alias,
                    name,
                    PROD_ALIAS,
                    str(change.new_version),
                )

            def record_change() -> None:
                self.client.set_registered_model_tag(name, *history_tag)

            # Each order keeps a later rollback correct if the process is killed between the steps.
            if change.action == "rollback":
                record_change()
                set_alias()
            else:
                set_alias()
                record_change()


def _get_or_none[Entity](getter: Callable[..., Entity], *arguments: str) -> Entity | None:
    """Return `getter(*arguments)`, or None if MLflow reports that the entity does not exist."""
    try:
        return getter(*arguments)
    except MlflowException as error:
        # MLflow reports an unset alias as INVALID_PARAMETER_VALUE.
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def _convert_version(model_version: ModelVersion) -> RegisteredVersion:
    aliases = tuple(sorted(model_version.aliases))
    return RegisteredVersion(
        model_version.name, int(model_version.version), aliases, model_version.run_id
    )
