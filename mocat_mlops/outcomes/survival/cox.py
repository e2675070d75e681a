"""Cox's partial likelihood and baseline hazard, with Efron's method for ties, as in R.

The likelihood is stratified, and allows delayed entry: `targets.py` has the layout of `y`. A risk
is a log hazard ratio. Arrays of risks have shape [..., rows].
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.survival import targets
from mocat_mlops.outcomes.survival.targets import Indices

# Risks are clipped at this distance below their maximum, so that no risk set's sum is 0.
MAX_RISK_RANGE = 300
# With delayed entry that sum is a difference, and a smaller term would be lost in rounding.
MAX_DELAYED_RISK_RANGE = 27


class _SegmentedSums:
    """Cumulative sums that restart in each stratum, for elements that are sorted by stratum.

    Each stratum gets one extra element, the empty sum. Index i of stratum s thus becomes i + s.
    """

    def __init__(self, strata: Indices, stratum_count: int) -> None:
        bounds = [0, *np.bincount(strata, minlength=stratum_count).cumsum().tolist()]
        self._segments = list(enumerate(pairwise(bounds)))
        self._size = len(strata) + stratum_count

    def compute_prefix_sums(self, values: Array) -> Array:
        """Return the sum of the stratum's `values` before each index of the last axis."""
        sums = np.zeros((*values.shape[:-1], self._size))
        for stratum, (start, stop) in self._segments:
            output = sums[..., start + stratum + 1 : stop + stratum + 1]
            values[..., start:stop].cumsum(-1, out=output)
        return sums

    def compute_suffix_sums(self, values: Array) -> Array:
        """Return the sum of the stratum's `values` from each index of the last axis onwards."""
        sums = np.zeros((*values.shape[:-1], self._size))
        for stratum, (start, stop) in self._segments:
            output = sums[..., start + stratum : stop + stratum]
            values[..., start:stop][..., ::-1].cumsum(-1, out=output[..., ::-1])
        return sums


class RiskSets:
    """The rows at risk at each event. `event_rows` has the events' rows, by stratum and time."""

    def __init__(self, y: Targets) -> None:
        exit_keys, entry_keys, strata = targets.compute_time_keys(y)
        self._events = y[:, 1].astype(float)
        is_event = self._events > 0
        # At a tied time, events precede censored rows.
        self._exit_order = (2 * exit_keys - is_event).argsort(kind="stable")
        self.event_rows = self._exit_order[is_event[self._exit_order]]
        event_keys = exit_keys[self.event_rows]
        event_strata = strata[self.event_rows]
        stratum_count = int(strata.max(initial=0)) + 1
        self._row_sums = _SegmentedSums(strata, stratum_count)
        self._event_sums = _SegmentedSums(event_strata, stratum_count)

        # The range of events that share each event's time.
        tie_starts = event_keys.searchsorted(event_keys, "left")
        tie_sizes = event_keys.searchsorted(event_keys, "right") - tie_starts
        # For each event, the fraction of its tied events that has left the risk set.
        self._efron_fractions = (np.arange(len(event_keys)) - tie_starts) / tie_sizes
        self._has_ties = bool(self._efron_fractions.any())

        # These index the results of `_row_sums`, for each event.
        self._risk_set_starts = exit_keys[self._exit_order].searchsorted(event_keys) + event_strata
        self._survivor_starts = self._risk_set_starts + tie_sizes
        # These index the results of `_event_sums`, for each event and for each row.
        self._tie_starts = tie_starts + event_strata
        self._tie_ends = self._tie_starts + tie_sizes
        self._exit_indices = event_keys.searchsorted(exit_keys, "right") + strata

        self._is_delayed = targets.has_delayed_entry(y)
        if self._is_delayed:
            self._entry_order = entry_keys.argsort(kind="stable")
            sorted_entry_keys = entry_keys[self._entry_order]
            self._pending_starts = sorted_entry_keys.searchsorted(event_keys) + event_strata
            self._entry_indices = event_keys.searchsorted(entry_keys, "right") + strata

    def _shift_risk(self, risk: Array) -> Array:
        """Return `risk` minus its maximum, in float64."""
        risk = risk.astype(float, copy=False)
        risk_range = MAX_DELAYED_RISK_RANGE if self._is_delayed else MAX_RISK_RANGE
        return np.asarray(np.maximum(risk - risk.max(-1, keepdims=True), -risk_range))

    def _sum_over_risk_sets(self, values: Array) -> Array:
        """Return the sum of the rows' `values` over each event's risk set, [..., events]."""
        suffix_sums = self._row_sums.compute_suffix_sums(values.take(self._exit_order, -1))
        sums = suffix_sums.take(self._risk_set_starts, -1)
        if self._has_ties:
            sums -= (sums - suffix_sums.take(self._survivor_starts, -1)) * self._efron_fractions
        if self._is_delayed:
            suffix_sums = self._row_sums.compute_suffix_sums(values.take(self._entry_order, -1))
            sums -= suffix_sums.take(self._pending_starts, -1)
        return sums

    def _accumulate_over_follow_up(self, event_hazards: Array) -> Array:
        """Return each row's sum of `event_hazards` over the events at which it is at risk."""
        cumulative_hazards = self._event_sums.compute_prefix_sums(event_hazards)
        row_hazards = cumulative_hazards.take(self._exit_indices, -1)
        if self._is_delayed:
            row_hazards -= cumulative_hazards.take(self._entry_indices, -1)
        return row_hazards

    def _sum_over_ties(self, event_values: Array) -> Array:
        """Return, for each event, the sum of `event_values` over the events that share its time."""
        sums = self._event_sums.compute_prefix_sums(event_values)
        return sums.take(self._tie_ends, -1) - sums.take(self._tie_starts, -1)

    def _accumulate_with_ties(self, event_hazards: Array) -> Array:
        """As `_accumulate_over_follow_up`, but an event is only partly at risk during its tie."""
        row_hazards = self._accumulate_over_follow_up(event_hazards)
        if self._has_ties:
            corrections = self._sum_over_ties(self._efron_fractions * event_hazards)
            row_hazards[..., self.event_rows] -= corrections
        return row_hazards

    def _compute_event_losses_and_gradient(self, risk: Array) -> tuple[Array, Array]:
        risk = self._shift_risk(risk)
        hazard_ratios = np.exp(risk)
        risk_set_sums = self._sum_over_risk_sets(hazard_ratios)
        if self._is_delayed:
            risk_set_sums = np.maximum(risk_set_sums, np.exp(-MAX_DELAYED_RISK_RANGE))
        row_hazards = self._accumulate_with_ties(1 / risk_set_sums)
        event_losses = np.log(risk_set_sums) - risk.take(self.event_rows, -1)
        return event_losses, hazard_ratios * row_hazards - self._events

    def compute_losses_and_gradient(self, risk: Array) -> tuple[Array, Array]:
        """Return each row's negative log partial likelihood, and the gradient of their sum."""
        event_losses, gradient = self._compute_event_losses_and_gradient(risk)
        losses = np.zeros(gradient.shape)
        losses[..., self.event_rows] = event_losses
        return losses, gradient

    def compute_summed_loss(self, risk: Array) -> tuple[float, Array]:
        """Return the negative log partial likelihood and its gradient."""
        event_losses, gradient = self._compute_event_losses_and_gradient(risk)
        return float(event_losses.sum()), gradient

    @cached_property
    def _null_contributions(self) -> Array:
        return np.asarray(np.add(*self.compute_losses_and_gradient(np.zeros(len(self._events)))))

    def compute_row_contributions(self, risk: Array) -> Array:
        """Return each row's contribution to the loss, minus its contribution under equal risks.

        The gradient term accounts for the row's presence in other rows' risk sets.
        """
        losses, gradient = self.compute_losses_and_gradient(risk)
        return losses + gradient - self._null_contributions

    def compute_exposure(self) -> Array:
        """Return each row's expected event count if all rows of a stratum have the same hazard."""
        risk_set_sizes = self._sum_over_risk_sets(np.ones(len(self._events)))
        return self._accumulate_over_follow_up(1 / risk_set_sizes)

    def compute_event_hazards(self, risk: Array) -> Array:
        """Return the step of its stratum's cumulative hazard at each event, for a risk of 0."""
        risk_set_sums = self._sum_over_risk_sets(np.exp(self._shift_risk(risk)))
        return np.asarray(np.exp(-float(risk.max())) / risk_set_sums)

    def compute_event_moments(self, risk: Array, covariates: Array) -> tuple[Array, Array]:
        """Return the mean [events, p] and covariance [events, p, p] in each event's risk set.

        `covariates` is [rows, p], and each row is weighted by its hazard ratio. The covariances sum
        to the information matrix. An event's covariates minus the mean are its Schoenfeld residual.
        """
        hazard_ratios = np.exp(self._shift_risk(risk))
        risk_set_sums = self._sum_over_risk_sets(hazard_ratios)
        centre = covariates.mean(0)
        centred = (covariates - centre).T
        weighted = centred * hazard_ratios
        means = self._sum_over_risk_sets(weighted) / risk_set_sums
        products = self._sum_over_risk_sets(weighted[:, None] * centred) / risk_set_sums
        return means.T + centre, (products - means[:, None] * means).T

    def compute_score_residuals(self, risk: Array, covariates: Array) -> Array:
        """Return each row's contribution to the score of `covariates` [rows, p], as R does."""
        hazard_ratios = np.exp(self._shift_risk(risk))
        event_hazards = 1 / self._sum_over_risk_sets(hazard_ratios)
        centred = (covariates - covariates.mean(0)).T
        means = self._sum_over_risk_sets(centred * hazard_ratios) * event_hazards
        residuals = hazard_ratios * (
            self._accumulate_with_ties(means * event_hazards)
            - centred * self._accumulate_with_ties(event_hazards)
        )
        tie_means = self._sum_over_ties(means) / (self._tie_ends - self._tie_starts)
        residuals[:, self.event_rows] += centred[:, self.event_rows] - tie_means
        return np.asarray(residuals.T)


@targets.cache_by_targets
def get_risk_sets(y: Targets) -> RiskSets:
    return RiskSets(y)


def compute_baseline_hazard(y: Targets, risk: Array, times: Array) -> Array:
    """Return the cumulative hazard at `times` for a risk of 0, with the strata pooled.

    If all of `risk` is 0, this is the Nelson-Aalen estimate.
    """
    risk_sets = get_risk_sets(targets.drop_strata(y))
    cumulative_hazards = np.r_[0, risk_sets.compute_event_hazards(risk).cumsum()]
    event_times = y[risk_sets.event_rows, 0]
    return np.asarray(cumulative_hazards[np.searchsorted(event_times, times, "right")])


def fit_slope(y: Targets, risk: Array, min_slope: float, max_slope: float) -> float:
    """Return the Cox coefficient of `risk`, within the bounds, by regula falsi on the gradient."""
    risk_sets = get_risk_sets(y)
    centred = risk - risk.mean()
    tolerance = 1e-8 * abs(centred).sum()

    def compute_gradient(coefficient: float) -> float:
        return float(risk_sets.compute_summed_loss(coefficient * centred)[1] @ centred)

    # The root is usually near 1, so the bracket is from there to one of the bounds.
    estimate = min(max(1.0, min_slope), max_slope)
    gradient = compute_gradient(estimate)
    endpoint = max_slope if gradient < -tolerance else min_slope
    endpoint_gradient = compute_gradient(endpoint)
    if endpoint_gradient * (estimate - endpoint) >= 0:
        return endpoint
    for _ in range(60):
        if abs(gradient) <= tolerance:
            break
        next_estimate = estimate - gradient * (estimate - endpoint) / (gradient - endpoint_gradient)
        next_gradient = compute_gradient(next_estimate)
        if next_gradient * gradient < 0:
            endpoint = estimate
            endpoint_gradient = gradient
        else:
            # Reducing the retained endpoint's gradient prevents stagnation (the Pegasus method).
            endpoint_gradient *= gradient / (gradient + next_gradient)
        estimate = next_estimate
        gradient = next_gradient
    return estimate
