"""Private staging directories. Staged files may hold patient data, so /tmp is never used."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def create_staging_directory(root: Path) -> Iterator[Path]:
    """Yield an empty directory under `root`, which is locked while in use and deleted on exit.

    Unlocked directories under `root`, which killed processes left, are deleted first.
    """
    root.mkdir(parents=True, exist_ok=True)
    private_directory = root / uuid.uuid4().hex
    directory_lock = FileLock(private_directory / ".lock")
    with FileLock(root / ".lock"):
        for existing_directory in filter(Path.is_dir, list(root.iterdir())):
            with suppress(Timeout, PermissionError):
                with FileLock(existing_directory / ".lock", timeout=0):
                    pass  # Raises Timeout if the directory's process is alive.
                shutil.rmtree(existing_directory)
        private_directory.mkdir(mode=0o700)
        directory_lock.acquire()
    try:
        (private_directory / "files").mkdir()
        yield private_directory / "files"
    finally:
        with FileLock(root / ".lock"):
            directory_lock.release()
            shutil.rmtree(private_directory)
