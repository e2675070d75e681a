"""MOGONET (Wang et al. 2021): a graph network for each view, and a network over their outputs."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mocat_mlops import limits
from mocat_mlops.errors import MocatError
from mocat_mlops.models.comparators.base import Candidates, Comparator, Problem, build_grid
from mocat_mlops.models.comparators.neural import CHECKPOINTS, SeededNetwork

WIDTHS = (200, 200, 100)
EPOCHS = 200
VIEW_LEARNING_RATE = 1e-3
JOINT_LEARNING_RATE = 1e-2
NEGATIVE_SLOPE = 0.25  # of the leaky ReLU


class ViewGraph(NamedTuple):
    adjacency: Tensor  # sparse, and each row sums to 1
    smoothed: Tensor  # `adjacency @ rows`, cached because it is the same in every epoch


def build_view_graphs(train: Tensor, test: Tensor, edges: int) -> tuple[ViewGraph, ViewGraph]:
    """Return the graph of `train`, and that of all rows, where `test` links only to `train`.

    The threshold on cosine similarity gives a training row `edges` edges on average, including its
    self-loop.
    """
    rows = torch.cat([train, test])
    train_count = len(train)
    unit_rows = functional.normalize(rows)
    similarity = unit_rows @ unit_rows[:train_count].T
    edge_count = min(edges * train_count + 1, train_count**2)
    threshold = similarity[:train_count].flatten().topk(edge_count).values[-1]
    weights = torch.where(similarity >= threshold, similarity.clamp(min=0), 0)
    adjacency = functional.pad(weights, (0, len(test)))
    adjacency = adjacency.maximum(adjacency.T).fill_diagonal_(1)

    def build_graph(node_count: int) -> ViewGraph:
        normalised = functional.normalize(adjacency[:node_count, :node_count], p=1).to_sparse()
        return ViewGraph(normalised, normalised @ rows[:node_count])

    return build_graph(train_count), build_graph(len(rows))


def _compute_row_outer_product(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1)


class Mogonet(SeededNetwork):
    def __init__(self, widths: Sequence[int], class_count: int, seed: int) -> None:
        super().__init__(seed)
        self.views = nn.ModuleList(
            nn.ModuleList(
                self.build_linear(*pair) for pair in pairwise([width, *WIDTHS, class_count])
            )
            for width in widths
        )
        joint_width = class_count ** len(widths)
        self.joint = nn.Sequential(
            self.build_linear(joint_width, joint_width),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            self.build_linear(joint_width, class_count),
        )

    def _compute_view_logits(self, layers: nn.Module, graph: ViewGraph) -> Tensor:
        first, *middle, last = layers.children()
        hidden = functional.leaky_relu(first(graph.smoothed), NEGATIVE_SLOPE)
        for layer in middle:
            hidden = functional.leaky_relu(
                layer(graph.adjacency @ self.dropout(hidden)), NEGATIVE_SLOPE
            )
        return last(hidden)

    def forward(self, graphs: Sequence[ViewGraph]) -> list[Tensor]:
        """Return each view's logits, then the joint logits, whose gradient reaches no view."""
        pairs = zip(self.views, graphs, strict=True)
        view_logits = [self._compute_view_logits(layers, graph) for layers, graph in pairs]
        probabilities = (logits.detach().sigmoid() for logits in view_logits)
        joint_inputs = reduce(_compute_row_outer_product, probabilities)
        return [*view_logits, self.joint(joint_inputs)]


def _run_mogonet(problem: Problem, edges: int) -> Candidates:
    views, _, labels = problem.train
    pairs = zip(views, problem.test.views, strict=True)
    graphs_by_view = [build_view_graphs(train, test, edges) for train, test in pairs]
    train_graphs, full_graphs = zip(*graphs_by_view, strict=True)
    network = Mogonet([view.shape[1] for view in views], problem.class_count, problem.seed)
    parameter_groups = [
        {"params": network.views.parameters(), "lr": VIEW_LEARNING_RATE},
        {"params": network.joint.parameters(), "lr": JOINT_LEARNING_RATE},
    ]
    optimiser = torch.optim.Adam(parameter_groups, fused=True)
    for epoch in range(1, EPOCHS + 1):
        optimiser.zero_grad()
        outputs = network.train()(train_graphs)
        losses = [functional.cross_entropy(logits, labels) for logits in outputs]
        torch.stack(losses).sum().backward()
        optimiser.step()
        if epoch % (EPOCHS // CHECKPOINTS) == 0:
            with torch.no_grad():
                test_logits = network.eval()(full_graphs)[-1][len(labels) :]
            yield {"epochs": epoch}, test_logits.numpy()


def _check_limits(patient_count: int, view_count: int, class_count: int) -> None:
    limits.check_count("The method mogonet", patient_count, limits.MAX_GRAPH_SAMPLES, "samples")
    max_inputs = limits.MAX_JOINT_PREDICTIONS
    if class_count**view_count > max_inputs:
        raise MocatError(
            f"The method mogonet has an input for each way that {view_count} views can predict"
            f" {class_count} classes, which is over the limit of {max_inputs:,}. Leave it out."
        )


MOGONET = {
    "mogonet": Comparator(
        title="MOGONET",
        method=_run_mogonet,
        grid=build_grid(edges=(2, 10)),
        sees_test_rows=True,
        limit=_check_limits,
    )
}
