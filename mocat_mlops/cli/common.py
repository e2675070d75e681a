"""Shared by the commands: error handling, process setup, common options and table output."""

import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mocat_mlops.environment import GC_THRESHOLD, TELEMETRY_OPT_OUT, log_to_stderr
from mocat_mlops.errors import MocatError, PathNotFoundError
from mocat_mlops.files import expand_path
from mocat_mlops.settings import defaults

Decorator = Callable[[Any], Any]


class ExpandedPath(click.Path):
    """A path parameter whose `~` is expanded before validation, as no shell does in `--x=~/y`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_path(value) if value else value, param, ctx)


class Command(click.Command):
    """A command that reports a MocatError or an OSError as one message, with exit status 1."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept the syntax of `mlflow run`, which passes every option with a value.

        `--flag=true` becomes `--flag`, and `--flag=false` is dropped. Under `mlflow run`, an empty
        `--option=` is dropped too.
        """
        if is_launched_by_mlflow():
            empty_options = {f"{name}=" for param in self.params for name in param.opts}
            args = [argument for argument in args if argument not in empty_options]
        flag_names = {
            param.opts[0]
            for param in self.params
            if isinstance(param, click.Option) and param.is_flag
        }
        normalised_args = []
        for argument in args:
            name, _, value = argument.partition("=")
            if name not in flag_names or value.lower() not in ("true", "false"):
                normalised_args.append(argument)
            elif value.lower() == "true":
                normalised_args.append(name)
        return super().parse_args(ctx, normalised_args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with log_to_stderr():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message.
        except (MocatError, OSError) as error:
            raise click.ClickException(f"{error}{_format_launcher_hint(error)}") from error


class Group(click.Group):
    command_class = Command


def run_process(command: click.Command, program_name: str) -> None:
    """Run `command` as the main program, after tuning the process's environment and memory."""
    for variable, value in TELEMETRY_OPT_OUT.items():
        os.environ.setdefault(variable, value)
    # Help texts and user-supplied names have characters that a Windows pipe's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(GC_THRESHOLD)
    # Freeing a block this large raises glibc's mmap threshold, so large arrays then reuse pages.
    bytes(30 << 20)
    try:
        command(prog_name=program_name)
    finally:
        # Skip the collection at exit, except with triton, which reports frozen objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()


def is_launched_by_mlflow() -> bool:
    return "MLFLOW_RUN_ID" in os.environ


def _format_launcher_hint(error: Exception) -> str:
    if not (is_launched_by_mlflow() and isinstance(error, PathNotFoundError)):
        return ""
    return (
        "\nUnder `mlflow run`, a relative path starts from the project's directory"
        f" ({Path.cwd()}), which for a git URL is a temporary clone. Give your own files by"
        " absolute path."
    )


def get_explicit_option(name: str) -> Any:
    """Return the value of the option `name` if the user supplied it, and otherwise None.

    Its default in MLproject must be empty, or `mlflow run` would always supply it.
    """
    ctx = click.get_current_context()
    return None if ctx.get_parameter_source(name) is ParameterSource.DEFAULT else ctx.params[name]


def make_device_option(action: str) -> Decorator:
    return click.option(
        "--device",
        type=click.Choice(defaults.DEVICES),
        default="auto",
        show_default=True,
        help=f"Where to {action}. auto selects CUDA for a large job, if it works.",
    )


def make_jobs_option(task_name: str) -> Decorator:
    help_text = f"{task_name} to process concurrently; 0 to use every core."
    return click.option("--jobs", type=click.IntRange(0), default=0, help=help_text)


def make_scheduler_option(help_text: str) -> Decorator:
    return click.option("--scheduler", metavar="ADDRESS", default="", help=help_text)


def _parse_horizons(
    ctx: click.Context, param: click.Parameter, arguments: tuple[str, ...]
) -> tuple[float, ...]:
    times = ";".join(arguments).split(";")
    return tuple(click.FLOAT(time, param, ctx) for time in times if time)


def make_horizon_option(help_text: str) -> Decorator:
    return click.option(
        "--horizon",
        "horizons",
        metavar="T",
        multiple=True,
        callback=_parse_horizons,
        help=f"{help_text} Repeat it, or separate several with ';'.",
    )


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `options` in this order."""

    def apply_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


model_option = click.option(
    "--model",
    default=defaults.MODEL_URI,
    show_default=True,
    help="registry:/NAME/ALIAS, registry:/NAME/VERSION, models:/NAME@ALIAS or a bundle.",
)
scoring_options = combine_options(
    model_option,
    click.option(
        "--coverage",
        type=click.FloatRange(0.5, 1, max_open=True),
        default=defaults.COVERAGE,
        show_default=True,
        help="The probability that a prediction set or an interval contains the true value.",
    ),
    click.option(
        "--force",
        is_flag=True,
        default=False,
        help="Score a view that fails the input checks or is mostly unmatched, with warnings.",
    ),
)


def echo_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` in left-aligned columns."""
    text_rows = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
