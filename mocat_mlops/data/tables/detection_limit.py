"""Replace markers such as <LOD, which denote a value below the limit of detection."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.tables.grid import CellBatch
from mocat_mlops.errors import MocatError, format_list

log = logging.getLogger(__name__)

REFUSE = "refuse"  # In covariates and outcomes, ND means "not done", and <40 is an age.
_LIMIT_PATTERN = r"(l?lo[dq]|m?dl|lld|min|(the )?(detection limit|limit of \w+))"
NOT_DETECTED = re.compile(
    rf"(<=?|≤|below) ?{_LIMIT_PATTERN}"
    r"|(<=?|≤) ?\d*[.,]?\d+(e-?\d+)?|b(dl|ql|lq|ld|lo[dq])|n\.? ?d\.?"
    r"|(not |un|non-?)detect(ed|able)?",
    re.IGNORECASE,
)


class DetectionLimitError(MocatError):
    """The markers cannot default to 0, so the manifest must set `not_detected`."""


class DetectionLimitImputer:
    """Replaces the not-detected markers in the batches of one file."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._markers: set[str] = set()
        self._replacements: set[str] = set()
        # Per column, over all batches: a marker and a negative value may be in different batches.
        self._has_negative: NDArray[np.bool_] = np.zeros(1, bool)
        self._has_default_zero: NDArray[np.bool_] = np.zeros(1, bool)

    def replace_markers(self, batch: CellBatch, settings: Sequence[str]) -> CellBatch:
        """Return `batch` with its markers replaced.

        `settings` has each column's `not_detected`: a number, "missing", "refuse", or "" for 0.
        Raises if a column that defaults to 0 also has negative values.
        """
        self._has_negative = self._has_negative | (batch.values < 0).any(0)
        batch = self._replace_marker_cells(batch, settings)
        if (self._has_negative & self._has_default_zero).any():
            examples = format_list(map(repr, sorted(self._markers)), 2)
            raise DetectionLimitError(
                f"{self._source}: {examples} means not detected,"
                " but 0 cannot stand for that beside negative values. In a manifest, write"
                " `not_detected: missing`, or give a low value, as in `not_detected: -5`."
            )
        return batch

    def _replace_marker_cells(self, batch: CellBatch, settings: Sequence[str]) -> CellBatch:
        if batch.invalid_text is None:
            return batch
        distinct_cells = set(batch.invalid_text.ravel().tolist())
        markers = {cell for cell in distinct_cells if NOT_DETECTED.fullmatch(cell)}
        if not markers:
            return batch
        marker_mask = np.vectorize(markers.__contains__, [bool])(batch.invalid_text)
        marker_mask &= np.array(settings) != REFUSE
        if not marker_mask.any():
            return batch
        column_mask = marker_mask.any(0)
        applied_settings = [settings[index] for index in np.flatnonzero(column_mask).tolist()]
        self._has_default_zero = self._has_default_zero | (column_mask & (np.array(settings) == ""))
        self._markers |= markers
        self._replacements |= {setting or "0" for setting in applied_settings}
        fill_values = np.array(
            [np.nan if setting in ("missing", REFUSE) else setting or 0 for setting in settings],
            np.float32,
        )
        values = np.where(marker_mask, fill_values, batch.values)
        return CellBatch(batch.text, values, np.where(marker_mask, "", batch.invalid_text))

    def log_replacements(self) -> None:
        """Log which markers were replaced, and by what."""
        if self._markers:
            log.info(
                "%s: %s is read as not detected, which is %s. If it means not measured, list it"
                " under `missing` in a manifest.",
                self._source,
                format_list(map(repr, sorted(self._markers)), 3),
                format_list(self._replacements),
            )
