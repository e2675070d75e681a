"""Loading a bundle's ONNX graph. It has few imports, so that loading can start early."""

import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnxruntime

from mocat_mlops.bundle import checksum
from mocat_mlops.errors import MocatError
from mocat_mlops.parallel.executors import PARSING_THREADS

if TYPE_CHECKING:
    from mocat_mlops.data.files.streams import InMemoryFile

CPU_PROVIDER = "CPUExecutionProvider"


class LoadedGraph(NamedTuple):
    cpu_session: onnxruntime.InferenceSession
    metadata: dict[str, str]
    has_valid_checksum: bool


def load_graph(path: Path | InMemoryFile) -> LoadedGraph:
    """Open the bundle at `path` on the CPU. Raise MocatError if it is not an ONNX model."""
    try:
        # A file is not read into `bytes`, which onnxruntime would copy twice more.
        source = path if isinstance(path, Path) else path.read_bytes()
        session = open_session(source, CPU_PROVIDER)
        metadata = session.get_modelmeta().custom_metadata_map
    except Exception as error:  # onnxruntime's errors have no narrower common base.
        raise MocatError(f"{path} is damaged or is not a model bundle: {error}") from error
    return LoadedGraph(session, metadata, _has_valid_checksum(source))


def _has_valid_checksum(source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        return checksum.has_valid_checksum(source)
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return checksum.has_valid_checksum(content)


def start_loading_graph(path: Path) -> Future[LoadedGraph]:
    """Call `load_graph` on another thread. It releases the GIL for most of its time."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(load_graph, path)
    executor.shutdown(wait=False)
    return future


def open_session(source: Path | bytes, *providers: Any) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # The higher levels take longer to start, and run these graphs no faster.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # Parsing costs more than scoring, so reserve its threads' cores, and do not busy-wait.
    options.intra_op_num_threads = min(max((os.cpu_count() or 1) - PARSING_THREADS, 1), 4)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(source, options, list(providers), enable_fallback=False)
