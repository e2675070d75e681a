"""Temporary changes to process-wide state: environment variables, logging and collection."""

import gc
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

# Both libraries report usage by default. They read these when imported, and MLflow at each call.
TELEMETRY_OPT_OUT = {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1"}
# With the default threshold, the garbage collector traverses every imported object many times.
GC_THRESHOLD = 200_000

_lock = threading.Lock()
_restore_stack = ExitStack()
_active_overrides: list[object] = []
_original_levels: dict[logging.Logger, int] = {}


@contextmanager
def override_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set each variable in `defaults` that is unset, and restore the process's state on exit.

    The whole environment and every logger's level are restored. Blocks may overlap on different
    threads, so this happens only when the last active block exits.
    """
    with _lock:
        if not _active_overrides:
            _restore_stack.callback(_restore_state, dict(os.environ))
        _record_logger_levels()
        _active_overrides.append(defaults)
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
    try:
        yield
    finally:
        with _lock:
            if len(_active_overrides) == 1:
                _restore_stack.close()
            _active_overrides.pop()


@contextmanager
def configure_process() -> Iterator[None]:
    """Turn off telemetry and raise the garbage collector's threshold, as the commands do."""
    with override_environment(TELEMETRY_OPT_OUT):
        with _lock:
            _restore_stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(GC_THRESHOLD)
        yield


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Skip the collection of large imports, whose objects live as long as the process."""
    if not gc.isenabled():  # The caller or another thread has paused it, and will resume it.
        yield
        return
    gc.collect(1)  # Earlier garbage would otherwise be moved to the oldest generation too.
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This moves every object to the oldest generation.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Send the package's log records to standard error, without propagating them to the root."""
    logger = logging.getLogger("mocat_mlops")
    handler = logging.StreamHandler()
    original_level = logger.level
    original_propagate = logger.propagate
    logger.propagate = False
    logger.addHandler(handler)
    logger.setLevel(original_level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)
        logger.propagate = original_propagate


class _RepeatFilter(logging.Filter):
    """Rejects a record of the package, on the creating thread, that repeats an earlier message."""

    def __init__(self) -> None:
        super().__init__("mocat_mlops")
        self._thread_id = threading.get_ident()
        self._first_record_by_message: dict[str, logging.LogRecord] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if threading.get_ident() != self._thread_id or not super().filter(record):
            return True
        # Every handler receives the same record, which is therefore compared by identity.
        return self._first_record_by_message.setdefault(record.getMessage(), record) is record


@contextmanager
def suppress_repeated_messages() -> Iterator[None]:
    """Emit each distinct message that the package logs on this thread only once in the block."""
    repeat_filter = _RepeatFilter()
    # The filter is added to the handlers, as a logger's own filters skip its children's records.
    handlers = [*logging.getLogger("mocat_mlops").handlers, *logging.root.handlers]
    with ExitStack() as stack:
        for handler in filter(None, [*handlers, logging.lastResort]):
            handler.addFilter(repeat_filter)
            stack.callback(handler.removeFilter, repeat_filter)
        yield


def _record_logger_levels() -> None:
    """Record the level to restore for each logger that is not yet in `_original_levels`.

    A logger that was created inside a block keeps the level that its library set. A level of ERROR
    or above is taken to be this package's silencing, and is reset to NOTSET.
    """
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            is_silenced = _active_overrides and logger.level >= logging.ERROR
            _original_levels.setdefault(logger, logging.NOTSET if is_silenced else logger.level)


def _restore_state(original_environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - original_environment.keys():
        del os.environ[name]
    for name, value in original_environment.items():
        if os.environ.get(name) != value:
            os.environ[name] = value
    _record_logger_levels()
    while _original_levels:
        logger, level = _original_levels.popitem()
        if logger.level != level:
            logger.setLevel(level)
