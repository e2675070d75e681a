"""Warnings and rejections for missing features, based on their weight in the model."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import format_count, format_list

# Keys of the bundle's gradient metadata.
WEIGHTS_KEY = "weights"
TRAINING_MISSING_KEY = "training_missing_weight"
# The limits are fractions of the model's weight. From this one, a row's warning names the features.
MIN_REPORTED_WEIGHT = 0.1
MAX_MISSING_WEIGHT = 0.5
# A lower limit applies if the missing features weigh this many times as much as average ones,
# because the remaining features then do not carry the same signal.
CONCENTRATION_RATIO = 4.0
MAX_CONCENTRATED_WEIGHT = 0.2
# Gene symbols that a spreadsheet converts to dates.
DATE_LIKE_GENE = re.compile(r".*:(SEPT?|MARCH?|DEC|OCT|NOV|APR|FEB)\d{1,2}", re.IGNORECASE)

Mask = NDArray[np.bool_]


def compute_missing_weights(
    weights: NDArray[np.floating], missing_mask: Mask
) -> NDArray[np.floating]:
    """Return each row's missing weight, for the outcome component that loses the most."""
    columns = np.flatnonzero(missing_mask.any(0))
    # Not a matrix product, whose rounding depends on the number of rows.
    totals = [(missing_mask[:, columns] * row[columns]).sum(1, dtype=float) for row in weights]
    return np.asarray(np.max(totals, 0))


class FeatureWeights:
    """A bundle's weights. They are parsed only when a value is missing."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._schema = bundle.info.schema

    @cached_property
    def _stored(self) -> tuple[NDArray[np.float32], float]:
        """The weights, and the missing weight that is accepted because training rows had it."""
        metadata = self._bundle.read_mean_gradients()
        weights = np.array(metadata.get(WEIGHTS_KEY, ()), np.float32)
        return weights, metadata.get(TRAINING_MISSING_KEY, 0.0)

    @property
    def weights(self) -> NDArray[np.float32]:
        """The weights, of shape [outcome components, features]. Empty if the bundle has none."""
        return self._stored[0]

    def is_negligible(self, columns: Sequence[str]) -> bool:
        """Return whether these `view:feature` columns are known to carry little weight."""
        if not self.weights.size:
            return False
        missing_columns = set(columns)
        mask = np.array([column in missing_columns for column in self._schema.columns])
        return self._compute_weight(mask) < MIN_REPORTED_WEIGHT

    def describe_rows(self, missing_mask: Mask) -> dict[int, str]:
        """Return a warning for each row whose missing features carry much of the weight."""
        if not (missing_mask.any() and self.weights.size):
            return {}
        row_weights = compute_missing_weights(self.weights, missing_mask)
        return {
            row_index: (
                f"{row_weights[row_index]:.0%} of the model's weight is imputed"
                f" ({self._format_names(missing_mask[row_index], 3)})"
            )
            for row_index in np.flatnonzero(row_weights >= MIN_REPORTED_WEIGHT).tolist()
        }

    def find_rejections(self, absent_mask: Mask) -> dict[str, str]:
        """Return the reason to refuse a file that lacks these features, by the heaviest view."""
        if not (absent_mask.any() and self.weights.size):
            return {}
        weight = self._compute_weight(absent_mask)
        columns = self._schema.columns
        date_mask = absent_mask.copy()
        date_mask[absent_mask] = [
            bool(DATE_LIKE_GENE.fullmatch(columns[index])) for index in np.flatnonzero(absent_mask)
        ]
        has_date_genes = self._compute_weight(date_mask) >= MIN_REPORTED_WEIGHT / 2
        limit = MAX_MISSING_WEIGHT
        if weight > CONCENTRATION_RATIO * absent_mask[self._bundle.info.is_used].mean():
            limit = MIN_REPORTED_WEIGHT if has_date_genes else MAX_CONCENTRATED_WEIGHT
        if weight <= max(limit, self._stored[1]):
            return {}
        absent_weights = self.weights.max(0) * absent_mask
        slices = self._schema.slices
        view = max(slices, key=lambda name: float(absent_weights[slices[name]].sum()))
        message = (
            f"No row has a value for {format_count(int(absent_mask.sum()), 'feature')}"
            f" with {weight:.0%} of the model's weight: {self._format_names(absent_mask, 10)}."
        )
        if has_date_genes:
            message += " A spreadsheet converts such names to dates, as SEPT2 to 2-Sep."
        message += (
            " Add or rename them, or train on the features that both cohorts have, with"
            " `mocat train --shared-with`."
        )
        return {view: message}

    def _compute_weight(self, mask: Mask) -> float:
        return float(compute_missing_weights(self.weights, mask[None])[0])

    def _format_names(self, mask: Mask, limit: int) -> str:
        """List the heaviest features first."""
        indices = np.flatnonzero(mask)
        order = np.argsort(-self.weights[:, indices].max(0), kind="stable")
        names = format_list(
            (self._schema.columns[index] for index in indices[order[:limit]]), limit
        )
        if len(indices) > limit:
            names += f" and {len(indices) - limit:,} more"
        return names
