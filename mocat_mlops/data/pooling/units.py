"""Checks that the cohorts give a clinical variable or a numeric outcome in the same terms."""

from collections.abc import Iterator
from itertools import compress, permutations

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.pooling.features import MatchedView
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.text import make_level_key

# One cohort's median is this many times another's, and their central 90% do not overlap.
MIN_UNIT_RATIO = 2


def check_units(pool: Cohort) -> None:
    """Raise if a clinical variable or a numeric outcome seems to be in two units."""
    for component, regression in pool.outcome.find_components(Regression):
        has_label, y = component.select_labelled_rows(pool.y)
        _check_unit(pool, regression.label_columns[0], y, pool.sites[has_label])
    for view in pool.clinical_views:
        categorical_names = pool.schema.get_coding(view).levels
        columns = pool.values[:, pool.schema.slices[view]].T
        for name, values in zip(pool.schema.views[view], columns, strict=True):
            if name not in categorical_names:
                is_observed = ~np.isnan(values)
                _check_unit(pool, name, values[is_observed], pool.sites[is_observed])


def check_declared_units(view: MatchedView) -> None:
    """Raise if the manifests give a shared clinical variable different units."""
    for name in compress(view.features, view.is_shared & view.is_clinical):
        units = {cohort: copy.coding.get_unit(name) for cohort, copy in view.copies.items()}
        if len(set(map(make_level_key, units.values())) - {""}) > 1:
            listing = ", ".join(f"'{unit}' in {cohort}" for cohort, unit in units.items() if unit)
            raise MocatError(
                f"View '{view.name}': the `unit` of '{name}' is {listing}. Convert it in one"
                " cohort, or leave it out with `drop_features` in that cohort's manifest."
            )


def _check_unit(
    pool: Cohort, name: str, values: NDArray[np.floating], sites: NDArray[np.str_]
) -> None:
    finding_name = f"value_scale:{name}"
    if finding_name in pool.accept:
        return
    percentiles = {
        site: np.percentile(values[sites == site], [5, 50, 95])
        for site in np.unique(sites).tolist()
        if len(np.unique(values[sites == site])) >= MIN_PATIENTS_PER_LEVEL
    }
    for low_site, high_site in permutations(percentiles, 2):
        _, low_median, low_top = percentiles[low_site]
        high_bottom, high_median, _ = percentiles[high_site]
        if low_top < high_bottom and 0 < MIN_UNIT_RATIO * low_median < high_median:
            raise MocatError(
                f"{pool.name}: '{name}' seems to be in different units: its median is"
                f" {low_median:.3g} in {low_site}, and {high_median:.3g} in {high_site}. Convert it"
                " in one cohort; or leave a clinical variable out, with `drop_features` in that"
                f" cohort's manifest. {format_accept_hint(finding_name)}"
            )


def iter_level_differences(pool: Cohort, site: str) -> Iterator[str]:
    """Yield a clause for each categorical feature with levels that only `site` has."""
    row_mask = pool.sites == site
    for column_index, levels in pool.schema.levels.items():
        codes = pool.values[:, column_index]
        unshared_codes = np.setdiff1d(codes[row_mask & ~np.isnan(codes)], codes[~row_mask])
        counts = [np.count_nonzero(codes == code) for code in unshared_codes]
        # The name of a rare level could identify a patient.
        names = [
            repr(levels[int(code)])
            for code, count in zip(unshared_codes, counts, strict=True)
            if count >= MIN_PATIENTS_PER_LEVEL
        ]
        if names:
            feature = pool.schema.columns[column_index].partition(":")[2]
            yield f"has levels of '{feature}' that no other cohort has ({format_list(names, 3)})"
