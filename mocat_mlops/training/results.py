"""The result of training: the models, and their test or cross-validated metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.split import Split
from mocat_mlops.evaluation.assessment import Assessment, assess_model, assess_predictions
from mocat_mlops.evaluation.comparison import Comparison
from mocat_mlops.evaluation.intervals import flatten_estimates
from mocat_mlops.evaluation.site_comparison import compare_with_known_site
from mocat_mlops.evaluation.training_decision import (
    TrainingDecision,
    TrainingEvidence,
    decide_training,
)
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.linear import ClinicalModel
from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Array
from mocat_mlops.settings import defaults
from mocat_mlops.training.bias_correction import estimate_bias_corrected_metrics
from mocat_mlops.training.evidence import predict_without_omics
from mocat_mlops.training.panel import TrainedPanel
from mocat_mlops.training.site_metrics import (
    Estimates,
    assess_at_new_site,
    assess_each_site,
)
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData


@dataclass(frozen=True)
class TrainingResult:
    """The trained models of one cohort. Their assessments are computed on first use."""

    cohort: Cohort
    split: Split
    data: TrainingData
    models: Sequence[TrainedModel]  # in display order, with the panel if there is one
    panel: TrainedPanel | None = None

    @property
    def metric_prefix(self) -> str:
        """The prefix of the metric names: "test" if there are test rows, and otherwise "cv"."""
        return "test" if self.split.is_test.any() else "cv"

    @property
    def assessed_mask(self) -> NDArray[np.bool_]:
        """The mask of the cohort's rows on which `assessments` are computed."""
        return self.split.is_test if self.metric_prefix == "test" else ~self.split.is_test

    @cached_property
    def titles(self) -> Mapping[str, str]:
        """Each model's display title, by `Estimator.name`, which is the key of every result."""
        return {model.estimator.name: model.estimator.title for model in self.models}

    def get_training_data(self, model: TrainedModel) -> TrainingData:
        return self.panel.data if self.panel and model is self.panel.model else self.data

    @cached_property
    def cv_assessments(self) -> Mapping[str, Assessment]:
        """The training rows' assessments, by model name. With site folds, for a new site."""
        if self.data.primary_sites is None:
            return self.patient_fold_assessments
        return {
            name: assess_at_new_site(model, self.data)
            for name, model in self._models_by_name.items()
        }

    @cached_property
    def _models_by_name(self) -> Mapping[str, TrainedModel]:
        return {model.estimator.name: model for model in self.models}

    @cached_property
    def patient_fold_assessments(self) -> Mapping[str, Assessment]:
        """The bias-corrected assessments on the tuning folds, by model name."""
        assessments = estimate_bias_corrected_metrics(self.models, self.data)
        return dict(zip(self._models_by_name, assessments, strict=True))

    @property
    def new_site_estimates(self) -> Mapping[str, Estimates]:
        """The cross-validated estimates for a new site, by model name. Empty without site folds."""
        return {
            model_name: self.cv_assessments[model_name].estimates
            for model_name in self.known_site_estimates
        }

    @property
    def known_site_estimates(self) -> Mapping[str, Estimates]:
        """The estimates for new patients of a training site. Empty without site folds."""
        if self.data.primary_sites is None:
            return {}
        # The conformal scores come from the site folds, so the patient folds' coverage is omitted.
        return {
            name: {key: value for key, value in assessment.estimates.items() if key != "coverage"}
            for name, assessment in self.patient_fold_assessments.items()
        }

    def compare_sites(self, model_name: str) -> Comparison:
        """Return the gain at a new site over a known one, for a model with known-site estimates."""
        model = self._models_by_name[model_name]
        y = self.data.y
        groups = self.data.groups
        # Both sides omit the optimism, which is the same amount in both reported estimates.
        known_site = assess_predictions(model.outcome, y, model.tuning.predictions, groups)
        return compare_with_known_site(self.cv_assessments[model_name], known_site, y, groups)

    def list_site_estimates(self, model_name: str) -> list[tuple[str, int, Estimates]]:
        """Return each site's name, sample count and cross-validated estimates for one model."""
        assessment = self.cv_assessments[model_name]
        return list(assess_each_site(assessment, self.data.y, self.data.sites, self.data.groups))

    def get_site_metrics(self, model_name: str) -> dict[str, float]:
        """Return one model's `new_site_*` and `known_site_*` metrics, if it has any."""
        new_site_metrics = flatten_estimates(
            self.new_site_estimates.get(model_name, {}), "new_site_"
        )
        known_site_metrics = flatten_estimates(
            self.known_site_estimates.get(model_name, {}), "known_site_"
        )
        return new_site_metrics | known_site_metrics

    @cached_property
    def assessments(self) -> Mapping[str, Assessment]:
        """The assessments on the test rows, or else by cross-validation, by model name.

        Only this property and `_assess_ablation` read the test rows' labels.
        """
        if self.metric_prefix == "cv":
            return self.cv_assessments
        cohort = self.cohort
        is_test = self.split.is_test
        test_rows_by_data = {
            data: data.standardise_rows(cohort.values[is_test], cohort.sites[is_test])
            for data in set(map(self.get_training_data, self.models))
        }
        assessments = {}
        for model in self.models:
            estimator = model.estimator
            outcome = model.outcome
            predictions = estimator.predict_outputs(
                test_rows_by_data[self.get_training_data(model)]
            )
            conformal = (
                outcome.compute_conformal_scores(self.data.y, model.validation)
                if estimator.is_registered()
                else ()
            )
            y = cohort.y[is_test]
            groups = cohort.groups[is_test]
            assessments[estimator.name] = assess_model(
                outcome, y, predictions, groups, conformal, defaults.COVERAGE
            )
        return assessments

    @cached_property
    def _candidate_models(self) -> dict[str, TrainedModel]:
        """The models that may be recommended, by name. The clinical model is their reference."""
        return {
            model.estimator.name: model
            for model in self.models
            if model.estimator.is_registered() and model.estimator.name != ClinicalModel.name
        }

    @property
    def _are_candidates_bias_corrected(self) -> bool:
        return self.metric_prefix == "cv" or self.data.primary_sites is not None

    @cached_property
    def candidates(self) -> Mapping[str, Assessment]:
        """The models that may be recommended, out of fold on the training rows, by name."""
        if self._are_candidates_bias_corrected:
            return {
                model_name: self.cv_assessments[model_name] for model_name in self._candidate_models
            }
        # The calibration folds suffice for the selection, and save the bias correction's time.
        return {
            model_name: assess_predictions(
                model.outcome, self.data.y, model.validation, self.data.groups
            )
            for model_name, model in self._candidate_models.items()
        }

    def _assess_ablation(self, model: TrainedModel) -> tuple[Assessment, Assessment]:
        """Return the model's assessments on the assessed rows, with and without the omics."""
        cohort = self.cohort
        data = self.get_training_data(model)
        if self.metric_prefix == "test":
            is_test = self.split.is_test
            rows = data.standardise_rows(cohort.values[is_test], cohort.sites[is_test])
            is_clinical = [config.name in cohort.clinical_views for config in data.view_configs]
            with_omics = self.assessments[model.estimator.name].predictions
            without_omics = predict_without_omics(model, rows, is_clinical)
        else:
            assert model.without_omics is not None
            with_omics = model.validation
            without_omics = model.without_omics
        y = cohort.y[self.assessed_mask]
        groups = cohort.groups[self.assessed_mask]
        return (
            assess_predictions(model.outcome, y, with_omics, groups),
            assess_predictions(model.outcome, y, without_omics, groups),
        )

    @cached_property
    def decision(self) -> TrainingDecision:
        ablated_models = self._candidate_models if ClinicalModel.name in self.assessments else {}
        evidence = TrainingEvidence(
            default_name=Ensemble.name,
            candidates=self.candidates,
            training_group_count=len(set(self.data.groups)),
            assessments=self.assessments,
            assessed_group_count=len(set(self.cohort.groups[self.assessed_mask])),
            is_cross_validated=self.metric_prefix == "cv",
            clinical_name=ClinicalModel.name,
            ablations={
                model_name: self._assess_ablation(model)
                for model_name, model in ablated_models.items()
            },
            are_candidates_bias_corrected=self._are_candidates_bias_corrected,
        )
        return decide_training(evidence)

    def build_predictions_table(self, registered_names: Mapping[str, str]) -> dict[str, list[Any]]:
        """Return a table, by column, with a row for each sample and each registered model.

        `registered_names` maps a model's name to its name in the registry.
        """
        cohort = self.cohort
        is_test = self.split.is_test
        label_columns = cohort.outcome.label_columns
        label_rows = [
            label.split(LABEL_SEPARATOR, len(label_columns) - 1) for label in cohort.labels.tolist()
        ]
        observed_columns = {
            f"observed_{name}": list(cells)
            for name, cells in zip(label_columns, zip(*label_rows, strict=True), strict=True)
        }
        tables = []
        for model in self.models:
            model_name = model.estimator.name
            if model_name not in registered_names:
                continue
            outcome = self.assessments[model_name].outcome
            predictions: Array = np.empty((len(is_test), outcome.output_count))
            predictions[~is_test] = self.cv_assessments[model_name].predictions
            if is_test.any():
                predictions[is_test] = self.assessments[model_name].predictions
            conformal = outcome.compute_conformal_scores(self.data.y, model.validation)
            confidence = predictions[:, outcome.components[0].column_slice].max(1)
            output_columns = outcome.format_output_columns(
                predictions, confidence, conformal, defaults.COVERAGE
            )
            tables.append(
                {
                    "sample": cohort.samples,
                    "model": [registered_names[model_name]] * len(is_test),
                    "split": np.where(is_test, "test", "out of fold").tolist(),
                    **observed_columns,
                    **dict(zip(outcome.output_columns, output_columns, strict=True)),
                }
            )
        return {name: [cell for table in tables for cell in table[name]] for name in tables[0]}
