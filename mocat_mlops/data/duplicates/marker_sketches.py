"""Recognition of a known sample in narrow views, whose ranks are too few to identify it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.duplicates.ranks import Matrix
from mocat_mlops.data.duplicates.sketches import (
    BATCH_SIZE,
    FALSE_MATCH_RATE,
    MIN_PATIENTS,
    NEIGHBOUR_COUNT,
)

MAX_VIEW_FEATURES = 31  # A wider view is identified by its ranks.
MIN_MARKERS = 6
MIN_DISTINCT_VALUES = 20  # for a feature to be continuous
MAX_SCORE = 3.0
SCORE_STEP = MAX_SCORE / 127  # A stored score is one signed byte.
MISSING_CODE = -128
MIN_DISTANCE = SCORE_STEP**2 / 12  # the mean squared error of quantisation
MAX_DISTANCE_RATIO = 0.05  # to the squared distance between unrelated neighbours


@dataclass(frozen=True)
class MarkerSketch:
    """The quantised robust scores of a cohort's samples, without ids or outcomes."""

    columns: Sequence[str]  # as `view:feature`
    quartiles: Matrix  # [3, columns]
    scores: Matrix  # [samples, columns]
    patient_codes: NDArray[np.intp]  # equal for the samples of one patient
    is_labelled: NDArray[np.bool_]  # whether the model was fitted to the sample's label

    @classmethod
    def from_values(
        cls,
        columns: Sequence[str],
        values: Matrix,
        groups: NDArray[np.str_],
        is_labelled: NDArray[np.bool_],
    ) -> Self | None:
        """Return None if there are too few continuous features or patients to identify a sample."""
        min_distinct_count = max(min(MIN_DISTINCT_VALUES, len(set(groups)) // 2), 2)
        distinct_counts = [len(np.unique(column[~np.isnan(column)])) for column in values.T]
        indices = np.flatnonzero(np.array(distinct_counts) >= min_distinct_count)
        values = values[:, indices]
        rows = np.flatnonzero(np.count_nonzero(~np.isnan(values), axis=1) >= MIN_MARKERS)
        if len(set(groups[rows])) < MIN_PATIENTS:
            return None
        # Sorted by value, so that neither the order nor the codes align with the stored ids.
        rows = rows[np.lexsort(values[rows].T)]
        _, first_rows, group_indices = np.unique(
            groups[rows], return_index=True, return_inverse=True
        )
        quartiles = _compute_quartiles(values)
        return cls(
            columns=[columns[int(index)] for index in indices],
            quartiles=quartiles,
            scores=_compute_scores(values[rows], quartiles),
            patient_codes=first_rows[group_indices],
            is_labelled=is_labelled[rows],
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        codes = np.frombuffer(base64.b64decode(content["scores"]), np.int8)
        scores = np.where(codes == MISSING_CODE, np.nan, codes * SCORE_STEP).astype(np.float32)
        return cls(
            columns=content["columns"],
            quartiles=np.array(content["quartiles"], np.float32),
            scores=scores.reshape(-1, len(content["columns"])),
            patient_codes=np.array(content["patient_codes"]),
            is_labelled=np.array(content["is_labelled"], bool),
        )

    def to_json(self) -> dict[str, Any]:
        codes = np.nan_to_num(np.round(self.scores / SCORE_STEP), nan=MISSING_CODE).astype(np.int8)
        return {
            "columns": list(self.columns),
            "quartiles": self.quartiles.tolist(),
            "scores": base64.b64encode(codes.tobytes()).decode(),
            "patient_codes": self.patient_codes.tolist(),
            "is_labelled": self.is_labelled.tolist(),
        }

    def match_samples(self, columns: Sequence[str], values: Matrix) -> NDArray[np.intp]:
        """Return the index of the sketch's sample that each row of `values` matches, or -1."""
        index_by_name = {name: index for index, name in enumerate(columns)}
        indices = np.array([index_by_name.get(name, -1) for name in self.columns])
        is_shared = (indices >= 0) & ~np.isnan(values[:, indices]).all(axis=0)
        matches = np.full(len(values), -1, np.intp)
        if np.count_nonzero(is_shared) < MIN_MARKERS:
            return matches
        values = values[:, indices[is_shared]]
        index = _ScoreIndex(self.scores[:, is_shared], self.patient_codes)
        # The rows' own quartiles undo a per-feature rescaling of the whole cohort.
        for quartiles in (self.quartiles[:, is_shared], _compute_quartiles(values)):
            scores = _compute_scores(values, quartiles)
            for batch in np.array_split(np.arange(len(values)), len(values) // BATCH_SIZE + 1):
                rows = batch[matches[batch] < 0]
                matches[rows] = index.match_rows(scores[rows])
        return matches


def _compute_quartiles(values: Matrix) -> Matrix:
    return np.asarray(np.nanquantile(values, (0.25, 0.5, 0.75), axis=0), np.float32)


def _compute_scores(values: Matrix, quartiles: Matrix) -> Matrix:
    """Return robust scores, compressed in the tails. A feature with no spread scores NaN."""
    lower, median, upper = quartiles
    scores = np.arcsinh((values - median) / np.where(upper > lower, upper - lower, np.nan))
    return np.asarray(scores.clip(-MAX_SCORE, MAX_SCORE), np.float32)


class _ScoreIndex:
    """Nearest-neighbour search among known samples."""

    def __init__(self, scores: Matrix, patient_codes: NDArray[np.intp]) -> None:
        self._scores = np.nan_to_num(scores)
        self._patient_codes = patient_codes
        self._minima = np.fmin.reduce(scores)
        sampled = np.arange(0, len(scores), len(scores) // BATCH_SIZE + 1)
        distances = self._measure_to_other_patients(self._scores[sampled], sampled)
        nearest = np.sort(distances, axis=1)[:, :NEIGHBOUR_COUNT]
        # The mean log ratio among neighbours estimates 2 / dimension (Levina and Bickel, 2004).
        exponent = np.median(np.log(nearest[:, -1:] / nearest[:, :-1]).mean(axis=1))
        self._max_ratio = min(MAX_DISTANCE_RATIO, FALSE_MATCH_RATE ** float(exponent))
        self._median_spacing = np.median(nearest[:, 0])

    def match_rows(self, scores: Matrix) -> NDArray[np.intp]:
        """Return the index of the known sample that each row matches, or -1."""
        # Patients share the values at a detection limit, and those that were clipped.
        is_informative = (scores > self._minima + SCORE_STEP) & (scores < MAX_SCORE)
        filled = np.nan_to_num(scores)
        distances = self._measure_distances(filled)
        best = distances.argmin(axis=1)
        runner_up = self._measure_to_other_patients(filled, best).min(axis=1)
        spacing = np.minimum(runner_up, self._median_spacing)
        is_match = distances.min(axis=1) < self._max_ratio * spacing
        return np.where(is_match & (is_informative.sum(axis=1) >= MIN_MARKERS - 1), best, -1)

    def _measure_distances(self, scores: Matrix) -> Matrix:
        norms = (scores**2).sum(axis=1)[:, None] + (self._scores**2).sum(axis=1)
        distances = (norms - 2 * scores @ self._scores.T) / scores.shape[1]
        return np.asarray(distances, np.float32).clip(MIN_DISTANCE)

    def _measure_to_other_patients(self, scores: Matrix, excluded: NDArray[np.intp]) -> Matrix:
        """Return distances that are infinite for the patient of each row's `excluded` sample."""
        distances = self._measure_distances(scores)
        distances[self._patient_codes[excluded, None] == self._patient_codes] = np.inf
        return distances
