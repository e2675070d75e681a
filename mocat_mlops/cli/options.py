"""The options that training and the studies share, with their parsing and validation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mocat_mlops.cli.common import (
    Decorator,
    combine_options,
    make_device_option,
    make_jobs_option,
    make_scheduler_option,
)
from mocat_mlops.files import expand_path
from mocat_mlops.reports.document.directory import find_output_problem
from mocat_mlops.settings import defaults
from mocat_mlops.settings.models import MOCAT_PRESETS

if TYPE_CHECKING:
    from mocat_mlops.data.core.cohort import Cohort
    from mocat_mlops.settings.options import TrainingOptions
    from mocat_mlops.settings.search_space import SearchSpace


def parse_optional_path(ctx: click.Context, param: click.Parameter, value: str) -> Path | None:
    """Return `value` as a path, or None for the empty string that MLproject passes by default."""
    return expand_path(value) if value else None


def make_file_option(name: str, help_text: str) -> Decorator:
    return click.option(
        name, metavar="FILE", default="", callback=parse_optional_path, help=help_text
    )


def _parse_split(ctx: click.Context, param: click.Parameter, value: str) -> tuple[Path, str] | None:
    file, _, column = value.rpartition(":")
    if value and not (file and column):
        raise click.BadParameter("write FILE:COLUMN, such as splits.csv:split0.")
    return (expand_path(file), column) if value else None


def make_split_option(help_text: str) -> Decorator:
    return click.option(
        "--split", metavar="FILE:COLUMN", default="", callback=_parse_split, help=help_text
    )


def make_trials_option(default: int, help_text: str) -> Decorator:
    return click.option("--trials", type=click.IntRange(1), default=default, help=help_text)


def _parse_output_path(ctx: click.Context, param: click.Parameter, value: str) -> Path | None:
    """Return the path of a report directory or a CSV file, or None if `value` is empty."""
    path = parse_optional_path(ctx, param, value)
    if path and (problem := find_output_problem(path)):
        raise click.BadParameter(problem)
    return path


output_option = click.option(
    "-o",
    "--output",
    metavar="DIR",
    default="",
    callback=_parse_output_path,
    help="A directory for a copy of the report and its files; or a .csv file for the main table.",
)
dataset_option = click.option(
    "--dataset",
    required=True,
    metavar="NAME|PATH",
    help="A name from `mocat data list`, a cohort directory or a manifest.",
)
cluster_option = make_scheduler_option(
    "Run the fits on this Dask scheduler's workers, not here. The cohort is sent to them."
)
compute_options = combine_options(
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31),
        default=defaults.SEED,
        help="The seed of every random choice.",
    ),
    make_device_option("train MOCAT"),
    make_jobs_option("Fits"),
)
setting_options = combine_options(
    click.option(
        "--preset",
        type=click.Choice(list(MOCAT_PRESETS)),
        default=defaults.PRESET,
        help="MOCAT's size. paper has the published widths and λs, and is slow.",
    ),
    make_file_option("--settings", "A YAML file: see `mocat settings`."),
    click.option(
        "--set",
        "overrides",
        metavar="NAME=VALUE",
        multiple=True,
        help="Fix a setting (k=20) or change its range (noise=1..4, symmetry=[mutual,either])."
        " Repeat it, or separate several with ';'.",
    ),
    click.option(
        "--positive", metavar="CLASS", default="", help="The positive class of a binary outcome."
    ),
)


def parse_training_arguments(
    cohort: Cohort,
    preset: str,
    settings: Path | None,
    overrides: Sequence[str],
    **option_fields: Any,
) -> tuple[dict[str, SearchSpace], TrainingOptions]:
    """Return each model's search space, and the `TrainingOptions` with `option_fields`."""
    from mocat_mlops.jobs.common.overrides import build_search_spaces
    from mocat_mlops.settings.options import TrainingOptions

    assignments = [
        assignment
        for override in overrides
        for assignment in override.split(";")
        if assignment.strip()
    ]
    return build_search_spaces(cohort, preset, settings, assignments), TrainingOptions(
        **option_fields
    )


def check_inputs_not_overwritten(
    dataset: str, output: Path | None, *other_inputs: Path | None
) -> None:
    """Raise UsageError if `output` is `dataset`, one of `other_inputs`, or their directory."""
    from mocat_mlops.cli.score import check_input_not_overwritten

    if not output:
        return
    source = expand_path(dataset)
    inputs = [path.resolve() for path in (source, *other_inputs) if path and path.exists()]
    if any(output.resolve() in (path, path.parent) for path in inputs):
        raise click.UsageError("The output could overwrite an input. Write it elsewhere.")
    if source.exists() and output.suffix.lower() == ".csv":
        check_input_not_overwritten(source, output)
