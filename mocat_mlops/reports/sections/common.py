"""Sentences, tables and sections that several reports share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import format_count, format_list
from mocat_mlops.evaluation.comparison import get_comparison_metrics
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.outcomes.base import Array, Groups, Outcome, Targets
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_estimate,
    format_p_value,
    join_words,
)
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.plots import by_outcome
from mocat_mlops.reports.plots.charts import Interval
from mocat_mlops.reports.plots.inputs import PlotInput, get_first_input
from mocat_mlops.settings import defaults
from mocat_mlops.studies.statistics import SIGNIFICANCE_LEVEL, StudyResult

MISSING_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


def get_sample_noun(cohort: Cohort) -> str:
    """Return "patient" if every group has one sample, and "sample" otherwise."""
    return "patient" if len(set(cohort.groups)) == len(cohort.samples) else "sample"


def describe_cohort(cohort: Cohort) -> str:
    samples = format_count(len(cohort.samples), "sample")
    if get_sample_noun(cohort) == "sample":
        samples += f" in {format_count(len(set(cohort.groups)), 'group')}"
    outcome_summary = cohort.outcome.summarise_targets(cohort.y)
    return f"{samples}: {outcome_summary}. Features: {cohort.schema.format_sizes()}."


def get_metric_titles(outcome: Outcome, metrics: Iterable[str]) -> dict[str, str]:
    """Return the capitalised title of each of `metrics`, keyed by name."""
    return {name: capitalise_first(outcome.metrics[name].title) for name in metrics}


def get_score_and_loss_titles(outcome: Outcome) -> tuple[str, str]:
    """Return the titles of the main metric and of the loss, for use in a sentence."""
    return outcome.metrics[outcome.main_metric].title, outcome.metrics[outcome.loss_metric].title


def score_null_model(outcome: Outcome, y: Targets) -> dict[str, float]:
    """Return the metrics of the null model, which predicts the same for every row."""
    return outcome.compute_metrics(y, np.tile(outcome.compute_null_prediction(y), (len(y), 1)))


def format_null_comparison(
    outcome: Outcome, y: Targets, estimates: Iterable[Estimate], model_noun: str
) -> str:
    """Compare `estimates`, each model's main metric, with the null model's score."""
    null_score = score_null_model(outcome, y)[outcome.main_metric]
    sentence = f"The null model would give {null_score:z.3f}."
    if all(estimate.low <= null_score for estimate in estimates):
        return f"{sentence} No {model_noun} is clearly better than that."
    return sentence


def build_prediction_sections(
    outcome: Outcome,
    y: Targets,
    groups: Groups,
    predictions: Mapping[str, Array],
    rows_description: str,
) -> list[Section]:
    """Plot methods that stored no fitted outcome. `rows_description` names the patients."""
    models = {
        title: PlotInput(outcome.fit_thresholds(y, model_predictions), model_predictions)
        for title, model_predictions in predictions.items()
    }
    text = f"On {rows_description}."
    if get_first_input(models).outcome != outcome:
        text += " The risk groups and the baseline hazard are fitted to these same rows."
    figures = [
        *by_outcome.build_prediction_plots(y, groups, models),
        *by_outcome.build_calibration_plots(y, groups, models),
    ]
    return [Section("Predictions", [text], figures=figures)]


def get_primary_metrics(outcome: Outcome) -> list[str]:
    return [primary for primary, _ in get_comparison_metrics(outcome)]


def format_primary_metrics(outcome: Outcome) -> str:
    """Name the metrics that decide every comparison, for use in a sentence."""
    outcomes = [component.outcome for component in outcome.components]
    titles = (
        component_outcome.metrics[component_outcome.primary_metric].title
        for component_outcome in outcomes
    )
    text = join_words(list(dict.fromkeys(titles)))
    return f"{text} for each outcome" if len(outcomes) > 1 else text


def describe_study_design(results: StudyResult) -> str:
    interval_description = (
        "reflect the seed and the sampling of the test patients, but not that of the training"
        " patients"
        if results.design.has_one_test_set
        else "are corrected for the runs' overlapping training sets (Nadeau and Bengio 2003)"
    )
    return (
        f"Tested by {results.design.description}. The 95% intervals and the paired tests"
        f" {interval_description}. Every setting was chosen inside each run's training rows."
    )


def format_study_cautions(results: StudyResult) -> Iterator[str]:
    """Yield the caveats that end a study's conclusion."""
    cohort = results.cohort
    splits = results.design.splits
    if len(splits) < defaults.RUN_COUNT and not results.design.has_one_test_set:
        yield f"With only {len(splits)} runs the intervals are very wide. Use five or more."
    yield from describe_untested_strata(cohort, np.any([split.is_test for split in splits], 0))


def describe_untested_strata(cohort: Cohort, is_test: NDArray[np.bool_]) -> Iterator[str]:
    """Yield a warning if a stratum has no test row."""
    if is_test.any() and (
        untested_names := sorted(set(cohort.strata) - set(cohort.strata[is_test]))
    ):
        yield f"No test row is {format_list(untested_names)}, so the metrics do not cover it."


def build_study_table(
    results: StudyResult, titles: Mapping[str, str], metrics: Mapping[str, str] | None = None
) -> list[list[str]]:
    """Return a table with a row of metric estimates for each method in `titles`."""
    metrics = metrics or get_metric_titles(results.outcome, results.outcome.study_metrics)
    rows = [
        [title, *(format_estimate(results.estimate_metric(method, metric)) for metric in metrics)]
        for method, title in titles.items()
    ]
    return [["", *metrics.values()], *rows]


def build_paired_table(
    results: StudyResult, reference: str, titles: Mapping[str, str]
) -> list[list[str]]:
    """Return a row for each method in `titles`: its deciding metrics minus `reference`'s, with p.

    With several components, only their primary metrics are shown.
    """
    outcome = results.outcome
    first_pair, *other_pairs = get_comparison_metrics(outcome)
    metrics = get_metric_titles(
        outcome, get_primary_metrics(outcome) if other_pairs else first_pair
    )
    header = [""]
    rows = {method: [title] for method, title in titles.items()}
    for metric, metric_title in metrics.items():
        header += [metric_title, "p"]
        tests = results.compare_with_reference(reference, list(titles), metric)
        for method, row in rows.items():
            if method in tests:
                difference, p = tests[method]
                row += [format_estimate(difference, "+.3f"), format_p_value(p)]
            else:
                row += ["-", "-"]
    return [header, *rows.values()]


def format_paired_note(outcome: Outcome) -> str:
    """Explain how `build_paired_table`'s p values give the verdicts."""
    return (
        "Each p is adjusted for the number of methods by Holm's method; the intervals are not. A"
        f" difference in {format_primary_metrics(outcome)} is clear at p below"
        f" {SIGNIFICANCE_LEVEL / len(outcome.components):.2g}, unless the error of the absolute"
        " predictions clearly contradicts it."
    )


def collect_study_intervals(
    results: StudyResult, methods_by_series: Mapping[str, Sequence[str]], *extra_metrics: str
) -> dict[str, dict[str, list[Interval]]]:
    """Return each method's interval, keyed by metric title and then by series, for a chart."""
    outcome = results.outcome
    metrics = get_metric_titles(outcome, [outcome.main_metric, *extra_metrics, outcome.loss_metric])
    metrics[outcome.loss_metric] += " (lower is better)"
    return {
        title: {
            name: [
                results.estimate_metric(method, metric) or MISSING_ESTIMATE for method in methods
            ]
            for name, methods in methods_by_series.items()
        }
        for metric, title in metrics.items()
    }


def build_run_rows(results: StudyResult) -> list[dict[str, Any]]:
    return [
        {
            "method": method,
            "run": split.name,
            **{
                name: float(metric.by_run[run_index])
                for name, metric in results.metrics[method].items()
            },
            "seconds": checkpoint.metadata["seconds"],
        }
        for method, checkpoints in results.fits.items()
        for run_index, (split, checkpoint) in enumerate(
            zip(results.design.splits, checkpoints, strict=True)
        )
    ]


def build_paired_rows(
    results: StudyResult, reference: str, methods: Sequence[str]
) -> list[dict[str, Any]]:
    deciding_metrics = chain.from_iterable(get_comparison_metrics(results.outcome))
    return [
        {"method": method, "against": reference, "metric": metric}
        | dict(zip(("difference", "low", "high", "p", "t"), difference, strict=True))
        | {"p_holm": adjusted_p}
        for metric in dict.fromkeys([*results.outcome.study_metrics, *deciding_metrics])
        for method, (difference, adjusted_p) in results.compare_with_reference(
            reference, methods, metric
        ).items()
    ]
