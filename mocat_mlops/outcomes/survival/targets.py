"""The layout of survival targets, and the functions that read it.

`y` has the columns time and event (1 if it was observed), and optionally entry, or entry and
stratum. A row is at risk at a time t if entry < t <= time. An entry of 0 is no delay, so such a row
is at risk at time 0 too. Rows of different strata are never compared.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Array, Groups, Targets

ENTRY_COLUMN = 2
STRATUM_COLUMN = 3
MIN_STRATUM_SIZE = 10  # A smaller site is never its own stratum.
# Where the median site is smaller than this, only the large sites are strata.
MIN_MEDIAN_SITE_SIZE = 30
# A large site has this fraction of the rows, or this many.
LARGE_SITE_FRACTION = 0.1
LARGE_SITE_SIZE = 100
CACHE_SIZE = 16

Indices = NDArray[np.intp]


def cache_by_targets[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache `function` by the values of `y`, on which many predictions are usually evaluated.

    Any further arguments must be arrays too. Callers share a result, so they must not modify it.
    """

    @lru_cache(maxsize=CACHE_SIZE)
    def compute_from_buffers(*keys: tuple[bytes, tuple[int, ...]]) -> Result:
        return function(*(np.frombuffer(buffer).reshape(shape) for buffer, shape in keys))

    @wraps(function)
    def get_result(*arrays: Array) -> Result:
        keys = ((array.astype(float, copy=False).tobytes(), array.shape) for array in arrays)
        return compute_from_buffers(*keys)

    return get_result


def build_targets(
    times: ArrayLike,
    events: ArrayLike,
    entries: ArrayLike | None = None,
    strata: ArrayLike | None = None,
) -> Targets:
    """Return `y` with only the columns that are needed. `strata` may be any labels."""
    columns = [np.asarray(times, float), np.asarray(events, float)]
    if entries is not None or strata is not None:
        columns.append(np.zeros(len(columns[0])) if entries is None else np.asarray(entries, float))
    if strata is not None:
        columns.append(np.unique(strata, return_inverse=True)[1])
    return np.stack(columns, 1)


def check_targets(y: Targets) -> None:
    """Raise MocatError unless `y` has this layout, with each entry before its time."""
    if y.ndim != 2 or not ENTRY_COLUMN <= y.shape[1] <= STRATUM_COLUMN + 1:
        raise MocatError(
            "A survival y has the columns time and event, and optionally entry and stratum; got"
            f" the shape {y.shape}."
        )
    entries = get_entries(y)
    is_valid = np.isnan(y[:, 0]) | (entries == 0) | ((entries > 0) & (entries < y[:, 0]))
    if not is_valid.all():
        row = is_valid.argmin()
        raise MocatError(
            f"Row {row} of y has the entry {entries[row]:g} and the time {y[row, 0]:g}. An entry"
            " must be 0 for no delay, or positive and below the time."
        )


def expand_targets(y: Targets) -> Targets:
    """Return `y` with all four columns."""
    return np.pad(y, ((0, 0), (0, STRATUM_COLUMN + 1 - y.shape[1])))


def drop_strata(y: Targets) -> Targets:
    return y[:, :STRATUM_COLUMN]


def scale_times(y: Targets, factor: float) -> Targets:
    """Return `y` with its times and entries multiplied by `factor`."""
    return np.asarray(y * [factor, 1, factor, 1][: y.shape[1]])


def get_entries(y: Targets) -> Array:
    return y[:, ENTRY_COLUMN] if y.shape[1] > ENTRY_COLUMN else np.zeros(len(y))


def has_delayed_entry(y: Targets) -> bool:
    return y.shape[1] > ENTRY_COLUMN and bool((y[:, ENTRY_COLUMN] > 0).any())


def is_stratified(y: Targets) -> bool:
    return y.shape[1] > STRATUM_COLUMN


@cache_by_targets
def get_strata(y: Targets) -> Indices:
    """Return each row's index among the strata that `y` has."""
    if not is_stratified(y):
        return np.zeros(len(y), np.intp)
    return np.unique(y[:, STRATUM_COLUMN], return_inverse=True)[1]


def iter_strata(y: Targets) -> Iterator[Indices]:
    """Yield the row indices of each stratum."""
    strata = get_strata(y)
    for stratum in range(strata.max(initial=-1) + 1):
        yield np.flatnonzero(strata == stratum)


def pool_small_sites(sites: Groups) -> Groups:
    """Return each row's stratum: its site, or "" for all small and unknown sites together.

    Dozens of small strata would leave few comparable pairs. Only the sizes decide, and never the
    outcomes, so the test rows' labels have no influence.
    """
    _, site_indices, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    min_size = float(MIN_STRATUM_SIZE)
    if len(sizes) and np.median(sizes) < MIN_MEDIAN_SITE_SIZE:
        min_size = max(min_size, min(LARGE_SITE_FRACTION * len(sites), LARGE_SITE_SIZE))
    return np.where(sizes[site_indices] >= min_size, sites, "")


def stratify_by_site(y: Targets, sites: Groups) -> Targets:
    """Return `y` with the strata of `pool_small_sites`, or unstratified if there is only one.

    A row of NaN, which has no label, remains so.
    """
    has_label = ~np.isnan(y[:, 0])
    names, strata = np.unique(pool_small_sites(sites[has_label]), return_inverse=True)
    if len(names) < 2:
        return drop_strata(y)
    stratified = expand_targets(y)
    stratified[has_label, STRATUM_COLUMN] = strata
    stratified[~has_label] = np.nan
    return stratified


def count_at_risk(y: Targets, times: Array) -> Indices:
    """Return the number of rows at risk at each of `times`, over all strata."""
    entries = get_entries(y)
    delayed_entries = np.sort(entries[entries > 0])
    pending_counts = len(delayed_entries) - np.searchsorted(delayed_entries, times)
    return np.asarray(len(y) - np.searchsorted(np.sort(y[:, 0]), times) - pending_counts)


class TimeKeys(NamedTuple):
    """Integer keys that sort by stratum and then by time.

    Row j is at risk at the time of row i if entry_keys[j] < exit_keys[i] <= exit_keys[j].
    """

    exit_keys: Indices
    entry_keys: Indices
    strata: Indices


@cache_by_targets
def compute_time_keys(y: Targets) -> TimeKeys:
    sorted_times = np.sort(y[:, 0])
    strata = get_strata(y)
    offsets = strata * (len(y) + 1)
    exit_keys = offsets + np.searchsorted(sorted_times, y[:, 0], "right")
    if not has_delayed_entry(y):
        return TimeKeys(exit_keys, offsets, strata)
    entries = get_entries(y)
    entry_ranks = np.searchsorted(sorted_times, entries, "right") * (entries > 0)
    return TimeKeys(exit_keys, offsets + entry_ranks, strata)
