"""`mocat data check`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mocat_mlops.cli.common import Command, echo_table
from mocat_mlops.cli.options import check_inputs_not_overwritten, parse_optional_path
from mocat_mlops.errors import format_count
from mocat_mlops.reports.document.formatting import capitalise_first

if TYPE_CHECKING:
    from mocat_mlops.data.core.cohort import Cohort

MAX_VIEW_COMBINATIONS = 8


@click.command(cls=Command)
@click.argument("dataset", metavar="PATH")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="",
    callback=parse_optional_path,
    help="A CSV file that lists every sample that is left out, duplicated or probably swapped.",
)
def check(dataset: str, output: Path | None) -> None:
    """Show how a directory, manifest or catalogue cohort is parsed, and what looks wrong.

    It fails if the files, the labels or the split would stop a training. Nothing is logged.
    """
    from mocat_mlops.data.core.pooled_cohorts import build_pooling_table, format_pooling_notes
    from mocat_mlops.data.loaders.cohort_loader import open_cohort
    from mocat_mlops.data.quality.accounting import (
        build_samples_table,
        check_samples,
        list_sample_findings,
    )
    from mocat_mlops.data.quality.audit import list_findings
    from mocat_mlops.data.quality.training_checks import check_trainable
    from mocat_mlops.data.split import choose_split
    from mocat_mlops.scoring.writers import check_output_path, write_file

    if output:
        check_inputs_not_overwritten(dataset, output)
        check_output_path(output)
    cohort = open_cohort(dataset)
    sample_count = len(cohort.samples)
    group_count = len(set(cohort.groups))
    size_description = format_count(sample_count, "labelled sample")
    if group_count < sample_count:
        size_description += f" in {format_count(group_count, 'group')}"
    click.echo(f"{cohort.title}: {size_description}\n")
    if cohort.pooled_cohorts:
        echo_table(build_pooling_table(cohort.pooled_cohorts))
        click.echo()
    _echo_views(cohort)
    _echo_view_combinations(cohort)
    click.echo()
    _echo_outcomes(cohort)
    if cohort.clinical_views:
        click.echo(f"\nClinical, so not shrunk like omics: {', '.join(cohort.clinical_views)}.")
    warnings = [*list_sample_findings(cohort), *list_findings(cohort)]
    for title, lines in (
        ("Cohorts", format_pooling_notes(cohort.pooled_cohorts)),
        ("Samples", cohort.notes),
        ("Looks wrong", warnings),
    ):
        if lines:
            click.echo("\n".join([f"\n{title}:", *(f"  {line}" for line in lines)]))
    if output:
        write_file(build_samples_table(cohort), output)
        click.echo(f"\nThe samples that are left out or related are listed in {output}.")
    elif cohort.related or cohort.exclusions:
        click.echo("\nTo list every sample that is left out or related, add --output FILE.csv.")
    check_samples(cohort)
    split = choose_split(cohort, seed=0)
    check_trainable(cohort, split.is_test)
    if not warnings:
        click.echo("\nLooks wrong:\n  Nothing.")
    test_count = int(split.is_test.sum())
    validation = (
        f"test on {test_count:,} ({split.description})" if test_count else "to cross-validate"
    )
    click.echo(f"\nReady to train on {sample_count - test_count:,} samples, and {validation}.")


def _echo_outcomes(cohort: Cohort) -> None:
    """Print the class counts of each classification outcome, and the range of each other one."""
    from mocat_mlops.outcomes.classification.outcome import Classification

    for component in cohort.outcome.components:
        outcome = component.outcome
        _, y = component.select_labelled_rows(cohort.y)
        if isinstance(outcome, Classification):
            echo_table([["class", "samples"], *sorted(Counter(outcome.assign_strata(y)).items())])
        elif len(y):
            first_column = y.reshape(len(y), -1)[:, 0]
            value_range = f"from {first_column.min():.6g} to {first_column.max():.6g}"
            title = capitalise_first(str(outcome))
            summary = outcome.summarise_targets(y)
            click.echo(f"{title}: {format_count(len(y), 'sample')}, {value_range}; {summary}.")


def _echo_views(cohort: Cohort) -> None:
    """Print a table of each view's size, missing fraction, range and transform, and its source."""
    import numpy as np

    from mocat_mlops.data.core.value_scale import choose_transform

    rows: list[list[object]] = []
    view_slices = cohort.schema.slices.items()
    for (view, column_slice), has_view in zip(
        view_slices, cohort.compute_view_mask().T, strict=True
    ):
        values = cohort.values[:, column_slice]
        coding = cohort.schema.get_coding(view)
        feature_minima = np.fmin.reduce(values)
        feature_maxima = np.fmax.reduce(values)
        cell_count = has_view.sum() * values.shape[1]
        missing_fraction = 1 - np.count_nonzero(values == values) / cell_count  # NaN != NaN
        transform = choose_transform(cohort.get_settings(view), values, bool(coding.levels))
        feature_description = f"{values.shape[1]:,}"
        if coding.levels:
            feature_description += f" ({len(coding.levels)} categorical)"
        constant_count = np.count_nonzero(~(feature_maxima > feature_minima))
        rows.append(
            [
                view,
                f"{has_view.sum():,}",
                feature_description,
                f"{constant_count:,}",
                f"{missing_fraction:.1%}",
                f"{np.nanmin(feature_minima):,.6g} to {np.nanmax(feature_maxima):,.6g}",
                transform,
            ]
        )
    echo_table(
        [["view", "samples", "features", "constant", "missing", "values", "transform"], *rows]
    )
    if origin_rows := [[view, origin] for view, origin in cohort.origins.items() if origin]:
        click.echo()
        echo_table([["view", "read from"], *origin_rows])


def _echo_view_combinations(cohort: Cohort) -> None:
    """Print the sample count of each of the most frequent combinations of views."""
    views = list(cohort.schema.views)
    pattern_counts = Counter(map(tuple, cohort.compute_view_mask().tolist())).most_common()

    def describe_pattern(pattern: tuple[bool, ...]) -> str:
        absent_views = [view for view, has_view in zip(views, pattern, strict=True) if not has_view]
        return f"all but {', '.join(absent_views)}" if absent_views else "every view"

    rows = [
        [f"{count:,}", describe_pattern(pattern)]
        for pattern, count in pattern_counts[:MAX_VIEW_COMBINATIONS]
    ]
    if remaining_count := sum(count for _, count in pattern_counts[MAX_VIEW_COMBINATIONS:]):
        rows.append([f"{remaining_count:,}", "other combinations"])
    click.echo()
    echo_table([["samples", "have"], *rows])
