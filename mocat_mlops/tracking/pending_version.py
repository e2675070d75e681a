"""A model version before its registration: its files, tags and description."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.files import compute_file_sha256, write_files
from mocat_mlops.tracking.location import BUNDLE_FILE, MODEL_CARD_FILE, MODEL_DIRECTORY
from mocat_mlops.tracking.packaging import save_model
from mocat_mlops.tracking.runs import MAX_DESCRIPTION_LENGTH, Run

# Tags of a version. Only an adapted version has the lineage tags.
BEATS_NULL_MODEL_TAG = "beats_base_rates"
TRAINING_RUN_TAG = "training_run"
LINEAGE_TAGS = ("parent", "parent_sha256", "adapted_to")


class PendingVersion(NamedTuple):
    """A model version that is ready to be registered."""

    name: str
    run: Run
    info: BundleInfo
    staging_directory: Path  # holds the version's files; unused if `run` already has a version
    model_card: str
    null_model_failure: str | None  # why the model does not beat the null model; None if it does
    description: str = ""  # of the registered model, in Markdown

    def stage_files(self, bundle_path: Path, training_record_files: Mapping[str, bytes]) -> None:
        """Write the MLflow model, the model card and the training record to `staging_directory`.

        The model card is also logged to `run`, as an artifact and as its description.
        """
        model_card_files = {MODEL_CARD_FILE: self.model_card.encode()}
        write_files({**training_record_files, **model_card_files}, self.staging_directory)
        save_model(self.staging_directory / MODEL_DIRECTORY, bundle_path, self.info)
        self.run.log_files(model_card_files)
        self.run.set_description(truncate_model_card(self.model_card))


def truncate_model_card(model_card: str) -> str:
    """Return `model_card`, cut at a line break if it is too long for an MLflow description."""
    if len(model_card) <= MAX_DESCRIPTION_LENGTH:
        return model_card
    excerpt = model_card[: MAX_DESCRIPTION_LENGTH - 100].rpartition("\n")[0]
    note = f"The rest is in `{MODEL_CARD_FILE}`, among the version's files and its run's."
    return f"{excerpt}\n\n{note}"


def select_listed_metrics(info: BundleInfo) -> dict[str, float]:
    """Return the test and cross-validation metrics that model listings show."""
    keys = (f"{prefix}_{name}" for prefix in ("test", "cv") for name in info.outcome.listed_metrics)
    return {key: info.metrics[key] for key in keys if key in info.metrics}


def build_version_tags(pending: PendingVersion) -> dict[str, str]:
    info = pending.info
    return {
        "kind": info.kind,
        "dataset": info.provenance.get("adapted_to", info.provenance["dataset"]),
        "holds_patients": str(info.holds_patients).lower(),
        "sha256": compute_file_sha256(pending.staging_directory / MODEL_DIRECTORY / BUNDLE_FILE),
        BEATS_NULL_MODEL_TAG: str(not pending.null_model_failure).lower(),
        TRAINING_RUN_TAG: info.provenance.get("run_id", "unknown"),
        **{key: info.provenance[key] for key in LINEAGE_TAGS if key in info.provenance},
        **{key: f"{value:.3f}" for key, value in select_listed_metrics(info).items()},
    }
