"""The training rows and their folds. Test rows never enter this object."""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from mocat_mlops.data.core.categories import apply_recoding, pool_rare_levels
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.value_scale import choose_transform
from mocat_mlops.data.quality.training_checks import check_domain, check_trainable
from mocat_mlops.data.readers.genotypes.variants import recode_to_minor_alleles
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.models.folds import Fold, Folds
from mocat_mlops.outcomes.base import Groups, Outcome, Targets
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.modules import ViewConfig, choose_log_offset
from mocat_mlops.preprocessing.site_alignment import SiteAlignment, check_alignable
from mocat_mlops.preprocessing.transformer import Preprocessor, Views
from mocat_mlops.settings.preprocessing import PROJECTION_CORRECTIONS
from mocat_mlops.training.site_folds import (
    Mask,
    UnsuitableSitesError,
    assign_primary_sites,
    build_required_masks,
    check_folds,
    make_leave_one_site_out_folds,
)

FOLD_COUNT = 5
# In a cohort with this many patients, and this many in each stratum, a model hardly depends on the
# size of its fold, and the selection of settings adds negligible optimism.
LARGE_PATIENT_COUNT = 5000
LARGE_STRATUM_SIZE = 1000
LARGE_FOLD_COUNT = 3


class CorrectionScore(NamedTuple):
    """A linear model's cross-validated results under one site correction."""

    within_site_score: float  # the mean of the sites' AUC, C or R²
    loss: float


class TrainingData:
    """A cohort's training rows, with their view configurations and cross-validation folds.

    `tuning_folds` hold out patients, and select the settings. `calibration_folds` partition the
    same rows again, or in a large cohort are the same object. If the sites allow it, they hold out
    whole sites, and `primary_sites` has the site of each row's group. `site_note` describes that.

    In `rows`, each view in `alignments` is on its reference site's scale. `measured_rows` has the
    values before that.
    """

    def __init__(
        self,
        cohort: Cohort,
        is_test: NDArray[np.bool_],
        seed: int,
        cancel: CancellationToken | None = None,
    ) -> None:
        check_trainable(cohort, is_test)
        is_recoded = any(
            coding.alleles or coding.levels for coding in cohort.schema.codings.values()
        )
        if is_test.any() or is_recoded:
            self.rows = cohort.values[~is_test]
        else:  # Nothing modifies the rows, so a large cohort is not held twice.
            self.rows = np.require(cohort.values, requirements=["C", "W"])
        self.y = cohort.y[~is_test]
        self.groups = cohort.groups[~is_test]
        self.sites = cohort.sites[~is_test]
        self.is_pooled = bool(cohort.pooled_cohorts)
        self.outcome = cohort.outcome.fit_targets(self.y)
        self.cancel = cancel or CancellationToken()
        schema, self._is_allele_flipped = recode_to_minor_alleles(cohort.schema, self.rows)
        self.schema, self._code_maps = pool_rare_levels(schema, self.rows, self.groups)
        self._apply_recoding(self.rows)
        self.measured_rows = self.rows
        self.alignments: Mapping[str, SiteAlignment] = {}  # by view
        self._cohort_slices = self.schema.slices
        self._requested_transforms = {}
        self._site_transforms = {}
        self._cohort_columns: slice | NDArray[np.intp] = slice(None)
        self.view_configs = []
        for view, column_slice in self.schema.slices.items():
            features = self.schema.views[view]
            settings = cohort.get_settings(view)
            self._requested_transforms[view] = settings.transform
            self._site_transforms[view] = {
                member.name: member.declared_transforms[view]
                for member in cohort.pooled_cohorts
                if view in member.declared_transforms
            }
            categorical_indices = list(map(features.index, self.schema.get_coding(view).levels))
            # All folds share one transform, so that their metrics apply to the final model.
            transform = choose_transform(
                settings, self.rows[:, column_slice], bool(categorical_indices)
            )
            settings = replace(settings, transform=transform)
            self.view_configs.append(ViewConfig(len(features), settings, categorical_indices, view))
        self._apply_alignment(
            [config.name for config in self.view_configs if config.settings.correction == "align"]
        )
        fold_seeds = [seed % 2**32, (seed + 2**31 - 1) % 2**32]
        is_large = _is_large_cohort(self.outcome, self.y, self.groups)
        fold_count = LARGE_FOLD_COUNT if is_large else FOLD_COUNT
        tuning_partition, calibration_partition = (
            make_stratified_folds(self.outcome, self.y, self.groups, fold_seed, fold_count)
            for fold_seed in fold_seeds
        )
        # With a clinical view, the calibration folds' fits also predict without the omics.
        if is_large and not cohort.clinical_views:
            calibration_partition = tuning_partition
        self.primary_sites: Groups | None = None
        self.site_note = ""
        self.correction_scores: Mapping[str, CorrectionScore] = {}
        if any(self.sites):
            required_masks = build_required_masks(cohort, ~is_test)
            site_partition = self._partition_by_site(required_masks, fold_seeds[1])
            calibration_partition = site_partition or calibration_partition
        self._partitions = (tuning_partition, calibration_partition)
        self._make_folds()

    def _partition_by_site(self, required_masks: Mapping[str, Mask], seed: int) -> list[Fold]:
        """Return the site folds, or none if the sites are unsuitable, and set `site_note`."""
        try:
            primary_sites = assign_primary_sites(self.sites, self.groups)
            if len(set(primary_sites)) <= FOLD_COUNT:
                folds = make_leave_one_site_out_folds(primary_sites)
            else:
                folds = _split_stratified(self.outcome, self.y, primary_sites, seed)
            check_folds(folds, required_masks, primary_sites)
        except UnsuitableSitesError as reason:
            self.site_note = (
                f"The folds cannot leave whole sites out: {reason}. So the metrics are for these"
                " sites, and say nothing of a new one."
            )
            return []
        self.primary_sites = primary_sites
        self.site_note = (
            "Settings are tuned on folds of patients. The validation leaves whole sites out:"
            f" {len(set(primary_sites) - {''})} sites, in {len(folds)} folds."
        )
        if missing_count := np.count_nonzero(primary_sites == ""):
            self.site_note += f" The samples with no site ({missing_count}) count as one more."
        return folds

    def _make_folds(self) -> None:
        tuning_partition, calibration_partition = self._partitions
        self.tuning_folds = self.build_folds(tuning_partition)
        self.calibration_folds = self.tuning_folds
        if calibration_partition is not tuning_partition:
            self.calibration_folds = self.build_folds(calibration_partition)

    def build_folds(self, partition: Sequence[Fold]) -> Folds:
        """Return `partition` of the training rows, with this preprocessing refitted in each."""
        return Folds(
            Preprocessor(self.view_configs, self.outcome),
            torch.from_numpy(self.rows),
            torch.from_numpy(self.y),
            partition,
            self.cancel,
            self.sites,
        )

    def align_views(self, views: Sequence[str]) -> TrainingData:
        """Return a copy in which `views` have the correction `align`."""
        aligned = copy(self)
        aligned._apply_alignment(views)
        return aligned.replace_view_configs(aligned.view_configs)

    def _apply_alignment(self, views: Sequence[str]) -> None:
        """Fit the alignment of `views`, and rebind `rows` and `view_configs` to the result."""
        if not views:
            return
        self.rows = self.rows.copy()
        configs = {config.name: config for config in self.view_configs}
        for view in views:
            values = self.rows[:, self.schema.slices[view]]
            check_alignable(configs[view], values, self.sites, self.groups)
            alignment = SiteAlignment(
                values,
                self.sites,
                self.groups,
                self._requested_transforms[view],
                self._site_transforms[view],
            )
            values[:] = alignment.align_values(values, self.sites)
            self.alignments = {**self.alignments, view: alignment}
            settings = replace(
                configs[view].settings, transform=alignment.transform, correction="align"
            )
            configs[view] = replace(configs[view], settings=settings)
        self.view_configs = list(configs.values())

    def _apply_recoding(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Convert `rows`, in place, to minor-allele counts and pooled categories."""
        if self._is_allele_flipped.any():
            np.subtract(2, rows, out=rows, where=self._is_allele_flipped)
        for column_index, code_map in self._code_maps.items():
            apply_recoding(rows[:, column_index], code_map)
        return rows

    def convert_cohort_rows(
        self, rows: NDArray[np.float32], sites: Groups | None = None
    ) -> NDArray[np.float32]:
        """Return the cohort's `rows`, copied, with the coding, scale and columns of `self.rows`.

        A site that training never saw is aligned by its `rows`, so pass all of them together.
        """
        rows = self._apply_recoding(rows.copy())
        for view, alignment in self.alignments.items():
            if sites is None:
                raise ValueError(f"sites is required, because view '{view}' is aligned")
            values = rows[:, self._cohort_slices[view]]
            values[:] = alignment.align_values(values, sites)
        return rows[:, self._cohort_columns]

    def use_featurewise_preprocessing(self) -> TrainingData:
        """Return the data with preprocessing in which no feature depends on another.

        That excludes normalisation by depth, imputation from neighbours, and projections.
        """
        configs = []
        views = torch.from_numpy(self.rows).split(self.schema.sizes, 1)
        for config, view in zip(self.view_configs, views, strict=True):
            transform = config.settings.transform
            transform = transform if transform in ("none", "m_value") else "log"
            settings = replace(
                config.settings, transform=transform, impute="median", max_sample_missing=1.0
            )
            if settings.correction in PROJECTION_CORRECTIONS:
                settings = replace(settings, correction="none")
            offset = (
                choose_log_offset(view, config.categorical, transform)
                if transform == "log"
                else None
            )
            configs.append(replace(config, settings=settings, offset=offset))
        is_unchanged = all(
            new.offset is None and new.settings.to_dict() == old.settings.to_dict()
            for new, old in zip(configs, self.view_configs, strict=True)
        )
        return self if is_unchanged else self.replace_view_configs(configs)

    def select_features(self, columns: Sequence[int]) -> TrainingData:
        """Return the data restricted to `columns` and their views, with feature filters off."""
        column_indices = np.array(columns)
        schema = self.schema.select_features(column_indices)
        configs = []
        for config in self.view_configs:
            features = schema.views[config.name]
            if not features:
                continue
            categorical = list(map(features.index, schema.get_coding(config.name).levels))
            settings = replace(
                config.settings,
                max_features=len(features),
                min_allele_frequency=0.0,
                correction="align" if config.name in self.alignments else "none",
            )
            configs.append(
                replace(config, size=len(features), categorical=categorical, settings=settings)
            )
        restricted = copy(self)
        restricted.schema = schema.select_views(*(config.name for config in configs))
        restricted.rows = np.ascontiguousarray(self.rows[:, column_indices])
        restricted.measured_rows = (
            self.measured_rows[:, column_indices] if self.alignments else restricted.rows
        )
        restricted._cohort_columns = column_indices
        return restricted.replace_view_configs(configs)

    def replace_view_configs(self, configs: list[ViewConfig]) -> TrainingData:
        """Return a copy with the same rows and partitions, preprocessed according to `configs`."""
        updated = copy(self)
        vars(updated).pop("preprocessor", None)
        updated.view_configs = configs
        updated._make_folds()
        return updated

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """The preprocessor of the final models, fitted on all training rows."""
        return Preprocessor(self.view_configs, self.outcome).fit(self.rows, self.y, self.sites)

    def standardise_rows(
        self, rows: NDArray[np.float32] | None = None, sites: Groups | None = None
    ) -> Views:
        """Return the z-scores of the cohort's `rows` from `sites`, or else of the training rows."""
        values = self.rows if rows is None else self.convert_cohort_rows(rows, sites)
        return self.preprocessor.transform(values)

    def check_features(self, cohort: Cohort) -> None:
        """Raise MocatError if preprocessing keeps no feature, or cannot transform some value."""
        if not any(view.feature_count for view in self.preprocessor.module_.views):
            raise MocatError(
                "No feature is left to learn from: each is constant, or fails a filter. See `mocat"
                " data check`, and the preprocessing in `mocat settings`."
            )
        for config in self.view_configs:
            if config.name not in self.alignments:  # Each site has a transform that suits it.
                check_domain(cohort, config.name, config.settings.transform)


def _is_large_cohort(outcome: Outcome, y: Targets, groups: Groups) -> bool:
    if len(set(groups)) < LARGE_PATIENT_COUNT:
        return False
    for component in outcome.components:
        has_label, observed_y = component.select_labelled_rows(y)
        strata = component.outcome.assign_strata(observed_y)
        sizes = [len(set(groups[has_label][strata == stratum])) for stratum in set(strata)]
        if min(sizes) < LARGE_STRATUM_SIZE:
            return False
    return True


def make_stratified_folds(
    outcome: Outcome, y: Targets, groups: Groups, seed: int, max_count: int = FOLD_COUNT
) -> list[Fold]:
    """Return at most `max_count` stratified folds that keep each group together.

    Raise MocatError if a fold's training rows lack a required stratum.
    """
    folds = _split_stratified(outcome, y, groups, seed, max_count)
    strata = outcome.assign_strata(y)
    for train, _ in folds:
        absent_strata = set(strata) - set(strata[train.numpy()])
        absent_strata &= set(outcome.required_strata)
        if absent_strata:
            raise MocatError(
                f"The groups of {format_list(sorted(absent_strata))} all fall in one fold, which"
                " leaves none to learn from. Merge or remove them, or try another --seed."
            )
    return folds


def _split_stratified(
    outcome: Outcome, y: Targets, groups: Groups, seed: int, max_count: int = FOLD_COUNT
) -> list[Fold]:
    strata = outcome.assign_strata(y)
    group_counts = [len(set(groups[strata == stratum])) for stratum in set(strata)]
    fold_count = min(max_count, max(2, *group_counts))
    splitter_class = StratifiedGroupKFold if len(set(groups)) < len(groups) else StratifiedKFold
    splitter = splitter_class(fold_count, shuffle=True, random_state=seed)
    # scikit-learn warns of a stratum with fewer members than folds, which the audit reports.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        splits = [split for split in splitter.split(strata, strata, groups) if len(split[1])]
    return [Fold(torch.from_numpy(train), torch.from_numpy(valid)) for train, valid in splits]
