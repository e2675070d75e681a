"""Resumable runs and progress bars, for long jobs."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from mocat_mlops.errors import format_count
from mocat_mlops.tracking.job_locks import open_job_directory
from mocat_mlops.tracking.runs import Run, open_root_run
from mocat_mlops.tracking.store import Store
from mocat_mlops.training.checkpoints import CheckpointStore
from mocat_mlops.training.trainer import SearchFailedError

log = logging.getLogger(__name__)


class JobType(NamedTuple):
    """How a resumable job is tagged and named in messages."""

    role: str  # the `role` tag of its top-level run
    noun: str
    unit: str  # the name of one unit of work


TRAINING_JOB = JobType("parent", "training", "trial")
STUDY_JOB = JobType("study", "study", "fit")


@contextmanager
def open_resumable_run(
    store: Store, title: str, params: Mapping[str, object], cache_key_inputs: object, job: JobType
) -> Iterator[tuple[Run, CheckpointStore]]:
    """Yield the job's top-level run and its checkpoints, resuming an interrupted job if any.

    `cache_key_inputs` is everything besides `title` and `params` that the results depend on.
    """
    key = hashlib.sha256(repr((title, params, cache_key_inputs)).encode()).hexdigest()[:16]
    with (
        # After a failed search the checkpoints are discarded, so that its trials run again.
        open_job_directory(store, key, fatal_error_type=SearchFailedError) as job_directory,
        open_root_run(store, title, params, job.role, job_directory.name) as run,
    ):
        checkpoints = CheckpointStore(job_directory)
        if finished_count := checkpoints.count_checkpoints():
            finished = format_count(finished_count, f"finished {job.unit}")
            log.info("Resuming an interrupted %s, with %s.", job.noun, finished)
        try:
            yield run, checkpoints
        except BaseException as error:
            if not isinstance(error, SearchFailedError):
                log.warning("\nThe %s has stopped. The same command will resume it.", job.noun)
            raise


def create_progress_bar(count: int, title: str, units: str) -> tqdm:
    bar_format = "{desc}: {bar:20} {n}/{total} " + units + ", {remaining} left"
    # Without a terminal, each refresh adds a line to the log.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=title, total=count, bar_format=bar_format, mininterval=interval, smoothing=0)
