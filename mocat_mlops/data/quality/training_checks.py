"""Checks that a cohort and its split must pass before training."""

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.categories import check_categories
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.value_scale import mark_outside_domain
from mocat_mlops.data.quality.covariate_codes import check_covariate_codes
from mocat_mlops.data.quality.leaks import Leak, find_leaks
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.text import quote_yaml_scalar

MAX_LISTED_LEAKS = 5


def check_trainable(cohort: Cohort, is_test: NDArray[np.bool_]) -> None:
    """Raise `MocatError` if a model cannot be trained on the rows outside `is_test`."""
    row_count = np.count_nonzero(~is_test)
    max_row_count = limits.MAX_TRAINING_SAMPLES
    if row_count > max_row_count:
        raise MocatError(
            f"{row_count:,} training rows are over the limit of {max_row_count:,}. Hold out"
            " more of them with --holdout or --split."
        )
    cohort.outcome.check_trainable(cohort.y[~is_test], cohort.groups[~is_test])
    check_categories(cohort.schema, cohort.values, cohort.groups)
    for view, has_view in zip(cohort.schema.views, cohort.compute_view_mask().T, strict=True):
        if not has_view[~is_test].any():
            raise MocatError(f"No training row has view '{view}'. Change the split, or drop it.")
        check_covariate_codes(cohort, view)
        check_domain(cohort, view, cohort.get_settings(view).transform)
        _check_not_constant(cohort, view)
    _check_no_leaks(cohort, ~is_test)


def _check_not_constant(cohort: Cohort, view: str) -> None:
    values = cohort.values[:, cohort.schema.slices[view]]
    if not (np.fmax.reduce(values) > np.fmin.reduce(values)).any():
        raise MocatError(
            f"View '{view}' is constant: each of its features has one value for every sample that"
            " has it. Check that the ids in its file match the labels' (`id_length`, `sample_map`),"
            " and its `keep_rows`; or remove the view from `views`."
        )


def _check_no_leaks(cohort: Cohort, row_mask: NDArray[np.bool_]) -> None:
    leaks = [leak for leak in find_leaks(cohort, row_mask) if leak.name not in cohort.accept]
    if not leaks:
        return
    view = leaks[0].view
    view_leaks = [leak for leak in leaks if leak.view == view]
    sentences = [leak.description for leak in view_leaks[:MAX_LISTED_LEAKS]]
    sentences.append("A model would read the outcome from this, and fail on new patients.")
    sentences.append(_format_removal_hint(cohort, view, view_leaks))
    sentences.append("It could instead be known before the outcome is.")
    sentences.append(format_accept_hint(*(leak.name for leak in view_leaks)))
    raise MocatError(" ".join(sentences))


def _format_removal_hint(cohort: Cohort, view: str, leaks: list[Leak]) -> str:
    names = [leak.feature for leak in leaks]
    if not all(names) or len(names) == len(cohort.schema.views[view]):
        return f"Remove '{view}' from `views`, or label only the samples that have it."
    yaml_names = ", ".join(map(quote_yaml_scalar, names))
    return (
        f"Under views.{view} in the manifest, add `drop_features: [{yaml_names}]`; in Python,"
        f" drop {format_list(map(repr, names))} from the view."
    )


def check_domain(cohort: Cohort, view: str, transform: str) -> None:
    """Raise if a value of `view` is outside the domain of `transform`."""
    values = cohort.values[:, cohort.schema.slices[view]]
    invalid_mask = mark_outside_domain(values, transform)
    if invalid_mask is None:
        return
    row_index, column_index = divmod(int(invalid_mask.argmax()), values.shape[1])
    sample = cohort.samples[row_index]
    feature = cohort.schema.views[view][column_index]
    raise MocatError(
        f"View '{view}' has the transform {transform}, which cannot take"
        f" {values[row_index, column_index]:g}: feature '{feature}' of sample '{sample}'."
        " If the values are transformed already, use `transform: none`."
    )
