"""Adapting a trained model to a new site. Labels select the strategy by nested cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from mocat_mlops.adaptation.alignment import (
    Alignment,
    fit_alignment,
    is_view_shifted,
    match_site_transform,
)
from mocat_mlops.adaptation.class_mix import AlignedView, MixModel, estimate_mix
from mocat_mlops.adaptation.fine_tuning import FineTuner, can_fine_tune
from mocat_mlops.adaptation.harm_check import InseparableShiftError, is_harmless
from mocat_mlops.adaptation.module_copy import copy_module
from mocat_mlops.adaptation.prevalence import (
    Prevalence,
    apply_intercepts,
    compute_prior_shift,
    find_class_component,
    fit_intercepts,
)
from mocat_mlops.adaptation.recalibration import add_intercepts, recalibrate_outputs
from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.evaluation.intervals import compute_mean_interval
from mocat_mlops.export.drift_reference import StandardisedView, standardise_view
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.models.heads import CalibratedHead, Head, InferenceModule
from mocat_mlops.outcomes.base import Array, Groups, OutcomeComponent, Targets
from mocat_mlops.outcomes.objective import Calibration
from mocat_mlops.preprocessing.modules import PreprocessingModule, ViewPreprocessing
from mocat_mlops.preprocessing.transformer import Views
from mocat_mlops.scoring.predict import compute_view_coverage

# The strategies. The default is used unless the labels show that another is better.
DEFAULT_STRATEGY = "usual"  # align each shifted view, and recalibrate
FINE_TUNED_STRATEGY = "continued"  # the default, then fine-tuning
TRAINING_MIX_STRATEGY = "whole"  # align as if the site had the training cohort's mix
UNALIGNED_STRATEGY = "unaligned"  # align only the views that the parent rejects
CONFIDENCE_LEVEL = 0.95
FOLD_COUNT = 5

RowMask = NDArray[np.bool_]


@dataclass(frozen=True)
class Site:
    """The data that a model is adapted to."""

    rows: NDArray[np.float32]  # in the model's feature order
    groups: Groups
    has_label: RowMask
    y: Targets  # of the labelled rows
    components: Sequence[OutcomeComponent]  # the outcome's components that have enough labels


class AdaptedModel(NamedTuple):
    """The model that one strategy gives."""

    strategy: str
    graph: InferenceModule
    calibration: Calibration
    alignments: Mapping[str, Alignment]  # by view
    prevalence_intercepts: Array | None = None  # by class: what a stated prevalence has added

    def predict_rows(self, rows: NDArray[np.float32]) -> Array:
        return self.graph.compute_outputs(rows)[0]


class Candidate(NamedTuple):
    """One strategy's model, fitted to some of a site's labels."""

    model: AdaptedModel
    predictions: Array  # for all the labelled rows


@dataclass(frozen=True)
class Adapter:
    """Fits the model `parent` to `site`."""

    info: BundleInfo
    parent: InferenceModule
    calibration: Calibration
    site: Site
    rejected_views: Sequence[str]  # the views that scoring with the parent rejects
    seed: int
    prevalence: Prevalence | None = None  # as the user states it, for a site with no labels

    @cached_property
    def _views(self) -> dict[str, tuple[ViewPreprocessing, RowMask]]:
        """Each view that can be aligned: its preprocessing, and the mask of rows that have it."""
        views = {}
        for name, view in zip(self.info.views, self.parent.preprocessing.views, strict=True):
            raw = self.get_raw_values(name)
            has_view = compute_view_coverage(self.info, name, raw).has_view
            if name in self.info.shift and len(set(self.site.groups[has_view])) >= MIN_SHIFT_ROWS:
                if name in self.rejected_views:
                    _, training_maximum = self.info.drift_thresholds[name].typical_range or (0, 0)
                    view = match_site_transform(view, raw[has_view], training_maximum)
                views[name] = view, has_view
        return views

    def get_raw_values(self, view: str) -> NDArray[np.float32]:
        return self.site.rows[:, self.info.schema.slices[view]]

    @property
    def alignable_views(self) -> list[str]:
        return list(self._views)

    @cached_property
    def shifted_views(self) -> list[str]:
        """The views that differ from training by more than a mix of patients explains.

        A view that training aligned at every site is always included.
        """
        return [
            name
            for name, (view, has_view) in self._views.items()
            if name in self.rejected_views
            or name in self.info.aligned_views
            or is_view_shifted(
                view,
                self.info.shift_references[name],
                self.get_raw_values(name)[has_view],
                self.site.groups[has_view],
            )
        ]

    def adapt_to_site(self) -> tuple[AdaptedModel, Array]:
        """Return the adapted model, and the out-of-fold predictions of the labelled rows.

        With neither labels nor `prevalence`, raise `InseparableShiftError` if aligning may harm.
        """
        all_rows = np.ones(len(self.site.rows), bool)
        if self.site.components:
            candidates = self._fit_strategies(all_rows)
            strategy, out_of_fold = self._cross_validate_strategies(list(candidates))
            return candidates[strategy].model, out_of_fold
        alignments = self._fit_alignments(all_rows)[DEFAULT_STRATEGY]
        default = self._build_adapted(alignments, self.calibration)
        if self.prevalence:
            adapted = self._adapt_to_prevalence(default, self.prevalence)
        else:
            adapted = self._select_harmless_alignment(default)
        return adapted, np.empty((0, self.info.outcome.output_count))

    def _cross_validate_strategies(self, strategies: Sequence[str]) -> tuple[str, Array]:
        """Return the best strategy, and predictions for which no row's fold chose the strategy."""
        folds = self.labelled_folds
        # By pair of excluded folds, then by strategy. One fit serves both orders of a pair.
        predictions: dict[tuple[int, int], dict[str, Array]] = {}
        for outer_fold in range(FOLD_COUNT):
            inner_folds = range(outer_fold, FOLD_COUNT) if len(strategies) > 1 else [outer_fold]
            for inner_fold in inner_folds:
                candidates = self._fit_strategies(~np.isin(self._folds, (outer_fold, inner_fold)))
                predictions[outer_fold, inner_fold] = predictions[inner_fold, outer_fold] = {
                    strategy: candidate.predictions for strategy, candidate in candidates.items()
                }

        def select_without_fold(excluded_fold: int | None) -> str:
            if len(strategies) == 1:
                return DEFAULT_STRATEGY
            row_indices = np.flatnonzero(folds != excluded_fold)
            inner_predictions: dict[str, list[Array]] = {strategy: [] for strategy in strategies}
            for row_index in row_indices:
                row_fold = folds[row_index]
                second_fold = row_fold if excluded_fold is None else excluded_fold
                for strategy, rows in inner_predictions.items():
                    rows.append(predictions[row_fold, second_fold][strategy][row_index])
            stacked = {strategy: np.array(rows) for strategy, rows in inner_predictions.items()}
            return self._select_strategy(stacked, row_indices)

        by_fold = [predictions[fold, fold][select_without_fold(fold)] for fold in range(FOLD_COUNT)]
        out_of_fold = np.array([by_fold[fold][row_index] for row_index, fold in enumerate(folds)])
        return select_without_fold(None), out_of_fold

    def _adapt_to_prevalence(self, default: AdaptedModel, prevalence: Prevalence) -> AdaptedModel:
        class_component = find_class_component(self.info.outcome)
        if prevalence.class_priors is None or class_component is None:
            training_mix_alignments = {
                name: alignment.with_training_mix()
                for name, alignment in default.alignments.items()
            }
            return self._build_adapted(training_mix_alignments, self.calibration)
        component, classification = class_component
        alignments = {
            name: self._align_to_classes(
                name, alignment, self._views[name][1], prevalence.class_priors
            )
            for name, alignment in default.alignments.items()
        }
        references = self.info.shift_references
        is_mix_aligned = all(
            len(references[name].stratum_fractions) == len(prevalence.class_priors)
            for name in alignments
        )
        if is_mix_aligned and not self.info.lineage:
            intercepts = compute_prior_shift(
                self.info.outcome, self.info.conformal, prevalence.class_priors
            )
        else:
            # Matching the mean needs no prior, but is sensitive to the cohort's exact class counts.
            aligned = self._build_adapted(alignments, self.calibration)
            probabilities = aligned.predict_rows(self.site.rows)[:, component.column_slice]
            intercepts = fit_intercepts(probabilities, prevalence.class_priors)
        calibration = add_intercepts(component, classification, self.calibration, intercepts)
        adapted = self._build_adapted(alignments, calibration)
        return adapted._replace(prevalence_intercepts=intercepts)

    def _select_harmless_alignment(self, default: AdaptedModel) -> AdaptedModel:
        """Return an alignment that is no worse than the parent under the plausible mixes."""
        if not default.alignments:
            return default
        views = self._build_aligned_views(default.alignments)
        class_component = find_class_component(self.info.outcome)
        # A strong selection of numbers or risks is a likely cause only of a moderate shift.
        extrapolate = not (self.rejected_views or class_component)
        is_binary = class_component is not None and class_component[1].output_count == 2
        estimate = estimate_mix(list(views.values()), extrapolate, is_binary)

        def align_to_mix(mix: Array) -> AdaptedModel:
            alignments = dict(default.alignments)
            for name in alignments.keys() & views.keys():
                model, rows, _ = views[name]
                alignments[name] = model.align_to_mix(alignments[name], rows, mix)
            return self._build_adapted(alignments, self.calibration)

        # `default` is shrunk towards the training mix, so it is preferred if that is plausible.
        candidates = chain(
            [default] if estimate.is_training_mix_plausible else [],
            map(align_to_mix, estimate.list_candidate_mixes()),
        )
        parent_predictions = self.parent.compute_outputs(self.site.rows)[0]
        expectations = [
            self._predict_under_mix(align_to_mix(mix), mix) for mix in estimate.extremes
        ]
        for candidate in candidates:
            predictions = candidate.predict_rows(self.site.rows)
            if is_harmless(self.info.outcome, predictions, parent_predictions, expectations):
                return candidate
        raise InseparableShiftError(self.info.outcome, default.alignments)

    def _build_aligned_views(self, alignments: Mapping[str, Alignment]) -> dict[str, AlignedView]:
        """Return the views that give evidence of the mix, including those that have not moved."""
        references = self.info.shift_references
        stratum_count = max(len(references[name].stratum_fractions) for name in alignments)
        views = {}
        for name, (_, has_view) in self._views.items():
            if len(references[name].stratum_fractions) == stratum_count:
                alignment = alignments.get(name)
                rows = self._standardise_rows(name, alignment, has_view)
                offsets = alignment.offsets if alignment else np.zeros(references[name].width)
                views[name] = AlignedView(MixModel(references[name]), rows, offsets)
        return views

    def _predict_under_mix(self, aligned: AdaptedModel, mix: Array) -> Array:
        """Return the predictions that are correct if `mix` is the site's."""
        predictions = aligned.predict_rows(self.site.rows).astype(float)
        if class_component := find_class_component(self.info.outcome):
            component, classification = class_component
            if len(mix) == classification.output_count:
                class_priors = mix[np.argsort(np.argsort(classification.classes))]
                probabilities = predictions[:, component.column_slice]
                intercepts = fit_intercepts(probabilities, class_priors)
                predictions[:, component.column_slice] = apply_intercepts(probabilities, intercepts)
        return predictions

    def _align_to_classes(
        self, name: str, alignment: Alignment, row_mask: RowMask, class_priors: Array
    ) -> Alignment:
        """Return `alignment`, corrected so that the rows in `row_mask` have these class priors."""
        class_component = find_class_component(self.info.outcome)
        reference = self.info.shift_references[name]
        if class_component is None or len(reference.stratum_fractions) != len(class_priors):
            return alignment  # The strata of `reference` are not the classes.
        mix = class_priors[np.argsort(class_component[1].classes)]
        rows = self._standardise_rows(name, alignment, row_mask)
        return MixModel(reference).align_to_mix(alignment, rows, mix)

    def _align_to_labels(self, name: str, alignment: Alignment, row_mask: RowMask) -> Alignment:
        """Return `alignment`, corrected by the class labels of the rows in `row_mask`."""
        site = self.site
        class_component = find_class_component(self.info.outcome)
        if class_component is None or class_component[0] not in site.components:
            return alignment
        component, classification = class_component
        labelled_mask = row_mask & site.has_label & self._views[name][1]
        has_class, class_indices = component.select_labelled_rows(
            site.y[labelled_mask[site.has_label]]
        )
        if len(class_indices) < MIN_PATIENTS_PER_LEVEL:
            return alignment
        labelled_mask[labelled_mask] = has_class
        class_priors = classification.compute_null_prediction(class_indices)
        return self._align_to_classes(name, alignment, labelled_mask, class_priors)

    def _standardise_rows(
        self, name: str, alignment: Alignment | None, row_mask: RowMask
    ) -> StandardisedView:
        view, _ = self._views[name]
        view = alignment.apply_to_view(view) if alignment else view
        return standardise_view(
            view, self.get_raw_values(name)[row_mask], self.site.groups[row_mask]
        )[0]

    def _build_adapted(
        self,
        alignments: Mapping[str, Alignment],
        calibration: Calibration,
        head: Head | None = None,
    ) -> AdaptedModel:
        calibrator = self.info.outcome.objective.build_calibrator(calibration)
        model = CalibratedHead(head or self._parent_head, calibrator)
        return AdaptedModel(
            DEFAULT_STRATEGY,
            InferenceModule(self._align_preprocessing(alignments), model).eval(),
            calibration,
            alignments,
        )

    @property
    def labelled_folds(self) -> NDArray[np.intp]:
        """The cross-validation fold of each labelled row."""
        return self._folds[self.site.has_label]

    @cached_property
    def _folds(self) -> NDArray[np.intp]:
        """Each row's fold, grouped by patient and stratified; -1 for a patient with no label."""
        site = self.site
        groups, first_rows = np.unique(site.groups[site.has_label], return_index=True)
        tie_breakers = np.random.RandomState(self.seed).permutation(len(groups))
        order = np.lexsort((tie_breakers, self.info.outcome.assign_strata(site.y)[first_rows]))
        fold_by_group = dict(zip(groups[order], np.arange(len(groups)) % FOLD_COUNT, strict=True))
        return np.array([fold_by_group.get(group, -1) for group in site.groups])

    def _select_strategy(
        self, predictions_by_strategy: Mapping[str, Array], row_indices: NDArray[np.intp]
    ) -> str:
        """Return the strategy with the largest significant gain in loss, or else the default."""
        y = self.site.y[row_indices]
        groups = self.site.groups[self.site.has_label][row_indices]
        losses_by_strategy = {
            strategy: self.info.outcome.compute_losses(y, predictions)
            for strategy, predictions in predictions_by_strategy.items()
        }
        default_losses = losses_by_strategy.pop(DEFAULT_STRATEGY)
        significant_gains = {}
        for strategy, losses in losses_by_strategy.items():
            gain = compute_mean_interval(default_losses - losses, groups, CONFIDENCE_LEVEL)
            if gain.low > 0:
                significant_gains[strategy] = gain.value
        return max(significant_gains, key=significant_gains.__getitem__, default=DEFAULT_STRATEGY)

    def _fit_alignments(self, row_mask: RowMask) -> dict[str, dict[str, Alignment]]:
        """Return the alignments by strategy and view, fitted to the rows in `row_mask`."""
        site = self.site
        unlabelled_alignments = {}
        for name in self.shifted_views:
            view, fit_mask = self._views[name]
            if (fit_mask & row_mask).sum() >= MIN_SHIFT_ROWS // 2:
                fit_mask = fit_mask & row_mask
            unlabelled_alignments[name] = fit_alignment(
                view,
                self.info.shift_references[name],
                self.get_raw_values(name)[fit_mask],
                site.groups[fit_mask],
            )
        alignments_by_strategy = {
            DEFAULT_STRATEGY: {
                name: self._align_to_labels(name, alignment, row_mask)
                for name, alignment in unlabelled_alignments.items()
            }
        }
        if unlabelled_alignments and site.components:
            alignments_by_strategy[TRAINING_MIX_STRATEGY] = {
                name: alignment.with_training_mix()
                for name, alignment in unlabelled_alignments.items()
            }
            required_alignments = {
                name: alignment
                for name, alignment in unlabelled_alignments.items()
                if name in self.rejected_views
            }
            if len(required_alignments) < len(unlabelled_alignments):
                alignments_by_strategy[UNALIGNED_STRATEGY] = required_alignments
        return alignments_by_strategy

    def _fit_strategies(self, row_mask: RowMask) -> dict[str, Candidate]:
        """Return the candidate of each applicable strategy, fitted to the rows in `row_mask`."""
        site = self.site
        objective = self.info.outcome.objective
        label_mask = row_mask[site.has_label]
        y = site.y[label_mask]
        candidates = {}
        for strategy, alignments in self._fit_alignments(row_mask).items():
            tuner = self._create_tuner(alignments) if alignments else self._unaligned_tuner
            calibration = recalibrate_outputs(
                site.components, self.calibration, y, tuner.initial_predictions[label_mask]
            )
            fits = {strategy: (self._parent_head, tuner.initial_predictions)}
            if strategy == DEFAULT_STRATEGY and can_fine_tune(self._parent_head):
                calibrator = objective.build_calibrator(calibration)
                fits[FINE_TUNED_STRATEGY] = tuner.fit_head(
                    calibrator, site.components, y, label_mask
                )
            for name, (head, predictions) in fits.items():
                candidates[name] = Candidate(
                    self._build_adapted(alignments, calibration, head)._replace(strategy=name),
                    objective.apply_calibration(predictions, calibration),
                )
        return candidates

    @property
    def _parent_head(self) -> Head:
        """The parent's head before calibration."""
        return cast(Head, self.parent.head.heads[0])

    def _create_tuner(self, alignments: Mapping[str, Alignment]) -> FineTuner:
        """Return the tuner of the parent's head on the labelled rows, after `alignments`."""
        labelled_rows = torch.from_numpy(self.site.rows[self.site.has_label])
        views, present, _ = self._align_preprocessing(alignments).transform_rows(labelled_rows)
        return FineTuner(self._parent_head, Views(views, present))

    @cached_property
    def _unaligned_tuner(self) -> FineTuner:
        """The tuner with no alignment, which all folds share."""
        return self._create_tuner({})

    def _align_preprocessing(self, alignments: Mapping[str, Alignment]) -> PreprocessingModule:
        """Return a copy of the parent's preprocessing with `alignments` applied."""
        module = copy_module(self.parent.preprocessing)
        for index, name in enumerate(self.info.views):
            if name in alignments:
                view, _ = self._views[name]
                module.views[index] = alignments[name].apply_to_view(view)  # type: ignore[index]
        return module
