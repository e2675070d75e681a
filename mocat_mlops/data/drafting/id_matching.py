"""Drafting the keys that match the views' ids to the labels, and their features to a map."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mocat_mlops.data.core.name_matching import (
    NameIndex,
    convert_to_r_names,
    find_duplicate_names,
    normalize_id,
)
from mocat_mlops.data.drafting.file_survey import InspectedFile, ViewDraft
from mocat_mlops.data.drafting.sample_sheets import draft_tissue_keys
from mocat_mlops.data.drafting.views import EXTRA_HEADER_ID
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.labels.sample_ids import SampleIdMapper, describe_types, is_germline
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.readers.feature_map import find_map_key
from mocat_mlops.data.tables import orientation
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.errors import MocatError

SAMPLE_MAP_NAME = re.compile(r"sample.?(map|sheet)|id.?map|^map", re.IGNORECASE)
TRANSCRIPT_MAP_NAME = re.compile(r"tx2gene|t2g|transcripts?.?(2|to).?gene", re.IGNORECASE)
FEATURE_MAP_NAME = re.compile(rf"(^|[\W_])map|{TRANSCRIPT_MAP_NAME.pattern}", re.IGNORECASE)
STANDARD_ID_COLUMN = re.compile(r"hmdb|kegg|chebi|symbol|gene|uniprot|ensembl", re.IGNORECASE)


def infer_id_length(samples: Sequence[str], names: set[str]) -> int | None:
    """Return the length of the ids in `samples` if longer `names` start with them, or None.

    TCGA barcodes are the typical case.
    """
    samples = [sample for sample in samples if not EXTRA_HEADER_ID.fullmatch(sample)]
    length = len(samples[0]) if samples else 0
    prefixes = {name[:length] for name in names if name[length : length + 1] in tuple("-_.")}
    if length == tcga_barcodes.LENGTH_WITH_TYPE:  # The vial's letter follows with no separator.
        prefixes |= {
            name[:length] for name in names if name[length:] and tcga_barcodes.get_type_code(name)
        }
    if not prefixes or any(len(sample) != length or sample.isdigit() for sample in samples):
        return None
    expected_keys = set(map(normalize_id, [*samples, *convert_to_r_names(samples)]))
    return None if expected_keys.isdisjoint(map(normalize_id, prefixes)) else length


def _read_columns(path: Path, layout: Layout) -> dict[str, list[str]]:
    """Return the cells of each named column of the table at `path`."""
    grid = open_grid(path, layout)
    columns: list[list[str]] = [[] for _ in grid.columns]
    for batch in grid.iter_batches(range(len(columns)), []):
        for column, batch_cells in zip(columns, batch.text, strict=True):
            column += batch_cells
    return {name: cells for name, cells in zip(grid.columns, columns, strict=True) if name}


def draft_id_matching_keys(
    samples: Sequence[str],
    views: Sequence[ViewDraft],
    map_files: Sequence[InspectedFile],
    layout: Layout,
) -> ManifestKeys:
    """Return a `sample_map` or `id_length` key that matches the ids of `views` to `samples`.

    The `sample_map` is the first of `map_files` that links them. The result is empty if neither
    key applies.
    """
    label_ids = set(samples)
    view_ids = set[str]().union(*(view.candidate_ids for view in views))
    # A sample sheet lists samples, whereas a view may have the barcodes of their aliquots.
    view_ids |= {
        name[: tcga_barcodes.LENGTH_WITH_TYPE]
        for name in view_ids
        if tcga_barcodes.get_type_code(name)
    }
    for file in map_files:
        with suppress(MocatError):
            cells = _read_columns(file.path, layout)
            to_column = max(cells, key=lambda name: len(label_ids.intersection(cells[name])))
            from_column = max(
                cells, key=lambda name: len(view_ids.intersection(cells[name]) - label_ids)
            )
            source_ids = cells[from_column]
            target_ids = cells[to_column]
            if (
                from_column == to_column
                or not (view_ids - label_ids).intersection(source_ids)
                or label_ids.isdisjoint(target_ids)
            ):
                continue
            keys: ManifestKeys = {
                "file": file.path,
                "from_column": from_column,
                "to_column": to_column,
            }
            pairs = set(zip(source_ids, target_ids, strict=True))
            # Only the first ids of a long table are known, so a clinical table is used whole.
            use_all_rows = file.label_keys is not None
            targets_by_view = (
                [target for source, target in pairs if use_all_rows or source in view.candidate_ids]
                for view in views
            )
            has_repeats = any(map(find_duplicate_names, targets_by_view))
            used_rows = [
                row for row, name in enumerate(source_ids) if use_all_rows or name in view_ids
            ]
            return {"sample_map": keys | draft_tissue_keys(cells, keys, used_rows, has_repeats)}
    length = infer_id_length(samples, view_ids)
    return {"id_length": length} if length else {}


def infer_sample_type(samples: Sequence[str], ids: SampleIdMapper) -> tuple[str, str, bool] | None:
    """Return the `sample_type` for the TCGA barcodes in `samples` that `ids` maps to patients.

    The result is the type, a comment, and whether the type is safe to set without the user's
    review. It is None if each such barcode is of its patient's only tumour type.
    """
    barcodes = [
        sample
        for sample in samples
        if tcga_barcodes.get_type_code(sample)
        and not tcga_barcodes.get_type_code(ids.map_id(sample))
    ]
    codes = list(map(tcga_barcodes.get_type_code, barcodes))
    type_names = set(map(tcga_barcodes.get_type_name, codes))
    selected_type = min(type_names, key=tcga_barcodes.SAMPLE_TYPES.index, default="")
    patient_codes = {
        (ids.map_id(sample), code)
        for sample, code in zip(barcodes, codes, strict=True)
        if tcga_barcodes.get_type_name(code) == selected_type
    }
    if len(dict(patient_codes)) < len(patient_codes):
        # A patient has two codes of this type, such as a primary tumour and its metastasis.
        code_counts = Counter(sorted(code for _, code in patient_codes))
        selected_type = code_counts.most_common(1)[0][0]
    elif type_names <= {"tumour"}:
        return None
    note = f"it has {describe_types(codes)}"
    # The user must decide whether normal tissue other than germline is joined to tumours.
    is_safe = "tumour" in type_names or is_germline(codes)
    return selected_type, note, is_safe


def draft_feature_map_keys(
    features: Sequence[str], file: InspectedFile, layout: Layout
) -> ManifestKeys | None:
    """Return the `feature_map` keys if a column of `file` has most of `features`, or None."""
    with suppress(MocatError):
        cells = _read_columns(file.path, layout)
        probe_features = features[:: len(features) // 200 + 1]
        match_counts = {}
        for column, column_cells in cells.items():
            map_keys = NameIndex([column, *column_cells])
            match_counts[column] = sum(
                bool(find_map_key(name, map_keys)) for name in probe_features
            )
        from_column = max(match_counts, key=match_counts.__getitem__)
        text_columns = [
            name for name in cells if name != from_column and orientation.is_text(cells[name][:100])
        ]
        if 2 * match_counts[from_column] <= len(probe_features) or not text_columns:
            return None
        keys: ManifestKeys = {"file": file.path, "from_column": from_column}
        if not TRANSCRIPT_MAP_NAME.search(file.name):
            keys["to_column"] = min(
                text_columns, key=lambda name: not STANDARD_ID_COLUMN.search(name)
            )
            return keys
        keys["to_column"] = min(text_columns, key=lambda name: "gene" not in name.lower())
        if re.search(r"\d{4}", from_column):  # The first row is a transcript, and not a header.
            for key in ("from_column", "to_column"):
                keys[key] = str(list(cells).index(keys[key]) + 1)
            keys["header"] = False
        return keys | {"merge": "sum", "unlisted": "drop"}
    return None
