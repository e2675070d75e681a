"""The section and the sentences on a cohort's missing values and drift."""

from collections.abc import Iterator, Mapping

from mocat_mlops.errors import format_count
from mocat_mlops.reports.document.formatting import capitalise_first, format_number, join_words
from mocat_mlops.reports.document.html import Section
from mocat_mlops.scoring.drift_summary import FileDrift


def build_input_section(drifts: Mapping[str, FileDrift]) -> Section:
    header = ["", "View", "Rows", "Without it", "Imputed", "Far rows", "Median distance", "Shift"]
    rows = [
        [
            label,
            view,
            f"{metrics['rows']:,.0f}",
            f"{metrics['absent_rows']:,.0f}",
            f"{metrics.get('imputed_share', 0):.1%}",
            f"{metrics['far_rows']:,.0f}",
            format_number(metrics.get("median_distance")),
            format_number(metrics.get("shift")),
        ]
        for label, drift in drifts.items()
        for view, metrics in drift.metrics.items()
    ]
    text = (
        "A typical patient's distance is about 1. The shift is a typical feature's, in standard"
        " deviations, as the model sees it after clipping outliers. It is 0 where a mix of"
        " patients explains the view's means."
    )
    return Section("The input", [text], [header, *rows])


def describe_imputation(drift: FileDrift) -> str:
    clauses = []
    for view, metrics in drift.metrics.items():
        if fraction := metrics.get("imputed_share"):
            clauses.append(f"{max(fraction, 0.001):.1%} of the values of '{view}' were imputed")
        if absent_count := int(metrics["absent_rows"]):
            clauses.append(f"'{view}' is absent from {format_count(absent_count, 'row')}")
    return f"{capitalise_first(join_words(clauses, 12))}." if clauses else "Nothing was imputed."


def describe_drift(drift: FileDrift) -> Iterator[str]:
    if drift.rejections:
        yield "Scoring would refuse this cohort, so the metrics are those of --force."
        yield from drift.rejections.values()
    if drift.shifts:
        yield drift.describe_shifts()
    outlier_counts = [
        f"{metrics['far_rows']:,.0f} in '{view}'"
        for view, metrics in drift.metrics.items()
        if metrics["far_rows"] and view not in drift.rejections
    ]
    if not (drift.rejections or drift.shifts):
        yield "No view was found to have drifted."
    if outlier_counts:
        yield f"Rows far from the training data: {join_words(outlier_counts, 12)}."
