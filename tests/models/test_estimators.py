"""Every model follows scikit-learn's estimator protocol."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.forest import Forest
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.sparse import SparseLinear
from mocat_mlops.models.view_weighted import ViewWeightedRidge
from mocat_mlops.preprocessing.transformer import Preprocessor
from mocat_mlops.studies.methods import COMPARATORS

MODELS = [
    MocatClassifier(steps=40, members=1, noise=0.2),
    MmnClassifier(),
    Ridge(C=0.1),
    ViewWeightedRidge(),
    SparseLinear(),
    Forest(tree_count=10),
    Ensemble(estimators=[MmnClassifier(), Ridge(C=0.1)]),
    COMPARATORS["knn"],
]
SLOW_MODEL_NAMES = ("mocat", "sparse", "trees")
parametrize_models = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=[pytest.mark.slow] if model.name in SLOW_MODEL_NAMES else [])
        for model in MODELS
    ],
    ids=lambda model: model.name,
)
def test_estimator_passes_sklearn_checks(model):
    reason = "float32 sums depend on the batch at 1e-7"
    expected_failures = ["check_methods_sample_order_invariance", "check_methods_subset_invariance"]
    check_estimator(
        model, expected_failed_checks=dict.fromkeys(expected_failures, reason), on_skip=None
    )


@parametrize_models
def test_pipeline_matches_standalone_estimator(demo, model):
    sizes = np.array(demo.schema.sizes)
    X = demo.values
    y = demo.labels
    pipeline = make_pipeline(Preprocessor(sizes), clone(model)).fit(X[:140], y[:140])
    standalone = clone(model).set_params(view_sizes=sizes).fit(X[:140], y[:140])
    np.testing.assert_allclose(pipeline.predict_proba(X), standalone.predict_proba(X), atol=1e-6)
    assert pipeline.score(X[140:], y[140:]) > 0.55


@pytest.mark.parametrize("fill_value", [1.0, np.nan], ids=["constant", "missing"])
@pytest.mark.parametrize(
    "model", [MmnClassifier(), ViewWeightedRidge()], ids=lambda model: model.name
)
def test_a_view_without_features_barely_changes_the_predictions(model, fill_value):
    y = np.arange(60) % 2
    rows = np.random.default_rng(0).normal(size=(60, 10)) + y[:, None] / 2
    extended_rows = np.c_[rows, np.full((60, 3), fill_value)]
    expected = clone(model).fit(rows[:40], y[:40]).predict_proba(rows[40:])
    extended = clone(model).set_params(view_sizes=[10, 3]).fit(extended_rows[:40], y[:40])
    actual = extended.predict_proba(extended_rows[40:])
    assert np.corrcoef(actual[:, 1], expected[:, 1])[0, 1] > 0.97
    assert actual.std() > 0.5 * expected.std()


def test_preprocessor_works_with_an_sklearn_estimator(demo):
    pipeline = make_pipeline(Preprocessor(demo.schema.sizes), LogisticRegression(alpha=1 / 0.01))
    assert cross_val_score(pipeline, demo.values, demo.labels).mean() > 0.7


def test_grid_search_accepts_numpy_values(demo):
    grid = {"k": np.array([1, 20]), "view_weights": [np.ones(3)], "symmetry": np.array(["either"])}
    search = GridSearchCV(MmnClassifier(view_sizes=demo.schema.sizes), grid, cv=3)
    assert search.fit(demo.values, demo.labels).best_params_["k"] == 20


def test_random_state_controls_reproducibility(demo):
    def fit_and_predict(random_state):
        model = MocatClassifier(steps=10, components=8, random_state=random_state)
        return model.fit(demo.values, demo.labels).predict_proba(demo.values)

    assert np.array_equal(fit_and_predict(3), fit_and_predict(np.int64(3)))
    assert np.array_equal(
        fit_and_predict(np.random.RandomState(3)), fit_and_predict(np.random.RandomState(3))
    )
    assert not np.array_equal(fit_and_predict(None), fit_and_predict(None))


@pytest.mark.parametrize(
    ("model", "parameter_name"),
    [
        (MocatClassifier(noise=-1), "noise"),
        (MmnClassifier(k=0.5), "k"),
        (MmnClassifier(view_weights=[1, 2]), "view_weights"),
        (MmnClassifier(view_sizes=[3]), "view_sizes"),
        (Ridge(C=-1), "C"),
        (ViewWeightedRidge(fusion="other"), "fusion"),
        (SparseLinear(penalty=0), "penalty"),
        (SparseLinear(l1_ratio=0), "l1_ratio"),
        (Forest(tree_count=0), "tree_count"),
        (Forest(max_depth=0), "max_depth"),
        (Ensemble(), "estimators"),
        (Ensemble(estimators=[MmnClassifier()] * 2, weights=[2, -1]), "weights"),
        (Ensemble(estimators=[MmnClassifier()], weights=[0]), "weights"),
        (Ensemble(estimators=[MmnClassifier(k=0)]), "k"),
    ],
)
def test_invalid_parameter_raises_value_error(demo, model, parameter_name):
    with pytest.raises(ValueError, match=parameter_name):
        model.fit(demo.values, demo.labels)
