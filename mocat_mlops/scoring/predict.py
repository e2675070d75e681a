"""Scoring of sample matrices: predictions, conformal outputs and per-row warnings."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import MAX_CONCURRENT_BATCHES, Bundle, ScoringOutputs
from mocat_mlops.data.core.categories import OTHER_LEVEL
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.core.value_scale import mark_outside_domain
from mocat_mlops.drift.row_drift import DriftMonitor
from mocat_mlops.drift.value_ranges import RangeCheck, check_value_ranges
from mocat_mlops.errors import InputMismatchError, MocatError, format_count, format_list
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.parallel.executors import SerialExecutor
from mocat_mlops.scoring.drift_summary import FileDrift, format_adaptation_hint
from mocat_mlops.scoring.explain import Explainer, get_explanation_columns
from mocat_mlops.scoring.missing_weight import FeatureWeights
from mocat_mlops.settings import defaults
from mocat_mlops.settings.preprocessing import describe_transform

log = logging.getLogger(__name__)

NO_PREDICTION = "no usable values, so no prediction"


@dataclass(frozen=True)
class ScoringOptions:
    """The options of one scoring call."""

    coverage: float = defaults.COVERAGE
    explain: bool = False
    force: bool = False  # score input that does not fit the model, with warnings
    horizons: Sequence[float] = ()  # the times at which survival is predicted

    def __post_init__(self) -> None:
        if not 0.5 <= self.coverage < 1:
            raise MocatError(f"The coverage must be from 0.5 to under 1, not {self.coverage}.")

    def build_input_schema(self, bundle: Bundle) -> Schema:
        """Return the schema with which to read input for `bundle` under these options."""
        if self.force:
            return replace(bundle.info.schema, required_match_fraction=0)
        return replace(bundle.info.schema, is_negligible=FeatureWeights(bundle).is_negligible)


class Predictions(NamedTuple):
    """The output table of one file, and its drift metrics."""

    table: dict[str, list[Any]]  # by column, with None where there is no prediction
    drift: dict[str, dict[str, float]]  # by view
    outcome: Outcome


def get_output_columns(outcome: Outcome) -> dict[str, type]:
    return {"sample": str, **outcome.output_columns, "warnings": str, "model": str}


def predict(
    bundle: Bundle, blocks: Iterable[SampleMatrix], model: str, request: ScoringOptions
) -> Predictions:
    """Score the `blocks` of one file, and warn if it has drifted. `model` labels the output rows.

    Raise InputMismatchError if the file does not match the model, unless `request.force` is set.
    """
    predictions, drift = predict_with_drift(bundle, blocks, model, request)
    if drift.rejections and not request.force:
        view, reason = next(iter(drift.rejections.items()))
        # Adapting does not restore a missing feature.
        hint = (
            ""
            if view in drift.incomplete_views
            else format_adaptation_hint(bundle.info, model, view)
        )
        raise InputMismatchError(reason + hint)
    for scale_warning in drift.scale_warnings.values():
        log.warning(scale_warning)
    if drift.shifts:
        log.warning(
            drift.describe_shifts() + format_adaptation_hint(bundle.info, model, *drift.shifts)
        )
    if file_warning := drift.format_row_warning():
        predictions.table["warnings"] = [
            f"{row_warning}; {file_warning}" if row_warning else file_warning
            for row_warning in predictions.table["warnings"]
        ]
    return predictions


def predict_with_drift(
    bundle: Bundle, blocks: Iterable[SampleMatrix], model: str, request: ScoringOptions
) -> tuple[Predictions, FileDrift]:
    """Return the predictions and the file-level drift, without rejecting the file for drift."""
    info = bundle.info
    outcome = info.outcome.with_horizons(request.horizons)
    explainer = Explainer(bundle) if request.explain else None
    column_names = list(get_output_columns(outcome))
    if explainer:
        column_names += get_explanation_columns(info)
    table: dict[str, list[Any]] = {name: [] for name in column_names}
    inspector = _InputInspector(bundle, request.force)
    # The diagnostics need the placeholders, which may show a wrong unit in every row.
    for (samples, raw_values), graph_outputs in _iter_graph_outputs(bundle, blocks):
        predictions, confidence, statistics, score_sums = graph_outputs
        range_check = check_value_ranges(raw_values, info.schema, inspector.ranges_by_view)
        values, imputed_rows, _ = range_check
        if imputed_rows.any():
            outputs = bundle.compute_outputs(
                values[imputed_rows], (outcome.output_tensor_name, "confidence")
            )
            predictions[imputed_rows], confidence[imputed_rows] = outputs
        is_usable, warnings = inspector.inspect_rows(
            samples, raw_values, statistics, score_sums, range_check
        )
        outcome_columns = outcome.format_output_columns(
            predictions, confidence, info.conformal, request.coverage
        )
        explanations = zip(*explainer.explain_rows(values), strict=True) if explainer else ()
        columns = [
            samples,
            *(_mask_unusable(cells, is_usable) for cells in outcome_columns),
            warnings,
            [model] * len(samples),
            *(_mask_unusable(cells, is_usable) for cells in explanations),
        ]
        for column, cells in zip(table.values(), columns, strict=True):
            column.extend(cells)
    drift = FileDrift.from_monitors(bundle, inspector.monitors, table, request.coverage)
    return Predictions(table, drift.metrics, outcome), inspector.add_rejections(drift)


def _iter_graph_outputs(
    bundle: Bundle, blocks: Iterable[SampleMatrix]
) -> Iterator[tuple[SampleMatrix, ScoringOutputs]]:
    """Yield each block with its outputs. The next blocks are run on other threads meanwhile."""
    blocks = iter(blocks)
    first_blocks = list(islice(blocks, 2))
    is_single_block = len(first_blocks) < 2
    executor = SerialExecutor() if is_single_block else ThreadPoolExecutor(MAX_CONCURRENT_BATCHES)
    with executor:
        yield from executor.map(
            lambda block: (block, bundle.predict(block.values)),
            chain(first_blocks, blocks),
            buffersize=MAX_CONCURRENT_BATCHES,
        )


def _mask_unusable(cells: Sequence[Any], is_usable: Sequence[bool]) -> list[Any]:
    return [cell if usable else None for cell, usable in zip(cells, is_usable, strict=True)]


class ViewCoverage(NamedTuple):
    """The missing values of one view in a batch of rows."""

    missing_mask: NDArray[np.bool_]  # [rows, features]
    observed_counts: NDArray[np.integer]  # one for each row
    has_view: NDArray[np.bool_]  # the rows with enough observed values for the view to be used
    is_used: NDArray[np.bool_]  # the subset of those with a value that affects the prediction


def compute_view_coverage(
    info: BundleInfo, view: str, raw_values: NDArray[np.float32]
) -> ViewCoverage:
    """Find the missing values in `raw_values`, which has the columns of `view`."""
    feature_count = raw_values.shape[1]
    preprocessing = info.preprocessing[view]
    missing_mask = np.isnan(raw_values)
    if preprocessing["transform"] == "intensity":  # A row with nothing detected is a failed run.
        missing_mask |= ~(raw_values > 0).any(1, keepdims=True)
    if missing_mask.any():
        observed_counts = feature_count - missing_mask.sum(1)
    else:
        observed_counts = np.full(len(raw_values), feature_count)
    has_view = observed_counts >= preprocessing["least_observed"]
    is_used = has_view & (~missing_mask & info.is_used[info.schema.slices[view]]).any(axis=1)
    return ViewCoverage(missing_mask, observed_counts, has_view, is_used)


class _InputInspector:
    """Finds the missing, invalid and outlying values in each batch of a file."""

    def __init__(self, bundle: Bundle, force: bool) -> None:
        info = bundle.info
        self.info = info
        self.force = force
        self.monitors = [
            DriftMonitor(
                view,
                thresholds,
                info.shift_references.get(view),
                info.preprocessing[view]["transform"],
            )
            for view, thresholds in info.drift_thresholds.items()
        ]
        self.ranges_by_view = {
            view: thresholds.ranges
            for view, thresholds in info.drift_thresholds.items()
            if thresholds.ranges is not None
        }
        self._weights = FeatureWeights(bundle)
        self._has_value = np.zeros(len(info.schema.columns), bool)  # in any row so far
        self._range_examples: dict[str, str] = {}  # by view

    def add_rejections(self, drift: FileDrift) -> FileDrift:
        """Add the rejection for absent features, and an example to that of a clinical view."""
        absent_mask = ~self._has_value
        for monitor, (view, column_slice) in zip(
            self.monitors, self.info.schema.slices.items(), strict=True
        ):
            # The rows' warnings name an absent view or clinical variable.
            if not monitor.row_count or view in self.ranges_by_view:
                absent_mask[column_slice] = False
        rejections = self._weights.find_rejections(absent_mask)
        incomplete_views = frozenset(rejections.keys() - drift.rejections.keys())
        for view, reason in drift.rejections.items():
            rejections[view] = reason + self._range_examples.get(view, "")
        return replace(drift, rejections=rejections, incomplete_views=incomplete_views)

    def inspect_rows(
        self,
        samples: Sequence[str],
        values: NDArray[np.float32],
        statistics: Array,
        score_sums: Array,
        range_check: RangeCheck,
    ) -> tuple[list[bool], list[str]]:
        """Return whether each row has a value that the model uses, and each row's warnings."""
        schema = self.info.schema
        warnings: list[list[str]] = [[] for _ in samples]
        is_usable = np.zeros(len(samples), bool)
        imputed_mask = np.zeros(values.shape, bool)
        for row_index, view, message in range_check.warnings:
            warnings[row_index].append(message)
            self._range_examples.setdefault(view, f" In sample '{samples[row_index]}', {message}.")
        for view_index, (view, column_slice) in enumerate(schema.slices.items()):
            raw_values = values[:, column_slice]
            feature_count = raw_values.shape[1]
            missing_mask, observed_counts, has_view, is_used = compute_view_coverage(
                self.info, view, raw_values
            )
            is_clinical = view in self.ranges_by_view
            if is_clinical:
                is_used = compute_view_coverage(
                    self.info, view, range_check.values[:, column_slice]
                ).is_used
            is_usable |= is_used
            self._has_value[column_slice] |= ~missing_mask.all(0)
            for row in np.flatnonzero(observed_counts < feature_count):
                missing_count = feature_count - observed_counts[row]
                message = _describe_missing(view, missing_count, feature_count, has_view[row])
                if is_clinical and has_view[row]:
                    missing_names = compress(self.info.views[view], missing_mask[row])
                    message += f" ({format_list(missing_names, 10)})"
                elif has_view[row]:
                    imputed_mask[row, column_slice] = missing_mask[row]
                warnings[row].append(message)
            monitor = self.monitors[view_index]
            view_statistics = statistics[:, view_index]
            is_outlier = monitor.add_rows(view_statistics, observed_counts, has_view, raw_values)
            monitor.add_score_sums(score_sums, missing_mask, has_view)
            is_outlier |= self._check_transform_domain(view, samples, raw_values)
            for row in np.flatnonzero(is_outlier):
                warnings[row].append(f"view {view} is far from the training data: check its scale")
        for row_index, message in self._weights.describe_rows(imputed_mask).items():
            warnings[row_index].append(message)
        for column_index, levels in schema.levels.items():
            if OTHER_LEVEL in levels:
                column_name = schema.columns[column_index]
                for row in np.flatnonzero(values[:, column_index] == len(levels) - 1):
                    warnings[row].append(f"{column_name} has a rare or unknown category")
        warning_cells = [
            "; ".join(row_warnings) if usable else NO_PREDICTION
            for row_warnings, usable in zip(warnings, is_usable, strict=True)
        ]
        return is_usable.tolist(), warning_cells

    def _check_transform_domain(
        self, view: str, samples: Sequence[str], raw_values: NDArray[np.float32]
    ) -> NDArray[np.bool_]:
        """Raise MocatError for a value outside the transform's domain; if forced, mark its row."""
        preprocessing = self.info.preprocessing[view]
        invalid_mask = mark_outside_domain(raw_values, preprocessing["transform"])
        if invalid_mask is None:
            return np.zeros(len(raw_values), bool)
        if not self.force:
            row, column = divmod(int(invalid_mask.argmax()), raw_values.shape[1])
            raise MocatError(
                f"Sample '{samples[row]}' has {raw_values[row, column]:g} for"
                f" '{view}:{self.info.views[view][column]}', but this model takes the raw values of"
                f" '{view}' and transforms them itself ({describe_transform(preprocessing)})."
                " Give it those; or if they are another platform's, see `mocat adapt --help`."
            )
        return np.asarray(invalid_mask.any(axis=1))


def _describe_missing(view: str, missing_count: int, feature_count: int, has_view: bool) -> str:
    if has_view:
        return f"{format_count(missing_count, 'missing value')} imputed in {view}"
    if missing_count < feature_count:
        return f"view {view} is not used, as {missing_count / feature_count:.0%} of it is missing"
    return f"view {view} is missing"
