"""Applying the user's settings to a cohort and to the models' search spaces."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.pooled_cohorts import format_pooling_notes
from mocat_mlops.data.quality.accounting import check_samples, list_sample_findings
from mocat_mlops.data.quality.audit import list_findings
from mocat_mlops.models.registry import MODELS
from mocat_mlops.settings import defaults
from mocat_mlops.settings.search_space import (
    SearchSpace,
    apply_preprocessing_overrides,
    resolve_search_spaces,
)

log = logging.getLogger(__name__)


def build_search_spaces(
    cohort: Cohort,
    preset: str = defaults.PRESET,
    file: Path | None = None,
    pairs: Sequence[str] = (),
) -> dict[str, SearchSpace]:
    """Return the search spaces by model name: `preset`, overridden by `file` and then `pairs`."""
    models = {model.name: model for model in MODELS if model.get_setting_specs()}
    return resolve_search_spaces(models, list(cohort.schema.views), preset, file, pairs)


def apply_overrides(
    cohort: Cohort, spaces: Mapping[str, SearchSpace], positive: str | None
) -> Cohort:
    """Return `cohort` with the requested preprocessing and positive class, and log its findings."""
    space = spaces["preprocessing"]
    views = cohort.schema.views
    preprocessing = {
        view: apply_preprocessing_overrides(view, cohort.get_settings(view), space)
        for view in views
    }
    cohort = replace(
        cohort, preprocessing=preprocessing, outcome=cohort.outcome.with_positive_class(positive)
    )
    check_samples(cohort)
    for message in (
        *format_pooling_notes(cohort.pooled_cohorts),
        *cohort.notes,
        *list_sample_findings(cohort),
        *list_findings(cohort),
    ):
        log.warning(message)
    if cohort.related:
        log.warning("To list all related samples: mocat data check DATASET --output FILE.csv")
    return cohort
