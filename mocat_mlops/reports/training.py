"""The report of one training, in the order of TRIPOD+AI's questions."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from typing import Any

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.ledger import merge_exclusions
from mocat_mlops.data.quality.accounting import list_sample_findings
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.document.formatting import (
    format_confidence_level,
    format_estimate,
    format_model_subject,
)
from mocat_mlops.reports.document.html import Figure, Report, Section
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.sections import common
from mocat_mlops.reports.sections.cohort_table import (
    build_cohort_section,
    compute_missing_fractions,
    derive_subgroups,
)
from mocat_mlops.reports.sections.conclusion import Conclusion
from mocat_mlops.reports.sections.methods import build_methods_section
from mocat_mlops.reports.sections.panel import build_panel_sections
from mocat_mlops.reports.sections.patient_embeddings import build_embeddings_section
from mocat_mlops.reports.sections.performance import build_performance_sections
from mocat_mlops.reports.sections.sites import build_site_sections, build_site_tables
from mocat_mlops.reports.sections.statistics import build_statistics_sections
from mocat_mlops.reports.sections.verdict_table import build_verdict_table
from mocat_mlops.settings.search_space import SearchSpace
from mocat_mlops.training.search import compute_importances
from mocat_mlops.training.trainer import TrainedModel

MIN_TRIALS_FOR_IMPORTANCE = 12
LIBRARIES = ("torch", "scikit-learn", "optuna", "numpy")
PHRASE_BY_VERDICT = {
    Verdict.BETTER: "clearly ahead",
    Verdict.MIXED: "the two metrics disagree",
    Verdict.INCONCLUSIVE: "no clear difference",
    Verdict.WORSE: "clearly behind",
}
OUT_OF_FOLD_NOTE = (
    "The metrics are means over resamples, in each of which {repeated_step} was repeated."
    " The plots, ratios, counts and subgroups below use each patient's mean out-of-fold"
    " prediction, so they can differ from those metrics, especially at a threshold."
    " Any risk groups are tertiles of these predictions."
)


def build_training_report(
    conclusion: Conclusion,
    search_spaces: Mapping[str, SearchSpace],
    preprocessing: Mapping[str, Mapping[str, Any]],
    provenance: Mapping[str, object],
) -> Report:
    """Return the report. `preprocessing` has each view's fitted preprocessing settings."""
    results = conclusion.results
    cohort = results.cohort
    is_evaluated = results.assessed_mask
    patients = PatientData.from_cohort(cohort)
    assessed_patients = patients.select_rows(is_evaluated)
    subgroups = {name: values[is_evaluated] for name, values in derive_subgroups(patients).items()}
    is_cross_validated = results.metric_prefix == "cv"
    if is_cross_validated and results.data.site_note:
        subgroups.pop("site", None)  # The sites have a section of their own.
    performance = build_performance_sections(
        assessed_patients.y,
        assessed_patients.groups,
        subgroups,
        conclusion.titled_assessments,
        conclusion.patients_description,
        conclusion.plotted_titles,
        build_statistics_sections(
            assessed_patients, {conclusion.title: conclusion.assessment}, is_cross_validated
        ),
    )
    # The metric tables end at the second section that has a title.
    table_section_count = next(
        index for index, section in enumerate(performance) if index and section.title
    )
    panel_sections, panel_tables = build_panel_sections(conclusion)
    repeated_step = "model selection" if results.data.primary_sites is None else "calibration"
    sections = [
        build_cohort_section(
            cohort.outcome, patients, results.split.is_test, compute_missing_fractions(cohort)
        ),
        _build_exclusions_section(cohort),
        *performance[:table_section_count],
        *_build_difference_sections(conclusion),
        Section("The conclusion in detail", [*conclusion.details, *conclusion.cautions]),
        *(
            [Section("", [OUT_OF_FOLD_NOTE.format(repeated_step=repeated_step)])]
            if is_cross_validated
            else ()
        ),
        *performance[table_section_count:],
        *build_site_sections(results, conclusion.model_name),
        *panel_sections,
        build_methods_section(conclusion, assessed_patients, preprocessing, provenance["seed"]),
        _build_settings_section(results.models),
        build_embeddings_section(cohort, results.split, results.data, results.models),
        _build_tuning_section(
            [model for model in results.models if model.estimator.name in search_spaces],
            search_spaces,
            cohort.outcome,
        ),
    ]
    metric_rows = [
        {"model": results.titles[model_name], **assessment.flatten_metrics(results.metric_prefix)}
        for model_name, assessment in results.assessments.items()
    ]
    description = f"{date.today()}. {common.describe_cohort(cohort)}"
    if results.metric_prefix == "test":
        description += f" Split: {results.split.description}."
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    return Report(
        f"Training on {cohort.title}",
        description,
        conclusion.summary,
        sections,
        {
            "metrics.csv": metric_rows,
            **panel_tables,
            **build_site_tables(results, conclusion.model_name),
        },
        {**provenance, **versions},
        build_verdict_table(conclusion),
    )


def _build_exclusions_section(cohort: Cohort) -> Section:
    summaries = [exclusion.format_summary() for exclusion in merge_exclusions(cohort.exclusions)]
    return Section(
        "Left out", [*(summaries or ["Nothing was left out."]), *list_sample_findings(cohort)]
    )


def _build_difference_sections(conclusion: Conclusion) -> Iterator[Section]:
    """Yield a table for each component of the outcome."""
    outcome = conclusion.assessment.outcome
    confidence_level = next(iter(conclusion.standings.values())).components[0].confidence_level
    paragraphs = [
        f"Each model against {format_model_subject(conclusion.title)}, on the same patients, with"
        f" paired {format_confidence_level(confidence_level)} intervals (95% simultaneous"
        " coverage)."
        " Negative means worse, in every column. A difference is clear where the first interval"
        " excludes 0, unless the second excludes it on the other side."
    ]
    by_component = zip(
        *(standing.components for standing in conclusion.standings.values()), strict=True
    )
    for index, comparisons in enumerate(by_component):
        metrics = comparisons[0].primary_metric, comparisons[0].absolute_metric
        rows = [
            [
                conclusion.results.titles[model_name],
                format_estimate(comparison.primary_gain, "+z.3f"),
                format_estimate(comparison.absolute_gain, "+z.3f"),
                PHRASE_BY_VERDICT[comparison.verdict],
            ]
            for model_name, comparison in zip(conclusion.standings, comparisons, strict=True)
        ]
        header = ["", *common.get_metric_titles(outcome, metrics).values(), ""]
        yield Section("", paragraphs if index == 0 else [], [header, *rows])


def _build_settings_section(models: Sequence[TrainedModel]) -> Section:
    def format_setting(value: object) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    rows = []
    for model in models:
        assignments = (f"{name}={format_setting(value)}" for name, value in model.settings.items())
        rows.append([model.estimator.title, "; ".join(assignments)])
    text = (
        "As chosen on the training patients. The options and versions are at the foot of the page."
    )
    return Section("Settings", [text], [["Model", "Settings"], *rows])


def _build_tuning_section(
    models: Sequence[TrainedModel], search_spaces: Mapping[str, SearchSpace], outcome: Outcome
) -> Section:
    loss = outcome.loss_metric
    history = {
        model.estimator.title: {trial.number: trial.scores[loss] for trial in model.trials}
        for model in models
    }
    figures = [
        Figure(
            "tuning",
            "Tuning history.",
            charts.plot_tuning_history(history, outcome.metrics[loss].title),
        )
    ]
    importance_by_model = {
        model.estimator.title: compute_importances(
            search_spaces[model.estimator.name], model.trials, loss
        )
        for model in models
        if len(model.trials) >= MIN_TRIALS_FOR_IMPORTANCE
    }
    if importance_by_model:
        caption = (
            "Parameter importance: how far the best quarter of the trials stands out from the rest"
            " in each setting (PED-ANOVA). With a few dozen trials it is rough."
        )
        figures.append(
            Figure("importance", caption, charts.plot_fractions(importance_by_model, "Importance"))
        )
    text = "These losses chose the settings, so they are optimistic. They are not performance."
    return Section("Tuning", [text], figures=figures)
