"""The check for a constant view in a cohort that is read for an existing model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.errors import MocatError

# Fewer samples or features than this may be constant by chance.
MIN_CONSTANT_SAMPLES = 20
MIN_CONSTANT_FEATURES = 3


def check_constant_views(
    schema: Schema, matrix: NDArray[np.float32], source: object, accept: Sequence[str]
) -> None:
    """Raise if every sample that has a view has the same values in it."""
    for view, columns in schema.slices.items():
        values = matrix[:, columns]
        finding_name = f"constant_view:{view}"
        is_observed = ~np.isnan(values)
        sample_count = np.count_nonzero(is_observed.any(axis=1))
        feature_count = np.count_nonzero(is_observed.any(axis=0))
        if sample_count < MIN_CONSTANT_SAMPLES or feature_count < MIN_CONSTANT_FEATURES:
            continue
        if finding_name in accept or (np.fmax.reduce(values) > np.fmin.reduce(values)).any():
            continue
        raise MocatError(
            f"{source}: view '{view}' is constant: each of its features has one value for all"
            f" {sample_count:,} samples that have it. Check that the ids in its file match the"
            " labels' (`id_length`, `sample_map`), and its `keep_rows`; or remove the view from"
            f" `views`. {format_accept_hint(finding_name)}"
        )
