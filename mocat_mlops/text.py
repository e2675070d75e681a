"""Normalising strings for comparison, and quoting them for YAML."""

import json
import re
import unicodedata

# The spelling of a number that may be a code for a missing value, such as -999.
NUMERIC_CODE = re.compile(r"-?(9+(\.9+)?|9{2,}[5-8]|8{2,}|7{2,}|6{3,})|-[178]|-9[78]|-10{2,}")


def normalize_text(text: str) -> str:
    """Return `text` in NFC, without zero-width spaces or BOMs, and with whitespace collapsed."""
    visible_text = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", text))
    return " ".join(visible_text.split())


def make_level_key(text: str) -> str:
    """Return a key that is equal for variants of a category, such as Male and male or 1 and 1.0."""
    return re.sub(r"(?<=\d)\.0+$", "", normalize_text(text).casefold())


def quote_yaml_scalar(text: str) -> str:
    """Return `text` as a YAML scalar, in double quotes unless it is safe without them."""
    return text if re.fullmatch(r"\w([-\w. /]*\w)?", text) else json.dumps(text, ensure_ascii=False)
