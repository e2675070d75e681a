"""Inserting a finished run into a SQLite store in one transaction.

MLflow's client commits six times for the same rows, which takes longer than a GPU takes to train
the trial that they describe.
"""

import math
import sqlite3
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from mlflow.entities import Metric, Param, RunInfo

from mocat_mlops.tracking.location import TESTED_SCHEMA_REVISION, StoreLocation


class FinishedRun(NamedTuple):
    """The complete contents of a run that has already ended."""

    experiment_id: str
    name: str
    start_time: int  # in milliseconds, as is end_time
    end_time: int
    tags: Mapping[str, str]
    params: Sequence[Param]
    metrics: Sequence[Metric]


def insert_finished_run(location: StoreLocation, run: FinishedRun) -> RunInfo | None:
    """Insert `run` and return its info, or write nothing and return None if it needs the client.

    MLflow's client is needed for a server, for a schema revision other than
    `TESTED_SCHEMA_REVISION`, and for a metric that is not finite.
    """
    if not location.database or not all(math.isfinite(metric.value) for metric in run.metrics):
        return None
    with closing(sqlite3.connect(location.database, timeout=60)) as connection, connection:
        revisions = connection.execute("SELECT version_num FROM alembic_version").fetchall()
        if revisions != [(TESTED_SCHEMA_REVISION,)]:
            return None
        run_id = uuid.uuid4().hex
        info = RunInfo(
            run_id=run_id,
            experiment_id=run.experiment_id,
            user_id=run.tags.get("mlflow.user", "unknown"),
            status="FINISHED",
            start_time=run.start_time,
            end_time=run.end_time,
            lifecycle_stage="active",
            artifact_uri=location.get_artifact_directory(run_id).as_uri(),
            run_name=run.name,
        )
        _insert_run_info(connection, info)
        _insert_run_data(connection, run_id, run)
    return info


def _insert_run_info(connection: sqlite3.Connection, info: RunInfo) -> None:
    connection.execute(
        "INSERT INTO runs (run_uuid, name, experiment_id, user_id, status, start_time, end_time,"
        " lifecycle_stage, artifact_uri, source_type, source_name, entry_point_name,"
        " source_version) VALUES (:run_id, :run_name, :experiment_id, :user_id, :status,"
        " :start_time, :end_time, :lifecycle_stage, :artifact_uri, 'UNKNOWN', '', '', '')",
        dict(info),
    )


def _insert_run_data(connection: sqlite3.Connection, run_id: str, run: FinishedRun) -> None:
    tags = {**run.tags, "mlflow.runName": run.name}
    params = {param.key: param.value for param in run.params}
    for table, value_by_key in (("tags", tags), ("params", params)):
        connection.executemany(
            f"INSERT INTO {table} (run_uuid, key, value) VALUES (?, ?, ?)",
            [(run_id, key, value) for key, value in value_by_key.items()],
        )
    # The last row of a key in this order is the one that MLflow calls latest.
    rows = sorted(
        (run_id, metric.key, metric.step, metric.timestamp, float(metric.value))
        for metric in run.metrics
    )
    latest_by_key = {row[1]: row for row in rows}
    for table, table_rows in (("metrics", rows), ("latest_metrics", latest_by_key.values())):
        connection.executemany(
            f"INSERT INTO {table} (run_uuid, key, step, timestamp, value, is_nan)"
            " VALUES (?, ?, ?, ?, ?, 0)",
            table_rows,
        )
