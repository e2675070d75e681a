"""Every model setting, declared once: its default, its legal values and its search range.

MLflow's Compare page opens on the first three differing parameters by name, so no searched
setting has a name that sorts before the λs, or before k and sigma2.
"""

import math
from dataclasses import dataclass
from typing import Any

from mocat_mlops.settings.base import Choices, Range, Settings, define_setting


def _define_width(default: int, description: str, minimum: int = 1) -> Any:
    return define_setting(default, description, legal=(minimum, 8192))


@dataclass(eq=False, repr=False, kw_only=True)
class MocatShape(Settings):
    """MOCAT's architecture settings. Networks for which they are equal can be merged into one."""

    components: int = _define_width(
        80, "Principal components per view; 0 disables the projection", minimum=0
    )
    hidden: int = _define_width(32, "Hidden width of each view's autoencoder")
    code: int = _define_width(16, "Width of each view's latent code")
    fusion_hidden: int = _define_width(32, "First hidden width of the fusion autoencoder")
    fusion_hidden2: int = _define_width(0, "Its second hidden width; 0 for none", minimum=0)
    tokens: int = define_setting(4, "Tokens that the fused code is split into", legal=(1, 64))
    heads: int = define_setting(2, "Attention heads", legal=(1, 64))
    head_width: int = _define_width(4, "Width of a head; the fused code is tokens × heads × this")
    classifier_hidden: int = _define_width(
        32, "First hidden width of the classifier and of ConfNet"
    )
    classifier_hidden2: int = _define_width(0, "Their second hidden width; 0 for none", minimum=0)
    members: int = define_setting(2, "Networks trained in parallel and averaged", legal=(1, 256))
    auxiliary: bool = define_setting(True, "Use the auxiliary classifiers")
    attention: bool = define_setting(True, "Use self-attention")
    confnet: bool = define_setting(True, "Use ConfNet")

    def get_architecture_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MocatShape.get_setting_specs()}


@dataclass(eq=False, repr=False, kw_only=True)
class MocatSettings(MocatShape):
    """MOCAT's settings. The four λs default to the paper's values."""

    lambda1: float = define_setting(
        1.0, "λ1, weight of each view's reconstruction", search=Range(0.01, 3.0, log=True)
    )
    lambda2: float = define_setting(
        0.005, "λ2, weight of each auxiliary classifier", search=Range(0.003, 3.0, log=True)
    )
    lambda3: float = define_setting(
        0.5, "λ3, weight of the fused reconstruction", search=Range(0.01, 3.0, log=True)
    )
    lambda4: float = define_setting(
        0.5, "λ4, weight of the confidence loss", search=Range(0.01, 3.0, log=True)
    )
    noise: float = define_setting(
        2.0, "Gaussian input noise, in standard deviations", search=Range(0.5, 8.0, log=True)
    )
    unit_dropout: float = define_setting(
        0.1, "Dropout rate of the hidden units", legal=(0, 0.95), search=Range(0.0, 0.35)
    )
    weight_decay: float = define_setting(
        0.1, "AdamW weight decay", search=Range(0.01, 1.0, log=True)
    )
    weighting_power: float = define_setting(
        0.5,
        "Each feature is weighted by its F statistic to this power",
        legal=(0, 4),
        search=Choices((0.0, 0.5, 1.0)),
    )
    teacher_sparsity: float = define_setting(
        0.5,
        "The sparse model's weight in the teacher; the ridge model has the rest",
        legal=(0, 1),
        search=Range(0.0, 1.0),
    )
    teacher_weight: float = define_setting(
        0.9,
        "The weight of the teacher's outputs in the loss, in place of the labels; 0 for no teacher",
        legal=(0, 1),
        search=Choices((0.0, 0.9)),
    )
    view_dropout: float = define_setting(
        0.1, "Probability of masking a sample's view", legal=(0, 0.95)
    )
    label_smoothing: float = define_setting(0.0, "Label smoothing", legal=(0, 0.95))
    learning_rate: float = define_setting(
        0.015, "Peak of the one-cycle schedule", legal=(1e-8, math.inf)
    )
    steps: int = define_setting(120, "Optimiser steps", legal=(10, 1_000_000))
    batch_size: int = define_setting(64, "Rows per step", legal=(2, 65_536))


PAPER_P_VALUE = 0.01  # of the fused network's feature selection

MOCAT_PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    # The released model's widths and the paper's λs. The paper gives no optimiser settings.
    "paper": {
        **{name: getattr(MocatSettings, name) for name in map("lambda{}".format, range(1, 5))},
        "components": 0,
        "hidden": 3000,
        "code": 180,
        "fusion_hidden": 3000,
        "fusion_hidden2": 2048,
        "tokens": 5,
        "heads": 4,
        "head_width": 25,
        "classifier_hidden": 2800,
        "classifier_hidden2": 1024,
        "members": 1,
        "weighting_power": 0.0,
        "teacher_weight": 0.0,
        "teacher_sparsity": 0.5,
        "distance_axes": 0,
        "p_value": PAPER_P_VALUE,
        "noise": 0.0,
        "unit_dropout": 0.3,
        "weight_decay": 0.01,
        "view_dropout": 0.0,
        "steps": 150,
        "learning_rate": 1e-4,
    },
}

PAPER_SIGMA2 = 510.0


@dataclass(eq=False, repr=False, kw_only=True)
class MmnSettings(Settings):
    """The fused-network classifier's settings."""

    sigma2: float = define_setting(
        0.5,
        "σ² as a multiple of each view's median squared distance",
        legal=(1e-9, math.inf),
        search=Range(0.02, 3.0, log=True),
    )
    uniform_sigma2: float = define_setting(
        0.0, "One σ² for all views, in place of sigma2; 0 for none"
    )
    k: int = define_setting(
        20, "K, the number of neighbours", legal=(1, 1_000_000), search=Range(3, 80, log=True)
    )
    symmetry: str = define_setting(
        "either",
        "Link two patients when either has the other as a neighbour, or only when both do",
        legal=("either", "mutual"),
        search=Choices(("either", "mutual")),
    )
    size_correction: float = define_setting(
        0.0,
        "Votes are divided by class size to this power",
        legal=(0, 2),
        search=Range(0.0, 1.0),
    )
    vote_power: float = define_setting(
        1.0,
        "Vote fractions are raised to this power, which calibration then undoes",
        legal=(0.01, 20),
    )
    view_weight: float = define_setting(
        1.0,
        "A view's weight in the fusion, searched per view as view_weight.<view>",
        legal=(1e-9, math.inf),
        search=Range(0.03, 1.0, log=True),
        per_view=True,
    )
    distance_axes: int = define_setting(
        10,
        "Principal axes per view on which distances are measured; 0 for the features themselves",
        legal=(0, 8192),
    )
    p_value: float = define_setting(1.0, "Features are kept at or below this p", legal=(0, 1))
