"""Selection and creation of the MLflow experiment that runs are logged to."""

import os

from mlflow import MlflowClient

from mocat_mlops.errors import MocatError
from mocat_mlops.tracking.store import Store, ignore_already_exists

DEFAULT_EXPERIMENT_NAME = "mocat"
DEFAULT_EXPERIMENT_ID = "0"
# Makes the UI open the experiment on its table of runs, not on the GenAI view.
EXPERIMENT_KIND_TAG = ("mlflow.experimentKind", "custom_model_development")


def resolve_experiment_id(store: Store) -> str:
    """Return MLFLOW_EXPERIMENT_ID, or this package's experiment if that is unset or Default."""
    requested_id = os.environ.get("MLFLOW_EXPERIMENT_ID", DEFAULT_EXPERIMENT_ID)
    if requested_id != DEFAULT_EXPERIMENT_ID:
        return requested_id
    with store.get_lock():
        artifact_location = (
            store.location.runs_directory.as_uri() if store.location.database else None
        )
        return get_or_create_experiment(store.client, artifact_location)


def get_or_create_experiment(client: MlflowClient, artifact_location: str | None = None) -> str:
    """Return the ID of the experiment MLFLOW_EXPERIMENT_NAME, which defaults to "mocat".

    If the experiment does not exist, it is created with `artifact_location`.
    """
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT_NAME
    if not client.get_experiment_by_name(name):
        with ignore_already_exists():
            client.create_experiment(name, artifact_location)
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise MocatError(
            f"The MLflow experiment '{name}' was deleted. Restore it with `mlflow experiments"
            f" restore -x {experiment.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME to another."
        )
    return str(experiment.experiment_id)
