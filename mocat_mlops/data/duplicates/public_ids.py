"""The ids that are unique worldwide: TCGA's patients, and the samples of GEO, BioSample and SRA."""

import re
from collections.abc import Iterable

# A pool may have prefixed the id with its cohort, as in COHORT/ID.
PUBLIC_ID = re.compile(
    r"(?:^|/)(TCGA[-._]\w\w[-._][A-Z0-9]{4}|(?:GSM|SAM[NED]A?|[SED]R[RSX])\d{4,})(?![^\W_])"
)


def extract_public_id(name: str) -> str | None:
    """Return the public id with which `name` starts, in one spelling, or None if it has none."""
    match = PUBLIC_ID.search(name)
    return re.sub("[._]", "-", match[1]) if match else None


def collect_public_ids(names: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(None, map(extract_public_id, names)))
