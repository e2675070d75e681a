"""Export and registration of new model versions, for `train`, `adapt` and `models import`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.evaluation.adaptation import MIN_LABELS_FOR_PROD, UNTESTED_REASON
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.model_card import describe_registered_model, render_model_card
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.pending_version import PendingVersion
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.runs import Run
from mocat_mlops.tracking.staging import create_staging_directory

if TYPE_CHECKING:
    from mocat_mlops.models.heads import InferenceModule

log = logging.getLogger(__name__)


class ExportRequest(NamedTuple):
    """A fitted model, to be registered under `info.name`."""

    graph: InferenceModule
    info: BundleInfo
    run: Run


@dataclass
class Registration:
    """Stages versions, and registers none until every bundle has passed its checks.

    `drafts` and `versions` are keyed by `Estimator.name`, which a bundle stores as `info.kind`.
    """

    registry: Registry
    staging_directory: Path
    pending_versions: dict[str, PendingVersion] = field(default_factory=dict)
    versions: dict[str, RegisteredVersion] = field(default_factory=dict)

    def export_models(
        self,
        requests: Sequence[ExportRequest],
        outcome: Outcome,
        sample_rows: NDArray[np.float32],
        record_files: Mapping[str, bytes],
    ) -> None:
        """Export and stage models that share their preprocessing.

        `sample_rows` are used for the parity check and the mean gradients. `record_files` are the
        training record, which is stored with each version.
        """
        # These import torch, which `mocat models import` does not need.
        from mocat_mlops.export.metadata_builder import compute_mean_gradients
        from mocat_mlops.export.onnx_tracing import trace_models
        from mocat_mlops.export.writer import export_bundle

        graphs = [request.graph for request in requests]
        protos = trace_models(graphs, requests[0].info.output_names, self.staging_directory)
        for (graph, info, run), proto in zip(requests, protos, strict=True):
            draft = self._add_pending_version(info.name, run, info)
            # A resumed training must not rewrite files that an alias may already point at.
            if run.is_reopened and self.registry.find_version_for_run(run):
                continue
            bundle_path = self.get_bundle_path(info.kind)
            gradients = compute_mean_gradients(graph, outcome, sample_rows)
            export_bundle(proto, graph, info, sample_rows, bundle_path, gradients)
            draft.stage_files(bundle_path, record_files)

    def stage_bundle(self, name: str, run: Run, info: BundleInfo, bundle_path: Path) -> None:
        """Stage an existing bundle file, to be registered under `name`."""
        draft = self._add_pending_version(name, run, info)
        draft.stage_files(bundle_path, self.registry.read_training_files(info))

    def get_bundle_path(self, model_name: str) -> Path:
        """Return the file to which `export_models` writes the bundle of `model_name`."""
        return self.pending_versions[model_name].staging_directory.with_suffix(".onnx")

    def register_versions(self) -> dict[str, RegisteredVersion]:
        """Register every staged model, and return `versions`."""
        versions = self.registry.register_versions(list(self.pending_versions.values()))
        self.versions = dict(zip(self.pending_versions, versions, strict=True))
        return self.versions

    def _add_pending_version(self, name: str, run: Run, info: BundleInfo) -> PendingVersion:
        self.pending_versions[info.kind] = create_pending_version(
            name, run, info, self.staging_directory
        )
        return self.pending_versions[info.kind]


@contextmanager
def open_registration(registry: Registry) -> Iterator[Registration]:
    """Yield an empty registration. On success, warn of each version that stays a candidate."""
    with create_staging_directory(registry.store.location.staging_root) as staging_directory:
        registration = Registration(registry, staging_directory)
        yield registration
    for model_name, version in registration.versions.items():
        _warn_if_not_promoted(version, registration.pending_versions[model_name])


def create_pending_version(
    name: str, run: Run, info: BundleInfo, staging_directory: Path
) -> PendingVersion:
    shortfall = find_shortfall(info)
    card = render_model_card(info, name)
    description = describe_registered_model(info, name)
    return PendingVersion(name, run, info, staging_directory / run.id, card, shortfall, description)


def find_shortfall(info: BundleInfo) -> str | None:
    """Return why a version of this bundle may not become prod by itself, or None if it may."""
    provenance = info.provenance
    if "adaptation_shortfall" in provenance:
        return provenance["adaptation_shortfall"] or None
    # An adapted bundle from before that key has its parent's scores unless it had enough labels.
    if int(provenance.get("adapted_labels", MIN_LABELS_FOR_PROD)) < MIN_LABELS_FOR_PROD:
        return UNTESTED_REASON
    patient_count = int(provenance.get("calibration_groups", provenance.get("train_groups", 0)))
    return info.outcome.check_against_null_model(info.conformal, patient_count or None)


def _warn_if_not_promoted(version: RegisteredVersion, draft: PendingVersion) -> None:
    if draft.null_model_failure:
        log.warning(
            "%s stays a candidate: %s. To score with it all the same, use --model registry:/%s; to"
            " make it prod, `mocat models promote %s %d`.",
            version,
            draft.null_model_failure,
            version,
            version.name,
            version.number,
        )
