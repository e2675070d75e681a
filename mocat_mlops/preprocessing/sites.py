"""Differences in a view between the training sites, adjusted for the patients' outcomes."""

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from mocat_mlops.outcomes.base import Outcome

# The correction `drop` removes the features that differ by site at this p-value.
DROP_P_VALUE = 0.001
MAX_DROPPED_FRACTION = 0.5  # of a view's features


def compute_orthonormal_basis(columns: Tensor) -> Tensor:
    """Return orthonormal columns with the same span as `columns`."""
    vectors, singular_values, _ = torch.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > 1e-6]


class SiteEffects:
    """An analysis of variance by site, with the outcome as a covariate.

    A site that only has more cases therefore has no effect. If each site has a single class, only
    the differences between the sites of the same class count.
    """

    def __init__(self, sites: Tensor, y: Tensor, outcome: Outcome) -> None:
        covariates = [np.ones((len(y), 1))]
        for component in outcome.components:
            row_mask, observed_y = component.select_labelled_rows(y.numpy())
            if row_mask.any():
                residuals = component.outcome.objective.compute_null_residuals(observed_y)
                residuals = residuals.reshape(len(observed_y), -1)
                covariate = np.zeros((len(y), residuals.shape[1]))
                covariate[row_mask] = residuals - residuals.mean(0)
                covariates.append(covariate)
        self._outcome_basis = compute_orthonormal_basis(torch.from_numpy(np.hstack(covariates)))
        self._site_basis = compute_orthonormal_basis(
            self._adjust_for_outcome(functional.one_hot(sites).double())
        )

    def _adjust_for_outcome(self, values: Tensor) -> Tensor:
        return values - self._outcome_basis @ (self._outcome_basis.T @ values)

    def _split_variation(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the between-site contrasts and the within-site residuals of `values`."""
        values = self._adjust_for_outcome((values - values.nanmean(0)).nan_to_num().double())
        between = self._site_basis.T @ values
        return between, values - self._site_basis @ between

    def compute_f_statistics(self, values: Tensor) -> Tensor:
        """Return each column's F statistic, or 0 if it is not significant at `DROP_P_VALUE`."""
        row_count, contrast_count = self._site_basis.shape
        residual_df = row_count - contrast_count - self._outcome_basis.shape[1]
        if not contrast_count or residual_df < 1:
            return torch.zeros(values.shape[1]).double()
        between, within = (term.square().sum(0) for term in self._split_variation(values))
        f_statistics = between / contrast_count / (within / residual_df).clamp(min=1e-300)
        p_values = special.fdtrc(contrast_count, residual_df, f_statistics.numpy())
        return f_statistics.where(torch.from_numpy(p_values) < DROP_P_VALUE, 0)

    def compute_axes(self, scores: Tensor) -> Tensor:
        """Return the directions [features, count] in which sites differ more than random groups."""
        between, within = self._split_variation(scores)
        if not len(between):
            return between.T
        permutation = torch.randperm(len(within), generator=torch.Generator().manual_seed(0))
        null_singular_value = torch.linalg.svdvals(self._site_basis[permutation].T @ within)[0]
        _, singular_values, directions = torch.linalg.svd(between, full_matrices=False)
        return directions[singular_values > 1.2 * null_singular_value].T


def find_stable_features(f_statistics: Tensor) -> Tensor:
    """Return a mask of the features that `drop` keeps, given `SiteEffects.compute_f_statistics`."""
    max_dropped = int(MAX_DROPPED_FRACTION * len(f_statistics))
    largest = f_statistics.argsort(descending=True, stable=True)[:max_dropped]
    dropped_indices = largest[f_statistics[largest] > 0]
    return torch.ones(len(f_statistics), dtype=torch.bool).index_fill(0, dropped_indices, False)
