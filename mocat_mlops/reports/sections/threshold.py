"""The sections on a binary classifier's threshold, predictive values and net benefit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.decision_curves import compute_class_decision_curves
from mocat_mlops.outcomes.base import Targets, divide_or_nan
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document import html
from mocat_mlops.reports.document.formatting import (
    format_class_name,
    format_estimate,
    format_model_subject,
)
from mocat_mlops.reports.plots import charts
from mocat_mlops.reports.plots.inputs import PlotInputs, get_first_input

TABLE_THRESHOLDS = (0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
TABLE_PREVALENCES = (0.001, 0.01, 0.05, 0.1, 0.2, 0.5)
RATE_TITLES = {"tpr": "Sensitivity", "tnr": "Specificity", "ppv": "PPV", "npv": "NPV"}


def build_threshold_sections(
    y: Targets, models: PlotInputs[Classification], assessment: Assessment
) -> Iterator[html.Section]:
    """Yield the sections on the first of `models`, to which `assessment` belongs."""
    outcome, predictions = get_first_input(models)
    if not outcome.positive or len(set(y)) < 2 or not {"tpr", "tnr"} <= set(assessment.estimates):
        return
    active_threshold = 0.5 if outcome.threshold is None else outcome.threshold
    rates_by_threshold = {
        threshold: replace(outcome, threshold=threshold).compute_metrics(y, predictions)
        for threshold in TABLE_THRESHOLDS
    }
    row_by_threshold = {
        threshold: [
            f"{threshold:g}",
            *(f"{scores[name]:.3f}" if name in scores else "-" for name in RATE_TITLES),
        ]
        for threshold, scores in rates_by_threshold.items()
    }
    row_by_threshold[active_threshold] = [
        f"{active_threshold:.3g}, in use",
        *(format_estimate(assessment.estimates.get(name)) for name in RATE_TITLES),
    ]
    sensitivity = assessment.estimates["tpr"].value
    specificity = assessment.estimates["tnr"].value
    positive = format_class_name(outcome.positive)
    subject = format_model_subject(next(iter(models)))
    text = f"From a probability of {active_threshold:.3g}, {subject} predicts {positive}."
    default_rates = rates_by_threshold[0.5]
    active_rates = outcome.compute_metrics(y, predictions)
    if outcome.threshold is None:
        text += " To set another threshold, train with --sensitivity."
    else:
        text += (
            f" That threshold was set on out-of-fold predictions, for a sensitivity of"
            f" {outcome.sensitivity:g}. Compared with a threshold of 0.5, it takes the sensitivity"
            f" from {default_rates['tpr']:.3f} to {active_rates['tpr']:.3f}, and the specificity"
            f" from {default_rates['tnr']:.3f} to {active_rates['tnr']:.3f}."
        )
    if not np.allclose([sensitivity, specificity], [active_rates["tpr"], active_rates["tnr"]]):
        text += (
            " The row in use has the cross-validated estimates, which are means over resamples."
            " The other figures count each patient's mean out-of-fold prediction."
        )
    table = [
        ["Threshold", *RATE_TITLES.values()],
        *(row_by_threshold[threshold] for threshold in sorted(row_by_threshold)),
    ]
    yield html.Section("The threshold", [text], table)

    prevalence = float(np.mean(y == outcome.positive_code))
    text = (
        f"The predictive values depend on the prevalence of {positive}. Here it is {prevalence:.0%}"
        " of the patients. At the same sensitivity and specificity, elsewhere they would be:"
    )
    risks_by_model = {
        title: model.predictions[:, outcome.positive_code] for title, model in models.items()
    }
    curves = compute_class_decision_curves(y == outcome.positive_code, risks_by_model)
    chart = charts.plot_decision_curves({f"Risk of {positive}": curves})
    caption = f"{charts.DECISION_CURVE_CAPTION} It holds for this prevalence."
    figure = html.Figure("decision", caption, chart)
    yield html.Section(
        "", [text], _build_predictive_value_table(sensitivity, specificity), [figure]
    )


def _build_predictive_value_table(sensitivity: float, specificity: float) -> list[list[str]]:
    prevalences = np.array(TABLE_PREVALENCES)
    true_positives = sensitivity * prevalences
    false_positives = (1 - specificity) * (1 - prevalences)
    predictive_values = {
        "PPV": divide_or_nan(true_positives, true_positives + false_positives),
        "NPV": divide_or_nan(
            1 - prevalences - false_positives, 1 - true_positives - false_positives
        ),
    }
    rows = [
        [name, *("-" if np.isnan(rate) else f"{rate:.3f}" for rate in rates)]
        for name, rates in predictive_values.items()
    ]
    return [["Prevalence", *(f"{100 * prevalence:g}%" for prevalence in prevalences)], *rows]
