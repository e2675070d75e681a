"""Which unfinished jobs are resumed."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import get_mlflow_client

from mocat_mlops.data.core.schema import Coding
from mocat_mlops.jobs.common.checkpointing import TRAINING_JOB, open_resumable_run
from mocat_mlops.jobs.common.study_runner import open_study_run
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.tracking.store import open_store
from mocat_mlops.training.trainer import SearchFailedError


def run_job(error=None):
    """Run a job that raises `error`, if set, and return the ids of its top-level and child runs."""
    with (
        pytest.raises(error) if error else nullcontext(),
        open_store() as store,
        open_resumable_run(store, "job", {}, None, TRAINING_JOB) as (run, _),
    ):
        run_ids = run.id, run.open_child("child", {}).id
        if error:
            raise error("stopped")
    return run_ids


@pytest.mark.parametrize(
    ("error", "is_resumed"), [(RuntimeError, True), (SearchFailedError, False)]
)
def test_a_job_is_resumed_unless_its_search_failed(project, error, is_resumed):
    first_run_ids = run_job(error)
    study_names = [path.parent.name for path in Path("registry/studies").glob("*/.lock")]
    study_name = get_mlflow_client().get_run(first_run_ids[1]).data.tags["study"]
    assert study_names == ([study_name] if is_resumed else [])
    assert (run_job() == first_run_ids) == is_resumed
    assert not list(Path("registry/studies").glob("*/"))


def test_a_job_under_mlflow_run_in_a_named_experiment_adopts_its_run(project, monkeypatch):
    launcher = (
        get_mlflow_client().create_run(get_mlflow_client().create_experiment("named")).info.run_id
    )
    monkeypatch.setenv("MLFLOW_RUN_ID", launcher)
    top_level_run, child = (get_mlflow_client().get_run(run_id) for run_id in run_job())
    assert top_level_run.info.run_id == launcher
    assert top_level_run.data.tags["study"] == child.data.tags["study"]


def test_study_is_not_resumed_after_a_feature_is_declared_categorical(demo):
    def run_interrupted_study(cohort):
        with (
            suppress(InterruptedError),
            open_study_run(
                "study", cohort, {}, None, TrainingOptions(jobs=1), CancellationToken()
            ) as study,
        ):
            raise InterruptedError
        return study.parent_run.id

    codings = {"rna": Coding(levels={demo.schema.views["rna"][0]: ["0", "1", "2"]})}
    categorical_cohort = replace(demo, schema=replace(demo.schema, codings=codings))
    assert (
        run_interrupted_study(demo)
        == run_interrupted_study(demo)
        != run_interrupted_study(categorical_cohort)
    )
