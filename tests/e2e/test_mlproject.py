"""The arguments that `mlflow run` passes to each command."""

import inspect
import re
import shlex

import pytest
import yaml
from support.commands import REPOSITORY

from mocat_mlops.cli.common import get_explicit_option
from mocat_mlops.cli.main import mocat

ENTRY_POINTS = yaml.safe_load((REPOSITORY / "MLproject").read_text())["entry_points"]


def get_command(entry_point):
    return mocat.commands.get(entry_point) or mocat.commands["models"].commands[entry_point]


def make_launch_context(entry_point, **overrides):
    """Return the click context for the command line that MLflow builds for `entry_point`."""
    defaults = {
        name: spec["default"] if isinstance(spec, dict) else "demo"
        for name, spec in ENTRY_POINTS[entry_point]["parameters"].items()
    }
    quoted_parameters = {
        name: shlex.quote(str(value)) for name, value in (defaults | overrides).items()
    }
    arguments = shlex.split(ENTRY_POINTS[entry_point]["command"].format(**quoted_parameters))
    return get_command(entry_point).make_context(
        entry_point, arguments[arguments.index(entry_point) + 1 :]
    )


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_parameter_is_explicit_only_if_the_user_passed_it(entry_point, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "a-launcher")
    command = get_command(entry_point)
    with make_launch_context(entry_point):
        pass
    source = inspect.getsource(inspect.getmodule(command.callback))
    checked_option_names = re.findall(get_explicit_option.__name__ + r'\("(\w+)"\)', source)
    checked_options = [option for option in command.params if option.name in checked_option_names]
    for option in checked_options:
        with make_launch_context(entry_point) as context:
            assert (get_explicit_option(option.name), context.params[option.name]) == (
                None,
                option.default,
            )
        with make_launch_context(entry_point, **{option.name: option.default}):
            assert get_explicit_option(option.name) == option.default
    assert checked_option_names or entry_point in (
        "score",
        "evaluate",
        "adapt",
        "export",
        "package",
    )
