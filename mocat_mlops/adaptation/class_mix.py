"""Which mixes of patients a site's unlabelled values are compatible with.

A mix is a vector with each stratum's fraction of the patients. The strata are the classes, the
thirds of a number, or event and censored. A different mix moves a view's mean along the axes
between the strata, and so can a lab's offsets. The two are separable only by the offsets' size on
all other directions, and by the distribution along those axes, whose variance and shape offsets
preserve.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mocat_mlops.adaptation.alignment import Alignment
from mocat_mlops.drift.mean_shift import CASE_MIX_PRIOR_SCALE, ShiftReference
from mocat_mlops.export.drift_reference import WITHIN_CLASS_MARGIN, StandardisedView
from mocat_mlops.outcomes.base import Array

MAX_DEVIANCE = 6.63  # above that of the best mix: the 99% quantile of chi-squared(1)
# The error of the log of the variance along an axis, as predicted for an arbitrary mix.
LOG_VARIANCE_DEVIATION = 0.25
# The quasi-likelihood dispersion of the two-class mixture, whose classes are not exactly normal.
MIXTURE_DISPERSION = 2
MAX_FRACTION_RANGE = (
    0.5  # of each stratum's plausible fractions, for the mix to count as identified
)
STEPS_PER_STRATUM = 20
RANDOM_MIX_COUNT = 500
# A site of extreme numbers or risks lies beyond a stratum's centre, by up to this factor.
MAX_EXTRAPOLATION = 3


class MixEstimate(NamedTuple):
    extremes: Array  # [mixes, strata]: the plausible mixes with each stratum's extreme fractions
    mean: Array  # of all mixes, weighted by their likelihood
    means_allow_training_mix: bool
    is_training_mix_plausible: bool  # by all the evidence together

    def list_candidate_mixes(self) -> list[Array]:
        """Return the mixes to try aligning to, the likeliest first."""
        if np.ptp(self.extremes, axis=0).max() <= MAX_FRACTION_RANGE:
            # A partial alignment can be harmless where that to `mean` is not.
            return [self.mean, *(self.mean + self.extremes) / 2]
        # The variances alone cannot select a mix: they are the same for its mirror image.
        if self.means_allow_training_mix and not self.is_training_mix_plausible:
            return []
        return [self.mean]


@dataclass(frozen=True)
class MixModel:
    """The mean and the variance along the between-strata axes of a view, as functions of a mix."""

    reference: ShiftReference

    @cached_property
    def training_mix(self) -> Array:
        return np.array(self.reference.stratum_fractions) / sum(self.reference.stratum_fractions)

    @cached_property
    def axes(self) -> Array:
        return self.reference.basis[: len(self.training_mix) - 1]

    @cached_property
    def _training_centres(self) -> Array:
        centres = np.array(self.reference.centres).reshape(len(self.training_mix), -1)
        return centres[:, : len(self.axes)]

    @cached_property
    def centres(self) -> Array:
        """[strata, axes] for new patients: shrunk, as sampling error inflates those of training."""
        mix = self.training_mix
        reference = self.reference
        error_variance = reference.width * (mix * (1 - mix)) @ np.array(reference.mean_variances)
        between_variances = mix @ self._training_centres**2 + 1e-12
        shrinkage = 1 - error_variance / max(len(self.axes), 1) / between_variances
        return np.asarray(self._training_centres * shrinkage.clip(0))

    @cached_property
    def within_variances(self) -> Array:
        total_variances = np.array(self.reference.deviations[: len(self.axes)]) ** 2
        between_variances = self.training_mix @ self._training_centres**2
        return np.asarray(np.maximum(total_variances - between_variances, total_variances / 100))

    def compute_coordinates(self, mixes: Array) -> Array:
        """Return the mean on `axes` of patients in each of `mixes`."""
        lower, upper = np.array(self.reference.bounds)[:, : len(self.axes)]
        return np.asarray(((mixes - self.training_mix) @ self.centres).clip(lower, upper))

    def align_to_mix(
        self, alignment: Alignment, aligned_rows: StandardisedView, mix: Array
    ) -> Alignment:
        """Return `alignment` with offsets that put the mean of `aligned_rows` where `mix` does."""
        means = aligned_rows.compute_means()
        is_used = alignment.is_measured & (means.counts > 0)
        axes = self.axes * is_used
        difference = means.values - self.reference.origin - self.compute_coordinates(mix) @ axes
        correction = np.linalg.lstsq(axes.T, difference, rcond=1e-3)[0] @ axes
        return alignment._replace(
            offsets=alignment.offsets + correction, mix_offsets=alignment.mix_offsets - correction
        )

    def compute_mean_deviances(
        self, aligned_rows: StandardisedView, offsets: Array, mixes: Array
    ) -> Array:
        """Return -2 log-likelihood of the feature means before `offsets` were subtracted."""
        means = aligned_rows.compute_means()
        axis_count = len(self.axes)
        judged = means.is_testable
        difference = (means.values + offsets - self.reference.origin)[judged]
        basis = self.reference.basis[:, judged]
        terms = np.vstack([basis, self.reference.common_shifts[:, judged]])
        weights = np.linalg.lstsq(terms.T, difference, rcond=1e-3)[0]
        residual_freedom = judged.sum() - len(terms)
        if residual_freedom < 1:
            return np.zeros(len(mixes))
        offset_variance = np.sum((difference - weights @ terms) ** 2) / residual_freedom
        deviations = np.array(self.reference.deviations[:axis_count])
        # Batch effects are correlated across features, so they are larger on high-variance axes.
        inflation = np.maximum(
            np.diag(np.linalg.pinv(terms @ terms.T, rcond=1e-6))[:axis_count],
            (CASE_MIX_PRIOR_SCALE * deviations) ** 2,
        )
        sampling_factor = 1 / float(means.counts.max()) + WITHIN_CLASS_MARGIN**2
        variances = offset_variance * inflation + self.within_variances * sampling_factor
        errors = weights[:axis_count] - self.compute_coordinates(mixes)
        return np.asarray((errors**2 / (variances + 1e-12)).sum(1))

    def compute_variance_deviances(self, aligned_rows: StandardisedView, mixes: Array) -> Array:
        """Return -2 log-likelihood of the variance along `axes`, with a conservative error."""
        observed_variances = self._project_rows(aligned_rows).var(0, ddof=1) + 1e-12
        _, _, expected_variances = self._compute_mixture_moments(mixes)
        errors = np.log(observed_variances / expected_variances)
        error_variance = 2 / len(set(aligned_rows.groups)) + LOG_VARIANCE_DEVIATION**2
        return np.asarray((errors**2).sum(1) / error_variance)

    def compute_shape_deviances(self, aligned_rows: StandardisedView, mixes: Array) -> Array:
        """Return -2 log-likelihood of the rows as a normal mixture of two classes on their axis.

        Both are standardised, so neither an offset nor a scale affects the result. If the classes
        overlap widely, every mixture is nearly normal, and the deviances are nearly equal.
        """
        coordinates = self._project_rows(aligned_rows)[:, 0]
        z_scores = (coordinates - coordinates.mean()) / (coordinates.std() + 1e-12)
        fractions, centres, variances = self._compute_mixture_moments(mixes)
        within_variance = self.within_variances[0] + 1e-12
        # [mixes, strata, rows]
        residuals = z_scores * np.sqrt(variances)[:, None] - centres
        log_densities = special.logsumexp(
            -(residuals**2) / (2 * within_variance), axis=1, b=fractions[:, :, None]
        )
        row_deviances = -2 * log_densities - np.log(variances / within_variance)
        patient_count = len(set(aligned_rows.groups))
        return np.asarray(row_deviances.mean(1) * patient_count / MIXTURE_DISPERSION)

    def _compute_mixture_moments(self, mixes: Array) -> tuple[Array, Array, Array]:
        """Return the fractions, the strata's centres relative to the mean, and the total variances.

        Their shapes are [mixes, strata], [mixes, strata, axes] and [mixes, axes].
        """
        fractions = mixes.clip(0) / mixes.clip(0).sum(1, keepdims=True)
        centres = self.centres - (fractions @ self.centres)[:, None]
        between_variances = np.einsum("ms,msa->ma", fractions, centres**2)
        return fractions, centres, self.within_variances + between_variances + 1e-12

    def _project_rows(self, rows: StandardisedView) -> Array:
        """Return the centred coordinates of `rows` on `axes`."""
        means = rows.compute_means()
        projection = np.linalg.pinv(self.axes * means.is_testable, rcond=1e-3)
        return np.asarray(rows.subtract_mean(means.values) @ projection)


class AlignedView(NamedTuple):
    model: MixModel
    rows: StandardisedView  # after alignment
    offsets: Array  # that alignment subtracted; 0 for a view that is not aligned


def estimate_mix(views: Sequence[AlignedView], extrapolate: bool, is_binary: bool) -> MixEstimate:
    """Combine the evidence of `views`, which must have the same strata.

    With `extrapolate`, mixes beyond each stratum's centre count too, with negative fractions.
    `is_binary` means that the outcome has two classes, whose mixture's shape is evidence too.
    """
    mixes = _list_mixes(views[0].model.training_mix, MAX_EXTRAPOLATION if extrapolate else 1)
    view_mean_deviances = np.array(
        [view.model.compute_mean_deviances(view.rows, view.offsets, mixes) for view in views]
    )
    mean_deviances = view_mean_deviances.sum(0)
    # The views share their patients, so their distributions are one piece of evidence.
    distribution_deviances = np.mean(
        [view.model.compute_variance_deviances(view.rows, mixes) for view in views], 0
    )
    has_two_classes = is_binary and mixes.shape[1] == 2
    if has_two_classes:
        distribution_deviances += np.mean(
            [view.model.compute_shape_deviances(view.rows, mixes) for view in views], 0
        )
    deviances = mean_deviances + distribution_deviances
    is_plausible = _mark_plausible(deviances)
    if has_two_classes:
        # Either class alone has the same distribution, so an unusual offset could invert every
        # prediction. The means of a shifted view therefore never exclude the best other fit.
        is_unshifted = np.array([not view.offsets.any() for view in views])
        offset_free_deviances = distribution_deviances + view_mean_deviances[is_unshifted].sum(0)
        is_plausible |= np.isclose(offset_free_deviances, offset_free_deviances.min())
    likelihoods = np.exp((deviances.min() - deviances) / 2)
    return MixEstimate(
        extremes=_select_extremes(mixes[is_plausible]),
        mean=likelihoods @ mixes / likelihoods.sum(),
        means_allow_training_mix=bool(_mark_plausible(mean_deviances)[0]),
        is_training_mix_plausible=bool(is_plausible[0]),
    )


def _select_extremes(mixes: Array) -> Array:
    """Return the rows of `mixes` that have a stratum's minimum or maximum fraction."""
    return mixes[np.unique([mixes.argmin(0), mixes.argmax(0)])]


def _mark_plausible(deviances: Array) -> NDArray[np.bool_]:
    return np.asarray(deviances <= deviances.min() + MAX_DEVIANCE)


def _list_mixes(training_mix: Array, max_fraction: float) -> Array:
    """Return `training_mix`, steps from it towards each stratum, and random mixes."""
    stratum_count = len(training_mix)
    step_count = math.ceil(STEPS_PER_STRATUM * max_fraction)
    fractions = np.linspace(0, max_fraction, step_count + 1)[1:, None, None]
    directed_mixes = training_mix + fractions * (np.eye(stratum_count) - training_mix)
    mixes = [training_mix[None], directed_mixes.reshape(-1, stratum_count)]
    if stratum_count > 2:
        mixes.append(np.random.RandomState(0).dirichlet(np.ones(stratum_count), RANDOM_MIX_COUNT))
    return np.vstack(mixes)
