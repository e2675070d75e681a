"""Parsing of cohort.yaml into a `Manifest`, with errors that give the key and its line."""

import re
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

from mocat_mlops import limits
from mocat_mlops.data.files.glob_patterns import SAMPLE_PLACEHOLDER
from mocat_mlops.data.files.streams import STANDARD_INPUT, validate_encoding
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.manifest.models import (
    MANIFEST_FORMAT_VERSION,
    EventSpec,
    FeatureMap,
    GeneSets,
    LabelSpec,
    Manifest,
    SampleMap,
    TimeColumns,
    ViewSpec,
)
from mocat_mlops.errors import MocatError, PathNotFoundError, format_suggestion
from mocat_mlops.files import expand_path
from mocat_mlops.settings.base import to_ascii_digits
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.settings.yaml_loader import (
    EXPECTED_SCALAR_MESSAGE,
    KeyPath,
    YamlDocument,
    compose_yaml,
)

POOL_KEYS = ("cohorts", "name", "accept", "format")


def read_manifest(path: Path) -> Manifest:
    """Parse and validate the manifest at `path`. Raise `MocatError` if it is invalid."""
    try:
        limits.check_count(
            path, path.stat().st_size, limits.MAX_MANIFEST_BYTES, "bytes in this manifest"
        )
        root = compose_yaml(path.read_bytes(), path)
    except OSError as error:
        raise PathNotFoundError(f"Cannot read {path}: {error.strerror}.") from error
    if root is None:
        raise MocatError(f"{path} is empty. Remove it, and `mocat data init` will draft one.")
    document = YamlDocument(path, root)
    try:
        manifest = pydantic.TypeAdapter(_MANIFEST).validate_python(document.values, context=path)
    except pydantic.ValidationError as error:
        location, message = _describe_error(max(error.errors(), key=_get_error_priority))
        raise document.build_error(location, message) from error
    default_name = path.resolve().parent.name if path.stem == "cohort" else path.stem
    manifest = replace(manifest, name=manifest.name or default_name, path=path)
    if "cohorts" in document.values:
        _validate_pool(manifest, document)
        return manifest
    if not 0 < len(manifest.views) <= limits.MAX_VIEWS:
        raise document.build_error(
            ("views",), f"list 1 to {limits.MAX_VIEWS} views, each with its file."
        )
    if invalid_names := [view for view in manifest.views if ":" in view or not view]:
        message = f"'{invalid_names[0]}' cannot name a view: a name has no colon."
        raise document.build_error(("views",), message)
    labels = manifest.labels
    if labels and bool(labels.time) != bool(labels.event):
        raise document.build_error(("labels",), "survival needs both `time` and `event`.")
    for key in ("time_unit", "entry"):
        if labels and getattr(labels, key) and not labels.time:
            raise document.build_error(("labels", key), "it needs `time` too.")
    views = {name: _validate_view(spec, name, document) for name, spec in manifest.views.items()}
    return replace(
        manifest,
        views={view: _apply_manifest_defaults(spec, manifest) for view, spec in views.items()},
        labels=_apply_manifest_defaults(manifest.labels, manifest),
        sample_map=_apply_manifest_defaults(manifest.sample_map, manifest),
    )


def _validate_pool(manifest: Manifest, document: YamlDocument) -> None:
    """Raise unless `cohorts` has several entries, and no other key describes a cohort's files."""
    if file_keys := [key for key in document.values if key not in POOL_KEYS]:
        message = "a manifest with `cohorts` cannot have it. Put it in each cohort's own manifest."
        raise document.build_error((file_keys[0],), message)
    if len(manifest.cohorts) < 2:
        raise document.build_error(("cohorts",), "list two or more directories or manifests.")


def _validate_view(spec: ViewSpec, name: str, document: YamlDocument) -> ViewSpec:
    """Return `spec`, with the location of its `feature_map` filled in.

    Raise if two keys conflict, or if a key lacks another that it requires.
    """
    long_only_message = "it is for long tables. Add `value_column`, or `presence: true` for a MAF."
    wide_only_message = "it is for wide tables, not long ones."
    id_column_message = f"{wide_only_message} Use `sample_column` and `feature_column`."
    for key, is_invalid, message in (
        ("presence", spec.value_column, "give this or `value_column`, not both."),
        ("sample_column", not spec.is_long, long_only_message),
        ("sample_column", not spec.feature_column, "it needs `feature_column` too."),
        ("absent", spec.absent_is_zero and not spec.is_long, long_only_message),
        ("sequenced", not spec.absent_is_zero, "it needs `presence: true` or `absent: zero`."),
        ("gene_panels", not spec.presence, "it needs `presence: true`."),
        ("sample_columns", spec.is_long, wide_only_message),
        ("id_column", spec.is_long, id_column_message),
    ):
        if is_invalid and getattr(spec, key):
            raise document.build_error(("views", name, key), message)
    if not spec.feature_map:
        return spec
    location = str(document.build_error(("views", name, "feature_map"), "")).removesuffix(": ")
    return replace(spec, feature_map=replace(spec.feature_map, where=location))


def _get_error_priority(error: Any) -> tuple[bool, bool, int]:
    """Return a sort key that is highest for the pydantic error to report.

    A newer `format` explains an unknown key, which explains a missing key. Among the remaining
    errors, the most deeply nested is reported.
    """
    return error["loc"] == ("format",), error["type"] == "extra_forbidden", len(error["loc"])


def _describe_error(error: Any) -> tuple[KeyPath, str]:
    """Return the location of a pydantic error, and a message for the user."""
    location = error["loc"]
    value = error["input"]
    context = error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            hint = format_suggestion(location[-1], _get_section_keys(location[:-1]))
            message = f"unknown key. {hint}"
        case "value_error":
            message = str(context["error"])
        case "missing":
            message = f"the key `{location[-1]}` is required."
        case "dict_type" | "model_type":
            example_key = next(iter(_get_section_keys(location)), "key")
            message = f"expected lines of `key: value`, such as `{example_key}: ...`."
        case _ if not isinstance(value, str):
            message = EXPECTED_SCALAR_MESSAGE
        case _ if not value:
            message = "it has no value. Give it one, or remove the key."
        case "bool_parsing":
            message = f"expected true or false, not '{value}'."
        case "literal_error":
            allowed_values = context["expected"].split("'")[1::2]
            message = f"'{value}' is not allowed. {format_suggestion(value, allowed_values)}"
        case "less_than_equal" if location == ("format",):
            message = f"this release reads up to {MANIFEST_FORMAT_VERSION}. Upgrade mocat_mlops."
        case _:
            upper_bound = f" up to {context['le']:,}" if "le" in context else ""
            message = f"expected a whole number{upper_bound}, not '{value}'."
    return location, message


def _get_section_keys(location: KeyPath) -> dict[str, Any]:
    """Return the keys that are allowed in the section at `location`."""
    if location[:1] == ("views",):
        location = location[:1] + location[2:]  # without the view's name
    return _KEYS_BY_SECTION.get(location, {})


def _apply_manifest_defaults(spec: Any, manifest: Manifest) -> Any:
    """Return `spec` with the manifest's top-level `encoding`, `missing` and `sample_type`."""
    if spec is None:
        return None
    spec = replace(spec, encoding=spec.encoding or manifest.encoding)
    if isinstance(spec, ViewSpec):
        subsections = {
            key: _apply_manifest_defaults(getattr(spec, key), manifest)
            for key in ("gene_sets", "feature_map")
        }
        spec = replace(spec, **subsections)
    if isinstance(spec, ViewSpec | LabelSpec):
        missing = (*spec.missing, *manifest.missing)
        spec = replace(spec, missing=missing, sample_type=spec.sample_type or manifest.sample_type)
    return spec


def _parse_path(text: str, info: pydantic.ValidationInfo) -> Path:
    """Return `text` as a path relative to the manifest. Existence is checked when it is read."""
    if "\0" in text:
        raise ValueError("this is not the name of a file.")
    manifest_path: Any = info.context
    path: Path = manifest_path.parent / expand_path(text)
    return path.resolve() if path == STANDARD_INPUT else path


def _restore_brackets(value: Any) -> Any:
    """Return a one-element list as text, since YAML parses TCGA's [Not Available] as a list."""
    match value:
        case [str(text)]:
            return f"[{text}]"
    return value


def _parse_sample_type(text: str) -> str:
    sample_type = text.lower().replace("tumor", "tumour")
    if sample_type not in (*tcga_barcodes.SAMPLE_TYPES, "any") and not re.fullmatch(
        r"[012]\d", sample_type
    ):
        expected = ", ".join(tcga_barcodes.SAMPLE_TYPES)
        raise ValueError(f"expected {expected}, any, or a code such as 01, not '{sample_type}'.")
    return sample_type


def _validate_sample_pattern(text: str) -> str:
    if SAMPLE_PLACEHOLDER not in text:
        raise ValueError(
            f'expected a pattern with {SAMPLE_PLACEHOLDER}, such as "LFQ intensity'
            f' {SAMPLE_PLACEHOLDER}".'
        )
    return text


def _validate_not_detected(text: str) -> str:
    if text not in ("missing", "refuse") and not re.fullmatch(
        r"-?\d{1,9}(\.\d+)?(e-\d+)?", text, re.ASCII
    ):
        raise ValueError(f"expected a number, `missing` or `refuse`, not '{text}'.")
    return text


def _build_list_type(element_type: Any) -> Any:
    """Return the pydantic type of a list, which also accepts a single value."""
    wrap_in_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
    return Annotated[tuple[element_type, ...], wrap_in_list]


def _build_integer_type(maximum: int) -> Any:
    return Annotated[int, Field(ge=0, le=maximum), BeforeValidator(to_ascii_digits)]


def _build_section_type(
    location: KeyPath, cls: type, factory: Any = None, **field_overrides: Any
) -> Any:
    """Return the pydantic type that parses the section at `location` into the dataclass `cls`.

    The section's keys are the fields of `cls`, extended or replaced by `field_overrides`, and are
    registered in `_KEYS_BY_SECTION`. `factory` builds the result, and defaults to `cls`.
    """
    definitions: dict[str, Any] = {}
    for field in fields(cls):
        if field.name not in ("path", "preprocessing", "where"):
            # Both are MISSING if the field has no default.
            is_required = field.default is field.default_factory
            field_type = _TYPE_BY_KEY.get(field.name, field.type)
            definitions[field.name] = (field_type, ... if is_required else None)
    definitions |= field_overrides
    _KEYS_BY_SECTION[location] = definitions

    def build_section(parsed: pydantic.BaseModel) -> Any:
        arguments = {key: value for key, value in parsed if value is not None}
        return (factory or cls)(**arguments)

    config = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model(cls.__name__, __config__=config, **definitions)
    return Annotated[model, AfterValidator(build_section)]


def _build_view_spec(**keys: Any) -> ViewSpec:
    settings = {
        name: keys.pop(name) for name in PreprocessingSettings.get_setting_specs() if name in keys
    }
    return ViewSpec(**keys, preprocessing=PreprocessingSettings(**settings))


def _build_time_columns(**keys: str) -> TimeColumns:
    time = TimeColumns(**keys)
    time.check_keys()
    return time


def _parse_text_or_mapping(value: Any, parse_mapping: pydantic.ValidatorFunctionWrapHandler) -> Any:
    """Return text unchanged, and parse anything else with `parse_mapping`.

    A union type would report one error for each of its members.
    """
    return value if isinstance(value, str) and value else parse_mapping(value)


# Field definitions by section location. The locations under `views` omit the view's name.
_KEYS_BY_SECTION: dict[KeyPath, dict[str, Any]] = {}
_Text = Annotated[str, Field(min_length=1)]
_Texts: Any = _build_list_type(_Text)
_Cells: Any = _build_list_type(Annotated[str, BeforeValidator(_restore_brackets)])
_LineNumber: Any = _build_integer_type(limits.MAX_SKIPPED_LINES)
_FILE_SHORTHAND = BeforeValidator(
    lambda value: {"file": value} if isinstance(value, str) else value
)
_ONE_CLASS_PER_LABEL = AfterValidator(lambda labels: {label: (label,) for label in labels})
# These apply in every section. Any other key has the type of its dataclass field.
_TYPE_BY_KEY: dict[str, Any] = {
    **dict.fromkeys(
        ["file", "mask", "map", "sequenced", "gene_panels"],
        Annotated[_Text, AfterValidator(_parse_path)],
    ),
    **dict.fromkeys(
        ["column", "positive", "group", "split", "sheet", "order_by", "header_row"], _Text
    ),
    **dict.fromkeys(["from_column", "to_column", "site", "start", "end", "censored"], _Text),
    **dict.fromkeys(["sample_column", "value_column", "modality", "layer"], _Text),
    **dict.fromkeys(["numeric", "value", "feature_column", "accept", "drop_features"], _Texts),
    **dict.fromkeys(["keep_rows", "drop_rows", "prefer"], dict[str, _Cells]),
    "sample_columns": Annotated[str, AfterValidator(_validate_sample_pattern)],
    "not_detected": Annotated[str, AfterValidator(_validate_not_detected)],
    **dict.fromkeys(["id_column", "annotation_columns", "columns", "categorical", "sets"], _Texts),
    "skip_rows": _LineNumber | tuple[_LineNumber, ...],
    "id_length": _build_integer_type(1000),
    "format": _build_integer_type(MANIFEST_FORMAT_VERSION),
    "classes": dict[str, _Texts] | Annotated[_Texts, _ONE_CLASS_PER_LABEL],
    "missing": _Cells,
    "cohorts": _build_list_type(Annotated[_Text, AfterValidator(_parse_path)]),
    "unit": Annotated[dict[str, _Text], WrapValidator(_parse_text_or_mapping)],
    "encoding": Annotated[str, AfterValidator(validate_encoding)],
    "sample_type": _build_list_type(Annotated[str, AfterValidator(_parse_sample_type)]),
}
_COLUMN_SHORTHAND = BeforeValidator(
    lambda value: {"column": value} if isinstance(value, str) else value
)
_EVENT: Any = _build_section_type(("labels", "event"), EventSpec)
_TYPE_BY_KEY["event"] = Annotated[_EVENT, _COLUMN_SHORTHAND]
_TIME: Any = _build_section_type(
    ("labels", "time"), TimeColumns, _build_time_columns, event=(_Text, None)
)
_TYPE_BY_KEY["time"] = Annotated[_TIME, WrapValidator(_parse_text_or_mapping)]
_TYPE_BY_KEY["gene_sets"] = _build_section_type(("views", "gene_sets"), GeneSets)
_TYPE_BY_KEY["feature_map"] = _build_section_type(("views", "feature_map"), FeatureMap)
_PREPROCESSING = {
    name: (Annotated[str, AfterValidator(partial(setting.parse_value, name))], None)
    for name, setting in PreprocessingSettings.get_setting_specs().items()
}
_VIEW: Any = _build_section_type(("views",), ViewSpec, _build_view_spec, **_PREPROCESSING)
_LABELS: Any = _build_section_type(("labels",), LabelSpec)
_MANIFEST = _build_section_type(
    (),
    Manifest,
    name=(_Text, ""),
    views=(dict[str, Annotated[_VIEW, _FILE_SHORTHAND]], {}),
    labels=(Annotated[_LABELS, _FILE_SHORTHAND], None),
    sample_map=(_build_section_type(("sample_map",), SampleMap), None),
)
