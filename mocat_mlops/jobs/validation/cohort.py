"""The validation of models and their comparators on one cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.source import DatasetArgument
from mocat_mlops.data.readers.published_score import PublishedScore, SampleScores, Signature
from mocat_mlops.environment import suppress_repeated_messages
from mocat_mlops.evaluation.assessment import Assessment, align_horizons, assess_model
from mocat_mlops.evaluation.patient_data import PatientData, extract_clinical_variables
from mocat_mlops.evaluation.transfer import OmicsReferences, assess_transfer
from mocat_mlops.evaluation.transfer_surrogate import predict_clinical_surrogate
from mocat_mlops.jobs.common.cohort_input import disable_reader_messages
from mocat_mlops.jobs.common.cohort_predictions import (
    CohortPredictions,
    log_excluded_samples,
    predict_cohort,
)
from mocat_mlops.jobs.validation import references
from mocat_mlops.jobs.validation.comparators import iter_evidence, validate_score
from mocat_mlops.jobs.validation.models import OpenedModels, has_omics, list_clinical_inputs
from mocat_mlops.jobs.validation.samples import (
    RepeatedPatientFinder,
    select_test_samples,
    warn_of_seen_patients,
)
from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.validation_results import ValidatedComparator, ValidatedModel, Validation
from mocat_mlops.scoring.predict import ScoringOptions


@dataclass(frozen=True)
class ValidationOptions:
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    horizons: Sequence[float] = ()  # of the survival metrics, in the first model's time unit
    align: bool = False


class ScoredModel(NamedTuple):
    bundle: Bundle  # as aligned, if it is
    predicted: CohortPredictions
    aligned_views: Sequence[str] | None
    clinical_label: str | None
    seen_count: int  # of the cohort's samples, also those that are not tested


@dataclass(frozen=True)
class CohortValidator:
    """Validates the same models on each cohort of a study."""

    models: OpenedModels
    published_scores: Mapping[str, PublishedScore]  # by label
    options: ValidationOptions
    # None for a single cohort. With several, a horizon may also be past one cohort's follow-up.
    repeat_finder: RepeatedPatientFinder | None

    @suppress_repeated_messages()  # Each model reads and checks the cohort again.
    def validate_cohort(self, name: str, dataset: DatasetArgument) -> Validation:
        scored = {label: self._score_model(label, dataset) for label in self.models.requested}
        first_label, first_model = next(iter(scored.items()))
        first = first_model.predicted
        repeats = self.repeat_finder.add_cohort(name, first) if self.repeat_finder else {}
        samples, left_out = select_test_samples(
            [item.predicted for item in scored.values()], repeats
        )
        log_excluded_samples(left_out, first.exclusions)
        first = first.select_samples(samples)
        # Each model's own `y` is in its own time unit, and all are assessed in the first one's.
        scored = {
            label: model._replace(
                predicted=replace(model.predicted.select_samples(samples), y=first.y)
            )
            for label, model in scored.items()
        }

        clinical = {
            label: predicted
            for label, bundle in self.models.clinical.items()
            if (predicted := references.predict_clinical_model(bundle, dataset, samples))
        }
        bundles = {label: model.bundle for label, model in scored.items()}
        bundles |= {label: self.models.clinical[label] for label in clinical}
        predictions = {label: model.predicted.predictions for label, model in scored.items()}
        predictions |= {label: predicted.predictions for label, predicted in clinical.items()}
        horizons = self._list_supported_horizons(bundles[first_label].info.outcome, first.y)
        assessments = self._assess_models(bundles, predictions, first, horizons)

        clinical_by_model = {
            label: assessments.get(model.clinical_label or "") for label, model in scored.items()
        }
        models = {
            label: self._validate_model(model, assessments[label], clinical_by_model[label])
            for label, model in scored.items()
        }
        # The first model may be a panel, which lacks some of the clinical variables.
        source_label = first_model.clinical_label or ""
        source_info = bundles[source_label if source_label in clinical else first_label].info
        source_values = clinical[source_label].values if source_label in clinical else first.values
        variables = extract_clinical_variables(
            source_info.schema, source_values, list_clinical_inputs(source_info)
        )
        sites = first.subgroups.get("site", np.full(len(samples), ""))
        patients = PatientData(first.y, first.groups, sites, variables, first.subgroups)

        has_seen_patients = any(model.has_seen_patients for model in models.values())
        clinical_models: dict[str, ValidatedComparator | None] = dict.fromkeys(self.models.clinical)
        for label, predicted in clinical.items():
            evidence = list(iter_evidence(assessments[label], patients, has_seen_patients))
            clinical_models[label] = ValidatedComparator(
                assessments[label], evidence, predicted.empty_row_count, predicted.absent_features
            )
        scores = {
            label: validate_score(
                values, patients, models[first_label], clinical_by_model[first_label]
            )
            for label, values in self._compute_scores(name, dataset, samples).items()
        }
        notes = [f"{exclusion.format_summary()}." for exclusion in first.exclusions]
        return Validation(
            name,
            samples,
            patients,
            models,
            left_out,
            self.options.scoring.coverage,
            first.strata,
            [*notes, *first.findings],
            clinical_models,
            scores,
            unsupported_horizons=sorted(set(self.options.horizons) - set(horizons)),
        )

    def _score_model(self, label: str, dataset: DatasetArgument) -> ScoredModel:
        model = self.models.requested[label]
        bundle = model.bundle
        aligned_views = None
        if self.options.align:
            # Alignment imports torch, which a validation otherwise does not need.
            from mocat_mlops.jobs.validation.alignment import align_model

            bundle, aligned_views = align_model(model, dataset)
        predicted = predict_cohort(bundle, model.record, dataset, self.options.scoring)
        warn_of_seen_patients(predicted, label)
        seen_count = int(predicted.is_seen.sum())
        return ScoredModel(bundle, predicted, aligned_views, model.clinical_label, seen_count)

    def _list_supported_horizons(self, outcome: Outcome, y: Targets) -> Sequence[float]:
        """Return the requested horizons, less any past the follow-up of one of several cohorts."""
        if not (self.repeat_finder and (match := outcome.find_component(Survival))):
            return self.options.horizons
        _, observed_y = match[0].select_labelled_rows(y)
        follow_up = observed_y[:, 0].max(initial=0)
        return [horizon for horizon in self.options.horizons if not horizon >= follow_up]

    def _assess_models(
        self,
        bundles: Mapping[str, Bundle],
        predictions: Mapping[str, Array],
        rows: CohortPredictions,
        horizons: Sequence[float],
    ) -> dict[str, Assessment]:
        """Assess every model on `rows`, at the same horizons: by default, the first model's."""
        outcomes = align_horizons([bundle.info.outcome for bundle in bundles.values()], rows.y)
        first_outcome = outcomes[0].with_metric_horizons(horizons, rows.y)
        if not horizons and (match := first_outcome.find_component(Survival)):
            limit = min(outcome.max_horizon or 0 for outcome in outcomes)
            horizons = [horizon for horizon in match[1].metric_horizons if horizon <= limit]
        return {
            label: assess_model(
                outcome.with_metric_horizons(horizons, rows.y),
                rows.y,
                predictions[label],
                rows.groups,
                bundle.info.conformal,
                self.options.scoring.coverage,
            )
            for (label, bundle), outcome in zip(bundles.items(), outcomes, strict=True)
        }

    def _validate_model(
        self, model: ScoredModel, assessment: Assessment, clinical: Assessment | None
    ) -> ValidatedModel:
        bundle, predicted, *_ = model
        had_labels = bool(predicted.is_seen_with_label.any())
        transfer = assess_transfer(
            assessment,
            predicted.y,
            predicted.groups,
            recorded_metrics=bundle.info.metrics,
            coverage=self.options.scoring.coverage,
            omics_references=_assess_omics_references(model, assessment.outcome, clinical),
            is_training_data=had_labels,
            has_training_record=predicted.has_training_record,
            is_refused_by_scoring=bool(predicted.drift.rejections),
        )
        return ValidatedModel(
            bundle.info,
            assessment,
            predicted.drift,
            bool(predicted.is_seen.any()),
            had_labels,
            transfer,
            has_omics(bundle.info),
            bool(list_clinical_inputs(bundle.info)),
            model.aligned_views,
            model.clinical_label,
            model.seen_count,
        )

    def _compute_scores(
        self, name: str, dataset: DatasetArgument, samples: Sequence[str]
    ) -> dict[str, SampleScores]:
        # A signature may have features that no model has, so it needs the whole cohort.
        read_whole_cohort = cache(disable_reader_messages()(partial(open_cohort, dataset)))
        return {
            label: score.compute_scores(read_whole_cohort(), samples, self.options.scoring.force)
            if isinstance(score, Signature)
            else score.get_scores(name, samples)
            for label, score in self.published_scores.items()
        }


def _assess_omics_references(
    model: ScoredModel, outcome: Outcome, clinical: Assessment | None
) -> OmicsReferences | None:
    """Return None unless the model has omics, and the cohort has clinical variables to beat."""
    bundle, predicted, *_ = model
    clinical_values = predicted.values[:, references.mark_clinical_columns(bundle)]
    has_clinical = clinical or references.has_enough_clinical_values(clinical_values)
    if not (has_clinical and has_omics(bundle.info)):
        return None

    def assess_reference(predictions: Array) -> Assessment:
        return assess_model(outcome, predicted.y, predictions, predicted.groups, (), 0)

    without_omics = references.predict_without_omics(bundle, predicted.values)
    if clinical:
        return OmicsReferences(assess_reference(without_omics), clinical, is_surrogate=False)
    surrogate = predict_clinical_surrogate(
        outcome, predicted.predictions, without_omics, clinical_values
    )
    return OmicsReferences(assess_reference(without_omics), assess_reference(surrogate))
