"""Decision curves: the net benefit of treating the patients whose risk reaches a threshold."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.evaluation.patient_data import MIN_REPORTED_PATIENTS
from mocat_mlops.evaluation.survival_statistics import is_followed_to
from mocat_mlops.outcomes.base import Array, Targets
from mocat_mlops.outcomes.survival.metrics import compute_horizon_weights, estimate_kaplan_meier
from mocat_mlops.outcomes.survival.targets import drop_strata, has_delayed_entry

THRESHOLDS = np.arange(1, 91) / 100
MIN_LAST_THRESHOLD = 0.1


class DecisionCurves(NamedTuple):
    thresholds: Array
    by_model: Mapping[str, Array]  # the net benefit at each threshold; NaN where it is undefined
    event_risk: float  # of all patients

    @property
    def treat_all(self) -> Array:
        return _compute_benefit(self.event_risk, 1 - self.event_risk, self.thresholds)


def _select_thresholds(risks_by_model: Mapping[str, Array]) -> Array:
    """Return the `THRESHOLDS` up to the last at which a model treats more than a few patients."""
    limits = (np.sort(risks)[-MIN_REPORTED_PATIENTS:][0] for risks in risks_by_model.values())
    return THRESHOLDS[: np.searchsorted(THRESHOLDS, max(MIN_LAST_THRESHOLD, *limits), "right")]


def _compute_benefit(
    true_positives: Array | float, false_positives: Array | float, thresholds: Array
) -> Array:
    """Return the net benefit (Vickers and Elkin 2006). Both counts are per patient."""
    return np.asarray(true_positives - false_positives * thresholds / (1 - thresholds))


def compute_net_benefit(is_positive: NDArray[np.bool_], risks: Array, thresholds: Array) -> Array:
    is_treated = risks >= thresholds[:, None]
    true_positives = (is_treated & is_positive).mean(1)
    return _compute_benefit(true_positives, is_treated.mean(1) - true_positives, thresholds)


def compute_class_decision_curves(
    is_positive: NDArray[np.bool_], risks_by_model: Mapping[str, Array]
) -> DecisionCurves:
    thresholds = _select_thresholds(risks_by_model)
    benefits = {
        title: compute_net_benefit(is_positive, risks, thresholds)
        for title, risks in risks_by_model.items()
    }
    return DecisionCurves(thresholds, benefits, float(is_positive.mean()))


def compute_survival_net_benefit(
    y: Targets, risks: Array, thresholds: Array, horizon: float
) -> Array:
    """Return the net benefit for an event by `horizon` (Vickers et al. 2008).

    The event risk of the treated is their Kaplan-Meier estimate. The result is NaN where their
    follow-up ends before `horizon`.
    """
    ranked_y = y[np.argsort(-risks)]
    is_treated = risks >= thresholds[:, None]
    counts, count_indices = np.unique(is_treated.sum(1), return_inverse=True)
    event_risks = np.array(
        [_compute_event_probability(ranked_y[:count], horizon) for count in counts]
    )
    weights: Array = np.ones(len(y))
    if has_delayed_entry(y):  # Patients of high risk are less likely to survive until entry.
        weights = compute_horizon_weights(drop_strata(y), np.array([horizon]))[:, 0]
    treated_fractions = is_treated @ weights / len(y)
    true_positives = event_risks[count_indices] * treated_fractions
    return _compute_benefit(true_positives, treated_fractions - true_positives, thresholds)


def _compute_event_probability(y: Targets, horizon: float) -> float:
    if not len(y):
        return 0.0
    if not is_followed_to(y, horizon):
        return np.nan
    return float(1 - estimate_kaplan_meier(y, np.array([horizon]))[0])


def compute_survival_decision_curves(
    y: Targets, risks_by_model: Mapping[str, Array], horizon: float
) -> DecisionCurves:
    """`risks_by_model` has each row's predicted probability of an event by `horizon`."""
    thresholds = _select_thresholds(risks_by_model)
    benefits = {
        title: compute_survival_net_benefit(y, risks, thresholds, horizon)
        for title, risks in risks_by_model.items()
    }
    return DecisionCurves(thresholds, benefits, _compute_event_probability(y, horizon))
