"""The correction `align`, which maps each site's values onto the scale of a reference site.

The result is in the reference site's raw units. A model is therefore fitted and exported as if that
site had measured every patient, and its preprocessing has no step that depends on a site.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.data.core.platforms import classify_scale, count_patients_by_site
from mocat_mlops.data.core.value_scale import Matrix, infer_transform, mark_outside_domain
from mocat_mlops.errors import MocatError
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.outcomes.base import Groups
from mocat_mlops.preprocessing.modules import MAX_Z_SCORE, ViewConfig, choose_log_offset
from mocat_mlops.preprocessing.transforms import (
    RELATIVE_TRANSFORMS,
    Transform,
    find_abundant_features,
)


def fit_site_transform(raw: Tensor, name: str) -> Transform:
    """Return the transform `name`, with the log offset and depth features of one site's rows."""
    offset = choose_log_offset(raw, (), name)
    is_abundant = torch.zeros(raw.shape[1], dtype=torch.bool)
    if name in RELATIVE_TRANSFORMS:
        is_abundant = find_abundant_features(raw, ~raw.isnan().all(0), offset)
    return Transform(name, raw, offset, is_abundant.nonzero()[:, 0])


class SiteScale(NamedTuple):
    """One site's transform, and each feature's mean and standard deviation after it."""

    transform: Transform
    mean: Tensor  # NaN for a feature that is observed in too few samples
    deviation: Tensor  # 0 for such a feature, and for a constant one

    @classmethod
    def fit(cls, values: Matrix, transform_name: str) -> SiteScale:
        raw = torch.from_numpy(values[~np.isnan(values).all(1)])
        is_measured = (~raw.isnan()).sum(0) >= MIN_PATIENTS_PER_LEVEL
        transform = fit_site_transform(raw, transform_name)
        transformed = transform(raw, transform.estimate_depth(raw))
        mean = transformed.nanmean(0)
        deviation = (transformed - mean).square().nanmean(0).sqrt()
        # Tested on the raw values, because depth normalisation makes a constant count vary.
        is_varying = raw.nan_to_num(-torch.inf).amax(0) > raw.nan_to_num(torch.inf).amin(0)
        return cls(
            transform,
            mean.where(is_measured, torch.nan),
            deviation.where(is_measured & is_varying, 0),
        )

    def convert_values(self, values: Matrix, target: SiteScale) -> Matrix:
        """Return this site's raw `values` in the raw units of `target`, with equal z-scores."""
        raw = torch.from_numpy(values)
        depth = self.transform.estimate_depth(raw)
        inverse_scale = torch.where(self.deviation > 0, 1 / self.deviation, 0)
        scores = (self.transform(raw, depth) - self.mean) * inverse_scale
        transformed = target.mean + target.deviation * scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return target.transform.invert_values(transformed, depth).numpy()

    def fill_undefined_moments(self) -> SiteScale:
        """Return the scale with the median feature's moments where a feature has none."""
        deviation = self.deviation.where(self.deviation > 0, torch.nan)
        return self._replace(
            mean=self.mean.nan_to_num(float(self.mean.nanmedian())),
            deviation=deviation.nan_to_num(float(deviation.nanmedian().nan_to_num(1))),
        )


def list_alignable_sites(values: Matrix, sites: Groups, groups: Groups) -> list[str]:
    """Return the sites with enough patients in the view `values` to be aligned, largest first."""
    counts = count_patients_by_site(values, sites, groups)
    return [site for site, patient_count in counts.items() if patient_count >= MIN_SHIFT_ROWS]


def check_alignable(config: ViewConfig, values: Matrix, sites: Groups, groups: Groups) -> None:
    """Raise MocatError if the view `config`, which has `values`, cannot be aligned."""
    if config.categorical:
        raise MocatError(
            f"View '{config.name}' has categories, which `correction: align` cannot standardise."
            " Set it only for the assays."
        )
    if len(list_alignable_sites(values, sites, groups)) < 2:
        raise MocatError(
            f"View '{config.name}' has `correction: align`, which needs two or more training sites"
            f" with {MIN_SHIFT_ROWS} patients each. Name their column as `site`, under `labels`."
        )


class SiteAlignment:
    """One view's scale at each training site. The largest site is the reference.

    `transform` is the view's setting, which applies to each site on the reference's scale.
    `declared_transforms` has those of pooled cohorts whose manifests differ, by site.
    """

    def __init__(
        self,
        values: Matrix,
        sites: Groups,
        groups: Groups,
        transform: str,
        declared_transforms: Mapping[str, str],
    ) -> None:
        self.reference_site, *other_sites = list_alignable_sites(values, sites, groups)
        reference_values = values[sites == self.reference_site]
        if transform == "auto":
            transform = declared_transforms.get(self.reference_site) or infer_transform(
                reference_values
            )
        self.transform = transform
        self._declared_transforms = declared_transforms
        self._reference_scale_name = classify_scale(reference_values)
        self._target = SiteScale.fit(reference_values, transform).fill_undefined_moments()
        self._scales = {site: self._fit_site(site, values[sites == site]) for site in other_sites}

    def _fit_site(self, site: str, values: Matrix) -> SiteScale:
        is_same_scale = (
            classify_scale(values) == self._reference_scale_name
            and mark_outside_domain(values, self.transform) is None
        )
        transform = self._declared_transforms.get(site) or (
            self.transform if is_same_scale else infer_transform(values)
        )
        return SiteScale.fit(values, transform)

    def align_values(self, values: Matrix, sites: Groups) -> Matrix:
        """Return a copy of `values` on the reference site's scale.

        A site that training never saw is standardised by its rows in `values`, as by `mocat adapt`.
        A site with too few patients for that is left as it is.
        """
        aligned = values.copy()
        new_sites = list_alignable_sites(values, sites, np.arange(len(sites)).astype(str))
        for site in {*self._scales, *new_sites} - {self.reference_site}:
            if (row_mask := sites == site).any():
                scale = self._scales.get(site) or self._fit_site(site, values[row_mask])
                aligned[row_mask] = scale.convert_values(values[row_mask], self._target)
        return aligned
