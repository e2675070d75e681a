"""Detection of a view's assay from its layout, feature names and values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.lineages import RANK_PREFIX
from mocat_mlops.settings.preprocessing import PreprocessingSettings

# Keys are in lower case. Salmon, kallisto and RSEM estimate counts, so theirs are fractional.
TRANSFORM_BY_VALUE_COLUMN = {
    "numreads": "counts",
    "est_counts": "counts",
    "expected_count": "counts",
    "tpm": "log",
    "fpkm": "log",
    "npx": "none",
}
MAX_PERCENTAGE = 100.01


def apply_assay_transform(
    settings: PreprocessingSettings,
    features: Sequence[str],
    layout: Mapping[str, Any],
    values: NDArray[np.float32],
) -> PreprocessingSettings:
    """Replace `transform: auto` with the assay's transform, if the file identifies the assay."""
    if settings.transform != "auto":
        return settings
    transform = TRANSFORM_BY_VALUE_COLUMN.get(str(layout.get("value_column", "")).lower())
    if transform is None and _is_taxonomic_profile(features, values):
        transform = "log_ratio"
    # Negative values have been transformed already, whatever the column is called.
    if transform is None or (transform != "none" and (values < 0).any()):
        return settings
    return replace(settings, transform=transform)


def omits_undetected_features(
    features: Sequence[str], layout: Mapping[str, Any], values: NDArray[np.float32]
) -> bool:
    """Return whether the program lists only the features that some sample of the file has.

    MaxQuant, FragPipe and MetaPhlAn do, and write 0 for the other samples. So a feature that such
    a file does not list is 0, and must not depend on which samples were processed together.
    """
    is_intensity_table = "intensity" in str(layout.get("sample_columns", "")).lower()
    if is_intensity_table:
        return bool((values == 0).any())
    return _is_taxonomic_profile(features, values)


def _is_taxonomic_profile(features: Sequence[str], values: NDArray[np.float32]) -> bool:
    """Return whether the features are taxa, and the values relative abundances with zeros."""
    ranks = [RANK_PREFIX.findall(name)[-1] for name in features if RANK_PREFIX.match(name)]
    if 2 * len(ranks) <= len(features):
        return False
    # Each rank adds up to 100 at most, and logged counts do not. Presence is only 0 or 1.
    max_total = 1.02 * MAX_PERCENTAGE * len(set(ranks))
    if np.median(np.nansum(values, axis=1)) > max_total or not ((values > 0) & (values != 1)).any():
        return False
    is_in_range = not ((values < 0).any() or (values > MAX_PERCENTAGE).any())
    return is_in_range and bool((values == 0).any())
