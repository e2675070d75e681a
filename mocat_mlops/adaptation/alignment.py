"""Estimating a site's offsets and scales in one view, without labels."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mocat_mlops.adaptation.module_copy import copy_module
from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.data.core.value_scale import (
    MAX_LOG_SCALE_VALUE,
    infer_transform,
    mark_outside_domain,
)
from mocat_mlops.drift.mean_shift import OFFSET_DEGREES_OF_FREEDOM, ShiftReference
from mocat_mlops.export.drift_reference import (
    StandardisedView,
    estimate_mean_square,
    standardise_view,
)
from mocat_mlops.outcomes.base import Array, Groups
from mocat_mlops.preprocessing.drift import DriftStatistics
from mocat_mlops.preprocessing.modules import MAX_Z_SCORE, ViewPreprocessing
from mocat_mlops.preprocessing.site_alignment import fit_site_transform

# The mean square of log standard deviations that counts as a shift, beyond twice what a mix gives.
MIN_SCATTER = 0.05
# How much the mean log standard deviation differs between two cohorts of one lab.
WITHIN_SITE_LOG_SCALE = 0.1

RawValues = NDArray[np.float32]


class Alignment(NamedTuple):
    """A correction of each feature's z-score: divide by its scale, then subtract its offset."""

    offsets: Array
    scales: Array
    mix_offsets: Array  # the part of each feature's mean that is attributed to the mix of patients
    is_measured: NDArray[np.bool_]  # the feature is observed in enough patients to be aligned

    @property
    def typical_offset(self) -> float:
        return float(np.sqrt(np.mean(self.offsets[self.is_measured] ** 2)))

    @property
    def typical_scale(self) -> float:
        return float(np.median(self.scales[self.is_measured]))

    def with_training_mix(self) -> Alignment:
        """Return the alignment that assumes the training cohort's mix of patients."""
        return self._replace(
            offsets=self.offsets + self.mix_offsets, mix_offsets=0 * self.mix_offsets
        )

    def apply_to_view(self, view: ViewPreprocessing) -> ViewPreprocessing:
        """Return a copy of `view` with the alignment folded into its means and scales."""
        factors = torch.from_numpy(self.is_measured / self.scales)
        inverse_scale = view.inverse_scale.double() * factors
        deviation = torch.where(inverse_scale > 0, 1 / inverse_scale, 0)
        mean = view.mean + torch.from_numpy(self.offsets) * deviation

        aligned = copy_module(view)
        aligned.mean = mean.float()
        aligned.inverse_scale = inverse_scale.float()
        # An ignored feature must contribute nothing when it is missing, too.
        aligned.median = view.median * (inverse_scale > 0)
        aligned.drift = DriftStatistics(mean, deviation)
        return aligned


def is_view_shifted(
    view: ViewPreprocessing, reference: ShiftReference, raw: RawValues, groups: Groups
) -> bool:
    """Return whether the means or deviations of `raw` differ by more than any mix explains."""
    rows, _ = standardise_view(view, raw, groups)
    scatter = estimate_mean_square(*rows.estimate_log_deviations())
    return (
        reference.is_shifted(rows.compute_means())
        or scatter > 2 * reference.log_deviation_variance + MIN_SCATTER
    )


def match_site_transform(
    view: ViewPreprocessing, raw: RawValues, training_maximum: float
) -> ViewPreprocessing:
    """Return `view` with a transform for `raw`, if that has logs for counts, or the reverse."""
    if mark_outside_domain(raw, view.transform) is not None:
        transform = "none" if np.nanmin(raw) < 0 else "log"
    elif view.transform == "none" and training_maximum < MAX_LOG_SCALE_VALUE < np.nanmax(raw):
        transform = infer_transform(raw)
    elif np.nanmax(raw) < MAX_LOG_SCALE_VALUE < training_maximum and infer_transform(raw) == "none":
        transform = "none"
    else:
        return view
    converted = copy_module(view)
    converted.transform = transform
    converted.scale = fit_site_transform(torch.tensor(raw), transform)
    return converted


def fit_alignment(
    view: ViewPreprocessing, reference: ShiftReference, raw: RawValues, groups: Groups
) -> Alignment:
    """Estimate the alignment of `raw` to `reference`. Every row of `raw` must have the view."""
    rows = _standardise_at_site_median(view, raw, groups)
    means = rows.compute_means()
    log_deviations, noise = rows.estimate_log_deviations()
    mix_variance = 0.0
    # The mix affects the scales, and can be estimated only once the scales are roughly right.
    for _ in range(2):
        scales = np.exp(_shrink_log_deviations(log_deviations, noise, mix_variance))
        offsets, coordinates = reference.estimate_offsets(
            means._replace(values=means.values / scales)
        )
        mix_distance = abs(
            reference.estimate_case_mix(coordinates) - reference.stratum_fractions
        ).sum()
        mix_variance = reference.log_deviation_variance * min(mix_distance, 1)
    is_measured = rows.is_observed.sum(0) >= MIN_PATIENTS_PER_LEVEL
    return Alignment(offsets * is_measured, scales, coordinates @ reference.basis, is_measured)


def _standardise_at_site_median(
    view: ViewPreprocessing, raw: RawValues, groups: Groups
) -> StandardisedView:
    """Return the model's z-scores, clipped around the site's median and not the training mean."""
    rows = torch.tensor(raw)
    is_observed = ~np.isnan(raw)
    transformed = view.scale(rows, view.scale.estimate_depth(rows))
    scores = ((transformed - view.mean) * view.inverse_scale).numpy()
    imputed = np.where(
        is_observed, scores, StandardisedView(scores, is_observed, groups).compute_means().values
    )
    low, median, high = np.percentile(imputed, [5, 50, 95], axis=0)
    clip_radius = MAX_Z_SCORE * np.maximum((high - low) / 3.3, 1)
    return StandardisedView(
        imputed.clip(median - clip_radius, median + clip_radius), is_observed, groups
    )


def _shrink_log_deviations(log_deviations: Array, noise: Array, mix_variance: float) -> Array:
    """Shrink each feature's log deviation towards the view's mean, and that mean towards 0."""
    is_estimable = np.isfinite(noise)
    if not is_estimable.any():
        return np.zeros(len(log_deviations))
    # The log of an estimate is biased low by its variance.
    log_deviations = log_deviations + noise.clip(max=0.25)
    level = np.average(log_deviations[is_estimable], weights=1 / (noise[is_estimable] + 0.1))
    residuals = log_deviations - level
    noise = noise + mix_variance
    excess_variance = (residuals**2 - noise).clip(0)
    pooled_variance = estimate_mean_square(residuals, noise)
    prior_variance = (OFFSET_DEGREES_OF_FREEDOM * pooled_variance + excess_variance) / (
        OFFSET_DEGREES_OF_FREEDOM + 1
    )
    level *= level**2 / (level**2 + WITHIN_SITE_LOG_SCALE**2 + mix_variance)
    return np.asarray(level + residuals * prior_variance / (prior_variance + noise))
