"""Working directories of resumable jobs, each locked for as long as its process is alive."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mocat_mlops.tracking.runs import close_abandoned_runs
from mocat_mlops.tracking.store import Store


@contextmanager
def open_job_directory(
    store: Store, job_key: str, fatal_error_type: type[Exception]
) -> Iterator[Path]:
    """Yield the locked directory of an abandoned job with `job_key`, or else a new directory.

    The directory's name is the job ID. It is deleted when the block succeeds or raises
    `fatal_error_type`. After any other error it remains, so that the job can resume. Runs that any
    abandoned job left as RUNNING are marked as KILLED.
    """
    jobs_directory = store.location.jobs_directory
    jobs_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(jobs_directory / ".lock"):
        job_directory = _recover_abandoned_jobs(store, jobs_directory, job_key)
        if job_directory is None:
            job_directory = jobs_directory / f"{job_key}-{uuid.uuid4().hex[:8]}"
        job_directory.mkdir(exist_ok=True)
        job_lock = FileLock(job_directory / ".lock")
        job_lock.acquire()
    should_delete = False
    try:
        yield job_directory
        should_delete = True
    except fatal_error_type:
        should_delete = True
        raise
    finally:
        with FileLock(jobs_directory / ".lock"):
            job_lock.release()
            if should_delete:
                shutil.rmtree(job_directory)


def _recover_abandoned_jobs(store: Store, jobs_directory: Path, job_key: str) -> Path | None:
    """Close the runs of every unlocked job, and return the first such directory with `job_key`."""
    resumable_directory = None
    for job_directory in sorted(path for path in jobs_directory.iterdir() if path.is_dir()):
        with suppress(Timeout), FileLock(job_directory / ".lock", timeout=0):
            close_abandoned_runs(store, job_directory.name)
            if resumable_directory is None and job_directory.name.startswith(job_key):
                resumable_directory = job_directory
    return resumable_directory
