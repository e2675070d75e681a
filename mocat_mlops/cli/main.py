"""The `mocat` command."""

import click

from mocat_mlops import __version__
from mocat_mlops.cli.adapt import adapt
from mocat_mlops.cli.common import run_process
from mocat_mlops.cli.data import data
from mocat_mlops.cli.evaluate import evaluate
from mocat_mlops.cli.models import models
from mocat_mlops.cli.score import score
from mocat_mlops.cli.settings import settings
from mocat_mlops.cli.studies import ablate, benchmark, biomarkers
from mocat_mlops.cli.train import train


@click.group(
    commands=[train, score, evaluate, adapt, benchmark, ablate, biomarkers, data, models, settings]
)
@click.version_option(__version__)
def mocat() -> None:
    """Train, register and score disease models on multi-omics data."""


def main() -> None:
    run_process(mocat, "mocat")
