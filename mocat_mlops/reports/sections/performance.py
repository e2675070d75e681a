"""The sections on models' performance on labelled rows. They do not import torch."""

from collections.abc import Iterator, Mapping, Sequence

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.transfer_calibration import bootstrap_diagnostics
from mocat_mlops.outcomes.base import Groups, Outcome, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document.formatting import capitalise_first, format_estimate, format_number
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.document.metric_tables import build_metric_tables
from mocat_mlops.reports.plots import by_outcome
from mocat_mlops.reports.plots.inputs import PlotInput, PlotInputs, split_by_component
from mocat_mlops.reports.sections.horizons import build_horizon_sections
from mocat_mlops.reports.sections.subgroups import Subgroups, build_subgroup_sections
from mocat_mlops.reports.sections.threshold import build_threshold_sections

MAX_PLOTTED_MODELS = 3


def build_performance_sections(
    y: Targets,
    groups: Groups,
    subgroups: Subgroups,
    assessments: Mapping[str, Assessment],
    rows_description: str,
    plotted_titles: Sequence[str] | None = None,
    statistics_sections: Sequence[Section] = (),
) -> list[Section]:
    """Return the performance, horizon, prediction, calibration, threshold and subgroup sections.

    The threshold and subgroup sections describe the first model in `assessments`.
    `rows_description` names the patients, as in "102 test patients". `plotted_titles` lists the
    models to plot, in order of priority. `statistics_sections` follow the plots of the predictions.
    """
    (title, assessment), *_ = assessments.items()
    unique_titles = dict.fromkeys([title, *(plotted_titles or assessments)])
    plotted_titles = list(unique_titles)[:MAX_PLOTTED_MODELS]
    models = {
        name: PlotInput(assessments[name].outcome, assessments[name].predictions)
        for name in plotted_titles
    }
    table, *extra_tables = (
        [list(map(capitalise_first, header)), *body]
        for header, *body in build_metric_tables(assessments)
    )
    sections = [
        Section("Performance", [f"On {rows_description}, with 95% intervals."], table),
        *(Section("", table=extra_table) for extra_table in extra_tables),
        *build_horizon_sections(assessments),
        Section("Predictions", figures=by_outcome.build_prediction_plots(y, groups, models)),
        *statistics_sections,
        *_build_calibration_sections(y, groups, models, assessments),
    ]
    for component, observed_y, component_models in split_by_component(y, models):
        if component.outcome.positive_class:
            sections += build_threshold_sections(observed_y, component_models, assessment)
    return [*sections, *build_subgroup_sections(y, groups, subgroups, title, assessment)]


def _has_intercept(outcome: Outcome) -> bool:
    """Return False for over two classes, whose pooled intercept is 0 by construction."""
    return not (isinstance(outcome, Classification) and outcome.positive_code is None)


def _build_calibration_sections(
    y: Targets, groups: Groups, models: PlotInputs[Outcome], assessments: Mapping[str, Assessment]
) -> Iterator[Section]:
    components = [
        component
        for component, *_ in split_by_component(y, models)
        if component.outcome.kind in by_outcome.PLOT_MODULES
    ]
    intercept_descriptions = dict.fromkeys(
        by_outcome.PLOT_MODULES[component.outcome.kind].INTERCEPT_DESCRIPTION
        for component in components
        if _has_intercept(component.outcome)
    )
    parameters = ("slope", "intercept") if intercept_descriptions else ("slope",)
    text = (
        "A slope of 1 is ideal. With a slope below 1 the predictions are too extreme, and above 1"
        " too cautious."
    )
    if intercept_descriptions:
        text += (
            " The intercept is ideally 0, and is taken at a slope of 1. It is"
            f" {'; or '.join(intercept_descriptions)}."
        )
    text += " The first model has 95% intervals."
    rows = []
    max_models = 1 if len(components) > 2 else None
    for model_index, (title, assessment) in enumerate(list(assessments.items())[:max_models]):
        cells = {name: format_number(value) for name, value in assessment.diagnostics.items()}
        if model_index == 0:
            estimates = bootstrap_diagnostics(y, groups, assessment)
            cells |= {name: format_estimate(estimate) for name, estimate in estimates.items()}
        for component in components:
            keys = [f"calibration_{parameter}{component.suffix}" for parameter in parameters]
            if not _has_intercept(component.outcome):
                cells.pop(f"calibration_intercept{component.suffix}", None)
            row_label = f"{title}: {component.suffix[1:]}" if component.suffix else title
            rows.append([row_label, *(cells.get(key, "-") for key in keys)])
    if rows:
        table = [["", *map(capitalise_first, parameters)], *rows]
        yield Section(
            "Calibration", [text], table, by_outcome.build_calibration_plots(y, groups, models)
        )
