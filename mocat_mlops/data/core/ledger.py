"""The ledger: counts of the samples, features and rows that are excluded from a cohort."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

from mocat_mlops.errors import format_count, format_list

log = logging.getLogger(__name__)

ROW_RULE_REASONS = ("by `drop_rows` on", "by `keep_rows` on")

type Unit = Literal["sample", "feature", "row"]


@dataclass(frozen=True)
class Exclusion:
    """The items of one unit that were excluded for one reason."""

    unit: Unit
    reason: str  # completes "Left out, ...", and names no sample
    names: tuple[str, ...]  # one per item
    view: str = ""  # empty if the items are excluded from the whole cohort
    # By sample, where it is known: the class, "event" or "censored", or the tertile of a number.
    strata: Mapping[str, str] = field(default_factory=dict)
    cohort_ids: tuple[str, ...] = ()  # of `names`, where those are a view file's sample ids

    def format_summary(self) -> str:
        """Return the reason and the counts by outcome, without sample ids."""
        scope = f" of view '{self.view}'" if self.view else ""
        summary = f"Left out{scope}, {self.reason}: {format_count(len(self.names), self.unit)}"
        if outcomes := format_strata(self.names, self.strata):
            summary += f"; by outcome: {outcomes}"
        return summary

    def format_with_examples(self) -> str:
        """Return the summary with the first names. It can contain sample ids."""
        scope = f" of view '{self.view}'" if self.view else ""
        count = f"{len(self.names)}"
        if self.unit != "sample":
            count = format_count(len(self.names), self.unit)
        examples = format_list(dict.fromkeys(self.names), 3)
        line = f"Left out{scope}, {self.reason}: {count} ({examples})."
        if outcomes := format_strata(self.names, self.strata):
            line += f" By outcome: {outcomes}."
        return line


def format_strata(samples: Iterable[str], strata: Mapping[str, str]) -> str:
    """Return text such as "censored 1, event 10", or "" if `strata` has none of `samples`."""
    counts = Counter(strata.get(sample, "") for sample in samples)
    unknown_count = counts.pop("", 0)
    entries = [f"{stratum} {count:,}" for stratum, count in sorted(counts.items())]
    if entries and unknown_count:
        entries.append(f"unknown {unknown_count:,}")
    return ", ".join(entries)


def merge_exclusions(exclusions: Iterable[Exclusion]) -> list[Exclusion]:
    """Return one entry per unit, view and reason."""
    merged: dict[tuple[Unit, str, str], Exclusion] = {}
    for exclusion in exclusions:
        key = exclusion.unit, exclusion.view, exclusion.reason
        previous = merged.get(key)
        # The table of labels is read more than once, and then repeats its entries.
        if previous and (exclusion.view or exclusion.names != previous.names):
            exclusion = replace(
                previous,
                names=previous.names + exclusion.names,
                strata={**previous.strata, **exclusion.strata},
                cohort_ids=previous.cohort_ids + exclusion.cohort_ids,
            )
        merged[key] = exclusion
    return list(merged.values())


def reassign_filtered_samples(
    exclusions: Iterable[Exclusion], lost_samples: Container[str]
) -> list[Exclusion]:
    """Count the `lost_samples` that a view's row rule excluded under the cohort, not that view."""
    reassigned = []
    seen_ids: set[str] = set()
    for exclusion in exclusions:
        if not (exclusion.cohort_ids and exclusion.reason.startswith(ROW_RULE_REASONS)):
            reassigned.append(exclusion)
            continue
        pairs = list(zip(exclusion.names, exclusion.cohort_ids, strict=True))
        lost_ids = {sample for _, sample in pairs if sample in lost_samples} - seen_ids
        seen_ids |= lost_ids
        reason = f"{exclusion.reason} in view '{exclusion.view}'"
        reassigned.append(Exclusion("sample", reason, tuple(sorted(lost_ids))))
        if remaining := [pair for pair in pairs if pair[1] not in lost_samples]:
            names, cohort_ids = zip(*remaining, strict=True)
            reassigned.append(replace(exclusion, names=names, cohort_ids=cohort_ids))
    return [exclusion for exclusion in reassigned if exclusion.names]


_collector = ContextVar[list[Exclusion] | None]("exclusion_collector", default=None)


@contextmanager
def collect_exclusions() -> Iterator[list[Exclusion]]:
    """Yield the list to which `record_exclusion` appends inside the `with` block."""
    exclusions: list[Exclusion] = []
    with _collector.set(exclusions):
        yield exclusions


@contextmanager
def attribute_exclusions(view: str, map_id: Callable[[str], str]) -> Iterator[None]:
    """Attribute the exclusions recorded in the `with` block to `view`, under the cohort's ids."""
    with collect_exclusions() as exclusions:
        yield
    for exclusion in exclusions:
        ids = tuple(map(map_id, exclusion.names)) if exclusion.unit == "sample" else ()
        _append_exclusion(replace(exclusion, view=view, cohort_ids=ids))


def record_exclusion(
    unit: Unit, reason: str, names: Iterable[str], strata: Mapping[str, str] | None = None
) -> None:
    """Count the items that a reader drops. Outside `collect_exclusions`, log them."""
    _append_exclusion(Exclusion(unit, reason, tuple(names), strata=strata or {}))


def _append_exclusion(exclusion: Exclusion) -> None:
    if not exclusion.names:
        return
    if (exclusions := _collector.get()) is None:
        log.info(exclusion.format_with_examples())
    else:
        exclusions.append(exclusion)
