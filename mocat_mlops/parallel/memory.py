"""Returning freed heap memory to the operating system."""

import ctypes
import platform


def trim_heap() -> None:
    """Release the free pages that glibc keeps for each thread, which would add to the next peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
