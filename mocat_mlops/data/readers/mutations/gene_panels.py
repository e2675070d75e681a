"""Targeted sequencing, in which a gene outside a sample's panel is missing and not wild type."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex, find_missing_features
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.mapping_table import read_pairs
from mocat_mlops.errors import MocatError, format_list

MATRIX_COLUMNS = ("SAMPLE_ID", "mutations")
PANEL_FILE_PATTERN = "*gene_panel*"
UNTARGETED_PANELS = ("", "NA", "WXS", "WES", "WGS", "WXS/WGS")


class UndefinedPanelError(MocatError):
    """The matrix names a panel that no file defines."""

    assay_count = 0  # the matrix's distinct panels, plus 1 if it has exomes or genomes


def read_gene_panels(matrix_path: Path, encoding: str | None) -> dict[str, NameIndex]:
    """Return the genes sequenced in each sample of cBioPortal's matrix that has a panel."""
    pairs = list(read_pairs(matrix_path, Layout(id_column=MATRIX_COLUMNS, encoding=encoding)))
    panel_by_sample = {sample: panel for sample, panel in pairs if panel not in UNTARGETED_PANELS}
    genes_by_panel = {}
    for path in filter(Path.is_file, sorted(matrix_path.parent.glob(PANEL_FILE_PATTERN))):
        fields = dict(line.partition(":")[::2] for line in iterate_text_lines(path, encoding))
        if "stable_id" in fields and "gene_list" in fields:
            genes_by_panel[fields["stable_id"].strip()] = NameIndex(fields["gene_list"].split())
    if undefined := sorted(set(panel_by_sample.values()) - genes_by_panel.keys()):
        error = UndefinedPanelError(
            f"{matrix_path}: no file named {PANEL_FILE_PATTERN} beside it defines the panels"
            f" {format_list(undefined)}. Add their files, each with `stable_id` and `gene_list`."
            " Without `gene_panels`, a gene outside a sample's panel is read as not mutated."
        )
        has_exomes = any(panel.startswith("W") and panel in UNTARGETED_PANELS for _, panel in pairs)
        error.assay_count = len(set(panel_by_sample.values())) + has_exomes
        raise error
    return {sample: genes_by_panel[panel] for sample, panel in panel_by_sample.items()}


def mask_unsequenced_genes(
    view: View, panels: Mapping[str, NameIndex], model: Schema | None
) -> View:
    """Set each 0 outside its sample's panel to NaN. A reported mutation is kept.

    The genes of `model` that the file does not name are added, so that they are masked too.
    """
    model_genes = [gene for genes in model.views.values() for gene in genes] if model else []
    added_genes = find_missing_features(model_genes, view.features)
    genes = [*view.features, *added_genes]
    values = np.pad(view.rows.values, ((0, 0), (0, len(added_genes))))
    mask_by_panel = {
        panel: np.array([gene not in panel for gene in genes], bool)
        for panel in set(panels.values())
    }
    for sample, row in zip(view.rows.samples, values, strict=True):
        panel = panels.get(sample)
        if panel is None and tcga_barcodes.get_type_code(sample):
            panel = panels.get(sample[: tcga_barcodes.LENGTH_WITH_TYPE])
        if panel is not None:
            row[mask_by_panel[panel] & (row == 0)] = np.nan
    return view._replace(features=genes, rows=SampleMatrix(view.rows.samples, values))
