"""Sentences on a model's metrics, and on its difference from another model."""

from collections.abc import Mapping

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import compute_gain
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.classification.outcome import DEFAULT_LABEL_COLUMN
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.regression.scale import TargetScale
from mocat_mlops.reports.document.formatting import (
    format_estimate,
    format_gain_with_interval,
    join_words,
)


def get_key_metrics(outcome: Outcome) -> list[str]:
    """Return the metrics to quote. The first is used for comparisons, and higher is better."""
    names = [name for name in outcome.headline_metrics[0] if name != outcome.loss_metric]
    if any("tpr" in group for group in outcome.headline_metrics):
        return [
            "auc",
            "tpr",
            "tnr",
            *(name for name in names if name not in ("accuracy", "f1", "auc")),
        ]
    return names


def get_ranking_metrics(outcome: Outcome) -> list[str]:
    """Return one comparison metric for each kind of component in `outcome`."""
    return list(
        dict.fromkeys(get_key_metrics(component.outcome)[0] for component in outcome.components)
    )


def describe_performance(assessment: Assessment) -> str:
    """Return a clause such as "its AUC is 0.81 (0.72 to 0.90) and its sensitivity ..."."""
    metric_names = [
        name for name in get_key_metrics(assessment.outcome) if name in assessment.estimates
    ]
    titles = {name: assessment.outcome.metrics[name].title for name in metric_names} | {
        "tpr": "sensitivity"
    }
    clauses = []
    for name in metric_names:
        verb = "is " if name == metric_names[0] else ""
        estimate = format_estimate(assessment.estimates[name])
        clauses.append(f"its {titles[name]} {verb}{estimate}")
    return join_words(clauses, 12) if clauses else "these patients are too few for an estimate"


def describe_positive_class(outcome: Outcome) -> list[str]:
    """Return a sentence that names the positive class, or none unless there are two classes."""
    first_outcome = outcome.components[0].outcome
    if not first_outcome.positive_class:
        return []
    (label_column,) = first_outcome.label_columns
    column_phrase = f" of {label_column}" if label_column != DEFAULT_LABEL_COLUMN else ""
    return [f"The positive class{column_phrase} is '{first_outcome.positive_class}'."]


def compute_gains(candidate: Assessment, reference: Assessment) -> dict[str, Estimate]:
    """Return the paired gain in each comparison metric and in the loss, keyed by metric title."""
    outcome = candidate.outcome
    # A regression loss is scaled by the model's training targets, so the scales must match.
    metric_names = get_ranking_metrics(outcome)
    if _get_target_scales(outcome) == _get_target_scales(reference.outcome):
        metric_names.append(outcome.loss_metric)
    gain_by_metric = {name: compute_gain(candidate, reference, name) for name in metric_names}
    return {outcome.metrics[name].title: gain for name, gain in gain_by_metric.items() if gain}


def _get_target_scales(outcome: Outcome) -> list[TargetScale]:
    return [regression.scale for _, regression in outcome.find_components(Regression)]


def format_difference(candidate: Assessment, reference: Assessment) -> str:
    """Describe the paired gains, and the Brier score, as the Cox loss ignores the baseline."""
    gains_by_title = compute_gains(candidate, reference)
    metric = "integrated_brier"
    if metric in candidate.estimates and (gain := compute_gain(candidate, reference, metric)):
        gains_by_title[candidate.outcome.metrics[metric].title] = gain
    return _format_gains(gains_by_title)


def _format_gains(gains_by_title: Mapping[str, Estimate]) -> str:
    clauses = [
        f"{title} is {format_gain_with_interval(gain)}" for title, gain in gains_by_title.items()
    ]
    if len(clauses) < 2:
        return "".join(clauses)
    return f"{', its '.join(clauses[:-1])}, and its {clauses[-1]}"
