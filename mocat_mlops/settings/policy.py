"""The promotion policy: the rules that `mocat models promote` checks."""

import math
from dataclasses import dataclass
from pathlib import Path

from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.settings.base import Settings, define_setting
from mocat_mlops.settings.yaml_loader import read_settings


@dataclass(eq=False, repr=False, kw_only=True)
class Policy(Settings):
    """The keys of `policy.yaml`, each of which compares a candidate version with prod."""

    same_classes: bool = define_setting(True, "The outcome, and its classes, must be prod's")
    min_inputs_present: float = define_setting(
        1.0, "In each view, this fraction of its inputs must be in prod's files", legal=(0, 1)
    )
    same_scale: bool = define_setting(
        True, "Each view must be on prod's scale, or its grid, and outcomes in prod's units"
    )
    min_patients: int = define_setting(
        20, "With fewer unseen by both, --on records 'not assessed'", legal=(2, math.inf)
    )
    certainty: float = define_setting(
        0.95, "The confidence level at which a degradation blocks", legal=(0.5, 0.9999)
    )
    tolerance: float = define_setting(0.01, "A degradation no larger than this never blocks")
    max_rise: float = define_setting(
        0.1, "A degradation larger than this blocks, at any confidence"
    )
    require_assessment: bool = define_setting(False, "Block unless --on has compared the two")


def read_policy(path: Path) -> Policy:
    """Return the default policy, overridden by the YAML file at `path` if that exists."""
    specs = Policy.get_setting_specs()
    entries = read_settings(path, "`min_patients: 50`") if path.exists() else ()
    overrides = {}
    for name, raw_value in entries:
        if name not in specs:
            raise MocatError(f"{path}: unknown rule '{name}'. {format_suggestion(name, specs)}")
        try:
            overrides[name] = specs[name].parse_value(name, raw_value)
        except MocatError as error:
            raise MocatError(f"{path}: {error}") from error
    return Policy(**overrides)
