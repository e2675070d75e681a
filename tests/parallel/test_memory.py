"""Tests of returning freed heap memory."""

import platform
import subprocess
import sys

import pytest

# The small blocks stay allocated between the large ones, so the heap cannot shrink by itself.
FRAGMENT_HEAP_SCRIPT = """
import resource
from pathlib import Path
from mocat_mlops.parallel.memory import trim_heap

def read_resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20

blocks = [b"x" * size for _ in range(1000) for size in (1 << 16, 1 << 10)]
del blocks[::2]
initial_mib = read_resident_mib()
trim_heap()
print(initial_mib - read_resident_mib())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_trim_heap_releases_freed_blocks():
    released_mib = int(subprocess.check_output([sys.executable, "-c", FRAGMENT_HEAP_SCRIPT]))
    assert released_mib >= 40  # of the 62 that were freed
