"""What the benchmarks share: a result cache, the baseline release, and timed commands.

The cache is `.benchmarks/CODE_VERSION/`. A benchmark that is run again skips its finished cases
until the package's source changes. Delete the directory to repeat them.

This module imports nothing large, because a child process inherits its parent's peak memory.
"""

import io
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from joblib import Memory, expires_after

from mocat_mlops.files import compute_source_hash

REPOSITORY = Path(__file__).resolve().parents[1]
BASELINE_COMMIT = os.environ.get("BASELINE", "092db36")
CACHE_ROOT = REPOSITORY / ".benchmarks"
CACHE_DIRECTORY = CACHE_ROOT / compute_source_hash()
RSS_UNITS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)

# A decorator that stores a function's results by its source and its arguments. Anything else that
# affects the result, such as an environment variable, must be passed as an argument.
cache_result = Memory(CACHE_DIRECTORY / "results", verbose=0).cache
# For a long run of the baseline, which today's source cannot affect. A machine's speed drifts.
cache_baseline_result = Memory(CACHE_ROOT / "baseline", verbose=0).cache(
    cache_validation_callback=expires_after(hours=6)
)


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s ({self.cpu_seconds:6.1f} CPU s, {self.peak_mib:5.0f} MiB)"


def select_cases(requested: Sequence[str], available: Collection[str]) -> list[str]:
    """Return `requested`, or every `available` case if it is empty. Exit on an unknown case."""
    if unknown := [case for case in requested if case not in available]:
        sys.exit(f"Unknown case {unknown[0]}. Choose from: {' '.join(available)}")
    return list(requested or available)


def export_baseline() -> Path:
    """Return a directory with the source of `BASELINE_COMMIT`, extracting it on first use."""
    directory = CACHE_ROOT / f"source-{BASELINE_COMMIT}"
    if not directory.exists():
        command = ["git", "archive", BASELINE_COMMIT, "mocat_mlops", "pyproject.toml"]
        archive_bytes = subprocess.check_output(command, cwd=REPOSITORY)
        partial_directory = directory.with_suffix(".partial")
        with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
            archive.extractall(partial_directory, filter="data")
        compile_command = [sys.executable, "-m", "compileall", "-q", partial_directory]
        subprocess.run(compile_command, check=True)
        partial_directory.rename(directory)
    return directory


def time_command(
    command: str | Sequence[str], directory: Path, checkout: Path = REPOSITORY
) -> Timing:
    """Run `command` with the package in `checkout`, and with a store in `directory`.

    Its program is `mocat`, `mocat-score` or `python`. Exit with its stderr if it fails.
    """
    program, *arguments = shlex.split(command) if isinstance(command, str) else command
    if program != "python":
        scripts = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
        module, function = scripts[program].split(":")
        arguments = ["-c", f"from {module} import {function}; {function}()", *arguments]
    environment = {
        **os.environ,
        "PYTHONPATH": str(checkout),
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory.absolute()}/mlflow.db",
    }
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            env=environment,
            stdout=stdout,
            stderr=stderr,
        ) as process:
            _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if os.waitstatus_to_exitcode(wait_status):
            sys.exit(f"{stderr.read()}\nFailed with {checkout}: {command}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        peak_mib = usage.ru_maxrss / RSS_UNITS_PER_MIB
        return Timing(seconds, cpu_seconds, peak_mib, stdout.read(), stderr.read())
