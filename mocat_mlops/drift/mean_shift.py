"""Detection and estimation of a shift in feature means, such as a batch effect of another lab.

A different case mix moves a view's mean along a few axes: those between the classes, and the
cohort's principal axes. A batch effect adds a separate offset to each feature. All values are in
the model's z-scores.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

STANDARD_ERRORS = 4.0
# A shift with a smaller root mean square is ignored, even if it is statistically significant.
MIN_SHIFT = 0.15
# The prior scale of a case-mix shift along an axis, in standard deviations of that axis.
CASE_MIX_PRIOR_SCALE = 0.5
# With offsets of this size, as between platforms, the mean is uninformative about the case mix.
PLATFORM_OFFSET_SCALE = 3.0
# The offsets follow Student's t, because a few features may shift far more than the rest.
OFFSET_DEGREES_OF_FREEDOM = 4
EM_STEPS = 8

Array = NDArray[np.floating]
QuantisedRows = Sequence[tuple[float, str]]


def quantise_int8(rows: Array) -> QuantisedRows:
    """Encode each row as a step size and base64 int8 codes, as JSON numbers are slow to parse."""
    steps = [float(f"{step:.4g}") for step in abs(rows).max(1, initial=1e-12) / 126]
    codes = (rows / np.array(steps)[:, None]).round().astype(np.int8)
    return [
        (step, base64.b64encode(row_codes).decode())
        for step, row_codes in zip(steps, codes, strict=True)
    ]


def _dequantise_int8(rows: QuantisedRows, width: int) -> Array:
    """Decode the output of `quantise_int8` to an array of shape [rows, width]."""
    decoded_rows = [step * np.frombuffer(base64.b64decode(text), np.int8) for step, text in rows]
    return np.array(decoded_rows).reshape(-1, width)


class FeatureMeans(NamedTuple):
    """The mean z-score of each feature of one view, and the patient count behind each mean."""

    values: Array
    counts: Array

    @classmethod
    def from_sums(
        cls, sums: Array, counts: NDArray[np.integer], patients_per_row: float = 1
    ) -> FeatureMeans:
        """Build the means from each feature's sum and count of observed rows.

        `patients_per_row` is below 1 if some rows belong to the same patient.
        """
        return cls(sums / counts.clip(1), counts * patients_per_row)

    @property
    def is_testable(self) -> NDArray[np.bool_]:
        """The mask of features that are observed in enough patients to be tested."""
        return np.asarray(self.counts >= max(float(self.counts.max()) / 4, 1))


@dataclass(frozen=True)
class ShiftReference:
    """Aggregate statistics of one training view, against which a file's means are tested.

    It contains no individual patient's values. A residual is the part of a row that is orthogonal
    to `axes`.
    """

    start: int  # the view's first column in a bundle's `scores` output
    width: int
    mean: QuantisedRows
    common_directions: QuantisedRows  # the directions of offsets shared by all features
    axes: QuantisedRows
    deviations: Sequence[float]  # the patients' standard deviation along each axis
    bounds: Sequence[Sequence[float]]  # the minimum and maximum coordinates of any case mix
    centres: Sequence[Sequence[float]]  # the coordinates of each stratum's mean
    stratum_fractions: Sequence[float]  # the fraction of patients in each stratum
    mean_variances: Sequence[float]  # the residual variance of each stratum's mean
    variances: Sequence[float]  # the residual variance of each stratum's patients
    degrees_of_freedom: float  # of the residuals
    row_mean_variance: float  # of a row's mean residual, relative to one feature's variance
    log_deviation_variance: float  # the mean square of log deviations, maximised over the strata
    explained_fraction: float = 0  # of the variance, by `axes`, in excess of random axes
    patients_per_row: float = 1

    @property
    def column_slice(self) -> slice:
        """The view's columns in a bundle's `scores` output."""
        return slice(self.start, self.start + self.width)

    @cached_property
    def origin(self) -> Array:
        """The decoded training mean, of shape [features]."""
        return np.asarray(_dequantise_int8(self.mean, self.width)[0])

    @cached_property
    def basis(self) -> Array:
        """The decoded orthonormal axes, of shape [axes, features]."""
        return _dequantise_int8(self.axes, self.width)

    @cached_property
    def common_shifts(self) -> Array:
        """The decoded directions of common offsets, of shape [directions, features]."""
        return _dequantise_int8(self.common_directions, self.width)

    def estimate_case_mix(self, coordinates: Array) -> Array:
        """Estimate each stratum's fraction of a sample whose mean has these `coordinates`."""
        centres = np.array(self.centres).reshape(len(self.stratum_fractions), -1)
        fraction_changes = np.linalg.lstsq(centres.T, coordinates, rcond=0.05)[0]
        fractions = (self.stratum_fractions + fraction_changes).clip(1e-3)
        return np.asarray(fractions / fractions.sum())

    def clip_coordinates(self, coordinates: Array, patient_count: float) -> Array:
        """Clip `coordinates` to the range attainable by the mean of `patient_count` patients."""
        margin = STANDARD_ERRORS * np.array(self.deviations) / math.sqrt(patient_count)
        return np.asarray(coordinates.clip(self.bounds[0] - margin, self.bounds[1] + margin))

    def is_shifted(self, means: FeatureMeans) -> bool:
        """Return whether `means` differ from the training mean by more than any case mix would."""
        feature_mask = means.is_testable
        if not feature_mask.any():
            return False
        differences = (means.values - self.origin)[feature_mask]
        axes = self.basis[:, feature_mask]
        patient_count = 1 / float(np.mean(1 / means.counts[feature_mask]))
        unit_shift = axes.any(0) | (not len(axes))
        targets = np.stack([differences, unit_shift], 1)
        coordinates, unit_coordinates = np.linalg.lstsq(axes.T, targets, rcond=1e-3)[0].T
        clipped_coordinates = self.clip_coordinates(coordinates, patient_count)
        stratum_variances = np.array(self.variances) / patient_count + self.mean_variances
        noise_variance = self.estimate_case_mix(clipped_coordinates) @ stratum_variances
        # The Wilson-Hilferty quantile of chi-squared divided by its degrees of freedom.
        cube_root_variance = 2 / (
            9 * max(self.degrees_of_freedom * min(2 * feature_mask.mean(), 1), 1)
        )
        cube_root = 1 - cube_root_variance + STANDARD_ERRORS * math.sqrt(cube_root_variance)
        critical_mean_square = noise_variance * cube_root**3
        mean_square = np.mean((differences - clipped_coordinates @ axes) ** 2)
        if mean_square > critical_mean_square + MIN_SHIFT**2:
            return True
        # A uniform shift of all features lies mostly on the axes, so its residual is tested too.
        mean_residual = np.mean(differences - coordinates @ axes)
        unit_residual = np.mean(unit_shift - unit_coordinates @ axes)
        standard_error = math.sqrt(
            noise_variance * max(self.row_mean_variance, 1 / feature_mask.sum())
        )
        critical_residual = STANDARD_ERRORS * standard_error
        return bool(abs(mean_residual) > max(critical_residual, MIN_SHIFT * unit_residual, 1e-3))

    def estimate_offsets(self, means: FeatureMeans) -> tuple[Array, Array]:
        """Return the batch offset of each feature, and the coordinates of the case mix.

        Both are posterior means of a random-effects model, so a small sample shrinks the offsets.
        """
        feature_mask = means.is_testable
        axis_count = len(self.deviations)
        differences = means.values - self.origin
        noise_variances = (
            np.dot(self.stratum_fractions, self.variances) / means.counts.clip(1) + 1e-3
        )
        rms_difference = math.sqrt(np.mean(np.minimum(differences[feature_mask] ** 2, 1e4)))
        prior_deviations = CASE_MIX_PRIOR_SCALE * np.array(self.deviations)
        design = np.vstack(
            [self.basis * prior_deviations[:, None], self.common_shifts * rms_difference]
        )
        weights, variances = _fit_random_effects(design, differences, noise_variances, feature_mask)
        offset_variance = float(np.median(variances[feature_mask] - noise_variances[feature_mask]))
        case_mix_weight = 1 / (1 + offset_variance * rms_difference**2 / PLATFORM_OFFSET_SCALE**4)
        coordinates = case_mix_weight * self.clip_coordinates(
            weights[:axis_count] * prior_deviations, float(means.counts.max())
        )
        common_offsets = weights[axis_count:] @ design[axis_count:]
        residuals = differences - coordinates @ self.basis - common_offsets
        total_variances = np.maximum(variances, residuals**2 * (1 - case_mix_weight))
        return common_offsets + residuals * (1 - noise_variances / total_variances), coordinates


def _fit_random_effects(
    design: Array, differences: Array, noise_variances: Array, feature_mask: NDArray[np.bool_]
) -> tuple[Array, Array]:
    """Regress `differences` on the rows of `design`, by expectation maximisation.

    Return the weight of each row of `design`, under a standard normal prior, and the residual
    variance of each feature. Only the features in `feature_mask` affect the weights.
    """
    variances = np.full(len(differences), np.mean(differences[feature_mask] ** 2)) + noise_variances
    for _ in range(EM_STEPS):
        weighted_design = design * feature_mask / variances
        covariance = np.linalg.inv(weighted_design @ design.T + np.eye(len(design)))
        weights = covariance @ (weighted_design @ differences)
        squares = (differences - weights @ design) ** 2 + ((covariance @ design) * design).sum(0)
        pooled_variance = np.average(squares, weights=feature_mask / variances)
        variances = np.maximum(
            (OFFSET_DEGREES_OF_FREEDOM * pooled_variance + squares)
            / (OFFSET_DEGREES_OF_FREEDOM + 1),
            noise_variances,
        )
    return weights, variances
