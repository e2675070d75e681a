"""Opening of input files, plain or gzipped, with I/O errors converted to `MocatError`."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from mocat_mlops import limits
from mocat_mlops.errors import MocatError, PathNotFoundError, SettingError

STANDARD_INPUT = Path("-")
ENCODING_HINT = (
    "Save it as UTF-8, or name its encoding in a manifest: `encoding: windows-1252` for Excel's"
    " CSV, or `encoding: utf-16` for its Unicode Text. `mocat data init` takes --encoding."
)


class InMemoryFile(NamedTuple):
    """A file's bytes, for a worker that cannot access the file."""

    content: bytes
    title: str

    @classmethod
    def from_path(cls, source: Path) -> InMemoryFile:
        """Read `source` into memory. Raise if it exceeds the size limit for a worker."""
        stream, title = _open_raw(source)
        with stream:
            content = stream.read(limits.MAX_TRANSFER_BYTES + 1)
        limits.check_count(
            title, len(content), limits.MAX_TRANSFER_BYTES, "bytes to send to a worker"
        )
        return cls(content, title)

    def read_bytes(self) -> bytes:
        return self.content

    def __repr__(self) -> str:
        return self.title  # Never the content, which Dask would write to its logs.


def get_source_title(source: Path) -> str:
    """Return the name of `source` for messages."""
    return "standard input" if source == STANDARD_INPUT else str(source)


def _open_raw(source: Path | InMemoryFile) -> tuple[io.BufferedReader[Any], str]:
    if isinstance(source, InMemoryFile):
        return io.BufferedReader(io.BytesIO(source.content)), source.title
    if source == STANDARD_INPUT:
        return io.BufferedReader(_CountingReader(sys.stdin.buffer)), get_source_title(source)
    try:
        return io.BufferedReader(io.FileIO(source)), str(source)
    except OSError as error:
        raise PathNotFoundError(f"Cannot read {source}: {error.strerror or error}.") from error


def open_binary(source: Path | InMemoryFile) -> tuple[io.BufferedReader[Any], str]:
    """Return a stream of the decompressed bytes of `source`, and its name for messages."""
    stream, title = _open_raw(source)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        return io.BufferedReader(_GzipReader(stream, title)), title
    return stream, title


def validate_encoding(name: str) -> str:
    """Return `name`, or raise `SettingError` if it is not a text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise SettingError("expected an encoding such as windows-1252 or utf-16.") from error
    return name


@contextmanager
def translate_decoding_errors(title: str, encoding: str | None) -> Iterator[None]:
    """Convert a `UnicodeError` to `MocatError`. `encoding` is the manifest's, if it has one."""
    try:
        yield
    except UnicodeError as error:
        if encoding:
            cause = f"{encoding} ({error}). Correct `encoding` in the manifest."
        else:
            cause = f"UTF-8. {ENCODING_HINT}"
        raise MocatError(f"{title}: it is not text in {cause}") from error


def iterate_text_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the non-blank lines of `path`, without line endings."""
    stream, title = open_binary(path)
    with (
        io.TextIOWrapper(stream, encoding or "utf-8") as text,
        translate_decoding_errors(title, encoding),
    ):
        while line := text.readline(limits.MAX_LINE_BYTES + 1).removeprefix("\ufeff"):
            limits.check_count(title, len(line), limits.MAX_LINE_BYTES, "characters in a line")
            if not line.isspace():
                yield line.rstrip("\n")


class _CountingReader(io.RawIOBase):
    """A stream that counts the bytes read from it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self.byte_count += len(chunk)
        return len(chunk)


class _GzipReader(_CountingReader):
    """A decompressing stream that raises if the compression ratio exceeds the limit."""

    def __init__(self, stream: IO[bytes], title: str) -> None:
        self._file = stream
        self._compressed_reader = _CountingReader(stream)
        self._title = title
        super().__init__(gzip.GzipFile(fileobj=self._compressed_reader))  # type: ignore[arg-type]

    def readinto(self, buffer: Any) -> int:
        try:
            size = super().readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise MocatError(f"{self._title}: the file is damaged ({error}).") from error
        max_ratio = limits.MAX_COMPRESSION_RATIO
        max_byte_count = max_ratio * self._compressed_reader.byte_count
        if self.byte_count > max(limits.RATIO_CHECK_MIN_BYTES, max_byte_count):
            raise MocatError(
                f"{self._title}: it unpacks to more than the limit of {max_ratio} times its"
                " size. If it is a real table, unpack it first."
            )
        return size

    def close(self) -> None:
        self._file.close()
        super().close()
