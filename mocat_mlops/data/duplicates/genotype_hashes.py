"""Hashes of blocks of genotype calls, which recognise a sample without storing its genotypes."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.duplicates.ranks import Matrix

BLOCK_COUNT = 32
BLOCK_SIZE = 48
MIN_HETEROZYGOUS_CALLS = 8  # in a block; rows with fewer coincide by chance
# Of the patients. If more share half a block's calls, its variants are in linkage disequilibrium.
MAX_COLLISION_FRACTION = 0.02
MISSING_CALL = -1


def hash_genotype_blocks(
    values: Matrix, schema: Schema, groups: NDArray[np.str_] | None = None
) -> list[set[str]]:
    """Return each row's hashes. With `groups`, omit the blocks that do not separate patients."""
    hashes: list[set[str]] = [set() for _ in values]
    for prefix, calls in _iterate_blocks(values, schema):
        is_informative = np.count_nonzero(calls == 1, axis=1) >= MIN_HETEROZYGOUS_CALLS
        if groups is None or _is_discriminating(calls[is_informative], groups[is_informative]):
            for row in np.flatnonzero(is_informative).tolist():
                hashes[row].add(hashlib.sha256(prefix + calls[row].tobytes()).hexdigest()[:16])
    return hashes


def _iterate_blocks(values: Matrix, schema: Schema) -> Iterator[tuple[bytes, NDArray[np.int8]]]:
    """Yield a label and the rounded calls of each block, whose variants depend only on `schema`."""
    for view, columns in schema.slices.items():
        variant_count = len(schema.get_coding(view).alleles)
        if variant_count < BLOCK_SIZE:
            continue
        # RandomState's stream is the same in every NumPy release.
        random = np.random.RandomState(0)
        for block_index in range(BLOCK_COUNT):
            indices = columns.start + random.permutation(variant_count)[:BLOCK_SIZE]
            calls = np.nan_to_num(values[:, indices].round(), nan=MISSING_CALL).astype(np.int8)
            yield f"{view}:{block_index}:".encode(), calls


def _is_discriminating(calls: NDArray[np.int8], groups: NDArray[np.str_]) -> bool:
    first_rows = np.unique(groups, return_index=True)[1]
    distinct_count = len({row.tobytes() for row in calls[first_rows, : BLOCK_SIZE // 2]})
    return distinct_count >= (1 - MAX_COLLISION_FRACTION) * len(first_rows)
