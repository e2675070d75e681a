"""The samples of a cohort on which every model is tested."""

import logging
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import compress

import numpy as np

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.duplicates.public_ids import collect_public_ids
from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.jobs.common.cohort_predictions import CohortPredictions
from mocat_mlops.tracking.training_record import (
    IdentifyingValues,
    TrainingRecord,
    compute_fingerprints,
)

log = logging.getLogger(__name__)


class RepeatedPatientFinder:
    """Recognises the patients that an earlier cohort of a validation has too.

    It uses their values and public ids. Other ids are ignored, as labs may number samples alike.
    """

    def __init__(self, info: BundleInfo) -> None:
        self._info = info
        self._record_by_cohort: dict[str, TrainingRecord] = {}

    def add_cohort(self, name: str, predicted: CohortPredictions) -> dict[str, str]:
        """Record the cohort `name`, and return the earlier cohort of each repeated sample."""
        schema = self._info.schema
        groups = predicted.groups
        identifying = IdentifyingValues(schema, predicted.values)
        earlier_cohort_by_sample: dict[str, str] = {}
        for earlier_name, record in reversed(self._record_by_cohort.items()):
            is_match = record.match_fingerprints(predicted.values)
            is_match |= record.match_sketches(identifying)
            is_match |= record.match_ids(predicted.samples) | record.match_ids(groups.tolist())
            repeated_samples = compress(predicted.samples, np.isin(groups, groups[is_match]))
            earlier_cohort_by_sample |= dict.fromkeys(repeated_samples, earlier_name)
        self._record_by_cohort[name] = TrainingRecord(
            self._info,
            ids=collect_public_ids([*predicted.samples, *groups.tolist()]),
            hashes=frozenset().union(*compute_fingerprints(predicted.values, schema, groups)),
            features=schema.views,
            test_ids=frozenset(),
            sketches=identifying.build_sketches(groups, np.ones(len(groups), bool)),
        )
        return earlier_cohort_by_sample


def select_test_samples(
    all_predictions: Sequence[CohortPredictions], earlier_cohort_by_sample: Mapping[str, str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the samples on which every model is tested, and the other samples by reason.

    Patients that any of the models has seen are excluded, unless no others remain.
    """
    first = all_predictions[0]
    scored = reduce(set.intersection, (set(predicted.samples) for predicted in all_predictions))
    if not scored:
        raise MocatError(f"No sample of {first.cohort} can be scored by all these models.")
    scored -= earlier_cohort_by_sample.keys()
    if not scored:
        earlier_cohort = next(iter(earlier_cohort_by_sample.values()))
        raise MocatError(
            f"Its patients are also in {earlier_cohort}, so they would count twice. Omit one."
        )
    seen: set[str] = set()
    seen_with_label: set[str] = set()
    for predicted in all_predictions:
        seen.update(compress(predicted.samples, predicted.is_seen))
        seen_with_label.update(compress(predicted.samples, predicted.is_seen_with_label))
    selected = scored - seen or scored - seen_with_label or scored

    # In reverse, so that the first model's reason takes precedence.
    reason_by_sample: dict[str, str] = {}
    for predicted in reversed(all_predictions):
        for reason, samples in predicted.excluded_samples.items():
            reason_by_sample |= dict.fromkeys(samples, reason)
    for sample, earlier_cohort in earlier_cohort_by_sample.items():
        reason_by_sample[sample] = f"as their patients are also in {earlier_cohort}"
    reason_by_sample |= dict.fromkeys(sorted(scored - selected), "as a model has seen them")
    excluded_samples: dict[str, list[str]] = {}
    for sample, reason in reason_by_sample.items():
        excluded_samples.setdefault(reason, []).append(sample)
    return [sample for sample in first.samples if sample in selected], excluded_samples


def warn_of_seen_patients(predicted: CohortPredictions, model_label: str) -> None:
    if not predicted.has_training_record:
        log.warning(
            "%s was not trained in this store, so whether it was trained on any of these patients"
            " is not known. If it was, the metrics are optimistic.",
            model_label,
        )
    if predicted.is_seen_with_label.all():
        log.warning(
            "%s was trained on all of these patients, so the metrics are optimistic.", model_label
        )
    elif predicted.is_seen.any():
        seen_count = int(predicted.is_seen.sum())
        had_all_labels = predicted.is_seen_with_label.sum() == seen_count
        exposure = "trained on" if had_all_labels else "trained on or adapted to"
        patients = format_count(seen_count, "patient")
        log.warning("%s was %s %s of this cohort.", model_label, exposure, patients)
