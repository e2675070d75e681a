"""Fitted models as torch modules. The same modules run in training and are exported to ONNX."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE, PreprocessedBatch, PreprocessingModule

HeadOutput = tuple[Tensor, Tensor | None]  # predictions [rows, outputs], and an optional confidence


class TrainableLayer(NamedTuple):
    """A weight buffer that fine-tuning may change."""

    head: nn.Module  # whose output depends on the buffer
    layer: nn.Module
    buffer_name: str
    prior_deviations: Tensor  # of each weight's change


class Head(nn.Module):
    """A fitted model, which maps standardised views and their presence mask to a `HeadOutput`.

    `feature_masks` has one mask per view of the columns that can affect a prediction. None means
    that all columns can.
    """

    feature_masks: Sequence[Tensor] | None = None

    def find_module[Module](self, module_class: type[Module]) -> Module | None:
        """Return the first instance of `module_class` among this head and its descendants."""
        return next((module for module in self.modules() if isinstance(module, module_class)), None)

    def get_trainable_layers(self) -> list[TrainableLayer]:
        """Return the output layers that fine-tuning may change. A nonparametric model has none."""
        return []


class CompositeHead(Head):
    """A head that combines the outputs of other heads."""

    def __init__(self, heads: Sequence[Head]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        masks_by_head = [head.feature_masks for head in heads if head.feature_masks]
        if len(masks_by_head) == len(heads):
            masks_by_view = zip(*masks_by_head, strict=True)
            self.feature_masks = [torch.stack(masks).any(0) for masks in masks_by_view]

    def combine_outputs(self, outputs: Sequence[HeadOutput]) -> HeadOutput:
        raise NotImplementedError

    def get_trainable_layers(self) -> list[TrainableLayer]:
        heads = cast(Sequence[Head], self.heads)
        return [layer for head in heads for layer in head.get_trainable_layers()]

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        return self.combine_outputs([head(views, present) for head in self.heads])


class CalibratedHead(CompositeHead):
    """A head followed by a calibrator."""

    def __init__(self, head: Head, calibrator: nn.Module) -> None:
        super().__init__([head])
        self.calibrator = calibrator

    def combine_outputs(self, outputs: Sequence[HeadOutput]) -> HeadOutput:
        return self.calibrator(*outputs[0])


class WeightedMeanHead(CompositeHead):
    """The weighted mean of several heads. `weights` is [members] or [members, outputs]."""

    weights: Tensor

    def __init__(self, members: Sequence[Head], weights: Any) -> None:
        super().__init__(members)
        raw_weights = torch.tensor(np.array(weights, float)).view(len(members), 1, -1)
        self.register_buffer("weights", (raw_weights / raw_weights.sum(0)).float())

    def combine_outputs(self, outputs: Sequence[HeadOutput]) -> HeadOutput:
        stacked = torch.stack([predictions for predictions, _ in outputs])
        return (stacked * self.weights).sum(0), None


class ConcatHead(CompositeHead):
    """The concatenated predictions of one head per outcome component."""

    @classmethod
    def from_heads(cls, heads: Sequence[Head]) -> Head:
        """Return the concatenation of `heads`, or the head itself if there is only one."""
        return cls(heads) if len(heads) > 1 else heads[0]

    def combine_outputs(self, outputs: Sequence[HeadOutput]) -> HeadOutput:
        return torch.cat([predictions for predictions, _ in outputs], 1), None


def get_diagnostics(batch: PreprocessedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return distance [rows, views], spread and slope [rows, views, 2], and all the z-scores."""
    return batch.drift[:, :, 0], batch.drift[:, :, 1:], torch.cat(batch.views, 1)


class InferenceModule(nn.Module):
    """The exported function, from the raw columns that a model uses to a bundle's outputs."""

    def __init__(self, preprocessing: PreprocessingModule, head: CalibratedHead) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.head = head

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        batch = self.preprocessing(inputs)
        return *self.head(batch.views, batch.present), *get_diagnostics(batch)

    @torch.no_grad()
    def compute_outputs(self, inputs: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Run `forward` on `inputs` in batches, and return each output as an array."""
        outputs_by_batch = [self(batch) for batch in torch.tensor(inputs).split(ROW_BATCH_SIZE)]
        return [torch.cat(chunks).numpy() for chunks in zip(*outputs_by_batch, strict=True)]
