"""Creating the `Adapter` of a bundle, for `adapt` and `evaluate --align`."""

from pathlib import Path

from mocat_mlops.adaptation.adapter import Adapter, Site
from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.value_scale import mark_outside_domain
from mocat_mlops.errors import MocatError
from mocat_mlops.export.pipeline_loader import load_pipeline
from mocat_mlops.limits import MIN_SHIFT_ROWS
from mocat_mlops.models.heads import InferenceModule
from mocat_mlops.scoring.drift_summary import FileDrift


def create_adapter(
    path: Path, info: BundleInfo, site: Site, drift: FileDrift, seed: int
) -> Adapter:
    """Return the adapter of the bundle at `path`. Raise if a rejected view cannot be aligned."""
    preprocessor, estimator = load_pipeline(path, info)
    graph = InferenceModule(preprocessor.module_, estimator.calibrate_head(estimator.head_)).eval()
    rejections = dict(drift.rejections)
    if drift.incomplete_views and not site.components:
        view = next(iter(drift.incomplete_views))
        raise MocatError(
            f"{rejections[view]} Without labels, adapting cannot make up for those features: give"
            " labels, or train on the shared features with `mocat train --shared-with COHORT`."
        )
    for view, column_slice in info.schema.slices.items():
        transform = info.preprocessing[view]["transform"]
        if mark_outside_domain(site.rows[:, column_slice], transform) is not None:
            rejections.setdefault(view, f"View '{view}' has values that its transform cannot take.")
    adapter = Adapter(info, graph, estimator.calibration, site, list(rejections), seed)
    uncorrectable = [
        reason for view, reason in rejections.items() if view not in adapter.alignable_views
    ]
    if uncorrectable:
        raise MocatError(
            f"{uncorrectable[0]} Adapting cannot correct that: it aligns only an assay that"
            f" {MIN_SHIFT_ROWS} of the patients have, and never categories, genotypes or"
            " clinical variables. Give the view as in training, or leave it out."
        )
    return adapter
