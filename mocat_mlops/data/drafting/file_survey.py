"""Inspecting the header and first rows of each file in a directory."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from mocat_mlops import limits
from mocat_mlops.data.drafting.stacked_headers import (
    StackedHeader,
    detect_stacked_header,
    draft_stacked_keys,
)
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.readers import images
from mocat_mlops.data.readers.directory import (
    SCORING_INPUT_STEM,
    find_structured_files,
    get_view_name,
    is_table,
)
from mocat_mlops.data.readers.sample_files import get_file_stem
from mocat_mlops.data.readers.vendor_formats import VendorFormat, detect_vendor_format
from mocat_mlops.data.tables import orientation
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.header import parse_gct_annotation_counts
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.errors import MocatError

# Names of the tables that are read only through a manifest.
EXTRA_TABLE_NAME = re.compile(
    r".*\.(maf|sf|out|tab|counts?|results|htseq|gct|adat|psam)(\.gz)?", re.I
)
MAX_DIRECTORY_DEPTH = 3  # enough for GDC's downloads and Salmon's output
MAX_NARROW_COLUMNS = 12  # A table with more columns is not one sample's file.


@dataclass
class InspectedFile:
    """The result of inspecting a file, or a directory of images or Parquet parts."""

    path: Path
    name: str
    columns: list[str] = field(default_factory=list)
    # The first cells of the leading columns, by column index.
    preview_cells: dict[int, list[str]] = field(default_factory=dict)
    vendor: VendorFormat | None = None
    view_keys: ManifestKeys = field(default_factory=dict)  # the view keys that its format implies
    label_keys: ManifestKeys | None = None  # the `labels` keys, if its format can store outcomes
    is_view: bool = True
    has_header: bool = True
    stacked_header: StackedHeader | None = None
    error_message: str = ""  # empty if the file could be read

    @property
    def candidate_ids(self) -> set[str]:
        """The column names and previewed cells, which include some of the sample ids."""
        return {*self.columns, *(cell for cells in self.preview_cells.values() for cell in cells)}


@dataclass
class ViewDraft:
    """A view whose manifest keys are being drafted."""

    name: str
    keys: ManifestKeys
    candidate_ids: set[str] = field(default_factory=set)  # includes some of its sample ids
    notes: dict[str, str] = field(default_factory=dict)  # inline comments, by key
    hints: list[str] = field(default_factory=list)  # comments below the keys
    qualifier_columns: list[str] = field(default_factory=list)  # see `VendorFormat`
    # Drafted without a trial read, so that `data check` stops with their error.
    unverified_keys: ManifestKeys = field(default_factory=dict)
    exclusion_reason: str = ""  # If it is set, the view is written as a comment.


def inspect_files(source: Path, encoding: str | None) -> list[InspectedFile]:
    """Inspect `source` if it is a file, or else the data files under it, breadth first."""
    if not source.is_dir():
        return [_inspect_file(source, get_view_name(source) or get_file_stem(source), encoding)]
    files = []
    directories = [source]
    for depth in range(MAX_DIRECTORY_DEPTH + 1):
        name_by_structured_path = {
            path: name
            for directory in directories
            for name, path in find_structured_files(directory).items()
        }
        paths = [path for directory in directories for path in sorted(directory.glob("[!.~]*"))]
        directories = []
        limits.check_count(source, len(paths), limits.MAX_TRAINING_SAMPLES * 10, "files")
        for path in paths:
            name = None
            with suppress(MocatError, OSError):
                name = get_view_name(path) or name_by_structured_path.get(path)
            if not name and EXTRA_TABLE_NAME.fullmatch(path.name) and path.is_file():
                name = get_file_stem(path)
            if (
                name
                and name.lower() != SCORING_INPUT_STEM
                and not (depth and images.is_image_source(path))
            ):
                files.append(_inspect_file(path, name.replace(":", "_"), encoding))
            elif path.is_dir():
                directories.append(path)
    return files


def _inspect_file(path: Path, name: str, encoding: str | None) -> InspectedFile:
    """Return the columns and detected format of `path`. A read error is recorded, not raised."""
    file = InspectedFile(path, name)
    if path.suffix.lower() == ".psam":
        file.is_view = False
        file.label_keys = {"missing": ("NONE", "-9")}
    elif not is_table(path):
        return file
    if path.is_file() and not is_anndata_source(path):
        file.stacked_header = detect_stacked_header(path, encoding)
    try:
        if file.stacked_header:
            _inspect_stacked_table(file, file.stacked_header, encoding)
            return file
        grid = open_grid(path, Layout(encoding=encoding))
        file.columns = grid.columns
        file.preview_cells = {
            index: grid.get_preview(index) for index in orientation.list_leading_columns(grid)
        }
        if is_anndata_source(path):
            file.label_keys = {}
        elif match := detect_vendor_format(grid.columns):
            file.vendor, file.view_keys = match
            if sample_column := file.view_keys.get("sample_column"):
                index = grid.columns.index(sample_column)
                file.preview_cells[index] = grid.get_preview(index)
        elif path.is_file() and path.suffix.lower() not in (".xlsx", ".parquet"):
            _inspect_text_table(file, encoding)
    except MocatError as error:
        file.error_message = str(error)
    return file


def _inspect_stacked_table(
    file: InspectedFile, header: StackedHeader, encoding: str | None
) -> None:
    grid = open_grid(file.path, Layout(header_row=header.title, encoding=encoding))
    file.columns = grid.columns
    file.preview_cells = {
        index: grid.get_preview(index) for index in range(len(header.sample_columns))
    }
    file.view_keys = draft_stacked_keys(file.path, header, (), encoding)
    if len(header.sample_columns) > 1:
        file.label_keys = {
            key: file.view_keys[key]
            for key in ("header_row", "id_column", "drop_rows")
            if file.view_keys[key]
        }


def _inspect_text_table(file: InspectedFile, encoding: str | None) -> None:
    """Update `file` if it is a GCT, GEO, .psam, cBioPortal clinical or headerless table."""
    first_lines = list(islice(iterate_text_lines(file.path, encoding), 5))
    columns = file.columns
    # a GCT file's metadata columns and rows
    metadata_counts = parse_gct_annotation_counts(first_lines)
    is_geo = first_lines[0].lower().startswith(("!series_", "!sample_"))
    if metadata_counts or is_geo:
        file.view_keys = {"orientation": "samples_in_columns", "id_column": columns[0] or None}
        if is_geo or (metadata_counts and metadata_counts[1]):
            file.label_keys = {"metadata": True}
            file.columns = open_grid(file.path, Layout(metadata=True, encoding=encoding)).columns
            annotation_count = metadata_counts[0] if metadata_counts else 0
            file.preview_cells = {0: columns[1 + annotation_count :]}
    elif file.label_keys is not None:
        file.label_keys["id_column"] = "IID" if "IID" in columns else columns[0]
    elif "PATIENT_ID" in columns and all(line.startswith("#") for line in first_lines[:4]):
        # A cBioPortal clinical table.
        id_column = "SAMPLE_ID" if "SAMPLE_ID" in columns else "PATIENT_ID"
        file.is_view = False
        file.label_keys = {"skip_rows": 4, "id_column": id_column}
    elif len(columns) <= MAX_NARROW_COLUMNS:
        grid = open_grid(file.path, Layout(header=False, encoding=encoding))
        first_row = (grid.get_preview(index)[0] for index in range(1, len(grid.columns)))
        if len(grid.columns) > 1 and all(
            NUMBER.fullmatch(cell) or cell == "NA" for cell in first_row
        ):
            file.has_header = False
