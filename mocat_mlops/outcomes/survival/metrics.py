"""The Kaplan-Meier estimate, the weights that correct for censoring, and the Brier score.

The weights also correct for delayed entry. They assume that, within a stratum, entry and censoring
are independent of the event time and of the risk.
"""

import numpy as np

from mocat_mlops.outcomes.base import Array, Targets, divide_or_nan
from mocat_mlops.outcomes.survival import targets


def estimate_kaplan_meier(y: Targets, times: Array) -> Array:
    """Return the probability of no event up to each of `times`.

    The strata are pooled. At a tied time, events precede censoring.
    """
    unique_times, time_indices = np.unique(y[:, 0], return_inverse=True)
    event_counts = np.bincount(time_indices, y[:, 1])
    hazards = event_counts / targets.count_at_risk(y, unique_times)
    curve = np.r_[1, np.cumprod(1 - hazards)]
    return np.asarray(curve[np.searchsorted(unique_times, times, "right")])


@targets.cache_by_targets
def compute_event_weights(y: Targets) -> Array:
    """Return each event's inverse probability of being observed, and 0 for a censored row.

    It is the event's step of its stratum's Kaplan-Meier curve, times the size of the stratum.
    Without delayed entry, that equals 1 over the probability of no censoring before the event.
    """
    exit_keys, entry_keys, _ = targets.compute_time_keys(y)
    order = (2 * exit_keys - y[:, 1]).argsort()
    # Tied events leave one at a time, before the censored rows. That gives them equal steps.
    at_risk_counts = np.sort(entry_keys).searchsorted(exit_keys[order]) - np.arange(len(y))
    hazards = y[order, 1] / at_risk_counts
    weights = np.empty(len(y))
    start = 0
    for size in np.bincount(targets.get_strata(y)).tolist():
        steps = hazards[start : start + size]
        steps[1:] *= np.cumprod(1 - steps[:-1])
        weights[order[start : start + size]] = size * steps
        start += size
    return weights


@targets.cache_by_targets
def compute_horizon_weights(y: Targets, times: Array) -> Array:
    """Return each row's weight for its status at each of `times`, [rows, times], with a mean of 1.

    The weight is 0 for a row that is censored by then or enters later, and for a whole stratum
    whose follow-up does not cover that time. If no stratum's does, the weights are NaN.
    """
    weights = compute_event_weights(y)[:, None] * (y[:, :1] <= times)
    is_survivor = (y[:, :1] > times) & (targets.get_entries(y)[:, None] <= times)
    strata = targets.get_strata(y)
    sizes = np.bincount(strata)
    membership = (strata == np.arange(len(sizes))[:, None]) * 1.0
    # The survivors of a stratum share the weight that its events leave.
    remaining_weights = (sizes[:, None] - membership @ weights).clip(0)
    survivor_counts = membership @ is_survivor
    weights += is_survivor * (remaining_weights / survivor_counts.clip(1))[strata]
    weights *= ((survivor_counts > 0) | (remaining_weights < 1e-6))[strata]
    return divide_or_nan(weights, weights.mean(0))


def compute_brier_scores(y: Targets, survival: Array | None, times: Array) -> Array:
    """Return the Brier score terms [rows, times], weighted for censoring (Graf et al., 1999).

    With `survival` None, they are the null model's: the Kaplan-Meier curve, averaged over strata.
    """
    weights = compute_horizon_weights(y, times)
    has_survived = y[:, :1] > times
    if survival is None:
        survival = (weights * has_survived).mean(0)
    return np.asarray(weights * (has_survived - survival) ** 2)
