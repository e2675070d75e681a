"""Grouping of samples whose values show one patient, and detection of swaps and copied rows."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.related_samples import (
    RelatedSamples,
    Relation,
)
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.duplicates.near_copies import find_near_copies
from mocat_mlops.data.duplicates.replicates import (
    Matrix,
    ReplicateSearch,
    RowIndices,
    compute_z_scores,
    find_duplicate_rows,
)
from mocat_mlops.data.duplicates.rounded_copies import find_rounded_copies, group_by_original

type Strings = NDArray[np.str_]

# In standard deviations: two values of a clinical variable that differ by more than rounding.
VALUE_TOLERANCE = 0.25


class Identities(NamedTuple):
    groups: Strings  # the declared groups, merged
    related: tuple[RelatedSamples, ...]
    is_copy: NDArray[np.bool_]  # the row repeats an earlier row's values and label
    exclusions: tuple[Exclusion, ...]  # the copied rows that were set to missing


@dataclass(frozen=True)
class SampleTable:
    schema: Schema
    samples: Sequence[str]
    values: Matrix
    labels: Strings
    strata: Strings
    groups: Strings  # as declared


def resolve_identities(table: SampleTable, blanked_views: Collection[str] = ()) -> Identities:
    """Merge the groups of related samples.

    Copied rows of `blanked_views` are not merged, but set to NaN in `table.values`, in place.
    """
    search = _IdentitySearch(table)
    exclusions = []
    for view in blanked_views:
        copied = (
            rows
            for rows, relation, source_view in search.related_rows
            if relation is Relation.COPIED_ROWS and source_view == view
        )
        if indices := sorted(set[int]().union(*copied)):
            table.values[indices, table.schema.slices[view]] = np.nan
            names = tuple(table.samples[index] for index in indices)
            exclusions.append(Exclusion("sample", "as their rows are copies", names, view))
    if exclusions:
        search = _IdentitySearch(table)
    merger = GroupMerger()
    related = []
    for rows, relation, view in search.related_rows:
        if merger.merge_groups(table.groups[list(rows)].tolist()):
            names = tuple(table.samples[row] for row in rows)
            related.append(RelatedSamples(relation, names, view))
    groups = np.array(list(map(merger.find_root, table.groups.tolist())), table.groups.dtype)
    return Identities(groups, tuple(related), search.mark_copies(), tuple(exclusions))


class GroupMerger:
    """A union-find structure over group names."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find_root(self, group: str) -> str:
        path = []
        while group in self._parents:
            path.append(group)
            group = self._parents[group]
        self._parents.update(dict.fromkeys(path, group))
        return group

    def merge_groups(self, groups: Sequence[str]) -> bool:
        """Merge `groups` into the first, and return whether any was separate."""
        first_root, *other_roots = dict.fromkeys(map(self.find_root, groups))
        self._parents.update(dict.fromkeys(other_roots, first_root))
        return bool(other_roots)


class _IdentitySearch:
    def __init__(self, table: SampleTable) -> None:
        self._table = table
        self._views = [table.values[:, columns] for columns in table.schema.slices.values()]
        self._originals = np.stack([find_near_copies(view) for view in self._views], axis=1)
        self._exact_copies = list(find_duplicate_rows(table.values))
        self._replicates = ReplicateSearch(self._views)
        self._stratum_sizes = Counter(table.strata)
        self._is_identified = self._mark_identified_rows()
        self._rounded_copies = find_rounded_copies(table.values, ~self._is_identified)
        # Views too small to identify a sample, such as clinical variables, can still differ.
        self._small_views = {
            index: np.where(np.isnan(view), np.nan, compute_z_scores(view))
            for index, view in enumerate(self._views)
            if not self._replicates.is_comparable(index) and (self._originals[:, index] < 0).all()
        }
        self.related_rows = [
            (rows, relation, view)
            for rows, relation, view in self._find_related_rows()
            if len(set(table.groups[list(rows)])) > 1
        ]

    def mark_copies(self) -> NDArray[np.bool_]:
        """Mark the rows that repeat an earlier row in every view, and have its label."""
        originals = self._originals
        first_rows: dict[tuple[str, bytes], int] = {}
        is_copy = np.zeros(len(originals), bool)
        for row in np.flatnonzero(self._is_identified).tolist():
            first = first_rows.setdefault((self._table.labels[row], originals[row].tobytes()), row)
            if first != row:
                is_copy[row] = not self._has_small_view_difference((first, row))
        for original, row in self._exact_copies:
            is_copy[row] |= self._table.labels[original] == self._table.labels[row]
        for rows in self._rounded_copies:
            labels = self._table.labels[list(rows)]
            is_copy[np.delete(rows, np.unique(labels, return_index=True)[1])] = True
        return is_copy

    def _mark_identified_rows(self) -> NDArray[np.bool_]:
        """Mark the rows that their ranks identify, which excludes a class whose rows are alike."""
        _, set_indices, set_sizes = np.unique(
            self._originals, axis=0, return_inverse=True, return_counts=True
        )
        stratum_sizes = np.array([self._stratum_sizes[stratum] for stratum in self._table.strata])
        is_whole_stratum = set_sizes[set_indices] >= stratum_sizes.clip(2)
        return np.asarray((self._originals >= 0).any(axis=1) & ~is_whole_stratum)

    def _find_related_rows(self) -> Iterator[tuple[RowIndices, Relation, str]]:
        for rows in (*self._exact_copies, *self._rounded_copies):
            yield (
                rows,
                Relation.PROBABLE_SWAP if self._has_conflict(rows) else Relation.DUPLICATE,
                "",
            )
        for index, view in enumerate(self._table.schema.views):
            replicate_sets = self._replicates.find_sets(index)
            single_measurements = set(replicate_sets.single_measurements)
            candidates = [(rows, True) for rows in group_by_original(self._originals[:, index])]
            candidates += [(rows, False) for rows in replicate_sets.sets]
            for rows, is_near_copy in candidates:
                if len(rows) >= self._stratum_sizes[self._table.strata[rows[0]]]:
                    continue
                is_one_measurement = is_near_copy or rows in single_measurements
                if is_one_measurement and self._replicates.is_contradicted(rows, index):
                    relation = Relation.COPIED_ROWS
                elif (is_one_measurement or not replicate_sets.by_design) and self._has_conflict(
                    rows
                ):
                    relation = Relation.PROBABLE_SWAP
                else:
                    relation = Relation.DUPLICATE if is_near_copy else Relation.REPLICATE
                yield rows, relation, view

    def _has_conflict(self, rows: RowIndices) -> bool:
        labels = set(self._table.labels[list(rows)]) - {""}
        return len(labels) > 1 or self._has_small_view_difference(rows)

    def _has_small_view_difference(self, rows: RowIndices) -> bool:
        for scores in self._small_views.values():
            members = scores[list(rows)]
            if (np.fmax.reduce(members) - np.fmin.reduce(members) > VALUE_TOLERANCE).any():
                return True
        return False
