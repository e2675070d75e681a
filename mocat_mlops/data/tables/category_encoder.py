"""Encode the cells of a categorical column as integer codes."""

import logging
from collections.abc import Sequence

import numpy as np

from mocat_mlops.data.core.categories import OTHER_LEVEL
from mocat_mlops.errors import format_list
from mocat_mlops.text import make_level_key

log = logging.getLogger(__name__)


class CategoryEncoder:
    """The categories of one column. The code of a category is its index in `names`."""

    def __init__(self, names: Sequence[str] | None = None) -> None:
        """Fix the categories to `names`, or if it is None, collect them in order of appearance."""
        self.names = list(names or ())
        self._is_frozen = names is not None
        self._code_by_key = {make_level_key(name): code for code, name in enumerate(self.names)}
        # An older model may have two categories that now have the same key.
        self._code_by_name = {name: code for code, name in enumerate(self.names)}
        self.name_by_variant: dict[str, str] = {}  # variant spelling -> category name
        self._unknown_names: dict[str, None] = {}  # an ordered set

    def encode_category(self, text: str) -> float:
        """Return the code of `text`: for an unknown category, that of "other", or else NaN."""
        if text in self._code_by_name:
            return self._code_by_name[text]
        key = make_level_key(text)
        if key not in self._code_by_key:
            if self._is_frozen:
                self._unknown_names[text] = None
                return self._code_by_name.get(OTHER_LEVEL, np.nan)
            self._code_by_key[key] = len(self.names)
            self.names.append(text)
        elif text != (name := self.names[self._code_by_key[key]]):
            self.name_by_variant[text] = name
        return self._code_by_key[key]

    def warn_of_unknown_categories(self, source: object, column: str) -> None:
        """Log a warning if `column` had categories that are not in `names`."""
        if self._unknown_names:
            replacement = OTHER_LEVEL if OTHER_LEVEL in self.names else "missing"
            log.warning(
                "%s: column '%s' has %s, which the model does not know, and takes as %s."
                " It knows %s.",
                source,
                column,
                format_list(self._unknown_names),
                replacement,
                format_list(self.names),
            )
