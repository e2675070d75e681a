"""The report of a benchmark. Its first method is the reference for the comparisons."""

from collections.abc import Iterator

import numpy as np

from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.reports.document.formatting import (
    format_estimate,
    format_gain_with_interval,
    join_words,
)
from mocat_mlops.reports.document.html import Figure, Report, Section
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.sections import common
from mocat_mlops.studies.methods import NETWORKS, SIMPLE_METHODS, estimators, is_transductive
from mocat_mlops.studies.statistics import StudyResult

TRANSDUCTIVE_SYMBOL = "†"
MAX_PLOTTED_METHODS = 4
FUSED_NETWORK_PAPER_METRICS = ("tpr", "tnr", "npv", "fpr", "fnr", "fdr", "accuracy", "f1")
STANDING_BY_VERDICT = {
    Verdict.BETTER: "Clearly better than {method} in {metrics}",
    Verdict.WORSE: "Clearly worse than {method} in {metrics}",
    Verdict.MIXED: "Clearly better than {method} in one metric, and clearly worse in another",
}
BASELINE_SENTENCE_BY_VERDICT = {  # by the baseline's verdict against the method
    Verdict.WORSE: "{method} clearly beat the simple baseline.",
    Verdict.BETTER: "A simple baseline clearly did better.",
    Verdict.MIXED: "{method} clearly beat the simple baseline in one metric, and lost in another.",
    Verdict.INCONCLUSIVE: "These runs do not show that {method} beats the simple baseline.",
}


def build_benchmark_report(results: StudyResult) -> Report:
    cohort = results.cohort
    methods = list(results.fits)
    estimator_by_name = estimators(cohort)
    titles = {}
    for name in methods:
        prefix = f"{TRANSDUCTIVE_SYMBOL} " if is_transductive(name) else ""
        titles[name] = prefix + estimator_by_name[name].title
    sections = [_build_methods_section(results, titles)]
    if len(methods) > 1:
        sections.append(_build_paired_section(results, titles))
    if len(cohort.outcome.components) > 1:
        metrics = common.get_metric_titles(
            cohort.outcome, (group[0] for group in cohort.outcome.headline_metrics[1:])
        )
        text = "benchmark.csv has every metric of every outcome."
        sections.append(
            Section("Each outcome", [text], common.build_study_table(results, titles, metrics))
        )
    if network_titles := {name: title for name, title in titles.items() if name in NETWORKS}:
        metrics = {name: name.upper() for name in FUSED_NETWORK_PAPER_METRICS} | {"accuracy": "ACC"}
        table = common.build_study_table(results, network_titles, metrics)
        means = [[name, *(cell.split()[0] for cell in cells)] for name, *cells in table]
        text = "The eight metrics of Deng et al. Their intervals are in benchmark.csv."
        sections.append(Section("The methods on fused networks", [text], means))
    # The first method, and the best of the others.
    plotted_methods = [*dict.fromkeys([methods[0], *results.rank_methods(methods)])][
        :MAX_PLOTTED_METHODS
    ]
    predictions = {titles[name]: results.concatenate_runs(name, "test") for name in plotted_methods}
    rows_description = "the test rows, each counted once for every run that tests it"
    y = results.concatenate_runs(plotted_methods[0], "y")
    groups = np.concatenate([cohort.groups[split.is_test] for split in results.design.splits])
    sections += common.build_prediction_sections(
        cohort.outcome, y, groups, predictions, rows_description
    )
    csv_tables = {
        "benchmark.csv": [
            {
                "method": name,
                "title": estimator_by_name[name].title,
                "sees_test_rows": is_transductive(name),
            }
            | results.summarise_method(name)
            for name in methods
        ],
        "runs.csv": common.build_run_rows(results),
        "paired.csv": [
            row for method in methods for row in common.build_paired_rows(results, method, methods)
        ],
    }
    conclusion = [*_format_conclusion(results, titles), *common.format_study_cautions(results)]
    return Report(
        f"Benchmark on {cohort.title}",
        common.describe_cohort(cohort),
        conclusion,
        sections,
        csv_tables,
    )


def _format_conclusion(results: StudyResult, titles: dict[str, str]) -> Iterator[str]:
    reference, *other_methods = titles
    outcome = results.outcome
    score_title, _ = common.get_score_and_loss_titles(outcome)
    estimates = {
        name: results.estimate_metric(name, outcome.main_metric) or common.MISSING_ESTIMATE
        for name in titles
    }
    reference_score = format_estimate(estimates[reference])
    yield (
        f"{titles[reference]}'s {score_title} on the test rows is {reference_score}. "
        + common.format_null_comparison(
            outcome, results.concatenate_runs(reference, "y"), estimates.values(), "method"
        )
    )
    if not other_methods:
        return
    ranked_methods = results.rank_methods(titles)
    metrics = common.format_primary_metrics(outcome)
    yield (
        f"Judged by {metrics}, {titles[ranked_methods[0]]} is first."
        " The best of several is subject to selection bias."
    )
    verdicts = results.compare_methods(reference, other_methods)
    titles_by_verdict = {
        verdict: [titles[name] for name in other_methods if verdicts[name] is verdict]
        for verdict in Verdict
    }
    sentences = [
        f"{standing.format(method=titles[reference], metrics=metrics)}: {join_words(names)}."
        for verdict, standing in STANDING_BY_VERDICT.items()
        if (names := titles_by_verdict[verdict])
    ]
    if inconclusive_titles := titles_by_verdict[Verdict.INCONCLUSIVE]:
        sentences.append(
            f"Allowing for the number of methods, these runs cannot tell {titles[reference]} from"
            f" {join_words(inconclusive_titles, 4)} in {metrics}. That does not show that they are"
            " equal."
        )
    yield " ".join(sentences)
    if reference not in SIMPLE_METHODS and (
        baselines := [name for name in ranked_methods if name in SIMPLE_METHODS]
    ):
        baseline_title = titles[baselines[0]]
        if len(baselines) > 1:
            baseline_title += f" (the best of {join_words(baselines)})"
        text = BASELINE_SENTENCE_BY_VERDICT[verdicts[baselines[0]]].format(method=titles[reference])
        gains = [
            f"{outcome.metrics[metric].title} is {format_gain_with_interval(gain)}"
            for metric in common.get_primary_metrics(outcome)
            for gain, _ in results.compare_with_reference(
                baselines[0], [reference], metric
            ).values()
        ]
        if gains:
            gains_text = ", and its ".join(gains)
            text += f" Compared with {baseline_title}, {titles[reference]}'s {gains_text}."
        yield text


def _build_methods_section(results: StudyResult, titles: dict[str, str]) -> Section:
    table = common.build_study_table(results, titles)
    table[0] += ["Candidates", "Seconds"]
    for row, name in zip(table[1:], titles, strict=True):
        row += [
            f"{results.average_metadata(name, 'candidates'):.0f}",
            f"{results.average_metadata(name, 'seconds'):.1f}",
        ]
    text = [
        common.describe_study_design(results),
        "Candidates are the settings that a method chose among. Seconds are those of one core for"
        " one run, with its tuning.",
    ]
    if any(map(is_transductive, titles)):
        text.append(
            f"{TRANSDUCTIVE_SYMBOL} sees the test rows' values, though not their labels. Its"
            " prediction for a patient depends on who else is tested, so it could not be"
            " registered."
        )
    chart = charts.plot_intervals(
        list(titles.values()), common.collect_study_intervals(results, {"": [*titles]})
    )
    return Section(
        "The methods", text, table, [Figure("methods", "Means, with 95% intervals.", chart)]
    )


def _build_paired_section(results: StudyResult, titles: dict[str, str]) -> Section:
    reference, *other_methods = titles
    table = common.build_paired_table(
        results, reference, {name: titles[name] for name in other_methods}
    )
    text = (
        f"Each method minus {titles[reference]}, on the same test rows."
        f" {common.format_paired_note(results.outcome)} paired.csv has every pair."
    )
    return Section("Paired tests", [text], table)
