"""Duplicates, replicates, swaps and copied rows of a cohort, and their messages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from mocat_mlops.errors import format_count, format_list


class Relation(StrEnum):
    """The reason that samples of different declared groups were merged into one."""

    DUPLICATE = "duplicate"
    REPLICATE = "replicate"
    PROBABLE_SWAP = "probable sample swap"
    COPIED_ROWS = "copied rows"
    SHARED_PATIENT = "in several cohorts"


@dataclass(frozen=True)
class RelatedSamples:
    """Samples of different declared groups that were merged into one group."""

    relation: Relation
    samples: tuple[str, ...]
    view: str = ""  # in which they coincide; empty for all views


def format_relation_notes(related: Sequence[RelatedSamples]) -> list[str]:
    """Return a line for each kind of merged samples. The lines contain sample ids."""
    titles = {
        Relation.DUPLICATE: "Duplicated patients, kept together as one group",
        Relation.REPLICATE: (
            "Replicates, far nearer to each other than to the rest, kept as one group"
        ),
        Relation.PROBABLE_SWAP: "Probable sample swaps, kept as one group",
        Relation.COPIED_ROWS: "Copied rows, kept as one group",
        Relation.SHARED_PATIENT: "Patients in several cohorts, kept as one group",
    }
    notes = []
    for relation, title in titles.items():
        sets = sorted(" = ".join(entry.samples) for entry in related if entry.relation is relation)
        if sets:
            notes.append(f"{title}: {len(sets)} ({format_list(sets, 3)}).")
    return notes


def format_identity_findings(related: Iterable[RelatedSamples]) -> list[str]:
    """Return a finding for the swaps and the copied rows of each view, without sample ids."""
    samples = defaultdict[tuple[Relation, str], set[str]](set)
    for entry in related:
        samples[entry.relation, entry.view].update(entry.samples)
    findings = []
    for (relation, view), members in samples.items():
        count = format_count(len(members), "sample")
        if relation is Relation.PROBABLE_SWAP:
            scope = f"view '{view}'" if view else "every view"
            findings.append(
                f"Probable sample swaps: {count} nearly coincide with another in {scope}, but"
                " differ from it in outcome or clinical values. Each set is kept as one group."
                " Correct or remove them; if they are of one patient, give them one `group`."
            )
        elif relation is Relation.COPIED_ROWS:
            findings.append(
                f"Copied rows in view '{view}': {count} coincide with another patient's in that"
                " view but not in the others, so those patients count as one. To treat the rows as"
                f" missing, add `copied_rows: missing` under views.{view} in the manifest."
            )
    return findings
