"""Reading of any scoring input, as batches of rows in a model's feature order."""

from collections.abc import Iterator
from pathlib import Path

from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import TABLE_LAYOUT_KEYS, Schema
from mocat_mlops.data.loaders.aligned_table import read_table
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import SUFFIXES, Source
from mocat_mlops.data.tables.table import DEFAULT_LAYOUT


def is_plain_table(path: Path) -> bool:
    """Return whether `path` is a table file, which is read without importing the other readers."""
    return path.name.lower().endswith(SUFFIXES) and not path.is_dir()


def read_rows(source: Source, schema: Schema) -> Iterator[SampleMatrix]:
    """Return batches of the rows of `source`. A wide table is streamed; other input is not."""
    is_plain = is_plain_table(source) if isinstance(source, Path) else not is_anndata_source(source)
    if not is_plain or any(
        coding.layout.keys() & TABLE_LAYOUT_KEYS for coding in schema.codings.values()
    ):
        from mocat_mlops.data.loaders.aligned_views import read_unless_wide

        if rows := read_unless_wide(source, schema):
            return iter([rows])
    return read_table(source, DEFAULT_LAYOUT, schema)
