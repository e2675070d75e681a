"""`mocat data`."""

import shlex
from pathlib import Path
from typing import Any

import click

from mocat_mlops.cli.check import check
from mocat_mlops.cli.common import ExpandedPath, Group
from mocat_mlops.errors import MocatError


@click.group(cls=Group, commands=[check])
def data() -> None:
    """Draft and check manifests, and list or export the catalogue's cohorts."""


@data.command("list")
def list_cohorts() -> None:
    """Show each cohort with its source and terms."""
    from mocat_mlops.data.catalogue import CATALOGUE, is_cached
    from mocat_mlops.files import get_cache_directory

    width = max(map(len, CATALOGUE)) + 2
    for name, entry in CATALOGUE.items():
        source = entry.source.describe_origin() if entry.source else "generated"
        cache_marker = " [cached]" if is_cached(name) else ""
        click.echo(f"{name:<{width}}{entry.description}{cache_marker}")
        click.echo(f"{'':<{width}}source: {source}")
        click.echo(f"{'':<{width}}terms: {entry.licence}")
    click.echo(f"\nCohorts are downloaded on first use, into {get_cache_directory()}.")


@data.command()
@click.argument("name")
@click.argument("directory", metavar="DIR", type=ExpandedPath(path_type=Path))
def export(name: str, directory: Path) -> None:
    """Write cohort NAME as a cohort directory, with its test rows in DIR/input.csv."""
    from mocat_mlops.data.catalogue import load
    from mocat_mlops.data.loaders.cohort_writer import write_cohort_directory

    cohort = load(name)
    write_cohort_directory(cohort, directory)
    noun = "synthetic patients" if cohort.synthetic else "patients"
    click.echo(
        f"Wrote {len(cohort.samples)} {noun} to {directory}."
        f" The test rows are ready to score in {directory / 'input.csv'}.",
        err=True,
    )


@data.command()
@click.argument(
    "sources",
    metavar="DIR...",
    nargs=-1,
    required=True,
    type=ExpandedPath(exists=True, path_type=Path),
)
@click.option("--label", metavar="COLUMN", help="The outcome, in whichever table has it.")
@click.option("--numeric", metavar="COLUMN", multiple=True, help="A numeric outcome. Repeatable.")
@click.option(
    "--time",
    metavar="COLUMN",
    help="For survival: the time to the event or to censoring, or its date.",
)
@click.option("--start", metavar="COLUMN", help="If --time is a date: the start of follow-up.")
@click.option(
    "--event",
    metavar="COLUMN[=VALUE]",
    help="For survival: the status column and, optionally, the value that marks an event.",
)
@click.option("--no-outcome", is_flag=True, help="Draft only the views, for scoring.")
@click.option("--encoding", metavar="NAME", help="The text files' encoding, if it is not UTF-8.")
@click.option(
    "-o",
    "--output",
    type=ExpandedPath(dir_okay=False, path_type=Path),
    help="The manifest to write. The default is DIR/cohort.yaml.",
)
def init(
    sources: tuple[Path, ...],
    no_outcome: bool,
    encoding: str | None,
    output: Path | None,
    **outcomes: Any,
) -> None:
    """Draft a manifest that describes the files in DIR, or one file.

    If no outcome is named, it lists the columns that could be one, and writes nothing.
    Given several cohorts, or their parent directory, it drafts a manifest that pools them.
    """
    from mocat_mlops.data.drafting.label_sheet import OutcomeColumns
    from mocat_mlops.data.drafting.manifest_draft import NoOutcomeError, draft_manifest
    from mocat_mlops.data.drafting.pooled_manifest import (
        draft_pooled_manifest,
        find_cohort_directories,
    )
    from mocat_mlops.data.files.streams import validate_encoding
    from mocat_mlops.data.readers.directory import find_manifest_path
    from mocat_mlops.files import write_atomically

    source, *other_sources = sources
    directory = source if source.is_dir() else source.parent
    outcome_columns = OutcomeColumns(**outcomes)
    has_outcome_option = no_outcome or outcome_columns.columns
    if other_sources and (has_outcome_option or not output):
        raise click.UsageError(
            "To pool several cohorts, give -o FILE.yaml and no outcome: each cohort's own manifest"
            " names that."
        )
    target = output or find_manifest_path(directory) or directory / "cohort.yaml"
    if no_outcome and outcome_columns.columns:
        raise click.UsageError("Name an outcome or give --no-outcome, not both.")
    if not find_manifest_path(target):
        raise click.UsageError("The manifest's name must end in .yaml.")
    if target.exists():
        raise MocatError(f"{target} exists. Edit it, remove it, or write another with -o.")
    try:
        encoding = encoding and validate_encoding(encoding)
    except MocatError as error:
        raise click.BadParameter(str(error), param_hint="--encoding") from error
    manifest_directory = target.resolve().parent
    cohorts = list(sources) if other_sources else find_cohort_directories(source)
    if cohorts and not has_outcome_option:
        manifest_text, has_labels = draft_pooled_manifest(cohorts, manifest_directory), True
    else:
        try:
            manifest_text, has_labels = draft_manifest(
                source.resolve(),
                None if no_outcome else outcome_columns,
                manifest_directory,
                encoding,
            )
        except NoOutcomeError as error:
            click.echo(error.args[1])  # the columns that could be outcomes
            raise
    try:
        with write_atomically(target) as temporary_path:
            temporary_path.write_text(manifest_text, encoding="utf-8")
    except OSError as error:
        raise MocatError(f"Cannot write {target}: {error.strerror}. Use -o FILE.") from error
    click.echo(manifest_text)
    dataset = shlex.quote(str(output or directory))
    next_step = "Fill in labels.event.value" if "# Fill in" in manifest_text else "Look it over"
    if has_labels:
        click.echo(f"Wrote {target}. {next_step}, then run: mocat data check {dataset}", err=True)
    else:
        click.echo(
            f"Wrote {target}, with no outcome, so it serves for scoring: mocat-score {dataset}. To"
            " train, draft it again with a table of outcomes in the directory.",
            err=True,
        )
