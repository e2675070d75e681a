"""Routes into MLflow's UI, its saved table of models, and the entries of its Models tab."""

import hashlib
import json
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import LoggedModelStatus

from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.runs import DESCRIPTION_TAG, TRAINING_NAME_TAG, Run, escape_key
from mocat_mlops.tracking.store import write_with_retry
from mocat_mlops.tracking.store_migration import update_logged_model_location

WORKFLOW_QUERY = "workflowType=machine_learning"  # Without it, the UI opens on its GenAI view.
SAVED_VIEW_TAG_PREFIX = (
    "mlflow.sharedViewState."  # of the experiment tag that the UI's Share button writes
)


def get_runs_route(run: Run) -> str:
    """Return the URL fragment of the table of runs in `run`'s experiment."""
    return f"#/experiments/{run.experiment_id}/runs?{WORKFLOW_QUERY}"


def get_version_route(version: RegisteredVersion) -> str:
    """Return the URL fragment of a registered version."""
    return f"#/models/{version.name}/versions/{version.number}"


def save_models_view(run: Run, metric_names: Sequence[str]) -> str:
    """Save a view of the model runs with `metric_names`, and return its URL fragment.

    The view lists the newest run first, and excludes trials.
    """
    metric_columns = [f"metrics.`{escape_key(name)}`" for name in metric_names]
    columns = [f"tags.`{TRAINING_NAME_TAG}`", *metric_columns, "attributes.`Models`"]
    view_state = {
        # Runs with other metrics would be empty rows, and a filter has no existence operator.
        "searchFilter": f"tags.role = 'model' and {metric_columns[0]} > -1000000",
        # The UI nests runs under their parents only if they are ordered by start time.
        "orderByKey": "attributes.end_time",
        "orderByAsc": False,
        "selectedColumns": columns,
        "columnOrder": columns,
    }
    view_json = json.dumps(view_state)
    share_key = "models-" + hashlib.sha256(view_json.encode()).hexdigest()[:8]
    tag_key = SAVED_VIEW_TAG_PREFIX + share_key
    write_with_retry(run.store.client.set_experiment_tag, run.experiment_id, tag_key, view_json)
    return f"{get_runs_route(run)}&viewStateShareKey={share_key}"


def to_logged_model_name(model_name: str) -> str:
    return model_name.replace(".", "_")  # MLflow rejects a dot in a logged model's name.


def create_external_model(run: Run, model_name: str) -> str:
    """Create a logged model with no artifacts, to represent a version, and return its ID.

    The version's files are stored elsewhere, so that `mlflow gc` cannot delete them.
    """
    client = run.store.client
    tags = {"mlflow.model.isExternal": "true"}
    model = client.create_logged_model(
        run.experiment_id, to_logged_model_name(model_name), run.id, tags
    )
    if run.store.location.database:
        update_logged_model_location(run.store.location, model.model_id)
    client.finalize_logged_model(model.model_id, LoggedModelStatus.READY)
    return str(model.model_id)


def tag_logged_model(
    client: MlflowClient, model_id: str, version: RegisteredVersion, description: str
) -> None:
    """Tag the logged model `model_id` with `description`, and link it to `version`."""
    versions_json = json.dumps([{"name": version.name, "version": version.number}])
    tags = {DESCRIPTION_TAG: description, "mlflow.modelVersions": versions_json}
    client.set_logged_model_tags(model_id, tags)
