"""Formatting manifest keys as YAML lines with comments."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

ManifestKeys = dict[str, Any]
LINE_WIDTH = 100


def format_keys(
    keys: Mapping[str, Any], base_directory: Path, notes: Mapping[str, str] = {}
) -> list[str]:
    """Return `keys` as YAML lines, omitting values that are None or an empty dict.

    Paths are written relative to `base_directory`. `notes` has inline comments, by key.
    """
    lines = []
    for key, value in keys.items():
        key_text = f"{format_value(key)}:"
        note = f"  {format_comment(notes[key])}" if key in notes else ""
        if isinstance(value, dict):
            if value:
                lines += [key_text + note, *indent_lines(format_keys(value, base_directory))]
        elif value is not None:
            if isinstance(value, Path):
                value = os.path.relpath(value, base_directory)
            first_line, *continuation_lines = format_value(value, LINE_WIDTH - 20).splitlines()
            lines += [f"{key_text} {first_line}", *continuation_lines]
            lines[-1] += note
    return lines


def indent_lines(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def format_comments(lines: list[str]) -> list[str]:
    return list(map(format_comment, lines))


def format_value(value: object, width: int = 1 << 30) -> str:
    """Return `value` in YAML flow style. Only a tuple is wrapped, at `width` characters."""
    width = width if isinstance(value, tuple) else 1 << 30
    # Inside a list, a scalar is quoted for flow style and gets no document-end marker.
    list_text = yaml.safe_dump([value], default_flow_style=True, width=width, allow_unicode=True)
    return list_text.strip()[1:-1]


def format_comment(text: str) -> str:
    """Return `text` as a one-line comment, with a space for each unprintable character."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)
