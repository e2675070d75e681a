"""`mocat settings`."""

import click

from mocat_mlops.cli.common import Command
from mocat_mlops.settings.models import MmnSettings, MocatSettings


@click.command(cls=Command)
def settings() -> None:
    """Print every setting, as a file to edit and give to `train --settings`."""
    from mocat_mlops.settings.preprocessing import PreprocessingSettings

    click.echo("# A value fixes a setting; LOW..HIGH or [A, B] searches it.")
    click.echo("# Remove the # before each line that you change.")
    click.echo("# For one view's preprocessing, add its name: preprocessing.transform.rna: log")
    for section, settings_class in (
        ("mocat", MocatSettings),
        ("mmn", MmnSettings),
        ("preprocessing", PreprocessingSettings),
    ):
        click.echo()
        for name, spec in settings_class.get_setting_specs().items():
            default = spec.search or str(spec.default).lower()
            assignment = f"{section}.{name}: {default}"
            click.echo(f"# {assignment:<44} # {spec.description}")
