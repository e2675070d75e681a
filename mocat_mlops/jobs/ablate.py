"""The `ablate` job: refit the models without a module, a view or their true labels."""

from collections.abc import Sequence
from pathlib import Path

from mocat_mlops.jobs.common.method_comparison import MethodComparison
from mocat_mlops.jobs.common.study_runner import PublishedReport, Study
from mocat_mlops.parallel.executors import broadcast_value
from mocat_mlops.reports.ablation import build_ablation_report
from mocat_mlops.studies.ablation import build_ablation_plan, compute_learning_curves
from mocat_mlops.training.checkpoints import Checkpoint


def run_ablation(comparison: MethodComparison, parts: str, output: Path | None) -> PublishedReport:
    """Run the ablations that `parts` lists, and publish their report."""
    plan = build_ablation_plan(comparison.cohort, parts)
    with comparison.open_study("ablate", plan.list_methods(), parts=parts) as study:
        results = comparison.fit(study, plan.list_methods())
        curves = []
        if "curves" in plan.parts:
            mocat_fits = results.fits[plan.full_models["mocat"].name]
            curves = _compute_learning_curves(comparison, study, mocat_fits)
        return study.publish_results(build_ablation_report(results, plan, curves), output)


def _compute_learning_curves(
    comparison: MethodComparison, study: Study, tuned_fits: Sequence[Checkpoint]
) -> list[Checkpoint]:
    """Return and log the learning curves of each split, at that split's tuned settings."""
    splits = comparison.design.splits
    fitter = broadcast_value(study.executor, comparison.fitter)
    calls = {
        f"curves-{index}": (compute_learning_curves, fitter, split, fit.metadata["settings"])
        for index, (split, fit) in enumerate(zip(splits, tuned_fits, strict=True))
    }
    checkpoints = study.run_in_order(calls, "Learning curves")
    for split, checkpoint in zip(splits, checkpoints, strict=True):
        steps = checkpoint.arrays["steps"].tolist()
        variants = zip((True, False), checkpoint.arrays["losses"], strict=True)
        for has_confnet, (train_losses, test_losses) in variants:
            name = f"Learning curve {'with' if has_confnet else 'without'} ConfNet, {split.name}"
            curves = {"training_rows": train_losses.tolist(), "test_rows": test_losses.tolist()}
            params = {"confnet": has_confnet, "run": split.name}
            study.log_fit(study.parent_run, name, params, {}, curves, steps)
    return checkpoints
