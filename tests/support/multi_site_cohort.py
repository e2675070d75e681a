"""A generated cohort from several labs."""

import numpy as np

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.outcomes.classification.outcome import Classification


def generate_site_cohort(
    sizes=(30, 30, 30, 30), effect="none", case_fraction=0.5, feature_count=60, seed=0
):
    """Return a cohort with one site per entry of `sizes`, whose cases have 15 features raised.

    `case_fraction` is one number for all sites, or one per site. With `effect="level"`, each site
    adds one offset to all its values. With `effect="some"`, it adds a separate offset to each of
    20 features, including 5 of the 15.
    """
    rng = np.random.RandomState(seed)
    site_indices = np.repeat(np.arange(len(sizes)), sizes)
    is_case = rng.rand(len(site_indices)) < np.broadcast_to(case_fraction, len(sizes))[site_indices]
    values = rng.normal(size=(len(site_indices), feature_count)) + np.resize(
        [-3, 0, 2, 7], feature_count
    )
    values[:, :15] += 0.7 * is_case[:, None]
    if effect == "level":
        values += np.linspace(-1.5, 1.5, len(sizes))[site_indices, None]
    elif effect == "some":
        values[:, 10:30] += rng.normal(0, 3, (len(sizes), 20))[site_indices]
    samples = [f"s{index:04}" for index in range(len(site_indices))]
    return Cohort(
        "labs",
        Schema({"rna": [f"g{index}" for index in range(feature_count)]}),
        samples,
        values.astype(np.float32),
        np.where(is_case, "case", "control"),
        np.array(samples),
        Classification.from_labels(["case", "control"]),
        subgroups={"site": np.array([f"lab{site_index}" for site_index in site_indices])},
    )
