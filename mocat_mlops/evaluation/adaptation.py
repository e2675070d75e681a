"""The verdict on an adapted model at its site, against its parent and the null model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mocat_mlops.evaluation.assessment import Assessment, assess_model
from mocat_mlops.evaluation.comparison import (
    Comparison,
    ComponentComparison,
    Verdict,
    compare_models,
    get_interval_sign,
)
from mocat_mlops.outcomes.base import Array, Groups, Outcome, OutcomeComponent, Targets
from mocat_mlops.outcomes.survival.outcome import Survival

MIN_LABELS_FOR_PROD = 20
# Pooling folds that have different calibrations changes the ranking by up to about this much.
NEGLIGIBLE_PRIMARY_GAIN = 0.01
UNTESTED_REASON = f"it has not been tested on {MIN_LABELS_FOR_PROD} labelled patients of its site"


@dataclass(frozen=True)
class AdaptationVerdict:
    comparison: Comparison | None  # of the adapted model with its parent; None without labels
    shortfall: str | None  # why the version may not become prod by itself

    @property
    def verdict(self) -> Verdict:
        return _decide_verdict(self.comparison) if self.comparison else Verdict.INCONCLUSIVE


def assess_adaptation(
    adapted: Assessment,
    parent: Assessment,
    y: Targets,
    groups: Groups,
    components: Sequence[OutcomeComponent],
) -> AdaptationVerdict:
    """Compare the `adapted` model's out-of-fold predictions with its `parent` and the null model.

    `components` are the components that were recalibrated.
    """
    comparison = compare_models(adapted, parent)
    if _decide_verdict(comparison) is Verdict.MIXED:
        return AdaptationVerdict(comparison, "in one metric it is clearly worse than its parent")
    shortfalls = [
        _check_against_null_model(component, y, adapted.predictions, groups)
        for component in adapted.outcome.components
        if component.suffix in {recalibrated.suffix for recalibrated in components}
    ]
    # As in training, one component that beats the null model is enough.
    return AdaptationVerdict(comparison, shortfalls[0] if all(shortfalls) else None)


def assess_out_of_fold(
    adapted: Outcome,
    y: Targets,
    predictions: Array,
    absolute_predictions: Array,
    groups: Groups,
    coverage: float,
) -> Assessment:
    """Assess `predictions`, but take survival's absolute metrics from `absolute_predictions`.

    Those include each fold's own baseline hazard, whose differences would distort the ranking.
    """
    assessment = assess_model(adapted, y, predictions, groups, (), coverage)
    match = adapted.find_component(Survival)
    if not match:
        return assessment
    component, survival = match
    absolute = assess_model(adapted, y, absolute_predictions, groups, (), coverage)
    names = {
        adapted.get_metric_name(component, survival.absolute_metric),
        "calibration_intercept" + component.suffix,
    }

    def merge_metrics[Value](
        base: Mapping[str, Value], overrides: Mapping[str, Value]
    ) -> dict[str, Value]:
        return {**base, **{name: overrides[name] for name in names & overrides.keys()}}

    return replace(
        assessment,
        estimates=merge_metrics(assessment.estimates, absolute.estimates),
        diagnostics=merge_metrics(assessment.diagnostics, absolute.diagnostics),
        resampled=merge_metrics(assessment.resampled, absolute.resampled),
    )


def _decide_verdict(comparison: Comparison) -> Verdict:
    """Apply `Comparison.verdict`, with the absolute gain as primary where the ranking is unchanged.

    Recalibration improves only the absolute predictions.
    """

    def select_primary_gain(component: ComponentComparison) -> ComponentComparison:
        gain = component.primary_gain
        if gain and get_interval_sign(gain) and abs(gain.value) > NEGLIGIBLE_PRIMARY_GAIN:
            return component
        return replace(component, primary_gain=component.absolute_gain)

    return Comparison(tuple(map(select_primary_gain, comparison.components))).verdict


def _check_against_null_model(
    component: OutcomeComponent, y: Targets, predictions: Array, groups: Groups
) -> str | None:
    """Return why the site's patients alone do not show that `component` beats the null model."""
    has_label, observed_y = component.select_labelled_rows(y)
    patient_count = len(set(groups[has_label]))
    if patient_count < MIN_LABELS_FOR_PROD:
        return UNTESTED_REASON
    scores = component.outcome.compute_conformal_scores(
        observed_y, predictions[has_label, component.column_slice]
    )
    return component.outcome.check_against_null_model(scores, patient_count)
