"""Hyperparameter search with Optuna, minimising the calibrated out-of-fold loss."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from itertools import batched, islice, pairwise
from typing import Any

import numpy as np
import optuna
from optuna import distributions

from mocat_mlops.models.base import Estimator, Hyperparameters, OutOfFold
from mocat_mlops.models.folds import Folds
from mocat_mlops.outcomes.base import Array, Outcome, Targets
from mocat_mlops.parallel.executors import (
    add_result_callback,
    broadcast_value,
    create_completed_future,
)
from mocat_mlops.settings.base import Choices
from mocat_mlops.settings.search_space import SearchSpace
from mocat_mlops.training.checkpoints import Checkpoint, CheckpointStore

MIN_CONCURRENT_TRIALS = 8
STARTUP_TRIALS = 4  # The sampler draws at random until it has this many results.


@dataclass(frozen=True)
class Trial:
    """One evaluated set of hyperparameters. `started` and `finished` are Unix times."""

    number: int
    settings: Hyperparameters
    started: float
    finished: float
    result: OutOfFold | None = None  # of the best candidate, before calibration
    scores: Mapping[str, float] = field(default_factory=dict)  # after calibration
    candidate_predictions: Array = field(default_factory=lambda: np.empty(0))
    error: str | None = None

    def to_checkpoint(self) -> Checkpoint:
        result_fields = vars(self.result) if self.result else {}
        arrays = {
            name: value for name, value in result_fields.items() if isinstance(value, np.ndarray)
        }
        metadata = {
            name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)
        }
        metadata["result"] = {
            name: value for name, value in result_fields.items() if name not in arrays
        }
        return Checkpoint(metadata, arrays | {"tried": self.candidate_predictions})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Trial:
        metadata, arrays = checkpoint
        candidate_predictions = arrays.pop("tried")
        metadata["result"] = OutOfFold(**arrays, **metadata["result"]) if arrays else None
        return Trial(**metadata, candidate_predictions=candidate_predictions)


def compute_tuning_scores(outcome: Outcome, y: Targets, out_of_fold: OutOfFold) -> dict[str, float]:
    """Return the metrics of the calibrated predictions and confidences in `out_of_fold`."""
    predictions = out_of_fold.predictions
    confidence_scores = outcome.compute_confidence_metrics(y, predictions, out_of_fold.confidence)
    return (
        outcome.fit_thresholds(y, predictions).compute_metrics(y, predictions) | confidence_scores
    )


def derive_trial_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def run_search(
    estimator: Estimator,
    space: SearchSpace,
    folds: Folds,
    initial_settings: Sequence[Hyperparameters],
    trial_count: int,
    executor: Executor,
    checkpoints: CheckpointStore | None,
) -> Iterator[Trial]:
    """Run `trial_count` trials, starting with `initial_settings`, and yield them in order.

    Failed trials are yielded too. Results are reported to the sampler in trial order, and each
    finished batch starts another. The sampler is deterministic given the results, so a resumed
    search replays `checkpoints` and continues exactly as an uninterrupted one would.
    """
    sampler = optuna.samplers.TPESampler(seed=estimator.seed, n_startup_trials=STARTUP_TRIALS)
    study = optuna.create_study(direction="minimize", sampler=sampler)
    dimensions = _build_distributions(space)
    shared_folds = broadcast_value(executor, folds)
    for settings in initial_settings:
        study.enqueue_trial(space.select_in_range(settings))

    def sample_settings(number: int) -> Hyperparameters:
        settings = {**space.fixed, **study.ask(dimensions).params}
        if number < len(initial_settings):
            return {**settings, **initial_settings[number]}
        return settings

    def get_checkpoint_name(number: int) -> str:
        return f"{estimator.name}-{number}"

    def submit_batch(numbers: Sequence[int]) -> Future[list[Trial]]:
        batch = {number: sample_settings(number) for number in numbers}
        if checkpoints is None:
            return executor.submit(_run_trials, estimator, shared_folds, batch)
        saved_trials = [
            Trial.from_checkpoint(checkpoint)
            for number in numbers
            if (checkpoint := checkpoints.read(get_checkpoint_name(number)))
        ]
        if {trial.number: trial.settings for trial in saved_trials} == batch:
            return create_completed_future(saved_trials)

        def save_trials(trials: Sequence[Trial]) -> None:
            for trial in trials:
                checkpoints.write(get_checkpoint_name(trial.number), trial.to_checkpoint())

        return add_result_callback(
            executor.submit(_run_trials, estimator, shared_folds, batch), save_trials
        )

    # Neither size depends on the number of workers, so the seed alone determines the search.
    concurrent_count = max(trial_count // 8, MIN_CONCURRENT_TRIALS)
    batch_size = estimator.get_trial_batch_size(concurrent_count)
    pending_batches = map(submit_batch, batched(range(trial_count), batch_size, strict=False))
    running_batches = deque(islice(pending_batches, concurrent_count // batch_size))
    while running_batches:
        finished_trials = running_batches.popleft().result()
        for trial in finished_trials:
            if trial.error:
                study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial.number, trial.scores[estimator.resolved_outcome.loss_metric])
        running_batches.extend(islice(pending_batches, 1))
        yield from finished_trials


def _run_trials(
    estimator: Estimator, folds: Folds, batch: Mapping[int, Hyperparameters]
) -> list[Trial]:
    """Run the trials of `batch` together, and divide the elapsed time equally among them."""
    start_time = time.time()
    outcome = estimator.resolved_outcome
    y = folds.y.numpy()
    results = []
    try:
        models = [
            replace(
                estimator.with_settings(settings),
                random_state=derive_trial_seed(estimator.seed, number),
            )
            for number, settings in batch.items()
        ]
        if len(models) == 1:
            candidates_by_model = [list(models[0].evaluate_candidates(folds))]
        else:
            candidates_by_model = [
                [candidate] for candidate in estimator.cross_validate_batch(models, folds)
            ]
        for model, candidates in zip(models, candidates_by_model, strict=True):
            finite_candidates = [
                candidate for candidate in candidates if np.isfinite(candidate.predictions).all()
            ]
            if not finite_candidates:
                raise FloatingPointError("some predictions are not numbers")
            predictions = np.stack([candidate.predictions for candidate in finite_candidates])
            results.append((model.select_best_candidate(finite_candidates, y), predictions))
    except InterruptedError:
        raise
    except Exception as error:  # One failing combination of settings must not end the search.
        if len(batch) > 1:
            return [_run_trials(estimator, folds, {number: batch[number]})[0] for number in batch]
        ((number, settings),) = batch.items()
        message = f"{type(error).__name__}: {error}"
        return [Trial(number, settings, start_time, time.time(), error=message)]
    intervals = pairwise(np.linspace(start_time, time.time(), len(batch) + 1).tolist())
    trials = []
    for number, (started, finished), (best_candidate, predictions) in zip(
        batch, intervals, results, strict=True
    ):
        scores = compute_tuning_scores(outcome, y, best_candidate.with_calibration(outcome, y))
        trials.append(
            Trial(number, batch[number], started, finished, best_candidate, scores, predictions)
        )
    return trials


def compute_importances(
    space: SearchSpace, trials: Sequence[Trial], loss_name: str
) -> dict[str, float]:
    """Return the PED-ANOVA importance of each searched setting, from successful `trials`."""
    study = optuna.create_study(direction="minimize")
    dimensions = _build_distributions(space)
    for trial in trials:
        params = {name: trial.settings[name] for name in dimensions}
        loss = trial.scores[loss_name]
        study.add_trial(optuna.create_trial(params=params, distributions=dimensions, value=loss))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _build_distributions(space: SearchSpace) -> dict[str, Any]:
    """Return the Optuna distribution of each searched setting, by name."""
    dimensions: dict[str, Any] = {}
    for name, domain in space.searched.items():
        if isinstance(domain, Choices):
            dimensions[name] = distributions.CategoricalDistribution(domain.values)
        elif isinstance(space.specs[name].default, int):
            dimensions[name] = distributions.IntDistribution(
                int(domain.low), int(domain.high), domain.log
            )
        else:
            dimensions[name] = distributions.FloatDistribution(domain.low, domain.high, domain.log)
    return dimensions
