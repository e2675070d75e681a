"""A model's predictions for a labelled cohort, with a reason for each excluded sample."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.loaders.labelled_cohort import LabelledCohort
from mocat_mlops.data.loaders.source import DatasetArgument
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.evaluation.transfer_units import convert_to_model_units
from mocat_mlops.jobs.common.cohort_input import COPIES, load_cohort_input
from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Array, Groups, Outcome, Targets
from mocat_mlops.outcomes.classification.outcome import DEFAULT_LABEL_COLUMN
from mocat_mlops.scoring.drift_summary import FileDrift
from mocat_mlops.scoring.predict import ScoringOptions, predict_with_drift
from mocat_mlops.tracking.training_record import TrainingRecord

log = logging.getLogger(__name__)

NO_VALUES = "with no values in the model's views"

RowMask = NDArray[np.bool_]


@dataclass(frozen=True)
class CohortPredictions:
    """A model's predictions for the samples of a cohort that it can be tested on."""

    cohort: str
    samples: list[str]
    y: Targets
    groups: Groups
    subgroups: Mapping[str, Groups]
    predictions: Array
    values: NDArray[np.float32]  # the model's input rows
    is_seen: RowMask  # the model was trained on or adapted to this sample
    is_seen_with_label: RowMask  # the model had this sample's label
    has_training_record: bool  # False if the model was trained in another store
    drift: FileDrift
    excluded_samples: Mapping[str, list[str]]  # the cohort's other samples, by reason
    strata: Mapping[str, str] = field(default_factory=dict)  # by sample, excluded ones too
    exclusions: tuple[Exclusion, ...] = ()  # what the readers dropped
    findings: tuple[str, ...] = ()  # on an accepted loss, swaps and copied rows; no sample ids

    def select_samples(self, samples: list[str]) -> CohortPredictions:
        """Return the predictions for `samples`, in that order."""
        row_by_sample = {sample: row for row, sample in enumerate(self.samples)}
        rows = np.array([row_by_sample[sample] for sample in samples])
        return replace(
            self,
            samples=samples,
            y=self.y[rows],
            groups=self.groups[rows],
            subgroups={name: levels[rows] for name, levels in self.subgroups.items()},
            predictions=self.predictions[rows],
            values=self.values[rows],
            is_seen=self.is_seen[rows],
            is_seen_with_label=self.is_seen_with_label[rows],
        )


class EncodedLabels(NamedTuple):
    y: Targets
    has_label: RowMask  # the sample has a label of the model's outcome
    excluded_samples: dict[str, list[str]]  # the other samples, by reason


def encode_labels(cohort: LabelledCohort, outcome: Outcome) -> EncodedLabels:
    """Encode the labels of `cohort` as targets of the model's `outcome`, in the model's units."""
    labels = np.array(cohort.convert_labels(outcome))
    samples = np.array(cohort.rows.samples)
    y = outcome.encode_labels(labels)
    has_label = outcome.has_label(y)
    y = convert_to_model_units(y, cohort.outcome, outcome, cohort.accept)
    site_by_sample = cohort.subgroups.get("site", {})
    y = outcome.attach_sites(y, np.array([site_by_sample.get(sample, "") for sample in samples]))

    cohort_columns = cohort.outcome.label_columns
    model_columns = outcome.label_columns
    is_named = DEFAULT_LABEL_COLUMN not in (*cohort_columns, *model_columns)
    if is_named and not set(model_columns) <= set(cohort_columns):
        log.info(
            "The model's %s is tested against %s.",
            format_list(model_columns),
            format_list(cohort_columns),
        )
    # A label's first cell is its class, if it has one.
    unknown_classes = sorted(
        {label.partition(LABEL_SEPARATOR)[0] for label in labels[~has_label]} - {""}
    )
    if unknown_classes and not has_label.any():
        raise MocatError(
            f"{cohort.name}: no sample has a label of the model's {outcome}. Its labels are"
            f" {format_list(unknown_classes)}. Rename them with `classes` in a manifest."
        )

    quoted_classes = format_list(f"'{name}'" for name in unknown_classes)
    mask_by_reason = {
        **{
            exclusion.reason: np.isin(samples, exclusion.names)
            for exclusion in cohort.exclusions
            if exclusion.unit == "sample" and not exclusion.view
        },
        "with no row in the table of labels": ~np.isin(samples, list(cohort.labels)),
        "as `classes` in the manifest does not keep their label": np.isin(samples, cohort.excluded),
        "with no label": labels == "",
        f"as the model does not know the label {quoted_classes}": ~has_label,
    }
    first_reason = np.argmax(list(mask_by_reason.values()), axis=0)
    excluded_samples = {
        reason: samples[~has_label & (first_reason == index)].tolist()
        for index, reason in enumerate(mask_by_reason)
    }
    return EncodedLabels(y, has_label, excluded_samples)


def format_exclusions(excluded_samples: Mapping[str, list[str]]) -> str:
    """Return each reason with its count and two sample ids, for the terminal only."""
    return "; ".join(
        f"{len(samples):,} {reason} ({format_list(samples, 2)})"
        for reason, samples in excluded_samples.items()
        if samples
    )


def log_excluded_samples(
    excluded_samples: Mapping[str, list[str]], logged_exclusions: Sequence[Exclusion]
) -> None:
    """Log a warning for each reason, unless the loader has logged it in `logged_exclusions`."""
    logged_reasons = {
        exclusion.reason
        for exclusion in logged_exclusions
        if exclusion.unit == "sample" and not exclusion.view
    }
    for reason, samples in excluded_samples.items():
        if reason not in logged_reasons:
            log.warning("Left out, %s: %d (%s).", reason, len(samples), format_list(samples, 3))


def select_rows(rows: SampleMatrix, keep_mask: RowMask) -> SampleMatrix:
    return SampleMatrix(list(compress(rows.samples, keep_mask)), rows.values[keep_mask])


def predict_cohort(
    bundle: Bundle, record: TrainingRecord, dataset: DatasetArgument, request: ScoringOptions
) -> CohortPredictions:
    """Predict the labelled samples of `dataset`, even if scoring would reject it for its drift."""
    loaded = load_cohort_input(dataset, request.build_input_schema(bundle), record)
    cohort = loaded.cohort
    rows = cohort.rows
    outcome = bundle.info.outcome
    y, has_label, excluded_samples = encode_labels(cohort, outcome)
    excluded_samples[COPIES] = select_rows(rows, has_label & loaded.is_copy).samples
    has_label = has_label & ~loaded.is_copy

    predictions = np.full((len(has_label), outcome.output_count), np.nan)
    is_empty = np.isnan(rows.values).all(1)
    is_scored = has_label & ~is_empty
    if is_scored.any():
        output, drift = predict_with_drift(bundle, [select_rows(rows, is_scored)], "", request)
        predictions[is_scored] = outcome.parse_output_columns(output.table)
    keep_mask = ~np.isnan(predictions).any(1)
    excluded_samples[NO_VALUES] = select_rows(rows, has_label & is_empty).samples
    incomplete_samples = select_rows(rows, is_scored & ~keep_mask).samples
    excluded_samples["with too few values that the model uses"] = incomplete_samples
    if not keep_mask.any():
        raise MocatError(
            f"{cohort.name}: no sample has both values and a label of the model's {outcome}."
            f" There are {format_exclusions(excluded_samples)}."
        )
    if accepted_bias := loaded.check_losses(has_label, keep_mask):
        log.warning(accepted_bias)

    samples = select_rows(rows, keep_mask).samples
    is_seen = loaded.mark_seen(record)
    is_seen_with_label = (
        loaded.mark_seen(record.select_labelled()) if record.unlabelled else is_seen
    )
    return CohortPredictions(
        cohort=cohort.name,
        samples=samples,
        y=y[keep_mask],
        groups=loaded.groups[keep_mask],
        subgroups={
            name: np.array([level_by_sample.get(sample, "") for sample in samples])
            for name, level_by_sample in cohort.subgroups.items()
        },
        predictions=predictions[keep_mask],
        values=rows.values[keep_mask],
        is_seen=is_seen[keep_mask],
        is_seen_with_label=is_seen_with_label[keep_mask],
        has_training_record=record.is_complete,
        drift=drift,
        excluded_samples={reason: ids for reason, ids in excluded_samples.items() if ids},
        strata=loaded.strata,
        exclusions=loaded.exclusions,
        findings=(*filter(None, [accepted_bias]), *loaded.findings),
    )


def predict_with_force(bundle: Bundle, rows: SampleMatrix) -> tuple[Array, FileDrift]:
    """Return the predictions and the drift of `rows`, even if scoring would reject them."""
    output, drift = predict_with_drift(bundle, [rows], "", ScoringOptions(force=True))
    return output.outcome.parse_output_columns(output.table), drift
