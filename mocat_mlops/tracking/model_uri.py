"""Parsing model URIs, and selecting the registered version that one refers to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.tracking.location import StoreLocation

MODEL_URI_PATTERN = re.compile(r"(?:(?:registry|models):/+)?([^/@:]+)[/@]([^/@]+)/?")


class RegisteredVersion(NamedTuple):
    """A registered model version. Its string form is `NAME/NUMBER`."""

    name: str
    number: int
    aliases: tuple[str, ...]
    run_id: str | None

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"


def parse_model_uri(model_uri: str) -> tuple[str, str]:
    """Return the model name in `model_uri`, and its alias or version number."""
    uri_match = MODEL_URI_PATTERN.fullmatch(model_uri)
    if not uri_match:
        raise MocatError(
            f"'{model_uri}' does not name a model version. Write registry:/NAME/ALIAS (such as"
            " registry:/mocat/prod), registry:/NAME/VERSION or models:/NAME@ALIAS."
        )
    return uri_match[1], uri_match[2]


def select_version(
    versions: Sequence[RegisteredVersion], name: str, alias_or_number: str, location: StoreLocation
) -> RegisteredVersion:
    """Return the version of model `name` with `alias_or_number`, which may also be "latest".

    Raise MocatError if `versions` has none. `location` is used only in the error message.
    """
    version_by_number = {version.number: version for version in versions if version.name == name}
    if not version_by_number:
        model_names = sorted({version.name for version in versions})
        hint = (
            format_suggestion(name, model_names) if model_names else "Train one with `mocat train`."
        )
        raise MocatError(f"Unknown model '{name}' in {location}. {hint}")
    latest_number = max(version_by_number)
    version_by_key = {
        alias: version for version in version_by_number.values() for alias in version.aliases
    }
    version_by_key["latest"] = version_by_number[latest_number]
    for number in sorted(version_by_number):
        version_by_key[str(number)] = version_by_number[number]
    if alias_or_number in version_by_key:
        return version_by_key[alias_or_number]
    if alias_or_number == "prod":
        raise MocatError(
            f"Model '{name}' has no prod. A version becomes the first prod automatically only if it"
            " beats the null model out of fold. To use the newest anyway, name"
            f" registry:/{name}/{latest_number}, or run"
            f" `mocat models promote {name} {latest_number}`."
        )
    key_type = "version" if alias_or_number.isdigit() else "alias"
    hint = format_suggestion(alias_or_number, version_by_key)
    raise MocatError(f"Model '{name}' has no {key_type} '{alias_or_number}'. {hint}")
