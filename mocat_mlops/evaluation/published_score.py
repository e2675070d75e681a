"""The metrics of a published score, which is taken as it is and never recalibrated."""

from dataclasses import replace

import numpy as np
from scipy import stats

from mocat_mlops.errors import MocatError
from mocat_mlops.evaluation.assessment import Assessment, assess_model
from mocat_mlops.outcomes.base import Array, Groups, Outcome, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression

# The metrics that depend only on the order of the scores. `auc_at_T` has the prefix too.
RANKING_METRIC_PREFIXES = ("auc", "c_index", "uno_c")


def check_single_score(outcome: Outcome) -> None:
    """Raise MocatError unless one number for each patient can predict `outcome`."""
    if len(outcome.components) > 1 or (outcome.output_count > 1 and not outcome.positive_class):
        raise MocatError(
            "--compare takes one score for each patient, so it needs two classes, one number or"
            f" survival. The model is for the {outcome}."
        )


def assess_published_score(
    outcome: Outcome, y: Targets, scores: Array, groups: Groups
) -> Assessment:
    """Assess `scores` [rows], which are higher for the positive class or for a higher risk.

    For a number they are predictions in its unit. Otherwise they have no absolute scale, so only
    the ranking metrics are kept.
    """
    if isinstance(outcome, Regression):
        assessment = assess_model(outcome, y, scores[:, None], groups, (), 0)
        correlation = float(stats.spearmanr(scores, y).statistic)
        return replace(assessment, diagnostics={**assessment.diagnostics, "spearman": correlation})

    # Standardising keeps the order, and keeps the link function from saturating.
    predictions = ((scores - scores.mean()) / (scores.std() or 1))[:, None]
    if isinstance(outcome, Classification):
        positive_indicator = np.eye(outcome.output_count)[outcome.positive_code]
        predictions = outcome.invert_link(predictions * positive_indicator)
    outcome = outcome.refit_risk_groups(y, predictions)
    assessment = assess_model(outcome, y, predictions, groups, (), 0)
    estimates = {
        name: estimate
        for name, estimate in assessment.estimates.items()
        if name.startswith(RANKING_METRIC_PREFIXES)
    }
    return replace(assessment, estimates=estimates, diagnostics={})
