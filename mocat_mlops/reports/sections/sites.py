"""The sections of a training report on sites. They are empty for a cohort without sites.

`model_name` selects the model to describe, and defaults to the first model.
"""

from collections.abc import Iterator

from mocat_mlops.data.core.pooled_cohorts import build_pooling_table, format_pooling_notes
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.evaluation.intervals import flatten_estimates
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_estimate,
    format_model_subject,
    join_words,
)
from mocat_mlops.reports.document.html import Records, Section
from mocat_mlops.reports.sections import common
from mocat_mlops.settings.preprocessing import CORRECTION_DESCRIPTIONS
from mocat_mlops.training.results import TrainingResult
from mocat_mlops.training.site_metrics import MIN_SITE_PATIENTS, Estimates
from mocat_mlops.training.training_data import TrainingData

NEW_SITE_EXPLANATION = (
    "The estimate for a new site comes from folds that leave whole sites out. Its 95% interval is"
    " for what one new site would measure, on a third as many patients as training had. It widens"
    " as the sites differ, and where there are few of them. The estimate for a known site comes"
    " from folds of patients, and is corrected for the optimism of tuning. That for a new site is"
    " not, as its folds chose no model's settings."
)


def format_site_conclusion(results: TrainingResult, model_name: str = "") -> list[str]:
    if not results.known_site_estimates:
        return [results.data.site_note] if results.data.site_note else []
    outcome = results.data.outcome
    model_name = _resolve_model_name(results, model_name)
    new_site_estimates = results.new_site_estimates[model_name]
    known_site_estimates = results.known_site_estimates[model_name]
    titles = {
        name: outcome.metrics[name].title
        for name in (outcome.main_metric, outcome.chance_level[0])
        if name in new_site_estimates
    }

    def format_estimates(estimates: Estimates) -> str:
        return join_words(
            [f"{title} {format_estimate(estimates.get(name))}" for name, title in titles.items()]
        )

    subject = capitalise_first(format_model_subject(results.titles[model_name]))
    paragraph = (
        f"{subject}, at a site that training never saw:"
        f" expect {format_estimates(new_site_estimates)}."
        f" At a known site: {format_estimates(known_site_estimates)}."
    )
    if results.compare_sites(model_name).verdict is Verdict.WORSE:
        paragraph += " On the same patients, it is clearly worse at a new site. See mocat adapt."
    return [paragraph]


def build_site_sections(results: TrainingResult, model_name: str = "") -> list[Section]:
    return (
        list(_iter_site_sections(results, _resolve_model_name(results, model_name)))
        if results.data.site_note
        else []
    )


def _iter_site_sections(results: TrainingResult, model_name: str) -> Iterator[Section]:
    if members := results.cohort.pooled_cohorts:
        header, *rows = build_pooling_table(members)
        text = "The cohorts are pooled on their shared features, each as a site."
        yield Section(
            "Pooled cohorts",
            [text, *format_pooling_notes(members)],
            [list(map(capitalise_first, header)), *rows],
        )
    training_data = results.data
    metrics = common.get_metric_titles(
        training_data.outcome, training_data.outcome.headline_metrics[0]
    )

    def format_cells(estimates: Estimates) -> list[str]:
        return [format_estimate(estimates.get(name)) for name in metrics]

    site_notes = [training_data.site_note]
    validation_clause = "with the site's other patients in training"
    if results.known_site_estimates:
        rows = [
            [results.titles[model], site_kind, *format_cells(estimates[model])]
            for model in dict.fromkeys([model_name, *results.known_site_estimates])
            for site_kind, estimates in (
                ("new", results.new_site_estimates),
                ("known", results.known_site_estimates),
            )
        ]
        yield Section(
            "A new site",
            [*site_notes, NEW_SITE_EXPLANATION],
            [["", "Site", *metrics.values()], *rows],
        )
        site_notes = []
        validation_clause = "when the site was left out"
    rows = [
        [site, f"{sample_count:,}", *format_cells(estimates)]
        for site, sample_count, estimates in results.list_site_estimates(model_name)
    ]
    text = (
        f"{results.titles[model_name]} on each site's training patients, cross-validated"
        f" {validation_clause}."
        f" Sites with fewer than {MIN_SITE_PATIENTS} patients are pooled."
    )
    yield Section("Each site", [*site_notes, text], [["Site", "Samples", *metrics.values()], *rows])
    if training_data.correction_scores:
        yield _build_correction_section(training_data)


def _build_correction_section(data: TrainingData) -> Section:
    outcome = data.outcome
    header = [
        "Correction",
        "",
        f"{outcome.metrics[outcome.chance_level[0]].title} within sites",
        capitalise_first(outcome.metrics[outcome.loss_metric].title),
    ]
    rows = [
        [name, capitalise_first(CORRECTION_DESCRIPTIONS[name]), f"{score:.3f}", f"{loss:.3f}"]
        for name, (score, loss) in data.correction_scores.items()
    ]
    text = (
        "Each was cross-validated with a linear model. Sites whose scales differ are aligned unless"
        " that is clearly worse, and other sites only if it is clearly better."
    )
    return Section("Corrections for the sites", [text], [header, *rows])


def build_site_tables(results: TrainingResult, model_name: str = "") -> dict[str, Records]:
    if not results.data.site_note:
        return {}
    model_name = _resolve_model_name(results, model_name)
    site_rows = [
        {
            "model": results.titles[model_name],
            "site": site,
            "samples": sample_count,
            **flatten_estimates(estimates, ""),
        }
        for site, sample_count, estimates in results.list_site_estimates(model_name)
    ]
    model_rows = [
        {"model": results.titles[model], **results.get_site_metrics(model)}
        for model in results.known_site_estimates
    ]
    tables: dict[str, Records] = {"sites.csv": site_rows, "new_site.csv": model_rows}
    absent_features = [
        {"cohort": member.name, "view": view, "feature": feature}
        for member in results.cohort.pooled_cohorts
        for view, features in member.absent_features.items()
        for feature in features
    ]
    return tables | ({"absent_features.csv": absent_features} if absent_features else {})


def _resolve_model_name(results: TrainingResult, model_name: str) -> str:
    return model_name or results.models[0].estimator.name
