"""Detection of sites and batches that are confounded with the outcome."""

from collections.abc import Iterator

import numpy as np

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import format_count
from mocat_mlops.outcomes.base import Array, Groups, Outcome, Targets

FOLD_COUNT = 10
MIN_PATIENT_COUNT = 20
# On a scale from chance (0) to a perfect score (1): an AUC or C-index of 0.8, or an R² of 0.6.
MIN_CONFOUNDING_SKILL = 0.6


def find_confounders(cohort: Cohort) -> Iterator[str]:
    """Yield a warning for each site or batch column that alone predicts an outcome well."""
    batch_columns = {f"Column '{name}'": levels for name, levels in cohort.batches.items()}
    unstratified_y = cohort.outcome.encode_labels(cohort.labels)
    for title, levels in {"The site": cohort.sites, **batch_columns}.items():
        for component in cohort.outcome.components:
            has_label, y = component.select_labelled_rows(unstratified_y)
            outcome = component.outcome
            level_count = len(set(levels[has_label]))
            groups = cohort.groups[has_label]
            if level_count < 2 or len(set(groups)) < MIN_PATIENT_COUNT:
                continue
            scores = outcome.compute_metrics(
                y, _predict_from_levels(outcome, y, levels[has_label], groups)
            )
            control_metric, chance_score = outcome.chance_level
            min_score = chance_score + MIN_CONFOUNDING_SKILL * (1 - chance_score)
            if scores.get(control_metric, chance_score) < min_score:
                continue
            metric_names = dict.fromkeys([outcome.main_metric, control_metric])
            score_text = " and ".join(
                f"{outcome.metrics[name].title} {scores[name]:.2f}" for name in metric_names
            )
            advice = "Trust only a metric from sites that training never saw."
            if title in batch_columns and not any(cohort.sites):
                advice = (
                    "To test on ones that training never saw, name it as `site` under `labels`."
                )
            yield (
                f"{title} nearly gives away '{outcome.label_columns[0]}': its"
                f" {format_count(level_count, 'value')} alone would score {score_text},"
                f" cross-validated. A model may learn where a sample was measured. {advice}"
            )


def _predict_from_levels(outcome: Outcome, y: Targets, levels: Groups, groups: Groups) -> Array:
    """Return out-of-fold predictions, each from the other folds' rows with the same level."""
    patient_indices = np.unique(groups, return_inverse=True)[1]
    shuffled_indices = np.random.RandomState(0).permutation(patient_indices.max() + 1)
    folds = shuffled_indices[patient_indices] % FOLD_COUNT
    predictions = np.tile(outcome.compute_subset_null_prediction(y, y), (len(y), 1))
    for level, fold in set(zip(levels, folds, strict=True)):
        has_level = levels == level
        is_training = has_level & (folds != fold)
        if is_training.any():
            is_test = has_level & (folds == fold)
            predictions[is_test] = outcome.compute_subset_null_prediction(y[is_training], y)
    return predictions
