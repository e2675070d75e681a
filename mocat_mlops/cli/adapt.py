"""`mocat adapt`."""

from pathlib import Path

import click

from mocat_mlops.cli.common import Command, model_option
from mocat_mlops.cli.evaluate import echo_conclusion
from mocat_mlops.cli.options import check_inputs_not_overwritten, output_option
from mocat_mlops.cli.results import echo_results
from mocat_mlops.environment import pause_garbage_collection
from mocat_mlops.settings import defaults


@click.command(cls=Command)
@click.argument("dataset", metavar="COHORT")
@model_option
@click.option("--name", required=True, help="The name to register the adapted model under.")
@click.option(
    "--no-labels", is_flag=True, default=False, help="Ignore the cohort's labels, and only align."
)
@click.option(
    "--prevalence",
    default="",
    help="For a cohort with no labels: the site's fraction of the positive class, 'A=0.2;B=0.8'"
    " for each class, or 'training' if its patients are like the training cohort's.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**31),
    default=defaults.SEED,
    help="The random seed of the folds.",
)
@output_option
def adapt(
    dataset: str,
    model: str,
    name: str,
    no_labels: bool,
    prevalence: str,
    seed: int,
    output: Path | None,
) -> None:
    """Fit a model to another lab's COHORT, and register the result.

    COHORT is anything that `mocat score` or `mocat evaluate` takes, with labels for all, some or
    none of its patients. A view is aligned if no mix of patients explains how it differs. With
    labels the model is also recalibrated, and trained further if cross-validation shows a gain.
    Without labels, a shift that cannot be separated from the mix of patients needs --prevalence.
    """
    check_inputs_not_overwritten(dataset, output)

    with pause_garbage_collection():
        from mocat_mlops.jobs import adapt as job
    from mocat_mlops.tracking.resolve import find_bundle

    bundle_path, model_label = find_bundle(model)
    adaptation = job.adapt_model(
        bundle_path, model_label, dataset, name, not no_labels, seed, output, prevalence or None
    )
    click.echo(f"{adaptation.report.title}: {adaptation.report.description}")
    if adaptation.assessments:
        click.echo()
        echo_results(adaptation.assessments, defaults.COVERAGE)
    echo_conclusion(adaptation.report.conclusion, adaptation.report_location)
    version = adaptation.version
    click.echo(f"Registered {version}. Score with: --model registry:/{version}")
