"""Distinguishing undetected features from renamed ones, in a file that lists only detected ones."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.protein_groups import parse_accessions

TAXON_PATTERN = re.compile(r"[a-z]__")
# A file may have this many columns of another identifier type, such as annotations or contaminants.
MAX_FOREIGN_COUNT = 2
MAX_FOREIGN_FRACTION = 0.1
MIN_TYPE_FRACTION = 0.2  # of the model's features, for an identifier type to be the model's


def has_foreign_identifiers(
    features: Sequence[str], matched_count: int, unmatched_names: Collection[str]
) -> bool:
    """Return whether many of a file's `unmatched_names` are of another type than `features`."""
    type_counts = Counter(map(_get_identifier_type, features))
    foreign_count = sum(
        type_counts[_get_identifier_type(name)] < MIN_TYPE_FRACTION * len(features)
        for name in unmatched_names
    )
    file_feature_count = matched_count + len(unmatched_names)
    return foreign_count > max(MAX_FOREIGN_COUNT, MAX_FOREIGN_FRACTION * file_feature_count)


def mark_reclassified_taxa(
    features: Sequence[str], unmatched_names: Collection[str]
) -> NDArray[np.bool_]:
    """Mark the `features` whose lowest rank is in `unmatched_names`, under another lineage."""
    leaves = {_get_lowest_rank(name) for name in unmatched_names if TAXON_PATTERN.match(name)}
    return np.array([_get_lowest_rank(name) in leaves for name in features], bool)


def _get_lowest_rank(lineage: str) -> str:
    return re.split(r"[|;.] ?(?=[a-z]__)", lineage)[-1]


def _get_identifier_type(name: str) -> str:
    if TAXON_PATTERN.match(name):
        return "taxon"
    if parse_accessions(name):
        return "accession"
    return "number" if name.isdigit() else "symbol"
