"""Read AnnData and MuData, from files or from in-memory objects."""

import logging
import math
import warnings
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mocat_mlops import limits
from mocat_mlops.data.tables.grid import InMemoryTable
from mocat_mlops.data.tables.number_format import format_cell, to_float32
from mocat_mlops.errors import (
    MocatError,
    PathNotFoundError,
    format_list,
    format_suggestion,
    import_optional_module,
)

log = logging.getLogger(__name__)

SUFFIXES = (".h5ad", ".h5mu")
DEPENDENCY_PURPOSE = "Reading AnnData and MuData"
# A sparse matrix is screened if its dense form would exceed both of these limits: a number of
# values, and a multiple of the number of stored values.
MAX_DENSE_VALUE_COUNT = 1 << 25
MAX_EXPANSION_FACTOR = 4
VALUES_PER_BATCH = 1 << 22


def is_anndata_source(source: object) -> bool:
    """Return whether `source` is an AnnData or MuData object, or the path of one."""
    if isinstance(source, Path):
        return source.suffix.lower() in SUFFIXES
    source = source.frame if isinstance(source, InMemoryTable) else source
    # isinstance would require importing the optional libraries.
    return any(cls.__name__ in ("AnnData", "MuData") for cls in type(source).__mro__)


@contextmanager
def open_anndata(source: Any) -> Iterator[Any]:
    """Yield the AnnData or MuData of `source`. A file is opened in backed mode: X stays on disk."""
    if isinstance(source, InMemoryTable):
        yield source.frame
        return
    h5py = import_optional_module("h5py", "anndata", DEPENDENCY_PURPOSE)
    anndata = import_optional_module("anndata", "anndata", DEPENDENCY_PURPOSE)
    if not source.is_file():
        raise PathNotFoundError(f"Cannot read {source}: No such file.")
    # The libraries warn of old encodings and of future API changes, which a user cannot act on.
    with warnings.catch_warnings(action="ignore"):
        try:
            with h5py.File(source, "r") as file:
                file.visititems(lambda _, node: _check_declared_size(source, node))
                is_mudata = "mod" in file
            if is_mudata:
                read_file = import_optional_module(
                    "mudata", "anndata", DEPENDENCY_PURPOSE
                ).read_h5mu
            else:
                read_file = anndata.read_h5ad
            adata = read_file(source, backed="r")
            try:
                yield adata
            finally:
                adata.file.close()
        except MocatError:
            raise
        except Exception as error:  # h5py's and anndata's errors have no common base.
            raise MocatError(f"Cannot read {source} as AnnData or MuData: {error}") from error


def _check_declared_size(source: Path, node: Any) -> None:
    """Check an HDF5 node's shape before reading: a small file can declare an array of any size."""
    size = math.prod(getattr(node, "shape", None) or ())
    limits.check_count(source, size, limits.MAX_VALUES, f"values in {node.name}")
    if node.name.split("/")[-2] in ("obs", "var"):
        limits.check_count(source, size, limits.MAX_FEATURES, f"rows in {node.name}")


def get_modalities(adata: Any) -> dict[str, Any]:
    """Return the modalities of a MuData by name, or an empty dict for an AnnData."""
    return dict(getattr(adata, "mod", {}))


def build_obs_table(adata: Any) -> Any:
    """Return the DataFrame `adata.obs`, extended by the columns that only a modality has."""
    obs = adata.obs
    if obs.index.is_unique:
        for modality in get_modalities(adata).values():
            if not modality.obs.index.is_unique:
                continue
            for name in modality.obs.columns.difference(adata.obs.columns):
                column = modality.obs[name].astype(object).reindex(obs.index)
                if name in obs:
                    column = obs[name].fillna(column)
                obs = obs.assign(**{name: column})
    # The index holds the ids, even where a `sample` column gives the sample of each cell.
    new_names = {name: f"{name} name" for name in obs.columns if str(name).lower() == "sample"}
    return obs.rename(columns=new_names).rename_axis("sample")


def _has_matrix(adata: Any) -> bool:
    try:
        return adata.X is not None
    except KeyError:  # Raised by a backed file that has only layers.
        return False


def _list_layers(adata: Any) -> list[str]:
    """Return the valid values of `layer`: X, the named layers and raw, where present."""
    layers = ["X"] if _has_matrix(adata) else []
    layers.extend(filter(None, adata.layers))
    if adata.raw is not None:
        layers.append("raw")
    return layers


def _select_modality(adata: Any, source: object, modality: str) -> Any:
    """Return the AnnData named `modality`, which may be empty unless there are several."""
    adata_by_modality = get_modalities(adata)
    if not (adata_by_modality or modality):
        return adata
    if not modality and len(adata_by_modality) == 1:
        modality = next(iter(adata_by_modality))
    if modality not in adata_by_modality:
        choices = format_list(adata_by_modality)
        advice = f"Choose from: {choices}." if adata_by_modality else "AnnData has none."
        raise MocatError(f"{source}: `modality` must name a modality of MuData. {advice}")
    return adata_by_modality[modality]


class AnnDataMatrix:
    """One matrix of an open AnnData or MuData, with its sample ids and feature names."""

    def __init__(
        self, adata: Any, source: object, modality: str, layer: str, name_columns: Sequence[str]
    ) -> None:
        """Select a matrix. Features are named by `name_columns` of `var`, or else by its index."""
        self._source = source
        adata = _select_modality(adata, source, modality)
        self.samples = list(map(format_cell, adata.obs_names))
        var = adata.var
        self.layers = _list_layers(adata)
        if layer and layer not in self.layers:
            raise MocatError(
                f"{source}: there is no layer '{layer}'. Set `layer`, where X is the main matrix."
                f" {format_suggestion(layer, self.layers)}"
            )
        self._adata = adata
        self._layer = layer or "X"
        if self._layer == "raw" and "raw" not in adata.layers:
            self._adata = adata.raw
            self._layer = "X"
            var = adata.raw.var
        if missing_columns := [name for name in name_columns if name not in var.columns]:
            advice = format_suggestion(missing_columns[0], var.columns)
            raise MocatError(f"{source}: `var` has no column '{missing_columns[0]}'. {advice}")
        columns = [map(format_cell, var[name]) for name in name_columns] or [
            map(format_cell, var.index)
        ]
        self.features = list(map("|".join, zip(*columns, strict=True)))
        limits.check_count(source, len(self.samples), limits.MAX_SAMPLES, "samples")
        limits.check_count(source, len(self.features), limits.MAX_FEATURES, "features")

    def read_columns(
        self,
        columns: Sequence[int],
        expected_samples: Container[str] | None,
        min_feature_count: int | None,
    ) -> tuple[list[str], list[str], np.ndarray]:
        """Return the sample ids, feature names and values [samples, features] of `columns`.

        If `min_feature_count` is set, as it is for training, a sparse matrix is reduced before it
        is made dense. Samples outside `expected_samples` are dropped. If it is still large, so are
        its rarest features, down to no fewer than `min_feature_count`.
        """
        if self._layer == "X" and not _has_matrix(self._adata):
            choices = format_list(self.layers)
            raise MocatError(f"{self._source}: X is empty. Set `layer`: {choices}.")
        matrix = self._adata.X if self._layer == "X" else self._adata.layers[self._layer]
        samples = self.samples
        column_indices = np.array(columns, np.intp)
        if hasattr(matrix, "to_memory"):
            matrix = matrix.to_memory()
        is_sparse = hasattr(matrix, "tocsr")
        if is_sparse:
            matrix = matrix.tocsr()
            rows = [row for row, sample in enumerate(samples) if sample in (expected_samples or ())]
            if min_feature_count and 0 < len(rows) < len(samples):
                log.info(
                    "%s: left out %d samples with no label.", self._source, len(samples) - len(rows)
                )
                samples = [samples[row] for row in rows]
                matrix = matrix[rows]
            if min_feature_count:
                column_indices = self._screen_columns(matrix, column_indices, min_feature_count)
        limits.check_shape(self._source, len(samples), len(column_indices))
        values = np.empty((len(samples), len(column_indices)), np.float32)
        row_width = len(column_indices) if is_sparse else matrix.shape[1]
        batch_size = max(VALUES_PER_BATCH // max(row_width, 1), 1)

        def to_dense(batch: Any) -> Any:
            if is_sparse:
                return batch[:, column_indices].toarray()
            return np.asarray(batch)[:, column_indices]

        for start in range(0, len(samples), batch_size):
            row_slice = slice(start, start + batch_size)
            values[row_slice] = to_float32(to_dense(matrix[row_slice]))
        return samples, [self.features[index] for index in column_indices], values

    def _screen_columns(self, matrix: Any, columns: np.ndarray, min_count: int) -> np.ndarray:
        """Return as many of `columns` as fit the size limit, preferring the most often non-zero."""
        max_value_count = max(MAX_DENSE_VALUE_COUNT, MAX_EXPANSION_FACTOR * matrix.nnz)
        max_count = max(max_value_count // max(matrix.shape[0], 1), min_count)
        if len(columns) <= max_count:
            return columns
        nonzero_columns = matrix.indices[matrix.data != 0]
        counts = np.bincount(nonzero_columns, minlength=matrix.shape[1])[columns]
        order = np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts))]
        log.info(
            "%s: kept the %s of %s sparse features that most samples have. `max_features` raises"
            " that number.",
            self._source,
            f"{len(order):,}",
            f"{len(columns):,}",
        )
        return columns[np.sort(order)]
