"""Weighted counts of concordant pairs, within strata: Harrell's C, Uno's C and the AUC at a time.

`weights` is [resamples, rows], and each result has one value per resample.
"""

import numpy as np

from mocat_mlops.outcomes.base import Array, Targets, divide_or_nan
from mocat_mlops.outcomes.survival import metrics, targets
from mocat_mlops.outcomes.survival.targets import Indices

MAX_DENSE_PAIR_COUNT = 2**16  # Up to this many pairs are counted by one matrix product.
MAX_SAMPLED_PAIR_COUNT = 20_000


def compute_concordances(
    y: Targets, risk: Array, weights: Array, horizon: float
) -> tuple[Array, Array]:
    """Return Harrell's C, and Uno's C up to `horizon`.

    An event is compared with the rows of its stratum that are at risk at its time and outlive it.
    """
    exit_keys, entry_keys, _ = targets.compute_time_keys(y)
    is_event = y[:, 1] > 0
    uno_weights = (y[:, 0] <= horizon) * metrics.compute_event_weights(y) ** 2
    # Each row with a key above an event's outlives it. Those that enter later are subtracted.
    signed_keys = [(1, 2 * exit_keys + ~is_event)]
    if targets.has_delayed_entry(y):
        signed_keys.append((-1, 2 * entry_keys + 1))
    concordant, comparable = np.zeros((2, 2, len(weights)))
    for rows in targets.iter_strata(y):
        event_rows = rows[is_event[rows]]
        event_weights = weights.T[event_rows]
        metric_weights = np.stack([np.ones(len(event_rows)), uno_weights[event_rows]])
        for sign, keys in signed_keys:
            partners = rows[keys[rows].argsort()]
            starts = keys[partners].searchsorted(2 * exit_keys[event_rows], "right")
            lower_sums, sums = _sum_later_weights(
                risk[event_rows], starts, risk[partners], weights.T[partners]
            )
            concordant += sign * metric_weights @ (event_weights * lower_sums)
            comparable += sign * metric_weights @ (event_weights * sums)
    harrell_c, uno_c = divide_or_nan(concordant, comparable)
    return harrell_c, uno_c


def compute_auc(y: Targets, risk: Array, weights: Array, horizon: float) -> Array:
    """Return the cumulative/dynamic AUC: of the events up to `horizon` against the survivors.

    `weights` must include the factors from `metrics.compute_horizon_weights`.
    """
    is_case = y[:, 0] <= horizon
    strata = targets.get_strata(y)
    # With these keys, every control of an earlier stratum is below a case, and is subtracted.
    keys = strata * len(y) + np.sort(risk).searchsorted(risk)
    control_weights = weights.T[~is_case]
    lower_sums, _ = _sum_lower_weights(keys[is_case], keys[~is_case], control_weights)
    is_member = strata[~is_case] == np.arange(strata.max(initial=0) + 1)[:, None]
    stratum_sums = is_member @ control_weights
    earlier_sums = stratum_sums.cumsum(0) - stratum_sums
    case_weights = weights.T[is_case]
    case_strata = strata[is_case]
    concordant = (case_weights * (lower_sums - earlier_sums[case_strata])).sum(0)
    return divide_or_nan(concordant, (case_weights * stratum_sums[case_strata]).sum(0)).clip(0, 1)


def sample_pairs(y: Targets) -> tuple[Indices, Indices]:
    """Return the earlier and the later row of the comparable pairs, or of an even sample."""
    exit_keys, entry_keys, strata = targets.compute_time_keys(y)
    keys = 2 * exit_keys + (y[:, 1] == 0)
    order = keys.argsort(kind="stable")
    event_rows = np.flatnonzero(y[:, 1])
    # An event's partners are a range of `order`, which stops at the end of its stratum.
    stops = np.bincount(strata).cumsum()[strata[event_rows]]
    pair_counts = stops - keys[order].searchsorted(keys[event_rows], "right")
    pair_stops = pair_counts.cumsum()
    pair_count = int(pair_counts.sum())
    pair_indices = np.arange(0, pair_count, pair_count // MAX_SAMPLED_PAIR_COUNT + 1)
    event_indices = pair_stops.searchsorted(pair_indices, "right")
    earlier_rows = event_rows[event_indices]
    later_rows = order[(stops - pair_stops)[event_indices] + pair_indices]
    has_entered = entry_keys[later_rows] < exit_keys[earlier_rows]
    return earlier_rows[has_entered], later_rows[has_entered]


def _sum_lower_weights(
    risk: Array | Indices, partner_risk: Array | Indices, weights: Array
) -> tuple[Array, Array]:
    """Return the weight of the partners below each of `risk`, and the weight of all partners.

    `weights` is [partners, resamples]. A partner with an equal risk counts half.
    """
    order = partner_risk.argsort()
    prefix_sums = np.zeros((len(order) + 1, weights.shape[1]))
    weights[order].cumsum(0, out=prefix_sums[1:])
    sorted_risk = partner_risk[order]
    below_sums = prefix_sums[sorted_risk.searchsorted(risk, "left")]
    through_sums = prefix_sums[sorted_risk.searchsorted(risk, "right")]
    return (below_sums + through_sums) / 2, prefix_sums[-1]


def _sum_later_weights(
    risk: Array, starts: Indices, partner_risk: Array, weights: Array
) -> tuple[Array, Array]:
    """Return `_sum_lower_weights` of each of `risk`, over the partners from its index in `starts`.

    As in a merge sort, a large problem is halved, so the time is O(n log n) for each resample.
    """
    partner_count = len(partner_risk)
    if len(risk) * partner_count <= MAX_DENSE_PAIR_COUNT or partner_count == 1:
        is_later = (np.arange(partner_count) >= starts[:, None]).astype(float)
        concordance = (np.sign(risk[:, None] - partner_risk) + 1) / 2
        return (is_later * concordance) @ weights, is_later @ weights
    middle = partner_count // 2
    is_early = starts < middle
    lower_sums, sums = np.empty((2, len(risk), weights.shape[1]))
    lower_sums[~is_early], sums[~is_early] = _sum_later_weights(
        risk[~is_early], starts[~is_early] - middle, partner_risk[middle:], weights[middle:]
    )
    first_half = _sum_later_weights(
        risk[is_early], starts[is_early], partner_risk[:middle], weights[:middle]
    )
    second_half = _sum_lower_weights(risk[is_early], partner_risk[middle:], weights[middle:])
    lower_sums[is_early] = first_half[0] + second_half[0]
    sums[is_early] = first_half[1] + second_half[1]
    return lower_sums, sums
