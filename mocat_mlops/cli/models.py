"""`mocat models`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mocat_mlops.cli.common import ExpandedPath, Group, echo_table
from mocat_mlops.errors import format_count
from mocat_mlops.reports.document.formatting import format_estimate
from mocat_mlops.settings import defaults
from mocat_mlops.tracking.location import StoreLocation
from mocat_mlops.tracking.model_uri import parse_model_uri
from mocat_mlops.tracking.resolve import check_registry_exists, find_bundle

if TYPE_CHECKING:
    from mocat_mlops.tracking.alias_history import AliasChange
    from mocat_mlops.tracking.registry import Registry


@click.group(cls=Group)
def models() -> None:
    """List, promote, export, package and import the registered models."""


def _build_model_uri(model: str, version: str | None, default_alias: str) -> str:
    """Return the URI for a name and an optional `version`. A URI or a bundle path is unchanged."""
    if any(separator in model for separator in ":/@") or model.endswith(".onnx"):
        if version:
            raise click.UsageError("Give NAME and VERSION, or one URI, not both.")
        return model
    return f"registry:/{model}/{version or default_alias}"


def _format_setting(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value


@models.command("list")
def list_models() -> None:
    """Show every version with its aliases and test metrics."""
    from mocat_mlops.tracking.sqlite_reader import open_registry_reader

    location = StoreLocation.from_environment().registry_location
    tags_by_version = {}
    if location.exists():
        with open_registry_reader() as registry:
            tags_by_version = registry.list_versions()
    if not tags_by_version:
        click.echo(f"No models in {location}. Try `mocat train --dataset demo`.", err=True)
        return
    metric_keys = {
        key for tags in tags_by_version.values() for key in tags if key.startswith(("test_", "cv_"))
    }
    tag_keys = ["dataset", *sorted(metric_keys)]
    rows = []
    for version, tags in tags_by_version.items():
        aliases = ", ".join(version.aliases) or "-"
        tag_values = [tags.get(key, "-") for key in tag_keys]
        rows.append([version.name, version.number, aliases, *tag_values])
    echo_table([["name", "version", "aliases", *tag_keys], *rows])


@models.command()
@click.argument("model", default=defaults.MODEL_NAME)
@click.argument("version", required=False)
def show(model: str, version: str | None) -> None:
    """Describe one version: NAME [VERSION or ALIAS], a URI or a bundle. The default is prod."""
    from mocat_mlops.bundle.session import Bundle

    path, label = find_bundle(_build_model_uri(model, version, "prod"))
    info = Bundle(path).info
    metadata = {
        "model": label,
        "bundle": path,
        "kind": info.kind,
        "outcome": info.outcome,
        "features": info.schema.format_sizes(),
        "confidence": info.confidence,
        "holds_patients": "yes: training rows, without ids" if info.holds_patients else "no",
        **info.provenance,
    }
    formatted_metrics = {
        name: format_estimate(
            [info.metrics[name + suffix] for suffix in ("", "_low", "_high")], separator="-"
        )
        for name in info.metrics
        if f"{name}_low" in info.metrics
    }
    heading = "On the test rows" if info.provenance.get("test_rows") != "0" else "Cross-validated"
    echo_table(list(metadata.items()))
    click.echo(
        f"\n{heading}, with 95% intervals:" if formatted_metrics else "\nNo rows were held out."
    )
    echo_table(list(formatted_metrics.items()))
    _echo_settings("Settings", info.settings, info.variants)
    for kind, member in info.members.items():
        _echo_settings(f"Member {kind}", **member)


def _echo_settings(
    title: str, settings: dict[str, Any], variants: Sequence[Mapping[str, Any]]
) -> None:
    if variants:
        title += ", a column for each trial used"
    click.echo(f"\n{title}:")
    echo_table(
        [
            [
                name,
                _format_setting(value),
                *(_format_setting(variant.get(name, "")) for variant in variants),
            ]
            for name, value in settings.items()
        ]
    )


def _parse_reason(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not 0 < len(value.strip()) <= 1000:
        raise click.BadParameter("give a reason, of up to 1,000 characters.")
    if value and value.startswith("--"):
        raise click.BadParameter(f"give a reason before {value}.")
    return value and value.strip()


_reason_option = click.option(
    "--reason", callback=_parse_reason, help="The reason, which the history records."
)


@contextmanager
def _open_registry() -> Iterator[Registry]:
    check_registry_exists(StoreLocation.from_environment())

    from mocat_mlops.tracking.registry import Registry
    from mocat_mlops.tracking.store import open_store

    with open_store() as store:
        yield Registry(store)


def _echo_alias_change(name: str, change: AliasChange) -> None:
    echo_table(list(change.rule_results.items()))
    suffix = f" (it was version {change.old_version})" if change.old_version else ""
    click.echo(f"registry:/{name}/prod is now version {change.new_version}{suffix}.")


@models.command()
@click.argument("model")
@click.argument("version", required=False)
@click.option("--on", "cohort", metavar="COHORT", help="Compare with prod on this labelled cohort.")
@_reason_option
@click.option(
    "--force", metavar="REASON", callback=_parse_reason, help="Promote despite a failed rule."
)
def promote(
    model: str, version: str | None, cohort: str | None, reason: str | None, force: str | None
) -> None:
    """Point prod at a version, if it passes the policy in registry/policy.yaml.

    Give NAME [VERSION or ALIAS], or a URI. The default is candidate.
    """
    from mocat_mlops.jobs import promote as job

    name, alias_or_number = parse_model_uri(_build_model_uri(model, version, "candidate"))
    combined_reason = "; ".join(filter(None, (force, reason)))
    with _open_registry() as registry:
        candidate = registry.find_version(name, alias_or_number)
        change = job.promote_version(
            registry, candidate, cohort, combined_reason, force is not None
        )
    if change:
        _echo_alias_change(name, change)
    else:
        click.echo(f"registry:/{name}/prod is already version {candidate.number}.")


@models.command()
@click.argument("name", default=defaults.MODEL_NAME)
@_reason_option
def rollback(name: str, reason: str | None) -> None:
    """Undo the last change of NAME's prod alias. Each repeat undoes one more change."""
    from mocat_mlops.jobs import promote as job

    with _open_registry() as registry:
        _echo_alias_change(name, job.rollback_prod(registry, name, reason))


@models.command()
@click.argument("name", default=defaults.MODEL_NAME)
def history(name: str) -> None:
    """Show every change of NAME's prod alias, with its time, user, reason and checks."""
    from mocat_mlops.tracking.sqlite_reader import open_registry_reader

    with open_registry_reader() as registry:
        registry.find_version(name, "latest")  # Raises if the name is unknown.
        changes = registry.list_alias_changes(name)
        versions = registry.list_versions(name)
    for change in changes:
        transition = f"{change.old_version or '-'} -> {change.new_version}"
        click.echo(
            "  ".join(
                [change.timestamp, change.user_name, change.action, transition, change.reason]
            )
        )
        for rule, verdict in change.rule_results.items():
            click.echo(f"    {rule}: {verdict}")
    prod = next((version for version in versions if "prod" in version.aliases), None)
    if prod and (not changes or changes[-1].new_version != prod.number):
        click.echo(f"prod is now version {prod.number}, by a move that was not recorded.")


@models.command()
def tidy() -> None:
    """Run this after moving or copying a store, or deleting versions.

    It points MLflow at the files in this directory, and removes those of deleted versions.
    """
    with _open_registry() as registry:  # Opening a SQLite store for writing migrates it.
        deleted_count = registry.version_files.delete_unreferenced_models()
        click.echo(f"{registry.store.location.registry_location} is tidy.")
    if deleted_count:
        deleted_versions = format_count(deleted_count, "deleted version")
        click.echo(f"`mlflow gc` will remove the files of {deleted_versions}.")


@models.command("export")
@click.argument("model", metavar="URI")
@click.argument("file", type=ExpandedPath(dir_okay=False, path_type=Path))
@click.option("--include-patients", is_flag=True, help="Export a model that holds training rows.")
def export_model(model: str, file: Path, include_patients: bool) -> None:
    """Write a version to FILE. NAME alone means prod.

    FILE.onnx is its bundle. FILE.csv is the formula of a linear model or a panel.
    """
    from mocat_mlops.jobs import import_export

    label = import_export.export_model(
        _build_model_uri(model, None, "prod"), file, include_patients
    )
    click.echo(f"Wrote {label} to {file}.", err=True)


@models.command("package")
@click.argument("model", metavar="URI")
@click.argument("directory", type=ExpandedPath(file_okay=False, path_type=Path))
def package_model(model: str, directory: Path) -> None:
    """Write to DIRECTORY what a partner needs to score with a version. NAME alone means prod.

    It has the bundle, a model card, an input template, requirements.txt and score.pyz. It needs
    neither torch nor MLflow. If the model holds training rows, the command and the card warn of it.
    """
    from mocat_mlops.jobs import package

    bundle_path, label = find_bundle(_build_model_uri(model, None, "prod"))
    package.write_package(bundle_path, label, directory)
    click.echo(f"Wrote {label} to {directory}. Its README.md says how to score.", err=True)


@models.command("import")
@click.argument("file", type=ExpandedPath(path_type=Path))
@click.option("--name", help="Register it under this name, not its own.")
def import_model(file: Path, name: str | None) -> None:
    """Register the bundle in FILE as a new version in this store."""
    from mocat_mlops.jobs import import_export

    version = import_export.import_model(file, name)
    click.echo(
        f"Registered {version.name}, version {version.number}: {' and '.join(version.aliases)}."
    )
