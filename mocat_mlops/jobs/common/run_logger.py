"""Logging a training: a run for each model, with a child run for each of its trials."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from mocat_mlops.jobs.common.checkpointing import create_progress_bar
from mocat_mlops.models.base import Estimator
from mocat_mlops.reports.run_descriptions import format_trial_note
from mocat_mlops.tracking.runs import DESCRIPTION_TAG, TRAINING_NAME_TAG, Run
from mocat_mlops.training.search import Trial
from mocat_mlops.training.trainer import TrainedModel, TrainerCallback

log = logging.getLogger(__name__)


class RunLogger(TrainerCallback):
    """Logs the trainer's progress under `parent`. The runs end when `stack` closes."""

    def __init__(self, parent: Run, provenance: Mapping[str, str], stack: ExitStack) -> None:
        self._parent = parent
        self._provenance = provenance
        self._stack = stack
        self._model_runs: dict[str, Run] = {}
        self._trial_runs: dict[str, Run] = {}
        self._tags = {TRAINING_NAME_TAG: parent.name}

    def get_model_run(self, model: str) -> Run:
        """Return the run of the model named `model`, starting it on first use."""
        if model not in self._model_runs:
            run = self._parent.open_child(model, {"role": "model", "model": model, **self._tags})
            self._model_runs[model] = self._stack.enter_context(run)
            run.log_batch(self._provenance)
            run.log_dataset(self._provenance["dataset"], self._provenance["data_hash"])
        return self._model_runs[model]

    def handle_search_start(self, estimator: Estimator, trials: int) -> None:
        self.get_model_run(estimator.name)
        self._progress_bar = self._stack.enter_context(
            create_progress_bar(trials, f"Tuning {estimator.title}", "trials")
        )

    def handle_trial_end(self, estimator: Estimator, trial: Trial) -> None:
        self._progress_bar.update()
        run = self.get_model_run(estimator.name)
        name = _format_trial_name(estimator, trial.number)
        if run.has_child_ended(name):
            return
        tags = {
            "role": "trial",
            "model": estimator.name,
            DESCRIPTION_TAG: format_trial_note(),
            **self._tags,
        }
        if result := trial.result:
            metrics = build_tuning_metrics(trial.scores, estimator.resolved_outcome.loss_metric)
            params = {**trial.settings, **result.settings}
            self._trial_runs[name] = run.log_finished_child(
                name, tags, trial.started, trial.finished, params, metrics, result.loss_curves
            )
        else:
            child = run.open_child(name, tags, trial.started)
            child.log_batch(trial.settings)
            child.set_terminated(trial.error, trial.finished)

    def handle_refit_start(self, estimator: Estimator) -> None:
        self._progress_bar.close()
        log.info("Refitting and calibrating %s.", estimator.title)

    def mark_selected_trials(self, model: TrainedModel) -> None:
        """Tag the runs of the trials whose settings `model` uses."""
        for number in filter(None, str(model.settings.get("trials_used", "")).split(",")):
            name = _format_trial_name(model.estimator, int(number))
            run = self._trial_runs.get(name) or self._parent.get_previous_child(name)
            run.log_batch(
                tags={"chosen": "true", DESCRIPTION_TAG: format_trial_note(is_chosen=True)}
            )


def _format_trial_name(estimator: Estimator, number: int) -> str:
    return f"{estimator.name} trial {number}"


def build_tuning_metrics(scores: Mapping[str, float], loss: str) -> dict[str, float]:
    """Return `scores` under their `cv_tuning_` names, with `loss` also as the search objective."""
    metrics = {f"cv_tuning_{name}": score for name, score in scores.items()}
    # MLflow's Compare page opens on the first metric, so the objective sorts and is logged first.
    return {"cv_search_objective": scores[loss]} | metrics
