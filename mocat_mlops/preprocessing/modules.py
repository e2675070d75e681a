"""The torch modules that convert raw rows to standardised views, fitted to the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.data.core.categories import MIN_PATIENTS_PER_LEVEL
from mocat_mlops.data.core.value_scale import choose_transform, compute_log_offset
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.parallel.memory import trim_heap
from mocat_mlops.preprocessing.drift import DriftStatistics
from mocat_mlops.preprocessing.neighbours import NeighbourImputer
from mocat_mlops.preprocessing.selection import (
    compute_moments,
    select_features,
    split_column_chunks,
)
from mocat_mlops.preprocessing.sites import SiteEffects, compute_orthonormal_basis
from mocat_mlops.preprocessing.transforms import Transform
from mocat_mlops.settings.preprocessing import PROJECTION_CORRECTIONS, PreprocessingSettings

# Z-scores are clipped, so that an outlier or a nearly constant feature cannot dominate.
MAX_Z_SCORE = 8.0
ROW_BATCH_SIZE = 256
# Trimming the heap costs page faults afterwards, so it precedes only an output of this size.
MIN_VALUES_TO_TRIM = 10_000_000


@dataclass(frozen=True)
class ViewConfig:
    """One view's column count and preprocessing configuration."""

    size: int
    settings: PreprocessingSettings = field(default_factory=PreprocessingSettings)
    categorical: Sequence[int] = ()  # the indices of the columns that hold category codes
    name: str = ""
    offset: float | None = None  # added before a log; by default, chosen from the training rows


class PreprocessedBatch(NamedTuple):
    views: list[Tensor]  # each [rows, width]; zeros where a row lacks the view
    present: Tensor  # [rows, views]
    drift: Tensor  # [rows, views, 3]: see `DriftStatistics`


class ViewPreprocessing(nn.Module):
    """One view's feature selection, transform, one-hot encoding, standardisation and imputation.

    `inputs` has the indices of the selected columns, and `forward` takes only those columns. Each
    buffer has one entry per output column.
    """

    source: Tensor  # the index into `inputs`
    level: Tensor  # the category code of a one-hot column, or -1 for a numeric column
    median: Tensor  # as a z-score
    mean: Tensor
    inverse_scale: Tensor  # 0 for a constant column
    correction = "none"

    def __init__(
        self,
        view: Tensor,
        y: Tensor,
        config: ViewConfig,
        objective: Objective,
        sites: Tensor | None,
    ) -> None:
        super().__init__()
        settings = config.settings
        if settings.correction != "auto":
            self.correction = settings.correction
        is_categorical = torch.zeros(config.size, dtype=torch.bool)
        is_categorical[list(config.categorical)] = True
        self.transform = choose_transform(settings, view.numpy(), bool(config.categorical))
        offset = config.offset or choose_log_offset(view, config.categorical, self.transform)
        selection = select_features(
            view, y, objective, settings, self.transform, offset, is_categorical, sites
        )
        self.feature_count = int(selection.feature_mask.sum())
        self.dropped = selection.dropped
        # If no feature is selected, one ignored column keeps the shapes valid.
        self.inputs = (
            selection.feature_mask.nonzero()[:, 0] if self.feature_count else torch.tensor([0])
        )
        self.min_observed = max((1 - settings.max_sample_missing) * len(self.inputs) - 1e-3, 0.5)
        raw = view if selection.feature_mask.all() else view.index_select(1, self.inputs)
        if not selection.row_mask.all():
            raw = raw[selection.row_mask]
        self._fit_one_hot(raw, is_categorical[self.inputs] & bool(self.feature_count))
        reference_indices = selection.reference_mask[self.inputs].nonzero()[:, 0]
        self.scale = Transform(self.transform, raw, offset, reference_indices)
        values, missing_mask = self._transform_and_encode(raw)
        is_excluded = missing_mask if self.feature_count else torch.ones_like(missing_mask)
        self._fit_scale(values.masked_fill(is_excluded, torch.nan) if is_excluded.any() else values)
        self.imputer = None
        if settings.impute == "knn" and self.feature_count:
            scores = self._compute_z_scores(values).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
            scores = scores.masked_fill(missing_mask, torch.nan)
            self.imputer = NeighbourImputer(scores, settings.neighbours)

    def _fit_one_hot(self, raw: Tensor, is_categorical: Tensor) -> None:
        """Register `level` and `source`, with one output column per category in `raw`."""
        levels = [torch.tensor([-1.0])] * len(is_categorical)
        for index in is_categorical.nonzero()[:, 0].tolist():
            column = raw[:, index]
            levels[index] = column[~column.isnan()].unique()
        self.has_categories = bool(is_categorical.any())
        level_counts = torch.tensor(list(map(len, levels)))
        self.register_buffer("level", torch.cat(levels))
        self.register_buffer("source", torch.repeat_interleave(level_counts))

    def _transform_and_encode(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed, one-hot encoded values and their missing mask."""
        values = self.scale(raw, self.scale.estimate_depth(raw))
        if not self.has_categories:
            return values, raw.isnan()
        raw = raw.index_select(1, self.source)
        values = values.index_select(1, self.source)
        return torch.where(self.level < 0, values, (raw == self.level).float()), raw.isnan()

    def _fit_scale(self, values: Tensor) -> None:
        if not len(values):
            values = torch.full((1, values.shape[1]), torch.nan)
        summaries = map(_summarise_columns, split_column_chunks(values))
        median, mean, scale = map(torch.cat, zip(*summaries, strict=True))
        is_varying = scale > 1e-7 * mean.abs() + 1e-30
        self.register_buffer("mean", mean.float())
        self.register_buffer("inverse_scale", torch.where(is_varying, 1 / scale, 0).float())
        median_scores = self._compute_z_scores(median.nan_to_num())
        self.register_buffer("median", median_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE))
        self.drift = DriftStatistics(mean, scale)

    def _compute_z_scores(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.inverse_scale

    def forward(self, raw: Tensor, needs_drift: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Return z-scores [rows, width], presence [rows, 1] and drift statistics [rows, 3].

        Unless `needs_drift`, the statistics may be left at 0.
        """
        if self.transform == "intensity":  # A row with nothing detected is a failed assay.
            raw = torch.where((raw > 0).float().sum(1, keepdim=True) > 0, raw, torch.nan)
        values, missing_mask = self._transform_and_encode(raw)
        scores = self._compute_z_scores(values)
        if not (needs_drift or missing_mask.numpy().any()):
            scores = scores.clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)
            return scores, torch.ones(len(raw), 1), torch.zeros(len(raw), 3)
        scores = torch.where(missing_mask, 0, scores)
        missing_indicator = missing_mask.float()
        drift_scores = scores
        if self.has_categories:  # A rare category has a large z-score, which is not drift.
            drift_scores = torch.where(self.level < 0, scores, scores.clamp(-1, 1))
        observed_count, drift = self.drift(drift_scores, 1 - missing_indicator)
        if self.has_categories:  # Count input columns, not one-hot columns.
            observed_count = (~raw.isnan()).float().sum(1, keepdim=True)
        present = (observed_count >= self.min_observed).float()
        scores = scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE) + missing_indicator * self.median
        if self.imputer:
            scores = self.imputer(scores, missing_mask)
        return scores * present, present, drift * present

    def fold_in_correction(self, weights: Tensor) -> Tensor:
        """Convert `weights` [width, outputs] to weights on the imputed, uncorrected z-scores."""
        return weights

    def get_summary(self) -> dict[str, Any]:
        """Return the description of this view's preprocessing that a bundle stores."""
        return {
            "transform": self.transform,
            "offset": self.scale.offset,
            "impute": "knn" if self.imputer else "median",
            "correction": self.correction,
            "kept": self.feature_count,
            "dropped": self.dropped,
            "least_observed": int(self.min_observed) + 1,
        }


class ProjectedView(ViewPreprocessing):
    """Preprocessing that ends by projecting out directions that were fitted in training."""

    axes: Tensor  # [width, directions]

    def __init__(
        self,
        view: Tensor,
        y: Tensor,
        config: ViewConfig,
        objective: Objective,
        sites: Tensor | None,
    ) -> None:
        super().__init__(view, y, config, objective, sites)
        # A column of zeros keeps the shapes valid if there is no direction to remove.
        axes = [torch.zeros(len(self.source), 1)]
        if self.correction == "centre":
            # The change in the z-scores if all values are shifted, or multiplied, by a constant.
            directions = torch.stack([self.inverse_scale, self.mean * self.inverse_scale], 1)
            numeric_directions = directions.double() * (self.level < 0)[:, None]
            axes.append(
                compute_orthonormal_basis(nn.functional.normalize(numeric_directions, dim=0))
            )
        elif sites is not None:
            batches = map(super().forward, view[:, self.inputs].split(ROW_BATCH_SIZE))
            scores, present, _ = map(torch.cat, zip(*batches, strict=True))
            row_mask = present[:, 0] > 0
            # A bundle stores the axes, and that of a smaller site would reveal patients' values.
            row_mask &= torch.bincount(sites, row_mask.float())[sites] >= MIN_PATIENTS_PER_LEVEL
            if row_mask.any():
                effects = SiteEffects(sites[row_mask], y[row_mask], objective.outcome)
                axes.append(effects.compute_axes(scores[row_mask]))
        self.register_buffer("axes", torch.cat(axes, 1).float())

    def forward(self, raw: Tensor, needs_drift: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        scores, present, drift = super().forward(raw, needs_drift)
        return scores - scores @ self.axes @ self.axes.T, present, drift

    def fold_in_correction(self, weights: Tensor) -> Tensor:
        axes = self.axes.to(weights.dtype)
        return weights - axes @ (axes.T @ weights)


def choose_log_offset(view: Tensor, categorical: Sequence[int], transform: str) -> float:
    """Return the offset to add before a log, from the numeric columns; 1 for other transforms."""
    if transform not in ("log", "log_ratio"):
        return 1.0
    is_mixed = 0 < len(categorical) < view.shape[1]
    return compute_log_offset(np.delete(view.numpy(), categorical, 1) if is_mixed else view.numpy())


def _summarise_columns(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's median, mean and standard deviation, ignoring NaN."""
    columns = np.sort(np.ascontiguousarray(values.numpy().T))  # NaN sorts last.
    counts = np.count_nonzero(columns == columns, 1)
    middles = np.take_along_axis(columns, np.stack([(counts - 1) // 2, counts // 2], 1), 1)
    mean, variance = compute_moments(values.double())
    median = torch.from_numpy((middles / 2).sum(1))
    return median, mean.nan_to_num(), variance.sqrt().nan_to_num()


class PreprocessingModule(nn.Module):
    """The preprocessing of all views. `forward` takes the raw columns at the indices `inputs`."""

    def __init__(
        self,
        rows: Tensor,
        y: Tensor,
        configs: Sequence[ViewConfig],
        objective: Objective,
        sites: Tensor | None = None,
    ) -> None:
        super().__init__()
        sizes = [config.size for config in configs]
        views = []
        for raw, config in zip(rows.split(sizes, dim=1), configs, strict=True):
            is_projected = config.settings.correction in PROJECTION_CORRECTIONS
            view_class = ProjectedView if is_projected else ViewPreprocessing
            views.append(view_class(raw, y, config, objective, sites))
        self.views = cast(Sequence[ViewPreprocessing], nn.ModuleList(views))
        starts = accumulate(sizes[:-1], initial=0)
        self.inputs = torch.cat(
            [view.inputs + start for view, start in zip(views, starts, strict=True)]
        )
        self.input_sizes = [len(view.inputs) for view in views]
        self.holds_patients = any(view.imputer for view in views)

    @property
    def widths(self) -> list[int]:
        """The column counts of the standardised views."""
        return [len(view.source) for view in self.views]

    def forward(self, inputs: Tensor, needs_drift: bool = True) -> PreprocessedBatch:
        pairs = zip(self.views, inputs.split(self.input_sizes, dim=1), strict=True)
        views, present, drift = zip(*(view(raw, needs_drift) for view, raw in pairs), strict=True)
        return PreprocessedBatch(list(views), torch.cat(present, 1), torch.stack(drift, 1))

    def transform_rows(
        self, rows: Tensor, row_indices: Tensor | None = None, needs_drift: bool = True
    ) -> PreprocessedBatch:
        """Preprocess the full-width raw `rows` at `row_indices`, or all of them.

        They are processed in batches, so only the output is allocated at full size.
        """
        indices = torch.arange(len(rows)) if row_indices is None else row_indices
        row_count = len(indices)
        view_count = len(self.views)
        if row_count * sum(self.widths) > MIN_VALUES_TO_TRIM:
            trim_heap()
        output = PreprocessedBatch(
            # NumPy asks for huge pages, which are much faster to fill for the first time.
            [torch.from_numpy(np.empty((row_count, width), np.float32)) for width in self.widths],
            torch.empty(row_count, view_count),
            torch.empty(row_count, view_count, 3),
        )
        for start in range(0, row_count, ROW_BATCH_SIZE):
            row_slice = slice(start, start + ROW_BATCH_SIZE)
            inputs = rows.index_select(0, indices[row_slice])
            if len(self.inputs) < rows.shape[1]:
                inputs = torch.from_numpy(inputs.numpy().take(self.inputs.numpy(), 1))
            batch = self.forward(inputs, needs_drift)
            for output_view, batch_view in zip(output.views, batch.views, strict=True):
                output_view[row_slice] = batch_view
            output.present[row_slice] = batch.present
            output.drift[row_slice] = batch.drift
        return output

    def get_sources_and_medians(self) -> tuple[Tensor, Tensor]:
        """Return each standardised column's index into `inputs`, and its median z-score."""
        starts = accumulate(self.input_sizes[:-1], initial=0)
        sources = [view.source + start for view, start in zip(self.views, starts, strict=True)]
        return torch.cat(sources), torch.cat([view.median for view in self.views])

    def find_used_inputs(self, feature_masks: Sequence[Tensor] | None = None) -> Tensor:
        """Return a mask of the `inputs` that affect the columns in `feature_masks`, or any column.

        `feature_masks` has one mask per standardised view.
        """
        input_masks = []
        for index, view in enumerate(self.views):
            column_mask = (view.inverse_scale > 0) & (
                feature_masks[index] if feature_masks else True
            )
            if view.correction in PROJECTION_CORRECTIONS and column_mask.any():
                column_mask = view.inverse_scale > 0  # A projection mixes all the columns.
            input_mask = torch.zeros(len(view.inputs), dtype=torch.bool)
            input_mask[view.source[column_mask]] = True
            input_masks.append(input_mask)
        return torch.cat(input_masks)
