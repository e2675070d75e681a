"""The predictions that a model's omics are measured against."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core.sample_matrix import SampleMatrix, join_by_sample
from mocat_mlops.data.loaders.labelled_cohort import read_labelled_cohort
from mocat_mlops.data.loaders.source import DatasetArgument
from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.omics_permutation import average_over_donors
from mocat_mlops.jobs.common.cohort_input import disable_reader_messages
from mocat_mlops.jobs.common.cohort_predictions import predict_with_force
from mocat_mlops.jobs.validation.models import list_clinical_inputs
from mocat_mlops.outcomes.base import Array

log = logging.getLogger(__name__)

# With no clinical value for a larger fraction of the samples, the omics have nothing to beat.
MAX_FRACTION_WITHOUT_CLINICAL = 0.5


class ClinicalPredictions(NamedTuple):
    predictions: Array
    values: NDArray[np.float32]  # the clinical model's input rows
    empty_row_count: int  # the samples with no clinical value, which get the average prediction
    absent_features: Sequence[str]


def has_enough_clinical_values(clinical_values: NDArray[np.float32]) -> bool:
    return bool(np.isnan(clinical_values).all(1).mean() <= MAX_FRACTION_WITHOUT_CLINICAL)


def predict_clinical_model(
    bundle: Bundle, dataset: DatasetArgument, samples: list[str]
) -> ClinicalPredictions | None:
    """Predict every one of `samples`, or return None if `dataset` lacks the clinical variables.

    A comparator that the user did not ask for must not change which samples are tested.
    """
    schema = replace(bundle.info.schema, required_match_fraction=0)
    try:
        with disable_reader_messages():
            rows = read_labelled_cohort(dataset, schema).rows
    except MocatError as error:
        log.warning("No comparison with %s. %s", bundle.info.name, error.args[0])
        return None
    values = join_by_sample([rows], samples)
    if not has_enough_clinical_values(values):
        return None
    predictions, _ = predict_with_force(bundle, SampleMatrix(samples, values))
    is_empty = np.isnan(predictions).any(1)
    if is_empty.any():
        predictions[is_empty] = _compute_predictions(bundle, np.full_like(values[:1], np.nan))
    absent_features = list(compress(schema.columns, np.isnan(values).all(0)))
    return ClinicalPredictions(predictions, values, int(is_empty.sum()), absent_features)


def mark_clinical_columns(bundle: Bundle) -> NDArray[np.bool_]:
    schema = bundle.info.schema
    return np.repeat(np.isin(list(schema.views), list_clinical_inputs(bundle.info)), schema.sizes)


def predict_without_omics(bundle: Bundle, values: NDArray[np.float32]) -> Array:
    """Return the mean prediction for each row of `values`, with other rows' omics."""
    is_clinical = mark_clinical_columns(bundle)

    def predict_with_donors(donor_indices: NDArray[np.intp]) -> Array:
        return _compute_predictions(bundle, np.where(is_clinical, values, values[donor_indices]))

    return average_over_donors(predict_with_donors, len(values))


def _compute_predictions(bundle: Bundle, values: NDArray[np.float32]) -> Array:
    return np.asarray(bundle.compute_outputs(values, [bundle.info.outcome.output_tensor_name])[0])
