"""A model's metrics at a new site, at a known one, and at each of the training sites."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mocat_mlops.evaluation.assessment import Assessment, assess_predictions
from mocat_mlops.evaluation.intervals import (
    Estimate,
    draw_bootstrap_weights,
)
from mocat_mlops.evaluation.subset_metrics import compute_subset_metrics
from mocat_mlops.outcomes.base import Array, Groups, Metric, Targets
from mocat_mlops.training.bias_correction import (
    OutOfBagAccumulator,
    build_assessments,
    calibrate_in_bag,
    draw_resamples,
)
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData

SITE_RESAMPLE_COUNT = 400
MIN_SITE_PATIENTS = 10  # for a site to be assessed separately
MIN_SITE_FRACTION = 0.03  # of the rows, for a site to be resampled separately
NEW_SITE_RELATIVE_SIZE = 1 / 3  # assumed, as a fraction of the training rows
SMALL_SITES = "(smaller or unknown sites)"

Estimates = Mapping[str, Estimate]


@dataclass(frozen=True)
class NewSiteAssessment(Assessment):
    """`resampled` is over sites. A few sites can agree by chance, so patients are resampled too."""

    resampled_patients: Mapping[str, Array]

    def compute_difference(self, other: Assessment, metric: str) -> Estimate | None:
        """Return the difference, with the wider of the two paired intervals at each end."""
        difference = super().compute_difference(other, metric)
        if difference is None or not isinstance(other, NewSiteAssessment):
            return difference
        differences = self.resampled_patients[metric] - other.resampled_patients[metric]
        margin = float(stats.norm.ppf(0.975) * np.nanstd(differences))
        value, low, high = difference
        return Estimate(value, min(low, value - margin), max(high, value + margin))


def assess_at_new_site(model: TrainedModel, data: TrainingData) -> Assessment:
    """Assess `model` on the site folds, resampling sites instead of patients.

    Each resample refits the calibration and the thresholds.
    """
    assert data.primary_sites is not None
    assert model.known_site_predictions is not None
    site_data = copy(data)
    site_data.groups = _merge_small_sites(data.primary_sites)
    prediction_sets = [model.validation, model.known_site_predictions]
    accumulator = OutOfBagAccumulator(model, site_data)
    for in_bag, out_of_bag in draw_resamples(site_data):
        data.cancel.raise_if_cancelled()
        predictions = calibrate_in_bag(data.outcome, data.y, prediction_sets, in_bag)
        accumulator.add_resample(predictions, in_bag, out_of_bag)
    (assessment,) = build_assessments([accumulator])
    return _widen_intervals(assessment, data)


def _merge_small_sites(sites: Groups) -> Groups:
    """Merge the smallest sites, so that no resample consists of only a few patients."""
    sites = sites.copy()
    min_size = max(MIN_SITE_PATIENTS, MIN_SITE_FRACTION * len(sites))
    while True:
        names, sizes = np.unique(sites, return_counts=True)
        if sizes.min() >= min_size or len(names) == 2:
            return sites
        smallest, second_smallest = names[np.argsort(sizes, kind="stable")[:2]]
        sites[sites == smallest] = second_smallest


def _widen_intervals(assessment: Assessment, data: TrainingData) -> Assessment:
    """Extend each interval to the prediction interval of a random-effects meta-analysis.

    Resampling a few sites shows only their observed range, and a new site may lie outside it.
    """
    outcome = assessment.outcome
    predictions = assessment.predictions
    site_masks = np.array([row_mask for _, row_mask in iter_site_masks(data.sites, data.groups)])
    site_scores = compute_subset_metrics(outcome, data.y, predictions, site_masks)
    draw_counts = draw_bootstrap_weights(data.groups, SITE_RESAMPLE_COUNT)
    patient_scores, _ = outcome.compute_weighted_metrics(data.y, predictions, draw_counts)
    estimates = dict(assessment.estimates)
    for name in outcome.metrics.keys() & estimates.keys():
        value, low, high = estimates[name]
        variance = float(np.nanvar(patient_scores[name]))
        margin = _compute_prediction_margin(site_scores[name], site_masks.mean(1), variance)
        estimate = Estimate(value, min(low, value - margin), max(high, value + margin))
        estimates[name] = _clip_estimate(estimate, outcome.metrics[name])
    return NewSiteAssessment(
        outcome,
        predictions,
        estimates,
        assessment.diagnostics,
        assessment.resampled,
        patient_scores,
    )


def _compute_prediction_margin(scores: Array, fractions: Array, variance: float) -> float:
    """Return the half-width of the 95% prediction interval for a new site's score.

    `scores` and `fractions` have each site's score and fraction of the rows. `variance` is that of
    the score on all rows. The between-site variance is DerSimonian and Laird's estimate.
    """
    squared_sampling_margin = (
        stats.norm.ppf(0.975) ** 2 * variance * (1 + 1 / NEW_SITE_RELATIVE_SIZE)
    )
    is_finite = np.isfinite(scores)
    scores = scores[is_finite]
    fractions = fractions[is_finite]
    degrees_of_freedom = len(scores) - 1
    if degrees_of_freedom < 1:
        return float(np.sqrt(squared_sampling_margin))
    weights = fractions / fractions.sum()
    observed_variance = weights @ (scores - weights @ scores) ** 2
    excess_variance = observed_variance - degrees_of_freedom * variance / fractions.sum()
    site_variance = max(excess_variance, 0) / (1 - weights @ weights) * (1 + weights @ weights)
    t_quantile = stats.t.ppf(0.975, degrees_of_freedom)
    return float(np.sqrt(squared_sampling_margin + t_quantile**2 * site_variance))


def assess_each_site(
    assessment: Assessment, y: Targets, sites: Groups, groups: Groups
) -> Iterator[tuple[str, int, Estimates]]:
    """Yield each site's name, its sample count, and the estimates that are defined on its rows."""
    for site, mask in iter_site_masks(sites, groups):
        site_assessment = assess_predictions(
            assessment.outcome,
            y[mask],
            assessment.predictions[mask],
            groups[mask],
            SITE_RESAMPLE_COUNT,
        )
        yield site, int(mask.sum()), site_assessment.estimates


def iter_site_masks(sites: Groups, groups: Groups) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield each site's name and row mask, largest first. Small and unknown sites are pooled."""
    names, sizes = np.unique(sites, return_counts=True)
    pooled_mask = np.ones(len(sites), bool)
    for name in names[np.argsort(-sizes, kind="stable")].tolist():
        row_mask = sites == name
        if name and len(set(groups[row_mask])) >= MIN_SITE_PATIENTS:
            pooled_mask &= ~row_mask
            yield name, row_mask
    if pooled_mask.any():
        yield SMALL_SITES, pooled_mask


def _clip_estimate(estimate: Sequence[float], metric: Metric) -> Estimate:
    return Estimate(*np.clip(estimate, metric.low, metric.high).tolist())
