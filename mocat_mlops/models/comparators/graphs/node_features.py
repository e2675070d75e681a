"""The ten node features that Deng et al. list, defined approximately as in R's package sna."""

import numpy as np

from mocat_mlops.models.comparators.base import Matrix

# Bonacich's exponent, as a fraction of the largest for which the series converges.
POWER_EXPONENT = 0.5


def compute_node_features(weights: Matrix) -> dict[str, Matrix]:
    """Return each feature [nodes] by name.

    Path lengths count hops and ignore `weights`. Each feature considers only the reachable nodes.
    """
    edges = (weights > 0).astype(float)
    degree = edges.sum(1)
    hops, path_counts, parent_counts = _compute_shortest_paths(edges)
    is_reachable = hops > 0
    inverse_paths = np.where(is_reachable, 1 / path_counts.clip(1), 0)
    inverse_parents = np.where(is_reachable, 1 / parent_counts.clip(1), 0)
    # Brandes's accumulation, from the farthest nodes inwards, vectorised with a source per row.
    betweenness, stress, load = np.zeros((3, *edges.shape))
    for hop in range(hops.max(), 1, -1):
        is_child = hops == hop
        is_parent = hops == hop - 1
        child_dependency = is_child * (1 + betweenness) * inverse_paths
        betweenness += is_parent * path_counts * (child_dependency @ edges)
        stress += is_parent * ((is_child * (1 + stress)) @ edges)
        load += is_parent * ((is_child * (1 + load) * inverse_parents) @ edges)
    return {
        "betweenness": betweenness.sum(0) / 2,
        "closeness": is_reachable.sum(1) / hops.clip(0).sum(1).clip(1),
        "degree": degree,
        "power": _compute_bonacich_power(weights),
        "graph": 1 / hops.max(1).clip(1) * (degree > 0),
        "information": _compute_information_centrality(weights, hops >= 0),
        "load": load.sum(0),
        "prestige": weights.sum(0),
        "stress": (stress * path_counts).sum(0) / 2,
        "clustering": (edges @ edges * edges).sum(1) / (degree * (degree - 1)).clip(1),
    }


def _compute_shortest_paths(edges: Matrix) -> tuple[np.ndarray, Matrix, Matrix]:
    """Run a breadth-first search from every node, and return three [source, target] matrices.

    They are the hop count (-1 if unreachable), the number of shortest paths, and the number of the
    target's predecessors on those paths.
    """
    path_counts = frontier = np.eye(len(edges))
    hops = path_counts.astype(int) - 1
    parent_counts = np.zeros_like(edges)
    while frontier.any():
        is_unvisited = hops < 0
        parent_counts += is_unvisited * ((frontier > 0) @ edges)
        frontier = is_unvisited * (frontier @ edges)
        hops[frontier > 0] = hops.max() + 1
        path_counts = path_counts + frontier
    return hops, path_counts, parent_counts


def _compute_bonacich_power(weights: Matrix) -> Matrix:
    exponent = POWER_EXPONENT / (np.linalg.eigvalsh(weights)[-1] or 1)
    power = np.linalg.solve(np.eye(len(weights)) - exponent * weights, weights.sum(1))
    return power / (np.sqrt(np.mean(power**2)) or 1)


def _compute_information_centrality(weights: Matrix, is_connected: np.ndarray) -> Matrix:
    """Return the inverse of the mean resistance to the reachable nodes (Stephenson and Zelen)."""
    component_sizes = is_connected.sum(1)
    laplacian = np.diag(weights.sum(1)) - weights
    # The jitter is for a node whose edge weights have almost underflowed.
    inverse = np.linalg.inv(laplacian + is_connected + 1e-12 * np.eye(len(weights)))
    diagonal = inverse.diagonal()
    resistances = is_connected * (diagonal + diagonal[:, None] - 2 * inverse)
    mean_resistance = resistances.sum(1) / component_sizes
    return np.where(component_sizes > 1, 1 / mean_resistance.clip(1e-300), 0)
