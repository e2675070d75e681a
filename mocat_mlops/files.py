"""File utilities: path expansion, the cache directory, hashes and atomic writes."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` or `~user` replaced by that user's home directory.

    Every path from a command, a manifest, an API call or the environment goes through this.
    """
    # Path.expanduser raises on an unknown user, as in Excel's lock file `~$labels.xlsx`.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Return MOCAT_CACHE_DIR, or else the platform's user cache directory for this package."""
    import platformdirs

    configured_directory = os.environ.get("MOCAT_CACHE_DIR")
    return expand_path(configured_directory or platformdirs.user_cache_dir("mocat_mlops"))


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def compute_source_hash() -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of this package's Python files."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `target` if the block succeeds."""
    if target.exists() and not target.is_file():
        yield target  # A device or a pipe cannot be replaced.
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{os.urandom(4).hex()}.{target.name}")
    try:
        yield temporary_path
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_files(content_by_name: Mapping[str, bytes], output_directory: Path) -> None:
    """Write each entry of `content_by_name` atomically, at that path under `output_directory`."""
    for name, content in content_by_name.items():
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_bytes(content)
