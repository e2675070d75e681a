"""A fitted MOCAT model: each view's projection, followed by the network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mocat_mlops.models.heads import Head, HeadOutput, TrainableLayer
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.preprocessing.projection import project_view


class Projections(nn.Module):
    """One projection per view, as `project_view` takes it."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        super().__init__()
        for index, matrix in enumerate(matrices):
            self.register_buffer(f"view{index}", matrix)

    def get_widths(self) -> list[int]:
        return [matrix.shape[-1] for matrix in self.buffers()]

    def forward(self, views: Sequence[Tensor]) -> list[Tensor]:
        return [
            project_view(view, matrix) for view, matrix in zip(views, self.buffers(), strict=True)
        ]


class MocatHead(Head):
    """The mean prediction of a network's members."""

    route: Tensor  # [members]: each member's index into `projections`

    def __init__(
        self,
        projections: Sequence[Projections],
        projection_indices: Sequence[int],
        network: MocatNetwork,
        link: nn.Module,
    ) -> None:
        super().__init__()
        self.network = network
        self.link = link
        self.projections = nn.ModuleList(projections)
        self.register_buffer("route", torch.tensor(projection_indices))

    def get_trainable_layers(self) -> list[TrainableLayer]:
        *_, output_layer = self.network.classifier.children()
        weight = output_layer.get_buffer("weight")
        member_count, _, input_count = weight.shape
        deviations = torch.full_like(weight, member_count / input_count).sqrt()
        return [TrainableLayer(self, output_layer, "weight", deviations)]

    def build_inputs(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Return the network's inputs: per view [members, width, rows]."""
        by_view = zip(*(projection(views) for projection in self.projections), strict=True)
        return [torch.stack(x).transpose(1, 2).index_select(0, self.route) for x in by_view]

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        activations = self.network(self.build_inputs(views))
        confidence = None
        if self.network.confnet is not None:
            confidence = self.network.predict_confidence(activations.attended).mean(0)
        return self.link(activations.outputs).mean(0).T, confidence
