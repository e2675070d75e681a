"""Rank sketches: recognition of a known sample after rounding, renormalisation or feature loss.

Ranks within a sample are invariant to per-sample normalisation, and ranks within a feature to
per-feature normalisation. The leading principal components, which unrelated patients share, are
removed. A sample matches if its residual is nearer to one known patient's than chance allows.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import (
    Matrix,
    count_non_modal_values,
    rank_within_features,
    rank_within_samples,
    select_ranked_features,
)

MIN_FEATURES = 12
MIN_PATIENTS = 8
MIN_RANKED_SAMPLES = 5  # for ranks within a feature to carry information
MAX_COMPONENTS = 10
NEIGHBOUR_COUNT = 6
FALSE_MATCH_RATE = 1e-6  # per sample and comparison
# Distances are 1 - correlation. The ratio is to the distance between unrelated neighbours.
MIN_DISTANCE = 0.004
MAX_DISTANCE = 0.35
MAX_DISTANCE_RATIO = 0.5
BATCH_SIZE = 500
RANK_LEVELS = 254  # Stored ranks are the bytes 1 to 255; 0 is a missing value.


@dataclass(frozen=True)
class Sketch:
    """The ranks of a cohort's samples in one view, without ids, outcomes or measured values."""

    view: str
    features: Sequence[str]
    sample_ranks: Matrix  # [samples, features], ranked within each sample
    feature_ranks: Matrix  # [samples, features], ranked within each feature
    patient_codes: NDArray[np.intp]  # equal for the samples of one patient
    is_labelled: NDArray[np.bool_]  # whether the model was fitted to the sample's label

    @classmethod
    def from_values(
        cls,
        view: str,
        features: Sequence[str],
        values: Matrix,
        groups: NDArray[np.str_],
        is_labelled: NDArray[np.bool_],
    ) -> Self | None:
        """Return None if the view has too few features or patients to identify a sample."""
        columns = select_ranked_features(values)
        values = values[:, columns]
        rows = np.flatnonzero(count_non_modal_values(values) >= MIN_FEATURES - 1)
        if len(set(groups[rows])) < MIN_PATIENTS:
            return None
        # Sorted by value, so that neither the order nor the codes align with the stored ids.
        rows = rows[np.lexsort(values[rows].T)]
        _, first_rows, group_indices = np.unique(
            groups[rows], return_index=True, return_inverse=True
        )
        return cls(
            view=view,
            features=[features[column] for column in columns],
            sample_ranks=rank_within_samples(values[rows]),
            feature_ranks=rank_within_features(values[rows]),
            patient_codes=first_rows[group_indices],
            is_labelled=is_labelled[rows],
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        feature_count = len(content["features"])
        return cls(
            view=content["view"],
            features=content["features"],
            sample_ranks=_decode_ranks(content["sample_ranks"], feature_count),
            feature_ranks=_decode_ranks(content["feature_ranks"], feature_count),
            patient_codes=np.array(content["patient_codes"]),
            is_labelled=np.array(content["is_labelled"], bool),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "view": self.view,
            "features": list(self.features),
            "sample_ranks": _encode_ranks(self.sample_ranks),
            "feature_ranks": _encode_ranks(self.feature_ranks),
            "patient_codes": self.patient_codes.tolist(),
            "is_labelled": self.is_labelled.tolist(),
        }

    def match_samples(self, features: Sequence[str], values: Matrix) -> NDArray[np.intp]:
        """Return the index of the sketch's sample that each row of `values` matches, or -1."""
        matches = np.full(len(values), -1, np.intp)
        column_by_name = {name: column for column, name in enumerate(features)}
        columns = np.array([column_by_name.get(name, -1) for name in self.features])
        has_values = ~np.isnan(values).all(axis=0)
        is_shared = (columns >= 0) & has_values[columns]
        values = values[:, columns[is_shared]]
        rows = np.flatnonzero(count_non_modal_values(values) >= MIN_FEATURES - 1)
        if not len(rows):
            return matches
        for known, queries in self._build_representation_pairs(values[rows], is_shared):
            index = _ResidualIndex(known, self.patient_codes)
            for query in queries:
                matches[rows] = np.where(matches[rows] >= 0, matches[rows], index.match_rows(query))
        return matches

    def _build_representation_pairs(
        self, values: Matrix, is_shared: NDArray[np.bool_]
    ) -> Iterator[tuple[Matrix, list[Matrix]]]:
        """Yield each representation of the known samples, with those of `values` to compare."""
        known_ranks = rank_within_samples(self.sample_ranks[:, is_shared])
        query_ranks = rank_within_samples(values)
        # These two depend on the other rows of `values`, and so follow a per-feature rescaling.
        cohort_queries = []
        if len(values) >= MIN_RANKED_SAMPLES:
            cohort_queries = [rank_within_features(values), rank_within_features(query_ranks)]
            yield self.feature_ranks[:, is_shared], cohort_queries
        single_sample_query = rank_within_features(query_ranks, known_ranks)
        yield rank_within_features(known_ranks), [single_sample_query, *cohort_queries]


class _ResidualIndex:
    """Nearest-neighbour search among known samples, without their leading components."""

    def __init__(self, ranks: Matrix, patient_codes: NDArray[np.intp]) -> None:
        centred = np.nan_to_num(ranks - np.float32(0.5))
        patient_count = len(set(patient_codes))
        component_count = min(MAX_COMPONENTS, patient_count // 8, ranks.shape[1] // 8)
        _, eigenvectors = np.linalg.eigh(centred.T @ centred)
        self._components = eigenvectors[:, ::-1][:, :component_count]
        self._patient_codes = patient_codes
        self._residuals = self._compute_residuals(ranks)
        sampled = np.arange(0, len(ranks), len(ranks) // BATCH_SIZE + 1)
        distances = self._measure_to_other_patients(self._residuals[sampled], sampled)
        nearest = np.sort(distances, axis=1)[:, :NEIGHBOUR_COUNT]
        self._dense_spacing = np.quantile(nearest[:, 0], 0.1)
        # In d dimensions, a ratio of squared distances is below t with probability t ** (d / 2).
        # The mean log ratio among neighbours estimates 2 / d (Levina and Bickel, 2004).
        exponent = np.median(np.log(nearest[:, -1:] / nearest[:, :-1]).mean(axis=1))
        self._max_ratio = min(MAX_DISTANCE_RATIO, FALSE_MATCH_RATE ** float(exponent))

    def match_rows(self, ranks: Matrix) -> NDArray[np.intp]:
        """Return the index of the known sample that each row matches, or -1."""
        starts = range(0, len(ranks), BATCH_SIZE)
        return np.concatenate([self._match_batch(ranks[s : s + BATCH_SIZE]) for s in starts])

    def _match_batch(self, ranks: Matrix) -> NDArray[np.intp]:
        residuals = self._compute_residuals(ranks)
        distances = self._measure_distances(residuals)
        best = distances.argmin(axis=1)
        best_distance = distances.min(axis=1)
        runner_up = self._measure_to_other_patients(residuals, best).min(axis=1)
        local_spacing = self._measure_to_other_patients(self._residuals[best], best).min(axis=1)
        spacing = np.minimum(np.minimum(runner_up, local_spacing), self._dense_spacing)
        # A residual that a few features dominate, as in sparse counts, has fewer dimensions than
        # the cohort's estimate, and so coincides by chance more easily.
        # For a unit vector of d Gaussian coordinates, the fourth powers sum to about 3 / d.
        dimension = 3 / (residuals**4).sum(axis=1).clip(1e-12)
        max_ratio = np.minimum(self._max_ratio, FALSE_MATCH_RATE ** (2 / dimension))
        is_match = best_distance < np.minimum(MAX_DISTANCE, max_ratio * spacing)
        return np.where(is_match, best, -1)

    def _compute_residuals(self, ranks: Matrix) -> Matrix:
        centred = np.nan_to_num(ranks - np.float32(0.5))
        residuals = centred - centred @ self._components @ self._components.T
        norms = np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-6)
        return np.asarray(residuals / norms, np.float32)

    def _measure_distances(self, residuals: Matrix) -> Matrix:
        return np.asarray(1 - residuals @ self._residuals.T, np.float32).clip(MIN_DISTANCE)

    def _measure_to_other_patients(self, residuals: Matrix, excluded: NDArray[np.intp]) -> Matrix:
        """Return distances that are infinite for the patient of each row's `excluded` sample."""
        distances = self._measure_distances(residuals)
        distances[self._patient_codes[excluded, None] == self._patient_codes] = np.inf
        return distances


def _encode_ranks(ranks: Matrix) -> str:
    codes = np.nan_to_num(1 + np.round(ranks * RANK_LEVELS)).astype(np.uint8)
    return base64.b64encode(codes.tobytes()).decode()


def _decode_ranks(text: str, feature_count: int) -> Matrix:
    codes = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, feature_count)
    return np.where(codes > 0, (codes - 1.0) / RANK_LEVELS, np.nan).astype(np.float32)
