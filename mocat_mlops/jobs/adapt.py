"""The `adapt` job: fit a model to another site's cohort, and register it with its lineage."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.adaptation.adapter import Adapter, Site
from mocat_mlops.adaptation.metadata_update import build_adapted_info, find_mismatched_views
from mocat_mlops.adaptation.prevalence import (
    TRAINING_PREVALENCE,
    PrevalenceArgument,
    parse_prevalence,
)
from mocat_mlops.adaptation.recalibration import cross_fit_baseline
from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.adaptation import (
    UNTESTED_REASON,
    AdaptationVerdict,
    assess_adaptation,
    assess_out_of_fold,
)
from mocat_mlops.evaluation.assessment import Assessment, align_horizons, assess_model
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.export.metadata_builder import MAX_SAMPLED_ROWS
from mocat_mlops.files import compute_file_sha256
from mocat_mlops.jobs.common.adaptation_data import Source, read_adaptation_cohort
from mocat_mlops.jobs.common.adapter_factory import create_adapter
from mocat_mlops.jobs.common.cohort_predictions import predict_with_force
from mocat_mlops.jobs.common.registration import ExportRequest, open_registration
from mocat_mlops.jobs.common.report_artifacts import publish_report
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.reports.adaptation import (
    AFTER,
    BEFORE,
    AdaptationReportInput,
    build_adaptation_report,
    describe_changes,
    describe_gains,
)
from mocat_mlops.reports.document.html import Report
from mocat_mlops.reports.run_descriptions import format_conclusion_note
from mocat_mlops.settings import defaults
from mocat_mlops.settings.options import check_model_name
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.registry import Registry
from mocat_mlops.tracking.runs import get_code_version_tags, open_root_run
from mocat_mlops.tracking.store import open_store
from mocat_mlops.tracking.task_signature import TaskSignature
from mocat_mlops.tracking.training_record import TrainingRecord
from mocat_mlops.training.resources import start_workers

log = logging.getLogger(__name__)


class AdaptationResult(NamedTuple):
    version: RegisteredVersion
    outcome: Outcome
    assessments: Mapping[str, Assessment]  # keyed by BEFORE and AFTER; empty without labels
    report: Report
    report_location: str  # the report's path or URL


def adapt_model(
    parent_path: Path,
    parent_label: str,
    source: Source,
    name: str,
    with_labels: bool,
    seed: int,
    output: Path | None = None,
    prevalence: PrevalenceArgument | None = None,
    accept: Sequence[str] = (),
) -> AdaptationResult:
    """Adapt the bundle at `parent_path` to the cohort `source`, and register it as `name`.

    All input checks run before an MLflow run is opened.
    """
    check_model_name(name)
    parent = Bundle(parent_path)
    if parent.info.format == 1:
        raise MocatError(
            f"{parent_label} is a bundle of format 1, which does not hold what adapting needs."
            " Train the model again with this release, and adapt that."
        )
    site_prevalence = None
    if prevalence is not None:
        site_prevalence = parse_prevalence(prevalence, parent.info.outcome)
    record = TrainingRecord.from_store(parent.info)
    cohort = read_adaptation_cohort(source, parent.info, record, with_labels, accept=accept)
    site = cohort.site
    if site_prevalence and site.components:
        raise MocatError(
            f"{cohort.name} has labels, which decide the calibration. Omit --prevalence, or add"
            " --no-labels to adapt by the prevalence alone."
        )
    if parent.info.aligned_views and not (site_prevalence or site.components):
        site_prevalence = TRAINING_PREVALENCE  # Training validated the model on this assumption.
    parent_predictions, parent_drift = predict_with_force(parent, cohort.rows)
    adapter = create_adapter(parent_path, parent.info, site, parent_drift, seed)
    adapter = replace(adapter, prevalence=site_prevalence)

    with start_workers(1, None), open_store() as store:
        registry = Registry(store)
        registry.check_name_available(name, TaskSignature.from_metadata(parent.info))
        log.info("Adapting %s to %s.", parent_label, cohort.name)
        adapted, out_of_fold = adapter.adapt_to_site()
        info = build_adapted_info(adapter, adapted, out_of_fold)
        assessments = _assess_before_and_after(adapter, info, parent_predictions, out_of_fold)
        verdict = _compare_assessments(assessments, site)
        if verdict.verdict is Verdict.WORSE:
            gains = describe_gains(verdict, info.outcome)
            raise MocatError(
                f"Adapted to {cohort.name}, the model would be clearly worse than {parent_label} in"
                f" cross-validation: {gains}. Nothing was registered. Keep {parent_label}, or"
                " adapt with more labels."
            )
        outcome_summary = ""
        if assessments:
            outcome_summary = info.outcome.summarise_targets(site.y, deidentify=True)
        lineage_entry = {
            "parent": parent_label,
            "parent_sha256": compute_file_sha256(parent_path),
            "parent_run_id": parent.info.provenance.get("run_id", "unknown"),
            "adapted_to": cohort.name,
            "adapted_patients": str(len(set(site.groups))),
            "adapted_labels": str(len(set(site.groups[site.has_label]))),
            "adaptation": describe_changes(adapter, adapted),
            # Always set, so that none is inherited from an earlier adaptation.
            "adapted_outcome": outcome_summary,
            "adapted_prevalence": site_prevalence.description if site_prevalence else "",
            "adaptation_shortfall": verdict.shortfall or "",
        }
        params = {key: text for key, text in lineage_entry.items() if text} | {
            "name": name,
            "seed": seed,
        }
        with (
            open_root_run(
                store, f"adapt {parent_label} to {cohort.name}", params, "adaptation"
            ) as run,
            open_registration(registry) as registration,
        ):
            metrics = assessments[AFTER].flatten_metrics("cv") if assessments else {}
            parent_metrics = assessments[BEFORE].flatten_metrics("parent") if metrics else {}
            info = replace(
                info,
                name=name,
                metrics=metrics,
                provenance=_build_provenance(info, parent.info, lineage_entry) | {"run_id": run.id},
                lineage=[*info.lineage, lineage_entry],
            )
            run.log_batch(metrics=metrics | parent_metrics)

            sample_rows = cohort.rows.values[:: len(parent_predictions) // MAX_SAMPLED_ROWS + 1]
            record_files = record.build_adapted_files(
                cohort.rows, site.groups, site.has_label, cohort.identifying_values
            )
            request = ExportRequest(adapted.graph, info, run)
            registration.export_models([request], info.outcome, sample_rows, record_files)

            adapted_bundle = Bundle(registration.get_bundle_path(info.kind))
            adaptation = AdaptationReportInput(
                parent=parent_label,
                cohort=cohort.name,
                adapter=adapter,
                adapted=adapted,
                outcome=info.outcome,
                stages={
                    BEFORE: (parent_predictions, parent_drift),
                    AFTER: predict_with_force(adapted_bundle, cohort.rows),
                },
                assessments=assessments,
                verdict=verdict,
                mismatched_views=list(find_mismatched_views(adapter, adapted)),
                notes=cohort.notes,
            )
            report = replace(build_adaptation_report(adaptation), provenance=params)
            run.set_description(format_conclusion_note(report.conclusion))
            report_location, _ = publish_report(run, report, output)
            (version,) = registration.register_versions().values()
    return AdaptationResult(version, info.outcome, assessments, report, report_location)


def _assess_before_and_after(
    adapter: Adapter, info: BundleInfo, parent_predictions: Array, out_of_fold: Array
) -> dict[str, Assessment]:
    """Return the assessments on the labelled patients, or none without labels.

    The adapted model's has no coverage, because these patients set its conformal scores.
    """
    parent = adapter.info
    site = adapter.site
    if not site.components:
        return {}
    y = site.y
    groups = site.groups[site.has_label]
    adapted_outcome, parent_outcome = align_horizons([info.outcome, parent.outcome], y)
    absolute_predictions = cross_fit_baseline(
        site.components, y, out_of_fold, adapter.labelled_folds
    )
    labelled_predictions = parent_predictions[site.has_label]
    return {
        AFTER: assess_out_of_fold(
            adapted_outcome, y, out_of_fold, absolute_predictions, groups, defaults.COVERAGE
        ),
        BEFORE: assess_model(
            parent_outcome, y, labelled_predictions, groups, parent.conformal, defaults.COVERAGE
        ),
    }


def _compare_assessments(assessments: Mapping[str, Assessment], site: Site) -> AdaptationVerdict:
    if not assessments:
        return AdaptationVerdict(None, UNTESTED_REASON)
    groups = site.groups[site.has_label]
    return assess_adaptation(
        assessments[AFTER], assessments[BEFORE], site.y, groups, site.components
    )


def _build_provenance(
    info: BundleInfo, parent: BundleInfo, lineage_entry: Mapping[str, str]
) -> dict[str, str]:
    provenance = {
        **info.provenance,
        **info.outcome.get_run_params(),
        **lineage_entry,
        "test_rows": "0",
    }
    # The comparison with the null model now rests on the site's conformal scores.
    if info.conformal != parent.conformal:
        provenance["calibration_groups"] = lineage_entry["adapted_labels"]
    return provenance | {"code_version": get_code_version_tags()["code_version"]}
