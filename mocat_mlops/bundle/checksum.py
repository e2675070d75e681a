"""The SHA-256 checksum that a bundle stores of its own bytes, to detect corrupted weights."""

import hashlib
from mmap import mmap

CHECKSUM_KEY = "mocat.sha256"
PLACEHOLDER_DIGEST = "0" * 64
# The protobuf bytes that precede the digest: the metadata key, then field 2 with a length of 64.
_DIGEST_PREFIX = CHECKSUM_KEY.encode() + b"\x12\x40"


def _compute_checksum(content: bytes | mmap) -> tuple[int, bytes]:
    """Return the offset of the stored digest, and the hexadecimal digest of all the other bytes."""
    offset = content.rfind(_DIGEST_PREFIX) + len(_DIGEST_PREFIX)
    content_view = memoryview(content)
    hasher = hashlib.sha256(content_view[:offset])
    hasher.update(content_view[offset + len(PLACEHOLDER_DIGEST) :])
    return offset, hasher.hexdigest().encode()


def add_checksum(content: bytes) -> bytes:
    """Return `content` with its checksum in place of `PLACEHOLDER_DIGEST`.

    `content` is a serialised ONNX model whose metadata has the placeholder under `CHECKSUM_KEY`.
    """
    offset, digest = _compute_checksum(content)
    return content[:offset] + digest + content[offset + len(PLACEHOLDER_DIGEST) :]


def has_valid_checksum(content: bytes | mmap) -> bool:
    offset, digest = _compute_checksum(content)
    return content[offset : offset + len(digest)] == digest
