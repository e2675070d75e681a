"""The features of a cohort or a model, and how a file's columns map onto them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core import name_hashes
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.protein_groups import match_protein_groups, parse_accessions
from mocat_mlops.data.core.undetected_features import has_foreign_identifiers
from mocat_mlops.errors import InputMismatchError, MocatError, format_list

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Coding:
    """How a view's values are encoded, where they are not plain measurements."""

    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by categorical feature
    missing: Sequence[str] = ()  # the manifest's words and codes for a missing value
    alleles: Sequence[str] = ()  # for each variant, "counted/other"
    shape: Sequence[int] = ()  # of the images' grid
    affine: Sequence[Sequence[float]] = ()
    # The manifest's layout keys, which are reused to read a new file with the same layout.
    layout: Mapping[str, Any] = field(default_factory=dict)
    # By feature: another training view that had this name, and from which it was dropped.
    shared_names: Mapping[str, str] = field(default_factory=dict)
    omits_undetected: bool = False  # A feature that the assay's own file does not list is 0.
    unit: str | Mapping[str, str] = ""  # as the manifest declares it, for all features or by name
    # The features that training read and left out, as a set of `name_hashes`.
    dropped_features: str = ""

    def get_unit(self, feature: str) -> str:
        return self.unit if isinstance(self.unit, str) else self.unit.get(feature, "")


DEFAULT_CODING = Coding()
# Fewer of a view's features than this may match by coincidence, whatever their weight.
MIN_MATCHED_FRACTION = 0.1
# A plain wide table's layout has none of these keys.
TABLE_LAYOUT_KEYS = {
    "value_column",
    "presence",
    "sample_columns",
    "header_row",
    "annotation_columns",
}


@dataclass(frozen=True)
class Schema:
    """The views of a cohort or a model, and their features.

    Attributes
    ----------
    views : mapping of str to sequence of str
        The feature names by view. A feature matrix has the views' columns in this order.
    sizes : list of int, length n_views
        The number of features in each view, which the estimators take as `view_sizes`.
    codings : mapping of str to Coding
        The coding of each view whose values are not plain measurements.

    Examples
    --------
    >>> Schema({"meth": ["cg01"], "rna": ["TP53", "EGFR"]}).sizes
    [1, 2]
    """

    views: Mapping[str, Sequence[str]]
    codings: Mapping[str, Coding] = field(default_factory=dict)
    # A file with a smaller fraction of a view's features is rejected, as meant for another model.
    required_match_fraction: float = 0.5
    # Given absent columns, whether they carry so little weight that the minimum is waived.
    is_negligible: Callable[[Sequence[str]], bool] | None = field(default=None, compare=False)
    # Whether the caller has chosen the views, so that `shared_names` are not ambiguous.
    has_selected_views: bool = field(default=False, compare=False)

    @cached_property
    def columns(self) -> list[str]:
        """The name of each matrix column, as "view:feature"."""
        return [f"{view}:{name}" for view, names in self.views.items() for name in names]

    @property
    def sizes(self) -> list[int]:
        """The number of features in each view, in the order of `views`."""
        return [len(names) for names in self.views.values()]

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The column slice of each view in the feature matrix."""
        extents = zip(self.views, self.sizes, accumulate(self.sizes), strict=True)
        return {view: slice(end - size, end) for view, size, end in extents}

    def get_coding(self, view: str) -> Coding:
        return self.codings.get(view, DEFAULT_CODING)

    @cached_property
    def levels(self) -> dict[int, Sequence[str]]:
        """The levels of each categorical feature, by its column index."""
        return {
            column_slice.start + self.views[view].index(name): levels
            for view, column_slice in self.slices.items()
            for name, levels in self.get_coding(view).levels.items()
        }

    def format_sizes(self) -> str:
        return ", ".join(f"{view} {len(names):,}" for view, names in self.views.items())

    def select_views(self, *views: str) -> Schema:
        """Return the schema with only `views`, in that order."""
        selected_views = {view: self.views[view] for view in views}
        return replace(self, views=selected_views, has_selected_views=True)

    def select_features(self, indices: NDArray[np.integer]) -> Schema:
        """Return the schema of the features at the ascending column `indices`."""
        views = {}
        codings = {}
        for view, column_slice in self.slices.items():
            is_in_view = (indices >= column_slice.start) & (indices < column_slice.stop)
            view_indices = (indices[is_in_view] - column_slice.start).tolist()
            names = [self.views[view][index] for index in view_indices]
            views[view] = names
            coding = self.get_coding(view)
            dropped_names = set(self.views[view]).difference(names)
            if coding != DEFAULT_CODING or dropped_names:
                codings[view] = replace(
                    coding,
                    dropped_features=name_hashes.add_names(coding.dropped_features, dropped_names),
                    levels={
                        name: levels for name, levels in coding.levels.items() if name in names
                    },
                    alleles=[coding.alleles[index] for index in view_indices]
                    if coding.alleles
                    else (),
                )
        for view, shared_names in self._find_shared_names(views).items():
            codings[view] = replace(codings.get(view, DEFAULT_CODING), shared_names=shared_names)
        return Schema(views, codings)

    def _find_shared_names(
        self, subset_views: Mapping[str, Sequence[str]]
    ) -> dict[str, dict[str, str]]:
        """Return `Coding.shared_names` for each view of the subset `subset_views` that needs it."""
        view_by_dropped_name = {
            name: view
            for view, names in self.views.items()
            for name in set(names).difference(subset_views[view])
        }
        shared_names_by_view = {}
        for view, names in subset_views.items():
            inherited_names = self.get_coding(view).shared_names
            shared_names = {
                name: other_view
                for name in names
                if (other_view := inherited_names.get(name) or view_by_dropped_name.get(name))
            }
            if shared_names or inherited_names:
                shared_names_by_view[view] = shared_names
        return shared_names_by_view

    def __contains__(self, column: object) -> bool:
        """Return whether a column with this name would match a feature."""
        if column in self._index_by_column or column in self._names:
            return True
        accessions = parse_accessions(column) if isinstance(column, str) else []
        return bool(accessions) and not self._accessions.isdisjoint(accessions)

    def match_columns[Key](
        self,
        columns: Mapping[Key, str],
        source: object,
        sparse_views: Container[str] = (),
        log_unknown: bool = True,
    ) -> dict[Key, int]:
        """Return the feature index for each key of `columns` that matches one, in feature order.

        Raise if too few of a view's features are matched; a view may be absent altogether. For each
        of `sparse_views`, the file lists only the features that it detected.
        """
        if list(columns.values()) == self.columns:
            return dict(zip(columns, range(len(columns)), strict=True))
        matched = self.match_names(columns, source)
        if not matched:
            actual_columns = format_list(columns.values(), 3) or "none"
            raise MocatError(
                f"{source}: no column is a feature of this model. It expects columns such as"
                f" {format_list(self.columns, 3)}, and found {actual_columns}."
                " Is the file meant for another model? See `mocat models list`."
            )
        named_views = {name.partition(":")[0].lower() for name in columns.values() if ":" in name}
        for view, column_slice in self.slices.items():
            feature_count = column_slice.stop - column_slice.start
            absent = [
                self.columns[index]
                for index in range(column_slice.start, column_slice.stop)
                if index not in matched
            ]
            matched_count = feature_count - len(absent)
            is_present = matched_count or view.lower() in named_views
            if is_present and matched_count < self.required_match_fraction * feature_count:
                if view in sparse_views and self._fits_sparse_view(
                    view, matched_count, columns, matched
                ):
                    continue
                is_same_assay = matched_count >= MIN_MATCHED_FRACTION * feature_count
                if is_same_assay and self.is_negligible and self.is_negligible(absent):
                    continue
                raise InputMismatchError(
                    f"{source}: only {matched_count:,} of this model's {feature_count:,} '{view}'"
                    f" features are there; it lacks {format_list(absent, 3)}. Is the file meant"
                    " for another model? See `mocat models list`; or remove that view's columns to"
                    " score without it."
                )
        if log_unknown and (
            unknown_columns := self._list_unknown_columns(columns, set(matched.values()))
        ):
            names = (f"'{column}'" for column in unknown_columns)
            log.info(
                "%s: ignored, as not features of this model: %s.", source, format_list(names, 3)
            )
        return {matched[index]: index for index in sorted(matched)}

    def _list_unknown_columns[Key](
        self, columns: Mapping[Key, str], matched_keys: Container[Key]
    ) -> list[str]:
        """Return the unmatched `columns`, except for the features that training dropped."""
        names = [name for key, name in columns.items() if key not in matched_keys]
        for view in self.views:
            dropped_features = self.get_coding(view).dropped_features
            if not (names and dropped_features):
                continue
            prefix = f"{view}:"
            # Without its view's prefix, a column could belong to any view.
            needs_prefix = dropped_features == name_hashes.ANY_NAME and len(self.views) > 1
            bare_names = (name.removeprefix(prefix) for name in names)
            is_dropped = name_hashes.mark_members(dropped_features, bare_names)
            names = [
                name
                for name, is_member in zip(names, is_dropped, strict=True)
                if not is_member or (needs_prefix and not name.startswith(prefix))
            ]
        return names

    def list_unmatched_names[Key](
        self, view: str, columns: Mapping[Key, str], matched_keys: Container[Key]
    ) -> list[str]:
        """Return the bare names of the unmatched `columns` that could be features of `view`."""
        other_prefixes = tuple(f"{other}:" for other in self.views if other != view)
        return [
            name.removeprefix(f"{view}:")
            for key, name in columns.items()
            if key not in matched_keys and not name.startswith(other_prefixes)
        ]

    def _fits_sparse_view[Key](
        self, view: str, matched_count: int, columns: Mapping[Key, str], matched: Mapping[int, Key]
    ) -> bool:
        """Return whether the file's features, however few, are named like those of `view`."""
        features = self.views[view]
        unmatched_names = self.list_unmatched_names(view, columns, set(matched.values()))
        max_overlap = min(len(features), matched_count + len(unmatched_names))
        if matched_count < max(MIN_MATCHED_FRACTION * max_overlap, 1):
            return False
        return not has_foreign_identifiers(features, matched_count, unmatched_names)

    def match_names[Key](self, columns: Mapping[Key, str], source: object) -> dict[int, Key]:
        """Return the key in `columns` for each feature index that has one, however few do."""
        matched = self._match_by_spelling(columns, source)
        return matched | self._match_regrouped(columns, matched, source)

    def _match_by_spelling[Key](self, columns: Mapping[Key, str], source: object) -> dict[int, Key]:
        """Return the key in `columns` for each feature index, by exact name or else by spelling.

        An exact match takes precedence, since Abc1 and ABC1 may be two genes.
        """
        matched: dict[int, Key] = {}
        inexact_columns: dict[Key, str] = {}
        for key, column in columns.items():
            if column not in self._index_by_column and column not in self._names.exact_names:
                inexact_columns[key] = column
                continue
            index = self._get_feature_index(column, source)
            if matched.setdefault(index, key) != key:
                raise self._build_duplicate_error(index, columns[matched[index]], column, source)
        exact_indices = set(matched)
        version_matches = []
        for key, column in inexact_columns.items():
            if (name := self._names.find_name(column)) is None:
                candidates = self._names.find_versions(column)
                if any(
                    self._get_feature_index(candidate, source) not in exact_indices
                    for candidate in candidates
                ):
                    raise _build_ambiguity_error(column, candidates, source)
            elif (index := self._get_feature_index(name, source)) not in exact_indices:
                if matched.setdefault(index, key) != key:
                    raise self._build_duplicate_error(
                        index, columns[matched[index]], column, source
                    )
                if column.casefold() != name.casefold() and name in self._names.find_versions(
                    column
                ):
                    version_matches.append(f"'{column}' as '{name}'")
        if version_matches:
            log.info(
                "%s: matched by accession, whatever the version: %s features, such as %s.",
                source,
                f"{len(version_matches):,}",
                version_matches[0],
            )
        return matched

    def _match_regrouped[Key](
        self, columns: Mapping[Key, str], matched: Mapping[int, Key], source: object
    ) -> dict[int, Key]:
        """Match the remaining features to columns that group their protein accessions otherwise."""
        if len(matched) in (len(columns), len(self.columns)):
            return {}
        matched_keys = set(matched.values())
        unmatched_columns = {key: name for key, name in columns.items() if key not in matched_keys}
        matches: dict[int, Key] = {}
        for view, column_slice in self.slices.items():
            indexed_names = enumerate(self.views[view], column_slice.start)
            features = {index: name for index, name in indexed_names if index not in matched}
            # Without its view's prefix, a column could belong to any view.
            prefix = f"{view}:"
            candidates = {
                key: name.removeprefix(prefix)
                for key, name in unmatched_columns.items()
                if len(self.views) == 1 or name.startswith(prefix)
            }
            if features:
                matches |= match_protein_groups(features, candidates)
        if matches:
            index, key = next(iter(matches.items()))
            log.info(
                "%s: matched by leading accession: %s protein groups, such as '%s' as '%s'.",
                source,
                f"{len(matches):,}",
                columns[key],
                self.columns[index],
            )
        return matches

    def _build_duplicate_error(
        self, index: int, first_column: str, second_column: str, source: object
    ) -> MocatError:
        return MocatError(
            f"{source}: two columns hold '{self.columns[index]}' ('{first_column}' and"
            f" '{second_column}'). Keep one."
        )

    @cached_property
    def _index_by_column(self) -> dict[str, int]:
        return {column: index for index, column in enumerate(self.columns)}

    @cached_property
    def _names(self) -> NameIndex:
        return NameIndex([*self._index_by_column, *self._indices_by_bare_name])

    @cached_property
    def _accessions(self) -> frozenset[str]:
        return frozenset(chain.from_iterable(map(parse_accessions, self._indices_by_bare_name)))

    @cached_property
    def _indices_by_bare_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(name for names in self.views.values() for name in names):
            indices[name].append(index)
        return indices

    def _get_feature_index(self, column: str, source: object) -> int:
        """Return the index of `column`, with or without its view prefix. Raise if ambiguous."""
        if column in self._index_by_column:
            return self._index_by_column[column]
        candidates = self._indices_by_bare_name[column]
        if len(candidates) > 1:
            raise _build_ambiguity_error(
                column, [self.columns[index] for index in candidates], source
            )
        if not self.has_selected_views:
            view = next(view for view in self.views if candidates[0] < self.slices[view].stop)
            if other_view := self.get_coding(view).shared_names.get(column):
                raise _build_ambiguity_error(
                    column, [f"{view}:{column}", f"{other_view}:{column}"], source
                )
        return candidates[0]


def _build_ambiguity_error(column: str, candidates: Sequence[str], source: object) -> MocatError:
    names = " or ".join(f"'{candidate}'" for candidate in candidates)
    return MocatError(
        f"{source}: column '{column}' is ambiguous. Rename it {names}. To score a table of one"
        " view unchanged, name its file after the view and give its directory; in Python, give a"
        " dict of views."
    )
