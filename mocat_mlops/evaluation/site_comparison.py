"""Whether a model does worse at a new site than at a site that it was trained on."""

from mocat_mlops.evaluation.added_value import CROSS_VALIDATION_VARIANCE_INFLATION
from mocat_mlops.evaluation.assessment import Assessment, assess_predictions
from mocat_mlops.evaluation.comparison import Comparison, compare_models
from mocat_mlops.outcomes.base import Groups, Targets


def compare_with_known_site(
    new_site: Assessment, known_site: Assessment, y: Targets, groups: Groups
) -> Comparison:
    """Return the paired gain of `new_site`, whose predictions are of the same rows.

    `new_site` is resampled over sites, so it is assessed again on `known_site`'s resamples.
    """
    resample_count = len(known_site.resampled[known_site.outcome.loss_metric])
    paired = assess_predictions(new_site.outcome, y, new_site.predictions, groups, resample_count)
    return compare_models(
        paired,
        known_site,
        variance_inflation=CROSS_VALIDATION_VARIANCE_INFLATION,
        group_count=len(set(groups)),
    )
