"""A compact set of feature names, which a bundle stores as one string."""

import base64
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

HASH_DTYPE = "<u4"
ANY_NAME = "*"  # the set that contains every name


def add_names(encoded_set: str, names: Iterable[str]) -> str:
    """Return `encoded_set` with `names` added. It is the base64 of their sorted CRC-32 hashes."""
    if encoded_set == ANY_NAME:
        return encoded_set
    hashes = {*_decode_hashes(encoded_set).tolist(), *map(_hash_name, names)}
    return base64.b64encode(np.array(sorted(hashes), HASH_DTYPE).tobytes()).decode()


def mark_members(encoded_set: str, names: Iterable[str]) -> list[bool]:
    """Return whether each of `names` is in `encoded_set`, ignoring letter case."""
    if encoded_set == ANY_NAME:
        return [True for _ in names]
    hashes = set(_decode_hashes(encoded_set).tolist())
    return [_hash_name(name) in hashes for name in names]


def _hash_name(name: str) -> int:
    return zlib.crc32(name.casefold().encode(errors="replace"))


def _decode_hashes(encoded_set: str) -> NDArray[np.uint32]:
    return np.frombuffer(base64.b64decode(encoded_set), HASH_DTYPE)
