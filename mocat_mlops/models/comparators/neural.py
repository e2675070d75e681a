"""A plain neural network, three networks that fuse views, and their training loop."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mocat_mlops.models.comparators.base import Candidates, Comparator, Problem, build_grid
from mocat_mlops.models.mocat.layers import Dropout

HIDDEN_WIDTH = 128
GATE_RANK = 32
DROPOUT = 0.5
BATCH_SIZE = 64
STEPS = 200
CHECKPOINTS = 20
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-4


class SeededNetwork(nn.Module):
    """A network with a private random generator, so that fits on other threads cannot affect it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.dropout = Dropout()
        self.dropout.mask = self._draw_mask

    def _draw_mask(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self.generator).ge_(DROPOUT).div_(1 - DROPOUT)

    def build_linear(self, input_width: int, output_width: int) -> nn.Linear:
        layer = cast(nn.Linear, nn.utils.skip_init(nn.Linear, input_width, output_width))
        nn.init.xavier_normal_(layer.weight, generator=self.generator)
        nn.init.zeros_(layer.bias)
        return layer

    def build_linear_list(self, input_widths: Sequence[int], output_width: int) -> nn.ModuleList:
        return nn.ModuleList(self.build_linear(width, output_width) for width in input_widths)

    def compute_loss(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        return functional.cross_entropy(self(views), labels)


class PlainNetwork(SeededNetwork):
    """A perceptron with two hidden layers, on the concatenated views."""

    def __init__(self, widths: Sequence[int], class_count: int, seed: int) -> None:
        super().__init__(seed)
        self.input_layer = self.build_linear(sum(widths), HIDDEN_WIDTH)
        self.hidden_layer = self.build_linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.output_layer = self.build_linear(HIDDEN_WIDTH, class_count)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        hidden = self.dropout(self.input_layer(torch.cat(list(views), 1)).relu())
        return self.output_layer(self.dropout(self.hidden_layer(hidden).relu()))


class ConcatenationNetwork(SeededNetwork):
    """Encodes each view separately, and concatenates the codes."""

    def __init__(self, widths: Sequence[int], class_count: int, seed: int) -> None:
        super().__init__(seed)
        self.encoders = self.build_linear_list(widths, HIDDEN_WIDTH)
        self.hidden_layer = self.build_linear(HIDDEN_WIDTH * len(widths), HIDDEN_WIDTH)
        self.output_layer = self.build_linear(HIDDEN_WIDTH, class_count)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        codes = [encode(view) for encode, view in zip(self.encoders, views, strict=True)]
        hidden = self.dropout(torch.cat(codes, 1).relu())
        return self.output_layer(self.dropout(self.hidden_layer(hidden).relu()))


class Gmu(SeededNetwork):
    """The gated multimodal unit (Arevalo et al. 2017): all the inputs gate each view's code."""

    def __init__(self, widths: Sequence[int], class_count: int, seed: int) -> None:
        super().__init__(seed)
        code_width = HIDDEN_WIDTH // 2
        self.encoders = self.build_linear_list(widths, code_width)
        self.gates = self.build_linear(sum(widths), code_width * len(widths))
        self.output_layer = self.build_linear(code_width, class_count)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.encoders, views, strict=True)
        codes = torch.stack([encode(view) for encode, view in pairs], 1)
        gates = self.gates(torch.cat(list(views), 1)).sigmoid().view_as(codes)
        return self.output_layer(self.dropout((gates * codes.tanh()).sum(1)))


class MultimodalDynamics(SeededNetwork):
    """Multimodal Dynamics (Han et al. 2022): sparse gates on features, confidence on views.

    The paper's gate is a features × features matrix. Here it has the rank `GATE_RANK`.
    """

    def __init__(self, widths: Sequence[int], class_count: int, seed: int) -> None:
        super().__init__(seed)
        self.gates = nn.ModuleList(
            nn.Sequential(self.build_linear(width, GATE_RANK), self.build_linear(GATE_RANK, width))
            for width in widths
        )
        self.encoders = self.build_linear_list(widths, HIDDEN_WIDTH)
        # Each outputs one view's logits, followed by its confidence.
        self.view_heads = self.build_linear_list([HIDDEN_WIDTH] * len(widths), class_count + 1)
        self.output_layer = self.build_linear(HIDDEN_WIDTH * len(widths), class_count)

    def _compute_outputs(
        self, views: Sequence[Tensor]
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return the logits, and each view's gate values and head outputs."""
        codes = []
        outputs_by_view = []
        for view, gate, encode, view_head in zip(
            views, self.gates, self.encoders, self.view_heads, strict=True
        ):
            gate_values = gate(view).sigmoid()
            code = self.dropout(encode(view * gate_values).relu())
            head_outputs = view_head(code)
            outputs_by_view.append((gate_values, head_outputs))
            codes.append(code * head_outputs[:, -1:])
        return self.output_layer(torch.cat(codes, 1)), outputs_by_view

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        return self._compute_outputs(views)[0]

    def compute_loss(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        logits, outputs_by_view = self._compute_outputs(views)
        total = functional.cross_entropy(logits, labels)
        for gate_values, head_outputs in outputs_by_view:
            row_losses = functional.cross_entropy(head_outputs[:, :-1], labels, reduction="none")
            confidence_loss = functional.mse_loss(head_outputs[:, -1], (-row_losses).exp())
            total = total + gate_values.mean() + row_losses.mean() + confidence_loss
        return total


def _run_network(
    network_class: type[PlainNetwork | ConcatenationNetwork | Gmu | MultimodalDynamics],
    problem: Problem,
    input_scale: float,
) -> Candidates:
    """Train a `network_class`, and yield its test logits at each checkpoint."""
    views = [input_scale * view for view in problem.train.views]
    test_views = [input_scale * view for view in problem.test.views]
    labels = problem.train.y
    network = network_class([view.shape[1] for view in views], problem.class_count, problem.seed)
    optimiser = torch.optim.Adam(
        network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    for step in range(1, STEPS + 1):
        rows = torch.randperm(len(labels), generator=network.generator)[:BATCH_SIZE]
        optimiser.zero_grad()
        network.train().compute_loss([view[rows] for view in views], labels[rows]).backward()
        optimiser.step()
        if step % (STEPS // CHECKPOINTS) == 0:
            with torch.no_grad():
                logits = network.eval()(test_views)
            yield {"steps": step}, logits.numpy()


# The papers scale each feature to [0, 1], which gives a standard deviation of about 0.15.
_SCALES = build_grid(input_scale=(0.15, 0.6))
NEURAL = {
    "nn": Comparator(
        title="Plain network", method=partial(_run_network, PlainNetwork), grid=_SCALES
    ),
    "cf": Comparator(
        title="Concatenation fusion",
        method=partial(_run_network, ConcatenationNetwork),
        grid=_SCALES,
    ),
    "gmu": Comparator(title="GMU", method=partial(_run_network, Gmu), grid=_SCALES),
    "dynamics": Comparator(
        title="Dynamics", method=partial(_run_network, MultimodalDynamics), grid=_SCALES
    ),
}
