"""Rank biomarkers by feature ablation (Yao et al. 2024, phase 3), singly and across views."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.outcomes.base import Array
from mocat_mlops.studies.fold_refit import FoldModel, FoldModels
from mocat_mlops.training.checkpoints import Checkpoint

RANDOM_SET_COUNT = 1000
# A view with fewer top markers is filled up to this number, so that cross-view sets exist.
MIN_MARKERS_PER_VIEW = 2
MAX_COMBINED_MARKERS = 36
MAX_SET_SIZE = 3

Indices = NDArray[np.intp]


def compute_single_effects(
    repeat: FoldModels, held_out: NDArray[np.bool_], feature_count: int
) -> Checkpoint:
    """Return the out-of-fold effect of ablating each feature alone.

    The arrays `rise` (in loss) and `drop` (in the primary metric) are means over the rows that are
    not `held_out`, of shape [feature_count]. A fold that does not use a feature contributes 0.
    `used` marks the features that any fold uses, and `predictions` are those without ablation.
    """
    effect_sums = np.zeros((2, feature_count))
    is_used = np.zeros(feature_count, bool)
    for fold in repeat.folds:
        if len(fold.features):
            effects = repeat.compute_ablation_effects([fold], fold.features[:, None])
            effect_sums[:, fold.features] += [row_effects.sum(1) for row_effects in effects]
            is_used[fold.features] = True
    rise, drop = (effect_sums / (~held_out).sum()).astype(np.float32)
    arrays = {"rise": rise, "drop": drop, "used": is_used, "predictions": repeat.predictions}
    return Checkpoint({}, arrays)


@dataclass(frozen=True)
class FeatureRanking:
    """The features, ranked by how much their ablation increases the loss."""

    schema: Schema
    repeats: Sequence[Checkpoint]  # results of `compute_single_effects`
    top_count: int  # the number of top markers

    def stack_repeats(self, name: str) -> Array:
        """Return the array `name` of every repeat, stacked along a new first axis."""
        return np.stack([repeat.arrays[name] for repeat in self.repeats])

    @cached_property
    def used_features(self) -> Indices:
        """The indices of the features that any fold of any repeat used."""
        return np.flatnonzero(self.stack_repeats("used").any(0))

    def _sort_features(self, loss_increase: Array) -> Indices:
        return self.used_features[np.argsort(-loss_increase[self.used_features], kind="stable")]

    @cached_property
    def order(self) -> Indices:
        """The used features, in descending order of their mean increase in loss."""
        return self._sort_features(self.stack_repeats("rise").mean(0))

    @property
    def top(self) -> Indices:
        return self.order[: self.top_count]

    @cached_property
    def ranks(self) -> Indices:
        """The 1-based ranks [repeats, features], with 0 for an unused feature."""
        ranks = np.zeros((len(self.repeats), len(self.view_indices)), np.intp)
        for repeat_ranks, loss_increase in zip(ranks, self.stack_repeats("rise"), strict=True):
            repeat_ranks[self._sort_features(loss_increase)] = np.arange(
                1, len(self.used_features) + 1
            )
        return ranks

    @cached_property
    def view_indices(self) -> Indices:
        """The index of each feature's view."""
        return np.repeat(np.arange(len(self.schema.views)), self.schema.sizes)

    def compute_mean_overlap(self) -> float:
        """Return the mean number of top markers that two repeats have in common."""
        is_top = self.ranks[:, self.used_features] <= self.top_count
        return float(np.mean([(first & second).sum() for first, second in combinations(is_top, 2)]))


@dataclass(frozen=True)
class FeatureSets:
    """Sets of features to ablate together, as [sets, size]. A set has at most one per view."""

    singles: Indices  # the top markers, then those added by `MIN_MARKERS_PER_VIEW`
    pairs: Indices
    triples: Indices
    random: Indices  # controls with the same views as the triples, or as the pairs if none


def choose_feature_sets(
    ranking: FeatureRanking, seed: int, clinical_views: Collection[str] = ()
) -> FeatureSets:
    """Return the cross-view sets of top markers, and random sets to compare them with.

    A random set keeps its marker from `clinical_views`, so that only the omics features differ.
    """
    order = ranking.order
    view_indices = ranking.view_indices
    features_by_view = {
        view: order[view_indices[order] == view]
        for view in dict.fromkeys(view_indices[order].tolist())
    }
    view_leaders = []
    for features in list(features_by_view.values())[:3]:
        view_leaders += features[:MIN_MARKERS_PER_VIEW].tolist()
    top_markers = ranking.top.tolist()
    markers = list(dict.fromkeys([*view_leaders, *top_markers]))[:MAX_COMBINED_MARKERS]
    pairs = _list_cross_view_sets(markers, view_indices, 2)
    triples = _list_cross_view_sets(markers, view_indices, 3)
    templates = triples if len(triples) else pairs
    rng = np.random.RandomState(seed)
    if len(templates):
        templates = templates[rng.randint(len(templates), size=RANDOM_SET_COUNT)]
    template_views = view_indices[templates]
    random_sets = templates.copy()
    for view, features in features_by_view.items():
        if list(ranking.schema.views)[view] not in clinical_views:
            view_mask = template_views == view
            random_sets[view_mask] = rng.choice(features, view_mask.sum())
    singles = np.array(list(dict.fromkeys([*top_markers, *view_leaders])))[:, None]
    return FeatureSets(singles, pairs, triples, random_sets)


def _list_cross_view_sets(markers: Sequence[int], view_indices: Indices, size: int) -> Indices:
    """Return the combinations of `markers` from `size` different views, as [sets, size]."""
    feature_sets = [
        features
        for features in combinations(sorted(markers), size)
        if len(set(view_indices[list(features)])) == size
    ]
    return np.array(feature_sets, np.intp).reshape(-1, size)


def compute_joint_effects(
    repeat: FoldModels, held_out: NDArray[np.bool_], sets: FeatureSets
) -> Checkpoint:
    """Return the effect of ablating each of `sets`, with three arrays for each of its fields.

    `FIELD.rise` and `FIELD.drop` are [sets, 2]: the means over out-of-fold and over held-out rows.
    `FIELD.patients` is each held-out row's increase in loss: [sets, rows] for `singles`, and
    otherwise [rows], averaged over the sets.
    """
    partition_masks = np.stack([~held_out, held_out], 1)
    row_weights = partition_masks / partition_masks.sum(0).clip(1)
    fold_groups: list[Sequence[FoldModel]] = [[fold] for fold in repeat.folds]
    if repeat.held_out_folds:
        # One fold has too few held-out rows to compare survival times, so they are pooled.
        fold_groups.append(repeat.held_out_folds)
    # One call for all the fields lets their sets share the work for the markers in common.
    all_sets = np.concatenate(
        [
            np.pad(field, [(0, 0), (0, MAX_SET_SIZE - field.shape[1])], constant_values=-1)
            for field in vars(sets).values()
        ]
    )
    rise, drop = np.zeros((2, len(all_sets), len(held_out)), np.float32)
    for folds in fold_groups:
        rows = np.concatenate([fold.rows for fold in folds])
        rise[:, rows], drop[:, rows] = repeat.compute_ablation_effects(folds, all_sets)

    arrays: dict[str, Array] = {}
    stop = 0
    for name, field in vars(sets).items():
        start = stop
        stop += len(field)
        held_out_rise = rise[start:stop, held_out].astype(float)
        if name != "singles":
            held_out_rise = held_out_rise.sum(0) / max(len(field), 1)
        arrays[f"{name}.rise"] = rise[start:stop] @ row_weights
        arrays[f"{name}.drop"] = drop[start:stop] @ row_weights
        arrays[f"{name}.patients"] = held_out_rise
    return Checkpoint({}, arrays)
