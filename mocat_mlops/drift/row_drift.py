"""Detection of outlier rows, and of whole files that do not match the training cohort.

Each view of a row has three statistics: distance, spread and slope. All are about 1 for a typical
patient. `DriftStatistics` computes them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.value_scale import MAX_DISCRETE_VALUES
from mocat_mlops.drift.dispersion import find_dispersion_factor
from mocat_mlops.drift.mean_shift import FeatureMeans, ShiftReference
from mocat_mlops.drift.scale_shift import (
    MIN_PROPORTION_FACTOR,
    MIN_SCALE_FACTOR,
    PROPORTION_TRANSFORMS,
    ScaleReference,
)
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.stored_format import decode_record

# Spread and slope are tested only in rows with at least this many observed values.
MIN_PROFILE_FEATURES = 20
# With fewer observed values, one extreme measurement could be mistaken for a wrong scale.
MIN_DISTANCE_FEATURES = 5
# Thresholds lie this many times as far from the median as the 1st and 99th percentiles do.
THRESHOLD_MARGIN = 2.0
MIN_DISTANCE_THRESHOLD = 1.5
# Training rows this many times as far from the median as the 10th or 90th percentile are treated
# as failed assays, and do not widen the thresholds.
OUTLIER_THRESHOLD = 8.0
# A discrete view is sparse if its most frequent value exceeds this fraction of its cells.
SPARSE_FRACTION = 0.9
# A file of at least this many rows is rejected if this fraction of them are outliers.
MIN_REJECTION_ROWS = 5
REJECTION_FRACTION = 0.9

Array = NDArray[np.floating]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class DriftThresholds:
    """The thresholds on one view's row statistics, and summaries of its training values."""

    distance: float
    spread: Bounds | None = None
    slope: Bounds | None = None
    typical_range: Bounds | None = None  # from `compute_typical_range`
    is_discrete: bool = False
    scale: Mapping[str, Any] | None = None  # an encoded `ScaleReference`
    dispersion: Sequence[Sequence[float]] = ()  # from `fit_dispersion`
    # An encoded `ValueRange` for each numeric variable of a clinical view. None for other views.
    ranges: Mapping[str, Sequence[float]] | None = None

    def extend_to_cover(self, other: DriftThresholds) -> DriftThresholds:
        """Return thresholds that also accept the row statistics that `other` accepts."""
        return replace(
            self,
            distance=max(self.distance, other.distance),
            spread=_extend_bounds(self.spread, other.spread),
            slope=_extend_bounds(self.slope, other.slope),
        )

    def mark_outliers(
        self, statistics: Array, observed_counts: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """Mark the rows of `statistics`, of shape [rows, 3], that exceed a threshold."""
        distance = statistics[:, 0]
        has_abnormal_profile = np.zeros(len(statistics), bool)
        if self.spread and self.slope:
            _, spread, slope = statistics.T
            for statistic, (low, high) in ((spread, self.spread), (slope, self.slope)):
                has_abnormal_profile |= (statistic < low) | (statistic > high)
        is_distant = ~(distance <= self.distance)
        return is_distant | (has_abnormal_profile & (observed_counts >= MIN_PROFILE_FEATURES))

    def mark_extreme_outliers(
        self, statistics: Array, observed_counts: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """Mark the rows so far beyond the thresholds that they suggest another assay or scale."""
        distance = statistics[:, 0]
        has_abnormal_profile = np.zeros(len(statistics), bool)
        if self.spread and self.slope:
            _, spread, slope = statistics.T
            has_abnormal_profile = (spread < 0.6 * self.spread[0]) | (spread > 2 * self.spread[1])
            has_abnormal_profile |= (slope < 0.5 * self.slope[0]) & (self.slope[0] > 0.3)
        is_distant = ~(distance <= 3 * self.distance) & (observed_counts >= MIN_DISTANCE_FEATURES)
        return is_distant | (has_abnormal_profile & (observed_counts >= MIN_PROFILE_FEATURES))


def _extend_bounds(bounds: Bounds | None, other: Bounds | None) -> Bounds | None:
    if bounds and other:
        return min(*bounds, *other), max(*bounds, *other)
    return bounds


def fit_thresholds(
    statistics: Array, in_sample_statistics: Array, raw_values: Array
) -> DriftThresholds:
    """Fit one view's thresholds to the out-of-fold `statistics` of its training rows.

    Both arrays of statistics have shape [rows, 3]. `raw_values` has shape [rows, features].
    """
    first_rows = raw_values[:200]
    _, value_counts = np.unique(first_rows[~np.isnan(first_rows)], return_counts=True)
    typical_range = compute_typical_range(raw_values)
    is_discrete = len(value_counts) <= MAX_DISCRETE_VALUES
    is_sparse = is_discrete and value_counts.max(initial=0) > SPARSE_FRACTION * value_counts.sum()
    # A fold drops a gene that is mutated only in its held-out patient, and a mutated patient who
    # is far from all the others is not a failed assay.
    if is_sparse:
        statistics = np.concatenate([statistics, in_sample_statistics])
    statistics = statistics[np.isfinite(statistics).all(1)]
    if not len(statistics):
        return DriftThresholds(3 * MIN_DISTANCE_THRESHOLD, typical_range=typical_range)
    low, median, high = np.percentile(statistics, [10, 50, 90], axis=0)
    max_deviation = np.maximum(OUTLIER_THRESHOLD * np.maximum(high - median, median - low), 0.4)
    is_valid = is_sparse | (abs(statistics - median) <= max_deviation)
    statistics = np.where(is_valid, statistics, median)
    # The extreme percentiles of a small sample underestimate those of the population.
    margin = THRESHOLD_MARGIN * (1 + 10 / len(statistics))
    low, median, high = np.percentile(statistics.astype(float), [1, 50, 99], axis=0)
    lower_bounds = (median - np.maximum(margin * (median - low), 0.1)).tolist()
    upper_bounds = (median + np.maximum(margin * (high - median), 0.1)).tolist()
    distance = max(upper_bounds[0], MIN_DISTANCE_THRESHOLD)
    if raw_values.shape[1] < MIN_PROFILE_FEATURES:
        return DriftThresholds(distance, typical_range=typical_range, is_discrete=is_discrete)
    spread = (lower_bounds[1], upper_bounds[1])
    slope = (lower_bounds[2], upper_bounds[2])
    return DriftThresholds(distance, spread, slope, typical_range, is_discrete)


def compute_typical_range(raw_values: Array) -> Bounds | None:
    """Return the 1st and 99th percentiles, or the minimum and maximum of discrete values."""
    values = raw_values[:: len(raw_values) // 200 + 1]
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    if len(np.unique(values)) <= MAX_DISCRETE_VALUES:
        return float(values.min()), float(values.max())
    # Rounding to three significant digits avoids disclosing one patient's value.
    low, high = (float(f"{value:.3g}") for value in np.percentile(values, [1, 99]))
    return low, high


def is_similar_range(first: Bounds, second: Bounds) -> bool:
    """Return whether two ranges overlap by at least a quarter of their combined extent."""
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return overlap >= 0.25 * (max(first[1], second[1]) - min(first[0], second[0]))


class DriftMonitor:
    """Accumulates one view's drift statistics over the batches of a file."""

    def __init__(
        self,
        view: str,
        thresholds: DriftThresholds,
        reference: ShiftReference | None = None,
        transform: str = "none",
    ) -> None:
        self.view = view
        self.thresholds = thresholds
        self.reference = reference
        self.row_count = 0  # only those that have the view
        self.outlier_count = 0
        self.extreme_outlier_count = 0
        self.absent_row_count = 0
        self.cell_count = 0
        self.missing_cell_count = 0
        self._score_sums = np.zeros(reference.width if reference else 0)
        self._observed_counts = np.zeros(len(self._score_sums), int)
        self._distances: list[Array] = []
        self._outlier_examples: Array | None = None
        self._scale_reference = thresholds.scale and decode_record(ScaleReference, thresholds.scale)
        self._levels: list[Array] = []
        is_proportion = transform in PROPORTION_TRANSFORMS
        self._min_scale_factor = MIN_PROPORTION_FACTOR if is_proportion else MIN_SCALE_FACTOR

    def add_rows(
        self,
        statistics: Array,
        observed_counts: NDArray[np.integer],
        has_view: NDArray[np.bool_],
        raw_values: Array,
    ) -> NDArray[np.bool_]:
        """Accumulate a batch of rows, and return the mask of its outliers."""
        is_outlier = self.thresholds.mark_outliers(statistics, observed_counts) & has_view
        is_extreme_outlier = (
            self.thresholds.mark_extreme_outliers(statistics, observed_counts) & has_view
        )
        row_count = int(has_view.sum())
        cell_count = row_count * raw_values.shape[1]
        self.row_count += row_count
        self.absent_row_count += int((~has_view).sum())
        self.cell_count += cell_count
        self.missing_cell_count += cell_count - int(observed_counts[has_view].sum())
        self.outlier_count += int(is_outlier.sum())
        self.extreme_outlier_count += int(is_extreme_outlier.sum())
        self._distances.append(statistics[has_view, 0])
        if self._scale_reference:
            self._levels.append(self._scale_reference.compute_levels(raw_values)[has_view])
        if self._outlier_examples is None and is_outlier.any():
            self._outlier_examples = raw_values[is_outlier][:200]
        return is_outlier

    def add_score_sums(
        self, score_sums: Array, missing_mask: NDArray[np.bool_], has_view: NDArray[np.bool_]
    ) -> None:
        """Accumulate a batch's sums of observed z-scores. `score_sums` has all views' columns."""
        if not self.reference:
            return
        self._observed_counts += has_view.sum()
        if missing_mask.any():
            self._observed_counts -= missing_mask[has_view].sum(0)
        self._score_sums += score_sums[self.reference.column_slice]

    def estimate_shift(self) -> Array | None:
        """Return each feature's offset in z-scores, or None if the case mix explains the means."""
        if not self.reference or self.row_count < MIN_SHIFT_ROWS:
            return None
        # Rows with equal distances are duplicates, which reduce the effective sample size.
        duplicate_counts = Counter(np.concatenate(self._distances).round(6).tolist()).values()
        patients_per_row = (
            self.reference.patients_per_row
            * self.row_count
            / sum(count**2 for count in duplicate_counts)
        )
        means = FeatureMeans.from_sums(self._score_sums, self._observed_counts, patients_per_row)
        if not self.reference.is_shifted(means):
            return None
        offsets, _ = self.reference.estimate_offsets(means)
        return offsets * self._observed_counts / self.row_count

    def find_dispersion_factor(self) -> float | None:
        """Return the rows' variation relative to the training cohort's, if it is abnormal."""
        if not (self.reference and self.row_count):
            return None
        distances = np.concatenate(self._distances)
        return find_dispersion_factor(
            distances, self.thresholds.dispersion, self.reference.patients_per_row
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return the view's drift metrics, by name."""
        metrics = {
            "rows": float(self.row_count),
            "far_rows": float(self.outlier_count),
            "absent_rows": float(self.absent_row_count),
        }
        if self.row_count:
            metrics["imputed_share"] = self.missing_cell_count / self.cell_count
            # np.median is avoided because its imports take longer than scoring a small file.
            distances = np.sort(np.concatenate(self._distances))
            metrics["median_distance"] = float(distances[len(distances) // 2])
        return metrics

    def describe_scale_mismatch(self) -> str | None:
        """Return a message if the view's values are a multiple of the training cohort's."""
        if not self._scale_reference:
            return None
        factor = self._scale_reference.find_scale_factor(
            np.concatenate(self._levels), self._min_scale_factor
        )
        if not factor:
            return None
        return (
            f"View '{self.view}' is on another scale: over these {self.row_count:,} rows, its"
            f" values are about {factor:.2g} times the training cohort's. Is it in another unit, or"
            " another base of logarithm (log10 is 0.43 times ln, and log2 is 1.44 times)?"
        )

    def find_rejection_reason(
        self, thresholds_by_view: Mapping[str, DriftThresholds]
    ) -> str | None:
        """Return the reason to reject the file because of this view, or None."""
        return self._describe_outliers(thresholds_by_view) or self.describe_scale_mismatch()

    def _describe_outliers(self, thresholds_by_view: Mapping[str, DriftThresholds]) -> str | None:
        """Return a message if nearly all rows are outliers, or over half are extreme outliers."""
        are_nearly_all_outliers = (
            self.row_count >= MIN_REJECTION_ROWS
            and self.outlier_count >= REJECTION_FRACTION * self.row_count
        )
        is_majority_extreme = 2 * self.extreme_outlier_count > self.row_count
        if not (are_nearly_all_outliers or is_majority_extreme) or self._outlier_examples is None:
            return None
        counts = f"{self.outlier_count:,} of {self.row_count:,} rows"
        message = f"View '{self.view}' is unlike the training data in {counts}."
        actual_range = compute_typical_range(self._outlier_examples)
        expected_range = self.thresholds.typical_range
        causes = (
            "on another scale (counts for logs, betas for M-values), or swapped with another view"
        )
        if actual_range and expected_range:
            actual_low, actual_high = actual_range
            expected_low, expected_high = expected_range
            # A tumour with no mutation, or with very many, is an outlier on the correct scale.
            is_in_range = expected_low <= actual_low and actual_high <= expected_high
            if self.thresholds.is_discrete and is_in_range and self.row_count < MIN_REJECTION_ROWS:
                return None
            message += (
                f" Its values run from about {actual_low:g} to {actual_high:g}, and the model"
                f" expects about {expected_low:g} to {expected_high:g}."
            )
            similar_views = [
                view
                for view, thresholds in thresholds_by_view.items()
                if thresholds.typical_range
                and is_similar_range(actual_range, thresholds.typical_range)
            ]
            if self.view in similar_views:
                causes = "swapped with another view, out of order, or from another platform"
            elif similar_views:
                causes += f", such as '{similar_views[0]}'"
        return f"{message} Is it {causes}?"
