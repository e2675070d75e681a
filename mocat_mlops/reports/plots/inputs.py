"""The inputs of the plots: models' predictions, split by outcome component and binned."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.outcomes.base import Array, Outcome, OutcomeComponent, Targets

MIN_BIN_COUNT = 3
MAX_BIN_COUNT = 8
MIN_BIN_SIZE = 25


class PlotInput[Kind: Outcome](NamedTuple):
    outcome: Kind  # as fitted: with the model's threshold, or its cut points and baseline hazard
    predictions: Array


class Effect(NamedTuple):
    """The effect of an increase of one standard deviation in a feature."""

    direction: str
    size: float
    unit: str


type PlotInputs[Kind: Outcome] = Mapping[str, PlotInput[Kind]]  # by title


def get_first_input[Kind: Outcome](models: PlotInputs[Kind]) -> PlotInput[Kind]:
    return next(iter(models.values()))


def split_by_component(
    y: Targets, models: PlotInputs[Outcome]
) -> Iterator[tuple[OutcomeComponent, Targets, PlotInputs[Any]]]:
    """Yield each component that has labels, with those labels and the models' predictions."""
    for index, component in enumerate(get_first_input(models).outcome.components):
        has_label, observed_y = component.select_labelled_rows(y)
        if has_label.any():
            component_models = {
                title: PlotInput(
                    outcome.components[index].outcome,
                    predictions[has_label, component.column_slice],
                )
                for title, (outcome, predictions) in models.items()
            }
            yield component, observed_y, component_models


def split_into_quantile_bins(
    values: Array, min_bin_size: int = MIN_BIN_SIZE
) -> list[NDArray[np.intp]]:
    """Return the row indices of each quantile bin of `values`, ascending. Ties share a bin."""
    bin_count = min(max(len(values) // min_bin_size, MIN_BIN_COUNT), MAX_BIN_COUNT)
    bin_indices = np.searchsorted(np.quantile(values, np.arange(1, bin_count) / bin_count), values)
    return [np.flatnonzero(bin_indices == bin_index) for bin_index in np.unique(bin_indices)]
