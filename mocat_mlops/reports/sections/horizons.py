"""The table of a survival model's metrics at each horizon."""

from collections.abc import Iterator, Mapping

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.outcomes.survival.horizons import HORIZON_METRICS, format_metric_name
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_duration,
    format_estimate,
)
from mocat_mlops.reports.document.html import Section

EXPLANATION = (
    "The AUC is for having had the event by that time, against not yet. The null model gives every"
    " patient the Kaplan-Meier risk, and the scaled Brier score is the fraction of its Brier score"
    " that the model removes. An observed/expected risk above 1 means that the predicted risks are"
    " too low. All are weighted for censoring, with 95% intervals."
)


def build_horizon_sections(assessments: Mapping[str, Assessment]) -> Iterator[Section]:
    """Yield the section, if the first model's outcome has survival and horizons."""
    outcome = next(iter(assessments.values())).outcome
    for component, survival in outcome.find_components(Survival):
        rows = []
        for horizon in survival.metric_horizons:
            name_by_metric = {
                metric: outcome.get_metric_name(component, format_metric_name(metric, horizon))
                for metric in HORIZON_METRICS
            }
            rows += [
                [
                    format_duration(horizon, survival.resolved_time_unit),
                    title,
                    *_format_cells(assessment, name_by_metric),
                ]
                for title, assessment in assessments.items()
            ]
        if rows:
            titles = (capitalise_first(metric.title) for metric in HORIZON_METRICS.values())
            yield Section("At each horizon", [EXPLANATION], [["Horizon", "Model", *titles], *rows])


def _format_cells(assessment: Assessment, name_by_metric: Mapping[str, str]) -> Iterator[str]:
    """Yield each estimate. The null model's is a reference value, and has no interval."""
    for metric, name in name_by_metric.items():
        estimate = assessment.estimates.get(name)
        yield (
            f"{estimate.value:.3f}"
            if estimate and metric == "null_brier"
            else format_estimate(estimate)
        )
