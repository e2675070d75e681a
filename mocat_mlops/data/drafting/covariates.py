"""Drafting a clinical view from the covariates in the labels table."""

import re

from mocat_mlops.data.drafting.label_sheet import LabelSheet
from mocat_mlops.data.drafting.views import MAX_CLASSES
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.labels import patient_groups
from mocat_mlops.data.tables.number_format import NUMBER

# Matches a column's name as lower-case words.
COVARIATE_NAME = re.compile(r"(.* )?(age|sex|gender|bmi|stage|grade)( .*)?")


def draft_covariate_keys(sheet: LabelSheet) -> ManifestKeys:
    """Return the keys of a view of the common clinical variables in `sheet`, or {} if none."""
    columns = {
        name: list(cells.values())
        for name, cells in sheet.read_columns().items()
        if COVARIATE_NAME.fullmatch(patient_groups.normalize_column_name(name))
        and name not in sheet.outcome_columns
    }
    numeric_columns = tuple(
        name
        for name, cells in columns.items()
        if any(cells) and all(map(NUMBER.fullmatch, filter(None, cells)))
    )
    categorical_columns = tuple(
        name
        for name, cells in columns.items()
        if name not in numeric_columns and 1 < len(set(cells)) <= 2 * MAX_CLASSES
    )
    if not (numeric_columns or categorical_columns):
        return {}
    layout_keys = ("file", "metadata", "skip_rows", "id_column", "missing", "drop_rows")
    keys = {key: sheet.keys[key] for key in layout_keys if key in sheet.keys}
    if sheet.file.label_keys == {}:  # The labels are the `obs` table of an AnnData file.
        keys["metadata"] = True
    keys["columns"] = numeric_columns or categorical_columns
    keys["categorical"] = categorical_columns or None
    return keys
