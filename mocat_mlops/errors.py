"""The exceptions that are reported to users, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class MocatError(Exception):
    """An expected failure, such as invalid input, an unknown model or an unreachable store.

    The message, `str(error)`, gives the cause and the fix. The commands print it without a
    traceback, and exit with status 1.

    Examples
    --------
    ```python
    from mocat_mlops import MocatError, Model

    try:
        model = Model("registry:/mocat/prod")
    except MocatError as error:
        print(error)
    ```
    """


class PathNotFoundError(MocatError):
    """A path that the user supplied does not exist."""


class SettingError(MocatError, ValueError):
    """A setting has an illegal value."""


class InputMismatchError(MocatError):
    """The input does not match a model's training data. `args[0]` is the cause without the hint."""

    def __str__(self) -> str:
        return f"{self.args[0]} To score it anyway, use --force."


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas, followed by the count of any others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_suggestion(invalid_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or else lists them."""
    name_by_lower_case = {name.lower(): name for name in valid_names}
    if not name_by_lower_case:
        return "There is none to choose from."
    if close_matches := get_close_matches(invalid_name.lower(), name_by_lower_case, n=1):
        return f"Did you mean '{name_by_lower_case[close_matches[0]]}'?"
    return f"Choose from: {format_list(name_by_lower_case.values(), limit=30)}."


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1,200 samples"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def import_optional_module(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise a MocatError that says to install `extra` for `purpose`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MocatError(
            f"{purpose} needs the '{extra}' extra ({error}). In a clone of mocat_mlops, run:"
            f" pip install '.[{extra}]'"
        ) from error
