"""Parsing, precedence and validation of settings, options and policies."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import build_subprocess_env, run_mocat

from mocat_mlops.errors import MocatError
from mocat_mlops.settings.base import Choices, Range
from mocat_mlops.settings.models import MmnSettings, MocatSettings
from mocat_mlops.settings.options import TrainingOptions
from mocat_mlops.settings.policy import read_policy
from mocat_mlops.settings.search_space import resolve_search_spaces


def build_spaces(*options, preset="small", file=None):
    return resolve_search_spaces(
        {"mocat": MocatSettings, "mmn": MmnSettings}, ["a", "b"], preset, file, options
    )


def test_option_overrides_file_which_overrides_preset():
    Path("s.yaml").write_text(
        "mocat:\n  hidden: 7\n  code: 5\nmocat:\n  lambda1: 1e-3..1\n"
        "k: [3, 9]\nview_weight: {a: 2}\n"
    )
    spaces = build_spaces("code=6", "attention=False", preset="paper", file=Path("s.yaml"))
    assert (
        spaces["mocat"].fixed.items()
        >= {"hidden": 7, "code": 6, "heads": 4, "attention": False}.items()
    )
    assert spaces["mocat"].searched == {"lambda1": Range(0.001, 1, log=True)}
    assert spaces["mmn"].searched["k"] == Choices((3, 9))
    assert spaces["mmn"].fixed["view_weight.a"] == 2
    assert "view_weight.b" in spaces["mmn"].searched


@pytest.mark.parametrize("text", ["k: 3\nk: 5", "k: 3\nmmn: {k: 5}", "mmn.k: 3\nmmn: {k: 5}"])
def test_duplicate_setting_in_file_is_rejected(text):
    Path("s.yaml").write_text(text)
    with pytest.raises(MocatError, match=r"s\.yaml: (mmn\.)?k is given twice"):
        build_spaces(file=Path("s.yaml"))
    assert build_spaces("k=3", "k=5")["mmn"].fixed["k"] == 5


def test_duplicate_policy_rule_is_rejected():
    Path("p.yaml").write_text("min_patients: 50\nmin_patients: 5")
    with pytest.raises(MocatError, match="min_patients is given twice"):
        read_policy(Path("p.yaml"))


def test_printed_settings_parse_to_the_defaults():
    Path("s.yaml").write_text(re.sub(r"(?m)^# (?=m\w+\.)", "", run_mocat("settings").stdout))
    assert "\nmocat.noise" in Path("s.yaml").read_text()
    for model, space in build_spaces(file=Path("s.yaml")).items():
        assert (space.fixed, space.searched) == (
            build_spaces()[model].fixed,
            build_spaces()[model].searched,
        )


def test_first_trial_omits_default_outside_the_user_range():
    first = build_spaces("lambda1=2..3")["mocat"].get_default_trial()
    assert "lambda1" not in first
    assert first["lambda2"] == 0.005


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("lamda1=1", "Did you mean 'lambda1'"),
        ("mocat.k=5", "k is not a setting of 'mocat'"),
        ("noise", "NAME=VALUE"),
        ("noise=", "number"),
        ("noise=-1", "0 or more"),
        ("noise=nan", "number"),
        ("noise=3..1", "low to high"),
        ("k=2.5", "whole number"),
        ("k=[]", "whole number"),
        ("k=[1", "YAML"),
        ("symmetry=both", "either or mutual"),
        ("attention=maybe", "true or false"),
        ("view_weight.c=1", "Unknown setting"),
    ],
)
def test_invalid_setting_is_rejected(option, message):
    with pytest.raises(MocatError, match=message):
        build_spaces(option)


def test_numpy_scalars_are_legal_values():
    MmnSettings(
        k=np.int64(3), sigma2=np.float32(0.5), symmetry=np.str_("mutual")
    ).validate_settings()
    MocatSettings(attention=np.False_, noise=np.int32(1), lambda1=2).validate_settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("steps", value) for value in (20.0, "20", 9, None, np.array([20, 30]))],
        *[("noise", value) for value in (True, np.True_, "1", np.float64("nan"), np.inf)],
        ("attention", 1),
    ],
)
def test_invalid_value_raises_value_error_naming_the_setting(name, value):
    with pytest.raises(ValueError, match=f"Setting {name} must be") as raised:
        MocatSettings(**{name: value}).validate_settings()
    assert isinstance(raised.value, MocatError)


@pytest.mark.parametrize(
    "arguments", [{"trials": 0}, {"seed": -1}, {"device": "gpu"}, {"name": "a/b"}]
)
def test_invalid_option_is_rejected(arguments):
    with pytest.raises(MocatError, match=next(iter(arguments))):
        TrainingOptions(**arguments)


def test_listing_settings_and_reading_plain_files_need_no_pydantic():
    program = (
        "import sys, mocat_mlops.cli.score, mocat_mlops.data.loaders.aligned_views;"
        " from mocat_mlops.cli.settings import settings; settings.callback();"
        " sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=build_subprocess_env())
