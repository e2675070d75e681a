"""Declaring and validating settings: their defaults, legal values and search ranges."""

import math
import re
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Annotated, Any, Literal

from mocat_mlops.errors import SettingError


@dataclass(frozen=True)
class Range:
    """A closed interval to search, on a logarithmic scale if `log` is true."""

    low: float
    high: float
    log: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class Choices:
    """A list of values to search."""

    values: tuple[Any, ...]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.values))}]"


@dataclass(frozen=True)
class SettingSpec:
    """The specification of one setting."""

    default: Any
    description: str
    legal: tuple[Any, ...] = (0, math.inf)  # a closed interval, or the allowed strings
    search: Range | Choices | None = None  # None if it is not searched by default
    per_view: bool = False  # searched for each view, as NAME.<view>

    def parse_value(self, name: str, value: Any, strict: bool = False) -> Any:
        """Return `value`, which may be a string, converted to the type of `default`.

        Raise SettingError if it is not legal or, with `strict`, does not already have that type.
        `name` is used only in the error message.
        """
        if getattr(value, "ndim", None) == 0:  # a NumPy scalar
            value = value.item()
        validator, expected = _build_validator(type(self.default).__name__, self.legal)
        try:
            return validator.validate_python(to_ascii_digits(value), strict=strict)
        except ValueError as error:
            raise SettingError(f"Setting {name} must be {expected}, not {value!r}.") from error


def to_ascii_digits(value: Any) -> Any:
    """Replace each Unicode digit in a string with its ASCII digit. Other types are unchanged.

    pydantic parses only ASCII digits, and Chinese and Japanese keyboards type full-width ones.
    """
    return re.sub(r"\d", lambda digit: str(int(digit[0])), value) if type(value) is str else value


@cache
def _build_validator(type_name: str, legal: tuple[Any, ...]) -> tuple[Any, str]:
    """Return a pydantic `TypeAdapter`, and a description of the values that it accepts."""
    # Imported here, as pydantic is slow to import and scoring a table does not need it.
    from pydantic import Field, TypeAdapter

    if type_name == "bool":
        return TypeAdapter(bool), "true or false"
    if type_name == "str":
        literal_type: Any = Literal[legal]
        return TypeAdapter(literal_type), " or ".join(legal)
    low, high = legal
    bounds = f"of {low:.10g} or more" if high == math.inf else f"from {low:.10g} to {high:.10g}"
    if type_name == "int":
        constraint = Field(ge=low, le=None if high == math.inf else high)
        return TypeAdapter(Annotated[int, constraint]), f"a whole number {bounds}"
    constraint = Field(ge=low, le=high, allow_inf_nan=False)
    return TypeAdapter(Annotated[float, constraint]), f"a number {bounds}"


def define_setting(default: Any, description: str, **spec_fields: Any) -> Any:
    """Return the dataclass field for a setting. `spec_fields` are passed to `SettingSpec`."""
    spec = SettingSpec(default, description, **spec_fields)
    return field(default=default, metadata={"setting": spec})


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The base class of dataclasses whose fields are declared with `define_setting`."""

    @classmethod
    def get_setting_specs(cls) -> dict[str, SettingSpec]:
        return {
            class_field.name: class_field.metadata["setting"]
            for class_field in fields(cls)
            if "setting" in class_field.metadata
        }

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_setting_specs()}

    def validate_settings(self) -> None:
        """Raise SettingError if any setting has the wrong type or an illegal value."""
        for name, spec in self.get_setting_specs().items():
            spec.parse_value(name, getattr(self, name), strict=True)
