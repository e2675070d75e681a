"""Fitting several methods on the same test sets, for `benchmark` and `ablate`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.jobs.common.overrides import apply_overrides
from mocat_mlops.jobs.common.study_runner import Study, open_study_run
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.parallel.executors import CancellationToken, broadcast_value
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.settings.search_space import SearchSpace, format_overrides
from mocat_mlops.studies.method_fit import Method, MethodFitter
from mocat_mlops.studies.methods import ENSEMBLE, is_transductive, list_ensemble_members
from mocat_mlops.studies.resampling import ResamplingOptions, StudyDesign, make_design
from mocat_mlops.studies.statistics import StudyResult
from mocat_mlops.tracking.runs import Run
from mocat_mlops.training.checkpoints import Checkpoint
from mocat_mlops.training.resources import choose_device
from mocat_mlops.training.training_data import TrainingData

log = logging.getLogger(__name__)


class MethodComparison:
    """Fits methods on the same splits. The constructor runs every input check."""

    def __init__(
        self,
        cohort: Cohort,
        spaces: Mapping[str, SearchSpace],
        resampling: ResamplingOptions,
        options: TrainingOptions,
        is_ablation: bool = False,
    ) -> None:
        cohort = apply_overrides(cohort, spaces, options.positive)
        self.cohort = cohort
        self.options = options
        self.design: StudyDesign = make_design(cohort, resampling, options.seed)
        data = TrainingData(cohort, self.design.splits[0].is_test, options.seed)
        data.check_features(cohort)
        if data.site_note:
            log.info("Within the first run's training rows: %s", data.site_note)
        device = choose_device(options.device, spaces.get("mocat"), options.trials)
        self.fitter = MethodFitter(
            cohort, spaces, options.trials, device, CancellationToken(), is_ablation
        )

    @contextmanager
    def open_study(
        self, command: str, methods: Sequence[Method], /, **command_params: str
    ) -> Iterator[Study]:
        """Open the resumable study of `methods`. `command_params` are logged with its run."""
        fitter = self.fitter
        design = self.design
        log.info("%s: testing by %s.", self.cohort.title, design.description)
        params = {
            "design": design.description,
            "trials": fitter.trial_count,
            "seed": self.options.seed,
            "device": fitter.device,
            "changed_settings": format_overrides(fitter.spaces),
            **command_params,
        }
        space_keys = [space.get_cache_key() for space in fitter.spaces.values()]
        test_masks = [split.is_test.tobytes() for split in design.splits]
        cache_key_inputs = (methods, space_keys, test_masks)
        with open_study_run(
            command, self.cohort, params, cache_key_inputs, self.options, fitter.cancellation
        ) as study:
            yield study

    def fit(self, study: Study, methods: Sequence[Method]) -> StudyResult:
        """Fit each method on each split.

        A method has a run for its mean metrics, with a child run for each split.
        """
        splits = self.design.splits
        split_indices = range(len(splits))
        fitter = broadcast_value(study.executor, self.fitter)
        # Fits with the same training data are consecutive, so that they share its preprocessing.
        indexed_methods = sorted(enumerate(methods), key=lambda pair: pair[1].data_key)
        fit_by_key = {
            f"{method_index}-{split_index}": (method, split_index)
            for split_index in split_indices
            for method_index, method in indexed_methods
            if method.model != ENSEMBLE
        }
        # A cluster's workers may share no disk, so their trials have no checkpoints.
        directory = None if self.options.scheduler else study.checkpoints.directory
        calls = {
            key: (
                MethodFitter.fit,
                fitter,
                method,
                splits[split_index],
                directory and directory / key,
            )
            for key, (method, split_index) in fit_by_key.items()
        }
        checkpoints: dict[tuple[str, int], Checkpoint] = {}
        with ExitStack() as stack:
            runs = {
                method.name: stack.enter_context(_start_method_run(study, method))
                for method in methods
            }

            def record_fit(method: Method, split_index: int, checkpoint: Checkpoint) -> None:
                checkpoints[method.name, split_index] = checkpoint
                metadata, arrays = checkpoint
                outcome = Outcome.from_metadata(metadata["outcome"])
                scores = outcome.compute_metrics(arrays["y"], arrays["test"])
                metrics = {f"test_{name}": score for name, score in scores.items()}
                metrics["seconds"] = metadata["seconds"]
                split_name = splits[split_index].name
                params = {"method": method.name, "run": split_name, **metadata["settings"]}
                study.log_fit(runs[method.name], f"{method.name}, {split_name}", params, metrics)

            for key, checkpoint in study.iter_completed(calls, "Fitting"):
                record_fit(*fit_by_key[key], checkpoint)
            ensembles = [method for method in methods if method.model == ENSEMBLE]
            for method in ensembles:
                for index, split in enumerate(splits):
                    member_fits = {
                        name: checkpoints[name, index]
                        for name in list_ensemble_members(self.cohort)
                    }
                    record_fit(method, index, self.fitter.fit_ensemble(member_fits, split))

            fits = {
                method.name: [checkpoints[method.name, index] for index in split_indices]
                for method in methods
            }
            results = StudyResult(self.cohort, self.design, fits)
            for name, run in runs.items():
                run.log_batch({"method": name}, results.summarise_method(name, "test_"))
        return results


def _start_method_run(study: Study, method: Method) -> Run:
    sees_test_rows = str(is_transductive(method.model)).lower()
    tags = {"role": "method", "model": method.model, "sees_test_rows": sees_test_rows}
    return study.parent_run.open_child(method.name, tags)
