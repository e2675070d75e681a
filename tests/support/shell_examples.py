"""Run the shell examples of the documentation, at a fraction of their cost."""

import re
import shlex
import subprocess
from itertools import groupby

from support.commands import QUICK_OPTIONS, REPOSITORY, build_subprocess_env, run_mocat

# Appended to each command, so that they override the example's own options.
QUICK_OPTIONS_BY_COMMAND = {
    "train": QUICK_OPTIONS,
    "benchmark": (*QUICK_OPTIONS, "--folds", "2"),
    "ablate": (*QUICK_OPTIONS, "--folds", "2"),
    "biomarkers": ("--repeats", "2"),
}


def read_shell_examples(page):
    """Return the concatenated `sh` code blocks of `page`, a path relative to `docs/`."""
    return "".join(re.findall("(?s)```sh\n(.*?)```", (REPOSITORY / "docs" / page).read_text()))


def run_shell_examples(script):
    """Run `script` with small models, assert that every command succeeds, and return the stdout.

    A `mocat` command that needs no shell feature runs in this process, which avoids the imports of
    torch and MLflow. Consecutive other lines run in one bash process.
    """
    stdout = ""
    lines = script.replace("\\\n", " ").splitlines()
    for is_in_process, group in groupby(lines, _is_plain_mocat_command):
        if is_in_process:
            for line in group:
                _, command, *arguments = shlex.split(line, comments=True)
                quick_options = QUICK_OPTIONS_BY_COMMAND.get(command, ())
                stdout += run_mocat(command, *arguments, *quick_options).stdout
        else:
            bash_command = ["bash", "-euc", "\n".join(group)]
            stdout += subprocess.check_output(bash_command, env=build_subprocess_env(), text=True)
    return stdout


def _is_plain_mocat_command(line):
    return bool(re.fullmatch(r"mocat [^$<>|&*{`]+", line))
