"""`mocat evaluate`."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mocat_mlops.cli.common import Command, echo_table, make_device_option, make_horizon_option
from mocat_mlops.cli.options import check_inputs_not_overwritten, output_option
from mocat_mlops.cli.results import echo_results
from mocat_mlops.environment import pause_garbage_collection
from mocat_mlops.files import expand_path
from mocat_mlops.settings import defaults

if TYPE_CHECKING:
    from mocat_mlops.reports.validation_results import Validation, ValidationStudy


def echo_conclusion(paragraphs: Iterable[str], report_address: str) -> None:
    for paragraph in paragraphs:
        click.echo(f"\n{textwrap.fill(paragraph, 100, break_on_hyphens=False)}")
    if report_address:
        click.echo(f"\nReport: {report_address}")


def _split_arguments(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> list[str]:
    """Split each of `values` at ';', as MLproject passes a list, unless it is an existing path."""
    parts = ([value] if expand_path(value).exists() else value.split(";") for value in values)
    return list(filter(None, chain.from_iterable(parts)))


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("datasets", metavar="COHORT...", nargs=-1, required=True, callback=_split_arguments)
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[defaults.MODEL_URI],
    callback=_split_arguments,
    help="As for `mocat score`. Repeat it, or separate several with ';'.",
)
@click.option(
    "--coverage",
    type=click.FloatRange(0.5, 1, max_open=True),
    default=defaults.COVERAGE,
    help="The target coverage of the prediction sets or intervals.",
)
@click.option(
    "--force",
    is_flag=True,
    default=False,
    help="Test even with most of a view unmatched, or values that its transform cannot take.",
)
@make_horizon_option("A time at which to test survival predictions, in the model's time unit.")
@click.option(
    "--compare",
    "score_files",
    metavar="FILE.csv",
    multiple=True,
    callback=_split_arguments,
    help="A published signature (feature,coefficient) or score (sample,score) to test too. It is"
    " never refitted. Repeat it, or separate several with ';'.",
)
@click.option(
    "--align",
    is_flag=True,
    default=False,
    help="Adapt the models to each cohort without its labels, for this evaluation only.",
)
@make_device_option("score")
@output_option
def evaluate(
    datasets: list[str],
    models: list[str],
    coverage: float,
    force: bool,
    horizons: Sequence[float],
    score_files: list[str],
    align: bool,
    device: str,
    output: Path | None,
) -> None:
    """Validate models on labelled cohorts, with a report and a verdict on each.

    COHORT is a directory, a manifest or a catalogue name. Several cohorts, or a manifest that lists
    `cohorts`, are tested one by one and then pooled by random-effects meta-analysis. A model is
    compared with the clinical model of its training, if that has one.

    Patients that a model has seen are counted and excluded. A cohort that scoring would reject as
    unlike the training data is still tested, and the verdict says so.
    """
    if not (datasets and models):
        raise click.UsageError("COHORT and --model must not be empty.")
    score_paths = list(map(expand_path, score_files))
    for dataset in datasets:
        check_inputs_not_overwritten(dataset, output, *score_paths)

    with pause_garbage_collection():
        from mocat_mlops.jobs import evaluate as job
    from mocat_mlops.jobs.validation.cohort import ValidationOptions
    from mocat_mlops.scoring.predict import ScoringOptions
    from mocat_mlops.tracking.resolve import find_bundle

    options = ValidationOptions(ScoringOptions(coverage, force=force), horizons, align)
    study, report, report_address = job.evaluate_models(
        dict(map(find_bundle, models)), datasets, score_paths, options, device, output
    )
    paragraphs = _echo_pooled_results(study) if study.is_pooled else _echo_cohort(study.first)
    click.echo()
    echo_table(report.verdicts)
    echo_conclusion([*paragraphs, *(report.conclusion if study.is_pooled else ())], report_address)


def _echo_cohort(validation: Validation) -> Iterable[str]:
    """Print the metrics, and return the paragraphs on them."""
    from mocat_mlops.reports.sections.validation_details import describe_validation

    click.echo(f"{validation.cohort}: {validation.patients_description}, with 95% intervals")
    echo_results(validation.assessments, validation.coverage)
    return describe_validation(validation)


def _echo_pooled_results(study: ValidationStudy) -> Iterable[str]:
    """Print the first model's metrics by cohort, and return the notes on the comparators."""
    from mocat_mlops.reports.sections.meta_analysis import build_cohort_results_table
    from mocat_mlops.reports.sections.validation_details import describe_comparator_inputs

    click.echo(f"{study.main_label} in each cohort, with 95% intervals")
    for evidence in study.pooled[study.main_label]:
        if evidence.component.suffix:
            click.echo(f"\nFor the {evidence.component.outcome}")
        echo_table(build_cohort_results_table(study, study.main_label, evidence))
    notes = [note for item in study.validations for note in describe_comparator_inputs(item)]
    return [" ".join(notes)] if notes else []
