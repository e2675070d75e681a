"""A site's stated prevalence: parsing it, and moving a classifier's probabilities to it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.base import Array, ConformalScores, Outcome, OutcomeComponent
from mocat_mlops.outcomes.classification.outcome import PROBABILITY_ROUNDING_ERROR, Classification

AS_IN_TRAINING = "training"
SUM_TOLERANCE = 0.02  # for fractions that were rounded
MIN_FRACTION = 0.001  # A fraction of 0 would need an infinite intercept.

type PrevalenceArgument = float | str | Mapping[str, float]


class Prevalence(NamedTuple):
    class_priors: Array | None  # in the order of the classes; None for the training cohort's mix
    description: str


TRAINING_PREVALENCE = Prevalence(None, "as in the training cohort")


def find_class_component(outcome: Outcome) -> tuple[OutcomeComponent, Classification] | None:
    return outcome.find_component(Classification)


def format_prevalence_usage(outcome: Outcome) -> str:
    """Return the forms of `--prevalence` that a model of `outcome` takes."""
    as_in_training = (
        f"`--prevalence {AS_IN_TRAINING}` if the site's patients are like the training cohort's"
    )
    if not (class_component := find_class_component(outcome)):
        return as_in_training
    _, classification = class_component
    if classification.positive:
        usage = f"`--prevalence FRACTION`, the site's fraction of '{classification.positive}'"
    else:
        pairs = ";".join(f"{name}=FRACTION" for name in classification.classes)
        usage = f"`--prevalence '{pairs}'`"
    return f"{usage}, or {as_in_training}"


def parse_prevalence(argument: PrevalenceArgument, outcome: Outcome) -> Prevalence:
    """`argument` is "training", the positive class's fraction, or each class's fraction.

    One class may be omitted, and then takes the remainder.
    """
    if isinstance(argument, str) and argument.strip().lower() == AS_IN_TRAINING:
        return TRAINING_PREVALENCE
    usage = f"Give {format_prevalence_usage(outcome)}."
    if not (class_component := find_class_component(outcome)):
        raise MocatError(f"prevalence={argument!r} needs classes, not the {outcome}. {usage}")
    _, classification = class_component
    try:
        fraction_by_name = _parse_fractions(argument, classification.positive)
    except (TypeError, ValueError) as error:
        raise MocatError(f"Cannot parse prevalence={argument!r}. {usage}") from error
    class_priors = np.full(classification.output_count, np.nan)
    for name, fraction in fraction_by_name.items():
        if (class_index := classification.encode_labels([name])[0]) < 0:
            classes = format_list(classification.classes, 12)
            raise MocatError(f"prevalence names '{name}', but the model's classes are {classes}.")
        if not 0 <= fraction <= 1:
            raise MocatError(f"prevalence must be a fraction from 0 to 1, got {fraction:g}.")
        class_priors[class_index] = fraction
    if (is_omitted := np.isnan(class_priors)).sum() > 1:
        raise MocatError(f"prevalence={argument!r} omits more than one class. {usage}")
    class_priors[is_omitted] = max(1 - np.nansum(class_priors), 0)
    if not math.isclose(class_priors.sum(), 1, abs_tol=SUM_TOLERANCE):
        raise MocatError(f"The fractions in prevalence must sum to 1, got {class_priors.sum():g}.")
    class_priors /= class_priors.sum()
    pairs = zip(classification.classes, class_priors, strict=True)
    return Prevalence(
        class_priors, format_list((f"{name} {100 * fraction:.3g}%" for name, fraction in pairs), 12)
    )


def _parse_fractions(argument: PrevalenceArgument, positive: str | None) -> dict[str, float]:
    if isinstance(argument, Mapping):
        return {str(name): float(fraction) for name, fraction in argument.items()}
    if isinstance(argument, str) and "=" in argument:
        pairs = (pair.rpartition("=") for pair in argument.split(";") if pair.strip())
        return {name.strip(): float(fraction) for name, _, fraction in pairs}
    if positive is None:
        raise ValueError("a single fraction needs a positive class")
    return {positive: float(argument)}


def apply_intercepts(probabilities: Array, intercepts: Array) -> Array:
    log_probabilities = np.log(probabilities.astype(float).clip(PROBABILITY_ROUNDING_ERROR))
    return np.asarray(special.softmax(log_probabilities + intercepts, axis=1))


def _locate_classification(outcome: Outcome) -> tuple[int, Classification]:
    """Return the index in `outcome.components` of its classification, and that classification."""
    class_component = find_class_component(outcome)
    assert class_component is not None
    component, classification = class_component
    return outcome.components.index(component), classification


def _count_class_sizes(conformal: ConformalScores) -> Array:
    return np.array([max(len(class_scores), 1) for class_scores in conformal], float)


def compute_prior_shift(outcome: Outcome, conformal: ConformalScores, class_priors: Array) -> Array:
    """Return the intercepts, by class, that Bayes' rule gives for a change to `class_priors`.

    `conformal` has one score for each calibration row, and therefore the model's own prior.
    """
    index, _ = _locate_classification(outcome)
    class_sizes = _count_class_sizes(outcome.split_conformal(conformal)[index])
    return np.asarray(np.log(class_priors.clip(MIN_FRACTION) * class_sizes.sum() / class_sizes))


def fit_intercepts(probabilities: Array, class_priors: Array) -> Array:
    """Return the intercepts, by class, with which the mean of `probabilities` is `class_priors`."""
    log_probabilities = np.log(probabilities.astype(float).clip(PROBABILITY_ROUNDING_ERROR))
    targets = class_priors.clip(MIN_FRACTION) / class_priors.clip(MIN_FRACTION).sum()

    def compute_loss_and_gradient(intercepts: Array) -> tuple[float, Array]:
        logits = log_probabilities + intercepts
        loss = special.logsumexp(logits, axis=1).mean() - targets @ intercepts
        return float(loss), special.softmax(logits, axis=1).mean(0) - targets

    solution = optimize.minimize(compute_loss_and_gradient, np.zeros(len(class_priors)), jac=True)
    return np.asarray(solution.x)


def adjust_decision_rules(
    outcome: Outcome, conformal: ConformalScores, intercepts: Array
) -> tuple[Outcome, ConformalScores]:
    """Move the conformal scores and the threshold as `intercepts` move the probabilities.

    This keeps each class's coverage and the sensitivity. It is exact for two classes; with more,
    the other classes are pooled.
    """
    outcomes = [component.outcome for component in outcome.components]
    scores = outcome.split_conformal(conformal)
    index, classification = _locate_classification(outcome)
    outcomes[index], scores[index] = _adjust_class_rules(classification, scores[index], intercepts)
    return outcome.replace_components(outcomes), outcome.join_conformal(scores)


def _adjust_class_rules(
    outcome: Classification, conformal: ConformalScores, intercepts: Array
) -> tuple[Classification, ConformalScores]:
    class_sizes = _count_class_sizes(conformal)

    def adjust_probabilities(probabilities: Array, class_index: int) -> Array:
        weights = np.delete(class_sizes, class_index)
        others = special.logsumexp(np.delete(intercepts, class_index), b=weights / weights.sum())
        log_odds = special.logit(
            probabilities.clip(PROBABILITY_ROUNDING_ERROR, 1 - PROBABILITY_ROUNDING_ERROR)
        )
        return np.asarray(special.expit(log_odds + intercepts[class_index] - others).round(7))

    shifted_scores = [
        adjust_probabilities(np.array(class_scores, float), class_index).tolist()
        for class_index, class_scores in enumerate(conformal)
    ]
    if outcome.threshold is not None and outcome.positive_code is not None:
        threshold = adjust_probabilities(np.array(outcome.threshold), outcome.positive_code)
        outcome = replace(outcome, threshold=float(threshold))
    return outcome, shifted_scores
