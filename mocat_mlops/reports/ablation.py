"""The report of an ablation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.document.formatting import format_estimate, join_words
from mocat_mlops.reports.document.html import Figure, Plot, Report, Section
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.sections import common
from mocat_mlops.studies.ablation import CURVE_STEP_FACTOR, AblationPlan, format_view_subset
from mocat_mlops.studies.method_fit import Method
from mocat_mlops.studies.statistics import StudyResult
from mocat_mlops.training.checkpoints import Checkpoint

CONFNET_VARIANT_TITLES = ("With ConfNet", "Without ConfNet")
SPLIT_TITLES = ("Training rows", "Test rows")
SWEPT_SETTING_TITLES = {"sigma2": "σ², as a multiple of the median squared distance", "k": "K"}
WIDE_INTERVAL_WIDTH = 0.4
MODULE_PHRASE_BY_VERDICT = {
    Verdict.BETTER: "clearly better",
    Verdict.WORSE: "clearly worse",
    Verdict.MIXED: "clearly better in one metric and worse in another",
    Verdict.INCONCLUSIVE: "not clearly different",
}
ALL_VIEWS_PHRASE_BY_VERDICT = {  # by the single view's verdict against all views
    Verdict.BETTER: "clearly worse than",
    Verdict.WORSE: "clearly better than",
    Verdict.MIXED: "clearly better in one metric, and worse in another, than",
    Verdict.INCONCLUSIVE: "not clearly better than",
}

Finding = tuple[str, Section]  # an experiment's paragraph in the conclusion, and its section


def build_ablation_report(
    results: StudyResult, plan: AblationPlan, curves: Sequence[Checkpoint]
) -> Report:
    cohort = results.cohort
    findings: list[Finding] = []
    if plan.modules:
        findings.append(_summarise_modules(results, plan))
    if plan.views:
        findings.append(_summarise_views(results, plan))
    elif "views" in plan.parts:
        findings.append(("There is one view, so there are no combinations.", Section("Views")))
    if curves:
        findings.append(_summarise_curves(results.outcome, curves))
    if plan.sweeps:
        findings.append(_summarise_sweeps(results, plan))
    if plan.shuffled:
        findings.append(_summarise_shuffled_labels(results, plan))
    table = common.build_study_table(results, _get_titles(plan.list_methods()))
    sections = [Section("All variants", [common.describe_study_design(results)], table)]
    sections += [section for _, section in findings if section.figures]
    csv_tables = {
        "ablation.csv": [
            {"part": part, "method": method.name, **results.summarise_method(method.name)}
            for part, methods in plan.group_methods_by_part().items()
            for method in methods
        ],
        "runs.csv": common.build_run_rows(results),
        "paired.csv": [
            row
            for model, full_method in plan.full_models.items()
            for methods in (plan.modules, plan.views, plan.shuffled)
            for row in common.build_paired_rows(
                results, full_method.name, _get_method_names(methods, model)
            )
        ],
        "curves.csv": list(_iter_curve_rows(results, curves)),
    }
    conclusion = [*(sentences for sentences, _ in findings), *common.format_study_cautions(results)]
    return Report(
        f"Ablation on {cohort.title}",
        common.describe_cohort(cohort),
        conclusion,
        sections,
        csv_tables,
    )


def _get_titles(methods: Sequence[Method]) -> dict[str, str]:
    return {method.name: method.name for method in methods}


def _get_method_names(methods: Sequence[Method], model: str) -> list[str]:
    return [method.name for method in methods if method.model == model]


def _format_mean_metrics(results: StudyResult, method: str) -> str:
    outcome = results.outcome
    metrics = [
        name
        for name in (*common.get_primary_metrics(outcome), outcome.loss_metric)
        if name in results.metrics[method]
    ]
    formatted_means = (
        f"{outcome.metrics[name].title} {results.average_metric(method, name):.3f}"
        for name in metrics
    )
    return f"({', '.join(formatted_means)})"


def _plot_method_intervals(results: StudyResult, names: Sequence[str], *extra_metrics: str) -> Plot:
    return charts.plot_intervals(
        names, common.collect_study_intervals(results, {"": names}, *extra_metrics)
    )


def _summarise_modules(results: StudyResult, plan: AblationPlan) -> Finding:
    full_name = plan.full_models["mocat"].name
    names = _get_method_names(plan.modules, "mocat")
    metrics = common.format_primary_metrics(results.outcome)
    full_metrics = _format_mean_metrics(results, full_name)
    sentences = [f"Judged by {metrics} against the whole of MOCAT {full_metrics}:"]
    table = common.build_paired_table(results, full_name, _get_titles(plan.modules))
    for name, verdict in results.compare_methods(full_name, names).items():
        variant_metrics = _format_mean_metrics(results, name)
        sentences.append(f"{name} is {MODULE_PHRASE_BY_VERDICT[verdict]} {variant_metrics}.")
    text = (
        "Each variant, tuned separately, minus the full MOCAT model on the same test rows."
        f" {common.format_paired_note(results.outcome)}"
    )
    figure = Figure(
        "modules",
        "MOCAT with one component removed.",
        _plot_method_intervals(results, [full_name, *names]),
    )
    return " ".join(sentences), Section("MOCAT's parts", [text], table, [figure])


def _summarise_views(results: StudyResult, plan: AblationPlan) -> Finding:
    views = list(results.cohort.schema.views)
    sentences = []
    methods_by_series = {}
    for model, full_method in plan.full_models.items():
        methods_by_series[full_method.name] = [
            *_get_method_names(plan.views, model),
            full_method.name,
        ]
        single_views = {
            method.name: method
            for method in plan.views
            if method.model == model and len(method.views) == 1
        }
        best_method = single_views[results.rank_methods(single_views)[0]]
        # The best view is selected on the test rows, so its p is adjusted for all single views.
        verdicts = results.compare_methods(full_method.name, list(single_views))
        verdict = ALL_VIEWS_PHRASE_BY_VERDICT[verdicts[best_method.name]]
        full_metrics = _format_mean_metrics(results, full_method.name)
        best_metrics = _format_mean_metrics(results, best_method.name)
        best_view = best_method.views[0]
        sentences.append(
            f"{full_method.name} on all views {full_metrics} is {verdict} on its best view alone,"
            f" {best_view} {best_metrics}."
        )
        has_view = results.cohort.compute_view_mask()[:, views.index(best_view)]
        if absent_count := int((~has_view).sum()):
            sentences.append(f"But that view alone has no data for the {absent_count} who lack it.")
    row_labels = [
        format_view_subset(method.views, views) for method in plan.views if method.model == "mocat"
    ]
    chart = charts.plot_intervals(
        [*row_labels, format_view_subset((), views)],
        common.collect_study_intervals(results, methods_by_series),
    )
    text = "Each combination is tuned separately. Patients with none of its views are also tested."
    figure = Figure("views", "View combinations, with 95% intervals.", chart)
    return " ".join(sentences), Section("Views", [text], figures=[figure])


def _summarise_curves(outcome: Outcome, curves: Sequence[Checkpoint]) -> Finding:
    point_count = min(len(curve.arrays["steps"]) for curve in curves)
    losses = np.mean([curve.arrays["losses"][:, :, :point_count] for curve in curves], 0)
    steps = np.mean([curve.arrays["steps"][:point_count] for curve in curves], 0)
    losses_by_variant = {
        variant: dict(zip(SPLIT_TITLES, variant_losses, strict=True))
        for variant, variant_losses in zip(CONFNET_VARIANT_TITLES, losses, strict=True)
    }
    final_with, final_without = losses[:, 1, -1]
    minimum_with, minimum_without = losses[:, 1].min(1)
    _, loss_title = common.get_score_and_loss_titles(outcome)
    paragraph = (
        f"Trained {CURVE_STEP_FACTOR} times as long, MOCAT's test {loss_title} ends"
        f" {final_with - minimum_with:.3f} above its lowest with ConfNet, and"
        f" {final_without - minimum_without:.3f} above it without."
    )
    text = (
        f"Each run's tuned settings, for {CURVE_STEP_FACTOR} times the usual steps, before"
        " calibration. The test rows are only monitored, and affect no decision."
    )
    chart = charts.plot_learning_curves(steps, losses_by_variant)
    figure = Figure("curves", "Learning curves, as means over the runs.", chart)
    return paragraph, Section("Learning curves", [text], figures=[figure])


def _iter_curve_rows(
    results: StudyResult, curves: Sequence[Checkpoint]
) -> Iterator[dict[str, Any]]:
    loss = results.outcome.loss_metric
    for split, (_, arrays) in zip(results.design.splits, curves, strict=False):
        for has_confnet, losses in zip((True, False), arrays["losses"].tolist(), strict=True):
            for step, training_loss, test_loss in zip(
                arrays["steps"].tolist(), *losses, strict=True
            ):
                loss_columns = {f"training_{loss}": training_loss, f"test_{loss}": test_loss}
                yield {"run": split.name, "confnet": has_confnet, "step": step, **loss_columns}


def _summarise_sweeps(results: StudyResult, plan: AblationPlan) -> Finding:
    score_ranges = []
    figures = []
    for setting, methods in plan.sweeps.items():
        scores = {
            method.name: results.average_metric(method.name, results.outcome.main_metric)
            for method in methods
        }
        score_ranges.append(f"from {min(scores.values()):.3f} to {max(scores.values()):.3f}")
        plotted_methods = [
            method for method in methods if not method.fixed_settings["uniform_sigma2"]
        ]
        intervals_by_metric = common.collect_study_intervals(
            results, {"": [method.name for method in plotted_methods]}
        )
        values = [method.fixed_settings[setting] for method in plotted_methods]
        estimates_by_metric = {
            metric: by_series[""] for metric, by_series in intervals_by_metric.items()
        }
        caption = f"The sweep of {SWEPT_SETTING_TITLES[setting]}."
        figures.append(
            Figure(
                f"sweep-{setting}",
                caption,
                charts.plot_sweep(SWEPT_SETTING_TITLES[setting], values, estimates_by_metric),
            )
        )
    fixed_k = plan.sweeps["sigma2"][0].fixed_settings["k"]
    fixed_sigma2 = plan.sweeps["k"][0].fixed_settings["sigma2"]
    text = (
        f"The paper's plain rule, with nothing tuned. σ² is swept at K = {fixed_k}, and K at"
        f" σ² = {fixed_sigma2} × the median."
    )
    if results.cohort.clinical_views:
        text += " As always, it is averaged with the clinical model."
    score_title, _ = common.get_score_and_loss_titles(results.outcome)
    conclusion = (
        f"The untuned fused network's {score_title} runs {score_ranges[0]} over σ², and"
        f" {score_ranges[1]} over K. These are test metrics, so the score of a setting selected"
        " from them would be optimistic."
    )
    return conclusion, Section("σ² and K", [text], figures=figures)


def _summarise_shuffled_labels(results: StudyResult, plan: AblationPlan) -> Finding:
    names = [method.name for method in plan.shuffled]
    # With several outcomes, there is one metric per kind of outcome.
    chance_levels = dict(component.outcome.chance_level for component in results.outcome.components)
    clauses = []
    is_above_chance = False
    has_wide_interval = False
    for metric, chance_level in chance_levels.items():
        estimates = [
            results.estimate_metric(name, metric) or common.MISSING_ESTIMATE for name in names
        ]
        scores_text = join_words([format_estimate(estimate, ".2f") for estimate in estimates])
        clauses.append(f"{results.outcome.metrics[metric].title} is {scores_text}")
        for estimate in estimates:
            if estimate.low > chance_level:
                is_above_chance = True
            if estimate.high - estimate.low > WIDE_INTERVAL_WIDTH:
                has_wide_interval = True
    if is_above_chance:
        verdict = (
            "That is above chance. It happens by luck about once in 20 studies; if it does again"
            " with another --seed, do not trust the other metrics."
        )
    else:
        verdict = "Neither is clearly above chance, which is as it should be."
    if has_wide_interval:
        verdict += " But with intervals this wide, only a large leak would show."
    full_names = [method.name for method in plan.full_models.values()]
    text = (
        "The whole procedure, tuning included, on shuffled labels. It would expose a leak in the"
        " procedure, but not features that were chosen with the labels beforehand."
    )
    figure = Figure(
        "shuffled",
        "The shuffled-label control.",
        _plot_method_intervals(results, [*full_names, *names], *chance_levels),
    )
    paragraph = f"With shuffled labels the two models' {'; their '.join(clauses)}. {verdict}"
    return paragraph, Section("Shuffled labels", [text], figures=[figure])
