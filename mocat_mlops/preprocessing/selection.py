"""Feature selection: the filters and the univariate screening that are applied to each view."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.data.core.value_scale import is_genotypes
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.sites import SiteEffects, find_stable_features
from mocat_mlops.preprocessing.transforms import (
    RELATIVE_TRANSFORMS,
    Transform,
    find_abundant_features,
)
from mocat_mlops.settings.preprocessing import PreprocessingSettings

# Wide views are processed in chunks of columns that fit in the CPU cache.
MAX_CHUNK_ELEMENTS = 1 << 18
MIN_CHUNK_COLUMNS = 32
# Screening keeps the features discovered at this false discovery rate, and at least MIN_SCREENED.
SCREENING_FDR = 0.3
MIN_SCREENED = 200


class Selection(NamedTuple):
    feature_mask: Tensor  # the selected features
    reference_mask: Tensor  # the selected features from which a sample's depth is estimated
    row_mask: Tensor  # the rows with enough observed values to train on
    dropped: dict[str, int]  # the number of dropped features, by reason


def select_features(
    view: Tensor,
    y: Tensor,
    objective: Objective,
    settings: PreprocessingSettings,
    transform: str,
    offset: float,
    is_categorical: Tensor,
    sites: Tensor | None = None,
) -> Selection:
    """Select the features and rows of the raw `view` to train on.

    Features that are often missing are dropped first, then incomplete rows, and then features that
    are constant, rare, site-dependent or unrelated to `y`.
    """
    is_observed = torch.from_numpy(~np.isnan(view.numpy()))  # NumPy reduces masks much faster.
    row_mask = torch.from_numpy(is_observed.numpy().any(1))
    observed_counts = torch.from_numpy(is_observed.numpy().sum(0, dtype=np.int32))
    min_rows = max((1 - settings.max_feature_missing) * int(row_mask.sum()) - 1e-6, 1)
    is_complete = observed_counts >= min_rows
    if settings.max_sample_missing < 1:
        min_features = (1 - settings.max_sample_missing) * int(is_complete.sum()) - 1e-6
        feature_counts = torch.stack([(row & is_complete).count_nonzero() for row in is_observed])
        row_mask &= feature_counts >= min_features
    is_reference = torch.zeros_like(is_complete)
    if not row_mask.any():
        dropped = {"with no sample complete enough": len(observed_counts)}
        return Selection(is_reference, is_reference, row_mask, dropped)

    usable_rows = view if row_mask.all() else view[row_mask]
    if transform in RELATIVE_TRANSFORMS:
        is_reference = find_abundant_features(usable_rows, is_complete & ~is_categorical, offset)
    fitted_transform = Transform(transform, usable_rows, offset, is_reference.nonzero()[:, 0])
    depth = fitted_transform.estimate_depth(usable_rows)
    should_screen = int(is_complete.sum()) > settings.max_features
    has_genotypes = settings.min_allele_frequency > 0 and is_genotypes(view.numpy())
    site_effects = None
    if settings.correction == "drop" and sites is not None:
        site_effects = SiteEffects(sites[row_mask], y[row_mask], objective.outcome)

    varying_masks = []
    common_masks = []
    p_values = []
    site_statistics = []
    start = 0
    for chunk in split_column_chunks(usable_rows):
        raw = chunk.contiguous()
        stop = start + raw.shape[1]
        values = fitted_transform(raw, depth, slice(start, stop)).double()
        start = stop
        _, variance = compute_moments(values)
        # Tested on the raw values, because depth normalisation makes a constant count vary.
        is_varying = np.fmax.reduce(raw.numpy()) > np.fmin.reduce(raw.numpy())
        varying_masks.append(torch.from_numpy(is_varying) & (variance >= settings.min_variance))
        if has_genotypes:
            frequency = raw.nanmean(0) / 2
            minor_frequency = frequency.minimum(1 - frequency)
            common_masks.append(minor_frequency >= settings.min_allele_frequency - 1e-7)
        if should_screen:
            p_values.append(compute_feature_scores(values, y[row_mask], objective)[1])
        if site_effects:
            site_statistics.append(site_effects.compute_f_statistics(values))

    dropped = {}

    def apply_filter(previous_mask: Tensor, passed: Tensor, reason: str) -> Tensor:
        dropped_count = int((previous_mask & ~passed).sum())
        if dropped_count:
            dropped[reason] = dropped_count
        return previous_mask & passed

    keep_mask = apply_filter(torch.ones_like(is_complete), is_complete, "often missing")
    keep_mask = apply_filter(keep_mask, torch.cat(varying_masks), "flat")
    if has_genotypes:
        keep_mask = apply_filter(keep_mask, torch.cat(common_masks) | is_categorical, "rare")
    is_exempt = is_categorical | is_reference
    if site_effects:
        is_stable = find_stable_features(torch.cat(site_statistics)[keep_mask])
        passed = keep_mask.masked_scatter(keep_mask, is_stable)
        keep_mask = apply_filter(keep_mask, passed | is_exempt, "differing by site")
    if int(keep_mask.sum()) > settings.max_features:
        passed = _screen_features(torch.cat(p_values), keep_mask, settings.max_features)
        keep_mask = apply_filter(keep_mask, passed | is_exempt, "screened out")
    return Selection(keep_mask, is_reference & keep_mask, row_mask, dropped)


def compute_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each column of `values`, ignoring NaN."""
    average = Tensor.nanmean if values.sum().isnan() else Tensor.mean  # The latter is faster.
    mean = average(values, 0)
    return mean, average((values - mean).square_(), 0)


def split_column_chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Split `matrix` into chunks of columns that have about `MAX_CHUNK_ELEMENTS` elements."""
    return matrix.split(max(MAX_CHUNK_ELEMENTS // len(matrix), MIN_CHUNK_COLUMNS), dim=1)


def _screen_features(p_values: Tensor, candidate_mask: Tensor, max_count: int) -> Tensor:
    """Return a mask of the candidates that the Benjamini-Hochberg procedure selects.

    Always keeping `max_count` features would dilute a sparse signal with false discoveries.
    """
    sorted_p, order = torch.where(candidate_mask, p_values, 2.0).sort(stable=True)
    ranks = torch.arange(1, len(p_values) + 1)
    is_significant = sorted_p <= SCREENING_FDR * ranks / candidate_mask.sum()
    discovery_count = int((ranks * is_significant).max())
    keep_count = min(max(discovery_count, MIN_SCREENED), max_count)
    return torch.zeros_like(candidate_mask).index_fill(0, order[:keep_count], True)


def compute_feature_scores(view: Tensor, y: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """Return each feature's F statistic and p-value against the targets `y`."""
    if not len(view):
        return torch.zeros(view.shape[1]), torch.ones(view.shape[1]).double()
    chunk_scores = (
        objective.compute_feature_scores(chunk.double(), y) for chunk in split_column_chunks(view)
    )
    f_statistics, p_values = map(torch.cat, zip(*chunk_scores, strict=True))
    return f_statistics, p_values
