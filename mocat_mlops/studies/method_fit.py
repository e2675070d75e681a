"""Fit one method of a study: tune it on a split's training rows, and predict the test rows."""

import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.models.ensemble import build_weight_settings
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.settings.search_space import SearchSpace
from mocat_mlops.studies.methods import estimators
from mocat_mlops.studies.resampling import OuterSplit
from mocat_mlops.studies.split_data import SplitData, SplitDataCache
from mocat_mlops.training.checkpoints import Checkpoint, CheckpointStore
from mocat_mlops.training.mixture import Mixture
from mocat_mlops.training.site_correction import select_site_correction
from mocat_mlops.training.trainer import SearchFailedError, Trainer
from mocat_mlops.training.training_data import TrainingData, make_stratified_folds

ABLATION_FOLD_COUNT = 3


@dataclass(frozen=True)
class Method:
    """A row of a study's table: a model, optionally with an ablation."""

    name: str
    model: str
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)  # settings that are not tuned
    views: Sequence[str] = ()  # all, if empty
    shuffle_labels: bool = False

    @property
    def data_key(self) -> tuple[bool, tuple[str, ...]]:
        """A key that is equal for methods with the same training data in a split."""
        return self.shuffle_labels, tuple(self.views)


@dataclass(frozen=True)
class MethodFitter:
    """Fits the methods of a study, with the inputs that they all share.

    The record of a fit has the arrays `y` and `test`: the test rows' targets and predictions. Its
    metadata are the selected `settings`, the number of `candidates` evaluated, the fitted
    `outcome`, and the CPU time in `seconds`, without the preprocessing that methods share.

    With `is_ablation`, the methods are variants of the same models, which are only compared with
    each other. They are tuned and calibrated on the same `ABLATION_FOLD_COUNT` folds, and share
    those folds' projections.
    """

    cohort: Cohort
    spaces: Mapping[str, SearchSpace]
    trial_count: int
    device: str
    cancellation: CancellationToken
    is_ablation: bool = False
    _data_cache: SplitDataCache = field(default_factory=SplitDataCache, init=False)

    def prepare_split(self, method: Method, split: OuterSplit) -> SplitData:
        """Return the data of `method` in `split`, with the preprocessing of its folds fitted."""
        key = (split.is_test.tobytes(), split.seed, method.data_key)
        split_data = self._data_cache.get_or_build(key, partial(self._build_split, method, split))
        # Concurrent fits divide these folds among their threads.
        _ = split_data.training_data.tuning_folds.preprocessing
        return split_data

    def _build_split(self, method: Method, split: OuterSplit) -> SplitData:
        cohort = self.cohort.select_views(method.views or list(self.cohort.schema.views))
        if method.shuffle_labels:
            cohort = _shuffle_labels(cohort, split)
        training_data = TrainingData(cohort, split.is_test, split.seed, self.cancellation)
        training_data = select_site_correction(training_data, quiet=True)
        if self.is_ablation:
            _use_ablation_folds(training_data, split.seed)
        _ = training_data.preprocessor
        return SplitData(cohort, training_data)

    def fit(
        self, method: Method, split: OuterSplit, checkpoint_directory: Path | None
    ) -> Checkpoint:
        """Tune and fit `method`. Trials are saved in `checkpoint_directory`, for resuming."""
        cohort, training_data = self.prepare_split(method, split)
        checkpoints = CheckpointStore(checkpoint_directory) if checkpoint_directory else None
        unused_views = self.cohort.schema.views.keys() - cohort.schema.views.keys()
        # The time includes the trials of any interrupted attempt.
        start_time = time.thread_time() - (checkpoints.sum_trial_seconds() if checkpoints else 0)
        spaces = {
            name: space.with_fixed_values(method.fixed_settings, unused_views)
            for name, space in self.spaces.items()
        }
        trainer = Trainer(
            training_data,
            spaces,
            self.trial_count,
            split.seed,
            self.device,
            checkpoint_store=checkpoints,
        )
        try:
            model = trainer.train_model(estimators(cohort)[method.model])
        except SearchFailedError as error:
            if checkpoint_directory:  # A resumed run must retry these trials. Other fits are kept.
                shutil.rmtree(checkpoint_directory)
            raise MocatError(f"{method.name}: {error}") from error
        test_rows = training_data.standardise_rows(
            cohort.values[split.is_test], cohort.sites[split.is_test]
        )
        arrays = {
            "y": cohort.y[split.is_test],
            "test": model.estimator.predict_outputs(test_rows),
            "tuning": model.tuning.predictions,
            "validation": model.validation,
        }
        if model.known_site_predictions is not None:
            arrays["known_site"] = model.known_site_predictions
        candidate_count = sum(len(trial.candidate_predictions) for trial in model.trials)
        costs = {"candidates": candidate_count, "seconds": time.thread_time() - start_time}
        metadata = {"settings": model.settings, "outcome": model.outcome.to_metadata()}
        return Checkpoint(metadata | costs, arrays)

    def fit_ensemble(
        self, record_by_member: Mapping[str, Checkpoint], split: OuterSplit
    ) -> Checkpoint:
        """Return the record of the ensemble, computed from those of its members on `split`."""
        member_metadata, member_arrays = zip(*record_by_member.values(), strict=True)
        tuning_predictions = [arrays["tuning"] for arrays in member_arrays]
        validation_predictions = [arrays["validation"] for arrays in member_arrays]
        known_site = [arrays["known_site"] for arrays in member_arrays if "known_site" in arrays]
        test_predictions = [arrays["test"] for arrays in member_arrays]
        y = self.cohort.y[~split.is_test]
        outcome = self.cohort.outcome.fit_targets(y)
        mixture = Mixture.fit(outcome, y, tuning_predictions, validation_predictions, known_site)
        ensemble_metadata = {
            "settings": {
                **build_weight_settings(list(record_by_member), mixture.weights, outcome),
                **mixture.calibration,
            },
            "outcome": outcome.fit_thresholds(y, mixture(validation_predictions)).to_metadata(),
        }
        costs = {
            name: sum(metadata[name] for metadata in member_metadata)
            for name in ("candidates", "seconds")
        }
        ensemble_arrays = {"y": member_arrays[0]["y"], "test": mixture(test_predictions)}
        return Checkpoint(ensemble_metadata | costs, ensemble_arrays)


def _use_ablation_folds(data: TrainingData, seed: int) -> None:
    """Replace the tuning and calibration folds of `data` by one set, which keeps its cache."""
    partition = make_stratified_folds(data.outcome, data.y, data.groups, seed, ABLATION_FOLD_COUNT)
    data.tuning_folds = data.calibration_folds = data.build_folds(partition)
    data.tuning_folds.keeps_cache = True


def _shuffle_labels(cohort: Cohort, split: OuterSplit) -> Cohort:
    """Return `cohort` with its labels permuted among whole groups.

    Whole groups are used so that a leak between a patient's samples remains detectable. Training
    and test rows are shuffled separately, so each keeps its outcomes. A group with several labels,
    such as a tumour and its normal or repeated measurements, takes those of another such group.
    """
    labels = cohort.labels.copy()
    rng = np.random.RandomState([split.seed, *np.flatnonzero(split.is_test)])
    for row_mask in (split.is_test, ~split.is_test):
        rows_by_group = defaultdict[str, list[int]](list)
        for row in np.flatnonzero(row_mask).tolist():
            rows_by_group[cohort.groups[row]].append(row)
        strata = defaultdict[bool, list[list[int]]](list)
        for rows in rows_by_group.values():
            has_one_label = len(set(labels[rows])) == 1
            strata[has_one_label].append(rows)
        for stratum in strata.values():
            for rows, source_index in zip(stratum, rng.permutation(len(stratum)), strict=True):
                source_labels = cohort.labels[stratum[source_index]]
                labels[rows] = np.resize(rng.permutation(source_labels), len(rows))
    return replace(cohort, labels=labels)
