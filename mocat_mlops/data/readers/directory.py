"""Cohort directories: cohort.yaml, or else labels.csv and one file per view, named after it."""

import logging
import os
import shlex
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mocat_mlops import limits
from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.files.streams import open_binary
from mocat_mlops.data.manifest.models import MANIFEST_FILE_NAMES, LabelSpec, Manifest, ViewSpec
from mocat_mlops.data.readers import images
from mocat_mlops.data.readers.genotypes import vcf
from mocat_mlops.data.readers.genotypes.reader import is_genotype_file
from mocat_mlops.data.tables import formats
from mocat_mlops.data.tables.parquet_dataset import is_parquet_dataset, list_parquet_parts
from mocat_mlops.errors import MocatError, PathNotFoundError, format_list

log = logging.getLogger(__name__)

LABELS_STEM = "labels"
SCORING_INPUT_STEM = "input"
SUFFIXES = (*formats.SUFFIXES, *formats.TEXT_SUFFIXES, *vcf.SUFFIXES, ".bed")
SIDECAR_SUFFIXES = (".bim", ".fam", ".tbi", ".csi", ".pvar", ".pvar.zst", ".psam")
# If a directory has other views, files with these suffixes are read only through a manifest.
STRUCTURED_SUFFIXES = (".pgen", ".h5ad", ".h5mu", ".maf", ".maf.gz")


def find_manifest_path(path: Path) -> Path | None:
    """Return `path` if it is a manifest, or the manifest in it if it is a directory, or None."""
    if path.is_dir():
        return next((path / name for name in MANIFEST_FILE_NAMES if (path / name).is_file()), None)
    return path if path.suffix.lower() in (".yaml", ".yml") else None


def open_manifest(
    path: Path, excluded_view_file: Path | None = None, excluded_paths: Container[object] = ()
) -> Manifest:
    """Read the manifest at `path`, or infer one from the file names in that directory.

    An inferred manifest omits `excluded_paths`, and has no view for `excluded_view_file`.
    """
    if file := find_manifest_path(path):
        from mocat_mlops.data.manifest.parser import read_manifest

        return read_manifest(file)
    files = find_data_files(path, excluded_paths)
    labels_file = next(
        (files.pop(name) for name in list(files) if name.lower() == LABELS_STEM), None
    )
    views = {
        name: ViewSpec(file=file, mask=find_mask_file(file))
        for name, file in files.items()
        if not (excluded_view_file and file.resolve() == excluded_view_file.resolve())
    }
    label_spec = LabelSpec(file=labels_file) if labels_file else None
    return Manifest(name=path.resolve().name, views=views, labels=label_spec)


def open_pooled_manifests(pool: Manifest) -> dict[str, Manifest]:
    """Return the manifest of each entry of `pool.cohorts`, by a name that is unique among them.

    Each also accepts the findings that `pool` accepts.
    """
    manifests = []
    for path in pool.cohorts:
        if not (path.is_dir() or (path.exists() and find_manifest_path(path))):
            raise PathNotFoundError(
                f"{pool.path}: cohorts: {path} is not a directory or a manifest. A path is relative"
                " to this manifest."
            )
        manifest = open_manifest(path)
        if manifest.cohorts:
            raise MocatError(f"{pool.path}: cohorts: {path} pools cohorts too. List them here.")
        if not (manifest.labels and manifest.views):
            raise MocatError(
                f"{pool.path}: cohorts: {path} needs labels and a view. To use its files as they"
                f" are, draft a manifest: mocat data init {shlex.quote(str(path))}"
            )
        manifests.append(replace(manifest, accept=(*manifest.accept, *pool.accept)))
    locations = [
        str((manifest.path or path).resolve())
        for manifest, path in zip(manifests, pool.cohorts, strict=True)
    ]
    if repeated_locations := find_duplicate_names(locations):
        raise MocatError(f"{pool.path}: cohorts: {repeated_locations[0]} is listed twice.")
    repeated_names = find_duplicate_names(manifest.name for manifest in manifests)
    root = os.path.commonpath([path.absolute() for path in pool.cohorts])
    renamed = [
        replace(manifest, name=os.path.relpath(path, root))
        if manifest.name in repeated_names
        else manifest
        for manifest, path in zip(manifests, pool.cohorts, strict=True)
    ]
    return {manifest.name: manifest for manifest in renamed}


def list_input_files(manifest: Manifest) -> list[Path]:
    """Return the tables of `manifest`, or of the cohorts that it pools."""
    members = open_pooled_manifests(manifest).values() if manifest.cohorts else [manifest]
    return [path for member in members for path in member.list_files()]


def has_labels_file(directory: Path) -> bool:
    candidates = (path for path in directory.iterdir() if path.name.lower().startswith(LABELS_STEM))
    return any((get_view_name(path) or "").lower() == LABELS_STEM for path in candidates)


def find_data_files(directory: Path, excluded_paths: Container[object] = ()) -> dict[str, Path]:
    """Return the tables, genotype files and image directories in `directory`, by view name."""
    files: dict[str, Path] = {}
    unread_names = []
    for path in sorted(directory.iterdir()):
        if (
            path.name.startswith((".", "~$"))
            or path.name in MANIFEST_FILE_NAMES
            or path in excluded_paths
            or path.name.lower().endswith(SIDECAR_SUFFIXES)
        ):
            continue
        name = get_view_name(path)
        if name is None:
            if path.is_file() or list_parquet_parts(path):
                unread_names.append(path.name)
        elif ":" in name:
            raise MocatError(f"{path}: a view's name cannot hold ':'. Rename the file.")
        elif name.lower() != SCORING_INPUT_STEM and files.setdefault(name, path) != path:
            raise MocatError(
                f"{directory}: {files[name].name} and {path.name} are one table. Keep one."
            )
    if any(name.lower().endswith(images.SUFFIXES) for name in unread_names):
        log.warning(
            "Images are a view only in a subdirectory, or in a manifest: see `mocat data init`."
        )
    if all(name.lower() == LABELS_STEM for name in files):
        structured_files = {
            name: path
            for name, path in find_structured_files(directory).items()
            if path not in excluded_paths
        }
        files = files | structured_files
        unread_names = [
            name for name in unread_names if directory / name not in structured_files.values()
        ]
    if unread_names:
        hint = ""
        if any(name.lower().endswith(STRUCTURED_SUFFIXES) for name in unread_names):
            hint = " To use them, draft a manifest with `mocat data init`."
        log.warning("Not read, as not tables or genotypes: %s.%s", format_list(unread_names), hint)
    limits.check_count(directory, len(files), limits.MAX_VIEWS, "tables")
    return files


def find_structured_files(directory: Path) -> dict[str, Path]:
    """Return the files in `directory` that have one of `STRUCTURED_SUFFIXES`, by view name."""
    return {
        path.name[: -len(suffix)]: path
        for path in sorted(directory.glob("[!.]*"))
        for suffix in STRUCTURED_SUFFIXES
        if path.name.lower().endswith(suffix) and ":" not in path.name
    }


def is_table(path: Path) -> bool:
    return not (images.is_image_source(path) or is_genotype_file(path))


def find_mask_file(directory: Path) -> Path | None:
    """Return the mask image in `directory`, or None if it has none or is not a directory."""
    if not directory.is_dir():
        return None
    masks = list(filter(images.is_mask, images.list_image_files(directory)))
    if len(masks) > 1:
        raise MocatError(f"{directory} has several masks. Name one with `mask` in a manifest.")
    return masks[0] if masks else None


def get_view_name(path: Path) -> str | None:
    """Return the name of `path` without its suffix, or None if it cannot be read as a view."""
    if is_parquet_dataset(path):
        return path.name.removesuffix(".parquet")
    if path.is_dir():
        with suppress(OSError):
            return path.name if images.list_image_files(path) else None
    suffix = next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)
    if suffix is None or (suffix in formats.TEXT_SUFFIXES and not _has_columns(path)):
        return None
    # A .bed file alone is a list of genomic intervals.
    if suffix == ".bed" and not path.with_suffix(".bim").exists():
        return None
    return path.name[: -len(suffix)]


def _has_columns(path: Path) -> bool:
    """Return whether a text file starts with delimited columns, unlike prose such as a README."""
    stream, _ = open_binary(path)
    with stream:
        lines = stream.read(1 << 16).splitlines()[:20]
    tabbed_line_count = sum(b"\t" in line.strip() for line in lines)
    space_counts = {line.strip().count(b" ") for line in lines[1:-1]}
    is_space_delimited = len(lines) > 4 and len(space_counts) == 1 and space_counts != {0}
    return 2 * tabbed_line_count > len(lines) or is_space_delimited
