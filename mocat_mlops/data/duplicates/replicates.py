"""Detection of one patient's replicate samples, which would inflate metrics across a split."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.value_scale import compute_log_offset, infer_transform, subsample_columns
from mocat_mlops.data.duplicates.nearest_rows import find_nearest_rows

# Rows with fewer distinct values than this could be equal by chance.
MIN_IDENTIFYING_VALUES = 20
# Integers, such as copy numbers along a chromosome, agree by chance far more often.
MIN_DISCRETE_FEATURES = 500
MAX_REPLICATES = 12
# A larger set could be a small subtype, so it counts only in a cohort of many such sets.
MAX_ISOLATED_SET_SIZE = 3
MIN_DESIGNED_SET_COUNT = 10
# Limits on a set's squared radius, as a fraction of the squared distance to the nearest row outside
# it. Distinct patients reach ratios as low as 0.5.
ISOLATED_SET_RATIO = 0.55
DESIGNED_SET_RATIO = 0.9
SINGLE_MEASUREMENT_RATIO = 0.1
EXPECTED_FALSE_SETS = 1e-3  # by chance, per view

RowIndices = tuple[int, ...]
Matrix = NDArray[np.float32]


def has_many_distinct_values(observed: Matrix) -> bool:
    """Return whether `observed`, which has no NaN, has MIN_IDENTIFYING_VALUES distinct values."""
    leading_values = set(observed[: 2 * MIN_IDENTIFYING_VALUES].tolist())  # They usually suffice.
    return (
        len(leading_values) >= MIN_IDENTIFYING_VALUES
        or len(np.unique(observed)) >= MIN_IDENTIFYING_VALUES
    )


def is_identifying(row: Matrix) -> bool:
    """Return whether `row` is too varied for another patient to match it by chance."""
    observed = row[~np.isnan(row)]
    if has_many_distinct_values(observed):
        return True
    _, counts = np.unique(observed, return_counts=True)
    return bool(len(observed) - counts.max(initial=0) >= 10 * MIN_IDENTIFYING_VALUES)


def find_duplicate_rows(values: Matrix) -> Iterator[RowIndices]:
    """Yield the indices (original, duplicate) of identifying rows with identical values."""
    first_index_by_hash: dict[bytes, int] = {}
    for index, row in enumerate(values):
        first_index = first_index_by_hash.setdefault(hashlib.sha256(row.tobytes()).digest(), index)
        if first_index != index and is_identifying(row):
            yield first_index, index


def compute_z_scores(values: Matrix) -> Matrix:
    """Standardise each column, with 0 for missing values and constant columns."""
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(0), 1).astype(np.float32)
    scores = np.where(is_observed, values, np.float32(0))
    magnitudes = np.maximum(scores.max(0), -scores.min(0))
    scores -= scores.sum(0) / counts
    scores *= is_observed
    scale = np.sqrt(np.einsum("rc,rc->c", scores, scores) / counts)
    is_variable = scale > 1e-5 * magnitudes
    scores /= np.where(is_variable, scale, 1)
    scores[:, ~is_variable] = 0
    return scores


class ReplicateSets(NamedTuple):
    sets: list[RowIndices]
    single_measurements: list[RowIndices]  # those of `sets` that are almost equal
    by_design: bool  # whether much of the cohort falls into such sets


class ReplicateSearch:
    """Finds the sets of rows that are far nearer to each other than to the rest, in each view."""

    def __init__(self, views: Sequence[Matrix]) -> None:
        graphs = enumerate(map(_build_graph, views))
        self._graphs = {index: graph for index, graph in graphs if graph}

    def is_comparable(self, view_index: int) -> bool:
        return view_index in self._graphs

    def find_sets(self, view_index: int) -> ReplicateSets:
        if (graph := self._graphs.get(view_index)) is None:
            return ReplicateSets([], [], by_design=False)
        single_measurements = graph.find_isolated_sets(SINGLE_MEASUREMENT_RATIO)
        if sets := graph.find_designed_sets():
            return ReplicateSets(sets, single_measurements, by_design=True)
        other_graphs = self._list_other_graphs(view_index)
        sets = [
            members
            for members in graph.find_isolated_sets(ISOLATED_SET_RATIO)
            if members in single_measurements or _is_corroborated(members, other_graphs)
        ]
        return ReplicateSets(sets, single_measurements, by_design=False)

    def is_contradicted(self, members: RowIndices, view_index: int) -> bool:
        """Return whether `members` are not nearest neighbours in most of their other views."""
        are_neighbours = [
            np.isin(graph.nearest[np.isin(graph.rows, members), : len(members)], members).any()
            for graph in self._list_other_graphs(view_index)
            if np.isin(members, graph.rows).sum() > 1
        ]
        return 2 * int(np.count_nonzero(are_neighbours)) < len(are_neighbours)

    def _list_other_graphs(self, view_index: int) -> list[_NeighbourGraph]:
        return [graph for index, graph in self._graphs.items() if index != view_index]


class _NeighbourGraph:
    """Links each row to the neighbours that precede the largest jump in its sorted distances."""

    def __init__(self, rows: NDArray[np.intp], scores: Matrix) -> None:
        max_size = min(MAX_REPLICATES, len(rows) // 4)
        neighbours, squared_distances = find_nearest_rows(scores, 2 * max_size)
        self.rows = rows
        self.nearest = rows[neighbours]
        ratios = squared_distances[:, : max_size - 1] / squared_distances[:, 1:max_size]
        self._link_counts = ratios.argmin(1) + 1
        # The squared distances to the last linked neighbour, and to the first unlinked one.
        indices = np.arange(len(rows))
        self._inner_distances = squared_distances[indices, self._link_counts - 1]
        self._outer_distances = squared_distances[indices, self._link_counts]
        # In few dimensions, as when a few factors drive every feature, near pairs arise by chance.
        # Twice as many rows lie within a radius that is 2 ** (1 / dimension) times as long.
        # Replicates distort that among the nearest rows, and subtypes among the farthest.
        growth = np.log2(squared_distances[:, [1, -1]] / squared_distances[:, [0, max_size - 1]])
        self._dimension = 2 / max(np.median(growth, 0).min(), 1e-6)

    def _compute_chance_ratio(self, probability: float) -> float:
        """Return the `probability` quantile of inner over outer distance for unrelated rows."""
        return float(probability ** (2 / self._dimension))

    def _find_sets(self, max_distances: Matrix) -> list[RowIndices]:
        """Return the sets that most of their members propose within `max_distances`."""
        votes = Counter[RowIndices]()
        for index in np.flatnonzero(self._inner_distances < max_distances):
            linked_rows = self.nearest[index, : self._link_counts[index]].tolist()
            votes[tuple(sorted([int(self.rows[index]), *linked_rows]))] += 1
        return [members for members, count in votes.items() if 2 * count > len(members)]

    def find_designed_sets(self) -> list[RowIndices]:
        """Return the tight sets and the looser ones, if a third of the rows are in tight sets."""
        tight_ratio = min(0.8, self._compute_chance_ratio(0.005))
        tight_sets = self._find_sets(tight_ratio * self._outer_distances)
        member_count = sum(map(len, tight_sets))
        if len(tight_sets) < MIN_DESIGNED_SET_COUNT or 3 * member_count < len(self.rows):
            return []
        chance_ratio = self._compute_chance_ratio(0.3 / max(len(self.rows) - member_count, 1))
        loose_sets = self._find_sets(min(DESIGNED_SET_RATIO, chance_ratio) * self._outer_distances)
        return sorted({*tight_sets, *loose_sets})

    def find_isolated_sets(self, max_ratio: float) -> list[RowIndices]:
        """Return the small sets whose inner distance is within `max_ratio` of the outer one.

        The limit also applies to the median outer distance, which excludes a pair of outliers.
        """
        ratio = min(max_ratio, self._compute_chance_ratio(EXPECTED_FALSE_SETS / len(self.rows)))
        max_distances = np.minimum(
            ratio * self._outer_distances, max_ratio * np.median(self._outer_distances)
        )
        sets = self._find_sets(max_distances)
        return [members for members in sets if len(members) <= MAX_ISOLATED_SET_SIZE]


def _build_graph(view: Matrix) -> _NeighbourGraph | None:
    rows, scores = _standardise_identifiable_rows(view)
    return _NeighbourGraph(rows, scores) if len(rows) >= 8 else None


def _is_corroborated(members: RowIndices, other_graphs: Sequence[_NeighbourGraph]) -> bool:
    """Return whether `members` are neighbours in another view, or no other view has them all."""
    are_neighbours = [
        np.isin(graph.nearest[np.isin(graph.rows, members), : len(members) + 2], members).any()
        for graph in other_graphs
        if np.isin(members, graph.rows).all()
    ]
    return any(are_neighbours) or not are_neighbours


def standardise_assay(values: Matrix, transform: str) -> Matrix:
    """Return clipped z-scores, of the logs if `transform` is one for skewed values."""
    if transform == "intensity":
        values = np.log(np.where(values > 0, values, np.nan))
    elif transform not in ("none", "m_value"):
        values = np.log(values + np.float32(compute_log_offset(values)))
    if not len(values):
        return values
    scores = compute_z_scores(values)
    return scores.clip(-4, 4, out=scores)


def _standardise_identifiable_rows(view: Matrix) -> tuple[NDArray[np.intp], Matrix]:
    """Return the indices and z-scores of the rows that are distinguishable from other patients."""
    values = subsample_columns(view)
    rows = np.flatnonzero(~np.isnan(values).all(1))
    values = _select_along_axis(values, rows, 0)
    transform = infer_transform(view)
    if transform == "intensity":
        values = np.where(values > 0, values, np.nan)
    scores = standardise_assay(values, transform)
    is_variable = scores.any(axis=0)
    is_discrete = len(np.unique(values[:50])) < MIN_IDENTIFYING_VALUES
    if is_variable.sum() < (MIN_DISCRETE_FEATURES if is_discrete else MIN_IDENTIFYING_VALUES):
        return rows[:0], scores[:0]
    columns = np.flatnonzero(is_variable)
    scores = _select_along_axis(scores, columns, 1)
    is_observed = _select_along_axis(~np.isnan(values), columns, 1)
    # Each row is centred, because runs differ in sequencing depth or overall intensity.
    row_means = scores.sum(1) / is_observed.sum(1).clip(1)
    np.subtract(scores, row_means[:, None].astype(np.float32), out=scores, where=is_observed)
    # Rows near the centre, such as patients with no mutation, are similar by chance.
    squared_norms = np.vecdot(scores, scores)
    identifiable_rows = np.flatnonzero(squared_norms > 0.3 * np.median(squared_norms))
    return rows[identifiable_rows], _select_along_axis(scores, identifiable_rows, 0)


def _select_along_axis(values: NDArray[Any], indices: NDArray[np.intp], axis: int) -> NDArray[Any]:
    """Return `values` at the ascending `indices`, without a copy if those are all of them."""
    return values if len(indices) == values.shape[axis] else values.take(indices, axis)
