"""Matching of names that differ in letter case, accession version or R's name mangling."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

# An accession of Ensembl or RefSeq, in lower case, and its version, as GENCODE may extend it.
ACCESSION = re.compile(r"(ens[a-z]*\d{6,}|[nx][mrp]_\d{6,})(?:\.\d+(?:_\d\d?\b)?)?")


def strip_accession_version(name: str) -> str:
    """Return `name` in lower case without accession versions, such as the .18 of a gene id."""
    return ACCESSION.sub(lambda match: match[1], name.casefold())


def find_missing_features(features: Sequence[str], columns: Iterable[str]) -> list[str]:
    """Return the model's `features` that scoring would not find among `columns`."""
    matched_features = set(map(NameIndex(features).find_name, columns))
    return [name for name in features if name not in matched_features]


def find_duplicate_names(names: Iterable[str]) -> list[str]:
    """Return each name that occurs more than once, in order of first occurrence."""
    return [name for name, count in Counter(names).items() if count > 1]


def convert_to_r_names(names: Sequence[str]) -> list[str]:
    """Return `names` as R's read.csv converts column names, with make.names.

    The names are processed as one string, which is much faster than one at a time.
    """
    text = "".join(f"\0{name.replace(chr(0), '.')}" for name in names)
    text = re.sub(r"\0(?![^\W\d_]|\.)", "\0X", text)
    return re.sub(r"[^\w.\0]", ".", text).split("\0")[1:]


def normalize_id(sample: str) -> tuple[str, ...]:
    """Return the tokens of `sample`, without letter case, inner separators or leading zeros."""
    text = re.sub(r"(?<=[^\W_])[-_. ](?=[^\W_])", " ", sample.casefold())
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\d ]+", text))


class NameIndex:
    """A set of names with lookup by exact name, or else by case, version or R's spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact_names = frozenset(names)

    @cached_property
    def _name_by_spelling(self) -> dict[str, str | None]:
        """The names by their lower-case and R spellings. An ambiguous spelling maps to None."""
        name_by_spelling: dict[str, str | None] = {}
        names = list(self.exact_names)
        for spellings in (names, convert_to_r_names(names)):
            for name, spelling in zip(names, map(str.casefold, spellings), strict=True):
                if name_by_spelling.setdefault(spelling, name) != name:
                    name_by_spelling[spelling] = None
        return name_by_spelling

    @cached_property
    def _names_by_accession(self) -> dict[str, set[str]]:
        names_by_accession = defaultdict(set)
        names = list(self.exact_names)
        if ACCESSION.search("\0".join(names).casefold()):
            for spellings in (names, convert_to_r_names(names)):
                for name, spelling in zip(names, spellings, strict=True):
                    if ACCESSION.search(spelling.casefold()):
                        names_by_accession[strip_accession_version(spelling)].add(name)
        return names_by_accession

    def find_versions(self, text: str) -> list[str]:
        """Return the names with the same gene or transcript accession as `text`, in any version."""
        return (
            sorted(self._names_by_accession.get(strip_accession_version(text), ()))
            if self._names_by_accession
            else []
        )

    def find_name(self, text: str) -> str | None:
        """Return the name that `text` matches, or None if it matches none or several."""
        if text in self.exact_names:
            return text
        folded = text.casefold()
        if folded in self._name_by_spelling:
            return self._name_by_spelling[folded]
        versions = self.find_versions(text)
        return versions[0] if len(versions) == 1 else None

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and (
            text in self.exact_names
            or text.casefold() in self._name_by_spelling
            or bool(self.find_versions(text))
        )
