"""The metadata that a bundle stores with its ONNX graph."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.migrations import migrate_metadata
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.drift.mean_shift import ShiftReference
from mocat_mlops.drift.row_drift import DriftThresholds
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import ConformalScores, Outcome
from mocat_mlops.stored_format import decode_record, encode_record, get_stored_type

FORMAT_VERSION = 2
METADATA_KEY = "mocat"
GRADIENTS_KEY = "mocat.leverage"  # a separate entry, which is parsed only when it is needed
RANGES_KEY = "mocat.ranges"  # likewise


@dataclass(frozen=True)
class BundleInfo:
    """A model's metadata: its inputs, outcome, settings, metrics, provenance and drift limits."""

    name: str
    kind: str
    outcome: Outcome
    views: dict[str, list[str]]
    used: list[int]  # indices of the features that can affect a prediction, not only `distance`
    confidence: str
    holds_patients: bool
    settings: dict[str, Any]
    variants: list[Mapping[str, Any]]  # the other averaged trials, as changes to `settings`
    metrics: dict[str, float]
    provenance: dict[str, str]
    codings: dict[str, dict[str, Any]]  # by view, each a `Coding`
    preprocessing: dict[str, dict[str, Any]]  # by view, as fitted
    usual: dict[str, dict[str, Any]]  # by view, each a `DriftThresholds`
    conformal: ConformalScores
    # Of an ensemble, by kind: each member's `settings` and `variants`.
    members: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By view, each a `ShiftReference`. Categorical, genotype and clinical views have none.
    shift: dict[str, dict[str, Any]] = field(default_factory=dict)
    lineage: list[dict[str, str]] = field(default_factory=list)  # its adaptations, oldest first
    format: int = FORMAT_VERSION

    if not TYPE_CHECKING:

        def __getattr__(self, key):
            """Resolve any top-level key of the stored metadata, including the outcome's keys."""
            outcome = vars(self).get("outcome")
            if outcome is None:
                raise AttributeError(key)
            attribute = get_stored_type(BundleInfo).to_attribute(key)
            if attribute in vars(self):
                return getattr(self, attribute)
            return getattr(outcome, get_stored_type(type(outcome)).to_attribute(key))

    @cached_property
    def schema(self) -> Schema:
        codings = {view: decode_record(Coding, stored) for view, stored in self.codings.items()}
        return Schema(self.views, codings)

    @cached_property
    def drift_thresholds(self) -> dict[str, DriftThresholds]:
        return {view: decode_record(DriftThresholds, self.usual[view]) for view in self.views}

    @cached_property
    def shift_references(self) -> dict[str, ShiftReference]:
        return {view: decode_record(ShiftReference, stored) for view, stored in self.shift.items()}

    @property
    def aligned_views(self) -> dict[str, str]:
        """The reference site of each view that was aligned in training."""
        return {
            view: summary["reference_site"]
            for view, summary in self.preprocessing.items()
            if "reference_site" in summary
        }

    @property
    def distance_limits(self) -> dict[str, float]:
        return {view: thresholds.distance for view, thresholds in self.drift_thresholds.items()}

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the ONNX graph's outputs, starting with the predictions."""
        return self.outcome.output_tensor_name, "confidence", "distance", "profile", "scores"

    @cached_property
    def is_used(self) -> NDArray[np.bool_]:
        """A mask of shape (features,) that is true at the indices in `used`."""
        return np.isin(np.arange(len(self.schema.columns)), self.used)

    def to_json(self) -> str:
        stored = encode_record(self) | self.outcome.to_metadata()
        return json.dumps(stored | {"distance_limits": self.distance_limits})


def read_bundle_info(onnx_metadata: Mapping[str, str], path: object) -> BundleInfo:
    """Parse the ONNX metadata of the bundle at `path`, of any supported format."""
    try:
        stored = json.loads(onnx_metadata[METADATA_KEY])
        if stored["format"] > FORMAT_VERSION:
            raise MocatError(
                f"{path} is a bundle of format {stored['format']}, and this release reads up to"
                f" {FORMAT_VERSION}. Upgrade mocat_mlops."
            )
        stored = migrate_metadata(stored)
        return decode_record(BundleInfo, stored | {"outcome": Outcome.from_metadata(stored)})
    except (KeyError, TypeError, ValueError) as error:
        raise MocatError(f"{path} is damaged, or was not made by `mocat train`.") from error
