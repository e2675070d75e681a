"""The times that a bundle stores for a survival outcome. None identifies a patient's own time."""

import numpy as np

from mocat_mlops.outcomes.base import Array, Targets, round_significant
from mocat_mlops.outcomes.rounding import MIN_PATIENTS, is_rare_value

KNOTS_PER_DECADE = 24
STEP_START = 0.999  # of a shared event time: where the step of the hazard at that time starts


def round_down_time(time: float, y: Targets) -> float:
    """Round `time` down to about two significant digits, avoiding times that few patients have."""
    if time <= 0:
        return 0.0
    step = 10 ** np.floor(np.log10(time) - 1 + 1e-12)
    offsets = np.array([0, 1, 2, 0.5, 0.25])
    candidates = np.array(
        round_significant((np.floor(round(time / step, 9)) - offsets) * step), float
    )
    return float(candidates[is_rare_value(candidates, y[:, 0]).argmin()])


def select_knots(y: Targets) -> list[float]:
    """Return the ascending times between which the cumulative baseline hazard is linear.

    They are 0, the longest time for which `MIN_PATIENTS` were followed, both ends of the step at
    each time that `MIN_PATIENTS` share, and both ends of each cell of a fixed geometric grid that
    contains another event.
    """
    last_times = np.sort(y[:, 0])[-MIN_PATIENTS:]
    longest = float(last_times[last_times > 0][0])
    if np.count_nonzero(y[:, 0] == longest) < MIN_PATIENTS:
        longest = round_down_time(longest, y)
    event_times, event_counts = np.unique(
        y[(y[:, 1] > 0) & (y[:, 0] <= longest), 0], return_counts=True
    )
    is_rare = is_rare_value(event_times, y[:, 0])
    shared_times = event_times[~is_rare]
    step_starts = np.array(round_significant(shared_times * STEP_START), float)
    grid = _build_grid(event_times, longest)
    if (y[:, 0] % 1 == 0).all():
        # A cell that contains only one integer would give the exact time of a single event.
        single_times = event_times[is_rare & (event_counts == 1)]
        grid = grid[~(np.isin(np.floor(grid), single_times) | np.isin(np.ceil(grid), single_times))]
    edges = np.r_[0, grid, longest]
    end_indices = np.searchsorted(edges, event_times[is_rare & (event_times > 0)])
    knots = np.r_[0, shared_times, step_starts, edges[end_indices - 1], edges[end_indices], longest]
    return [float(knot) for knot in np.unique(knots)]


def _build_grid(event_times: Array, longest: float) -> Array:
    """Return points from before the first positive event time to below `longest`. None is round."""
    first = float(event_times[event_times > 0].min(initial=longest))
    start, stop = np.floor(np.log10([first / 4, longest]) * KNOTS_PER_DECADE)
    exponents = (np.arange(start, stop + 1) + 0.5) / KNOTS_PER_DECADE
    grid = np.array(round_significant(10**exponents), float)
    return grid[grid < longest]
