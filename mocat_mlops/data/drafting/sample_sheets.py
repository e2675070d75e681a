"""The `sample_map` keys that choose among a patient's tissues_by_column."""

import re
from collections.abc import Mapping, Sequence

from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.manifest import tcga_barcodes

# As GDC's sample sheets and cBioPortal's tables of samples name them.
TISSUE_COLUMN = re.compile(r"(sample|tissue)[ _]type|tumou?r[ _]descriptor", re.IGNORECASE)
SAMPLE_ID_COLUMN = re.compile(r"sample[ _]id", re.IGNORECASE)


def draft_tissue_keys(
    cells: Mapping[str, Sequence[str]],
    keys: ManifestKeys,
    used_rows: Sequence[int],
    has_repeats: bool,
) -> ManifestKeys:
    """Return the keys to add to the `sample_map` in `keys`, so that each patient has one tissue.

    `cells` has the sheet's columns, and `used_rows` the indices of the rows that views use.
    `has_repeats` is True if a view has several samples of one patient.
    """
    tissues_by_column = {
        column: {cells[column][row].casefold() for row in used_rows}
        for column in filter(TISSUE_COLUMN.fullmatch, cells)
    }
    drop_rows = {}
    prefer = {}
    for column, tissue_types in tissues_by_column.items():
        # A cohort of normal tissue alone, such as germline genotypes, is kept whole.
        if {"normal" in tissue for tissue in tissue_types} == {True, False}:
            drop_rows[column] = "*Normal*"
        if any(tissue.startswith("primary") for tissue in tissue_types):
            prefer[column] = "Primary*"
    if not has_repeats:
        # If the labels are per sample, each normal sample has a label, and is not dropped.
        targets = cells[keys["to_column"]]
        is_by_sample = "sample" in keys["to_column"].casefold() or any(
            map(tcga_barcodes.get_type_code, targets)
        )
        return {} if is_by_sample else {"drop_rows": drop_rows}
    id_columns = filter(SAMPLE_ID_COLUMN.fullmatch, cells)
    order_by = next((name for name in id_columns if name not in keys.values()), None)
    return {"keep": "first", "prefer": prefer, "order_by": order_by, "drop_rows": drop_rows}
