"""Search spaces, built from the defaults, the preset, the settings file and `--set`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from mocat_mlops.errors import MocatError, PathNotFoundError, format_suggestion
from mocat_mlops.settings.base import Choices, Range, Settings, SettingSpec
from mocat_mlops.settings.models import MOCAT_PRESETS, MmnSettings
from mocat_mlops.settings.preprocessing import PreprocessingSettings
from mocat_mlops.settings.yaml_loader import (
    compose_yaml,
    flatten_node,
    read_settings,
    reject_duplicate_keys,
)

Dimension = Range | Choices


@dataclass(frozen=True)
class SearchSpace:
    """The settings of one model, divided into fixed values and dimensions to search."""

    specs: Mapping[str, SettingSpec]
    fixed: Mapping[str, Any]
    searched: Mapping[str, Dimension]
    overridden_names: Set[str]  # the settings that were not left at their defaults

    def get_default_trial(self) -> dict[str, Any]:
        """Return the default of each searched setting whose dimension contains that default."""
        return self.select_in_range({name: self.specs[name].default for name in self.searched})

    def select_in_range(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `values` that are searched and lie within their dimension."""
        return {
            name: value for name, value in values.items() if value in self.searched.get(name, ())
        }

    def extend_trials(
        self, first_trial: Mapping[str, Any], overrides: Iterable[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Return `first_trial`, then each distinct default trial with in-range `overrides`."""
        trials = [dict(first_trial)]
        for values in overrides if self.searched else ():
            trial = self.get_default_trial() | self.select_in_range(values)
            if trial not in trials:
                trials.append(trial)
        return trials

    def get_max_value(self, name: str) -> Any:
        """Return the maximum value that the setting `name` can take, whether fixed or searched."""
        dimension = self.searched.get(name) or Choices((self.fixed[name],))
        return dimension.high if isinstance(dimension, Range) else max(dimension.values)

    def with_fixed_values(
        self, values: Mapping[str, Any], absent_views: Set[str] = frozenset()
    ) -> SearchSpace:
        """Return a copy with `values` fixed, and the settings of `absent_views` at defaults."""
        absent_view_defaults = {
            name: self.specs[name].default
            for name in self.searched
            if name.partition(".")[2] in absent_views
        }
        newly_fixed = {**absent_view_defaults, **values}
        searched = {
            name: dimension for name, dimension in self.searched.items() if name not in newly_fixed
        }
        fixed = {**self.fixed, **newly_fixed}
        return SearchSpace(self.specs, fixed, searched, {*self.overridden_names, *newly_fixed})

    def get_cache_key(self) -> tuple[object, ...]:
        """Return everything that determines a search, with the same `repr` in every process."""
        return self.fixed, self.searched, self.get_default_trial(), sorted(self.overridden_names)


EMPTY_SEARCH_SPACE = SearchSpace({}, {}, {}, frozenset())


def resolve_search_spaces(
    models: Mapping[str, type[Settings]],
    views: Sequence[str],
    preset: str,
    file: Path | None = None,
    options: Sequence[str] = (),
) -> dict[str, SearchSpace]:
    """Return a search space for each key of `models`, and one for "preprocessing".

    `file` is a YAML settings file, which overrides `preset`. Each of `options` is a `--set`
    argument, NAME=VALUE, which overrides both.
    """
    if preset not in MOCAT_PRESETS:
        hint = format_suggestion(preset, MOCAT_PRESETS)
        raise MocatError(f"Unknown preset '{preset}'. {hint}")
    specs_by_model = _collect_specs({**models, "preprocessing": PreprocessingSettings}, views)
    spec_by_name = {name: spec for specs in specs_by_model.values() for name, spec in specs.items()}

    file_entries: Iterable[tuple[str, Any]] = ()
    if file:
        file_entries = reject_duplicate_keys(_resolve_names(_read_file(file), specs_by_model), file)
    option_entries = _resolve_names(chain(*map(_parse_option, options)), specs_by_model)
    overrides = dict(MOCAT_PRESETS[preset])
    for name, raw_value in chain(file_entries, option_entries):
        overrides[name] = _parse_override(name, spec_by_name[name], raw_value)
        if name in specs_by_model["preprocessing"] and isinstance(overrides[name], Dimension):
            raise MocatError(f"Setting {name} takes one value: preprocessing is not searched.")
    if overrides.get("uniform_sigma2"):
        if "sigma2" in overrides:
            raise MocatError("Set sigma2 or uniform_sigma2, not both.")
        overrides["sigma2"] = MmnSettings.sigma2  # It is unused, so it is fixed and not searched.

    # A per-view setting without a view suffix applies to all views. With one view, it is fixed.
    for name, spec in spec_by_name.items():
        if spec.per_view and "." not in name and (name in overrides or len(views) == 1):
            shared_value = overrides.get(name, spec.default)
            overrides = {f"{name}.{view}": shared_value for view in views} | overrides
    return {model: _build_space(specs, overrides) for model, specs in specs_by_model.items()}


def _collect_specs(
    class_by_model: Mapping[str, type[Settings]], views: Sequence[str]
) -> dict[str, dict[str, SettingSpec]]:
    """Return each model's specs, with NAME.<view> added for per-view and preprocessing settings."""
    specs_by_model = {}
    for model, settings_class in class_by_model.items():
        specs = settings_class.get_setting_specs()
        is_preprocessing = settings_class is PreprocessingSettings
        view_specs = {
            f"{name}.{view}": spec
            for name, spec in specs.items()
            if spec.per_view or is_preprocessing
            for view in views
        }
        specs_by_model[model] = specs | view_specs
    return specs_by_model


def _build_space(specs: Mapping[str, SettingSpec], overrides: Mapping[str, Any]) -> SearchSpace:
    """Build one model's space, in which a per-view setting appears only as NAME.<view>."""
    specs = {name: spec for name, spec in specs.items() if "." in name or not spec.per_view}
    fixed = {}
    searched = {}
    for name, spec in specs.items():
        value = overrides.get(name, spec.search or spec.default)
        if isinstance(value, Dimension):
            searched[name] = value
        else:
            fixed[name] = value
    return SearchSpace(specs, fixed, searched, overrides.keys() & specs.keys())


def format_overrides(spaces: Mapping[str, SearchSpace]) -> str:
    """Return the overridden settings in the syntax of `--set`, or "none"."""
    overrides = {}
    for space in spaces.values():
        value_by_name = {**space.fixed, **space.searched}
        for name in space.overridden_names:
            overrides[name] = value_by_name[name]
    return ";".join(f"{name}={value}" for name, value in sorted(overrides.items())) or "none"


def apply_preprocessing_overrides(
    view: str, view_settings: PreprocessingSettings, space: SearchSpace
) -> PreprocessingSettings:
    """Return `view_settings` with the overrides in `space`: NAME, and then NAME.<view>."""
    overrides = {
        name: space.fixed[key]
        for name in PreprocessingSettings.get_setting_specs()
        for key in (name, f"{name}.{view}")
        if key in space.overridden_names
    }
    return replace(view_settings, **overrides)


def _resolve_names(
    entries: Iterable[tuple[str, Any]], specs_by_model: Mapping[str, Mapping[str, SettingSpec]]
) -> Iterator[tuple[str, Any]]:
    """Yield `entries` without the optional `MODEL.` prefix, and reject unknown settings."""
    valid_names = list(chain(*specs_by_model.values()))
    for key, raw_value in entries:
        prefix, _, suffix = key.partition(".")
        name = suffix if suffix in specs_by_model.get(prefix, ()) else key
        if name not in valid_names and suffix in valid_names:
            raise MocatError(f"{suffix} is not a setting of '{prefix}'. Give it alone.")
        if name not in valid_names:
            raise MocatError(f"Unknown setting '{key}'. {format_suggestion(key, valid_names)}")
        yield name, raw_value


def _read_file(path: Path) -> Iterable[tuple[str, Any]]:
    if not path.exists():
        raise PathNotFoundError(f"The settings file {path} does not exist.")
    return read_settings(path, "`noise: 2` or `k: 5..40`")


def _parse_option(option: str) -> Iterable[tuple[str, Any]]:
    name, separator, yaml_text = option.partition("=")
    if not separator:
        raise MocatError(f"--set {option}: write NAME=VALUE, NAME=LOW..HIGH or NAME=[A,B].")
    return flatten_node(name.strip(), compose_yaml(yaml_text, f"--set {option}"))


def _parse_override(name: str, spec: SettingSpec, raw_value: Any) -> Any:
    """Return `Choices` for a list, a `Range` for `LOW..HIGH`, and otherwise a fixed value.

    A positive range is logarithmic if the setting's default range is, or if HIGH >= 10 * LOW.
    """
    if isinstance(raw_value, list) and raw_value:
        return Choices(tuple(spec.parse_value(name, choice) for choice in raw_value))
    is_numeric = type(spec.default) in (int, float)
    if not (isinstance(raw_value, str) and ".." in raw_value and is_numeric):
        return spec.parse_value(name, raw_value)
    low, high = (spec.parse_value(name, bound) for bound in raw_value.split("..", 1))
    if low >= high:
        raise MocatError(f"Setting {name}: the range {raw_value} must run from low to high.")
    is_log_by_default = isinstance(spec.search, Range) and spec.search.log
    return Range(low, high, log=low > 0 and (is_log_by_default or high >= 10 * low))
