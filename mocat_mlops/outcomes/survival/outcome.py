"""The survival outcome. `targets.py` describes `y`: time, event, and optionally entry and stratum.

The prediction is a risk, which is a log hazard ratio. Survival probabilities are computed from it
and one baseline hazard, which pools the sites, because a new patient need not be from one of them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.errors import MocatError, format_count
from mocat_mlops.outcomes import base
from mocat_mlops.outcomes.base import (
    Array,
    ConformalScores,
    Groups,
    Labels,
    Metric,
    NullGains,
    OutputTable,
    Targets,
)
from mocat_mlops.outcomes.continuous import ContinuousOutcome
from mocat_mlops.outcomes.rounding import format_quantile
from mocat_mlops.outcomes.survival import concordance, cox, metrics, targets
from mocat_mlops.outcomes.survival.horizons import (
    compute_horizon_metrics,
    describe_metrics,
    list_default_horizons,
)
from mocat_mlops.outcomes.survival.knots import round_down_time, select_knots
from mocat_mlops.outcomes.survival.time_units import DAYS_PER_UNIT, infer_time_unit

MIN_EVENTS = 10
LOW_EVENT_COUNT = 30  # A cohort with fewer events gets a warning.
RISK_GROUPS = ("low", "intermediate", "high")
# On another cohort, the horizon is at most the time at which this many were still at risk.
MIN_AT_RISK = 10
MIN_AT_RISK_FRACTION = 0.1
# Uno's C and the Brier score stop at the time at which this fraction is still at risk.
HORIZON_AT_RISK_FRACTION = 0.2
BRIER_TIME_FRACTIONS = np.linspace(0.1, 1, 19)  # of that horizon
MAX_EVENT_RATIO = 1.5  # of observed to expected events
MAX_CALIBRATION_SLOPE = 20  # in absolute value; the bound of the search
OVERALL_METRICS = {
    "c_index": Metric("Harrell's C"),
    "uno_c": Metric("Uno's C"),
    "integrated_brier": Metric("integrated Brier score", lower_is_better=True),
    "cox_loss": Metric("Cox loss", -math.inf, math.inf, lower_is_better=True),
}


@dataclass(frozen=True)
class Survival(ContinuousOutcome):
    time: str  # the name of the time column
    event: str  # the name of the event column
    codes: Sequence[str] = ()  # the values of `event` that mean an event; empty for 1 or true
    horizon: float = 1  # of the metrics
    times: Sequence[float] = (0, 1)  # ascending, up to the longest that the follow-up supports
    hazards: Sequence[float] = (0, 0)  # the cumulative baseline hazard at `times`
    risk_thresholds: Sequence[float] = (0, 0)  # between the risk groups
    output_horizons: Sequence[float] = ()  # the times that have a survival column
    time_unit: str = ""  # a key of `DAYS_PER_UNIT`; empty if undeclared
    entry: str = ""  # the name of the entry column; empty without delayed entry
    metric_horizons: Sequence[float] = ()  # the times that have `HORIZON_METRICS`

    kind = "survival"
    loss_metric = "cox_loss"
    linear_model_title = "Cox regression"

    def __str__(self) -> str:
        codes = f" ({' or '.join(self.codes)})" if self.codes else ""
        return f"survival outcome {self.time} and {self.event}{codes}"

    @property
    def label_columns(self) -> Sequence[str]:
        return [self.time, self.event, *filter(None, [self.entry])]

    @property
    def resolved_time_unit(self) -> str:
        """`time_unit`, or else the unit that the time column's name states; empty if unknown."""
        return self.time_unit or infer_time_unit(self.time)

    def get_task_key(self) -> list[Any]:
        return [{self.kind: [self.time.casefold(), self.event.casefold(), *self.codes]}]

    def get_comparison_key(self) -> object:
        """Ignore the column names, because the test cohort's manifest gives its own."""
        return self.kind

    @property
    def max_horizon(self) -> float:
        return self.times[-1]

    def get_run_params(self) -> dict[str, str]:
        params = {"metric_horizon": f"{self.horizon:g}", "longest_horizon": f"{self.times[-1]:g}"}
        optional_params = {
            "time_unit": self.time_unit,
            "entry": self.entry,
            "horizons": " ".join(f"{horizon:g}" for horizon in self.metric_horizons),
        }
        return params | {name: value for name, value in optional_params.items() if value}

    def fit_targets(self, y: Targets) -> Self:
        targets.check_targets(y)
        if not len(y) or not y[:, 0].max():
            return self
        times = select_knots(y)
        follow_up = float(np.quantile(y[:, 0], 1 - HORIZON_AT_RISK_FRACTION, method="lower"))
        horizon = min(round_down_time(follow_up, y), times[-1]) or times[-1]
        return replace(self, horizon=horizon, times=times).fit_thresholds(y, np.zeros((len(y), 1)))

    def with_supported_horizon(self, y: Targets) -> Self:
        """Shorten `horizon` to a time at which enough of the rows of `y` are still at risk."""
        if not len(y):
            return self
        at_risk_count = max(min(MIN_AT_RISK, len(y) // 2), int(MIN_AT_RISK_FRACTION * len(y)), 1)
        longest = float(np.sort(y[:, 0])[-at_risk_count])
        if not 0 < longest < self.horizon:
            return self
        return replace(self, horizon=round_down_time(longest, y))

    def with_metric_horizons(self, horizons: Sequence[float], y: Targets) -> Self:
        follow_up = float(y[:, 0].max(initial=0))
        for horizon in horizons:
            if not (0 < horizon <= self.max_horizon and horizon < follow_up):
                limit = f"up to {self.max_horizon:g}"
                if follow_up <= self.max_horizon:
                    limit = f"below {follow_up:g}"
                raise self._build_horizon_error(horizon, limit)
        if not horizons:
            limit_time = self.with_supported_horizon(y).horizon
            candidates = self.metric_horizons or [
                horizon
                for horizon in list_default_horizons(self.resolved_time_unit)
                if (y[y[:, 0] <= horizon, 1]).sum() >= MIN_EVENTS and horizon <= limit_time
            ]
            horizons = [horizon for horizon in candidates if horizon < follow_up] or [limit_time]
        return replace(self, metric_horizons=sorted(set(map(float, horizons))))

    def _build_horizon_error(self, horizon: float, limit: str) -> MocatError:
        unit = f" ({self.resolved_time_unit})" if self.resolved_time_unit else ""
        return MocatError(
            f"The horizon {horizon:g} is outside what the follow-up supports. Give one above 0 and"
            f" {limit}, in the units of '{self.time}'{unit}."
        )

    def with_time_unit(self, time_unit: str) -> Self:
        """Express the stored times in `time_unit`, if both it and this outcome's unit are known."""
        if not (time_unit and self.resolved_time_unit) or time_unit == self.resolved_time_unit:
            return self
        factor = DAYS_PER_UNIT[self.resolved_time_unit] / DAYS_PER_UNIT[time_unit]
        return replace(
            self,
            time_unit=time_unit,
            horizon=self.horizon * factor,
            times=[time * factor for time in self.times],
            metric_horizons=[horizon * factor for horizon in self.metric_horizons],
        )

    def fit_thresholds(self, y: Targets, predictions: Array) -> Self:
        risk = predictions[:, 0].astype(float)
        hazards = cox.compute_baseline_hazard(y, risk, np.array(self.times))
        fractions = np.linspace(0, 1, len(RISK_GROUPS) + 1)[1:-1]
        # Hazen's tertiles always lie between two patients' risks.
        thresholds = np.quantile(risk, fractions, method="hazen").round(4)
        return replace(
            self,
            hazards=base.round_significant(hazards),  # type: ignore[arg-type]
            risk_thresholds=thresholds.tolist(),
        )

    def refit_risk_groups(self, y: Targets, predictions: Array) -> Self:
        return replace(self, risk_thresholds=self.fit_thresholds(y, predictions).risk_thresholds)

    def _check_recalibration_labels(self, y: Targets, groups: Groups) -> str | None:
        event_count = self.count_events(y, groups)
        if event_count < MIN_EVENTS:
            return f"only {format_count(event_count, 'event')}, and {MIN_EVENTS} are needed"
        return None

    def update_for_site(self, y: Targets, predictions: Array) -> Self:
        """Rescale the baseline hazard, keeping its shape and times, and refit the risk groups."""
        hazards = np.array(self.hazards) * self.estimate_hazard_ratio(y, predictions)
        updated = self.refit_risk_groups(y, predictions)
        rounded_hazards = base.round_significant(hazards)
        return replace(updated, hazards=rounded_hazards)  # type: ignore[arg-type]

    def compute_update_offset(
        self, y: Targets, predictions: Array, is_training: NDArray[np.bool_]
    ) -> float:
        """Return the log of the `is_training` rows' hazard ratio over that of all rows."""
        training_ratio = self.estimate_hazard_ratio(y[is_training], predictions[is_training])
        return float(np.log(training_ratio / self.estimate_hazard_ratio(y, predictions)))

    def estimate_hazard_ratio(self, y: Targets, predictions: Array) -> float:
        """Return observed over expected events, shrunk to 1 by the James-Stein factor.

        The factor is the fraction of their squared difference that exceeds the Poisson variance.
        """
        observed, expected = self.count_observed_and_expected_events(y, predictions)
        squared_difference = (observed - expected) ** 2
        if not 0 < expected < squared_difference:
            return 1.0
        return 1 + (observed / expected - 1) * (1 - expected / squared_difference)

    def count_observed_and_expected_events(
        self, y: Targets, predictions: Array
    ) -> tuple[float, float]:
        """Both counts are up to `max_horizon`."""
        hazard_ratios = np.exp(predictions[:, 0].astype(float).clip(max=50))
        entries = targets.get_entries(y)
        entry_hazards = np.interp(entries, self.times, self.hazards) * (entries > 0)
        expected = hazard_ratios @ (np.interp(y[:, 0], self.times, self.hazards) - entry_hazards)
        return float(y[y[:, 0] <= self.max_horizon, 1].sum()), float(expected)

    def encode_labels(self, labels: Labels) -> Targets:
        """Keep the labels' own entry cell, because a model and its test cohort may differ in it."""
        return base.parse_numeric_labels(labels, base.count_label_cells(labels, 2))

    def attach_sites(self, y: Targets, sites: Groups) -> Targets:
        return targets.stratify_by_site(y, sites)

    def assign_strata(self, y: Targets) -> NDArray[np.str_]:
        return np.where(y[:, 1] > 0, "event", "censored")

    @property
    def required_strata(self) -> Sequence[str]:
        return ["event"]

    def summarise_targets(self, y: Targets, deidentify: bool = False) -> str:
        event_count = int(y[:, 1].sum())
        median = format_quantile(y[:, 0], 0.5, deidentify)
        qualifier = "about " if deidentify else ""
        return (
            f"{format_count(event_count, 'event')} and {len(y) - event_count:,} censored,"
            f" with a median observed time of {qualifier}{median} {self.resolved_time_unit}"
        ).rstrip()

    def count_events(self, y: Targets, groups: Groups) -> int:
        return len(set(groups[y[:, 1] > 0]))

    def check_trainable(self, y: Targets, groups: Groups) -> None:
        event_count = self.count_events(y, groups)
        if event_count < MIN_EVENTS:
            raise MocatError(
                f"Too few events: '{self.event}' has {event_count} among the training patients,"
                f" and a survival model needs {MIN_EVENTS}. Check that 1 is the event and 0 is"
                " censored."
            )
        if np.ptp(y[:, 0]) == 0:
            raise MocatError(
                f"'{self.time}' is constant: every training sample has {y[0, 0]:g}. Check the"
                f" column; or to predict '{self.event}' as classes, name it as `column`."
            )

    def get_label_warnings(self, y: Targets) -> list[str]:
        warnings = []
        event_count = int(y[:, 1].sum())
        if event_count < LOW_EVENT_COUNT:
            count_text = format_count(event_count, "event")
            warnings.append(f"Only {count_text}, too few for the metrics to be reliable.")
        early_times = y[(y[:, 1] > 0) & (y[:, 0] < np.median(targets.get_entries(y))), 0]
        at_risk_count = int(targets.count_at_risk(y, early_times).min(initial=MIN_AT_RISK))
        if at_risk_count < MIN_AT_RISK:
            warnings.append(
                f"Because of the delayed entry '{self.entry}', an early event has only"
                f" {format_count(at_risk_count, 'patient')} at risk, which makes every survival"
                " probability imprecise. The risks are not affected. Consider a later origin for"
                " the time."
            )
        return warnings

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return OVERALL_METRICS | describe_metrics(self.metric_horizons, self.resolved_time_unit)

    @property
    def headline_metrics(self) -> Sequence[Sequence[str]]:
        return [("c_index", "uno_c", "integrated_brier")]

    @property
    def chance_level(self) -> tuple[str, float]:
        return "c_index", 0.5

    def predict_survival(self, predictions: Array, times: Array) -> Array:
        """Return the probability of surviving to each of `times`, [rows, times]."""
        hazard_ratios = np.exp(predictions.astype(float).clip(max=50))
        return np.asarray(np.exp(-hazard_ratios * np.interp(times, self.times, self.hazards)))

    def assign_risk_groups(self, predictions: Array) -> NDArray[np.intp]:
        """Return each row's index into `RISK_GROUPS`."""
        return np.searchsorted(self.risk_thresholds, predictions[:, 0])

    def compute_losses(self, y: Targets, predictions: Array) -> Array:
        return cox.get_risk_sets(y).compute_row_contributions(predictions[:, 0])

    def compute_null_prediction(self, y: Targets) -> Array:
        return np.zeros(1)

    def compute_subset_null_prediction(self, subset_y: Targets, cohort_y: Targets) -> Array:
        """Return the risk relative to the cohort: log((observed + 0.5) / (expected + 0.5))."""
        subset_time, cohort_time = (
            (y[:, 0] - targets.get_entries(y)).sum() for y in (subset_y, cohort_y)
        )
        expected_events = subset_time * cohort_y[:, 1].sum() / max(cohort_time, 1e-30)
        return np.log([(subset_y[:, 1].sum() + 0.5) / (expected_events + 0.5)])

    def is_loss_defined(self, y: Targets) -> bool:
        return bool((y[:, 1] > 0).any())

    def compute_losses_by_metric(self, y: Targets, predictions: Array) -> dict[str, Array]:
        """Add the Brier score, because the Cox loss does not depend on the baseline hazard."""
        return {
            self.loss_metric: self.compute_losses(y, predictions),
            "integrated_brier": self.compute_brier_losses(y, predictions),
        }

    def compute_null_gains(self, y: Targets, predictions: Array) -> NullGains | None:
        """Use the integrated Brier score, because the Cox loss depends only on relative risks."""
        null_losses = self.compute_brier_losses(y, None)
        row_gains = null_losses - self.compute_brier_losses(y, predictions)
        if np.isnan(row_gains).any():
            return None
        return NullGains("integrated_brier", float(null_losses.mean()), row_gains)

    @property
    def intercept_tolerance(self) -> float:
        return math.log(MAX_EVENT_RATIO)

    def compute_brier_losses(self, y: Targets, predictions: Array | None) -> Array:
        """Return each row's integrated Brier score, or NaN if the follow-up is too short.

        With `predictions` None, every row is given the Kaplan-Meier curve of `y`.
        """
        times = self.horizon * BRIER_TIME_FRACTIONS
        times = times[times < y[:, 0].max()]  # These rows cannot score a later time.
        survival = None if predictions is None else self.predict_survival(predictions, times)
        scores = metrics.compute_brier_scores(y, survival, times)
        scores = scores[:, ~np.isnan(scores).any(0)]  # Delayed entry may leave a time uncovered.
        if scores.shape[1] < 2:
            return np.full(len(y), np.nan)
        return np.asarray(np.trapezoid(scores) / (scores.shape[1] - 1))

    def compute_weighted_metrics(
        self, y: Targets, predictions: Array, weights: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        risk = predictions[:, 0]
        c_index, uno_c = concordance.compute_concordances(y, risk, weights, self.horizon)
        brier_losses = self.compute_brier_losses(y, predictions)
        row_losses = np.stack([brier_losses, self.compute_losses(y, predictions)])
        mean_losses = base.divide_or_nan(row_losses @ weights.T, weights.sum(1))
        scores = dict(zip(OVERALL_METRICS, (c_index, uno_c, *mean_losses), strict=True))
        if self.metric_horizons:
            survival = self.predict_survival(predictions, np.array(self.metric_horizons))
            scores |= compute_horizon_metrics(y, risk, survival, self.metric_horizons, weights)
        return scores, {}

    def compute_diagnostics(self, y: Targets, predictions: Array) -> dict[str, float]:
        risk = predictions[:, 0].astype(float)
        observed, expected = self.count_observed_and_expected_events(y, predictions)
        if not (observed and expected and np.ptp(risk) > 1e-6):
            return {}
        slope = cox.fit_slope(y, risk, -MAX_CALIBRATION_SLOPE, MAX_CALIBRATION_SLOPE)
        slope_metric = {"calibration_slope": slope} if abs(slope) < MAX_CALIBRATION_SLOPE else {}
        return slope_metric | {"calibration_intercept": math.log(observed / expected)}

    def with_horizons(self, horizons: Sequence[float]) -> Self:
        unsupported = [horizon for horizon in horizons if not 0 < horizon <= self.times[-1]]
        if unsupported:
            raise self._build_horizon_error(unsupported[0], f"up to {self.max_horizon:g}")
        return replace(self, output_horizons=tuple(dict.fromkeys(map(float, horizons))))

    @property
    def output_columns(self) -> dict[str, type]:
        survival_columns = {f"survival_{horizon:.15g}": float for horizon in self.output_horizons}
        return {"risk": float, "risk_group": str, "median_survival": float, **survival_columns}

    @property
    def usage_notes(self) -> Sequence[str]:
        return [
            "`risk` is the log of a hazard ratio, so higher is worse. The risk groups are thirds of"
            " the patients that it was trained on, or last recalibrated on.",
            f"`--horizon` gives survival at any time up to {self.times[-1]:g}, in"
            f" {self.resolved_time_unit or 'the units of training'}. `median_survival` is empty"
            " where it is later than that.",
        ]

    def format_output_columns(
        self, predictions: Array, confidence: Array, conformal: ConformalScores, coverage: float
    ) -> list[list[Any]]:
        median_hazards = math.log(2) * np.exp(-predictions[:, 0].astype(float).clip(-50))
        # The median is the time at which the baseline hazard reaches `median_hazards`.
        medians = np.interp(median_hazards, self.hazards, self.times, right=np.nan)
        return [
            predictions[:, 0].astype(float).round(7).tolist(),
            np.array(RISK_GROUPS)[self.assign_risk_groups(predictions)].tolist(),
            base.round_significant(medians),
            *self.predict_survival(predictions, np.array(self.output_horizons)).T.round(7).tolist(),
        ]

    def parse_output_columns(self, table: OutputTable) -> Array:
        return np.array(table["risk"], float)[:, None]

    def summarise_batch(self, table: OutputTable) -> dict[str, float]:
        group_sizes = Counter(table["risk_group"])
        counts = {f"risk_group.{name}": group_sizes[name] for name in RISK_GROUPS}
        return {"rows_without_prediction": group_sizes[None], **counts}
