"""Resolution of a dataset argument to the kind of input that it names."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mocat_mlops.data.manifest.models import Manifest
from mocat_mlops.data.readers.directory import find_manifest_path, open_pooled_manifests
from mocat_mlops.data.readers.mogonet import is_mogonet
from mocat_mlops.data.tables.formats import InMemoryTable, Source
from mocat_mlops.data.tables.parquet_dataset import is_parquet_dataset
from mocat_mlops.errors import PathNotFoundError, format_suggestion
from mocat_mlops.files import expand_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CatalogueSource:
    name: str


@dataclass(frozen=True)
class MogonetSource:
    directory: Path


@dataclass(frozen=True)
class ManifestSource:
    manifest: Manifest


@dataclass(frozen=True)
class DirectorySource:
    """A directory without a manifest. Its file names determine the views."""

    directory: Path


@dataclass(frozen=True)
class TableSource:
    """One file, Parquet dataset or in-memory table. It has no labels."""

    table: Source


type DatasetArgument = str | Path | Manifest | InMemoryTable
type ResolvedSource = (
    CatalogueSource | MogonetSource | ManifestSource | DirectorySource | TableSource
)


def resolve_source(
    argument: DatasetArgument | ResolvedSource, catalogue: Collection[str] = ()
) -> ResolvedSource:
    """Classify `argument`. A string in `catalogue` takes precedence over a path of that name."""
    if isinstance(argument, Manifest):
        return ManifestSource(argument)
    if isinstance(argument, InMemoryTable):
        return TableSource(argument)
    if not isinstance(argument, str | Path):
        return argument
    path = expand_path(argument)
    if isinstance(argument, str) and argument in catalogue:
        if path.is_dir():
            log.info("Using the catalogue's %s. For the directory, write ./%s.", argument, argument)
        return CatalogueSource(argument)
    if not (argument and path.exists()):
        raise PathNotFoundError(
            f"Unknown dataset '{argument}': it does not exist as a path, and is not in"
            " `mocat data list`."
            f" {format_suggestion(str(argument), catalogue) if catalogue else ''}"
        )
    if manifest_file := find_manifest_path(path):
        # Imported on use, as in `open_manifest`: scoring must not load the YAML parser otherwise.
        from mocat_mlops.data.manifest.parser import read_manifest

        return ManifestSource(read_manifest(manifest_file))
    if is_mogonet(path):
        return MogonetSource(path)
    if path.is_dir() and not is_parquet_dataset(path):
        return DirectorySource(path)
    return TableSource(path)


def list_pooled_cohorts(argument: DatasetArgument | ResolvedSource) -> dict[str, Manifest] | None:
    """Return the manifests that `argument` lists under `cohorts`, by name, or else None."""
    if isinstance(argument, str | Path) and not find_manifest_path(expand_path(argument)):
        return None
    source = resolve_source(argument)
    if isinstance(source, ManifestSource) and source.manifest.cohorts:
        return open_pooled_manifests(source.manifest)
    return None
