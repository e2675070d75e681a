"""The tracked part of the `train` job: the searches, and the models' runs, versions and report."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.quality.accounting import SAMPLES_FILE, build_samples_table
from mocat_mlops.data.split import Split
from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.intervals import flatten_estimates
from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.jobs.common.checkpointing import TRAINING_JOB, open_resumable_run
from mocat_mlops.jobs.common.registration import ExportRequest, open_registration
from mocat_mlops.jobs.common.run_logger import RunLogger, build_tuning_metrics
from mocat_mlops.models.base import Estimator
from mocat_mlops.models.linear import ClinicalModel
from mocat_mlops.models.panel import Panel
from mocat_mlops.models.registry import list_all_models
from mocat_mlops.outcomes.base import OutputTable
from mocat_mlops.reports.document.directory import PAGE_FILE_NAME
from mocat_mlops.reports.run_descriptions import format_training_note, format_unregistered_note
from mocat_mlops.reports.sections.common import describe_untested_strata
from mocat_mlops.reports.sections.conclusion import Conclusion
from mocat_mlops.reports.sections.verdict_table import build_verdict_table
from mocat_mlops.reports.training import build_training_report
from mocat_mlops.scoring.writers import encode_delimited, write_file
from mocat_mlops.settings import defaults
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.settings.preprocessing import describe_transform
from mocat_mlops.settings.search_space import format_overrides
from mocat_mlops.tracking.clinical_model import CLINICAL_RUN_KEY
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.runs import Run, get_code_version_tags
from mocat_mlops.tracking.store import open_store
from mocat_mlops.tracking.task_signature import TaskSignature
from mocat_mlops.tracking.training_record import build_training_files
from mocat_mlops.tracking.ui_links import get_runs_route, get_version_route, save_models_view
from mocat_mlops.training.clinical import restrict_to_clinical_views
from mocat_mlops.training.linear_selection import select_linear_model
from mocat_mlops.training.panel import train_panel
from mocat_mlops.training.results import TrainingResult
from mocat_mlops.training.search import compute_tuning_scores
from mocat_mlops.training.trainer import ModelFutures, TrainedModel, Trainer
from mocat_mlops.training.training_data import TrainingData

log = logging.getLogger(__name__)

LOCAL_UI_URL = "http://127.0.0.1:5000"


@dataclass(frozen=True)
class TrainingSummary:
    """What a finished training reports to the command line and the Python API."""

    results: TrainingResult
    versions: Mapping[str, RegisteredVersion]  # by model name
    conclusion: Conclusion
    ui_command: str | None  # starts MLflow's UI; None if the store is a server
    page_urls: Mapping[str, str]  # URLs of MLflow's pages, by description
    report_location: str  # the report's path or URL
    predictions: OutputTable  # empty unless they were requested


def complete_training(
    cohort: Cohort,
    split: Split,
    trainer: Trainer,
    estimators: Sequence[Estimator],
    futures: ModelFutures,
    options: TrainingOptions,
    return_predictions: bool,
) -> TrainingSummary:
    """Train the `estimators` that are not in `futures`, and log, export and register them all."""
    data = trainer.data
    spaces = trainer.spaces
    device = trainer.device
    with ExitStack() as stack:
        store = stack.enter_context(open_store())
        registry = Registry(store)
        name = _choose_name(registry, cohort, options)
        metadata_builder = BundleMetadataBuilder(data)
        _log_cohort_summary(cohort, split, metadata_builder, device)

        provenance = _build_provenance(cohort, split, options.seed) | data.outcome.get_run_params()
        params = {**provenance, "name": name, "trials": options.trials, "device": device}
        if options.panel:
            params["panel"] = options.panel
        for view, fitted_preprocessing in metadata_builder.preprocessing.items():
            for key in (*cohort.get_settings(view).to_dict(), "kept"):
                params[f"{key}.{view}"] = fitted_preprocessing[key]
        cache_key_inputs = (
            [space.get_cache_key() for space in spaces.values()],
            cohort.schema.levels,
        )
        parent_run, checkpoints = stack.enter_context(
            open_resumable_run(
                store, f"train {cohort.name}", params, cache_key_inputs, TRAINING_JOB
            )
        )
        parent_run.log_dataset(cohort.name, provenance["data_hash"])
        stack.callback(data.cancel.set)
        record_files = build_training_files(cohort, split, metadata_builder)
        parent_run.log_files(record_files)
        parent_run.log_files({SAMPLES_FILE: encode_delimited(build_samples_table(cohort))})

        runs = RunLogger(parent_run, provenance, stack)
        trainer = replace(trainer, checkpoint_store=checkpoints, callback=runs)
        results = _train_models(cohort, split, trainer, estimators, futures, options.panel)

        log.info("Testing and exporting the models and their ensemble.")
        registration = stack.enter_context(open_registration(registry))
        for group_data, models in _group_models_by_inputs(results).items():
            group_builder = metadata_builder
            group_files = record_files
            if group_data is not data:
                group_builder = BundleMetadataBuilder(group_data)
                group_files = build_training_files(cohort, split, group_builder)
            requests = _log_models(results, models, group_builder, name, provenance, runs)
            outcome = group_builder.data.outcome
            registration.export_models(requests, outcome, group_builder.sampled_rows, group_files)
        versions = registration.register_versions()

        shortfalls = {
            model_name: draft.null_model_failure
            for model_name, draft in registration.pending_versions.items()
            if draft.null_model_failure
        }
        version_labels = {model_name: str(version) for model_name, version in versions.items()}
        conclusion = Conclusion(results, version_labels, shortfalls)
        report_params = provenance | {
            "trials": options.trials,
            "changed_settings": format_overrides(spaces),
        }
        report = build_training_report(
            conclusion, spaces, metadata_builder.preprocessing, report_params
        )
        parent_run.log_files(report.render_files())
        page_paths = _log_conclusion(parent_run, conclusion, versions)
        predictions = {}
        if options.predictions or return_predictions:
            names = {model_name: version.name for model_name, version in versions.items()}
            predictions = results.build_predictions_table(names)
        if options.predictions:
            write_file(predictions, options.predictions)

    server = store.location.server_url
    page_urls = {title: f"{server or LOCAL_UI_URL}/{path}" for title, path in page_paths.items()}
    ui_command = None if server else store.location.ui_command
    return TrainingSummary(
        results,
        versions,
        conclusion,
        ui_command,
        page_urls,
        parent_run.get_artifact_address(PAGE_FILE_NAME),
        predictions,
    )


def _group_models_by_inputs(results: TrainingResult) -> dict[TrainingData, list[TrainedModel]]:
    """Group the models by preprocessing. The panel and the clinical model each have their own."""
    models_by_data = defaultdict[TrainingData, list[TrainedModel]](list)
    for model in results.models:
        data = results.get_training_data(model)
        if isinstance(model.estimator, ClinicalModel):
            model, data = restrict_to_clinical_views(model, data, results.cohort.clinical_views)
        models_by_data[data].append(model)
    return models_by_data


def _log_models(
    results: TrainingResult,
    models: Sequence[TrainedModel],
    metadata_builder: BundleMetadataBuilder,
    base_name: str,
    provenance: Mapping[str, str],
    runs: RunLogger,
) -> list[ExportRequest]:
    """Log `models`, which were fitted to `metadata_builder.data`, and return those to register."""
    if ClinicalModel.name in results.assessments:
        provenance = {**provenance, CLINICAL_RUN_KEY: runs.get_model_run(ClinicalModel.name).id}
    requests = []
    for model in models:
        estimator = model.estimator
        outcome = model.outcome
        run = runs.get_model_run(estimator.name)
        verdicts = {
            f"added_value{added_value.ablation.component.suffix}": added_value.verdict.value
            for added_value in results.decision.added_values.get(estimator.name, ())
        }
        model_provenance = {**provenance, **outcome.get_run_params(), **verdicts, "run_id": run.id}
        info = metadata_builder.build_info(
            model, base_name + (estimator.suffix or ""), model_provenance
        )
        scores = compute_tuning_scores(outcome, results.data.y, model.tuning)
        metrics = results.assessments[estimator.name].flatten_metrics(results.metric_prefix)
        metrics |= build_tuning_metrics(scores, outcome.loss_metric) | results.get_site_metrics(
            estimator.name
        )
        params = {**info.settings, **outcome.get_run_params(), "confidence": info.confidence}
        run.log_batch(params, metrics, getattr(estimator, "loss_curves_", None))
        runs.mark_selected_trials(model)
        if estimator.is_registered():
            graph = metadata_builder.build_inference_module(model)
            requests.append(ExportRequest(graph, replace(info, metrics=metrics), run))
        else:
            run.set_description(format_unregistered_note(estimator.name))
    return requests


def _log_conclusion(
    parent_run: Run, conclusion: Conclusion, versions: Mapping[str, RegisteredVersion]
) -> dict[str, str]:
    """Log the recommended model and its metrics. Return the paths of MLflow's pages, by title."""
    results = conclusion.results
    version = versions[conclusion.model_name]
    all_estimates = conclusion.assessment.estimates
    estimates = {name: all_estimates[name] for name in conclusion.metrics if name in all_estimates}
    prefix = f"{results.metric_prefix}_"
    parent_run.log_batch(
        metrics=flatten_estimates(estimates, prefix), tags={"model_to_use": str(version)}
    )

    comparison_page = save_models_view(parent_run, [prefix + name for name in conclusion.metrics])
    links = {
        "The report": parent_run.get_artifact_route(PAGE_FILE_NAME),
        "Compare the models": comparison_page,
        f"The card of {version}": get_version_route(version),
    }
    model_names = [model.estimator.name for model in results.models]
    parent_run.set_description(
        format_training_note(
            conclusion.summary, build_verdict_table(conclusion), links, model_names
        )
    )
    return {"every run": get_runs_route(parent_run), "the models, compared": comparison_page}


def _train_models(
    cohort: Cohort,
    split: Split,
    trainer: Trainer,
    estimators: Sequence[Estimator],
    futures: ModelFutures,
    panel_size: int,
) -> TrainingResult:
    """Train `estimators`, their ensemble and best linear model, and any panel of `panel_size`."""
    panel_future = None
    if panel_size:
        panel_future = trainer.executor.submit(
            train_panel, trainer.create_worker_trainer(), panel_size
        )
    models = trainer.train_all(estimators, futures)
    models.append(select_linear_model(models, trainer.data))
    panel = panel_future.result() if panel_future else None
    if panel:
        models.append(panel.model)
    models.sort(key=lambda model: list_all_models().index(type(model.estimator)))
    for model in models:
        for note in model.estimator.iter_fit_warnings():
            log.warning(note)
    return TrainingResult(cohort, split, trainer.data, models, panel)


def _build_provenance(cohort: Cohort, split: Split, seed: int) -> dict[str, str]:
    row_count = int((~split.is_test).sum())
    group_count = len(set(cohort.groups[~split.is_test]))
    outcome_summary = cohort.outcome.summarise_targets(cohort.y[~split.is_test], deidentify=True)
    return {
        "dataset": cohort.name,
        "data_hash": cohort.compute_digest(),
        "split": split.description,
        "split_hash": split.compute_digest(),
        "train_rows": str(row_count),
        **({"train_groups": str(group_count)} if group_count < row_count else {}),
        "train_outcome": outcome_summary[:400],
        "test_rows": str(split.is_test.sum()),
        "seed": str(seed),
        "code_version": get_code_version_tags()["code_version"],
        **({"shared_with": cohort.shared_with} if cohort.shared_with else {}),
        **({"accepted_findings": "\n".join(cohort.accept)} if cohort.accept else {}),
        **({"synthetic": "true"} if cohort.synthetic else {}),
    }


def _log_cohort_summary(
    cohort: Cohort, split: Split, metadata_builder: BundleMetadataBuilder, device: str
) -> None:
    """Print the split, the outcome and each view's preprocessing."""
    training_count = (~split.is_test).sum()
    test_count = split.is_test.sum()
    unit = "patients" if len(set(cohort.groups)) == len(cohort.groups) else "samples"
    if test_count:
        design = f"{training_count} training and {test_count} test {unit} ({split.description})"
    else:
        design = f"all {training_count} {unit} train, and are cross-validated"
    log.info(
        "%s: %s, on %s.\nOutcome: %s. Features: %s.",
        cohort.title,
        design,
        device,
        cohort.outcome.summarise_targets(cohort.y),
        cohort.schema.format_sizes(),
    )
    for view, fitted_preprocessing in metadata_builder.preprocessing.items():
        steps = [describe_transform(fitted_preprocessing)]
        dropped_counts = fitted_preprocessing["dropped"]
        if dropped := ", ".join(f"{count:,} {reason}" for reason, count in dropped_counts.items()):
            features = format_count(fitted_preprocessing["kept"], "feature")
            steps.append(f"{features} kept ({dropped})")
        if fitted_preprocessing["impute"] == "knn":
            steps.append("imputed from training patients, whom every model will hold")
        log.info("View '%s': %s.", view, "; ".join(steps))
    for warning in describe_untested_strata(cohort, split.is_test):
        log.warning(warning)


def _choose_name(registry: Registry, cohort: Cohort, options: TrainingOptions) -> str:
    """Return the base name of the registered models. Raise if another task has that name."""
    views_by_model = {model: list(cohort.schema.views) for model in list_all_models()}
    views_by_model[ClinicalModel] = list(cohort.clinical_views)
    task_by_suffix = {
        model.suffix or "": TaskSignature(model.name, cohort.outcome, views)
        for model, views in views_by_model.items()
        if views and model.is_registered() and (model is not Panel or options.panel)
    }
    name = options.name or defaults.MODEL_NAME
    if not options.name:
        if cohort.synthetic:
            reason: str | None = "synthetic data never takes the default name"
        else:
            reason = _find_first_name_conflict(registry, name, task_by_suffix)
        if reason:
            slug = re.sub(r"[^\w-]+", "-", cohort.name)[:80]
            name = f"{name}-{slug}"
            log.info("Registering as '%s', because %s.", name, reason)
    for suffix, task in task_by_suffix.items():
        registry.check_name_available(name + suffix, task)
    return name


def _find_first_name_conflict(
    registry: Registry, name: str, task_by_suffix: Mapping[str, TaskSignature]
) -> str | None:
    for suffix, task in task_by_suffix.items():
        if conflict := registry.find_name_conflict(name + suffix, task):
            return conflict
    return None
