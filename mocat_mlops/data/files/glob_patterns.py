"""Patterns for file names, columns and cells: * matches any text, and {sample} a sample id."""

import glob
import re
from pathlib import Path

SAMPLE_PLACEHOLDER = "{sample}"
ANY_DIRECTORY = "*/"


def convert_to_regex(pattern: str) -> str:
    """Return `pattern` as a regular expression, with the sample id in the group `sample`.

    The id is matched lazily, and each * greedily.
    """
    regex = ".*".join(map(re.escape, pattern.split("*")))
    regex = regex.replace(re.escape(SAMPLE_PLACEHOLDER), "(?P<sample>.+?)", 1)
    return regex.replace(re.escape(SAMPLE_PLACEHOLDER), "(?P=sample)")


def extract_sample_id(name: str, pattern: str) -> str | None:
    """Return the sample id that `pattern` captures from `name`, or None.

    A leading */ matches a directory with either separator. The directory is optional unless the
    pattern ends with {sample}.
    """
    regex = convert_to_regex(pattern)
    if pattern.startswith(ANY_DIRECTORY):
        remainder = pattern.removeprefix(ANY_DIRECTORY)
        quantifier = "" if remainder.endswith(SAMPLE_PLACEHOLDER) else "?"
        regex = rf"(?:.*[/\\]){quantifier}{convert_to_regex(remainder)}"
    match = re.fullmatch(regex, name, re.IGNORECASE)
    return match.groupdict().get("sample") if match else None


def generalize_directory(pattern: str) -> str:
    """Replace the directories before the sample's id with */, as they change between batches."""
    prefix = pattern.partition(SAMPLE_PLACEHOLDER)[0]
    end = max(prefix.rfind("/"), prefix.rfind("\\")) + 1
    is_path = end and not pattern.endswith(SAMPLE_PLACEHOLDER)
    return ANY_DIRECTORY + pattern[end:] if is_path else pattern


def is_pattern(path: Path) -> bool:
    """Return whether `path` is a pattern. An existing file with * in its name is not."""
    return SAMPLE_PLACEHOLDER in str(path) or ("*" in str(path) and not path.exists())


def find_matching_files(pattern: Path) -> list[tuple[str, Path]]:
    """Return the sample id and path of each file that matches `pattern`, sorted by path.

    The id is empty if `pattern` has no {sample}.
    """
    regex = re.compile(convert_to_regex(str(pattern)))
    literals = str(pattern).replace(SAMPLE_PLACEHOLDER, "*").split("*")
    glob_pattern = "*".join(map(glob.escape, literals))
    paths = sorted(glob.glob(glob_pattern))  # noqa: PTH207
    matches = filter(None, map(regex.fullmatch, paths))
    return [(match.groupdict().get("sample", ""), Path(match[0])) for match in matches]
