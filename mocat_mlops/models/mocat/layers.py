"""Layers that hold several independent networks, called members, in one tensor.

Activations are [members, features, rows], so each layer is one batched product and each
elementwise step runs along the rows.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear(nn.Module):
    def __init__(self, members: int, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, output_width, input_width))
        self.bias = nn.Parameter(torch.zeros(members, output_width, 1))

    def initialise_weights(self, generator: torch.Generator) -> None:
        bound = self.weight.shape[2] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


class BatchNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(members * width)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        channels = x.reshape(1, -1, x.shape[2])
        return functional.batch_norm(
            channels, norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training
        ).view_as(x)


class Dropout(nn.Module):
    """Dropout whose `mask` function is set by the training loop, to use that fit's generator."""

    mask: Callable[[Sequence[int]], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask(x.shape) if self.training and hasattr(self, "mask") else x


class _EluByExp2(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.slope = x.clamp(max=0).mul_(math.log2(math.e)).exp2_()
        return (context.slope - 1).clamp_(min=x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.slope


class Elu(nn.ELU):
    """ELU through exp2. On a CPU, torch's ELU and its gradient take twice as long."""

    def forward(self, x: Tensor) -> Tensor:
        return (
            _EluByExp2.apply(x) if x.is_cpu and not torch.jit.is_tracing() else super().forward(x)
        )


def build_perceptron(members: int, widths: Sequence[int], *, regularised: bool) -> nn.Sequential:
    """Build linear layers with ELU between them. A width of 0 omits that layer."""
    *hidden, last = pairwise(width for width in widths if width)
    layers: list[nn.Module] = []
    for input_width, output_width in hidden:
        layers.append(Linear(members, input_width, output_width))
        if regularised:
            layers += [BatchNorm(members, output_width), Elu(), Dropout()]
        else:
            layers.append(Elu())
    return nn.Sequential(*layers, Linear(members, *last))


class _LinearSquaredError(torch.autograd.Function):
    """A linear layer's mean squared error, in fewer passes over its output than autograd takes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        residual = (bias.mT - target).baddbmm_(x.mT, weight.mT)
        context.save_for_backward(x, weight, residual)
        return torch.linalg.vector_norm(residual, dim=2).square_().div_(target.shape[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, residual = context.saved_tensors
        output_gradient = (residual * (gradient * (2 / residual.shape[2])).unsqueeze(2)).mT
        return (
            weight.mT.bmm(output_gradient),
            output_gradient.bmm(x.mT),
            output_gradient.sum(2, keepdim=True),
            None,
        )


class Autoencoder(nn.Module):
    """An encoder with the layer `widths` from input to code, and a decoder that mirrors it."""

    def __init__(self, members: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encode = build_perceptron(members, widths, regularised=True)
        # Normalised, so that shrinking a code cannot lower its reconstruction loss.
        self.encode.append(BatchNorm(members, widths[-1]))
        self.decode = build_perceptron(members, widths[::-1], regularised=False)

    def compute_reconstruction_errors(self, code: Tensor, target: Tensor) -> Tensor:
        """Return the mean squared error [members, rows] against `target` [members, rows, width]."""
        *hidden_layers, output_layer = self.decode
        for layer in hidden_layers:
            code = layer(code)
        return _LinearSquaredError.apply(code, output_layer.weight, output_layer.bias, target)


class SelfAttention(nn.Module):
    """Residual multi-head attention between the tokens of one patient's code."""

    def __init__(self, members: int, tokens: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.layout = (heads, head_width, tokens)
        self.query_key_value = Linear(members, heads * head_width, 3 * heads * head_width)
        self.output = Linear(members, heads * head_width, heads * head_width)

    def forward(self, x: Tensor) -> Tensor:
        members, _, row_count = x.shape
        heads, head_width, tokens = self.layout
        by_token = x.reshape(members, heads * head_width, tokens * row_count)
        mapped = self.query_key_value(by_token).reshape(members, 3, *self.layout, row_count)
        query, key, value = mapped.unbind(1)
        # Broadcasting is faster than a matrix product at this size. Axes after the
        # unsqueeze: member, head, width, query token, key token, row.
        scores = (query.unsqueeze(4) * key.unsqueeze(3)).sum(2, keepdim=True)
        weights = (scores * head_width**-0.5).softmax(4)
        mixed = (weights * value.unsqueeze(3)).sum(4).reshape(by_token.shape)
        return x + self.output(mixed).reshape(x.shape)
