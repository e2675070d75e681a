"""Drafting a manifest for a directory of files."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.drafting import id_matching, outcome_candidates, outcomes
from mocat_mlops.data.drafting.cbioportal import draft_study_views
from mocat_mlops.data.drafting.covariates import draft_covariate_keys
from mocat_mlops.data.drafting.file_survey import InspectedFile, ViewDraft, inspect_files
from mocat_mlops.data.drafting.label_sheet import LabelSheet, OutcomeColumns, find_label_sheet
from mocat_mlops.data.drafting.per_sample import draft_per_sample_views, infer_id_pattern
from mocat_mlops.data.drafting.sample_columns import draft_sample_columns
from mocat_mlops.data.drafting.stacked_headers import draft_stacked_keys
from mocat_mlops.data.drafting.views import ViewDrafter, draft_counts_transform, iter_view_drafts
from mocat_mlops.data.drafting.yaml_writer import (
    ManifestKeys,
    format_comment,
    format_comments,
    format_keys,
    indent_lines,
)
from mocat_mlops.data.files.glob_patterns import SAMPLE_PLACEHOLDER
from mocat_mlops.data.labels.sample_ids import SampleIdMapper
from mocat_mlops.data.manifest.models import Manifest, SampleMap
from mocat_mlops.data.readers import images
from mocat_mlops.data.readers.directory import is_table
from mocat_mlops.data.readers.long import RepeatedPairError
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.errors import MocatError, format_count, format_list

HEADER_COMMENT = "# Drafted by `mocat data init`. docs/reference/manifest.md has every key."
LONG_TABLE_KEYS = {"value_column", "presence"}
MIN_LABELLED_SAMPLES = (
    10  # A view with fewer is excluded, if they are also under 1/20 of the labels.
)


class ManifestDraft(NamedTuple):
    """The YAML text of a drafted manifest, and whether it has a `labels` section."""

    text: str
    has_labels: bool


class NoOutcomeError(MocatError):
    """The user named no outcome. `args[1]` lists the candidate columns."""

    def __str__(self) -> str:
        return str(self.args[0])


def draft_manifest(
    source: Path, outcome_columns: OutcomeColumns | None, base_directory: Path, encoding: str | None
) -> ManifestDraft:
    """Draft a manifest for `source`, a file or directory, with paths relative to `base_directory`.

    The outcome is never guessed. If `outcome_columns` is None, the manifest has no labels.
    """
    directory = source if source.is_dir() else source.parent
    with _disable_warnings():
        files = inspect_files(source, encoding)
        top_files = [file for file in files if file.path.parent == directory] or files
        sheet = None
        if outcome_columns is not None:
            sheet = _draft_labels(directory, top_files, outcome_columns, encoding)
        views, map_files = _find_views(directory, files, top_files, sheet, encoding)
        id_keys: ManifestKeys = {}
        ids = None
        if sheet:
            other_sheets = [
                file for file in top_files if not file.is_view and file is not sheet.file
            ]
            id_keys = id_matching.draft_id_matching_keys(
                sheet.samples, views, [*map_files, *other_sheets], Layout(encoding=encoding)
            )
            ids = _build_id_matcher(id_keys, sheet.samples, encoding)
        writer = _ViewWriter(ids, sheet, map_files, base_directory, encoding)
        view_sections = [writer.draft_section(view) for view in views]
        covariates = draft_covariate_keys(sheet) if sheet else {}
    if all(section[0].startswith("#") for section in view_sections):
        reasons = "".join(f"\n {view.name}: {view.exclusion_reason}" for view in views)
        labels_clause = f" beside {sheet.file.path}" if sheet else ""
        raise MocatError(f"No file in {source} can be a view{labels_clause}.{reasons}")
    lines = [HEADER_COMMENT, *format_keys({"encoding": encoding}, base_directory)]
    if sheet:
        label_lines = [
            *format_keys(sheet.keys, base_directory, sheet.notes),
            *format_comments(sheet.hints),
        ]
        lines += ["labels:", *indent_lines(label_lines)]
    lines += format_keys(
        id_keys, base_directory, {"id_length": "ids agree in this many characters"}
    )
    lines += ["views:", *indent_lines([line for section in view_sections for line in section])]
    if covariates:
        clinical_lines = format_keys({"clinical": covariates}, base_directory)
        lines += indent_lines(format_comments(["Covariates can be a view too:", *clinical_lines]))
    return ManifestDraft("\n".join([*lines, ""]), bool(sheet))


@contextmanager
def _disable_warnings() -> Iterator[None]:
    """Disable logging up to WARNING, as files are read with trial keys that may be discarded."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _draft_labels(
    directory: Path,
    files: Sequence[InspectedFile],
    outcome_columns: OutcomeColumns,
    encoding: str | None,
) -> LabelSheet | None:
    """Return the labels table with its outcome keys, or None if no column could be an outcome.

    If `outcome_columns` is empty, a column named "label" is used. Without one, the candidates
    are reported in a `NoOutcomeError`.
    """
    if not outcome_columns.columns:
        if any("label" in NameIndex(file.candidate_ids) for file in files):
            outcome_columns = OutcomeColumns("label")
        elif lines := outcome_candidates.format_outcome_candidates(directory, files, encoding):
            raise NoOutcomeError(
                "Nothing was written. Name the outcome with one of the options above; or, for a"
                " manifest to score with, add --no-outcome.",
                "\n".join(["These columns could be the outcome.", *lines]),
            )
        else:
            return None
    sheet = find_label_sheet(files, outcome_columns, encoding)
    outcomes.add_outcome_keys(sheet, outcome_columns)
    return sheet


def _find_views(
    directory: Path,
    files: list[InspectedFile],
    top_files: list[InspectedFile],
    sheet: LabelSheet | None,
    encoding: str | None,
) -> tuple[list[ViewDraft], list[InspectedFile]]:
    """Return the candidate views among `files`, and the tables that map ids or features."""
    samples = sheet.samples if sheet else []
    views, used_paths = draft_study_views(directory, files)
    if sheet and sheet.file.label_keys is None and not sheet.file.vendor:
        used_paths.add(sheet.file.path)
    plain_tables = (
        file
        for file in top_files
        if file.path not in used_paths and file.columns and not file.vendor
    )
    map_files = [
        file
        for file in plain_tables
        if id_matching.SAMPLE_MAP_NAME.search(file.name)
        or (
            id_matching.FEATURE_MAP_NAME.search(file.name)
            and file.candidate_ids.isdisjoint(samples)
        )
    ]
    used_paths |= {file.path for file in map_files}
    unused_files = (file for file in files if file.path not in used_paths)
    file_set_views, file_set_paths = draft_per_sample_views(directory, unused_files, samples)
    views += file_set_views
    used_paths |= file_set_paths
    remaining_files = [file for file in files if file.is_view and file.path not in used_paths]
    view_files = [file for file in remaining_files if file.path.parent == directory]
    if not (view_files or views):
        # A subdirectory may hold anything, such as an earlier export, so require a known format.
        view_files = [
            file
            for file in remaining_files
            if file.vendor or file.view_keys or is_anndata_source(file.path)
        ]
    for file in view_files:
        for view in iter_view_drafts(file, encoding):
            if images.is_image_source(file.path):
                view.keys["file"] = _infer_image_pattern(file.path, samples)
            elif file.stacked_header and not file.error_message:
                view.keys |= draft_stacked_keys(file.path, file.stacked_header, samples, encoding)
            elif file.columns and not (
                is_anndata_source(file.path) or view.keys.keys() & LONG_TABLE_KEYS
            ):
                draft_sample_columns(view, file, samples, encoding)
            views.append(view)
    if images.list_image_files(directory) and (
        not top_files or top_files[0].path.parent == directory
    ):
        views.append(ViewDraft("images", {"file": _infer_image_pattern(directory, samples)}))
    limits.check_count(directory, len(views), limits.MAX_VIEWS, "tables")
    return views, map_files


def _infer_image_pattern(directory: Path, samples: Sequence[str]) -> Path:
    """Return the most common file name pattern, or `directory` if the names are just the ids."""
    pattern = infer_id_pattern(directory, images.list_image_files(directory), samples)
    if pattern and pattern.name.removeprefix(SAMPLE_PLACEHOLDER) not in images.SUFFIXES:
        return pattern
    return directory


def _build_id_matcher(
    id_keys: ManifestKeys, samples: Sequence[str], encoding: str | None
) -> SampleIdMapper:
    """Return the matcher of ids to `samples` that a manifest with `id_keys` would give."""
    manifest = Manifest(name="", views={}, id_length=id_keys.get("id_length"))
    if drafted_map := id_keys.get("sample_map"):
        map_keys = {key: setting for key, setting in drafted_map.items() if setting is not None}
        for key in map_keys.keys() & {"drop_rows", "prefer"}:
            map_keys[key] = {column: (pattern,) for column, pattern in map_keys[key].items()}
        spec = SampleMap(**map_keys, encoding=encoding)
        manifest = replace(manifest, sample_map=spec)
    ids = SampleIdMapper(manifest)
    ids.set_expected_ids(samples)
    return ids


class _ViewWriter:
    """Completes the keys of each view by reading it, and formats its section of the manifest."""

    def __init__(
        self,
        ids: SampleIdMapper | None,
        sheet: LabelSheet | None,
        map_files: list[InspectedFile],
        base_directory: Path,
        encoding: str | None,
    ) -> None:
        self._ids = ids
        self._map_files = map_files
        self._base_directory = base_directory
        self._encoding = encoding
        self._drafter = ViewDrafter(ids, sheet.outcome_columns if sheet else (), encoding)
        self._label_count = len(sheet.samples) if sheet else 0
        self._used_names: list[str] = []
        self._name_by_digest: dict[bytes, str] = {}

    def draft_section(self, view: ViewDraft) -> list[str]:
        """Return the YAML lines of `view`, which are all comments if the view is excluded."""
        if view.name in self._used_names:
            view.name += f"_{self._used_names.count(view.name) + 1}"
            self._used_names.append(view.name.rpartition("_")[0])
        self._used_names.append(view.name)
        size_summary = ""
        try:
            if not view.exclusion_reason:
                size_summary = self._draft_remaining_keys(view)
        except RepeatedPairError as error:  # The user must decide how to merge the rows.
            view.hints += [str(error), "repeated_features: mean"]
        except MocatError as error:
            view.exclusion_reason = str(error)
        # The placeholder value makes the writer emit the name, quoted if necessary.
        (title,) = format_keys({view.name: 0}, self._base_directory)
        title = title.removesuffix(" 0")
        if size_summary:
            title += f"  # {size_summary}"
        key_lines = format_keys(view.keys | view.unverified_keys, self._base_directory, view.notes)
        if view.exclusion_reason:
            reason_line = format_comment(f"Left out: {view.exclusion_reason}")
            return [reason_line, *format_comments([title, *indent_lines(key_lines)])]
        return [title, *indent_lines([*key_lines, *format_comments(view.hints)])]

    def _draft_remaining_keys(self, view: ViewDraft) -> str:
        """Complete the keys of `view` by reading it. Return its size as text, or "" if unread."""
        file = view.keys["file"]
        ids = self._ids
        is_plain_table = is_table(file) and not is_anndata_source(file)
        loaded_view = self._drafter.complete_and_read(view, is_plain_table)
        if loaded_view is None:
            return ""
        samples = loaded_view.rows.samples
        if ids is not None and not any(sample in ids for sample in samples):
            examples = format_list(samples, 2)
            raise MocatError(f"none of its samples ({examples}) is among the labels'.")
        labelled_count = sum(sample in ids for sample in samples) if ids is not None else 0
        if labelled_count < min(MIN_LABELLED_SAMPLES, self._label_count // 20):
            raise MocatError(
                f"only {labelled_count} of the labels' {self._label_count:,} samples have it."
            )
        first_name = self._name_by_digest.setdefault(_compute_digest(loaded_view), view.name)
        if first_name != view.name:
            raise MocatError(f"it has the same values as {first_name}.")
        if ids is not None and (inferred_type := id_matching.infer_sample_type(samples, ids)):
            selected_type, note, is_safe = inferred_type
            if is_safe:
                view.keys["sample_type"] = selected_type
                view.notes["sample_type"] = note
            else:
                view.hints.append(f"sample_type: {selected_type}  # {note}")
        layout = Layout(encoding=self._encoding)
        for map_file in self._map_files:
            map_keys = id_matching.draft_feature_map_keys(loaded_view.features, map_file, layout)
            if not map_keys:
                continue
            if "merge" in map_keys:
                view.keys["feature_map"] = map_keys
                loaded_view = self._drafter.complete_and_read(view, is_plain_table) or loaded_view
            else:
                view.hints += format_keys({"feature_map": map_keys}, self._base_directory)
            break
        draft_counts_transform(view, loaded_view)
        feature_count = len(loaded_view.features)
        return f"{format_count(len(samples), 'sample')}, {format_count(feature_count, 'feature')}"


def _compute_digest(view: View) -> bytes:
    """Return a hash that ignores sample order, so per-sample files match their merged table."""
    digest = hashlib.sha256("\0".join([*view.features, *sorted(view.rows.samples)]).encode())
    for row_index in np.argsort(view.rows.samples):
        digest.update(np.ascontiguousarray(view.rows.values[row_index]).data)
    return digest.digest()
