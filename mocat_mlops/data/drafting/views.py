"""Drafting the keys of one view by trial reads."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.value_scale import has_plausible_counts
from mocat_mlops.data.drafting.file_survey import InspectedFile, ViewDraft
from mocat_mlops.data.drafting.yaml_writer import ManifestKeys
from mocat_mlops.data.files.glob_patterns import extract_sample_id
from mocat_mlops.data.labels import outcome_detection
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.manifest.models import FeatureMap, ViewSpec
from mocat_mlops.data.readers.directory import find_mask_file
from mocat_mlops.data.readers.feature_rules import LABEL_LEAK_NAME, RepeatedFeatureError
from mocat_mlops.data.readers.genotypes import vcf
from mocat_mlops.data.readers.long import RepeatedPairError
from mocat_mlops.data.readers.row_rule_inference import infer_row_rules, is_qc_column
from mocat_mlops.data.readers.sample_files import read_header_samples
from mocat_mlops.data.readers.view_reader import read_view
from mocat_mlops.data.tables import anndata, orientation
from mocat_mlops.data.tables.detection_limit import DetectionLimitError
from mocat_mlops.data.tables.formats import open_grid
from mocat_mlops.data.tables.grid import Grid, Layout
from mocat_mlops.data.tables.header import ID_NAME
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError, format_list

# The ids of the second and third header rows in TCGA's downloads.
EXTRA_HEADER_ID = re.compile(r"CDE_ID.*|Composite Element REF|bcr_\w+", re.IGNORECASE)
FEATURE_NAME = re.compile(
    r".*(gene|feature|assay|analyte|protein|metabolite|compound|probe|marker|variable|taxon|otu).*",
    re.IGNORECASE,
)
VALUE_NAME = re.compile(
    r"values?|(raw.?|read.?)?counts?|npx|intensity|abundance|expression|concentration|result", re.I
)
UNSEQUENCED_HINT = "A sample with no row lacks this view, unless a file under `sequenced` lists it."
MAX_CLASSES = 8
COUNTS_NAME = re.compile(r"(?<![a-z])(raw|read|gene)?counts?(?![a-z])", re.IGNORECASE)
NORMALIZED_NAME = re.compile(r"norm|log|[ct]pm|[fr]pkm|vst", re.IGNORECASE)


def iter_view_drafts(file: InspectedFile, encoding: str | None) -> Iterator[ViewDraft]:
    """Yield the views in `file`, with the keys that its format implies. MuData has several."""
    path = file.path
    if anndata.is_anndata_source(path) and not file.error_message:
        with anndata.open_anndata(path) as container:
            for modality in anndata.get_modalities(container) or [""]:
                layers = anndata.AnnDataMatrix(container, path, modality, "", ()).layers
                keys = {"file": path, "modality": modality or None, "layer": layers[0]}
                notes = {"layer": f"or {format_list(layers[1:])}"} if layers[1:] else {}
                yield ViewDraft(
                    modality.replace(":", "_") or file.name, keys, file.candidate_ids, notes
                )
        return
    view = ViewDraft(
        file.name,
        {"file": path, **file.view_keys},
        file.candidate_ids,
        exclusion_reason=file.error_message,
    )
    if file.vendor:
        view.qualifier_columns = [
            name for name in file.vendor.qualifier_columns if name in file.columns
        ]
    if pattern := view.keys.get("sample_columns"):
        view.candidate_ids = set(
            filter(None, (extract_sample_id(name, pattern) for name in file.columns))
        )
    with suppress(MocatError):
        if "presence" in view.keys:
            view.hints = [UNSEQUENCED_HINT]
            if read_header_samples(path, encoding):
                view.keys["sequenced"] = path
                view.hints = []
        elif path.name.lower().endswith(vcf.SUFFIXES) and vcf.has_dosages(path):
            view.keys["dosages"] = True
            view.notes["dosages"] = "false reads the calls"
    yield view


def draft_counts_transform(view: ViewDraft, loaded_view: View) -> None:
    """Set `transform: counts` if the file's name says so, and the values can be read counts."""
    name = view.keys["file"].name
    if "transform" in view.keys or not COUNTS_NAME.search(name) or NORMALIZED_NAME.search(name):
        return
    if has_plausible_counts(loaded_view.rows.values):
        view.keys["transform"] = "counts"
        view.notes["transform"] = "by the file's name"


def build_view_spec(keys: ManifestKeys, encoding: str | None) -> ViewSpec:
    """Return the `ViewSpec` that the manifest parser would build from `keys`."""

    def to_strings(setting: object) -> tuple[str, ...]:
        return tuple(map(str, setting)) if isinstance(setting, tuple) else (str(setting),)

    arguments = {key: setting for key, setting in keys.items() if setting is not None}
    for key in arguments.keys() & {"keep_rows", "drop_rows"}:
        arguments[key] = {
            column: to_strings(patterns) for column, patterns in arguments[key].items()
        }
    for key in arguments.keys() & {"value_column", "not_detected"}:
        arguments[key] = str(arguments[key])
    if "feature_column" in arguments:
        arguments["feature_column"] = to_strings(arguments["feature_column"])
    if "feature_map" in arguments:
        arguments["feature_map"] = FeatureMap(**arguments["feature_map"], encoding=encoding)
    arguments.pop("transform", None)  # It does not affect reading.
    return ViewSpec(**arguments, encoding=encoding)


def draft_skip_rows(file: Path, layout: Layout, id_column: str = "") -> ManifestKeys:
    """Return the `skip_rows` key for TCGA's extra header rows, or {} if `file` has none."""
    grid = open_grid(file, layout)
    id_index = grid.columns.index(id_column) if id_column in grid.columns else 0
    cells = grid.get_preview(id_index)[:2]
    line_numbers = [
        line_number
        for line_number, cell in enumerate(cells, start=2)
        if EXTRA_HEADER_ID.fullmatch(cell)
    ]
    return {"skip_rows": tuple(line_numbers)} if line_numbers else {}


class ViewDrafter:
    """Completes the keys of views by trial reads. `ids` is None if there are no labels."""

    def __init__(
        self, ids: SampleIdMapper | None, outcomes: Sequence[str], encoding: str | None
    ) -> None:
        self._ids = ids
        self._outcome_names = NameIndex(outcomes)
        self._encoding = encoding

    def complete_and_read(self, view: ViewDraft, is_plain_table: bool) -> View | None:
        """Complete `view.keys`, and return the view that they read.

        Return None for a wide table without labels, whose orientation only a model can determine.
        """
        loaded_view = self._draft_layout(view, is_plain_table)
        inferred_rules = infer_row_rules(self._build_spec(view))
        for key, rules in zip(("keep_rows", "drop_rows"), inferred_rules, strict=True):
            if rules:
                view.keys[key] = (view.keys.get(key) or {}) | rules
        return loaded_view

    def _draft_layout(self, view: ViewDraft, is_plain_table: bool) -> View | None:
        file = view.keys["file"]
        if mask := find_mask_file(file):
            view.keys["mask"] = mask
        if not is_plain_table or view.keys.keys() - {"file"}:
            return self._drop_outcome_features(view, self._read_with_fixes(view))
        view.keys |= draft_skip_rows(file, self._build_spec(view))
        if loaded_view := self._try_long_layout(view):
            return loaded_view
        if self._ids is None:
            return None
        view.keys |= self._draft_wide_keys(self._build_spec(view), self._ids)
        return self._drop_outcome_features(view, self._read_with_fixes(view))

    def _try_long_layout(self, view: ViewDraft) -> View | None:
        """Read `view` as a long table and set its keys, or return None if it is not one.

        An invalid long table also gets its keys, and raises the long reader's error.
        """
        failures = []
        for keys in self._iter_long_keys(open_grid(view.keys["file"], self._build_spec(view))):
            long_view = replace(view, keys=view.keys | keys)
            try:
                loaded_view = self._read_with_fixes(long_view)
            except MocatError as error:
                failures.append((long_view, error))
                continue
            if _has_several_features(loaded_view):
                view.keys = long_view.keys
                return loaded_view
        if failures:
            first_view, first_error = failures[0]
            if self._is_long(first_view):
                view.keys = first_view.keys
                raise first_error
        return None

    def _is_long(self, view: ViewDraft) -> bool:
        """Return whether `view` is long, by its column names, or by its values once merged."""
        feature_column = str(view.keys["feature_column"])
        value_column = view.keys["value_column"]
        if FEATURE_NAME.match(feature_column) and VALUE_NAME.fullmatch(value_column):
            return True
        with suppress(MocatError):
            merging_spec = self._build_spec(view, repeated_features="mean")
            return _has_several_features(read_view(merging_spec, self._ids))
        return False

    def _build_spec(self, view: ViewDraft, **overrides: object) -> ViewSpec:
        return build_view_spec(view.keys | overrides, self._encoding)

    def _read_with_fixes(self, view: ViewDraft) -> View:
        """Read `view`, retrying with a default key after each error that has a standard fix."""
        try:
            return read_view(self._build_spec(view), self._ids)
        except DetectionLimitError:
            view.keys["not_detected"] = "missing"
            min_value = np.nanmin(self._read_with_fixes(view).rows.values)
            view.keys["not_detected"] = math.floor(min_value)
            view.notes["not_detected"] = "for <LOD and the like: below every value; or missing"
        except RepeatedFeatureError:
            if view.keys.get("orientation") != "samples_in_columns" and "layer" not in view.keys:
                raise
            view.keys["repeated_features"] = "mean"
            view.notes["repeated_features"] = "some features share a name"
        except RepeatedPairError:
            if not view.qualifier_columns:
                raise
            columns = view.keys["feature_column"]
            name_column = columns if isinstance(columns, str) else columns[0]
            view.keys["feature_column"] = (name_column, view.qualifier_columns.pop(0))
        return self._read_with_fixes(view)

    def _drop_outcome_features(self, view: ViewDraft, loaded_view: View) -> View:
        """Read `view` again without the features named as outcomes, or add a hint about them."""
        leaks = tuple(name for name in loaded_view.features if name in self._outcome_names)
        if not leaks:
            return loaded_view
        column = view.keys.get("feature_column") or view.keys.get("id_column")
        if not isinstance(column, str) or "presence" in view.keys or "layer" in view.keys:
            view.hints.append(f"Its feature {leaks[0]} has the name of an outcome.")
            return loaded_view
        drop_rules = view.keys.get("drop_rows") or {}
        view.keys["drop_rows"] = drop_rules | {column: (*drop_rules.get(column, ()), *leaks)}
        return self._read_with_fixes(view)

    def _iter_long_keys(self, grid: Grid) -> Iterator[ManifestKeys]:
        """Yield the keys that could read `grid` as a long table, the most likely first."""
        if not 3 <= len(grid.columns) <= 30:
            return
        cells = {name: grid.get_preview(index) for index, name in enumerate(grid.columns) if name}
        if self._ids is None:
            id_columns = [name for name in cells if ID_NAME.fullmatch(name)]
        else:
            id_columns = [
                name
                for name in cells
                if 2 * sum(cell in self._ids for cell in cells[name]) > len(cells[name])
            ]
        id_columns.sort(key=lambda name: (not ID_NAME.fullmatch(name), -len(set(cells[name]))))
        other_columns = [name for name in cells if name not in id_columns[:1]]
        numeric_columns = [name for name in other_columns if not orientation.is_text(cells[name])]
        value_columns = list(filter(VALUE_NAME.fullmatch, other_columns)) or numeric_columns
        if not id_columns or len(value_columns) != 1:
            return
        feature_columns = [
            name
            for name in other_columns
            if name not in value_columns
            and (name not in numeric_columns or FEATURE_NAME.match(name))
        ]
        feature_columns.sort(key=lambda name: not FEATURE_NAME.match(name))
        choices = [*feature_columns, *combinations(feature_columns, 2)]
        for feature_column in islice(choices, 8):
            yield {
                "sample_column": id_columns[0],
                "feature_column": feature_column,
                "value_column": value_columns[0],
            }

    def _draft_wide_keys(self, spec: ViewSpec, ids: SampleIdMapper) -> ManifestKeys:
        """Return the orientation, id, categorical and annotation keys of a wide table."""
        table = Table(spec.file, spec, orientation.ExpectedNames(ids))
        columns = table.get_data_columns()
        if table.is_transposed:
            grid = open_grid(spec.file, spec)
            descriptor_indices = orientation.find_annotation_columns(grid, spec, ids)
            descriptors = [grid.columns[index] for index in descriptor_indices]
            has_unique_features = len(set(columns.values())) == len(columns)
            id_columns = list(
                filter(None, table.id_columns if has_unique_features else descriptors)
            )
            annotations = [name for name in descriptors if name and name not in id_columns]
            return {
                "orientation": "samples_in_columns",
                "id_column": tuple(id_columns)
                if len(id_columns) > 1
                else next(iter(id_columns), None),
                "annotation_columns": tuple(annotations) or None,
            }
        if not any(sample in ids for sample in table.get_preview_ids()) and not any(
            sample in ids
            for sample in Table(spec.file, spec, orientation.ExpectedNames(ids)).read_sample_ids()
        ):
            raise MocatError(
                f"neither its rows ({format_list(table.get_preview_ids(), 2)}) nor its columns"
                f" ({format_list(table.columns[-2:])}) are named by the labels' ids."
            )
        names = list(filter(None, columns.values()))
        # Outcomes, pairs of a status and its time, and QC flags are not features.
        non_features = [
            name for name in names if LABEL_LEAK_NAME.fullmatch(name) or name in self._outcome_names
        ]
        if len(columns) < 1000:
            for index, name in columns.items():
                if not outcome_detection.is_status(table.grid.get_preview(index)):
                    continue
                if time_column := outcome_detection.find_time_for_status(name, names):
                    non_features += [name, time_column]
        non_features += [name for index, name in columns.items() if is_qc_column(table.grid, index)]
        text_columns = [
            name
            for index, name in columns.items()
            if name and orientation.is_text(table.grid.get_preview(index))
        ]
        cells_by_column = table.read_text_columns(
            [name for name in text_columns if name not in non_features]
        )
        categorical = []
        free_text_columns = []
        for name, cells in cells_by_column.items():
            levels = set(cells.values())
            if len(levels) <= MAX_CLASSES and "://" not in "".join(levels):
                categorical.append(name)
            else:
                free_text_columns.append(name)
        return {
            "categorical": tuple(categorical) or None,
            "annotation_columns": tuple(dict.fromkeys([*non_features, *free_text_columns])) or None,
        }


def _has_several_features(view: View) -> bool:
    """Return whether most samples have several values. A wide table read as long has one each."""
    return bool(np.median((~np.isnan(view.rows.values)).sum(1)) > 1)
