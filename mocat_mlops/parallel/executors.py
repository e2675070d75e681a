"""Additions to `concurrent.futures`: cancellation, a serial executor and helpers for futures."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

PARSING_THREADS = 2  # per text file


class CancellationToken(threading.Event):
    """Stops the fits on worker threads, because Ctrl-C interrupts only the main thread."""

    def raise_if_cancelled(self) -> None:
        if self.is_set():
            raise InterruptedError("the fit was cancelled")

    def __reduce__(self) -> tuple[Any, ...]:
        # On a remote worker, a fit that has started runs to completion.
        return (CancellationToken, ())


class SerialExecutor(Executor):
    """Runs each task immediately in the caller's thread, for a search within one worker's task."""

    def submit[Result](
        self, function: Callable[..., Result], /, *arguments: Any, **_: Any
    ) -> Future[Result]:
        return create_completed_future(function(*arguments))


def broadcast_value(executor: Executor, value: Any) -> Any:
    """Return a handle to submit instead of `value`, a large argument of many tasks.

    For a local executor, the handle is `value` itself.
    """
    return executor.broadcast_value(value) if hasattr(executor, "broadcast_value") else value


def add_result_callback[Result](
    source: Future[Result], callback: Callable[[Result], object]
) -> Future[Result]:
    """Call `callback` with the result of `source` as soon as it is ready.

    Return a future of the same result, which completes after `callback` has returned.
    """

    def run_callback() -> Result:
        result = source.result()
        callback(result)
        return result

    chained = Future[Result]()
    source.add_done_callback(lambda _: resolve_future(chained, run_callback))
    return chained


def use_one_core() -> None:
    """Limit torch to one core for this thread's fits.

    That is faster for small matrices, and makes the order of summation, and so the results,
    independent of the number of workers.
    """
    if torch := sys.modules.get("torch"):  # Scoring does not import torch.
        torch.set_num_threads(1)


def create_completed_future[Result](result: Result) -> Future[Result]:
    return resolve_future(Future(), lambda: result)


def resolve_future[Result](
    future: Future[Result], function: Callable[[], Result]
) -> Future[Result]:
    """Complete `future` with the result or exception of `function()`, and return it."""
    try:
        future.set_result(function())
    except BaseException as error:  # Any exception must reach the thread that is waiting.
        future.set_exception(error)
    return future
