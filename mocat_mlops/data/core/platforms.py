"""Comparison of the scales on which sites measured a view. No label is used."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.value_scale import (
    MAX_LOG_SCALE_VALUE,
    Matrix,
    infer_transform,
    subsample_columns,
)

# In standard deviations of the median feature. A different mix of patients stays below this.
MIN_PLATFORM_OFFSET = 1.0
LOG_SCALE = "log"
LINEAR_SCALE = "linear"
SCALE_BY_TRANSFORM = {"none": LOG_SCALE, "log_ratio": "proportions", "m_value": "betas"}


class Platform(NamedTuple):
    """The scale of one site's values in one view, relative to a reference site."""

    scale: str
    offset: float  # of the median feature, in standard deviations; infinite for another scale

    @property
    def differs(self) -> bool:
        return self.offset > MIN_PLATFORM_OFFSET

    def describe_offset(self) -> str:
        if not 0 < self.offset < np.inf:
            return self.scale if self.offset else f"{self.scale}, the reference"
        return f"{self.scale}, {self.offset:.1f} SD from the reference"


def classify_scale(values: Matrix) -> str:
    """Return "log", "linear", "proportions" or "betas". Skewed logs are on the log scale."""
    transform = infer_transform(values)
    if transform == "log" and np.nanmax(values) <= MAX_LOG_SCALE_VALUE:
        return LOG_SCALE
    return SCALE_BY_TRANSFORM.get(transform, LINEAR_SCALE)


def count_patients_by_site(
    values: Matrix, sites: NDArray[np.str_], groups: NDArray[np.str_]
) -> dict[str, int]:
    """Return the number of groups with any of `values` at each named site, largest first."""
    has_view = ~np.isnan(values).all(1) & (sites != "")
    pairs = sorted(set(zip(sites[has_view].tolist(), groups[has_view].tolist(), strict=True)))
    return dict(Counter(site for site, _ in pairs).most_common())


def compare_platforms(values_by_site: Mapping[str, Matrix]) -> dict[str, Platform]:
    """Return each site's platform. The first site is the reference."""
    scales = {site: classify_scale(values) for site, values in values_by_site.items()}
    reference_site = next(iter(values_by_site))
    reference_scale = scales[reference_site]
    reference_moments = _compute_moments(values_by_site[reference_site], reference_scale)
    platforms = {}
    for site, scale in scales.items():
        offset = np.inf
        if scale == reference_scale:
            moments = _compute_moments(values_by_site[site], scale)
            offset = _compute_median_offset(moments, reference_moments)
        platforms[site] = Platform(scale, offset)
    return platforms


def _compute_moments(values: Matrix, scale: str) -> np.ma.MaskedArray:
    """Return the means and the variances of a subsample of the features, as two rows."""
    subsample = np.ma.masked_invalid(subsample_columns(values).astype(float))
    if scale == LINEAR_SCALE:
        subsample = np.ma.log(subsample + 1)
    return np.ma.stack([subsample.mean(0), subsample.var(0)])


def _compute_median_offset(moments: np.ma.MaskedArray, reference: np.ma.MaskedArray) -> float:
    deviations = np.ma.sqrt((moments[1] + reference[1]) / 2)
    offsets = np.ma.divide(abs(moments[0] - reference[0]), deviations).compressed()
    return float(np.median(offsets)) if len(offsets) else 0.0
