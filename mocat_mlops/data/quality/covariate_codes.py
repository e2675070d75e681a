"""Missing-value codes, such as -999, in the numeric features of a covariate view."""

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.labels.missing_codes import LONG_CODE, find_numeric_codes
from mocat_mlops.data.quality.leaks import MAX_TABLE_WIDTH, has_clinical_features
from mocat_mlops.errors import MocatError, format_count, format_list

MIN_LONG_CODE = 999  # the smallest magnitude that `LONG_CODE` matches


def check_covariate_codes(cohort: Cohort, view: str) -> None:
    """Raise if a numeric feature of `view` has a missing-value code that is not declared.

    A narrow view that is not clinical may be an assay, so only a `LONG_CODE` counts there.
    """
    names = cohort.schema.views[view]
    is_clinical = has_clinical_features(cohort, view)
    if not is_clinical and len(names) > MAX_TABLE_WIDTH:
        return
    values = cohort.values[:, cohort.schema.slices[view]]
    for name, column in zip(names, values.T, strict=True):
        finding_name = f"missing_code:{view}:{name}"
        if name in cohort.schema.get_coding(view).levels or finding_name in cohort.accept:
            continue
        if not is_clinical and not (np.abs(column) >= MIN_LONG_CODE).any():
            continue
        codes = find_numeric_codes(column[np.isfinite(column)].astype(str).tolist())
        if not is_clinical:
            codes = [
                code
                for code in filter(LONG_CODE.fullmatch, codes)
                if np.count_nonzero(column == np.float32(code)) > 1 or code.startswith("-")
            ]
        if not codes:
            continue
        code_values = np.array(codes, np.float32)
        advice = f"Under views.{view} in the manifest, add `missing: [{', '.join(codes)}]`"
        is_shared = np.isin(values, code_values).any(axis=0).sum() > 1
        if is_shared and not all(map(LONG_CODE.fullmatch, codes)):
            advice = "Leave those cells empty, as `missing` would apply to the other columns too"
        sample_count = int(np.isin(column, code_values).sum())
        raise MocatError(
            f"The feature '{view}:{name}' has {format_list(codes)} for"
            f" {format_count(sample_count, 'sample')}, which looks like a code for a missing value."
            f" {advice}; in Python, replace it by NaN. It could instead be a real value."
            f" {format_accept_hint(finding_name)}"
        )
