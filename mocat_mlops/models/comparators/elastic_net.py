"""The elastic net (Zou and Hastie 2005) for any outcome, with its L1 ratio tuned."""

import numpy as np

from mocat_mlops.models.comparators.base import Candidates, Comparator, Problem, build_grid
from mocat_mlops.models.sparse_solver import PENALTIES, fit_sparse_path


def _run_elastic_net(problem: Problem, l1_ratio: float) -> Candidates:
    test = np.asarray(problem.test)
    heads = fit_sparse_path(
        problem.train, problem.objective, PENALTIES, problem.clinical_mask, l1_ratio
    )
    for penalty, head in zip(PENALTIES, heads, strict=True):
        yield {"penalty": penalty}, test @ head.weights.numpy() + head.bias.numpy()


ELASTIC_NET = {
    "elastic_net": Comparator(
        title="Elastic net",
        method=_run_elastic_net,
        grid=build_grid(l1_ratio=(0.5, 0.1)),
        any_outcome=True,
    )
}
