"""The MMN classifier, compared with manual calculations and scikit-learn's graphs."""

from math import exp

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from support.model_fitting import make_classification

from mocat_mlops.models.mmn import MmnClassifier, network
from mocat_mlops.models.mmn.network import (
    NeighbourVote,
    StoredPatients,
    compute_distance_statistics,
)
from mocat_mlops.models.mmn.shortlist import Shortlist
from mocat_mlops.outcomes.classification.objective import VOTE_SMOOTHING
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MmnSettings
from mocat_mlops.settings.preprocessing import PreprocessingSettings

# Four patients, two views of one feature. Each has mean 0 and deviation 1 once divided by √5.
#   patient  class  view 1  view 2
#      p       A      -3      -1
#      q       A      -1      -3
#      r       B       1       3
#      s       B       3       1
ROWS = [[-3, -1], [-1, -3], [1, 3], [3, 1]]
LABELS = list("AABB")
# The query is at (-0.4, 1.5). Its squared distances, before dividing by 5:
#   view 1: p 6.76, q 0.36, r 1.96, s 11.56        view 2: p 6.25, q 20.25, r 2.25, s 0.25
# With σ² = 1/5 a weight is exp(-squared distance). Each patient's nearest neighbour is at 4.
QUERY = [[-0.4, 1.5]]


def predict_vote_fractions(query=QUERY, rows=ROWS, labels=LABELS, **settings):
    settings = {"view_sizes": [1, 1], "distance_axes": 0, "uniform_sigma2": 0.2, "k": 1} | settings
    probabilities = MmnClassifier(**settings).fit(rows, labels).predict_proba(query)[0]
    return probabilities * (1 + 2 * VOTE_SMOOTHING) - VOTE_SMOOTHING


def assert_votes(actual, votes_a, votes_b):
    np.testing.assert_allclose(
        actual, np.array([votes_a, votes_b]) / (votes_a + votes_b), atol=1e-6
    )


def test_mutual_symmetry_matches_manual_calculation():
    # The query selects q in view 1 and s in view 2, and is within 4 of both.
    assert_votes(predict_vote_fractions(symmetry="mutual"), exp(-0.36), exp(-0.25))


def test_either_symmetry_matches_manual_calculation():
    # The query does not select r, but in both views is closer to r than r's nearest neighbour.
    assert_votes(
        predict_vote_fractions(symmetry="either"), exp(-0.36), exp(-1.96) + exp(-0.25) + exp(-2.25)
    )


def test_view_weights_match_manual_calculation():
    assert_votes(
        predict_vote_fractions(symmetry="mutual", view_weights=[3, 1]), 3 * exp(-0.36), exp(-0.25)
    )


def test_relative_sigma2_matches_manual_calculation():
    # The six squared distances of each view are 4, 4, 4, 16, 16, 36: the lower median is 4.
    actual = predict_vote_fractions(symmetry="mutual", uniform_sigma2=0.0, sigma2=0.5)
    assert_votes(actual, exp(-0.36 / 2), exp(-0.25 / 2))


def test_k_above_patient_count_links_all_patients():
    votes_a = exp(-6.76) + exp(-0.36) + exp(-6.25) + exp(-20.25)
    votes_b = exp(-1.96) + exp(-11.56) + exp(-2.25) + exp(-0.25)
    assert_votes(predict_vote_fractions(k=50, symmetry="mutual"), votes_a, votes_b)


def test_an_absent_view_casts_no_vote():
    assert_votes(predict_vote_fractions([[-0.4, np.nan]]), exp(-0.36), exp(-1.96))


def test_tied_neighbours_all_count():
    assert_votes(predict_vote_fractions([[0, np.nan]], symmetry="mutual"), 1, 1)


def test_when_every_weight_underflows_the_nearest_wins():
    assert_votes(predict_vote_fractions(uniform_sigma2=1e-9), 0, 1)


def test_nearest_neighbours_vote_when_there_is_no_mutual_edge():
    # At (-6, 6.5) the query is 9 from p and 12.25 from r, so neither selects it.
    assert_votes(predict_vote_fractions([[-6, 6.5]], symmetry="mutual"), exp(-9), exp(-12.25))


def test_a_view_with_no_feature_passing_casts_no_vote():
    rows = [[-3, -1], [-1, 1], [1, 1], [3, -1]]
    assert_votes(predict_vote_fractions(rows=rows, p_value=0.5), exp(-0.36), exp(-1.96))


def test_best_feature_of_each_view_is_used_when_none_passes_screening():
    rows = np.column_stack([ROWS, [-1, 1, 1, -1]])
    actual = predict_vote_fractions(
        [[-0.4, 1.5, 9]], rows, view_sizes=[1, 2], p_value=1e-9, symmetry="mutual"
    )
    assert_votes(actual, exp(-0.36), exp(-0.25))


def test_size_correction_balances_the_classes():
    # With one σ² far above every distance, each of the 4 patients has one equal vote.
    settings = {"labels": list("ABBB"), "k": 4, "uniform_sigma2": 1e12}
    assert_votes(predict_vote_fractions(**settings), 1, 3)
    assert_votes(predict_vote_fractions(**settings, size_correction=1.0), 1, 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("symmetry", ["mutual", "either"])
def test_votes_match_sklearn_graph_that_includes_the_query(seed, symmetry, monkeypatch):
    monkeypatch.setattr(network, "SOFT_MARGIN", 1e-9)  # scikit-learn has no soft margin.
    rows = np.random.default_rng(seed).normal(size=(41, 6))
    labels = np.arange(40) % 2
    scaled = StandardScaler().fit(rows[:40]).transform(rows)
    weights = np.zeros(41)
    for view in (scaled[:, :2], scaled[:, 2:]):
        graph = NearestNeighbors(n_neighbors=7).fit(view).kneighbors_graph(mode="distance")
        symmetric_graph = graph.minimum(graph.T) if symmetry == "mutual" else graph.maximum(graph.T)
        distances = symmetric_graph.toarray()[40]
        weights += np.exp(-(distances**2) / 2) * (distances > 0)
    settings = {"view_sizes": [2, 4], "k": 7, "uniform_sigma2": 2.0, "symmetry": symmetry}
    assert_votes(
        predict_vote_fractions(rows[40:], rows[:40], labels, **settings),
        *np.bincount(labels, weights[:40]),
    )


def build_fold(seed, patient_count, width, rounded):
    """Return a `Vote` factory, and the squared distances and shortlist of 300 new rows."""
    rng = torch.Generator().manual_seed(seed)
    views = list(torch.randn(2, patient_count + 300, width, generator=rng))
    views = [view.round() for view in views] if rounded else views
    present = (torch.rand(patient_count + 300, 2, generator=rng) > 0.2).float()
    labels = torch.arange(patient_count) % 3
    train = [view[300:] for view in views], present[300:]
    stored = StoredPatients(Dataset(*train, labels), make_classification(3).objective, p_value=1.0)
    geometry = compute_distance_statistics(stored, *train, k=12)

    def make_vote(**settings):
        objective = make_classification(3).objective
        return NeighbourVote(
            geometry,
            objective.encode_neighbour_targets(labels),
            objective,
            MmnSettings(**settings),
            [1.0, 0.3],
        )

    new = [view[:300] for view in views], present[:300]
    return make_vote, stored(*new), Shortlist(stored, *new, make_vote(k=12))


@pytest.mark.parametrize(
    ("patient_count", "width", "rounded"), [(9, 3, 0), (90, 2, 1), (400, 1, 1), (200, 60, 0)]
)
@pytest.mark.parametrize("symmetry", ["mutual", "either"])
def test_shortlist_predictions_match_full_distance_matrix(patient_count, width, rounded, symmetry):
    make_vote, squared_distances, shortlist = build_fold(
        patient_count, patient_count, width, rounded
    )
    for k in (1, 5, 12):
        vote = make_vote(k=k, symmetry=symmetry, size_correction=0.5)
        np.testing.assert_allclose(
            shortlist.predict_outputs(vote), vote(squared_distances), atol=1e-5
        )


@pytest.mark.parametrize(("width", "rounded"), [(20, False), (1, True)])
def test_shortlist_stores_a_small_fraction_of_the_distances(width, rounded):
    _, squared_distances, shortlist = build_fold(0, 3000, width, rounded)
    assert (
        sum(distances.numel() for distances, _ in shortlist._groups)
        < 0.03 * squared_distances.numel()
    )


def test_a_view_that_few_of_many_patients_have_keeps_its_scale(monkeypatch):
    monkeypatch.setattr(network, "MEDIAN_PAIRS", 100)
    rows = np.random.default_rng(0).normal(size=(200, 2))
    rows[4:, 1] = np.nan
    rows[:4, 1] = [-3, -1, 1, 3]
    model = MmnClassifier(view_sizes=[1, 1], p_value=1.0, sigma2=1.0)
    model.view_sizes[1] = ViewConfig(1, PreprocessingSettings(max_feature_missing=1.0))
    assert model.fit(rows, np.arange(200) % 2).sigma2_[1] == pytest.approx(4 / 5)


@pytest.mark.parametrize("symmetry", ["mutual", "either"])
def test_a_score_is_continuous_in_its_inputs(symmetry):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 3))
    model = MmnClassifier(k=3, p_value=1.0, symmetry=symmetry).fit(rows, np.arange(30) % 2)
    path = rows[0] + np.linspace(0, 1, 100_000)[:, None] * (rows[1] - rows[0])
    path_probabilities = model.predict_proba(path)[:, 0]
    assert np.ptp(path_probabilities) > 0.05
    assert np.abs(np.diff(path_probabilities)).max() < 0.005
    perturbed_probabilities = model.predict_proba(rows + rng.normal(0, 1e-6, rows.shape))
    np.testing.assert_allclose(perturbed_probabilities, model.predict_proba(rows), atol=1e-4)
