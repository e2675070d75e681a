"""Matching protein groups, whose accessions depend on which samples were searched together."""

import re
from collections.abc import Mapping

# UniProt, with an optional isoform and FASTA header, Ensembl or RefSeq.
ACCESSION_PATTERN = re.compile(
    r"(CON__|REV__)?((sp|tr)\|)?"
    r"([A-Z]\d[A-Z0-9]{3}\d([A-Z][A-Z0-9]{2}\d)?(-\d+)?|ENS[A-Z]*P\d+(\.\d+)?|[NX]P_\d+(\.\d+)?)"
    r"(\|\w+)?"
)


def parse_accessions(name: str) -> list[str]:
    """Return the accessions of a group such as `P04637;Q53GA5`, or [] for any other name."""
    accessions = name.split(";")
    return accessions if all(map(ACCESSION_PATTERN.fullmatch, accessions)) else []


def match_protein_groups[Key](
    features: Mapping[int, str], columns: Mapping[Key, str]
) -> dict[int, Key]:
    """Return the key in `columns` for each index in `features` that is the same protein group.

    Two groups match if one contains the other's leading accession. Each is matched at most once,
    and groups with the same leading accession are matched first.
    """
    accessions_by_key = {key: parse_accessions(name) for key, name in columns.items()}
    key_by_accession = {
        accession: key for key, accessions in accessions_by_key.items() for accession in accessions
    }
    if not key_by_accession:
        return {}
    candidates: list[tuple[int, int, Key]] = []
    for index, name in features.items():
        for feature_rank, accession in enumerate(parse_accessions(name)):
            if accession not in key_by_accession:
                continue
            key = key_by_accession[accession]
            column_rank = accessions_by_key[key].index(accession)
            if feature_rank == 0 or column_rank == 0:
                candidates.append((feature_rank + column_rank, index, key))
    matches: dict[int, Key] = {}
    matched_keys: set[Key] = set()
    for _, index, key in sorted(candidates, key=lambda candidate: candidate[:2]):
        if index not in matches and key not in matched_keys:
            matches[index] = key
            matched_keys.add(key)
    return matches
