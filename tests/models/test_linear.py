"""The view-weighted regression, compared with scikit-learn on explicitly scaled features."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression
from support.model_fitting import make_classification, make_trainer

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.view_weighted import ViewWeightedRidge
from mocat_mlops.preprocessing import projection
from mocat_mlops.preprocessing.feature_weights import compute_robust_weights
from mocat_mlops.preprocessing.transformer import Dataset

WIDTHS = np.array([70, 10, 25])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("power", [0.0, 1.0])
@pytest.mark.parametrize(
    ("settings", "view_weights"),
    [
        ({"fusion": "by_feature"}, WIDTHS),
        ({"fusion": "by_view"}, [1, 1, 1]),
        ({"fusion": "by_view", "lead": 1}, [1, 8, 1]),
        ({"fusion": "apart"}, None),
    ],
)
def test_each_fusion_is_a_logistic_regression_on_scaled_features(
    class_count, power, settings, view_weights
):
    rng = np.random.default_rng(class_count)
    labels = np.arange(48) % class_count
    views = [rng.normal(size=(48, width)) + 0.4 * labels[:, None] for width in WIDTHS]
    views = [view - view.mean(0) for view in views]
    feature_weights = [f_classif(view, labels)[0].clip(1e-3) ** power for view in views]
    scaled = [
        view * weight / np.linalg.norm(weight)
        for view, weight in zip(views, feature_weights, strict=True)
    ]

    def fit_logits(rows):
        return LogisticRegression(alpha=1 / 3, tol=1e-8).fit(rows, labels).predict_log_proba(rows)

    if view_weights is None:
        expected = np.mean([fit_logits(view) for view in scaled], 0)
    else:
        scales = np.sqrt(np.divide(view_weights, sum(view_weights)))
        expected = fit_logits(
            np.hstack([view * scale for view, scale in zip(scaled, scales, strict=True)])
        )
    tensors = [torch.tensor(view).float() for view in views]
    present = torch.ones(48, 3)
    data = Dataset(tensors, present, torch.tensor(labels))
    head = ViewWeightedRidge(
        outcome=make_classification(class_count),
        **settings,
        weighting_power=power,
        robust_weights=False,
        C=3,
    ).fit_head(data)
    np.testing.assert_allclose(head(tensors, present)[0], special.softmax(expected, 1), atol=3e-3)


def test_view_weighting_recovers_a_narrow_signal_view_next_to_a_wide_noise_view():
    cohort = generate_cohort(patient_count=120, sizes={"narrow": 8, "wide": 1500}, effect=1.2)
    cohort.values[:, 8:] = np.random.default_rng(0).normal(size=(120, 1500))
    trained = map(make_trainer(cohort).train_model, (ViewWeightedRidge(), Ridge()))
    accuracy = [np.mean(model.validation.argmax(1) == cohort.y) for model in trained]
    assert accuracy[0] > 0.8
    assert accuracy[0] > accuracy[1] + 0.1


def test_approximate_principal_axes_match_exact_pca(monkeypatch):
    monkeypatch.setattr(projection, "MAX_EXACT_SIZE", 50)
    rng = np.random.default_rng(0)
    view = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 200))
    view = torch.tensor(view - view.mean(0)).float()
    axes = projection.compute_principal_axes(view, 10)
    expected = PCA(6, svd_solver="full").fit(view).components_.T
    np.testing.assert_allclose(axes[:, :6].abs(), abs(expected), atol=1e-3)
    assert not axes[:, 6:].any()


def test_binary_scales_restore_the_raw_scale_of_a_mutation():
    raw = np.c_[np.arange(100) < 4, np.arange(100) < 50, np.arange(100)].astype(np.float32)
    standardised = torch.tensor((raw - raw.mean(0)) / raw.std(0))
    with_absent = torch.cat([standardised, torch.zeros(7, 3)])
    np.testing.assert_allclose(
        projection.compute_binary_scales(with_absent), [2 * raw[:, 0].std(), 1, 1], rtol=1e-5
    )


def test_robust_weights_match_their_definition():
    rng = np.random.default_rng(0)
    block = rng.normal(size=(80, 1)) + 0.1 * rng.normal(size=(80, 20))
    rare = np.arange(80)[:, None] < 2
    view = stats.zscore(np.hstack([block, rng.normal(size=(80, 5)), rare]))
    deviations = abs(view - np.median(view, 0)).mean(0)
    expected = deviations / np.sqrt((np.corrcoef(view.T) ** 2).sum(0))
    with_absent = torch.tensor(np.vstack([view, np.zeros((7, 26))])).float()
    weights = compute_robust_weights(with_absent).numpy()
    np.testing.assert_allclose(weights, expected / np.sqrt(np.mean(expected**2)), rtol=1e-4)
    assert weights[20:25].min() > 2 * max(weights[:20].max(), weights[25])
