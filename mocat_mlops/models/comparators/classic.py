"""KNN, SVM, lasso and XGBoost classifiers, on the concatenated views."""

from types import ModuleType

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from mocat_mlops.errors import import_optional_module
from mocat_mlops.models.comparators.base import (
    Candidates,
    Comparator,
    Matrix,
    Problem,
    build_grid,
    convert_margins_to_logits,
    convert_votes_to_logits,
)

NEIGHBOUR_COUNTS = (1, 3, 5, 7, 10, 15, 20, 30, 45, 70)
SVM_C = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
LASSO_C = (0.01, 0.02, 0.04, 0.07, 0.12, 0.2, 0.4, 1.0, 3.0)
BOOSTING_ROUNDS = range(10, 201, 10)


def _compute_squared_distances(train: Matrix, test: Matrix) -> list[Matrix]:
    """Return the squared distances to the training rows, from `train` and from `test`."""
    return [euclidean_distances(rows, train, squared=True) for rows in (train, test)]


def _run_knn(problem: Problem) -> Candidates:
    train_distances, test_distances = _compute_squared_distances(*problem.concatenate_views())
    for k in NEIGHBOUR_COUNTS:
        model = KNeighborsClassifier(min(k, len(train_distances)), metric="precomputed")
        model.fit(train_distances, problem.labels)
        yield {"k": k}, convert_votes_to_logits(model.predict_proba(test_distances))


def run_rbf_svm(train: Matrix, labels: np.ndarray, test: Matrix, gamma: float) -> Candidates:
    """Yield the logits for each C. The kernel's coefficient is `gamma` over the feature count."""
    train_kernel, test_kernel = (
        np.exp(-gamma / train.shape[1] * distances)
        for distances in _compute_squared_distances(train, test)
    )
    for c in SVM_C:
        model = OneVsRestClassifier(SVC(C=c, kernel="precomputed", random_state=0))
        model.fit(train_kernel, labels)
        yield {"C": c}, convert_margins_to_logits(model.decision_function(test_kernel))


def _run_svm(problem: Problem, gamma: float) -> Candidates:
    train, test = problem.concatenate_views()
    return run_rbf_svm(train, problem.labels, test, gamma)


def _run_lasso(problem: Problem) -> Candidates:
    train, test = problem.concatenate_views()
    for c in LASSO_C:
        binary_model = LogisticRegression(alpha=1 / c, l1_ratio=1, solver="newton-cd", tol=1e-3)
        model = OneVsRestClassifier(binary_model).fit(train, problem.labels)
        yield {"C": c}, convert_margins_to_logits(model.decision_function(test))


def _import_xgboost(*_: int) -> ModuleType:
    """Import xgboost or raise MocatError. As a `Comparator.limit`, it ignores its arguments."""
    return import_optional_module("xgboost", "xgboost", "The method xgboost")


def _run_xgboost(problem: Problem, max_depth: int) -> Candidates:
    train, test = problem.concatenate_views()
    model = _import_xgboost().XGBClassifier(
        n_estimators=BOOSTING_ROUNDS[-1],
        max_depth=max_depth,
        learning_rate=0.1,
        subsample=0.8,
        colsample_bytree=0.3,
        max_bin=16,
        n_jobs=1,
        random_state=problem.seed,
    )
    model.fit(train, problem.labels)
    for round_count in BOOSTING_ROUNDS:
        margins = model.predict(test, output_margin=True, iteration_range=(0, round_count))
        yield {"rounds": round_count}, convert_margins_to_logits(margins)


CLASSIC = {
    "knn": Comparator(title="KNN", method=_run_knn),
    "svm": Comparator(
        title="SVM", method=_run_svm, grid=build_grid(gamma=(1.0, 0.3, 0.1, 2.0, 0.03))
    ),
    "lasso": Comparator(title="Lasso", method=_run_lasso),
    "xgboost": Comparator(
        title="XGBoost",
        method=_run_xgboost,
        grid=build_grid(max_depth=(3, 1)),
        limit=_import_xgboost,
    ),
}
