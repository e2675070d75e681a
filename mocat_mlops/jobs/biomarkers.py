"""The `biomarkers` job: rank the features that a registered model depends on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.label_conversion import convert_labels
from mocat_mlops.data.split import choose_split
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.export.pipeline_loader import load_pipeline
from mocat_mlops.jobs.common.overrides import apply_overrides, build_search_spaces
from mocat_mlops.jobs.common.study_runner import PublishedReport, open_study_run
from mocat_mlops.models.base import Estimator, OutOfFold
from mocat_mlops.models.panel import Panel
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.reports.biomarkers import build_biomarker_report
from mocat_mlops.settings import defaults
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.studies.biomarkers import (
    FeatureRanking,
    choose_feature_sets,
    compute_joint_effects,
    compute_single_effects,
)
from mocat_mlops.studies.directions import compute_directions
from mocat_mlops.studies.enrichment import EnrichmentAnalyser
from mocat_mlops.studies.fold_refit import FoldModels, fit_fold_models
from mocat_mlops.studies.markers import BiomarkerResult, get_clinical_views
from mocat_mlops.studies.resampling import is_primary_metric_defined
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.training_record import TrainingRecord
from mocat_mlops.training.checkpoints import Checkpoint
from mocat_mlops.training.resources import choose_device
from mocat_mlops.training.search import compute_tuning_scores
from mocat_mlops.training.training_data import TrainingData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BiomarkerOptions:
    """The options of `mocat biomarkers`."""

    model: str = defaults.MODEL_URI
    repeats: int = defaults.RUN_COUNT
    top: int = defaults.TOP_MARKER_COUNT
    all_rows: bool = False
    gene_sets: Path | None = None
    gene_map: Path | None = None


def rank_biomarkers(
    cohort: Cohort, search: BiomarkerOptions, options: TrainingOptions, output: Path | None
) -> PublishedReport:
    """Rank the features of `search.model` by ablation on `cohort`, and publish the report."""
    path, model_label = find_bundle(search.model)
    info = Bundle(path).info
    device = choose_device(options.device)
    cancellation = CancellationToken()
    estimator = load_pipeline(path, info)[-1].set_params(device=device)

    cohort = _match_cohort_to_model(cohort, estimator, model_label)
    if "shared_with" in info.provenance and not isinstance(estimator, Panel):
        cohort = cohort.select_features(
            np.flatnonzero(np.isin(cohort.schema.columns, info.schema.columns))
        )
    features = [name for names in cohort.schema.views.values() for name in names]
    enricher = (
        EnrichmentAnalyser(search.gene_sets, search.gene_map, features)
        if search.gene_sets
        else None
    )
    if search.all_rows:
        held_out = np.zeros(len(cohort.samples), bool)
    else:
        held_out = _select_held_out_rows(cohort, info)
    data = TrainingData(cohort, held_out, options.seed)
    data.check_features(cohort)
    log.info("%s: ranking on %d of %d samples.", cohort.title, (~held_out).sum(), len(held_out))
    seeds = np.random.RandomState(options.seed).randint(2**30, size=search.repeats).tolist()

    @cache
    def refit_model(seed: int) -> FoldModels:
        return fit_fold_models(estimator, cohort, held_out, seed, cancellation)

    def measure_single_effects(seed: int) -> Checkpoint:
        return compute_single_effects(refit_model(seed), held_out, len(features))

    def measure_joint_effects(seed: int) -> Checkpoint:
        return compute_joint_effects(refit_model(seed), held_out, marker_sets)

    params = {
        "model": model_label,
        "repeats": search.repeats,
        "top": search.top,
        "seed": options.seed,
        "held_out_rows": held_out.sum(),
        "device": device,
    }
    cache_key_inputs = (info.to_json(), held_out.tobytes())
    with open_study_run(
        "biomarkers", cohort, params, cache_key_inputs, options, cancellation
    ) as study:

        def run_repeats(measure: Callable[[int], Checkpoint], title: str) -> list[Checkpoint]:
            calls = {f"{measure.__name__}-{seed}": (measure, seed) for seed in seeds}
            return study.run_in_order(calls, title)

        single_checkpoints = run_repeats(measure_single_effects, "Single features")
        ranking = FeatureRanking(cohort.schema, single_checkpoints, search.top)
        for repeat_number, predictions in enumerate(ranking.stack_repeats("predictions"), 1):
            out_of_fold = OutOfFold(predictions[~held_out])
            scores = compute_tuning_scores(cohort.outcome, cohort.y[~held_out], out_of_fold)
            metrics = {f"cv_tuning_{name}": score for name, score in scores.items()}
            study.log_fit(study.parent_run, f"repeat {repeat_number}", info.settings, metrics)

        marker_sets = choose_feature_sets(ranking, options.seed, get_clinical_views(cohort))
        joint_checkpoints = run_repeats(measure_joint_effects, "Joint effects")
        effect_signs = compute_directions(data, ranking.used_features.tolist())
        markers = BiomarkerResult(
            cohort, held_out, ranking, marker_sets, joint_checkpoints, effect_signs
        )
        study.parent_run.log_batch(
            metrics={"shared_by_two_repeats": ranking.compute_mean_overlap()}
        )
        enriched_sets = None
        if enricher:
            enriched_sets = enricher.compute_enrichment(
                ranking.top.tolist(), ranking.used_features.tolist()
            )
        return study.publish_results(
            build_biomarker_report(markers, model_label, enriched_sets), output
        )


def _match_cohort_to_model(cohort: Cohort, estimator: Estimator, model_label: str) -> Cohort:
    """Return `cohort` with the model's outcome, views and preprocessing, and all their features."""
    outcome = estimator.resolved_outcome
    views = estimator.view_names
    if (
        set(views) - set(cohort.schema.views)
        or cohort.outcome.get_task_key() != outcome.get_task_key()
    ):
        model_views = format_list(views)
        cohort_views = format_list(cohort.schema.views)
        raise MocatError(
            f"{model_label} was made for the {outcome} and the views {model_views}, but"
            f" {cohort.name} has {cohort.outcome} and {cohort_views}. Choose a --model from"
            " `mocat models list`."
        )
    view_configs = cast(list[ViewConfig], estimator.view_sizes)
    preprocessing = {config.name: config.settings for config in view_configs}
    # A panel's bundle records the filters of its selected features, not those of the whole view.
    if isinstance(estimator, Panel):
        for view, panel_settings in preprocessing.items():
            cohort_settings = cohort.get_settings(view)
            preprocessing[view] = replace(
                panel_settings,
                max_features=cohort_settings.max_features,
                min_allele_frequency=cohort_settings.min_allele_frequency,
            )
    if len(set(cohort.sites) - {""}) < 2:  # One site is already on one scale.
        for view, settings in preprocessing.items():
            if settings.correction == "align":
                preprocessing[view] = replace(settings, correction="none")
    labels = np.array(convert_labels(cohort.labels.tolist(), cohort.outcome, outcome))
    cohort = replace(
        cohort.select_views(views), preprocessing=preprocessing, outcome=outcome, labels=labels
    )
    return apply_overrides(cohort, build_search_spaces(cohort), None)


def _select_held_out_rows(cohort: Cohort, info: BundleInfo) -> NDArray[np.bool_]:
    """Return the mask of the model's test patients, or of the default test rows of a new cohort.

    No row is held out if those rows are too few to evaluate.
    """
    record = TrainingRecord.from_store(info)
    is_test_sample = np.array([sample in record.test_ids for sample in cohort.samples])
    held_out = np.isin(cohort.groups, cohort.groups[is_test_sample])
    if not record.match_ids(cohort.samples).any() or held_out.mean() > 0.5:
        seed = int(info.provenance.get("seed", defaults.SEED))
        test_fraction = None if cohort.predefined_split else defaults.HOLDOUT_FRACTION
        held_out = choose_split(cohort, seed, test_fraction).is_test
    has_several_groups = len(set(cohort.groups[held_out])) > 1
    return held_out & (
        has_several_groups and is_primary_metric_defined(cohort.outcome, cohort.y[held_out])
    )
