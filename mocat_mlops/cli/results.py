"""Printing models' metrics."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import click

from mocat_mlops.cli.common import echo_table
from mocat_mlops.reports.document.formatting import format_estimate, format_number
from mocat_mlops.reports.document.metric_tables import build_metric_tables

if TYPE_CHECKING:
    from mocat_mlops.evaluation.assessment import Assessment

CALIBRATION_METRICS = ("calibration_error", "calibration_slope", "calibration_intercept")
SIZE_METRIC_TITLES = {"set_size": "their mean size", "interval_width": "their mean width"}


def echo_results(assessments: Mapping[str, Assessment], coverage: float) -> None:
    """Print tables of metrics with a row for each model, followed by any prediction warnings."""
    tables = build_metric_tables(assessments, separator="-")
    if title_by_metric := _get_uncertainty_titles(assessments, coverage):
        rows = [
            [model_title, *(_format_metric(assessment, name) for name in title_by_metric)]
            for model_title, assessment in assessments.items()
        ]
        tables.append([["", *title_by_metric.values()], *rows])
    for index, table in enumerate(tables):
        if index > 0:
            click.echo()
        echo_table(table)
    for model_title, assessment in assessments.items():
        if warning := assessment.outcome.get_prediction_warning(assessment.predictions):
            click.echo(f"{model_title}: it {warning}.")


def echo_wrapped_table(rows: Sequence[Sequence[str]], max_widths: Sequence[int]) -> None:
    """Print `rows` in columns, continuing a cell on the next line beyond its `max_widths`."""
    lines: list[Sequence[str]] = []
    for row in rows:
        lines += zip_longest(*map(textwrap.wrap, row, max_widths, strict=True), fillvalue="")
    echo_table(lines)


def _get_uncertainty_titles(
    assessments: Mapping[str, Assessment], coverage: float
) -> dict[str, str]:
    """Return the column title of each coverage or calibration metric that any model has."""
    available_metrics = {
        name
        for assessment in assessments.values()
        for name in (*assessment.estimates, *assessment.diagnostics)
    }
    percentage = f"{coverage * 100:g}%"
    if available_metrics & set(SIZE_METRIC_TITLES):
        noun = "sets" if "set_size" in available_metrics else "intervals"
        titles = {"coverage": f"coverage of {percentage} {noun}", **SIZE_METRIC_TITLES}
    else:
        titles = {"coverage": f"coverage at {percentage}"}
    titles |= {name: name.replace("_", " ") for name in CALIBRATION_METRICS}
    return {name: title for name, title in titles.items() if name in available_metrics}


def _format_metric(assessment: Assessment, name: str) -> str:
    if name in assessment.diagnostics:
        return format_number(assessment.diagnostics[name])
    return format_estimate(assessment.estimates.get(name), separator="-")
