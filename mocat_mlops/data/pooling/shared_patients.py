"""Detection of the patients who are in two cohorts, by their ids and by their values."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.value_scale import is_discrete
from mocat_mlops.data.duplicates.patient_identity import SampleTable, resolve_identities
from mocat_mlops.data.duplicates.public_ids import extract_public_id
from mocat_mlops.data.duplicates.remeasured import find_remeasured_rows
from mocat_mlops.data.duplicates.replicates import RowIndices

# Labs that number their samples alike share more than this fraction of the smaller one's ids.
MAX_SHARED_ID_FRACTION = 0.5
MIN_LABEL_AGREEMENT = 0.8
MIN_IDENTIFYING_LABELS = 10  # distinct numbers or times, which do not agree by chance
LABEL_TOLERANCE = 0.02  # relative; it allows for rounding in another unit


def find_shared_patients(pool: Cohort, original_ids: Sequence[set[str]]) -> list[RowIndices]:
    """Return the sets of rows that are of one patient, and in several of the pool's sites.

    `original_ids` has each row's sample id and group as its own cohort names them.
    """
    row_sets = {*_match_values(pool), *_match_ids(pool, original_ids)}
    return sorted(rows for rows in row_sets if len(set(pool.sites[list(rows)])) > 1)


def _match_values(pool: Cohort) -> Iterator[RowIndices]:
    """Yield the copies and replicates, and the specimens that two cohorts measured separately."""
    table = SampleTable(
        pool.schema, pool.samples, pool.values, pool.labels, pool.strata, pool.groups
    )
    row_by_sample = {sample: row for row, sample in enumerate(pool.samples)}
    for entry in resolve_identities(table).related:
        yield tuple(sorted(row_by_sample[sample] for sample in entry.samples))
    for view, column_slice in pool.schema.slices.items():
        values = pool.values[:, column_slice]
        if not (view in pool.clinical_views or is_discrete(values)):
            yield from find_remeasured_rows(values, pool.sites)


def _match_ids(pool: Cohort, original_ids: Sequence[set[str]]) -> Iterator[RowIndices]:
    """Yield the rows with the same public id, or with an id that the labels show to be shared."""
    row_by_id: dict[str, dict[str, int]] = {site: {} for site in sorted(set(pool.sites))}
    for row, (site, names) in enumerate(zip(pool.sites, original_ids, strict=True)):
        for name in names:
            row_by_id[site].setdefault(extract_public_id(name) or name, row)
    for first, second in combinations(row_by_id.values(), 2):
        pairs = set()
        for name in first.keys() & second.keys():
            if extract_public_id(name):
                yield tuple(sorted((first[name], second[name])))
            else:
                pairs.add(tuple(sorted((first[name], second[name]))))
        smaller_size = min(len(set(rows.values())) for rows in (first, second))
        if pairs and _are_same_patients(pool, np.array(list(pairs)), smaller_size):
            yield from pairs


def _are_same_patients(pool: Cohort, pairs: NDArray[np.intp], cohort_size: int) -> bool:
    """Return whether the `pairs` of rows with the same id are of the same patients.

    A few shared ids are unlikely to be a coincidence. If most are shared, the cohorts may just be
    numbered alike, and so even be sorted alike by class: only equal numbers or times count then.
    """
    if len(pairs) <= MAX_SHARED_ID_FRACTION * cohort_size:
        first, second = pool.strata[pairs].T
        return bool(np.mean(first == second) >= MIN_LABEL_AGREEMENT)
    targets = pool.y.reshape(len(pool.y), -1)
    return any(
        len(np.unique(first[~np.isnan(first)])) >= MIN_IDENTIFYING_LABELS
        and np.isclose(first, second, rtol=LABEL_TOLERANCE).mean() >= MIN_LABEL_AGREEMENT
        for first, second in targets[pairs].T
    )
