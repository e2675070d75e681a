"""The compute resources of training: workers, memory and the device."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

import optuna
import pyarrow as pa
import torch
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from mocat_mlops.errors import MocatError
from mocat_mlops.parallel.factory import open_executor, resolve_worker_count
from mocat_mlops.settings.search_space import SearchSpace

# Trials × steps × hidden units: 64 trials of the default network. With less, starting CUDA takes
# longer than it saves: see docs/benchmarks.md.
MIN_CUDA_WORK = 64 * 120 * 32


@contextmanager
def start_workers(jobs: int, scheduler: str | None = None) -> Iterator[Executor]:
    """Yield an executor. While it is open, the calling thread is limited to one core."""
    pa.default_memory_pool().release_unused()  # what the readers have freed
    thread_count = torch.get_num_threads()
    verbosity = optuna.logging.get_verbosity()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with (
            threadpool_limits(1),
            warnings.catch_warnings(),
            open_executor(resolve_worker_count(jobs), scheduler) as executor,
        ):
            # The filters are set once, because concurrent fits would reset each other's.
            warnings.filterwarnings("ignore", category=ConvergenceWarning)
            warnings.filterwarnings("ignore", "The least populated class")
            yield executor
    finally:
        torch.set_num_threads(thread_count)
        optuna.logging.set_verbosity(verbosity)


def choose_device(requested: str, search_space: SearchSpace | None = None, trials: int = 1) -> str:
    """Resolve `requested`, which is "auto", "cpu" or "cuda", to a usable device.

    "auto" selects the GPU only if `trials` of MOCAT's `search_space` outweigh CUDA's start-up time.
    """
    work = 0.0
    if search_space:
        work = trials * search_space.get_max_value("steps") * search_space.get_max_value("hidden")
    if requested == "cpu" or (requested == "auto" and work < MIN_CUDA_WORK):
        return "cpu"
    try:
        # is_available() is also true for a GPU that this build of torch does not support.
        torch.ones(1, device="cuda").add(1).item()
    except (AssertionError, RuntimeError) as error:
        if requested == "cuda":
            reason = str(error).partition("\n")[0].rstrip(".")
            raise MocatError(
                f"Cannot train on CUDA: {reason}. Fix that, or use --device cpu."
            ) from error
        return "cpu"
    return "cuda"
