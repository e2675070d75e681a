"""`mocat-score`."""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from mocat_mlops import __version__
from mocat_mlops.cli.common import (
    Command,
    ExpandedPath,
    make_device_option,
    make_horizon_option,
    make_jobs_option,
    make_scheduler_option,
    run_process,
    scoring_options,
)
from mocat_mlops.errors import format_count
from mocat_mlops.files import expand_path
from mocat_mlops.scoring.writers import (
    ENCODER_BY_EXTENSION,
    concatenate_tables,
    write_file,
    write_standard_output,
)

# These hold connections that only a complete shutdown of the interpreter closes.
MODULES_WITH_CONNECTIONS = ("distributed", "mlflow")


def _parse_output_path(ctx: click.Context, param: click.Parameter, value: str) -> Path | None:
    if value == "-":
        return None
    path = expand_path(value)
    if path.suffix.lower() not in ENCODER_BY_EXTENSION:
        raise click.BadParameter(
            f"the name must end in {', '.join(filter(None, ENCODER_BY_EXTENSION))}."
        )
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter(f"{path} must be a file in a directory that exists.")
    return path


def check_input_not_overwritten(source: Path, output: Path) -> None:
    """Raise UsageError if `output` would overwrite `source`, or be read as one of its views."""
    from mocat_mlops.data.loaders.model_input import is_plain_table

    has_conflict = source.resolve() in (
        output.resolve(),
        output.resolve().parent,
        output.parent.resolve(),
    )
    if not is_plain_table(source):
        from mocat_mlops.data.readers.directory import (
            find_manifest_path,
            list_input_files,
            open_manifest,
        )

        if find_manifest_path(source):
            has_conflict = output.resolve() in {
                path.resolve() for path in list_input_files(open_manifest(source))
            }
    if has_conflict:
        raise click.UsageError(
            f"The output would overwrite the input {source}, or pass for a view. Write it"
            " elsewhere."
        )


@click.command(cls=Command)
@click.argument(
    "sources",
    metavar="INPUT...",
    nargs=-1,
    required=True,
    type=ExpandedPath(path_type=Path, readable=False, allow_dash=True),
)
@scoring_options
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="-",
    callback=_parse_output_path,
    help="A .csv, .tsv, .json or .parquet file. The default is CSV on standard output.",
)
@make_horizon_option("Add the probability of surviving to this time, in the units of training.")
@click.option(
    "--explain",
    is_flag=True,
    default=False,
    help="Add each view's contribution to the prediction, and the top features.",
)
@click.option(
    "--log", is_flag=True, default=False, help="Record the batch's counts and drift as a run."
)
@make_device_option("score")
@make_jobs_option("Files")
@make_scheduler_option(
    "Score on this Dask scheduler's workers, not here. The files are sent to them."
)
@click.version_option(__version__)
def score(model: str, **options: Any) -> None:
    """Score the patients in INPUT with a trained model.

    INPUT is one table with a `sample` column and `view:feature` columns, a cohort directory or a
    manifest. - reads a table from standard input. Several inputs give one table, with a `file`
    column.
    """
    from mocat_mlops.tracking.resolve import find_bundle

    score_inputs(partial(find_bundle, model), **options)


def score_inputs(
    find_model: Callable[[], tuple[Path, str]],
    sources: tuple[Path, ...],
    coverage: float,
    force: bool,
    output: Path | None,
    horizons: tuple[float, ...],
    explain: bool,
    device: str,
    jobs: int,
    log: bool = False,
    scheduler: str = "",
) -> None:
    """Score `sources` and write the table. `find_model` returns the bundle's path and label."""
    if duplicates := [source for source, count in Counter(sources).items() if count > 1]:
        raise click.UsageError(f"The input {duplicates[0]} is named twice.")
    if output:
        for source in sources:
            check_input_not_overwritten(source, output)

    from mocat_mlops.bundle.graph import start_loading_graph

    bundle_path, model_label = find_model()
    # The graph loads during the imports below, which take about as long.
    pending_graph = None if scheduler else start_loading_graph(bundle_path)

    from mocat_mlops.jobs.score import Scorer, score_files
    from mocat_mlops.scoring.predict import ScoringOptions

    options = ScoringOptions(coverage, explain, force, horizons)
    scorer = Scorer(bundle_path, model_label, device, options, pending_graph)
    batches, devices = zip(*score_files(scorer, sources, jobs, scheduler), strict=True)
    if log:
        from mocat_mlops.jobs.common.batch_logger import log_batch

        for source, batch in zip(sources, batches, strict=True):
            run_id = log_batch(model_label, batch, options)
            click.echo(f"Logged {source} as run {run_id}.", err=True)
    table = concatenate_tables(
        {str(source): batch.table for source, batch in zip(sources, batches, strict=True)}
    )
    if output:
        write_file(table, output)
    else:
        write_standard_output(table)
    row_count = len(table["sample"])
    warned_row_count = sum(map(bool, table["warnings"]))
    device_names = " and ".join(dict.fromkeys(devices))
    message = f"Scored {format_count(row_count, 'row')} with {model_label} on {device_names}."
    if warned_row_count:
        message += f" {warned_row_count:,} with warnings."
    click.echo(message, err=True)


def run_scoring_process(command: click.Command, program_name: str) -> None:
    # Scoring does not use BLAS, whose idle threads would busy-wait on the cores that parsing needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        run_process(command, program_name)
    except SystemExit as exit_request:
        if exit_request.code or not sys.modules.keys().isdisjoint(MODULES_WITH_CONNECTIONS):
            raise
    # The output is complete. Unloading the libraries would add 5% to a small file's time.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def main() -> None:
    run_scoring_process(score, "mocat-score")
