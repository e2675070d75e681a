"""Five node classifiers, and the ten comparators that pair them with a graph fusion.

Each classifier takes the graph's `weights` [nodes, nodes] and the one-hot `labels` of its first
nodes, and yields logits for the remaining nodes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import linalg
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize, scale

from mocat_mlops import limits
from mocat_mlops.models.comparators.base import (
    Candidates,
    Comparator,
    Matrix,
    Problem,
    build_grid,
    convert_votes_to_logits,
)
from mocat_mlops.models.comparators.classic import run_rbf_svm
from mocat_mlops.models.comparators.graphs.fusion import (
    compute_affinities,
    fuse_by_mean,
    fuse_by_snf,
)
from mocat_mlops.models.comparators.graphs.node_features import compute_node_features

ALPHAS = (0.1, 0.5, 0.8, 0.95, 0.99)
CLUSTERS_PER_CLASS = (1, 2, 4)


def _normalise_by_degree(weights: Matrix) -> Matrix:
    inverse_root = weights.sum(1).clip(1e-300) ** -0.5
    return inverse_root[:, None] * weights * inverse_root


def classify_by_majority(weights: Matrix, labels: Matrix) -> Candidates:
    """Classify by the weighted vote of each node's labelled neighbours."""
    yield {}, convert_votes_to_logits(weights[len(labels) :, : len(labels)] @ labels)


def classify_by_spectral_clustering(weights: Matrix, labels: Matrix) -> Candidates:
    """Classify by the vote of the labelled nodes in each spectral cluster (Ng et al. 2002)."""
    eigenvectors = linalg.eigh(_normalise_by_degree(weights))[1][:, ::-1]
    for multiple in CLUSTERS_PER_CLASS:
        cluster_count = min(multiple * labels.shape[1], len(weights))
        embedding = normalize(eigenvectors[:, :cluster_count])
        clusters = KMeans(cluster_count, n_init=3, random_state=0).fit_predict(embedding)
        membership = np.eye(cluster_count)[clusters]
        votes = membership[len(labels) :] @ (membership[: len(labels)].T @ labels)
        yield {"clusters": multiple * labels.shape[1]}, convert_votes_to_logits(votes)


def classify_by_node_svm(weights: Matrix, labels: Matrix) -> Candidates:
    """Classify with an SVM on the nodes' standardised graph features."""
    features = scale(np.stack(list(compute_node_features(weights).values()), 1).astype(float))
    return run_rbf_svm(features[: len(labels)], labels.argmax(1), features[len(labels) :], gamma=1)


def classify_by_consistency(weights: Matrix, labels: Matrix) -> Candidates:
    """Classify by local and global consistency (Zhou et al. 2004), in closed form."""
    smoother = _normalise_by_degree(weights)
    initial_scores = np.pad(labels, ((0, len(weights) - len(labels)), (0, 0)))
    for alpha in ALPHAS:
        scores = np.linalg.solve(np.eye(len(weights)) - alpha * smoother, initial_scores)
        yield {"alpha": alpha}, convert_votes_to_logits(scores[len(labels) :].clip(0))


def classify_by_propagation(weights: Matrix, labels: Matrix) -> Candidates:
    """Classify by the fixed point of label propagation (Zhu and Ghahramani 2002)."""
    transitions = normalize(weights[len(labels) :], norm="l1")
    # The jitter keeps the system nonsingular if a node has no path to a labelled node.
    system = (1 + 1e-9) * np.eye(len(transitions)) - transitions[:, len(labels) :]
    scores = np.linalg.solve(system, transitions[:, : len(labels)] @ labels)
    yield {}, convert_votes_to_logits(scores.clip(0))


def _run_graph_method(
    fuse: Callable[[Sequence[Matrix], int], Matrix],
    classify: Callable[[Matrix, Matrix], Candidates],
    problem: Problem,
    sigma2: float,
    k: int,
) -> Candidates:
    weights = fuse(compute_affinities(problem, sigma2), k)
    return classify(weights / (weights.max() or 1), np.eye(problem.class_count)[problem.labels])


def _check_limits(patient_count: int, *_: int) -> None:
    limits.check_count(
        "A method on a whole network", patient_count, limits.MAX_GRAPH_SAMPLES, "samples"
    )


# By name: the paper's abbreviation, the title and the function.
_FUSIONS = {"mean": ("M", "Mean fusion", fuse_by_mean), "snf": ("S", "SNF", fuse_by_snf)}
_CLASSIFIERS = {
    "majority": ("MN", "majority", classify_by_majority),
    "spectral": ("SPC", "spectral clustering", classify_by_spectral_clustering),
    "svm": ("SVM", "SVM on node features", classify_by_node_svm),
    "lgc": ("LGC", "local and global consistency", classify_by_consistency),
    "propagation": ("LP", "label propagation", classify_by_propagation),
}
NETWORKS = {
    f"{fusion_name}-{classifier_name}": Comparator(
        title=f"{fusion_title} + {classifier_title} ({fusion_code}{classifier_code})",
        method=partial(_run_graph_method, fuse, classify),
        grid=build_grid(sigma2=(0.5, 0.15), k=(20, 9, 37)),
        sees_test_rows=True,
        limit=_check_limits,
    )
    for fusion_name, (fusion_code, fusion_title, fuse) in _FUSIONS.items()
    for classifier_name, (classifier_code, classifier_title, classify) in _CLASSIFIERS.items()
}
