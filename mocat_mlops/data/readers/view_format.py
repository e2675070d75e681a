"""Detection of the file format of a view, for both training and scoring."""

from enum import StrEnum
from pathlib import Path

from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.data.readers.genotypes.reader import is_genotype_file
from mocat_mlops.data.readers.images import is_image_source
from mocat_mlops.data.tables.anndata import is_anndata_source


class ViewFormat(StrEnum):
    """Each value is the format's name in error messages."""

    WIDE = "wide tables"
    LONG = "long tables"
    ANNDATA = "AnnData"
    GENOTYPES = "genotypes"
    IMAGES = "images"


def detect_view_format(spec: ViewSpec) -> ViewFormat:
    """Return the format of `spec.file`. The `obs` table of an AnnData object is a wide table."""
    if is_anndata_source(spec.file):
        return ViewFormat.WIDE if spec.metadata else ViewFormat.ANNDATA
    if spec.is_long:
        return ViewFormat.LONG
    if isinstance(spec.file, Path):
        if is_image_source(spec.file):
            return ViewFormat.IMAGES
        if is_genotype_file(spec.file):
            return ViewFormat.GENOTYPES
    return ViewFormat.WIDE
