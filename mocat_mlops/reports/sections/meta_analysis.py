"""The tables and forest plots of a validation on several cohorts."""

from collections.abc import Iterator, Mapping

from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.pooled_evidence import PooledEstimate, PooledEvidence
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_estimate,
    format_interval,
    format_p_value,
)
from mocat_mlops.reports.document.html import Figure, Section
from mocat_mlops.reports.document.metric_tables import Table
from mocat_mlops.reports.plots.forest import (
    POOLED_LABEL,
    PREDICTION_LABEL,
    ForestPanel,
    plot_forest,
)
from mocat_mlops.reports.sections.validation_wording import (
    describe_cohort_status,
    get_primary_title,
)
from mocat_mlops.reports.validation_results import ValidationStudy

GAIN_TITLE = "Gain over the clinical model"
INTERVAL_NOTE = (
    "Where τ is above 0, a pooled interval of three or more cohorts is Hartung and Knapp's, and"
    " otherwise Wald's. With few cohorts the former is usually much wider, so similar models can"
    " get different verdicts: compare their estimates too."
)
FOREST_CAPTION = (
    "{subject}, with 95% intervals. A square's area is its cohort's weight, and an open square is"
    " not pooled. The diamond is the random-effects estimate. The bar is the 95% prediction"
    " interval for another cohort, with an arrow where it passes the axis."
)


def build_meta_analysis_sections(study: ValidationStudy) -> Iterator[Section]:
    """Yield a table and a forest plot for each model and score, and the other pooled metrics."""
    labels = [label for label in study.pooled if label not in study.first.clinical_models]
    cohorts = [validation.cohort for validation in study.validations]
    plot_count = 0
    for label in labels:
        for evidence in study.pooled[label]:
            if not evidence.by_cohort:
                continue
            subject = label
            if evidence.component.suffix:
                subject += f", for the {evidence.component.outcome},"
            figures = []
            if panels := _list_panels(evidence):
                plot_count += 1
                name = "forest" if plot_count == 1 else f"forest_{plot_count}"
                caption = FOREST_CAPTION.format(subject=f"{subject} in each cohort")
                figures.append(Figure(name, caption, plot_forest(cohorts, panels)))
            table = build_cohort_results_table(study, label, evidence)
            notes = [INTERVAL_NOTE] if label == study.main_label and evidence.primary else []
            yield Section(f"{subject} in each cohort", notes, table, figures=figures)
    if len(table := _build_other_metrics_table(study)) > 1:
        text = "Random-effects estimates of the metrics that every pooled cohort has."
        yield Section("Other pooled metrics", [text], table)


def build_cohort_results_table(
    study: ValidationStudy, label: str, evidence: PooledEvidence
) -> Table:
    """Return a row for each cohort, followed by the pooled estimates and their heterogeneity."""
    columns = {capitalise_first(get_primary_title(evidence.component)): _get_primary(evidence)}
    model = study.first.models.get(label)
    if model and model.clinical_label and _get_gains(evidence):
        index = study.pooled[label].index(evidence)
        columns["Clinical model"] = _get_primary(study.pooled[model.clinical_label][index])
    columns[GAIN_TITLE] = _get_gains(evidence), evidence.clinical_gain
    model_gains = {name: item.model_gain for name, item in evidence.by_cohort.items()}
    columns[f"Gain of {study.main_label} over it"] = _drop_missing(model_gains), evidence.model_gain
    columns = {title: column for title, column in columns.items() if column[0]}

    has_events = isinstance(evidence.component.outcome, Survival)
    count_title = "Patients (events)" if has_events else "Patients"

    def format_counts(cohorts: list[str]) -> str:
        items = [evidence.by_cohort[name] for name in cohorts if name in evidence.by_cohort]
        event_count = sum(item.informative_count for item in items)
        patient_count = sum(item.patient_count for item in items)
        return f"{patient_count:,} ({event_count:,})" if has_events else f"{patient_count:,}"

    table = [["Cohort", count_title, *columns, "Verdict" if model else "Note"]]
    for validation in study.validations:
        name = validation.cohort
        cells = (format_estimate(estimates.get(name)) for estimates, _ in columns.values())
        table.append([name, format_counts([name]), *cells, describe_cohort_status(evidence, name)])
    if evidence.primary:
        titles = (POOLED_LABEL, PREDICTION_LABEL, "Heterogeneity")
        counts = (format_counts(evidence.primary.cohorts), "", "")
        pooled_cells = (_format_pooled(pooled) for _, pooled in columns.values())
        table += [[*cells, ""] for cells in zip(titles, counts, *pooled_cells, strict=True)]
    has_notes = any(row[-1] for row in table[1:])
    return table if has_notes else [row[:-1] for row in table]


def _format_pooled(pooled: PooledEstimate | None) -> tuple[str, str, str]:
    if pooled is None:
        return "-", "-", "-"
    effects = pooled.effects
    heterogeneity = (
        f"I² {effects.i_squared:.0%}, τ {effects.tau_squared**0.5:.2g},"
        f" p {format_p_value(effects.heterogeneity_p)}"
    )
    prediction_interval = format_interval(effects.prediction_interval)
    return format_estimate(effects.estimate), prediction_interval, heterogeneity


def _drop_missing(estimate_by_cohort: Mapping[str, Estimate | None]) -> dict[str, Estimate]:
    return {cohort: estimate for cohort, estimate in estimate_by_cohort.items() if estimate}


def _get_primary(evidence: PooledEvidence) -> tuple[dict[str, Estimate], PooledEstimate | None]:
    metric = evidence.primary_metric
    estimates = {name: item.estimates.get(metric) for name, item in evidence.by_cohort.items()}
    return _drop_missing(estimates), evidence.primary


def _get_gains(evidence: PooledEvidence) -> dict[str, Estimate]:
    return _drop_missing({name: item.clinical_gain for name, item in evidence.by_cohort.items()})


def _list_panels(evidence: PooledEvidence) -> list[ForestPanel]:
    title = get_primary_title(evidence.component)
    _, chance_level = evidence.component.outcome.chance_level
    gain_label = f"Gain in {title} over the clinical model"
    panels = [
        ForestPanel(capitalise_first(title), chance_level, *_get_primary(evidence)),
        ForestPanel(gain_label, 0, _get_gains(evidence), evidence.clinical_gain),
    ]
    return [panel for panel in panels if panel.estimate_by_cohort]


def _build_other_metrics_table(study: ValidationStudy) -> Table:
    estimates_by_label = {
        label: {
            name: pooled.effects.estimate
            for evidence in components
            for name, pooled in evidence.estimates.items()
            if name != evidence.primary_metric
        }
        for label, components in study.pooled.items()
    }
    outcome = study.first.outcome
    headline_names = {name for group in outcome.headline_metrics for name in group}
    rows = [
        [
            capitalise_first(outcome.metrics[name].title),
            *(format_estimate(estimates.get(name)) for estimates in estimates_by_label.values()),
        ]
        for name in estimates_by_label[study.main_label]
        if name in headline_names or "_at_" in name
    ]
    return [["", *estimates_by_label], *rows]
