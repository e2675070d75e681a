"""Dispatch plotting by the kind of outcome. A kind that is not in `PLOT_MODULES` has no plots."""

from collections.abc import Callable, Iterator
from types import ModuleType

from mocat_mlops.outcomes.base import Groups, Outcome, Targets
from mocat_mlops.reports.document.html import Figure
from mocat_mlops.reports.plots import classification, regression, survival
from mocat_mlops.reports.plots.inputs import PlotInputs, get_first_input, split_by_component

PLOT_MODULES = {"classification": classification, "regression": regression, "survival": survival}


def build_prediction_plots(y: Targets, groups: Groups, models: PlotInputs[Outcome]) -> list[Figure]:
    return list(
        _iter_component_plots(y, groups, models, lambda module: module.build_prediction_plots)
    )


def build_calibration_plots(
    y: Targets, groups: Groups, models: PlotInputs[Outcome]
) -> list[Figure]:
    return list(
        _iter_component_plots(y, groups, models, lambda module: module.build_calibration_plots)
    )


def _iter_component_plots(
    y: Targets,
    groups: Groups,
    models: PlotInputs[Outcome],
    get_builder: Callable[[ModuleType], Callable[..., list[Figure]]],
) -> Iterator[Figure]:
    """Yield each outcome component's plots. `get_builder` selects a plot module's function."""
    outcome = get_first_input(models).outcome
    if len(outcome.components) > 2:  # A panel for each model and each outcome would be too many.
        models = dict(list(models.items())[:1])
    for ordinal, (component, observed_y, component_models) in enumerate(
        split_by_component(y, models), 1
    ):
        if plot_module := PLOT_MODULES.get(component.outcome.kind):
            name_suffix = f"_{ordinal}" if component.suffix else ""
            has_label, _ = component.select_labelled_rows(y)
            for figure in get_builder(plot_module)(observed_y, groups[has_label], component_models):
                yield figure._replace(name=figure.name + name_suffix)
