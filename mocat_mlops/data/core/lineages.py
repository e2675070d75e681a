"""Taxonomic lineages, as MetaPhlAn writes them: `k__Bacteria|p__Firmicutes`."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

RANK_PREFIX = re.compile(r"(?<![^\W_])[kdpcofgst]__")
RANK_SEPARATOR = re.compile(rf"\||[;.] ?(?={RANK_PREFIX.pattern})")


def mark_ancestors(names: Sequence[str], descendants: Iterable[str]) -> NDArray[np.bool_]:
    """Mark each of `names` that is a higher rank of one of `descendants`."""
    ancestors: set[str] = set()
    for lineage in descendants:
        ancestors.update(lineage[: match.start()] for match in RANK_SEPARATOR.finditer(lineage))
    return np.array([name in ancestors for name in names], bool)
