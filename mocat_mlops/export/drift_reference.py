"""Fitting of a view's `ShiftReference`, which separates batch effects from changes of case mix."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd

from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.drift.mean_shift import FeatureMeans, QuantisedRows, ShiftReference, quantise_int8
from mocat_mlops.outcomes.base import Array, Groups, round_significant
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE, ViewPreprocessing

MAX_PRINCIPAL_AXES = 10
PATIENTS_PER_AXIS = 10
FEATURES_PER_AXIS = 4
# An axis on which one patient has a larger fraction of the variance would disclose their values.
MAX_PATIENT_FRACTION = 0.25
FOLD_COUNT = 5
MAX_RESIDUAL_FEATURES = 1000
# How far a case mix may lie beyond the class means, in standard deviations. Two files of one class
# may differ in their subtypes.
WITHIN_CLASS_MARGIN = 0.25
# If the strata are not classes, a case mix may lie anywhere between these percentiles.
CASE_MIX_PERCENTILES = (3, 97)


class StandardisedView(NamedTuple):
    """One view's z-scores, of shape [rows, features], for the rows that have the view."""

    scores: Array
    is_observed: NDArray[np.bool_]
    groups: Groups

    def select_rows(self, row_mask: NDArray[np.bool_]) -> StandardisedView:
        return StandardisedView(
            self.scores[row_mask], self.is_observed[row_mask], self.groups[row_mask]
        )

    def compute_means(self) -> FeatureMeans:
        sums = self.scores.sum(0, where=self.is_observed, dtype=float)
        patients_per_row = len(set(self.groups)) / len(self.groups)
        return FeatureMeans.from_sums(sums, self.is_observed.sum(0), patients_per_row)

    def subtract_mean(self, mean: Array) -> Array:
        """Return the scores minus `mean`, with 0 for missing values."""
        return np.where(self.is_observed, self.scores - mean.astype(np.float32), 0)

    def estimate_log_deviations(self) -> tuple[Array, Array]:
        """Return each feature's log standard deviation, and the sampling variance of that log.

        The sampling variance is infinite if the feature is constant or has too few patients.
        """
        means = self.compute_means()
        squares = self.subtract_mean(means.values).astype(float) ** 2
        row_counts = self.is_observed.sum(0).clip(2)
        variances = squares.sum(0) / (row_counts - 1)
        is_variable = variances > 1e-10 * means.values**2 + 1e-20
        is_estimable = is_variable & (means.counts >= MIN_PATIENTS_PER_LEVEL)
        variances = np.where(is_estimable, variances, 1)
        kurtosis = ((squares**2).sum(0) / row_counts / variances**2).clip(3)
        sampling_variances = (kurtosis - 1) / (4 * means.counts.clip(1))
        return np.log(variances) / 2, np.where(is_estimable, sampling_variances, np.inf)


def standardise_view(
    view: ViewPreprocessing, raw_values: NDArray[np.float32], groups: Groups
) -> tuple[StandardisedView, NDArray[np.bool_]]:
    """Return the z-scores of the rows that have the view, and the mask of those rows."""
    outputs = [view(batch)[:2] for batch in torch.tensor(raw_values).split(ROW_BATCH_SIZE)]
    scores, presence = (torch.cat(batches).numpy() for batches in zip(*outputs, strict=True))
    has_view = presence[:, 0] > 0
    return StandardisedView(
        scores[has_view], ~np.isnan(raw_values[has_view]), groups[has_view]
    ), has_view


def fit_reference(
    view: ViewPreprocessing, start: int, rows: StandardisedView, strata: Groups, are_classes: bool
) -> ShiftReference | None:
    """Fit a reference to `rows`, or return None if no stratum has enough patients.

    `start` is the view's first column in the bundle's `scores` output.
    """
    patient_counts = {}
    for stratum in sorted(set(strata)):
        patient_count = len(set(rows.groups[strata == stratum]))
        if patient_count >= MIN_PATIENTS_PER_LEVEL:
            patient_counts[stratum] = patient_count
    if not patient_counts:
        return None
    stratum_masks = np.array([strata == stratum for stratum in patient_counts])
    mean = rows.compute_means().values
    centred = rows.subtract_mean(mean)
    axes = _fit_axes(centred, stratum_masks, rows.groups)
    coordinates = centred @ axes.T
    centres = stratum_masks @ coordinates / stratum_masks.sum(1)[:, None]
    deviations = coordinates.std(0)
    bounds = np.array([centres.min(0), centres.max(0)])
    bounds += [[-WITHIN_CLASS_MARGIN], [WITHIN_CLASS_MARGIN]] * deviations
    residuals = _compute_held_out_residuals(centred, stratum_masks, rows.groups)
    variances = np.array([np.mean(residuals[mask] ** 2) for mask in stratum_masks])
    mean_variances = variances / list(patient_counts.values())
    if not are_classes:  # A file's patients may all be of a subtype that no stratum represents.
        low, high = np.percentile(coordinates, CASE_MIX_PERCENTILES, axis=0)
        bounds = np.array([np.minimum(bounds[0], low), np.maximum(bounds[1], high)])
        variances = np.maximum(
            variances, np.percentile(np.mean(residuals**2, 1), CASE_MIX_PERCENTILES[1])
        )
    return ShiftReference(
        start=start,
        width=len(mean),
        mean=quantise_int8(mean[None]),
        common_directions=_compute_common_directions(view),
        axes=quantise_int8(axes),
        deviations=_round_values(deviations),
        bounds=list(map(_round_values, bounds)),
        centres=list(map(_round_values, centres)),
        stratum_fractions=_round_values(stratum_masks.sum(1) / stratum_masks.sum()),
        mean_variances=_round_values(mean_variances),
        variances=_round_values(variances),
        degrees_of_freedom=min(
            _estimate_degrees_of_freedom(residuals[mask]) for mask in stratum_masks
        ),
        row_mean_variance=_estimate_row_mean_variance(residuals),
        log_deviation_variance=max(
            _estimate_log_deviation_variance(rows.select_rows(mask)) for mask in stratum_masks
        ),
        explained_fraction=round(_compute_excess_fraction(residuals, centred, len(axes)), 3),
        patients_per_row=round(len(set(rows.groups)) / len(strata), 3),
    )


def recentre_reference(
    reference: ShiftReference, view: ViewPreprocessing, rows: StandardisedView
) -> ShiftReference:
    """Return `reference` recentred on the site of `rows`.

    The axes are not refitted, because one cohort from that site may lack some classes.
    """
    means = rows.compute_means()
    axes = reference.basis
    coordinates = reference.clip_coordinates(
        axes @ (means.values - reference.origin), float(means.counts.max())
    )
    residuals = _project_out(
        rows.subtract_mean(means.values)[:, means.is_testable], axes[:, means.is_testable]
    )
    variance = float(np.mean(residuals**2))
    patient_count = len(set(rows.groups))
    return replace(
        reference,
        mean=quantise_int8((means.values - coordinates @ axes)[None] * (means.counts > 0)),
        common_directions=_compute_common_directions(view),
        mean_variances=_round_values(np.array(reference.mean_variances) + variance / patient_count),
        variances=_round_values(np.maximum(reference.variances, variance)),
        degrees_of_freedom=min(
            reference.degrees_of_freedom, _estimate_degrees_of_freedom(residuals)
        ),
        row_mean_variance=max(reference.row_mean_variance, _estimate_row_mean_variance(residuals)),
        patients_per_row=round(patient_count / len(rows.groups), 3),
    )


def compute_explained_fraction(reference: ShiftReference, rows: StandardisedView) -> float:
    """Return the statistic `reference.explained_fraction` for `rows`, on the reference's axes."""
    means = rows.compute_means()
    centred = rows.subtract_mean(means.values)[:, means.is_testable]
    residuals = _project_out(centred, reference.basis[:, means.is_testable])
    return _compute_excess_fraction(residuals, centred, len(reference.basis))


def _compute_excess_fraction(residuals: Array, centred: Array, axis_count: int) -> float:
    """Return the fraction of variance on the axes, minus that on `axis_count` random axes."""
    residual_fraction = np.mean(residuals**2) / (np.mean(centred**2) + 1e-12)
    return float(1 - residual_fraction - axis_count / centred.shape[1])


def _fit_axes(centred: Array, stratum_masks: NDArray[np.bool_], groups: Groups) -> Array:
    """Return orthonormal rows: the axes between the strata's means, then the principal axes."""
    means = stratum_masks.astype(np.float32) @ centred / stratum_masks.sum(1).clip(1)[:, None]
    _, singular_values, stratum_axes = np.linalg.svd(means - means.mean(0), full_matrices=False)
    stratum_axes = stratum_axes[singular_values > 1e-4 * singular_values[0] + 1e-6]
    axis_count = min(len(set(groups)) // PATIENTS_PER_AXIS, centred.shape[1] // FEATURES_PER_AXIS)
    if not axis_count:
        return np.asarray(stratum_axes)
    projections = centred @ stratum_axes.T.astype(np.float32) @ stratum_axes.astype(np.float32)
    residuals = centred - projections
    # Row norms are capped at their median, so that no outlier determines an axis.
    norms = np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-9
    residuals *= (np.median(norms) / norms).clip(max=1)
    coordinates, singular_values, principal_axes = randomized_svd(
        residuals, min(axis_count, MAX_PRINCIPAL_AXES), n_iter=2, random_state=0
    )
    _, patient_indices = np.unique(groups, return_inverse=True)
    patient_fractions = np.zeros_like(coordinates)
    np.add.at(patient_fractions, patient_indices, coordinates**2)
    keep_mask = (patient_fractions.max(0) < MAX_PATIENT_FRACTION) & (singular_values > 1e-3)
    return np.vstack([stratum_axes, principal_axes[keep_mask]])


def _project_out(centred: Array, axes: Array) -> Array:
    """Return the part of each row of `centred` that is orthogonal to `axes`."""
    return np.asarray(centred - centred @ np.linalg.pinv(axes, rcond=1e-3) @ axes)


def _compute_held_out_residuals(
    centred: Array, stratum_masks: NDArray[np.bool_], groups: Groups
) -> Array:
    """Return cross-validated residuals on a subset of features. In-sample ones are too small."""
    stride = math.ceil(centred.shape[1] / MAX_RESIDUAL_FEATURES)
    subset = centred[:, ::stride].copy()
    _, patient_indices = np.unique(groups, return_inverse=True)
    fold_indices = patient_indices % FOLD_COUNT
    residuals = np.empty_like(subset)
    for fold in range(FOLD_COUNT):
        is_held_out = fold_indices == fold
        is_train = ~is_held_out
        axes = _fit_axes(subset[is_train], stratum_masks[:, is_train], groups[is_train])
        residuals[is_held_out] = _project_out(subset[is_held_out], axes)
    return residuals


def _estimate_degrees_of_freedom(residuals: Array) -> float:
    """Return Satterthwaite's estimate, trace(C)² / trace(C²) for the covariance C."""
    row_count = len(residuals)
    centred = residuals - residuals.mean(0)
    gram = (centred @ centred.T).astype(float)
    squared_norms = np.diag(gram)
    trace = squared_norms.mean()
    off_diagonal_sum = np.sum(gram**2) - squared_norms @ squared_norms
    trace_of_square = off_diagonal_sum / (row_count * (row_count - 1))
    trace_of_square -= trace**2 / (row_count - 1) ** 2  # the bias that centring introduces
    min_trace_of_square = trace**2 / centred.shape[1] + 1e-30
    return round(max(float(trace**2 / max(trace_of_square, min_trace_of_square)), 1), 1)


def _estimate_row_mean_variance(residuals: Array) -> float:
    """Return the mean square of the row means, relative to that of the individual residuals."""
    return round(float(np.mean(residuals.mean(1) ** 2) / (np.mean(residuals**2) + 1e-30)), 5)


def _estimate_log_deviation_variance(rows: StandardisedView) -> float:
    return round(estimate_mean_square(*rows.estimate_log_deviations()), 3)


def estimate_mean_square(estimates: Array, sampling_variances: Array) -> float:
    """Estimate the mean square of the true values behind noisy `estimates`."""
    is_finite = np.isfinite(sampling_variances)
    if not is_finite.any():
        return 0.0
    unbiased_squares = (estimates**2 - sampling_variances)[is_finite]
    weights = 1 / (sampling_variances[is_finite] + 0.1)
    return max(float(np.average(unbiased_squares, weights=weights)), 0)


def _compute_common_directions(view: ViewPreprocessing) -> QuantisedRows:
    """Return three offsets: constant in z-scores, constant in the view's units, and relative.

    The last is proportional to each feature's mean. Each has a root mean square of 1.
    """
    inverse_scale = view.inverse_scale.double().numpy()
    mean_scores = inverse_scale * view.mean.double().numpy()
    directions = np.array([inverse_scale > 0, inverse_scale, mean_scores])
    # Unclipped, a nearly constant feature would leave the others no precision in int8.
    limits = np.percentile(abs(directions), 99, axis=1, keepdims=True)
    directions = directions.clip(-limits, limits)
    return quantise_int8(directions / (np.sqrt(np.mean(directions**2, 1, keepdims=True)) + 1e-30))


def _round_values(values: Array) -> list[float]:
    return [value or 0.0 for value in round_significant(values, 3)]
