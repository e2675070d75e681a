"""`evaluate --align`: a temporary adaptation of a model to one cohort, without its labels."""

from dataclasses import replace

from mocat_mlops.adaptation.metadata_update import build_adapted_info
from mocat_mlops.adaptation.prevalence import TRAINING_PREVALENCE
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.loaders.source import DatasetArgument
from mocat_mlops.errors import MocatError
from mocat_mlops.export.metadata_builder import MAX_SAMPLED_ROWS, compute_mean_gradients
from mocat_mlops.export.onnx_tracing import trace_models
from mocat_mlops.export.writer import export_bundle
from mocat_mlops.jobs.common.adaptation_data import read_adaptation_cohort
from mocat_mlops.jobs.common.adapter_factory import create_adapter
from mocat_mlops.jobs.common.cohort_input import disable_reader_messages
from mocat_mlops.jobs.common.cohort_predictions import predict_with_force
from mocat_mlops.jobs.validation.models import OpenedModel
from mocat_mlops.settings import defaults
from mocat_mlops.tracking.location import StoreLocation
from mocat_mlops.tracking.staging import create_staging_directory
from mocat_mlops.training.resources import start_workers


def align_model(model: OpenedModel, dataset: DatasetArgument) -> tuple[Bundle, list[str]]:
    """Return the bundle of `adapt --no-labels --prevalence training`, and its aligned views.

    Nothing is registered, and no file remains.
    """
    info = model.bundle.info
    if info.format == 1:
        raise MocatError(
            f"--align needs more than {info.name}, a bundle of format 1, holds. Train it again."
        )
    with disable_reader_messages():
        cohort = read_adaptation_cohort(dataset, info, model.record, with_labels=False)
    _, drift = predict_with_force(model.bundle, cohort.rows)
    # A validation also tests input that scoring would reject and that alignment cannot correct.
    correctable_rejections = {
        view: reason
        for view, reason in drift.rejections.items()
        if view in info.shift and view not in drift.incomplete_views
    }
    drift = replace(drift, rejections=correctable_rejections, incomplete_views=frozenset())
    adapter = create_adapter(model.path, info, cohort.site, drift, defaults.SEED)
    adapter = replace(adapter, prevalence=TRAINING_PREVALENCE)
    with start_workers(1, None):
        adapted, out_of_fold = adapter.adapt_to_site()
        if not adapted.alignments:
            return model.bundle, []
        aligned_info = build_adapted_info(adapter, adapted, out_of_fold)
        sample_rows = cohort.rows.values[:: len(cohort.rows.samples) // MAX_SAMPLED_ROWS + 1]
        gradients = compute_mean_gradients(adapted.graph, info.outcome, sample_rows)
        with create_staging_directory(StoreLocation.from_environment().staging_root) as directory:
            (proto,) = trace_models([adapted.graph], info.output_names, directory)
            path = directory / "aligned.onnx"
            export_bundle(proto, adapted.graph, aligned_info, sample_rows, path, gradients)
            return Bundle(path, model.bundle.device), list(adapted.alignments)
