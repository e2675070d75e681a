"""`mocat train`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mocat_mlops.cli import options
from mocat_mlops.cli.common import Command, echo_table, get_explicit_option, make_horizon_option
from mocat_mlops.cli.results import echo_wrapped_table
from mocat_mlops.environment import pause_garbage_collection
from mocat_mlops.files import expand_path
from mocat_mlops.reports.document.metric_tables import build_model_table, iter_outcome_tables
from mocat_mlops.settings import defaults

if TYPE_CHECKING:
    from mocat_mlops.jobs.training_run import TrainingSummary
    from mocat_mlops.reports.sections.conclusion import Conclusion

VERDICT_COLUMN_WIDTHS = (42, 16, 56)


@click.command(cls=Command, context_settings={"show_default": True})
@options.dataset_option
@click.option(
    "--name",
    default=defaults.MODEL_NAME,
    help="Registers NAME (MOCAT), NAME-mmn, NAME-ensemble and NAME-linear.",
)
@options.make_trials_option(defaults.TRIAL_COUNT, "Optuna trials per model.")
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, max_open=True),
    help="The fraction of the patients to hold out. By default a cohort's predefined split is used;"
    " with none, every patient is used for training and the metrics are cross-validated.",
)
@options.make_split_option("A table whose COLUMN says train or test for each sample.")
@click.option(
    "--panel",
    metavar="N",
    type=click.IntRange(0, 1000),
    default=0,
    help="Also register NAME-panel, a linear model of at most N features.",
)
@click.option(
    "--sensitivity",
    type=click.FloatRange(0, 1, max_open=True),
    default=0,
    help="Set the threshold to detect this fraction of the positive class.",
)
@make_horizon_option(
    "For survival, report the AUC, the Brier score and calibration at this time. By default, at 1,"
    " 3 and 5 years, as far as the follow-up supports them."
)
@click.option(
    "--shared-with",
    "other_dataset",
    metavar="COHORT",
    default="",
    help="Train only on the features that this cohort has too. Only its names are read.",
)
@options.make_file_option(
    "--predictions", "Write each patient's out-of-fold, or test, predictions here."
)
@options.compute_options
@options.cluster_option
@options.setting_options
def train(
    dataset: str,
    name: str,
    holdout: float | None,
    split: tuple[Path, str] | None,
    other_dataset: str,
    **arguments: Any,
) -> None:
    """Tune, test and register MOCAT, the fused network, a linear model and their ensemble.

    After an interruption, the same command resumes where it stopped.
    """
    if split and holdout is not None:
        raise click.UsageError("Give --holdout or --split, not both.")

    options.check_inputs_not_overwritten(dataset, arguments["predictions"], split and split[0])

    from mocat_mlops.data.catalogue import CATALOGUE
    from mocat_mlops.data.loaders.cohort_loader import open_cohort
    from mocat_mlops.data.split import choose_split
    from mocat_mlops.jobs.common.shared_features import restrict_to_shared_features

    full_cohort = open_cohort(dataset, excluded_path=split[0] if split else None)
    cohort = restrict_to_shared_features(full_cohort, other_dataset)
    data_split = choose_split(cohort, arguments["seed"], holdout, split)

    with pause_garbage_collection():
        from mocat_mlops.jobs import train as job

    spaces, training_options = options.parse_training_arguments(
        cohort, name=get_explicit_option("name"), **arguments
    )
    summary = job.train_cohort(cohort, data_split, spaces, training_options)
    _print_results(summary.conclusion)
    # With any split but the predefined one, an exported input.csv would contain training rows.
    is_exportable = (
        dataset in CATALOGUE and data_split.to_assignments(cohort) == cohort.predefined_split
    )
    _print_next_steps(summary, dataset if is_exportable else None)


def _print_results(conclusion: Conclusion) -> None:
    from mocat_mlops.reports.sections.horizons import build_horizon_sections
    from mocat_mlops.reports.sections.verdict_table import build_verdict_table

    cohort_title = conclusion.results.cohort.title
    patients = conclusion.patients_description
    click.echo(f"\n{cohort_title}: {patients}, with 95% intervals")
    echo_table(build_model_table(conclusion.titled_assessments, conclusion.metrics))
    for table in iter_outcome_tables(conclusion.title, conclusion.assessment):
        click.echo()
        echo_table(table)
    for section in build_horizon_sections({conclusion.title: conclusion.assessment}):
        # One column per horizon fits the terminal, where one per metric would not.
        horizons, _, *metric_rows = map(list, zip(*section.table, strict=True))
        click.echo()
        echo_table([[conclusion.title, *horizons[1:]], *metric_rows])
    click.echo()
    echo_wrapped_table(build_verdict_table(conclusion), VERDICT_COLUMN_WIDTHS)
    click.echo("\n" + textwrap.fill(" ".join(conclusion.summary), 100, break_on_hyphens=False))


def _print_next_steps(summary: TrainingSummary, catalogue_name: str | None) -> None:
    """Print the new versions, and the commands that show, score with and promote them.

    The scoring example uses the test rows of the cohort `catalogue_name`, unless that is None.
    """
    click.echo()
    for model_name, version in summary.versions.items():
        title = summary.results.titles[model_name]
        aliases = " and ".join(version.aliases) or "no alias"
        click.echo(f"Registered {title} as {version.name}, version {version.number}: {aliases}.")
    click.echo(f"\nRead the report:\n  {summary.report_location}")
    click.echo("See the runs:")
    if summary.ui_command:
        click.echo(f"  {summary.ui_command}")
    for page_title, url in summary.page_urls.items():
        click.echo(f"  # {url}  ({page_title})")

    click.echo("Score patients:")
    input_path = "new_patients.csv"
    if catalogue_name:
        input_path = f"{catalogue_name.lower()}/input.csv"
        if not expand_path(input_path).exists():
            click.echo(f"  mocat data export {catalogue_name} {catalogue_name.lower()}")
    recommended = summary.versions[summary.conclusion.model_name]
    alias_or_number = recommended.aliases[-1] if recommended.aliases else recommended.number
    click.echo(f"  mocat-score --model registry:/{recommended.name}/{alias_or_number} {input_path}")

    promotable_versions = [
        version
        for model_name, version in summary.versions.items()
        if model_name not in summary.conclusion.null_model_failures
        and "prod" not in version.aliases
    ]
    if promotable_versions:
        click.echo("To make the new versions prod:")
        for version in promotable_versions:
            click.echo(f"  mocat models promote {version.name} {version.number}")
