"""Outcomes of the samples that are left out, and the test of whether that loss is biased."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from mocat_mlops.data.core.acceptance import format_accept_hint
from mocat_mlops.data.core.label_conversion import convert_labels
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.survival.outcome import Survival

OUTCOME_DEPENDENT_LOSS = "outcome_dependent_loss"
MISSING_TIME = "missing_time"
NO_TIME_REASON = "with an event status but no time"
SIGNIFICANCE_LEVEL = 0.01  # for all strata together
MIN_RATE_DIFFERENCE = 0.1  # between the fractions lost of a stratum and of the other patients

type Strata = dict[str, str]  # by sample


class StratumLoss(NamedTuple):
    """A 2x2 table: the lost and total patients of one stratum, and of all the others."""

    stratum: str
    lost_count: int
    size: int
    other_lost_count: int
    other_size: int


def find_biased_stratum(tables: Sequence[StratumLoss]) -> StratumLoss | None:
    """Return the first stratum that loses more patients than the rest, by Fisher's exact test."""
    for table in tables:
        _, lost_count, size, other_lost_count, other_size = table
        if lost_count / size - other_lost_count / other_size < MIN_RATE_DIFFERENCE:
            continue
        p_value = _compute_upper_tail(lost_count, size, other_lost_count, other_size)
        if p_value * len(tables) < SIGNIFICANCE_LEVEL:
            return table
    return None


@dataclass(frozen=True)
class SampleLosses:
    """A cohort's labelled samples, and those of them that cannot be used."""

    outcome: Outcome
    labels: Mapping[str, str]  # of the used and the lost samples
    lost: Collection[str]
    groups: Mapping[str, str] = field(default_factory=dict)
    untimed: Mapping[str, str] = field(default_factory=dict)  # strata of samples with no time

    def include_untimed(self, exclusions: Iterable[Exclusion], accept: Collection[str]) -> Self:
        """Return a copy that also counts the samples with a status but no time, unless accepted."""
        untimed = {
            sample: stratum
            for exclusion in exclusions
            if exclusion.reason == NO_TIME_REASON and MISSING_TIME not in accept
            for sample, stratum in exclusion.strata.items()
        }
        return replace(self, untimed=untimed)

    def find_bias(self) -> str | None:
        """Return a finding if the loss depends on the outcome."""
        if not self.lost and not self.untimed:
            return None
        tables = [
            table for strata in self._list_stratifications() for table in self._count_losses(strata)
        ]
        if not (table := find_biased_stratum(tables)):
            return None
        stratum, lost_count, size, other_lost_count, other_size = table
        cause = "values or of a time" if self.untimed else "values"
        return (
            f"The loss of samples depends on the outcome: {lost_count:,} of {size:,}"
            f" patients of '{stratum}' ({lost_count / size:.0%}) are left out for lack of"
            f" {cause}, against {other_lost_count:,} of the other {other_size:,}"
            f" ({other_lost_count / other_size:.0%}). This biases predictions and metrics."
        )

    def _list_stratifications(self) -> Iterator[Strata]:
        """Yield the strata of each outcome component, and for survival, early and late events."""
        for component, labels in _split_labels(self.outcome, self.labels):
            strata = _compute_component_strata(component, labels)
            if not isinstance(component, Survival):
                yield strata
                continue
            yield {**strata, **self.untimed}
            times = dict(
                zip(labels, component.encode_labels([*labels.values()])[:, 0], strict=True)
            )
            event_times = {
                sample: time for sample, time in times.items() if strata[sample] == "event"
            }
            if event_times:
                median = np.median([*event_times.values()])
                yield {
                    sample: "early event" if time <= median else "late event"
                    for sample, time in event_times.items()
                }

    def _count_losses(self, strata: Strata) -> Iterator[StratumLoss]:
        """Yield each stratum's lost and total patients, then those of the other strata."""
        lost = {*self.lost, *self.untimed}
        patient_by_sample = {
            sample: (self.groups.get(sample) or sample, stratum)
            for sample, stratum in strata.items()
        }
        patients = set(patient_by_sample.values())
        retained = {patient for sample, patient in patient_by_sample.items() if sample not in lost}
        sizes = Counter(stratum for _, stratum in patients)
        lost_counts = Counter(stratum for _, stratum in patients - retained)
        for stratum, size in sorted(sizes.items()):
            if other_size := sizes.total() - size:
                lost_count = lost_counts[stratum]
                yield StratumLoss(
                    stratum, lost_count, size, lost_counts.total() - lost_count, other_size
                )


def require_unbiased_loss(
    cohort_name: str, finding: str | None, accept: Collection[str], details: Iterable[str] = ()
) -> None:
    """Raise for the result of `Losses.find_bias`, unless `accept` names it."""
    if finding and OUTCOME_DEPENDENT_LOSS not in accept:
        advice = (
            "If their ids differ between the files, match them with `id_length` or `sample_map`."
            " If they have no mutation, list them in the view's `sequenced` file."
        )
        hint = format_accept_hint(OUTCOME_DEPENDENT_LOSS)
        raise MocatError(" ".join([f"{cohort_name}:", finding, *details, advice, hint]))


def compute_strata(outcome: Outcome, labels: Mapping[str, str]) -> Strata:
    """Return each labelled sample's stratum, from survival if known, else its first component."""
    components = list(_split_labels(outcome, labels))
    survivals = [survival for _, survival in outcome.find_components(Survival)]
    components.sort(key=lambda pair: pair[0] not in survivals)
    strata: Strata = {}
    for component, component_labels in reversed(components):
        strata |= _compute_component_strata(component, component_labels)
    return strata


def attach_strata(exclusions: Iterable[Exclusion], strata: Strata) -> tuple[Exclusion, ...]:
    """Return the non-empty `exclusions`, each with the strata of its samples."""
    attached = []
    for exclusion in exclusions:
        if exclusion.unit == "sample":
            ids = zip(exclusion.names, exclusion.cohort_ids or exclusion.names, strict=True)
            strata_by_name = {name: strata[sample] for name, sample in ids if sample in strata}
            exclusion = replace(exclusion, strata=strata_by_name | dict(exclusion.strata))
        if exclusion.names:
            attached.append(exclusion)
    return tuple(attached)


def _split_labels(
    outcome: Outcome, labels: Mapping[str, str]
) -> Iterator[tuple[Outcome, dict[str, str]]]:
    """Yield each component of `outcome` that any sample has, with its non-empty labels."""
    for component in outcome.components:
        cells = zip(
            labels, convert_labels(labels.values(), outcome, component.outcome), strict=True
        )
        if component_labels := {sample: label for sample, label in cells if label}:
            yield component.outcome, component_labels


def _compute_component_strata(component: Outcome, labels: dict[str, str]) -> Strata:
    strata = component.assign_label_strata([*labels.values()])
    return dict(zip(labels, strata, strict=True))


def _compute_upper_tail(
    lost_count: int, size: int, other_lost_count: int, other_size: int
) -> float:
    """Return the hypergeometric probability that a stratum has `lost_count` losses or more."""
    total_lost = lost_count + other_lost_count
    log_total = _compute_log_binomial(size + other_size, total_lost)
    return sum(
        math.exp(
            _compute_log_binomial(size, count)
            + _compute_log_binomial(other_size, total_lost - count)
            - log_total
        )
        for count in range(lost_count, min(size, total_lost) + 1)
    )


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
