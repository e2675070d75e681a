"""Tabulate models' metrics as text, for a page or a terminal. This module has no heavy imports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from mocat_mlops.reports.document.formatting import format_estimate

if TYPE_CHECKING:
    from mocat_mlops.evaluation.assessment import Assessment

Table = list[list[str]]  # The first row is the header.


def build_model_table(
    assessments: Mapping[str, Assessment], metric_names: Sequence[str], separator: str = " to "
) -> Table:
    """Return a table with a row per model and a column per metric in `metric_names`."""
    metrics = next(iter(assessments.values())).outcome.metrics
    rows = [
        [
            title,
            *(
                format_estimate(assessment.estimates.get(name), separator=separator)
                for name in metric_names
            ),
        ]
        for title, assessment in assessments.items()
    ]
    return [["", *(metrics[name].title for name in metric_names)], *rows]


def iter_outcome_tables(
    title: str, assessment: Assessment, separator: str = " to "
) -> Iterator[Table]:
    """Yield a table with a row per outcome if there are several outcomes, all of one kind."""
    components = [
        component
        for component in assessment.outcome.components
        if component.suffix
        and component.outcome.main_metric + component.suffix in assessment.outcome.metrics
    ]
    if not components:
        return
    outcome = components[0].outcome
    metric_names = outcome.headline_metrics[0]
    rows = []
    for component in components:
        estimates = (assessment.estimates.get(name + component.suffix) for name in metric_names)
        cells = (format_estimate(estimate, separator=separator) for estimate in estimates)
        rows.append([component.suffix[1:], *cells])
    yield [[title, *(outcome.metrics[name].title for name in metric_names)], *rows]


def build_metric_tables(
    assessments: Mapping[str, Assessment], separator: str = " to "
) -> list[Table]:
    """Tabulate the headline metrics at page width. The per-outcome table is the first model's."""
    (title, first_assessment), *_ = assessments.items()
    metric_groups = [
        group for group in first_assessment.outcome.headline_metrics if "." not in group[0]
    ]
    return [
        *(build_model_table(assessments, group, separator) for group in metric_groups),
        *iter_outcome_tables(title, first_assessment, separator),
    ]
