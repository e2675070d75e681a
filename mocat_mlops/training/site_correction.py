"""The choice between aligning the sites and no correction, before the hyperparameter search."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from sklearn.model_selection import GroupKFold

from mocat_mlops.data.core.platforms import MIN_PLATFORM_OFFSET, compare_platforms
from mocat_mlops.data.core.value_scale import is_discrete
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.evaluation.intervals import (
    Estimate,
    compute_mean_interval,
    draw_bootstrap_weights,
)
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.models.folds import Fold
from mocat_mlops.models.linear import Ridge
from mocat_mlops.outcomes.base import Array
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.preprocessing.site_alignment import list_alignable_sites
from mocat_mlops.settings.preprocessing import SITE_CORRECTIONS, list_clinical_views
from mocat_mlops.training.site_folds import MAX_UNASSIGNED_FRACTION, Mask
from mocat_mlops.training.training_data import FOLD_COUNT, CorrectionScore, TrainingData

log = logging.getLogger(__name__)

CONFIDENCE_LEVEL = 0.95  # one-sided
RESAMPLE_COUNT = 200


class _CoarseGridRidge(Ridge):
    """A `Ridge` that evaluates only every second penalty."""

    def build_c_grid(self, logistic_grid: Sequence[float]) -> list[float]:
        return super().build_c_grid(logistic_grid)[1::2]


class _CandidateResult(NamedTuple):
    """A ridge model's out-of-fold results under one correction."""

    losses: Array  # by row
    within_site_scores: Array  # on the rows, and then on each bootstrap resample

    def summarise_scores(self) -> CorrectionScore:
        return CorrectionScore(float(self.within_site_scores[0]), float(self.losses.mean()))


def select_site_correction(data: TrainingData, quiet: bool = False) -> TrainingData:
    """Return `data` with its sites aligned if held-out sites support that, and else unchanged.

    An aligned model must be adapted to each site. So the sites of a `site` column, unlike pooled
    cohorts, are candidates only if they have different kinds of values, such as counts and logs.

    `data.site_note` is logged unless `quiet` is set, as it is for each of a study's many fits.
    """
    for config in data.view_configs:
        correction = config.settings.correction
        if correction in SITE_CORRECTIONS and len(set(data.sites) - {""}) < 2:
            raise MocatError(
                f"View '{config.name}' has `correction: {correction}`, which is learned"
                " from two or more training sites. Name their column as `site`, under `labels`."
            )
    clinical_names = list_clinical_views(
        {config.name: config.settings for config in data.view_configs}
    )
    views = [
        config.name
        for config in data.view_configs
        if config.name not in clinical_names and _is_alignment_candidate(data, config)
    ]
    candidates = [
        view for view in views if data.is_pooled or _compute_max_offset(data, view) == np.inf
    ]
    if candidates:
        data = _compare_alignment(data, candidates)
    elif shifted_views := [view for view in views if _has_several_platforms(data, view)]:
        data.site_note += (
            f" The sites' scales differ in {format_list(shifted_views)}. If their patients are"
            " alike, `correction: align` may help."
        )
    if data.alignments:
        data.site_note += f" {_describe_reference_scale(data)}"
        data.site_note += _describe_unaligned_rows(data)
    if data.site_note and not quiet:
        log.log(logging.WARNING if data.primary_sites is None else logging.INFO, data.site_note)
    return data


def _is_alignment_candidate(data: TrainingData, config: ViewConfig) -> bool:
    """Return whether the view is a continuous assay, of which most rows can be aligned."""
    coding = data.schema.get_coding(config.name)
    if config.settings.correction != "auto" or coding.levels or coding.alleles:
        return False
    values = data.rows[:, data.schema.slices[config.name]]
    sites = list_alignable_sites(values, data.sites, data.groups)
    if len(sites) < 2 or is_discrete(values):
        return False
    unalignable_count = _mark_unalignable_rows(data, config.name).sum()
    return bool(unalignable_count <= MAX_UNASSIGNED_FRACTION * (~np.isnan(values).all(1)).sum())


def _mark_unalignable_rows(data: TrainingData, view: str) -> Mask:
    """Mark the rows that have `view`, and whose site is unknown or too small to be aligned."""
    values = data.rows[:, data.schema.slices[view]]
    sites = list_alignable_sites(values, data.sites, data.groups)
    return np.asarray(~np.isnan(values).all(1) & ~np.isin(data.sites, sites))


def _compute_max_offset(data: TrainingData, view: str) -> float:
    """Return the largest `Platform.offset` of a site, which is infinite for another scale."""
    values = data.rows[:, data.schema.slices[view]]
    sites = list_alignable_sites(values, data.sites, data.groups)
    platforms = compare_platforms({site: values[data.sites == site] for site in sites})
    return max(platform.offset for platform in platforms.values())


def _has_several_platforms(data: TrainingData, view: str) -> bool:
    return _compute_max_offset(data, view) > MIN_PLATFORM_OFFSET


def _compare_alignment(data: TrainingData, views: Sequence[str]) -> TrainingData:
    """Return `data` with or without aligned `views`, and record the evidence in it.

    Views from several platforms are aligned unless that is clearly worse. Otherwise the metric
    within sites must be clearly better. Either way the loss must not be clearly worse: only it can
    show that standardising has erased a real difference between the sites' patients.
    """
    multi_platform_views = [view for view in views if _has_several_platforms(data, view)]
    aligned_data = data.align_views(multi_platform_views or views)
    site_folds = _make_held_out_site_folds(data)
    folds = site_folds or data.tuning_folds.folds
    unaligned, aligned = (_cross_validate(candidate, folds) for candidate in (data, aligned_data))
    score_gains = aligned.within_site_scores - unaligned.within_site_scores
    if np.isnan(score_gains[0]):
        data.site_note += " The outcome does not vary within any site, so they are not aligned."
        return data
    margin = stats.norm.ppf(CONFIDENCE_LEVEL) * np.nanstd(score_gains)
    score_gain = Estimate(score_gains[0], score_gains[0] - margin, score_gains[0] + margin)
    loss_gain = compute_mean_interval(
        unaligned.losses - aligned.losses, data.groups, CONFIDENCE_LEVEL
    )
    if multi_platform_views:
        should_align = score_gain.high >= 0 and loss_gain.high >= 0
        verdict = "is not clearly worse" if should_align else "is clearly worse"
        verdict = f"The sites' scales differ, and aligning them {verdict}"
    else:
        should_align = score_gain.low > 0 and loss_gain.high >= 0
        verdict = "Aligning the sites " + (
            "clearly helps" if should_align else "does not clearly help"
        )

    selected = aligned_data if should_align else data
    before = unaligned.summarise_scores()
    after = aligned.summarise_scores()
    selected.correction_scores = {"none": before, "align": after}
    metrics = data.outcome.metrics
    scope = "the sites left out" if site_folds else "sites, on folds of patients,"
    selected.site_note += (
        f" {verdict}, so they are {'aligned' if should_align else 'not aligned'}: it takes a linear"
        f" model's {metrics[data.outcome.chance_level[0]].title} within {scope} from"
        f" {before.within_site_score:.3f} to {after.within_site_score:.3f}, and its"
        f" {metrics[data.outcome.loss_metric].title} from {before.loss:.3f} to {after.loss:.3f}."
    )
    return selected


def _describe_reference_scale(data: TrainingData) -> str:
    scales = format_list(
        f"'{view}' on the scale of {alignment.reference_site}"
        for view, alignment in data.alignments.items()
    )
    return (
        f"Each site is standardised by itself, without labels, and the metrics assume that. The"
        f" models expect view {scales}: for any other site, use `mocat adapt` or `mocat evaluate"
        " --align`."
    )


def _describe_unaligned_rows(data: TrainingData) -> str:
    is_unaligned = np.zeros(len(data.rows), bool)
    for view in data.alignments:
        is_unaligned |= _mark_unalignable_rows(data, view)
    if not is_unaligned.any():
        return ""
    return (
        f" The samples of unknown sites, or of sites with under {MIN_SHIFT_ROWS} patients"
        f" ({is_unaligned.sum():,}), are not aligned: remove any that is on another scale."
    )


def _make_held_out_site_folds(data: TrainingData) -> list[Fold]:
    """Return folds that hold out whole sites, or none if one leaves too little to train on.

    Two sites suffice, because these folds only compare two corrections.
    """
    _, first_rows, group_indices = np.unique(data.groups, return_index=True, return_inverse=True)
    sites = data.sites[first_rows][group_indices]
    fold_count = min(FOLD_COUNT, len(set(sites)))
    if fold_count < 2:
        return []
    splits = list(GroupKFold(fold_count).split(sites, groups=sites))
    for train, _ in splits:
        try:
            data.outcome.check_trainable(data.y[train], data.groups[train])
        except MocatError:
            return []
    return [Fold(torch.from_numpy(train), torch.from_numpy(valid)) for train, valid in splits]


def _cross_validate(data: TrainingData, folds: Sequence[Fold]) -> _CandidateResult:
    model = _CoarseGridRidge(view_sizes=data.view_configs, outcome=data.outcome)
    candidates = list(model.evaluate_candidates(data.build_folds(folds)))
    best_candidate = model.select_best_candidate(candidates, data.y)
    predictions = best_candidate.with_calibration(data.outcome, data.y).predictions
    return _CandidateResult(
        data.outcome.compute_losses(data.y, predictions),
        _compute_within_site_scores(data, predictions),
    )


def _compute_within_site_scores(data: TrainingData, predictions: Array) -> Array:
    """Return the size-weighted mean of the sites' AUC, C or R², and its bootstrap resamples.

    The result is NaN if the metric is defined at no site.
    """
    metric, _ = data.outcome.chance_level
    sites, sizes = np.unique(data.sites, return_counts=True)
    site_scores = []
    for site in sites:
        row_mask = data.sites == site
        resamples = draw_bootstrap_weights(data.groups[row_mask], RESAMPLE_COUNT)
        weights = np.vstack([np.ones(row_mask.sum()), resamples])
        scores, _ = data.outcome.compute_weighted_metrics(
            data.y[row_mask], predictions[row_mask], weights
        )
        site_scores.append(scores[metric])
    mean_scores = np.ma.average(np.ma.masked_invalid(site_scores), axis=0, weights=sizes)
    return np.asarray(mean_scores.filled(np.nan))
