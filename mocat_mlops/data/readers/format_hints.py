"""Hints for the errors of a file that was read as a wide table but has another format."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mocat_mlops.data.tables.formats import Source, open_grid
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.orientation import is_text
from mocat_mlops.errors import InputMismatchError, MocatError, format_list


@contextmanager
def add_format_hints(source: Source, layout: Layout) -> Iterator[None]:
    """Append a hint on the probable format of `source` to a `MocatError` raised in the block."""
    try:
        yield
    except MocatError as error:
        if (
            isinstance(source, Path)
            and source.is_file()
            and not isinstance(error, InputMismatchError)
        ):
            error.args = (error.args[0] + _format_hint(source, layout),)
        raise


def _format_hint(path: Path, layout: Layout) -> str:
    """Return a sentence on the manifest keys that `path` probably needs, or an empty string."""
    from mocat_mlops.data.readers.vendor_formats import detect_vendor_format

    if layout.sample_columns or layout.header_row:  # The manifest states the format.
        return ""
    with suppress(MocatError):
        grid = open_grid(path, layout)
        if match := detect_vendor_format(grid.columns):
            vendor, keys = match
            key_list = format_list(f"`{key}`" for key in keys)
            return (
                f" It seems to be {vendor.title}, for which a manifest needs"
                f" {key_list}: `mocat data init` drafts them."
            )
        # In a long table, the first two rows have the same sample or the same feature.
        leading_columns = map(grid.get_preview, range(min(len(grid.columns), 2)))
        key_columns = (
            cells for index, cells in enumerate(leading_columns) if not index or is_text(cells)
        )
        if 2 < len(grid.columns) <= 30 and any(
            cells[1:] and cells[0] == cells[1] for cells in key_columns
        ):
            return (
                " If it has a row for each sample and feature, give `sample_column`,"
                " `feature_column` and `value_column` in a manifest."
            )
    return ""
