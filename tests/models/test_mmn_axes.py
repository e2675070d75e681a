"""The fused network's distances on the teacher's axes and the principal axes."""

import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from support.model_fitting import generate_dataset

from mocat_mlops.models.mmn import MmnClassifier
from mocat_mlops.models.mmn.axes import TEACHER_VARIANCE_FRACTION
from mocat_mlops.models.mmn.network import StoredPatients
from mocat_mlops.models.teacher import count_teacher_axes, fit_teacher
from mocat_mlops.preprocessing.transformer import Dataset


def store_patients(dataset, outcome, p_value=1.0):
    teacher = fit_teacher(dataset, outcome.objective, ())
    return StoredPatients(dataset, outcome.objective, p_value, teacher, axis_count=4)


def test_distances_match_scipy_on_the_coordinates():
    dataset, outcome = generate_dataset("binary", 60, widths=(10, 30))
    stored = store_patients(dataset, outcome)
    queries = [view[:5] + 0.3 for view in dataset.views]
    distances = stored(queries, dataset.present[:5])
    for index, (view, query) in enumerate(zip(dataset.views, queries, strict=True)):
        axes = stored.views[index].axes
        expected = cdist(query @ axes, view @ axes, "sqeuclidean")
        assert_allclose(distances[:, index], expected, rtol=1e-4, atol=1e-4)


def test_coordinates_divide_the_variance_of_the_view():
    dataset, outcome = generate_dataset("survival", 60, widths=(30,))
    coordinates = store_patients(dataset, outcome).views[0].patients
    fractions = coordinates.square().sum(1) / dataset.views[0].square().sum()
    assert len(fractions) == count_teacher_axes(outcome) + 4
    assert fractions.sum() == pytest.approx(1, abs=1e-4)
    assert fractions[:-4].sum() == pytest.approx(TEACHER_VARIANCE_FRACTION, abs=1e-4)


def test_a_feature_that_fails_p_value_has_no_effect():
    dataset, outcome = generate_dataset("regression", 60, widths=(30,))
    stored = store_patients(dataset, outcome, p_value=0.2)
    (feature_mask,) = stored.feature_masks
    assert 3 <= feature_mask.sum() < 20
    assert_allclose(stored.views[0].axes[~feature_mask], 0, atol=1e-6)


def test_projected_distances_beat_raw_distances_among_noise_features():
    dataset, outcome = generate_dataset("binary", 300, widths=(100,))
    (view,), present, y = dataset

    def compute_test_auc(distance_axes):
        model = MmnClassifier(outcome=outcome, distance_axes=distance_axes)
        head = model.fit_head(Dataset([view[:100]], present[:100], y[:100]))
        with torch.no_grad():
            return roc_auc_score(y[100:], head([view[100:]], present[100:])[0][:, 1])

    assert compute_test_auc(10) > compute_test_auc(0)
