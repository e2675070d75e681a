"""An executor for a Dask cluster. Each task carries its inputs, so no shared disk is needed."""

import logging
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from mocat_mlops.errors import MocatError, import_optional_module
from mocat_mlops.files import compute_source_hash
from mocat_mlops.parallel.executors import resolve_future, use_one_core

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10


class DaskExecutor(Executor):
    """Runs tasks on the Dask cluster at `address`. Dask reruns a lost worker's tasks."""

    def __init__(self, address: str) -> None:
        self._dask = import_optional_module("distributed", "dask", "--scheduler")
        self._address = address
        # After losing its scheduler Dask logs a traceback per failed operation. One error suffices.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            self._client = self._dask.Client(
                address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, TypeError, ValueError) as error:
            raise MocatError(f"Cannot reach the Dask scheduler {address}: {error}.") from error
        if not self._client.nthreads():
            log.warning("The Dask scheduler %s has no workers yet. Waiting for one.", address)

    def count_workers(self) -> int:
        """Return the number of worker threads in the cluster, or 1 if there are none."""
        with self._translate_errors():
            return max(sum(self._client.nthreads().values()), 1)

    def _submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Submit `function(*arguments)` and return Dask's future.

        The call is pickled here, so Dask does not traverse it and the scheduler needs no imports.
        """
        payloads = [
            argument if isinstance(argument, self._dask.Future) else pickle.dumps(argument)
            for argument in (function, *arguments)
        ]
        with self._translate_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(_run_task, compute_source_hash(), *payloads, pure=False)

    def broadcast_value(self, value: Any) -> Any:
        """Send `value` to the cluster, and return a handle to pass to `submit` instead of it."""
        # A task can be rerun, whereas scattered data is lost with its workers.
        return self._submit_task(_get_argument, value)

    def submit[Result](
        self, function: Callable[..., Result], /, *arguments: Any, **_: Any
    ) -> Future[Result]:
        future = Future[Result]()
        dask_future = self._submit_task(function, *arguments)

        def start_fetch(completed: Any) -> None:
            # After Ctrl-C a fetch may hang, and exit waits for Dask's thread, so use a daemon.
            thread_arguments = (future, lambda: self._fetch_result(completed))
            threading.Thread(target=resolve_future, args=thread_arguments, daemon=True).start()

        dask_future.add_done_callback(start_fetch)
        return future

    def _fetch_result(self, dask_future: Any) -> Any:
        """Return a task's result, after logging its worker's messages locally."""
        with self._translate_errors():
            result, messages = dask_future.result()
        for level, message in messages:
            log.log(level, message)
        return result

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise MocatError in place of Dask's errors for a lost worker or connection."""
        dask = self._dask
        connection_errors = (dask.client.ClosedClientError, dask.comm.CommClosedError)
        try:
            yield
        except (dask.KilledWorker, dask.CancelledError, *connection_errors) as error:
            raise MocatError(
                f"The Dask cluster at {self._address} lost some work: {error}"
            ) from error

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._client.close()


def _get_argument(argument: Any) -> Any:
    return argument


class _MessageCollector(logging.Handler):
    """Collects this thread's log messages for the user, who cannot see a worker's log."""

    def __init__(self) -> None:
        super().__init__()
        self._thread_id = threading.get_ident()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self.messages.append((record.levelno, record.getMessage()))


def _run_task(expected_hash: str, *payloads: Any) -> tuple[Any, list[tuple[int, str]]]:
    """Run a pickled call on a worker, and return its result and its log messages."""
    if compute_source_hash() != expected_hash:
        raise MocatError(
            "A Dask worker has other code of mocat_mlops than this client. Install the same"
            " version on every machine."
        )
    # A payload that is not bytes is the output of a broadcast task: a value and no messages.
    function, *arguments = (
        pickle.loads(payload) if isinstance(payload, bytes) else payload[0] for payload in payloads
    )
    use_one_core()
    threadpool_limits(1)
    package_logger = logging.getLogger("mocat_mlops")
    package_logger.setLevel(logging.INFO)
    collector = _MessageCollector()
    package_logger.addHandler(collector)
    try:
        return function(*arguments), collector.messages
    finally:
        package_logger.removeHandler(collector)
