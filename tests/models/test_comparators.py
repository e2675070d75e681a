"""The comparators, against reference implementations (see references/README.md)."""

import json
from dataclasses import replace
from itertools import islice

import networkx as nx
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelPropagation, LabelSpreading
from support.commands import REPOSITORY
from support.model_fitting import make_trainer

from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.models.comparators import forest, grridge, mogonet, neural
from mocat_mlops.models.comparators.base import SMOOTHING, Problem
from mocat_mlops.models.comparators.graphs import fusion, label_propagation
from mocat_mlops.models.comparators.graphs.node_features import compute_node_features
from mocat_mlops.models.comparators.plsda import fit_block_plsda
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.studies.methods import COMPARATORS


def load_reference(name):
    return json.loads((REPOSITORY / f"tests/references/{name}.json").read_text())


def generate_network(seed, node_count=30, density=0.15):
    rng = np.random.default_rng(seed)
    weights = np.triu(
        rng.random((node_count, node_count)) * (rng.random((node_count, node_count)) < density), 1
    )
    return weights + weights.T


def test_fusion_matches_snfpy():
    reference = load_reference("snfpy")
    assert_allclose(
        fusion.run_snf(np.array(reference["views"]), reference["k"]), reference["fused"], atol=1e-7
    )


def test_mean_fusion_averages_each_views_nearest_links():
    first_view = np.array([[1, 0.9, 0.1], [0.9, 1, 0.2], [0.1, 0.2, 1]])
    second_view = np.array([[1, 0.1, 0.8], [0.1, 1, 0.4], [0.8, 0.4, 1]])
    expected = [[0, 0.45, 0.4], [0.45, 0, 0.3], [0.4, 0.3, 0]]
    assert_allclose(fusion.fuse_by_mean([first_view, second_view], k=1), expected)


@pytest.mark.parametrize("seed", range(3))
def test_propagation_and_consistency_match_sklearn(seed):
    weights = generate_network(seed, density=0.4)
    labels = np.arange(18) % 3
    arguments = {"kernel": lambda *_: weights.copy(), "max_iter": 100_000, "tol": 1e-12}
    nodes = np.zeros((30, 1))
    partial_labels = np.r_[labels, [-1] * 12]
    candidates = [*label_propagation.classify_by_propagation(weights, np.eye(3)[labels])]
    candidates += label_propagation.classify_by_consistency(weights, np.eye(3)[labels])
    for settings, logits in candidates:
        model = (LabelSpreading if settings else LabelPropagation)(**settings, **arguments)
        expected = model.fit(nodes, partial_labels).label_distributions_[18:]
        assert_allclose(np.exp(logits) - SMOOTHING, expected, atol=1e-6)


@pytest.mark.parametrize(("seed", "density"), [(0, 0.2), (1, 0.12), (2, 0.05), (3, 0.9)])
def test_node_features_match_networkx_including_disconnected_graphs(seed, density):
    weights = generate_network(seed, density=density)
    graph = nx.from_numpy_array(weights)
    features = compute_node_features(weights)
    components = [
        graph.subgraph(component)
        for component in nx.connected_components(graph)
        if len(component) > 1
    ]
    expected = {
        "betweenness": nx.betweenness_centrality(graph, normalized=False),
        "closeness": nx.closeness_centrality(graph, wf_improved=False),
        "degree": dict(graph.degree),
        "load": nx.load_centrality(graph, normalized=False),
        "prestige": dict(graph.degree(weight="weight")),
        "clustering": nx.clustering(graph),
        "graph": {
            node: 1 / eccentricity
            for component in components
            for node, eccentricity in nx.eccentricity(component).items()
        },
        "information": {
            node: centrality * len(component)
            for component in components
            for node, centrality in nx.information_centrality(component, "weight").items()
        },
    }
    assert len(features) == 10
    for name, by_node in expected.items():
        assert_allclose(
            features[name], [by_node.get(node, 0) for node in graph], atol=1e-6, err_msg=name
        )


def test_node_features_match_sna():
    reference = load_reference("sna")
    features = compute_node_features(np.array(reference.pop("weights")))
    for name, expected in reference.items():
        assert_allclose(features[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("name", "link", "keep"), [("plsda", 1, 0), ("splsda", 0.1, 5)])
def test_block_plsda_equals_mixomics(name, link, keep):
    reference = load_reference("mixomics")
    views = [np.array(view) for view in reference["train"].values()]
    train, new = (
        [
            (np.array(view) - train_view.mean(0)) / train_view.std(0, ddof=1)
            for view, train_view in zip(split_views, views, strict=True)
        ]
        for split_views in (views, reference["new"].values())
    )
    path = fit_block_plsda(train, np.array(reference["labels"]), new, link, keep)
    assert_allclose(next(islice(path, 2, None)), reference[name], atol=2e-3)


def test_grridge_solves_the_papers_equations_and_favours_the_view_with_the_signal():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(80, 120))
    rows -= rows.mean(0)
    labels = (rows[:, :20].sum(1) + rng.normal(size=80) > 0).astype(int)
    views = list(torch.tensor(rows).float().split([20, 100], 1))
    data = Dataset(views, torch.ones(80, 2), torch.tensor(labels))
    ridge = LogisticRegression(alpha=1 / 0.05, tol=1e-8).fit(rows, labels)
    information = rows.T * ridge.predict_proba(rows).prod(1) @ rows
    inverse = np.linalg.inv(information + np.eye(120) / 0.05)
    variance = np.diag(inverse @ information @ inverse)
    groups = np.eye(2)[[0] * 20 + [1] * 100]
    moment_matrix, moment_vector = grridge._compute_moment_equations(data, 0.05)
    assert_allclose(
        moment_matrix, groups.T @ ((inverse @ information) ** 2 / variance[:, None]) @ groups, 1e-2
    )
    assert_allclose(moment_vector, (ridge.coef_[0] ** 2 / variance - 1) @ groups, 2e-2)
    signal, noise = grridge.estimate_view_variances(data, 2, 0.05)
    assert signal > 10 * noise


def test_mogonet_graph_has_requested_degree_and_no_edges_between_new_rows():
    rows = torch.randn(70, 8, generator=torch.Generator().manual_seed(0))
    train_adjacency, full_adjacency = (
        graph.adjacency.to_dense() for graph in mogonet.build_view_graphs(rows[:50], rows[50:], 4)
    )
    assert (train_adjacency > 0).sum() / 50 == pytest.approx(4, abs=0.05)
    assert torch.equal(full_adjacency[50:, 50:] > 0, torch.eye(20).bool())
    assert_allclose(full_adjacency.sum(1), 1, atol=1e-6)


@pytest.fixture(scope="module")
def incomplete_problem():
    """Return a trainer, test rows and test labels for a three-class cohort.

    It has missing values, patients who lack a view, and a view of two features.
    """
    sizes = {"a": 30, "b": 12, "c": 2}
    cohort = generate_cohort(
        patient_count=90, sizes=sizes, classes=tuple("xyz"), marker_count=12, effect=2.5
    )
    cohort.values[np.random.default_rng(0).random(cohort.values.shape) < 0.03] = np.nan
    cohort.values[[3, 80], :30] = np.nan
    is_test = np.arange(90) >= 60
    return make_trainer(cohort, is_test, 1), cohort.values[is_test], cohort.y[is_test]


@pytest.mark.parametrize("name", COMPARATORS)
def test_comparator_learns_and_uses_other_test_rows_only_if_declared(
    name, incomplete_problem, monkeypatch
):
    for module, constant_name in ((neural, "STEPS"), (mogonet, "EPOCHS"), (forest, "TREE_COUNT")):
        monkeypatch.setattr(module, constant_name, 60)
    (model_trainer, rows, labels) = incomplete_problem
    method = COMPARATORS[name]
    trained = model_trainer.train_model(method)
    data = model_trainer.data
    probabilities = trained.estimator.predict_outputs(data.standardise_rows(rows))
    settings = trained.settings
    assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert settings.items() >= method.grid[0].items()
    # A node's centrality features carry little information about its class.
    assert (probabilities.argmax(1) == labels).mean() > (0.2 if "-svm" in name else 0.85)

    def compute_logits(count):
        """Return the first 10 logits for `count` rows that are midpoints of two test rows.

        Midpoints are ambiguous, so their predictions are sensitive to the other rows.
        """
        new = data.standardise_rows((rows + rows[::-1])[:count] / 2)
        train = Dataset(*vars(data.standardise_rows()).values(), torch.from_numpy(data.y))
        problem = Problem(train, new, data.outcome.objective, 0)
        return np.stack(
            [step_logits[:10] for _, step_logits in method.method(problem, **method.grid[0])]
        )

    assert np.allclose(compute_logits(10), compute_logits(30), atol=1e-3) != method.sees_test_rows


def test_tuning_selects_on_the_folds_and_refits_the_selection(incomplete_problem):
    model_trainer, rows, _ = incomplete_problem

    def fit_candidates(problem, sign):
        for step, (_, logits) in enumerate(COMPARATORS["knn"].method(problem)):
            yield {"step": step}, sign * logits * (step == 3)

    method = replace(
        COMPARATORS["knn"], method=fit_candidates, grid=[{"sign": -1}, {"sign": 1}, {"sign": None}]
    )
    trained = replace(model_trainer, trials=2).train_model(method)
    assert (trained.settings["sign"], trained.settings["step"]) == (1, 3)
    assert [len(trial.candidate_predictions) for trial in trained.trials] == [10, 10]
    assert trained.estimator.predict_outputs(model_trainer.data.standardise_rows(rows)).max() > 0.9
