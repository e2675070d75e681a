"""Logging MLflow runs: a root run per job, a child per model, and a grandchild per trial."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunInfo, RunTag
from mlflow.exceptions import MlflowException

from mocat_mlops import __version__
from mocat_mlops.files import compute_source_hash, write_files
from mocat_mlops.tracking.alias_history import get_user_name
from mocat_mlops.tracking.experiments import (
    DEFAULT_EXPERIMENT_ID,
    EXPERIMENT_KIND_TAG,
    resolve_experiment_id,
)
from mocat_mlops.tracking.finished_runs import FinishedRun, insert_finished_run
from mocat_mlops.tracking.staging import create_staging_directory
from mocat_mlops.tracking.store import (
    Store,
    is_connection_error,
    iter_search_results,
    write_with_retry,
)
from mocat_mlops.tracking.store_migration import update_run_artifact_uris

MAX_CURVE_POINTS = 20  # A loss curve is subsampled to this many points, plus its last.
MAX_DESCRIPTION_LENGTH = 5000  # the size of MLflow's column, in characters
DESCRIPTION_TAG = "mlflow.note.content"
LAUNCHER_RUN_TAG = "launcher_run"  # the ID of the run that `mlflow run` created
PARENT_RUN_TAG = "mlflow.parentRunId"
TRAINING_NAME_TAG = "training"  # the name of a training's root run
JOB_ID_TAG = "study"  # a resumable job's ID, under the key that existing stores use


class JobContext(NamedTuple):
    """The state that all the runs of one job share."""

    store: Store
    experiment_id: str
    tags: Mapping[str, str]
    previous_runs: Mapping[str, RunInfo]  # by name, the runs created before the job was interrupted

    def open_run(self, name: str, tags: Mapping[str, str], started_at: float | None = None) -> Run:
        """Create the run `name`, or reopen it if it is in `previous_runs`.

        `started_at` is in seconds since the epoch, and defaults to the current time.
        """
        client = self.store.client
        run_tags = {**tags, **self.tags}
        if name not in self.previous_runs:
            start_time = _to_milliseconds(started_at)
            return Run(self, client.create_run(self.experiment_id, start_time, run_tags, name).info)
        run = Run(self, self.previous_runs[name])
        client.update_run(run.id, "RUNNING")
        if "error" in client.get_run(run.id).data.tags:
            client.delete_tag(run.id, "error")
        run.log_batch(tags=run_tags)
        return run


class Run:
    """An MLflow run. As a context manager, it sets its final status on exit."""

    def __init__(self, job: JobContext, info: RunInfo) -> None:
        self.store = job.store
        self.id = info.run_id
        self.experiment_id = info.experiment_id
        self.name = info.run_name
        self.is_reopened = info.run_name in job.previous_runs
        self._job = job
        self._start_time = info.start_time
        location = self.store.location
        if (
            location.database
            and info.artifact_uri != location.get_artifact_directory(self.id).as_uri()
        ):
            update_run_artifact_uris(location, [self.id])

    def open_child(
        self, name: str, tags: Mapping[str, str], started_at: float | None = None
    ) -> Run:
        """Create the child run `name`, or reopen it if the job is being resumed."""
        return self._job.open_run(name, {**tags, PARENT_RUN_TAG: self.id}, started_at)

    def log_finished_child(
        self,
        name: str,
        tags: Mapping[str, str],
        started_at: float,
        finished_at: float,
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        curves: Mapping[str, Sequence[float]],
        steps: Sequence[int] = (),
    ) -> Run:
        """Open, log and end a child run, in one transaction if the store allows it."""
        if name not in self._job.previous_runs:
            start_time = _to_milliseconds(started_at)
            finished_run = FinishedRun(
                self._job.experiment_id,
                name,
                start_time,
                _to_milliseconds(finished_at),
                {**tags, PARENT_RUN_TAG: self.id, **self._job.tags},
                _build_params(params),
                _build_metrics(metrics, curves, steps, start_time),
            )
            if info := insert_finished_run(self.store.location, finished_run):
                return Run(self._job, info)
        child_run = self.open_child(name, tags, started_at)
        child_run.log_batch(params, metrics, curves, steps=steps)
        child_run.set_terminated(finished_at=finished_at)
        return child_run

    def get_previous_child(self, name: str) -> Run:
        """Return the run `name` from before the job was interrupted, without reopening it."""
        return Run(self._job, self._job.previous_runs[name])

    def has_child_ended(self, child_name: str) -> bool:
        """Return whether the run `child_name` finished or failed before the job was interrupted."""
        info_by_name = self._job.previous_runs
        if child_name not in info_by_name:
            return False
        return info_by_name[child_name].status in ("FINISHED", "FAILED")

    def log_batch(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        curves: Mapping[str, Sequence[float]] | None = None,
        tags: Mapping[str, str] | None = None,
        steps: Sequence[int] = (),
    ) -> None:
        """Log all the arguments in one batch, which is much faster than a call per value.

        Each of `curves` is logged as the metric `loss_<term>`. It has a value for each of `steps`,
        or for every step from 0 if `steps` is empty.
        """
        self.store.client.log_batch(
            self.id,
            # A constant timestamp lets MLflow deduplicate the points that a resumed job logs again.
            _build_metrics(metrics or {}, curves or {}, steps, self._start_time),
            _build_params(params or {}),
            [RunTag(name, value) for name, value in (tags or {}).items()],
        )

    def set_description(self, markdown: str) -> None:
        """Set the run's description, cut at a line break if it is too long for MLflow."""
        if len(markdown) > MAX_DESCRIPTION_LENGTH:
            markdown = markdown[:MAX_DESCRIPTION_LENGTH].rpartition("\n")[0]
        self.log_batch(tags={DESCRIPTION_TAG: markdown})

    def log_model_metrics(self, model_id: str, metrics: Mapping[str, float]) -> None:
        """Log `metrics` for the logged model `model_id`, which the Models tab then shows."""
        points = [
            Metric(escape_key(name), value, self._start_time, 0, model_id, run_id=self.id)
            for name, value in metrics.items()
        ]
        self.store.client.log_batch(self.id, points)

    def log_dataset(self, name: str, digest: str) -> None:
        """Log a dataset's name and digest for the UI's Dataset column. No rows are logged."""
        dataset = Dataset(name, digest[:16], source_type="code", source='{"tags": {}}')
        write_with_retry(self.store.client.log_inputs, self.id, [DatasetInput(dataset)])

    def log_files(self, content_by_name: Mapping[str, bytes]) -> None:
        """Log each entry of `content_by_name` as an artifact."""
        with create_staging_directory(self.store.location.staging_root) as staging_directory:
            write_files(content_by_name, staging_directory)
            self.store.client.log_artifacts(self.id, str(staging_directory))

    def get_artifact_address(self, artifact_name: str) -> str:
        """Return an artifact's path in a SQLite store, and otherwise its URL in MLflow's UI."""
        location = self.store.location
        if location.database:
            return str(location.get_artifact_directory(self.id) / artifact_name)
        route = self.get_artifact_route(artifact_name)
        return f"{location.server_url or ''}/{route}"

    def get_artifact_route(self, artifact_name: str) -> str:
        """Return the URL fragment of an artifact in MLflow's UI."""
        return f"#/experiments/{self.experiment_id}/runs/{self.id}/artifacts/{artifact_name}"

    def set_terminated(self, error: str | None = None, finished_at: float | None = None) -> None:
        """Mark the run as FINISHED, or as FAILED with the message `error`.

        `finished_at` is in seconds since the epoch, and defaults to the current time.
        """
        if error:
            self.log_batch(tags={"error": self.store.location.redact_credentials(error)[:2000]})
        end_time = _to_milliseconds(finished_at)
        self.store.client.set_terminated(self.id, "FAILED" if error else "FINISHED", end_time)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.set_terminated()
            return
        if is_connection_error(error):
            return
        # If the store itself failed, a second exception here must not hide `error`.
        with suppress(Exception):
            if isinstance(error, KeyboardInterrupt):
                self.store.client.set_terminated(self.id, "KILLED")
            else:
                self.set_terminated(str(error) or repr(error))


@contextmanager
def open_root_run(
    store: Store, name: str, params: Mapping[str, Any], role: str, job_id: str | None = None
) -> Iterator[Run]:
    """Yield a job's root run. If a job with `job_id` was interrupted, its runs are reopened.

    `mlflow run` creates a launcher run before the process starts. If the user named its
    experiment, the launcher run is reused as the root run. Otherwise it is in the Default
    experiment, and is linked to a new root run in this package's experiment.
    """
    client = store.client
    launcher_id = os.environ.get("MLFLOW_RUN_ID")
    launcher_run = client.get_run(launcher_id) if launcher_id else None
    tags = {
        "mlflow.source.name": "mocat",
        "mlflow.user": get_user_name(),
        "role": role,
        **get_code_version_tags(),
    }
    reused_run = None
    if launcher_run and launcher_run.info.experiment_id != DEFAULT_EXPERIMENT_ID:
        reused_run = launcher_run
    experiment_id = reused_run.info.experiment_id if reused_run else resolve_experiment_id(store)

    job_filter = f"tags.{JOB_ID_TAG} = '{job_id}'"
    job_runs = (
        list(iter_search_results(client.search_runs, [experiment_id], job_filter)) if job_id else []
    )
    info_by_name = {job_run.info.run_name: job_run.info for job_run in job_runs}
    job = JobContext(store, experiment_id, {JOB_ID_TAG: job_id} if job_id else {}, info_by_name)

    if reused_run:
        run = Run(job, reused_run.info)
        tags = {key: value for key, value in tags.items() if key not in reused_run.data.tags}
        tags |= job.tags
        # MLflow rejects a different string for a parameter that the launcher has already logged.
        params = {
            f"{key}_used" if key in reused_run.data.params else key: value
            for key, value in params.items()
        }
    else:
        if role == "parent":
            resumed_names = (
                job_run.info.run_name
                for job_run in job_runs
                if job_run.data.tags.get("role") == role
            )
            name = next(resumed_names, None) or _make_unique_name(client, experiment_id, name, role)
        run = job.open_run(name, {"role": role})
        if launcher_run:
            tags[LAUNCHER_RUN_TAG] = launcher_run.info.run_id
            client.set_tag(launcher_run.info.run_id, "mocat_run", run.id)
            route = f"#/experiments/{run.experiment_id}/runs/{run.id}"
            description = f"The results are in [this run]({route})."
            client.set_tag(launcher_run.info.run_id, DESCRIPTION_TAG, description)
    with run:
        if EXPERIMENT_KIND_TAG[0] not in client.get_experiment(run.experiment_id).tags:
            write_with_retry(client.set_experiment_tag, run.experiment_id, *EXPERIMENT_KIND_TAG)
        run.log_batch(params, tags=tags)
        yield run


def _make_unique_name(client: MlflowClient, experiment_id: str, name: str, role: str) -> str:
    """Return `name`, with the next suffix ` #N` if a run with `role` already has that name."""
    runs = iter_search_results(client.search_runs, [experiment_id], f"tags.role = '{role}'")
    matches = (re.fullmatch(rf"{re.escape(name)}(?: #(\d+))?", run.info.run_name) for run in runs)
    last_number = max((int(match[1] or 1) for match in matches if match), default=0)
    return f"{name} #{last_number + 1}" if last_number else name


def close_abandoned_runs(store: Store, job_id: str) -> None:
    """Mark as KILLED the runs that a dead job left as RUNNING, and their launcher runs."""
    client = store.client
    experiment_ids = [
        experiment.experiment_id for experiment in iter_search_results(client.search_experiments)
    ]
    running_filter = f"tags.{JOB_ID_TAG} = '{job_id}' and attributes.status = 'RUNNING'"
    for run in list(iter_search_results(client.search_runs, experiment_ids, running_filter)):
        launcher_id = run.data.tags.get(LAUNCHER_RUN_TAG)
        with suppress(MlflowException):  # The launcher run may have been deleted.
            if launcher_id and client.get_run(launcher_id).info.status == "RUNNING":
                client.set_terminated(launcher_id, "KILLED")
        client.set_terminated(run.info.run_id, "KILLED")


def get_code_version_tags() -> dict[str, str]:
    """Return tags for the release, the hash of the running source, and a checkout's git commit."""
    package_directory = Path(__file__).parents[1]
    tags = {"code_version": f"{__version__}+{compute_source_hash()}"}
    if (package_directory.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(package_directory), "rev-parse", "HEAD"]
            process = subprocess.run(command, capture_output=True, text=True, check=True)
            tags["mlflow.source.git.commit"] = process.stdout.strip()
    return tags


def escape_key(name: str) -> str:
    """Replace each character that MLflow rejects in a key with `_` and its hexadecimal code.

    Some keys include a view's name, which may contain any character.
    """
    return re.sub(r"[^\w.\- ]", lambda match: f"_{ord(match[0]):x}", name)


def _build_params(params: Mapping[str, Any]) -> list[Param]:
    return [Param(escape_key(name), str(value)) for name, value in params.items()]


def _build_metrics(
    metrics: Mapping[str, float],
    curves: Mapping[str, Sequence[float]],
    steps: Sequence[int],
    timestamp: int,
) -> list[Metric]:
    points = [Metric(escape_key(name), value, timestamp, 0) for name, value in metrics.items()]
    for term, curve in curves.items():
        stride = -(-len(curve) // MAX_CURVE_POINTS)  # ceiling division
        indices = {*range(0, len(curve), stride), len(curve) - 1}
        curve_steps = steps or range(len(curve))
        points += [
            Metric(f"loss_{term}", curve[index], timestamp, curve_steps[index])
            for index in sorted(indices)
        ]
    return points


def _to_milliseconds(epoch_seconds: float | None) -> int:
    """Convert a timestamp to milliseconds. None stands for the current time."""
    return int((epoch_seconds or time.time()) * 1000)
