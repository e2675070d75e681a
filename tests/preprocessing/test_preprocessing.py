"""Preprocessing steps, compared with scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from support.model_fitting import fit_preprocessing, make_classification

from mocat_mlops.data.core.value_scale import infer_transform
from mocat_mlops.models.ridge_solver import fit_ridge_path
from mocat_mlops.preprocessing import neighbours
from mocat_mlops.preprocessing.modules import MAX_Z_SCORE, ViewConfig
from mocat_mlops.preprocessing.projection import compute_principal_axes
from mocat_mlops.preprocessing.selection import compute_feature_scores
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.preprocessing import PreprocessingSettings


def generate_centred_matrix(row_count, column_count):
    values = np.random.default_rng(0).normal(size=(row_count, column_count))
    return torch.tensor(values - values.mean(0)).float()


def fit_single_view(rows, categorical=(), **settings):
    rows = torch.as_tensor(rows, dtype=torch.float32)
    plan = ViewConfig(rows.shape[1], PreprocessingSettings(**settings), categorical)
    return fit_preprocessing(rows, torch.arange(len(rows)) % 2, [plan])


def transform_view(preprocessor, rows):
    return preprocessor.transform_rows(torch.as_tensor(rows, dtype=torch.float32)).views[0].numpy()


def test_median_imputation_and_scaling_match_sklearn():
    rows = generate_centred_matrix(30, 8) * 3 + 5
    rows[torch.eye(30, 8) > 0] = rows[20, :4] = torch.nan
    imputed = SimpleImputer(strategy="median").fit_transform(rows.numpy())
    expected = StandardScaler().fit(rows.numpy()).transform(imputed)
    (view,), _, _ = fit_single_view(rows).transform_rows(rows)
    np.testing.assert_allclose(view, expected, atol=1e-5)


def test_constant_and_empty_features_are_dropped_outliers_clipped_and_absent_view_zeroed():
    nan = torch.nan
    train = torch.tensor([[0.1, nan, -1, 1], [0.1, nan, 1, 3]])
    preprocessor = fit_preprocessing(train, torch.tensor([0, 1]), [ViewConfig(3), ViewConfig(1)])
    views, present, drift = preprocessor.transform_rows(torch.tensor([[9, 9, 1000, nan]]))
    assert [view.tolist() for view in views] == [[[MAX_Z_SCORE]], [[0]]]
    assert present.tolist() == [[1, 0]]
    np.testing.assert_allclose(drift[:, :, 0], [[1000, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("transform", "reference"),
    [("log", lambda x: np.log2(x + 0.01)), ("m_value", lambda x: special.logit(x) / np.log(2))],
)
def test_transform_matches_reference_formula(transform, reference):
    raw = np.random.default_rng(0).uniform(0.01, 0.99, (30, 5))
    expected = StandardScaler().fit_transform(reference(raw))
    np.testing.assert_allclose(
        transform_view(fit_single_view(raw, transform=transform), raw), expected, atol=1e-4
    )


def test_betas_of_0_and_1_stay_finite():
    raw = [[0.0], [0.5], [1.0]]
    actual = transform_view(fit_single_view(raw, transform="m_value"), raw)
    np.testing.assert_allclose(actual[:, 0], [-(1.5**0.5), 0, 1.5**0.5], atol=1e-4)


def test_auto_transform_distinguishes_counts_from_log_values():
    counts = np.random.default_rng(0).lognormal(5, 2, (30, 200)).round().astype(np.float32)
    cases = {"counts": counts, "log": counts * 1.01, "none": np.log2(counts + 1)}
    for expected, rows in cases.items():
        assert infer_transform(rows) == expected
    assert infer_transform(counts[:, :20]) == "log"
    assert infer_transform(counts - 1000) == "none"


def test_depth_normalisation_is_robust_to_missing_values():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(7, 1, 300) * rng.lognormal(0, 0.4, (40, 300)))
    preprocessor = fit_single_view(counts)
    deeper = counts * 5.0
    observed_mask = rng.random(300) > 0.2
    deeper[:, ~observed_mask] = np.nan
    difference = transform_view(preprocessor, deeper) - transform_view(preprocessor, counts)
    assert np.abs(difference[:, observed_mask]).max() < 0.2
    assert (
        transform_view(fit_single_view(counts, transform="log"), deeper)[:, observed_mask].mean()
        > 3
    )


def test_feature_filters_keep_the_expected_columns():
    rows = np.tile([[0, 0, 0, 1], [2, 1, 0, 2]], (50, 1)).astype(float)
    rows[:6, 3] = np.nan
    rows[0, 2] = 1
    assert fit_single_view(rows).views[0].dropped == {"rare": 1}
    assert fit_single_view(rows, min_allele_frequency=0).inputs.tolist() == [0, 1, 2, 3]
    assert fit_single_view(rows, min_allele_frequency=0.3).inputs.tolist() == [0]
    assert fit_single_view(rows, max_feature_missing=0.05).inputs.tolist() == [0, 1]
    assert fit_single_view(rows, max_feature_missing=0.06).inputs.tolist() == [0, 1, 3]
    assert fit_single_view(rows, min_variance=0.5).inputs.tolist() == [0]
    assert fit_single_view(rows * 1.5).inputs.tolist() == [0, 1, 2, 3]  # No longer genotypes.


def test_view_above_max_sample_missing_is_absent_and_excluded_from_fitting():
    rows = generate_centred_matrix(30, 40)
    rows[0, :2] = rows[1, :3] = torch.nan
    preprocessor = fit_single_view(rows, max_sample_missing=0.05)
    assert preprocessor.transform_rows(rows).present[:3, 0].tolist() == [1, 0, 1]
    rows[1, 3:] = 1000
    assert torch.equal(
        fit_single_view(rows, max_sample_missing=0.05).views[0].mean, preprocessor.views[0].mean
    )


@pytest.mark.parametrize(("marker_count", "max_features"), [(5, 1000), (400, 1000), (400, 250)])
def test_screening_matches_benjamini_hochberg(marker_count, max_features):
    rows = generate_centred_matrix(60, 3000)
    rows[::2, :marker_count] += 1.5
    rows[torch.rand(60, 3000, generator=torch.Generator().manual_seed(0)) < 0.02] = torch.nan
    p_values = stats.ttest_ind(rows[::2].numpy(), rows[1::2].numpy(), nan_policy="omit").pvalue
    expected_count = np.clip(
        (stats.false_discovery_control(p_values) <= 0.3).sum(), 200, max_features
    )
    assert set(fit_single_view(rows, max_features=max_features).inputs.tolist()) == set(
        p_values.argsort()[:expected_count]
    )


def test_knn_imputation_matches_sklearn(monkeypatch):
    monkeypatch.setattr(neighbours, "IMPUTER_SOFT_MARGIN", 1e-9)  # scikit-learn has no soft margin.
    train = generate_centred_matrix(50, 12)[:40] * 3 + 5
    new = generate_centred_matrix(50, 12)[40:] * 3 + 5
    new[torch.eye(10, 12) > 0] = new[0, 5:9] = torch.nan
    scaler = StandardScaler().fit(train.numpy())
    imputer = KNNImputer(n_neighbors=4).fit(scaler.transform(train.numpy()))
    preprocessor = fit_single_view(train, impute="knn", neighbours=4)
    expected = imputer.transform(scaler.transform(new.numpy()))
    np.testing.assert_allclose(transform_view(preprocessor, new), expected, atol=1e-5)
    assert preprocessor.holds_patients


def test_a_view_that_no_training_row_has_is_ignored():
    all_missing = np.full((6, 3), np.nan)
    assert transform_view(
        fit_single_view(all_missing, transform="counts", impute="knn"), np.ones((1, 3))
    ).tolist() == [[0]]


def test_categorical_features_are_one_hot_encoded():
    rows = np.array([[0, 50], [2, 60], [5, 70], [2, 80]])
    expected = StandardScaler().fit_transform(np.c_[rows[:, :1] == [0, 2, 5], rows[:, 1]])
    np.testing.assert_allclose(
        transform_view(fit_single_view(rows, categorical=[0]), rows), expected, atol=1e-6
    )


def test_feature_scores_match_anova_and_t_test():
    view = generate_centred_matrix(30, 12)
    three_class_labels = torch.arange(30) % 3
    binary_labels = torch.arange(30) % 2
    np.testing.assert_allclose(
        compute_feature_scores(view, three_class_labels, make_classification().objective),
        f_classif(view.double(), three_class_labels),
        rtol=1e-4,
    )
    expected = stats.ttest_ind(
        view[binary_labels == 0].numpy(), view[binary_labels == 1].numpy()
    ).pvalue
    np.testing.assert_allclose(
        compute_feature_scores(view, binary_labels, make_classification().objective)[1],
        expected,
        rtol=1e-4,
    )


@pytest.mark.parametrize("shape", [(40, 10), (10, 40)])
def test_principal_axes_match_sklearn_pca(shape):
    view = generate_centred_matrix(*shape)
    overlap = PCA(5).fit(view.numpy()).components_ @ compute_principal_axes(view, 5).numpy()
    np.testing.assert_allclose(np.abs(overlap), np.eye(5), atol=1e-3)


def test_axes_past_the_rank_are_zero():
    lengths = compute_principal_axes(generate_centred_matrix(4, 40), 6).norm(dim=0)
    np.testing.assert_allclose(lengths, [1, 1, 1, 0, 0, 0], atol=1e-4)


def test_baseline_matches_sklearn_logistic_regression():
    rows = generate_centred_matrix(40, 100)
    labels = torch.arange(30) % 3
    train = rows[:30] - rows[:30].mean(0)
    *_, head = fit_ridge_path(
        Dataset([train], None, labels), make_classification(3).objective, [0.01, 0.1]
    )
    actual, _ = head([rows[30:]], None)
    expected = (
        LogisticRegression(alpha=1 / 0.1)
        .fit(train.numpy(), labels)
        .predict_proba(rows[30:].numpy())
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)
