"""Drafting the views of a cBioPortal study, in which a meta file describes each data file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mocat_mlops.data.drafting.file_survey import InspectedFile, ViewDraft
from mocat_mlops.data.drafting.views import iter_view_drafts
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.readers.mutations.gene_panels import UndefinedPanelError, read_gene_panels
from mocat_mlops.errors import MocatError

ASSAY_TYPES = (
    *("MRNA_EXPRESSION", "COPY_NUMBER_ALTERATION", "METHYLATION", "PROTEIN_LEVEL"),
    *("MUTATION_EXTENDED", "GENERIC_ASSAY", "GENESET_SCORE"),
)
NON_MATRIX_DATATYPES = ("SEG", "P-VALUE")
GENE_ID_COLUMNS = ("Hugo_Symbol", "Entrez_Gene_Id")
SCALING_WORD = re.compile(r"z|z?scores?|median|ref|all|normal|diploid|samples?")
MetaFields = dict[str, str]


def draft_study_views(
    directory: Path, files: Sequence[InspectedFile]
) -> tuple[list[ViewDraft], set[Path]]:
    """Return the views of the study in `directory`, and the paths of all its files."""
    meta_files = _read_meta_files(directory.glob("*meta*.txt"))
    metas = [meta for meta in meta_files if "data_filename" in meta]
    if not metas:
        return [], set()
    file_by_path = {file.path: file for file in files}
    views = []
    for meta in metas:
        file = file_by_path.get(directory / meta["data_filename"])
        alteration_type = meta.get("genetic_alteration_type")
        datatype = meta.get("datatype", "")
        if not file or alteration_type not in ASSAY_TYPES or datatype in NON_MATRIX_DATATYPES:
            continue
        (view,) = iter_view_drafts(file, None)
        view.name = file.name.removeprefix("data_")
        if datatype == "MAF":
            _add_sequencing_keys(view, directory, metas)
        elif not file.vendor:
            _add_matrix_keys(view, file, meta)
        if datatype == "Z-SCORE" and any(_is_source_of(other, meta) for other in metas):
            view.exclusion_reason = (
                "z-scores of another file, scaled by this cohort and not by a new one."
            )
        elif meta.get("generic_assay_type") == "TREATMENT_RESPONSE":
            view.exclusion_reason = "responses to treatment are outcomes, not an assay."
        elif datatype in ("CATEGORICAL", "BINARY"):
            view.exclusion_reason = "it holds categories, which must be listed under `categorical`."
        views.append(view)
    data_paths = {directory / meta["data_filename"] for meta in metas}
    prefixed_paths = {path for path in file_by_path if re.match("(data|meta|cases)_", path.name)}
    return views, data_paths | prefixed_paths


def _is_source_of(meta: MetaFields, z_score_meta: MetaFields) -> bool:
    """Return whether `meta` describes the values from which the z-scores were computed."""
    if meta.get("datatype") not in ("CONTINUOUS", "LOG2-VALUE"):
        return False
    if meta.get("genetic_alteration_type") != z_score_meta.get("genetic_alteration_type"):
        return False
    if not ("stable_id" in meta and "stable_id" in z_score_meta):
        return True
    return any(
        _get_assay_words(meta[key]) == _get_assay_words(z_score_meta[key])
        for key in ("stable_id", "data_filename")
    )


def _get_assay_words(name: str) -> set[str]:
    """Return the words of a stable id or a file name, without those that describe the scaling."""
    return {word for word in re.split(r"[\W_]+", name.lower()) if not SCALING_WORD.fullmatch(word)}


def _read_meta_files(paths: Iterator[Path]) -> Iterator[MetaFields]:
    """Yield the `key: value` fields of each readable file, with its path under the key ""."""
    for path in sorted(paths):
        with suppress(MocatError):
            pairs = (line.partition(":") for line in islice(iterate_text_lines(path), 50))
            yield {"": str(path)} | {key.strip(): value.strip() for key, _, value in pairs if key}


def _add_matrix_keys(view: ViewDraft, file: InspectedFile, meta: MetaFields) -> None:
    """Set the keys of `view` for a matrix that has a row per feature and a column per sample."""
    entity_properties = meta.get("generic_entity_meta_properties", "").split(",")
    descriptors = [*GENE_ID_COLUMNS, *entity_properties, "Cytoband"]
    id_column = "Hugo_Symbol" if "Hugo_Symbol" in file.columns else next(iter(file.columns), None)
    annotations = [
        name for name in file.columns if name and name in descriptors and name != id_column
    ]
    view.keys |= {"orientation": "samples_in_columns", "id_column": id_column}
    if annotations:
        view.keys["annotation_columns"] = tuple(annotations)
    if id_column in GENE_ID_COLUMNS:
        view.keys["drop_rows"] = {id_column: ("", "NA")}


def _add_sequencing_keys(view: ViewDraft, directory: Path, metas: Sequence[MetaFields]) -> None:
    """Set `sequenced` and `gene_panels` for a MAF, if the study has their files."""
    case_lists = _read_meta_files(directory.glob("case_lists/*"))
    sequenced_lists = (
        fields for fields in case_lists if fields.get("stable_id", "").endswith("_sequenced")
    )
    case_list = next(sequenced_lists, None)
    if case_list and "sequenced" not in view.keys:  # A MAF may list its sequenced samples itself.
        view.keys["sequenced"] = Path(case_list[""])
        view.hints = []
    for meta in metas:
        if meta.get("genetic_alteration_type") == "GENE_PANEL_MATRIX":
            _add_gene_panels(view, directory / meta["data_filename"])


def _add_gene_panels(view: ViewDraft, matrix_path: Path) -> None:
    try:
        if read_gene_panels(matrix_path, None):
            view.keys["gene_panels"] = matrix_path
    except UndefinedPanelError as error:
        view.hints.append(str(error))
        # If all samples share one panel, an off-panel gene is 0 in all, which biases nothing.
        if error.assay_count > 1:
            view.unverified_keys["gene_panels"] = matrix_path
    except MocatError as error:
        view.hints += [
            f"A gene outside a sample's panel is read as not mutated. {error} Then add:",
            f"gene_panels: {matrix_path.name}",
        ]
