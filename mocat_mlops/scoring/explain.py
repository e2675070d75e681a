"""Explanation of predictions by occlusion: the drop in evidence when inputs are set to missing."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import BATCH_SIZE, MAX_CONCURRENT_BATCHES, Bundle
from mocat_mlops.outcomes.base import Array, OutcomeComponent

CONTRIBUTION_PREFIX = "contribution_"  # followed by the view's name
TOP_FEATURE_COUNT = 5
# Occluding every feature in turn would cost O(features²) per patient, so the linearised model
# selects this many candidates, and only those are occluded.
MAX_OCCLUDED_FEATURES = 60


def get_explanation_columns(info: BundleInfo) -> list[str]:
    """Return the names of the explanation columns, repeated with each component's suffix."""
    names = [*(CONTRIBUTION_PREFIX + view for view in info.views), "top_features"]
    return [name + component.suffix for component in info.outcome.components for name in names]


class Explainer:
    """Computes the contributions of views and features to a bundle's predictions."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.schema = bundle.info.schema
        self.outcome = bundle.info.outcome
        linearisation = bundle.read_mean_gradients()
        # For each standardised column: its input column, and its z-score when that is missing.
        self.input_indices = np.array(linearisation["inputs"])
        self.imputed_scores = np.array(linearisation["hidden"])
        self.slopes = np.array(linearisation["slopes"])

    def explain_rows(self, rows: NDArray[np.float32]) -> Iterator[list[Any]]:
        """Yield the cells of each row, in the order of `get_explanation_columns`."""
        for start in range(0, len(rows), BATCH_SIZE):
            batch = rows[start : start + BATCH_SIZE]
            outputs = self.bundle.compute_outputs(
                batch, (self.outcome.output_tensor_name, "scores")
            )
            # A row's occlusions are one batch, which runs on one thread.
            with ThreadPoolExecutor(MAX_CONCURRENT_BATCHES) as executor:
                yield from executor.map(self._explain_row, batch, *outputs)

    def _explain_row(self, row: NDArray[np.float32], prediction: Array, scores: Array) -> list[Any]:
        cells = []
        for component in self.outcome.components:
            cells += self._explain_component(row, component, prediction, scores)
        return cells

    def _explain_component(
        self,
        row: NDArray[np.float32],
        component: OutcomeComponent,
        prediction: Array,
        scores: Array,
    ) -> list[Any]:
        """Return each view's contribution, followed by the formatted top features.

        For a class, features are ranked by their support for it. For a number or a risk, they are
        ranked by absolute contribution.
        """
        class_index = component.outcome.select_explained_column(prediction[component.column_slice])
        output_index = class_index or 0
        to_importance = np.abs if class_index is None else np.positive
        slopes = self.slopes[component.column_slice][output_index]
        estimates = np.bincount(
            self.input_indices, slopes * (scores - self.imputed_scores), len(row)
        )
        candidates = np.flatnonzero(self.bundle.info.is_used & ~np.isnan(row))
        candidate_order = np.argsort(-to_importance(estimates[candidates]), kind="stable")
        shortlist = candidates[candidate_order[:MAX_OCCLUDED_FEATURES]]
        view_slices = list(self.schema.slices.values())
        occlusions = [*view_slices, *shortlist.tolist()]
        contributions = self.compute_contributions(row, component, output_index, occlusions)
        view_contributions = contributions[: len(view_slices)]
        feature_contributions = contributions[len(view_slices) :]
        decimals = max(3 - math.floor(math.log10(component.outcome.output_scales[output_index])), 0)
        view_cells = [
            None if np.isnan(row[view_slice]).all() else round(float(contribution), decimals) + 0.0
            for view_slice, contribution in zip(view_slices, view_contributions, strict=True)
        ]
        order = np.argsort(-to_importance(feature_contributions), kind="stable")
        column_names = self.schema.columns
        top_features = [
            f"{column_names[shortlist[index]]} ({feature_contributions[index]:+.{decimals}f})"
            for index in order[:TOP_FEATURE_COUNT]
            if to_importance(feature_contributions[index]) > 0
        ]
        return [*view_cells, "; ".join(top_features)]

    def compute_contributions(
        self,
        row: NDArray[np.float32],
        component: OutcomeComponent,
        output_index: int,
        occlusions: Sequence[int | slice],
    ) -> NDArray[np.float64]:
        """Return the drop in one output's evidence when each of `occlusions` is set to missing."""
        variants = np.tile(row, (len(occlusions) + 1, 1))
        for variant, columns in zip(variants[1:], occlusions, strict=True):
            variant[columns] = np.nan
        (predictions,) = self.bundle.compute_outputs(variants, [self.outcome.output_tensor_name])
        evidence = component.outcome.compute_evidence(
            predictions[:, component.column_slice], output_index
        )
        return np.asarray(evidence[0] - evidence[1:])
