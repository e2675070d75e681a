# /// script
# requires-python = ">=3.14"
# dependencies = ["pandas", "scikit-learn", "scikit-survival"]
# ///
"""The predictions of a ridge, a lasso and a random forest, as a careful user would fit them.

MOCAT_TEST_DATA=DIRECTORY uv run --script benchmarks/peers.py [TASK_PATTERN]

It has its own environment, because scikit-survival's licence is the GPL.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import ElasticNetCV, LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from task_files import PEERS_DIRECTORY, TaskSplit, write_predictions

FOLD_COUNT = 5
MAX_Z_SCORE = 8
CLINICAL_PENALTY_FACTOR = 0.01  # in a Cox model


class Design(NamedTuple):
    train: np.ndarray
    test: np.ndarray

    def rotate_rows(self) -> Design:
        """Return the principal components, on which a ridge is the same but faster."""
        axes = np.linalg.svd(self.train, full_matrices=False).Vh
        return Design(*(rows @ axes.T / self.train.shape[1] ** 0.5 for rows in self))


def standardise_view(view: pd.DataFrame, train_count: int, is_clinical: bool) -> np.ndarray:
    """Return the z-scores of `view`, after a log if it has skewed values or proportions."""
    train = view.iloc[:train_count]
    is_skewed = train.skew().median() > 1 and train.max(axis=None) > 2
    has_proportions = abs(train.sum(axis=1).median() - 1) < 0.05
    if not is_clinical and train.min(axis=None) >= 0 and (is_skewed or has_proportions):
        offset = np.nanquantile(train[train > 0], 0.01)
        view = np.log(view.clip(lower=0) + offset)
        train = view.iloc[:train_count]
    z_scores = ((view - train.mean()) / train.std()).loc[:, train.std() > 0]
    return z_scores.fillna(0).clip(-MAX_Z_SCORE, MAX_Z_SCORE).to_numpy(np.float32)


def predict_classes(design: Design, labels: pd.DataFrame, groups: np.ndarray) -> dict:
    y = labels["label"].to_numpy(str)
    classes = np.unique(y)
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    search_options = {
        "cv": list(splitter.split(y, y, groups)),
        "scoring": make_scorer(
            log_loss, response_method="predict_proba", greater_is_better=False, labels=classes
        ),
    }
    ridge = LogisticRegression(max_iter=300)
    lasso = LogisticRegression(l1_ratio=1, solver="liblinear", tol=0.01, random_state=0)
    models = {
        "ridge": GridSearchCV(ridge, {"C": np.logspace(-1, 4, 8)}, **search_options),
        "lasso": GridSearchCV(
            OneVsRestClassifier(lasso), {"estimator__C": [0.03, 0.1, 0.3, 1]}, **search_options
        ),
        "forest": RandomForestClassifier(500, random_state=0),
    }
    predictions = {}
    for name, model in models.items():
        train, test = design.rotate_rows() if name == "ridge" else design
        probabilities = model.fit(train, y).predict_proba(test)
        predictions[name] = dict(zip(classes, probabilities.T, strict=True))
    return predictions


def predict_numbers(design: Design, targets: pd.DataFrame, groups: np.ndarray) -> dict:
    folds = list(GroupKFold(FOLD_COUNT, shuffle=True, random_state=0).split(groups, groups=groups))
    feature_fraction = min(0.33, 300 / design.train.shape[1])
    models = {
        "ridge": RidgeCV(np.logspace(-3, 3, 13), cv=folds, scoring="neg_mean_squared_error"),
        "lasso": ElasticNetCV(alphas=15, eps=0.03, cv=folds, tol=0.01),
        "forest": RandomForestRegressor(
            200, max_features=feature_fraction, min_samples_leaf=3, random_state=0
        ),
    }
    predictions = {}
    for name, model in models.items():
        train, test = design.rotate_rows() if name == "ridge" else design
        predictions[name] = {
            column: y.std() * model.fit(train, y / y.std()).predict(test)
            for column, y in targets.items()
        }
    return predictions


def predict_cox_risks(
    design: Design, y: np.ndarray, clinical_count: int, l1_ratio: float, penalties: np.ndarray
) -> np.ndarray:
    """Return the risks of a Cox model whose penalty has the best cross-validated concordance."""
    train, test = (rows.astype(float) for rows in design)
    factors = np.where(np.arange(train.shape[1]) < clinical_count, CLINICAL_PENALTY_FACTOR, 1)
    model = CoxnetSurvivalAnalysis(
        l1_ratio=l1_ratio, alphas=penalties, penalty_factor=factors, tol=1e-4
    )
    concordance_sums = np.zeros(len(penalties))
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    try:
        for fit_rows, valid_rows in splitter.split(train, y["event"]):
            model.fit(train[fit_rows], y[fit_rows])
            for index, penalty in enumerate(penalties):
                risks = model.predict(train[valid_rows], penalty)
                concordance_sums[index] += concordance_index_censored(
                    y["event"][valid_rows], y["time"][valid_rows], risks
                )[0]
        return model.fit(train, y).predict(test, penalties[concordance_sums.argmax()])
    except ArithmeticError:  # The solver diverges at a penalty that is too low.
        return predict_cox_risks(design, y, clinical_count, l1_ratio, 2 * penalties)


def predict_survival(design: Design, labels: pd.DataFrame, clinical_count: int) -> dict:
    y = Surv.from_arrays(labels["event"].astype(bool), labels["time"])
    components = Design(*(rows[:, clinical_count:] for rows in design)).rotate_rows()
    ridge_design = Design(
        *(
            np.hstack([rows[:, :clinical_count], 10 * scores[:, :-1]])
            for rows, scores in zip(design, components, strict=True)
        )
    )
    forest = RandomSurvivalForest(200, min_samples_leaf=10, low_memory=True, random_state=0)
    risks = {
        "ridge": predict_cox_risks(ridge_design, y, clinical_count, 1e-3, np.logspace(2, -1, 8)),
        "lasso": predict_cox_risks(design, y, clinical_count, 0.5, np.geomspace(0.5, 0.1, 7)),
        "forest": forest.fit(design.train, y).predict(design.test),
    }
    return {name: {"risk": risk} for name, risk in risks.items()}


def predict_with_peers(split: TaskSplit) -> dict[str, pd.DataFrame]:
    warnings.simplefilter("ignore")
    spec = split.spec
    labels = split.read_labels("train")
    test_samples = split.read_labels("test").index
    blocks = {}
    for name, view in split.read_views().items():
        numeric_view = pd.get_dummies(view, dtype=float).reindex(labels.index.append(test_samples))
        blocks[name] = standardise_view(numeric_view.astype(float), len(labels), name == "clinical")
    clinical_block = blocks.pop("clinical", np.empty((len(labels) + len(test_samples), 0), "f4"))
    design = Design(*np.split(np.hstack([clinical_block, *blocks.values()]), [len(labels)]))
    groups = labels[spec["group_column"]] if spec.get("group_column") else range(len(labels))
    match spec["kind"]:
        case "classes":
            predictions = predict_classes(design, labels, np.array(groups))
        case "number":
            predictions = predict_numbers(design, labels[spec["label_columns"]], np.array(groups))
        case _:
            predictions = predict_survival(design, labels, clinical_block.shape[1])
    return {name: pd.DataFrame(columns, test_samples) for name, columns in predictions.items()}


if __name__ == "__main__":
    write_predictions(predict_with_peers, "".join(sys.argv[1:]), PEERS_DIRECTORY)
