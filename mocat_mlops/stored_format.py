"""The stored format: the name and keys under which each class is written, and their codec.

Bundles, registry tags and the catalogue's cache depend on these names, so they never change. To
rename an attribute, write its entry as `key:attribute`. To rename or move a class, change its path.
Any other change needs a migration in `bundle/migrations.py`.
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

# Stored name: (class path, keys). A NamedTuple is stored as a list, in key order.
STORED_TYPES = {
    # Records, stored as JSON.
    "BundleInfo": (
        "mocat_mlops.bundle.metadata.BundleInfo",
        "name kind outcome views used confidence holds_patients settings variants metrics"
        " provenance codings preprocessing usual conformal members shift lineage format",
    ),
    "Coding": (
        "mocat_mlops.data.core.schema.Coding",
        "levels missing alleles shape affine layout shared_names omits_undetected unit"
        " dropped_features",
    ),
    "DriftThresholds": (
        "mocat_mlops.drift.row_drift.DriftThresholds",
        "distance spread slope values:typical_range discrete:is_discrete scale dispersion ranges",
    ),
    "UsualScale": (
        "mocat_mlops.drift.scale_shift.ScaleReference",
        "features logs:mean_log_magnitudes strata",
    ),
    "ValueRange": (
        "mocat_mlops.drift.value_ranges.ValueRange",
        "low high min_plausible max_plausible",
    ),
    "Reference": (
        "mocat_mlops.drift.mean_shift.ShiftReference",
        "start width mean common:common_directions axes deviations bounds centres"
        " shares:stratum_fractions errors:mean_variances variances freedom:degrees_of_freedom"
        " level:row_mean_variance scatter:log_deviation_variance structure:explained_fraction"
        " patients:patients_per_row",
    ),
    "Classification": (
        "mocat_mlops.outcomes.classification.outcome.Classification",
        "classes positive column sensitivity threshold",
    ),
    "Regression": ("mocat_mlops.outcomes.regression.outcome.Regression", "number scale deviation"),
    "Scale": (
        "mocat_mlops.outcomes.regression.scale.TargetScale",
        "mean deviation sign origin highest lowest",
    ),
    "Survival": (
        "mocat_mlops.outcomes.survival.outcome.Survival",
        "time event codes horizon times hazards cuts:risk_thresholds asked:output_horizons"
        " time_unit entry metric_horizons",
    ),
    "Joint": ("mocat_mlops.outcomes.joint.outcome.Joint", "outcomes"),
    "Move": (
        "mocat_mlops.tracking.alias_history.AliasChange",
        "action old:old_version new:new_version why:reason checks:rule_results who:user_name"
        " when:timestamp",
    ),
    # Torch modules, stored in a bundle's `training_info`.
    "mocat_mlops.Graph": ("mocat_mlops.models.heads.InferenceModule", "preprocessing head"),
    "mocat_mlops.Calibrated": (
        "mocat_mlops.models.heads.CalibratedHead",
        "kept:feature_masks parts:heads calibrator",
    ),
    "mocat_mlops.WeightedMean": (
        "mocat_mlops.models.heads.WeightedMeanHead",
        "kept:feature_masks weights parts:heads",
    ),
    "mocat_mlops.SideBySide": (
        "mocat_mlops.models.heads.ConcatHead",
        "kept:feature_masks parts:heads",
    ),
    "mocat_mlops.LinearHead": (
        "mocat_mlops.models.ridge_solver.LinearHead",
        "kept:feature_masks weights bias link",
    ),
    "mocat_mlops.ForestHead": (
        "mocat_mlops.models.forest_head.ForestHead",
        "depth ramp_width roots columns thresholds edge_targets changes root_votes decoder",
    ),
    "mocat_mlops.MocatHead": (
        "mocat_mlops.models.mocat.head.MocatHead",
        "route network link projections",
    ),
    "mocat_mlops.Projections": ("mocat_mlops.models.mocat.head.Projections", "view"),
    "mocat_mlops.MocatNetwork": (
        "mocat_mlops.models.mocat.network.MocatNetwork",
        "members views auxiliaries fusion attention classifier confnet",
    ),
    "mocat_mlops.Autoencoder": ("mocat_mlops.models.mocat.layers.Autoencoder", "encode decode"),
    "mocat_mlops.SelfAttention": (
        "mocat_mlops.models.mocat.layers.SelfAttention",
        "layout query_key_value output",
    ),
    "mocat_mlops.Linear": ("mocat_mlops.models.mocat.layers.Linear", "weight bias"),
    "mocat_mlops.BatchNorm": ("mocat_mlops.models.mocat.layers.BatchNorm", "norm"),
    "mocat_mlops.Dropout": ("mocat_mlops.models.mocat.layers.Dropout", ""),
    "mocat_mlops.Elu": ("mocat_mlops.models.mocat.layers.Elu", "alpha inplace"),
    "mocat_mlops.RankHead": (
        "mocat_mlops.models.ranks.RankHead",
        "kept:feature_masks columns medians inverse_deviations weights bias link",
    ),
    "mocat_mlops.MmnHead": (
        "mocat_mlops.models.mmn.network.MmnHead",
        "kept:feature_masks stored vote",
    ),
    "mocat_mlops.StoredPatients": (
        "mocat_mlops.models.mmn.network.StoredPatients",
        "any_passed kept:feature_masks views",
    ),
    "mocat_mlops.StoredView": (
        "mocat_mlops.models.mmn.network.StoredView",
        "selected patients linkable axes",
    ),
    "mocat_mlops.Vote": (
        "mocat_mlops.models.mmn.network.NeighbourVote",
        "k mutual sigma2 log_weights fade:soft_margin radius votes prior tally:decoder",
    ),
    "mocat_mlops.ClassVote": (
        "mocat_mlops.outcomes.classification.objective.ClassVote",
        "power sizes",
    ),
    "mocat_mlops.TemperatureScaling": (
        "mocat_mlops.outcomes.classification.calibration.TemperatureScaling",
        "temperature slope intercept confidence intercepts",
    ),
    "mocat_mlops.LinearCalibration": (
        "mocat_mlops.outcomes.continuous_objective.LinearCalibration",
        "slope intercept link",
    ),
    "mocat_mlops.ByColumns": (
        "mocat_mlops.outcomes.joint.objective.ColumnwiseModule",
        "widths parts:component_modules",
    ),
    "mocat_mlops.JointCalibration": (
        "mocat_mlops.outcomes.joint.objective.JointCalibration",
        "widths confidence parts:component_modules",
    ),
    "mocat_mlops.Restore": (
        "mocat_mlops.outcomes.regression.objective.InverseTargetTransform",
        "sign deviation highest unit shift",
    ),
    "mocat_mlops.NeighbourMean": (
        "mocat_mlops.outcomes.regression.objective.NeighbourMean",
        "link",
    ),
    "mocat_mlops.Risk": ("mocat_mlops.outcomes.survival.objective.IdentityLink", ""),
    "mocat_mlops.NeighbourRate": ("mocat_mlops.outcomes.survival.objective.NeighbourRate", "prior"),
    "mocat_mlops.Preprocessing": (
        "mocat_mlops.preprocessing.modules.PreprocessingModule",
        "inputs input_sizes holds_patients views",
    ),
    "mocat_mlops.ViewPreprocessing": (
        "mocat_mlops.preprocessing.modules.ViewPreprocessing",
        "transform kept:feature_count dropped inputs least_observed:min_observed has_categories"
        " imputer level source mean inverse_scale median scale drift correction",
    ),
    "mocat_mlops.ProjectedView": (
        "mocat_mlops.preprocessing.modules.ProjectedView",
        "transform kept:feature_count dropped inputs least_observed:min_observed has_categories"
        " imputer level source mean inverse_scale median scale drift correction axes",
    ),
    "mocat_mlops.Transform": (
        "mocat_mlops.preprocessing.transforms.Transform",
        "name offset reference usual:reference_log_means undetected",
    ),
    "mocat_mlops.DriftStatistics": (
        "mocat_mlops.preprocessing.drift.DriftStatistics",
        "by_feature by_score by_square",
    ),
    "mocat_mlops.NeighbourImputer": (
        "mocat_mlops.preprocessing.neighbours.NeighbourImputer",
        "neighbours scores observed",
    ),
}


class StoredType(NamedTuple):
    """One entry of `STORED_TYPES`."""

    name: str
    attribute_by_key: Mapping[str, str]

    def to_key(self, attribute: str) -> str:
        """Return the key of `attribute`. A numbered one, such as `view2`, keeps its number."""
        for key, declared_attribute in self.attribute_by_key.items():
            if attribute == declared_attribute:
                return key
        stem = attribute.rstrip("0123456789")
        if stem != attribute:
            return self.to_key(stem) + attribute.removeprefix(stem)
        raise TypeError(f"STORED_TYPES['{self.name}'] has no key for the attribute '{attribute}'")

    def to_attribute(self, key: str) -> str:
        """Return the attribute that `key` is read into."""
        if key in self.attribute_by_key:
            return self.attribute_by_key[key]
        stem = key.rstrip("0123456789")
        return self.attribute_by_key.get(stem, stem) + key.removeprefix(stem)


def get_stored_type(cls: type) -> StoredType:
    """Return the entry of `cls`, or raise TypeError if it has none."""
    class_path = f"{cls.__module__}.{cls.__qualname__}"
    for name, (declared_path, keys) in STORED_TYPES.items():
        if declared_path == class_path:
            return StoredType(name, _parse_keys(keys))
    raise TypeError(f"{class_path} cannot be stored: add it to STORED_TYPES")


@cache
def _parse_keys(keys: str) -> dict[str, str]:
    attribute_by_key = {}
    for entry in keys.split():
        key, _, attribute = entry.partition(":")
        attribute_by_key[key] = attribute or key
    return attribute_by_key


def encode_record(record: Any) -> dict[str, Any]:
    """Return the fields of a dataclass by their stored keys."""
    stored_type = get_stored_type(type(record))
    return {
        stored_type.to_key(field.name): _encode_value(getattr(record, field.name))
        for field in fields(record)
    }


def _encode_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _encode_value(entry) for name, entry in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        attributes = get_stored_type(type(value)).attribute_by_key.values()
        return [getattr(value, attribute) for attribute in attributes]
    return value


def decode_record[Record](cls: type[Record], stored: Any) -> Record:
    """Build a dataclass from its stored keys, or a NamedTuple from its stored list.

    Unknown keys are ignored, since a later release may add optional metadata.
    """
    attribute_by_key = get_stored_type(cls).attribute_by_key
    if issubclass(cls, tuple):
        stored = dict(zip(attribute_by_key, stored, strict=False))
    arguments = {
        attribute: stored[key] for key, attribute in attribute_by_key.items() if key in stored
    }
    return cls(**arguments)
