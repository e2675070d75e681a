"""Running a bundle with onnxruntime, on the CPU or a GPU."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from mocat_mlops.bundle.graph import CPU_PROVIDER, LoadedGraph, load_graph, open_session
from mocat_mlops.bundle.metadata import GRADIENTS_KEY, RANGES_KEY, read_bundle_info
from mocat_mlops.bundle.parity import build_parity_rows, find_output_mismatch
from mocat_mlops.data.files.streams import InMemoryFile
from mocat_mlops.drift.value_ranges import FeatureRange
from mocat_mlops.errors import MocatError

INPUT_NAME = "features"
# The only output without a row axis. Bundles of release 0.2.0 and earlier lack it.
SCORE_SUMS_NAME = "score_sums"
CUDA_PROVIDER = "CUDAExecutionProvider"
BATCH_SIZE = 128
MAX_CONCURRENT_BATCHES = 2
# A GPU is efficient only on large batches, and each batch must fit in its memory at any width.
MAX_CUDA_BATCH_SIZE = 4096
MAX_CUDA_BATCH_VALUES = 1 << 25
# Rows × features. With fewer, starting CUDA takes longer than it saves: see docs/benchmarks.md.
MIN_CUDA_VALUES = 100_000_000
PARITY_ROW_COUNT = 8


class ScoringOutputs(NamedTuple):
    predictions: NDArray[np.float32]  # [rows, outputs]
    confidence: NDArray[np.float32]  # [rows]
    statistics: NDArray[np.float32]  # [rows, views, 3]: distance, spread and slope
    score_sums: NDArray[np.float32]  # [standardised columns]: the sums of the observed z-scores


class Bundle:
    """A loaded bundle, with its metadata in `info`.

    With `device="auto"`, it switches to CUDA once it has received `MIN_CUDA_VALUES` values in
    total. A GPU is used only after it has passed a parity check against the CPU, on a sample of the
    first rows that it receives. The attribute `device` is the device in use, and `fallback_reason`
    explains why "auto" is on the CPU.
    """

    def __init__(
        self, path: Path | InMemoryFile, device: str = "cpu", graph: LoadedGraph | None = None
    ) -> None:
        """Open the bundle at `path`. `graph` is its graph, if that is already loaded."""
        self._session, self._metadata, has_valid_checksum = graph or load_graph(path)
        self.info = read_bundle_info(self._metadata, path)
        if not has_valid_checksum:
            raise MocatError(f"{path} is damaged: it does not match its checksum.")
        self._has_score_sums = any(
            output.name == SCORE_SUMS_NAME for output in self._session.get_outputs()
        )
        self.device = "cuda" if device == "cuda" else "cpu"
        self.fallback_reason = "the job is too small for CUDA" if device == "auto" else None
        self._can_switch_to_cuda = device != "cpu"
        self._input_value_count = 0
        self._mean_gradients: dict[str, Any] | None = None
        self._lock = threading.Lock()
        self._cuda_session: onnxruntime.InferenceSession | None = None
        if self._can_switch_to_cuda:
            with self._handle_cuda_errors():
                if CUDA_PROVIDER not in onnxruntime.get_available_providers():
                    raise MocatError("this onnxruntime is the CPU build, not onnxruntime-gpu")
                # Retained only if CUDA is possible, as it may be large.
                self._content = path.read_bytes()
                self._cuda_session = _open_cuda_session(self._content) if device == "cuda" else None

    @contextmanager
    def _handle_cuda_errors(self) -> Iterator[None]:
        """On an error, raise MocatError for "cuda", or fall back permanently for "auto"."""
        try:
            yield
        except Exception as error:
            reason = str(error)
            if not isinstance(error, MocatError):
                reason = f"onnxruntime could not start CUDA: {reason}"
            if self.device == "cuda":
                raise MocatError(
                    f"Cannot score on CUDA: {reason}. Fix that, or use --device cpu."
                ) from error
            self.fallback_reason = reason
            self._can_switch_to_cuda = False

    def _select_device(self, rows: NDArray[np.float32]) -> None:
        """Switch to CUDA if it was requested or the input is large enough, and it has parity."""
        self._input_value_count += rows.size
        is_large_input = self._input_value_count >= MIN_CUDA_VALUES
        if not (self._can_switch_to_cuda and (self._cuda_session or is_large_input)):
            return
        with self._handle_cuda_errors():
            cuda_session = self._cuda_session or _open_cuda_session(self._content)
            self._check_cuda_parity(cuda_session, rows)
            self._session = cuda_session
            self.device = "cuda"
            self.fallback_reason = None
            self._can_switch_to_cuda = False

    def _check_cuda_parity(
        self, cuda_session: onnxruntime.InferenceSession, rows: NDArray[np.float32]
    ) -> None:
        """Raise MocatError if `cuda_session` differs from the CPU on a sample of `rows`."""
        names = self.info.output_names
        input_feed = {INPUT_NAME: build_parity_rows(rows, self.info.schema, PARITY_ROW_COUNT)}
        gpu_outputs = cuda_session.run(list(names), input_feed)
        cpu_outputs = self._session.run(list(names), input_feed)
        # A row that overflows on the CPU too indicates extreme input, not a faulty GPU.
        is_finite_row = np.all(
            [np.isfinite(output).reshape(len(output), -1).all(1) for output in cpu_outputs], 0
        )
        mismatch = find_output_mismatch(
            names,
            self.info.outcome.output_scales,
            [output[is_finite_row] for output in gpu_outputs],
            [output[is_finite_row] for output in cpu_outputs],
        )
        if mismatch:
            output_name, max_error = mismatch
            raise MocatError(
                f"the GPU's output '{output_name}' differs from the CPU's by {max_error:.2g}"
            )

    def read_mean_gradients(self) -> dict[str, Any]:
        """Parse the metadata entry `GRADIENTS_KEY`, which explanations use, once."""
        if self._mean_gradients is None:
            self._mean_gradients = json.loads(self._metadata[GRADIENTS_KEY])
        return self._mean_gradients

    def read_feature_ranges(self) -> list[FeatureRange]:
        """Return the range of each feature, or an empty list if the bundle stores none."""
        return list(json.loads(self._metadata.get(RANGES_KEY, "[]")))

    def predict(self, rows: NDArray[np.float32]) -> ScoringOutputs:
        """Return what scoring needs for `rows`, without fetching their z-scores if possible."""
        *row_names, scores_name = self.info.output_names
        names = [*row_names, SCORE_SUMS_NAME if self._has_score_sums else scores_name]
        batches = []
        score_sums = []
        for batch_rows, (*row_outputs, scores) in self._run_batches(rows, names):
            if not self._has_score_sums:
                scores = self._sum_observed_scores(scores, batch_rows)
            batches.append(row_outputs)
            score_sums.append(scores)
        predictions, confidence, distance, profile = _join_batches(batches, len(rows))
        statistics = np.dstack([distance, profile])
        return ScoringOutputs(predictions, confidence, statistics, np.sum(score_sums, 0))

    def _sum_observed_scores(
        self, scores: NDArray[np.float32], rows: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Compute `SCORE_SUMS_NAME` for a bundle that lacks it. It overwrites `scores`."""
        for view, reference in self.info.shift_references.items():
            missing_mask = np.isnan(rows[:, self.info.schema.slices[view]])
            scores[:, reference.column_slice][missing_mask] = 0
        return np.asarray(scores.sum(0))

    def compute_outputs(
        self, rows: NDArray[np.float32], outputs: Sequence[str] = ()
    ) -> list[NDArray[np.float32]]:
        """Return the graph's outputs that `outputs` names, or those of `info.output_names`.

        `rows` holds raw values of shape (rows, features), in the column order of `info.schema`.
        """
        batches = self._run_batches(rows, list(outputs or self.info.output_names))
        return _join_batches((batch_outputs for _, batch_outputs in batches), len(rows))

    def _run_batches(
        self, rows: NDArray[np.float32], names: list[str]
    ) -> Iterator[tuple[NDArray[np.float32], list[NDArray[np.float32]]]]:
        """Yield each batch of `rows`, in order, with its outputs `names`."""
        batch_size = BATCH_SIZE
        with self._lock:
            self._select_device(rows)
            session = self._session
            if self.device == "cuda":
                max_rows_in_memory = MAX_CUDA_BATCH_VALUES // rows.shape[1]
                batch_size = max(min(MAX_CUDA_BATCH_SIZE, max_rows_in_memory), batch_size)

        def run_batch(start: int) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
            batch = rows[start : start + batch_size]
            try:
                return batch, session.run(names, {INPUT_NAME: batch})
            except Exception as error:
                raise MocatError(f"onnxruntime failed on {self.device}: {error}") from error

        if len(rows) <= batch_size:
            yield run_batch(0)
            return
        with ThreadPoolExecutor(MAX_CONCURRENT_BATCHES) as executor:
            yield from executor.map(run_batch, range(0, len(rows), batch_size))


def _join_batches(
    batches: Iterable[Sequence[NDArray[np.float32]]], row_count: int
) -> list[NDArray[np.float32]]:
    """Concatenate each output over `batches`, copying while the later batches are still running."""
    outputs: list[NDArray[np.float32]] = []
    start = 0
    for batch in batches:
        if not outputs:
            outputs = [np.empty((row_count, *chunk.shape[1:]), chunk.dtype) for chunk in batch]
        stop = start + len(batch[0])
        for output, chunk in zip(outputs, batch, strict=True):
            output[start:stop] = chunk
        start = stop
    return outputs


def _open_cuda_session(content: bytes) -> onnxruntime.InferenceSession:
    # onnxruntime prints CUDA diagnostics on standard output, which is reserved for predictions.
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()
        # TF32 would change probabilities by more than 1e-4.
        session = open_session(content, (CUDA_PROVIDER, {"use_tf32": 0}), CPU_PROVIDER)
    # onnxruntime may silently fall back to the CPU provider.
    if CUDA_PROVIDER not in session.get_providers():
        raise MocatError("onnxruntime could not start CUDA; check `nvidia-smi`, CUDA and cuDNN")
    return session
