"""The `benchmark` job: compare several methods on the same test sets."""

from pathlib import Path

from mocat_mlops.jobs.common.method_comparison import MethodComparison
from mocat_mlops.jobs.common.study_runner import PublishedReport
from mocat_mlops.reports.benchmark import build_benchmark_report
from mocat_mlops.studies.method_fit import Method
from mocat_mlops.studies.methods import choose_methods


def run_benchmark(
    comparison: MethodComparison, method_names: str, output: Path | None
) -> PublishedReport:
    """Fit the methods that the comma-separated `method_names` lists, and publish their report."""
    methods = [Method(name, name) for name in choose_methods(method_names, comparison.cohort)]
    with comparison.open_study("benchmark", methods, methods=method_names) as study:
        return study.publish_results(build_benchmark_report(comparison.fit(study, methods)), output)
