"""Parsing YAML with every scalar as a string, for manifests, settings and the promotion policy."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from mocat_mlops.errors import MocatError

EXPECTED_SCALAR_MESSAGE = "expected one value. Put it in quotes if it has [, { or a colon."

KeyPath = tuple[str | int, ...]  # mapping keys and list indices, starting from the root


def compose_yaml(text: str | bytes, source: object) -> yaml.Node | None:
    """Parse `text` into a node tree; None if it is empty. `source` names it in the error message.

    `yaml.load` is avoided, as it would read 1e-3 as a string and silently drop a duplicate key.
    """
    try:
        return yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = re.sub('in "<(byte|unicode) string>", ', "at ", str(error))
        raise MocatError(f"{source} is not valid YAML: {cause}") from error


def flatten_node(prefix: str, node: yaml.Node | None) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key under `node`, after `prefix`, with its string or list of strings."""
    if isinstance(node, yaml.MappingNode):
        for key_node, child in node.value:
            yield from flatten_node(f"{prefix}.{key_node.value}".lstrip("."), child)
    elif isinstance(node, yaml.SequenceNode):
        yield prefix, [child.value for child in node.value]
    else:
        yield prefix, node.value if node else ""


def read_settings(path: Path, example_lines: str) -> Iterable[tuple[str, Any]]:
    """Return a file's dotted keys and raw values. `example_lines` is for the error message."""
    root = compose_yaml(path.read_bytes(), path)
    if not (root and root.value):
        return ()
    if not isinstance(root, yaml.MappingNode):
        raise MocatError(f"{path} must hold lines such as {example_lines}.")
    return reject_duplicate_keys(flatten_node("", root), path)


def reject_duplicate_keys(
    entries: Iterable[tuple[str, Any]], path: Path
) -> Iterable[tuple[str, Any]]:
    """Return `entries`, which were read from `path`, or raise MocatError if a key is repeated."""
    value_by_key: dict[str, Any] = {}
    for key, value in entries:
        if key in value_by_key:
            raise MocatError(f"{path}: {key} is given twice. Keep one.")
        value_by_key[key] = value
    return value_by_key.items()


class YamlDocument:
    """A YAML file's contents, with the line number of each key for error messages.

    `values` holds nested dicts and lists. Scalars are strings, so `no` and `007` stay as written.
    """

    def __init__(self, path: Path, root: yaml.Node) -> None:
        self._path = path
        self._line_by_key_path: dict[KeyPath, int] = {}
        self._value_by_node: dict[yaml.Node, Any] = {}
        try:
            self.values = self._convert_node(root, ())
        except RecursionError as error:
            raise MocatError(f"{path} is nested too deeply.") from error

    def build_error(self, key_path: KeyPath, message: str) -> MocatError:
        """Return an error with `message`, prefixed by the file, line and key of `key_path`.

        Components that are not in the file, such as the union branches that pydantic's locations
        include, are skipped.
        """
        existing_path: KeyPath = ()
        for component in key_path:
            if (*existing_path, component) in self._line_by_key_path:
                existing_path += (component,)
        dotted_key = ".".join(key for key in existing_path if isinstance(key, str))
        prefix = f"{self._path}, line {self._line_by_key_path[existing_path]}: "
        if dotted_key:
            prefix += f"{dotted_key}: "
        return MocatError(prefix + message)

    def _convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        is_duplicate = key_path in self._line_by_key_path
        self._line_by_key_path[key_path] = node.start_mark.line + 1
        if is_duplicate:
            raise self.build_error(key_path, "this key is given twice. Keep one.")
        if isinstance(node, yaml.ScalarNode):
            return node.value.strip()
        # Each node is converted once, however many aliases it has. None ends a recursive alias.
        if node not in self._value_by_node:
            self._value_by_node[node] = None
            self._value_by_node[node] = self._convert_collection(node, key_path)
        return self._value_by_node[node]

    def _convert_collection(self, node: yaml.Node, key_path: KeyPath) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [
                self._convert_node(child, (*key_path, index))
                for index, child in enumerate(node.value)
            ]
        if not all(isinstance(key_node, yaml.ScalarNode) for key_node, _ in node.value):
            raise self.build_error(key_path, EXPECTED_SCALAR_MESSAGE)
        mapping = {}
        for key_node, child in node.value:
            key = key_node.value.strip()
            mapping[key] = self._convert_node(child, (*key_path, key))
        return mapping
