"""The MOCAT network and the terms of its loss."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from mocat_mlops.models.mocat.batches import Batch
from mocat_mlops.models.mocat.layers import Autoencoder, Linear, SelfAttention, build_perceptron
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.settings.models import MocatShape


class Activations(NamedTuple):
    """The result of a forward pass. Each tensor is [members, width, rows]."""

    codes: list[Tensor]  # one per view
    concatenated: Tensor
    fused: Tensor
    attended: Tensor
    outputs: Tensor


class MocatNetwork(nn.Module):
    """`members` independent copies of the network in the paper's Figure 1."""

    def __init__(
        self, shape: MocatShape, widths: Sequence[int], output_count: int, members: int
    ) -> None:
        super().__init__()
        self.members = members
        self._architecture = (shape, widths, output_count)
        fused_width = shape.tokens * shape.heads * shape.head_width
        head_widths = [fused_width, shape.classifier_hidden, shape.classifier_hidden2]
        views = (Autoencoder(members, [width, shape.hidden, shape.code]) for width in widths)
        self.views = cast(Sequence[Autoencoder], nn.ModuleList(views))
        self.auxiliaries = nn.ModuleList(
            Linear(members, shape.code, output_count) for _ in widths if shape.auxiliary
        )
        self.fusion = Autoencoder(
            members,
            [shape.code * len(widths), shape.fusion_hidden, shape.fusion_hidden2, fused_width],
        )
        self.attention = (
            SelfAttention(members, shape.tokens, shape.heads, shape.head_width)
            if shape.attention
            else nn.Identity()
        )
        self.classifier = build_perceptron(members, [*head_widths, output_count], regularised=True)
        self.confnet = (
            build_perceptron(members, [*head_widths, 1], regularised=False)
            if shape.confnet
            else None
        )

    @classmethod
    def from_networks(cls, networks: Sequence[MocatNetwork]) -> MocatNetwork:
        """Return an inference-only network with the members of `networks`, which have one shape."""
        merged = cls(*networks[0]._architecture, sum(network.members for network in networks))
        states = [network.state_dict() for network in networks]
        # Every tensor has the members on its first axis, except batch norm's step counter.
        merged.load_state_dict(
            {
                name: torch.cat([state[name] for state in states]) if tensor.dim() else tensor
                for name, tensor in states[0].items()
            }
        )
        for autoencoder in (*merged.views, merged.fusion):
            del autoencoder.decode  # Otherwise a bundle would store it.
        return merged.requires_grad_(False)

    def extract_members(self, member_indices: Sequence[int], widths: Sequence[int]) -> MocatNetwork:
        """Return a network of the members at `member_indices`, with inputs cut to `widths`."""
        shape, _, output_count = self._architecture
        subnetwork = MocatNetwork(shape, widths, output_count, len(member_indices))
        state = self.state_dict()
        for name, tensor in subnetwork.state_dict().items():
            if tensor.dim():
                by_member = state[name].unflatten(0, (self.members, -1))
                selected = by_member[list(member_indices)].flatten(0, 1)
                tensor.copy_(selected[*map(slice, tensor.shape)])
        return subnetwork.eval().requires_grad_(False)

    def forward(self, inputs: Sequence[Tensor]) -> Activations:
        return self.fuse_codes([view.encode(x) for view, x in zip(self.views, inputs, strict=True)])

    def fuse_codes(self, codes: list[Tensor]) -> Activations:
        """Run the layers that follow the views' encoders."""
        concatenated = torch.cat(codes, 1)
        fused = self.fusion.encode(concatenated)
        attended = self.attention(fused)
        return Activations(codes, concatenated, fused, attended, self.classifier(attended))

    def predict_confidence(self, attended: Tensor) -> Tensor:
        """Return ConfNet's estimate [members, rows] of each prediction's correctness, 0 to 1."""
        assert self.confnet is not None
        return self.confnet(attended).squeeze(1).sigmoid()

    def compute_losses(
        self, batch: Batch, objective: Objective, smoothing: float
    ) -> dict[str, Tensor]:
        """Return the terms of the paper's equation 10 and of distillation, each [members]."""
        activations = self.forward(batch.inputs)
        view_mask = batch.view_mask.transpose(0, 1)
        # The classifier and the auxiliary classifiers share one call of the objective.
        pairs = zip(self.auxiliaries, activations.codes, strict=False)
        outputs = [activations.outputs, *(auxiliary(code) for auxiliary, code in pairs)]
        outcome_losses = objective.compute_network_losses(
            torch.cat(outputs), torch.cat([batch.y] * len(outputs)), smoothing
        ).unflatten(0, (len(outputs), -1))
        by_view = zip(self.views, activations.codes, batch.targets, strict=True)
        view_errors = torch.stack(
            [view.compute_reconstruction_errors(code, target) for view, code, target in by_view]
        )
        row_losses = {
            objective.loss_term: outcome_losses[0],
            "distillation": nn.functional.huber_loss(
                activations.outputs, batch.teacher_outputs, reduction="none"
            ).sum(1),
            "reconstruction": (view_errors * view_mask).sum(0),
            "fusion": self.fusion.compute_reconstruction_errors(
                activations.fused, activations.concatenated.detach().mT
            ),
        }
        if self.auxiliaries:
            row_losses["auxiliary"] = (outcome_losses[1:] * view_mask).sum(0)
        if self.confnet is not None:
            target = objective.compute_confidence_target(activations.outputs, batch.y)
            errors = self.predict_confidence(activations.attended) - target
            row_losses["confidence"] = errors * errors
        return {term: losses.mean(1) for term, losses in row_losses.items()}
