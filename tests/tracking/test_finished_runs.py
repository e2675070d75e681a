"""A finished run that is inserted by SQL equals one that MLflow's client logs."""

import math

import pytest

from mocat_mlops.tracking import finished_runs
from mocat_mlops.tracking.location import query_database
from mocat_mlops.tracking.runs import open_root_run
from mocat_mlops.tracking.store import open_store

TABLES = ("runs", "tags", "params", "metrics", "latest_metrics")


def read_rows(database, run_id):
    """Return the run's rows in each table, with its id masked."""
    return {
        table: sorted(
            repr(row).replace(run_id, "ID")
            for row in query_database(database, f"SELECT * FROM {table} WHERE run_uuid = ?", run_id)
        )
        for table in TABLES
    }


@pytest.mark.parametrize("auc", [0.75, math.nan])
def test_sql_and_client_write_the_same_rows(monkeypatch, auc):
    run_data = ({"k": 3, "weight.a/b": 0.5}, {"auc": auc}, {"total": range(120, 0, -1)})
    with open_store() as store, open_root_run(store, "training", {}, "parent", "job") as parent:
        client_calls = []
        create_run = store.client.create_run

        def record_and_create_run(*args):
            client_calls.append(args)
            return create_run(*args)

        monkeypatch.setattr(store.client, "create_run", record_and_create_run)
        inserted_run = parent.log_finished_child("trial", {"role": "trial"}, 10.0, 12.5, *run_data)
        assert len(client_calls) == math.isnan(auc)
        monkeypatch.setattr(finished_runs, "TESTED_SCHEMA_REVISION", "another")
        logged_run = parent.log_finished_child("trial", {"role": "trial"}, 10.0, 12.5, *run_data)
        assert len(client_calls) == math.isnan(auc) + 1
        rows = read_rows(store.location.database, inserted_run.id)
        assert all(rows.values())
        assert rows == read_rows(store.location.database, logged_run.id)
