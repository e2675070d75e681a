"""Plan the papers' ablations as methods of a study, and compute MOCAT's learning curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import torch

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.models.mocat.training_loop import fit_network
from mocat_mlops.models.mocat.training_set import build_training_set
from mocat_mlops.models.teacher import fit_teacher
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import PAPER_P_VALUE, PAPER_SIGMA2, MmnSettings, MocatSettings
from mocat_mlops.studies.method_fit import Method, MethodFitter
from mocat_mlops.studies.resampling import OuterSplit
from mocat_mlops.training.checkpoints import Checkpoint

PARTS = ("modules", "views", "curves", "sweeps", "shuffled")
TITLE_BY_MODEL = {model.name: model.title for model in (MocatClassifier, MmnClassifier)}
# The parts of the study that are compared with each unablated model.
PARTS_BY_MODEL = {"mocat": {"modules", "views", "curves", "shuffled"}, "mmn": {"views", "shuffled"}}
# The settings that remove each of MOCAT's modules.
SETTINGS_BY_MODULE_TITLE: dict[str, dict[str, Any]] = {
    "auxiliary classifiers": {"auxiliary": False},
    "attention": {"attention": False},
    "ConfNet": {"confnet": False},
    "its teacher": {"teacher_weight": 0.0},
}
SIGMA2_SWEEP = (0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 3.0)  # × each view's median squared distance
PATIENTS_PER_NEIGHBOUR_SWEEP = (25, 20, 15, 10, 9, 5)  # the paper's values of N / K
MAX_EXHAUSTIVE_VIEW_COUNT = 5  # if the part "views" is requested by name
CURVE_STEP_FACTOR = 4  # multiplies the tuned number of steps, so that overfitting becomes visible
CURVE_POINT_COUNT = 40


@dataclass
class AblationPlan:
    """The methods of an ablation study, grouped by the part of the study that they belong to."""

    parts: Sequence[str]
    full_models: dict[str, Method] = field(default_factory=dict)  # the unablated models, by name
    modules: list[Method] = field(default_factory=list)
    views: list[Method] = field(default_factory=list)
    sweeps: dict[str, list[Method]] = field(default_factory=dict)  # by the setting that changes
    shuffled: list[Method] = field(default_factory=list)

    def group_methods_by_part(self) -> dict[str, list[Method]]:
        return {
            "whole": list(self.full_models.values()),
            "modules": self.modules,
            "views": self.views,
            **{f"sweep of {name}": methods for name, methods in self.sweeps.items()},
            "shuffled": self.shuffled,
        }

    def list_methods(self) -> list[Method]:
        return [method for methods in self.group_methods_by_part().values() for method in methods]


def build_ablation_plan(cohort: Cohort, parts_option: str) -> AblationPlan:
    """Return the plan for `parts_option`: a comma-separated subset of `PARTS`, or "all"."""
    requested_parts = [part.strip().lower() for part in parts_option.split(",")]
    for part in requested_parts:
        if part not in (*PARTS, "all"):
            advice = format_suggestion(part, ["all", *PARTS])
            raise MocatError(f"Unknown part '{part}'. {advice}")
    plan = AblationPlan(
        [part for part in PARTS if part in requested_parts or "all" in requested_parts]
    )
    views = list(cohort.schema.views)
    plan.full_models = {
        model: Method(title, model)
        for model, title in TITLE_BY_MODEL.items()
        if PARTS_BY_MODEL[model] & set(plan.parts)
    }
    if "modules" in plan.parts:
        plan.modules = [
            Method(f"MOCAT without {title}", "mocat", settings)
            for title, settings in SETTINGS_BY_MODULE_TITLE.items()
        ]
    if "views" in plan.parts:
        is_exhaustive = "views" in requested_parts and len(views) <= MAX_EXHAUSTIVE_VIEW_COUNT
        plan.views = [
            Method(f"{title} on {format_view_subset(subset, views)}", model, views=subset)
            for model, title in TITLE_BY_MODEL.items()
            for subset in _list_view_subsets(views, is_exhaustive)
        ]
    if "sweeps" in plan.parts:
        plan.sweeps = _build_sweeps(cohort)
    if "shuffled" in plan.parts:
        plan.shuffled = [
            Method(f"{title}, labels shuffled", model, shuffle_labels=True)
            for model, title in TITLE_BY_MODEL.items()
        ]
    return plan


def _list_view_subsets(views: Sequence[str], is_exhaustive: bool) -> list[tuple[str, ...]]:
    """Return the non-empty proper subsets of `views`.

    Unless `is_exhaustive`, return only single views and leave-one-out subsets.
    """
    sizes = [size for size in range(1, len(views)) if is_exhaustive or size in (1, len(views) - 1)]
    return [subset for size in sizes for subset in combinations(views, size)]


def format_view_subset(subset: Sequence[str], views: Sequence[str]) -> str:
    """Return a short description of a `subset` of `views`. An empty one denotes all views."""
    if not subset:
        return "all views"
    if len(subset) > 3:
        return "all but " + " and ".join(view for view in views if view not in subset)
    return " + ".join(subset)


def _build_sweeps(cohort: Cohort) -> dict[str, list[Method]]:
    """Return the σ² and K sweeps of the paper's fused network: untuned, with equal view weights."""
    settings = {
        name: spec.default for name, spec in MmnSettings.get_setting_specs().items() if spec.search
    }
    view_weight = settings.pop("view_weight")
    settings |= {"uniform_sigma2": 0.0, "distance_axes": 0, "p_value": PAPER_P_VALUE}
    settings |= {f"view_weight.{view}": view_weight for view in cohort.schema.views}

    def make_method(description: str, **overrides: float) -> Method:
        return Method(f"{MmnClassifier.title} at {description}", "mmn", settings | overrides)

    neighbour_counts = {
        max(round(len(cohort.samples) / ratio), 1) for ratio in PATIENTS_PER_NEIGHBOUR_SWEEP
    }
    return {
        "sigma2": [
            *(make_method(f"σ² = {scale:g} × median", sigma2=scale) for scale in SIGMA2_SWEEP),
            make_method(f"σ² = {PAPER_SIGMA2:g}", uniform_sigma2=PAPER_SIGMA2),
        ],
        "k": [make_method(f"K = {k}", k=k) for k in sorted(neighbour_counts)],
    }


def compute_learning_curves(
    fitter: MethodFitter, split: OuterSplit, settings: Mapping[str, Any]
) -> Checkpoint:
    """Train MOCAT with `settings`, and return its loss at regular steps.

    The result has the arrays `steps` and `losses`. The axes of `losses` are [with and without
    ConfNet, training and test rows, steps]. The test rows are only evaluated, and affect nothing.
    """
    cohort, training_data = fitter.prepare_split(Method("curves", MocatClassifier.name), split)
    objective = training_data.outcome.objective
    is_clinical = [view in cohort.clinical_views for view in cohort.schema.views]
    tuned_settings = MocatSettings(
        **{name: settings[name] for name in MocatSettings.get_setting_specs()}
    )
    tuned_settings.steps *= CURVE_STEP_FACTOR
    train_rows = training_data.standardise_rows()
    test_rows = training_data.standardise_rows(
        cohort.values[split.is_test], cohort.sites[split.is_test]
    )
    train_set = Dataset(train_rows.views, train_rows.present, torch.from_numpy(training_data.y))
    test_y = torch.from_numpy(cohort.y[split.is_test])
    test_set = Dataset(test_rows.views, test_rows.present, test_y)
    teacher = fit_teacher(train_set, objective, is_clinical)
    training_set = build_training_set(train_set, teacher, objective, tuned_settings, is_clinical)
    training_set = training_set.with_teacher_weight(tuned_settings.teacher_weight)
    projections = training_set.projections
    train_set = train_set._replace(views=projections(train_set.views))
    test_set = test_set._replace(views=projections(test_set.views))
    recorded_steps = range(0, tuned_settings.steps, tuned_settings.steps // CURVE_POINT_COUNT)
    losses = []
    # With λ4 = 0, ConfNet affects no other layer, so both variants train as one network.
    variants = [
        replace(tuned_settings, confnet=True, lambda4=weight)
        for weight in (tuned_settings.lambda4, 0.0)
    ]
    members = [
        training_set.create_member(variant)
        for variant in variants
        for _ in range(tuned_settings.members)
    ]

    @torch.no_grad()
    def record_losses(step: int, network: MocatNetwork) -> None:
        fitter.cancellation.raise_if_cancelled()
        if step not in recorded_steps:
            return
        for views, _, y in (train_set, test_set):
            inputs = [view.to(fitter.device).T.expand(len(members), -1, -1) for view in views]
            outputs = network.eval()(inputs).outputs
            predictions = objective.build_link()(outputs).unflatten(0, (len(variants), -1)).mean(1)
            row_losses, _ = objective.compute_row_metrics(predictions.mT.cpu(), y)
            losses.append(row_losses.mean(1).tolist())
            network.train()

    fit_network(members, objective, split.seed, fitter.device, record_losses)
    curves = np.reshape(losses, (len(recorded_steps), 2, len(variants))).T
    return Checkpoint({}, {"steps": np.array(recorded_steps), "losses": curves})
