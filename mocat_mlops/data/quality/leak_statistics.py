"""Statistics of how closely a feature's missingness or ranks follow a target."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_COMPARED_ROW_COUNT = 1000  # Comparing all pairs is quadratic.
MAX_SCREENED_COUNT = 50
MIN_SCREEN_GAMMA = 0.85
MIN_SCREEN_SOMERS_D = 0.15
SCREEN_LAG_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)

type Floats = NDArray[np.floating]


class RankAgreement(NamedTuple):
    row_count: int
    somers_d: float  # |concordant - discordant| over the pairs whose targets differ
    gamma: float  # the same, over the pairs whose features differ too
    log_p: float  # approximately, of such an agreement under random order


def compare_missingness(
    is_observed: NDArray[np.bool_], is_member: NDArray[np.bool_]
) -> tuple[Floats, Floats, Floats]:
    """Return each column's observed fraction in and outside the group, and its log probability.

    The probability is the hypergeometric one of the counts, given their margins.
    """
    row_count = len(is_member)
    member_count = int(is_member.sum())
    inside = is_observed[is_member].sum(axis=0)
    outside = is_observed[~is_member].sum(axis=0)
    log_factorials = np.concatenate([[0], np.cumsum(np.log(np.arange(1, row_count + 1)))])

    def compute_log_binomial(total: int, counts: NDArray[np.intp]) -> Floats:
        return log_factorials[total] - log_factorials[counts] - log_factorials[total - counts]

    log_p = (
        compute_log_binomial(member_count, inside)
        + compute_log_binomial(row_count - member_count, outside)
        - compute_log_binomial(row_count, inside + outside)
    )
    return inside / member_count, outside / (row_count - member_count), log_p


def screen_monotone_columns(values: Floats, target: Floats) -> NDArray[np.intp]:
    """Return the columns that could be monotone in `target`, from a linear number of row pairs."""
    order = np.argsort(target, kind="stable")[: np.count_nonzero(~np.isnan(target))]
    rises, falls, ties = np.zeros((3, values.shape[1]))
    for fraction in SCREEN_LAG_FRACTIONS:
        lag = max(int(len(order) * fraction), 1)
        is_ordered = target[order[:-lag]] < target[order[lag:]]
        lower = values[order[:-lag][is_ordered]]
        upper = values[order[lag:][is_ordered]]
        rises += np.count_nonzero(upper > lower, axis=0)
        falls += np.count_nonzero(upper < lower, axis=0)
        ties += np.count_nonzero(upper == lower, axis=0)
    excess = abs(rises - falls)
    gamma = excess / (rises + falls).clip(1)
    somers_d = excess / (rises + falls + ties).clip(1)
    indices = np.flatnonzero((gamma >= MIN_SCREEN_GAMMA) & (somers_d >= MIN_SCREEN_SOMERS_D))
    return indices[np.lexsort((-excess[indices], -gamma[indices]))[:MAX_SCREENED_COUNT]]


def compute_rank_agreement(feature: Floats, target: Floats, is_nominal: bool) -> RankAgreement:
    """Compare the pairs of rows that have both. A nominal feature's levels take the best order."""
    rows = np.flatnonzero(~np.isnan(feature) & ~np.isnan(target))
    rows = rows[:: math.ceil(len(rows) / MAX_COMPARED_ROW_COUNT) or 1]
    _, x, x_counts = np.unique(feature[rows], return_inverse=True, return_counts=True)
    _, y, y_counts = np.unique(target[rows], return_inverse=True, return_counts=True)
    if min(len(x_counts), len(y_counts)) < 2:
        return RankAgreement(len(rows), 0, 0, 0)
    log_order_count = math.log(2)  # rising or falling
    if is_nominal:
        x = np.argsort(np.argsort(np.bincount(x, y) / x_counts))[x]
        log_order_count = math.lgamma(len(x_counts) + 1)
    x = x.astype(np.int16)
    y = y.astype(np.int16)
    is_higher = y[:, None] > y
    concordant = np.count_nonzero(is_higher & (x[:, None] > x))
    discordant = np.count_nonzero(is_higher & (x[:, None] < x))
    excess = int(abs(concordant - discordant))
    # Permuting tied rows keeps an order, and each discordant pair admits more permutations.
    log_tie_count = max(
        sum(math.lgamma(count + 1) for count in counts.tolist()) for counts in (x_counts, y_counts)
    )
    inversion_count = int(min(concordant, discordant))
    row_count = len(rows)
    log_inversions = _compute_log_inversion_bound(inversion_count, row_count, y_counts, x_counts)
    return RankAgreement(
        row_count,
        excess / int(np.count_nonzero(is_higher)),
        excess / max(int(concordant + discordant), 1),
        log_order_count + log_tie_count + log_inversions - math.lgamma(row_count + 1),
    )


def _compute_log_inversion_bound(
    inversion_count: int, row_count: int, *tie_counts: NDArray[np.intp]
) -> float:
    """Return about the log of the number of orders with up to `inversion_count` inversions."""
    log_permutations = (
        math.lgamma(row_count + inversion_count)
        - math.lgamma(row_count)
        - math.lgamma(inversion_count + 1)
    )
    # With k distinct values, orders correspond to k - 1 integer partitions (Hardy and Ramanujan).
    level_count = min(map(len, tie_counts))
    log_partitions = math.pi * math.sqrt(2 / 3 * inversion_count * (level_count - 1))
    return min(log_permutations, log_partitions)
