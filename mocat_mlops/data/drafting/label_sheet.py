"""Selection of the table that holds the labels, and of its layout keys."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.drafting.file_survey import InspectedFile
from mocat_mlops.data.drafting.id_matching import SAMPLE_MAP_NAME, infer_id_length
from mocat_mlops.data.drafting.views import MAX_CLASSES, draft_skip_rows
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.labels.reader import open_labels
from mocat_mlops.data.labels.table_layout import draft_row_keys, find_id_column
from mocat_mlops.data.manifest.models import LabelSpec
from mocat_mlops.data.readers.directory import LABELS_STEM
from mocat_mlops.data.tables.orientation import is_text
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError, format_list, format_suggestion

LABEL_FILE_NAME = re.compile(
    r"label|clinic|pheno|coldata|meta|outcome|sample|patient|subject|annot|surviv", re.IGNORECASE
)
MAX_LABEL_COLUMNS = 1000
CellsBySample = Mapping[str, str]


@dataclass(frozen=True)
class OutcomeColumns:
    """The outcomes' columns, as the user names them. `event` may end in =VALUE."""

    label: str | None = None
    numeric: Sequence[str] = ()
    time: str | None = None
    event: str | None = None
    start: str | None = None

    @property
    def columns(self) -> list[str]:
        event = self.event and self.event.partition("=")[0]
        return list(filter(None, [self.label, *self.numeric, self.time, event, self.start]))


@dataclass
class LabelSheet:
    """A table with a row per sample, and the `labels` keys drafted for it so far."""

    file: InspectedFile
    keys: ManifestKeys
    spec: LabelSpec
    samples: list[str]
    notes: dict[str, str] = field(default_factory=dict)  # inline comments, by key
    hints: list[str] = field(default_factory=list)  # comments below the keys
    outcome_columns: list[str] = field(default_factory=list)

    def open_table(self) -> Table:
        return open_labels(self.spec)

    def read_columns(self) -> dict[str, dict[str, str]]:
        """Return the cells by sample of each column that has a unique name.

        If there are more than `MAX_LABEL_COLUMNS`, only the outcome columns are read.
        """
        table = self.open_table()
        counts = Counter(table.get_data_columns().values())
        names = [name for name, count in counts.items() if name and count == 1]
        if len(names) > MAX_LABEL_COLUMNS:
            outcome_names = NameIndex(self.spec.outcome_columns)
            names = [name for name in names if name in outcome_names]
        return table.read_text_columns(names)


def open_label_sheet(
    file: InspectedFile,
    files: Sequence[InspectedFile],
    columns: Sequence[str],
    encoding: str | None,
) -> LabelSheet:
    """Open `file` as the labels table with the outcome `columns`, and draft its layout keys.

    The ids in the other `files` determine which column has the sample ids.
    """
    keys: ManifestKeys = {"file": file.path, **(file.label_keys or {})}
    if sample_column := file.view_keys.get("sample_column"):
        keys |= {"metadata": True, "id_column": sample_column}
    spec = LabelSpec(**keys, numeric=tuple(columns), encoding=encoding)
    if not columns and "id_column" not in keys:  # No column name can reveal the orientation.
        spec = replace(spec, orientation="samples_in_rows")
    if file.label_keys is None and not sample_column:
        keys |= _draft_layout(file, files, spec)
    spec = replace(spec, **keys)
    return LabelSheet(file, keys, spec, open_labels(spec).read_sample_ids())


def _draft_layout(
    file: InspectedFile, files: Sequence[InspectedFile], spec: LabelSpec
) -> ManifestKeys:
    """Return the keys that give a plain table one row per sample, under the views' ids."""
    table = open_labels(spec)
    (id_column,) = table.id_columns
    if table.is_transposed:
        return draft_skip_rows(file.path, spec, id_column)
    other_files = [other for other in files if other is not file]
    id_sets = [
        [_collect_names(other) for other in other_files if _is_assay(other) == is_assay]
        for is_assay in (True, False)
    ]
    id_column = find_id_column(spec, id_column, id_sets)
    keys = draft_skip_rows(file.path, spec, id_column)
    if id_column:
        keys["id_column"] = id_column
        keys |= draft_row_keys(replace(spec, **keys))
    return keys


def _collect_names(file: InspectedFile) -> set[str]:
    """Return the names that could be sample ids: the file's, the header's and the id columns'."""
    names = {file.name, *file.columns}
    for index, cells in file.preview_cells.items():
        if index == min(file.preview_cells) or is_text(cells):
            names.update(cells)
    return names


def _is_assay(file: InspectedFile) -> bool:
    return file.is_view and not (
        LABEL_FILE_NAME.search(file.name) or SAMPLE_MAP_NAME.search(file.name)
    )


def find_label_sheet(
    files: Sequence[InspectedFile], outcome_columns: OutcomeColumns, encoding: str | None
) -> LabelSheet:
    """Return the labels table among the `files` that have all of `outcome_columns`.

    Tables are ranked by name and format, and then by how many other files have their ids.
    """
    columns = outcome_columns.columns
    names_by_path = {file.path: NameIndex(file.candidate_ids) for file in files}
    candidates = [
        file for file in files if all(column in names_by_path[file.path] for column in columns)
    ]
    if not candidates:  # Opening an unreadable labels file gives the most useful error.
        candidates = [
            file for file in files if file.error_message and LABEL_FILE_NAME.search(file.name)
        ]
    ranked_sheets = []
    error_message = ""
    for file in candidates:
        try:
            sheet = open_label_sheet(file, files, columns, encoding)
            sheet.open_table().grid.get_column_indices(columns)
        except MocatError as error:
            error_message = str(error)
            continue
        other_id_sets = (other.candidate_ids for other in files if other is not file)
        samples = sheet.samples
        matching_file_count = sum(
            bool(infer_id_length(samples, ids) or ids.intersection(samples))
            for ids in other_id_sets
        )
        is_label_file = bool(LABEL_FILE_NAME.search(file.name)) or file.label_keys is not None
        rank = (
            file.name.lower() == LABELS_STEM,
            not file.vendor,
            is_label_file,
            matching_file_count,
        )
        ranked_sheets.append((rank, sheet))
    if ranked_sheets:
        _, best_sheet = max(ranked_sheets, key=lambda pair: pair[0])
        return best_sheet
    if error_message:
        raise MocatError(error_message)
    absent_columns = [
        column for column in columns if not any(column in names for names in names_by_path.values())
    ]
    if not absent_columns:
        raise MocatError(
            f"No one table has all of {format_list(columns)}. Outcomes must share a table."
        )
    available_columns = (
        name for file in files if len(file.columns) < MAX_LABEL_COLUMNS for name in file.columns
    )
    hint = format_suggestion(absent_columns[0], filter(None, available_columns))
    raise MocatError(f"No table has a column '{absent_columns[0]}'. {hint}")


def format_value_counts(cells: CellsBySample) -> str:
    counts = Counter(filter(None, cells.values()))
    return format_list(
        (f"{label[:30]} {count}" for label, count in counts.most_common()), MAX_CLASSES
    )
