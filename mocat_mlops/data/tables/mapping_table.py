"""Read a two-column table that maps names to other names. A name may be repeated."""

from collections.abc import Iterator
from pathlib import Path

from mocat_mlops import limits
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.row_filters import filter_grid


def read_pairs(path: Path, layout: Layout) -> Iterator[tuple[str, str]]:
    """Yield the pairs in the two columns `layout.id_columns`.

    By default the first two columns are used, and the header is yielded as a pair too.
    """
    grid = filter_grid(open_grid(path, layout, layout.id_columns), layout)
    row_count = 0
    if len(grid.columns) < 2:
        raise grid.make_error("expected two columns: a name, and what it maps to.")
    if not layout.id_columns:
        yield grid.columns[0], grid.columns[1]
    for batch in grid.iter_batches(grid.get_column_indices(layout.id_columns) or [0, 1], []):
        row_count += len(batch.values)
        limits.check_count(path, row_count, 4 * limits.MAX_FEATURES, "rows")
        yield from zip(batch.text[0], batch.text[1], strict=True)
