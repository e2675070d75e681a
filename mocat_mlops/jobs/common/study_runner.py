"""Running the fits of a study, logging each as a run, and publishing the report."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.common.checkpointing import STUDY_JOB, create_progress_bar, open_resumable_run
from mocat_mlops.jobs.common.report_artifacts import publish_report
from mocat_mlops.parallel.executors import (
    CancellationToken,
    add_result_callback,
    create_completed_future,
)
from mocat_mlops.reports.document.html import Report
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.tracking.runs import Run, get_code_version_tags
from mocat_mlops.tracking.store import open_store
from mocat_mlops.training.checkpoints import Checkpoint, CheckpointStore
from mocat_mlops.training.resources import start_workers

Call = tuple[Callable[..., Checkpoint], *tuple[Any, ...]]  # a function, and its arguments


class PublishedReport(NamedTuple):
    report: Report
    page_location: str  # the HTML page's path or URL
    table_location: str  # the main table's path or URL


@dataclass(frozen=True)
class Study:
    """A running study: its top-level run, its checkpoints and its workers."""

    parent_run: Run
    checkpoints: CheckpointStore
    executor: Executor
    params: Mapping[str, object]

    def iter_completed(
        self, calls: Mapping[str, Call], title: str
    ) -> Iterator[tuple[str, Checkpoint]]:
        """Yield each call's key and result as it finishes. One with a checkpoint is not rerun."""
        key_by_future = {}
        for key, (function, *arguments) in calls.items():
            if checkpoint := self.checkpoints.read(key):
                future = create_completed_future(checkpoint)
            else:
                write_checkpoint = partial(self.checkpoints.write, key)
                future = add_result_callback(
                    self.executor.submit(function, *arguments), write_checkpoint
                )
            key_by_future[future] = key
        with create_progress_bar(len(key_by_future), title, "fits") as progress_bar:
            for future in as_completed(key_by_future):
                progress_bar.update()
                yield key_by_future[future], future.result()

    def run_in_order(self, calls: Mapping[str, Call], title: str) -> list[Checkpoint]:
        """Return the results in the order of `calls`."""
        checkpoint_by_key = dict(self.iter_completed(calls, title))
        return [checkpoint_by_key[key] for key in calls]

    def log_fit(
        self,
        parent_run: Run,
        name: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        curves: Mapping[str, Sequence[float]] | None = None,
        steps: Sequence[int] = (),
    ) -> None:
        """Log a child run of `parent_run`, unless an interrupted study has already logged it."""
        if not parent_run.has_child_ended(name):
            now = time.time()
            parent_run.log_finished_child(
                name, {"role": "fit"}, now, now, params, metrics, curves or {}, steps
            )

    def publish_results(self, report: Report, output: Path | None) -> PublishedReport:
        report_with_params = replace(report, provenance=self.params)
        return PublishedReport(report, *publish_report(self.parent_run, report_with_params, output))


@contextmanager
def open_study_run(
    command: str,
    cohort: Cohort,
    params: Mapping[str, Any],
    cache_key_inputs: object,
    options: TrainingOptions,
    cancellation: CancellationToken,
) -> Iterator[Study]:
    """Yield a resumable study. On exit, set `cancellation` to stop the fits that still run."""
    digest = cohort.compute_digest()
    preprocessing = [cohort.get_settings(view).to_dict() for view in cohort.schema.views]
    params = {"dataset": cohort.name, "data_hash": digest, **params}
    params["code_version"] = get_code_version_tags()["code_version"]
    # The digest is the same whether 0, 1 and 2 are numbers or the codes of categories.
    cache_key_inputs = (cache_key_inputs, preprocessing, cohort.outcome, cohort.schema.levels)
    title = f"{command} {cohort.name}"
    with (
        start_workers(options.jobs, options.scheduler) as executor,
        open_store() as store,
        open_resumable_run(store, title, params, cache_key_inputs, STUDY_JOB) as (
            parent_run,
            checkpoints,
        ),
    ):
        parent_run.log_dataset(cohort.name, digest)
        try:
            yield Study(parent_run, checkpoints, executor, params)
        except FloatingPointError as error:
            raise MocatError(f"A fit failed: {error}.") from error
        finally:
            cancellation.set()
            # Shut down before the checkpoints are unlocked, as a finishing fit still writes one.
            executor.shutdown(cancel_futures=True)
