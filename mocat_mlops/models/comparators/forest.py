"""Breiman's random forest for any outcome: fully grown trees, with hard splits."""

import numpy as np

from mocat_mlops.models.comparators.base import Candidates, Comparator, Problem, build_grid
from mocat_mlops.models.forest import Forest
from mocat_mlops.outcomes.continuous_objective import ContinuousObjective

TREE_COUNT = 200


def _run_forest(problem: Problem, breadth: int, min_samples_leaf: int) -> Candidates:
    """Fit a forest whose splits each consider `breadth` × sqrt(feature count) features."""
    objective = problem.objective
    forest = Forest(
        random_splits=False,
        tree_count=TREE_COUNT,
        max_features_factor=breadth,
        min_samples_leaf=min_samples_leaf,
        max_columns=None,
        max_depth=None,
        max_samples=None,
        ramp_width=1e-9,
        outcome=objective.outcome,
        random_state=problem.seed,
    )
    _, predictions = next(forest.predict_path(problem.train, problem.test))
    if isinstance(objective, ContinuousObjective):
        yield {}, objective.to_linear_predictor(predictions.numpy())[:, None]
    else:
        yield {}, np.log(predictions.numpy())


FOREST = {
    "forest": Comparator(
        title="Random forest",
        method=_run_forest,
        grid=build_grid(breadth=(1, 3), min_samples_leaf=(1, 5)),
        any_outcome=True,
    )
}
