"""The manifest's `accept` key: named findings that do not stop a command."""

from collections.abc import Iterable

from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.text import quote_yaml_scalar

# A finding's name is one of these, optionally followed by a colon and its view or column.
FINDING_KINDS = (
    "leak",
    "outcome_dependent_loss",
    "missing_time",
    "missing_entry",
    "late_entry",
    "missing_code",
    "date_as_time",
    "time_column",
    "event_value",
    "constant_view",
    "time_scale",
    "value_scale",
    "class_names",
)


def format_accept_hint(*finding_names: str) -> str:
    """Return the sentence that tells the user how to accept `finding_names`."""
    yaml_names = ", ".join(map(quote_yaml_scalar, finding_names))
    return (
        f"To accept this, add `accept: [{yaml_names}]` at the top level of the manifest; in Python,"
        f" pass `accept={list(finding_names)!r}`."
    )


def parse_accept_argument(accept: str | Iterable[str]) -> tuple[str, ...]:
    """Return the Python API's `accept` argument as a tuple of finding names."""
    names = (accept,) if isinstance(accept, str) else tuple(accept)
    check_finding_names(names)
    return names


def check_finding_names(names: Iterable[str]) -> None:
    """Raise if a name does not start with one of `FINDING_KINDS`."""
    for name in names:
        if (kind := name.partition(":")[0]) not in FINDING_KINDS:
            raise MocatError(
                f"accept: '{name}' is not the name of a finding."
                f" {format_suggestion(kind, FINDING_KINDS)}"
            )
