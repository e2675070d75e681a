"""The record of a training cohort, with which later jobs recognise its patients and features."""

import csv
import gzip
import hashlib
import io
import json
import logging
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.duplicates.genotype_hashes import hash_genotype_blocks
from mocat_mlops.data.duplicates.marker_sketches import MAX_VIEW_FEATURES, MarkerSketch
from mocat_mlops.data.duplicates.public_ids import collect_public_ids, extract_public_id
from mocat_mlops.data.duplicates.ranks import MAX_RANKED_FEATURES
from mocat_mlops.data.duplicates.replicates import (
    MIN_IDENTIFYING_VALUES,
    has_many_distinct_values,
    is_identifying,
)
from mocat_mlops.data.duplicates.sketches import Sketch
from mocat_mlops.data.split import Split
from mocat_mlops.outcomes.base import Groups
from mocat_mlops.scoring.writers import encode_delimited
from mocat_mlops.settings.preprocessing import is_clinical_view
from mocat_mlops.tracking.location import COHORT_FILE, SPLIT_FILE, StoreLocation
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.store import open_store

if TYPE_CHECKING:
    from mocat_mlops.export.metadata_builder import BundleMetadataBuilder

log = logging.getLogger(__name__)

MIN_IDENTIFYING_FEATURES = 64


def compute_fingerprints(
    rows: NDArray[np.float32], schema: Schema, groups: Groups | None = None
) -> list[set[str]]:
    """Return, for each row, the hashes that could identify its patient.

    They hash each view, the whole row, or blocks of genotypes. Hashes that will be stored
    need the rows' `groups`.
    """
    hashes = hash_genotype_blocks(rows, schema, groups)
    for row, row_hashes in zip(rows, hashes, strict=True):
        segments = [
            row[column_slice]
            for column_slice in schema.slices.values()
            if _is_identifying(row[column_slice])
        ]
        if not segments and len(np.unique(row)) >= MIN_IDENTIFYING_VALUES:
            segments = [row]
        row_hashes.update(map(_hash_values, segments))
    return hashes


def _is_identifying(values: NDArray[np.float32]) -> bool:
    """Return False for few distinct fractions, as in the log ratios of a one-taxon profile."""
    observed = values[~np.isnan(values)]
    if has_many_distinct_values(observed):
        return True
    return is_identifying(values) and bool(np.mean(observed == observed.round()) > 0.5)


def _hash_values(values: NDArray[np.float32]) -> str:
    # Signs of zero and NaN payloads are normalised, because they differ between readers.
    return hashlib.sha256(np.nan_to_num(values + 0, nan=-np.inf).tobytes()).hexdigest()[:16]


class IdentifyingValues(NamedTuple):
    """The values by which patients are recognised. For a panel, they exceed the model's inputs."""

    schema: Schema
    values: NDArray[np.float32]

    def build_sketches(self, groups: Groups, is_labelled: NDArray[np.bool_]) -> list[Sketch]:
        sketches = (
            Sketch.from_values(
                view, self.schema.views[view], self.values[:, columns], groups, is_labelled
            )
            for view, columns in self.schema.slices.items()
            if _is_sketchable(self.schema, view)
        )
        return list(filter(None, sketches))

    def build_marker_sketches(
        self, groups: Groups, is_labelled: NDArray[np.bool_], clinical_views: Container[str] = ()
    ) -> list[MarkerSketch]:
        """Return one sketch of all the narrow assays together, if they identify a patient."""
        indices = [
            index
            for view, columns in self.schema.slices.items()
            if _is_sketchable(self.schema, view) and view not in clinical_views
            if len(self.schema.views[view]) <= MAX_VIEW_FEATURES
            for index in range(columns.start, columns.stop)
        ]
        names = [self.schema.columns[index] for index in indices]
        sketch = MarkerSketch.from_values(names, self.values[:, indices], groups, is_labelled)
        return [sketch] if sketch else []


def _is_sketchable(schema: Schema, view: str) -> bool:
    """Return False for categories and genotypes, whose ranks are their values."""
    coding = schema.get_coding(view)
    return not (coding.levels or coding.alleles)


def _has_too_few_features(schema: Schema, view: str) -> bool:
    """Return whether `view` is a table of measurements with too few to identify a patient."""
    coding = schema.get_coding(view)
    is_measurements = not (coding.levels or coding.alleles or coding.shape)
    return is_measurements and len(schema.views[view]) < MIN_IDENTIFYING_FEATURES


def _select_identifying_values(
    cohort: Cohort, split: Split, model_schema: Schema
) -> IdentifyingValues:
    names = set(model_schema.columns)
    for view in model_schema.views:
        if _has_too_few_features(model_schema, view):
            names.update(cohort.schema.select_views(view).columns)
    columns = np.flatnonzero([name in names for name in cohort.schema.columns])
    values = cohort.values
    if split.is_test.any() or len(columns) < values.shape[1]:
        values = values[np.ix_(~split.is_test, columns)]
    return IdentifyingValues(cohort.schema.select_features(columns), values)


def build_training_files(
    cohort: Cohort, split: Split, builder: BundleMetadataBuilder
) -> dict[str, bytes]:
    """Return the record's files, by name, for the models that `builder` describes."""
    hashes = compute_fingerprints(
        builder.data.measured_rows.take(builder.column_indices, 1),
        builder.schema,
        builder.data.groups,
    )
    split_by_sample = split.to_assignments(cohort)
    identifying = _select_identifying_values(cohort, split, builder.schema)
    groups = cohort.groups[~split.is_test]
    is_labelled = np.ones(len(groups), bool)
    sketches = identifying.build_sketches(groups, is_labelled)
    clinical_views = [
        view for view in cohort.schema.views if is_clinical_view(view, cohort.get_settings(view))
    ]
    marker_sketches = identifying.build_marker_sketches(groups, is_labelled, clinical_views)
    content = {
        "features": builder.data.schema.views,
        "fingerprints": sorted(set().union(*hashes)),
        "groups": sorted(set(groups) - set(split_by_sample)),
        "sketches": [sketch.to_json() for sketch in sketches],
        "marker_sketches": [sketch.to_json() for sketch in marker_sketches],
    }
    return _encode_files(content, split_by_sample)


def _encode_files(
    content: Mapping[str, Any], split_by_sample: Mapping[str, str]
) -> dict[str, bytes]:
    compressed = gzip.compress(json.dumps(content).encode(), compresslevel=1, mtime=0)
    table = encode_delimited(
        {"sample": list(split_by_sample), "split": list(split_by_sample.values())}
    )
    return {SPLIT_FILE: table, COHORT_FILE: compressed}


@dataclass(frozen=True)
class TrainingRecord:
    """The patients and features that a model was trained on.

    For a bundle that was trained in another store, only its input features are available.
    """

    info: BundleInfo
    ids: frozenset[str] | None  # of the training samples and of their groups
    hashes: frozenset[str]
    features: Mapping[str, Sequence[str]]
    test_ids: frozenset[str]
    unlabelled: frozenset[str] = frozenset()  # the ids and hashes used only for alignment
    is_complete: bool = True  # False if adapted in this store, but first trained in another
    sketches: Sequence[Sketch] = ()
    labelled_only: bool = False  # whether a sketch's unlabelled samples are ignored
    marker_sketches: Sequence[MarkerSketch] = ()

    @classmethod
    def from_store(cls, info: BundleInfo) -> TrainingRecord:
        """Load the bundle's record from the current store, or return an empty record."""
        location = StoreLocation.from_environment()
        if not location.registry_location.exists():
            return cls.from_files(info, {})
        with open_store(location, writing=False) as store:
            return cls.from_files(info, Registry(store).read_training_files(info))

    @classmethod
    def from_files(cls, info: BundleInfo, files: Mapping[str, bytes]) -> TrainingRecord:
        """Decode the output of `build_training_files`. Either file may be absent."""
        samples_by_split = defaultdict[str, set[str]](set)
        split_text = files.get(SPLIT_FILE, b"").decode()
        for sample, split_name in csv.reader(io.StringIO(split_text)):
            samples_by_split[split_name] |= {sample, sample.removeprefix("'")}
        ids = frozenset(samples_by_split["train"]) or None
        content: dict[str, Any] = {"features": info.views, "fingerprints": []}
        if compressed := files.get(COHORT_FILE):
            content = json.loads(gzip.decompress(compressed))
            ids = ids and ids.union(content.get("groups", ()))
        return cls(
            info=info,
            ids=ids,
            hashes=frozenset(content["fingerprints"]),
            features=content["features"],
            test_ids=frozenset(samples_by_split["test"]),
            unlabelled=frozenset(content.get("unlabelled", ())),
            is_complete=bool(ids) and content.get("is_whole", True),
            sketches=list(map(Sketch.from_json, content.get("sketches", ()))),
            marker_sketches=list(map(MarkerSketch.from_json, content.get("marker_sketches", ()))),
        )

    def select_labelled(self) -> TrainingRecord:
        """Return the record of only those patients whose labels were used for fitting."""
        ids = self.ids and self.ids - self.unlabelled
        return replace(self, ids=ids, hashes=self.hashes - self.unlabelled, labelled_only=True)

    def build_identifying_schema(self, schema: Schema) -> Schema | None:
        """Return `schema` with the further features that identify a patient, if it needs any."""
        views = dict(schema.views)
        for view, features in schema.views.items():
            if _has_too_few_features(schema, view):
                sketched_features = [
                    feature
                    for sketch in self.sketches
                    if sketch.view == view
                    for feature in sketch.features
                ]
                extra_features = (
                    sketched_features or self.features.get(view, ())[:MAX_RANKED_FEATURES]
                )
                views[view] = list(dict.fromkeys([*features, *extra_features]))
        wider_schema = replace(schema, views=views, required_match_fraction=0)
        return None if wider_schema.sizes == schema.sizes else wider_schema

    def mark_training_samples(
        self, rows: SampleMatrix, groups: Groups, identifying: IdentifyingValues | None = None
    ) -> NDArray[np.bool_]:
        """Mark the rows that match a training sample, or share a group with a row that does."""
        is_id_match = self.match_ids(rows.samples)
        is_value_match = self.match_fingerprints(rows.values)
        is_value_match |= self.match_sketches(
            identifying or IdentifyingValues(self.info.schema, rows.values)
        )
        if is_id_match.any() and self.hashes and not is_value_match.any():
            log.warning(
                "Some ids are those of training patients, though no values are. If they are other"
                " people, give them other ids."
            )
        is_match = is_id_match | is_value_match | self.match_ids(groups.tolist())
        return np.isin(groups, groups[is_match])

    def build_adapted_files(
        self,
        rows: SampleMatrix,
        groups: Groups,
        is_labelled: NDArray[np.bool_],
        identifying: IdentifyingValues | None = None,
    ) -> dict[str, bytes]:
        """Return the record's files for a model that was adapted from this one to `rows`."""
        hashes = compute_fingerprints(rows.values, self.info.schema, groups)
        identifiers = [
            {sample, group, *row_hashes}
            for sample, group, row_hashes in zip(rows.samples, groups, hashes, strict=True)
        ]
        identifying = identifying or IdentifyingValues(self.info.schema, rows.values)
        sketches = [*self.sketches, *identifying.build_sketches(groups, is_labelled)]
        marker_views = {
            column.partition(":")[0] for sketch in self.marker_sketches for column in sketch.columns
        }
        other_views = self.info.views.keys() - marker_views
        marker_sketches = [
            *self.marker_sketches,
            *identifying.build_marker_sketches(groups, is_labelled, other_views),
        ]
        labelled_record = self.select_labelled()
        labelled_identifiers = labelled_record.hashes.union(
            labelled_record.ids or (), *compress(identifiers, is_labelled)
        )
        content = {
            "features": self.features,
            "fingerprints": sorted(self.hashes.union(*hashes)),
            "groups": sorted(set(groups) - set(rows.samples)),
            "unlabelled": sorted(self.unlabelled.union(*identifiers) - labelled_identifiers),
            "is_whole": self.is_complete,
            "sketches": [sketch.to_json() for sketch in sketches],
            "marker_sketches": [sketch.to_json() for sketch in marker_sketches],
        }
        split_by_sample = dict.fromkeys(sorted(self.test_ids), "test")
        split_by_sample |= dict.fromkeys([*sorted(self.ids or ()), *rows.samples], "train")
        return _encode_files(content, split_by_sample)

    def match_sketches(self, identifying: IdentifyingValues) -> NDArray[np.bool_]:
        """Mark the rows that are known samples in some view, though rounded or renormalised."""
        schema, values = identifying
        is_match = np.zeros(len(values), bool)
        for sketch in self.sketches:
            if sketch.view in schema.views:
                view_values = values[:, schema.slices[sketch.view]]
                matches = sketch.match_samples(schema.views[sketch.view], view_values)
                is_counted = sketch.is_labelled[matches] | (not self.labelled_only)
                is_match |= (matches >= 0) & is_counted
        for marker_sketch in self.marker_sketches:
            matches = marker_sketch.match_samples(schema.columns, values)
            is_counted = marker_sketch.is_labelled[matches] | (not self.labelled_only)
            is_match |= (matches >= 0) & is_counted
        return is_match

    def match_ids(self, names: Sequence[str]) -> NDArray[np.bool_]:
        """Mark the `names` that are known ids, or have the same public id as one."""
        ids = self.ids or frozenset()
        public_ids = collect_public_ids(ids)
        return np.array([name in ids or extract_public_id(name) in public_ids for name in names])

    def match_fingerprints(self, rows: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Mark the rows whose values in some view equal a training sample's, whatever their id."""
        hashes = compute_fingerprints(rows, self.info.schema)
        return np.array([bool(self.hashes & row_hashes) for row_hashes in hashes])
