"""Creation of the executor that --jobs and --scheduler specify."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import joblib

from mocat_mlops.parallel.cluster import DaskExecutor
from mocat_mlops.parallel.executors import use_one_core


def resolve_worker_count(jobs: int, cores_per_worker: int = 1) -> int:
    """Return `jobs`, or if it is 0 the number of workers that the CPU's cores allow."""
    return jobs or max(joblib.cpu_count() // cores_per_worker, 1)


@contextmanager
def open_executor(workers: int, scheduler: str | None) -> Iterator[Executor]:
    """Yield an executor for the Dask `scheduler`, or else a pool of `workers` threads.

    Threads suffice because torch, pyarrow and onnxruntime release the GIL.
    """
    executor = (
        DaskExecutor(scheduler)
        if scheduler
        else ThreadPoolExecutor(workers, initializer=use_one_core)
    )
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
