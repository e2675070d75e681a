"""Checkpoints of finished work, from which an interrupted job resumes."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mocat_mlops.files import write_atomically


class Checkpoint(NamedTuple):
    """The result of one unit of work, such as a trial."""

    metadata: dict[str, Any]  # must be JSON-serialisable
    arrays: dict[str, Any]


class CheckpointStore:
    """A directory with one .npz file for each checkpoint."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def count_checkpoints(self) -> int:
        return len(list(self.directory.glob("[!.]*.npz")))

    def write(self, name: str, checkpoint: Checkpoint) -> None:
        with write_atomically(self.directory / f"{name}.npz") as temporary_path:
            encoded_metadata = np.bytes_(json.dumps(checkpoint.metadata).encode())
            np.savez(temporary_path, facts=encoded_metadata, **checkpoint.arrays)

    def read(self, name: str) -> Checkpoint | None:
        """Return the checkpoint `name`, or None if its file is absent or corrupt."""
        try:
            with np.load(self.directory / f"{name}.npz") as archive:
                arrays = dict(archive)
        except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
            return None
        return Checkpoint(json.loads(arrays.pop("facts").item()), arrays)

    def sum_trial_seconds(self) -> float:
        """Return the total duration of the checkpointed trials."""
        paths = self.directory.glob("[!.]*.npz")
        checkpoints = filter(None, (self.read(path.stem) for path in paths))
        return float(sum(metadata["finished"] - metadata["started"] for metadata, _ in checkpoints))
