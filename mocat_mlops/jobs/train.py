"""The `train` job: check the input, start the first fits, and complete the training."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.split import Split
from mocat_mlops.environment import pause_garbage_collection
from mocat_mlops.jobs.common.overrides import apply_overrides
from mocat_mlops.models.registry import list_ensemble_members
from mocat_mlops.scoring.writers import check_output_path
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.settings.search_space import SearchSpace
from mocat_mlops.training.resources import choose_device, start_workers
from mocat_mlops.training.site_correction import select_site_correction
from mocat_mlops.training.trainer import Trainer
from mocat_mlops.training.training_data import TrainingData

if TYPE_CHECKING:
    from mocat_mlops.jobs.training_run import TrainingSummary


def train_cohort(
    cohort: Cohort,
    split: Split,
    spaces: Mapping[str, SearchSpace],
    options: TrainingOptions,
    return_predictions: bool = False,
) -> TrainingSummary:
    """Tune, assess, export and register every model, and write the report.

    All input checks run before the first MLflow run is opened. `return_predictions` is optional
    because, with test rows, the out-of-fold predictions need a further computation.
    """
    cohort = apply_overrides(cohort, spaces, options.positive)
    device = choose_device(options.device, spaces.get("mocat"), options.trials)
    if options.sensitivity:
        cohort = replace(
            cohort, outcome=cohort.outcome.with_target_sensitivity(options.sensitivity)
        )
    if options.predictions:
        check_output_path(options.predictions)

    with start_workers(options.jobs, options.scheduler) as executor, ExitStack() as stack:
        data = TrainingData(cohort, split.is_test, options.seed)
        data.check_features(cohort)
        data.outcome = data.outcome.with_metric_horizons(options.horizons, data.y)
        if split.is_test.any():  # This raises if the test rows' follow-up is too short.
            data.outcome.with_metric_horizons(options.horizons, cohort.y[split.is_test])
        data = select_site_correction(data)
        trainer = Trainer(data, spaces, options.trials, options.seed, device, executor)
        estimators = [
            estimator_class()
            for estimator_class in list_ensemble_members(bool(cohort.clinical_views))
        ]
        trainer.check_bundle_size(estimators)
        stack.callback(data.cancel.set)
        import_dataframe_libraries()
        futures = trainer.submit_unsearched_models(estimators)

        # This imports MLflow, ONNX and Matplotlib, which takes seconds that the workers can use.
        with pause_garbage_collection():
            from mocat_mlops.jobs.training_run import complete_training

        return complete_training(
            cohort, split, trainer, estimators, futures, options, return_predictions
        )


def import_dataframe_libraries() -> None:
    """Import the libraries that MLflow would otherwise import while the workers are fitting.

    scikit-learn's input checks look them up in `sys.modules`, and fail on a partial module.
    """
    for name in ("pandas", "polars"):
        with suppress(ImportError):
            import_module(name)
