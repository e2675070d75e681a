"""Construction of a bundle's metadata: its schema, drift references and mean gradients."""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.assay_detection import omits_undetected_features
from mocat_mlops.data.core.name_hashes import ANY_NAME
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.drift import row_drift
from mocat_mlops.drift.dispersion import fit_dispersion
from mocat_mlops.drift.scale_shift import fit_scale
from mocat_mlops.drift.value_ranges import ValueRange, fit_value_range
from mocat_mlops.export.drift_reference import fit_reference, standardise_view
from mocat_mlops.export.feature_weights import fit_feature_weights
from mocat_mlops.models.heads import InferenceModule
from mocat_mlops.outcomes.base import Groups, Outcome
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE
from mocat_mlops.settings.preprocessing import is_clinical_view, list_clinical_views
from mocat_mlops.stored_format import encode_record
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData

MAX_SAMPLED_ROWS = 1000
# It is small because the fused network retains each row's distance to every training patient.
GRADIENT_BATCH_SIZE = 64


class BundleMetadataBuilder:
    """Builds the metadata of the models of one training run, which share their preprocessing."""

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self.module = data.preprocessor.module_
        self.column_indices = self.module.inputs.numpy()
        self.schema = data.schema.select_features(self.column_indices)
        # An evenly spaced sample of rows is enough for the checks and summaries.
        self._row_sample = slice(None, None, len(data.rows) // MAX_SAMPLED_ROWS + 1)
        self.sampled_rows = data.rows[self._row_sample].take(self.column_indices, 1)
        self.preprocessing = {
            config.name: config.settings.to_dict() | view.get_summary()
            for config, view in zip(data.view_configs, self.module.views, strict=True)
        }
        for view in self.preprocessing.keys() & data.alignments.keys():
            self.preprocessing[view]["reference_site"] = data.alignments[view].reference_site

    def build_inference_module(self, model: TrainedModel) -> InferenceModule:
        """Return the preprocessing and the calibrated head of `model` as one module."""
        return InferenceModule(
            self.module, model.estimator.calibrate_head(model.estimator.head_)
        ).eval()

    @cached_property
    def _thresholds(self) -> dict[str, dict[str, Any]]:
        """The encoded `DriftThresholds` of each view.

        They use out-of-fold statistics, because in-sample rows always appear typical.
        """
        data = self.data
        folds = data.calibration_folds
        fold_outputs = [
            preprocessing.transform_rows(folds.rows, fold.valid)[1:]
            for fold, preprocessing in zip(folds.folds, folds.preprocessing, strict=True)
        ]
        presence, statistics = map(folds.merge_results, zip(*fold_outputs, strict=True))
        _, sample_presence, sample_statistics = self.module(torch.from_numpy(self.sampled_rows))
        thresholds_by_view = {}
        for view_index, (view, column_slice) in enumerate(self.schema.slices.items()):
            row_indices = np.flatnonzero(presence[:, view_index])
            subset_indices = row_indices[:: len(row_indices) // MAX_SAMPLED_ROWS + 1]
            raw_values = data.rows[np.ix_(subset_indices, self.column_indices[column_slice])]
            strata = data.outcome.assign_strata(data.y[subset_indices])
            groups = data.groups[subset_indices]
            has_view = sample_presence[:, view_index] > 0
            in_sample_statistics = sample_statistics[has_view, view_index].numpy()
            thresholds = row_drift.fit_thresholds(
                statistics[row_indices, view_index], in_sample_statistics, raw_values
            )
            transform = self.preprocessing[view]["transform"]
            scale = fit_encoded_scale(
                self.schema.select_views(view), transform, raw_values, strata, groups
            )
            dispersion = fit_dispersion(statistics[subset_indices, view_index, 0], strata, groups)
            # A fold has fewer rows than the final model, so its distances are too large, and the
            # in-sample distances are too small. New patients lie between the two.
            sample_indices = np.arange(len(data.rows))[self._row_sample][has_view.numpy()]
            sample_strata = data.outcome.assign_strata(data.y[sample_indices])
            dispersion += fit_dispersion(
                in_sample_statistics[:, 0], sample_strata, data.groups[sample_indices]
            )
            thresholds = replace(
                thresholds, scale=scale, dispersion=dispersion, ranges=self._fit_ranges(view)
            )
            thresholds_by_view[view] = encode_record(thresholds)
        return thresholds_by_view

    def _fit_ranges(self, view: str) -> dict[str, ValueRange] | None:
        """Return the range of each numeric variable, or None if `view` is an assay."""
        settings = next(config.settings for config in self.data.view_configs if config.name == view)
        levels = self.schema.get_coding(view).levels
        if not (is_clinical_view(view, settings) or (levels and settings.role == "auto")):
            return None
        ranges = {}
        column_indices = self.column_indices[self.schema.slices[view]]
        for name, column_index in zip(self.schema.views[view], column_indices, strict=True):
            values = self.data.rows[:, column_index]
            if name not in levels and (bounds := fit_value_range(values, self.data.groups)):
                ranges[name] = bounds
        return ranges

    @cached_property
    def _codings(self) -> dict[str, dict[str, Any]]:
        codings = dict(self.schema.codings)
        for view, column_slice in self.data.schema.slices.items():
            features = self.data.schema.views[view]
            coding = self.schema.get_coding(view)
            if omits_undetected_features(features, coding.layout, self.data.rows[:, column_slice]):
                coding = codings[view] = replace(coding, omits_undetected=True)
            # A dropped variant, mutation or taxon may be one patient's, so no name is stored.
            thresholds = self._thresholds[view]
            is_discrete_assay = thresholds["discrete"] and thresholds["ranges"] is None
            if coding.dropped_features and (
                coding.alleles or coding.omits_undetected or is_discrete_assay
            ):
                codings[view] = replace(coding, dropped_features=ANY_NAME)
        return {view: encode_record(coding) for view, coding in codings.items()}

    @cached_property
    def _references(self) -> dict[str, dict[str, Any]]:
        """The encoded `ShiftReference` of each continuous assay.

        Other views have none: a category, a genotype or an age means the same at every lab.
        """
        data = self.data
        clinical_names = list_clinical_views(
            {config.name: config.settings for config in data.view_configs}
        )
        strata = data.outcome.assign_strata(data.y)[self._row_sample]
        groups = data.groups[self._row_sample]
        are_classes = isinstance(data.outcome, Classification)
        starts = accumulate(self.module.widths, initial=0)
        references = {}
        for (name, column_slice), view, start in zip(
            self.schema.slices.items(), self.module.views, starts, strict=False
        ):
            coding = self.schema.get_coding(name)
            is_discrete = self._thresholds[name]["discrete"] or coding.levels or coding.alleles
            if name in clinical_names or is_discrete or not view.feature_count:
                continue
            rows, has_view = standardise_view(view, self.sampled_rows[:, column_slice], groups)
            if reference := fit_reference(view, start, rows, strata[has_view], are_classes):
                references[name] = encode_record(reference)
        return references

    def build_info(
        self, trained: TrainedModel, name: str, provenance: dict[str, str]
    ) -> BundleInfo:
        """Return the metadata of `trained`, with empty `metrics`."""
        estimator = trained.estimator
        head = self.build_inference_module(trained).head
        outcome = trained.outcome
        return BundleInfo(
            name=name,
            kind=estimator.name,
            outcome=outcome,
            views={view: list(features) for view, features in self.schema.views.items()},
            used=np.flatnonzero(self.module.find_used_inputs(head.feature_masks)).tolist(),
            confidence=str(head.calibrator.confidence),
            holds_patients=estimator.holds_patients or self.module.holds_patients,
            settings=dict(trained.settings),
            variants=list(trained.variants),
            metrics={},
            provenance=provenance,
            codings=self._codings,
            preprocessing=self.preprocessing,
            usual=self._thresholds,
            shift=self._references,
            conformal=outcome.compute_conformal_scores(self.data.y, trained.validation),
            members={
                member.estimator.name: {"settings": member.settings, "variants": member.variants}
                for member in trained.members
            },
        )


def fit_encoded_scale(
    view: Schema, transform: str, raw_values: NDArray[np.float32], strata: Groups, groups: Groups
) -> dict[str, Any] | None:
    """Return the encoded `ScaleReference` of `view`, or None if its scale cannot be checked."""
    # Counts are normalised by each sample's depth, so their scale affects no prediction.
    if transform == "counts":
        return None
    is_numeric = ~np.isin(range(raw_values.shape[1]), list(view.levels))
    scale = fit_scale(raw_values, np.flatnonzero(is_numeric), strata, groups)
    return encode_record(scale) if scale else None


def compute_mean_gradients(
    module: InferenceModule, outcome: Outcome, rows: NDArray[np.float32]
) -> dict[str, Any]:
    """Return the model's linearisation, with which explanations select features to occlude."""
    sampled_rows = torch.from_numpy(rows[:ROW_BATCH_SIZE])
    gradient_sums = [
        _sum_gradients(module, outcome, batch) for batch in sampled_rows.split(GRADIENT_BATCH_SIZE)
    ]
    slopes = torch.stack(gradient_sums).sum(0) / len(sampled_rows)
    input_indices, imputed_scores = module.preprocessing.get_sources_and_medians()
    return {
        "inputs": input_indices.tolist(),
        "hidden": imputed_scores.double().round(decimals=3).tolist(),
        "slopes": [[float(f"{slope:.3g}") for slope in row.tolist()] for row in slopes],
        **fit_feature_weights(module.preprocessing, outcome, torch.from_numpy(rows), slopes),
    }


def _sum_gradients(module: InferenceModule, outcome: Outcome, rows: torch.Tensor) -> torch.Tensor:
    """Return the evidence's gradients summed over `rows`, as [outputs, standardised columns]."""
    views, presence, _ = module.preprocessing(rows)
    leaves = [view.requires_grad_() for view in views]
    predictions = module.head(leaves, presence)[0]
    gradient_sums = []
    for output_index in range(predictions.shape[1]):
        evidence = outcome.objective.compute_evidence(predictions, output_index).sum()
        gradients = torch.autograd.grad(evidence, leaves, retain_graph=True, materialize_grads=True)
        gradient_sums.append(torch.cat(gradients, 1).nan_to_num(0, 0, 0).sum(0))
    return torch.stack(gradient_sums)
