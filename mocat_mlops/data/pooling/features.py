"""Matching of the cohorts' views and features, and selection of those that are shared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.assay_detection import omits_undetected_features
from mocat_mlops.data.core.categories import apply_recoding
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.core.value_scale import Matrix, choose_transform
from mocat_mlops.data.tables.category_encoder import CategoryEncoder
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.settings.preprocessing import PreprocessingSettings, is_clinical_view

# A view or a clinical variable that fewer cohorts have is not shared.
MIN_SHARING_COHORTS = 2


class CohortView(NamedTuple):
    """One cohort's copy of a view."""

    features: Sequence[str]
    values: Matrix
    coding: Coding
    settings: PreprocessingSettings

    @property
    def is_sparse(self) -> bool:
        """Whether a feature that the file does not list is 0, as in a MAF."""
        layout = self.coding.layout
        is_absent_zero = bool(layout.get("presence")) or layout.get("absent") == "zero"
        return is_absent_zero or omits_undetected_features(self.features, layout, self.values)

    def resolve_transform(self) -> str:
        return choose_transform(self.settings, self.values, bool(self.coding.levels))


def group_views(cohorts: Sequence[Cohort]) -> dict[str, dict[str, CohortView]]:
    """Return each view, under its first spelling and sorted, with its copy in each cohort."""
    views: dict[str, dict[str, CohortView]] = {}
    for cohort in cohorts:
        known_names = NameIndex(views)
        for view, column_slice in cohort.schema.slices.items():
            views.setdefault(known_names.find_name(view) or view, {})[cohort.name] = CohortView(
                cohort.schema.views[view],
                cohort.values[:, column_slice],
                cohort.schema.get_coding(view),
                cohort.get_settings(view),
            )
    return dict(sorted(views.items()))


class MatchedView:
    """One view's features in all cohorts, and the mask `is_shared` of those that are pooled.

    An assay's feature must be in every cohort that has the view. A clinical variable may be
    missing in some, because dropping it would weaken the model that the omics must improve on.
    """

    def __init__(self, name: str, copies: Mapping[str, CohortView]) -> None:
        self.name = name
        self.copies = copies
        self.is_clinical = any(
            is_clinical_view(name, copy.settings) or copy.coding.levels for copy in copies.values()
        )
        self.features: list[str] = []
        self._alleles: list[str] = []
        self._encoders: dict[int, CategoryEncoder] = {}
        # By cohort: the index in `features` of each of its columns.
        self._indices = {
            cohort: self._add_features(cohort, copy) for cohort, copy in copies.items()
        }
        self._is_sparse = {cohort: copy.is_sparse for cohort, copy in copies.items()}
        self.masks = {cohort: self._mark_available_features(cohort) for cohort in copies}
        required_count = MIN_SHARING_COHORTS if self.is_clinical else len(copies)
        cohort_counts = np.sum(list(self.masks.values()), axis=0)
        self.is_shared = cohort_counts >= max(required_count, MIN_SHARING_COHORTS)
        self._check_codings()

    def _add_features(self, cohort: str, copy: CohortView) -> NDArray[np.intp]:
        """Append the features of `copy` that are new, and return the index of each of its own."""
        columns = {column: f"{self.name}:{name}" for column, name in enumerate(copy.features)}
        matched = Schema({self.name: self.features}).match_names(columns, cohort)
        indices = np.full(len(columns), -1)
        indices[list(matched.values())] = list(matched)
        is_new = indices < 0
        indices[is_new] = len(self.features) + np.arange(is_new.sum())
        self.features = [*self.features, *compress(copy.features, is_new)]
        self._alleles += compress(copy.coding.alleles, is_new)
        for name, levels in copy.coding.levels.items():
            encoder = self._encoders.setdefault(
                int(indices[copy.features.index(name)]), CategoryEncoder()
            )
            for level in levels:
                encoder.encode_category(level)
        return indices

    def _compare_alleles(self, cohort: str) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the masks of the cohort's variants with the pool's alleles, and those swapped."""
        alleles = self.copies[cohort].coding.alleles
        expected = np.array(self._alleles)[self._indices[cohort]]
        swapped = ["/".join(reversed(pair.split("/"))) for pair in alleles]
        return expected == np.array(alleles), expected == np.array(swapped)

    def _mark_available_features(self, cohort: str) -> NDArray[np.bool_]:
        copy = self.copies[cohort]
        is_usable = ~np.isnan(copy.values).all(0)
        if copy.coding.alleles and len(self._alleles) == len(self.features):
            is_usable &= np.logical_or(*self._compare_alleles(cohort))
        mask = np.full(len(self.features), self._is_sparse[cohort])
        mask[self._indices[cohort]] = is_usable
        return mask

    def _check_codings(self) -> None:
        """Raise if the cohorts encode the view, or one of its features, in different ways."""
        (first_cohort, first_coding), *others = (
            (cohort, copy.coding) for cohort, copy in self.copies.items()
        )
        for cohort, coding in others:
            if bool(coding.alleles) != bool(first_coding.alleles):
                raise MocatError(
                    f"View '{self.name}' is a genotype file in only one of {first_cohort} and"
                    f" {cohort}, so the counted alleles are unknown in the other. Give it as a"
                    " PLINK or VCF file in both."
                )
            if list(coding.shape) != list(first_coding.shape) or not np.allclose(
                coding.affine, first_coding.affine, atol=1e-3
            ):
                raise MocatError(
                    f"View '{self.name}' has images on different grids in {first_cohort} and"
                    f" {cohort}. Resample them to one."
                )
        for index in self._encoders:
            for cohort, copy in self.copies.items():
                if (
                    self.masks[cohort][index]
                    and self._get_original_name(cohort, index) not in copy.coding.levels
                ):
                    raise MocatError(
                        f"View '{self.name}': '{self.features[index]}' is a number in {cohort}, and"
                        " categorical in another cohort. List it under `categorical` in every"
                        " manifest, or in none."
                    )

    def _get_original_name(self, cohort: str, index: int) -> str:
        """Return the cohort's spelling of the feature at `index`, or "" if it does not list it."""
        return next(compress(self.copies[cohort].features, self._indices[cohort] == index), "")

    def list_absent_features(self, cohort: str) -> list[str]:
        """Return the features that `cohort` lacks and another cohort has."""
        is_available = np.any(list(self.masks.values()), axis=0)
        return list(compress(self.features, is_available & ~self.masks[cohort]))

    @cached_property
    def _fixed_transforms(self) -> set[str]:
        """Every cohort's transform, if some cohort's could not be inferred from the pooled values.

        That is a declared one, or that of proportions, whose shared features do not sum to 1.
        """
        transforms = {copy.resolve_transform() for copy in self.copies.values()}
        is_declared = any(copy.settings.transform != "auto" for copy in self.copies.values())
        return transforms if is_declared or "log_ratio" in transforms else set()

    @property
    def has_conflicting_transforms(self) -> bool:
        return len(self._fixed_transforms) > 1

    def merge_settings(self) -> PreprocessingSettings:
        """Return each setting as any cohort gives it. Raise if two give different values."""
        merged = {}
        for key, default in PreprocessingSettings().to_dict().items():
            values = {cohort: getattr(copy.settings, key) for cohort, copy in self.copies.items()}
            declared_values = set(values.values()) - {default}
            if key == "transform":
                declared_values = (
                    set() if self.has_conflicting_transforms else self._fixed_transforms
                )
            if len(declared_values) > 1:
                listing = ", ".join(f"{value} in {cohort}" for cohort, value in values.items())
                raise MocatError(
                    f"views.{self.name}.{key} differs between the cohorts' manifests: {listing}."
                    " Give it one value, or give it in only one of them."
                )
            merged[key] = next(iter(declared_values), default)
        return PreprocessingSettings(**merged)

    def build_schema(self) -> Schema:
        """Return the schema of the shared features, with the first cohort's layout."""
        codings = [copy.coding for copy in self.copies.values()]
        coding = replace(
            codings[0],
            levels={
                self.features[index]: encoder.names for index, encoder in self._encoders.items()
            },
            alleles=self._alleles or (),
            unit=next(filter(None, (coding.unit for coding in codings)), ""),
        )
        schema = Schema({self.name: self.features}, {self.name: coding})
        return schema.select_features(np.flatnonzero(self.is_shared))

    def build_values(self, cohort: str) -> Matrix:
        """Return the cohort's values of the shared features, with the pool's codes and alleles."""
        copy = self.copies[cohort]
        indices = self._indices[cohort]
        values = np.full((len(copy.values), len(self.features)), np.nan, np.float32)
        if self._is_sparse[cohort]:
            values[~np.isnan(copy.values).all(1)] = 0
        values[:, indices] = copy.values
        if copy.coding.alleles:
            is_same, is_swapped = self._compare_alleles(cohort)
            flipped_indices = indices[is_swapped & ~is_same]
            values[:, flipped_indices] = 2 - values[:, flipped_indices]
        for index, encoder in self._encoders.items():
            levels = copy.coding.levels.get(self._get_original_name(cohort, index), ())
            new_codes = np.array(list(map(encoder.encode_category, levels)), np.float32)
            apply_recoding(values[:, index], new_codes)
        return values[:, self.is_shared]


def check_shared_features(pool_name: str, views: Sequence[MatchedView]) -> None:
    """Raise if an assay of several cohorts has no shared feature, or if no assay is shared."""
    assays = [view for view in views if not view.is_clinical] or views
    for view in assays:
        if len(view.copies) >= MIN_SHARING_COHORTS and not view.is_shared.any():
            examples = "; ".join(
                f"{cohort} has {format_list(copy.features, 2)}"
                for cohort, copy in view.copies.items()
            )
            raise MocatError(
                f"{pool_name}: the cohorts share no feature of view '{view.name}': {examples}. Give"
                " a `feature_map` in the manifest of a cohort whose features have other names."
            )
    if not any(view.is_shared.any() for view in assays):
        examples = "; ".join(
            f"'{view.name}' is only in {format_list(view.copies)}" for view in assays
        )
        raise MocatError(
            f"{pool_name}: the cohorts share no assay: {examples}. Give an assay the same name"
            " under `views` in each manifest."
        )
