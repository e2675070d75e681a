"""Mean metrics over a study's runs, with intervals and paired tests for correlated runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.evaluation.comparison import (
    Verdict,
    combine_verdicts,
    decide_verdict,
    get_comparison_metrics,
)
from mocat_mlops.evaluation.intervals import (
    Estimate,
    compute_boundary_interval,
    draw_bootstrap_weights,
    flatten_estimates,
)
from mocat_mlops.outcomes.base import Array, Groups, Outcome, Targets
from mocat_mlops.studies.resampling import StudyDesign
from mocat_mlops.training.checkpoints import Checkpoint

RESAMPLE_COUNT = 500
SIGNIFICANCE_LEVEL = 0.05


class Difference(NamedTuple):
    """A mean, with its confidence interval and its two-sided t-test against 0."""

    value: float
    low: float
    high: float
    p: float
    t: float  # `value` divided by its standard error


@dataclass(frozen=True)
class MetricSamples:
    """The values of one metric of one method, by run and by bootstrap resample."""

    by_run: Array
    by_resample: Array  # its mean over the runs, on each bootstrap sample of the patients

    def __sub__(self, other: MetricSamples) -> MetricSamples:
        return MetricSamples(self.by_run - other.by_run, self.by_resample - other.by_resample)


class StudyResult:
    """The metrics of a study. `fits` has each method's records, one per split of `design`."""

    def __init__(
        self, cohort: Cohort, design: StudyDesign, fits: Mapping[str, Sequence[Checkpoint]]
    ) -> None:
        self.cohort = cohort
        self.design = design
        self.fits = fits
        self.outcome = cohort.outcome
        self._is_tested = np.any([split.is_test for split in design.splits], 0)
        # Row 0 is the original sample, and each further row is a bootstrap resample.
        self._weights = np.ones((1 + RESAMPLE_COUNT, len(cohort.samples)))
        self._weights[1:, self._is_tested] = draw_bootstrap_weights(
            cohort.groups[self._is_tested], RESAMPLE_COUNT
        )
        self.metrics = {
            method: self._bootstrap_metrics(records) for method, records in fits.items()
        }

    def _bootstrap_metrics(self, records: Sequence[Checkpoint]) -> dict[str, MetricSamples]:
        """Return the samples of each metric that is defined in at least one of `records`."""
        scores_by_run = []
        with np.errstate(invalid="ignore"):  # A resample may contain no row of a small test set.
            for (metadata, arrays), split in zip(records, self.design.splits, strict=True):
                outcome = Outcome.from_metadata(metadata["outcome"])
                weights = self._weights[:, split.is_test]
                scores_by_run.append(
                    outcome.compute_weighted_metrics(arrays["y"], arrays["test"], weights)[0]
                )
        samples_by_metric = {}
        for name in scores_by_run[0]:
            scores = np.stack([run_scores[name] for run_scores in scores_by_run])
            # For example, a class's precision is undefined in a run that never predicts it.
            is_defined = np.isfinite(scores[:, 0])
            if is_defined.any():
                resampled_scores = np.where(np.isnan(scores), scores[:, :1], scores)[is_defined, 1:]
                samples_by_metric[name] = MetricSamples(scores[:, 0], resampled_scores.mean(0))
        return samples_by_metric

    def _run_t_test(self, samples: MetricSamples) -> Difference:
        """Test the mean of `samples` against 0, allowing for variance of runs and of patients."""
        run_scores = samples.by_run[np.isfinite(samples.by_run)]
        run_count = len(run_scores)
        if not run_count:
            return Difference(np.nan, np.nan, np.nan, 1.0, 0.0)
        mean = run_scores.mean()
        run_variance = run_scores.var(ddof=1) if run_count > 1 else 0.0
        patient_variance = samples.by_resample.var(ddof=1)
        degrees_of_freedom = max(run_count - 1.0, 1.0)
        if self.design.has_one_test_set:
            # Runs that differ only in seed do not reflect patient sampling, so the variances add.
            variance = run_variance / run_count + patient_variance
            patient_count = len(set(self.cohort.groups[self._is_tested]))
            # The Welch-Satterthwaite degrees of freedom.
            run_term = (run_variance / run_count) ** 2 / degrees_of_freedom
            denominator = run_term + patient_variance**2 / (patient_count - 1)
            if denominator:
                degrees_of_freedom = float(variance**2 / denominator)
        else:
            # Nadeau and Bengio (2003), with a lower bound because a few runs may agree by chance.
            test_fraction = np.mean([split.is_test.mean() for split in self.design.splits])
            correction = 1 / run_count + test_fraction / (1 - test_fraction)
            variance = max(run_variance * correction, patient_variance)
        standard_error = np.sqrt(variance)
        margin = stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom) * standard_error
        t_statistic = mean / (max(standard_error, 1e-9 * abs(mean)) or 1)
        p_value = 2 * stats.t.sf(abs(t_statistic), degrees_of_freedom)
        return Difference(
            float(mean),
            float(mean - margin),
            float(mean + margin),
            float(p_value),
            float(t_statistic),
        )

    def estimate_metric(self, method: str, metric: str) -> Estimate | None:
        """Return the mean of `metric` with its interval, or None if `method` has no such metric."""
        if metric not in self.metrics[method]:
            return None
        mean, low, high, *_ = self._run_t_test(self.metrics[method][metric])
        if high - low <= 1e-9 * abs(mean):  # The bootstrap variance of a perfect score is 0.
            return compute_boundary_interval(mean, metric, *self._collect_first_predictions(method))
        metric_spec = self.outcome.metrics[metric]
        return Estimate(mean, max(low, metric_spec.low), min(high, metric_spec.high))

    def _collect_first_predictions(self, method: str) -> tuple[Outcome, Targets, Array, Groups]:
        """Return each tested row once, with the prediction of the first run that tested it."""
        records = self.fits[method]
        test_rows = np.concatenate([np.flatnonzero(split.is_test) for split in self.design.splits])
        unique_rows, first_indices = np.unique(test_rows, return_index=True)
        y = self.concatenate_runs(method, "y")[first_indices]
        predictions = self.concatenate_runs(method, "test")[first_indices]
        outcome = Outcome.from_metadata(records[0].metadata["outcome"])
        return outcome, y, predictions, self.cohort.groups[unique_rows]

    def estimate_difference(self, method: str, reference: str, metric: str) -> Difference:
        """Return `method` minus `reference`, with the interval clipped to the possible range."""
        test = self._run_t_test(self.metrics[method][metric] - self.metrics[reference][metric])
        metric_range = self.outcome.metrics[metric].high - self.outcome.metrics[metric].low
        return test._replace(low=max(test.low, -metric_range), high=min(test.high, metric_range))

    def compare_with_reference(
        self, reference: str, methods: Sequence[str], metric: str
    ) -> dict[str, tuple[Difference, float]]:
        """Return each method's difference from `reference`, and its Holm-adjusted p-value."""
        comparable_methods = [
            method
            for method in methods
            if method != reference
            and metric in self.metrics[method]
            and metric in self.metrics[reference]
        ]
        differences = [
            self.estimate_difference(method, reference, metric) for method in comparable_methods
        ]
        adjusted_p_values = adjust_holm([difference.p for difference in differences])
        comparisons = zip(differences, adjusted_p_values, strict=True)
        return dict(zip(comparable_methods, comparisons, strict=True))

    def compare_methods(self, reference: str, methods: Sequence[str]) -> dict[str, Verdict]:
        """Return each method's verdict against `reference`, by the rule that training uses.

        Each p is adjusted for the number of `methods`, and of the outcome's components.
        """
        sign_pairs = [
            [self._compute_gain_signs(reference, methods, metric) for metric in metric_pair]
            for metric_pair in get_comparison_metrics(self.outcome)
        ]
        return {
            method: combine_verdicts(
                decide_verdict(primary.get(method, 0), absolute.get(method, 0))
                for primary, absolute in sign_pairs
            )
            for method in methods
            if method != reference
        }

    def _compute_gain_signs(
        self, reference: str, methods: Sequence[str], metric: str
    ) -> dict[str, int]:
        """Return 1 for each method that is clearly better in `metric`, and -1 if clearly worse."""
        direction = -1 if self.outcome.metrics[metric].lower_is_better else 1
        return {
            method: direction if difference.value > 0 else -direction
            for method, (difference, p) in self.compare_with_reference(
                reference, methods, metric
            ).items()
            if p < SIGNIFICANCE_LEVEL / len(self.outcome.components)
        }

    def rank_methods(self, methods: Iterable[str]) -> list[str]:
        """Sort by the sum of the components' primary metrics, the best method first."""
        metrics = [primary for primary, _ in get_comparison_metrics(self.outcome)]

        def sum_primary_metrics(method: str) -> float:
            return sum(
                self.average_metric(method, metric)
                for metric in metrics
                if metric in self.metrics[method]
            )

        return sorted(methods, key=lambda method: -sum_primary_metrics(method))

    def summarise_method(self, method: str, prefix: str = "") -> dict[str, float]:
        """Return the estimates of `method`, named with `prefix`, and its mean costs per run."""
        estimates = {}
        for metric in self.metrics[method]:
            if estimate := self.estimate_metric(method, metric):
                estimates[metric] = estimate
        costs = {name: self.average_metadata(method, name) for name in ("candidates", "seconds")}
        return flatten_estimates(estimates, prefix) | costs

    def average_metric(self, method: str, metric: str) -> float:
        """Return the mean of `metric` over the runs in which it is defined."""
        return float(np.nanmean(self.metrics[method][metric].by_run))

    def average_metadata(self, method: str, name: str) -> float:
        """Return the mean over the runs of the metadata entry `name`, such as "seconds"."""
        return float(np.mean([record.metadata[name] for record in self.fits[method]]))

    def concatenate_runs(self, method: str, name: str) -> NDArray[Any]:
        """Return the array `name` of every run, concatenated along the rows."""
        return np.concatenate([record.arrays[name] for record in self.fits[method]])


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's step-down method, in their original order."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(p_values), 0, -1)
    adjusted = np.maximum.accumulate(scaled).clip(max=1)
    return list(adjusted[order.argsort()].tolist())
