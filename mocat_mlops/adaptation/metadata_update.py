"""The bundle metadata of an adapted model, with drift checks fitted to the new site."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mocat_mlops.adaptation.adapter import AdaptedModel, Adapter
from mocat_mlops.adaptation.prevalence import adjust_decision_rules
from mocat_mlops.adaptation.recalibration import update_outcome_for_site
from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.drift.dispersion import fit_dispersion
from mocat_mlops.drift.row_drift import fit_thresholds
from mocat_mlops.export.drift_reference import (
    compute_explained_fraction,
    recentre_reference,
    standardise_view,
)
from mocat_mlops.export.metadata_builder import fit_encoded_scale
from mocat_mlops.outcomes.base import Array
from mocat_mlops.preprocessing.modules import ViewPreprocessing
from mocat_mlops.stored_format import encode_record

# The fraction of the training variance on the reference axes below which no loss can be detected.
MIN_STRUCTURE = 0.15


def build_adapted_info(adapter: Adapter, adapted: AdaptedModel, out_of_fold: Array) -> BundleInfo:
    """Return the metadata of `adapted`. Its name, provenance and metrics are still the parent's."""
    info = adapter.info
    site = adapter.site
    graph = adapted.graph
    outcome, conformal = update_outcome_for_site(
        info.outcome, info.conformal, site.components, site.y, out_of_fold
    )
    if adapted.prevalence_intercepts is not None:
        outcome, conformal = adjust_decision_rules(
            outcome, conformal, adapted.prevalence_intercepts
        )

    thresholds = dict(info.usual)
    references = dict(info.shift)
    preprocessing = dict(info.preprocessing)
    for name, view in zip(info.views, graph.preprocessing.views, strict=True):
        if name in adapter.shifted_views:
            thresholds[name], references[name] = _fit_drift_checks(adapter, name, view)
            preprocessing[name] = preprocessing[name] | view.get_summary()
    model_settings = {
        key: setting for key, setting in info.settings.items() if key not in adapter.calibration
    }
    return replace(
        info,
        outcome=outcome,
        conformal=conformal,
        settings=model_settings | dict(adapted.calibration),
        confidence=str(graph.head.calibrator.confidence),
        used=np.flatnonzero(
            graph.preprocessing.find_used_inputs(graph.head.feature_masks)
        ).tolist(),
        preprocessing=preprocessing,
        usual=thresholds,
        shift=references,
    )


def find_mismatched_views(adapter: Adapter, adapted: AdaptedModel) -> Iterator[str]:
    """Yield each aligned view whose features are not correlated as they were in training."""
    for name, view in zip(adapter.info.views, adapted.graph.preprocessing.views, strict=True):
        if name in adapted.alignments:
            reference = adapter.info.shift_references[name]
            rows, _ = standardise_view(view, adapter.get_raw_values(name), adapter.site.groups)
            expected = reference.explained_fraction
            if (
                expected > MIN_STRUCTURE
                and compute_explained_fraction(reference, rows) < expected / 5
            ):
                yield name


def _fit_drift_checks(
    adapter: Adapter, name: str, view: ViewPreprocessing
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the stored `DriftThresholds` and `ShiftReference` of the view `name` at the site."""
    info = adapter.info
    reference = info.shift_references[name]
    rows, has_view = standardise_view(view, adapter.get_raw_values(name), adapter.site.groups)
    raw = adapter.get_raw_values(name)[has_view]
    statistics = view(torch.tensor(raw))[2].numpy()
    # A small site may lack the outliers that the parent's thresholds allow for.
    thresholds = fit_thresholds(statistics, statistics, raw).extend_to_cover(
        info.drift_thresholds[name]
    )
    # Without labels, the tertiles of the first axis replace the strata.
    coordinates = rows.scores @ reference.basis[:1].sum(0)
    strata = (3 * coordinates.argsort().argsort() // len(coordinates)).astype(str)
    scale = fit_encoded_scale(
        info.schema.select_views(name), view.transform, raw, strata, rows.groups
    )
    dispersion = fit_dispersion(statistics[:, 0], strata, rows.groups)
    stored_thresholds = encode_record(replace(thresholds, scale=scale, dispersion=dispersion))
    return stored_thresholds, encode_record(recentre_reference(reference, view, rows))
