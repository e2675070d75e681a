"""The trainer, which tunes, refits, calibrates and ensembles models, independently of MLflow."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.omics_permutation import draw_donor_indices
from mocat_mlops.models.base import Estimator, Hyperparameters, OutOfFold
from mocat_mlops.models.clinical_blend import ClinicalBlend
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.linear import ClinicalModel
from mocat_mlops.models.permuted_folds import PermutedOmicsFolds
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.parallel.executors import SerialExecutor, broadcast_value
from mocat_mlops.parallel.memory import trim_heap
from mocat_mlops.settings.search_space import EMPTY_SEARCH_SPACE, SearchSpace
from mocat_mlops.training.calibration import fit_stacked_calibration
from mocat_mlops.training.checkpoints import CheckpointStore
from mocat_mlops.training.mixture import Mixture
from mocat_mlops.training.search import Trial, derive_trial_seed, run_search
from mocat_mlops.training.training_data import TrainingData

log = logging.getLogger(__name__)

MAX_BUNDLE_BYTES = 2e9


class SearchFailedError(MocatError):
    """Every trial failed."""


class TrainerCallback:
    """Receives a trainer's progress events. This base class ignores them."""

    def handle_search_start(self, estimator: Estimator, trials: int) -> None: ...

    def handle_trial_end(self, estimator: Estimator, trial: Trial) -> None: ...

    def handle_refit_start(self, estimator: Estimator) -> None: ...


@dataclass(frozen=True)
class TrainedModel:
    """A fitted estimator, with its search history and its calibrated out-of-fold predictions."""

    estimator: Estimator  # fitted on all training rows
    outcome: Outcome  # with the thresholds and cut points fitted to `validation`
    settings: Hyperparameters
    tuning: OutOfFold  # optimistic, because these folds selected the settings
    validation: Array  # on the calibration folds
    trials: Sequence[Trial] = ()  # the successful ones, best first
    variants: Sequence[Hyperparameters] = ()  # the searched settings of the other averaged trials
    members: Sequence[TrainedModel] = ()
    alternatives: Sequence[TrainedModel] = ()  # the models from which the only member was selected
    clinical_predictions: Array | None = None  # on the tuning folds, if blended in
    # On the tuning folds with the final calibration, if the calibration folds are by site.
    known_site_predictions: Array | None = None
    without_omics: Array | None = None  # `validation` with permuted omics, given a clinical view


ModelFutures = Mapping[Estimator, Future[TrainedModel]]


class _Selection(NamedTuple):
    """What a finished search selects, all on the tuning folds."""

    estimator: Estimator  # without `settings`
    ranked_trials: Sequence[Trial]
    selected_trials: Sequence[Trial]
    settings: Hyperparameters
    variants: Sequence[Hyperparameters]
    tuning: OutOfFold  # with `blend`, but without calibration
    blend: ClinicalBlend | None
    clinical_predictions: Array | None


class _PendingModel(NamedTuple):
    """A tuned model whose refit and validation are submitted to the executor."""

    selection: _Selection
    refit: Future[Estimator]
    validation_folds: Folds
    validation: Future[list[OutOfFold]] | None  # None if the tuning predictions are reused


@dataclass(frozen=True)
class Trainer:
    """Trains estimators on `data`, with up to `trials` trials in each search."""

    data: TrainingData
    spaces: Mapping[str, SearchSpace]  # by the name of each model that has settings
    trials: int
    seed: int
    device: str = "cpu"
    executor: Executor = field(default_factory=SerialExecutor)
    checkpoint_store: CheckpointStore | None = None
    callback: TrainerCallback = field(default_factory=TrainerCallback)

    def _get_search_space(self, estimator: Estimator) -> SearchSpace:
        return self.spaces[estimator.name] if estimator.get_setting_specs() else EMPTY_SEARCH_SPACE

    def _bind_estimator(self, estimator: Estimator) -> Estimator:
        """Return a copy of `estimator` with this trainer's views, outcome, device and seed."""
        return replace(
            estimator,
            view_sizes=self.data.view_configs,
            outcome=self.data.outcome,
            device=self.device,
            random_state=self.seed,
        )

    def check_bundle_size(self, estimators: Sequence[Estimator]) -> None:
        """Raise MocatError if the ensemble of `estimators` might be too large for a bundle."""
        preprocessing = self.data.preprocessor.module_
        parameter_count = sum(buffer.numel() for buffer in preprocessing.buffers())
        for estimator in map(self._bind_estimator, estimators):
            space = self._get_search_space(estimator)
            trial_count = self.trials if space.searched else 1
            parameter_count += estimator.estimate_parameter_count(
                space, trial_count, len(self.data.y), preprocessing.widths
            )
        # A bundle stores each float32 twice: in its ONNX graph, and in its torch module.
        byte_count = 8 * parameter_count
        if byte_count > MAX_BUNDLE_BYTES:
            raise MocatError(
                f"The models could take {byte_count / 1e9:.1f} GB with this cohort and these"
                " settings, and an ONNX file stops at 2 GB. Use fewer features, or a smaller model."
            )

    def create_worker_trainer(self) -> Trainer:
        """Return a serial trainer to send to a worker, for a model with no settings to search."""
        return broadcast_value(self.executor, Trainer(self.data, {}, self.trials, self.seed))

    def submit_unsearched_models(self, estimators: Sequence[Estimator]) -> ModelFutures:
        """Start training those of `estimators` that have no settings, each on one worker.

        They need neither `checkpoint_store` nor `callback`, so they can start before those exist.
        """
        worker_trainer = self.create_worker_trainer()
        return {
            estimator: self.executor.submit(Trainer.train_model, worker_trainer, estimator)
            for estimator in estimators
            if not estimator.get_setting_specs()
        }

    def train_all(
        self, estimators: Sequence[Estimator], futures: ModelFutures = MappingProxyType({})
    ) -> list[TrainedModel]:
        """Return each of `estimators` trained, followed by their ensemble.

        `futures` has those that `submit_unsearched_models` has already started.
        """
        # Each refit runs concurrently with the next estimator's search.
        pending_models = {
            estimator: self._submit_fits(self._select_settings(estimator))
            for estimator in estimators
            if estimator not in futures
        }
        members = [
            futures[estimator].result()
            if estimator in futures
            else self._calibrate_model(pending_models[estimator])
            for estimator in estimators
        ]
        trim_heap()
        return [*members, self.build_ensemble(members)]

    def train_model(self, estimator: Estimator) -> TrainedModel:
        """Tune `estimator`, refit it on all training rows, and calibrate it out of fold."""
        return self._calibrate_model(self._submit_fits(self._select_settings(estimator)))

    def _select_settings(self, estimator: Estimator) -> _Selection:
        """Run the search, and select the trials to average and the clinical model's weight."""
        space = self._get_search_space(estimator)
        estimator = self._bind_estimator(estimator)
        data = self.data
        ranked_trials = self._tune_estimator(estimator, space)
        selected_indices = estimator.select_trials([trial.settings for trial in ranked_trials])
        selected_trials = [ranked_trials[index] for index in selected_indices]
        results = [trial.result for trial in selected_trials if trial.result]
        settings = {**selected_trials[0].settings, **results[0].settings}
        variants = [
            {name: trial.settings[name] for name in space.searched} for trial in selected_trials[1:]
        ]
        tuning = _average_results(results)
        blend = None
        clinical_predictions = None
        if estimator.clinical_mask and not estimator.protects_clinical:
            clinical_predictions = self._cross_validate_clinical_model(data.tuning_folds)
            blend = ClinicalBlend.fit(
                data.outcome, data.y, tuning.predictions, clinical_predictions
            )
            tuning = OutOfFold(blend.blend_predictions(tuning.predictions, clinical_predictions))
            settings |= blend.to_settings()
        return _Selection(
            estimator,
            ranked_trials,
            selected_trials,
            settings,
            variants,
            tuning,
            blend,
            clinical_predictions,
        )

    def _needs_validation(self, selection: _Selection) -> bool:
        """Return whether the model must be fitted to the calibration folds too.

        If the tuning folds had only one candidate, their predictions are already unbiased.
        """
        estimator = selection.estimator
        if not estimator.exportable or self.data.calibration_folds is self.data.tuning_folds:
            return False
        candidate_count = sum(len(trial.candidate_predictions) for trial in selection.ranked_trials)
        has_site_folds = self.data.primary_sites is not None
        return candidate_count > 1 or has_site_folds or any(estimator.clinical_mask)

    def _submit_fits(self, selection: _Selection) -> _PendingModel:
        """Submit the refit on all training rows, and the fits on the calibration folds."""
        estimator = selection.estimator
        self.callback.handle_refit_start(estimator)
        final_estimator = estimator.with_settings(selection.settings, selection.variants)
        shared_data = broadcast_value(self.executor, self.data)
        refit = self.executor.submit(
            _run_refit, estimator.title, _fit_estimator, final_estimator, shared_data
        )
        folds = self.data.calibration_folds
        if not self._needs_validation(selection):
            return _PendingModel(selection, refit, folds, None)
        if any(estimator.clinical_mask):
            folds = PermutedOmicsFolds(folds, estimator.clinical_mask, draw_donor_indices)
        models = []
        for trial in selection.selected_trials:
            assert trial.result is not None
            model = estimator.with_settings({**trial.settings, **trial.result.settings})
            model.random_state = derive_trial_seed(self.seed, trial.number, 1)
            models.append(model)
        shared_folds = broadcast_value(self.executor, folds)
        validation = self.executor.submit(
            _run_refit, estimator.title, estimator.cross_validate_batch, models, shared_folds
        )
        return _PendingModel(selection, refit, folds, validation)

    def _collect_validation(self, pending: _PendingModel) -> tuple[OutOfFold, Array | None]:
        """Return the predictions on the calibration folds, and any without the omics."""
        selection, _, folds, future = pending
        if future is None:
            return selection.tuning, None
        result = _average_results(future.result())
        folds.clear_cache(selection.estimator.name)
        if selection.blend:
            clinical_predictions = self._cross_validate_clinical_model(folds)
            result = OutOfFold(
                selection.blend.blend_predictions(result.predictions, clinical_predictions)
            )
        if not isinstance(folds, PermutedOmicsFolds):
            return result, None
        predictions, without_omics = np.split(result.predictions, 2)
        confidence = None if result.confidence is None else result.confidence[: len(predictions)]
        return OutOfFold(predictions, confidence), without_omics

    def _calibrate_model(self, pending: _PendingModel) -> TrainedModel:
        """Wait for the fits of `pending`, and fit its calibration and thresholds."""
        selection = pending.selection
        tuning = selection.tuning
        outcome = self.data.outcome
        y = self.data.y
        validation, without_omics = self._collect_validation(pending)
        estimator = pending.refit.result()
        has_site_folds = self.data.primary_sites is not None and pending.validation is not None
        results = [validation, tuning] if has_site_folds else [validation]
        calibration = fit_stacked_calibration(outcome, y, results)
        estimator.calibration = calibration
        settings = dict(selection.settings)
        if estimator.get_setting_specs():
            numbers = (str(trial.number) for trial in selection.selected_trials)
            settings["trials_used"] = ",".join(numbers)
        predictions = outcome.apply_calibration(validation.predictions, calibration)
        if without_omics is not None:
            without_omics = outcome.apply_calibration(without_omics, calibration)
        known_site_predictions = None
        if has_site_folds:
            known_site_predictions = outcome.apply_calibration(tuning.predictions, calibration)
        return TrainedModel(
            estimator=estimator,
            outcome=outcome.fit_thresholds(y, predictions),
            settings={**settings, **estimator.describe_fit(), **calibration},
            tuning=tuning.with_calibration(outcome, y),
            validation=predictions,
            trials=selection.ranked_trials,
            variants=selection.variants,
            clinical_predictions=selection.clinical_predictions,
            known_site_predictions=known_site_predictions,
            without_omics=without_omics,
        )

    def _cross_validate_clinical_model(self, folds: Folds) -> Array:
        return self._bind_estimator(ClinicalModel()).cross_validate(folds).predictions

    def _tune_estimator(self, estimator: Estimator, space: SearchSpace) -> list[Trial]:
        """Return the successful trials, best first. Raise SearchFailedError if there are none."""
        folds = self.data.tuning_folds
        initial_settings = estimator.get_initial_trials(space, folds)
        trial_count = self.trials if space.searched else min(len(initial_settings), self.trials)
        self.callback.handle_search_start(estimator, trial_count)
        trials = []
        for trial in run_search(
            estimator,
            space,
            folds,
            initial_settings,
            trial_count,
            self.executor,
            self.checkpoint_store,
        ):
            self.callback.handle_trial_end(estimator, trial)
            trials.append(trial)
        folds.clear_cache(estimator.name)
        errors = [trial.error for trial in trials if trial.error]
        if errors:
            if len(errors) == trial_count:
                message = f"Every {estimator.title} trial failed. The first: {errors[0]}"
                raise SearchFailedError(message)
            log.warning("%d trials failed. The first: %s", len(errors), errors[0])
        successful_trials = (trial for trial in trials if not trial.error)
        return sorted(
            successful_trials, key=lambda trial: trial.scores[self.data.outcome.loss_metric]
        )

    def build_ensemble(self, members: Sequence[TrainedModel]) -> TrainedModel:
        """Return the calibrated weighted mean of `members`, without refitting any of them."""
        outcome = self.data.outcome
        tuning = [member.tuning.predictions for member in members]
        validation = [member.validation for member in members]
        known_site = [
            member.known_site_predictions
            for member in members
            if member.known_site_predictions is not None
        ]
        mixture = Mixture.fit(outcome, self.data.y, tuning, validation, known_site)
        estimators = [member.estimator for member in members]
        ensemble = self._bind_estimator(Ensemble(estimators=estimators, weights=mixture.weights))
        assert isinstance(ensemble, Ensemble)
        ensemble.head_ = ensemble.combine_heads([estimator.head_ for estimator in estimators])
        ensemble.calibration = mixture.calibration
        predictions = mixture(validation)
        ablated = [member.without_omics for member in members if member.without_omics is not None]
        return TrainedModel(
            estimator=ensemble,
            outcome=outcome.fit_thresholds(self.data.y, predictions),
            settings={**ensemble.describe_fit(), **mixture.calibration},
            tuning=OutOfFold(mixture(tuning)),
            validation=predictions,
            members=members,
            known_site_predictions=mixture(known_site) if known_site else None,
            without_omics=mixture(ablated) if len(ablated) == len(members) else None,
        )


def _run_refit[Result](title: str, fit: Callable[..., Result], *arguments: Any) -> Result:
    """Return `fit(*arguments)`. Raise MocatError, with the model's `title`, if the fit diverges."""
    try:
        return fit(*arguments)
    except FloatingPointError as error:
        raise MocatError(f"Refitting {title} failed: {error}.") from error


def _fit_estimator(estimator: Estimator, data: TrainingData) -> Estimator:
    return estimator.fit(data.standardise_rows(), data.y)


def _average_results(results: Sequence[OutOfFold]) -> OutOfFold:
    confidences = [result.confidence for result in results if result.confidence is not None]
    predictions = np.mean([result.predictions for result in results], axis=0)
    return OutOfFold(predictions, np.mean(confidences, axis=0) if confidences else None)
