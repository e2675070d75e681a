"""Migration of a bundle's stored metadata from earlier formats to the current one."""

from typing import Any


def migrate_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` with the keys of the current format. Its `format` is unchanged."""
    return _migrate_format_1(stored) if stored["format"] == 1 else stored


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    for member in stored.get("members", {}).values():
        settings = member["settings"]
        settings["temperature"] = 1 / settings.pop("logit_scale", 1)
    positive_class = stored["provenance"].get("positive_class")
    return stored | {"outcome": "classification", "positive": positive_class}
