"""The `score` job: score one file or many, locally or on a cluster."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from mocat_mlops.bundle.graph import LoadedGraph
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.files.streams import STANDARD_INPUT, InMemoryFile, get_source_title
from mocat_mlops.data.loaders.model_input import is_plain_table, read_rows
from mocat_mlops.errors import MocatError
from mocat_mlops.parallel.executors import PARSING_THREADS, broadcast_value
from mocat_mlops.scoring.predict import Predictions, ScoringOptions, predict

ScoringInput = Path | InMemoryFile | list[SampleMatrix]


class ScoredFile(NamedTuple):
    predictions: Predictions
    device: str  # with the reason, if "auto" chose the CPU


class Scorer:
    """Scores files with one model. Each process opens the bundle once, on first use."""

    def __init__(
        self,
        model: Path | InMemoryFile,
        label: str,
        device: str,
        request: ScoringOptions,
        pending_graph: Future[LoadedGraph] | None = None,
    ) -> None:
        self.model = model
        self.label = label
        self.device = device
        self.request = request
        self._pending_graph = pending_graph
        self._lock = threading.Lock()
        self._bundle: Bundle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the bundle's bytes and not its session, as a worker may share no disk."""
        model = InMemoryFile(self.model.read_bytes(), str(self.model))
        return Scorer, (model, self.label, self.device, self.request)

    def get_bundle(self) -> Bundle:
        with self._lock:
            if not self._bundle:
                graph = self._pending_graph.result() if self._pending_graph else None
                self._bundle = Bundle(self.model, self.device, graph)
                self._pending_graph = None  # It holds the file's bytes.
            return self._bundle

    def score(self, source: Path, rows: ScoringInput) -> ScoredFile:
        """Score `rows`. An error in them is reported under the name of `source`."""
        bundle = self.get_bundle()
        # An invalid horizon is raised here, so that the error does not name the file.
        bundle.info.outcome.with_horizons(self.request.horizons)
        with _add_source_to_errors(source):
            blocks = (
                rows
                if isinstance(rows, list)
                else read_rows(rows, self.request.build_input_schema(bundle))
            )
            predictions = predict(bundle, blocks, self.label, self.request)
        reason = bundle.fallback_reason
        return ScoredFile(predictions, f"{bundle.device} ({reason})" if reason else bundle.device)


def score_files(
    scorer: Scorer, sources: Sequence[Path], jobs: int, scheduler: str | None
) -> list[ScoredFile]:
    """Return the predictions in the order of `sources`. Raise if any file is refused."""
    if len(sources) == 1 and not scheduler:
        return [scorer.score(sources[0], sources[0])]

    from mocat_mlops.parallel.factory import open_executor, resolve_worker_count

    pool_size = resolve_worker_count(jobs, cores_per_worker=PARSING_THREADS)
    with open_executor(pool_size, scheduler) as executor:
        inputs = _iter_serialisable_inputs(sources, scorer) if scheduler else sources
        pool_size = executor.count_workers() if hasattr(executor, "count_workers") else pool_size
        scorers = repeat(broadcast_value(executor, scorer))
        return list(executor.map(Scorer.score, scorers, sources, inputs, buffersize=2 * pool_size))


def _iter_serialisable_inputs(sources: Sequence[Path], scorer: Scorer) -> Iterator[ScoringInput]:
    """Yield a plain table as bytes for a worker to parse, and any other source already parsed."""
    load_schema = cache(lambda: scorer.request.build_input_schema(Bundle(scorer.model)))
    for source in sources:
        is_table = is_plain_table(source) or source == STANDARD_INPUT
        # A damaged bundle is raised here, so that the error does not name the file.
        schema = None if is_table else load_schema()
        with _add_source_to_errors(source):
            rows: ScoringInput = (
                InMemoryFile.from_path(source)
                if schema is None
                else list(read_rows(source, schema))
            )
        yield rows


@contextmanager
def _add_source_to_errors(source: Path) -> Iterator[None]:
    """Prefix the message of a `MocatError` with the name of `source`, unless it starts with it."""
    name = get_source_title(source)
    try:
        yield
    except MocatError as error:
        if not error.args[0].removeprefix("Cannot read ").startswith(name):
            error.args = (f"{name}: {error.args[0]}",)
        raise
