"""Reading NIfTI images, one per sample, as a view whose features are voxels."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.data.files.glob_patterns import SAMPLE_PLACEHOLDER, find_matching_files
from mocat_mlops.data.tables.parquet_dataset import list_parquet_parts
from mocat_mlops.errors import MocatError, PathNotFoundError, import_optional_module

SUFFIXES = (".nii", ".nii.gz", ".hdr")
TOLERANCE_MM = 1e-3
MAX_VOXELS = 100_000_000


def is_image_source(path: Path) -> bool:
    """Return whether `path` is read as images: a directory, or a pattern with {sample}."""
    if path.is_dir():
        return not list_parquet_parts(path) or bool(list_image_files(path))
    return SAMPLE_PLACEHOLDER in str(path)


def list_image_files(directory: Path) -> list[Path]:
    files = (path for path in directory.iterdir() if path.name.lower().endswith(SUFFIXES))
    return sorted(path for path in files if not path.name.startswith("."))


def is_mask(path: Path) -> bool:
    return bool(re.match(r"(brain.?)?mask", path.name, re.IGNORECASE))


def find_images(pattern: Path, mask: Path | None = None) -> dict[str, Path]:
    """Return the image of each sample. `pattern` is a directory, or a path with {sample} in it."""
    if pattern.is_dir():
        files = [path for path in list_image_files(pattern) if not is_mask(path)]
        matches = [(re.sub(r"(?i)\.(nii(\.gz)?|hdr)$", "", path.name), path) for path in files]
    else:
        matches = find_matching_files(pattern)
    path_by_sample: dict[str, Path] = {}
    for sample, path in matches:
        if mask and path.resolve() == mask.resolve():
            continue
        if path_by_sample.setdefault(sample, path) != path:
            raise MocatError(
                f"{path_by_sample[sample]} and {path} are both sample '{sample}'. In a manifest,"
                " choose with a name such as `file:"
                f" {path.parent.name}/{SAMPLE_PLACEHOLDER}.nii.gz`."
            )
    if not path_by_sample:
        raise PathNotFoundError(
            f"There are no NIfTI images at {pattern}, nor Parquet parts. For a table for each"
            " sample, name its `value_column` in a manifest: `mocat data init` drafts one."
        )
    return path_by_sample


def read_images(
    pattern: Path,
    mask: Path | None = None,
    model: Coding | None = None,
    voxels: Sequence[str] | None = None,
) -> View:
    """Return a view with one row per image and one feature per voxel, named i_j_k.

    When scoring, `model` has the expected grid, and `voxels` replaces `mask`.
    """
    path_by_sample = find_images(pattern, mask)
    if model:
        grid = model
        grid_source = "the model's"
    else:
        first_path = next(iter(path_by_sample.values()))
        grid = _get_grid(_open_image(first_path))
        grid_source = f"{first_path.name}'s"
    if voxels is not None:
        indices = tuple(np.array([voxel.split("_") for voxel in voxels], int).T)
    else:
        if mask:
            voxel_mask = np.nan_to_num(_read_volume(mask, grid, grid_source)) != 0
        else:
            voxel_mask = np.ones(grid.shape, bool)
        if not voxel_mask.any():
            raise MocatError(f"{mask}: the mask is empty.")
        limits.check_shape(pattern, len(path_by_sample), int(voxel_mask.sum()))
        indices = voxel_mask.nonzero()
        voxels = [f"{i}_{j}_{k}" for i, j, k in np.transpose(indices).tolist()]
    limits.check_shape(pattern, len(path_by_sample), len(voxels))
    values = np.empty((len(path_by_sample), len(voxels)), np.float32)
    for row, path in zip(values, path_by_sample.values(), strict=True):
        row[:] = _read_volume(path, grid, grid_source)[indices]
        if np.isinf(row).any():
            voxel = voxels[int(np.isinf(row).argmax())]
            raise MocatError(f"{path}: voxel {voxel} is infinite. Make it NaN, or mask it out.")
    origin = f"{pattern.name}, images of {_format_shape(grid)}"
    if mask:
        origin += f" in {mask.name}"
    return View(voxels, SampleMatrix(list(path_by_sample), values), grid, origin)


def _open_image(path: Path) -> Any:
    nibabel = import_optional_module("nibabel", "imaging", "Reading NIfTI images")
    logging.getLogger("nibabel").setLevel(logging.CRITICAL)
    try:
        image = nibabel.load(path)
    except Exception as error:  # nibabel's errors have no common base.
        raise MocatError(f"Cannot read {path} as an image: {error}") from error
    if len(image.shape) < 3 or math.prod(image.shape[3:]) != 1:
        raise MocatError(f"{path} has the shape {image.shape}. Give one 3D map for each sample.")
    limits.check_count(path, math.prod(image.shape), MAX_VOXELS, "voxels")
    return image


def _get_grid(image: Any) -> Coding:
    return Coding(shape=[int(length) for length in image.shape[:3]], affine=image.affine.tolist())


def _format_shape(grid: Coding) -> str:
    return " × ".join(map(str, grid.shape))


def _read_volume(path: Path, grid: Coding, grid_source: str) -> NDArray[np.float32]:
    """Return the image at `path`, of shape `grid.shape`. Raise if it is on another grid.

    `grid_source` is a possessive that names the source of `grid` in the error message.
    """
    image = _open_image(path)
    image_grid = _get_grid(image)
    if list(image_grid.shape) != list(grid.shape):
        difference = f"it is {_format_shape(image_grid)} voxels, not {_format_shape(grid)}"
    elif not np.allclose(image_grid.affine, grid.affine, rtol=0, atol=TOLERANCE_MM):
        actual_affine = np.round(image_grid.affine, 3)[:3].tolist()
        expected_affine = np.round(grid.affine, 3)[:3].tolist()
        difference = (
            f"its voxels lie elsewhere, with the affine {actual_affine}, not {expected_affine}"
        )
    else:
        try:
            return np.asarray(image.get_fdata(dtype=np.float32)).reshape(grid.shape)
        except Exception as error:
            raise MocatError(f"{path} is damaged: {error}") from error
    raise MocatError(
        f"{path} is not on {grid_source} grid: {difference}. Resample it to that grid."
    )
