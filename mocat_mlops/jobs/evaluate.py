"""The `evaluate` job: external validation of models on one or several labelled cohorts."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mocat_mlops.data.catalogue import CATALOGUE
from mocat_mlops.data.loaders.source import (
    DatasetArgument,
    DirectorySource,
    ManifestSource,
    MogonetSource,
    list_pooled_cohorts,
    resolve_source,
)
from mocat_mlops.data.readers.published_score import (
    PublishedScore,
    ScoreTable,
    read_published_score,
)
from mocat_mlops.data.tables.formats import Source
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.evaluation.published_score import check_single_score
from mocat_mlops.evaluation.transfer import MIN_PATIENTS
from mocat_mlops.evaluation.transfer_units import get_survival_component
from mocat_mlops.jobs.common.batch_logger import flatten_drift_metrics
from mocat_mlops.jobs.common.report_artifacts import publish_report
from mocat_mlops.jobs.validation.cohort import CohortValidator, ValidationOptions
from mocat_mlops.jobs.validation.models import open_models
from mocat_mlops.jobs.validation.samples import RepeatedPatientFinder
from mocat_mlops.reports.document.html import Report
from mocat_mlops.reports.run_descriptions import format_conclusion_note, format_verdict_list
from mocat_mlops.reports.validation import build_validation_report
from mocat_mlops.reports.validation_results import POOLED_COHORT, VERDICT_COLUMN, ValidationStudy
from mocat_mlops.tracking.runs import escape_key, open_root_run
from mocat_mlops.tracking.store import open_store

log = logging.getLogger(__name__)


class EvaluationResult(NamedTuple):
    study: ValidationStudy
    report: Report
    report_location: str  # the report's path or URL; empty if it could not be written


def evaluate_models(
    label_by_path: Mapping[Path, str],
    datasets: Sequence[DatasetArgument],
    score_sources: Sequence[Source],
    options: ValidationOptions,
    device: str,
    output: Path | None = None,
) -> EvaluationResult:
    """Validate the bundles of `label_by_path` on each of `datasets`, and publish the report.

    A cohort that cannot be scored raises MocatError, so that no pooled estimate omits it.
    """
    models = open_models(label_by_path, device)
    dataset_by_name = _assign_cohort_names(datasets)
    first_info = next(iter(models.requested.values())).bundle.info
    if score_sources:
        check_single_score(first_info.outcome)
    scores = _read_published_scores(score_sources)
    is_pooled = len(dataset_by_name) > 1
    repeat_finder = RepeatedPatientFinder(first_info) if is_pooled else None
    validator = CohortValidator(models, scores, options, repeat_finder)
    validations = []
    for name, dataset in dataset_by_name.items():
        if is_pooled:
            log.info("Validating on %s.", name)
        try:
            validations.append(validator.validate_cohort(name, dataset))
        except MocatError as error:
            if is_pooled:
                error.args = (f"The cohort {name} cannot be evaluated. {error.args[0]}",)
            raise
    study = ValidationStudy(validations)
    _check_options_were_used(study, scores, options)

    report = replace(build_validation_report(study), provenance=_build_params(study, options))
    try:
        report_location = _log_study(study, report, output)
    except (MocatError, OSError) as error:
        report_location, _ = publish_report(None, report, output)
        log.warning("Could not log the metrics as a run. %s", error)
    return EvaluationResult(study, report, report_location)


def _assign_cohort_names(datasets: Sequence[DatasetArgument]) -> dict[str, DatasetArgument]:
    """Return each cohort by a unique name. A `cohorts:` manifest gives each that it lists."""
    named: list[tuple[str, DatasetArgument]] = []
    for dataset in datasets:
        match resolve_source(dataset, CATALOGUE):
            case ManifestSource(manifest):
                pooled_cohorts = list_pooled_cohorts(dataset)
                named += pooled_cohorts.items() if pooled_cohorts else [(manifest.name, dataset)]
            case DirectorySource(directory) | MogonetSource(directory):
                named.append((directory.resolve().name, dataset))
            case _:
                named.append((str(dataset), dataset))
    name_counts = Counter(name for name, _ in named)
    name_counts[POOLED_COHORT] += len(named) > 1
    dataset_by_name = {}
    for number, (name, dataset) in enumerate(named, 1):
        dataset_by_name[f"{name} ({number})" if name_counts[name] > 1 else name] = dataset
    return dataset_by_name


def _read_published_scores(sources: Sequence[Source]) -> dict[str, PublishedScore]:
    """Return the scores by file name, or by path if two files have the same name."""
    names = [Path(str(source)).name for source in sources]
    return {
        name if names.count(name) == 1 else str(source): read_published_score(source)
        for name, source in zip(names, sources, strict=True)
    }


def _check_options_were_used(
    study: ValidationStudy, scores: Mapping[str, PublishedScore], options: ValidationOptions
) -> None:
    """Raise MocatError for a score or a horizon that applies to no cohort, or is ambiguous."""
    validations = study.validations
    for label, score in scores.items():
        if isinstance(score, ScoreTable):
            score.check_unambiguous({item.cohort: item.samples for item in validations})
        if not any(item.scores[label] for item in validations):
            raise MocatError(
                f"{score.source}: no cohort has {MIN_PATIENTS} tested patients with a score."
                f" {study.first.cohort} has sample IDs such as"
                f" {format_list(study.first.samples, 2)}."
            )
    for horizon in options.horizons:
        if all(horizon in item.unsupported_horizons for item in validations):
            raise MocatError(
                f"The horizon {horizon:g} is past the follow-up of every cohort. Give an earlier"
                " one, in the model's time unit."
            )


def _build_params(study: ValidationStudy, options: ValidationOptions) -> dict[str, object]:
    validations = study.validations
    first = study.first
    seen_counts = [
        str(sum(item.models[label].seen_count for item in validations))
        if model.transfer[0].has_training_record
        else "unknown"
        for label, model in first.models.items()
    ]
    survivals = filter(None, (get_survival_component(item.outcome) for item in validations))
    params = {
        "model": ", ".join(first.models),
        "clinical_model": ", ".join(first.clinical_models),
        "compare": ", ".join(first.scores),
        "dataset": ", ".join(item.cohort for item in validations),
        "rows": sum(len(item.samples) for item in validations),
        "trained_on": ", ".join(seen_counts),
        "coverage": options.scoring.coverage,
        "align": "true" if options.align else "",
        "metric_horizon": ", ".join(f"{survival.horizon:g}" for survival in survivals),
    }
    return {name: value for name, value in params.items() if value}


def _log_study(study: ValidationStudy, report: Report, output: Path | None) -> str:
    """Log the metrics and the report as a run, and return the report's location.

    With one requested model, the run has its metrics, pooled if there are several cohorts. Every
    other row of metrics.csv is a child run.
    """
    first = study.first
    main_key = (study.main_label, POOLED_COHORT if study.is_pooled else first.cohort)
    drift_by_key = {
        (label, item.cohort): flatten_drift_metrics(model.drift.metrics)
        for item in study.validations
        for label, model in item.models.items()
    }
    name = f"evaluate {format_list(first.models, 3)}"
    with open_store() as store, open_root_run(store, name, report.provenance, "evaluation") as run:
        for row in study.metric_rows:
            key = label, cohort = row["model"], row["cohort"]
            metrics = _select_numbers(row) | drift_by_key.get(key, {})
            tags = {
                escape_key(column): row[column]
                for column in row
                if column.startswith(VERDICT_COLUMN)
            }
            if key == main_key and len(first.models) == 1:
                run.log_batch(metrics=metrics, tags=tags)
                continue
            child_name = f"{cohort}: {label}" if study.is_pooled else f"evaluate {label}"
            with run.open_child(child_name, {"role": "evaluated", **tags}) as child:
                child.log_batch({"model": label, "dataset": cohort}, metrics)
        verdicts = format_verdict_list(report.verdicts)
        run.set_description(f"{verdicts}\n\n{format_conclusion_note(report.conclusion)}")
        return publish_report(run, report, output)[0]


def _select_numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if not isinstance(value, str)}
