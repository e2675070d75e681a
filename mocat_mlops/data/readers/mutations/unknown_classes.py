"""Detection of variant classes that `keep_rows` drops without recognising them."""

import logging
from collections import Counter
from collections.abc import Container, Sequence

from mocat_mlops.errors import MocatError, format_count, format_list

log = logging.getLogger(__name__)


class UnknownClassCounter:
    """Counts the rows that `keep_rows` drops although their variant class is not recognised."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._row_counts = Counter[str]()  # by sample
        self._unknown_counts = Counter[str]()  # by sample
        self._terms: dict[str, None] = {}
        self._column = ""

    def add_rows(
        self, column: str, samples: Sequence[str], cells: Sequence[str], unknown: Container[str]
    ) -> None:
        """Count one row per entry of `samples` and `cells`. `unknown` has the unknown terms."""
        self._column = column
        self._row_counts.update(samples)
        for sample, cell in zip(samples, cells, strict=True):
            if cell in unknown:
                self._unknown_counts[sample] += 1
                self._terms[cell] = None

    def check_samples(self) -> None:
        """Raise if most rows of any sample have an unknown class. Warn about fewer."""
        if not self._terms:
            return
        terms = format_list(map(repr, self._terms))
        cause = f"{self._source}: column '{self._column}' has unknown variant classes ({terms})"
        hint = (
            f"In a manifest, list them for '{self._column}' under `keep_rows` to count them, or"
            " under `drop_rows` to leave them out."
        )
        counts = self._unknown_counts.items()
        if samples := [sample for sample, count in counts if 2 * count > self._row_counts[sample]]:
            raise MocatError(
                f"{cause} in most rows of {format_count(len(samples), 'sample')}"
                f" ({format_list(samples, 3)}), which would be read as not mutated. {hint}"
            )
        row_count = format_count(self._unknown_counts.total(), "row")
        log.warning("%s in %s, which are left out. %s", cause, row_count, hint)
